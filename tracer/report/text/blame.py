"""`blame` as text and as JSON."""

from collections.abc import Iterator

from tracer.ledger.blame import Blame
from tracer.report.terminal import Document, doubtful, faint
from tracer.text import counted, plain, timestamp


def blame_lines(found: Blame) -> Iterator[str]:
    width = len(str(found.total_lines))
    for line in found.lines:
        part = "" if line.is_whole else " (in part)"
        who = f"{plain(line.span.tool)}{part} {timestamp(line.span.at)}"
        yield f"{line.number:>{width}} {who} {faint('|')} {plain(line.text)}"
    yield f"Traced dry runs wrote {found.blamed_lines:,} of {counted(found.total_lines, 'line')}."
    if rest := found.total_lines - found.blamed_lines:
        yield f"There is no record of the other {rest:,}: real runs, or dry runs nobody traced."
    if found.unverified:
        yield doubtful(
            f"{counted(found.unverified, 'recorded write')} can no longer be verified here, "
            "as after a rotation, trim or rewrite. Try the rotated file."
        )
    if found.without_ranges:
        yield doubtful(
            f"No byte ranges are on record for {', '.join(map(plain, found.without_ranges))}, "
            "which also changed this file; see `meshtrace dump`."
        )


def blame_document(found: Blame) -> Document:
    return {
        "file": found.path,
        "lines": (
            {
                "line": line.number,
                "text": line.text,
                "tool": line.span.tool,
                "run": line.span.run,
                "time": timestamp(line.span.at),
                "partial": not line.is_whole,
            }
            for line in found.lines
        ),
        "lines_without_record": found.total_lines - found.blamed_lines,
        "unverified_writes": found.unverified,
        "tools_without_ranges": found.without_ranges,
    }

"""The result of `depth` as text, and in lcov's format."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from tracer.report.terminal import bad, doubtful, faint, good
from tracer.results import Depth, MeasuredDepth
from tracer.text import counted, plain

_LABELS = {True: ("hollow", bad), False: ("real", good), None: ("unknown", doubtful)}


def depth_line(depth: Depth) -> str:
    word, paint = _LABELS[depth.hollow]
    return f"{paint(word)} {plain(depth.tool)}: {depth.why}"


def depth_lines(measured: Sequence[Depth], earlier: Sequence[Depth], left: int) -> Iterator[str]:
    yield from map(depth_line, measured)
    if len(measured) == 1 and (names := measured[0].functions_not_run):
        yield f"  Real functions that never ran: {', '.join(map(plain, names))}"
    if any(each.hollow for each in measured):
        yield faint(
            "Have a hollow test call the real functions, with a scratch folder to write in."
        )
    if measured or not earlier:
        yield f"Measured {_tally(measured)}"
    if earlier:
        yield f"Unchanged since they were measured: {_tally(earlier)}; see `meshtrace status`"
    if left:
        yield f"TRUNCATED with {counted(left, 'tool')} to go; run it again to go on"


def _tally(depths: Sequence[Depth]) -> str:
    counts = Counter(each.hollow for each in depths)
    parts = ", ".join(f"{counts[key]:,} {word}" for key, (word, _) in _LABELS.items())
    return f"{counted(len(depths), 'tool')} ({parts})"


def lcov_of(depths: Iterable[MeasuredDepth]) -> bytes:
    """A line's count is 1 or 0. The format cannot hold a path with a line break."""
    lines = []
    for file in (file for depth in depths for file in depth.files):
        if not file.lines or b"\n" in file.path:
            continue
        lines += [b"TN:", b"SF:" + file.path]
        repeats = Counter(name for name, _, _ in file.functions)
        for name, line, has_run in file.functions:
            unique = plain(name if repeats[name] == 1 else f"{name}@{line}").encode()
            lines += [b"FN:%d,%s" % (line, unique), b"FNDA:%d,%s" % (has_run, unique)]
        hit = sum(has_run for _, _, has_run in file.functions)
        lines += [b"FNF:%d" % len(file.functions), b"FNH:%d" % hit]
        lines += [b"DA:%d,%d" % each for each in file.lines.items()]
        lines += [b"LF:%d" % len(file.lines), b"LH:%d" % sum(file.lines.values()), b"end_of_record"]
    return b"".join(line + b"\n" for line in lines)

"""`liveness` as text and as JSON."""

from collections.abc import Iterator, Sequence

from tracer.ledger.liveness import Liveness
from tracer.report.terminal import Document, columns
from tracer.text import plain, span, timestamp

_NANOSECONDS = 10**9


def liveness_row(file: Liveness, now: float) -> tuple[str, str, str]:
    def ago(at: int) -> str:
        return f"{span(max(1.0, now - at / _NANOSECONDS))} ago"

    if file.mtime is None:
        return file.state, plain(file.path), file.problem or "missing"
    facts = [f"changed {ago(file.mtime)}"]
    if file.forged_by:
        facts.append(f"forged by {', '.join(map(plain, file.forged_by))}")
    facts.append(
        f"last real change {ago(file.last_real)}" if file.last_real else "no real change seen"
    )
    facts.append("no --max-age" if file.max_age is None else f"limit {span(file.max_age)}")
    return file.state, plain(file.path), "; ".join(facts)


def liveness_lines(files: Sequence[Liveness], now: float) -> Iterator[str]:
    return columns([liveness_row(file, now) for file in files], indent="")


def liveness_document(file: Liveness) -> Document:
    def ns_timestamp(at: int | None) -> str | None:
        return None if at is None else timestamp(at // _NANOSECONDS)

    return {
        "path": file.path,
        "state": file.state,
        "mtime": ns_timestamp(file.mtime),
        "last_real": ns_timestamp(file.last_real),
        "forged_by": file.forged_by,
        "max_age": file.max_age,
    }

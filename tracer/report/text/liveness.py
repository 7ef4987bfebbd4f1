"""`liveness` as text and as JSON."""

import os
from collections.abc import Iterator, Sequence

from tracer.ledger.liveness import Freshness, Liveness
from tracer.report.terminal import Document, columns
from tracer.text import plain, span, timestamp

_NANOSECONDS = 10**9


def liveness_row(file: Liveness, now: float) -> tuple[str, str, str]:
    def ago(at: int) -> str:
        return f"{span(max(1.0, now - at / _NANOSECONDS))} ago"

    condition = [f"applies only with {plain(file.condition)}"] if file.condition else []
    if file.mtime is None:
        return file.state, plain(file.path), "; ".join([file.problem or "missing", *condition])
    facts = [f"changed {ago(file.mtime)}"]
    if file.forged_by:
        facts.append(f"forged by {', '.join(map(plain, file.forged_by))}")
    if file.rule and file.state is not Freshness.ALIVE:
        facts[-1] += f" [rule {file.rule}]"
    if life := file.last_life:
        writer = plain(os.path.basename(life.script or life.program))
        facts.append(f"last real change {ago(life.time)}" + (f" by {writer}" if writer else ""))
    else:
        facts.append("no real change seen")
    facts.append("no --max-age" if file.max_age is None else f"limit {span(file.max_age)}")
    return file.state, plain(file.path), "; ".join([*facts, *condition])


def liveness_lines(files: Sequence[Liveness], now: float) -> Iterator[str]:
    return columns([liveness_row(file, now) for file in files], indent="")


def liveness_document(file: Liveness) -> Document:
    def ns_timestamp(at: int | None) -> str | None:
        return None if at is None else timestamp(at // _NANOSECONDS)

    life = file.last_life
    writer = {"comm": life.program, "script": life.script} if life and life.program else None
    return {
        "path": file.path,
        "state": file.state,
        "mtime": ns_timestamp(file.mtime),
        "last_real": ns_timestamp(file.last_real),
        "last_real_by": writer,
        "forged_by": file.forged_by,
        "max_age": file.max_age,
        "rule": file.rule,
        "condition": file.condition,
    }

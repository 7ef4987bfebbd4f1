"""`liveness`: whether a file is fresh through real runs, as a judgement, as text and as JSON."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from enum import StrEnum
from typing import NamedTuple

from tracer.config.options import Options
from tracer.config.parsing import duration
from tracer.corpus.scan import Corpus, scan
from tracer.errors import Failure, Status
from tracer.report.terminal import Document, columns
from tracer.store.entries import MtimeRecord
from tracer.text import plain, span, timestamp

log = logging.getLogger(__name__)

_NANOSECONDS = 10**9


class Freshness(StrEnum):
    """Whether a file is recent, and through whose writes."""

    FORGED = "forged"
    STALE = "stale"
    UNKNOWN = "unknown"
    ALIVE = "alive"


class Liveness(NamedTuple):
    """What is known of one file's freshness. Times are nanoseconds."""

    path: bytes
    state: Freshness
    max_age: float | None
    mtime: int | None
    last_real: int | None
    forged_by: list[bytes]  # within the age, the latest first
    problem: str | None = None  # why its mtime could not be read


def judge_file(
    path: bytes,
    mtime: int | None,
    record: MtimeRecord,
    max_age: float | None,
    now: float,
    problem: str | None = None,
) -> Liveness:
    """Without an age, only the file's last change is judged."""
    if mtime is None:
        state = Freshness.UNKNOWN if problem else Freshness.STALE
        return Liveness(path, state, max_age, None, record.last_real, [], problem)
    oldest = mtime if max_age is None else int((now - max_age) * _NANOSECONDS)
    forgers = [tool for tool, at in record.forged.items() if at >= oldest]
    may_be_real = record.mtime != mtime or (record.last_unknown or 0) >= oldest
    if mtime < oldest:
        state = Freshness.STALE
    elif record.last_real is not None and record.last_real >= oldest:
        state = Freshness.ALIVE
    elif may_be_real:
        state = Freshness.UNKNOWN
    elif forgers:
        state = Freshness.FORGED
    else:  # A real run set this mtime, but to a later time than that of the change.
        state = Freshness.ALIVE if max_age is None else Freshness.UNKNOWN
    return Liveness(path, state, max_age, mtime, record.last_real, forgers)


def declared_ages(corpus: Corpus) -> dict[bytes, float | None]:
    """Each doctor-artifact's shortest TTL. None if it has none that is a duration above 0."""

    def seconds(ttl: bytes) -> float | None:
        with suppress(ValueError):
            return duration(os.fsdecode(ttl))
        return None

    return {
        path: min(filter(None, map(seconds, ttls)), default=None)
        for path, ttls in corpus.ttls.items()
    }


def ages_asked_for(
    named: Sequence[bytes], max_age: float | None, options: Options
) -> list[tuple[bytes, float | None]]:
    """The files to judge, each with its age. The tools are read only if they are needed."""
    if named and max_age is not None:
        return [(path, max_age) for path in named]
    declared = declared_ages(scan(options))
    if named:
        by_real = {os.path.realpath(path): age for path, age in declared.items()}
        return [(path, by_real.get(os.path.realpath(path))) for path in named]
    asked: list[tuple[bytes, float | None]] = []
    for path, age in declared.items():
        if age is None and max_age is None:
            log.warning("%s is left out: its doctor-artifact has no TTL", os.fsdecode(path))
        else:
            asked.append((path, age if max_age is None else max_age))
    if not asked:
        raise Failure(
            f"no tool in {os.fsdecode(options.tools)} declares a file with a TTL",
            "name the files, or add `# doctor-artifact: PATH TTL` to their tools",
        )
    return asked


def liveness_status(files: Sequence[Liveness]) -> Status:
    states = {file.state for file in files}
    if states & {Freshness.FORGED, Freshness.STALE}:
        return Status.FORGERY
    return Status.CANNOT if Freshness.UNKNOWN in states else Status.OK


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

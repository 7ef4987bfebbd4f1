"""`liveness`: whether a file is fresh through real runs, or only through dry runs."""

import logging
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from enum import StrEnum
from typing import NamedTuple

from tracer.config.options import Options
from tracer.config.parsing import duration
from tracer.corpus.scan import Corpus, scan
from tracer.errors import Failure, Status
from tracer.store.entries import MtimeRecord
from tracer.store.reader import Reader
from tracer.system.owner import Owner

log = logging.getLogger(__name__)

_STORING_SECONDS = 4.0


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
    oldest = mtime if max_age is None else int((now - max_age) * 1e9)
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


def liveness_of(
    store: Reader | None, owner: Owner, path: bytes, max_age: float | None, may_wait: bool = False
) -> Liveness:
    # The mtime is read first, so that the record is at least as recent.
    real, mtime, problem = os.path.realpath(path), None, None
    try:
        with owner.acting():
            mtime = os.stat(path).st_mtime_ns
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        problem = error.strerror
    record = store.mtime_record(real) if store else MtimeRecord()
    found = judge_file(path, mtime, record, max_age, time.time(), problem)
    if not (may_wait and mtime and found.state is Freshness.UNKNOWN and store):
        return found
    observer = store.observer()
    if not observer or observer.stopped:
        return found
    # The observer may have yet to store this change.
    while (record.mtime or 0) < mtime and 0 <= time.time() - mtime / 1e9 < _STORING_SECONDS:
        time.sleep(0.05)
        record = store.mtime_record(real)
    return judge_file(path, max(mtime, record.mtime or 0), record, max_age, time.time())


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

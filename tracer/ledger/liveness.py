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
from tracer.results import Actor, LedgerEntry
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
    path: bytes, mtime: int, entries: list[LedgerEntry], max_age: float | None, now: float
) -> Liveness:
    """`entries` are the latest first. Without an age, only the file's last change is judged."""
    oldest = mtime if max_age is None else int((now - max_age) * 1e9)
    recent, last_real = [each for each in entries if each.mtime >= oldest], _last_real(entries)
    forgers = [each.program for each in recent if each.actor is Actor.DRY_RUN]
    is_unseen = not entries or entries[0].mtime != mtime
    if mtime < oldest:
        state = Freshness.STALE
    elif last_real is not None and last_real >= oldest:
        state = Freshness.ALIVE
    elif is_unseen or any(each.actor is Actor.UNKNOWN for each in recent):
        state = Freshness.UNKNOWN
    elif forgers:
        state = Freshness.FORGED
    else:  # A real run set this mtime, but to a later time than that of the change.
        state = Freshness.ALIVE if max_age is None else Freshness.UNKNOWN
    return Liveness(path, state, max_age, mtime, last_real, list(dict.fromkeys(forgers)))


def _last_real(entries: list[LedgerEntry]) -> int | None:
    real = (min(each.at, each.mtime) for each in entries if each.actor is Actor.REAL_RUN)
    return next(real, None)


def liveness_of(
    store: Reader | None, owner: Owner, path: bytes, max_age: float | None, may_wait: bool = False
) -> Liveness:
    """Judge a file as it is now. `may_wait` gives a running observer time to store a change."""

    def read() -> list[LedgerEntry]:
        entries = store.ledger_entries(os.path.realpath(path)) if store else []
        return [each for each in entries if each.sets_mtime]

    # The mtime is read first, so that the entries are at least as recent.
    try:
        with owner.acting():
            mtime = os.stat(path).st_mtime_ns
    except (FileNotFoundError, NotADirectoryError):
        return Liveness(path, Freshness.STALE, max_age, None, _last_real(read()), [])
    except OSError as error:
        last_real = _last_real(read())
        return Liveness(path, Freshness.UNKNOWN, max_age, None, last_real, [], error.strerror)
    found = judge_file(path, mtime, read(), max_age, time.time())
    observer = store.observer() if store and may_wait else None
    if found.state is not Freshness.UNKNOWN or not observer or observer.stopped:
        return found
    while True:
        entries = read()
        if entries and entries[0].mtime >= mtime:
            return judge_file(path, entries[0].mtime, entries, max_age, time.time())
        if not 0 <= time.time() - mtime / 1e9 < _STORING_SECONDS:
            return judge_file(path, mtime, entries, max_age, time.time())
        time.sleep(0.05)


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

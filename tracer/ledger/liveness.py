"""`liveness`: whether a file is fresh through a sign of life, or only through other changes."""

import os
import time
from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

from tracer.config.options import Options
from tracer.corpus.declarations import Unreadable, limits_of
from tracer.corpus.scan import Corpus, declared_path, scan
from tracer.errors import Failure, Status
from tracer.ledger.mtime import await_observer
from tracer.ledger.rules import Sign, rule_for, sign_of
from tracer.results import LedgerEntry
from tracer.store.reader import Reader


class Freshness(StrEnum):
    """Whether a file is recent, and through whose writes."""

    FORGED = "forged"
    STALE = "stale"
    UNKNOWN = "unknown"
    ALIVE = "alive"


class Question(NamedTuple):
    """A file to judge."""

    path: bytes
    max_age: float | None  # without one, only its last change is judged
    condition: bytes | None = None  # of its declaration


class Liveness(NamedTuple):
    """What is known of one file's freshness. Times are nanoseconds."""

    path: bytes
    state: Freshness
    max_age: float | None
    mtime: int | None
    last_life: LedgerEntry | None
    forged_by: list[bytes]  # within the age, the latest first
    rule: str | None = None  # the one that decided the state
    problem: str | None = None  # why its mtime could not be read
    condition: bytes | None = None

    @property
    def last_real(self) -> int | None:
        return self.last_life.time if self.last_life else None


def judge_file(
    path: bytes, mtime: int, entries: list[LedgerEntry], max_age: float | None, now: float
) -> Liveness:
    """Judge a file by its entries, the latest first."""
    oldest = mtime if max_age is None else int((now - max_age) * 1e9)
    recent, life = [each for each in entries if each.mtime >= oldest], _last_life(entries)
    false = [each for each in recent if sign_of(each) is Sign.NONE]
    # With an age, a real run that set the mtime ahead was a sign of life only when it did so.
    doubt = next((each for each in recent if each not in false), None)
    is_explained = bool(entries) and entries[0].mtime == mtime
    if mtime < oldest:
        state, rule = Freshness.STALE, None
    elif life and (life.time >= oldest if max_age is not None else life in recent and is_explained):
        state, rule = Freshness.ALIVE, rule_for(life).name
    elif is_explained and not doubt:
        state, rule = Freshness.FORGED, rule_for(false[0]).name
    else:
        is_named = is_explained and doubt and sign_of(doubt) is Sign.MAYBE
        state, rule = Freshness.UNKNOWN, rule_for(doubt).name if doubt and is_named else "unseen"
    forgers = (os.path.basename(each.script or each.program) for each in false)
    return Liveness(path, state, max_age, mtime, life, list(dict.fromkeys(forgers)), rule)


def _last_life(entries: list[LedgerEntry]) -> LedgerEntry | None:
    return next((each for each in entries if sign_of(each) is Sign.LIFE), None)


def liveness_of(
    store: Reader | None, options: Options, question: Question, may_wait: bool = False
) -> Liveness:
    """Judge a file as it is now. `may_wait` gives a running observer time to store a change."""
    path, max_age, condition = question

    def read() -> list[LedgerEntry]:
        entries = store.ledger_entries(os.path.realpath(path)) if store else []
        return [each for each in entries if each.sets_mtime]

    # The mtime is read first, so that the entries are at least as recent.
    try:
        with options.owner.acting():
            status = os.stat(path)
    except OSError as error:
        is_missing = isinstance(error, FileNotFoundError | NotADirectoryError)
        state, why = (Freshness.STALE, None) if is_missing else (Freshness.UNKNOWN, error.strerror)
        return Liveness(path, state, max_age, None, _last_life(read()), [], None, why, condition)
    found = judge_file(path, status.st_mtime_ns, read(), max_age, time.time())
    if may_wait and found.state is Freshness.UNKNOWN:
        await_observer(options.state, status.st_ctime_ns)
        entries = read()
        # A busy file has changed again meanwhile.
        is_later = entries and status.st_ctime_ns < entries[0].at <= time.time_ns()
        mtime = entries[0].mtime if is_later else status.st_mtime_ns
        found = judge_file(path, mtime, entries, max_age, time.time())
    return found._replace(condition=condition)


class Declarations(NamedTuple):
    """What the tools say of their files' ages."""

    files: list[Question]
    unreadable: list[Unreadable]  # with each path expanded


def declarations_of(corpus: Corpus, options: Options) -> Declarations:
    """Of a file's several limits, the shortest that has no condition wins."""
    files: dict[bytes, list[Question]] = {}
    unreadable: dict[Unreadable, None] = {}
    for declared in corpus.declarations.values():
        limits, faults = limits_of(declared)
        for written, seconds, condition in limits:
            path = declared_path(written, options)
            files.setdefault(path, []).append(Question(path, seconds, condition))
        for fault in faults:
            unreadable[fault._replace(path=fault.path and declared_path(fault.path, options))] = (
                None
            )
    chosen = (min(each, key=lambda q: (bool(q.condition), q.max_age)) for each in files.values())
    return Declarations(list(chosen), list(unreadable))


def questions_for(named: Sequence[bytes], max_age: float | None, options: Options) -> Declarations:
    """The files to judge, each with its age. The tools are read only if they are needed."""
    if named and max_age is not None:
        return Declarations([Question(path, max_age) for path in named], [])
    files, unreadable = declarations_of(scan(options), options)
    if named:
        ages = {os.path.realpath(each.path): each.max_age for each in files}
        real = [os.path.realpath(path) for path in named]
        return Declarations(
            [Question(path, ages.get(each)) for path, each in zip(named, real, strict=True)],
            [each for each in unreadable if each.path and os.path.realpath(each.path) in real],
        )
    if max_age is not None:
        without_ttl = {each.path: Question(each.path, None) for each in unreadable if each.path}
        every = without_ttl | {each.path: each for each in files}
        files = [each._replace(max_age=max_age) for each in every.values()]
    return Declarations(files, unreadable)


def nothing_declared(options: Options) -> Failure:
    return Failure(
        f"no tool in {os.fsdecode(options.tools)} declares a file with a TTL",
        "name the files, or add `# doctor-artifact: PATH TTL` to their tools",
    )


def liveness_status(files: Sequence[Liveness]) -> Status:
    states = {file.state for file in files if not file.condition}
    if states & {Freshness.FORGED, Freshness.STALE}:
        return Status.FORGERY
    return Status.CANNOT if Freshness.UNKNOWN in states else Status.OK

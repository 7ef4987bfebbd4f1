"""Enters in a run's history what containment changed about it, with root and without."""

import os
import stat
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress

from tracer import limits
from tracer.attribution.history import CONTENT, FileHistory, RunHistory
from tracer.containment.storage import is_nearly_full
from tracer.events import Action, Condition, Names
from tracer.results import Containment, Ending, Outcome
from tracer.runner.protocol import Contain
from tracer.system.paths import is_locked, open_regular

_JOURNAL_ENDINGS = (b"-wal", b"-journal")


def note_differences(
    run: RunHistory, ending: Ending, plan: Contain, names_at: Callable[[bytes], Names], began: float
) -> None:
    """`began` is a wall time."""
    seen = ending.containment
    run.blind += seen.problems
    if ending.outcome is Outcome.TOO_LARGE:
        run.lost["limit"] += 1
        run.blind.append(f"it was stopped for writing over {plan.limit // limits.MIB:,} MiB")
    elif is_nearly_full(plan.folder):
        run.blind.append("the disk of the private copy filled up, so a write may have failed")
    _mark_checkpoints(run, seen, names_at, began)
    later = {name for path in seen.after_difference for name in names_at(path)}
    for file in run.files.values():
        if file.own and file.names and later.issuperset(file.names):
            file.conditions.add(Condition.AFTER_DIFFERENCE)
    for condition, paths in ((Condition.REFUSED, seen.refused), (Condition.STALE, seen.stale)):
        for path in sorted(paths):
            run.add_condition(condition, names_at(path))


def _mark_checkpoints(
    run: RunHistory, seen: Containment, names_at: Callable[[bytes], Names], began: float
) -> None:
    """Mark what a SQLite reader did only because its copy of a live database had no other user.

    The last connection applies the journal to the database and removes it. A commit would have
    written the journal too.
    """
    journals = [path for path in seen.opened if path.endswith(_JOURNAL_ENDINGS)]
    if not journals:
        return
    by_name: dict[bytes, list[FileHistory]] = defaultdict(list)
    for file in run.files.values():
        for name in file.names:
            by_name[name].append(file)

    def files_at(path: bytes) -> list[FileHistory]:
        return [file for name in names_at(path) for file in by_name[name]]

    for path in journals:
        database = path.rpartition(b"-")[0]
        journal, content = files_at(path), files_at(database) + files_at(database + b"-shm")
        is_touched = seen.attempts and database in seen.attempts.timed
        if seen.opened.get(database) or is_touched or _is_abandoned(path, database, began):
            continue
        if any(CONTENT & (file.reported | file.traced) for file in journal):
            continue
        removers = {
            who for f in journal for who, it in f.own.items() if Action.DELETE in it.reported
        }
        writers = {who for f in content for who, it in f.own.items() if Action.WRITE in it.reported}
        for file in journal + content:
            for who in removers & writers & file.own.keys():
                file.own[who].is_checkpoint = not (file in files_at(database) and not file.after)


def _is_abandoned(journal: bytes, database: bytes, began: float) -> bool:
    """Whether the real journal was left by a crash, so that a reader would apply it there too."""
    with suppress(OSError), open(open_regular(database), "rb") as file:
        status = os.lstat(journal)
        is_old = stat.S_ISREG(status.st_mode) and status.st_ctime < began
        return is_old and not is_locked(file.fileno())
    return False

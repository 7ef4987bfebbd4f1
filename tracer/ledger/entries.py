"""Writing the ledger: entries from what the rules proved, and which of them the store keeps."""

import os
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping

from msgspec.structs import replace

from tracer import limits
from tracer.attribution.changes import ProvenChange
from tracer.attribution.history import READING, REMOVING, FileHistory
from tracer.events import Action, FileState
from tracer.results import Actor, FileEffect, LedgerEntry
from tracer.store.writer import Writer


def file_entries(
    file: FileHistory,
    op: Action,
    actor: Actor,
    program: bytes,
    earlier: Mapping[bytes, FileState | None],
) -> Iterator[LedgerEntry]:
    """One change to a file, under each of its names. `earlier` is what had each name before."""
    before, after = file.before, file.after
    if op in REMOVING and before:
        for name in set(file.names_before) - set(file.names_after):
            # A removal leaves no ctime to read.
            path, now = os.path.realpath(name), time.time_ns()
            yield LedgerEntry(path, now, actor, program, FileEffect.REMOVED, before.mtime, 0)
    elif op not in REMOVING and op is not Action.METADATA and after:
        is_renamed = op is Action.CREATE and before and before.mtime == after.mtime
        for name in file.names_after:
            old = earlier.get(name) or before
            effect = FileEffect.RENAMED if is_renamed else _effect(op, old, after)
            mtimes = old.mtime if old else None, after.mtime
            yield LedgerEntry(os.path.realpath(name), after.ctime, actor, program, effect, *mtimes)


def _effect(op: Action, old: FileState | None, new: FileState) -> FileEffect:
    if op is Action.TOUCH:
        return FileEffect.TOUCHED
    if old is None or new.size > old.size:
        return FileEffect.EXTENDED
    return FileEffect.SHORTENED if new.size < old.size else FileEffect.REWRITTEN


def run_entries(tool: bytes, changes: Collection[ProvenChange]) -> Iterator[LedgerEntry]:
    """What a run that we started did to durable files."""
    earlier = {name: each.file.before for each in changes for name in each.file.names_before}
    durable = (each for each in changes if each.category.durable and each.file.is_regular)
    for file, op, landed in dict.fromkeys((c.file, c.op, c.activity.landed) for c in durable):
        # Only the observer can tell whether another writer is a dry run too.
        is_shared = landed and file.outside_ops - READING
        for entry in file_entries(file, op, Actor.DRY_RUN, tool, earlier):
            yield replace(entry, landed=landed)
            if is_shared:
                yield replace(entry, actor=Actor.UNKNOWN, program=b"")


def add_entries(store: Writer, entries: Iterable[LedgerEntry]) -> None:
    """Add to the ledger, inside a transaction."""
    by_path: dict[bytes, list[LedgerEntry]] = defaultdict(list)
    for entry in entries:
        by_path[entry.path].append(entry)
    for path, new in by_path.items():
        known = [*reversed(new), *store.ledger_entries(path)]
        store.save_ledger_entries(path, _latest([*known, *_unseen(new, known)]))


def _unseen(new: list[LedgerEntry], known: list[LedgerEntry]) -> Iterator[LedgerEntry]:
    """An entry for each mtime that a change found on the file, and that nobody was seen to set."""
    explained = {entry.mtime for entry in known if entry.sets_mtime}
    for entry in new:
        if entry.landed and (found := entry.mtime_before) is not None and found not in explained:
            at = min(found, entry.at)
            yield LedgerEntry(entry.path, at, Actor.UNKNOWN, b"", FileEffect.TOUCHED, None, found)


def _latest(entries: list[LedgerEntry]) -> list[LedgerEntry]:
    """Each program's latest entry of each kind, the latest first.

    Kinds never push each other out, so no number of dry runs can hide a real one.
    """
    now = time.time_ns()
    kept: dict[object, LedgerEntry] = {}
    programs: Counter[object] = Counter()
    # An entry from the future was made before the clock was set back.
    for entry in sorted(entries, key=lambda entry: (entry.at > now, -entry.at)):
        kind = (entry.actor, entry.effect, entry.landed)
        if (kind, entry.program) not in kept and programs[kind] < limits.LEDGER_PROGRAMS:
            kept[kind, entry.program] = entry
            programs[kind] += 1
    return list(kept.values())

"""Writing the ledger: entries from what the rules proved, and which entries the store keeps."""

import os
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator

from msgspec.structs import replace

from tracer import limits
from tracer.attribution.changes import ProvenChange
from tracer.attribution.history import READING, REMOVING, FileHistory
from tracer.events import Action, FileState
from tracer.ledger.rules import last_sign_of_life
from tracer.results import Actor, FileEffect, LedgerEntry
from tracer.store.writer import Writer


def run_entries(tool: bytes, changes: Collection[ProvenChange]) -> Iterator[LedgerEntry]:
    """What a run that we started did to durable files."""
    earlier = {name: each.file.before for each in changes for name in each.file.names_before}
    durable = (each for each in changes if each.category.durable and each.file.is_regular)
    for file, op, landed in dict.fromkeys((c.file, c.op, c.activity.landed) for c in durable):
        for name, effect, state in _effects(file, op):
            old = earlier.get(name) or file.before
            path, mtimes = os.path.realpath(name), (old.mtime if old else None, state.mtime)
            entry = LedgerEntry(path, state.ctime, Actor.DRY_RUN, tool, effect, *mtimes, landed)
            yield entry
            # Only the observer can tell whether another writer is a test too.
            if landed and file.outside_ops - READING:
                effect = FileEffect.REWRITTEN
                yield replace(entry, actor=Actor.UNKNOWN, program=b"", effect=effect)


def _effects(file: FileHistory, op: Action) -> Iterator[tuple[bytes, FileEffect, FileState]]:
    """One change to a file, under each of its names."""
    before, after = file.before, file.after
    if op in REMOVING and before:
        gone = before._replace(ctime=time.time_ns())  # A removal leaves no ctime to read.
        for name in set(file.names_before) - set(file.names_after):
            yield name, FileEffect.REMOVED, gone
    elif op not in REMOVING and op is not Action.METADATA and after:
        if op is Action.CREATE and before and before.mtime == after.mtime:
            effect = FileEffect.RENAMED
        elif op is Action.TOUCH:
            effect = FileEffect.TOUCHED
        else:
            has_grown = not before or after.size > before.size
            effect = FileEffect.EXTENDED if has_grown else FileEffect.REWRITTEN
        yield from ((name, effect, after) for name in file.names_after)


def add_entries(store: Writer, entries: Iterable[LedgerEntry]) -> None:
    """Add to the ledger, inside a transaction."""
    by_path: dict[bytes, list[LedgerEntry]] = defaultdict(list)
    for entry in entries:
        by_path[entry.path].append(entry)
    for path, new in by_path.items():
        known = store.ledger_entries(path)
        for entry in new:
            known = [_with_own_trim(entry, known), *_unseen(entry, known), *known]
        kept = _latest(known)
        store.save_ledger_entries(path, kept, *last_sign_of_life(kept))


def _with_own_trim(entry: LedgerEntry, known: list[LedgerEntry]) -> LedgerEntry:
    """A file that no tool owns belongs to the scripts that add to it."""
    if entry.effect is not FileEffect.TRIMMED or entry.is_owned or not entry.script:
        return entry
    adders = {e.script for e in known if e.actor.is_real and e.effect is FileEffect.EXTENDED}
    return replace(entry, actor=Actor.OWNER) if entry.script in adders else entry


def _unseen(entry: LedgerEntry, known: list[LedgerEntry]) -> list[LedgerEntry]:
    """An entry for the mtime that a change found on the file, if nobody was seen to set it."""
    found = entry.mtime_before
    if found is None or not entry.landed or any(e.mtime == found and e.sets_mtime for e in known):
        return []
    at = min(found, entry.at)
    return [LedgerEntry(entry.path, at, Actor.UNKNOWN, b"", FileEffect.TOUCHED, None, found)]


def _latest(entries: list[LedgerEntry]) -> list[LedgerEntry]:
    """Each program's latest entry of each kind, the latest first.

    Kinds never push each other out, so no number of dry runs can hide a real one.
    """
    now = time.time_ns()
    kept: dict[object, LedgerEntry] = {}
    programs: Counter[object] = Counter()
    # An entry from the future was made before the clock was set back.
    for entry in sorted(entries, key=lambda entry: (entry.at > now, -entry.at)):
        kind = (entry.actor, entry.effect, entry.landed, entry.is_owned)
        key = (kind, entry.program, entry.script)
        if key not in kept and programs[kind] < limits.LEDGER_PROGRAMS:
            kept[key] = entry
            programs[kind] += 1
    return list(kept.values())

"""The observer's ledger entries: each durable file's reports, collected between two checkpoints."""

import os
import stat
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from tracer import limits
from tracer.attribution.history import ADDING, READING, REMOVING
from tracer.backends.execs import stream_key
from tracer.events import FILE_TIME_TICK, Action, FanotifyEvent, FileId, FileState, Traced
from tracer.ledger.changes import WRITING, Act, Change, Text, Writer, effects
from tracer.ledger.rules import Sign, sign_of
from tracer.results import Actor, FileEffect, LedgerEntry
from tracer.system.paths import open_regular
from tracer.tracing.writers import Writers
from tracer.watch.index import Index

# A shell creates or empties a redirected file before the exec that shows whose output it is.
_REDIRECT_NANOSECONDS = 300_000_000
_CALL_NANOSECONDS = 50_000_000  # from a write to its report, on a busy machine
# A program that empties or removes a file may take this long to put the text back.
_REFILL_NANOSECONDS = 5_000_000_000
_TAILS_AT_A_CHECKPOINT = 16  # of logs that have only grown; the rest wait for a quieter one
_TRACED = WRITING | {Action.TOUCH, Action.WRITE_STARTED, Action.POSSIBLE_WRITE}
_NAMING = ADDING | REMOVING
_NOBODY = frozenset[bytes]()


class _Source(NamedTuple):
    """A process and a file that it changed."""

    pid: int
    file: FileId
    writer: Writer | None  # None for a process outside the trees, which is looked up later
    before_exec: bool = False  # it then became a dry run

    @property
    def key(self) -> int:
        return stream_key(self.file.device, self.file.inode)


@dataclass(slots=True)
class _Pending:
    """What has happened at one path since its last entries."""

    since: int  # no report is older. CLOCK_MONOTONIC nanoseconds, as is `seen`.
    seen: int = field(default_factory=time.monotonic_ns)
    was_empty: bool = False  # or missing. Its wait then begins again.
    ops: dict[_Source, frozenset[Action]] = field(default_factory=dict)
    samples: dict[int, bytes] = field(default_factory=dict)  # by pid
    file: FileId | None = None  # the one that was there before, and its state
    before: FileState | None = None


class _Tail(NamedTuple):
    """The end of a file's text."""

    mtime: int  # 0 once that text is gone
    text: Text
    gone_at: int = 0  # when that file was emptied or removed


class MtimeLog:
    """The reports that have not yet been turned into entries."""

    def __init__(self, index: Index, writers: Writers, is_durable: Callable[[bytes], bool]) -> None:
        self._index, self._writers, self._is_durable = index, writers, is_durable
        self._owners: Mapping[bytes, Set[bytes]] = {}
        self._reports: dict[FileId, list[tuple[_Source, FanotifyEvent, int]]] = {}
        self._samples: dict[tuple[FileId, int], bytes] = {}
        self._pending: dict[bytes, _Pending] = {}
        self._paths: dict[bytes, bytes | None] = {}  # of each name, if it is durable
        self._link_changes, self._began = index.link_changes, time.time_ns()
        self._has_loss, self._taken_at = False, time.monotonic_ns()
        self._tails: dict[bytes, _Tail] = {}
        self._unread: dict[bytes, FileState] = {}
        # By inode and mtime, for a file that is renamed later.
        self._false_signs: dict[tuple[int, int], list[LedgerEntry]] = {}
        self.is_waiting = False  # whether a test's change is held back
        self._drained = 0
        self.entered_until = 0  # every change before this file time has its entries

    def set_owners(self, owners: Mapping[bytes, Set[bytes]]) -> None:
        """Give the tools that own each path, and read the files that a trim is likeliest in."""
        is_first, self._owners = not self._tails, owners
        self._paths.clear()
        files = self._index.by_path
        newest = sorted(
            (node.state.mtime, path) for path, node in files.items() if is_first and node.state
        )
        others = (path for _, path in reversed(newest) if self._has_durable_name(path))
        for path in (*reversed([*islice(others, limits.TAILS // 2)]), *owners):
            if path not in self._tails and (state := self._state_at(path)):
                self._remember(path, state, _read_tail(path, state))

    def add(
        self, report: FanotifyEvent, since: int, writer: Writer | None, before_exec: bool
    ) -> None:
        """`writer` is given for a process that may be in a tree."""
        if not report.ops <= READING and report.type in (stat.S_IFREG, 0):
            source = _Source(report.pid, report.file, writer, before_exec)
            self._reports.setdefault(report.file, []).append((source, report, since))

    def add_trace(self, traced: Traced, writer: Writer) -> None:
        """The probes can see a change before fanotify reports it, or where it never does."""
        if traced.sample:
            self._samples[traced.file, traced.pid] = traced.sample
        if traced.op in _TRACED and (node := self._index.by_id.get(traced.file)):
            names = self._index.names_of(node)
            report = FanotifyEvent(traced.pid, frozenset({traced.op}), node.id, names, node.type)
            self.add(report, self._taken_at, writer, before_exec=False)

    def add_loss(self) -> None:
        """Reports are missing, so anybody may have changed these files too."""
        self._has_loss = True
        self._paths.clear()

    def take(self, baseline: int, drained: int, is_last: bool) -> list[LedgerEntry]:
        """The entries since that baseline. The index must have been refreshed.

        Every report up to the file time `drained` has been added.
        """
        self._writers.refresh()
        self._sort_reports(baseline)
        entries: list[LedgerEntry] = []
        self.is_waiting, self._drained = False, drained
        self._taken_at = now = time.monotonic_ns()
        for path, pending in list(self._pending.items()):
            after = self._state_at(path)
            if not (after and after.size) and not pending.was_empty:
                pending.seen, pending.was_empty = now, True
            may_wait = now - pending.seen < _REDIRECT_NANOSECONDS and not is_last
            # Its state may be that of a change whose report is yet to come.
            is_ahead = after and (after.ctime >= drained or self._is_stale(path))
            if may_wait and is_ahead:
                self.is_waiting |= any(source.writer for source in pending.ops)
                continue
            found = self._append(path, pending, after)
            if found is None:
                acts = list(self._acts(path, pending))
                if may_wait and _may_mislead(after, acts, drained):
                    continue
                found = self._entries(path, pending, after, acts, bool(is_ahead))
            entries += found
            del self._pending[path]
        held = [
            each.since + time.time_ns() - now - FILE_TIME_TICK for each in self._pending.values()
        ]
        self.entered_until = min([drained, *held])
        for path in [*islice(self._unread, _TAILS_AT_A_CHECKPOINT)]:
            self._remember(path, self._unread[path], _read_tail(path, self._unread[path]))
        return entries

    def _sort_reports(self, baseline: int) -> None:
        """Enter the new reports under the paths that they bear on."""
        if self._link_changes != self._index.link_changes or len(self._paths) > limits.ENTRIES:
            self._link_changes, self._paths = self._index.link_changes, {}
        new: set[bytes] = set()
        for file, reports in self._reports.items():
            state, names = self._index.at_start(baseline, file)
            for name in {name for _, report, _ in reports for name in report.names}:
                if not (path := self._path_of(name)):
                    continue
                if path not in self._pending:
                    self._pending[path] = _Pending(min(since for *_, since in reports))
                    new.add(path)
                pending = self._pending[path]
                if path in new and name in names:
                    pending.file, pending.before = file, state
                for source, report, _ in reports:
                    if ops := report.ops if name in report.names else report.ops - _NAMING:
                        pending.ops[source] = ops | pending.ops.pop(source, ops)
                    if source.writer and (sample := self._samples.get((file, source.pid))):
                        pending.samples[source.pid] = sample
        if self._has_loss:
            unknown = _Source(0, FileId(0, 0, 0), Writer(Actor.UNKNOWN))
            for pending in self._pending.values():
                pending.ops[unknown] = frozenset({Action.WRITE})
        self._reports, self._samples, self._has_loss = {}, {}, False

    def _append(
        self, path: bytes, pending: _Pending, after: FileState | None
    ) -> list[LedgerEntry] | None:
        """The entry of a real run's append, found with little work. None for anything else."""
        before, (source, ops) = pending.before, next(reversed(pending.ops.items()))
        if not (before and after and after.size > before.size > 0 and Action.WRITE in ops):
            return None
        if any(each.writer or each.file != source.file for each in pending.ops):
            return None
        owners = self._owners.get(path, _NOBODY)
        writer = self._writers.of(source.pid, owners, pending.since, source.before_exec)
        if not writer.actor.is_real:
            return None
        # The last writer may have put the same text back, after a test had added to it.
        if len(pending.ops) > 1 and self._has_truncated(source, pending.since):
            return None
        self._unread[path] = after
        return [self._entry(path, writer, FileEffect.EXTENDED, before, after)]

    def _has_truncated(self, source: _Source, since: int) -> bool:
        return self._writers.has_truncated(source.pid, source.key, since)

    def _acts(self, path: bytes, pending: _Pending) -> Iterator[Act]:
        """What each process did. A redirection counts for the program that it was made for."""
        owners, writers, since = self._owners.get(path, _NOBODY), self._writers, pending.since
        moves = enumerate(pending.ops.items())
        moved_at = {source.file: place for place, (source, ops) in moves if Action.MOVE_IN in ops}
        for place, (source, ops) in enumerate(pending.ops.items()):
            writer = source.writer or writers.of(source.pid, owners, since, source.before_exec)
            is_real = writer.actor is Actor.REAL_RUN
            is_on_new_file = is_real and place <= moved_at.get(source.file, -1)
            rewrites = is_on_new_file or self._has_truncated(source, since)
            if is_real and (program := writers.redirected_by(source.pid, source.key, since)):
                appends = program.exec.outputs[source.key].appends
                rewrites |= not appends
                if not (appends and Action.WRITE in ops):
                    writer = writers.of(program.exec.pid, owners, since)
            if is_real and ops <= _NAMING and source.file == pending.file:
                ops &= REMOVING  # It only put the file back.
            cuts = is_real and rewrites and writers.only_cuts(source.pid, source.key, path, since)
            yield Act(writer, ops, source.key, rewrites, cuts, pending.samples.get(source.pid, b""))

    def _entries(
        self,
        path: bytes,
        pending: _Pending,
        after: FileState | None,
        acts: list[Act],
        is_ahead: bool,
    ) -> list[LedgerEntry]:
        before, new = pending.before, _read_tail(path, after) if after else Text(0, b"")
        is_refill = bool(new.size) and any(act.rewrites or act.ops & ADDING for act in acts)
        old = self._text_before(path, before, is_refill)
        if after and new.size:
            self._remember(path, after, new)
        elif old and old.size:
            self._remember_lost(path, old, acts)
        if not after:
            return list(self._before_removal(path, before, acts))
        is_only_named = all(act.writer.actor.is_real and act.ops <= _NAMING for act in acts)
        if is_only_named and (earlier := self._false_signs.get((after.inode, after.mtime))):
            found = before.mtime if before else None
            return [replace(e, path=path, at=after.ctime, mtime_before=found) for e in earlier]
        if is_only_named and after.mtime < self._began:
            return [self._entry(path, acts[-1].writer, FileEffect.RENAMED, before, after)]
        has_new_mtime = not before or before.mtime != after.mtime
        is_owned, is_touched = path in self._owners, after.atime == after.mtime
        change = Change(old, None if is_ahead else new, has_new_mtime, is_touched, is_owned, acts)
        entries = [self._entry(path, *e, before, after) for e in dict.fromkeys(effects(change))]
        if entries and all(sign_of(entry) is not Sign.LIFE for entry in entries):
            if self._writers.is_mapped_by_others(path, (after.device, after.inode)):
                unknown = Writer(Actor.UNKNOWN)
                entries.append(self._entry(path, unknown, FileEffect.REWRITTEN, before, after))
            if len(self._false_signs) >= limits.LEDGER_FILES:
                del self._false_signs[next(iter(self._false_signs))]
            self._false_signs[after.inode, after.mtime] = entries
        return entries

    def _before_removal(
        self, path: bytes, before: FileState | None, acts: list[Act]
    ) -> Iterator[LedgerEntry]:
        """The entries of a file that is gone. A write to it may still have been a sign of life."""
        if not before:
            return
        # It left no times to read. A file that takes its place will have later ones.
        at = self._drained - FILE_TIME_TICK
        gone = before._replace(mtime=at, ctime=at)
        yield self._entry(path, acts[-1].writer, FileEffect.REMOVED, before, gone)
        for each in effects(Change(None, None, True, False, path in self._owners, acts)):
            if sign_of(entry := self._entry(path, *each, before, gone)) is not Sign.NONE:
                yield entry

    def _entry(
        self,
        path: bytes,
        writer: Writer,
        effect: FileEffect,
        before: FileState | None,
        after: FileState,
    ) -> LedgerEntry:
        actor, program, script = writer
        found, is_owned = before.mtime if before else None, path in self._owners
        return LedgerEntry(
            path, after.ctime, actor, program, effect, found, after.mtime, True, script, is_owned
        )

    def _text_before(self, path: bytes, before: FileState | None, is_refill: bool) -> Text | None:
        tail = self._tails.get(path)
        if before and before.size:
            is_current = tail and (tail.mtime, tail.text.size) == (before.mtime, before.size)
            return tail.text if tail and is_current else Text(before.size, None)
        # The file may have been looked at in the middle of a rewrite, even before its report.
        age = time.monotonic_ns() - tail.gone_at if tail and tail.gone_at else 0
        if tail and is_refill and age < _REFILL_NANOSECONDS:
            return tail.text
        return Text(0, b"") if before else None

    def _remember_lost(self, path: bytes, text: Text, acts: list[Act]) -> None:
        """Keep the text of a file that is now empty or gone, in case a real run puts it back."""
        real = [act.writer.actor.is_real for act in acts]
        if self._tails.pop(path, None) and any(real):
            # If a test has changed it too, any text that comes back may be the test's.
            lost = text if all(real) else Text(sys.maxsize, None)
            self._tails[path] = _Tail(0, lost, time.monotonic_ns())

    def _remember(self, path: bytes, state: FileState, text: Text) -> None:
        self._unread.pop(path, None)
        self._tails.pop(path, None)
        self._tails[path] = _Tail(state.mtime, text)
        if len(self._tails) > limits.TAILS:
            unowned = (each for each in self._tails if each not in self._owners)
            del self._tails[next(unowned, next(iter(self._tails)))]

    def _path_of(self, name: bytes) -> bytes | None:
        if name not in self._paths:
            self._paths[name] = os.path.realpath(name) if self._is_durable(name) else None
        return self._paths[name]

    def _has_durable_name(self, path: bytes) -> bool:
        return bool(self._state_at(path)) and any(map(self._is_durable, self._index.names_at(path)))

    def _state_at(self, path: bytes) -> FileState | None:
        node = self._index.by_path.get(path)
        return node.state if node and node.type == stat.S_IFREG else None

    def _is_stale(self, path: bytes) -> bool:
        """Whether the file has moved on, so that its state could not be read again."""
        return self._index.by_path[path] in self._index.stale


def _may_mislead(after: FileState | None, acts: list[Act], drained: int) -> bool:
    """Whether a stranger's change may yet turn out to be a test's.

    An exec may show for whose output the file was emptied, or a write may still be under way.
    """
    is_unsettled = not after or not after.size or drained - after.ctime < _CALL_NANOSECONDS
    return is_unsettled and any(act.writer.actor is Actor.REAL_RUN for act in acts)


def _read_tail(path: bytes, state: FileState) -> Text:
    """Its tail is None if the file is no longer in that state."""
    flags = os.O_RDONLY | os.O_NOATIME | os.O_NOFOLLOW
    with suppress(OSError), open(open_regular(path, flags), "rb", buffering=0) as file:
        start = max(0, state.size - limits.TAIL_BYTES)
        tail = os.pread(file.fileno(), state.size - start, start)
        now = os.fstat(file.fileno())
        if (now.st_mtime_ns, now.st_size) == (state.mtime, state.size):
            return Text(state.size, tail)
    return Text(state.size, None)

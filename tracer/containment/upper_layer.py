"""A private copy without root. Its events come from inotify and the overlay's upper layer.

A file is copied up as soon as it is opened for writing, with whatever outsiders have made of it by
then. So a copy that differs from the snapshot proves something only if the real file has stayed as
it was. Otherwise the proof must come from inotify, or from the run's system calls. Nothing says
which process acted, so all goes to the first.
"""

import errno
import filecmp
import os
import stat
import time
from collections.abc import Iterable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from itertools import islice, takewhile

from tracer import limits
from tracer.attribution.history import RunHistory
from tracer.containment.copy import Copy, Overlays
from tracer.containment.diff import common_length
from tracer.containment.snapshot import DiskSnapshot, differs, state_now
from tracer.events import (
    Action,
    Blind,
    BytesWritten,
    Condition,
    Event,
    FanotifyBatch,
    FanotifyEvent,
    FileId,
    FileState,
    Lost,
    Traced,
)
from tracer.results import Attempts, Ending
from tracer.runner.namespace import is_copied_up, is_opaque, is_whiteout
from tracer.system import inotify
from tracer.system.libc import is_privileged
from tracer.system.paths import open_regular, with_folders_above
from tracer.watch.index import read_named_pid, state_of

_NAME_OPS = {
    inotify.CREATE: Action.CREATE,
    inotify.MOVED_TO: Action.MOVE_IN,
    inotify.DELETE: Action.DELETE,
    inotify.MOVED_FROM: Action.MOVE_OUT,
}
_FILE_OPS = {inotify.MODIFY: Action.WRITE, inotify.ATTRIB: Action.METADATA}
_NOBODY = 65534
_MASK = sum(_NAME_OPS) | sum(_FILE_OPS) | inotify.ONLY_FOLDER | inotify.NOT_AFTER_UNLINK


@dataclass(slots=True)
class _PathActivity:
    """What inotify reported at one path."""

    first: Action | None = None  # the first and the last time that the name was given or taken away
    last: Action | None = None
    on_old: set[Action] = field(default_factory=set)  # to the file that had the name before `first`
    on_new: set[Action] = field(default_factory=set)  # to the one that has had it since `last`
    temporary: int | None = None  # the type of a file that was given the name and lost it again
    on_temporary: set[Action] = field(default_factory=set)

    def note(self, mask: int) -> None:
        if op := _FILE_OPS.get(mask & ~inotify.IS_FOLDER):
            (self.on_new if self.first else self.on_old).add(op)
        elif op := _NAME_OPS.get(mask & ~inotify.IS_FOLDER):
            if self.last in (Action.CREATE, Action.MOVE_IN):
                self.temporary = stat.S_IFDIR if mask & inotify.IS_FOLDER else stat.S_IFREG
                self.on_temporary |= self.on_new
            self.first, self.last, self.on_new = self.first or op, op, set()


class UpperLayer(Copy):
    """What a run without root has left in its overlays, and what inotify reported there."""

    def __init__(self, overlays: Overlays, snapshot: DiskSnapshot) -> None:
        self._snapshot, self._pid, self._attempts = snapshot, 0, Attempts()
        self._watched: set[bytes] = set()
        self._activity: dict[bytes, _PathActivity] = {}
        # What the upper layer holds at the end, by real path. None is a whiteout.
        self._upper: dict[bytes, FileState | None] = {}
        self._made_folders: set[bytes] = set()
        self._sizes: dict[bytes, int] = {}  # of the real files, when they were copied
        self._changed: set[bytes] = set()
        self._unwatched: list[bytes] = []
        self._paths: dict[FileId, list[bytes]] = {}
        self._reports: list[FanotifyEvent] = []
        self._events: list[Event] = []
        super().__init__(overlays, snapshot.index)
        self._watch()

    def _watch(self) -> None:
        self.inotify = self.undo.enter_context(closing(inotify.Inotify()))
        shared = set(self.plan.shared)
        for layer in self.plan.layers:
            if not self.plan.is_walked(layer):  # for the control
                with suppress(PermissionError):
                    self.inotify.watch(self.locate(layer), inotify.ATTRIB, layer)
        for path, state in self._snapshot.states.items():
            # In a shared folder, outsiders' operations would be reported too.
            is_private = stat.S_ISDIR(state.mode) and shared.isdisjoint(with_folders_above(path))
            if is_private and self.plan.layer_of(path):
                try:
                    self.inotify.watch(self.locate(path), _MASK, path)
                    self._watched.add(path)
                except OSError as error:
                    if error.errno in (errno.ENOSPC, errno.ENOMEM):
                        raise

    def write_control(self) -> None:
        self._events += self.drain()  # or the run's own chmod could be taken for the control
        super().write_control()

    def drain(self) -> list[Event]:
        """Only losses. What a notice means depends on what the upper layer holds at the end."""
        events: list[Event] = []
        for path, mask in self.inotify.read():
            if mask & inotify.OVERFLOW or len(self._activity) > limits.CHANGED_FILES:
                events.append(Lost("inotify", 1, self._tree))
            elif path in self.missing_controls:
                self.missing_controls.remove(path)
            elif self.plan.is_walked(path):
                self._activity.setdefault(path, _PathActivity()).note(mask)
        return events

    def paths_of(self, file: FileId) -> list[bytes] | None:
        return self._paths.get(file)

    def last_events(self, run: RunHistory, ending: Ending) -> list[Event]:
        self._pid = ending.pid or run.parent
        self._attempts = ending.containment.attempts or Attempts()
        self._sizes = ending.containment.sizes
        try:
            self._read_upper()
        except OSError as error:
            self._events.append(Blind(f"its copy could not be read to the end ({error.strerror})"))
        # In this order a folder comes before what is in it.
        for path in sorted({*self._upper, *self._activity}):
            (self._report_path if self.plan.is_walked(path) else self._compare)(path)
        self._index.open_baseline(self._tree)  # Outsiders' new files count as they are now.
        return [FanotifyBatch(0, time.monotonic_ns(), self._reports, self._tree), *self._events]

    def amend(self, run: RunHistory) -> None:
        for file in run.files.values():
            if node := self._index.by_id.get(file.id):
                file.names |= dict.fromkeys(self._snapshot.names_of(node.paths[0]))
            for activity in file.own.values():
                activity.in_copy = activity.in_upper_layer = True

    def note_blind_spots(self, run: RunHistory, ending: Ending, began: float) -> None:
        super().note_blind_spots(run, ending, began)
        snapshot, names_at = self._snapshot, self._index.names_at
        for path in self._unwatched:
            run.add_condition(Condition.UNWATCHED, names_at(path))
        for path, state in snapshot.changed_outside(self.plan):
            # Its type and size decide whether its names count.
            file = run.add_condition(Condition.BYPASSED, snapshot.names_of(path))
            file.before, file.type = state, stat.S_IFDIR if stat.S_ISDIR(state.mode) else file.type
        unmapped = set(snapshot.unmapped(self.plan, self._attempts.writable - self._changed))
        for path in sorted(unmapped):
            run.add_condition(Condition.UNMAPPED, snapshot.names_of(path))
        for path in sorted(self._attempts.bypassed):
            run.add_condition(Condition.BYPASSED, names_at(path))
        for path in sorted(filter(self._was_refused, self._attempts.changing)):
            run.add_condition(Condition.REFUSED, names_at(path)).conditions.add(Condition.UNMAPPED)
        for path in sorted(ending.containment.opened.keys() - self._upper.keys()):
            if not unmapped.isdisjoint((path, os.path.dirname(path))):
                refused = run.add_condition(Condition.REFUSED, names_at(path))
                refused.conditions.add(Condition.UNMAPPED)

    def _was_refused(self, path: bytes) -> bool:
        """Whether a change that the real folder allows has failed, for an id that is unmapped."""
        if path in self._upper or self.plan.is_walked(path) or is_privileged():
            return False
        folder = os.path.dirname(path)
        uncopied = takewhile(lambda each: each not in self._upper, with_folders_above(path))
        owners = {state.owner for each in uncopied if (state := state_now(each))}
        # An unmapped id reads as nobody's, so for that user any file may have one.
        is_foreign = owners - {(os.geteuid(), os.getegid())} or (owners and os.geteuid() == _NOBODY)
        return bool(is_foreign) and (os.access(path, os.W_OK) or os.access(folder, os.W_OK))

    def _compare(self, path: bytes) -> None:
        """Report on a path outside the walked folders, from the upper layer and the real file."""
        after, real, nothing = self._upper[path], self._snapshot.learn(path), _PathActivity()
        if not after:
            self._report_removed(path)
        elif not real:
            is_moved_here = path in self._attempts.changing and path not in self._sizes
            if is_moved_here or not (self._is_copy(path) or path in self.plan.layers):
                self._report_added(path, after, Action.CREATE, nothing)
            elif stat.S_ISREG(after.mode):  # Another program has removed the real one.
                self._unwatched.append(path)
        elif stat.S_IFMT(real.mode) != stat.S_IFMT(after.mode) or _text(real) != _text(after):
            self._report_removed(path, Action.REPLACE)
            self._report_added(path, after, Action.MOVE_IN, nothing)
        elif stat.S_ISDIR(after.mode):
            self._compare_folder(path, real, after)
        elif stat.S_ISREG(after.mode):
            self._compare_file(path, real, after)

    def _compare_folder(self, path: bytes, real: FileState, after: FileState) -> None:
        if real.mode != after.mode and real.owner[0] == after.owner[0]:
            self._report_real(path, [Action.METADATA])
        # One that the run has removed and made again hides all that the real one holds.
        if os.path.dirname(path) in self._made_folders or is_opaque(self.plan.upper_of(path)):
            self._made_folders.add(path)
            with suppress(OSError):
                for child in {path + b"/" + name for name in os.listdir(path)} - self._upper.keys():
                    self._report_removed(child)

    def _compare_file(self, path: bytes, real: FileState, after: FileState) -> None:
        copy, is_timed = self.locate(path), path in self._attempts.timed
        if path not in self._snapshot.states:  # Another program has changed it too.
            is_whole = after.size >= self._sizes.get(path, real.size) and _starts_with(path, copy)
            if is_timed or real.mode != after.mode or not is_whole:
                self._unwatched.append(path)
            return
        ops = [Action.METADATA] if real.mode != after.mode else []
        is_kept = after.size >= real.size and _starts_with(copy, path)
        if differs(real, after) or not is_kept:
            is_touch = is_timed and is_kept and after.size == real.size
            ops.append(Action.TOUCH if is_touch else Action.WRITE)
        file = self._report_real(path, ops)
        if is_kept and after.size > real.size:
            self._count(file, real.size, after.size)

    def _report_removed(self, top: bytes, how: Action = Action.DELETE) -> None:
        """Report a real file or folder as removed, with the first of what lies in it."""
        found = [top]
        for path in islice(found, limits.LISTED_BELOW_REMOVED):
            if state := self._snapshot.learn(path):
                self._report_real(path, [how if path == top else Action.DELETE])
                if stat.S_ISDIR(state.mode):
                    with suppress(OSError):
                        found += [path + b"/" + name for name in sorted(os.listdir(path))]

    def _read_upper(self) -> None:
        waiting = [layer for layer in self.plan.layers if layer not in self.plan.shared]
        while waiting:
            upper = self.plan.upper_of(path := waiting.pop())
            if path in self.plan.layers and not os.path.exists(upper):
                continue  # It could get no overlay, and is read-only.
            status = os.lstat(upper)
            self._upper[path] = None if is_whiteout(status) else state_of(upper, status)
            if stat.S_ISDIR(status.st_mode):
                waiting += [path + b"/" + name for name in os.listdir(upper)]

    def _report_path(self, path: bytes) -> None:
        folder, seen = os.path.dirname(path), self._activity.get(path) or _PathActivity()
        before, after = self._snapshot.states.get(path), self._upper.get(path)
        is_watched = path in self.plan.layers or self._was_watched(folder)
        added: Action | None = None
        removed: Action | None = None
        if seen.first in (Action.DELETE, Action.MOVE_OUT):
            removed = seen.first
        elif seen.first is Action.MOVE_IN and before:
            removed = Action.REPLACE
        elif path in self._upper and not after and not seen.first:
            removed = Action.DELETE
        if after and (seen.first or folder in self._made_folders):
            added = Action.MOVE_IN if seen.last is Action.MOVE_IN else Action.CREATE
        elif after and not is_watched and not self._is_copy(path) and not os.path.lexists(path):
            added = Action.CREATE
        if added and after and stat.S_ISDIR(after.mode):
            self._made_folders.add(path)
        if seen.temporary:
            ops = [Action.CREATE, *seen.on_temporary & {Action.WRITE}, Action.DELETE]
            self._report(self._snapshot.new_id(), path, ops, seen.temporary)
        if added and removed and before and after and self._is_back(path, before, after, seen):
            self._report_real(path, [removed, added])
            return
        if removed:
            self._report_real(path, [*seen.on_old, removed])
            if self._index.by_path[path].type == stat.S_IFDIR and not self._was_watched(path):
                self._unwatched.append(path)
        if added and after:
            self._report_added(path, after, added, seen)
        elif after:
            self._report_copied(path, after, seen, is_watched)

    def _report_added(
        self, path: bytes, after: FileState, how: Action, seen: _PathActivity
    ) -> None:
        is_regular = stat.S_ISREG(after.mode)
        is_only_opened = is_regular and not after.size and not seen.on_new
        is_outsiders = path in self._snapshot.states or os.path.lexists(path)
        # The run only opened it for append, at a moment when an outsider had removed it.
        if is_only_opened and is_outsiders and seen.first is seen.last is Action.CREATE:
            return
        file = self._snapshot.new_id()
        is_filled = how is Action.CREATE and is_regular and after.size and not self._is_copy(path)
        self._report(file, path, [how, *seen.on_new, *([Action.WRITE] if is_filled else [])])
        if is_filled:
            self._count(file, 0, after.size)

    def _report_copied(
        self, path: bytes, after: FileState, seen: _PathActivity, is_watched: bool
    ) -> None:
        ops, is_timed = set(seen.on_old), path in self._attempts.timed
        if not stat.S_ISREG(after.mode):
            self._report_real(path, ops)
            return
        before, is_busy = self._snapshot.states.get(path), self._snapshot.has_changed(path)
        if is_busy and is_timed and Action.METADATA in ops:
            ops.add(Action.TOUCH)
        elif before and not is_busy and Action.WRITE not in ops and differs(before, after):
            ops.add(Action.TOUCH if is_timed and before.size == after.size else Action.WRITE)
        file = self._report_real(path, ops)
        if is_busy and not is_watched and not ops & {Action.WRITE, Action.TOUCH}:
            real = state_now(path)
            if not real or differs(real, after) or real.mode != after.mode:
                self._unwatched.append(path)
        is_grown = before and not is_busy and Action.WRITE in ops and after.size > before.size
        if before and is_grown and _starts_with(self.locate(path), path):
            self._count(file, before.size, after.size)

    def _is_back(
        self, path: bytes, before: FileState, after: FileState, seen: _PathActivity
    ) -> bool:
        """Whether a name that the run took away and gave again holds what it did at first."""
        if before.mode != after.mode or Action.WRITE in seen.on_old:
            return False
        if not stat.S_ISREG(after.mode):
            return not stat.S_ISLNK(after.mode)  # Links are compared by where they lead.
        if self._snapshot.has_changed(path):
            is_moved_back = (seen.first, seen.last) == (Action.MOVE_OUT, Action.MOVE_IN)
            return is_moved_back and not seen.on_new and self._is_copy(path)
        with suppress(OSError):
            return not differs(before, after) and filecmp.cmp(path, self.locate(path), False)
        return False

    def _report_real(self, path: bytes, ops: Iterable[Action]) -> FileId:
        """Report on a file that the real folder has, or had, and on any outsider's change to it."""
        node = self._snapshot.node_at(path)
        named_pid = (path.endswith(b".pid") and read_named_pid(path)) or node.named_pid
        self._report(node.id, path, ops, node.type, named_pid)
        if node.type in (stat.S_IFREG, 0) and self._snapshot.has_changed(path):
            by_outsider = FanotifyEvent(0, frozenset({Action.WRITE}), node.id, ())
            self._events.append(FanotifyBatch(0, 0, [by_outsider]))
            may_write = self._attempts.may_write_any or path in self._attempts.writable
            if may_write and self._paths[node.id]:
                self._events.append(Traced(self._tree, self._pid, Action.POSSIBLE_WRITE, node.id))
        return node.id

    def _report(
        self, file: FileId, path: bytes, ops: Iterable[Action], kind: int = 0, named_pid: int = 0
    ) -> None:
        """`ops` are in order, so the last says whether the file still has the name."""
        self._paths[file], names = [path], self._index.names_at(path)
        for op in ops:
            self._reports.append(
                FanotifyEvent(self._pid, frozenset({op}), file, names, kind, named_pid)
            )
            self._paths[file] = (
                [] if op in (Action.DELETE, Action.MOVE_OUT, Action.REPLACE) else [path]
            )
            if op is not Action.METADATA:
                self._changed.add(path)

    def _count(self, file: FileId, start: int, end: int) -> None:
        first = Traced(self._tree, self._pid, Action.WRITE, file)
        self._events.append(BytesWritten(first, end - start, ((start, end),)))

    def _is_copy(self, path: bytes) -> bool:
        return is_copied_up(self.plan.upper_of(path))

    def _was_watched(self, folder: bytes) -> bool:
        """False too if an outsider has replaced the real folder, since the watch stayed behind."""
        now = state_now(folder) if folder in self._watched else None
        return now is not None and now.inode == self._snapshot.states[folder].inode


def _text(state: FileState) -> bytes | None:
    return state.target.text if state.target else None


def _starts_with(path: bytes, other: bytes) -> bool:
    with (
        suppress(OSError),
        open(open_regular(path), "rb") as whole,
        open(open_regular(other), "rb") as start,
    ):
        return common_length(whole, start) == os.fstat(start.fileno()).st_size
    return False

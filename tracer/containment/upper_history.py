"""From the upper layer of a finished run to the file histories that the rules read.

A file is copied up as soon as it is opened for writing, with whatever outsiders have made of it by
then. So a copy that differs from the snapshot proves something only if the real file has stayed as
it was. Otherwise the proof must come from inotify, or from the run's system calls.
"""

import filecmp
import itertools
import os
import stat
from collections.abc import Iterator
from contextlib import suppress

from tracer.attribution.history import FileActivity, FileHistory, LinkChange, RunHistory
from tracer.attribution.lineage import PidLifetime, Program
from tracer.containment.diff import common_length
from tracer.containment.snapshot import DiskSnapshot, state_now
from tracer.containment.upper_layer import PathActivity, UpperLayer
from tracer.events import Condition, FileId, FileState, Names, Sight
from tracer.results import Attempts, Ending, Op
from tracer.system.paths import open_regular, steps, with_folders_above
from tracer.watch.index import read_named_pid

_SECOND = 10**9


class HistoryBuilder:
    """Fills in one run's history. Nothing says which process acted, so all goes to the first."""

    def __init__(
        self,
        run: RunHistory,
        snapshot: DiskSnapshot,
        upper: UpperLayer,
        program: Program,
        ending: Ending,
    ) -> None:
        self._run, self._snapshot, self._upper, self._ending = run, snapshot, upper, ending
        self._program, self._lifetime = program, PidLifetime(run.tree, 0, program)
        self._attempts = ending.containment.attempts or Attempts()
        self._names_at = snapshot.index.names_at
        self._numbers = itertools.count()
        self._made_folders: set[bytes] = set()
        self._changed: set[bytes] = set()
        self._links: dict[bytes, LinkChange] = {}

    def build(self, began: float) -> None:
        upper = self._upper
        # In this order a folder comes before what is in it.
        for path in sorted({*upper.states, *upper.whiteouts, *upper.activity}):
            self._enter(path)
        for path in self._changed_outside_the_copy():
            self._doubt(Condition.BYPASSED, self._snapshot.names_of(path), path)
        unmapped = set(self._unmapped())
        for path in sorted(unmapped):
            self._doubt(Condition.UNMAPPED, self._snapshot.names_of(path))
        for path in sorted(self._ending.containment.opened.keys() - upper.states.keys()):
            if not unmapped.isdisjoint((path, os.path.dirname(path))):
                refused = self._run.add_condition(Condition.REFUSED, self._names_at(path))
                refused.conditions.add(Condition.UNMAPPED)
        self._doubt_links(began)

    # ---- What the run did in its copy ----

    def _enter(self, path: bytes) -> None:
        upper, folder = self._upper, os.path.dirname(path)
        before, after = self._snapshot.states.get(path), upper.states.get(path)
        seen = upper.activity.get(path) or PathActivity()
        is_watched = path in upper.plan.layers or upper.was_watched(folder)
        added: Op | None = None
        removed: Op | None = None
        if seen.first in (Op.DELETE, Op.MOVE_OUT):
            removed = seen.first
        elif seen.first is Op.MOVE_IN and before:
            removed = Op.REPLACE
        elif path in upper.whiteouts and not seen.first:
            removed = Op.DELETE
        if after and (seen.first or folder in self._made_folders):
            added = Op.MOVE_IN if seen.last is Op.MOVE_IN else Op.CREATE
        elif after and not is_watched and not upper.is_copy(path) and not os.path.lexists(path):
            added = Op.CREATE
        if added and after and stat.S_ISDIR(after.mode):
            self._made_folders.add(path)
        if seen.temporary:
            file, activity = self._new_file(path, None, None)
            file.type = seen.temporary
            activity.reported |= seen.on_temporary & {Op.WRITE}
            self._note_names(path, file, activity, Op.CREATE, Op.DELETE)
        if added and removed and before and after and self._is_back(path, before, after, seen):
            file, activity = self._existing_file(path, after)
            self._note_names(path, file, activity, added, removed)
            return
        if removed:
            file, activity = self._existing_file(path, None)
            activity.reported |= seen.on_old
            self._note_names(path, file, activity, None, removed)
            if file.type == stat.S_IFDIR and not upper.was_watched(path):
                self._doubt(Condition.UNWATCHED, self._names_at(path))
        if added and after:
            self._enter_added(path, after, added, seen)
        elif after:
            self._enter_copied(path, after, seen, is_watched)

    def _enter_added(self, path: bytes, after: FileState, how: Op, seen: PathActivity) -> None:
        is_only_opened = stat.S_ISREG(after.mode) and not after.size and not seen.on_new
        is_outsiders = path in self._snapshot.states or os.path.lexists(path)
        # The run only opened it for append, at a moment when an outsider had removed it.
        if is_only_opened and is_outsiders and seen.first is seen.last is Op.CREATE:
            return
        file, activity = self._new_file(path, None, after)
        activity.reported |= seen.on_new
        self._note_names(path, file, activity, how, None)
        if how is Op.CREATE and file.is_regular and after.size and not self._upper.is_copy(path):
            activity.reported.add(Op.WRITE)
            activity.size, activity.ranges = after.size, [(0, after.size)]

    def _enter_copied(
        self, path: bytes, after: FileState, seen: PathActivity, is_watched: bool
    ) -> None:
        file, activity = self._existing_file(path, after)
        ops, before, is_timed = activity.reported, file.before, path in self._attempts.timed
        ops |= seen.on_old
        if file.is_regular and file.outside:
            ops |= {Op.TOUCH} if is_timed and Op.METADATA in ops else set()
        elif file.is_regular and before and Op.WRITE not in ops and _differs(before, after):
            ops.add(Op.TOUCH if is_timed and before.size == after.size else Op.WRITE)
        if ops & {Op.WRITE, Op.TOUCH}:
            self._changed.add(path)
        elif not is_watched and file.is_regular and file.outside:
            real = state_now(path)
            if not real or _differs(real, after) or real.mode != after.mode:
                self._doubt(Condition.UNWATCHED, self._names_at(path))
        is_grown = before and not file.outside and after.size > before.size
        if Op.WRITE in ops and before and is_grown and _starts_with(self._upper.locate(path), path):
            activity.size, activity.ranges = after.size - before.size, [(before.size, after.size)]
        if not ops and not activity.traced:
            del self._run.files[file.id]

    def _is_back(
        self, path: bytes, before: FileState, after: FileState, seen: PathActivity
    ) -> bool:
        """Whether a name that the run took away and gave again holds what it did at first."""
        if before.mode != after.mode or Op.WRITE in seen.on_old:
            return False
        if not stat.S_ISREG(after.mode):
            return not stat.S_ISLNK(after.mode)  # Links are compared by where they lead.
        if self._has_outsider_changed(path):
            is_moved_back = (seen.first, seen.last) == (Op.MOVE_OUT, Op.MOVE_IN)
            return is_moved_back and not seen.on_new and self._upper.is_copy(path)
        with suppress(OSError):
            copy = self._upper.locate(path)
            return not _differs(before, after) and filecmp.cmp(path, copy, shallow=False)
        return False

    def _existing_file(
        self, path: bytes, after: FileState | None
    ) -> tuple[FileHistory, FileActivity]:
        """A file that the real folder had, at the start or from an outsider since."""
        before = self._snapshot.states.get(path) or state_now(path)
        file, activity = self._new_file(path, before, after)
        file.names_before = self._names_at(path)
        file.names |= dict.fromkeys(self._snapshot.names_of(path))
        if path.endswith(b".pid"):
            file.named_pid = read_named_pid(path) or self._snapshot.named_pids.get(path)
        if file.is_regular and self._has_outsider_changed(path):
            file.outside[0] = {Op.WRITE}
            if after and (self._attempts.may_write_any or path in self._attempts.writable):
                activity.traced.add(Op.POSSIBLE_WRITE)
        return file, activity

    def _new_file(
        self, path: bytes, before: FileState | None, after: FileState | None
    ) -> tuple[FileHistory, FileActivity]:
        names, state = self._names_at(path), after or before
        file = FileHistory(FileId(0, next(self._numbers), 0), names=dict.fromkeys(names))
        self._run.files[file.id], file.type = file, stat.S_IFMT(state.mode) if state else 0
        file.sight, file.before, file.after = Sight.ALL, before, after
        file.names_after = names if after else ()
        activity = FileActivity(self._program, names=names, in_copy=True, in_upper_layer=True)
        file.own[self._lifetime] = activity
        return file, activity

    def _note_names(
        self,
        path: bytes,
        file: FileHistory,
        activity: FileActivity,
        added: Op | None,
        removed: Op | None,
    ) -> None:
        self._changed.add(path)
        for op, names in ((added, activity.added), (removed, activity.removed)):
            if op:
                activity.reported.add(op)
                names.update(dict.fromkeys(self._names_at(path), op))
        if file.type == stat.S_IFLNK:
            before = self._snapshot.states.get(path) or file.before
            link = LinkChange(before.target if before else None, self._upper.link_at(path))
            file.links, self._links[path] = dict.fromkeys(self._names_at(path), link), link

    def _has_outsider_changed(self, path: bytes) -> bool:
        before, now = self._snapshot.states.get(path), state_now(path)
        return not before or not now or now._replace(atime=before.atime) != before

    # ---- What the copy cannot show ----

    def _changed_outside_the_copy(self) -> Iterator[bytes]:
        """The real files that the run could reach, and that somebody has changed."""
        snapshot = self._snapshot
        tops = {*self._upper.plan.shared, *snapshot.outside, *snapshot.linked_elsewhere()}
        paths = {path for top in tops for path, _ in snapshot.walk(top)}
        paths |= {p for p in snapshot.states if tops and not tops.isdisjoint(with_folders_above(p))}
        for path in sorted(paths):
            before, now = snapshot.states.get(path), state_now(path)
            if before and now:
                is_same = (before.inode, before.mode) == (now.inode, now.mode)
                if not is_same or (stat.S_ISREG(now.mode) and _differs(before, now)):
                    yield path
            elif before or now:
                yield path

    def _unmapped(self) -> Iterator[bytes]:
        """What the user could change, but the overlay can't copy up: the namespace lacks its ids.

        A folder of that kind blocks everything below it.
        """
        snapshot, plan, own = self._snapshot, self._upper.plan, (os.geteuid(), os.getegid())
        foreign = {path for path, state in snapshot.states.items() if state.owner != own}
        foreign, shared = foreign.difference(plan.layers), set(plan.shared)
        for path, state in snapshot.states.items() if foreign else ():
            if foreign.isdisjoint(with_folders_above(path)) or not shared.isdisjoint(
                with_folders_above(path)
            ):
                continue
            may_change = state.owner[0] == own[0] or os.access(path, os.W_OK)
            may_hide_files = path in snapshot.unlisted and os.access(path, os.X_OK)
            is_moved = path in self._attempts.writable and path not in self._changed
            if plan.layer_of(path) and (
                is_moved or may_hide_files or (may_change and not state.target)
            ):
                yield path

    def _doubt_links(self, began: float) -> None:
        snapshot = self._snapshot
        for path, link in self._links.items():
            target = link.after.path if link.after and link.after.is_storage else None
            if target and not snapshot.index.is_inside(target) and target not in snapshot.states:
                state = state_now(target)
                if state and state.ctime >= began * _SECOND:
                    self._doubt(Condition.NEW_LINK_TARGET, self._names_at(path))
        moved = {path for path, link in self._links.items() if link.leads_elsewhere}
        for path in snapshot.index.targets.keys() - self._changed if moved else ():
            if any(step in moved for step, _ in steps(path)):
                self._doubt(Condition.RETARGETED, self._names_at(path))

    def _doubt(self, condition: Condition, names: Names, real: bytes | None = None) -> None:
        """With `real`, that file's type and size decide whether the names count."""
        file = self._run.add_condition(condition, names)
        states = [self._snapshot.states.get(real), state_now(real)] if real else []
        if known := sorted(filter(None, states), key=lambda state: state.size):
            file.before = known[-1]
            if stat.S_ISDIR(file.before.mode):
                file.type = stat.S_IFDIR


def _differs(real: FileState, copy: FileState) -> bool:
    # The filesystem of the copies may keep only whole seconds.
    return real.size != copy.size or copy.mtime not in (real.mtime, real.mtime // _SECOND * _SECOND)


def _starts_with(path: bytes, other: bytes) -> bool:
    with (
        suppress(OSError),
        open(open_regular(path), "rb") as whole,
        open(open_regular(other), "rb") as start,
    ):
        return common_length(whole, start) == os.fstat(start.fileno()).st_size
    return False

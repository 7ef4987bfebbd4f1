"""Sets up a private copy for each contained run of a session, and takes it down again."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from tracer.attribution.history import RunHistory
from tracer.containment.copy import PrivateCopy
from tracer.containment.differences import note_differences
from tracer.containment.plan import Planner
from tracer.containment.storage import copies_folder, require_free_space
from tracer.errors import Failure
from tracer.events import Condition
from tracer.results import Ending
from tracer.runner.protocol import Contain, Supervisor
from tracer.system.paths import remove_tree, steps
from tracer.text import plain
from tracer.watch.fanotify import MarkGroup
from tracer.watch.filesystems import Filesystem
from tracer.watch.watcher import Watcher

_HINT = (
    "the watched folders and --copy-dir must be on local filesystems such as ext4, xfs or btrfs, "
    "and the kernel needs overlayfs; or use --no-contain, which lets tests change the real files"
)
_MOST_REMOVALS = 3


class ContainSettings(NamedTuple):
    copy_dir: bytes = b"/var/tmp"
    pass_through: tuple[bytes, ...] = ()


class Container:
    """The private copies of one session, and the fanotify groups that watch them."""

    def __init__(
        self,
        copy_dir: bytes,
        planner: Planner,
        watcher: Watcher,
        prepare_filesystem: Callable[[Filesystem], object],
    ) -> None:
        self._planner, self._watcher = planner, watcher
        self._prepare_filesystem = prepare_filesystem
        self._undo = ExitStack()
        self._folder = self._undo.enter_context(copies_folder(copy_dir, watcher.index.roots))
        self._remover, self._removals = ThreadPoolExecutor(_MOST_REMOVALS), deque[Future[None]]()
        self._numbers = itertools.count(1)
        # Reused from run to run, since closing a group takes many milliseconds.
        self._idle_groups: list[MarkGroup] = []
        self._in_use: dict[PrivateCopy, MarkGroup] = {}

    def close(self) -> None:
        self._remover.shutdown()
        for copy in self._in_use:
            copy.close()
        self._undo.close()

    def contain(self, supervisor: Supervisor) -> PrivateCopy:
        """Have the supervisor enter a new copy. The run must never start if this fails."""
        return self.attach(supervisor, self.request(supervisor))

    def request(self, supervisor: Supervisor) -> Contain:
        """The first half of `contain`. The supervisor mounts the copy while the caller goes on."""
        index, folder = self._watcher.index, self._folder + b"/%d" % next(self._numbers)
        mount_points = self._watcher.filesystems.mount_points()
        shared = filter(index.is_inside, index.shareable)
        plan = self._planner.plan(folder, index.roots, mount_points, shared)
        with _refused_on_error(folder):
            os.mkdir(folder, 0o700)
            require_free_space(self._folder)
        supervisor.tell(plan)
        return plan

    def attach(self, supervisor: Supervisor, plan: Contain) -> PrivateCopy:
        """The second half: wait for the mounts, and watch them."""
        if error := supervisor.answer():
            raise Failure(f"the run cannot be contained: {error}", _HINT)
        if self._idle_groups:
            group = self._idle_groups.pop()
        else:
            self._undo.callback((group := MarkGroup()).close)
        with _refused_on_error(plan.folder):
            group.reset()
            copy = PrivateCopy(plan, supervisor.tree, supervisor.pid, group, self._watcher)
        self._prepare_filesystem(copy.filesystem)
        self._in_use[copy] = group
        return copy

    def discard(self, copy: PrivateCopy, may_wait: bool = False) -> None:
        """Unmounting waits for the kernel, so with `may_wait` it is done beside the next run."""
        self._removals.append(self._remover.submit(self._remove, copy, self._in_use.pop(copy)))
        while len(self._removals) > (_MOST_REMOVALS if may_wait else 0):
            self._removals.popleft().result()

    def _remove(self, copy: PrivateCopy, group: MarkGroup) -> None:
        copy.close()
        remove_tree(copy.plan.folder)
        self._idle_groups.append(group)

    def note_blind_spots(
        self, copy: PrivateCopy, run: RunHistory, ending: Ending, began: float
    ) -> None:
        """Enter in a run's history what containment kept it from doing, or hid."""
        if copy.has_missed_control:
            run.blind.append("fanotify missed the control in the private copy")
        index = self._watcher.index
        note_differences(run, ending, copy.plan, index.names_at, began)
        notes = []
        for file in list(run.files.values()):
            for name in file.links if file.after else ():
                target = copy.link_at(name)
                is_new = target and target.is_storage and not self._is_watched(target.path)
                if target and is_new and os.stat(target.path).st_ctime >= began:
                    notes.append((Condition.NEW_LINK_TARGET, name))
        for path in copy.unreported() if not run.lost else ():
            notes += [(Condition.UNREPORTED, name) for name in index.names_at(path)]
        moved = {
            n for file in run.files.values() for n, it in file.links.items() if it.leads_elsewhere
        }
        for link in index.links if moved else ():
            if any(moved.intersection(index.names_at(at)) for at, _ in steps(link) if at != link):
                notes += [(Condition.RETARGETED, name) for name in index.names_at(link)]
        for condition, name in notes:
            run.add_condition(condition, (name,))

    def _is_watched(self, path: bytes) -> bool:
        return self._watcher.index.is_inside(path) or path in self._watcher.index.by_path


@contextmanager
def _refused_on_error(folder: bytes) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        what = f"the copy of {plain(error.filename or folder)} cannot be watched"
        raise Failure(f"the run cannot be contained: {what} ({error.strerror})", _HINT) from None

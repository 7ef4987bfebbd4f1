"""One run's private copy, as an ordinary user sees it: the overlay's upper layer, and inotify.

Only the run can reach the overlay. So only it can put something in the upper layer, and only its
operations reach an inotify watch on the overlay's folders.
"""

import errno
import os
import stat
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

from tracer import limits
from tracer.containment.snapshot import DiskSnapshot, state_now
from tracer.errors import Failure
from tracer.events import FileState, LinkTarget
from tracer.results import Op
from tracer.runner.namespace import is_copied_up, is_whiteout
from tracer.runner.protocol import Contain
from tracer.system import inotify
from tracer.system.paths import MAX_LINKS, by_descriptor, with_folders_above
from tracer.text import plain
from tracer.watch.index import link_target, state_of

_NAME_OPS = {
    inotify.CREATE: Op.CREATE,
    inotify.MOVED_TO: Op.MOVE_IN,
    inotify.DELETE: Op.DELETE,
    inotify.MOVED_FROM: Op.MOVE_OUT,
}
_FILE_OPS = {inotify.MODIFY: Op.WRITE, inotify.ATTRIB: Op.METADATA}
_MASK = sum(_NAME_OPS) | sum(_FILE_OPS) | inotify.ONLY_FOLDER | inotify.NOT_AFTER_UNLINK


@dataclass(slots=True)
class PathActivity:
    """What inotify reported at one path."""

    first: Op | None = None  # the first and the last time that the name was given or taken away
    last: Op | None = None
    on_old: set[Op] = field(default_factory=set)  # to the file that had the name before `first`
    on_new: set[Op] = field(default_factory=set)  # to the one that has had it since `last`
    temporary: int | None = None  # the type of a file that was given the name and lost it again
    on_temporary: set[Op] = field(default_factory=set)

    def note(self, mask: int) -> None:
        if op := _FILE_OPS.get(mask & ~inotify.IS_FOLDER):
            (self.on_new if self.first else self.on_old).add(op)
        elif op := _NAME_OPS.get(mask & ~inotify.IS_FOLDER):
            if self.last in (Op.CREATE, Op.MOVE_IN):
                self.temporary = stat.S_IFDIR if mask & inotify.IS_FOLDER else stat.S_IFREG
                self.on_temporary |= self.on_new
            self.first, self.last, self.on_new = self.first or op, op, set()


class UpperLayer:
    """What a run without root has left in its overlays, and what inotify reported there."""

    def __init__(self, plan: Contain, supervisor: int, snapshot: DiskSnapshot) -> None:
        """The supervisor must have mounted the plan."""
        self.plan, self._snapshot = plan, snapshot
        self.activity: dict[bytes, PathActivity] = {}
        self.lost = 0
        # What `read` finds, by real path
        self.states: dict[bytes, FileState] = {}
        self.whiteouts: set[bytes] = set()
        self._watched: set[bytes] = set()
        self._tops: dict[bytes, int] = {}
        root = b"/proc/%d/root" % supervisor
        with ExitStack() as self._undo:
            try:
                self.inotify = inotify.Inotify()
                self._undo.callback(self.inotify.close)
                for layer in plan.layers:
                    self._tops[layer] = os.open(root + layer, os.O_PATH)
                    self._undo.callback(os.close, self._tops[layer])
                self._watch_folders(root)
            except OSError as error:
                raise Failure(
                    f"inotify cannot watch the copy of {plain(plan.layers[0])} ({error.strerror})",
                    "raise fs.inotify.max_user_watches and max_user_instances with sysctl, "
                    "or run `sudo meshtrace check`",
                ) from None
            self._undo = self._undo.pop_all()

    def close(self) -> None:
        self._undo.close()

    def _watch_folders(self, root: bytes) -> None:
        shared = set(self.plan.shared)
        for path, state in self._snapshot.states.items():
            # In a shared folder, outsiders' operations would be reported too.
            is_private = stat.S_ISDIR(state.mode) and shared.isdisjoint(with_folders_above(path))
            if is_private and self.plan.layer_of(path):
                try:
                    self.inotify.watch(root + path, _MASK, path)
                    self._watched.add(path)
                except OSError as error:
                    if error.errno in (errno.ENOSPC, errno.ENOMEM):
                        raise

    def drain(self) -> bool:
        """Take one batch of events, and say whether there was any."""
        notices = list(self.inotify.read())
        for path, mask in notices:
            if mask & inotify.OVERFLOW or len(self.activity) > limits.CHANGED_FILES:
                self.lost += 1
            else:
                self.activity.setdefault(path, PathActivity()).note(mask)
        return bool(notices)

    def control_comes_back(self) -> bool:
        """Set each top folder's mode to what it is, and see that reported. Nothing may run."""
        while self.drain():
            pass
        expected = self._watched.intersection(self._tops)
        for layer in list(expected):
            top = by_descriptor(self._tops[layer])
            if os.statvfs(top).f_flag & os.ST_RDONLY:
                expected.remove(layer)
            else:
                os.chmod(top, stat.S_IMODE(os.stat(top).st_mode))
        return expected <= {notice.path for notice in self.inotify.read()}

    # ---- After the run ----

    def read(self) -> None:
        """Look at everything in the upper layer. Raises OSError."""
        waiting = [layer for layer in self.plan.layers if layer not in self.plan.shared]
        while waiting:
            path = waiting.pop()
            upper = self.plan.upper_of(path)
            status = os.lstat(upper)
            if is_whiteout(status):
                self.whiteouts.add(path)
                continue
            self.states[path] = state_of(upper, status)
            if stat.S_ISDIR(status.st_mode):
                waiting += [path + b"/" + name for name in os.listdir(upper)]

    def is_copy(self, path: bytes) -> bool:
        return is_copied_up(self.plan.upper_of(path))

    def was_watched(self, folder: bytes) -> bool:
        """False too if an outsider has replaced the real folder, since the watch stayed behind."""
        now = state_now(folder) if folder in self._watched else None
        return now is not None and now.inode == self._snapshot.states[folder].inode

    def locate(self, path: bytes) -> bytes:
        """Where to read what the run saw last at a real path. Empty if it has removed that."""
        if path in self.states:
            return self.plan.upper_of(path)
        is_removed = any(
            each in self.whiteouts or (each in self.activity and self.activity[each].first)
            for each in with_folders_above(path)
        )
        return b"" if is_removed else path

    def link_at(self, path: bytes) -> LinkTarget | None:
        """The link that the run has left at a real path, followed as the run would follow it."""
        if not (link := link_target(self.locate(path))):
            return None
        here, remaining, links = os.path.dirname(path), link.text.split(b"/")[::-1], 0
        here = b"/" if link.text.startswith(b"/") else here
        while remaining and links < MAX_LINKS:
            here = os.path.normpath(os.path.join(here, remaining.pop()))
            with suppress(OSError):
                text, links = os.readlink(self.locate(here)), links + 1
                here = b"/" if text.startswith(b"/") else os.path.dirname(here)
                remaining += text.split(b"/")[::-1]
        seen = self.locate(here)
        return LinkTarget(link.text, here, os.path.isfile(seen) or os.path.isdir(seen))

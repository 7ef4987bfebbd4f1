"""Keeps a run's copy in step with the real folders, and notices where it cannot.

An overlay remembers each name that was looked up in it, until it is remounted. Once the run has
opened a file for writing it has a private one, which no longer follows the real file at all.
"""

import errno
import os
import stat
import time
from contextlib import suppress
from dataclasses import dataclass

from tracer import limits
from tracer.runner.namespace import Namespace, is_special, is_whiteout
from tracer.system import inotify
from tracer.system.paths import lstat_or_none

_ADDED = inotify.CREATE | inotify.MOVED_TO
_NAMES = _ADDED | inotify.DELETE | inotify.MOVED_FROM
_ONLY_REAL_FOLDER = inotify.ONLY_FOLDER | inotify.NOT_THROUGH_LINK
_CHANGES = _NAMES | inotify.ATTRIB | _ONLY_REAL_FOLDER
_READS = inotify.ACCESS | inotify.OPEN | inotify.CLOSE_WRITE
_SHARE_OF_TIME = 0.2
# What a program reads this soon through the descriptor that made the copy is one consistent view.
_FIRST_READ_SECONDS = 0.25
_REMOUNT_SECONDS = 0.25
_SQLITE_ENDINGS = (b"-wal", b"-shm", b"-journal")

_Version = tuple[int, int, int] | None


class RealFolders:
    """An inotify watch on every real folder. It lasts from run to run, since it takes a walk."""

    def __init__(self) -> None:
        self.inotify = inotify.Inotify()
        self.walked: set[tuple[bytes, int]] = set()  # each layer, with the number of its watch
        self.special: set[bytes] = set()  # FIFOs, sockets and devices

    def watch_layers(self, namespace: Namespace) -> None:
        for layer in namespace.plan.layers:
            key = layer, self.inotify.watch(namespace.real(layer), _CHANGES, layer)
            if key not in self.walked:
                tops = namespace.plan.walked
                for top in [layer] if tops is None else filter(namespace.plan.layer_of, tops):
                    self.watch_below(top, namespace)
                self.walked.add(key)

    def watch_below(self, top: bytes, namespace: Namespace) -> None:
        """Raises OSError if the watches run out."""
        waiting = [top]
        while waiting:
            real = namespace.real(path := waiting.pop())
            try:
                self.inotify.watch(real, _CHANGES, path)
                for entry in list(os.scandir(real)):
                    if entry.is_dir(follow_symlinks=False):
                        waiting.append(path + b"/" + entry.name)
                    elif not (entry.is_symlink() or entry.is_file()):
                        self.special.add(path + b"/" + entry.name)
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.ENOMEM):
                    self.walked.clear()
                    raise


@dataclass
class _PrivateFile:
    """A name that the run has written or removed in its copy."""

    real: _Version  # at that moment
    trusted_until: float


class Follower:
    """Follows the real folders for one copy."""

    def __init__(self, namespace: Namespace, folders: RealFolders) -> None:
        self._namespace, self._folders = namespace, folders
        self._private: dict[bytes, _PrivateFile] = {}
        self._held_open: set[bytes] = set()  # A remount can't refresh a name that is in use.
        self.stale_so_far: set[bytes] = set()
        self.descriptor, self.rests_until = folders.inotify.descriptor, 0.0
        self.problem: str | None = None
        self._has_started, self._remount_at = False, time.monotonic() + _REMOUNT_SECONDS
        self._may_differ, walked = False, set(folders.walked)
        while self.catch_up():
            pass
        self._has_started = True
        self._watch_folders([])
        self._may_differ |= folders.walked != walked  # Nothing reports what precedes a walk.
        # The plan may be older than these.
        for path in filter(namespace.is_covered, folders.special - namespace.shared):
            namespace.share_if_due(path)

    def is_as_new(self) -> bool:
        """Whether no real name or attribute has changed, and no run has tried to change a file.

        Only then can the copy serve another run, since a remount leaves alone whatever a bound
        file or a watch has in use.
        """
        self.catch_up()
        return not (self._may_differ or self._private or self.problem)

    def catch_up(self) -> bool:
        """Act on one batch of events, and say whether there was any."""
        began, notices = time.monotonic(), list(self._folders.inotify.read())
        if not notices:
            return False
        changed = {path for path, mask in notices if mask & _NAMES}
        if any(mask & inotify.OVERFLOW for _, mask in notices):
            self._folders.walked.clear()
            if self._has_started:
                self.problem = "the real folders changed too fast for the copy to follow"
        if any(mask & ~_READS for _, mask in notices):
            self._may_differ = True
            self._watch_folders(
                [p for p, mask in notices if mask & _ADDED and mask & inotify.IS_FOLDER]
            )
            self._refresh({path for path in changed if self._namespace.is_covered(path)})
        for path, mask in notices:
            if mask & inotify.ACCESS:
                self.note_read(path)
            elif mask & inotify.CLOSE_WRITE and path in self._private:
                self._private[path].trusted_until = 0.0
            elif mask & inotify.OPEN and path in self._held_open and self._is_behind(path):
                self.stale_so_far.add(path)
        self.rests_until = began + (time.monotonic() - began) / _SHARE_OF_TIME
        return True

    def refresh_unwatched(self) -> None:
        """Nothing reports a change in a folder that was not walked, so remount now and then."""
        if self._namespace.plan.walked is not None and (now := time.monotonic()) > self._remount_at:
            self._namespace.remount()
            self._remount_at = now + max(_REMOUNT_SECONDS, (time.monotonic() - now) * 20)

    def note_change(self, path: bytes, reads_too: bool = False) -> bool:
        """The run is about to write, remove or replace that name. True if it is private already."""
        if path in self._private and os.path.lexists(self._namespace.plan.upper_of(path)):
            if reads_too:
                self._private[path].trusted_until = 0.0
                self.note_read(path)
            return True
        if len(self._private) < limits.FILE_USES:
            trusted_until = time.monotonic() + _FIRST_READ_SECONDS * reads_too
            self._private[path] = _PrivateFile(self._real_version(path), trusted_until)
            self._watch_folder_of(path, inotify.ACCESS | inotify.CLOSE_WRITE * reads_too)
        return False

    def note_read(self, path: bytes) -> None:
        file = self._private.get(path)
        if not file or time.monotonic() < file.trusted_until:
            return
        is_private = os.path.lexists(self._namespace.plan.upper_of(path))
        if is_private and self._real_version(path) != file.real:
            self.stale_so_far.add(path)

    def sizes(self) -> dict[bytes, int]:
        """Each real file's size when the run got its private one."""
        return {path: file.real[1] for path, file in self._private.items() if file.real}

    def stale(self) -> set[bytes]:
        """The paths where the run may have missed what another program did."""
        self.catch_up()
        return self.stale_so_far | set(filter(self._hides_a_name, self._private))

    def _hides_a_name(self, path: bytes) -> bool:
        """Whether the run can't see that another program has brought a file back, or removed it."""
        upper, before = lstat_or_none(self._namespace.plan.upper_of(path)), self._private[path].real
        if not upper or path.endswith(_SQLITE_ENDINGS):
            return False
        if is_whiteout(upper):
            return self._real_version(path) not in (before, None)
        return before is not None and self._real_version(path) is None

    def _watch_folders(self, new: list[bytes]) -> None:
        try:
            self._folders.watch_layers(self._namespace)
            for path in filter(self._namespace.plan.is_walked, new):
                self._folders.watch_below(path, self._namespace)
        except OSError:
            self.problem = "the copy cannot follow every folder: raise fs.inotify.max_user_watches"

    def _refresh(self, changed: set[bytes]) -> None:
        namespace = self._namespace
        for path in changed:
            namespace.unshare(path)
            self._folders.special.discard(path)
            if is_special(lstat_or_none(namespace.real(path))):
                self._folders.special.add(path)
        namespace.remount()
        for path in sorted(changed):
            if private := lstat_or_none(namespace.plan.upper_of(path)):
                self.stale_so_far |= {path} if stat.S_ISDIR(private.st_mode) else set()
            elif not self._is_behind(path):
                namespace.share_if_due(path)
            elif os.path.isdir(path):
                self.stale_so_far.add(path)
            else:
                self._held_open.add(path)
                self._watch_folder_of(path, inotify.OPEN)
        if changed:
            namespace.remount()  # to forget the names that were looked up just now

    def _is_behind(self, path: bytes) -> bool:
        """Whether the run sees another file there than the real one, which is holding still."""
        before, seen = self._real_version(path), _version(path)
        return seen != before == self._real_version(path)

    def _real_version(self, path: bytes) -> _Version:
        return _version(self._namespace.real(path))

    def _watch_folder_of(self, path: bytes, reads: int) -> None:
        """Add just those kinds of event in the copy, since each one wakes the supervisor."""
        folder = os.path.dirname(path)
        with suppress(OSError):
            self._folders.inotify.watch(folder, reads | inotify.ADD | _ONLY_REAL_FOLDER, folder)


def _version(path: bytes) -> _Version:
    """What tells one content of a file from another, in the real folder and in an overlay alike."""
    status = lstat_or_none(path)
    return (stat.S_IFMT(status.st_mode), status.st_size, status.st_mtime_ns) if status else None

"""A contained run's mount namespace, which its supervisor enters before it starts the test."""

import errno
import os
import select
import shutil
import stat
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from tracer.runner.protocol import Contain
from tracer.runner.skeleton import copy_entries
from tracer.system import libc
from tracer.system.owner import Owner
from tracer.system.paths import by_descriptor, lstat_or_none, open_fd, with_folders_above

_CLONE_NEWNS, _CLONE_NEWUSER = 0x2_0000, 0x1000_0000
_OWN_NAMESPACE = b"/proc/self/ns/mnt"
BIND, RECURSIVE, _REMOUNT, _SLAVE = 0x1000, 0x4000, 0x20, 0x8_0000
DETACH, _NOT_THROUGH_LINK = 0x2, 0x8
_KEPT_FLAGS = os.ST_RDONLY | os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC  # mount(2) has the same bits
# With nfs_export a file keeps its handle when it is copied up, and fanotify can watch the whole
# overlay. With index, hard links stay one file. Neither these nor redirect_dir work without root.
_TRACED = b"volatile,index=on,nfs_export=on,redirect_dir=on,metacopy=off"
_UNTRACED = b"volatile,userxattr"
_SIZE_CHECK_SECONDS, _SIZE_CHECK_SHARE = 0.1, 0.05
_IDLE_SECONDS, _LITTLE_BYTES = 1.0, 1 << 20


class Namespace:
    """An overlay on each watched folder, with some real files bound on top. Raises OSError.

    Mounts made outside still come in, and none made here go out.
    """

    def __init__(self, plan: Contain, owner: Owner) -> None:
        self.plan, self.is_privileged, self._owner = plan, libc.is_privileged(), owner
        self.shared: set[bytes] = set()  # the real files that are bound on top now
        self.read_only = set(plan.read_only)  # those of them that could get no copy
        self._special: list[bytes] = []  # in the skeletons
        self._began = self.next_size_check = 0.0
        self._reals: dict[bytes, bytes] = {}  # a way to each layer's real folder
        self._overlays: list[int] = []
        self._mount_changes = select.poll()
        with ExitStack() as self._undo:
            self._outside = self._undo.enter_context(open_fd(_OWN_NAMESPACE, os.O_RDONLY))
            self._watch_mount_table()
            enter_namespaces(self.is_privileged)
            # Without root there is no way back, so such a supervisor takes only one run.
            if self.is_privileged:
                self._undo.callback(libc.setns, self._outside, _CLONE_NEWNS)
            self._mount_all()
            self._watch_mount_table()
            self._undo = self._undo.pop_all()
        self._start_size_checks()

    def leave(self) -> None:
        self._undo.close()

    @contextmanager
    def left(self) -> Iterator[None]:
        """Be among the real files for a moment. It needs root."""
        with open_fd(_OWN_NAMESPACE, os.O_RDONLY) as inside:
            libc.setns(self._outside, _CLONE_NEWNS)
            try:
                yield
            finally:
                libc.setns(inside, _CLONE_NEWNS)

    def renew(self) -> bool:
        """Get ready for another run. False if anything has been written in it, or mounted."""
        uppers = map(self.plan.upper_of, self.plan.layers)
        if any(map(os.listdir, uppers)) or self._mount_changes.poll(0):
            return False
        self.remount()
        self._start_size_checks()
        return True

    def real(self, path: bytes) -> bytes:
        """Where the supervisor finds the real file that a path in a layer stands for."""
        layer = self.plan.layer_of(path) or b""
        return self._reals[layer] + (path[len(layer) :] or b"/.")

    def mount_of(self, path: bytes) -> bytes | None:
        """The shared file or the layer that holds a path. None if it is outside the watch."""
        if (layer := self.plan.layer_of(path)) and self.shared:
            return next(filter(self.shared.__contains__, with_folders_above(path)), layer)
        return layer

    def is_private(self, path: bytes) -> bool:
        """Whether a change at that path goes to the copy."""
        return (mount := self.mount_of(path)) is not None and mount not in self.shared

    def is_covered(self, path: bytes) -> bool:
        """Whether a name is looked up in an overlay, though a shared file may be bound on it."""
        return path not in self._reals and self.is_private(os.path.dirname(path))

    def real_device(self, path: bytes) -> int:
        layer = self.plan.layer_of(path)
        return os.stat(self.real(layer) if layer else os.path.dirname(path)).st_dev

    def remount(self) -> None:
        """Make the overlays forget each name that is not in use, and so look at the real one."""
        for top in self._overlays:
            libc.remount(top)

    def share_if_due(self, path: bytes) -> None:
        """Bind a file that has just got its real name, if it is special or was shared before."""
        if is_special(lstat_or_none(self.real(path))) or path in self.plan.shared:
            self._share(path)

    def unshare(self, path: bytes) -> None:
        if path in self.shared:
            self.shared.remove(path)
            with suppress(OSError):
                libc.umount2(path, DETACH | _NOT_THROUGH_LINK)

    def unshare_special(self, path: bytes) -> None:
        """Let the run remove a FIFO, socket or device from its copy."""
        if path in self.shared and is_special(lstat_or_none(path)):
            self.unshare(path)

    def cannot_rename(self, path: bytes) -> bool:
        """An untraced overlay can't rename a folder that the real one has."""
        upper = self.plan.upper_of(path)
        if self.plan.is_traced or not upper or os.path.islink(path) or not os.path.isdir(path):
            return False
        return not os.path.lexists(upper) or is_copied_up(upper)

    def is_too_large(self) -> bool:
        """Whether the run has written more than its limit. Looks only as often as is cheap."""
        began = time.monotonic()
        if began < self.next_size_check:
            return False
        sizes, waiting = {}, [self.plan.folder]
        while waiting:
            with suppress(OSError):
                for entry in list(os.scandir(waiting.pop())):
                    waiting += [entry.path] if entry.is_dir(follow_symlinks=False) else []
                    sizes[entry.inode()] = entry.stat(follow_symlinks=False).st_blocks * 512
        pause = (time.monotonic() - began) / _SIZE_CHECK_SHARE
        # Hundreds of runs may be asleep at once, so one that has hardly written is left longer.
        idle = min(began - self._began, _IDLE_SECONDS) if sum(sizes.values()) < _LITTLE_BYTES else 0
        self.next_size_check = began + max(pause, idle, _SIZE_CHECK_SECONDS)
        return sum(sizes.values()) > self.plan.limit

    def _start_size_checks(self) -> None:
        self._began = time.monotonic()
        self.next_size_check = self._began + _SIZE_CHECK_SECONDS

    def _watch_mount_table(self) -> None:
        """Notice each later mount and unmount in the namespace that this process is in now."""
        table = self._undo.enter_context(open_fd(b"/proc/self/mountinfo", os.O_RDONLY))
        self._mount_changes.register(table, select.POLLPRI)

    def _mount_all(self) -> None:
        self._reals = {layer: self._undo.enter_context(pinned(layer)) for layer in self.plan.layers}
        for number, (layer, lower) in enumerate(self._reals.items()):
            try:
                self._mount_overlay(layer, lower, self.plan.folder + b"/%d" % number)
            except OSError as error:
                if os.path.dirname(layer) not in self.plan.rebuilt:
                    raise OSError(error.errno, error.strerror, layer) from None
                # Such as FAT. One mount in a home must not stop every run.
                with pinned(layer) as target:
                    libc.mount(lower, target, None, BIND | RECURSIVE, None)
                self._make_read_only(layer)
                self.read_only.add(layer)
            else:
                self._overlays.append(self._undo.enter_context(open_fd(layer, os.O_PATH)))
        for path in (*self.plan.shared, *self._special, *self.read_only - self._reals.keys()):
            self._share(path)
        for path in self.shared & self.read_only:
            self._make_read_only(path)
        for path in self.plan.supplied:
            with suppress(OSError), self._owner.acting():
                os.mkdir(path)

    def _make_read_only(self, path: bytes) -> None:
        flags = os.statvfs(path).f_flag & _KEPT_FLAGS | os.ST_RDONLY
        libc.mount(None, path, None, BIND | _REMOUNT | flags, None)

    def _share(self, path: bytes) -> None:
        with ExitStack() as both, suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            # As the owner, who could have put a link on the way.
            with self._owner.acting():
                real = both.enter_context(pinned(self.real(path)))
                covered = both.enter_context(pinned(path))
            libc.mount(real, covered, None, BIND | RECURSIVE, None)
            self.shared.add(path)

    def _mount_overlay(self, layer: bytes, lower: bytes, folder: bytes) -> None:
        status = os.stat(lower)
        if not stat.S_ISDIR(status.st_mode):
            raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
        for name in (b"", b"/upper", b"/work"):
            os.mkdir(folder + name, 0o700)
        # This tells whoever finds the copy after a kill what it stands for, and whose it is.
        os.symlink(layer, folder + b"/real")
        os.lchown(folder + b"/real", self._owner.uid, -1)
        with pinned(folder) as own, pinned(layer) as target:
            upper, work = own + b"/upper", own + b"/work"
            # The overlay's top folder is the upper one, so that must look like the real one.
            if self.is_privileged:
                os.chown(upper, status.st_uid, status.st_gid)
            shutil.copystat(lower, upper)
            if not self.is_privileged and status.st_uid != os.geteuid():
                # It is ours now, so its owner's bits must allow what the real one allows us.
                rights = sum(bit for bit in (os.R_OK, os.W_OK, os.X_OK) if os.access(lower, bit))
                os.chmod(upper, status.st_mode & 0o7077 | rights << 6)
            flags = os.statvfs(lower).f_flag & _KEPT_FLAGS
            if layer in self.plan.rebuilt:
                special, read_only = copy_entries(lower, own + b"/lower")
                self._special += [layer + b"/" + name for name in special]
                self.read_only |= {layer + b"/" + name for name in read_only}
                lower = own + b"/lower"
            features = _TRACED if self.plan.is_traced else _UNTRACED
            options = b"lowerdir=%s,upperdir=%s,workdir=%s,%s" % (lower, upper, work, features)
            libc.mount(b"meshtrace", target, b"overlay", flags, options)


@contextmanager
def pinned(path: bytes) -> Iterator[bytes]:
    """A name that leads to this file even after it is covered, and that needs no quoting."""
    with open_fd(path, os.O_PATH | os.O_NOFOLLOW) as descriptor:
        yield by_descriptor(descriptor)


def is_special(status: os.stat_result | None) -> bool:
    """Whether it is a FIFO, a socket or a device."""
    ordinary = (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)
    return status is not None and stat.S_IFMT(status.st_mode) not in ordinary


def is_whiteout(status: os.stat_result | None) -> bool:
    """Whether an upper file says that the run has removed the real one's name."""
    return status is not None and stat.S_ISCHR(status.st_mode) and not status.st_rdev


def is_copied_up(upper: bytes) -> bool:
    """Whether an upper file or folder, of an overlay without root, began as a real one's copy.

    Symbolic links and files with hard links carry no such mark.
    """
    with suppress(OSError):
        return "user.overlay.origin" in os.listxattr(upper, follow_symlinks=False)
    return False


def is_opaque(upper: bytes) -> bool:
    """Whether an upper folder, of an untraced overlay, hides the real one of its name."""
    with suppress(OSError):
        return os.getxattr(upper, "user.overlay.opaque", follow_symlinks=False) == b"y"
    return False


def enter_namespaces(is_privileged: bool) -> None:
    """A mount namespace from which no mount goes out; without root, in a user namespace."""
    if is_privileged:
        libc.unshare(_CLONE_NEWNS)
    else:
        _enter_user_namespace()
    libc.mount(None, b"/", None, RECURSIVE | _SLAVE, None)


def _enter_user_namespace() -> None:
    # The user keeps their own ids, so that the test sees no difference.
    uid, gid = os.geteuid(), os.getegid()
    maps = {"setgroups": "deny", "uid_map": f"{uid} {uid} 1", "gid_map": f"{gid} {gid} 1"}
    libc.unshare(_CLONE_NEWUSER | _CLONE_NEWNS)
    for name, text in maps.items():
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)

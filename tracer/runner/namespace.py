"""A contained run's mount namespace, which its supervisor enters before it starts the test."""

import errno
import os
import shutil
import stat
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from tracer.runner.protocol import Contain
from tracer.system import libc
from tracer.system.owner import Owner
from tracer.system.paths import by_descriptor, open_fd

_CLONE_NEWNS, _CLONE_NEWUSER = 0x2_0000, 0x1000_0000
BIND, RECURSIVE, _SLAVE = 0x1000, 0x4000, 0x8_0000
_KEPT_FLAGS = os.ST_RDONLY | os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC  # mount(2) has the same bits
# With nfs_export a file keeps its handle when it is copied up, and fanotify can watch the whole
# overlay. With index, hard links stay one file. Neither these nor redirect_dir work without root.
_AS_ROOT = b"volatile,index=on,nfs_export=on,redirect_dir=on,metacopy=off"
_WITHOUT_ROOT = b"volatile,userxattr"
_SIZE_CHECK_SECONDS, _SIZE_CHECK_SHARE = 0.1, 0.05


class Namespace:
    """An overlay on each watched folder, with some real files bound on top. Raises OSError.

    Mounts made outside still come in, and none made here go out.
    """

    def __init__(self, plan: Contain, owner: Owner) -> None:
        self.plan, self.is_privileged = plan, os.geteuid() == 0
        self.devices: dict[bytes, int] = {}  # of each real folder
        self.next_size_check = time.monotonic() + _SIZE_CHECK_SECONDS
        self._outside = os.open("/proc/self/ns/mnt", os.O_RDONLY)
        try:
            enter_namespaces(self.is_privileged)
            self._mount_all(owner)
        except OSError:
            self.leave()
            raise

    def leave(self) -> None:
        """Without root there is no way back, so such a supervisor takes only one run."""
        if self.is_privileged:
            libc.setns(self._outside, _CLONE_NEWNS)
        os.close(self._outside)

    def cannot_rename(self, path: bytes) -> bool:
        """Without root, an overlay can't rename a folder that the real one has."""
        upper = self.plan.upper_of(path)
        if self.is_privileged or not upper or os.path.islink(path) or not os.path.isdir(path):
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
        self.next_size_check = began + max(pause, _SIZE_CHECK_SECONDS)
        return sum(sizes.values()) > self.plan.limit

    def _mount_all(self, owner: Owner) -> None:
        with ExitStack() as undo:
            lowers = {layer: undo.enter_context(pinned(layer)) for layer in self.plan.layers}
            for number, (layer, lower) in enumerate(lowers.items()):
                try:
                    self._mount_overlay(layer, lower, self.plan.folder + b"/%d" % number)
                except OSError as error:
                    raise OSError(error.errno, error.strerror, layer) from None
            for path in self.plan.shared:
                layer = self.plan.layer_of(path) or path
                with ExitStack() as both, suppress(FileNotFoundError, PermissionError):
                    # As the owner, who could have put a link on the way.
                    with owner.acting():
                        real = both.enter_context(pinned(lowers[layer] + path[len(layer) :]))
                        covered = both.enter_context(pinned(path))
                    libc.mount(real, covered, None, BIND | RECURSIVE, None)

    def _mount_overlay(self, layer: bytes, lower: bytes, folder: bytes) -> None:
        status = os.stat(lower)
        if not stat.S_ISDIR(status.st_mode):
            raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
        self.devices[layer] = status.st_dev
        for name in (b"", b"/upper", b"/work"):
            os.mkdir(folder + name, 0o700)
        with pinned(folder) as kept, pinned(layer) as target:
            upper, work = kept + b"/upper", kept + b"/work"
            # The overlay's top folder is the upper one, so that must look like the real one.
            if self.is_privileged:
                os.chown(upper, status.st_uid, status.st_gid)
            shutil.copystat(lower, upper)
            features = _AS_ROOT if self.is_privileged else _WITHOUT_ROOT
            options = b"lowerdir=%s,upperdir=%s,workdir=%s,%s" % (lower, upper, work, features)
            flags = os.statvfs(lower).f_flag & _KEPT_FLAGS
            libc.mount(b"meshtrace", target, b"overlay", flags, options)


@contextmanager
def pinned(path: bytes) -> Iterator[bytes]:
    """A name that leads to this file even after it is covered, and that needs no quoting."""
    with open_fd(path, os.O_PATH | os.O_NOFOLLOW) as descriptor:
        yield by_descriptor(descriptor)


def is_copied_up(upper: bytes) -> bool:
    """Whether an upper file or folder, of an overlay without root, began as a real one's copy.

    Symbolic links and files with hard links carry no such mark.
    """
    with suppress(OSError):
        return "user.overlay.origin" in os.listxattr(upper, follow_symlinks=False)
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

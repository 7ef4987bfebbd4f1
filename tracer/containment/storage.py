"""The disk space for private copies: making their folders, removing them, and running out."""

import fcntl
import glob
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from tracer import limits
from tracer.containment import kept
from tracer.errors import Failure, os_errors
from tracer.runner.namespace import DETACH
from tracer.system import libc
from tracer.system.paths import is_within, open_fd, remove_tree
from tracer.text import plain
from tracer.watch.filesystems import FUSE_MAGIC, TMPFS_MAGIC

_PREFIX = b"meshtrace-copies-"
_ELSEWHERE = "name a folder on a local disk with --copy-dir"
_OVERLAY_MAGIC = 0x794C_7630
_LEAST_FREE_BYTES = 16 * limits.MIB


@contextmanager
def copies_folder(parent: bytes, watch: Iterable[bytes]) -> Iterator[bytes]:
    """A private folder for one command's copies. It is locked for as long as it is in use."""
    if any(is_within(os.path.realpath(parent), os.path.realpath(folder)) for folder in watch):
        raise Failure(f"the copies would be kept in {plain(parent)}, which is watched", _ELSEWHERE)
    with os_errors(f"the copies cannot be kept in {plain(parent)}", _ELSEWHERE):
        if libc.filesystem_magic(parent) == TMPFS_MAGIC:
            raise OSError(0, "It is in memory")
        # It gets its name once it is locked, so that no other command takes it for abandoned.
        draft = tempfile.mkdtemp(prefix=b".", dir=os.path.realpath(parent))
        lock = os.open(draft, os.O_RDONLY)
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        folder = os.path.join(os.path.dirname(draft), _PREFIX + os.urandom(8).hex().encode())
        os.rename(draft, folder)
    try:
        yield folder
    finally:
        _remove_copies(folder)
        os.close(lock)


@contextmanager
def fit_for_upper_layers(folder: bytes) -> Iterator[None]:
    """Cover the folder with a tmpfs if it is on a container's own overlay, and we have no root.

    This process has then entered its own mount namespace.
    """
    if libc.is_privileged() or libc.filesystem_magic(folder) not in (_OVERLAY_MAGIC, FUSE_MAGIC):
        yield
        return
    with os_errors(f"the copies cannot be kept in {plain(folder)}", _ELSEWHERE):
        libc.mount(b"meshtrace", folder, b"tmpfs", 0, b"mode=700")
    try:
        yield
    finally:
        libc.umount2(folder, DETACH)


def remove_abandoned_copies(parent: bytes) -> None:
    """Remove the copies of this user's killed commands, and what has been kept for too long."""
    kept.prune(parent)
    for folder in glob.glob(os.path.join(glob.escape(parent), _PREFIX + b"*")):
        with suppress(OSError), open_fd(folder, os.O_DIRECTORY | os.O_NOFOLLOW) as lock:
            if os.fstat(lock).st_uid == os.geteuid():
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _remove_copies(folder)


def _remove_copies(folder: bytes) -> None:
    """Remove one command's copies."""
    for copy in glob.glob(glob.escape(folder) + b"/[0-9]*"):
        remove_copy(copy)
    remove_tree(folder)


def remove_copy(copy: bytes) -> None:
    """Remove the copy of a run that was never judged. What that has left is kept."""
    kept.keep(copy, b"unfinished", {})
    remove_tree(copy)


def is_nearly_full(folder: bytes) -> bool:
    status = os.statvfs(folder)
    return status.f_bavail * status.f_frsize < _LEAST_FREE_BYTES


def require_free_space(folder: bytes) -> None:
    if is_nearly_full(folder):
        copy_dir = plain(os.path.dirname(folder))
        raise Failure(
            f"the disk of {copy_dir} is full, so no test can have a private copy there",
            f"free some space, perhaps in {copy_dir}/{plain(kept.PREFIX)}*, or use --copy-dir",
        )

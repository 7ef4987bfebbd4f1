"""Paths and files: who controls a path, opening and locking, and writing safely as root."""

import fcntl
import os
import shutil
import stat
import struct
import subprocess
import tempfile
import termios
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

from tracer.errors import os_errors
from tracer.system.owner import Owner, find_owner

MAX_LINKS = 40  # in one path, as in the kernel
FLOCK = struct.Struct("hhqqi4x")  # struct flock: type, whence, start, length, pid
_WHOLE_FILE = FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)


def absolute_path(path: bytes) -> bytes:
    with os_errors("the current folder has been deleted", "change to one that exists"):
        return os.path.abspath(path)


def is_within(path: bytes, folder: bytes) -> bool:
    return path == folder or path.startswith(folder.rstrip(b"/") + b"/")


def folders_above(path: bytes) -> Iterator[bytes]:
    """The folders above a path, nearest first and without the root."""
    while path := path.rpartition(b"/")[0]:
        yield path


def with_folders_above(path: bytes) -> tuple[bytes, ...]:
    return (path, *folders_above(path))


def holds_more(folders: Iterable[bytes], most: int) -> bool:
    """Whether more entries than that lie below the folders. It looks at no more than that."""
    waiting = list(folders)
    while waiting:
        with suppress(OSError), os.scandir(waiting.pop()) as entries:
            for entry in entries:
                if (most := most - 1) < 0:
                    return True
                if entry.is_dir(follow_symlinks=False):
                    waiting.append(entry.path)
    return False


def lstat_or_none(path: bytes) -> os.stat_result | None:
    with suppress(OSError):
        return os.lstat(path)
    return None


class open_fd:
    """A descriptor that is open for one block. A class, since a generator takes twice as long."""

    def __init__(self, path: bytes, flags: int) -> None:
        self._path, self._flags = path, flags

    def __enter__(self) -> int:
        self._descriptor = os.open(self._path, self._flags)
        return self._descriptor

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)


def queued_bytes(descriptor: int) -> int:
    """How much is waiting to be read from it."""
    return int(struct.unpack("i", fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)))[0])


@contextmanager
def umask(mask: int) -> Iterator[None]:
    before = os.umask(mask)
    try:
        yield
    finally:
        os.umask(before)


def is_locked(descriptor: int) -> bool:
    """Whether another open file has a byte-range lock on it. This takes no lock."""
    answer = fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, _WHOLE_FILE)
    return bool(FLOCK.unpack(answer)[0] != fcntl.F_UNLCK)


def take_lock(descriptor: int) -> bool:
    """Lock the whole file until it is closed. False if somebody else has a lock on it."""
    with suppress(BlockingIOError, PermissionError):
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _WHOLE_FILE)
        return True
    return False


def by_descriptor(descriptor: int) -> bytes:
    return b"/proc/self/fd/%d" % descriptor


def steps(path: bytes) -> Iterator[tuple[bytes, os.stat_result]]:
    """Every folder, link and file that resolving the path passes, as far as it exists."""
    here, links = b"/", 0
    remaining = os.path.join(os.getcwdb() if path[:1] != b"/" else b"", path).split(b"/")[::-1]
    while remaining and links <= MAX_LINKS:
        step = os.path.normpath(os.path.join(here, remaining.pop()))
        try:
            status = os.lstat(step)
        except OSError:
            return
        yield step, status
        if stat.S_ISLNK(status.st_mode):
            target = os.readlink(step)
            here, links = b"/" if target.startswith(b"/") else here, links + 1
            remaining += target.split(b"/")[::-1]
        else:
            here = step


def changeable_by_others(path: bytes) -> bytes | None:
    """The first step of the path that a user other than root could change."""
    for step, status in steps(path):
        mode = status.st_mode
        shared = mode & stat.S_IWOTH or (mode & stat.S_IWGRP and status.st_gid != 0)
        guarded = stat.S_ISLNK(mode) or (stat.S_ISDIR(mode) and mode & stat.S_ISVTX)
        if status.st_uid != 0 or (shared and not guarded):
            return step
    return None


def controller(path: bytes) -> int:
    """The first user other than root who owns a step of the path, else root."""
    return next((status.st_uid for _, status in steps(path) if status.st_uid != 0), 0)


def as_controller(path: bytes) -> AbstractContextManager[None]:
    """Give up root for whoever could have planted a link on the way to this path."""
    uid = controller(path) if os.geteuid() == 0 else 0
    return find_owner(uid).acting() if uid else nullcontext()


@contextmanager
def for_writing(folder: bytes) -> Iterator[bytes]:
    """A name by which to write in this folder, which need not exist, and the rights to do it with.

    Root keeps its own only in a folder that is its alone and that no user's link has led to. That
    folder is held open and named by its descriptor, so the path to it cannot be swapped.
    """
    existing = folder
    while not os.path.lexists(existing):
        existing = os.path.dirname(existing)
    with open_fd(existing, os.O_PATH) as descriptor:
        pinned, status = by_descriptor(descriptor), os.fstat(descriptor)
        is_roots = status.st_uid == 0 and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
        if is_roots and controller(folder) != 0 and os.readlink(pinned) == existing:
            yield pinned + folder[len(existing) :]
        else:
            with as_controller(folder):
                yield folder


def publish(path: bytes, content: bytes, mode: int, owner: Owner | None = None) -> None:
    folder, name = os.path.split(path)
    with for_writing(folder) as safe:
        replace_file(os.path.join(safe, name), content, mode, owner)


def replace_file(path: bytes, content: bytes, mode: int, owner: Owner | None = None) -> None:
    """Put a whole file in place by rename, so never through a link and never half written."""
    descriptor, temporary = tempfile.mkstemp(b".tmp", b".meshtrace-", os.path.dirname(path))
    try:
        with open(descriptor, "wb") as file:
            os.fchmod(descriptor, mode)
            if owner and os.geteuid() == 0:
                os.fchown(descriptor, owner.uid, owner.gid)
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        os.rename(temporary, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(temporary)
        raise


def remove_tree(folder: bytes) -> None:
    """Remove a folder, even if it is very deep or holds folders that their owner has closed."""
    try:
        shutil.rmtree(folder)
    except (OSError, RecursionError):
        opening = [["chmod", "-R", "u+rwX"]] if os.geteuid() else []
        for words in (*opening, ["rm", "-rf"]):
            subprocess.run([*words, "--", folder], env={"PATH": os.defpath}, capture_output=True)


def sync_folder(folder: bytes) -> None:
    """Make the names that were added to it or removed from it outlast a power cut."""
    with open_fd(folder, os.O_DIRECTORY) as descriptor:
        os.fsync(descriptor)


def open_regular(path: bytes, flags: int = os.O_RDONLY, mode: int = 0o644) -> int:
    """Open a regular file, and never block on a pipe or device that stands in its place."""
    descriptor = os.open(path, flags | os.O_NONBLOCK | os.O_NOCTTY, mode)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise OSError(0, "Not a regular file", path)
    return descriptor


def first_line(path: bytes) -> bytes:
    with suppress(OSError), open(open_regular(path), "rb") as file:
        return file.readline(256)
    return b""

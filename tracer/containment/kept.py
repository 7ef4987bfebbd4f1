"""What contained runs have left in their copies, kept for a while.

A test may consume something real, such as a message, and write it to its copy. Each owner has one
private folder beside the copies, with a folder in it for each run.
"""

import errno
import glob
import os
import re
import shutil
import stat
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from tracer import limits
from tracer.containment.diff import common_length
from tracer.system.paths import lstat_or_none, open_regular, remove_tree

PREFIX = b"meshtrace-kept-"
_SIZE = re.compile(rb"-(\d+)K$")  # at the end of a run's folder, so that pruning needs no walk
_NAME_BYTES = 150
_PRUNING_SHARE, _UNPRUNED_KIB = 0.02, 16 * 1024


class Kept(NamedTuple):
    """The folder with what one run left, and what is missing from it."""

    folder: bytes | None = None
    notes: tuple[str, ...] = ()


def keep(copy: bytes, tool: bytes, starts: Mapping[bytes, int | None]) -> Kept:
    """Take all that is new out of a finished run's copy.

    `starts` says, by real path, where the run's own bytes may begin. None is for no bytes.
    """
    try:
        links = glob.glob(glob.escape(copy) + b"/*/real")
        layers = {os.path.dirname(link) + b"/upper": os.readlink(link) for link in links}
        sizes: dict[bytes, int] = {}
        for upper, layer in layers.items():
            sizes |= _reduce_to_new(upper, layer, starts)
        notes = _trim_to_limit(sizes)
        if not sizes:
            return Kept(None, notes)
        for upper, layer in layers.items():
            if _remove_empty_folders(upper):
                name = layer.strip(b"/").replace(b"/", b"-")[-_NAME_BYTES:]
                os.makedirs(copy + b"/kept", 0o700, exist_ok=True)
                os.rename(upper, copy + b"/kept/" + name)
        kib = sum(sizes.values()) // 1024
        stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime()).encode()
        name = b"%s-%s-%s-%dK" % (stamp, tool[:_NAME_BYTES], os.urandom(3).hex().encode(), kib)
        return Kept(_hand_over(copy, name, kib, os.lstat(links[0])), notes)
    except OSError as error:
        return Kept(None, (f"what it left in its copy could not be kept ({error.strerror})",))


def prune(copy_dir: bytes) -> None:
    """Remove what is past the limits of age and size, in each folder that this user may change."""
    for _, folder, _ in _owners_folders(copy_dir):
        _prune(folder)


def _reduce_to_new(
    upper: bytes, layer: bytes, starts: Mapping[bytes, int | None]
) -> dict[bytes, int]:
    """Remove all from an upper layer that the real files hold too. Returns the rest's disk use."""
    sizes, inodes, waiting = {}, set(), [b""]
    while waiting:
        below = waiting.pop()
        if not (status := lstat_or_none(path := upper + below)):
            continue
        if stat.S_ISDIR(status.st_mode):
            with suppress(PermissionError):
                os.chmod(path, status.st_mode | stat.S_IRWXU)
            waiting += [below + b"/" + name for name in os.listdir(path)]
        elif status.st_ino in inodes or _has_news(path, status, layer + below, starts):
            inodes.add(status.st_ino)
            sizes[path] = max(os.lstat(path).st_blocks * 512, status.st_blksize)
        else:
            os.unlink(path)
    return sizes


def _has_news(
    path: bytes, status: os.stat_result, real: bytes, starts: Mapping[bytes, int | None]
) -> bool:
    """Whether a private file holds anything new. One that was appended to is cut down to that."""
    if stat.S_ISLNK(status.st_mode):
        return not os.path.islink(real) or os.readlink(real) != os.readlink(path)
    if not stat.S_ISREG(status.st_mode) or not status.st_size or starts.get(real, 0) is None:
        return False
    with (
        suppress(OSError),
        open(open_regular(real, os.O_RDONLY | os.O_NOFOLLOW), "rb") as old,
        open(path, "rb") as new,
    ):
        common, start = common_length(old, new), starts.get(real)
        if start is None or start > common:
            start = common if common in (status.st_size, os.fstat(old.fileno()).st_size) else 0
        if 0 < start < status.st_size:
            new.seek(start)
            with open(path, "r+b") as front:
                shutil.copyfileobj(new, front)
                front.truncate()
        return start < status.st_size
    return True


def _trim_to_limit(sizes: dict[bytes, int]) -> tuple[str, ...]:
    """Remove the largest files until the rest fits. Returns a note if any had to go."""
    if (excess := sum(sizes.values()) - limits.KEPT_RUN_BYTES) <= 0:
        return ()
    for path in sorted(sizes, key=sizes.__getitem__, reverse=True):
        if excess > 0:
            os.unlink(path)
            excess -= sizes.pop(path)
    most = limits.KEPT_RUN_BYTES // limits.MIB
    return (f"it left over {most} MiB, so its largest files were not kept",)


def _remove_empty_folders(top: bytes) -> bool:
    """Returns whether anything is left."""
    folders = [top]
    for folder in folders:
        with suppress(OSError), os.scandir(folder) as entries:
            folders += [each.path for each in entries if each.is_dir(follow_symlinks=False)]
    for folder in reversed(folders):
        with suppress(OSError):
            os.rmdir(folder)
    return os.path.exists(top)


def _hand_over(copy: bytes, name: bytes, kib: int, owner: os.stat_result) -> bytes:
    """Move the files to their owner's folder, which is made if there is none."""
    copy_dir, ready = os.path.dirname(os.path.dirname(copy)), copy + b"/kept"
    os.chown(ready, owner.st_uid, -1)
    if not any(uid == owner.st_uid for _, _, uid in _owners_folders(copy_dir)):
        # Its name is random, since every user can write in the folder above.
        os.chown(tempfile.mkdtemp(prefix=PREFIX, dir=copy_dir), owner.st_uid, -1)
    for path, folder, uid in _owners_folders(copy_dir):
        if uid == owner.st_uid:
            shutil.move(os.fsdecode(ready), os.fsdecode(folder + b"/" + name))
            _PRUNER.after_keeping(folder, kib)
            return path + b"/" + name
    raise OSError(errno.EACCES, "Its filesystem has no private folders")


def _owners_folders(copy_dir: bytes) -> Iterator[tuple[bytes, bytes, int]]:
    """Each private folder's path, a name for it that its owner cannot redirect, and that owner."""
    for path in sorted(glob.glob(os.path.join(glob.escape(copy_dir), PREFIX + b"*"))):
        try:
            descriptor = os.open(path, os.O_DIRECTORY | os.O_NOFOLLOW)
        except OSError:
            continue
        try:
            status = os.fstat(descriptor)
            if not status.st_mode & 0o077:
                yield path, b"/proc/%d/fd/%d" % (os.getpid(), descriptor), status.st_uid
        finally:
            os.close(descriptor)


class _Pruner:
    """Prunes as runs are kept. A week of hourly tests leaves too many to list after each one."""

    def __init__(self) -> None:
        self._due, self._unpruned_kib = 0.0, 0

    def after_keeping(self, folder: bytes, kib: int) -> None:
        self._unpruned_kib += kib
        if (began := time.monotonic()) >= self._due or self._unpruned_kib >= _UNPRUNED_KIB:
            _prune(folder)
            self._due, self._unpruned_kib = began + (time.monotonic() - began) / _PRUNING_SHARE, 0


_PRUNER = _Pruner()


def _prune(folder: bytes) -> None:
    runs = []
    for name in os.listdir(folder):
        if (size := _SIZE.search(name)) and (status := lstat_or_none(folder + b"/" + name)):
            runs.append((status.st_mtime, int(size[1]) * 1024, name))
    total, oldest = 0, time.time() - limits.KEPT_DAYS * 86400
    for made, used, name in sorted(runs, reverse=True):
        total += used
        if made < oldest or total > limits.KEPT_BYTES:
            remove_tree(folder + b"/" + name)

"""Mounted filesystems, and the identity of a file on each."""

import os
import re
import select
import struct
import zlib
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from glob import glob
from pathlib import Path
from typing import NamedTuple

from bpf.records import EXT4_MAGIC
from tracer.events import FileId
from tracer.system import libc
from tracer.system.paths import is_within, open_fd

_XFS_MAGIC, _BTRFS_MAGIC = 0x5846_5342, 0x9123_683E
TMPFS_MAGIC, FUSE_MAGIC = 0x0102_1994, 0x6573_5546
_FSID_BYTES, _HANDLE_HEAD_BYTES = 8, 8
# By filesystem and size: a file handle's layout, and the places of its inode and generation.
_HANDLES = {
    (EXT4_MAGIC, 8): ("II", 0, 1),
    (_XFS_MAGIC, 8): ("II", 0, 1),
    (_XFS_MAGIC, 12): ("=QI", 0, 1),
    (_BTRFS_MAGIC, 20): ("=QQI", 0, 2),
    (TMPFS_MAGIC, 12): ("=IQ", 1, 0),
}
_ESCAPE = re.compile(rb"\\([0-7]{3})")


class Mount(NamedTuple):
    id: int
    device: int
    path: bytes


class Filesystem(NamedTuple):
    device: int  # the kernel's own number for it, which on btrfs is not the one that stat gives
    magic: int
    fsid: bytes
    mount: bytes

    @property
    def has_plain_handles(self) -> bool:
        """Whether a file's handle gives the inode and generation that the probes report."""
        return any(magic == self.magic for magic, _ in _HANDLES)

    def can_be_mistaken_for(self, other: "Filesystem") -> bool:
        """True for two subvolumes of one btrfs, or two FUSE mounts: their files' ids can repeat."""
        if self.device == other.device:
            return self.magic == _BTRFS_MAGIC and self.fsid != other.fsid
        return self.magic == FUSE_MAGIC and self.fsid == other.fsid

    def handle_of(self, file: bytes | int) -> bytes:
        """A file as fanotify reports it: its filesystem's id, then its handle."""
        return self.fsid + libc.file_handle(file)


class Filesystems:
    """The mount table, and the filesystems that watched files are on."""

    def __init__(self) -> None:
        self._table = open("/proc/self/mountinfo", "rb", buffering=0)  # noqa: SIM115
        self._changes = select.poll()
        self._changes.register(self._table, select.POLLPRI)
        self._mounts = self._read_mounts()
        self._by_stat_device: dict[int, Filesystem] = {}
        self._by_fsid: dict[bytes, Filesystem] = {}
        self._loops = self._read_loops()

    def close(self) -> None:
        self._table.close()

    def forget(self) -> None:
        """Forget the filesystem of each device number, since an unmount frees it for reuse."""
        self._by_stat_device.clear()

    def changed_mounts(self) -> list[bytes]:
        """Where something has been mounted or unmounted since the last call."""
        if not self._changes.poll(0):
            return []
        before, self._mounts = self._mounts, self._read_mounts()
        self._loops = self._read_loops()
        return [mount.path for mount in set(before) ^ set(self._mounts)]

    def mount_points(self) -> list[bytes]:
        return [mount.path for mount in self._mounts]

    def flush_images(self, watched: Container[bytes]) -> None:
        """Write out what is cached for each mounted image that is among these files."""
        for image, mount in self._loops:
            if image in watched:
                with suppress(OSError), open_fd(mount, os.O_DIRECTORY) as descriptor:
                    libc.syncfs(descriptor)

    def holding(self, path: bytes, status: os.stat_result) -> Filesystem:
        """The filesystem of a file that `status` describes."""
        if status.st_dev not in self._by_stat_device:
            path = os.path.dirname(path) if os.path.islink(path) else path
            above = [each for each in reversed(self._mounts) if is_within(path, each.path)]
            mount = max(above, key=lambda each: len(each.path), default=Mount(0, 0, b"/"))
            magic, fsid = libc.filesystem_magic(path), struct.pack("Q", os.statvfs(path).f_fsid)
            device = mount.device if magic == _BTRFS_MAGIC else status.st_dev
            found = Filesystem(device, magic, fsid, mount.path)
            self._by_stat_device[status.st_dev] = self._by_fsid[fsid] = found
        return self._by_stat_device[status.st_dev]

    def of_handle(self, handle: bytes) -> Filesystem | None:
        return self._by_fsid.get(handle[:_FSID_BYTES])

    def handle_of(self, path: bytes, status: os.stat_result) -> bytes:
        return self.holding(path, status).handle_of(path)

    def identify(self, handle: bytes) -> FileId:
        filesystem, body = self.of_handle(handle), handle[_FSID_BYTES + _HANDLE_HEAD_BYTES :]
        if filesystem and (known := _HANDLES.get((filesystem.magic, len(body)))):
            layout, inode, generation = known
            fields = struct.unpack(layout, body)
            return FileId(filesystem.device, fields[inode], fields[generation])
        # The handle is all there is to go by. No inode has a negative number.
        device = filesystem.device if filesystem else 0
        return FileId(device, -int.from_bytes(body), zlib.crc32(handle))

    @contextmanager
    def open_by_handle(self, handle: bytes) -> Iterator[int]:
        filesystem = self._by_fsid[handle[:_FSID_BYTES]]
        with open_fd(filesystem.mount, os.O_RDONLY | os.O_NONBLOCK) as mount:
            descriptor = libc.open_by_handle(mount, handle[_FSID_BYTES:])
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def _read_mounts(self) -> list[Mount]:
        self._table.seek(0)
        mounts = []
        for line in self._table.readall().splitlines():
            number, _, device, _, path = line.split(b" ")[:5]
            path = _ESCAPE.sub(lambda found: bytes([int(found[1], 8)]), path)
            mounts.append(Mount(int(number), os.makedev(*map(int, device.split(b":"))), path))
        return mounts

    def _read_loops(self) -> list[tuple[bytes, bytes]]:
        """Each mounted loop device's image file, and its mount point."""
        loops = []
        for device in map(Path, glob("/sys/block/loop*/loop")):
            with suppress(OSError):
                image = (device / "backing_file").read_bytes().removesuffix(b"\n")
                for part in (device.parent / "dev", *device.parent.glob("loop*p*/dev")):
                    number = os.makedev(*map(int, part.read_text().split(":")))
                    loops += [(image, each.path) for each in self._mounts if each.device == number]
        return loops

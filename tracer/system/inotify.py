"""inotify, which needs no root and does not say who acted."""

import os
import struct
from collections.abc import Iterator
from typing import NamedTuple

from tracer.system import libc
from tracer.system.paths import queued_bytes

ACCESS, MODIFY, ATTRIB, CLOSE_WRITE, OPEN = 0x1, 0x2, 0x4, 0x8, 0x20
MOVED_FROM, MOVED_TO, CREATE, DELETE = 0x40, 0x80, 0x100, 0x200
OVERFLOW, IS_FOLDER = 0x4000, 0x4000_0000
ONLY_FOLDER, NOT_THROUGH_LINK, NOT_AFTER_UNLINK = 0x100_0000, 0x200_0000, 0x400_0000
ADD = 0x2000_0000  # to the mask of an existing watch
_UNMOUNTED, _WATCH_ENDED = 0x2000, 0x8000

_HEAD = struct.Struct("iIII")


class Notice(NamedTuple):
    path: bytes  # empty for an overflow
    mask: int


class Inotify:
    def __init__(self) -> None:
        with libc.spare_user():
            self.descriptor: int = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._paths: dict[int, bytes] = {}

    def close(self) -> None:
        os.close(self.descriptor)

    def watch(self, path: bytes, mask: int, reported_as: bytes) -> int:
        """Add a watch. Returns its number, which stays the same for as long as the file does."""
        number: int = libc.inotify_add_watch(self.descriptor, path, mask)
        self._paths[number] = reported_as
        return number

    def read(self) -> Iterator[Notice]:
        """One batch of what is queued, which may be nothing."""
        size = queued_bytes(self.descriptor)
        batch, at = os.read(self.descriptor, size) if size else b"", 0
        while at < len(batch):
            watch, mask, _, length = _HEAD.unpack_from(batch, at)
            at += _HEAD.size + length
            path, name = self._paths.get(watch, b""), batch[at - length : at].rstrip(b"\0")
            if mask & _WATCH_ENDED:
                self._paths.pop(watch, None)
            elif not mask & _UNMOUNTED:
                yield Notice(path + b"/" + name if name else path, mask)

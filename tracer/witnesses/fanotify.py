"""A fanotify group that reports file handles. Notification class only: it can block nobody."""

import os
import struct
import time
from functools import lru_cache
from typing import NamedTuple

from tracer.errors import Failure
from tracer.system import libc

MODIFY = 0x2
ATTRIB = 0x4
CLOSE_WRITE = 0x8
CLOSE_NOWRITE = 0x10
OPEN = 0x20
CREATE = 0x100
DELETE = 0x200
DELETE_SELF = 0x400
MOVE_SELF = 0x800
OVERFLOW = 0x4000
ON_CHILD = 0x0800_0000
RENAME = 0x1000_0000
ON_FOLDER = 0x4000_0000

_CLOEXEC_NONBLOCK = 0x3
_UNLIMITED_MARKS = 0x20
_REPORT_FOLDER_NAME_AND_FILE = 0x1E00
_MARK_ADD, _MARK_DONT_FOLLOW = 0x1, 0x4
_INFO_FILE, _INFO_NEW_NAME = 1, 12

_METADATA = struct.Struct("IxxxxQii")
_INFO = struct.Struct("BxH8xI")
_LENGTH = struct.Struct("I")
_BUFFER_BYTES = 1 << 20
_LONGEST_EVENT = 2048
_READS_PER_DRAIN = 16
_FILE_CLOCK = 5  # CLOCK_REALTIME_COARSE: no file is stamped earlier than it reads

Place = tuple[bytes, bytes]  # a folder's identity, and a name in it


class Report(NamedTuple):
    mask: int
    pid: int
    file: bytes | None
    place: Place | None
    new_place: Place | None


class Group:
    def __init__(self) -> None:
        flags = _CLOEXEC_NONBLOCK | _UNLIMITED_MARKS | _REPORT_FOLDER_NAME_AND_FILE
        try:
            self._fd: int = libc.fanotify_init(flags, os.O_RDONLY)
        except OSError as error:
            raise Failure(
                f"fanotify cannot start ({error.strerror})",
                "run as the host's root, or with CAP_SYS_ADMIN, on Linux 5.17 or later",
            ) from None
        self._buffer = bytearray(_BUFFER_BYTES)
        self._empty_at = time.monotonic_ns()
        self.quiet_at = time.clock_gettime_ns(_FILE_CLOCK)  # the same moment, as files see it

    def close(self) -> None:
        os.close(self._fd)

    def mark(self, path: bytes, mask: int, follow: bool) -> None:
        flags = _MARK_ADD | (0 if follow else _MARK_DONT_FOLLOW)
        libc.fanotify_mark(self._fd, flags, mask, libc.AT_FDCWD, path)

    def drain(self) -> tuple[int, int, list[Report]]:
        """The queued reports, and the interval in which they happened."""
        since, reports = self._empty_at, []
        for _ in range(_READS_PER_DRAIN):
            before = time.monotonic_ns(), time.clock_gettime_ns(_FILE_CLOCK)
            try:
                size = os.readv(self._fd, [self._buffer])
            except BlockingIOError:
                size = 0
            raw, at = bytes(memoryview(self._buffer)[:size]), 0
            while at < size:
                end = at + _LENGTH.unpack_from(raw, at)[0]
                reports.append(_parse(raw[at:end]))
                at = end
            if size < _BUFFER_BYTES - _LONGEST_EVENT:
                self._empty_at, self.quiet_at = before
                break
        return since, time.monotonic_ns(), reports


# A busy writer sends the very same bytes again and again.
@lru_cache(maxsize=4096)
def _parse(raw: bytes) -> Report:
    length, mask, _, pid = _METADATA.unpack_from(raw)
    file = place = new_place = None
    at = _METADATA.size
    while at < length:
        kind, size, handle_size = _INFO.unpack_from(raw, at)
        handle_end = at + 20 + handle_size
        identity = raw[at + 4 : handle_end]
        name = raw[handle_end : at + size].partition(b"\0")[0]
        if kind == _INFO_FILE or name in (b".", b""):
            file = identity
        elif kind == _INFO_NEW_NAME:
            new_place = (identity, name)
        else:
            place = (identity, name)
        at += size
    return Report(mask, pid, file, place, new_place)

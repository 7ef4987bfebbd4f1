"""fanotify marks that report file handles. Notification class only: they can block nobody."""

import errno
import mmap
import os
import select
import struct
import threading
import time
from collections import deque
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from tracer.errors import os_errors
from tracer.system import libc
from tracer.system.paths import by_descriptor, queued_bytes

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

# The probes recognise watched files by these masks. A folder outside the watch that holds a link's
# target gets FOLDER_MARK alone, so that the probes leave its subfolders out.
FILE_MARK = MODIFY | ATTRIB | CLOSE_WRITE
FOLDER_MARK = FILE_MARK | CREATE | DELETE | RENAME
WATCHED_FOLDER_MARK = FOLDER_MARK | DELETE_SELF
_ANY_MARK = WATCHED_FOLDER_MARK | MOVE_SELF | OPEN | CLOSE_NOWRITE

_CLOEXEC_NONBLOCK = 0x3
_UNLIMITED_MARKS = 0x20
_REPORT_FOLDER_NAME_AND_FILE = 0x1E00
_MARK_ADD, _MARK_REMOVE, _MARK_DONT_FOLLOW, _MARK_FILESYSTEM = 0x1, 0x2, 0x4, 0x100
_INFO_FILE, _INFO_NEW_NAME = 1, 12

_METADATA = struct.Struct("IxxxxQii")
_INFO = struct.Struct("BxH8xI")
_LENGTH = struct.Struct("I")
PART_BYTES = 1 << 18  # the most in one read or batch, which takes about 0.1 s to handle
_USUAL_EVENT, _LONGEST_EVENT = 100, 2048
_READS_PER_DRAIN = 64
_MOST_HELD_BYTES = 32 << 20
_SHORT_QUEUE = 500  # events
FILE_CLOCK = 5  # CLOCK_REALTIME_COARSE: no file is stamped earlier than it reads

Place = tuple[bytes, bytes]  # a folder's handle, and a name in it


class RawEvent(NamedTuple):
    """One fanotify event, with its files as handles."""

    mask: int
    pid: int
    handle: bytes | None
    place: Place | None
    new_place: Place | None


class Batch(NamedTuple):
    """Events, and the interval in which they happened."""

    events: list[RawEvent]
    since: int
    until: int
    since_by_file_clock: int


def open_group() -> int:
    """A new fanotify descriptor."""
    flags = _CLOEXEC_NONBLOCK | _UNLIMITED_MARKS | _REPORT_FOLDER_NAME_AND_FILE
    hint = "run as the host's root, or with CAP_SYS_ADMIN, on Linux 5.17 or later"
    with os_errors("fanotify cannot start", hint), libc.spare_user():
        return int(libc.fanotify_init(flags, os.O_RDONLY))


class MarkGroup:
    """A set of fanotify marks, and their events.

    The kernel lets no other filesystem share a descriptor with a btrfs subvolume or a FUSE mount.
    So a device whose mark the main descriptor refuses gets a descriptor of its own.
    """

    def __init__(self, descriptor: int | None = None, since: int | None = None) -> None:
        """It takes over `descriptor`, a group that was empty at the time `since`, or opens one."""
        self._ready = select.epoll()
        self._by_device: dict[int, int] = {}
        self._main = self._add(open_group() if descriptor is None else descriptor)
        self._buffer = mmap.mmap(-1, PART_BYTES, mmap.MAP_PRIVATE)  # Unused pages cost nothing.
        self._chunks: list[bytes] = []
        self._held_bytes = 0
        self._backlog: deque[bytes] = deque()  # what the last drain took, and has not given yet
        self._is_cut_short = False
        self._since = self._empty_at = _now() if since is None else (since, 0)
        self._lock = threading.Lock()

    def read_if_overdue(self, seconds: float) -> None:
        """Empty the kernel's queue from another thread, if it was last empty that long ago."""
        with self._lock:
            is_overdue = time.monotonic_ns() - self._empty_at[0] > seconds * 1e9
            has_room = self._held_bytes < _MOST_HELD_BYTES
            # A short queue is best left to the kernel, which merges repeated events in it.
            if is_overdue and has_room and self._queued_events() > _SHORT_QUEUE:
                self._read()

    def close(self) -> None:
        for descriptor in self._descriptors():
            os.close(descriptor)
        self._ready.close()

    def fileno(self) -> int:
        """A descriptor that is readable while events are queued."""
        return self._ready.fileno()

    def mark(self, path: bytes, mask: int) -> None:
        mask |= ON_FOLDER | ON_CHILD if mask & CREATE else 0
        mark = (_MARK_ADD | _MARK_DONT_FOLLOW, mask, libc.AT_FDCWD, path)
        try:
            libc.fanotify_mark(self._descriptor_for(path), *mark)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            if (device := os.lstat(path).st_dev) not in self._by_device:
                self._by_device[device] = self._add(open_group())
            libc.fanotify_mark(self._by_device[device], *mark)

    def mark_filesystem(self, descriptor: int) -> None:
        flags = _MARK_ADD | _MARK_FILESYSTEM
        libc.fanotify_mark(self._main, flags, FOLDER_MARK | ON_FOLDER, descriptor, None)

    def unmark(self, descriptor: int, is_folder: bool) -> None:
        mask = _ANY_MARK | ON_FOLDER | ON_CHILD if is_folder else FILE_MARK | OPEN | CLOSE_NOWRITE
        group = self._by_device.get(os.fstat(descriptor).st_dev, self._main)
        libc.fanotify_mark(group, _MARK_REMOVE, mask, libc.AT_FDCWD, by_descriptor(descriptor))

    @property
    def backlog_bytes(self) -> int:
        """How much the next drains will give before they read the queue again."""
        return sum(map(len, self._backlog)) + self._is_cut_short

    @property
    def arrived_bytes(self) -> int:
        """How much has come in since that backlog was taken."""
        return self._held_bytes + _USUAL_EVENT * self._queued_events()

    def drain(self) -> Batch:
        if not self.backlog_bytes:
            self._take_queue()
        events = [RawEvent(OVERFLOW, 0, None, None, None)] * self._is_cut_short
        self._is_cut_short, size = False, 0
        while self._backlog and (size := size + len(self._backlog[0])) <= PART_BYTES:
            events += _events_in(self._backlog.popleft())
        since, until = self._taken
        return Batch(events, since[0], until, since[1])

    def drop_backlog(self, with_queue: bool = False) -> None:
        """The next drain reports an overflow in its place."""
        if with_queue:
            self._take_queue()
        self._is_cut_short |= bool(self._backlog)
        self._backlog.clear()

    def reset(self) -> None:
        """Forget its last use."""
        self.drop_backlog(with_queue=True)
        self._is_cut_short = False

    def _take_queue(self) -> None:
        with self._lock:
            self._read()
            self._backlog += self._chunks
            self._taken = self._since, time.monotonic_ns()
            self._chunks, self._held_bytes, self._since = [], 0, self._empty_at

    def _add(self, descriptor: int) -> int:
        self._ready.register(descriptor, select.EPOLLIN)
        return descriptor

    def _descriptors(self) -> tuple[int, ...]:
        return (self._main, *self._by_device.values())

    def _descriptor_for(self, path: bytes) -> int:
        if not self._by_device:
            return self._main
        return self._by_device.get(os.lstat(path).st_dev, self._main)

    def _queued_events(self) -> int:
        return sum(map(queued_bytes, self._descriptors())) // _METADATA.size

    def _read(self) -> None:
        self._empty_at = min(map(self._read_from, self._descriptors()))

    def _read_from(self, descriptor: int) -> tuple[int, int]:
        """Read one queue, and return when it was last known to be empty."""
        for _ in range(_READS_PER_DRAIN):
            before = _now()
            try:
                size = os.readv(descriptor, [self._buffer])
            except BlockingIOError:
                size = 0
            if size:
                self._chunks.append(self._buffer[:size])
                self._held_bytes += size
            if size < PART_BYTES - _LONGEST_EVENT:
                return before
        return self._empty_at


def _now() -> tuple[int, int]:
    return time.monotonic_ns(), time.clock_gettime_ns(FILE_CLOCK)


def _events_in(chunk: bytes) -> Iterator[RawEvent]:
    at = 0
    while at < len(chunk):
        end = at + _LENGTH.unpack_from(chunk, at)[0]
        yield _parse(chunk[at:end])
        at = end


# A busy writer sends the very same bytes again and again.
@lru_cache(maxsize=4096)
def _parse(raw: bytes) -> RawEvent:
    length, mask, _, pid = _METADATA.unpack_from(raw)
    file = place = new_place = None
    at = _METADATA.size
    while at < length:
        kind, size, handle_size = _INFO.unpack_from(raw, at)
        handle_end = at + 20 + handle_size
        handle = raw[at + 4 : handle_end]
        name = raw[handle_end : at + size].partition(b"\0")[0]
        if kind == _INFO_FILE or name in (b".", b""):
            file = handle
        elif kind == _INFO_NEW_NAME:
            new_place = (handle, name)
        else:
            place = (handle, name)
        at += size
    return RawEvent(mask, pid, file, place, new_place)

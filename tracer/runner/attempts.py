"""The system calls of a run without root whose effect inotify cannot report.

inotify reports `touch` just as it does `chmod`, and is silent about stores through a mapping and
asynchronous I/O. File times settle that, unless an outsider was changing the real file too.
"""

import ctypes
import os
import struct

from tracer import limits
from tracer.results import Attempts
from tracer.system import libc
from tracer.system.paths import by_descriptor, open_fd
from tracer.system.processes import read_memory

CALLS = ("utime", "utimes", "futimesat", "utimensat", "io_submit")

_UTIME_OMIT = (1 << 30) - 2
_TWO_TIMES = struct.Struct("4q")


class AttemptLog:
    """What one run has asked for so far, by path."""

    def __init__(self) -> None:
        self._timed: set[bytes] = set()
        self._writable: set[bytes] = set()
        self._may_write_any = False

    def result(self) -> Attempts:
        return Attempts(frozenset(self._timed), frozenset(self._writable), self._may_write_any)

    def note(self, pid: int, call: str, arguments: list[int]) -> None:
        """The caller is waiting at the start of that call. Raises OSError."""
        if call == "io_submit":
            self._may_write_any = True
        elif call == "mmap":
            self.note_writable(_open_file(pid, arguments[4]))
        elif call != "utimensat" or not _keeps_mtime(pid, arguments[2]):
            folder, address = (None, arguments[0]) if call in ("utime", "utimes") else arguments[:2]
            path = path_named(pid, folder, address) if address else _open_file(pid, arguments[0])
            self._add(self._timed, os.path.realpath(path))

    def note_writable(self, path: bytes) -> None:
        self._add(self._writable, path)

    def _add(self, paths: set[bytes], path: bytes) -> None:
        if len(paths) < limits.FILE_USES:
            paths.add(path)
        else:
            self._may_write_any = True


def path_named(pid: int, descriptor: int | None, address: int) -> bytes:
    """The real path that a call's arguments name. Its last part is not followed."""
    path = read_memory(pid, address, 4096).partition(b"\0")[0]
    number = libc.AT_FDCWD if descriptor is None else ctypes.c_int(descriptor).value
    start = b"root" if path[:1] == b"/" else b"cwd" if number < 0 else b"fd/%d" % number
    folder, name = os.path.split(path.rstrip(b"/"))
    with open_fd(b"/proc/%d/%s/%s" % (pid, start, folder), os.O_PATH) as pinned:
        return os.path.join(os.readlink(by_descriptor(pinned)), name)


def _open_file(pid: int, descriptor: int) -> bytes:
    return os.readlink(b"/proc/%d/fd/%d" % (pid, ctypes.c_int(descriptor).value))


def _keeps_mtime(pid: int, address: int) -> bool:
    times = read_memory(pid, address, _TWO_TIMES.size) if address else b""
    return len(times) == _TWO_TIMES.size and _TWO_TIMES.unpack(times)[3] == _UTIME_OMIT

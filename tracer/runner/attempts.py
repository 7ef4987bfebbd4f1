"""The system calls of a run without root whose effect inotify cannot report.

inotify reports `touch` just as it does `chmod`, and is silent about stores through a mapping and
asynchronous I/O. File times settle that, unless an outsider was changing the real file too.
"""

import os
import struct

from tracer import limits
from tracer.results import Attempts
from tracer.runner.namespace import is_special
from tracer.system.paths import folders_above, lstat_or_none
from tracer.system.processes import descriptor_link, read_memory
from tracer.system.seccomp import Call, Rule

_PROT_WRITE, _MAP_SHARED = 0x2, 0x1
RULES = (
    Rule("io_submit"),
    Rule("mmap", ((2, _PROT_WRITE, _PROT_WRITE), (3, _MAP_SHARED, _MAP_SHARED))),
)
CALLS = {rule.name for rule in RULES}

_UTIME_OMIT = (1 << 30) - 2
_TWO_TIMES = struct.Struct("4q")


class AttemptLog:
    """What one run has asked for so far, by path."""

    def __init__(self) -> None:
        self._timed: set[bytes] = set()
        self._writable: set[bytes] = set()
        self._may_write_any = False
        self._changing: set[bytes] = set()
        # The real files that it reached by a watched name: that name, and the file before.
        self._bypassing: dict[bytes, tuple[bytes, object]] = {}
        self._linked_folders: dict[bytes, bytes] = {}  # those that it entered by one: that name

    def result(self) -> Attempts:
        bypassed = (
            name for path, (name, was) in self._bypassing.items() if version_of(path) != was
        )
        return Attempts(
            frozenset(self._timed),
            frozenset(self._writable),
            self._may_write_any,
            frozenset(self._changing),
            frozenset(bypassed),
        )

    def note_change(self, path: bytes) -> None:
        self._add(self._changing, path)

    def through_link(self, path: bytes) -> bytes:
        """The watched name of a path in a linked folder. Any other path stays as it is."""
        for folder in folders_above(path):
            if name := self._linked_folders.get(folder):
                return name + path[len(folder) :]
        return path

    def note_bypass(self, path: bytes, name: bytes) -> None:
        status = lstat_or_none(path)
        if not is_special(status) and path not in self._bypassing:
            self._bypassing[path] = name, version_of(path)

    def note(self, call: Call) -> None:
        """Take in one of the `CALLS`. Raises OSError."""
        if call.name == "io_submit":
            self._may_write_any = True
        else:
            self.note_writable(os.readlink(descriptor_link(call.thread, call.arguments[4])))

    def note_timed(self, path: bytes) -> None:
        self._add(self._timed, path)

    def note_linked(self, folder: bytes, name: bytes) -> bool:
        """The run enters a real folder by a watched name. False if there are too many to keep."""
        if has_room := len(self._linked_folders) < limits.FILE_USES:
            self._linked_folders[folder] = name
        return has_room

    def note_writable(self, path: bytes) -> None:
        self._add(self._writable, path)

    def _add(self, paths: set[bytes], path: bytes) -> None:
        if len(paths) < limits.FILE_USES:
            paths.add(path)
        else:
            self._may_write_any = True


def version_of(path: bytes) -> object:
    """A value that differs once the file has been changed."""
    status = lstat_or_none(path)
    return status and (status.st_ino, status.st_mode, status.st_size, status.st_mtime_ns)


def sets_mtime(call: Call) -> bool:
    """Raises OSError."""
    if call.name != "utimensat":
        return call.name in ("utime", "utimes", "futimesat")
    address = call.arguments[2]
    times = read_memory(call.thread, address, _TWO_TIMES.size) if address else b""
    return len(times) != _TWO_TIMES.size or _TWO_TIMES.unpack(times)[3] != _UTIME_OMIT

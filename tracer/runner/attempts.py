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
from tracer.system.processes import descriptor_link, read_memory, read_string, resolved_for
from tracer.system.seccomp import Call, Rule

_PROT_WRITE, _MAP_SHARED = 0x2, 0x1
RULES = (
    *map(Rule, ("utime", "utimes", "futimesat", "utimensat", "io_submit")),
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
        self.linked_folders: dict[bytes, bytes] = {}  # those that it entered by one: that name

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
            if name := self.linked_folders.get(folder):
                return name + path[len(folder) :]
        return path

    def note_bypass(self, path: bytes, name: bytes) -> None:
        status = lstat_or_none(path)
        if not is_special(status) and path not in self._bypassing:
            self._bypassing[path] = name, version_of(path)

    def note(self, call: Call) -> bytes | None:
        """Returns the file whose mtime the call sets, if any. Raises OSError."""
        _, thread, _, name, arguments = call
        if name == "io_submit":
            self._may_write_any = True
        elif name == "mmap":
            self.note_writable(os.readlink(descriptor_link(thread, arguments[4])))
        elif name != "utimensat" or not _keeps_mtime(thread, arguments[2]):
            folder, address = (None, arguments[0]) if name in ("utime", "utimes") else arguments[:2]
            if address:
                path = resolved_for(thread, folder, read_string(thread, address))
            else:
                path = descriptor_link(thread, arguments[0])
            self._add(self._timed, path := os.path.realpath(path))
            return path
        return None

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


def _keeps_mtime(pid: int, address: int) -> bool:
    times = read_memory(pid, address, _TWO_TIMES.size) if address else b""
    return len(times) == _TWO_TIMES.size and _TWO_TIMES.unpack(times)[3] == _UTIME_OMIT

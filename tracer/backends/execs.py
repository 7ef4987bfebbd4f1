"""Looking up what any process executed, as bpf/execs.bpf.c recorded it, even after its exit."""

import ctypes
import os
import struct
from contextlib import suppress
from typing import NamedTuple

from bpf.probes import Probes
from bpf.records import PID_SLOTS, ExecEntry, ProcessEntry
from tracer.backends.ebpf import Hook
from tracer.system.paths import open_fd
from tracer.system.processes import words_in

EXEC_HOOKS = (
    Hook("task_newtask", "note_fork", is_required=True),
    Hook("sched_process_exec", "note_exec", is_required=True),
    Hook("sched_process_exit", "note_exit", is_required=True),
    Hook("ext4_truncate_enter", "note_truncate"),
)
# A smaller id is the pid of a process whose exec the probes did not see.
FIRST_EXEC_ID = 1 << 23
_SMALL, _LARGE = struct.Struct("I"), struct.Struct("Q")


class Started(NamedTuple):
    """What a process has executed."""

    program: bytes  # absolute
    argv: tuple[bytes, ...]
    cwd: bytes


class Output(NamedTuple):
    """A pipe or a regular file that was a program's stdout or stderr at its exec."""

    fed_before: int  # the exec before this one that had the same output, or 0
    appends: bool
    is_inherited: bool  # its parent had that output too


class Exec(NamedTuple):
    """One exec. Its id is its time, in CLOCK_MONOTONIC nanoseconds."""

    id: int
    pid: int
    parent: int
    previous: int  # the exec that its process ran until then
    comm: bytes
    started: Started
    input: int  # the key of its stdin, if that is a pipe
    outputs: dict[int, Output]  # by key


def stream_key(device: int, inode: int) -> int:
    """The number by which the probes know a pipe or a file."""
    return (os.major(device) << 20 | os.minor(device)) << 32 ^ inode % 2**64


class Execs:
    """The probes' tables of processes and execs. They hold only the latest execs."""

    def __init__(self, probes: Probes) -> None:
        self._probes = probes

    def count(self) -> int:
        """How many execs the machine has made."""
        return self._number("exec_count", _SMALL.pack(0))

    def process(self, pid: int) -> ProcessEntry | None:
        """The process that has this pid, or else the last that had it."""
        entry = self._probes.look_up("running", _SMALL.pack(pid), ProcessEntry)
        entry = entry or self._probes.look_up("ended", _SMALL.pack(pid % PID_SLOTS), ProcessEntry)
        return entry if entry and entry.pid == pid else None

    def get(self, id: int) -> Exec | None:
        if not (entry := self._probes.look_up("execs", _LARGE.pack(id), ExecEntry)):
            return None
        cwd = b"/" + b"/".join(reversed(words_in(bytes(entry.cwd)[: entry.cwd_bytes])))
        argv = words_in(bytes(entry.argv)[: entry.argv_bytes])
        outputs = {
            each.key: Output(each.fed_before, bool(each.appends), bool(each.is_inherited))
            for each in entry.outputs
            if each.key
        }
        started = Started(os.path.join(cwd, entry.program), argv, cwd)
        return Exec(
            id, entry.pid, entry.parent, entry.previous, entry.comm, started, entry.input, outputs
        )

    def last_feeder(self, key: int) -> int:
        """The latest exec whose output went to that pipe or file, or 0."""
        return self._number("feeders", _LARGE.pack(key))

    def has_truncated(self, pid: int, key: int, since: int) -> bool:
        """Whether the process has truncated that watched file since a time. Only ext4 shows it."""
        return self._number("truncations", _LARGE.pack(pid) + _LARGE.pack(key)) >= since

    def is_mapped(self, path: bytes) -> bool:
        """Whether any process has the file mapped, shared and writable."""
        with suppress(OSError), open_fd(path, os.O_PATH | os.O_NOFOLLOW) as descriptor:
            return bool(self._probes.run("is_mapped", descriptor))
        return False

    def skips(self) -> int:
        """How often the kernel has skipped the probe on exec."""
        return self._probes.skipped("note_exec")

    def _number(self, table: str, key: bytes) -> int:
        found = self._probes.look_up(table, key, ctypes.c_uint64)
        return found.value if found else 0

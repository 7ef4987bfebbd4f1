"""The call log of a contained run: its processes and changes, as its supervisor sees them.

The line trace needs these, and this way has them with any backend and without root. Forks are not
paused, since dash fails one that a signal interrupts. But each record of the line trace is a paused
call, so a new child was forked after its parent's last record, and that is all that matters.
"""

import hashlib
import os
import struct
import time
from contextlib import suppress

import msgspec
from msgspec import Struct

from tracer import limits
from tracer.events import Action, Changed, Event, Execed, Forked
from tracer.runner.attempts import version_of
from tracer.system import processes
from tracer.system.argv import script_in
from tracer.system.owner import Owner
from tracer.system.paths import first_line, open_regular
from tracer.system.seccomp import Call, Rule

RULES = (Rule("execve"), Rule("execveat"))
_WORDS = 64
_POINTER = struct.Struct("P")


class ScriptStart(Struct, frozen=True):
    """A script that was started, and the hash that it had then. It may be gone by now."""

    name: bytes  # as its interpreter was given it
    path: bytes
    digest: str | None


class Calls(Struct):
    """A finished log."""

    forks: list[Forked] = []
    execs: list[Execed] = []
    changes: list[Changed] = []  # only in an untraced run, and without their sizes
    scripts: dict[int, ScriptStart] = {}  # by the time of the exec
    problem: str | None = None  # why it is incomplete

    def events(self) -> list[Event]:
        found: list[Forked | Execed | Changed] = [*self.forks, *self.execs, *self.changes]
        return [*sorted(found, key=lambda event: event.at)]


class CallLog:
    """Takes in each paused call of one run, and writes a `Calls` to a file at its end."""

    def __init__(self, file: bytes, owner: Owner) -> None:
        self._file, self._owner, self._calls = file, owner, Calls()
        self._began, self._argv_bytes = time.monotonic_ns(), 0
        self._started: dict[int, int] = {}  # by pid, to tell a process from an earlier one
        self._last_call: dict[int, int] = {}  # by pid
        self._opened: dict[bytes, tuple[Changed, object]] = {}  # the last open, and the file then
        self._idle: set[Changed] = set()  # opens after which the file stayed as it was

    def write(self) -> None:
        for path in list(self._opened):
            self._settle_open(path)
        calls = self._calls
        changed = {each.path for each in calls.changes if each not in self._idle}
        calls.changes = [c for c in calls.changes if c not in self._idle or c.path not in changed]
        with suppress(OSError), open(os.open(self._file, os.O_WRONLY), "wb") as file:
            file.write(msgspec.msgpack.encode(self._calls))

    def note_start(self, pid: int, executable: bytes, argv: tuple[bytes, ...]) -> None:
        """The run's first exec. Its process may not be read yet."""
        self._enter(pid)
        self._note_program(pid, os.getcwdb(), executable, argv)

    def note(self, call: Call) -> None:
        calls = self._calls
        if len(calls.forks) > limits.PROCESSES or self._argv_bytes > limits.ARGV_BYTES:
            calls.problem = "it started too many processes"
            return
        pid = processes.process_of(call.thread)
        self._enter(pid)
        children = processes.read(pid, f"task/{call.thread}/children", limits.MIB) or b""
        for child in children.split():
            self._enter(int(child))
        self._last_call[pid] = time.monotonic_ns()
        if call.name.startswith("exec"):
            try:
                self._note_exec(pid, call)
            except (OSError, struct.error):
                calls.problem = "one of its programs could not be read"

    def note_change(self, call: Call, path: bytes, action: Action) -> None:
        if len(self._calls.changes) >= limits.EFFECTS:
            return
        self._settle_open(path)
        at, is_open = time.monotonic_ns(), action is Action.OPEN_WRITABLE
        change = Changed(
            processes.process_of(call.thread), at, action, path, 0, at * is_open, False
        )
        self._calls.changes.append(change)
        if is_open:
            self._opened[path] = change, version_of(path)

    def _settle_open(self, path: bytes) -> None:
        if (last := self._opened.pop(path, None)) and last[1] == version_of(path):
            self._idle.add(last[0])

    def _enter(self, pid: int) -> None:
        """Log the fork of a process that is new, and of its new ancestors."""
        new = []
        while pid != os.getpid() and (entry := processes.stat_of(pid)):
            if self._started.get(pid) == entry.started:
                break
            self._started[pid], pid = entry.started, entry.parent
            new.append(entry)
        for entry in reversed(new):
            at = self._last_call[entry.pid] = self._last_call.get(entry.parent, self._began) + 1
            self._calls.forks.append(Forked(0, entry.pid, entry.parent, at))

    def _note_exec(self, pid: int, call: Call) -> None:
        thread, is_at = call.thread, call.name == "execveat"
        name, array = call.arguments[is_at : is_at + 2]
        program = processes.read_string(thread, name)
        if is_at and not program.startswith(b"/"):
            folder = os.readlink(processes.descriptor_link(thread, call.arguments[0]))
            program = os.path.join(folder, program).rstrip(b"/")
        folder, argv = processes.cwd_of(thread), []
        if not os.path.isfile(os.path.join(folder, program)):
            return  # It is searching PATH.
        for at in range(array, array + _WORDS * _POINTER.size, _POINTER.size):
            if not (word := _POINTER.unpack(processes.read_memory(thread, at, _POINTER.size))[0]):
                break
            argv.append(processes.read_string(thread, word))
        self._note_program(pid, folder, program, tuple(argv))

    def _note_program(
        self, pid: int, folder: bytes, program: bytes, argv: tuple[bytes, ...]
    ) -> None:
        at = self._last_call[pid] = time.monotonic_ns()
        with self._owner.acting():
            line = first_line(os.path.join(folder, program))
            if line.startswith(b"#!"):
                # The arguments as the kernel passes them on.
                argv, name = (*line[2:].strip().split(None, 1), program, *argv[1:]), program
            else:
                name = script_in(argv) or b""
            if name:
                path = os.path.normpath(os.path.join(folder, name))
                self._calls.scripts[at] = ScriptStart(name, path, _digest(path))
        self._argv_bytes += sum(map(len, argv))
        self._calls.execs.append(Execed(0, pid, os.path.basename(program), argv, at))


def _digest(path: bytes) -> str | None:
    with suppress(OSError), open(open_regular(path), "rb") as file:
        return hashlib.sha256(file.read(limits.SOURCE_BYTES + 1)).hexdigest()
    return None

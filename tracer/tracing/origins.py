"""Where any process came from: a test, a tool's real run, a daemon that a test talked to.

Each exec inherits the origin of the one before it, so an origin survives `setsid`, the exit of
every ancestor, and the removal of the script.
"""

import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from bpf.records import KEPT_EXECS
from tracer.attribution.lineage import TMUX
from tracer.backends.execs import FIRST_EXEC_ID, Exec, Execs, Started
from tracer.events import Birth
from tracer.results import Actor
from tracer.system import processes

WRAPPERS = frozenset(b"timeout env sudo nice ionice setsid nohup flock xargs runuser su".split())
_FEEDERS = 32
_SUBSHELLS = 4
_WINDOWS = 100


class Role(NamedTuple):
    """What one exec says of itself."""

    script: bytes | None = None
    tools: frozenset[bytes] = frozenset()  # the tools that this may be a run of
    test: Actor | None = None  # the kind of test that it is, if any
    name: bytes = b""  # of that test
    is_suite: bool = False  # it is a test whatever its arguments


class Origin(NamedTuple):
    """What is known of an exec, and of all those that led to it."""

    actor: Actor = Actor.REAL_RUN
    test: bytes = b""  # the outermost test that it is in, or that it may be acting for
    script: bytes | None = None  # the innermost
    tools: frozenset[bytes] = frozenset()  # those whose real runs it is in
    test_pid: int = 0
    test_pipes: frozenset[int] = frozenset()  # the outputs that were made for that test alone


@dataclass(slots=True)
class Window:
    """The time in which a daemon may act for a test that has sent it data."""

    daemon: int
    test: bytes
    since: int  # CLOCK_MONOTONIC nanoseconds
    until: float


@dataclass(eq=False, slots=True)
class Program:
    """An exec with its origin. Its process and all forks of that run it, until their next exec."""

    exec: Exec
    origin: Origin
    outside: Origin  # that of its process before this exec, and before any that made it a test
    own_outputs: frozenset[int] = frozenset()  # those that were opened for it, or for its wrappers
    windows: list[Window] = field(default_factory=list)  # if it is a daemon's

    @property
    def is_wrapper(self) -> bool:
        return self.exec.comm in WRAPPERS


_UNKNOWN = Origin(Actor.UNKNOWN)


class Origins:
    """The program of each process. Those older than the probes are read from /proc."""

    def __init__(
        self,
        execs: Execs,
        role_of: Callable[[Started], Role],
        birth_of: Callable[[int], Birth | None],
        owner: int,
    ) -> None:
        """`owner` is the uid of the tools' owner."""
        self._execs, self._role_of, self._birth_of, self._owner = execs, role_of, birth_of, owner
        self._programs: dict[int, Program] = {}  # by exec id
        self._older: dict[int, Program] = {}  # the same, from before the last `keep_running`
        self._kept_at = -KEPT_EXECS
        # A test suite may start an observer, and then the services for it to tell apart.
        self._own_ancestors, pid = set[int](), os.getpid()
        while entry := processes.stat_of(pid):
            self._own_ancestors.add(pid)
            pid = entry.parent

    def keep_running(self) -> None:
        """Look up every running process before the kernel forgets its exec, and drop the others."""
        if (count := self._execs.count()) - self._kept_at < KEPT_EXECS // 4:
            return
        self._kept_at, self._older, self._programs = count, self._programs, {}
        for pid in processes.all_pids():
            self.of(pid)

    def of(self, pid: int) -> Program | None:
        entry = self._execs.process(pid)
        return self.by_id(entry.exec if entry else pid)

    def by_id(self, id: int) -> Program | None:
        if program := self._programs.get(id):
            return program
        unread: list[Exec] = []
        while not (program := self._programs.get(id) or self._older.get(id)):
            found = self._execs.get(id) if id >= FIRST_EXEC_ID else self._from_proc(id)
            if not found or any(found.id == each.id for each in unread[-2:]):
                break
            unread.append(found)
            id = found.previous
        if program:
            self._programs[id] = program
        for each in reversed(unread):
            program = self._programs[each.id] = self._derive(each, program)
        return program

    def feeders(self, key: int, since: int) -> Iterator[Program]:
        """The programs whose output went to a pipe or file: the last, then those since a time."""
        id = self._execs.last_feeder(key)
        for _ in range(_FEEDERS):
            if not id or not (program := self.by_id(id)) or key not in program.exec.outputs:
                return
            yield program
            if id < since:
                return
            id = program.exec.outputs[key].fed_before

    def add_window(self, window: Window) -> None:
        if program := self.of(window.daemon):
            program.windows = [*program.windows[-_WINDOWS:], window]

    def window_of(self, pid: int, program: Program, since: int, until: int) -> Window | None:
        """The window in which a daemon acted between those times, or in which it forked `pid`."""
        boot_offset = time.clock_gettime_ns(time.CLOCK_BOOTTIME) - time.monotonic_ns()
        for _ in range(_SUBSHELLS):
            for window in program.windows:
                if window.daemon == pid and window.since <= until and since <= window.until:
                    return window
            if not (birth := self._birth_of(pid)):
                break
            pid, since, until = birth.parent, birth.at - boot_offset, birth.at - boot_offset
        return None

    def _derive(self, new: Exec, previous: Program | None) -> Program:
        is_first = new.id < FIRST_EXEC_ID and not new.previous
        inherited = previous.origin if previous else Origin() if is_first else _UNKNOWN
        own = frozenset(key for key, output in new.outputs.items() if not output.is_inherited)
        if previous and previous.is_wrapper:
            own |= previous.own_outputs
        if previous and previous.windows and not inherited.actor.is_test:
            window = self.window_of(new.pid, previous, new.id, new.id)
            inherited = Origin(Actor.RELAY, window.test) if window else inherited
        if previous and previous.exec.comm.startswith(TMUX):
            inherited = _of_tmux_job(inherited)
        if new.id < FIRST_EXEC_ID and self._is_orphan(new):
            inherited = Origin(Actor.ORPHAN)
        role = Role() if new.id in self._own_ancestors else self._role_of(new.started)
        origin = inherited._replace(script=role.script or inherited.script)
        if role.test and not origin.actor.is_test:
            # Of a test that began before the probes, not every process is known.
            actor = role.test if new.id >= FIRST_EXEC_ID else Actor.UNKNOWN
            origin = Origin(actor, role.name, role.script, frozenset(), new.pid, own)
        elif role.tools and origin.actor in (Actor.REAL_RUN, Actor.ORPHAN):
            origin = origin._replace(tools=origin.tools | role.tools)
        outside = previous.outside if previous and inherited.test_pid == new.pid else inherited
        return Program(new, origin, outside, own)

    def _from_proc(self, pid: int) -> Exec | None:
        """A stand-in for the exec of a running process, which then seems to follow its parent's."""
        if not (entry := processes.stat_of(pid)):
            return None
        argv = processes.argv_of(pid) or ()
        started = Started(processes.executable_of(pid), argv, processes.cwd_of(pid))
        parent = self._execs.process(entry.parent)
        previous = parent.exec if parent else entry.parent
        return Exec(pid, pid, entry.parent, previous, entry.comm, started, 0, {})

    def _is_orphan(self, process: Exec) -> bool:
        """Whether it is one of the owner's, and whoever started it has gone without a trace."""
        pid = process.pid
        if pid in self._own_ancestors or not process.parent:
            return False
        try:
            session, environment = os.getsid(pid), processes.environment_of(pid)
            if b"MESH_TEST_SANDBOX" in environment:
                return True
            is_adopted = process.parent == 1 or processes.comm_of(process.parent) == b"systemd"
            # Any other subreaper shows by being in another session than its new child.
            is_adopted |= session not in (pid, os.getsid(process.parent))
            is_service = environment.get(b"SYSTEMD_EXEC_PID") == b"%d" % pid
            return is_adopted and not is_service and processes.real_uid_of(pid) == self._owner
        except (OSError, IndexError):
            return True


def _of_tmux_job(server: Origin) -> Origin:
    """Anybody can start a job on a tmux server, so the server's origin says little about it."""
    if server.actor.is_test:
        return Origin(Actor.RELAY, server.test)
    return Origin() if server.actor in (Actor.REAL_RUN, Actor.ORPHAN) else server

"""Who a process is to the file that it changed: a test, the file's own tool, or somebody else."""

import math
import os
import re
import stat
import time
from collections.abc import Callable, Iterator, Set
from typing import NamedTuple

from tracer.attribution.lineage import TMUX
from tracer.backends.execs import Execs, stream_key
from tracer.ledger.changes import Writer
from tracer.results import Actor
from tracer.system import processes
from tracer.tracing.origins import Origin, Origins, Program, Window
from tracer.tracing.relays import Daemon

_SECOND = 10**9
# A shell opens a redirected file, and a pipe's reader gets its data, within this time of the exec.
_PLUMBING_NANOSECONDS = 2 * _SECOND
# How long a daemon may act for a test that has ended: once it has acted, and until it does.
_AFTER_ACTING, _BEFORE_ACTING = _SECOND, 10 * _SECOND
_TRUNCATING_NANOSECONDS = 5 * _SECOND  # Its report can wait this long for a busy disk.
_PIPELINE = 8
_DELETES_LINES = re.compile(rb"([\d$,]+|/[^/]*/) *!?d")


class _Process(NamedTuple):
    """A process that has changed a file, whichever file that is."""

    program: Program
    origin: Origin
    copied: Origin | None  # a test whose output it reads
    is_sole_source: bool  # nothing but that test writes into the pipe
    fed_by: frozenset[bytes]  # the tools whose real output it reads


class Writers:
    """Classifies the processes that fanotify reports."""

    def __init__(self, origins: Origins, execs: Execs) -> None:
        self._origins, self._execs = origins, execs
        self._processes: dict[tuple[int, bool], _Process | None] = {}
        self._windows: dict[int, dict[int, tuple[Window, int]]] = {}  # by tree, then by daemon
        self._skips, self._may_have_missed_exec = execs.skips(), False

    def refresh(self) -> None:
        """Forget the answers so far. Call it after each drain."""
        self._processes.clear()
        self._origins.keep_running()
        skips, self._skips = self._skips, self._execs.skips()
        self._may_have_missed_exec = skips != self._skips

    def add_daemon(self, tree: int, test: bytes, daemon: Daemon) -> None:
        """A test has sent data to this process, which may now act for it."""
        windows, pid = self._windows.setdefault(tree, {}), daemon.process.pid
        if pid not in windows:
            since = daemon.since - time.clock_gettime_ns(time.CLOCK_BOOTTIME) + time.monotonic_ns()
            # tmux starts a job before its client exits.
            patience = _AFTER_ACTING if daemon.process.comm.startswith(TMUX) else _BEFORE_ACTING
            windows[pid] = Window(pid, test, since, math.inf), patience
            self._origins.add_window(windows[pid][0])

    def end_test(self, tree: int) -> None:
        for window, patience in self._windows.pop(tree, {}).values():
            window.until = time.monotonic_ns() + patience

    def add_leftover(self, pid: int, test: Writer) -> None:
        """A process of this test goes on after the probes have stopped following the run."""
        if program := self._origins.of(pid):
            program.origin = program.origin._replace(actor=test.actor, test=test.program)

    def of(self, pid: int, owners: Set[bytes], since: int, before_exec: bool = False) -> Writer:
        """Who made a change since that time, to a file that those tools own."""
        if (key := (pid, before_exec)) not in self._processes:
            self._processes[key] = self._look_up(pid, since, before_exec)
        if not (process := self._processes[key]):
            return Writer(Actor.UNKNOWN)
        origin, comm = process.origin, process.program.exec.comm
        if origin.actor not in (Actor.REAL_RUN, Actor.ORPHAN):
            return Writer(origin.actor, origin.test)
        if not owners.isdisjoint(origin.tools | process.fed_by):
            return Writer(Actor.OWNER, comm, origin.script)
        if process.copied:
            is_shown = process.is_sole_source or owners
            return Writer(Actor.COPIER if is_shown else Actor.RELAY, process.copied.test)
        # A file that no tool owns may be any tool's.
        actor = Actor.REAL_RUN if origin.tools and not owners else origin.actor
        return Writer(actor, comm, origin.script)

    def has_truncated(self, pid: int, key: int, since: int) -> bool:
        return self._execs.has_truncated(pid, key, since - _TRUNCATING_NANOSECONDS)

    def only_cuts(self, pid: int, key: int, path: bytes, since: int) -> bool:
        """Whether what a process put in a log's place is known to be a part of that log.

        `key` is the file that it wrote or moved. This helps only where the text does not show it.
        """
        if not (program := self._origins.of(pid)):
            return False
        comm, (_, argv, cwd) = program.exec.comm, program.exec.started
        if comm == b"sed":
            return len(argv) == 4 and argv[1] == b"-i" and bool(_DELETES_LINES.fullmatch(argv[2]))
        if comm in (b"cat", b"cp") and len(argv) == (2 if comm == b"cat" else 3):
            key = _key_of(os.path.join(cwd, argv[1]), stat.S_ISREG)
        maker = next(self._origins.feeders(key, since), None)
        if not maker or maker.exec.id < since - _PLUMBING_NANOSECONDS:
            return False
        _, argv, cwd = maker.exec.started
        is_filter = maker.exec.comm in (b"tail", b"head") and len(argv) > 1
        return is_filter and os.path.realpath(os.path.join(cwd, argv[-1])) == path

    def redirected_by(self, pid: int, key: int, since: int) -> Program | None:
        """The program for whose output this process has just opened a file."""
        since -= _PLUMBING_NANOSECONDS
        recent = [each for each in self._origins.feeders(key, since) if each.exec.id >= since]
        own, starters = self._origins.of(pid), {pid}
        if own and key in own.exec.outputs and not own.is_wrapper:
            return own if own in recent and own.exec.pid == pid else None
        for each in reversed(recent):
            if not starters.isdisjoint((each.exec.pid, each.exec.parent)):
                if not each.is_wrapper:
                    return each
                starters.add(each.exec.pid)
        return None

    def is_mapped_by_others(self, path: bytes, file: tuple[int, int]) -> bool:
        """Whether a process that is no test can change the file through a mapping, unreported."""
        if not self._execs.is_mapped(path):
            return False
        pids = processes.all_pids()
        mappers = (pid for pid in pids if file in processes.writable_files(pid, b"map_files"))
        programs = map(self._origins.of, mappers)
        return not all(program and program.origin.actor.is_test for program in programs)

    def _look_up(self, pid: int, since: int, before_exec: bool) -> _Process | None:
        entry = self._execs.process(pid)
        is_running = not (entry and entry.ended)
        # The probes notice a skipped exec only at the next fork or exit.
        if is_running and self._may_have_missed_exec:
            return None
        if entry and 0 < entry.ended < since - _PLUMBING_NANOSECONDS:
            return None  # That was an earlier holder of the pid.
        if not (program := self._origins.by_id(entry.exec if entry else pid)):
            return None
        origin = program.outside if before_exec else program.origin
        if origin.actor.is_test:
            return _Process(program, origin, None, False, frozenset())
        now = time.monotonic_ns()
        if program.windows and (window := self._origins.window_of(pid, program, since, now)):
            origin = Origin(Actor.RELAY, window.test)
            if window.until != math.inf:
                window.until = min(window.until, now + _AFTER_ACTING)
        link = b"/proc/%d/fd/0" % pid
        stdin = entry.input if entry and entry.ended else _key_of(link, stat.S_ISFIFO)
        inputs = {program.exec.input, stdin} - {0}
        return self._with_sources(program, origin, inputs, since - _PLUMBING_NANOSECONDS)

    def _with_sources(
        self, program: Program, origin: Origin, pipes: set[int], since: int
    ) -> _Process:
        copied, is_sole_source, fed_by = None, False, frozenset[bytes]()
        for pipe, source in self._sources(pipes, since):
            if not source.actor.is_test:
                fed_by |= source.tools
            elif pipe in source.test_pipes:
                copied, is_sole_source = source, True
            elif not copied and self._ran_since(source.test_pid, since):
                copied = source
        return _Process(program, origin, copied, is_sole_source, fed_by)

    def _sources(self, pipes: set[int], since: int) -> Iterator[tuple[int, Origin]]:
        """The programs that write into these pipes, or into the pipes that those programs read."""
        waiting = list(pipes)
        for pipe in waiting:
            for feeder in self._origins.feeders(pipe, since):
                yield pipe, feeder.origin
                source = feeder.exec.input
                is_new = source and source not in waiting and len(waiting) < _PIPELINE
                if is_new and not feeder.origin.actor.is_test:
                    waiting.append(source)

    def _ran_since(self, pid: int, since: int) -> bool:
        entry = self._execs.process(pid)
        return bool(entry and not 0 < entry.ended < since)


def _key_of(path: bytes, is_of_type: Callable[[int], bool]) -> int:
    """The key of a file of that type, or else 0."""
    try:
        status = os.stat(path)
    except OSError:
        return 0
    return stream_key(status.st_dev, status.st_ino) if is_of_type(status.st_mode) else 0

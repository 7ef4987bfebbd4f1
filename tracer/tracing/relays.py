"""The daemons that a run has sent data to, and the files that they changed afterwards."""

import os
import re
import time
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple

from tracer import limits
from tracer.attribution.history import RunHistory
from tracer.events import Birth, Contacted
from tracer.results import ProcessInfo
from tracer.runner.protocol import SUPERVISOR_NAME
from tracer.system import processes
from tracer.system.argv import SHELL, script_in

# How long a daemon has to act, after the end of a run that talked to it.
DAEMON_SECONDS = 0.23
# These only pass on what they read, so the daemon is the shell in whose pipeline they stand.
_FORWARDERS = frozenset(b"cat dd head tail nc nc.openbsd ncat netcat socat".split())
_SHELL_PROGRAM = re.compile(SHELL.pattern + b"|busybox")
_TICK = 10**9 // os.sysconf("SC_CLK_TCK")


class Daemon(NamedTuple):
    """An outside process that has got data from the run."""

    process: ProcessInfo
    program: bytes
    position: int  # in the recorder's journal, when it first got some
    since: int  # its children count from then on, in CLOCK_BOOTTIME nanoseconds

    def is_named_by(self, globs: tuple[bytes, ...]) -> bool:
        paths = (self.program, script_in(self.process.argv) or b"")
        names = filter(None, (self.process.comm, *paths, *map(os.path.basename, paths)))
        return any(fnmatchcase(name, glob) for name in names for glob in globs)


class Relays:
    """One run's daemons, without those that its tool may talk to."""

    def __init__(self, run: RunHistory, talks_to: tuple[bytes, ...]) -> None:
        began = time.monotonic()
        self._run = run
        self._daemons: dict[int, Daemon] = {}
        for daemon in sorted(_receivers(run), key=lambda each: (each.position, each.since)):
            pid = daemon.process.pid
            if pid not in run.pids and pid != os.getpid() and not daemon.is_named_by(talks_to):
                self._daemons.setdefault(pid, daemon)
        self.has_daemons = bool(self._daemons)
        self.wait_until = began + DAEMON_SECONDS if self._daemons else 0.0

    @property
    def daemons(self) -> list[Daemon]:
        return list(self._daemons.values())

    def note_changes(self, birth_of: Callable[[int], Birth | None]) -> None:
        """Enter in each file's history which outside writers acted for one of the daemons."""
        if not self._daemons:
            return
        for file in self._run.files.values():
            for pid, position in file.last_outside_change.items():
                daemon = self._daemons.get(pid)
                if not daemon or position <= daemon.position:
                    daemon = self._starter_of(pid, birth_of)
                if daemon and position > daemon.position:
                    file.relayed[pid] = daemon.process
                    file.names.update(dict.fromkeys(file.outside_names))

    def _starter_of(self, pid: int, birth_of: Callable[[int], Birth | None]) -> Daemon | None:
        """The daemon that started this process or an ancestor of it, after it had got data."""
        for _ in range(limits.CHAIN):
            if not (birth := birth_of(pid) or _birth_from_proc(pid)):
                break
            daemon = self._daemons.get(pid := birth.parent)
            if daemon and birth.at >= daemon.since:
                return daemon
        return None


def _receivers(run: RunHistory) -> Iterator[Daemon]:
    answered = {contact.channel for contact in run.contacts if contact.process}
    queued: dict[int, tuple[Contacted, int]] = {}
    for contact, position in run.contacts.items():
        # A paused call wakes the supervisor, whose next test does not act for this one.
        if contact.process and contact.process.comm == SUPERVISOR_NAME:
            continue
        if contact.process:
            yield _woken(contact, contact.process, position)
        elif contact.channel not in answered:
            queued.setdefault(contact.queue, (contact, position))
    if not queued:
        return
    for pid, queue in processes.readers_of(queued.keys()):
        contact, position = queued[queue]
        yield _running(pid, position, contact.at)


def _woken(contact: Contacted, process: ProcessInfo, position: int) -> Daemon:
    if contact.pipeline and process.comm in _FORWARDERS:
        shell = _running(contact.pipeline.parent, position, contact.pipeline.at)
        if not shell.program or _SHELL_PROGRAM.fullmatch(os.path.basename(shell.program)):
            return shell
    return Daemon(process, contact.program, position, contact.at)


def _running(pid: int, position: int, since: int) -> Daemon:
    process = ProcessInfo(pid, processes.comm_of(pid) or b"?", processes.argv_of(pid) or ())
    return Daemon(process, processes.executable_of(pid), position, since)


def _birth_from_proc(pid: int) -> Birth | None:
    """For a process that is older than the probes. /proc rounds its start down to a tick."""
    entry = processes.stat_of(pid)
    return Birth(entry.parent, (entry.started + 1) * _TICK) if entry else None

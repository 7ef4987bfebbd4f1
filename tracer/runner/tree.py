"""A subreaper's descendants: reaping them, finding them and signalling them."""

import os
import signal
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import NamedTuple

from tracer.results import ProcessInfo
from tracer.system import processes
from tracer.system.processes import ProcessStat

_NAMED = 20
_GIVE_UP_SECONDS = 10.0
_BATCH = 256


class Descendants(NamedTuple):
    """The living descendants: those to end at the time limit, and the shared daemons."""

    to_end: list[ProcessStat]
    spared: list[ProcessStat]


class Tree:
    """The supervisor's descendants. Orphans come back to it, whatever their session or cgroup."""

    def __init__(self, root: int, spare: tuple[bytes, ...]) -> None:
        self.root = root
        self.exit_code: int | None = None
        self.last_program: bytes | None = None
        self.not_spared: set[int] = set()  # daemons that hold a durable file open for writing
        self._spare = spare
        self._reaped = 0

    def spare_none(self) -> None:
        self._spare = ()

    def reap(self) -> bool:
        """Collect the dead, and say whether any child lives."""
        # Bounded, so that a fork loop cannot keep the time limit from being checked.
        for _ in range(1000):
            try:
                dead = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            except ChildProcessError:
                return False
            if dead is None:
                break
            is_root = dead.si_pid == self.root and self.exit_code is None
            if is_root and dead.si_status:
                self.last_program = processes.comm_of(self.root)
            _, status = os.waitpid(dead.si_pid, 0)
            self._reaped += 1
            if is_root:
                self.exit_code = os.waitstatus_to_exitcode(status)
        return True

    def descendants(self, by_name_alone: bool = False) -> Descendants:
        children = defaultdict(list)
        for pid in processes.all_pids():
            if entry := processes.stat_of(pid):
                children[entry.parent].append(entry)
        found = Descendants([], [])
        waiting = [(entry, False) for entry in children.pop(os.getpid(), [])]
        while waiting:
            entry, spared = waiting.pop()
            spared = spared or self._is_daemon(entry)
            is_let_go = spared and (by_name_alone or entry.pid not in self.not_spared)
            (found.spared if is_let_go else found.to_end).append(entry)
            waiting += [(child, spared) for child in children.pop(entry.pid, [])]
        return found

    def only_daemons(self) -> list[ProcessStat]:
        """The spared processes, if nothing else is left."""
        first, reaped = self.descendants(by_name_alone=True), self._reaped
        if first.to_end:
            return []
        # A scan of /proc can miss a process that forks and exits meanwhile, but then we reap it.
        second = self.descendants(by_name_alone=True)
        self.reap()
        return second.spared if not second.to_end and reaped == self._reaped else []

    def terminate(self, found: Descendants) -> None:
        for entry in found.to_end:
            _signal(entry, signal.SIGTERM, signal.SIGCONT)

    def kill(self) -> None:
        self._kill_newest()
        found = self.descendants()
        # A group dies at once, forks under way included. Our unreaped child pins the group's id.
        groups = {entry.group for entry in found.to_end if entry.parent == os.getpid()}
        for group in groups - {entry.group for entry in found.spared} - {os.getpgrp()}:
            with suppress(ProcessLookupError):
                os.killpg(group, signal.SIGKILL)
        for entry in found.to_end:
            _signal(entry, signal.SIGKILL)

    def _kill_newest(self) -> None:
        """Catch a process that keeps moving to a new pid and group faster than a scan of /proc."""
        for _ in range(200):
            newest = _last_pid()
            for pid in range(newest, max(newest - 3, 0), -1):
                entry = processes.stat_of(pid)
                if entry and entry.parent == os.getpid() and not self._is_daemon(entry):
                    os.kill(pid, signal.SIGKILL)

    def _is_daemon(self, entry: ProcessStat) -> bool:
        if entry.pid == self.root and self.exit_code is None:
            return False
        return is_spared(entry, self._spare)


def is_spared(entry: ProcessStat, spare: tuple[bytes, ...]) -> bool:
    names = (entry.comm, os.path.basename(processes.executable_of(entry.pid)))
    return any(fnmatchcase(name, glob) for glob in spare for name in names)


def described(entries: list[ProcessStat]) -> tuple[ProcessInfo, ...]:
    oldest = sorted(entries, key=lambda entry: (entry.started, entry.pid))[:_NAMED]
    return tuple(ProcessInfo(e.pid, e.comm, processes.argv_of(e.pid) or ()) for e in oldest)


def _last_pid() -> int:
    with open("/proc/loadavg", "rb", buffering=0) as file:
        return int(file.read(128).split()[-1])


def _signal(entry: ProcessStat, *signals: int) -> None:
    """Signal that very process, even if its pid has since gone to another."""
    with suppress(ProcessLookupError, FileNotFoundError):
        descriptor = os.pidfd_open(entry.pid)
        try:
            now = processes.stat_of(entry.pid)
            if now and now.started == entry.started and now.parent in (entry.parent, os.getpid()):
                for number in signals:
                    signal.pidfd_send_signal(descriptor, number)
        finally:
            os.close(descriptor)


def kill_orphans(living: Callable[[], set[int]]) -> None:
    """End a tree whose supervisor was killed. `living` asks the backend who is still in it."""
    deadline = time.monotonic() + _GIVE_UP_SECONDS
    while time.monotonic() < deadline:
        held: dict[int, int] = {}
        for pid in living():
            if len(held) < _BATCH:
                with suppress(OSError):
                    held[pid] = os.pidfd_open(pid)
        if not held and not living():
            return
        # Still a member after its pidfd was opened, so the pidfd is not a stranger's.
        members = living()
        for pid, descriptor in held.items():
            if pid in members:
                with suppress(ProcessLookupError):
                    signal.pidfd_send_signal(descriptor, signal.SIGKILL)
            os.close(descriptor)

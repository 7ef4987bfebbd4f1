"""What watches the runs. `Sources` says what the engine may ask; `KernelSources` needs root."""

import os
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, closing

from msgspec.structs import replace

from tracer import limits
from tracer.attribution.changes import attribute
from tracer.attribution.history import RunHistory
from tracer.attribution.policy import Policy
from tracer.attribution.recorder import Outsider, Recorder
from tracer.attribution.rules import depends_on_unreported_change
from tracer.backends.backend import Backend, Tracker
from tracer.containment.container import plan_copy
from tracer.containment.copy import Copy, Overlays
from tracer.containment.traced_copy import TracedCopy, mark_copy
from tracer.events import Birth, Blind, Condition, Control, Event, FileId, Settlement, reported_pids
from tracer.results import Doubt
from tracer.runner.protocol import Contain, Supervisor
from tracer.runner.tree import kill_orphans
from tracer.system import processes
from tracer.system.stop import Stop
from tracer.tracing.jobs import TraceSettings
from tracer.tracing.live_run import LiveRun
from tracer.watch.comparison import Comparison
from tracer.watch.fanotify import PART_BYTES, MarkGroup
from tracer.watch.index import Index
from tracer.watch.scanner import WatchSettings

TRIES = 5
_SKIPPED_CONTROL_SECONDS = 5.0
_PREEMPTED_SECONDS = 0.01
# A program that makes events faster than they are handled would stall the tracer for good. A run's
# own events are worth a longer wait, since they may be its proof.
_OUTSIDE_FLOOD_SECONDS, _OWN_FLOOD_SECONDS, _LAST_DRAIN_SECONDS = 1.5, 10.0, 0.1
# A small watch is compared after every run. A larger one may take this share of the pass's time.
_ALWAYS_COMPARED_ENTRIES = 100
_COMPARISON_SHARE = 0.005
_NOT_COMPARED = (
    "Sight of it was lost before it could be compared with the disk; run the test again."
)


class Sources(ABC):
    """The sources of events for some runs. The defaults are for those that see only the copies."""

    name: str  # the backend, as results give it
    index: Index
    deliver: Callable[[list[Event]], None]  # set by the engine
    is_member: Callable[[int], bool]  # the same: whether a pid is in some run's tree
    reports_effects = False

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.copies: dict[int, Copy] = {}  # by tree
        self.undo = ExitStack()

    def close(self) -> None:
        self.undo.close()

    # ---- The real folders ----

    @property
    @abstractmethod
    def is_current(self) -> bool:
        """Whether the index matches the disk, given the events that are still queued."""

    @abstractmethod
    def rescan(self) -> None:
        """Make the index current. Raises Failure."""

    @abstractmethod
    def mount_points(self) -> list[bytes]: ...

    def plan_copy(self, folder: bytes) -> Contain:
        """What a supervisor is to mount, for a copy that is kept in that folder."""
        return plan_copy(folder, self.index, self.mount_points())

    def check_folders(self) -> None:
        """Mark what is new, and notice if a watched folder is no longer the same one."""
        return

    def distrust(self, why: str) -> None:
        """Make the runs under way blind, and have the index made again."""
        self.deliver([Blind(why)])

    def compare(self, is_due: bool = True) -> tuple[Doubt, ...] | None:
        """The durable files that have changed unseen since the last comparison.

        None if it is not due, and is left for later to save time.
        """
        return ()

    def find_other_writers(self, run: RunHistory) -> None:
        """Where a verdict rests on nobody else having changed a file, make sure of that."""
        return

    # ---- Events ----

    def wake_on(self) -> list[int]:
        """Descriptors whose events must be drained at once."""
        return []

    def drain(self) -> None:
        self.deliver([event for copy in self.copies.values() for event in copy.drain()])

    def deliver_processes(self) -> None:
        """Deliver the forks, execs and exits that were deferred because no event needed them."""
        return

    def missing_control(self, pid: int, write_again: Callable[[], str | None]) -> str | None:
        """Drain, and name the first source that did not report that process's control."""
        self.drain()
        return None

    # ---- Runs ----

    def add_supervisor(self, supervisor: Supervisor) -> None:
        return

    def drop_supervisor(self, supervisor: Supervisor) -> None:
        return

    def begin(self, supervisor: Supervisor) -> None:
        """It is about to start a run, or to write a control."""
        return

    @abstractmethod
    def open_copy(self, overlays: Overlays) -> Copy:
        """Watch the copy that the supervisor has mounted. Raises OSError."""

    @abstractmethod
    def kill_orphans(self, supervisor: Supervisor, living: Callable[[], set[int]]) -> None:
        """End the tree of a supervisor that was killed. `living` gives its known members."""

    @abstractmethod
    def settle(self, run: LiveRun) -> Settlement:
        """The last events of a run that has ended, and what could be seen during it."""

    def birth_of(self, pid: int) -> Birth | None:
        return None

    def look_up(self, pid: int) -> Outsider:
        return Outsider()


class KernelSources(Sources):
    """A backend on the real folders, fanotify on the copies, and checks on both."""

    def __init__(
        self, settings: TraceSettings, policy: Policy, tracker: Tracker | None = None
    ) -> None:
        super().__init__(policy)
        watched = WatchSettings(
            settings.owner,
            settings.watch,
            settings.control_dir,
            lambda name: self.policy.is_exempt(name),
            lambda name: self.policy.is_durable(name),
            policy.is_shared,
        )
        ignored = settings.sink.ignored if settings.sink else None
        # The copies' groups are closed after the backend, whose thread reads them.
        self._undo_groups = self.undo.enter_context(ExitStack())
        self._backend = backend = Backend(tracker or settings.backend, watched, ignored)
        self.undo.callback(backend.close)
        self.watcher, self._tracker = backend.watcher, backend.tracker
        self.name, self.index = backend.name, backend.watcher.index
        self.reports_effects = backend.tracker.reports_effects
        self.controls: dict[int, set[tuple[str, FileId | None]]] = defaultdict(set)  # by pid
        self._comparison, self._compare_at = Comparison(backend.watcher, self.drain), 0.0
        # Whether finished runs await a comparison, and whether a rescan has since made it useless.
        self._has_uncompared = self._is_comparison_lost = False
        self._losing_since = self._losing_until = 0.0
        self._fuse_servers: dict[tuple[int, int], bool] = {}
        self._idle_groups: list[MarkGroup] = []  # reused, since closing one takes milliseconds

    @property
    def is_current(self) -> bool:
        return self.watcher.trusted

    def rescan(self) -> None:
        self.drain()
        self._is_comparison_lost |= self._has_uncompared
        self.watcher.rescan()

    def mount_points(self) -> list[bytes]:
        return self.watcher.filesystems.mount_points()

    def check_folders(self) -> None:
        for _ in range(TRIES):
            if self.watcher.has_unmarked and self.is_current:
                self.drain()
        self.watcher.check_folders()

    def distrust(self, why: str) -> None:
        super().distrust(why)
        self.watcher.trusted = False

    def compare(self, is_due: bool = True) -> tuple[Doubt, ...] | None:
        began, doubts = time.monotonic(), None
        is_cheap = len(self.index.by_path) <= _ALWAYS_COMPARED_ENTRIES or began >= self._compare_at
        if is_due or is_cheap or self._is_comparison_lost or not self.is_current:
            doubts = self._unreported_changes()
            self._compare_at = began + (time.monotonic() - began) / _COMPARISON_SHARE
        self._has_uncompared, self._is_comparison_lost = doubts is None, False
        if self._comparison.has_new_links:
            self._comparison.check_links()
            self.drain()
        return doubts

    def _unreported_changes(self) -> tuple[Doubt, ...]:
        self.drain()
        is_current = self.is_current
        notes = self._comparison.compare() if is_current else []
        self.drain()
        if self._is_comparison_lost or not is_current:
            return tuple(Doubt(each, "not-compared", _NOT_COMPARED) for each in self.policy.watch)
        # Judged as if they were a run of their own.
        recorder = Recorder()
        history = recorder.open(0, 0)
        recorder.feed(notes)
        return tuple(attribute(history, self.policy).doubts)

    def find_other_writers(self, run: RunHistory) -> None:
        index, comparison = self.index, self._comparison
        files = [
            (f, node) for f in run.files.values() if f.after and (node := index.by_id.get(f.id))
        ]
        touched = [node for file, node in files if file.may_hide_touch and file.differs]
        if unexplained := [node for file, node in files if depends_on_unreported_change(file)]:
            index.refresh()
            comparison.await_reports([node for node in unexplained if node not in touched])
        if touched:
            comparison.await_calls(touched)
            for node in comparison.held(touched, b"fd") + comparison.held(touched, b"map_files"):
                self.watcher.note(Condition.HELD_BY_OUTSIDER, node)
        if touched or unexplained:
            self.drain()

    def wake_on(self) -> list[int]:
        return self._tracker.wake_on()

    def drain(self) -> None:
        """Deliver all that has happened so far. A large backlog comes in parts, and may be cut."""
        copies = (copy.group for copy in self.copies.values() if isinstance(copy, TracedCopy))
        groups = [self.watcher.group, *copies]
        if Stop.is_signalled and time.monotonic() < self._losing_until + _OUTSIDE_FLOOD_SECONDS:
            self._losing_until = time.monotonic()
            for group in groups:
                group.drop_backlog(with_queue=True)
        events = self._drain_part()
        began, taken = time.monotonic(), {group: group.backlog_bytes for group in groups}
        while behind := [group for group, size in taken.items() if size and group.backlog_bytes]:
            is_stopping = Stop.is_signalled and time.monotonic() > began + _LAST_DRAIN_SECONDS
            for group in behind:
                is_losing = group.arrived_bytes > PART_BYTES + taken[group] - group.backlog_bytes
                if (is_losing and self._is_endless(events)) or is_stopping:
                    group.drop_backlog()
            events = self._drain_part()
            taken = {group: taken[group] for group in behind if group.backlog_bytes}

    def _is_endless(self, events: list[Event]) -> bool:
        """Whether events have come faster than they are handled for too long, given they do now."""
        now = time.monotonic()
        if now > self._losing_until + _OUTSIDE_FLOOD_SECONDS:
            self._losing_since = now
        self._losing_until = now
        pids = list(reported_pids(events))
        is_own = 2 * sum(map(self.is_member, pids)) > len(pids)
        return now > self._losing_since + (_OWN_FLOOD_SECONDS if is_own else _OUTSIDE_FLOOD_SECONDS)

    def _drain_part(self) -> list[Event]:
        events = self._backend.drain(copy.drain for copy in self.copies.values())
        for event in events:
            if isinstance(event, Control):
                self.controls[event.pid] |= {(event.source, event.folder), (event.source, None)}
        self.deliver(events)
        return events

    def deliver_processes(self) -> None:
        self.deliver(self._tracker.release_deferred(None))

    def missing_control(self, pid: int, write_again: Callable[[], str | None]) -> str | None:
        """A control whose probe was skipped is asked for again."""
        deadline, skips = time.monotonic() + _SKIPPED_CONTROL_SECONDS, 0
        while True:
            self.drain()
            missing = [
                source
                for source, folders in self._backend.expected_controls().items()
                if any((source, folder) not in self.controls[pid] for folder in folders)
            ]
            if missing != [self._tracker.name] or time.monotonic() > deadline:
                return next(iter(missing), None)
            before, skips = skips, self._tracker.skips()
            # The preempted probe must get to finish first.
            time.sleep(_PREEMPTED_SECONDS)
            if skips == before or write_again():
                return missing[0]

    def add_supervisor(self, supervisor: Supervisor) -> None:
        self._tracker.add_tree(supervisor.tree, supervisor.pid)
        self.watcher.supervisors.add(supervisor.pid)

    def drop_supervisor(self, supervisor: Supervisor) -> None:
        self._tracker.drop_tree(supervisor.tree, supervisor.pid)
        self.watcher.supervisors.remove(supervisor.pid)
        self.controls.pop(supervisor.pid, None)

    def begin(self, supervisor: Supervisor) -> None:
        self._tracker.begin(supervisor.tree)
        self.controls[supervisor.pid].clear()

    def open_copy(self, overlays: Overlays) -> Copy:
        if self._idle_groups:
            group = self._idle_groups.pop()
        else:
            group = self._undo_groups.enter_context(closing(MarkGroup()))
            self.watcher.background.reads.append(group.read_if_overdue)
        group.reset()
        mark_copy(group, overlays.plan, overlays.tops)
        copy = TracedCopy(overlays, self.watcher, group)
        copy.undo.callback(self._idle_groups.append, group)
        self._backend.prepare_filesystem(copy.filesystem)
        return copy

    def prepare_for_copies(self, folder: bytes) -> None:
        """Attach the probes for copies in that folder, before any is made."""
        self._backend.prepare_filesystem(self.watcher.filesystems.holding(folder, os.stat(folder)))

    def kill_orphans(self, supervisor: Supervisor, living: Callable[[], set[int]]) -> None:
        kill_orphans(living)

    def settle(self, run: LiveRun) -> Settlement:
        settlement = self._tracker.settle(run.tree)
        return replace(settlement, events=list(self._backend.joined(settlement.events)))

    def birth_of(self, pid: int) -> Birth | None:
        return self._tracker.birth_of(pid)

    def look_up(self, pid: int) -> Outsider:
        if not (entry := processes.stat_of(pid)):
            return Outsider()
        if (key := (pid, entry.started)) not in self._fuse_servers:
            if len(self._fuse_servers) > limits.LISTED_OTHERS:
                self._fuse_servers.clear()
            self._fuse_servers[key] = processes.is_fuse_server(pid)
        return Outsider(entry.comm, entry.is_kernel_thread or self._fuse_servers[key])

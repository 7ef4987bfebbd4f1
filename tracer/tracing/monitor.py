"""An armed backend and the histories that it feeds, whoever starts the runs."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable

from tracer import limits
from tracer.attribution.changes import attribute
from tracer.attribution.history import RunHistory
from tracer.attribution.policy import Policy
from tracer.attribution.recorder import Outsider, Recorder
from tracer.attribution.rules import depends_on_unreported_change
from tracer.backends.backend import Backend
from tracer.containment.copy import PrivateCopy
from tracer.events import Condition, Control, Event, FileId
from tracer.results import Doubt
from tracer.system import processes
from tracer.watch.comparison import Comparison

TRIES = 5
_SKIPPED_CONTROL_SECONDS = 5.0
_PREEMPTED_SECONDS = 0.01
_NOT_COMPARED = (
    "Sight of it was lost before it could be compared with the disk; run the test again."
)


class Monitor:
    """Drains a backend into the recorder, and checks that nothing was missed."""

    def __init__(
        self, backend: Backend, policy: Policy, feed: Callable[[list[Event]], None] | None = None
    ) -> None:
        """`feed` takes each drain's events in place of the recorder."""
        self.policy = policy
        self.recorder = Recorder(self._look_up)
        self.copies: dict[int, PrivateCopy] = {}  # by tree
        self.controls: dict[int, set[tuple[str, FileId | None]]] = defaultdict(set)  # by pid
        self._backend, self._watcher, self._feed = backend, backend.watcher, feed
        self._comparison = Comparison(backend.watcher, self.drain)
        self._fuse_servers: dict[tuple[int, int], bool] = {}

    def drain(self) -> None:
        events = self._backend.drain(copy.drain for copy in self.copies.values())
        for event in events:
            if isinstance(event, Control):
                self.controls[event.pid] |= {(event.source, event.folder), (event.source, None)}
        (self._feed or self.recorder.feed)(events)

    def missing_control(self, pid: int, write_again: Callable[[], str | None]) -> str | None:
        """The first source that did not report the control. One that was skipped is asked again."""
        tracker = self._backend.tracker
        deadline, skips = time.monotonic() + _SKIPPED_CONTROL_SECONDS, 0
        while True:
            self.drain()
            missing = [
                source
                for source, folders in self._backend.expected_controls().items()
                if any((source, folder) not in self.controls[pid] for folder in folders)
            ]
            if missing != [tracker.name] or time.monotonic() > deadline:
                return next(iter(missing), None)
            before, skips = skips, tracker.skips()
            # The preempted probe must get to finish first.
            time.sleep(_PREEMPTED_SECONDS)
            if skips == before or write_again():
                return missing[0]

    def check_folders(self) -> None:
        """Mark what is new, and notice if a watched folder is no longer the same one."""
        for _ in range(TRIES):
            if self._watcher.has_unmarked and self._watcher.trusted:
                self.drain()
        self._watcher.check_folders()

    def check_links(self) -> None:
        if self._comparison.has_new_links:
            self._comparison.check_links()
            self.drain()

    def compare(self) -> tuple[Doubt, ...]:
        """The durable files that have changed unseen since the last comparison."""
        self.drain()
        if not self._watcher.trusted:
            return self.not_compared()
        notes = self._comparison.compare()
        self.drain()
        # Judged as if they were a run of their own.
        recorder = Recorder()
        history = recorder.open(0, 0)
        recorder.feed(notes)
        return tuple(attribute(history, self.policy).doubts)

    def not_compared(self) -> tuple[Doubt, ...]:
        """The doubts on runs whose unreported changes can no longer be found."""
        return tuple(Doubt(each, "not-compared", _NOT_COMPARED) for each in self.policy.watch)

    def find_other_writers(self, run: RunHistory) -> None:
        """Where a verdict rests on nobody else having changed a file, make sure of that."""
        index, comparison = self._watcher.index, self._comparison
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
                self._watcher.note(Condition.HELD_BY_OUTSIDER, node)
        if touched or unexplained:
            self.drain()
        self.recorder.catch_up(run)

    def holding_nothing_durable(self, pids: Iterable[int]) -> list[int]:
        index = self._watcher.index
        held = {pid: processes.open_or_mapped(pid) for pid in pids}
        files = {file: path for each in held.values() for file, path in each.items()}
        # By its path for a file in a private copy, and by its inode for a link from outside.
        known = {
            file: (index.names_at(path), index.by_path.get(path)) for file, path in files.items()
        }
        for each in index.by_id.values() if files else ():
            if each.state and (file := (each.state.device, each.state.inode)) in files:
                known[file] = index.names_of(each), each
        durable = {
            file
            for file, (names, node) in known.items()
            for name in names
            if self.policy.is_durable(name, node.state.size if node and node.state else 0)
        }
        return [pid for pid in held if durable.isdisjoint(held[pid])]

    def _look_up(self, pid: int) -> Outsider:
        if not (entry := processes.stat_of(pid)):
            return Outsider()
        if (key := (pid, entry.started)) not in self._fuse_servers:
            if len(self._fuse_servers) > limits.LISTED_OTHERS:
                self._fuse_servers.clear()
            self._fuse_servers[key] = processes.is_fuse_server(pid)
        return Outsider(entry.comm, entry.is_kernel_thread or self._fuse_servers[key])

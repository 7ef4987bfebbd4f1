"""The engine: it enters the sources' events in each live run's history, and judges a run that ends.

session.py gives it the runs that meshtrace starts, and observer.py those that other programs start.
"""

import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from tracer.attribution.recorder import Recorder
from tracer.containment.copy import Copy
from tracer.events import Event, Sight
from tracer.system import processes
from tracer.tracing.conclusion import RunResult, conclude
from tracer.tracing.files import describe_files
from tracer.tracing.jobs import Invocation, TraceSettings
from tracer.tracing.live_run import LiveRun
from tracer.tracing.sources import Sources


class Checkpoint(NamedTuple):
    """An earlier moment, at which a run's history can still begin."""

    at: int  # CLOCK_MONOTONIC nanoseconds
    baseline: int  # in the index
    position: int  # in the recorder


class Engine:
    """Any number of live runs, and the sources that watch them."""

    def __init__(
        self, settings: TraceSettings, sources: Sources, record: Callable[[list[Event]], None]
    ) -> None:
        """`record` gets each drain's events, and must pass them on to the recorder."""
        self.sources, self._settings = sources, settings
        self.recorder, sources.deliver = Recorder(sources.look_up), record
        sources.is_member = self.recorder.is_member

    def begin(
        self,
        invocation: Invocation,
        tree: int,
        parent: int,
        copy: Copy | None = None,
        since: Checkpoint | None = None,
    ) -> LiveRun:
        """`parent` is the pid that starts the run's first process."""
        history = self.recorder.open(tree, parent, since.position if since else None)
        if since:
            self.sources.index.share_baseline(tree, since.baseline)
        else:
            self.sources.index.open_baseline(tree)
        if copy:
            self.sources.copies[tree] = copy
        return LiveRun(invocation, history, time.time(), copy)

    def may_spare(self, run: LiveRun, pids: Iterable[int]) -> list[int]:
        """Those of a run's shared daemons that hold no durable file, or may be another's job."""
        index, policy = self.sources.index, self.sources.policy
        held = {pid: processes.open_or_mapped(pid) for pid in pids}
        files = {file: path for each in held.values() for file, path in each.items()}
        if not files:
            return list(held)
        # By its path for a file in a private copy, and by its inode for a link from outside.
        known = {
            file: (index.names_at(path), index.by_path.get(path)) for file, path in files.items()
        }
        for each in index.by_id.values():
            if each.state and (file := (each.state.device, each.state.inode)) in files:
                known[file] = (*known[file][0], *index.names_of(each)), each
        durable = {
            file
            for file, (names, node) in known.items()
            for name in names
            if policy.is_durable(name, node.state.size if node and node.state else 0)
        }
        self.sources.deliver_processes()
        foreign = set() if run.copy else set(filter(self.recorder.may_be_outsiders, held))
        return [pid for pid in held if pid in foreign or durable.isdisjoint(held[pid])]

    def judge(self, run: LiveRun) -> RunResult:
        """The result of a run that has ended. The closing control must have been written."""
        sources, history, ending = self.sources, run.history, run.ending
        assert ending and run.relays
        settlement = sources.settle(run)
        # Otherwise a change to a file that the run was not seen to touch may be its doing.
        sees_new_folders = all(Sight.NEW_FOLDERS in each for each in settlement.sight.values())
        is_selective = sees_new_folders and not (settlement.is_outsider or run.relays.has_daemons)
        self.recorder.record(settlement.events)
        if run.copy:
            self.recorder.record(run.copy.last_events(history, ending))
        self.recorder.catch_up(history, is_selective)
        run.has_control &= not (run.root and history.blind)
        was_seen = ending.pid in history.pids or ending.pid in settlement.undecoded_pids
        if ending.pid is not None and not was_seen and not run.root:
            history.blind.append("the backend did not see the test start")
        if run.root:
            run.root.add_doubts(history, settlement.sight)
        run.relays.note_changes(sources.birth_of)
        describe_files(history, sources.index, settlement, run.copy)
        if run.copy:
            run.copy.note_blind_spots(history, ending, run.began)
        sources.find_other_writers(history)
        self.recorder.catch_up(history, is_selective)
        return conclude(run, ending, self._settings, sources.policy, sources.name, settlement.notes)

    def renew(self, run: LiveRun, since: Checkpoint) -> None:
        """Begin a new history for a run that has been judged, and whose processes go on."""
        run.history, run.ending, run.relays = self.recorder.renew(run.history, since.at), None, None
        run.has_control = True
        self.sources.index.open_baseline(run.tree)

    def release(self, run: LiveRun) -> None:
        self.sources.index.close_baseline(run.tree)
        self.sources.copies.pop(run.tree, None)
        self.recorder.close(run.history)

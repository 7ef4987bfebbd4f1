"""An armed backend and a pool of supervisors, tracing any number of runs at once."""

import itertools
import logging
import os
import select
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import NamedTuple

from tracer import limits
from tracer.attribution.changes import attribute
from tracer.attribution.history import RunHistory
from tracer.attribution.policy import Policy
from tracer.attribution.recorder import Outsider, Recorder
from tracer.attribution.rules import hangs_on_unreported_change
from tracer.backends.backend import Backend
from tracer.containment.container import Container, ContainSettings
from tracer.containment.copy import PrivateCopy
from tracer.containment.plan import Sharing, remove_abandoned_copies
from tracer.errors import Failure
from tracer.events import Condition, Control, FileId
from tracer.results import BackendName, Doubt, Ending, Outcome, Run
from tracer.runner.protocol import Ended, MaySpare, Plant, Setup, Supervisor, receive, send
from tracer.runner.tree import kill_orphans
from tracer.system import processes
from tracer.system.owner import Owner
from tracer.system.stop import Stop
from tracer.tracing.conclusion import ActiveRun, RunResult, conclude, describe_files
from tracer.tracing.jobs import Job
from tracer.watch.comparison import Comparison
from tracer.watch.scanner import WatchSettings

log = logging.getLogger(__name__)

_DRAIN_SECONDS = 0.01
_ARMING_TRIES = 5
_SKIPPED_CONTROL_SECONDS = 5.0
# A small watch is compared after every run. A larger one may take this share of the pass's time.
_ALWAYS_COMPARED_ENTRIES = 300
_COMPARISON_SHARE = 0.015
_NOT_COMPARED = (
    "Sight of it was lost before it could be compared with the disk; run the test again."
)


class TraceSettings(NamedTuple):
    owner: Owner
    watch: tuple[bytes, ...]
    control_dir: bytes | None = None
    backend: BackendName = "auto"
    spare: tuple[bytes, ...] = ()
    containment: ContainSettings = ContainSettings()


@contextmanager
def open_session(settings: TraceSettings, policy: Policy, jobs: int = 1) -> Iterator["Session"]:
    owner, watch, control_dir, wanted, spare, containment = settings
    remove_abandoned_copies(containment.copy_dir)
    setup = Setup(owner, (control_dir,) if control_dir else watch, spare)
    with ExitStack() as undo:
        pool: list[Supervisor] = []
        undo.callback(_dismiss, pool)
        # Started first, so that they load while the probes compile.
        pool += (Supervisor(tree, setup) for tree in range(1, jobs + 1))
        sharing = Sharing(policy, containment.pass_through)
        watched = WatchSettings(
            owner, watch, control_dir, policy.is_exempt, policy.is_durable, sharing.is_candidate
        )
        backend = Backend(wanted, watched)
        undo.callback(backend.close)

        @cache
        def container() -> Container:
            made = Container(containment.copy_dir, sharing, backend.watcher, backend.cover)
            undo.callback(made.close)
            # The runs must end before their copies are removed.
            undo.callback(_dismiss, pool)
            return made

        yield Session(settings, policy, backend, setup, pool, container)


def _dismiss(supervisors: list[Supervisor]) -> None:
    for supervisor in supervisors:
        supervisor.stop()
    while supervisors:
        supervisors.pop().close()


class Session:
    def __init__(
        self,
        settings: TraceSettings,
        policy: Policy,
        backend: Backend,
        setup: Setup,
        pool: list[Supervisor],
        container: Callable[[], Container],
    ) -> None:
        self.backend, self._container = backend, container
        self._settings, self._policy, self._setup, self._pool = settings, policy, setup, pool
        self._watcher, self._tracker = backend.watcher, backend.tracker
        self._recorder = Recorder(self._look_up)
        self._comparison = Comparison(backend.watcher, self._drain)
        self._compare_at = 0.0
        self._trees = itertools.count(len(pool) + 1)
        self._active: dict[Supervisor, ActiveRun] = {}
        self._copies: dict[Supervisor, PrivateCopy] = {}
        self._controls: dict[int, set[tuple[str, FileId | None]]] = defaultdict(set)
        self._fuse_servers: dict[tuple[int, int], bool] = {}
        for supervisor in pool:
            self._enrol(supervisor)
        if problem := self._ready_supervisor()[1]:
            raise problem

    def prove_containment(self) -> None:
        """Set up a copy and take it down again, to fail before any tool is claimed."""
        supervisor = self._idle_supervisor(contained=True)
        copy = self._container().contain(supervisor)
        supervisor.ask(Plant())
        self._container().discard(copy)

    def start(self, job: Job, must_compare: bool = True) -> None:
        """Without `must_compare`, the comparison of a large watch may wait for a later run."""
        supervisor, problem = self._ready_supervisor(job.contain)
        if job.contain:
            self._copies[supervisor] = self._container().contain(supervisor)
        self._tracker.begin(supervisor.tree)
        history = self._recorder.open(supervisor.tree, supervisor.pid)
        history.blind += [problem.cause] if problem else []
        self._watcher.index.open_baseline(supervisor.tree)
        self._active[supervisor] = ActiveRun(job, history, time.time(), must_compare, not problem)
        log.info("starting %s, with a limit of %g s", os.fsdecode(job.tool), job.launch.limit)
        self._controls[supervisor.pid].clear()
        send(supervisor.channel, job.launch)

    def wait(self) -> list[RunResult]:
        """Drain the backend once, soon, and return the runs that have ended."""
        poll = select.poll()
        for source in [each.channel.fileno() for each in self._active] + self._tracker.wake_on():
            poll.register(source, select.POLLIN)
        ready = {descriptor for descriptor, _ in poll.poll(_DRAIN_SECONDS * 1000)}
        self._drain()
        finished = []
        for supervisor in list(self._active):
            if supervisor.channel.fileno() not in ready:
                supervisor.kill_if_stopped()
            elif isinstance(message := receive(supervisor.channel), MaySpare):
                send(supervisor.channel, MaySpare(self._holding_nothing_durable(message.pids)))
            else:
                finished.append(self._finish(supervisor, message))
        return finished

    def interrupt(self) -> None:
        for supervisor in self._active:
            supervisor.stop()

    def trace_alone(self, job: Job, stop: Stop) -> Run:
        self.start(job)
        return self.await_alone(stop)

    def await_alone(self, stop: Stop | None = None) -> Run:
        while not (finished := self.wait()):
            if stop and stop.requested:
                self.interrupt()
        return finished[0].run

    def compare(self) -> tuple[Doubt, ...]:
        """The durable files that have changed unseen since the last comparison."""
        began = time.monotonic()
        self._drain()
        if not self._watcher.trusted:
            return tuple(
                Doubt(folder, "not-compared", _NOT_COMPARED) for folder in self._settings.watch
            )
        notes = self._comparison.compare()
        self._drain()
        self._compare_at = began + (time.monotonic() - began) / _COMPARISON_SHARE
        # Judged as if they were a run of their own.
        recorder = Recorder()
        history = recorder.open(0, 0)
        recorder.feed(notes)
        return tuple(attribute(history, self._policy).doubts)

    def _drain(self) -> None:
        events = self.backend.drain(copy.drain for copy in self._copies.values())
        for event in events:
            if isinstance(event, Control):
                self._controls[event.pid] |= {(event.source, event.folder), (event.source, None)}
        self._recorder.feed(events)

    def _ready_supervisor(self, contained: bool = False) -> tuple[Supervisor, Failure | None]:
        """An idle supervisor whose opening control has come back, or why that failed."""
        self._watcher.check_folders()
        for _ in range(_ARMING_TRIES):
            supervisor = self._idle_supervisor(contained)
            try:
                if not self._watcher.trusted:
                    self._drain()
                    self._watcher.rescan()
            except Failure as failure:
                return supervisor, failure
            self._controls[supervisor.pid].clear()
            if error := supervisor.ask(Plant()):
                problem = Failure(error, "check --watch and --user, or use --control-dir")
            elif source := self._missing_control(supervisor):
                problem = Failure(
                    f"{source} missed the opening control", "run `meshtrace doctor` to see why"
                )
            elif not self._watcher.trusted:
                problem = Failure("the watched folders change too fast to be marked", "try again")
            else:
                return supervisor, None
            log.info("arming the watched folders again: %s", problem.cause)
            self._watcher.trusted = False
            self._retire(supervisor)
        return self._idle_supervisor(contained), problem

    def _missing_control(self, supervisor: Supervisor) -> str | None:
        """The first source that did not report the control. One that was skipped is asked again."""
        deadline, skips = time.monotonic() + _SKIPPED_CONTROL_SECONDS, 0
        while True:
            self._drain()
            seen = self._controls[supervisor.pid]
            missing = [
                source
                for source, folders in self.backend.expected_controls().items()
                if any((source, folder) not in seen for folder in folders)
            ]
            if missing != [self._tracker.name] or time.monotonic() > deadline:
                return next(iter(missing), None)
            before, skips = skips, self._tracker.skips()
            # The preempted probe must get to finish first.
            time.sleep(_DRAIN_SECONDS)
            if skips == before or supervisor.ask(Plant()):
                return missing[0]

    def _finish(self, supervisor: Supervisor, message: object) -> RunResult:
        active = self._active.pop(supervisor)
        history = active.history
        ended = message if isinstance(message, Ended) else self._end_orphans(active)
        if copy := self._copies.get(supervisor):
            copy.write_control()
        ending, missing = ended.ending, self._missing_control(supervisor)
        history.blind += [f"{missing} missed the closing control"] if missing else []
        if ending.pid is not None and ending.pid not in history.pids:
            history.blind.append("the backend did not see the test start")
        for _ in range(_ARMING_TRIES if self._watcher.has_unmarked else 0):
            self._drain()
        self._watcher.check_folders()
        is_small = len(self._watcher.index.by_path) <= _ALWAYS_COMPARED_ENTRIES
        is_due = active.must_compare or is_small or time.monotonic() >= self._compare_at
        compared = self.compare() if is_due or not self._watcher.trusted else None
        if self._comparison.has_new_links:
            self._comparison.check_links()
            self._drain()
        settlement = self._tracker.settle(history.tree)
        self._recorder.feed(self.backend.joined(settlement.events))
        describe_files(history, self._watcher.index, settlement, copy)
        if copy:
            self._container().note_edges(copy, history, ending, active.began)
        self._find_other_writers(history)
        self._watcher.index.close_baseline(history.tree)
        self._recorder.close(history)
        if ended.last:
            self._retire(supervisor)
        run, fingerprints = conclude(
            active,
            ending,
            self._policy,
            self._settings.owner,
            copy,
            backend=self.backend.name,
            control=active.has_control and not missing,
            control_dir=self._settings.control_dir,
            notes=(*history.blind, *filter(None, [ending.error]), *settlement.notes),
        )
        if copy:
            self._container().discard(self._copies.pop(supervisor))
        return RunResult(run, fingerprints, compared)

    def _find_other_writers(self, run: RunHistory) -> None:
        """Where a verdict rests on nobody else having changed a file, make sure of that."""
        index, comparison = self._watcher.index, self._comparison
        files = [
            (f, node) for f in run.files.values() if f.after and (node := index.by_id.get(f.id))
        ]
        touched = [node for file, node in files if file.may_hide_touch and file.differs]
        if unexplained := [node for file, node in files if hangs_on_unreported_change(file)]:
            index.refresh()
            comparison.await_reports([node for node in unexplained if node not in touched])
        if touched:
            comparison.await_calls(touched)
            for node in comparison.held(touched, b"fd") + comparison.held(touched, b"map_files"):
                self._watcher.note(Condition.HELD_BY_OUTSIDER, node)
        if touched or unexplained:
            self._drain()

    def _holding_nothing_durable(self, pids: list[int]) -> list[int]:
        index = self._watcher.index
        held = {
            pid: processes.writable_files(pid, b"fd") | processes.writable_files(pid, b"map_files")
            for pid in pids
        }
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
            if self._policy.is_durable(name, node.state.size if node and node.state else 0)
        }
        return [pid for pid in pids if durable.isdisjoint(held[pid])]

    def _look_up(self, pid: int) -> Outsider:
        if not (entry := processes.entry_of(pid)):
            return Outsider()
        if (key := (pid, entry.started)) not in self._fuse_servers:
            if len(self._fuse_servers) > limits.LISTED_OTHERS:
                self._fuse_servers.clear()
            self._fuse_servers[key] = processes.is_fuse_server(pid)
        return Outsider(entry.comm, entry.is_kernel_thread or self._fuse_servers[key])

    def _end_orphans(self, active: ActiveRun) -> Ended:
        def living() -> set[int]:
            self._drain()
            return self._recorder.living(active.history)

        kill_orphans(living)
        seconds = max(0, time.time() - active.began)
        error = "its supervisor was killed or stopped"
        return Ended(Ending(Outcome.ABANDONED, seconds, error=error), last=True)

    def _idle_supervisor(self, contained: bool) -> Supervisor:
        for supervisor in self._pool:
            if supervisor not in self._active and (contained or not supervisor.has_contained):
                return supervisor
        self._pool.append(Supervisor(next(self._trees), self._setup))
        self._enrol(self._pool[-1])
        return self._pool[-1]

    def _enrol(self, supervisor: Supervisor) -> None:
        self._tracker.add_tree(supervisor.tree, supervisor.pid)
        self._watcher.supervisors.add(supervisor.pid)

    def _retire(self, supervisor: Supervisor) -> None:
        self._pool.remove(supervisor)
        self._tracker.drop_tree(supervisor.tree, supervisor.pid)
        self._watcher.supervisors.remove(supervisor.pid)
        self._controls.pop(supervisor.pid, None)
        _dismiss([supervisor])

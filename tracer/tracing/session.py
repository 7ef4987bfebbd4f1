"""An armed backend and a pool of supervisors, tracing any number of runs at once."""

import itertools
import logging
import os
import select
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import NamedTuple

from tracer.attribution.history import RunHistory
from tracer.attribution.policy import Policy
from tracer.backends.backend import Backend
from tracer.containment.container import Container, ContainSettings
from tracer.containment.plan import Planner
from tracer.containment.storage import remove_abandoned_copies
from tracer.errors import Failure
from tracer.events import Blind, Event, FileId
from tracer.results import BackendName, Doubt, Run
from tracer.runner.protocol import (
    Contain,
    Ended,
    MaySpare,
    Setup,
    Supervisor,
    WriteControl,
    receive,
    send,
)
from tracer.runner.tree import kill_orphans
from tracer.system.owner import Owner
from tracer.system.stop import Stop
from tracer.tracing.conclusion import RunResult, abandoned, conclude, describe_files
from tracer.tracing.jobs import Job
from tracer.tracing.monitor import TRIES, Monitor
from tracer.tracing.relays import Relays
from tracer.watch.scanner import WatchSettings

log = logging.getLogger(__name__)

_DRAIN_SECONDS = 0.01
# A small watch is compared after every run. A larger one may take this share of the pass's time.
_ALWAYS_COMPARED_ENTRIES = 100
_COMPARISON_SHARE = 0.005
_FRESH_CONTROL_SECONDS = 0.1  # A closing control this recent also opens the next run.
_FEW_FILES = 100


class EventSink(NamedTuple):
    """Gets every event of a session, effects included."""

    add: Callable[[list[Event]], None]
    ignored: FileId  # a file whose changes are no effects


class ActiveRun(NamedTuple):
    """A run under way."""

    job: Job
    history: RunHistory
    began: float  # wall time
    must_compare: bool
    has_control: bool  # the opening one


class TraceSettings(NamedTuple):
    owner: Owner
    watch: tuple[bytes, ...]
    control_dir: bytes | None = None
    backend: BackendName = "auto"
    spare: tuple[bytes, ...] = ()
    containment: ContainSettings = ContainSettings()
    sink: EventSink | None = None

    @property
    def setup(self) -> Setup:
        return Setup(
            self.owner, (self.control_dir,) if self.control_dir else self.watch, self.spare
        )


@contextmanager
def open_session(settings: TraceSettings, policy: Policy, jobs: int = 1) -> Iterator["Session"]:
    owner, watch, control_dir, wanted, _, containment, sink = settings
    remove_abandoned_copies(containment.copy_dir)
    with ExitStack() as undo:
        pool: list[Supervisor] = []
        undo.callback(_close_supervisors, pool)
        # Started first, so that they load while the probes compile.
        pool += (Supervisor(tree, settings.setup) for tree in range(1, jobs + 1))
        planner = Planner(policy, containment.pass_through)
        watched = WatchSettings(
            owner, watch, control_dir, policy.is_exempt, policy.is_durable, planner.is_shared
        )
        backend = Backend(wanted, watched, sink.ignored if sink else None)
        undo.callback(backend.close)

        @cache
        def container() -> Container:
            made = Container(
                containment.copy_dir, planner, backend.watcher, backend.prepare_filesystem
            )
            undo.callback(made.close)
            # The runs must end before their copies are removed.
            undo.callback(_close_supervisors, pool)
            return made

        yield Session(settings, policy, backend, pool, container)


def _close_supervisors(supervisors: list[Supervisor]) -> None:
    for supervisor in supervisors:
        supervisor.stop()
    while supervisors:
        supervisors.pop().close()


class Session:
    """Starts runs under supervisors, and judges each when it ends."""

    def __init__(
        self,
        settings: TraceSettings,
        policy: Policy,
        backend: Backend,
        pool: list[Supervisor],
        container: Callable[[], Container],
    ) -> None:
        self.backend, self._container = backend, container
        self._settings, self._policy, self._pool = settings, policy, pool
        self._watcher, self._tracker = backend.watcher, backend.tracker
        self._monitor = Monitor(backend, policy, self._feed)
        self._recorder, self._copies = self._monitor.recorder, self._monitor.copies
        self._drain, self._controls = self._monitor.drain, self._monitor.controls
        self._compare_at = 0.0
        # Whether finished runs await a comparison, and whether a rescan has since made it useless.
        self._has_uncompared = self._is_comparison_lost = False
        self._trees = itertools.count(len(pool) + 1)
        self._active: dict[Supervisor, ActiveRun] = {}
        # The runs that have ended, and may still wait for a daemon to act.
        self._ended: dict[Supervisor, tuple[Ended, Relays]] = {}
        self._mounting: tuple[Supervisor, Contain] | None = None
        self._control_valid_until: dict[Supervisor, float] = {}
        for supervisor in pool:
            self._register(supervisor)
        if problem := self._ready_supervisor()[1]:
            raise problem

    def check_containment(self) -> None:
        """Set up a copy and take it down again, to fail before any tool is claimed."""
        supervisor = self._idle_supervisor()
        copy = self._container().contain(supervisor)
        supervisor.ask(WriteControl())
        self._container().discard(copy)

    def mount_ahead(self) -> None:
        """Begin to mount the copy for the next `start`, which must be of a contained run."""
        # A failure is left for `start`, by when the caller has stored the last result.
        with suppress(Exception):
            if self._has_fresh_control(supervisor := self._idle_supervisor()):
                self._mounting = supervisor, self._container().request(supervisor)

    def start(self, job: Job, must_compare: bool = True) -> None:
        """Without `must_compare`, the comparison of a large watch may wait for a later run."""
        mounting, self._mounting = self._mounting, None
        copy = self._container().attach(*mounting) if mounting else None
        supervisor, problem = self._ready_supervisor()
        if problem and supervisor.entered:
            supervisor.ask(WriteControl())  # The watch may have moved since that copy was planned.
        # A supervisor leaves its copy to write a control.
        if copy and supervisor.entered is not copy.plan:
            self._container().discard(copy)
            copy = None
        if job.contain:
            self._copies[supervisor.tree] = copy or self._container().contain(supervisor)
        self._tracker.begin(supervisor.tree)
        history = self._recorder.open(supervisor.tree, supervisor.pid)
        history.blind += [problem.cause] if problem else []
        self._watcher.index.open_baseline(supervisor.tree)
        self._active[supervisor] = ActiveRun(job, history, time.time(), must_compare, not problem)
        log.info("starting %s, with a limit of %g s", os.fsdecode(job.tool), job.launch.limit)
        self._controls[supervisor.pid].clear()
        supervisor.tell(job.launch)

    def wait(self) -> list[RunResult]:
        """Drain the backend once, soon, and return the runs that have ended."""
        poll = select.poll()
        running = [each for each in self._active if each not in self._ended]
        for source in [each.channel.fileno() for each in running] + self._tracker.wake_on():
            poll.register(source, select.POLLIN)
        ready = {descriptor for descriptor, _ in poll.poll(_DRAIN_SECONDS * 1000)}
        self._drain()
        if not ready and len(self._watcher.index.stale) < _FEW_FILES:
            self._watcher.index.refresh()  # now, and not between two runs
        for supervisor in running:
            if supervisor.channel.fileno() not in ready:
                supervisor.kill_if_stopped()
            elif isinstance(message := receive(supervisor.channel), MaySpare):
                spared = self._monitor.holding_nothing_durable(message.pids)
                if supervisor.tree not in self._copies:
                    spared += filter(self._recorder.may_be_outsiders, message.pids)
                send(supervisor.channel, MaySpare(spared))
            else:
                active = self._active[supervisor]
                ended = message if isinstance(message, Ended) else self._end_orphans(active)
                self._ended[supervisor] = ended, Relays(active.history, active.job.talks_to)
        now = time.monotonic()
        due = [each for each, (_, relays) in self._ended.items() if relays.wait_until <= now]
        return [self._finish(each, *self._ended.pop(each)) for each in due]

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
        doubts = self._monitor.compare()
        self._compare_at = began + (time.monotonic() - began) / _COMPARISON_SHARE
        if self._is_comparison_lost:
            doubts = self._monitor.not_compared()
        self._has_uncompared = self._is_comparison_lost = False
        return doubts

    def _feed(self, events: list[Event]) -> None:
        self._recorder.feed(events)
        if self._settings.sink:
            self._settings.sink.add(events)

    def _ready_supervisor(self) -> tuple[Supervisor, Failure | None]:
        """An idle supervisor whose opening control has come back, or why that failed."""
        self._watcher.check_folders()
        for _ in range(TRIES):
            supervisor = self._idle_supervisor()
            if self._has_fresh_control(supervisor):
                del self._control_valid_until[supervisor]
                self._drain()
                if self._watcher.trusted:
                    return supervisor, None
            try:
                if not self._watcher.trusted:
                    self._drain()
                    self._is_comparison_lost |= self._has_uncompared
                    self._watcher.rescan()
            except Failure as failure:
                return supervisor, failure
            self._controls[supervisor.pid].clear()
            if error := supervisor.ask(WriteControl()):
                problem = Failure(error, "check --watch and --user, or use --control-dir")
            elif source := self._missing_control(supervisor):
                problem = Failure(
                    f"{source} missed the opening control", "run `sudo meshtrace doctor` to see why"
                )
            elif not self._watcher.trusted:
                problem = Failure("the watched folders change too fast to be marked", "try again")
            else:
                return supervisor, None
            log.info("arming the watched folders again: %s", problem.cause)
            # The runs under way would pass their closing controls once the marks are back.
            self._recorder.feed([Blind(problem.cause)])
            self._watcher.trusted = False
            self._retire(supervisor)
        return self._idle_supervisor(), problem

    def _has_fresh_control(self, supervisor: Supervisor) -> bool:
        valid_until = self._control_valid_until.get(supervisor, 0)
        return self._watcher.trusted and time.monotonic() < valid_until

    def _missing_control(self, supervisor: Supervisor) -> str | None:
        return self._monitor.missing_control(supervisor.pid, lambda: supervisor.ask(WriteControl()))

    def _finish(self, supervisor: Supervisor, ended: Ended, relays: Relays) -> RunResult:
        active = self._active.pop(supervisor)
        history = active.history
        if copy := self._copies.get(supervisor.tree):
            copy.write_control()
        ending, missing = ended.ending, self._missing_control(supervisor)
        if missing:
            history.blind.append(f"{missing} missed the closing control")
        elif not ended.last:
            self._control_valid_until[supervisor] = time.monotonic() + _FRESH_CONTROL_SECONDS
        if ending.pid is not None and ending.pid not in history.pids:
            history.blind.append("the backend did not see the test start")
        self._monitor.check_folders()
        is_small = len(self._watcher.index.by_path) <= _ALWAYS_COMPARED_ENTRIES
        is_due = active.must_compare or is_small or time.monotonic() >= self._compare_at
        is_lost = self._is_comparison_lost or not self._watcher.trusted
        compared = self.compare() if is_due or is_lost else None
        self._has_uncompared = compared is None
        self._monitor.check_links()
        settlement = self._tracker.settle(history.tree)
        self._feed([*self.backend.joined(settlement.events)])
        relays.note_changes(self._tracker.birth_of)
        describe_files(history, self._watcher.index, settlement, copy)
        if copy:
            self._container().note_blind_spots(copy, history, ending, active.began)
        self._monitor.find_other_writers(history)
        self._watcher.index.close_baseline(history.tree)
        self._recorder.close(history)
        if ended.last:
            self._retire(supervisor)
        result = conclude(
            active.job.invocation,
            history,
            active.began,
            ending,
            self._policy,
            self._settings.owner,
            copy,
            active.job.diff,
            backend=self.backend.name,
            control=active.has_control and not missing,
            control_dir=self._settings.control_dir,
            notes=(*history.blind, *filter(None, [ending.error]), *settlement.notes),
        )
        if copy:
            is_empty = not any(file.own for file in history.files.values())
            self._container().discard(self._copies.pop(supervisor.tree), may_wait=is_empty)
        return result._replace(compared=compared)

    def _end_orphans(self, active: ActiveRun) -> Ended:
        def living() -> set[int]:
            self._drain()
            return self._recorder.living(active.history)

        kill_orphans(living)
        return Ended(abandoned(active.began), last=True)

    def _idle_supervisor(self) -> Supervisor:
        for supervisor in self._pool:
            if supervisor not in self._active:
                return supervisor
        self._pool.append(Supervisor(next(self._trees), self._settings.setup))
        self._register(self._pool[-1])
        return self._pool[-1]

    def _register(self, supervisor: Supervisor) -> None:
        self._tracker.add_tree(supervisor.tree, supervisor.pid)
        self._watcher.supervisors.add(supervisor.pid)

    def _retire(self, supervisor: Supervisor) -> None:
        self._pool.remove(supervisor)
        self._tracker.drop_tree(supervisor.tree, supervisor.pid)
        self._watcher.supervisors.remove(supervisor.pid)
        self._controls.pop(supervisor.pid, None)
        self._control_valid_until.pop(supervisor, None)
        _close_supervisors([supervisor])

"""The runs that meshtrace starts: a pool of supervisors, which hands each run to the engine."""

import itertools
import logging
import os
import select
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property

from msgspec.structs import replace

from tracer import limits
from tracer.attribution.history import RunHistory
from tracer.attribution.policy import Policy
from tracer.containment.container import Container
from tracer.containment.copy import Copy
from tracer.containment.storage import remove_abandoned_copies
from tracer.errors import Failure
from tracer.events import Event
from tracer.results import Ending, Outcome, Run
from tracer.runner.protocol import Contain, Ended, MaySpare, Supervisor, WriteControl, receive, send
from tracer.system.stop import Stop
from tracer.tracing.conclusion import RunResult
from tracer.tracing.engine import Engine
from tracer.tracing.jobs import Job, TraceSettings
from tracer.tracing.live_run import LiveRun
from tracer.tracing.rootless import RootlessSources
from tracer.tracing.sources import TRIES, KernelSources

log = logging.getLogger(__name__)

# What is drained during a run does not hold up the next. But each drain may take the test's core,
# so drains are rarer in a flood of events, and while no run has changed its copy.
_DRAIN_SECONDS, _RARE_DRAIN_SECONDS, _DRAIN_SHARE = 0.01, 0.05, 0.2
_FRESH_CONTROL_SECONDS = 0.1  # A closing control this recent also opens the next run.
_FEW_FILES = 100  # to refresh during a run
_SMALL_COPY_FILES = 100


@contextmanager
def open_session(settings: TraceSettings, policy: Policy, jobs: int = 1) -> Iterator["Session"]:
    remove_abandoned_copies(settings.copy_dir)
    with ExitStack() as undo:
        yield Session(settings, policy, jobs, undo)


class Session:
    """Starts runs under supervisors, and has each judged when it ends."""

    def __init__(self, settings: TraceSettings, policy: Policy, jobs: int, undo: ExitStack) -> None:
        self._settings, self._undo, self._trees = settings, undo, itertools.count(1)
        self._pool: list[Supervisor] = []
        undo.callback(self._close_supervisors)
        # Started first, so that they load while the probes compile.
        self._pool += (Supervisor(next(self._trees), settings.setup) for _ in range(jobs))
        kind = KernelSources if settings.is_traced else RootlessSources
        self.sources = undo.enter_context(closing(kind(settings, policy)))
        self._engine = Engine(settings, self.sources, self._record)
        self._runs: dict[Supervisor, LiveRun] = {}
        self._spent: set[Supervisor] = set()  # They can take no other run.
        self._last_copies: dict[Supervisor, Copy] = {}  # those that idle supervisors have stayed in
        self._drain_cost = 0.0  # in seconds, of the last one during a run
        self._control_valid_until: dict[Supervisor, float] = {}
        for supervisor in self._pool:
            self.sources.add_supervisor(supervisor)
        if problem := self._ready_supervisor()[1]:
            raise problem

    def check_containment(self) -> None:
        """Set up a copy and take it down again, to fail before any tool is claimed."""
        supervisor = self._idle_supervisor()
        copy = self._container.mount(supervisor, self._plan)
        supervisor.ask(WriteControl())
        self._container.discard(copy)

    def prepare_next(self) -> None:
        """Have a supervisor load while a run goes on. Without root, each run uses one up."""
        if not self._settings.is_traced:
            self._idle_supervisor()

    @property
    def is_at_rest(self) -> bool:
        """Whether a start needs no scan or control, and its first events can wait for a drain."""
        idle = self._first_idle()
        return idle is not None and self._has_fresh_control(idle) and not self.sources.wake_on()

    def start(self, job: Job) -> None:
        supervisor, problem = self._ready_supervisor()
        copy = self._copy_for(supervisor, job, may_reuse=not problem)
        self.sources.begin(supervisor)
        run = self._engine.begin(job.invocation, supervisor.tree, supervisor.pid, copy)
        if problem:
            run.miss_control(problem.cause)
        self._runs[supervisor] = run
        log.info("starting %s, with a limit of %g s", os.fsdecode(job.tool), job.launch.limit)
        send(supervisor.channel, job.launch)
        self._drain_cost = 0.0

    def wait(self, may_compare_later: Collection[bytes] = ()) -> list[RunResult]:
        """Drain the sources once, soon, and return the runs that have ended.

        After a run of one of those tools, the comparison of a large watch may be put off.
        """
        running = {each: run for each, run in self._runs.items() if not run.ending}
        ready = self._poll(running)
        began = time.monotonic()
        self.sources.drain()
        self._drain_cost = time.monotonic() - began
        if not ready and len(self.sources.index.stale) < _FEW_FILES:
            self.sources.index.refresh()  # now, and not between two runs
        for supervisor, run in running.items():
            if supervisor.channel.fileno() not in ready:
                supervisor.kill_if_stopped()
            elif isinstance(message := receive(supervisor.channel), MaySpare):
                send(supervisor.channel, MaySpare(self._engine.may_spare(run, message.pids)))
            else:
                ended = message if isinstance(message, Ended) else self._abandon(supervisor, run)
                self._spent |= {supervisor} if ended.last else set()
                run.end(ended.ending)
        return [
            self._finish(each, must_compare=run.invocation.tool not in may_compare_later)
            for each, run in list(self._runs.items())
            if run.is_ready
        ]

    def interrupt(self) -> None:
        for supervisor in self._runs:
            supervisor.stop()

    def trace_alone(self, job: Job, stop: Stop) -> Run:
        self.start(job)
        return self.await_alone(stop)

    def await_alone(
        self, stop: Stop | None = None, meanwhile: Callable[[], None] = lambda: None
    ) -> Run:
        while not (finished := self.wait()):
            meanwhile()
            if stop and stop.requested:
                self.interrupt()
        return finished[0].run

    @cached_property
    def _container(self) -> Container:
        made = Container(self._settings.copy_dir, self._settings.watch, self.sources.open_copy)
        self._undo.callback(made.close)
        self._undo.callback(self._close_supervisors)  # The runs must end before their copies go.
        return made

    def _poll(self, running: dict[Supervisor, LiveRun]) -> set[int]:
        """Wait until a drain is due, and return the descriptors that are readable."""
        # A run that has ended is waiting a set time for its daemons.
        are_quiet = all(
            run.copy and run.copy.is_quiet and not run.ending for run in self._runs.values()
        )
        seconds = min(max(self._drain_cost / _DRAIN_SHARE, _DRAIN_SECONDS), _RARE_DRAIN_SECONDS)
        if are_quiet and not self._settings.sink:
            seconds = _RARE_DRAIN_SECONDS
        poll = select.poll()
        for source in [each.channel.fileno() for each in running] + self.sources.wake_on():
            poll.register(source, select.POLLIN)
        return {descriptor for descriptor, _ in poll.poll(seconds * 1000)}

    def _plan(self, folder: bytes) -> Contain:
        return replace(self.sources.plan_copy(folder), supplied=self._settings.supplied)

    def _copy_for(self, supervisor: Supervisor, job: Job, may_reuse: bool) -> Copy | None:
        """Put the supervisor where the job is to run."""
        last = self._last_copies.pop(supervisor, None)
        quiet = last if may_reuse and job.contain and last and last.is_quiet else None
        # The supervisor may have left it to write a control, and the plan may be out of date.
        if quiet and supervisor.entered == self._plan(quiet.plan.folder):
            return quiet
        copy = self._container.mount(supervisor, self._plan) if job.contain else None
        if supervisor.entered and not copy:
            supervisor.ask(WriteControl())
        if last:
            self._container.discard(last, may_wait=True)
        return copy

    def _record(self, events: list[Event]) -> None:
        self._engine.recorder.feed(events)
        if self._settings.sink:
            self._settings.sink.add(events)

    def _ready_supervisor(self) -> tuple[Supervisor, Failure | None]:
        """An idle supervisor whose opening control has come back, or why that failed."""
        sources = self.sources
        sources.check_folders()
        for _ in range(TRIES):
            supervisor = self._idle_supervisor()
            if self._has_fresh_control(supervisor):
                del self._control_valid_until[supervisor]
                sources.drain()
                if sources.is_current:
                    return supervisor, None
            try:
                if not sources.is_current:
                    self._control_valid_until.clear()  # The watch may have moved under the copies.
                    sources.rescan()
            except Failure as failure:
                return supervisor, failure
            sources.begin(supervisor)
            if error := supervisor.ask(WriteControl()):
                problem = Failure(error, "check --watch and --user, or use --control-dir")
            elif source := self._missing_control(supervisor):
                problem = Failure(
                    f"{source} missed the opening control", "run `sudo meshtrace doctor` to see why"
                )
            elif not sources.is_current:
                problem = Failure("the watched folders change too fast to be marked", "try again")
            else:
                return supervisor, None
            log.info("arming the watched folders again: %s", problem.cause)
            # The runs under way would pass their closing controls once the marks are back.
            sources.distrust(problem.cause)
            self._retire(supervisor)
            if Stop.is_signalled:
                break
        return self._idle_supervisor(), problem

    def _has_fresh_control(self, supervisor: Supervisor) -> bool:
        valid_until = self._control_valid_until.get(supervisor, 0)
        return self.sources.is_current and time.monotonic() < valid_until

    def _missing_control(self, supervisor: Supervisor) -> str | None:
        return self.sources.missing_control(supervisor.pid, lambda: supervisor.ask(WriteControl()))

    def _finish(self, supervisor: Supervisor, must_compare: bool) -> RunResult:
        run = self._runs.pop(supervisor)
        # It answers once it has written the closing control, and stays only in an empty copy.
        is_in_copy = supervisor.answer().is_in_copy
        if run.copy:
            run.copy.is_empty = is_in_copy
            run.copy.write_control()
        if missing := self._missing_control(supervisor):
            run.miss_control(f"{missing} missed the closing control")
        if run.copy and run.copy.missing_controls:
            run.miss_control("the closing control in the private copy was missed")
        valid_until = time.monotonic() + _FRESH_CONTROL_SECONDS
        self.sources.check_folders()
        compared = self.sources.compare(must_compare)
        result = self._engine.judge(run)
        if not run.history.blind and not run.history.lost:
            self._control_valid_until[supervisor] = valid_until
        self._engine.release(run)
        if supervisor in self._spent:
            self._retire(supervisor)
        if run.copy and is_in_copy:
            self._last_copies[supervisor] = run.copy
        elif run.copy:
            # The files of a changed copy hold their disk space until it is unmounted.
            self._container.discard(run.copy, may_wait=_has_written_little(run.history))
        return result._replace(compared=compared)

    def _abandon(self, supervisor: Supervisor, run: LiveRun) -> Ended:
        """End the processes of a run whose supervisor was lost."""

        def living() -> set[int]:
            self.sources.drain()
            self.sources.deliver_processes()
            return self._engine.recorder.living(run.history)

        self.sources.kill_orphans(supervisor, living)
        seconds, error = max(0, time.time() - run.began), "its supervisor was killed or stopped"
        return Ended(Ending(Outcome.ABANDONED, seconds, error=error), last=True)

    def _first_idle(self) -> Supervisor | None:
        return next((each for each in self._pool if each not in self._runs), None)

    def _idle_supervisor(self) -> Supervisor:
        """The first idle one, or else a new one."""
        if supervisor := self._first_idle():
            return supervisor
        self._pool.append(Supervisor(next(self._trees), self._settings.setup))
        self.sources.add_supervisor(self._pool[-1])
        return self._pool[-1]

    def _retire(self, supervisor: Supervisor) -> None:
        self._pool.remove(supervisor)
        self._spent.discard(supervisor)
        self._control_valid_until.pop(supervisor, None)
        self.sources.drop_supervisor(supervisor)
        supervisor.stop()
        supervisor.close()
        if copy := self._last_copies.pop(supervisor, None):
            self._container.discard(copy)

    def _close_supervisors(self) -> None:
        for supervisor in self._pool:
            supervisor.stop()
        while self._pool:
            self._pool.pop().close()


def _has_written_little(run: RunHistory) -> bool:
    sizes = [file.after.size if file.after else 0 for file in run.files.values() if file.own]
    is_small = len(sizes) < _SMALL_COPY_FILES and sum(sizes) < limits.MIB
    return is_small and not (run.lost or run.blind)

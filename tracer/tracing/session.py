"""Armed witnesses and a pool of supervisors, tracing any number of runs at once."""

import itertools
import logging
import os
import select
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from tracer.attribution.changes import maybe_touched
from tracer.attribution.policy import Policy
from tracer.attribution.recorder import Recorder
from tracer.attribution.trace import Trace
from tracer.config.options import Options
from tracer.errors import Failure
from tracer.results import Run
from tracer.runner import control
from tracer.runner.handle import Supervisor
from tracer.runner.orphans import kill_orphans
from tracer.runner.protocol import Ended, Outcome, Setup
from tracer.system.processes import comm_of
from tracer.system.stop import Stop
from tracer.tracing.conclusion import Flight, Traced, conclude
from tracer.tracing.jobs import Job
from tracer.tracing.rig import Rig, control_paths
from tracer.witnesses.holders import await_setters

log = logging.getLogger(__name__)

_DRAIN_SECONDS = 0.01


@contextmanager
def open_session(options: Options, policy: Policy, jobs: int = 1) -> Iterator["Session"]:
    setup = Setup(options.owner, control_paths(options), options.spare)
    with ExitStack() as undo:
        undo.callback(control.remove, setup)
        # Started first, so that they load while the probes compile.
        supervisors = [Supervisor(tree, setup) for tree in range(1, jobs + 1)]
        undo.callback(_dismiss, supervisors)
        rig = Rig(options, policy)
        undo.callback(rig.close)
        yield Session(options, policy, rig, setup, supervisors)


def _dismiss(supervisors: list[Supervisor]) -> None:
    for supervisor in supervisors:
        supervisor.stop()
    for supervisor in supervisors:
        supervisor.close()


class Session:
    def __init__(
        self, options: Options, policy: Policy, rig: Rig, setup: Setup, pool: list[Supervisor]
    ) -> None:
        self.rig = rig
        self._options, self._policy, self._setup, self._pool = options, policy, setup, pool
        self._recorder = Recorder(comm_of)
        self._trees = itertools.count(len(pool) + 1)
        self._flights: dict[Supervisor, Flight] = {}
        for supervisor in pool:
            rig.lineage.add_tree(supervisor.tree, supervisor.pid)
        self._prove_sight()

    def start(self, job: Job) -> None:
        supervisor, trace, problem = self._open_trace()
        if problem:
            trace.blinded.append(problem)
        self.rig.folders.index.open_baseline(trace.tree)
        trace.started = True
        self._flights[supervisor] = Flight(job, trace, time.time_ns())
        log.info("starting %s, with a limit of %g s", os.fsdecode(job.tool), job.launch.limit)
        supervisor.launch(job.launch)

    def wait(self) -> list[Traced]:
        """Drain the witnesses once, soon, and return the runs that have ended."""
        poll = select.poll()
        for source in [each.fileno() for each in self._flights] + self.rig.lineage.wake_on():
            poll.register(source, select.POLLIN)
        ready = {descriptor for descriptor, _ in poll.poll(_DRAIN_SECONDS * 1000)}
        done = [supervisor for supervisor in self._flights if supervisor.fileno() in ready]
        if not done:
            self._drain()
        return [self._finish(supervisor) for supervisor in done]

    def interrupt(self) -> None:
        for supervisor in self._flights:
            supervisor.stop()

    def trace_alone(self, job: Job, stop: Stop) -> Run:
        self.start(job)
        return self.await_alone(stop)

    def await_alone(self, stop: Stop) -> Run:
        while not (finished := self.wait()):
            if stop.requested:
                self.interrupt()
        return finished[0].run

    def _drain(self) -> None:
        self._recorder.feed(self.rig.drain())

    def _prove_sight(self) -> None:
        _, trace, problem = self._open_trace()
        self._recorder.close(trace)
        if problem:
            raise Failure(problem, "check --watch and --user, or use --control-dir")
        if missed := trace.missed(trace.opening):
            raise Failure(
                f"the control write did not come back from {' or '.join(missed)}",
                "run `meshtrace doctor` to see why",
            )

    def _open_trace(self) -> tuple[Supervisor, Trace, str | None]:
        """Plant the opening control. Trouble from before the run earns one fresh try."""
        supervisor = self._idle_supervisor()
        trace, problem = self._plant(supervisor, rescan=not self.rig.folders.trusted)
        if problem or trace.lost or trace.blinded or trace.missed(trace.opening):
            log.info("arming the watched folders again")
            self._recorder.close(trace)
            self._retire(supervisor)
            supervisor = self._idle_supervisor()
            trace, problem = self._plant(supervisor, rescan=True)
        return supervisor, trace, problem

    def _plant(self, supervisor: Supervisor, rescan: bool) -> tuple[Trace, str | None]:
        problem = None
        if rescan:
            try:
                self._drain()
                self.rig.rescan()
            except Failure as failure:
                problem = failure.cause
        trace = self._recorder.open(supervisor.tree, supervisor.pid, self.rig.expected)
        problem = supervisor.plant() or problem
        self._drain()
        return trace, problem

    def _finish(self, supervisor: Supervisor) -> Traced:
        flight = self._flights.pop(supervisor)
        trace, folders = flight.trace, self.rig.folders
        ended = supervisor.ending() or self._end_abandoned(flight)
        self._drain()
        self._recorder.feed(self.rig.lineage.settle(trace.tree) + folders.check_paths())
        states = folders.index.close_baseline(trace.tree, trace.paths())
        if states:
            self._find_other_writers(maybe_touched(trace, states))
        self._recorder.close(trace)
        if ended.last:
            self._retire(supervisor)
        return conclude(flight, ended, states, self._policy, self._options, self.rig.backend)

    def _find_other_writers(self, touched: dict[int, bytes]) -> None:
        """Whoever changed a file just before we looked at it must be known too."""
        for path in touched.values():
            await_setters(path)
        self._drain()
        if touched:
            self._recorder.feed(self.rig.folders.check_holders(touched))
            # For a holder that let go while we searched.
            self._drain()

    def _end_abandoned(self, flight: Flight) -> Ended:
        def living() -> set[int]:
            self._drain()
            return self._recorder.living(flight.trace)

        kill_orphans(living)
        seconds = max(0, time.time_ns() - flight.began) / 1e9
        return Ended(Outcome.ABANDONED, seconds, error="its supervisor was killed", last=True)

    def _idle_supervisor(self) -> Supervisor:
        for supervisor in self._pool:
            if supervisor not in self._flights:
                return supervisor
        supervisor = Supervisor(next(self._trees), self._setup)
        self._pool.append(supervisor)
        self.rig.lineage.add_tree(supervisor.tree, supervisor.pid)
        return supervisor

    def _retire(self, supervisor: Supervisor) -> None:
        self._pool.remove(supervisor)
        self.rig.lineage.drop_tree(supervisor.tree)
        _dismiss([supervisor])

"""Judge the dry runs that other programs start. A protected one is in a copy, and any other is not.

A run is learnt of only after it has begun. So the index and the recorder keep checkpoints, and each
run's history begins at the last one before its exec.
"""

import itertools
import logging
import os
import select
import time
from collections import deque
from collections.abc import Iterator, Set
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from bpf import Unavailable
from tracer import limits
from tracer.attribution.exec_boundary import Root, split_at_exec
from tracer.attribution.policy import Policy
from tracer.backends.execs import Started
from tracer.backends.starts import ObservingEbpf, TreeStart
from tracer.corpus.scan import Corpus
from tracer.errors import Failure
from tracer.events import Blind, Contacted, Event, Exited, FanotifyBatch, Lost, Traced
from tracer.ledger.changes import Writer
from tracer.protect.messages import Handed
from tracer.protect.server import Server
from tracer.results import Actor, Ending, LedgerEntry, Outcome, ProcessInfo, RunSource, Verdict
from tracer.runner.spawn import write_control
from tracer.runner.tree import described, is_spared, kill_orphans
from tracer.system import processes
from tracer.tracing.conclusion import RunResult
from tracer.tracing.engine import Checkpoint, Engine
from tracer.tracing.jobs import Invocation, TraceSettings
from tracer.tracing.live_run import LiveRun
from tracer.tracing.mtimes import MtimeLog
from tracer.tracing.origins import WRAPPERS, Origins, Role
from tracer.tracing.protected import ProtectedRun, ProtectedRuns
from tracer.tracing.relays import Relays
from tracer.tracing.sources import KernelSources
from tracer.tracing.writers import Writers
from tracer.watch.fanotify import FILE_CLOCK

log = logging.getLogger(__name__)

_SHORTEST_WAIT, _BUSY_WAIT, _LONGEST_WAIT = 0.02, 0.05, 3.0
# With no run under way, the queue is read this share of the time, or once in the longest wait.
_IDLE_SHARE = 0.002
_COMPARISON_SHARE, _COMPARISON_SECONDS = 0.2, 1.0  # the second is the longest pause between two
_CONTROL_SECONDS = 3.0
_PROC_SCAN_SECONDS = 0.25
_JUDGED_AT_ONCE, _JUDGING_SECONDS = 100, 0.2  # of CPU time; then the kernel's queues come first
# A tree that outlives its limit is still a dry run, and is judged again this often.
_OVERRUN_SECONDS = 10.0


class DryRun(NamedTuple):
    """How to judge a process that has been recognised as a dry run."""

    invocation: Invocation
    is_the_tool: bool = True  # False for a script that only has a tool's name
    declined: str | None = None  # why `protect` left it on the real files, if it was asked


class Observed(NamedTuple):
    """What has happened since the last wait."""

    runs: list[tuple[DryRun, RunResult]]
    changes: list[LedgerEntry]
    sees: bool  # False if a dry run or a change may have been missed
    until: int  # every change before this file time has been given


@dataclass(eq=False)
class _Followed:
    """A tree that is a dry run."""

    start: TreeStart
    dry_run: DryRun | None  # None for a sweep's, which that sweep judges, and for another test
    actor: Actor
    run: LiveRun
    due: float  # when its history ends at the latest
    is_overrun: bool = False
    exit_code: int | None = None
    protected: ProtectedRun | None = None

    @property
    def is_ready(self) -> bool:
        return self.run.is_ready if self.dry_run else self.run.ending is not None


class Tools(Protocol):
    """What the observer asks of the tool folder."""

    corpus: Corpus
    words: set[bytes]  # only a process with one of these among its first arguments is a dry run

    def recognise(self, started: Started) -> DryRun | None: ...
    def role_of(self, started: Started) -> Role: ...


@contextmanager
def open_observer(
    settings: TraceSettings, policy: Policy, tools: Tools, server: Server
) -> Iterator["Observer"]:
    with closing(Observer(settings, policy, tools)) as observer:
        if problem := observer.check_sight():
            raise Failure(problem, "run `sudo meshtrace doctor` to see why")
        observer.serve(server)
        yield observer


class Observer:
    """Follows the dry runs that the probes find, and judges each when it ends."""

    def __init__(self, settings: TraceSettings, policy: Policy, tools: Tools) -> None:
        self._settings, self._tools = settings, tools
        try:
            self._tracker = ObservingEbpf(self._accept)
            self._sources = KernelSources(settings, policy, self._tracker)
        except Unavailable as error:
            raise Failure(f"observing needs eBPF: {error.cause}", error.hint) from None
        self._engine = Engine(settings, self._sources, self._record)
        self._watcher, self._index = self._sources.watcher, self._sources.index
        self._watcher.supervisors.add(os.getpid())
        self._recorder, execs = self._engine.recorder, self._tracker.execs
        origins = Origins(execs, tools.role_of, self._tracker.birth_of, settings.owner.uid)
        self._writers = Writers(origins, execs)
        self._mtimes = MtimeLog(
            self._index, self._writers, lambda name: self._sources.policy.is_durable(name)
        )
        self.wake_on: list[int] = []  # descriptors that end a wait
        self._followed: dict[int, _Followed] = {}
        self._by_root: dict[int, _Followed] = {}
        self._roots: dict[int, Root] = {}
        # The dry runs that began before the observer could know them: each one's limit, by pid.
        self._earlier: dict[int, float] = {}
        self._words: Set[bytes] = frozenset()
        self._checkpoints: deque[Checkpoint] = deque()
        self._baselines = itertools.count(-1, -1)
        self._changes: list[LedgerEntry] = []
        self._has_missed = False
        self._blindness: str | None = None
        self._drained = self._cost = self._control_at = self._scan_at = self._compare_at = 0.0
        self._protected: ProtectedRuns | None = None
        self._cannot_protect: str | None = None
        self._read_until = 0  # every report up to this file time has been read
        self._writers.refresh()
        self._checkpoint()

    def serve(self, server: Server) -> None:
        """Judge the runs that this server's supervisors start, too."""
        try:
            self._protected = ProtectedRuns(server, self._settings, self._sources)
        except Failure as failure:
            log.warning("`protect` cannot be served: %s", failure)
            self._cannot_protect = str(failure)

    def close(self) -> None:
        self._sources.close()

    def follow_tools(self, policy: Policy) -> None:
        """Take up the tools as they are now."""
        self._sources.policy, words = policy, self._tools.words
        self._index.forget_names()
        owners: dict[bytes, set[bytes]] = {}
        for path, tools in self._tools.corpus.owners.items():
            owners.setdefault(os.path.realpath(path), set()).update(tools)
        self._mtimes.set_owners(owners)
        self._tracker.set_words(words)
        added, self._words = words - self._words, frozenset(words)
        if not added:
            return
        for pid in processes.all_pids():
            if not added.isdisjoint(argv := processes.argv_of(pid) or ()):
                started = Started(processes.executable_of(pid), argv, processes.cwd_of(pid))
                if (dry_run := self._tools.recognise(started)) and pid not in self._by_root:
                    self._earlier[pid] = (
                        time.monotonic() + dry_run.invocation.limit - processes.age_of(pid)
                    )
        if self._protected:
            self._protected.server.set_words(self._words)

    def wait(self, deadline: float) -> Observed:
        """Wait for at most a few seconds, and return what has been decided."""
        self._sleep(min(_LONGEST_WAIT, max(0, deadline - time.monotonic())))
        began = time.process_time()
        gone = self._gone() if time.monotonic() >= self._scan_at else None
        if self._protected:
            self._protected.listen()
        self._read_until = time.clock_gettime_ns(FILE_CLOCK)
        self._sources.drain()
        self._note_endings(gone)
        ended = [each for each in self._followed.values() if each.is_ready]
        runs = []
        if ended and time.monotonic() >= self._compare_at:
            runs = self._judge(ended[:_JUDGED_AT_ONCE], time.process_time() + _JUDGING_SECONDS)
        elif self._blindness or not self._watcher.trusted or time.monotonic() >= self._control_at:
            self.check_sight()
        observed = self._observed(runs)
        self._drained, self._cost = time.monotonic(), time.process_time() - began
        return observed

    def finish(self) -> Observed:
        """Judge what has ended. Of the runs still under way, only forgeries are returned."""
        if self._protected:
            self._protected.stop()
        self._sources.drain()
        self._note_endings(set())
        relays = (each.run.relays for each in self._followed.values() if each.dry_run)
        wait_until = max((each.wait_until for each in relays if each), default=0.0)
        time.sleep(max(0.0, wait_until - time.monotonic()))
        self._sources.drain()
        for each in self._followed.values():
            if not each.run.ending:
                self._end(each, Outcome.INTERRUPTED)
                each.is_overrun = True
        runs = self._judge(list(self._followed.values()), float("inf"))
        return self._observed(runs, is_last=True)

    def check_sight(self) -> str | None:
        """Write a control, after marking the folders again if need be. Returns what is wrong."""
        self._sources.check_folders()
        problem = self._control()
        if problem or self._blindness or not self._watcher.trusted:
            # No run that is under way now may be called clean.
            self._watcher.trusted, self._has_missed = False, True
            try:
                self._watcher.rescan()
                again = self._control()
            except Failure as failure:
                again = failure.cause
            why = again or problem or self._blindness or "the watched folders were marked again"
            self._recorder.record([Blind(why)])
            problem = again
        if self._protected:
            self._protected.publish_plan()
        self._blindness, self._control_at = problem, time.monotonic() + _CONTROL_SECONDS
        return problem

    def _control(self) -> str | None:
        def write() -> str | None:
            return write_control(self._settings.setup, processes.comm_of(os.getpid()) or b"")

        self._sources.controls.clear()
        if error := write():
            self._sources.drain()
            return error
        source = self._sources.missing_control(os.getpid(), write)
        return source and f"{source} missed the control"

    def _sleep(self, longest: float) -> None:
        """Until a tree starts. Changes to files end the wait too, when they cost little."""
        time.sleep(max(0, self._drained + _SHORTEST_WAIT - time.monotonic()))
        starts = [*self._tracker.wake_on(), *self.wake_on]
        starts += [self._protected.fileno()] if self._protected else []
        has_runs = any(each.dry_run and not each.is_overrun for each in self._followed.values())
        if has_runs or self._mtimes.is_waiting:
            is_behind = any(each.is_ready for each in self._followed.values())
            select.select(starts, [], [], 0 if is_behind else _BUSY_WAIT)
            return
        pause = min(self._cost / _IDLE_SHARE, longest)
        if not select.select(starts, [], [], pause)[0]:
            select.select([*starts, self._watcher.fileno()], [], [], longest - pause)

    def _accept(self, start: TreeStart) -> bool:
        started = Started(start.program, start.argv, start.cwd)
        dry_run, role = self._tools.recognise(started), Role(test=Actor.DRY_RUN)
        if not dry_run and not start.is_supervised:
            role = self._tools.role_of(started)
        # Other tests are followed for the daemons that they talk to. Not so a whole suite, which
        # would take in the dry runs that it starts.
        if not role.test or role.is_suite:
            return False
        if len(self._followed) >= limits.OBSERVED_RUNS:
            self._has_missed = True
            return False
        earlier = (each for each in reversed(self._checkpoints) if each.at <= start.at)
        checkpoint = next(earlier, self._checkpoints[0])
        tool = dry_run.invocation.tool if dry_run else role.name or os.path.basename(start.program)
        unknown = Invocation(
            tool, None, start.program, start.argv, start.cwd, _OVERRUN_SECONDS, (), ()
        )
        invocation = dry_run.invocation if dry_run else unknown
        protected = None
        if self._protected and dry_run and start.is_supervised:  # An unclaimed copy is kept whole.
            protected = self._protected.claim(start)
        copy = protected.copy if protected else None
        run = self._engine.begin(invocation, start.tree, start.callers[0][0], copy, checkpoint)
        run.began -= (time.monotonic_ns() - start.at) / 1e9
        run.source, run.caller = RunSource.OBSERVED, _caller(start.callers)
        run.root = Root(start.tree, start.at, start.outputs)
        if protected:
            run.caller = _caller(protected.handed.callers)
        else:  # Only then has its first process done anything before the exec.
            self._roots[start.pid] = run.root
        if checkpoint.at > start.at:
            run.history.lost["ring"] += 1
        judged = dry_run if protected or not start.is_supervised else None
        self._followed[start.tree] = self._by_root[start.pid] = _Followed(
            start, judged, role.test, run, start.at / 1e9 + invocation.limit, protected=protected
        )
        return True

    def _record(self, events: list[Event]) -> None:
        events = list(split_at_exec(events, self._roots))
        if not self._followed:
            events = [_without_repeats(e) if isinstance(e, FanotifyBatch) else e for e in events]
        self._recorder.record(events)
        self._has_missed |= any(isinstance(event, Lost | Blind) for event in events)
        contacted = set()
        for event in events:
            if isinstance(event, Exited) and (followed := self._by_root.pop(event.pid, None)):
                followed.exit_code = os.waitstatus_to_exitcode(event.status)
            elif isinstance(event, Contacted):
                contacted.add(event.tree)
            elif isinstance(event, Traced) and event.pid and event.tree in self._followed:
                self._mtimes.add_trace(event, self._member(event.tree, event.pid))
            elif isinstance(event, FanotifyBatch) and not event.tree:  # A copy has no real file.
                self._add_reports(event)
        for run in (self._followed[tree].run for tree in contacted & self._followed.keys()):
            for daemon in Relays(run.history, run.invocation.talks_to).daemons:
                self._writers.add_daemon(run.tree, run.invocation.tool, daemon)

    def _add_reports(self, batch: FanotifyBatch) -> None:
        for report in batch.reports:
            tree, *others = self._recorder.trees_of(report, batch)
            writer = Writer(Actor.UNKNOWN) if others else None
            if tree in self._followed and not others:
                writer = self._member(tree, report.pid)
            root = self._roots.get(report.pid)
            self._mtimes.add(report, batch.since, writer, bool(root and batch.until < root.execed))

    def _member(self, tree: int, pid: int) -> Writer:
        followed = self._followed[tree]
        actor = Actor.RELAY if self._recorder.may_be_outsiders(pid) else followed.actor
        return Writer(actor, followed.run.invocation.tool)

    def _checkpoint(self, is_last: bool = False) -> None:
        baseline, checkpoints = next(self._baselines), self._checkpoints
        self._index.open_baseline(baseline)
        if checkpoints:
            # With no report in the queue, no state that the index has just read is ahead of them.
            if not select.select([self._watcher.fileno()], [], [], 0)[0]:
                self._read_until = time.time_ns()
            self._changes += self._mtimes.take(checkpoints[-1].baseline, self._read_until, is_last)
        checkpoints.append(Checkpoint(time.monotonic_ns(), baseline, self._recorder.position))
        # A start that the last drain did not give is later than the checkpoint before that drain.
        while len(checkpoints) > 3:
            self._index.close_baseline(checkpoints.popleft().baseline)
        self._recorder.trim(checkpoints[0].position)

    def _observed(self, runs: list[tuple[DryRun, RunResult]], is_last: bool = False) -> Observed:
        if self._has_missed:
            self._mtimes.add_loss()
        self._checkpoint(is_last)
        self._earlier = {p: due for p, due in self._earlier.items() if processes.is_running(p)}
        sees = not (self._has_missed or self._blindness or _any_within_limit(self._earlier))
        observed = Observed(runs, self._changes, sees, self._mtimes.entered_until)
        self._changes, self._has_missed = [], bool(self._blindness)
        return observed

    def _gone(self) -> set[int]:
        """The members that are no longer running, whether or not their exits are known yet."""
        self._scan_at = time.monotonic() + _PROC_SCAN_SECONDS
        if not self._followed:
            return set()
        members = (self._recorder.living(each.run.history) for each in self._followed.values())
        return set().union(*members) - set(processes.all_pids())

    def _note_endings(self, gone: set[int] | None) -> None:
        """`gone` is given now and then, for the checks that cost more."""
        for each in list(self._followed.values()):
            if each.run.ending:
                continue
            if each.protected:
                self._note_protected_ending(each.run, each.protected.ending)
                continue
            # The kernel may have skipped an exit, or had no room for it.
            living = self._recorder.living(each.run.history) - (gone or set())
            if not living:
                self._end(each, Outcome.ENDED)
            elif gone is not None and each.exit_code is not None and self._may_spare(each, living):
                self._end(each, Outcome.ENDED, spared=_described(living))
            elif time.monotonic() >= each.due:
                outcome = Outcome.TIMEOUT if each.exit_code is None else Outcome.LEAKED
                self._end(each, outcome, leaked=_described(living))

    def _note_protected_ending(self, run: LiveRun, ending: Ending | None) -> None:
        def living() -> set[int]:
            self._sources.drain()
            return self._recorder.living(run.history)

        if ending and ending.outcome is Outcome.ABANDONED:
            kill_orphans(living)
        if ending:
            run.end(ending)

    def _end(
        self,
        each: _Followed,
        outcome: Outcome,
        leaked: tuple[ProcessInfo, ...] = (),
        spared: tuple[ProcessInfo, ...] = (),
    ) -> None:
        seconds = (time.monotonic_ns() - each.start.at) / 1e9
        each.run.end(Ending(outcome, seconds, each.start.pid, each.exit_code, None, leaked, spared))

    def _may_spare(self, each: _Followed, living: set[int]) -> bool:
        """Whether only shared daemons and their children are left, and all may stay."""
        entries = [processes.stat_of(pid) for pid in living]
        return all(
            entry and (entry.parent in living or is_spared(entry, self._settings.spare))
            for entry in entries
        ) and len(self._engine.may_spare(each.run, living)) == len(living)

    def _judge(self, ended: list[_Followed], deadline: float) -> list[tuple[DryRun, RunResult]]:
        for each in ended:
            self._note_answer(each)
            if each.run.copy:
                each.run.copy.write_control()
        has_control = self.check_sight() is None
        if any(each.dry_run for each in ended):
            began = time.monotonic()
            self._sources.compare()
            pause = min((time.monotonic() - began) / _COMPARISON_SHARE, _COMPARISON_SECONDS)
            self._compare_at = began + pause
        runs = []
        for each in ended:
            if not each.dry_run:
                self._tracker.settle(each.start.tree)
            else:
                each.run.has_control = has_control
                if each.run.copy and each.run.copy.missing_controls:
                    each.run.miss_control("the closing control in the private copy was missed")
                result = self._engine.judge(each.run)
                if not each.is_overrun or result.run.verdict is Verdict.FORGERY:
                    # MtimeLog gives the changes instead, since it also knows of the real writers.
                    runs.append((each.dry_run, result._replace(compared=(), changes=[])))
            self._release_or_renew(each)
            if time.process_time() > deadline:
                break
        return runs

    def _note_answer(self, each: _Followed) -> None:
        """Allow for what `protect` made of a dry run that its caller has started."""
        if not each.dry_run or each.protected:
            return
        answer = self._protected.answer_to(each.start) if self._protected else None
        if not isinstance(answer, Handed):
            why = answer.why if answer else self._cannot_protect
            each.dry_run = each.dry_run._replace(declined=why)
        elif any(file.own for file in each.run.history.files.values()):
            each.is_overrun = True  # A wrapper may have forged before it became the client.
        else:
            each.dry_run = None

    def _release_or_renew(self, each: _Followed) -> None:
        """Forget a tree that has ended, or begin a new history for one that has not."""
        tree, pid, run = each.start.tree, each.start.pid, each.run
        if run.root and run.ending and run.ending.leaked and not each.protected:
            self._engine.renew(run, self._checkpoints[0])
            run.root.untraced.clear()
            each.is_overrun, each.due = True, time.monotonic() + _OVERRUN_SECONDS
            return
        for member in self._recorder.living(run.history):
            if not self._recorder.may_be_outsiders(member):
                self._writers.add_leftover(member, Writer(each.actor, run.invocation.tool))
        self._writers.end_test(tree)
        self._engine.release(run)
        self._tracker.release(tree)
        if self._protected and each.protected:
            self._protected.release(each.protected)
        del self._followed[tree]
        if self._roots.get(pid) is run.root:
            del self._roots[pid]
        if self._by_root.get(pid) is each:
            del self._by_root[pid]


def _without_repeats(batch: FanotifyBatch) -> FanotifyBatch:
    """The last of each set of equal reports. A busy log gives the same one again and again."""
    return replace(batch, reports=[*reversed(dict.fromkeys(reversed(batch.reports)))])


def _any_within_limit(deadlines: dict[int, float]) -> bool:
    """Whether one of these untraced dry runs may still be active, and not just hung."""
    return any(deadline > time.monotonic() for deadline in deadlines.values())


def _described(pids: set[int]) -> tuple[ProcessInfo, ...]:
    return described(list(filter(None, map(processes.stat_of, pids))))


def _caller(ancestors: list[tuple[int, bytes]]) -> ProcessInfo | None:
    """The nearest ancestor that is more than a wrapper."""
    for pid, comm in ancestors:
        if pid and comm not in WRAPPERS:
            argv = processes.argv_of(pid) if processes.comm_of(pid) == comm else None
            return ProcessInfo(pid, comm, argv or ())
    return None

"""A pass from start to end: check, lock and arm, then run the tools and store each result."""

import logging
import os
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace

from msgspec import structs

from scheduler.capacity import tool_costs
from scheduler.opening import open_named, open_pass
from scheduler.passes import PassEnding, PassSample, sample_of
from scheduler.state import Moment, PassSettings, PassState, ToolRecord
from scheduler.steps import Claimed, Close, Finished, Interrupted, Start, apply, next_step
from tracer.config.options import Options
from tracer.corpus.scan import Corpus, policy_for, scan
from tracer.errors import Failure, as_failure
from tracer.findings import close_for_removed_tools, record_run
from tracer.ledger.entries import add_entries
from tracer.results import Doubt, Reason, Run
from tracer.store import folder
from tracer.store.entries import FindingState, Pass, Snapshot, ToolStatus, pack_run, unpack_run
from tracer.store.reader import open_reader
from tracer.store.writer import Writer, open_writer
from tracer.sweep import launch
from tracer.sweep.state import UNSEEN, Listener, Progress, SweepResult
from tracer.system.stop import Stop
from tracer.text import counted
from tracer.tracing.conclusion import RunResult
from tracer.tracing.session import Session, open_session

log = logging.getLogger(__name__)

# A killed pass cannot record its length, so it stores that during a long run too: whenever it has
# grown by this share, but within these bounds, since each time costs a flush.
_HEARTBEAT_SHARE = 0.01
_HEARTBEAT_MIN_SECONDS, _HEARTBEAT_MAX_SECONDS = 1.0, 30.0
# A commit is flushed while the next test runs, and its results are reported after that. It may even
# be made while that test loads. If the test ends the pass or the machine at once, the commit is
# lost, and the next pass begins with the tool before. So the first tests of a pass wait for the
# flush, and such a test still reaches quarantine.
_MOST_UNFLUSHED, _FLUSHED_FIRST = 3, 8


@dataclass(frozen=True)
class Request:
    """What a pass is to run, and who is to hear of it."""

    options: Options
    context: launch.ExecContext
    stop: Stop
    listeners: Sequence[Listener]
    names: Sequence[bytes] = ()
    from_head: bool = False


@dataclass(frozen=True)
class ArmedSweep:
    """A pass that holds its lock and can trace, and has yet to read the store."""

    corpus: Corpus
    store: Writer
    run: Callable[[], SweepResult]


@contextmanager
def open_sweep(request: Request) -> Iterator[ArmedSweep]:
    """Check, lock and arm a pass. Call its `run` once, inside the block."""
    options = request.options
    corpus = _check(request)
    folder.prepare(options.state, options.owner)
    with ExitStack() as undo, ExitStack() as tracing:
        if not request.names:
            undo.enter_context(folder.pass_lock(options.state, options.owner))
        store = undo.enter_context(open_writer(options.state, options.owner))
        jobs = min(options.jobs, len(request.names or corpus.scripts))
        session = tracing.enter_context(
            open_session(launch.trace_settings(options), policy_for(options, corpus), jobs)
        )
        if options.contain:
            session.check_containment()

        def run() -> SweepResult:
            with tracing:
                result = _Driver(request, corpus, store, session.sources.name).run(session)
            for listener in request.listeners:
                listener.closed(result)
            return result

        yield ArmedSweep(corpus, store, run)


def _check(request: Request) -> Corpus:
    """Scan the corpus, and check in the order of the exit statuses: usage, the lock, the rest."""
    options = request.options
    launch.check_usage(options)
    folder.check_placement(options.state, options.watch)
    try:
        with open_reader(options.state) as store:
            folder.check_binding(options.state, options.binding, store.binding() if store else None)
            is_locked = not request.names and folder.lock_holder(options.state) is not None
            if is_locked:
                raise folder.lock_refusal(options.state, store.snapshot() if store else Snapshot())
        corpus = scan(options, request.context.environment)
    except Failure as failure:
        if type(failure) is Failure:
            launch.require_root("tracing")
        raise
    for name in request.names:
        corpus.check_name(name)
    launch.check_machine(options)
    corpus.require_some(options)
    config = os.fsdecode(options.config.path) if options.config else "none"
    log.info("%d tools, run as %s; config: %s", len(corpus.scripts), options.owner.name, config)
    for name in corpus.unreadable:
        log.warning("%s is not swept: %s", os.fsdecode(name), corpus.omitted[name])
    for name in sorted(options.tool.keys() - corpus.scripts.keys() - corpus.omitted.keys()):
        log.warning("the config has [tool.%s], but there is no such tool", os.fsdecode(name))
    return corpus


class _Driver:
    """The loop of one pass, for any number of jobs, and what it stores."""

    def __init__(self, request: Request, corpus: Corpus, store: Writer, backend: str) -> None:
        self._request, self._options = request, request.options
        self._corpus, self._store, self._backend = corpus, store, backend
        self._started, self._origin = time.time(), time.monotonic()
        self._runs: list[tuple[bytes, int | None]] = []
        # The runs since the files were last compared with the disk: each one's place in `_runs`,
        # and its tool's status before it.
        self._uncompared: list[tuple[int, ToolStatus]] = []
        self._without_findings: set[bytes] = set()  # among the tools that have been started
        self._unreported: deque[tuple[Future[None], Progress, list[Run]]] = deque()
        self._pass: Pass | None = None  # stays None for named tools, and with a budget of 0
        before = store.snapshot()
        self._first_lap, self._state = before.ledger.lap, self._open_schedule(before)
        if (lost := self._state.lost_cursor) is not None:
            log.warning(
                "cursor %s no longer in the corpus; going back to the head, "
                "past the tools that this turn has reached",
                os.fsdecode(lost),
            )
        if self._options.budget > 0:
            self._store_opening(before)

    def run(self, session: Session) -> SweepResult:
        try:
            with ThreadPoolExecutor(1) as flusher:
                return self._run(session, flusher)
        except Exception:
            # The store itself may be what failed, and the first error is the one to report.
            with suppress(Exception), self._store.transaction():
                self._save_pass(PassEnding.ERROR)
            raise

    def _run(self, session: Session, flusher: ThreadPoolExecutor) -> SweepResult:
        stop, listeners = self._request.stop, self._request.listeners
        for listener in listeners:
            listener.opened(self._progress(), self._store)
        finished: list[RunResult] = []
        heartbeat_at = 0.0
        while True:
            if stop.requested and not self._state.stopping:
                session.interrupt()
                self._state = structs.replace(self._state, stopping=True)
            now = self._now()
            step = next_step(self._state, now)
            start = step if isinstance(step, Start) else None
            if start:
                self._state = apply(self._state, Claimed(start, now))
            if finished or start or now.elapsed > heartbeat_at:
                self._advance(session, flusher, finished, start)
                pause = max(_HEARTBEAT_MIN_SECONDS, now.elapsed * _HEARTBEAT_SHARE)
                finished, heartbeat_at = [], now.elapsed + min(pause, _HEARTBEAT_MAX_SECONDS)
            if isinstance(step, Close):
                if self._uncompared:
                    doubts = session.sources.compare() or ()
                    with self._store.transaction():
                        self._apply_comparison(doubts)
                return self._with_depths(self._close(step.truncated), session)
            if not start:
                self._report(most=_MOST_UNFLUSHED)
                for listener in listeners:
                    listener.waiting(self._progress())
                finished = session.wait(may_compare_later=self._without_findings)
                for traced in finished:
                    self._apply_ending(traced.run)

    def _advance(
        self,
        session: Session,
        flusher: ThreadPoolExecutor,
        finished: Sequence[RunResult],
        start: Start | None,
    ) -> None:
        """Store the results and the claim, and start the claimed test as soon as is safe."""
        is_early = len(self._runs) + len(finished) < _FLUSHED_FIRST
        must_wait = is_early or any(each.writes_watched_files for each in self._request.listeners)
        if start and not must_wait and self._may_start_first(session, finished, start):
            try:
                self._start(session, start)
            finally:
                self._commit(finished, start, flusher)
            return
        self._commit(finished, start, flusher)
        if must_wait or not start:
            self._report(most=0)
        if start:
            self._start(session, start)

    def _may_start_first(
        self, session: Session, finished: Sequence[RunResult], start: Start
    ) -> bool:
        """Whether the commit is quick, changes no finding or other verdict, and costs no event."""
        are_routine = all(
            each.run.tool in self._without_findings and not (each.run.writes or each.compared)
            for each in finished
        )
        # No drain happens during a commit, and among the real files new folders need marks at once.
        return are_routine and session.is_at_rest and launch.is_contained(self._options, start.name)

    def _start(self, session: Session, start: Start) -> None:
        progress = self._progress()
        for listener in self._request.listeners:
            listener.starting(progress, start)
        script = self._corpus.scripts[start.name]
        session.start(launch.tool_job(self._options, self._request.context, script, start.limit))

    def _commit(
        self, finished: Sequence[RunResult], start: Start | None, flusher: ThreadPoolExecutor
    ) -> None:
        with self._store.transaction(is_flushed=False):
            runs = self._save_step(finished, start)
            # A clean run closes findings, which a later comparison could not take back.
            if start and not any(each.is_open for each in self._store.findings(start.name)):
                self._without_findings.add(start.name)
        self._unreported.append((flusher.submit(self._store.flush), self._progress(), runs))

    def _report(self, most: int) -> None:
        """Tell the listeners of the runs that are on disk, and wait while more commits are not."""
        while self._unreported and (len(self._unreported) > most or self._unreported[0][0].done()):
            flush, progress, runs = self._unreported.popleft()
            flush.result()
            for run in runs:
                for listener in self._request.listeners:
                    listener.finished(progress, run)

    def _now(self) -> Moment:
        return Moment(time.time(), time.monotonic() - self._origin)

    def _progress(self) -> Progress:
        return Progress(self._corpus, self._backend, self._state, self._now(), len(self._runs))

    def _open_schedule(self, before: Snapshot) -> PassState:
        request, options, tools = self._request, self._options, self._corpus.scripts.values()
        settings = PassSettings(
            options.budget, options.jobs, options.max_timeout, request.from_head
        )
        if not request.names:
            return open_pass(tools, before.ledger, before.records, settings, self._now())
        named = [self._corpus.scripts[name] for name in dict.fromkeys(request.names)]
        return open_named(named, before.ledger, before.records, settings)

    def _apply_ending(self, run: Run) -> None:
        now = self._now()
        if run.shortfall is Reason.INTERRUPTED:
            self._state = apply(self._state, Interrupted(run.tool, now))
        else:
            self._state = apply(self._state, Finished(run.tool, run.seconds, run.timed_out, now))

    def _close(self, is_truncated: bool) -> SweepResult:
        cut_by = PassEnding.SIGNAL if self._request.stop.signals else PassEnding.BUDGET
        ending = cut_by if is_truncated else PassEnding.FINISHED
        with self._store.transaction():
            self._save_pass(closed=True, truncated=is_truncated, ending=ending)
        budget = f"the budget of {self._options.budget:g}s"
        cause = ("a signal" if cut_by is PassEnding.SIGNAL else budget) if is_truncated else None
        return SweepResult(
            **vars(self._progress()),
            truncated_by=cause,
            first_lap=self._first_lap,
            packed_runs=(*self._runs,),
            started=self._started,
            findings=(*self._store.findings(),),
        )

    def _with_depths(self, result: SweepResult, session: Session) -> SweepResult:
        """Measure each fixed test, since the easiest fix is to make it do nothing."""
        stop, scripts = self._request.stop, self._corpus.scripts
        closed = result.finding_changes.closed
        fixed = {each.tool for each in closed if each.state is FindingState.FIXED}
        for name in sorted(fixed & scripts.keys()):
            from tracer.sweep.depth import measure  # loads the parsers, which most passes need not

            limit = max(run.limit for run in result.runs() if run.tool == name)
            job = launch.tool_job(self._options, self._request.context, scripts[name], limit)
            try:
                depth = not stop.requested and measure(
                    session, self._options, scripts[name], job, stop
                )
            except Failure as failure:
                log.warning("the fixed tests were not measured: %s", failure)
                break
            if depth:
                with self._store.transaction():
                    self._store.save_depth(depth)
                result = replace(result, depths=(*result.depths, depth))
        return result

    def _store_opening(self, before: Snapshot) -> None:
        store, state = self._store, self._state
        if not state.agenda.named:
            days = self._forecast_days([entry.sample for entry in before.passes])
            flagged = tuple(key for key in ("budget", "jobs") if key in self._options.flagged)
            self._pass = Pass(
                sample=PassSample(),
                pid=os.getpid(),
                backend=self._backend,
                forecast=days,
                flagged=flagged,
            )
        with store.transaction():
            store.save_fact("binding", self._options.binding)
            if self._pass:
                store.save_ledger(state.ledger)
                store.replace_records(state.records)
                present = {*self._corpus.scripts, *self._corpus.unreadable}
                store.save_findings(
                    close_for_removed_tools(
                        store.findings(), present, self._started, self._corpus.dry_runs
                    )
                )
                self._save_pass()
                store.prune(self._started)

    def _save_step(self, finished: Sequence[RunResult], start: Start | None) -> list[Run]:
        """Store results and the next claim. Returns the runs with their ids."""
        store, state = self._store, self._state
        names = [traced.run.tool for traced in finished]
        runs = [self._add(traced) for traced in finished]
        if self._pass:
            names += [start.name] if start else []
            store.save_ledger(state.ledger)
            self._save_pass(
                last=start.name if start and start.lane == "rotation" else self._pass.last,
                events_lost=self._pass.events_lost + sum(sum(r.lost.values()) for r in runs),
                blind_runs=self._pass.blind_runs + sum(r.shortfall in UNSEEN for r in runs),
            )
        for name in names:
            record = state.records[name]
            store.save_record(name, record if self._pass else self._beside_pass(name, record))
        return runs

    def _beside_pass(self, name: bytes, record: ToolRecord) -> ToolRecord:
        """A named run's record, with whatever a pass has stored for the tool since we read it."""
        stored = self._store.tool_record(name) or record
        is_claimed = stored.claimed and folder.lock_holder(self._options.state) is not None
        return structs.replace(
            record,
            claimed=is_claimed,
            late=is_claimed and stored.late,
            owed=stored.owed,
            lap=stored.lap,
            turn=stored.turn,
            tried_at=stored.tried_at if stored.digest == record.digest else record.tried_at,
        )

    def _add(self, traced: RunResult) -> Run:
        store = self._store
        if traced.compared is None:
            self._uncompared.append((len(self._runs), store.tool_status(traced.run.tool)))
        else:
            self._apply_comparison(traced.compared)
        run = record_run(store, traced.run, traced.fingerprints, self._options)
        self._runs.append((pack_run(run), run.id))
        if traced.changes:
            # An observer enters the changes that landed, and knows more of who else made them.
            is_alone = folder.lock_holder(self._options.state, folder.Lock.OBSERVER) is None
            add_entries(store, (each for each in traced.changes if is_alone or not each.landed))
        return run

    def _apply_comparison(self, doubts: tuple[Doubt, ...]) -> None:
        """A change that nobody reported may have been made by any run since the last comparison."""
        uncompared, self._uncompared = self._uncompared, []
        if not (doubts and uncompared):
            return
        for place, status in uncompared:
            run = unpack_run(*self._runs[place]).doubted(doubts)
            self._store.replace_run(run, status)
            self._runs[place] = (pack_run(run), run.id)
        log.warning(
            "%s may have changed unseen, so none of the last %s is clean",
            os.fsdecode(doubts[0].path),
            counted(len(uncompared), "run"),
        )

    def _save_pass(self, ending: PassEnding = PassEnding.KILLED, **changes: object) -> None:
        if self._pass is None:
            return
        state = self._state
        sample = sample_of(state, self._started, self._now().elapsed, ending)
        current = structs.replace(self._pass, sample=sample, first=state.opened_at_name, **changes)
        self._pass = self._store.save_pass(current)

    def _forecast_days(
        self, samples: list[PassSample]
    ) -> tuple[float | None, float | None, float | None] | None:
        """Days per lap. Stored with the pass, to be compared with how long the lap then takes."""
        if not samples:
            return None
        try:
            from scheduler.forecast import forecast  # loads numpy, which a pass can do without
        except Exception as error:
            log.warning("this pass stores no forecast: %s", as_failure(error) or repr(error))
            return None

        options, tools = self._options, self._corpus.scripts.values()
        costs = tool_costs(tools, self._state.records, samples, options.max_timeout)
        days = forecast(
            costs, samples, self._started, options.budget, options.cadence, options.jobs
        ).days_per_lap
        return None if days.p50 is None else (days.p10, days.p50, days.p90)

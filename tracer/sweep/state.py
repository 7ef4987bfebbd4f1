"""What a pass's listeners are given, and the exit status that its runs add up to."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from scheduler.state import Moment, PassState
from scheduler.steps import Start
from tracer.config.options import Options
from tracer.corpus.scan import Corpus, unaccepted_paths
from tracer.errors import Status
from tracer.findings import FindingChanges, finding_changes
from tracer.results import Depth, Reason, Run, Verdict
from tracer.store.entries import Finding, unpack_run
from tracer.store.writer import Writer

UNSEEN = (Reason.BLIND, Reason.EVENTS_LOST)


@dataclass(frozen=True)
class Progress:
    """A snapshot of a pass."""

    corpus: Corpus
    backend: str
    state: PassState
    now: Moment
    finished: int  # runs that have ended, interrupted ones included

    @property
    def quarantined(self) -> list[bytes]:
        records = self.state.records
        return [n for n in self.corpus.scripts if n in records and records[n].quarantined]


@dataclass(frozen=True)
class SweepResult(Progress):
    """A pass that has closed."""

    truncated_by: str | None
    first_lap: int  # the lap that was open when it began
    # With their ids. Packed, since thousands of runs each list the same outside writers.
    packed_runs: tuple[tuple[bytes, int | None], ...]
    started: float
    findings: tuple[Finding, ...]  # all in the store, as the pass left them
    depths: tuple[Depth, ...] = ()  # of the tools whose findings it closed as fixed

    def runs(self) -> Iterator[Run]:
        return (unpack_run(packed, number) for packed, number in self.packed_runs)

    @cached_property
    def finding_changes(self) -> FindingChanges:
        """What this pass opened and closed, leaving out what an observer did meanwhile."""
        # A finding takes its times from the run, or from the pass if its tool has gone.
        times = {self.started, *(run.started for run in self.runs())}
        return finding_changes(self.findings, times.__contains__)


class Listener:
    """Gets each step of a pass. A result comes only once it is on disk."""

    # If set, it hears of a result before the next test starts, which would see it write.
    writes_watched_files = False

    def opened(self, sweep: Progress, store: Writer) -> None: ...
    def starting(self, sweep: Progress, start: Start) -> None: ...
    def waiting(self, sweep: Progress) -> None: ...
    def finished(self, sweep: Progress, run: Run) -> None: ...
    def closed(self, sweep: SweepResult) -> None: ...


def exit_status(runs: Iterable[Run], is_truncated: bool, options: Options) -> Status:
    if is_truncated:
        return Status.TRUNCATED
    any_judged = any_unacceptable = False
    for run in runs:
        if unaccepted_paths(options, run):
            return Status.FORGERY
        is_judged = run.verdict is not Verdict.INCONCLUSIVE
        any_judged |= is_judged
        any_unacceptable |= run.shortfall in UNSEEN or (options.strict and not is_judged)
    return Status.OK if any_judged and not any_unacceptable else Status.CANNOT

"""The state of a corpus, read from the store: the model that the other views are made from."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from scheduler.capacity import ToolCost, tool_costs
from scheduler.opening import open_pass
from scheduler.passes import PassSample, have_stopped, real_spacing, real_window
from scheduler.state import Ledger, Moment, PassSettings, ToolRecord
from scheduler.steps import swept_in_lap
from tracer.config.options import Options
from tracer.corpus.scan import Corpus
from tracer.ledger.liveness import Freshness, Liveness
from tracer.results import Run
from tracer.store.entries import Snapshot, ToolStatus
from tracer.store.folder import Lock, lock_holder
from tracer.text import command_line, pasteable_words
from tracer.views.activity import Lap, ObserverView, PassView, lap_view, observer_view, pass_view
from tracer.views.commands import Commands
from tracer.views.coverage import Coverage, ToolRow, coverage_of
from tracer.views.findings import FindingView, finding_view
from tracer.views.protection import UnprotectedCaller, unprotected_callers

_STALE_AFTER_CADENCES = 14


@dataclass(frozen=True)
class Overview:
    """The tools, passes and findings as of one moment. Making it loads no run."""

    now: float
    host: str
    options: Options
    corpus: Corpus
    ledger: Ledger
    lap: Lap
    tools: list[ToolRow]  # in byte order
    stale_after: float
    by_coverage: dict[Coverage, list[bytes]]
    edited: list[bytes]  # since their verdict, or since their last run if they have none
    never_swept: list[bytes]
    quarantined: list[bytes]
    hollow: list[bytes]
    passes: list[PassView]  # oldest first, the running one included
    findings: list[FindingView]
    observer: ObserverView | None  # None if there has never been one
    unprotected: list[UnprotectedCaller]
    files: Sequence[Liveness] = ()  # those that tools declare with a TTL
    load_run: Callable[[int], Run | None] = lambda _: None
    # By run. Thousands of findings can share one, and it is then large.
    _explain_commands: dict[int, tuple[bytes, ...]] = field(default_factory=dict, init=False)

    @cached_property
    def commands(self) -> Commands:
        return Commands(self.options, self.corpus, self.load_run)

    @property
    def have_passes_stopped(self) -> bool:
        is_running = self.passes and not self.passes[-1].ending
        samples = [each.stored.sample for each in self.passes]
        return not is_running and have_stopped(samples, self.now, self.options.cadence)

    @property
    def open_findings(self) -> list[FindingView]:
        return self.findings_in("open")

    def findings_in(self, *groups: str) -> list[FindingView]:
        """The findings of those groups, the most telling files first."""
        found = [finding for finding in self.findings if finding.group in groups]
        return sorted(
            found, key=lambda finding: (finding.stored.rule.rank, finding.tool, finding.path)
        )

    @property
    def forged_files(self) -> list[Liveness]:
        return [file for file in self.files if file.state is Freshness.FORGED]

    def last_run(self, row: ToolRow) -> Run | None:
        return None if row.status.run is None else self.load_run(row.status.run)

    def explain_command(self, tool: bytes, number: int | None) -> str:
        """For JSON: the `explain` command with all of that run's flags, or with none."""
        if number is not None and number not in self._explain_commands:
            run = self.load_run(number)
            self._explain_commands[number] = run.explain_command if run else ()
        by_name = (b"sudo", b"meshtrace", b"explain", *[b"--"] * tool.startswith(b"-"), tool)
        words = (number is not None and self._explain_commands[number]) or by_name
        return command_line(pasteable_words(words))


def build_overview(options: Options, corpus: Corpus, snapshot: Snapshot, now: float) -> Overview:
    passes = [pass_view(entry) for entry in snapshot.passes[:-1]]
    passes += [pass_view(last, lock_holder(options.state)) for last in snapshot.passes[-1:]]
    ledger, records, observer = snapshot.ledger, snapshot.records, None
    if snapshot.observer:
        observer = observer_view(snapshot.observer, lock_holder(options.state, Lock.OBSERVER), now)
    if not passes or passes[-1].ending:
        # Counts the claims of a killed pass as interruptions, as the next pass will.
        opened = open_pass(
            corpus.scripts.values(), ledger, records, PassSettings(0), Moment(now, 0.0)
        )
        records = dict(opened.records)
    stale_after = options.stale_after or _STALE_AFTER_CADENCES * options.cadence
    rows, edited = [], []
    for name, script in corpus.scripts.items():
        record, status = records.get(name, ToolRecord()), snapshot.statuses.get(name, ToolStatus())
        coverage = coverage_of(script.digest, record, status, now - stale_after)
        depth = snapshot.depths.get(name)
        depth = depth if depth and depth.digest == script.digest else None
        rows.append(ToolRow(name, record, status, swept_in_lap(ledger, record), coverage, depth))
        is_new_code = status.digest not in (None, script.digest)
        if coverage is Coverage.CHANGED or (coverage is Coverage.NEVER_JUDGED and is_new_code):
            edited.append(name)
    return Overview(
        now=now,
        host=os.uname().nodename,
        options=options,
        corpus=corpus,
        ledger=ledger,
        lap=lap_view(ledger, rows, passes),
        tools=rows,
        stale_after=stale_after,
        by_coverage={each: [row.name for row in rows if row.coverage is each] for each in Coverage},
        edited=edited,
        never_swept=[row.name for row in rows if row.record.swept_at is None],
        quarantined=[row.name for row in rows if row.record.quarantined],
        hollow=[row.name for row in rows if row.depth and row.depth.hollow],
        passes=passes,
        findings=[finding_view(finding, options) for finding in snapshot.findings],
        observer=observer,
        unprotected=unprotected_callers(snapshot.statuses, options, now),
    )


class Workload(NamedTuple):
    """What the tools cost, and what passes are given to run them."""

    costs: dict[bytes, ToolCost | None]
    samples: list[PassSample]  # without the running pass, which would read as a short one
    budget: float
    window: float  # the time that they really get
    spacing: float  # the time that really lies between them
    jobs: int


def workload_of(overview: Overview) -> Workload:
    options, passes = overview.options, overview.passes
    samples = [each.stored.sample for each in passes if each.ending]
    given = {"budget": options.budget, "jobs": 1}
    if passes:
        given = {key: getattr(passes[-1].stored.sample, key) for key in given}
    # An edit to the config counts at once, unless passes override it with a flag.
    flagged = passes[-1].stored.flagged if passes else ()
    given |= {key: options.filed[key] for key in given.keys() & options.filed.keys() - {*flagged}}
    records = {row.name: row.record for row in overview.tools}
    costs = tool_costs(overview.corpus.scripts.values(), records, samples, options.max_timeout)
    budget, spacing = given["budget"], real_spacing(samples, options.cadence)
    window = real_window(samples, budget)
    return Workload(costs, samples, budget, window, spacing, int(given["jobs"]))

"""The state of a corpus, read from the store: the model behind status, the metrics and the page."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import median_high
from typing import Literal, NamedTuple

from scheduler.capacity import ToolCost, tool_costs
from scheduler.opening import open_pass
from scheduler.passes import PassSample, recent_passes
from scheduler.state import Ledger, Moment, PassSettings, ToolRecord
from scheduler.steps import swept_in_lap
from tracer.config.options import Options
from tracer.corpus.scan import Corpus, acceptance
from tracer.ledger.liveness import Freshness, Liveness
from tracer.report.coverage import BlindSpot, Coverage, ToolRow, blind_spots, coverage_of
from tracer.results import Reason, Run
from tracer.store.entries import Finding, Gap, GapCause, Pass, Snapshot, ToolStatus
from tracer.store.folder import Lock, lock_holder
from tracer.text import command_line, plain, timestamp

log = logging.getLogger(__name__)

_SAME_OPENINGS = 3
_LATE_AFTER_CADENCES = 1.5
_STALLED_AFTER_SECONDS = 120
_STALE_AFTER_CADENCES = 14

RunLoader = Callable[[int], Run | None]


class ObserverView(NamedTuple):
    """The observer's state, from its stored record and its lock."""

    state: Literal["observing", "blind", "stalled", "stopped", "killed"]
    pid: int
    since: float
    heartbeat: float
    expected: bool
    gaps: tuple[Gap, ...]  # oldest first

    @property
    def is_running(self) -> bool:
        return self.state not in ("stopped", "killed")


def _observer_view(options: Options, snapshot: Snapshot, now: float) -> ObserverView | None:
    if (record := snapshot.observer) is None:
        return None
    facts = record.pid, record.since, record.heartbeat, record.expected
    if record.stopped or lock_holder(options.state, Lock.OBSERVER) != record.pid:
        return ObserverView("stopped" if record.stopped else "killed", *facts, record.ended().gaps)
    if now - record.heartbeat > _STALLED_AFTER_SECONDS:
        return ObserverView("stalled", *facts, record.gaps)
    is_blind = record.has_open_gap(GapCause.BLIND)
    return ObserverView("blind" if is_blind else "observing", *facts, record.gaps)


def _stale_after(options: Options) -> float:
    return options.stale_after or _STALE_AFTER_CADENCES * options.cadence


@dataclass(frozen=True)
class Overview:
    """The tools, passes and findings as of one moment. Reports count nothing on their own."""

    now: float
    host: str
    options: Options
    corpus: Corpus
    ledger: Ledger
    tools: list[ToolRow]  # in byte order
    passes: list[Pass]  # oldest first, the running one included
    running: Pass | None
    findings: list[Finding]  # open and closed
    observer: ObserverView | None = None  # None if there has never been one
    files: Sequence[Liveness] = ()  # those that tools declare with a TTL
    load_run: RunLoader = lambda _: None
    # By run. Thousands of findings can share one, and it is then large.
    _explain_commands: dict[int, tuple[bytes, ...]] = field(default_factory=dict, init=False)

    @property
    def forged_files(self) -> list[Liveness]:
        return [file for file in self.files if file.state is Freshness.FORGED]

    @property
    def budget(self) -> float:
        """The config's, else what passes are usually given. One pass's flag does not count."""
        recent = [sample.budget for sample in recent_passes([each.sample for each in self.passes])]
        is_set = "budget" in self.options.filed
        return self.options.budget if is_set or not recent else median_high(recent)

    @property
    def jobs(self) -> int:
        """The config's, else the last pass's."""
        last = self.passes[-1].sample.jobs if self.passes else 1
        return int(self.options.filed.get("jobs", last))

    @property
    def costs(self) -> dict[bytes, ToolCost | None]:
        records, tools = {row.name: row.record for row in self.tools}, self.corpus.scripts.values()
        return tool_costs(tools, records, self.samples, self.options.max_timeout)

    @property
    def samples(self) -> list[PassSample]:
        """Without the running pass, which would read as a short one."""
        return [entry.sample for entry in self.passes if entry is not self.running]

    @property
    def in_lap(self) -> int:
        return sum(row.in_lap for row in self.tools)

    @property
    def is_lap_under_way(self) -> bool:
        """False after a pass that reached every tool: the lap's count is then only a remainder."""
        finished = [entry for entry in self.passes if entry is not self.running]
        if finished and finished[-1].sample.wrapped:
            return False
        return bool(self.in_lap) or self.ledger.lap_closed is None

    @property
    def stale_after(self) -> float:
        return _stale_after(self.options)

    def names_with(self, coverage: Coverage) -> list[bytes]:
        return [row.name for row in self.tools if row.coverage is coverage]

    @cached_property
    def coverage_counts(self) -> dict[Coverage, int]:
        return {coverage: len(self.names_with(coverage)) for coverage in Coverage}

    @property
    def covered(self) -> int:
        return self.coverage_counts[Coverage.COVERED]

    @property
    def blind_spots(self) -> list[BlindSpot]:
        return blind_spots(self.tools)

    @property
    def edited(self) -> list[bytes]:
        """The tools that changed since their verdict, or since their last run if they have none."""
        return [
            row.name
            for row in self.tools
            if row.coverage is Coverage.CHANGED
            or (
                row.coverage is Coverage.NEVER_JUDGED
                and row.status.digest not in (None, self.corpus.scripts[row.name].digest)
            )
        ]

    @property
    def contained_tools(self) -> list[bytes]:
        """Those whose last sweep was contained."""
        return [row.name for row in self.tools if row.status.contained]

    @property
    def uncontained_tools(self) -> list[bytes]:
        swept = (row for row in self.tools if row.record.swept_at is not None)
        return [row.name for row in swept if not row.status.contained]

    def last_run(self, row: ToolRow) -> Run | None:
        return None if row.status.run is None else self.load_run(row.status.run)

    def explain_tool(self, name: bytes) -> str:
        """The `explain` command for a tool, with the options of its last run."""
        return self._explain(name, next((r.status.run for r in self.tools if r.name == name), None))

    def explain_finding(self, finding: Finding) -> str:
        """The `explain` command that repeats the run which last made the write."""
        return self._explain(finding.tool, finding.run)

    def explain_timeout(self, row: ToolRow) -> str | None:
        """None unless the tool's last run was inconclusive for a timeout."""
        is_timeout = row.status.reason is Reason.TIMEOUT
        return self._explain(row.name, row.status.run) if is_timeout else None

    def _explain(self, tool: bytes, number: int | None) -> str:
        if number is not None and number not in self._explain_commands:
            run = self.load_run(number)
            self._explain_commands[number] = run.explain_command if run else ()
        by_name = (b"sudo", b"meshtrace", b"explain", *[b"--"] * tool.startswith(b"-"), tool)
        return command_line((number is not None and self._explain_commands[number]) or by_name)

    @property
    def never_swept(self) -> list[bytes]:
        return [row.name for row in self.tools if row.record.swept_at is None]

    @property
    def quarantined(self) -> list[bytes]:
        return [row.name for row in self.tools if row.record.quarantined]

    @property
    def running_tools(self) -> list[bytes]:
        return [row.name for row in self.tools if row.record.claimed]

    @property
    def stalest(self) -> list[ToolRow]:
        """By last conclusive verdict, those without one first."""
        return sorted(self.tools, key=lambda row: row.status.conclusive_at or 0.0)

    @cached_property
    def unclosed_findings(self) -> list[Finding]:
        """The open and the accepted ones, the most telling files first."""
        found = [finding for finding in self.findings if finding.is_open]
        return sorted(found, key=lambda finding: (finding.rule.rank, finding.tool, finding.path))

    @cached_property
    def open_findings(self) -> list[Finding]:
        """Those that need action. No report counts an accepted finding as open."""
        return [finding for finding in self.unclosed_findings if not self.accepted(finding)]

    @cached_property
    def accepted_findings(self) -> list[Finding]:
        return [finding for finding in self.unclosed_findings if self.accepted(finding)]

    @cached_property
    def closed_findings(self) -> list[Finding]:
        """The latest first."""
        closed = [finding for finding in self.findings if not finding.is_open]
        return sorted(closed, key=lambda finding: -(finding.closed_at or 0.0))

    @property
    def finding_counts(self) -> dict[str, int]:
        return {
            "open": len(self.open_findings),
            "accepted": len(self.accepted_findings),
            "closed": len(self.closed_findings),
        }

    def accepted(self, finding: Finding) -> str | None:
        return acceptance(self.options, finding.tool, finding.path)

    @property
    def warnings(self) -> list[str]:
        found = [
            f"{plain(name)} is not swept: {self.corpus.omitted[name]}"
            for name in self.corpus.unreadable
        ]
        if self.observer and self.observer.expected and self.observer.state != "observing":
            found.append(
                f"the observer is {self.observer.state}, so other programs' dry runs go unjudged; "
                "see `systemctl status meshtrace-observe`"
            )
        if not self.passes:
            return [*found, "no pass has run yet; start one with `sudo meshtrace sweep`"]
        last, recent = self.passes[-1], self.passes[-_SAME_OPENINGS:]
        silence = self.now - last.sample.started
        if not self.running and silence > _LATE_AFTER_CADENCES * self.options.cadence:
            found.append(
                f"passes have stopped coming: the last began at {timestamp(last.sample.started)}; "
                "check the timer or cron entry"
            )
        openings = {entry.first for entry in recent}
        is_cut = not any(entry.sample.wrapped for entry in recent)
        if len(recent) == _SAME_OPENINGS and len(openings) == 1 and last.first and is_cut:
            found.append(
                f"the last {_SAME_OPENINGS} passes all opened at the same name, "
                f"{plain(last.first)}, and none covered the corpus; the rotation is not advancing"
            )
        if last.backend == "fanotify":
            found.append("the last pass used the fanotify backend; see `sudo meshtrace doctor`")
        return found


def build_overview(options: Options, corpus: Corpus, snapshot: Snapshot, now: float) -> Overview:
    last = snapshot.passes[-1] if snapshot.passes else None
    running = last if last and not last.closed and lock_holder(options.state) == last.pid else None
    ledger, records = snapshot.ledger, snapshot.records
    if not running:
        # Counts the claims of a killed pass as interruptions, as the next pass will.
        opened = open_pass(
            corpus.scripts.values(), ledger, records, PassSettings(0), Moment(now, 0.0)
        )
        records = dict(opened.records)
    rows, oldest = [], now - _stale_after(options)
    for name, script in corpus.scripts.items():
        record, status = records.get(name, ToolRecord()), snapshot.statuses.get(name, ToolStatus())
        coverage = coverage_of(script.digest, record, status, oldest)
        rows.append(ToolRow(name, record, status, swept_in_lap(ledger, record), coverage))
    host = os.uname().nodename
    return Overview(
        now,
        host,
        options,
        corpus,
        ledger,
        rows,
        snapshot.passes,
        running,
        snapshot.findings,
        _observer_view(options, snapshot, now),
    )

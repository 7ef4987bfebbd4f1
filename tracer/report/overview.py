"""The state of a corpus: the model behind status, the metrics and the page."""

import os
from collections import Counter
from dataclasses import dataclass
from statistics import median_high
from typing import NamedTuple

from scheduler.core import open_pass
from scheduler.families import family
from scheduler.history import DAY, PassSample
from scheduler.laps import swept_in_lap
from scheduler.state import Ledger, Moment, Record, Settings
from tracer.config.options import Options
from tracer.corpus.rules import acceptance
from tracer.corpus.scan import Corpus
from tracer.store.entries import Finding, Pass, Snapshot, ToolStatus
from tracer.store.lock import lock_holder
from tracer.text import plain, span

_SAME_OPENINGS = 3
_LATE_AFTER_CADENCES = 1.5
_USUAL_OF_LAST = 14


class ToolRow(NamedTuple):
    name: bytes
    record: Record
    standing: ToolStatus
    in_lap: bool


class BlindSpot(NamedTuple):
    family: bytes
    swept: int
    tools: int


@dataclass(frozen=True)
class Overview:
    now: float
    host: str
    options: Options
    corpus: Corpus
    ledger: Ledger
    tools: list[ToolRow]  # in byte order
    passes: list[Pass]  # oldest first, the running one included
    running: Pass | None
    findings: list[Finding]  # open and closed

    @property
    def cadence(self) -> float:
        return float(self.options.given.cadence or DAY)

    @property
    def budget(self) -> float:
        """The config's, else what passes are usually given."""
        recent = [entry.sample.budget for entry in self.passes[-_USUAL_OF_LAST:]]
        is_set = self.options.given.budget is not None
        return self.options.budget if is_set or not recent else median_high(recent)

    @property
    def samples(self) -> list[PassSample]:
        """Without the running pass, which would read as a short one."""
        return [entry.sample for entry in self.passes if entry is not self.running]

    @property
    def in_lap(self) -> int:
        return sum(row.in_lap for row in self.tools)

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
        return sorted(self.tools, key=lambda row: row.standing.conclusive_at or 0.0)

    @property
    def open_findings(self) -> list[Finding]:
        found = [finding for finding in self.findings if finding.is_open]
        return sorted(found, key=lambda finding: (finding.rule.rank, finding.tool, finding.path))

    def accepted(self, finding: Finding) -> str | None:
        return acceptance(self.options, finding.tool, finding.path)

    @property
    def blind_spots(self) -> list[BlindSpot]:
        """Families that the lap lacks tools of, the least covered first."""
        # A lap that has only just opened lacks everything, and the one before it says more.
        lap = self.ledger.lap - (not self.in_lap and self.ledger.lap_closed is not None)
        sizes = Counter(family(row.name) for row in self.tools)
        swept = Counter(family(row.name) for row in self.tools if row.record.lap == lap)
        spots = [BlindSpot(name, swept[name], n) for name, n in sizes.items() if swept[name] < n]
        return sorted(spots, key=lambda spot: (spot.swept / spot.tools, -spot.tools, spot.family))

    @property
    def warnings(self) -> list[str]:
        found = [
            f"{plain(name)} is not swept: {self.corpus.omitted[name]}"
            for name in self.corpus.unreadable
        ]
        if not self.passes:
            return [*found, "no pass has run yet; start one with `sudo meshtrace sweep`"]
        last, recent = self.passes[-1], self.passes[-_SAME_OPENINGS:]
        silence = self.now - last.sample.started
        if not self.running and silence > _LATE_AFTER_CADENCES * self.cadence:
            found.append(
                f"passes have stopped coming: the last began {span(silence)} ago; "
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
            found.append("the last pass used the fanotify backend; see `meshtrace doctor`")
        return found


def build_overview(options: Options, corpus: Corpus, snapshot: Snapshot, now: float) -> Overview:
    last = snapshot.passes[-1] if snapshot.passes else None
    running = last if last and not last.closed and lock_holder(options.state) == last.pid else None
    ledger, records = snapshot.ledger, snapshot.records
    if not running:
        # Counts the claims of a killed pass as interruptions, as the next pass will.
        opened = open_pass(corpus.tools(), ledger, records, Settings(0), Moment(now, 0.0))
        records = dict(opened.records)
    rows = []
    for name in corpus.scripts:
        record, standing = records.get(name, Record()), snapshot.standings.get(name, ToolStatus())
        rows.append(ToolRow(name, record, standing, swept_in_lap(ledger, record)))
    host = os.uname().nodename
    return Overview(
        now, host, options, corpus, ledger, rows, snapshot.passes, running, snapshot.findings
    )

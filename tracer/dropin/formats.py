"""The old sweep's rows, summary, JSON and tape lines, which other tools parse."""

import time
from collections.abc import Iterator
from typing import NamedTuple

from scheduler.laps import swept_in_lap
from scheduler.state import Ledger
from tracer.report.overview import Overview
from tracer.report.sweep_text import cut_words
from tracer.report.words import window_words
from tracer.results import Run
from tracer.sweep.state import Sweep
from tracer.text import decoded, plain, timestamp


class Row(NamedTuple):
    verdict: str
    tool: bytes
    log: bytes
    writer: bytes

    def line(self) -> str:
        return f"  {self.verdict} {plain(self.tool)} {plain(self.log)} {plain(self.writer)}"


def forgery_rows(run: Run) -> Iterator[Row]:
    for path, write in run.forged().items():
        yield Row("forgery", run.tool, path, b"self:" + run.processes[write.process].comm)


def _rows_of(run: Run) -> Iterator[Row]:
    yield from forgery_rows(run)
    for path in {write.path for write in run.writes} - run.forged().keys():
        yield Row("exempt", run.tool, path, b"-")
    if run.reason:
        yield Row("inconclusive", run.tool, b"-", run.reason.encode())


class Closing:
    """A closed pass in the old sweep's terms."""

    def __init__(self, sweep: Sweep) -> None:
        state, self._sweep, self._now = sweep.state, sweep, time.time()
        self._rows = sorted(row for run in sweep.tally.runs() for row in _rows_of(run))
        self._forged = sum(row.verdict == "forgery" for row in self._rows)
        self._exempt = sum(row.verdict == "exempt" for row in self._rows)
        self._tools = len(sweep.corpus.scripts)
        records = (state.records.get(name) for name in sweep.corpus.scripts)
        self._in_lap = sum(swept_in_lap(state.ledger, record) for record in records if record)
        self._wrap = _wrap_words(state.ledger, self._now)
        self._window = window_words(state.swept, self._tools, state.opened_at_name, state.wrapped)
        self._union = f"union={self._in_lap}/{self._tools} {self._wrap}"

    def lines(self) -> Iterator[str]:
        yield from (row.line() for row in self._rows)
        yield (
            f"test-forgery: {self._forged} forged, 0 unattributable (cron noise), "
            f"0 single-pass discarded, {self._exempt} exempt dry-run sinks — {self._window} "
            f"in {self._sweep.seconds:.0f}s {self._union}{cut_words(self._sweep)}"
        )

    def tape_line(self) -> str:
        sweep = self._sweep
        return (
            f"{timestamp(self._now)} sweep forged={self._forged} unattributable=0 noise=0 "
            f"exempt={self._exempt} attrib={sweep.backend} {self._window} dur={sweep.seconds:.0f}s "
            f"truncated={int(bool(sweep.truncated))} {self._union}"
        )

    def document(self) -> dict[str, object]:
        state = self._sweep.state
        return {
            "ts": timestamp(self._now),
            "forgery": self._forged,
            "unattributable": 0,
            "misattributed": 0,
            "noise_discarded": 0,
            "exempt": self._exempt,
            "swept": state.swept,
            "tools": self._tools,
            "from": decoded(state.opened_at_name or b"head"),
            "wrapped": int(state.wrapped),
            "truncated": int(bool(self._sweep.truncated)),
            "union_swept": self._in_lap,
            "union_wrap": self._wrap,
            "backend": self._sweep.backend,
            "rows": [
                {
                    "verdict": verdict,
                    "tool": decoded(tool),
                    "log": decoded(log),
                    "writer": decoded(by),
                }
                for verdict, tool, log, by in self._rows
            ],
        }


def coverage_lines(view: Overview) -> Iterator[str]:
    yield from (f"{plain(row.name)} {'swept' if row.in_lap else 'na'}" for row in view.tools)
    yield f"union={view.in_lap}/{len(view.tools)} {_wrap_words(view.ledger, view.now)}"


def _wrap_words(ledger: Ledger, now: float) -> str:
    if (closed := ledger.lap_closed) is not None:
        return f"wrap={max(0, int(now - closed))}s-ago({timestamp(closed)})"
    if (opened := ledger.lap_opened) is not None:
        return f"wrap=never(open {max(0, int(now - opened))}s, since {timestamp(opened)})"
    return "wrap=never(no lap recorded yet)"

"""The findings that the page lists, by cause, and the dump of each run behind them, once."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from tracer.findings.causes import by_cause
from tracer.report.dump_text import dump_lines
from tracer.report.overview import Overview
from tracer.report.words import chain_words, deed_words
from tracer.results import Run
from tracer.store.entries import Finding

RunBehind = Callable[[int], Run | None]

_MOST_FINDINGS = 2000
_MOST_DUMPS = 1000
_STATES = ("open", "accepted", "closed")
_STYLING = re.compile(r"\x1b\[[0-9;]*m")


class Row(NamedTuple):
    finding: Finding
    state: str
    reason: str | None  # for accepting it


class Group(NamedTuple):
    author: bytes
    callers: int
    rows: list[Row]


class Dump(NamedTuple):
    lines: list[str]
    deeds: dict[bytes, str]  # by path, since a long dump leaves some writes out


class Listing(NamedTuple):
    counts: dict[str, int]  # of all findings, listed or not
    listed: int
    groups: list[Group]
    dumps: dict[int, Dump | None]  # None: no longer stored. Absent: over the cap.
    runs: int


def list_findings(view: Overview, run_behind: RunBehind) -> Listing:
    closed = [finding for finding in view.findings if not finding.is_open]
    closed.sort(key=lambda finding: -(finding.closed_at or 0.0))
    rows = [_row(view, finding) for finding in (*view.open_findings, *closed)]
    counts = Counter(row.state for row in rows)
    listed = _in_turns(rows)[:_MOST_FINDINGS]
    paths: dict[int, list[bytes]] = {}
    for row in listed:
        paths.setdefault(row.finding.run, []).append(row.finding.path)
    dumps = {n: _dump(view, run_behind(n), paths[n]) for n in list(paths)[:_MOST_DUMPS]}
    return Listing(
        {state: counts[state] for state in _STATES}, len(listed), _groups(listed), dumps, len(paths)
    )


def _row(view: Overview, finding: Finding) -> Row:
    if not finding.is_open:
        return Row(finding, "closed", None)
    reason = view.accepted(finding)
    return Row(finding, "accepted" if reason else "open", reason)


def _in_turns(rows: Iterable[Row]) -> list[Row]:
    """By state, and within it a finding of each tool in turn, so that none crowds out the rest."""
    seen: Counter[tuple[str, bytes]] = Counter()

    def turn(row: Row) -> tuple[int, int]:
        seen[row.state, row.finding.tool] += 1
        return _STATES.index(row.state), seen[row.state, row.finding.tool]

    return [row for _, row in sorted(((turn(row), row) for row in rows), key=lambda pair: pair[0])]


def _groups(rows: list[Row]) -> list[Group]:
    by_key = {(row.finding.tool, row.finding.path): row for row in rows}
    return [
        Group(cause.author, len(cause.callers), [by_key[f.tool, f.path] for f in cause.findings])
        for cause in by_cause(row.finding for row in rows)
    ]


def _dump(view: Overview, run: Run | None, paths: list[bytes]) -> Dump | None:
    if run is None:
        return None
    forged = run.forged()
    deeds = {
        path: f"{chain_words(run, write)}: {deed_words(write.op, write.size)}"
        for path in paths
        if (write := forged.get(path))
    }
    return Dump([_STYLING.sub("", line) for line in dump_lines(run, view.options)], deeds)

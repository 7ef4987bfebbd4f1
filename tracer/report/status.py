"""`status` as text and as JSON."""

from collections import Counter
from collections.abc import Iterator, Sequence

from scheduler.passes import PassEnding
from tracer.findings import finding_changes
from tracer.report.concerns import FINDINGS, FORGED_FILES, QUARANTINED, concerns, tool_reason
from tracer.report.coverage import Coverage, ToolRow
from tracer.report.findings import finding_document, finding_row
from tracer.report.liveness import liveness_row
from tracer.report.overview import ObserverView, Overview
from tracer.report.sweeps import ENDING_WORDS, window_words
from tracer.report.terminal import (
    Document,
    bad,
    clipped,
    columns,
    doubtful,
    faint,
    good,
    heading,
    section,
)
from tracer.results import Category
from tracer.store.entries import Gap, Pass, VerdictChange
from tracer.text import counted, plain, span, time_of, timestamp

# How much of each list is shown without --all.
_ROWS, _FINDINGS, _FEW, _NAMES = 10, 100, 5, 12
_EXEMPT_BY_NAME = (Category.CONFIG, Category.SINK, Category.SCRATCH)

Rows = Sequence[Sequence[str]]


def status_lines(view: Overview, in_full: bool = False) -> Iterator[str]:
    """What needs action comes first, then the passes, then the lists that are for reference."""

    def listed(title: str, rows: Rows, most: int) -> Iterator[str]:
        return section(title, rows, len(rows) if in_full else most, flag="--all")

    yield heading(f"{counted(len(view.tools), 'tool')} in {plain(view.options.tools)}")
    found = concerns(view)
    if not view.open_findings:
        # With no verdict, the absence of findings is no good news.
        yield good("No open findings") if view.covered else "No open findings"
    for warning in view.warnings:
        yield doubtful(f"Warning: {warning}")
    for concern in found:
        paint, rows = bad if concern.is_proven else doubtful, _rows_of(view, concern.kind)
        most = len(rows) if in_full else _FINDINGS if concern.kind == FINDINGS else _ROWS
        yield from ["", f"{paint(concern.headline)}. {faint(concern.advice)}"]
        yield from clipped(list(columns(rows)), most, flag="--all")
        if concern.kind == FINDINGS:
            commands = dict.fromkeys(map(view.explain_finding, view.open_findings[:most]))
            yield faint("  To see the line that wrote:")
            yield from (faint(f"    {command}") for command in commands)
    timeouts = [(command,) for command in map(view.explain_timeout, view.tools) if command]
    title = f"{counted(len(timeouts), 'test')} timed out when last run. To see where it waits:"
    yield from listed(title, timeouts, _ROWS)
    yield ""
    yield from columns(list(_facts(view, in_full)), indent="")
    accepted = [finding_row(finding, view.options) for finding in view.accepted_findings]
    yield from listed(counted(len(accepted), "accepted finding"), accepted, _ROWS)
    closed = [finding_row(finding, view.options) for finding in view.closed_findings]
    yield from listed("Lately closed", closed, _FEW)
    spots = [(f"{plain(s.family)}: {s.covered:,} of {s.tools:,}",) for s in view.blind_spots]
    yield from listed("Blind spots: families that are not fully covered", spots, _ROWS)
    covered = [_verdict_row(view, row) for row in view.stalest if row.coverage is Coverage.COVERED]
    yield from listed("Covered, the oldest verdict first", covered, _FEW)
    if in_full:
        exempt = [(plain(tool), plain(path), rule) for tool, path, rule in _exempt_by_name(view)]
        yield from listed("Exempt by name, in each tool's last run", exempt, 0)


def _rows_of(view: Overview, kind: str) -> Rows:
    if kind == FINDINGS:
        return [finding_row(finding, view.options) for finding in view.open_findings]
    if kind == FORGED_FILES:
        return [liveness_row(file, view.now)[1:] for file in view.forged_files]
    if kind in (QUARANTINED, Coverage.NOT_RUN):
        names = view.quarantined if kind == QUARANTINED else view.names_with(Coverage.NOT_RUN)
        return [(plain(name),) for name in names]
    rows = [row for row in view.stalest if row.coverage == kind]
    if kind == Coverage.NEVER_JUDGED:
        return [(plain(row.name), tool_reason(view, row)) for row in rows]
    return [_verdict_row(view, row) for row in rows]


def _exempt_by_name(view: Overview) -> list[tuple[bytes, bytes, Category]]:
    runs = filter(None, map(view.last_run, view.tools))
    found = ((run.tool, write.path, write.rule) for run in runs for write in run.writes)
    return [each for each in dict.fromkeys(found) if each[2] in _EXEMPT_BY_NAME]


def change_lines(view: Overview, since: float, in_full: bool) -> Iterator[str]:
    """`status --since`."""
    opened, closed = finding_changes(view.findings, lambda at: at >= since)
    verdicts = [
        (
            plain(name),
            " > ".join([changes[0].before, *(change.after for change in changes)]),
            timestamp(changes[-1].at),
        )
        for name, changes in _verdict_changes(view, since).items()
    ]
    yield heading(f"Since {timestamp(since)}")
    for warning in view.warnings:
        yield doubtful(f"Warning: {warning}")
    if not (opened or closed or verdicts):
        yield "No finding opened or closed, and no verdict changed."
    sections: dict[str, Rows] = {
        "Opened": [finding_row(finding, view.options) for finding in opened],
        "Closed": [finding_row(finding, view.options) for finding in closed],
        "Changed their verdict": verdicts,
    }
    for title, rows in sections.items():
        yield from section(title, rows, len(rows) if in_full else _FINDINGS, flag="--all")


def _verdict_changes(view: Overview, since: float) -> dict[bytes, list[VerdictChange]]:
    recent = {row.name: [c for c in row.status.changes if c.at >= since] for row in view.tools}
    return {name: changes for name, changes in recent.items() if changes}


def coverage_words(view: Overview) -> str:
    return (
        f"{view.covered:,} of {counted(len(view.tools), 'tool')}, by a conclusive verdict on the "
        f"present code within {span(view.stale_after)}"
    )


def lap_words(view: Overview) -> str:
    """Where the rotation stands. It says nothing about coverage."""
    ledger = view.ledger
    if not view.is_lap_under_way:
        is_whole = any(entry.sample.wrapped for entry in view.passes[-2:])
        return "every tool was reached in one pass" if is_whole else "a lap has just closed"
    since = "" if ledger.lap_opened is None else f", open since {timestamp(ledger.lap_opened)}"
    return f"lap {ledger.lap} has {counted(len(view.tools) - view.in_lap, 'tool')} to go{since}"


def pass_words(entry: Pass, is_running: bool) -> str:
    sample = entry.sample
    window = window_words(sample.swept, sample.tools, entry.first, sample.wrapped)
    unclosed = " FAILED" if entry.ending is PassEnding.ERROR else " KILLED"
    ending = " TRUNCATED" if entry.truncated else "" if entry.closed or is_running else unclosed
    return f"{window} backend={entry.backend}{ending}"


def ending_sentence(entry: Pass) -> str:
    return f"It {ENDING_WORDS[entry.ending][0]} after {span(entry.sample.seconds)}."


def observer_words(observer: ObserverView) -> str:
    if observer.state == "observing":
        return f"observing since {timestamp(observer.since)}, as pid {observer.pid}"
    return f"{observer.state}; pid {observer.pid} last reported {timestamp(observer.heartbeat)}"


def gap_words(gap: Gap) -> str:
    length = "until now" if gap.until is None else f"for {span(max(0, gap.until - gap.since))}"
    return f"from {timestamp(gap.since)} {length} ({gap.cause})"


def _facts(view: Overview, in_full: bool) -> Iterator[tuple[str, str]]:
    def listed(names: list[bytes]) -> str:
        shown = names if in_full else names[:_NAMES]
        return ", ".join(map(plain, shown)) + (", ..." if len(shown) < len(names) else "")

    ledger = view.ledger
    yield "Covered", coverage_words(view)
    yield "Rotation", lap_words(view)
    if ledger.lap_closed is None:
        yield "Last lap", "none has closed yet"
    else:
        took = "" if ledger.lap_took is None else f", after {span(ledger.lap_took)}"
        yield "Last lap", f"closed {timestamp(ledger.lap_closed)}{took}"
    if view.running:
        now = listed(view.running_tools)
        yield "Running", f"pid {view.running.pid}" + (f", now at {now}" if now else "")
    for last in view.passes[-1:]:
        words = pass_words(last, last is view.running)
        yield (
            "This pass" if view.running else "Last pass",
            f"{timestamp(last.sample.started)} {words}",
        )
        if not view.running:
            yield "", ending_sentence(last)
    if view.observer:
        yield "Observer", observer_words(view.observer)
        for gap in view.observer.gaps[-1:]:
            yield "Last gap", gap_words(gap)
    verdicts = Counter(row.status.verdict for row in view.tools if row.status.verdict)
    if verdicts:
        yield "Last runs", ", ".join(f"{n:,} {verdict}" for verdict, n in sorted(verdicts.items()))
    if untested := view.corpus.untested():
        yield "No test", f"{len(untested):,}: {listed(untested)}"


def _verdict_row(view: Overview, row: ToolRow) -> tuple[str, ...]:
    status = row.status
    age = span(max(1.0, view.now - (status.conclusive_at or 0.0)))
    last = f"last run: {status.reason}" if status.reason else ""
    return plain(row.name), status.conclusive or "-", f"{age} ago", last


def status_document(view: Overview, since: float | None = None, in_full: bool = False) -> Document:
    document = _present_document(view)
    if since is not None:
        document["since"] = _changes_document(view, since)
    if in_full:
        document["exempt_by_name"] = [
            {"tool": tool, "path": path, "rule": rule} for tool, path, rule in _exempt_by_name(view)
        ]
    return document


def _present_document(view: Overview) -> Document:
    ledger = view.ledger
    running = view.running and _pass_document(view, view.running)
    return {
        "tools": len(view.tools),
        "lap": {
            "number": ledger.lap,
            "tools_with_result": view.in_lap,
            "opened": time_of(ledger.lap_opened),
            "last_closed": time_of(ledger.lap_closed),
        },
        "cursor": ledger.cursor,
        "running": running and running | {"now": view.running_tools},
        "last_pass": _pass_document(view, view.passes[-1]) if view.passes else None,
        "observer": view.observer and _observer_document(view.observer),
        "forged_files": [file.path for file in view.forged_files],
        "warnings": view.warnings,
        "coverage": view.coverage_counts,
        "stale_after": view.stale_after,
        "never_judged": view.names_with(Coverage.NEVER_JUDGED),
        "changed_since_judged": view.names_with(Coverage.CHANGED),
        "stale": view.names_with(Coverage.STALE),
        "never_swept": view.never_swept,
        "quarantined": view.quarantined,
        "no_test": view.corpus.untested(),
        "blind_spots": [
            {"family": spot.family, "with_result": spot.covered, "tools": spot.tools}
            for spot in view.blind_spots
        ],
        "finding_counts": view.finding_counts,
        "findings": [
            finding_document(f, view.options) | {"explain": view.explain_finding(f)}
            for f in view.unclosed_findings
        ],
        "closed_findings": [
            finding_document(f, view.options) for f in view.findings if not f.is_open
        ],
        "verdicts": [
            {
                "tool": row.name,
                "verdict": row.status.conclusive,
                "at": time_of(row.status.conclusive_at),
                "source": row.status.conclusive_source,
                "coverage": row.coverage,
                "why": tool_reason(view, row) or None,
                "last_reason": row.status.reason,
                "explain": view.explain_timeout(row),
                "seconds": row.record.cost,
            }
            for row in view.stalest
        ],
    }


def _changes_document(view: Overview, since: float) -> Document:
    opened, closed = finding_changes(view.findings, lambda at: at >= since)
    return {
        "from": timestamp(since),
        "opened": [finding_document(finding, view.options) for finding in opened],
        "closed": [finding_document(finding, view.options) for finding in closed],
        "verdicts": [
            {"tool": name, "at": timestamp(each.at), "from": each.before, "to": each.after}
            for name, changes in _verdict_changes(view, since).items()
            for each in changes
        ],
    }


def _observer_document(observer: ObserverView) -> Document:
    return {
        "running": observer.is_running,
        "state": observer.state,
        "pid": observer.pid,
        "since": timestamp(observer.since),
        "heartbeat": timestamp(observer.heartbeat),
        "gaps": [
            {"from": timestamp(gap.since), "to": time_of(gap.until), "cause": gap.cause}
            for gap in observer.gaps
        ],
    }


def _pass_document(view: Overview, entry: Pass) -> Document:
    return {
        "pid": entry.pid,
        "started": timestamp(entry.sample.started),
        "seconds": entry.sample.seconds,
        "swept": entry.sample.swept,
        "tools": entry.sample.tools,
        "from": entry.first,
        "wrapped": entry.sample.wrapped,
        "truncated": entry.truncated,
        "closed": entry.closed,
        "ending": None if entry is view.running else entry.ending,
        "backend": entry.backend,
    }

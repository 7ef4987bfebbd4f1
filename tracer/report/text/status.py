"""`status` as text."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from scheduler.passes import PassEnding
from tracer.report.liveness import liveness_row
from tracer.report.terminal import bad, clipped, columns, doubtful, faint, good, heading, section
from tracer.report.text.sweeps import finding_row, window_words
from tracer.text import counted, plain, span, timestamp
from tracer.views.activity import ENDING_WORDS, GapView, Lap, ObserverView, PassView
from tracer.views.coverage import Coverage
from tracer.views.findings import FindingView
from tracer.views.status import (
    FINDINGS,
    FORGED_FILES,
    HOLLOW,
    QUARANTINED,
    Changes,
    StatusView,
    ToolView,
)

# How much of each list is shown without --all.
_ROWS, _FINDINGS, _FEW, _NAMES = 10, 100, 5, 12

Rows = Sequence[Sequence[str]]


def status_lines(status: StatusView, in_full: bool) -> Iterator[str]:
    """What needs action comes first, then the passes, then the lists that are for reference."""

    def listed(title: str, rows: Rows, most: int) -> Iterator[str]:
        return section(title, rows, len(rows) if in_full else most, flag="--all")

    yield heading(f"{counted(status.tools, 'tool')} in {plain(status.overview.options.tools)}")
    if not status.finding_counts["open"]:
        # With no verdict, the absence of findings is no good news.
        yield good("No open findings") if status.coverage[Coverage.COVERED] else "No open findings"
    yield from (doubtful(f"Warning: {warning}") for warning in status.warnings)
    for concern in status.concerns:
        paint, rows = bad if concern.is_proven else doubtful, _rows_of(status, concern.kind)
        most = len(rows) if in_full else _FINDINGS if concern.kind == FINDINGS else _ROWS
        yield from ["", f"{paint(concern.headline)}. {faint(concern.advice)}"]
        yield from clipped(list(columns(rows)), most, flag="--all")
        if concern.kind == FINDINGS:
            commands = [finding.explain for finding in status.findings if not finding.accepted]
            yield faint("  To see the line that wrote:")
            yield from (faint(f"    {command}") for command in dict.fromkeys(commands[:most]))
    callers = [
        row
        for each in status.unprotected
        for row in (
            (plain(each.caller), f"{counted(each.count, 'run')}. {each.advice}"),
            ("", each.line),
        )
    ]
    yield from listed("Callers whose dry runs reach the real files", callers, _ROWS)
    by_name = sorted(status.verdicts, key=lambda tool: tool.name)
    timeouts = [(tool.explain,) for tool in by_name if tool.explain]
    title = f"{counted(len(timeouts), 'test')} timed out when last run. To see where it waits:"
    yield from listed(title, timeouts, _ROWS)
    yield ""
    yield from columns(list(_facts(status, in_full)), indent="")
    accepted = [finding_row(finding) for finding in status.findings if finding.accepted]
    yield from listed(counted(len(accepted), "accepted finding"), accepted, _ROWS)
    yield from listed(
        "Lately closed", [*map(finding_row, latest_first(status.closed_findings))], _FEW
    )
    spots = [(f"{plain(s.family)}: {s.covered:,} of {s.tools:,}",) for s in status.blind_spots]
    yield from listed("Blind spots: families that are not fully covered", spots, _ROWS)
    yield from listed("Covered, the oldest verdict first", _rows_of(status, Coverage.COVERED), _FEW)
    exempt = [
        (plain(each.tool), plain(each.path), each.rule) for each in status.exempt_by_name or ()
    ]
    yield from listed("Exempt by name, in each tool's last run", exempt, 0)


def latest_first(closed: Iterable[FindingView]) -> list[FindingView]:
    return sorted(closed, key=lambda finding: -(finding.closed_at or 0.0))


def _rows_of(status: StatusView, kind: str) -> Rows:
    now = status.overview.now
    if kind == FINDINGS:
        return [finding_row(finding) for finding in status.findings if not finding.accepted]
    if kind == FORGED_FILES:
        return [liveness_row(file, now)[1:] for file in status.overview.forged_files]
    if kind in (HOLLOW, QUARANTINED):
        return [
            (plain(name),) for name in (status.hollow if kind == HOLLOW else status.quarantined)
        ]
    return [_tool_row(tool, now) for tool in status.verdicts if tool.coverage == kind]


def _tool_row(tool: ToolView, now: float) -> tuple[str, ...]:
    if tool.coverage is Coverage.NOT_RUN:
        return (plain(tool.name),)
    if tool.conclusive_at is None:
        return plain(tool.name), tool.why or ""
    age = span(max(1.0, now - tool.conclusive_at))
    last = f"last run: {tool.reason}" if tool.reason else ""
    return plain(tool.name), tool.conclusive or "-", f"{age} ago", last


def change_lines(changes: Changes, warnings: list[str], in_full: bool) -> Iterator[str]:
    """`status --since`."""
    verdicts = []
    for name, group in groupby(changes.verdicts, lambda change: change.name):
        steps = list(group)
        history = " > ".join([steps[0].before, *(step.after for step in steps)])
        verdicts.append((plain(name), history, timestamp(steps[-1].at)))
    sections: dict[str, Rows] = {
        "Opened": [finding_row(finding) for finding in changes.opened],
        "Closed": [finding_row(finding) for finding in changes.closed],
        "Changed their verdict": verdicts,
    }
    yield heading(f"Since {timestamp(changes.since)}")
    yield from (doubtful(f"Warning: {warning}") for warning in warnings)
    if not any(sections.values()):
        yield "No finding opened or closed, and no verdict changed."
    for title, rows in sections.items():
        yield from section(title, rows, len(rows) if in_full else _FINDINGS, flag="--all")


def lap_words(lap: Lap) -> str:
    if lap.to_go is None:
        return "every tool was reached in one pass" if lap.was_one_pass else "a lap has just closed"
    since = "" if lap.opened is None else f", open since {timestamp(lap.opened)}"
    return f"lap {lap.number} has {counted(lap.to_go, 'tool')} to go{since}"


def pass_words(entry: PassView) -> str:
    window = window_words(entry.swept, entry.tools, entry.first, entry.wrapped)
    unclosed = " FAILED" if entry.ending is PassEnding.ERROR else " KILLED"
    ending = (
        " TRUNCATED" if entry.truncated else "" if entry.closed or not entry.ending else unclosed
    )
    return f"{window} backend={entry.backend}{ending}"


def ending_sentence(entry: PassView) -> str:
    assert entry.ending
    return f"It {ENDING_WORDS[entry.ending][0]} after {span(entry.seconds)}."


def observer_words(observer: ObserverView) -> str:
    if observer.state == "observing":
        return f"observing since {timestamp(observer.since)}, as pid {observer.pid}"
    return f"{observer.state}; pid {observer.pid} last reported {timestamp(observer.heartbeat)}"


def gap_words(gap: GapView) -> str:
    length = "until now" if gap.until is None else f"for {span(max(0, gap.until - gap.since))}"
    return f"from {timestamp(gap.since)} {length} ({gap.cause})"


def _facts(status: StatusView, in_full: bool) -> Iterator[tuple[str, str]]:
    def listed(names: list[bytes]) -> str:
        shown = names if in_full else names[:_NAMES]
        return ", ".join(map(plain, shown)) + (", ..." if len(shown) < len(names) else "")

    lap, running = status.lap, status.running
    share = f"{status.coverage[Coverage.COVERED]:,} of {counted(status.tools, 'tool')}"
    age = span(status.stale_after)
    yield "Covered", f"{share}, by a conclusive verdict on the present code within {age}"
    if status.depth["not-measured"] < status.tools:
        yield "Tests", ", ".join(f"{n:,} {kind}" for kind, n in status.depth.items() if n)
    yield "Rotation", lap_words(lap)
    if lap.last_closed is None:
        yield "Last lap", "none has closed yet"
    else:
        took = "" if lap.last_took is None else f", after {span(lap.last_took)}"
        yield "Last lap", f"closed {timestamp(lap.last_closed)}{took}"
    if running:
        now = f", now at {listed(running.now)}" if running.now else ""
        yield "Running", f"pid {running.pid}{now}"
        yield "This pass", f"{timestamp(running.started)} {pass_words(running)}"
    elif last := status.last_pass:
        yield "Last pass", f"{timestamp(last.started)} {pass_words(last)}"
        yield "", ending_sentence(last)
    if status.observer:
        yield "Observer", observer_words(status.observer)
        for gap in status.observer.gaps[-1:]:
            yield "Last gap", gap_words(gap)
    verdicts = Counter(row.status.verdict for row in status.overview.tools if row.status.verdict)
    if verdicts:
        yield "Last runs", ", ".join(f"{n:,} {verdict}" for verdict, n in sorted(verdicts.items()))
    if status.no_test:
        yield "No test", f"{len(status.no_test):,}: {listed(status.no_test)}"

"""`status` as text."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from scheduler.passes import PassEnding
from tracer.report.terminal import bad, clipped, columns, doubtful, good, heading, section
from tracer.report.text.sweeps import finding_row, step_lines, window_words
from tracer.text import counted, date, plain, span, time_of, timestamp
from tracer.views.activity import ENDING_WORDS, GapView, Lap, ObserverView, PassView
from tracer.views.concerns import Concern
from tracer.views.coverage import BlindSpot, Coverage
from tracer.views.findings import FindingView
from tracer.views.status import Changes, StatusView

# How much of each list is shown without --all.
_HARMS, _FEW, _CHANGES = 8, 3, 100

Rows = Sequence[Sequence[str]]


def status_lines(status: StatusView, in_full: bool) -> Iterator[str]:
    """What needs action comes first, then the passes, then the lists that are for reference."""

    def listed(title: str, rows: Rows) -> Iterator[str]:
        return section(title, rows, len(rows) if in_full else _FEW, flag="--all")

    yield heading(f"{counted(status.tools, 'tool')} in {plain(status.overview.options.tools)}")
    if not status.concerns:
        yield good("Nothing needs action")
    for concern in status.concerns:
        most = len(concern.rows) if in_full else _HARMS if concern.level == "harm" else _FEW
        yield from ["", (bad if concern.level == "harm" else doubtful)(headline_words(concern))]
        yield from clipped(list(columns(concern.rows)), most, flag="--all")
        yield from step_lines(concern.step, "  ")
    yield ""
    yield from columns(list(_facts(status, in_full)), indent="")
    accepted = [finding_row(finding) for finding in status.findings if finding.accepted]
    yield from listed(counted(len(accepted), "accepted finding"), accepted)
    yield from listed("Lately closed", [*map(finding_row, latest_first(status.closed_findings))])
    if not in_full:
        return
    verdicts = [
        (
            plain(tool.name),
            tool.conclusive or "-",
            time_of(tool.conclusive_at) or "-",
            tool.why or "",
        )
        for tool in status.verdicts
    ]
    yield from listed("Last conclusive verdicts, the oldest first", verdicts)
    exempt = [(plain(f.tool), plain(f.path), f.rule) for f in status.exempt_by_name or ()]
    yield from listed("Exempt by name, in each tool's last run", exempt)


def headline_words(concern: Concern) -> str:
    return f"Warning: {concern.headline}" if concern.level == "failure" else concern.headline


def latest_first(closed: Iterable[FindingView]) -> list[FindingView]:
    return sorted(closed, key=lambda finding: -(finding.closed_at or 0.0))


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
        yield from section(title, rows, len(rows) if in_full else _CHANGES, flag="--all")


def lap_words(lap: Lap) -> str:
    if lap.to_go is None:
        return "every tool was reached in one pass" if lap.was_one_pass else "a lap has just closed"
    since = "" if lap.opened is None else f", open since {date(lap.opened)}"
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
    still = ", until now" if gap.until is None else ""
    return f"{span(gap.seconds)} from {timestamp(gap.since)}{still} ({gap.cause})"


def gaps_words(observer: ObserverView) -> str:
    gaps = counted(len(observer.week_gaps), "gap")
    return f"{gaps} in the last 7 days, {span(observer.week_gap_seconds)} in all"


def spot_words(spot: BlindSpot) -> str:
    return f"{plain(spot.family)} ({spot.covered:,} of {spot.tools:,})"


def _facts(status: StatusView, in_full: bool) -> Iterator[tuple[str, str]]:
    def listed(items: Sequence[bytes | str]) -> str:
        shown = items if in_full else items[:_FEW]
        rest = f" and {len(items) - len(shown):,} more" if items[len(shown) :] else ""
        return ", ".join(map(plain, shown)) + rest

    if status.after_a_fix:
        yield "After a fix", status.after_a_fix
    else:
        yield "Findings", "No open findings"
    yield "Covered", f"{status.coverage[Coverage.COVERED]:,} of {counted(status.tools, 'tool')}"
    if status.depth["not-measured"] < status.tools:
        yield "Tests", ", ".join(f"{n:,} {kind}" for kind, n in status.depth.items() if n)
    if spots := [spot_words(spot) for spot in status.blind_spots if spot.tools > 1]:
        yield "Blind spots", listed(spots)
    if timeouts := [tool.name for tool in status.verdicts if tool.step]:
        yield "Timed out", listed(timeouts)
    if status.no_test:
        yield "No test", listed(status.no_test)
    if running := status.running:
        now = f", now at {listed(running.now)}" if running.now else ""
        yield "Running", f"pid {running.pid}{now}"
        yield "This pass", f"{timestamp(running.started)} {pass_words(running)}"
    elif last := status.last_pass:
        yield "Last pass", f"{timestamp(last.started)} {pass_words(last)}"
    if status.last_pass:
        yield "Rotation", lap_words(status.lap)
    if observer := status.observer:
        yield "Observer", observer_words(observer)
        if gaps := observer.week_gaps:
            yield "Gaps", f"{gaps_words(observer)}. The longest:"
            yield from (("", gap_words(gap)) for gap in (gaps if in_full else gaps[:_FEW]))

"""The overview as text."""

from collections import Counter
from collections.abc import Iterator, Sequence

from tracer.report.overview import Overview, ToolRow
from tracer.report.terminal import bad, columns, doubtful, good, heading, some
from tracer.report.words import window_words
from tracer.store.entries import Finding, Pass
from tracer.text import counted, date, plain, span, timestamp

_ROWS, _FINDINGS, _CLOSED, _NAMES = 15, 100, 5, 12


def status_lines(view: Overview) -> Iterator[str]:
    yield heading(f"{counted(len(view.tools), 'tool')} in {plain(view.options.tools)}")
    yield from columns(list(_facts(view)))
    for warning in view.warnings:
        yield doubtful(f"Warning: {warning}")
    yield ""
    found = view.open_findings
    yield bad(counted(len(found), "open finding")) if found else good("No open findings")
    yield from some(list(columns([_finding_row(view, each) for each in found])), _FINDINGS)
    closed = sorted((f for f in view.findings if f.closed_at), key=lambda f: -(f.closed_at or 0))
    yield from _table("Lately closed", [_finding_row(view, each) for each in closed], _CLOSED)
    spots = [(f"{plain(s.family)}: {s.swept:,} of {s.tools:,}",) for s in view.blind_spots]
    yield from _table("Blind spots: families that the lap lacks", spots, _ROWS)
    rows = [_verdict_row(view, row) for row in view.stalest]
    yield from _table("Last conclusive verdicts, the oldest first", rows, _ROWS)


def pass_words(entry: Pass, is_running: bool) -> str:
    sample = entry.sample
    window = window_words(sample.swept, sample.tools, entry.first, sample.wrapped)
    ending = " TRUNCATED" if entry.truncated else "" if entry.closed or is_running else " KILLED"
    return f"{window} backend={entry.backend}{ending}"


def _facts(view: Overview) -> Iterator[tuple[str, str]]:
    ledger = view.ledger
    since = "" if ledger.lap_opened is None else f", open since {timestamp(ledger.lap_opened)}"
    fresh = " (the last has only just closed)" if ledger.lap_closed and not view.in_lap else ""
    yield f"Lap {ledger.lap}", f"{view.in_lap:,} of {len(view.tools):,} have a result{since}{fresh}"
    if ledger.lap_closed is None:
        yield "Last lap", "none has closed yet"
    else:
        took = "" if ledger.lap_took is None else f", after {span(ledger.lap_took)}"
        yield "Last lap", f"closed {timestamp(ledger.lap_closed)}{took}"
    if view.running:
        now = _names(view.running_tools)
        yield "Running", f"pid {view.running.pid}" + (f", now at {now}" if now else "")
    for last in view.passes[-1:]:
        words = pass_words(last, last is view.running)
        yield (
            "This pass" if view.running else "Last pass",
            f"{timestamp(last.sample.started)} {words}",
        )
    verdicts = Counter(row.standing.verdict for row in view.tools if row.standing.verdict)
    if verdicts:
        yield "Last runs", ", ".join(f"{n:,} {verdict}" for verdict, n in sorted(verdicts.items()))
    if view.quarantined:
        yield "Quarantined", ", ".join(map(plain, view.quarantined))
    for label, names in (("Never swept", view.never_swept), ("No test", view.corpus.untested())):
        if names:
            yield label, f"{len(names):,}: {_names(names)}"


def _names(names: list[bytes]) -> str:
    return ", ".join(map(plain, names[:_NAMES])) + (", ..." if len(names) > _NAMES else "")


def _finding_row(view: Overview, finding: Finding) -> tuple[str, ...]:
    state = f"{finding.life.replace('-', ' ')}, last seen {date(finding.last_seen)}"
    reason = view.accepted(finding)
    remark = f"accepted: {plain(reason)}" if reason else ""
    return plain(finding.tool), plain(finding.path), state, remark


def _verdict_row(view: Overview, row: ToolRow) -> tuple[str, ...]:
    standing = row.standing
    at = standing.conclusive_at
    age = "never" if at is None else f"{span(max(1.0, view.now - at))} ago"
    last = f"last run: {standing.reason}" if standing.reason else ""
    return plain(row.name), standing.conclusive or "-", age, last


def _table(title: str, rows: Sequence[Sequence[str]], most: int) -> Iterator[str]:
    if rows:
        yield ""
        yield heading(title)
        yield from some(list(columns(rows)), most)

"""`status` as text and as JSON."""

from collections import Counter
from collections.abc import Iterator

from tracer.report.liveness import liveness_row
from tracer.report.overview import ObserverView, Overview, ToolRow
from tracer.report.sweeps import window_words
from tracer.report.terminal import Document, bad, columns, doubtful, good, heading, section, some
from tracer.store.entries import Finding, Gap, Pass
from tracer.text import counted, date, plain, span, time_of, timestamp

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
    forged = [liveness_row(file, view.now)[1:] for file in view.forged_files]
    yield from section("Fresh only through dry runs", forged, _ROWS)
    closed = sorted((f for f in view.findings if f.closed_at), key=lambda f: -(f.closed_at or 0))
    yield from section("Lately closed", [_finding_row(view, each) for each in closed], _CLOSED)
    spots = [(f"{plain(s.family)}: {s.swept:,} of {s.tools:,}",) for s in view.blind_spots]
    yield from section("Blind spots: families that the lap lacks", spots, _ROWS)
    rows = [_verdict_row(view, row) for row in view.stalest]
    yield from section("Last conclusive verdicts, the oldest first", rows, _ROWS)


def pass_words(entry: Pass, is_running: bool) -> str:
    sample = entry.sample
    window = window_words(sample.swept, sample.tools, entry.first, sample.wrapped)
    ending = " TRUNCATED" if entry.truncated else "" if entry.closed or is_running else " KILLED"
    return f"{window} backend={entry.backend}{ending}"


def observer_words(observer: ObserverView) -> str:
    if observer.state == "observing":
        return f"observing since {timestamp(observer.since)}, as pid {observer.pid}"
    return f"{observer.state}; pid {observer.pid} last reported {timestamp(observer.heartbeat)}"


def gap_words(gap: Gap) -> str:
    length = "until now" if gap.until is None else f"for {span(max(0, gap.until - gap.since))}"
    return f"from {timestamp(gap.since)} {length} ({gap.cause})"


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
    if view.observer:
        yield "Observer", observer_words(view.observer)
        for gap in view.observer.gaps[-1:]:
            yield "Last gap", gap_words(gap)
    verdicts = Counter(row.status.verdict for row in view.tools if row.status.verdict)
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
    state = f"{finding.state.replace('-', ' ')}, last seen {date(finding.last_seen)}"
    reason = view.accepted(finding)
    remark = f"accepted: {plain(reason)}" if reason else ""
    return plain(finding.tool), plain(finding.path), state, remark


def _verdict_row(view: Overview, row: ToolRow) -> tuple[str, ...]:
    status = row.status
    at = status.conclusive_at
    age = "never" if at is None else f"{span(max(1.0, view.now - at))} ago"
    last = f"last run: {status.reason}" if status.reason else ""
    return plain(row.name), status.conclusive or "-", age, last


def status_document(view: Overview) -> Document:
    ledger = view.ledger
    running = view.running and _pass_document(view.running)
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
        "last_pass": _pass_document(view.passes[-1]) if view.passes else None,
        "observer": view.observer and _observer_document(view.observer),
        "forged_files": [file.path for file in view.forged_files],
        "warnings": view.warnings,
        "never_swept": view.never_swept,
        "quarantined": view.quarantined,
        "no_test": view.corpus.untested(),
        "blind_spots": [
            {"family": spot.family, "with_result": spot.swept, "tools": spot.tools}
            for spot in view.blind_spots
        ],
        "findings": [_finding_document(view, finding) for finding in view.open_findings],
        "closed_findings": [_finding_document(view, f) for f in view.findings if not f.is_open],
        "verdicts": [
            {
                "tool": row.name,
                "verdict": row.status.conclusive,
                "at": time_of(row.status.conclusive_at),
                "last_reason": row.status.reason,
                "seconds": row.record.cost,
            }
            for row in view.stalest
        ],
    }


def _finding_document(view: Overview, finding: Finding) -> Document:
    return {
        "tool": finding.tool,
        "path": finding.path,
        "state": finding.state,
        "accepted": view.accepted(finding),
        "sources": sorted({seen.kind.source for seen in finding.seen_by}),
        "op": finding.op,
        "script": finding.author,
        "run": finding.run,
        "first_seen": timestamp(finding.first_seen),
        "last_seen": timestamp(finding.last_seen),
        "closed": time_of(finding.closed_at),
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


def _pass_document(entry: Pass) -> Document:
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
        "backend": entry.backend,
    }

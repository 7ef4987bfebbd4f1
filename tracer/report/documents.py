"""The JSON forms. Keys are a promise to users: add, and never rename."""

from tracer.config.options import Options
from tracer.corpus.rules import acceptance, refusal_to_run
from tracer.corpus.scan import Corpus
from tracer.findings.causes import Cause
from tracer.report.blame import Blame
from tracer.report.overview import Overview
from tracer.report.run_document import Document, run_document, text_of, texts_of, time_of
from tracer.store.entries import Finding, Pass
from tracer.sweep.state import Sweep
from tracer.text import decoded, timestamp


def sweep_document(sweep: Sweep) -> Document:
    return {
        "swept": sweep.state.swept,
        "tools": len(sweep.corpus.scripts),
        "from": text_of(sweep.state.opened_at_name),
        "wrapped": sweep.state.wrapped,
        "truncated": sweep.truncated,
        "backend": sweep.backend,
        "seconds": sweep.seconds,
        "lost_cursor": text_of(sweep.state.lost_cursor),
        "quarantined": texts_of(sweep.quarantined),
        "no_test": texts_of(sweep.corpus.untested()),
        "runs": (run_document(run, sweep.options) for run in sweep.tally.runs()),
    }


def listing_document(corpus: Corpus, options: Options, quarantined: list[bytes]) -> Document:
    return {
        "tools": [
            {
                "tool": decoded(script.name),
                "args": texts_of(script.args),
                "timeout": script.timeout,
                "exclusive": script.exclusive,
                "quarantined": script.name in quarantined,
                "refused": refusal_to_run(options, script.path),
            }
            for script in corpus.scripts.values()
        ],
        "omitted": [{"tool": decoded(name), "reason": why} for name, why in corpus.omitted.items()],
    }


def finding_document(finding: Finding, options: Options) -> Document:
    return {
        "tool": decoded(finding.tool),
        "path": decoded(finding.path),
        "state": finding.life,
        "accepted": acceptance(options, finding.tool, finding.path),
        "op": finding.op,
        "script": decoded(finding.author),
        "run": finding.run,
        "first_seen": timestamp(finding.first_seen),
        "last_seen": timestamp(finding.last_seen),
        "closed": time_of(finding.closed_at),
    }


def cause_document(cause: Cause) -> Document:
    return {
        "script": decoded(cause.author),
        "paths": texts_of(cause.paths),
        "callers": texts_of(cause.callers),
    }


def status_document(view: Overview) -> Document:
    ledger, options = view.ledger, view.options
    running = view.running and _pass_document(view.running)
    return {
        "tools": len(view.tools),
        "lap": {
            "number": ledger.lap,
            "tools_with_result": view.in_lap,
            "opened": time_of(ledger.lap_opened),
            "last_closed": time_of(ledger.lap_closed),
        },
        "cursor": text_of(ledger.cursor),
        "running": running and running | {"now": texts_of(view.running_tools)},
        "last_pass": _pass_document(view.passes[-1]) if view.passes else None,
        "warnings": view.warnings,
        "never_swept": texts_of(view.never_swept),
        "quarantined": texts_of(view.quarantined),
        "no_test": texts_of(view.corpus.untested()),
        "blind_spots": [
            {"family": decoded(spot.family), "with_result": spot.swept, "tools": spot.tools}
            for spot in view.blind_spots
        ],
        "findings": [finding_document(finding, options) for finding in view.open_findings],
        "closed_findings": [finding_document(f, options) for f in view.findings if not f.is_open],
        "verdicts": [
            {
                "tool": decoded(row.name),
                "verdict": row.standing.conclusive,
                "at": time_of(row.standing.conclusive_at),
                "last_reason": row.standing.reason,
                "seconds": row.record.cost,
            }
            for row in view.stalest
        ],
    }


def _pass_document(entry: Pass) -> Document:
    return {
        "pid": entry.pid,
        "started": timestamp(entry.sample.started),
        "seconds": entry.sample.seconds,
        "swept": entry.sample.swept,
        "tools": entry.sample.tools,
        "from": text_of(entry.first),
        "wrapped": entry.sample.wrapped,
        "truncated": entry.truncated,
        "closed": entry.closed,
        "backend": entry.backend,
    }


def blame_document(found: Blame) -> Document:
    return {
        "file": decoded(found.path),
        "lines": (
            {
                "line": line.number,
                "text": decoded(line.text),
                "tool": decoded(line.span.tool),
                "run": line.span.run,
                "time": timestamp(line.span.at),
                "partial": not line.is_whole,
            }
            for line in found.lines
        ),
        "lines_without_record": found.total_lines - found.blamed_lines,
        "unverified_writes": found.unverified,
        "tools_without_ranges": texts_of(found.without_ranges),
    }

"""A finished pass, and the list of what a pass would run, as text and as JSON."""

from collections import Counter
from collections.abc import Iterator

from scheduler.passes import PassEnding
from tracer.config.options import Options
from tracer.corpus.scan import Corpus, acceptance, refusal_to_run
from tracer.report.findings import finding_document, finding_row
from tracer.report.runs import (
    ADVICE,
    diff_lines,
    doubt_rows,
    exit_words,
    forged_lines,
    run_document,
)
from tracer.report.terminal import Document, bad, clipped, columns, doubtful, faint, heading
from tracer.results import Reason, RuleSet, Run, Verdict
from tracer.sweep.state import SweepResult
from tracer.text import command_line, counted, plain, span

_FINDING_LINES, _EXTRA_LINES = 20, 9  # the second is for tools that have several findings
# For one pass, and for several.
ENDING_WORDS = {
    PassEnding.FINISHED: ("ran to the end", "ran to the end"),
    PassEnding.BUDGET: ("used up its budget", "used up their budget"),
    PassEnding.SIGNAL: ("was ended by a signal", "were ended by a signal"),
    PassEnding.ERROR: ("stopped on an error", "stopped on an error"),
    PassEnding.KILLED: ("was killed", "were killed"),
}


def sweep_lines(sweep: SweepResult, options: Options) -> Iterator[str]:
    undecided, exempt, verdicts = [], 0, Counter[Verdict]()
    reasons: set[Reason] = set()
    for run in sweep.runs():
        verdicts[run.verdict] += 1
        exempt += len({write.path for write in run.writes if not write.rule.durable})
        if run.verdict is Verdict.FORGERY:
            short = (
                f" (the run was also incomplete: {shortfall_words(run)})" if run.shortfall else ""
            )
            yield f"{bad('forgery')} {plain(run.tool)}{short}"
            yield from forged_lines(run, options, "  ")
            yield from diff_lines(run)
            yield from _explain_lines(run, "the line that wrote")
        elif run.reason:
            undecided.append(
                f"{doubtful('inconclusive')} {plain(run.tool)}: {shortfall_words(run)}"
            )
            undecided += [f"  {files}: {text}" for files, text in doubt_rows(run, 3)]
            undecided += _explain_lines(run, "where it waits") if run.timed_out else []
            reasons.add(run.reason)
    yield from undecided
    yield from (faint(f"{reason}: {ADVICE[reason]}") for reason in sorted(reasons))
    # A mesh has too many skipped tools to name on every pass. In a CI gate each one matters.
    for name, why in sweep.corpus.omitted.items() if options.rules is not RuleSet.MESH else ():
        yield f"{doubtful('skipped')} {plain(name)}: {why}"
    for verb, findings in sweep.finding_changes()._asdict().items():
        if findings:
            # No other report counts an accepted finding as open.
            accepted = sum(
                bool(f.is_open and acceptance(options, f.tool, f.path)) for f in findings
            )
            remark = f", {accepted:,} of them accepted" if accepted else ""
            yield heading(f"This sweep {verb} {counted(len(findings), 'finding')}{remark}")
            # Each tool's first finding comes first, so that one tool cannot crowd out the others.
            firsts = {finding.tool: finding for finding in reversed(findings)}
            findings = sorted(findings, key=lambda each: each is not firsts[each.tool])
            rows = [finding_row(finding, options) for finding in findings]
            yield from clipped(list(columns(rows)), min(len(firsts) + _EXTRA_LINES, _FINDING_LINES))
    yield from landed_lines(sweep)
    yield from quarantine_lines(sweep.quarantined)
    if folder := options.control_dir:
        yield f"The control was written in {plain(folder)}, outside the watched folders."
    counts = [f"{verdicts[verdict]:,} {verdict}" for verdict in Verdict]
    counts += [counted(exempt, "exempt file")] if exempt else []
    if untested := sweep.corpus.untested():
        counts.append(f"{len(untested):,} with no test")
    state = sweep.state
    window = window_words(
        state.swept, len(sweep.corpus.scripts), state.opened_at_name, state.wrapped
    )
    yield ", ".join(counts)
    yield heading(
        f"{window} backend={sweep.backend} in {span(sweep.now.elapsed)}{truncation_words(sweep)}"
    )


def _explain_lines(run: Run, what: str) -> list[str]:
    command = run.explain_command
    return [faint(f"  To see {what}: {command_line(command)}")] if command else []


def landed_lines(sweep: SweepResult) -> Iterator[str]:
    """Whether the pass's forgeries reached the real files."""
    forgers = [run for run in sweep.runs() if run.verdict is Verdict.FORGERY]
    landed = [run for run in forgers if any(write.landed for write in run.forged().values())]
    count = counted(len(landed), "forgery", "forgeries")
    if not all(run.contained for run in landed):
        yield doubtful(
            f"{count} landed on the real files. Unless it is turned off, containment prevents that."
        )
    elif landed:
        yield doubtful(
            f"{count} landed on the real files despite containment, by a link or a shared file."
        )
    elif forgers:
        yield "The tests were contained, so no forgery reached a real file."


def truncation_words(sweep: SweepResult) -> str:
    return f" TRUNCATED by {sweep.truncated_by}" if sweep.truncated_by else ""


def shortfall_words(run: Run) -> str:
    """The reason that a run was incomplete, with its particulars."""
    details = {
        Reason.FAILED: exit_words(run.exit_code),
        Reason.TIMEOUT: f"after {span(run.limit)}",
        Reason.LEAKED: "ended " + ", ".join(plain(each.comm) for each in run.leaked[:3]),
        Reason.RELAYED: "through "
        + ", ".join(dict.fromkeys(plain(each.daemon.comm) for each in run.doubts if each.daemon)),
        Reason.EVENTS_LOST: "at " + ", ".join(run.lost),
    }
    assert run.shortfall is not None
    parts = [str(run.shortfall), details.get(run.shortfall), *map(plain, run.notes)]
    return ", ".join(part for part in parts if part)


def listing_lines(corpus: Corpus, options: Options, quarantined: list[bytes]) -> Iterator[str]:
    runs, omitted = [], [(plain(name), str(why)) for name, why in corpus.omitted.items()]
    for script in corpus.scripts.values():
        if refusal := refusal_to_run(options, script.path, *script.wraps):
            omitted.append((plain(script.name), refusal))
        elif script.name in quarantined:
            omitted.append((plain(script.name), "in quarantine: tried weekly, or when it changes"))
        else:
            alone = "alone" if script.exclusive else ""
            runs.append((plain(script.name), command_line(script.args), alone))
    yield heading(f"{counted(len(runs), 'tool')} would run, as {plain(options.owner.name)}")
    yield from columns(runs)
    if omitted:
        yield heading(f"{len(omitted):,} would not")
        yield from columns(omitted)
    yield faint(f"From {plain(options.tools)}, matching {plain(options.match)}")


def sweep_document(sweep: SweepResult, options: Options) -> Document:
    opened, closed = sweep.finding_changes()
    return {
        "swept": sweep.state.swept,
        "tools": len(sweep.corpus.scripts),
        "from": sweep.state.opened_at_name,
        "wrapped": sweep.state.wrapped,
        "truncated": bool(sweep.truncated_by),
        "backend": sweep.backend,
        "seconds": sweep.now.elapsed,
        "lost_cursor": sweep.state.lost_cursor,
        "quarantined": sweep.quarantined,
        "no_test": sweep.corpus.untested(),
        "omitted": _omitted(sweep.corpus),
        "opened": [finding_document(finding, options) for finding in opened],
        "closed": [finding_document(finding, options) for finding in closed],
        "runs": (run_document(run, options) for run in sweep.runs()),
    }


def idle_sweep_document(corpus: Corpus, quarantined: list[bytes]) -> Document:
    """The keys of `sweep_document`, for a sweep that found no tool to run."""
    return {
        "swept": 0,
        "tools": len(corpus.scripts),
        "from": None,
        "wrapped": False,
        "truncated": False,
        "backend": None,
        "seconds": 0.0,
        "lost_cursor": None,
        "quarantined": quarantined,
        "no_test": corpus.untested(),
        "omitted": _omitted(corpus),
        "opened": [],
        "closed": [],
        "runs": [],
    }


def listing_document(corpus: Corpus, options: Options, quarantined: list[bytes]) -> Document:
    return {
        "tools": [
            {
                "tool": script.name,
                "args": script.args,
                "timeout": script.timeout,
                "exclusive": script.exclusive,
                "quarantined": script.name in quarantined,
                "refused": refusal_to_run(options, script.path, *script.wraps),
            }
            for script in corpus.scripts.values()
        ],
        "omitted": _omitted(corpus),
    }


def window_words(swept: int, tools: int, first: bytes | None, wrapped: bool) -> str:
    """The only place that prints `swept=`, so that it never appears without its window."""
    return f"swept={swept}/{tools} from={plain(first or 'head')} wrapped={int(wrapped)}"


def quarantine_lines(names: list[bytes]) -> list[str]:
    return [f"In quarantine: {', '.join(map(plain, names))}"] if names else []


def _omitted(corpus: Corpus) -> list[Document]:
    return [{"tool": name, "reason": why} for name, why in corpus.omitted.items()]

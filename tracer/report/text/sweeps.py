"""A finished pass, and the list of what a pass would run, as text."""

from collections import Counter
from collections.abc import Iterator, Sequence

from tracer.config.options import Options
from tracer.report.terminal import bad, clipped, columns, doubtful, faint, heading
from tracer.report.text.runs import diff_lines, forged_lines
from tracer.results import Reason, RuleSet, Verdict
from tracer.text import command_line, counted, date, pasteable, plain, span
from tracer.views.commands import Step
from tracer.views.findings import FindingView, each_tool_in_turn
from tracer.views.runs import ADVICE, doubt_rows, shortfall_words
from tracer.views.sweeps import Listing, SweepView

_FINDING_LINES, _EXTRA_LINES = 20, 9  # the second is for tools that have several findings


def sweep_lines(sweep: SweepView, options: Options) -> Iterator[str]:
    undecided, exempt, verdicts = [], 0, Counter[Verdict]()
    landed = Counter[bool]()  # the forgeries that reached a real file, by whether contained
    reasons: set[Reason] = set()
    explain: dict[str, tuple[bytes, ...] | None] = {}  # one command for each purpose
    for run in sweep.runs:
        verdicts[run.verdict] += 1
        exempt += len({write.path for write in run.writes if write.exempt_reason})
        if run.verdict is Verdict.FORGERY:
            landed[run.contained] += any(write.landed for write in run.forged.values())
            short = (
                f" (the run was also incomplete: {shortfall_words(run)})" if run.shortfall else ""
            )
            yield f"{bad('forgery')} {plain(run.tool)}{short}"
            yield from forged_lines(run, "  ")
            yield from diff_lines(run)
            explain.setdefault("the line that wrote", run.explain)
        elif run.reason:
            undecided.append(
                f"{doubtful('inconclusive')} {plain(run.tool)}: {shortfall_words(run)}"
            )
            undecided += [f"  {files}: {text}" for files, text in doubt_rows(run, 3)]
            if run.timed_out:
                explain.setdefault("where a test waits", run.explain)
            reasons.add(run.reason)
    yield from undecided
    yield from (faint(f"{reason}: {pasteable(ADVICE[reason])}") for reason in sorted(reasons))
    for what, words in explain.items():
        if words:
            yield faint(f"To see {what}: {command_line(words)}")
    # A mesh has too many skipped tools to name on every pass. In a CI gate each one matters.
    if options.rules is not RuleSet.MESH:
        for each in sweep.omitted:
            yield f"{doubtful('skipped')} {plain(each.tool)}: {each.reason}"
    yield from _change_lines("opened", sweep.opened)
    yield from _change_lines("closed", sweep.closed)
    for depth in sweep.depths:
        if depth.hollow:
            yield f"{bad('hollow')} {plain(depth.tool)}: its fixed test runs none of the real code"
    if verdicts[Verdict.FORGERY]:
        yield _landed_sentence(landed)
    yield from quarantine_lines(sweep.quarantined)
    if folder := options.control_dir:
        yield f"The control was written in {plain(folder)}, outside the watched folders."
    counts = [f"{verdicts[verdict]:,} {verdict}" for verdict in Verdict]
    counts += [counted(exempt, "exempt file")] if exempt else []
    counts += [f"{len(sweep.no_test):,} with no test"] if sweep.no_test else []
    window = window_words(sweep.swept, sweep.tools, sweep.opened_at_name, sweep.wrapped)
    ending = truncation_words(sweep.truncated_by)
    yield ", ".join(counts)
    yield heading(f"{window} backend={sweep.backend} in {span(sweep.elapsed)}{ending}")


def step_lines(step: Step, indent: str = "") -> list[str]:
    """The command has a line of its own, so that it is easy to copy."""
    return [indent + step.text, *([f"{indent}  {step.command}"] if step.command else [])]


def _change_lines(verb: str, findings: Sequence[FindingView]) -> Iterator[str]:
    if not findings:
        return
    accepted = sum(finding.group == "accepted" for finding in findings)
    remark = f", {accepted:,} of them accepted" if accepted else ""
    yield heading(f"This sweep {verb} {counted(len(findings), 'finding')}{remark}")
    rows = [finding_row(finding) for finding in each_tool_in_turn(findings)]
    tools = {finding.tool for finding in findings}
    yield from clipped(list(columns(rows)), min(len(tools) + _EXTRA_LINES, _FINDING_LINES))


def finding_row(finding: FindingView) -> tuple[str, ...]:
    if finding.closed_at is not None:
        remark = f"on {date(finding.closed_at)}. {finding.why_closed}"
    elif finding.accepted:
        remark = plain(finding.accepted)
    else:
        remark = f"{finding.reach}, written by {plain(finding.author)}"
    if finding.copy:
        remark += f" (in a run of {plain(finding.copy)}, which only has the tool's name)"
    return plain(finding.tool), plain(finding.path), finding.label, remark


def _landed_sentence(landed: Counter[bool]) -> str:
    if not landed.total():
        return "The tests were contained, so no forgery reached a real file."
    start = f"{counted(landed.total(), 'forgery', 'forgeries')} landed on the real files"
    if landed[False]:
        return doubtful(f"{start}. Unless it is turned off, containment prevents that.")
    return doubtful(f"{start} despite containment, by a link or a shared file.")


def truncation_words(cause: str | None) -> str:
    return f" TRUNCATED by {cause}" if cause else ""


def listing_lines(listing: Listing, options: Options) -> Iterator[str]:
    runs, omitted = [], [(plain(each.tool), each.reason) for each in listing.omitted]
    for tool in listing.tools:
        if tool.refused:
            omitted.append((plain(tool.name), tool.refused))
        elif tool.quarantined:
            omitted.append((plain(tool.name), "in quarantine: tried weekly, or when it changes"))
        else:
            alone = "alone" if tool.exclusive else ""
            runs.append((plain(tool.name), command_line(tool.args), alone))
    yield heading(f"{counted(len(runs), 'tool')} would run, as {plain(options.owner.name)}")
    yield from columns(runs)
    if omitted:
        yield heading(f"{len(omitted):,} would not")
        yield from columns(omitted)
    yield faint(f"From {plain(options.tools)}, matching {plain(options.match)}")


def window_words(swept: int, tools: int, first: bytes | None, wrapped: bool) -> str:
    """The only place that prints `swept=`, so that it never appears without its window."""
    return f"swept={swept}/{tools} from={plain(first or 'head')} wrapped={int(wrapped)}"


def quarantine_lines(names: list[bytes]) -> list[str]:
    return [f"In quarantine: {', '.join(map(plain, names))}"] if names else []

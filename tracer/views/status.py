"""The status of a corpus: what needs action, each tool's verdict, and what has changed."""

from collections.abc import Iterator

from msgspec import UNSET, UnsetType, field
from msgspec.structs import replace

from tracer.findings import finding_changes
from tracer.results import Category, Depth, Reason, RunSource, Verdict
from tracer.text import counted, date
from tracer.views.activity import Lap, ObserverView, PassView
from tracer.views.commands import Step
from tracer.views.concerns import Concern, concerns_of
from tracer.views.coverage import BlindSpot, Coverage, ToolRow, blind_spots, depth_counts
from tracer.views.findings import FindingView, finding_view
from tracer.views.overview import Overview
from tracer.views.protection import UnprotectedCaller
from tracer.views.runs import ADVICE, doubt_rows, run_view, shortfall_words
from tracer.views.view import NotInJson, Time, View

_EXEMPT_BY_NAME = (Category.CONFIG, Category.SINK, Category.SCRATCH)


class ToolView(View, frozen=True):
    """A tool, and its last conclusive run."""

    name: bytes = field(name="tool")
    conclusive: Verdict | None = field(name="verdict")
    conclusive_at: Time | None = field(name="at")
    conclusive_source: RunSource | None = field(name="source")
    coverage: Coverage
    why: str | None
    reason: Reason | None = field(name="last_reason")
    explain: str | None  # the command, after a timeout
    cost: float | None = field(name="seconds")
    step: NotInJson[Step | None]  # the same, in short
    is_uncontained: NotInJson[bool]  # when it was last swept
    quarantined: NotInJson[bool]
    depth: NotInJson[Depth | None]


class ChangedVerdict(View, frozen=True):
    name: bytes = field(name="tool")
    at: Time
    before: Verdict = field(name="from")
    after: Verdict = field(name="to")


class Changes(View, frozen=True):
    """What opened, closed or changed its verdict since a time."""

    since: Time = field(name="from")
    opened: list[FindingView]
    closed: list[FindingView]
    verdicts: list[ChangedVerdict]  # by tool, the oldest first


class ExemptFile(View, frozen=True):
    tool: bytes
    path: bytes
    rule: Category


class StatusView(View, frozen=True):
    """What `status` and the page say of a corpus."""

    tools: int
    lap: Lap
    cursor: bytes | None
    running: PassView | None
    last_pass: PassView | None
    observer: ObserverView | None
    forged_files: list[bytes]
    unprotected: list[UnprotectedCaller]
    warnings: list[str]
    coverage: dict[Coverage, int]
    stale_after: float
    never_judged: list[bytes]
    changed_since_judged: list[bytes]
    stale: list[bytes]
    never_swept: list[bytes]
    quarantined: list[bytes]
    hollow: list[bytes]
    depth: dict[str, int]
    no_test: list[bytes]
    blind_spots: list[BlindSpot]
    finding_counts: dict[str, int]
    findings: list[FindingView]  # open and accepted
    closed_findings: list[FindingView]
    verdicts: list[ToolView]  # the oldest first, after the tools without one
    since: Changes | UnsetType
    exempt_by_name: list[ExemptFile] | UnsetType
    concerns: list[Concern] = field(name="needs_action")
    after_a_fix: NotInJson[str | None]  # the command that closes findings
    overview: NotInJson[Overview]


def status_view(
    overview: Overview, since: float | None = None, in_full: bool = False
) -> StatusView:
    by_coverage, last = overview.by_coverage, overview.passes[-1] if overview.passes else None
    claimed = [row.name for row in overview.tools if row.record.claimed]
    stalest = sorted(overview.tools, key=lambda row: row.status.conclusive_at or 0.0)
    groups = [finding.group for finding in overview.findings]
    found = overview.open_findings
    concerns = list(concerns_of(overview, found))
    return StatusView.of(
        overview,
        tools=len(overview.tools),
        cursor=overview.ledger.cursor,
        running=replace(last, now=claimed) if last and not last.ending else None,
        last_pass=last,
        forged_files=[file.path for file in overview.forged_files],
        warnings=[each.headline for each in concerns if each.level == "failure"],
        coverage={coverage: len(names) for coverage, names in by_coverage.items()},
        never_judged=by_coverage[Coverage.NEVER_JUDGED],
        changed_since_judged=by_coverage[Coverage.CHANGED],
        stale=by_coverage[Coverage.STALE],
        depth=depth_counts(overview.tools),
        no_test=overview.corpus.untested(),
        blind_spots=blind_spots(overview.tools),
        finding_counts={group: groups.count(group) for group in ("open", "accepted", "closed")},
        findings=[
            replace(finding, explain=overview.explain_command(finding.tool, finding.run))
            for finding in overview.findings_in("open", "accepted")
        ],
        closed_findings=[finding for finding in overview.findings if finding.group == "closed"],
        verdicts=[_tool_view(overview, row) for row in stalest],
        since=UNSET if since is None else _changes(overview, since),
        exempt_by_name=_exempt_by_name(overview) if in_full else UNSET,
        concerns=concerns,
        after_a_fix=overview.commands.sweep("--open", found[0].run) if found else None,
        overview=overview,
    )


def _tool_view(overview: Overview, row: ToolRow) -> ToolView:
    status, explain, step = row.status, None, None
    if status.reason is Reason.TIMEOUT:
        explain = overview.explain_command(row.name, status.run)
        step = overview.commands.explain(row.name, status.run, "See where it waits:")
    return ToolView.of(
        row.record,
        status,
        row,
        why=" ".join(_reasons(overview, row)) or None,
        explain=explain,
        step=step,
        is_uncontained=row.record.swept_at is not None and not status.contained,
    )


def _reasons(overview: Overview, row: ToolRow) -> Iterator[str]:
    """Why a tool is not covered, or why its last run was inconclusive."""
    status = row.status
    if row.coverage is Coverage.NOT_RUN:
        yield "Its first run is under way." if row.record.claimed else "No pass has reached it yet."
    elif row.coverage is Coverage.CHANGED:
        yield f"It was edited after its verdict of {date(status.conclusive_at or 0)}."
    elif row.coverage is Coverage.STALE:
        yield f"Its last conclusive verdict dates from {date(status.conclusive_at or 0)}."
    if row.depth and row.depth.hollow:
        yield "Its test runs none of its real code."
    if count := row.record.interruptions:
        yield f"{counted(count, 'pass', 'passes')} ended while its test ran."
    if status.reason:
        stored = overview.last_run(row)
        run = stored and run_view(stored, overview.options)
        details = shortfall_words(run) if run and run.shortfall else status.reason
        yield f"Its last run was inconclusive ({details})."
        if run:
            yield from (f"{files}: {text}" for files, text in doubt_rows(run, 1))
        yield ADVICE[status.reason]


def _changes(overview: Overview, since: float) -> Changes:
    stored = [finding.stored for finding in overview.findings]
    opened, closed = (
        [finding_view(finding, overview.options) for finding in found]
        for found in finding_changes(stored, lambda at: at >= since)
    )
    verdicts = [
        ChangedVerdict.of(row, change)
        for row in overview.tools
        for change in row.status.changes
        if change.at >= since
    ]
    return Changes(since, opened, closed, verdicts)


def _exempt_by_name(overview: Overview) -> list[ExemptFile]:
    runs = filter(None, map(overview.last_run, overview.tools))
    found = (ExemptFile(run.tool, write.path, write.rule) for run in runs for write in run.writes)
    return [each for each in dict.fromkeys(found) if each.rule in _EXEMPT_BY_NAME]

"""The status of a corpus: what needs action, each tool's verdict, and what has changed."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec import UNSET, UnsetType, field
from msgspec.structs import replace

from tracer.findings import finding_changes
from tracer.results import Category, Depth, Reason, RunSource, Verdict
from tracer.text import counted, date, plain, span, timestamp
from tracer.views.activity import Lap, ObserverView, PassView
from tracer.views.coverage import BlindSpot, Coverage, ToolRow, blind_spots, depth_counts
from tracer.views.findings import FindingView, finding_view
from tracer.views.overview import Overview
from tracer.views.protection import UnprotectedCaller
from tracer.views.runs import ADVICE, doubt_rows, run_view, shortfall_words
from tracer.views.view import NotInJson, Time, View

FINDINGS, FORGED_FILES, QUARANTINED = "findings", "forged-files", "quarantined"
HOLLOW = "hollow"
# What can need action, the most urgent first: a noun, the rest of the headline, and the advice.
_CONCERNS = {
    FINDINGS: (
        "open finding",
        "",
        "Follow `To fix` in `explain`, then run `sudo meshtrace sweep --open`.",
    ),
    FORGED_FILES: (
        "file",
        " fresh only through dry runs",
        "Check the service that should write there: it is probably dead.",
    ),
    HOLLOW: (
        "hollow test",
        "",
        "Each succeeds without running any real code; `meshtrace depth TOOL` lists what it skips.",
    ),
    Coverage.NEVER_JUDGED: (
        "tool",
        " never judged",
        "No run was conclusive, so a forgery there would go unnoticed.",
    ),
    QUARANTINED: (
        "tool",
        " in quarantine",
        "Passes kept ending during the test. It is tried weekly, and when it changes.",
    ),
    Coverage.CHANGED: ("tool", " changed since judged", "Run `sudo meshtrace sweep --changed`."),
    Coverage.STALE: (
        "tool",
        " not judged for {age}",
        "Passes do not come round in time, or the runs have become inconclusive.",
    ),
    Coverage.NOT_RUN: (
        "tool",
        " not run yet",
        "`meshtrace plan` shows when passes will get there.",
    ),
}
_EXEMPT_BY_NAME = (Category.CONFIG, Category.SINK, Category.SCRATCH)
_SAME_OPENINGS = 3
_LATE_AFTER_CADENCES = 1.5


class Concern(NamedTuple):
    """One kind of thing that needs action."""

    kind: str  # one of the four above, or a Coverage
    headline: str
    advice: str
    is_proven: bool  # harm that was seen, as against a gap in what was seen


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
    contained: NotInJson[bool]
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
    concerns: NotInJson[list[Concern]]
    overview: NotInJson[Overview]


def status_view(
    overview: Overview, since: float | None = None, in_full: bool = False
) -> StatusView:
    by_coverage, last = overview.by_coverage, overview.passes[-1] if overview.passes else None
    claimed = [row.name for row in overview.tools if row.record.claimed]
    stalest = sorted(overview.tools, key=lambda row: row.status.conclusive_at or 0.0)
    groups = [finding.group for finding in overview.findings]
    return StatusView.of(
        overview,
        tools=len(overview.tools),
        cursor=overview.ledger.cursor,
        running=replace(last, now=claimed) if last and not last.ending else None,
        last_pass=last,
        forged_files=[file.path for file in overview.forged_files],
        warnings=list(warnings_of(overview)),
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
        concerns=list(_concerns(overview)),
        overview=overview,
    )


def _concerns(overview: Overview) -> Iterator[Concern]:
    proven = {FINDINGS: len(overview.open_findings), FORGED_FILES: len(overview.forged_files)}
    counts = {str(coverage): len(names) for coverage, names in overview.by_coverage.items()}
    counts |= proven | {QUARANTINED: len(overview.quarantined), HOLLOW: len(overview.hollow)}
    for kind, (noun, words, advice) in _CONCERNS.items():
        if counts[kind]:
            headline = counted(counts[kind], noun) + words.format(age=span(overview.stale_after))
            yield Concern(kind, headline, advice, kind in proven)


def warnings_of(overview: Overview) -> Iterator[str]:
    corpus, observer = overview.corpus, overview.observer
    for name in corpus.unreadable:
        yield f"{plain(name)} is not swept: {corpus.omitted[name]}"
    if observer and observer.expected and observer.state != "observing":
        yield (
            f"the observer is {observer.state}, so other programs' dry runs go unjudged and "
            "unprotected; see `systemctl status meshtrace-observe`"
        )
    if not overview.passes:
        yield "no pass has run yet; start one with `sudo meshtrace sweep`"
        return
    last, recent = overview.passes[-1], overview.passes[-_SAME_OPENINGS:]
    if (
        last.ending
        and overview.now - last.started > _LATE_AFTER_CADENCES * overview.options.cadence
    ):
        yield (
            f"passes have stopped coming: the last began at {timestamp(last.started)}; "
            "check the timer or cron entry"
        )
    alike = [each for each in recent if each.first == last.first and not each.wrapped]
    if last.first and len(alike) == _SAME_OPENINGS:
        yield (
            f"the last {_SAME_OPENINGS} passes all opened at the same name, "
            f"{plain(last.first)}, and none covered the corpus; the rotation is not advancing"
        )
    if last.backend == "fanotify":
        yield "the last pass used the fanotify backend; see `sudo meshtrace doctor`"


def _tool_view(overview: Overview, row: ToolRow) -> ToolView:
    is_timeout = row.status.reason is Reason.TIMEOUT
    explain = overview.explain_command(row.name, row.status.run) if is_timeout else None
    why = " ".join(_reasons(overview, row)) or None
    return ToolView.of(row.record, row.status, row, why=why, explain=explain)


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

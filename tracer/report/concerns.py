"""What needs action, as text for both `status` and the page."""

from collections.abc import Iterator
from typing import NamedTuple

from tracer.corpus.scan import Corpus
from tracer.report.coverage import Coverage, ToolRow
from tracer.report.overview import Overview
from tracer.report.runs import ADVICE, doubt_rows
from tracer.report.sweeps import shortfall_words
from tracer.report.terminal import doubtful
from tracer.results import Run
from tracer.text import counted, date, span

FINDINGS, FORGED_FILES, QUARANTINED = "findings", "forged-files", "quarantined"


class Concern(NamedTuple):
    """One kind of thing that needs action."""

    kind: str  # one of the three above, or a Coverage
    number: int
    headline: str
    advice: str

    @property
    def is_proven(self) -> bool:
        """Whether it is harm that was seen, as against a gap in what was seen."""
        return self.kind in (FINDINGS, FORGED_FILES)


def concerns(view: Overview) -> list[Concern]:
    """The most urgent first."""

    def about_tools(kind: str, names: list[bytes], words: str, advice: str) -> Concern:
        return Concern(kind, len(names), f"{counted(len(names), 'tool')} {words}", advice)

    def lacking(coverage: Coverage, words: str, advice: str) -> Concern:
        return about_tools(coverage, view.names_with(coverage), words, advice)

    findings, files = len(view.open_findings), len(view.forged_files)
    every = [
        Concern(
            FINDINGS,
            findings,
            counted(findings, "open finding"),
            "Follow `To fix` in `explain`, then run `sudo meshtrace sweep --open`.",
        ),
        Concern(
            FORGED_FILES,
            files,
            f"{counted(files, 'file')} fresh only through dry runs",
            "Check the service that should write there: it is probably dead.",
        ),
        lacking(
            Coverage.NEVER_JUDGED,
            "never judged",
            "No run was conclusive, so a forgery there would go unnoticed.",
        ),
        about_tools(
            QUARANTINED,
            view.quarantined,
            "in quarantine",
            "Passes kept ending during the test. It is tried weekly, and when it changes.",
        ),
        lacking(
            Coverage.CHANGED,
            "changed since judged",
            "Run `sudo meshtrace sweep --changed`.",
        ),
        lacking(
            Coverage.STALE,
            f"not judged for {span(view.stale_after)}",
            "Passes do not come round in time, or the runs have become inconclusive.",
        ),
        lacking(
            Coverage.NOT_RUN,
            "not run yet",
            "`meshtrace plan` shows when passes will get there.",
        ),
    ]
    return [concern for concern in every if concern.number]


def edit_lines(run: Run, corpus: Corpus) -> list[str]:
    """A warning to put under a run, if its verdict is about code that has since changed."""
    script = corpus.scripts.get(run.tool)
    is_edited = script and not run.is_copy and run.digest not in (None, script.digest)
    return [doubtful("  The tool has changed since this run.")] if is_edited else []


def tool_reason(view: Overview, row: ToolRow) -> str:
    """Why a tool is not covered, or why its last run was inconclusive. Otherwise empty."""
    return " ".join(_reasons(view, row))


def _reasons(view: Overview, row: ToolRow) -> Iterator[str]:
    status = row.status
    if row.coverage is Coverage.NOT_RUN:
        yield "Its first run is under way." if row.record.claimed else "No pass has reached it yet."
    elif row.coverage is Coverage.CHANGED:
        yield f"It was edited after its verdict of {date(status.conclusive_at or 0)}."
    elif row.coverage is Coverage.STALE:
        yield f"Its last conclusive verdict dates from {date(status.conclusive_at or 0)}."
    if count := row.record.interruptions:
        yield f"{counted(count, 'pass', 'passes')} ended while its test ran."
    if status.reason:
        run = view.last_run(row)
        details = shortfall_words(run) if run and run.shortfall else status.reason
        yield f"Its last run was inconclusive ({details})."
        yield from (f"{files}: {text}" for files, text in (doubt_rows(run, 1) if run else ()))
        yield ADVICE[status.reason]

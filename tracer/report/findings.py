"""One finding as a table row and as JSON, and why it closed."""

from tracer.config.options import Options
from tracer.corpus.scan import acceptance
from tracer.report.terminal import Document
from tracer.store.entries import Finding, FindingState, NotReproduced
from tracer.text import date, plain, time_of, timestamp

_CLOSINGS = {
    FindingState.FIXED: "The code has changed, and a complete run no longer made the write.",
    FindingState.GONE: "Its tool has left the corpus.",
    FindingState.NOT_REPRODUCED: "A later run did not make the write, and no script had changed.",
    NotReproduced.EXEMPT: "The test still changes the file, but the file is now exempt.",
    NotReproduced.FILE_EXISTS: "No code has changed. The test created the file, and may write it "
    "only when it is missing.",
    NotReproduced.SAME_CODE: "No code has changed in the scripts that ran. The write may depend on "
    "the machine's state, or a library that they load was fixed.",
}


def state_words(finding: Finding, is_accepted: bool) -> str:
    return "accepted" if is_accepted and finding.is_open else finding.state.replace("-", " ")


def closing_sentence(finding: Finding) -> str | None:
    """Why it closed. None while it is open."""
    if finding.copy and finding.state is FindingState.FIXED:
        # The tool's own run can close it, and says nothing of what the copy does now.
        return "The script that was run has been edited or removed."
    return _CLOSINGS.get(finding.not_reproduced or finding.state)


def finding_row(finding: Finding, options: Options) -> tuple[str, ...]:
    reason = acceptance(options, finding.tool, finding.path)
    if finding.closed_at is not None:
        remark = f"on {date(finding.closed_at)}. {closing_sentence(finding)}"
    elif reason:
        remark = plain(reason)
    else:
        remark = f"last seen {date(finding.last_seen)}, written by {plain(finding.author)}"
    if finding.copy:
        remark += f" (in a run of {plain(finding.copy)}, which only has the tool's name)"
    return plain(finding.tool), plain(finding.path), state_words(finding, bool(reason)), remark


def finding_document(finding: Finding, options: Options) -> Document:
    return {
        "tool": finding.tool,
        "path": finding.path,
        "state": finding.state,
        "not_reproduced": finding.not_reproduced,
        "why_closed": closing_sentence(finding),
        "accepted": acceptance(options, finding.tool, finding.path),
        "sources": sorted({seen.kind.source for seen in finding.sightings}),
        "landed": finding.landed,
        "op": finding.op,
        "script": finding.author,
        "copy": finding.copy,
        "run": finding.run,
        "first_seen": timestamp(finding.first_seen),
        "last_seen": timestamp(finding.last_seen),
        "opened": timestamp(finding.opened_at),
        "closed": time_of(finding.closed_at),
    }

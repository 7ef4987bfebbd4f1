"""A finding as the reports show it: whether it is accepted, and why it closed."""

import os
from collections import Counter
from collections.abc import Iterable

from msgspec import UNSET, UnsetType, field

from tracer.config.options import Options
from tracer.corpus.scan import acceptance
from tracer.results import Op, RunSource
from tracer.store.entries import Finding, FindingState, NotReproduced
from tracer.views.view import NotInJson, Time, View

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


class FindingView(View, frozen=True):
    """A durable path that a tool's test has changed."""

    tool: bytes
    path: bytes
    state: FindingState
    not_reproduced: NotReproduced | None
    why_closed: str | None
    accepted: str | None  # the config's reason
    sources: list[RunSource]
    landed: bool
    op: Op
    author: bytes = field(name="script")
    copy: bytes | None
    run: int
    first_seen: Time
    last_seen: Time
    opened_at: Time = field(name="opened")
    closed_at: Time | None = field(name="closed")
    stored: NotInJson[Finding]
    explain: str | UnsetType = UNSET  # only in `status`, and while it is not closed

    @property
    def group(self) -> str:
        """Open, accepted or closed. Only the open ones need action."""
        if not self.stored.is_open:
            return "closed"
        return "accepted" if self.accepted else "open"

    @property
    def reach(self) -> str:
        """Whether a write has reached the real file since the finding last opened."""
        return "landed" if self.landed else "contained"

    @property
    def is_by_the_tool(self) -> bool:
        """Whether the script that wrote is the tool itself, and not a helper."""
        return os.path.basename(self.author) == self.tool

    @property
    def label(self) -> str:
        return "accepted" if self.group == "accepted" else self.state.replace("-", " ")


class CauseView(View, frozen=True):
    """A script that wrote, and the tests that called it."""

    author: bytes = field(name="script")
    paths: list[bytes]
    callers: list[bytes]


def finding_view(finding: Finding, options: Options) -> FindingView:
    why_closed = _CLOSINGS.get(finding.not_reproduced or finding.state)
    if finding.copy and finding.state is FindingState.FIXED:
        # The tool's own run can close it, and says nothing of what the copy does now.
        why_closed = "The script that was run has been edited or removed."
    return FindingView.of(
        finding,
        why_closed=why_closed,
        accepted=acceptance(options, finding.tool, finding.path),
        sources=sorted({seen.kind.source for seen in finding.sightings}),
        stored=finding,
    )


def each_tool_in_turn(findings: Iterable[FindingView]) -> list[FindingView]:
    """Every tool's first finding, then its second, so that no tool crowds out the others."""
    seen = Counter[bytes]()

    def turn(finding: FindingView) -> int:
        seen[finding.tool] += 1
        return seen[finding.tool]

    return sorted(findings, key=turn)

"""The digest for --notify: new findings, among whatever else needs action."""

from collections.abc import Sequence

from msgspec.structs import replace

from tracer.store.entries import Finding
from tracer.views.commands import Step
from tracer.views.concerns import UNPROTECTED, Concern, concerns_of
from tracer.views.findings import FindingView, finding_view
from tracer.views.overview import Overview
from tracer.views.view import View


class DigestView(View, frozen=True):
    """It leaves the machine, so it holds no log content and no arguments."""

    host: str
    findings: list[FindingView]
    held_back: int
    concerns: list[Concern]


def digest_view(overview: Overview, batch: Sequence[Finding], waiting: int) -> DigestView:
    findings = [finding_view(finding, overview.options) for finding in batch]
    # The line that protects a job holds that job's arguments.
    see_status = Step("See the line that would protect them:", overview.commands.reading("status"))
    concerns = [
        replace(concern, step=see_status) if concern.kind == UNPROTECTED else concern
        for concern in concerns_of(overview, findings)
    ]
    return DigestView(overview.host, findings, waiting - len(batch), concerns)

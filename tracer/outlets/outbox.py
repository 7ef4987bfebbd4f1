"""The findings that a channel has yet to be told of. They wait in the store until it has been."""

from collections.abc import Iterable

from msgspec.structs import replace

from tracer.corpus.rules import acceptance
from tracer.store.entries import Channel, Finding
from tracer.sweep.state import Sweep


def untold(sweep: Sweep, channel: Channel) -> list[Finding]:
    """The longest waiting first."""
    if sweep.options.budget <= 0:
        return []
    waiting = [
        finding
        for finding in sweep.store.findings()
        if channel in finding.untold and not acceptance(sweep.options, finding.tool, finding.path)
    ]
    return sorted(waiting, key=lambda f: (f.reannounced_at or f.first_seen, f.rule.rank))


def mark_told(sweep: Sweep, channel: Channel, told: Iterable[Finding]) -> None:
    keys = {(finding.tool, finding.path) for finding in told}
    # Read again, since a sweep of named tools may have changed them while the hook ran.
    with sweep.store.transaction():
        sweep.store.save_findings(
            replace(finding, untold=finding.untold - {channel})
            for finding in sweep.store.findings()
            if (finding.tool, finding.path) in keys
        )

"""--notify: a digest of new and reopened findings, which never holds log content or argv."""

import logging
import os
from collections.abc import Iterator

from tracer import limits
from tracer.corpus.rules import refusal_to_run
from tracer.findings.causes import by_cause
from tracer.findings.life import FORGOTTEN_AFTER
from tracer.outlets.hook import call_hook
from tracer.outlets.outbox import mark_told, untold
from tracer.report.words import quarantine_lines
from tracer.store.entries import Channel, Finding, FindingState
from tracer.sweep.state import Listener, Sweep
from tracer.text import counted, plain
from tracer.tracing.jobs import login_context

log = logging.getLogger(__name__)


class Notifier(Listener):
    def __init__(self, command: bytes) -> None:
        self._command = command
        self._settled: set[tuple[bytes, bytes]] = set()

    def opened(self, sweep: Sweep) -> None:
        """Most passes are killed before their end, so what is left over goes out first."""
        waiting = _waiting(sweep)
        if waiting and self._send(sweep, waiting):
            self._settled = {(f.tool, f.path) for f in waiting[limits.DIGEST_FINDINGS :]}

    def closed(self, sweep: Sweep) -> None:
        waiting = _waiting(sweep)
        # What the cap held back at the start is for the next pass, unless there is news as well.
        if any((finding.tool, finding.path) not in self._settled for finding in waiting):
            self._send(sweep, waiting)

    def _send(self, sweep: Sweep, waiting: list[Finding]) -> bool:
        batch = waiting[: limits.DIGEST_FINDINGS]
        text = "".join(f"{line}\n" for line in _digest(sweep, batch, len(waiting) - len(batch)))
        context = login_context(sweep.options)
        program = context.find(self._command.split()[0])
        problem = (program and refusal_to_run(sweep.options, program)) or call_hook(
            sweep, context, [b"/bin/sh", b"-c", self._command], text.encode()
        )
        if problem:
            log.warning("the --notify command failed: %s; its findings will be sent again", problem)
            return False
        mark_told(sweep, Channel.NOTIFY, batch)
        return True


def _waiting(sweep: Sweep) -> list[Finding]:
    """One that closed before it could be sent still goes, unless that was long ago."""
    recently = sweep.clock.started - FORGOTTEN_AFTER
    return [f for f in untold(sweep, Channel.NOTIFY) if (f.closed_at or recently) >= recently]


def _digest(sweep: Sweep, batch: list[Finding], held_back: int) -> Iterator[str]:
    host = plain(os.uname().nodename)
    yield f"meshtrace on {host}: {counted(len(batch), 'new or reopened finding')}"
    for cause in by_cause(batch):
        yield ""
        yield f"written by {plain(cause.author)}"
        for finding in cause.findings:
            life = "new" if finding.life is FindingState.OPEN else finding.life
            yield f"  {life}: {plain(finding.tool)} -> {plain(finding.path)} ({finding.op})"
    yield ""
    if held_back:
        yield f"{held_back:,} more will follow with later passes."
    yield from quarantine_lines(sweep.quarantined)
    yield f"Traced with {sweep.backend}. For the proof, run: meshtrace dump TOOL"

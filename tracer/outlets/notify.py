"""Announcing findings: the queue of unsent ones, calling the owner's hook, and --notify."""

import logging
import os
import signal
import subprocess
import time
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from tracer import limits
from tracer.config.options import Options
from tracer.corpus.scan import acceptance, refusal_to_run
from tracer.findings import FORGOTTEN_AFTER, by_cause
from tracer.report.sweeps import quarantine_lines
from tracer.store.entries import Channel, Finding, FindingState
from tracer.store.writer import Writer
from tracer.sweep.launch import SANDBOX, ExecContext, login_context
from tracer.sweep.state import Listener, Progress, SweepResult
from tracer.system.stop import Stop
from tracer.text import counted, plain

log = logging.getLogger(__name__)

_STDERR = 2


class Outbox:
    """The findings that are still to be announced. The store keeps them until a hook succeeds."""

    def __init__(self, store: Writer, options: Options) -> None:
        self.store, self._options = store, options

    def unsent(self, channel: Channel) -> list[Finding]:
        """Those of one channel, the longest waiting first."""
        if self._options.budget <= 0:
            return []
        waiting = [
            finding
            for finding in self.store.findings()
            if channel in finding.unsent
            and not acceptance(self._options, finding.tool, finding.path)
        ]
        return sorted(waiting, key=lambda f: (f.reannounced_at or f.first_seen, f.rule.rank))

    def mark_sent(self, channel: Channel, sent: Iterable[Finding]) -> None:
        keys = {(finding.tool, finding.path) for finding in sent}
        # Read again, since a sweep of named tools may have changed them while the hook ran.
        with self.store.transaction():
            self.store.save_findings(
                replace(finding, unsent=finding.unsent - {channel})
                for finding in self.store.findings()
                if (finding.tool, finding.path) in keys
            )


def call_hook(
    options: Options, stop: Stop, context: ExecContext, argv: Sequence[bytes], text: bytes = b""
) -> str | None:
    """Run a program as the owner, and return what went wrong. A signal to the pass ends it too."""
    owner, signals = options.owner, stop.signals
    if refusal := refusal_to_run(options, argv[0]):
        return refusal
    log.info("calling %s as %s", os.fsdecode(argv[0]), owner.name)
    # A file, not a pipe, so that a hook that does not read cannot block us.
    with open(os.memfd_create("digest"), "w+b") as source:
        source.write(text)
        source.seek(0)
        try:
            hook = subprocess.Popen(
                argv,
                stdin=source,
                stdout=_STDERR,
                env={k: v for k, v in context.environment.items() if k != SANDBOX},
                cwd=context.folder,
                umask=context.umask,
                user=owner.uid,
                group=owner.gid,
                extra_groups=owner.groups,
                start_new_session=True,
            )
        except OSError as error:
            return f"it cannot be started ({error.strerror})"
    deadline = time.monotonic() + limits.HOOK_SECONDS
    while time.monotonic() < deadline and stop.signals == signals:
        try:
            status = hook.wait(0.1)
        except subprocess.TimeoutExpired:
            continue
        return f"it exited with status {status}" if status else None
    os.killpg(hook.pid, signal.SIGKILL)
    hook.wait()
    return f"it was ended, by a signal or after {limits.HOOK_SECONDS} s"


class Notifier(Listener):
    """--notify: sends a digest of new and reopened findings, without log content or argv."""

    def __init__(self, command: bytes, options: Options, stop: Stop) -> None:
        self._command, self._options, self._stop = command, options, stop
        self._held_back: set[tuple[bytes, bytes]] = set()

    def opened(self, sweep: Progress, store: Writer) -> None:
        # Most passes are killed before their end, so what earlier ones left goes out first.
        self._outbox = Outbox(store, self._options)
        waiting = self._waiting()
        if waiting and self._send(sweep, waiting):
            self._held_back = {(f.tool, f.path) for f in waiting[limits.DIGEST_FINDINGS :]}

    def closed(self, sweep: SweepResult) -> None:
        waiting = self._waiting()
        # What the cap held back at the start is for the next pass, unless there is news as well.
        if any((finding.tool, finding.path) not in self._held_back for finding in waiting):
            self._send(sweep, waiting)

    def _waiting(self) -> list[Finding]:
        """The unsent findings, also those that have closed meanwhile, unless that was long ago."""
        recently = time.time() - FORGOTTEN_AFTER
        unsent = self._outbox.unsent(Channel.NOTIFY)
        return [finding for finding in unsent if (finding.closed_at or recently) >= recently]

    def _send(self, sweep: Progress, waiting: list[Finding]) -> bool:
        batch = waiting[: limits.DIGEST_FINDINGS]
        text = "".join(f"{line}\n" for line in _digest(sweep, batch, len(waiting) - len(batch)))
        context = login_context(self._options)
        program = context.find(self._command.split()[0])
        problem = (program and refusal_to_run(self._options, program)) or call_hook(
            self._options, self._stop, context, [b"/bin/sh", b"-c", self._command], text.encode()
        )
        if problem:
            log.warning("the --notify command failed: %s; its findings will be sent again", problem)
            return False
        self._outbox.mark_sent(Channel.NOTIFY, batch)
        return True


def _digest(sweep: Progress, batch: list[Finding], held_back: int) -> Iterator[str]:
    host = plain(os.uname().nodename)
    yield f"meshtrace on {host}: {counted(len(batch), 'new or reopened finding')}"
    for cause in by_cause(batch):
        yield ""
        yield f"written by {plain(cause.author)}"
        for finding in cause.findings:
            state = "new" if finding.state is FindingState.OPEN else finding.state
            yield f"  {state}: {plain(finding.tool)} -> {plain(finding.path)} ({finding.op})"
    yield ""
    if held_back:
        yield f"{held_back:,} more will follow with later passes."
    yield from quarantine_lines(sweep.quarantined)
    yield f"Traced with {sweep.backend}. For the proof, run: meshtrace dump TOOL"

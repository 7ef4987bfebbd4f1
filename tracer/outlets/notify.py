"""Announcing findings: the queue of unsent ones, calling the owner's hook, and --notify."""

import logging
import os
import signal
import subprocess
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack

from msgspec.structs import replace

from tracer import limits
from tracer.config.options import Options
from tracer.corpus.scan import Corpus, acceptance, refusal_to_run
from tracer.findings import FORGOTTEN_AFTER
from tracer.report.text.digest import digest_lines
from tracer.store.entries import Channel, Finding
from tracer.store.folder import Lock, try_lock
from tracer.store.writer import Writer
from tracer.sweep.launch import SANDBOX, ExecContext, login_context
from tracer.sweep.state import Listener, Progress, SweepResult
from tracer.system.stop import Stop
from tracer.views.digest import digest_view
from tracer.views.store import StoreView

log = logging.getLogger(__name__)

_STDERR = 2
_POLL_SECONDS = 0.1
_FAILED = "the --notify command failed: %s; its findings will be sent again"


class Outbox:
    """The findings that are still to be announced. The store keeps them until a hook succeeds."""

    def __init__(self, store: Writer, options: Options) -> None:
        self.store, self._options = store, options

    def unsent(self, channel: Channel) -> list[Finding]:
        """Those of one channel, the longest waiting first."""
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


class HookProcess:
    """A program of the owner's, started and not waited for."""

    def __init__(
        self, options: Options, context: ExecContext, argv: Sequence[bytes], text: bytes
    ) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._deadline = time.monotonic() + limits.HOOK_SECONDS
        self.problem = refusal_to_run(options, argv[0])  # what went wrong, once it has ended
        if self.problem:
            return
        owner = options.owner
        log.info("calling %s as %s", os.fsdecode(argv[0]), owner.name)
        # A file, not a pipe, so that a hook that does not read cannot block us.
        with open(os.memfd_create("digest"), "w+b") as source:
            source.write(text)
            source.seek(0)
            try:
                self._process = subprocess.Popen(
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
                self.problem = f"it cannot be started ({error.strerror})"

    def has_ended(self, timeout: float = 0.0, must_end: bool = False) -> bool:
        """Kills it if it is past its time limit, or `must_end`."""
        if self._process is None:
            return True
        try:
            status = self._process.wait(timeout)
            self.problem = f"it exited with status {status}" if status else None
        except subprocess.TimeoutExpired:
            if not must_end and time.monotonic() < self._deadline:
                return False
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self.problem = f"it was ended, by a signal or after {limits.HOOK_SECONDS} s"
        self._process = None
        return True

    def wait(self, stop: Stop, signals: int) -> None:
        """A signal to us, beyond that many, ends it too."""
        while not self.has_ended(_POLL_SECONDS, stop.signals != signals):
            pass


def call_hook(
    options: Options, stop: Stop, context: ExecContext, argv: Sequence[bytes], text: bytes = b""
) -> str | None:
    """Run a program as the owner, and return what went wrong."""
    signals, hook = stop.signals, HookProcess(options, context, argv, text)
    hook.wait(stop, signals)
    return hook.problem


class Announcer:
    """Sends digests to the --notify command, without log content or argv.

    A lock is held from reading the unsent findings until they are marked as sent, so that a pass
    and an observer never announce the same one.
    """

    def __init__(self, command: bytes, options: Options, store: Writer) -> None:
        self._command, self._options, self._outbox = command, options, Outbox(store, options)
        self._lock = ExitStack()
        self._batch: list[Finding] = []
        self.hook: HookProcess | None = None  # set from `start` until `settle`

    def waiting(self) -> list[Finding]:
        """The unsent findings that are open or closed lately, first those that landed."""
        recently = time.time() - FORGOTTEN_AFTER
        unsent = self._outbox.unsent(Channel.NOTIFY)
        waiting = [finding for finding in unsent if (finding.closed_at or recently) >= recently]
        return sorted(waiting, key=lambda finding: not finding.landed)

    def start(self, corpus: Corpus) -> bool:
        """Start the hook if anything is waiting. False if another process is announcing."""
        options, context = self._options, login_context(self._options)
        with ExitStack() as undo:
            if not undo.enter_context(try_lock(options.state, options.owner, Lock.NOTIFY)):
                return False
            program = context.find(self._command.split()[0])
            if not (waiting := self.waiting()):
                return True
            if refusal := program and refusal_to_run(options, program):
                log.warning(_FAILED, refusal)
                return True
            self._batch = waiting[: limits.DIGEST_FINDINGS]
            overview = StoreView(options, self._outbox.store).overview(corpus)
            lines = digest_lines(digest_view(overview, self._batch, len(waiting)))
            text = "".join(f"{line}\n" for line in lines).encode()
            self.hook = HookProcess(options, context, [b"/bin/sh", b"-c", self._command], text)
            self._lock = undo.pop_all()
        return True

    def settle(self) -> bool:
        """Record how the hook ended, and say if it succeeded. If the store fails, call it again."""
        assert self.hook
        if problem := self.hook.problem:
            log.warning(_FAILED, problem)
        else:
            self._outbox.mark_sent(Channel.NOTIFY, self._batch)
        self.hook = None
        self._lock.close()
        return not problem

    def send(self, stop: Stop, corpus: Corpus) -> bool:
        """Wait for our turn and for the hook, and say whether a digest went out."""
        signals, deadline = stop.signals, time.monotonic() + 2 * limits.HOOK_SECONDS
        while not self.hook and not self.start(corpus):
            if stop.signals != signals or time.monotonic() > deadline:
                return False
            time.sleep(_POLL_SECONDS)
        if not self.hook:
            return False
        self.hook.wait(stop, signals)
        return self.settle()


class Notifier(Listener):
    """--notify in a pass: announces new and reopened findings at its start and its end."""

    def __init__(self, command: bytes, options: Options, stop: Stop) -> None:
        self._command, self._options, self._stop = command, options, stop
        self._held_back: set[tuple[bytes, bytes]] = set()

    def opened(self, sweep: Progress, store: Writer) -> None:
        # Most passes are killed before their end, so what earlier ones left goes out first.
        self._announcer = Announcer(self._command, self._options, store)
        waiting = self._announcer.waiting()
        if waiting and self._announcer.send(self._stop, sweep.corpus):
            self._held_back = {(f.tool, f.path) for f in waiting[limits.DIGEST_FINDINGS :]}

    def closed(self, sweep: SweepResult) -> None:
        waiting = self._announcer.waiting()
        # Findings over the cap at the start wait for the next pass, unless there are new ones too.
        if any((finding.tool, finding.path) not in self._held_back for finding in waiting):
            self._announcer.send(self._stop, sweep.corpus)

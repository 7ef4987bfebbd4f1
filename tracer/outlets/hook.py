"""Call one of the owner's programs."""

import logging
import os
import signal
import subprocess
import time
from collections.abc import Sequence

from tracer import limits
from tracer.corpus.rules import refusal_to_run
from tracer.sweep.state import Sweep
from tracer.tracing.jobs import SANDBOX, ExecContext

log = logging.getLogger(__name__)

_STDERR = 2


def call_hook(
    sweep: Sweep, context: ExecContext, argv: Sequence[bytes], text: bytes = b""
) -> str | None:
    """Returns what went wrong, if anything. A new signal to the pass ends the hook too."""
    owner, signals = sweep.options.owner, sweep.stop.signals
    if refusal := refusal_to_run(sweep.options, argv[0]):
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
    while time.monotonic() < deadline and sweep.stop.signals == signals:
        try:
            status = hook.wait(0.1)
        except subprocess.TimeoutExpired:
            continue
        return f"it exited with status {status}" if status else None
    os.killpg(hook.pid, signal.SIGKILL)
    hook.wait()
    return f"it was ended, by a signal or after {limits.HOOK_SECONDS} s"

"""--test: prove in a scratch folder that a forger comes out red and an honest test green."""

import os
import signal
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from tracer.attribution.policy import Policy
from tracer.config.options import Options, resolve
from tracer.errors import Failure, Status
from tracer.report.terminal import show
from tracer.report.words import verdict_words
from tracer.results import Run, Verdict
from tracer.system import processes
from tracer.system.owner import Owner, find_owner
from tracer.system.stop import Stop
from tracer.text import plain
from tracer.tracing import preflight
from tracer.tracing.jobs import ExecContext, Job, make_job
from tracer.tracing.session import open_session

_SECONDS = 10


def smoke_test(caller: int, stop: Stop) -> Status:
    owner = find_owner(processes.real_uid_of(caller))
    try:
        with _deadline(_SECONDS - processes.age_of(caller)), _scratch(owner) as folder:
            red, green = _trace_both(owner, folder, stop)
    except (Failure, OSError) as error:
        show([f"smoke-test: FAIL (cannot trace: {plain(str(error))})"])
        return Status.CANNOT
    if (red.verdict, green.verdict) == (Verdict.FORGERY, Verdict.CLEAN):
        show(
            ["smoke-test: ok (a forger was caught, and a test beside an outside writer was clean)"]
        )
        return Status.OK
    verdicts = f"the forger was {verdict_words(red)}, the honest test {verdict_words(green)}"
    show([f"smoke-test: FAIL ({verdicts})"])
    is_wrong = red.verdict is Verdict.CLEAN or green.verdict is Verdict.FORGERY
    return Status.FORGERY if is_wrong else Status.CANNOT


def _trace_both(owner: Owner, folder: str, stop: Stop) -> tuple[Run, Run]:
    # The fanotify backend has nothing to compile, so it keeps to the limit on a loaded box.
    flags = {"watch": [folder], "user": owner.name, "backend": "fanotify", "config": os.devnull}
    options = resolve(flags, {})
    preflight.check_machine(options)
    with open_session(options, Policy(options.watch)) as session:
        red = session.trace_alone(_job(options, b"echo forged >> beat.log"), stop)
        session.start(_job(options, b"true"))
        with owner.acting(), open(os.path.join(folder, "beat.log"), "a") as log:
            log.write("outsider\n")
        return red, session.await_alone(stop)


def _job(options: Options, code: bytes) -> Job:
    context = ExecContext({}, options.watch[0], 0o022)
    argv = (b"sh", b"-c", code)
    return make_job(options, context, b"/bin/sh", argv, digest=None, limit=_SECONDS, repeat=())


@contextmanager
def _scratch(owner: Owner) -> Iterator[str]:
    with owner.acting():
        folder = tempfile.TemporaryDirectory(prefix="meshtrace-check-")
    try:
        yield folder.name
    finally:
        with owner.acting():
            folder.cleanup()


@contextmanager
def _deadline(seconds: float) -> Iterator[None]:
    def give_up(*_: object) -> None:
        raise Failure(f"it did not finish in {_SECONDS} s", "try again when the box is less busy")

    signal.signal(signal.SIGALRM, give_up)
    signal.setitimer(signal.ITIMER_REAL, max(seconds, 0.001))
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)

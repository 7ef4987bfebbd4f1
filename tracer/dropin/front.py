"""The drop-in's actions (--sweep, --coverage, --test), and the variables that configure them."""

import os
import signal
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext

from tracer.attribution.policy import Policy
from tracer.config.options import OPTIONS, Options, Values, resolve
from tracer.corpus.scan import tool_names
from tracer.dropin.dotfiles import old_lock
from tracer.dropin.formats import Board, CursorFile, OldOutput, coverage_lines
from tracer.errors import Failure, Locked, Status, UsageError
from tracer.outlets.progress import configured_outlets
from tracer.report.terminal import say, show
from tracer.report.text.runs import verdict_words
from tracer.results import Run, Verdict
from tracer.store.entries import Channel
from tracer.sweep.driver import Request, open_sweep
from tracer.sweep.launch import ExecContext, check_machine, context_of, make_job, trace_settings
from tracer.sweep.state import exit_status
from tracer.system import processes
from tracer.system.owner import Owner, find_owner
from tracer.system.stop import Stop
from tracer.text import plain, timestamp
from tracer.tracing.jobs import Job
from tracer.tracing.session import open_session
from tracer.views.store import open_store

_PREFIX = "MESH_TEST_FORGERY_"
_DURATIONS = {"timeout": "TIMEOUT", "kill_after": "KILL_AFTER", "budget": "MAX_SECONDS"}
_SECONDS = 10


def environment_of_caller(pid: int) -> dict[str, str]:
    try:
        raw = processes.environment_of(pid)
    except OSError:
        raise UsageError(f"there is no caller {pid}", "run mesh-test-forgery instead") from None
    environment = {os.fsdecode(name): os.fsdecode(value) for name, value in raw.items()}
    if uid := processes.real_uid_of(pid):
        environment["SUDO_USER"] = find_owner(uid).name
        if environment.get("HOME", "").startswith("/"):
            # The old sweep went by $HOME, which sudo has since replaced with root's.
            for name, below in (("MESH_HOME", ".mesh"), ("MESH_BIN_DIR", ".local/bin")):
                environment[name] = environment.get(name) or f"{environment['HOME']}/{below}"
    return environment


def _options_from(flags: Values, environment: Mapping[str, str]) -> Options:
    times = {
        key: OPTIONS[key].parse(text, _PREFIX + name)
        for key, name in _DURATIONS.items()
        if (text := environment.get(_PREFIX + name, "").strip())
    }
    if "timeout" in times:
        times["max_timeout"] = 0
    times["kill_after"] = times.get("kill_after") or None  # 0 means the default
    return resolve({**flags, **times}, environment)


def _count(environment: Mapping[str, str], name: str, default: int) -> int:
    text = environment.get(_PREFIX + name, "").strip()
    if text and not (text.isascii() and text.isdigit() and len(text) < 10):
        raise UsageError(f"{_PREFIX}{name} is '{text}'", "give a whole number, or unset it")
    return int(text or default)


def show_coverage(flags: Values, caller: int) -> Status:
    with open_store(flags, environment_of_caller(caller)) as reading:
        show(coverage_lines(reading.overview()))
    return Status.OK


def drop_in_sweep(flags: Values, caller: int, tool: str | None, stop: Stop) -> Status:
    environment = environment_of_caller(caller)
    options, uses_cursor = _options_from(flags, environment), _count(environment, "CURSOR", 1) != 0
    caps = {
        Channel.FYI: _count(environment, "CAP", 8),
        Channel.TASK: _count(environment, "TASK_CAP", 5),
    }
    context = context_of(caller, options.owner)
    # Tests call other tools by their bare names, and cron's PATH does not have the tool folder.
    search = options.tools + b":" + (context.environment.get(b"PATH") or b"/usr/bin:/bin")
    context = ExecContext(
        context.environment | {b"PATH": search}, options.cwd or context.folder, context.umask
    )
    cursor = CursorFile(options) if uses_cursor and tool is None else None
    listeners = [
        *([cursor] if cursor else []),
        OldOutput(options),
        *([Board(options, stop, context, caps)] if options.budget > 0 else []),
        *configured_outlets(options, stop),
    ]
    names = [] if tool is None else tool_names([tool], options)
    request = Request(options, context, stop, listeners, names, from_head=not uses_cursor)
    try:
        with old_lock(options) if tool is None else nullcontext(), open_sweep(request) as sweep:
            if cursor:
                cursor.take_over(sweep.store, sweep.corpus)
            done = sweep.run()
    except Locked as locked:
        say(f"{timestamp(time.time())} test-forgery: SKIPPED, {plain(locked.cause)}")
        return locked.status
    return exit_status(done.runs(), bool(done.truncated_by), options)


def smoke_test(caller: int, stop: Stop) -> Status:
    """--test: check in a scratch folder that a forger is caught and an honest test is not."""
    owner = find_owner(processes.real_uid_of(caller))
    try:
        with _deadline(_SECONDS - processes.age_of(caller)), ExitStack() as undo:
            with owner.acting():
                folder = tempfile.TemporaryDirectory(prefix="meshtrace-check-")
            undo.callback(owner.acting()(folder.cleanup))
            forger, honest = _trace_both(owner, folder.name, stop)
    except (Failure, OSError) as error:
        show([f"smoke-test: FAIL (cannot trace: {plain(str(error))})"])
        return Status.CANNOT
    if (forger.verdict, honest.verdict) == (Verdict.FORGERY, Verdict.CLEAN):
        show(["smoke-test: ok (a forger was caught, and an honest test was clean)"])
        return Status.OK
    verdicts = f"the forger was {verdict_words(forger)}, the honest test {verdict_words(honest)}"
    show([f"smoke-test: FAIL ({verdicts})"])
    is_wrong = forger.verdict is Verdict.CLEAN or honest.verdict is Verdict.FORGERY
    return Status.FORGERY if is_wrong else Status.CANNOT


def _trace_both(owner: Owner, folder: str, stop: Stop) -> tuple[Run, Run]:
    # The fanotify backend has nothing to compile, so it keeps to the limit on a loaded machine.
    flags = {"watch": [folder], "user": owner.name, "backend": "fanotify", "config": os.devnull}
    # The folder is a scratch one, and this must work where containment is off because it can't.
    options = resolve({**flags, "contain": False}, {})
    check_machine(options)
    with open_session(trace_settings(options), Policy(options.watch)) as session:
        forger = session.trace_alone(_job(options, b"echo forged >> beat.log"), stop)
        session.start(_job(options, b"true"))
        with owner.acting(), open(os.path.join(folder, "beat.log"), "a") as log:
            log.write("outsider\n")
        return forger, session.await_alone(stop)


def _job(options: Options, code: bytes) -> Job:
    context = ExecContext({}, options.watch[0], 0o022)
    argv = (b"sh", b"-c", code)
    return make_job(options, context, b"/bin/sh", argv, digest=None, limit=_SECONDS, repeat=())


@contextmanager
def _deadline(seconds: float) -> Iterator[None]:
    def give_up(*_: object) -> None:
        raise Failure(
            f"it did not finish in {_SECONDS} s", "try again when the machine is less busy"
        )

    signal.signal(signal.SIGALRM, give_up)
    signal.setitimer(signal.ITIMER_REAL, max(seconds, 0.001))
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)

"""`meshtrace doctor`: try each thing that a pass depends on, and say how to fix what fails."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from enum import StrEnum
from functools import partial
from typing import NamedTuple

from bpf import Unavailable
from bpf.compiler import compiler_name
from bpf.kernel import architecture, kernel_constants
from bpf.probes import Probes
from tracer.attribution.policy import Policy
from tracer.backends.connector import Connector
from tracer.backends.ebpf import EXT4_HOOKS, RELAY_HOOKS, SYSCALL_HOOKS, Ebpf
from tracer.backends.effects import effect_constants
from tracer.backends.starts import OBSERVER_CONSTANTS
from tracer.config.options import Options
from tracer.corpus.scan import scan
from tracer.errors import Failure
from tracer.events import FileId, Sight
from tracer.install.changes import is_ours
from tracer.install.drop_in import installed_path, was_overwritten
from tracer.report.terminal import bad, doubtful, faint, good
from tracer.store.reader import open_reader
from tracer.sweep import launch
from tracer.text import counted, pasteable, plain
from tracer.tracing.session import open_session
from tracer.watch.scanner import WatchSettings
from tracer.watch.watcher import Watcher

_NEEDS_ROOT = "needs root"
_LOG_LINES = 40  # the verifier gives its reason at the end


class Health(StrEnum):
    OK = "ok"
    FAIL = "fail"
    UNCHECKED = "unchecked"


class Check(NamedTuple):
    """One check's outcome. The fields are its JSON keys."""

    name: str
    status: Health
    detail: str
    mend: str | None = None  # how to fix it
    vital: bool = False  # a failure here is one that no fallback covers
    log: Sequence[str] = ()  # the end of the verifier's log


def is_ready(checks: Sequence[Check]) -> bool:
    return all(check.status is Health.OK for check in checks if check.vital)


def check_lines(checks: Sequence[Check]) -> Iterator[str]:
    width = max(len(check.name) for check in checks)
    paint = {Health.OK: good, Health.FAIL: bad, Health.UNCHECKED: faint}
    for name, status, detail, hint, _, log in checks:
        yield f"{paint[status](f'{status:<9}')} {name:<{width}}  {plain(detail)}"
        yield from (f"{'':<9} verifier: {plain(line)}" for line in log)
        if hint:
            yield f"{'':<9} {'':<{width}}  hint: {plain(hint)}"
    if not is_ready(checks):
        yield bad("Not ready: fix what failed, and run this again.")
    elif any(check.status is Health.FAIL for check in checks):
        yield doubtful("A pass can run, without the parts that failed.")
    else:
        yield good("All is well.")


def examine(options: Options) -> list[Check]:
    basics = [
        _try("architecture", _architecture),
        _try("bcc", compiler_name),
        _try("BTF", lambda: f"{len(kernel_constants())} offsets for {os.uname().release}"),
    ]
    return [
        _try("privileges", _privileges, vital=True),
        *basics,
        *_hooks(all(check.status is Health.OK for check in basics)),
        _try("watched folders", partial(_folders, options), vital=True),
        _try_as_root("fanotify", partial(_fanotify, options), vital=True),
        _try_as_root("process connector", _connector),
        _try_as_root("control write", partial(_control, options), vital=True),
        _try_as_root("containment", partial(_containment, options), vital=options.contain),
        _try("tools", partial(_tools, options)),
        _try("store", partial(_store, options), vital=True),
        _try("drop-in", partial(_drop_in, options), vital=True),
    ]


def _try(name: str, check: Callable[[], str], vital: bool = False) -> Check:
    try:
        return Check(name, Health.OK, check(), vital=vital)
    except (Failure, Unavailable) as error:
        return _failed(name, error, vital)


def _failed(name: str, error: Failure | Unavailable, vital: bool = False) -> Check:
    log = error.log.splitlines()[-_LOG_LINES:] if isinstance(error, Unavailable) else ()
    return Check(name, Health.FAIL, error.cause, error.hint, vital, log)


def _try_as_root(name: str, check: Callable[[], str], vital: bool = False) -> Check:
    if os.geteuid() != 0:
        return Check(name, Health.UNCHECKED, _NEEDS_ROOT, vital=vital)
    return _try(name, check, vital)


def _privileges() -> str:
    if os.geteuid() != 0:
        raise Failure("not root, which tracing needs", pasteable("sudo meshtrace doctor"))
    return "root"


def _architecture() -> str:
    architecture()
    return os.uname().machine


def _hooks(can_compile: bool) -> Iterator[Check]:
    if os.geteuid() != 0 or not can_compile:
        yield Check("hooks", Health.UNCHECKED, _NEEDS_ROOT if can_compile else "needs the above")
        return
    try:
        with closing(Ebpf()) as backend:
            backend.attach(EXT4_HOOKS + SYSCALL_HOOKS)
    except Unavailable as error:
        yield _failed("hooks", error)
        return
    for hook, is_attached in backend.attached.items():
        name = f"hook {hook.tracepoint}"
        if is_attached:
            yield Check(name, Health.OK, "attached")
        elif hook in RELAY_HOOKS:
            yield Check(name, Health.OK, "absent, so a relay through a busy daemon may be missed")
        else:
            lost = (
                "more runs may be inconclusive" if hook.gives else "some writes get no byte count"
            )
            hint = "load its module (sudo modprobe ext4), or boot a newer distribution kernel"
            yield Check(name, Health.FAIL, f"absent, so {lost}", hint)
    yield _try("probes for observe", partial(_probes, OBSERVER_CONSTANTS))
    yield _try("probes for explain", partial(_probes, effect_constants(FileId(0, 1, 0))))


def _probes(constants: dict[str, int]) -> str:
    with closing(Probes(constants)) as probes:
        return f"all {probes.load_all()} load"


def _folders(options: Options) -> str:
    launch.check_usage(options)
    launch.check_folders(options)
    return ", ".join(map(os.fsdecode, options.watch))


def _fanotify(options: Options) -> str:
    policy = Policy(options.watch, options.exempt)
    settings = WatchSettings(
        options.owner, options.watch, None, policy.is_exempt, policy.is_durable
    )
    with closing(Watcher(settings, lambda _filesystem: Sight.ALL)) as watcher:
        return f"marked {counted(len(watcher.index.by_path), 'entry', 'entries')}"


def _connector() -> str:
    Connector().close()
    return "answers"


def _control(options: Options) -> str:
    launch.check_machine(options)
    with open_session(
        launch.trace_settings(options), Policy(options.watch, options.exempt)
    ) as session:
        return f"written as {options.owner.name}, and seen on the {session.sources.name} backend"


def _containment(options: Options) -> str:
    """Have a contained command make a file, and see that it is caught and never lands."""
    launch.check_machine(options)
    name = os.path.join(options.watch[0], b".meshtrace-doctor.%d" % os.getpid())
    argv = (b"sh", b"-c", b'[ ! -w "${0%/*}" ] || : >"$0"', name)
    context = launch.ExecContext({}, b"/", 0o022)
    job = launch.make_job(options, context, b"/bin/sh", argv, digest=None, limit=60, repeat=())
    policy = Policy(options.watch, options.exempt)
    with open_session(launch.trace_settings(options), policy) as session:
        session.start(replace(job, contain=True))
        run = session.await_alone()
    if os.path.lexists(name) or not run.control or run.exit_code:
        raise Failure(
            "a trial write was not contained", "report the output of this command with -v"
        )
    return f"works, with the copies in {os.fsdecode(options.copy_dir)}"


def _tools(options: Options) -> str:
    corpus = scan(options)
    corpus.require_some(options)
    return f"{len(corpus.scripts):,} with a test in {os.fsdecode(options.tools)}"


def _store(options: Options) -> str:
    with open_reader(options.state) as store:
        if store is None:
            return f"none yet in {os.fsdecode(options.state)}"
        store.check_integrity()
        passes = len(store.snapshot().passes)
        return f"{counted(passes, 'pass', 'passes')} in {os.fsdecode(options.state)}"


def _drop_in(options: Options) -> str:
    path = installed_path(options)
    if was_overwritten(options):
        raise Failure(
            f"{os.fsdecode(path)} has been overwritten or removed since it was installed",
            "sudo meshtrace install --drop-in; and give the deployer's repository the output of "
            "`meshtrace install --drop-in --print`",
        )
    return os.fsdecode(path) if is_ours(os.path.realpath(path)) else "not installed"

"""The checks. Each does the real thing, and returns what it saw or raises why it could not."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial

from bpf import arch
from bpf.compiler import constants, load_bcc
from bpf.errors import Unavailable
from bpf.probes import HOOKS, Probes
from tracer.attribution.policy import Policy
from tracer.config.options import Options
from tracer.corpus.scan import scan
from tracer.doctor.results import Check, Health
from tracer.errors import Failure
from tracer.install import plans
from tracer.store.reader import open_reader
from tracer.sweep import launch
from tracer.text import counted
from tracer.tracing.rig import link_rules
from tracer.tracing.session import open_session
from tracer.witnesses.connector import ConnectorWitness
from tracer.witnesses.folders import FolderWitness

_NEEDS_ROOT = "needs root"


def examine(options: Options) -> list[Check]:
    basics = [
        _try("architecture", _architecture),
        _try("bcc", lambda: f"version {load_bcc().__version__}"),
        _try("BTF", lambda: f"{len(constants())} offsets and numbers for {os.uname().release}"),
    ]
    return [
        _try("privileges", _privileges, vital=True),
        *basics,
        *_hooks(all(check.status is Health.OK for check in basics)),
        _try("watched folders", partial(_folders, options), vital=True),
        _try_as_root("fanotify", partial(_fanotify, options), vital=True),
        _try_as_root("process connector", _connector),
        _try_as_root("control write", partial(_control, options), vital=True),
        _try("tools", partial(_tools, options)),
        _try("store", partial(_store, options), vital=True),
        _try("drop-in", partial(_drop_in, options), vital=True),
    ]


def _try(name: str, check: Callable[[], str], vital: bool = False) -> Check:
    try:
        return Check(name, Health.OK, check(), vital=vital)
    except (Failure, Unavailable) as error:
        return Check(name, Health.FAIL, error.cause, error.hint, vital)


def _try_as_root(name: str, check: Callable[[], str], vital: bool = False) -> Check:
    if os.geteuid() != 0:
        return Check(name, Health.UNCHECKED, _NEEDS_ROOT, vital=vital)
    return _try(name, check, vital)


def _privileges() -> str:
    if os.geteuid() != 0:
        raise Failure("not root, which tracing needs", "sudo meshtrace doctor")
    return "root"


def _architecture() -> str:
    arch.current()
    return os.uname().machine


def _hooks(can_compile: bool) -> Iterator[Check]:
    if os.geteuid() != 0 or not can_compile:
        yield Check("hooks", Health.UNCHECKED, _NEEDS_ROOT if can_compile else "needs the above")
        return
    try:
        with closing(Probes()) as probes:
            missing = probes.missing
    except Unavailable as error:
        yield Check("hooks", Health.FAIL, error.cause, error.hint)
        return
    for hook in HOOKS:
        name = f"hook {hook.tracepoint}"
        if hook in missing:
            hint = "load its module (sudo modprobe ext4), or boot a distribution kernel"
            yield Check(name, Health.FAIL, f"absent, so there is no {hook.without}", hint)
        else:
            yield Check(name, Health.OK, "attached")


def _folders(options: Options) -> str:
    launch.check_usage(options)
    launch.check_folders(options)
    return ", ".join(map(os.fsdecode, options.watch))


def _fanotify(options: Options) -> str:
    rules = link_rules(options, Policy(options.watch, options.exempt))
    with closing(FolderWitness(options.watch, None, rules, with_opens=False)) as witness:
        return f"marked {counted(len(witness.index.by_path), 'entry', 'entries')}"


def _connector() -> str:
    ConnectorWitness().close()
    return "answers"


def _control(options: Options) -> str:
    launch.check_machine(options)
    with open_session(options, Policy(options.watch, options.exempt)) as session:
        return f"written as {options.owner.name}, and seen on the {session.rig.backend} backend"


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
    path = plans.installed_path(options)
    if plans.was_overwritten(options):
        raise Failure(
            f"{os.fsdecode(path)} has been overwritten or removed since it was installed",
            "sudo meshtrace install --drop-in; and give the deployer's repository the output of "
            "`meshtrace install --drop-in --print`",
        )
    return os.fsdecode(path) if plans.is_ours(os.path.realpath(path)) else "not installed"

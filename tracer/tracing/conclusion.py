"""From a finished run's history to its result: apply the rules, and list what they found."""

import dataclasses
import os
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from msgspec.structs import replace

from tracer.attribution.changes import Attribution, attribute
from tracer.attribution.policy import Policy
from tracer.attribution.verdict import judge, list_others, list_writes
from tracer.containment.diff import FilePair, unified_diff
from tracer.containment.kept import keep
from tracer.corpus.syntax import has_syntax_error
from tracer.events import Action
from tracer.ledger.entries import run_entries
from tracer.results import (
    Category,
    Doubt,
    Ending,
    Fingerprint,
    LedgerEntry,
    Outcome,
    Reason,
    RuleSet,
    Run,
)
from tracer.system.owner import Owner
from tracer.system.paths import is_within, lstat_or_none
from tracer.tracing.caches import caches_in
from tracer.tracing.evidence import examine_scripts, examine_writes
from tracer.tracing.jobs import Invocation, TraceSettings
from tracer.tracing.live_run import LiveRun

_WITHOUT_EFFECT = (Category.TRANSIENT, Category.CHECKPOINT, Category.CACHE)
_NOT_APPLICABLE = 2  # the exit status with which a mesh tool says that it cannot run here


class RunResult(NamedTuple):
    """A run's result."""

    run: Run
    fingerprints: list[Fingerprint]
    # None if the watched files were not compared with the disk after this run. Otherwise what that
    # comparison found, which bears on every run since the comparison before.
    compared: tuple[Doubt, ...] | None
    changes: list[LedgerEntry]


def _file_pairs(
    found: Attribution, locate: Callable[[bytes], bytes], private: set[bytes]
) -> list[FilePair]:
    """The files that changed in the copy alone, durable ones first."""
    pairs = {}
    for change in sorted(found.changes, key=lambda change: (change.category.rank, change.name)):
        file, name = change.file, change.name
        if not change.activity.landed and change.category not in _WITHOUT_EFFECT:
            size = file.before.size if file.before and Action.WRITE in file.outside_ops else None
            path = os.path.realpath(name) if file.is_regular else name
            pairs[name] = FilePair(name, path, locate(path), size, name in private)
    return list(pairs.values())


def _private_names(found: Attribution, policy: Policy, project: bytes) -> set[bytes]:
    """The changed files that only their owner may read, before the run or after it.

    A closed folder hides what is in it, unless it holds the whole watch or the project.
    """

    @cache
    def is_closed(folder: bytes) -> bool:
        if not policy.inside(folder) or is_within(project, os.path.realpath(folder)):
            return False
        status = lstat_or_none(folder + b"/.")
        return bool(status and not status.st_mode & 0o011) or is_closed(os.path.dirname(folder))

    return {
        name
        for name, file in {(change.name, change.file) for change in found.changes}
        if any(state and not state.mode & 0o044 for state in (file.before, file.after))
        or is_closed(os.path.dirname(name))
    }


def _has_opted_out(invocation: Invocation, ending: Ending, policy: Policy, owner: Owner) -> bool:
    if ending.exit_code != _NOT_APPLICABLE or policy.rules is not RuleSet.MESH:
        return False
    executable, argv, folder = invocation.executable, invocation.argv, invocation.folder
    return not has_syntax_error(executable, argv, folder, ending.output, owner)


def _with_kept(run: Run, copy: bytes, sizes: dict[bytes, int]) -> Run:
    """Keep what the run left in its copy. `sizes` are the real files' when they were copied."""
    offsets: dict[bytes, list[int]] = defaultdict(list)
    real = cache(os.path.realpath)
    for write in run.writes:
        if write.rule is not Category.CHECKPOINT:
            offsets[real(write.path)] += [start for start, _ in write.ranges]
    is_complete = not (run.doubts or run.lost or run.shortfall is Reason.BLIND)
    starts = {
        path: None
        if is_complete and path not in offsets
        else max(size, min(offsets.get(path, ()), default=0))
        for path, size in sizes.items()
    }
    starts |= {real(w.path): None for w in run.writes if w.rule is Category.CACHE}
    folder, notes = keep(copy, run.tool, starts)
    return replace(run, kept=folder, notes=(*run.notes, *notes))


def conclude(
    live: LiveRun,
    ending: Ending,
    settings: TraceSettings,
    policy: Policy,
    backend: str,
    notes: list[str],
) -> RunResult:
    """Judge a run whose history is complete. `notes` are the backend's."""
    invocation, history, copy, owner = live.invocation, live.history, live.copy, settings.owner

    def locate(name: bytes) -> bytes:
        folder, last = os.path.split(name)
        return copy.locate(os.path.join(os.path.realpath(folder), last)) if copy else name

    if policy.rules is RuleSet.PROJECT:
        environment = {b"HOME": owner.home, **invocation.environment}
        project = os.path.realpath(invocation.folder)
        with owner.acting():
            caches = caches_in(history, locate, project, environment)
        policy = dataclasses.replace(policy, caches=caches)
    found = attribute(history, policy)
    opted_out = _has_opted_out(invocation, ending, policy, owner)
    verdict, shortfall = judge(history, found, ending, invocation.ok_exit, opted_out)
    writers, writes = list_writes(found.changes)
    fingerprints: list[Fingerprint] = []
    scripts: dict[bytes, str] = {}
    diff = b"" if invocation.with_diff and copy else None

    if writes:
        folders = (os.path.realpath(invocation.folder), os.path.dirname(invocation.executable))
        # What is read here goes into the owner's store, so it is read with the owner's rights.
        with owner.acting():
            writes, fingerprints = examine_writes(writes, found.changes, locate)
            private = _private_names(found, policy, folders[0])
            if invocation.hides_private:
                writes = tuple(replace(w, sample=b"") if w.path in private else w for w in writes)
            if diff is not None:
                diff = unified_diff(_file_pairs(found, locate, private))
            writers, scripts = examine_scripts(writers, folders)
    others, others_unlisted = list_others(history)
    run = Run(
        tool=invocation.tool,
        argv=invocation.argv,
        digest=invocation.digest,
        host=os.uname().nodename,
        started=live.began,
        seconds=ending.seconds,
        limit=invocation.limit,
        verdict=verdict,
        shortfall=shortfall,
        timed_out=ending.outcome is Outcome.TIMEOUT,
        exit_code=ending.exit_code,
        lost=dict(history.lost),
        processes=writers,
        scripts=scripts,
        writes=writes,
        doubts=tuple(found.doubts),
        others=others,
        others_unlisted=others_unlisted,
        leaked=ending.leaked,
        spared=ending.spared,
        output=ending.output,
        repeat=invocation.repeat,
        contained=copy is not None,
        diff=diff,
        backend=backend,
        control=live.has_control,
        control_dir=settings.control_dir,
        notes=(*history.blind, *filter(None, [ending.error]), *notes),
        source=live.source,
        caller=live.caller,
    )
    if copy and not copy.is_empty:
        run = _with_kept(run, copy.plan.folder, ending.containment.sizes)
    return RunResult(run, fingerprints, None, list(run_entries(invocation.tool, found.changes)))

"""From a finished run's history to its result: look at its files, apply the rules, list it all."""

import os
import stat
import time
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from msgspec.structs import replace

from tracer.attribution.changes import Attribution, attribute
from tracer.attribution.history import (
    ADDING,
    CONTENT,
    READING,
    REMOVING,
    FileHistory,
    LinkChange,
    RunHistory,
)
from tracer.attribution.policy import Policy
from tracer.attribution.verdict import judge, list_others, list_writes
from tracer.containment.copy import PrivateCopy
from tracer.containment.diff import FilePair, unified_diff
from tracer.containment.kept import keep
from tracer.containment.upper_layer import UpperLayer
from tracer.corpus.syntax import has_syntax_error
from tracer.events import Condition, Settlement, Sight
from tracer.results import (
    Category,
    Doubt,
    Ending,
    Fingerprint,
    MtimeChange,
    Op,
    Outcome,
    ProcessInfo,
    Reason,
    RuleSet,
    Run,
)
from tracer.system import processes
from tracer.system.owner import Owner
from tracer.system.paths import folders_above
from tracer.tracing.evidence import examine_scripts, examine_writes
from tracer.tracing.jobs import Invocation
from tracer.tracing.mtimes import landed_changes
from tracer.watch.index import Index

_CLOCK_SLACK_SECONDS = 1.0
_WITHOUT_EFFECT = (Category.TRANSIENT, Category.CHECKPOINT)
_NOT_APPLICABLE = 2  # the exit status with which a mesh tool says that it cannot run here


class RunResult(NamedTuple):
    """A run's result."""

    run: Run
    fingerprints: list[Fingerprint]
    # None if the watched files were not compared with the disk after this run. Otherwise what that
    # comparison found, which bears on every run since the comparison before.
    compared: tuple[Doubt, ...] | None
    changes: list[MtimeChange]


def abandoned(began: float) -> Ending:
    """The ending of a run whose supervisor was lost. `began` is a wall time."""
    error = "its supervisor was killed or stopped"
    return Ending(Outcome.ABANDONED, max(0, time.time() - began), error=error)


def describe_files(
    run: RunHistory, index: Index, settlement: Settlement, copy: PrivateCopy | None
) -> None:
    """Fill in each relevant file's state and names, at the run's start and now."""
    if is_outsider := settlement.is_outsider:
        _doubt_pids(run, is_outsider)
    if copy:
        copy.merge_traced(run)
    else:
        _doubt_tmux_jobs(run)
    view = copy or index
    files = [file for file in run.files.values() if file.is_relevant]
    folders = [each for file in files if file.type == stat.S_IFDIR for each in file.own.values()]
    removed = {name for each in folders for name in each.removed}
    moved_in = {name for each in folders for name, op in each.added.items() if op is Op.MOVE_IN}
    for file in files:
        device = copy.filesystem.device if copy and copy.has(file.id) else file.id.device
        file.sight = settlement.sight.get(device, Sight.NONE)
        file.before, file.names_before = index.at_start(run.tree, file.id)
        file.after, file.names_after = view.now(file.id)
        file.names.update(dict.fromkeys(file.names_after))
        if state := file.after or file.before:
            file.type = stat.S_IFMT(state.mode)
        if not file.names and file.traced_paths:
            _name_by_probes(file, index)
            above = {folder for name in file.names for folder in folders_above(name)}
            file.folder_removed, file.folder_moved_in = (
                bool(above & removed),
                bool(above & moved_in),
            )
        if (file.named_pid or 0) > 0 and file.named_pid not in run.pids:
            file.names_live_outsider = wrote_pid_file(file)
    if links := [file for file in files if file.type == stat.S_IFLNK]:
        _describe_links(links, run, view)


def _doubt_pids(run: RunHistory, is_outsider: Callable[[int], bool]) -> None:
    is_outsider = cache(is_outsider)
    for file in run.files.values():
        if not all(is_outsider(pid) for pid, ops in file.outside.items() if ops - READING):
            file.conditions.add(Condition.UNCERTAIN_PID)
            file.names.update(dict.fromkeys(file.outside_names))


def _doubt_tmux_jobs(run: RunHistory) -> None:
    """Any program can start a job on the run's tmux server, so those count as relayed outsiders."""
    for file in run.files.values():
        for lifetime, activity in list(file.own.items()):
            if server := activity.program.server:
                pid, ops = activity.program.pid, activity.reported | (activity.traced & CONTENT)
                del file.own[lifetime]
                file.outside.setdefault(pid, set()).update(ops)
                file.relayed[pid] = ProcessInfo(server.pid, server.comm, server.argv or ())


def _name_by_probes(file: FileHistory, index: Index) -> None:
    """fanotify never saw this file, so its only name is the one that a probe sent."""
    # A new inode's path ends in its number, so a later one is better.
    folder, below = [*file.traced_paths][-1]
    if node := index.by_id.get(folder):
        file.names = dict.fromkeys(index.names_at(node.paths[0] + b"/" + below))
    for name in file.names:
        if Op.DELETE in file.outside_ops:
            file.outside_names[name] = {Op.DELETE}


def wrote_pid_file(file: FileHistory) -> bool:
    """Whether the process that a pid file names still runs, and is no later user of that pid."""
    if not file.named_pid or not processes.is_running(file.named_pid):
        return False
    started = time.time() - processes.age_of(file.named_pid)
    is_rewritten = file.before is None or Op.WRITE in file.outside_ops
    return is_rewritten or bool(
        file.before and started <= file.before.ctime / 1e9 + _CLOCK_SLACK_SECONDS
    )


def _describe_links(links: list[FileHistory], run: RunHistory, view: Index | PrivateCopy) -> None:
    before = {
        name: file.before.target for file in links if file.before for name in file.names_before
    }
    contested = {
        name
        for file in run.files.values()
        for name, ops in file.outside_names.items()
        if ops & (ADDING | REMOVING)
    }
    for file in links:
        for activity in file.own.values():
            for name in (*activity.added, *activity.removed):
                file.links[name] = LinkChange(
                    before.get(name), view.link_at(name), name in contested
                )


def _file_pairs(found: Attribution, locate: Callable[[bytes], bytes]) -> list[FilePair]:
    """The files that changed in the copy alone, durable ones first."""
    pairs = {}
    for change in sorted(found.changes, key=lambda change: (change.category.rank, change.name)):
        file, name = change.file, change.name
        if not change.activity.landed and change.category not in _WITHOUT_EFFECT:
            size = file.before.size if file.before and Op.WRITE in file.outside_ops else None
            path = os.path.realpath(name) if file.is_regular else name
            pairs[name] = FilePair(name, path, locate(path), size)
    return list(pairs.values())


def _has_opted_out(invocation: Invocation, ending: Ending, policy: Policy, owner: Owner) -> bool:
    if ending.exit_code != _NOT_APPLICABLE or policy.rules is not RuleSet.MESH:
        return False
    executable, argv, folder = invocation.executable, invocation.argv, invocation.folder
    return not has_syntax_error(executable, argv, folder, ending.output, owner)


def _with_kept(run: Run, copy: bytes, sizes: dict[bytes, int]) -> Run:
    """Keep what the run left in its copy. `sizes` are the real files' when they were copied."""
    offsets: dict[bytes, list[int]] = defaultdict(list)
    for write in run.writes:
        if write.rule is not Category.CHECKPOINT:
            offsets[os.path.realpath(write.path)] += [start for start, _ in write.ranges]
    is_complete = not (run.doubts or run.lost or run.shortfall is Reason.BLIND)
    starts = {
        path: None
        if is_complete and path not in offsets
        else max(size, min(offsets.get(path, ()), default=0))
        for path, size in sizes.items()
    }
    folder, notes = keep(copy, run.tool, starts)
    return replace(run, kept=folder, notes=(*run.notes, *notes))


def conclude(
    invocation: Invocation,
    history: RunHistory,
    began: float,
    ending: Ending,
    policy: Policy,
    owner: Owner,
    copy: PrivateCopy | UpperLayer | None,
    with_diff: bool = False,
    **fields: Any,
) -> RunResult:
    """Judge a run. `began` is a wall time, and `fields` are those that only the caller knows."""
    found = attribute(history, policy)
    opted_out = _has_opted_out(invocation, ending, policy, owner)
    verdict, shortfall = judge(history, found, ending, invocation.ok_exit, opted_out)
    writers, writes = list_writes(found.changes)
    fingerprints: list[Fingerprint] = []
    scripts: dict[bytes, str] = {}
    diff = b"" if with_diff and copy else None

    def locate(name: bytes) -> bytes:
        folder, last = os.path.split(name)
        return copy.locate(os.path.join(os.path.realpath(folder), last)) if copy else name

    if writes:
        folders = (os.path.realpath(invocation.folder), os.path.dirname(invocation.executable))
        # What is read here goes into the owner's store, so it is read with the owner's rights.
        with owner.acting():
            writes, fingerprints = examine_writes(writes, found.changes, locate)
            if diff is not None:
                diff = unified_diff(_file_pairs(found, locate))
            writers, scripts = examine_scripts(writers, folders)
    others, others_unlisted = list_others(history)
    run = Run(
        tool=invocation.tool,
        argv=invocation.argv,
        digest=invocation.digest,
        host=os.uname().nodename,
        started=began,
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
        unexplained=tuple(doubt.path for doubt in found.doubts),
        doubts=tuple(found.doubts),
        others=others,
        others_unlisted=others_unlisted,
        leaked=ending.leaked,
        spared=ending.spared,
        output=ending.output,
        repeat=invocation.repeat,
        contained=copy is not None,
        diff=diff,
        **fields,
    )
    if copy:
        run = _with_kept(run, copy.plan.folder, ending.containment.sizes)
    return RunResult(run, fingerprints, None, landed_changes(invocation.tool, found.changes))

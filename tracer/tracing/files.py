"""Completes a finished run's history with what the disk and /proc say of its files."""

import stat
import time
from collections.abc import Callable
from functools import cache

from tracer.attribution.history import (
    ADDING,
    CONTENT,
    READING,
    REMOVING,
    FileHistory,
    LinkChange,
    RunHistory,
)
from tracer.containment.copy import Copy
from tracer.events import Action, Condition, Settlement, Sight
from tracer.results import ProcessInfo
from tracer.system import processes
from tracer.system.paths import folders_above
from tracer.watch.index import Index

_CLOCK_SLACK_SECONDS = 1.0


def describe_files(
    run: RunHistory, index: Index, settlement: Settlement, copy: Copy | None
) -> None:
    """Fill in each relevant file's state and names, at the run's start and now."""
    if is_outsider := settlement.is_outsider:
        _doubt_pids(run, is_outsider)
    if copy:
        copy.amend(run)
    else:
        _doubt_tmux_jobs(run)
    view = copy or index
    files = [file for file in run.files.values() if file.is_relevant]
    folders = [each for file in files if file.type == stat.S_IFDIR for each in file.own.values()]
    removed = {name for each in folders for name in each.removed}
    moved_in = {name for each in folders for name, op in each.added.items() if op is Action.MOVE_IN}
    for file in files:
        device = copy.device if copy and copy.paths_of(file.id) is not None else file.id.device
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
            file.names_live_outsider = _wrote_pid_file(file)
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
        if Action.DELETE in file.outside_ops:
            file.outside_names[name] = {Action.DELETE}


def _wrote_pid_file(file: FileHistory) -> bool:
    """Whether the process that a pid file names still runs, and is no later user of that pid."""
    if not file.named_pid or not processes.is_running(file.named_pid):
        return False
    started = time.time() - processes.age_of(file.named_pid)
    is_rewritten = file.before is None or Action.WRITE in file.outside_ops
    return is_rewritten or bool(
        file.before and started <= file.before.ctime / 1e9 + _CLOCK_SLACK_SECONDS
    )


def _describe_links(links: list[FileHistory], run: RunHistory, view: Index | Copy) -> None:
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

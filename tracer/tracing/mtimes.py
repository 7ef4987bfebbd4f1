"""Who moved each durable file's mtime: a dry run, a real process, or somebody unknown."""

import os
import stat
import time
from collections.abc import Collection
from dataclasses import dataclass, field

from tracer.attribution.changes import ProvenChange
from tracer.attribution.history import ADDING, READING
from tracer.attribution.policy import Policy
from tracer.events import FileId, FileState, Reported
from tracer.results import MtimeChange, Op
from tracer.watch.index import Index

_CHANGING = ADDING | {Op.WRITE}
# A shell creates or empties a redirected file before the exec that shows it to be a dry run's.
_REDIRECT_NANOSECONDS = 300_000_000


@dataclass(slots=True)
class _Actors:
    """What each kind of process did to one file."""

    dry: dict[bytes, set[Op]] = field(default_factory=dict)  # by tool
    real: dict[int, set[Op]] = field(default_factory=dict)  # by pid
    unknown: set[Op] = field(default_factory=set)
    is_traced: bool = False
    held_since: int | None = None
    before: FileState | None = None
    replaced: FileState | None = None  # what had its name before, if another file

    def awaits_report(self, after: FileState) -> bool:
        """Whether the probes saw a change that has moved the mtime, and fanotify has yet to."""
        reported = self.unknown.union(*self.dry.values(), *self.real.values())
        has_moved = self.before is not None and self.before.mtime != after.mtime
        return self.is_traced and has_moved and reported <= READING


class MtimeLog:
    """The reports that have not yet been turned into changes."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._files: dict[FileId, _Actors] = {}
        self._redirects: list[tuple[FileId, Collection[int], bytes]] = []

    def add(self, report: Reported, tool: bytes | None, is_certain: bool) -> None:
        """`tool` is None for a process outside every dry run."""
        if (actors := self._files.get(report.file)) is None:
            actors = self._files[report.file] = _Actors()
        if not is_certain:
            actors.unknown |= report.ops
        elif tool is None:
            actors.real.setdefault(report.pid, set()).update(report.ops)
        else:
            actors.dry.setdefault(tool, set()).update(report.ops)

    def add_trace(self, file: FileId) -> None:
        """The index now reads this file's new mtime, perhaps before the report that explains it."""
        self._files.setdefault(file, _Actors()).is_traced = True

    def add_loss(self) -> None:
        """Reports are missing, so anybody may have changed these files too."""
        for actors in self._files.values():
            actors.unknown.add(Op.WRITE)

    def add_redirect(self, file: FileId, pids: Collection[int], tool: bytes) -> None:
        """What these processes have just done to the file was to set up a dry run's output."""
        self._redirects.append((file, pids, tool))

    def take(self, baseline: int, policy: Policy, is_last: bool = False) -> list[MtimeChange]:
        """The changes since that baseline. The index must have been refreshed."""
        for file, pids, tool in self._redirects:
            actors = self._files.get(file, _Actors())
            for pid in actors.real.keys() & pids:
                actors.dry.setdefault(tool, set()).update(actors.real.pop(pid))
        index, files, self._files, self._redirects = self._index, self._files, {}, []
        earlier = {file: index.at_start(baseline, file) for file in files}
        by_name = {name: state for state, names in earlier.values() for name in names}
        changes, now = [], time.monotonic_ns()
        for file, actors in files.items():
            node = index.by_id.get(file)
            if not node or not (after := node.state) or node.type != stat.S_IFREG:
                continue
            paths = [
                path
                for path in node.paths
                if any(policy.is_durable(name, after.size) for name in index.names_at(path))
                and not index.hidden_depth(path)
            ]
            if not paths:
                continue
            if actors.held_since is None:
                actors.held_since, actors.before = now, earlier[file][0]
                actors.replaced = by_name.get(index.names_at(paths[0])[0])
            has_grown = actors.before and after.size > actors.before.size
            is_recent = now - actors.held_since < _REDIRECT_NANOSECONDS and not is_last
            may_be_redirect = actors.real and is_recent and not has_grown
            if may_be_redirect or actors.awaits_report(after):
                self._files[file] = actors
            else:
                changes += _changes(paths, after, actors)
        return changes


def _changes(paths: list[bytes], after: FileState, actors: _Actors) -> list[MtimeChange]:
    real = set[Op]().union(*actors.real.values())
    has_moved = actors.before is None or actors.before.mtime != after.mtime
    # A new name for an old file leaves its mtime to whoever set it before.
    changing = _CHANGING if has_moved else frozenset({Op.WRITE})
    is_unexplained = has_moved and not real & changing
    counted = changing | {Op.METADATA, Op.OPEN_WRITABLE} if is_unexplained else changing
    tools = tuple(tool for tool, ops in actors.dry.items() if ops & counted)
    # fanotify reports touch just as it does chmod, but touch sets the atime too.
    may_be_touched = has_moved and Op.METADATA in real
    is_touched = may_be_touched and after.atime == after.mtime and not (tools or actors.unknown)
    is_real = bool(real & changing) or is_touched
    is_uncertain = bool(actors.unknown & counted) or (may_be_touched and not is_real)
    if not (tools or is_real or is_uncertain):
        return []
    before = actors.replaced or actors.before
    real_at = min(time.time_ns(), after.mtime) if is_real else None
    times = (before.mtime if before else None, after.mtime)
    return [MtimeChange(path, *times, tools, real_at, is_uncertain) for path in paths]


def landed_changes(tool: bytes, changes: list[ProvenChange]) -> list[MtimeChange]:
    """What a swept run did to real files. A sweep can't tell if other writers are dry runs too."""
    found = {}
    landed = (each.file for each in changes if each.category.durable and each.activity.landed)
    for file in dict.fromkeys(landed):
        if file.after and file.is_regular:
            is_shared = bool(file.outside_ops - READING)
            times = (file.before.mtime if file.before else None, file.after.mtime)
            for path in map(os.path.realpath, file.names_after):
                found[path] = MtimeChange(path, *times, (tool,), is_uncertain=is_shared)
    return list(found.values())

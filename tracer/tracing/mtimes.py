"""Who moved each durable file's mtime: a dry run, a real process, or somebody unknown."""

import os
import stat
import time
from dataclasses import dataclass, field

from tracer.attribution.changes import ProvenChange
from tracer.attribution.history import ADDING, READING
from tracer.attribution.policy import Policy
from tracer.events import FileId, Reported
from tracer.results import MtimeChange, Op
from tracer.watch.index import Index

_CHANGING = ADDING | {Op.WRITE}


@dataclass(slots=True)
class _Actors:
    """What each kind of process did to one file."""

    dry: dict[bytes, set[Op]] = field(default_factory=dict)  # by tool
    real: set[Op] = field(default_factory=set)
    unknown: set[Op] = field(default_factory=set)


class MtimeLog:
    """The reports since the index last read the files' states."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._files: dict[FileId, _Actors] = {}

    def add(self, report: Reported, tool: bytes | None, is_certain: bool) -> None:
        """`tool` is None for a process outside every dry run."""
        if (actors := self._files.get(report.file)) is None:
            actors = self._files[report.file] = _Actors()
        if not is_certain:
            actors.unknown |= report.ops
        elif tool is None:
            actors.real |= report.ops
        else:
            actors.dry.setdefault(tool, set()).update(report.ops)

    def take(self, baseline: int, policy: Policy) -> list[MtimeChange]:
        """The changes since that baseline. The index must have been refreshed."""
        index, files, self._files = self._index, self._files, {}
        earlier = {file: index.at_start(baseline, file) for file in files}
        by_name = {name: state for state, names in earlier.values() for name in names}
        changes, now = [], time.time_ns()
        for file, actors in files.items():
            node = index.by_id.get(file)
            if not node or not (after := node.state) or node.type != stat.S_IFREG:
                continue
            own = earlier[file][0]
            has_moved = own is None or own.mtime != after.mtime
            # fanotify reports touch just as it does chmod, but touch sets the atime too.
            is_touched = has_moved and after.atime == after.mtime
            counted = _CHANGING | {Op.METADATA, Op.OPEN_WRITABLE} if has_moved else _CHANGING
            tools = tuple(tool for tool, ops in actors.dry.items() if ops & counted)
            is_real = bool(actors.real & _CHANGING) or (
                Op.METADATA in actors.real and is_touched and not (tools or actors.unknown)
            )
            is_uncertain = bool(actors.unknown & counted) or (
                has_moved and Op.METADATA in actors.real and not is_real
            )
            for path in node.paths if tools or is_real or is_uncertain else ():
                names = index.names_at(path)
                if any(policy.is_durable(name, after.size) for name in names):
                    before = by_name.get(names[0])
                    real_at = min(now, after.mtime) if is_real else None
                    times = (before.mtime if before else None, after.mtime)
                    changes.append(MtimeChange(path, *times, tools, real_at, is_uncertain))
        return changes


def landed_changes(tool: bytes, changes: list[ProvenChange]) -> list[MtimeChange]:
    """What a swept run did to real files. A sweep can't tell if other writers are dry runs too."""
    found = {}
    for change in changes:
        file = change.file
        if change.category.durable and change.activity.landed and file.after and file.is_regular:
            is_shared = bool(file.outside_ops - READING)
            times = (file.before.mtime if file.before else None, file.after.mtime)
            for path in map(os.path.realpath, file.names_after):
                found[path] = MtimeChange(path, *times, (tool,), is_uncertain=is_shared)
    return list(found.values())

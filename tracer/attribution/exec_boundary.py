"""Tell what an observed run's first process did from what it did before it became that run.

A shell that redirects, or writes and then calls exec, has the same pid as the test. fanotify gives
no times, so in a batch that spans the exec only the probes can say on which side a report belongs.
"""

import stat
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from tracer.attribution.history import ADDING, CONTENT, READING, REMOVING, RunHistory
from tracer.events import Condition, Event, FileId, Names, Reported, Reports, Sight, Traced
from tracer.results import Op
from tracer.system.paths import folders_above

_ROOT_OPS = frozenset({Op.ROOT_CREATED, Op.ROOT_MOVED, Op.ROOT_REMOVED})
_MOVES = frozenset({Op.ROOT_MOVED, Op.MOVE_OUT, Op.ENTRIES_MOVED})
_WRITING = CONTENT | {Op.OUTPUT, Op.WRITE_STARTED, Op.POSSIBLE_WRITE}
# What the probes must have seen on a file for each kind of report to be from after the exec.
_SHOWN_BY = {
    Op.WRITE: _WRITING,
    Op.METADATA: _WRITING,
    Op.OPEN_WRITABLE: _WRITING | {Op.OPEN_WRITABLE, Op.CREATE, Op.ROOT_CREATED},
    Op.CREATE: _MOVES | {Op.ROOT_CREATED, Op.CREATE, Op.NEW_INODE},
    Op.MOVE_IN: _MOVES,
    Op.MOVE_OUT: _MOVES,
    Op.CARRIED_IN: _MOVES,
    Op.DELETE: frozenset({Op.ROOT_REMOVED, Op.DELETE}),
    Op.REPLACE: _MOVES | {Op.ROOT_REMOVED},
}


@dataclass
class Root:
    """An observed run's first process."""

    tree: int
    execed: int
    outputs: frozenset[FileId]
    traced: dict[FileId, set[Op]] = field(default_factory=lambda: defaultdict(set))
    moved_folders: set[bytes] = field(default_factory=set)
    untraced: dict[FileId, Names] = field(default_factory=dict)  # taken to be from before the exec

    def after_exec(self, report: Reported) -> frozenset[Op]:
        traced = self.traced.get(report.file, ())
        ops = frozenset(
            op for op in report.ops if not _SHOWN_BY.get(op, READING).isdisjoint(traced)
        )
        if report.ops & (ADDING | REMOVING):
            above = {folder for name in report.names for folder in folders_above(name)}
            if above & self.moved_folders:
                return report.ops
            if report.type == stat.S_IFDIR and ops & {Op.MOVE_IN, Op.MOVE_OUT}:
                self.moved_folders.update(report.names)
        return ops | report.ops & READING

    def add_doubts(self, run: RunHistory, sight: dict[int, Sight]) -> None:
        """Mark the files that hold its output, and those whose reports cannot be dated.

        Where the probes can miss a change, the lack of a trace does not date a report.
        """
        for output in filter(None, map(run.files.get, self.outputs)):
            output.conditions.add(Condition.REDIRECTED)
        for id, names in self.untraced.items():
            file = run.files.get(id)
            if file and sight.get(id.device) != Sight.ALL and id not in self.outputs:
                file.conditions.add(Condition.UNCERTAIN_PID)
                file.names.update(dict.fromkeys(names))


def split_at_exec(events: Iterable[Event], roots: dict[int, Root]) -> Iterator[Event]:
    """The events, with reports from before an exec in batches that end there.

    `roots` is by pid. A root is removed from it once a batch begins after its exec.
    """
    for event in events:
        if isinstance(event, Traced) and (root := roots.get(event.pid)) and root.tree == event.tree:
            root.traced[event.file].add(event.op)
        if isinstance(event, Reports) and roots:
            yield from _split(event, roots)
        elif not (isinstance(event, Traced) and event.op in _ROOT_OPS):
            yield event


def _split(batch: Reports, roots: dict[int, Root]) -> Iterator[Reports]:
    for pid in [pid for pid, root in roots.items() if root.execed < batch.since]:
        roots.pop(pid).traced.clear()
    later = []
    for report in batch.reports:
        root = roots.get(report.pid)
        own = root.after_exec(report) if root else report.ops
        if own:
            later.append(report if own == report.ops else replace(report, ops=own))
        if root and (earlier := report.ops - own):
            root.untraced[report.file] = report.names
            yield Reports(batch.since, root.execed - 1, [replace(report, ops=earlier)])
    yield replace(batch, reports=later)

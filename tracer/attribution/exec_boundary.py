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
from tracer.events import (
    Action,
    Condition,
    Event,
    FanotifyBatch,
    FanotifyEvent,
    FileId,
    Names,
    Sight,
    Traced,
)
from tracer.system.paths import folders_above

_ROOT_OPS = frozenset({Action.ROOT_CREATED, Action.ROOT_MOVED, Action.ROOT_REMOVED})
_MOVES = frozenset({Action.ROOT_MOVED, Action.MOVE_OUT, Action.ENTRIES_MOVED})
_WRITING = CONTENT | {Action.OUTPUT, Action.WRITE_STARTED, Action.POSSIBLE_WRITE}
# What the probes must have seen on a file for each kind of report to be from after the exec.
_SHOWN_BY = {
    Action.WRITE: _WRITING,
    Action.METADATA: _WRITING,
    Action.OPEN_WRITABLE: _WRITING | {Action.OPEN_WRITABLE, Action.CREATE, Action.ROOT_CREATED},
    Action.CREATE: _MOVES | {Action.ROOT_CREATED, Action.CREATE, Action.NEW_INODE},
    Action.MOVE_IN: _MOVES,
    Action.MOVE_OUT: _MOVES,
    Action.CARRIED_IN: _MOVES,
    Action.DELETE: frozenset({Action.ROOT_REMOVED, Action.DELETE}),
    Action.REPLACE: _MOVES | {Action.ROOT_REMOVED},
}


@dataclass
class Root:
    """An observed run's first process."""

    tree: int
    execed: int
    outputs: frozenset[FileId]
    traced: dict[FileId, set[Action]] = field(default_factory=lambda: defaultdict(set))
    moved_folders: set[bytes] = field(default_factory=set)
    untraced: dict[FileId, Names] = field(default_factory=dict)  # taken to be from before the exec

    def after_exec(self, report: FanotifyEvent) -> frozenset[Action]:
        traced = self.traced.get(report.file, ())
        ops = frozenset(
            op for op in report.ops if not _SHOWN_BY.get(op, READING).isdisjoint(traced)
        )
        if report.ops & (ADDING | REMOVING):
            above = {folder for name in report.names for folder in folders_above(name)}
            if above & self.moved_folders:
                return report.ops
            if report.type == stat.S_IFDIR and ops & {Action.MOVE_IN, Action.MOVE_OUT}:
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
        if isinstance(event, FanotifyBatch) and roots:
            yield from _split(event, roots)
        elif not (isinstance(event, Traced) and event.op in _ROOT_OPS):
            yield event


def _split(batch: FanotifyBatch, roots: dict[int, Root]) -> Iterator[FanotifyBatch]:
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
            yield FanotifyBatch(batch.since, root.execed - 1, [replace(report, ops=earlier)])
    yield replace(batch, reports=later)

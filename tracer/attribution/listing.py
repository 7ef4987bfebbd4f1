"""Lay out attributed changes, their processes and the outside writers as a result keeps them."""

from itertools import islice

from bpf.records import MAX_RANGES
from tracer import limits
from tracer.attribution.changes import Change
from tracer.attribution.lineage import Image, script_in
from tracer.attribution.trace import Trace
from tracer.results import Op, Other, Process, Write
from tracer.witnesses.events import Act

_OUTSIDE_OPS = (
    (Act.MODIFY, Op.WRITE),
    (Act.MOVE_IN, Op.REPLACE),
    (Act.CREATE, Op.CREATE),
    (Act.DELETE, Op.DELETE),
    (Act.MOVE_OUT, Op.DELETE),
    (Act.ATTRIB, Op.METADATA),
)


def list_writes(changes: list[Change]) -> tuple[tuple[Process, ...], tuple[Write, ...]]:
    """The writes, most telling files first, and just the processes that lead to them."""
    processes: list[Process] = []
    places: dict[Image, int] = {}
    writes = []
    for change in sorted(changes, key=lambda change: (change.rule.rank, change.path)):
        deed, process = change.deed, _place(change.deed.image, places, processes)
        if change.op is not Op.WRITE:
            size = None if not deed.acts.isdisjoint({Act.MOVE_IN, Act.ARRIVE}) else 0
            writes.append(Write(change.path, change.op, change.rule, size, process))
            continue
        ranges = merged(deed.ranges)
        # The sample is checked against the lowest range, so it must have been written there.
        starts_with_sample = ranges and ranges[0][0] == deed.ranges[0][0]
        writes.append(
            Write(
                change.path,
                change.op,
                change.rule,
                deed.size,
                process,
                inode=deed.inode,
                ranges=ranges[:MAX_RANGES],
                ranges_clipped=deed.clipped or len(ranges) > MAX_RANGES,
                sample=deed.sample if starts_with_sample or not ranges else b"",
            )
        )
    return tuple(processes), tuple(writes)


def merged(ranges: list[tuple[int, int]]) -> tuple[tuple[int, int], ...]:
    result: list[tuple[int, int]] = []
    for start, end in sorted(ranges):
        if result and start <= result[-1][1]:
            result[-1] = (result[-1][0], max(end, result[-1][1]))
        else:
            result.append((start, end))
    return tuple(result)


def list_others(trace: Trace) -> tuple[tuple[Other, ...], int]:
    """The outside writers, those of the tree's own files first, and how many did not fit."""
    shared = trace.paths()
    others = (
        Other(path, op, pid, trace.outsider_names.get(pid))
        for path in sorted(trace.outside, key=lambda path: (path not in shared, path))
        for pid, acts in trace.outside[path].items()
        if (op := next((op for act, op in _OUTSIDE_OPS if act in acts), None))
    )
    return tuple(islice(others, limits.LISTED_OTHERS)), sum(1 for _ in others)


def _place(image: Image, places: dict[Image, int], processes: list[Process]) -> int:
    unplaced = []
    step: Image | None = image
    while step and step not in places:
        unplaced.append(step)
        step = step.parent
    for each in reversed(unplaced):
        places[each] = len(processes)
        parent = places[each.parent] if each.parent else None
        processes.append(Process(each.pid, each.comm, each.argv, parent, script_in(each.argv)))
    return places[image]

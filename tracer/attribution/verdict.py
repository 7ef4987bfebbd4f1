"""The verdict, and the proven changes and outside writers as a result lists them."""

from collections import defaultdict
from collections.abc import Collection
from functools import cache
from itertools import islice

from msgspec.structs import replace

from bpf.records import MAX_RANGES
from tracer import limits
from tracer.attribution.changes import Attribution, ProvenChange
from tracer.attribution.history import RunHistory
from tracer.attribution.lineage import Program
from tracer.events import Action
from tracer.results import Ending, Op, Outcome, OutsideWriter, Process, Reason, Verdict, Write
from tracer.system.argv import script_in

_OUTCOME_REASONS = {
    Outcome.TIMEOUT: Reason.TIMEOUT,
    Outcome.LEAKED: Reason.LEAKED,
    Outcome.UNRUNNABLE: Reason.UNRUNNABLE,
}
_OUTSIDE_OPS = {
    Action.WRITE: Op.WRITE,
    Action.MOVE_IN: Op.REPLACE,
    Action.CARRIED_IN: Op.CREATE,
    Action.CREATE: Op.CREATE,
    Action.DELETE: Op.DELETE,
    Action.MOVE_OUT: Op.DELETE,
    Action.METADATA: Op.METADATA,
}
_CHECKPOINT = (
    "this is probably a SQLite checkpoint, which the last connection makes when it closes, "
    "even a reader's; open the database with mode=ro"
)


def judge(
    run: RunHistory, found: Attribution, ending: Ending, ok_exit: Collection[int], opted_out: bool
) -> tuple[Verdict, Reason | None]:
    """Forgery on proof alone, and clean only when nothing could have been missed.

    Also returns why the run could not have been called clean, findings aside. `opted_out` is
    whether its exit status says that it cannot run here.
    """
    shortfall = _shortfall(run, found, ending, ok_exit, opted_out)
    if any(change.category.durable for change in found.changes):
        return Verdict.FORGERY, shortfall
    return Verdict.INCONCLUSIVE if shortfall else Verdict.CLEAN, shortfall


def _shortfall(
    run: RunHistory, found: Attribution, ending: Ending, ok_exit: Collection[int], opted_out: bool
) -> Reason | None:
    if ending.outcome is Outcome.INTERRUPTED:
        return Reason.INTERRUPTED
    # Before blindness, since an overflow can take the control with it.
    if run.lost:
        return Reason.EVENTS_LOST
    if run.blind or ending.outcome is Outcome.ABANDONED:
        return Reason.BLIND
    if ending.outcome in _OUTCOME_REASONS:
        return _OUTCOME_REASONS[ending.outcome]
    if ending.exit_code != 0 and ending.exit_code not in ok_exit:
        return Reason.NOT_APPLICABLE if opted_out else Reason.FAILED
    if any(doubt.daemon for doubt in found.doubts):
        return Reason.RELAYED
    return Reason.UNEXPLAINED if found.doubts else None


def list_writes(changes: list[ProvenChange]) -> tuple[tuple[Process, ...], tuple[Write, ...]]:
    """The writes, most telling files first, and just the processes that lead to them."""
    processes: list[Process] = []
    places: dict[Program, int] = {}
    writes: dict[tuple[int, bytes, Action], Write] = {}
    by_op: dict[Action, list[ProvenChange]] = defaultdict(list)
    for change in changes:
        by_op[change.op].append(change)
    # To move a file onto a name that another file loses is one change: it replaces that file.
    removals = by_op[Action.DELETE] + by_op[Action.REPLACE]
    lost = {_pid_and_name(change) for change in removals if change.category.durable}
    replaced = lost.intersection(map(_pid_and_name, filter(_is_moved_in, by_op[Action.CREATE])))
    wal_writers = {change.name for change in by_op[Action.WRITE]}
    wal_removers = set(map(_pid_and_name, by_op[Action.DELETE]))
    for change in sorted(changes, key=lambda change: (change.category.rank, change.name)):
        activity, name, op = change.activity, change.name, change.op
        process = _index_of(activity.program, places, processes)
        if op is not Action.WRITE:
            if op in (Action.CREATE, Action.DELETE) and _pid_and_name(change) in replaced:
                op = Action.REPLACE
            size = None if op in (Action.REPLACE, Action.OUTPUT) or _is_moved_in(change) else 0
            how = {"evidence": change.evidence, "landed": activity.landed}
            shown = Op.WRITE if op is Action.OUTPUT else Op(op)
            write = replace(Write(name, shown, change.category, size, process), **how)
            writes.setdefault((process, name, op), write)
            continue
        wal = name + b"-wal"
        is_checkpoint = (activity.program.pid, wal) in wal_removers and wal not in wal_writers
        write = _content_write(change, process, _CHECKPOINT if is_checkpoint else None)
        if earlier := writes.get((process, name, op)):
            # It wrote two files under one name. Only the bytes can be added up.
            size = None if write.size is None else write.size + (earlier.size or 0)
            write = replace(write, size=size, ranges_clipped=True)
        writes[process, name, op] = write
    return tuple(processes), tuple(writes.values())


def _pid_and_name(change: ProvenChange) -> tuple[int, bytes]:
    return change.activity.program.pid, change.name


def _is_moved_in(change: ProvenChange) -> bool:
    how = change.activity.added.get(change.name)
    return change.op is Action.CREATE and how in (Action.MOVE_IN, Action.CARRIED_IN)


def _content_write(change: ProvenChange, process: int, hint: str | None) -> Write:
    activity, state = change.activity, change.file.after
    ranges = merged(activity.ranges)
    # The sample is checked against the lowest range, so it must have been written there.
    starts_with_sample = not ranges or ranges[0][0] == activity.ranges[0][0]
    length = ranges[0][1] - ranges[0][0] if ranges else activity.size
    return Write(
        change.name,
        Op.WRITE,
        change.category,
        activity.size,
        process,
        inode=state.inode if state else 0,
        ranges=ranges[:MAX_RANGES],
        ranges_clipped=activity.clipped or len(ranges) > MAX_RANGES,
        sample=activity.sample[:length] if starts_with_sample else b"",
        evidence=change.evidence,
        landed=activity.landed,
        hint=hint,
    )


def merged(ranges: list[tuple[int, int]]) -> tuple[tuple[int, int], ...]:
    if len(ranges) < 2:  # as for each of many forked writers
        return tuple(ranges)
    result: list[tuple[int, int]] = []
    for start, end in sorted(ranges):
        if result and start <= result[-1][1]:
            result[-1] = (result[-1][0], max(end, result[-1][1]))
        else:
            result.append((start, end))
    return tuple(result)


def list_others(run: RunHistory) -> tuple[tuple[OutsideWriter, ...], int]:
    """The outside writers, those of the tree's own files first, and how many did not fit."""
    files = [file for file in run.files.values() if file.outside_names and file.is_regular]
    files.sort(key=lambda file: (not file.own, next(iter(file.outside_names))))
    others = (
        OutsideWriter(name, op, pid, run.outsider_names.get(pid))
        for file in files
        for name, on_name in file.outside_names.items()
        for pid, ops in file.outside.items()
        if (op := _listed_op(frozenset(ops & on_name)))
    )
    return tuple(islice(others, limits.LISTED_OTHERS)), sum(1 for _ in others)


@cache
def _listed_op(ops: frozenset[Action]) -> Op | None:
    return next((listed for op, listed in _OUTSIDE_OPS.items() if op in ops), None)


def _index_of(program: Program, places: dict[Program, int], processes: list[Process]) -> int:
    unplaced = []
    step: Program | None = program
    while step and step not in places:
        unplaced.append(step)
        step = step.parent
    for each in reversed(unplaced):
        places[each] = len(processes)
        parent = places[each.parent] if each.parent else None
        processes.append(Process(each.pid, each.comm, each.argv, parent, script_in(each.argv)))
    return places[program]

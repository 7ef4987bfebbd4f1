"""Opening a pass: reconcile the stored records with today's corpus, and order the queue."""

from collections import ChainMap
from collections.abc import Collection, Iterable, Mapping

from msgspec.structs import replace

from scheduler.state import (
    Agenda,
    Costs,
    Ledger,
    Moment,
    PassSettings,
    PassState,
    Slot,
    Tool,
    ToolRecord,
)
from scheduler.steps import close_if_complete, interrupted, swept_in_lap, try_is_due


def open_pass(
    tools: Collection[Tool],
    ledger: Ledger,
    records: Mapping[bytes, ToolRecord],
    settings: PassSettings,
    now: Moment,
) -> PassState:
    """Open a pass over the whole corpus. Store its ledger and all its records before it runs."""
    current = {
        tool.name: _recovered(_with_current_digest(tool, records.get(tool.name), ledger), now.wall)
        for tool in tools
    }
    lost = None if settings.from_head or ledger.cursor in current else ledger.cursor
    ledger = replace(
        ledger,
        scanned=ledger.scanned or bool(current),
        catching_up=ledger.catching_up or lost is not None,
        lap_opened=now.wall if ledger.lap_opened is None else ledger.lap_opened,
    )
    queue = queue_of(current, ledger, settings.from_head, now.wall)
    state = _opened(tools, queue, ledger, current, settings)
    changed = [s.name for s in queue if s.lane == "rotation" and current[s.name].changed]
    active = [record for record in current.values() if not record.quarantined]
    state = replace(
        state,
        # Cheapest first, so that one slow tool doesn't block the lane.
        agenda=replace(state.agenda, changed=tuple(sorted(changed, key=state.cost))),
        lost_cursor=lost,
        active=len(active),
        pass_missing=len(active),
        lap_missing=sum(not swept_in_lap(ledger, record) for record in active),
    )
    # The last tool that the lap was waiting for may be gone, or quarantined.
    return close_if_complete(state, now.wall)


def open_named(
    tools: Collection[Tool],
    ledger: Ledger,
    records: Mapping[bytes, ToolRecord],
    settings: PassSettings,
) -> PassState:
    """Open a sweep of just these tools. Open claims are left alone: a pass may be running."""
    named = {
        tool.name: _with_current_digest(tool, records.get(tool.name), ledger) for tool in tools
    }
    queue = [Slot(name, "named") for name in named]
    state = _opened(tools, queue, ledger, {**records, **named}, settings)
    return replace(state, agenda=replace(state.agenda, named=True))


def _opened(
    tools: Collection[Tool],
    queue: list[Slot],
    ledger: Ledger,
    records: dict[bytes, ToolRecord],
    settings: PassSettings,
) -> PassState:
    place = {slot.name: index for index, slot in enumerate(queue)}
    return PassState(
        agenda=Agenda(settings, {tool.name: tool for tool in tools}, tuple(queue), place),
        ledger=ledger,
        records=ChainMap({}, records),
        costs=_total(records.values()),
        waiting=_total(records[name] for name in place),
    )


def _total(records: Iterable[ToolRecord]) -> Costs:
    costs = [record.cost for record in records]
    measured = [cost for cost in costs if cost is not None]
    return Costs(sum(measured), len(measured), len(costs) - len(measured))


def _with_current_digest(tool: Tool, record: ToolRecord | None, ledger: Ledger) -> ToolRecord:
    if record is None:
        return ToolRecord(digest=tool.digest, changed=ledger.scanned)
    if record.digest == tool.digest:
        return record
    if not record.digest:  # stored without one, so there is nothing to compare
        return replace(record, digest=tool.digest)
    return replace(
        record, digest=tool.digest, changed=ledger.scanned, limit=None, hangs=False, tried_at=None
    )


def _recovered(record: ToolRecord, wall: float) -> ToolRecord:
    if record.claimed:
        record = interrupted(record)
    if record.quarantined and record.tried_at is not None and record.tried_at > wall:
        # The clock went back. Count the week from now, not from a date that may be years off.
        record = replace(record, tried_at=wall)
    return record


def queue_of(
    records: Mapping[bytes, ToolRecord], ledger: Ledger, from_head: bool, wall: float
) -> list[Slot]:
    names = sorted(records)
    free = [name for name in names if not records[name].quarantined]
    # Most interrupted first, so that the others are not interrupted beside it again.
    owed = sorted((n for n in free if records[n].owed), key=lambda n: -records[n].interruptions)
    retries = [Slot(name, "retry") for name in owed]
    # The longest wait first, so that one tool that kills passes can't take every try.
    due = sorted(
        (name for name in names if try_is_due(records[name], wall)),
        key=lambda name: records[name].tried_at or 0.0,
    )
    tries = [Slot(name, "probation") for name in due]
    rest = [name for name in free if not records[name].owed]
    walk = _walk(rest, records, ledger, None if from_head else ledger.cursor)
    # A try may well end the pass. Two such passes in a row could starve the walk for good.
    return retries + (walk + tries if ledger.probing else tries + walk)


def _walk(
    names: list[bytes], records: Mapping[bytes, ToolRecord], ledger: Ledger, cursor: bytes | None
) -> list[Slot]:
    """The rest of this turn, then the next turn as far as the tools that this one left out."""
    if cursor is None:
        ahead = []
    elif cursor in records:
        ahead = [name for name in names if name > cursor]
    else:
        ahead = names
    if ledger.catching_up:
        ahead = [name for name in ahead if records[name].turn != ledger.turn]
    taken = set(ahead)
    this_turn = [Slot(name, "rotation", ledger.turn) for name in ahead]
    return this_turn + [Slot(n, "rotation", ledger.turn + 1) for n in names if n not in taken]

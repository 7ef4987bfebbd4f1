"""Opening a pass: reconciling what was stored with the corpus as it is now."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from scheduler.laps import close_if_complete, swept_in_lap
from scheduler.overlay import Overlay
from scheduler.quarantine import interrupted
from scheduler.state import (
    NAMED,
    ROTATION,
    Agenda,
    Costs,
    Ledger,
    Moment,
    Record,
    Settings,
    Slot,
    State,
    Tool,
)
from scheduler.walk import queue_of


def open_pass(
    tools: Sequence[Tool],
    ledger: Ledger,
    records: Mapping[bytes, Record],
    settings: Settings,
    now: Moment,
) -> State:
    """Open a pass over the whole corpus. Store its ledger and all its records before it runs."""
    current = {
        tool.name: _recovered(_rescanned(tool, records.get(tool.name), ledger), now.wall)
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
    changed = [s.name for s in queue if s.lane == ROTATION and current[s.name].changed]
    active = [record for record in current.values() if not record.quarantined]
    state = replace(
        state,
        # Cheapest first, so that one dear tool doesn't block the lane.
        agenda=replace(state.agenda, changed=tuple(sorted(changed, key=state.cost))),
        lost_cursor=lost,
        active=len(active),
        pass_missing=len(active),
        lap_missing=sum(not swept_in_lap(ledger, record) for record in active),
    )
    # The last tool that the lap was waiting for may be gone, or quarantined.
    return close_if_complete(state, now.wall)


def open_named(
    tools: Sequence[Tool],
    ledger: Ledger,
    records: Mapping[bytes, Record],
    settings: Settings,
    now: Moment,
) -> State:
    """Open a sweep of just these tools. Open claims are left alone: a pass may be running."""
    named = {tool.name: _rescanned(tool, records.get(tool.name), ledger) for tool in tools}
    queue = [Slot(name, NAMED) for name in named]
    state = _opened(tools, queue, ledger, {**records, **named}, settings)
    return replace(state, agenda=replace(state.agenda, named=True))


def _opened(
    tools: Sequence[Tool],
    queue: list[Slot],
    ledger: Ledger,
    records: dict[bytes, Record],
    settings: Settings,
) -> State:
    place = {slot.name: index for index, slot in enumerate(queue)}
    return State(
        agenda=Agenda(settings, {tool.name: tool for tool in tools}, tuple(queue), place),
        ledger=ledger,
        records=Overlay(records),
        costs=_total(records.values()),
        waiting=_total(records[name] for name in place),
    )


def _total(records: Iterable[Record]) -> Costs:
    costs = [record.cost for record in records]
    measured = [cost for cost in costs if cost is not None]
    return Costs(sum(measured), len(measured), len(costs) - len(measured))


def _rescanned(tool: Tool, record: Record | None, ledger: Ledger) -> Record:
    if record is None:
        return Record(digest=tool.digest, changed=ledger.scanned)
    if record.digest == tool.digest:
        return record
    if not record.digest:  # stored without one, so there is nothing to compare
        return replace(record, digest=tool.digest)
    return replace(
        record, digest=tool.digest, changed=ledger.scanned, limit=None, hangs=False, tried_at=None
    )


def _recovered(record: Record, wall: float) -> Record:
    if record.claimed:
        record = interrupted(record)
    if record.quarantined and record.tried_at is not None and record.tried_at > wall:
        # The clock went back. Count the week from now, not from a date that may be years off.
        record = replace(record, tried_at=wall)
    return record

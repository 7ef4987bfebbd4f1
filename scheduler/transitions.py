"""How each event changes a pass. An event touches the ledger and its own tool's record only."""

from dataclasses import replace

from scheduler import limits, quarantine
from scheduler.events import Claimed, Event, Finished, Interrupted
from scheduler.laps import close_if_complete, swept_in_lap
from scheduler.state import CHANGED, PROBATION, RETRY, ROTATION, Ledger, Running, Slot, State


def apply(state: State, event: Event) -> State:
    if isinstance(event, Claimed):
        return _claimed(state, event)
    if isinstance(event, Finished):
        return _finished(state, event)
    return _interrupted(state, event)


def _claimed(state: State, event: Claimed) -> State:
    agenda, start, now = state.agenda, event.start, event.now
    name, place = start.name, agenda.place[start.name]
    if state.started >> place & 1:
        raise ValueError(f"{name!r} has already run in this pass")
    ledger, records, record = state.ledger, state.records, state.records[name]
    alone = quarantine.runs_alone(agenda.tools[name], record)
    run = Running(name, start.lane, alone, now.elapsed, state.cost(name))

    if not agenda.named:
        moves = start.lane == ROTATION and not agenda.settings.from_head
        if moves:
            ledger = _moved(ledger, agenda.queue[place])
        elif start.lane in (ROTATION, PROBATION):
            ledger = replace(ledger, probing=start.lane == PROBATION)
        claim = replace(
            record,
            claimed=True,
            owed=True,
            late=quarantine.is_late(now.elapsed, start.limit, first=not state.started),
            tried_at=now.wall,
            turn=ledger.turn if moves else record.turn,
        )
        records = records.updated(name, claim)

    started = state.started | 1 << place
    queue_at, changed_at = _first_unstarted(state, started)
    opens = state.opened_at_name is None and start.lane == ROTATION
    return replace(
        state,
        ledger=ledger,
        records=records,
        waiting=state.waiting.minus(record.cost),
        opened_at_name=name if opens else state.opened_at_name,
        started=started,
        queue_at=queue_at,
        changed_at=changed_at,
        running=(*state.running, run),
    )


def _moved(ledger: Ledger, slot: Slot) -> Ledger:
    catching_up = ledger.catching_up and slot.turn == ledger.turn
    return replace(ledger, cursor=slot.name, turn=slot.turn, catching_up=catching_up, probing=False)


def _first_unstarted(state: State, started: int) -> tuple[int, int]:
    agenda, queue_at, changed_at = state.agenda, state.queue_at, state.changed_at
    while started >> queue_at & 1:
        queue_at += 1
    changed = agenda.changed
    while changed_at < len(changed) and started >> agenda.place[changed[changed_at]] & 1:
        changed_at += 1
    return queue_at, changed_at


def _finished(state: State, event: Finished) -> State:
    agenda, ledger, seconds = state.agenda, state.ledger, max(0.0, event.seconds)
    run, others = _without(state, event.name)
    before = state.records[run.name]
    limit, hangs = limits.after_run(
        agenda.tools[run.name], before, agenda.settings, event.timed_out
    )
    record = replace(
        before,
        changed=False,
        cost=seconds,
        swept_at=event.now.wall,
        claimed=False,
        late=False,
        interruptions=0,
        limit=limit,
        hangs=hangs,
        # A named sweep is no part of a lap, so the pass still owes the tool its run.
        owed=before.owed and agenda.named,
        lap=before.lap if agenda.named else ledger.lap,
    )
    counted = not agenda.named and not before.quarantined
    state = replace(
        state,
        ledger=replace(ledger, probing=False) if run.lane == PROBATION else ledger,
        records=state.records.updated(run.name, record),
        costs=state.costs.minus(before.cost).plus(seconds),
        active=state.active + (run.lane == PROBATION),
        lap_missing=state.lap_missing - (counted and not swept_in_lap(ledger, before)),
        pass_missing=state.pass_missing - counted,
        running=others,
        swept=state.swept + 1,
        spent_seconds=state.spent_seconds + seconds,
        lane_seconds=state.lane_seconds + (seconds if run.lane == CHANGED else 0.0),
        # A retry does the work that the walk claimed and lost.
        rotation_seconds=state.rotation_seconds + (seconds if run.lane in (ROTATION, RETRY) else 0),
    )
    return close_if_complete(state, event.now.wall)


def _interrupted(state: State, event: Interrupted) -> State:
    run, others = _without(state, event.name)
    state = replace(state, running=others, stopping=True)
    if state.agenda.named:
        return state
    before = state.records[run.name]
    record = quarantine.interrupted(before)
    leaves = record.quarantined and not before.quarantined
    state = replace(
        state,
        records=state.records.updated(run.name, record),
        active=state.active - leaves,
        lap_missing=state.lap_missing - (leaves and not swept_in_lap(state.ledger, before)),
        pass_missing=state.pass_missing - leaves,
    )
    return close_if_complete(state, event.now.wall)


def _without(state: State, name: bytes) -> tuple[Running, tuple[Running, ...]]:
    for index, run in enumerate(state.running):
        if run.name == name:
            return run, state.running[:index] + state.running[index + 1 :]
    raise ValueError(f"{name!r} is not running")

"""Running a pass: which tool starts next, and how each event changes the pass.

Open a pass and store its ledger and records. Then ask `next_step` what to do, and tell `apply` what
happened. An event changes only the ledger and its own tool's record. Store both after each event,
and a pass that is killed at any moment can reopen from them.
"""

import math
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from scheduler.state import (
    ALONE_AFTER,
    DAY,
    Lane,
    Ledger,
    Moment,
    PassSettings,
    PassState,
    Reruns,
    Running,
    Slot,
    Tool,
    ToolRecord,
    Unfinished,
)

LANE_SHARE = 0.25
WEEK = 7 * DAY

# Suspect tools run one at a time, so one may still be running when the usual kill comes at 2,700 s.
# A run whose limit reaches past this point is never quarantined for an interruption.
BLAME_UNTIL_SECONDS = 1800.0


class Start(NamedTuple):
    """Run this tool: apply `Claimed`, store the outcome, and spawn it."""

    name: bytes
    limit: float
    lane: Lane


class Wait(Struct, frozen=True):
    """Ask again when a run has ended."""


class Close(NamedTuple):
    """Nothing is running and nothing more will start."""

    truncated: bool


class Claimed(NamedTuple):
    """A tool is about to start. This is stored, so that a kill can be traced to it."""

    start: Start
    now: Moment

    @property
    def name(self) -> bytes:
        return self.start.name


class Finished(NamedTuple):
    name: bytes
    seconds: float
    timed_out: bool
    now: Moment


class Interrupted(NamedTuple):
    """A signal ended the run, and ends the pass."""

    name: bytes
    now: Moment


Step = Start | Wait | Close
PassEvent = Claimed | Finished | Interrupted


def next_step(state: PassState, now: Moment) -> Step:
    agenda, running = state.agenda, state.running
    # A tool that runs alone is always the only one, so looking at the first is enough.
    if running and (len(running) >= agenda.settings.jobs or running[0].alone):
        return Wait()
    if state.stopping or agenda.settings.budget <= 0:
        return _end(state, truncated=True)
    if state.queue_at == len(agenda.queue):
        return _end(state, truncated=False)

    slot = agenda.queue[state.queue_at]
    name, lane = slot.name, slot.lane
    changed = _next_changed(state, now) if lane == "rotation" else None
    if changed is not None and changed != name:
        name, lane = changed, "changed"
    elif state.started and not _fits(state, name, now):
        return _end(state, truncated=True)

    tool, record = agenda.tools[name], state.records[name]
    if running and runs_alone(tool, record):
        return Wait()
    return Start(name, limit_of(tool, record, agenda.settings), lane)


def seconds_left(state: PassState, now: Moment) -> float:
    """A rough figure for a progress bar."""
    settings, queue = state.agenda.settings, state.agenda.queue
    tails = [max(0.0, run.since + run.expected - now.elapsed) for run in state.running]
    work = sum(tails)
    if state.queue_at < len(queue) and not state.stopping:
        guess = state.costs.mean
        if guess is None:
            guess = state.cost(queue[state.queue_at].name)
        work += state.waiting.seconds + state.waiting.unseen * guess
    return max(0.0, *tails, min(work / settings.jobs, settings.budget - now.elapsed))


def _end(state: PassState, truncated: bool) -> Step:
    return Wait() if state.running else Close(truncated)


def _fits(state: PassState, name: bytes, now: Moment) -> bool:
    return now.elapsed + state.cost(name) <= state.agenda.settings.budget


def _next_changed(state: PassState, now: Moment) -> bytes | None:
    """The next new or changed tool, if such tools have not used up their share of the pass."""
    if state.changed_at == len(state.agenda.changed) or not state.spent_seconds:
        return None
    name = state.agenda.changed[state.changed_at]
    # Lane runs still under way count too, or each free job would spend the same allowance.
    cost = state.cost(name) + sum(run.expected for run in state.running if run.lane == "changed")
    earned = state.lane_seconds + cost <= (state.spent_seconds + cost) * LANE_SHARE
    return name if earned and _fits(state, name, now) else None


def apply(state: PassState, event: PassEvent) -> PassState:
    if isinstance(event, Claimed):
        return _claimed(state, event)
    return _finished(state, event) if isinstance(event, Finished) else _interrupted(state, event)


def _claimed(state: PassState, event: Claimed) -> PassState:
    agenda, start, now = state.agenda, event.start, event.now
    name, place = start.name, agenda.place[start.name]
    if state.started >> place & 1:
        raise ValueError(f"{name!r} has already run in this pass")
    ledger, records, record = state.ledger, state.records, state.records[name]
    alone = runs_alone(agenda.tools[name], record)
    run = Running(name, start.lane, alone, now.elapsed, state.cost(name))

    if not agenda.named:
        moves = start.lane == "rotation" and not agenda.settings.from_head
        if moves:
            ledger = _moved(ledger, agenda.queue[place])
        elif start.lane in ("rotation", "probation"):
            ledger = replace(ledger, probing=start.lane == "probation")
        claim = replace(
            record,
            claimed=True,
            owed=True,
            late=is_late(now.elapsed, start.limit, first=not state.started),
            tried_at=now.wall,
            turn=ledger.turn if moves else record.turn,
        )
        records = state.records_with(name, claim)

    started = state.started | 1 << place
    queue_at, changed_at = _first_unstarted(state, started)
    opens = state.opened_at_name is None and start.lane == "rotation"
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


def _first_unstarted(state: PassState, started: int) -> tuple[int, int]:
    agenda, queue_at, changed_at = state.agenda, state.queue_at, state.changed_at
    while started >> queue_at & 1:
        queue_at += 1
    changed = agenda.changed
    while changed_at < len(changed) and started >> agenda.place[changed[changed_at]] & 1:
        changed_at += 1
    return queue_at, changed_at


def _finished(state: PassState, event: Finished) -> PassState:
    agenda, ledger, seconds = state.agenda, state.ledger, max(0.0, event.seconds)
    run, others = _without(state, event.name)
    before = state.records[run.name]
    tool = agenda.tools[run.name]
    limit, hangs = _next_limit(tool, before, agenda.settings, event.timed_out)
    next_limit = _bounded(limit, tool, agenda.settings)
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
        timed_out=event.timed_out,
        next_limit=before.next_limit if agenda.named else next_limit,
        # A named sweep is no part of a lap, so the pass still owes the tool its run.
        owed=before.owed and agenda.named,
        lap=before.lap if agenda.named else ledger.lap,
    )
    counted = not agenda.named and not before.quarantined
    state = replace(
        state,
        ledger=replace(ledger, probing=False) if run.lane == "probation" else ledger,
        records=state.records_with(run.name, record),
        costs=state.costs.minus(before.cost).plus(seconds),
        active=state.active + (run.lane == "probation"),
        lap_missing=state.lap_missing - (counted and not swept_in_lap(ledger, before)),
        pass_missing=state.pass_missing - counted,
        running=others,
        swept=state.swept + 1,
        spent_seconds=state.spent_seconds + seconds,
        lane_seconds=state.lane_seconds + (seconds if run.lane == "changed" else 0.0),
        # A retry does the work that the walk claimed and lost.
        rotation_seconds=state.rotation_seconds
        + (seconds if run.lane in ("rotation", "retry") else 0),
        reruns=_with_rerun(state.reruns, before, event),
    )
    return close_if_complete(state, event.now.wall)


def _with_rerun(
    reruns: tuple[Reruns, ...], before: ToolRecord, event: Finished
) -> tuple[Reruns, ...]:
    """Add this result, if it and the tool's last one both measure the same code to its end."""
    if before.changed or before.timed_out or event.timed_out:
        return reruns
    if not before.cost or before.swept_at is None or event.seconds <= 0:
        return reruns
    days = int(before.swept_at // DAY), int(event.now.wall // DAY)
    if days[0] >= days[1]:
        return reruns
    old = next((each for each in reruns if each[:2] == days), Reruns(*days))
    weight, log_ratio = (
        math.sqrt(before.cost * event.seconds),
        math.log(event.seconds / before.cost),
    )
    seconds = old.seconds + weight
    mean = old.log_ratio + (log_ratio - old.log_ratio) * weight / seconds
    return (
        *(each for each in reruns if each is not old),
        Reruns(*days, old.tools + 1, seconds, mean),
    )


def _interrupted(state: PassState, event: Interrupted) -> PassState:
    run, others = _without(state, event.name)
    lost = Unfinished(run.name, event.now.elapsed - run.since)
    state = replace(state, running=others, stopping=True, unfinished=(*state.unfinished, lost))
    if state.agenda.named:
        return state
    before = state.records[run.name]
    record = interrupted(before)
    leaves = record.quarantined and not before.quarantined
    state = replace(
        state,
        records=state.records_with(run.name, record),
        active=state.active - leaves,
        lap_missing=state.lap_missing - (leaves and not swept_in_lap(state.ledger, before)),
        pass_missing=state.pass_missing - leaves,
    )
    return close_if_complete(state, event.now.wall)


def _without(state: PassState, name: bytes) -> tuple[Running, tuple[Running, ...]]:
    for index, run in enumerate(state.running):
        if run.name == name:
            return run, state.running[:index] + state.running[index + 1 :]
    raise ValueError(f"{name!r} is not running")


def limit_of(tool: Tool, record: ToolRecord, settings: PassSettings) -> float:
    return _bounded(record.limit, tool, settings)


def _bounded(grown: float | None, tool: Tool, settings: PassSettings) -> float:
    return max(tool.timeout, min(grown or 0.0, settings.max_timeout))


def _next_limit(
    tool: Tool, record: ToolRecord, settings: PassSettings, timed_out: bool
) -> tuple[float | None, bool]:
    """The record's next `limit` and `hangs`. A limit doubles at each timeout, up to the ceiling."""
    if not timed_out:
        return record.limit, False
    if record.hangs or tool.timeout >= settings.max_timeout:
        return record.limit, record.hangs
    used = limit_of(tool, record, settings)
    if used >= settings.max_timeout:
        return None, True
    return min(2 * used, settings.max_timeout), False


def runs_alone(tool: Tool, record: ToolRecord) -> bool:
    return tool.exclusive or record.interruptions >= ALONE_AFTER


def is_late(elapsed: float, limit: float, first: bool) -> bool:
    """Whether a run starts too late to be blamed for a kill. The first of a pass never does."""
    return not first and elapsed + limit > BLAME_UNTIL_SECONDS


def interrupted(record: ToolRecord) -> ToolRecord:
    """Count an interruption against the tool. Three in a row put it in quarantine."""
    excused = record.late and record.interruptions == ALONE_AFTER
    count = record.interruptions + (0 if excused else 1)
    return replace(record, claimed=False, late=False, interruptions=count)


def try_is_due(record: ToolRecord, wall: float) -> bool:
    """Whether to try a quarantined tool: weekly, or after an edit, which clears `tried_at`."""
    return record.quarantined and (record.tried_at is None or wall - record.tried_at >= WEEK)


def swept_in_lap(ledger: Ledger, record: ToolRecord) -> bool:
    # By number, not by time, so that a jump of the clock can't close a lap or hold it open.
    return record.lap == ledger.lap


def close_if_complete(state: PassState, wall: float) -> PassState:
    """Close the lap once every tool has a result in it. Laps never affect the order of runs."""
    if state.agenda.named or state.lap_missing or not state.active:
        return state
    opened = state.ledger.lap_opened
    ledger = replace(
        state.ledger,
        lap=state.ledger.lap + 1,
        lap_opened=wall,
        lap_closed=wall,
        lap_took=wall - opened if opened is not None and wall >= opened else None,
    )
    return replace(state, ledger=ledger, lap_missing=state.active)

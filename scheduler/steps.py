"""Deciding what a pass does next."""

from scheduler.events import Close, Start, Step, Wait
from scheduler.limits import limit_of
from scheduler.quarantine import runs_alone
from scheduler.state import CHANGED, ROTATION, Moment, State

LANE_SHARE = 0.25


def next_step(state: State, now: Moment) -> Step:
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
    jumper = _jumper(state, now) if lane == ROTATION else None
    if jumper is not None and jumper != name:
        name, lane = jumper, CHANGED
    elif state.started and not _fits(state, name, now):
        return _end(state, truncated=True)

    tool, record = agenda.tools[name], state.records[name]
    if running and runs_alone(tool, record):
        return Wait()
    return Start(name, limit_of(tool, record, agenda.settings), lane)


def seconds_left(state: State, now: Moment) -> float:
    """A rough figure for a progress bar."""
    settings, queue = state.agenda.settings, state.agenda.queue
    tails = [max(0.0, run.since + run.expected - now.elapsed) for run in state.running]
    work = sum(tails)
    if state.queue_at < len(queue) and not state.stopping:
        guess = state.mean_cost
        if guess is None:
            guess = state.cost(queue[state.queue_at].name)
        work += state.waiting.seconds + state.waiting.unseen * guess
    return max(0.0, *tails, min(work / settings.jobs, settings.budget - now.elapsed))


def _end(state: State, truncated: bool) -> Step:
    return Wait() if state.running else Close(truncated)


def _fits(state: State, name: bytes, now: Moment) -> bool:
    return now.elapsed + state.cost(name) <= state.agenda.settings.budget


def _jumper(state: State, now: Moment) -> bytes | None:
    """The next new or changed tool, if the lane has earned the time for it."""
    if state.changed_at == len(state.agenda.changed) or not state.spent_seconds:
        return None
    name = state.agenda.changed[state.changed_at]
    # Lane runs still under way count too, or each free job would spend the same allowance.
    cost = state.cost(name) + sum(run.expected for run in state.running if run.lane == CHANGED)
    earned = state.lane_seconds + cost <= (state.spent_seconds + cost) * LANE_SHARE
    return name if earned and _fits(state, name, now) else None

"""The coming passes, simulated with the real scheduler, for `meshtrace plan`."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from scheduler.opening import open_pass
from scheduler.state import DAY as DAY
from scheduler.state import Ledger, Moment, PassSettings, PassState, Tool, ToolRecord
from scheduler.steps import Claimed, Finished, Start, apply, next_step


class PlannedWindow(NamedTuple):
    """One coming pass, and the tools that it is expected to run."""

    # The walk's ends. Retries and changed tools are in `names`, but don't stretch the range.
    first: bytes
    last: bytes
    names: tuple[bytes, ...]  # in the order that they start
    seconds: float  # from its opening to its last result
    wall: float  # when it is expected to open
    unmeasured: int  # how many of its tools have a guessed cost


def plan(
    tools: Collection[Tool],
    ledger: Ledger,
    records: Mapping[bytes, ToolRecord],
    settings: PassSettings,
    wall: float,
    cadence: float,
) -> list[PlannedWindow]:
    """Windows of `settings.budget`, the first at `wall`, until every tool outside quarantine is in
    one. The last is shown only as far as that point."""
    state = open_pass(tools, ledger, records, settings, Moment(wall, 0.0))
    missing = {name for name, record in state.records.items() if not record.quarantined}
    unmeasured = {name for name, record in state.records.items() if record.cost is None}
    windows: list[PlannedWindow] = []
    while missing:
        before = len(missing)
        state, starts, seconds = _simulate(state, wall, missing)
        # A walk that always opens at the head stops making progress after one window.
        if not starts or (settings.from_head and len(missing) == before):
            break
        names = tuple(start.name for start in starts)
        walked = [start.name for start in starts if start.lane == "rotation"] or names
        guessed = len(unmeasured.intersection(names))
        windows.append(PlannedWindow(walked[0], walked[-1], names, seconds, wall, guessed))
        wall += _until_next(seconds, cadence)
        state = open_pass(tools, state.ledger, state.records, settings, Moment(wall, 0.0))
    return windows


def _until_next(seconds: float, cadence: float) -> float:
    """A pass that overruns its cadence holds the lock, so the next one is skipped."""
    return seconds if cadence <= 0 else cadence * max(1.0, -(-seconds // cadence))


def _simulate(
    state: PassState, wall: float, missing: set[bytes]
) -> tuple[PassState, list[Start], float]:
    """Run one pass, striking the tools that it starts from `missing`."""
    starts: list[Start] = []
    now = Moment(wall, 0.0)
    while True:
        step = next_step(state, now)
        if missing and isinstance(step, Start):
            starts.append(step)
            missing.discard(step.name)
            state = apply(state, Claimed(step, now))
        elif state.running:
            run = min(state.running, key=lambda run: run.since + run.expected)
            elapsed = run.since + run.expected
            now = Moment(wall + elapsed, elapsed)
            state = apply(state, Finished(run.name, run.expected, False, now))
        else:
            return state, starts, now.elapsed

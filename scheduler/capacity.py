"""Capacity: what past passes delivered, whether a lap fits, and what coming windows will hold."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from statistics import median_high
from typing import NamedTuple

from scheduler.opening import open_pass
from scheduler.state import Ledger, Moment, PassSettings, PassState, Tool, ToolRecord
from scheduler.steps import Claimed, Finished, Start, apply, next_step

DAY = 86400.0
_RECENT_PASSES = 14
# So that a window of exactly three tools, 0.3 s at 0.1 s each, holds three.
_ROUNDING = 1 + 1e-12


@dataclass(frozen=True, slots=True)
class PassSample:
    """One pass over the corpus. Keep it current as the pass runs, since most end by a kill."""

    started: float = 0.0  # wall time
    seconds: float = 0.0  # how long the pass lasted, killed or not
    rotation_seconds: float = 0.0  # tool-seconds, which add up across jobs
    swept: int = 0
    tools: int = 0
    mean_cost: float | None = None
    wrapped: bool = False
    jobs: int = 1
    budget: float = math.inf


def real_window(samples: Sequence[PassSample], budget: float) -> float:
    """The window that passes really get: the budget, unless something else usually ends them."""
    recent = sorted((s for s in samples if s.budget > 0), key=lambda s: s.started)
    recent = recent[-_RECENT_PASSES:]
    # A pass that ended by itself gives no reason to doubt the budget that it had.
    windows = [s.seconds if _was_cut(s) else s.budget for s in recent]
    typical = median_high(windows) if windows else math.inf
    return min(budget, typical)


def _was_cut(sample: PassSample) -> bool:
    # A window closes by itself up to one tool short of its budget.
    slack = max(0.1 * sample.budget, 2 * (sample.mean_cost or 0.0))
    return not sample.wrapped and (
        math.isinf(sample.budget) or sample.seconds < sample.budget - slack
    )


def family(name: bytes) -> bytes:
    """`mesh-voice-say` and `mesh-voice` are both in `mesh-voice-*`. One word is its own family."""
    words = name.split(b"-", 2)
    return name if len(words) == 1 else b"-".join([*words[:2], b"*"])


class Capacity(NamedTuple):
    tools: int
    seconds_per_tool: float
    window: float
    cadence: float
    jobs: int
    lap_seconds: float  # tool-seconds, whatever the jobs
    lap_wall_seconds: float  # the same, spread over the jobs
    tools_per_window: int
    windows_per_lap: int | None  # None: a window of 0 starts nothing
    work_fits_cadence: bool
    lap_fits_window: bool


class Remedy(NamedTuple):
    """Three ways to close a lap in every pass. Each is enough alone; None means it can't be."""

    window: float | None
    jobs: int | None
    seconds_per_tool: float | None


def capacity(
    tools: int, seconds_per_tool: float, window: float, cadence: float, jobs: int = 1
) -> Capacity:
    if tools < 1 or jobs < 1:
        raise ValueError("the corpus size and the jobs must be at least 1")
    if not (0 <= seconds_per_tool < math.inf and window >= 0 and 0 < cadence < math.inf):
        raise ValueError("times must be finite and not negative, and the cadence above 0")
    wall = math.ceil(tools / jobs) * seconds_per_tool
    held = 0
    if window > 0:
        held = min(tools, max(1, jobs * _rounds(window, seconds_per_tool, tools)))
    return Capacity(
        tools=tools,
        seconds_per_tool=seconds_per_tool,
        window=window,
        cadence=cadence,
        jobs=jobs,
        lap_seconds=tools * seconds_per_tool,
        lap_wall_seconds=wall,
        tools_per_window=held,
        windows_per_lap=math.ceil(tools / held) if held else None,
        work_fits_cadence=wall <= cadence * _ROUNDING,
        lap_fits_window=window > 0 and wall <= window * _ROUNDING,
    )


def least_change(now: Capacity) -> Remedy | None:
    """What would fit a lap in one pass, and that pass in the cadence. None if it fits already."""
    if now.lap_fits_window and now.work_fits_cadence:
        return None
    room = min(now.window, now.cadence)
    rounds = _rounds(room, now.seconds_per_tool, now.tools) if room else 0
    return Remedy(
        window=max(1, math.ceil(now.lap_wall_seconds)) if now.work_fits_cadence else None,
        jobs=math.ceil(now.tools / rounds) if rounds else None,
        seconds_per_tool=room / math.ceil(now.tools / now.jobs) if room else None,
    )


def _rounds(seconds: float, per_tool: float, most: int) -> int:
    """How many tools one job gets through."""
    return math.floor(min(most, seconds * _ROUNDING / per_tool)) if per_tool else most


class PlannedWindow(NamedTuple):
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

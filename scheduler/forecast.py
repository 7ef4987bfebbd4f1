"""The forecast: how many days a lap takes, and when the corpus will outgrow its window."""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np

from scheduler.capacity import (
    DAY,
    Capacity,
    PassSample,
    Remedy,
    capacity,
    family,
    least_change,
    real_window,
)

PROVISIONAL_DAYS = 7
HISTORY_DAYS = 28
_MOST_PERIODS = 112

NO_TOOLS = "unknown: the corpus is empty"
NO_COSTS = "unknown: no tool has a measured cost yet"
NO_HISTORY = "unknown: no pass has run yet"
NO_WINDOW = "never: a window of 0 starts nothing"
NO_DELIVERY = "never: no recent pass has delivered any work"
OUTGROWN = "never: the corpus grows as fast as passes sweep it"
MAYBE_NEVER = "possibly never: recent passes delivered too little to rule that out"
_COSTLIEST_SHOWN = 10
_SEED = 2700
_TRIALS = 2000
_HORIZON = 48
_WORK_SIGMA = 0.1
_HORIZON_DAYS = 3650


class CostShare(NamedTuple):
    name: bytes
    tools: int
    seconds: float
    share: float  # of all measured seconds


class WhatIf(NamedTuple):
    window: float | None = None
    jobs: int | None = None
    corpus_size: int | None = None
    seconds_per_tool: float | None = None
    cadence: float | None = None


_AS_IS = WhatIf()


@dataclass(frozen=True, slots=True)
class DaysPerLap:
    p10: float | None = None
    p50: float | None = None
    p90: float | None = None
    reason: str | None = None  # why any of them is None
    provisional: bool = True


class Forecast(NamedTuple):
    tools: int
    measured: int  # tools with a cost of their own
    budget: float
    window: float  # the what-if, else what passes really get
    cadence: float
    jobs: int
    capacity: Capacity | None  # against `window`
    against_budget: Capacity | None
    reason: str | None  # why those two are None
    change: Remedy | None  # None if a lap fits already, or nothing is known
    days_per_lap: DaysPerLap
    delivered: tuple[float, ...]  # the rotation's tool-seconds in each period, oldest first
    cost_history: tuple[tuple[float, float], ...]  # (wall, seconds per tool)
    cost_trend: float | None  # seconds per tool gained in a day
    growth: float | None  # tools gained in a day
    # Wall times. None if the lap doesn't fit even now, or still will in ten years.
    outgrows_window_at: float | None
    outgrows_cadence_at: float | None
    costliest_tools: tuple[CostShare, ...]
    costliest_families: tuple[CostShare, ...]


def forecast(
    costs: Mapping[bytes, float | None],
    samples: Sequence[PassSample],
    now: float,
    window: float,
    cadence: float = DAY,
    jobs: int = 1,
    what_if: WhatIf = _AS_IS,
) -> Forecast:
    """`costs` has every tool of the corpus, with None for one that has not been measured.

    `window` (the budget), `cadence` and `jobs` say how the box runs today; a hypothesis goes in
    `what_if`. Leave a pass that is still running out of `samples`: it would read as a short one.
    """
    if not 0 < cadence < math.inf:
        raise ValueError("the cadence must be finite and above 0")
    measured = {name: cost for name, cost in costs.items() if cost is not None}
    periods = by_period(samples, now, cadence)
    recent = [sample for period in periods for sample in period]
    latest = [max(period, key=lambda s: s.started) for period in periods if period]
    cost_history = tuple((s.started, s.mean_cost) for s in latest if s.mean_cost is not None)
    size_history = tuple((s.started, s.tools) for s in latest)
    cost_trend, growth = slope_per_day(cost_history), slope_per_day(size_history)
    history_days = max([0.0, *((now - s.started) / DAY for s in samples if s.budget > 0)])

    tools = len(costs) if what_if.corpus_size is None else what_if.corpus_size
    per_tool = what_if.seconds_per_tool
    if per_tool is None and measured:
        per_tool = fmean(measured.values())
    real = real_window(recent, window) if what_if.window is None else what_if.window
    cadence = cadence if what_if.cadence is None else what_if.cadence
    jobs = jobs if what_if.jobs is None else what_if.jobs

    fit = against_budget = None
    reason: str | None = NO_COSTS if tools else NO_TOOLS
    days = DaysPerLap(reason=reason)
    if tools and per_tool is not None:
        fit, reason = capacity(tools, per_tool, real, cadence, jobs), None
        against_budget = capacity(tools, per_tool, window, cadence, jobs)
        delivered = _delivered(periods, fit, what_if)
        days = _days_per_lap(delivered, fit, growth or 0.0, history_days < PROVISIONAL_DAYS)

    def outgrows(room: float) -> float | None:
        left = days_until_over(fit, room, growth or 0.0, cost_trend or 0.0) if fit else None
        return None if left is None else now + left * DAY

    return Forecast(
        tools=tools,
        measured=len(measured),
        budget=window,
        window=real,
        cadence=cadence,
        jobs=jobs,
        capacity=fit,
        against_budget=against_budget,
        reason=reason,
        change=least_change(fit) if fit else None,
        days_per_lap=days,
        delivered=tuple(math.fsum(s.rotation_seconds for s in period) for period in periods),
        cost_history=cost_history,
        cost_trend=cost_trend,
        growth=growth,
        outgrows_window_at=outgrows(real),
        outgrows_cadence_at=outgrows(cadence),
        costliest_tools=_costliest(measured, lambda name: name),
        costliest_families=_costliest(measured, family),
    )


def _delivered(periods: list[list[PassSample]], fit: Capacity, what_if: WhatIf) -> list[float]:
    """Each period's tool-seconds, as they were or as they would have been. Infinite is enough."""
    usual = real_window([sample for period in periods for sample in period], math.inf)
    room = min(fit.window, fit.cadence)

    def of(sample: PassSample) -> float:
        if what_if == _AS_IS:
            return math.inf if sample.wrapped else sample.rotation_seconds
        if sample.wrapped:  # it stopped for want of work, so its own length says nothing
            return math.inf if fit.lap_wall_seconds <= room else room * fit.jobs
        had = min(usual, sample.budget)
        had = sample.seconds if math.isinf(had) else had
        longer = room / had if what_if.window is not None and had else 1.0
        wider = fit.jobs / sample.jobs if what_if.jobs is not None else 1.0
        return sample.rotation_seconds * longer * wider

    return [sum(of(sample) for sample in period) for period in periods]


def _days_per_lap(
    delivered: list[float], fit: Capacity, tools_per_day: float, provisional: bool
) -> DaysPerLap:
    if not fit.window:
        return DaysPerLap(reason=NO_WINDOW, provisional=provisional)
    if not delivered:
        return DaysPerLap(reason=NO_HISTORY)
    if not any(delivered):
        return DaysPerLap(reason=NO_DELIVERY, provisional=provisional)
    period = fit.cadence / DAY
    growth = max(0.0, tools_per_day) * period * fit.seconds_per_tool
    p10, p50, p90 = (
        periods * period if math.isfinite(periods) else None
        for periods in periods_per_lap(delivered, fit.lap_seconds, growth)
    )
    reason = OUTGROWN if p50 is None else MAYBE_NEVER if p90 is None else None
    return DaysPerLap(p10, p50, p90, reason, provisional)


def periods_per_lap(
    delivered: Sequence[float], work: float, growth: float
) -> tuple[float, float, float]:
    """P10, P50 and P90; infinite where the lap doesn't close.

    All arguments are tool-seconds: `growth` is the work added in a period, and an infinite entry of
    `delivered` is a period that covered the corpus alone.
    """
    rng = np.random.default_rng(_SEED)
    history = np.asarray(delivered, dtype=np.float64)
    trials = np.arange(_TRIALS)
    # Resampling the history first captures the uncertainty of the rate itself. Without it the band
    # holds only the variance of the next few days, and is too narrow.
    resampled = rng.choice(history, (_TRIALS, len(history))) - growth
    days = resampled[trials[:, None], rng.integers(len(history), size=(_TRIALS, _HORIZON))]
    need = max(work, 1e-9) * rng.lognormal(0.0, _WORK_SIGMA, _TRIALS)

    done = np.cumsum(days, axis=1)
    reached = done >= need[:, None]
    last = reached.argmax(axis=1)
    before = np.where(last > 0, done[trials, last - 1], 0.0)
    closing = days[trials, last]
    rate = np.minimum(resampled, need[:, None]).mean(axis=1)
    with np.errstate(all="ignore"):  # both arms of each `where` are computed
        within = last + np.where(np.isinf(closing), 1.0, (need - before) / closing)
        # Over a longer lap the daily variance has averaged out, so the mean rate finishes it.
        beyond = np.where(rate > 0, _HORIZON + (need - done[:, -1]) / rate, np.inf)
    # No tool runs twice in a pass, so spare capacity doesn't make a lap shorter than one.
    periods = np.sort(np.maximum(1.0, np.where(reached.any(axis=1), within, beyond)))
    p10, p50, p90 = (float(periods[_TRIALS * tenths // 10]) for tenths in (1, 5, 9))
    return p10, p50, p90


def slope_per_day(points: Sequence[tuple[float, float]]) -> float | None:
    """The median slope between (wall time, value) points, so that one odd day doesn't tilt it."""
    if len(points) < 3:
        return None
    walls, values = np.array(points, dtype=np.float64).T
    days = (walls[:, None] - walls) / DAY
    apart = days >= 0.5
    if days.max() < 1.5:
        return None
    return float(np.median((values[:, None] - values)[apart] / days[apart]))


def days_until_over(
    now: Capacity, room: float, tools_per_day: float, seconds_per_day: float
) -> int | None:
    """Days until a lap needs more than `room`. None if it does already, or not within ten years."""
    if now.lap_wall_seconds > room:
        return None
    days = np.arange(1, _HORIZON_DAYS + 1)
    # A fall can't go on for ever, so it is not allowed to cancel a rise in the other factor.
    rounds = np.ceil((now.tools + max(0.0, tools_per_day) * days) / now.jobs)
    over = rounds * (now.seconds_per_tool + max(0.0, seconds_per_day) * days) > room
    return int(days[over.argmax()]) if over.any() else None


def by_period(samples: Sequence[PassSample], now: float, cadence: float) -> list[list[PassSample]]:
    """The passes of each recent day (or other cadence), oldest first, with empty ones kept.

    Periods are centred on the latest pass. Cut at midnight, they would turn a pass that starts
    near it into a run of empty and double days.
    """
    past = [s for s in samples if s.started <= now and s.budget > 0]
    if not past:
        return []
    latest = max(s.started for s in past)
    # A pass that is only a little late has not been missed yet.
    missed = max(0, math.floor((now - latest) / cadence - 0.25))
    oldest = missed + round((latest - min(s.started for s in past)) / cadence)
    wanted = min(max(HISTORY_DAYS, math.ceil(HISTORY_DAYS * DAY / cadence)), _MOST_PERIODS)
    periods: list[list[PassSample]] = [[] for _ in range(min(oldest + 1, wanted))]
    for sample in past:
        age = missed + round((latest - sample.started) / cadence)
        if age < len(periods):
            periods[-1 - age].append(sample)
    return periods


def _costliest(
    measured: Mapping[bytes, float], key: Callable[[bytes], bytes]
) -> tuple[CostShare, ...]:
    groups: defaultdict[bytes, list[float]] = defaultdict(list)
    for name, cost in measured.items():
        groups[key(name)].append(cost)
    total = sum(measured.values()) or 1.0
    top = heapq.nsmallest(
        _COSTLIEST_SHOWN, groups.items(), key=lambda group: (-sum(group[1]), group[0])
    )
    return tuple(CostShare(name, len(costs), sum(costs), sum(costs) / total) for name, costs in top)

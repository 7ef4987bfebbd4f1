"""The capacity report, as data."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from scheduler.bootstrap import periods_per_lap
from scheduler.capacity import Capacity, Change, capacity, least_change
from scheduler.costliest import Spender, costliest_families, costliest_tools
from scheduler.history import DAY, PassSample, by_period, real_window
from scheduler.trends import days_until_over, slope_per_day

PROVISIONAL_DAYS = 7

NO_TOOLS = "unknown: the corpus is empty"
NO_COSTS = "unknown: no tool has a measured cost yet"
NO_HISTORY = "unknown: no pass has run yet"
NO_WINDOW = "never: a window of 0 starts nothing"
NO_DELIVERY = "never: no recent pass has delivered any work"
OUTGROWN = "never: the corpus grows as fast as passes sweep it"
MAYBE_NEVER = "possibly never: recent passes delivered too little to rule that out"


@dataclass(frozen=True, slots=True)
class WhatIf:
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


@dataclass(frozen=True, slots=True)
class Forecast:
    tools: int
    measured: int  # tools with a cost of their own
    budget: float
    window: float  # the what-if, else what passes really get
    cadence: float
    jobs: int
    capacity: Capacity | None  # against `window`
    against_budget: Capacity | None
    reason: str | None  # why those two are None
    change: Change | None  # None if a lap fits already, or nothing is known
    days_per_lap: DaysPerLap
    history_days: float
    delivered: tuple[float, ...]  # the rotation's tool-seconds in each period, oldest first
    cost_history: tuple[tuple[float, float], ...]  # (wall, seconds per tool)
    size_history: tuple[tuple[float, int], ...]  # (wall, tools)
    cost_trend: float | None  # seconds per tool gained in a day
    growth: float | None  # tools gained in a day
    # Wall times. None if the lap doesn't fit even now, or still will in ten years.
    outgrows_window_at: float | None
    outgrows_cadence_at: float | None
    costliest_tools: tuple[Spender, ...]
    costliest_families: tuple[Spender, ...]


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

    `window` (the budget), `cadence` and `jobs` say how the box runs today; a supposition goes in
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
        history_days=history_days,
        delivered=tuple(math.fsum(s.rotation_seconds for s in period) for period in periods),
        cost_history=cost_history,
        size_history=size_history,
        cost_trend=cost_trend,
        growth=growth,
        outgrows_window_at=outgrows(real),
        outgrows_cadence_at=outgrows(cadence),
        costliest_tools=costliest_tools(measured),
        costliest_families=costliest_families(measured),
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

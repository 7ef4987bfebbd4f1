"""The forecast: how many days a lap takes, and when the corpus will outgrow its window."""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from statistics import fmean
from typing import NamedTuple

import numpy as np

from scheduler.advice import Advice, Schedule, advise, frequent_early_ending
from scheduler.capacity import Capacity, CostShare, ToolCost, capacity, family
from scheduler.costs import Array, ExpectedWork, expected_work
from scheduler.passes import (
    PassSample,
    RecentPasses,
    real_spacing,
    real_window,
    since_schedule_change,
    since_spacing_change,
    summarise_passes,
)
from scheduler.state import DAY
from scheduler.steps import LANE_SHARE

_PROVISIONAL_PERIODS = 7
HISTORY_DAYS = 56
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
_OUTAGE_PERIODS = 3
_ONE_OFF_OUTAGES = 0.5  # how many of the history's outages are taken as never to recur
_UNSEEN_PERIODS, _MOST_UNSEEN_SIGMA = 0.8, 0.25
_HORIZON_DAYS = 3650


class WhatIf(NamedTuple):
    """Figures to suppose in place of the real ones."""

    window: float | None = None
    jobs: int | None = None
    corpus_size: int | None = None
    seconds_per_tool: float | None = None
    cadence: float | None = None


_AS_IS = WhatIf()


@dataclass(frozen=True, slots=True)
class DaysPerLap:
    """Quantiles of the time that a lap takes."""

    p10: float | None = None
    p50: float | None = None
    p90: float | None = None
    reason: str | None = None  # why any of them is None
    provisional: bool = True


class Delivery(NamedTuple):
    """The work that recent passes did for the lap, or would have done under a what-if."""

    periods: int
    with_pass: int
    since_pass: int  # whole periods since the last pass. They are not among `periods`.
    outages: int  # runs of three or more periods that delivered nothing
    passes: int
    lasted: float  # their lengths, added up
    complete: int  # periods with a pass that swept every tool; each counts as one lap's work
    partial: float  # the tool-seconds of the other periods
    seconds: float  # tool-seconds in all
    new_tools: float  # in a period
    walked_share: float  # of those, how many the walk has to run before the lap closes
    growth: float  # the tool-seconds that this adds in a period

    @property
    def per_period(self) -> float:
        return self.seconds / self.periods


class Forecast(NamedTuple):
    """Every figure that `forecast` reports."""

    tools: int
    measured: int  # tools with a cost of their own
    budget: float
    window: float  # the what-if, else what passes really get
    cadence: float
    spacing: float  # the what-if cadence, else the real time between passes
    jobs: int
    capacity: Capacity | None  # against `window`
    against_budget: Capacity | None
    # The same two, with the times that are expected instead of those last measured.
    next_lap: Capacity | None
    next_against_budget: Capacity | None
    reason: str | None  # why those four are None
    what_if: WhatIf
    recent: RecentPasses | None
    unfinished: tuple[CostShare, ...]  # tools whose cost is that of a run with no result
    expected: ExpectedWork
    delivery: Delivery | None
    advice: Advice
    days_per_lap: DaysPerLap
    cost_trend: float | None  # seconds per tool gained in a day
    growth: float | None  # tools gained in a day
    # Wall times. None if the lap doesn't fit even now, or still will in ten years.
    outgrows_window_at: float | None
    outgrows_cadence_at: float | None
    costliest_tools: tuple[CostShare, ...]
    costliest_families: tuple[CostShare, ...]

    @property
    def is_cut_short(self) -> bool:
        """Whether something other than the budget sets the window."""
        is_real = self.what_if.window is None and self.window < self.budget
        return is_real and self.recent is not None and self.recent.usually_end_early


def forecast(
    costs: Mapping[bytes, ToolCost | None],
    samples: Sequence[PassSample],
    now: float,
    budget: float,
    cadence: float = DAY,
    jobs: int = 1,
    what_if: WhatIf = _AS_IS,
) -> Forecast:
    """`costs` has every tool of the corpus, with None for one that has not been measured.

    `budget`, `cadence` and `jobs` say how the machine runs today; a hypothesis goes in
    `what_if`. Leave a pass that is still running out of `samples`: it would read as a short one.
    """
    if not 0 < cadence < math.inf:
        raise ValueError("the cadence must be finite and above 0")
    known = {name: cost for name, cost in costs.items() if cost is not None}
    measured = {name: cost.seconds for name, cost in known.items()}
    unfinished = {name: cost.seconds for name, cost in known.items() if cost.is_unfinished}
    past = [sample for sample in samples if sample.started <= now]
    current, spacing = since_schedule_change(past), real_spacing(past, cadence)
    periods, recent = by_period(since_spacing_change(current), spacing), summarise_passes(current)
    latest = [max(day, key=lambda s: s.started) for day in by_period(past, DAY) if day]
    cost_history = tuple((s.started, s.mean_cost) for s in latest if s.mean_cost is not None)
    size_history = tuple((s.started, s.tools) for s in latest)
    cost_trend, growth = slope_per_day(cost_history), slope_per_day(size_history)
    # A pass that is only a little late has not been missed yet.
    missed = max(0, math.floor((now - current[-1].started) / spacing - 0.25)) if current else 0

    tools = len(costs) if what_if.corpus_size is None else what_if.corpus_size
    per_tool = what_if.seconds_per_tool
    if per_tool is None and measured:
        per_tool = fmean(measured.values())
    usual = real_window(current, budget)
    real = usual if what_if.window is None else what_if.window
    if what_if.cadence is not None:
        cadence = spacing = what_if.cadence
    jobs = jobs if what_if.jobs is None else what_if.jobs

    fit = against_budget = next_lap = next_against_budget = delivery = None
    reason: str | None = NO_COSTS if tools else NO_TOOLS
    days, expected = DaysPerLap(reason=reason), ExpectedWork()
    advice = Advice(stop=frequent_early_ending(past))
    if tools and per_tool is not None:
        fit, reason = capacity(tools, per_tool, real, cadence, jobs), None
        against_budget = capacity(tools, per_tool, budget, cadence, jobs)
        if what_if.seconds_per_tool is None:
            ahead = (fit.windows_per_lap or 0) * spacing / DAY / 2
            expected = expected_work(known.values(), past, now, ahead)
        each = per_tool * expected.factor
        next_lap = capacity(tools, each, real, cadence, jobs)
        next_against_budget = capacity(tools, each, budget, cadence, jobs)
        if unfinished and what_if == _AS_IS and recent and recent.usually_end_early:
            # Those tools need more than the time that they are counted with.
            fit = fit._replace(lap_fits_window=False)
            next_lap = next_lap._replace(lap_fits_window=False)
        delivered = _delivered(periods, next_lap, Schedule(budget, usual, spacing, jobs), what_if)
        if delivered:
            new_tools = max(0.0, growth or 0.0) * spacing / DAY
            delivery = _delivery(periods, delivered, next_lap, new_tools, missed)
        added = delivery.growth if delivery else 0.0
        days = _days_per_lap(delivered, fit, expected, added, spacing)
        coming = _coming_costs(known, expected, what_if)
        if what_if.window is None:
            advice = advise(coming, tools, Schedule(budget, real, cadence, jobs), past)
        else:
            advice = advise(coming, tools, Schedule(real, real, cadence, jobs), [])

    def outgrows(room: float) -> float | None:
        left = days_until_over(fit, room, growth or 0.0, cost_trend or 0.0) if fit else None
        return None if left is None else now + left * DAY

    return Forecast(
        tools=tools,
        measured=len(measured) - len(unfinished),
        budget=budget,
        window=real,
        cadence=cadence,
        spacing=spacing,
        jobs=jobs,
        capacity=fit,
        against_budget=against_budget,
        next_lap=next_lap,
        next_against_budget=next_against_budget,
        reason=reason,
        what_if=what_if,
        recent=recent,
        unfinished=_costliest(unfinished, lambda name: name),
        expected=expected,
        delivery=delivery,
        advice=advice,
        days_per_lap=days,
        cost_trend=cost_trend,
        growth=growth,
        outgrows_window_at=outgrows(real),
        outgrows_cadence_at=outgrows(cadence),
        costliest_tools=_costliest(measured, lambda name: name),
        costliest_families=_costliest(measured, family),
    )


def _coming_costs(
    known: dict[bytes, ToolCost], expected: ExpectedWork, what_if: WhatIf
) -> dict[bytes, ToolCost]:
    """The costs to advise on. A made-up corpus has one tool, which stands for all."""
    if what_if.seconds_per_tool is not None:
        return {b"": ToolCost(what_if.seconds_per_tool)}
    if what_if.corpus_size is not None:
        return {b"": ToolCost(fmean(cost.most for cost in known.values()))}
    slower = 1 + max(0.0, expected.speed_change)
    return {
        name: cost if cost.timed_out else cost._replace(seconds=cost.seconds * slower)
        for name, cost in known.items()
    }


def _delivered(
    periods: list[list[PassSample]], lap: Capacity, now: Schedule, what_if: WhatIf
) -> list[float]:
    """Each period's tool-seconds, as passes now run or under the what-if. Infinite is a lap."""

    def of(sample: PassSample) -> float:
        had = sample.seconds if sample.ending.is_early else max(sample.budget, sample.seconds)
        if what_if == _AS_IS and (sample.budget, sample.jobs) == (now.budget, now.jobs):
            if not sample.wrapped:
                return sample.rotation_seconds
            return math.inf if lap.lap_seconds <= had * now.jobs else had * now.jobs
        if not sample.ending.is_early:
            gets = lap.window
        elif what_if.window is not None and now.window:
            gets = had * lap.window / now.window
        else:
            gets = min(had, now.budget)
        gets = min(gets, now.cadence)
        # One that ran out of tools, or had no time, is no measure of what a window holds.
        pace = sample.rotation_seconds / sample.jobs / had if had and not sample.wrapped else 1.0
        return math.inf if lap.lap_wall_seconds <= gets else gets * pace * now.jobs

    return [sum(of(sample) for sample in period) for period in periods]


def _delivery(
    periods: list[list[PassSample]],
    delivered: list[float],
    lap: Capacity,
    new_tools: float,
    missed: int,
) -> Delivery:
    complete = delivered.count(math.inf)
    partial = sum(filter(math.isfinite, delivered))
    seconds = partial + complete * lap.lap_seconds
    # New tools that the lane has room for are run outside the delivered work. The walk then has
    # only the half of them that lie ahead of it.
    added = new_tools * lap.seconds_per_tool
    lane = seconds / len(periods) * LANE_SHARE / (1 - LANE_SHARE)
    walked = 1 - min(1.0, lane / added) / 2 if added else 0.5
    return Delivery(
        periods=len(periods),
        with_pass=sum(map(bool, periods)),
        since_pass=missed,
        outages=int((_stretches(delivered)[1] > _OUTAGE_PERIODS).sum()) if any(delivered) else 0,
        passes=sum(map(len, periods)),
        lasted=sum(sample.seconds for sample in chain(*periods)),
        complete=complete,
        partial=partial,
        seconds=seconds,
        new_tools=new_tools,
        walked_share=walked,
        growth=added * walked,
    )


def _days_per_lap(
    delivered: list[float], fit: Capacity, expected: ExpectedWork, growth: float, spacing: float
) -> DaysPerLap:
    provisional = len(delivered) < _PROVISIONAL_PERIODS
    if not fit.window:
        return DaysPerLap(reason=NO_WINDOW, provisional=provisional)
    if not delivered:
        return DaysPerLap(reason=NO_HISTORY)
    if not any(delivered):
        return DaysPerLap(reason=NO_DELIVERY, provisional=provisional)
    p10, p50, p90 = (
        periods * spacing / DAY if math.isfinite(periods) else None
        for periods in periods_per_lap(delivered, fit.lap_seconds, expected, growth)
    )
    reason = OUTGROWN if p50 is None else MAYBE_NEVER if p90 is None else None
    return DaysPerLap(p10, p50, p90, reason, provisional)


def periods_per_lap(
    delivered: Sequence[float], measured: float, expected: ExpectedWork, growth: float
) -> tuple[float, float, float]:
    """P10, P50 and P90; infinite where the lap doesn't close.

    Work is in tool-seconds: `growth` is the work added in a period, and an infinite entry of
    `delivered` is a period that covered the corpus alone.
    """
    rng, trials = np.random.default_rng(_SEED), np.arange(_TRIALS)
    # A short history may lack any bad period, which resampling it cannot show.
    sigma = math.hypot(expected.sigma, min(_MOST_UNSEEN_SIGMA, _UNSEEN_PERIODS / len(delivered)))
    need = max(measured * expected.factor, 1e-9) * rng.lognormal(0.0, sigma, _TRIALS)
    works, lengths, chances = _stretches(delivered)
    # Resampling the history first captures the uncertainty of the rate itself. Without it the band
    # holds only the variance of the next few days, and is too narrow.
    history = rng.choice(len(works), (_TRIALS, len(works)), p=chances)
    drawn = history[trials[:, None], rng.integers(len(works), size=(_TRIALS, _HORIZON))]
    # A lap opens partway through a pass, and more often in a long pass than in a short one.
    sizes = np.minimum(works, need.mean())
    drawn[:, 0] = rng.choice(len(works), _TRIALS, p=sizes / sizes.sum())
    time = lengths[drawn]
    work = works[drawn] * rng.lognormal(0.0, expected.daily_sigma, drawn.shape)
    is_complete = np.isinf(work[:, 0])  # then the last lap closed at its very end
    time[:, 0] = np.where(is_complete, 0.0, rng.random(_TRIALS))
    work[:, 0] = np.where(is_complete, 0.0, work[:, 0]) * time[:, 0]
    work -= growth * time

    done, elapsed = np.cumsum(work, axis=1), np.cumsum(time, axis=1)
    reached = done >= need[:, None]
    last = trials, reached.argmax(axis=1)
    capped = np.minimum(works[history], need[:, None])
    rate = capped.sum(axis=1) / lengths[history].sum(axis=1) - growth
    with np.errstate(all="ignore"):  # both arms of each `where` are computed
        spare = np.where(np.isinf(work[last]), 0.0, (done[last] - need) / work[last])
        within = elapsed[last] - spare * np.minimum(1.0, time[last])
        # Over a longer lap the daily variance has averaged out, so the mean rate finishes it.
        beyond = np.where(rate > 0, elapsed[:, -1] + (need - done[:, -1]) / rate, np.inf)
    # No tool runs twice in a pass, so spare capacity doesn't make a lap shorter than one.
    periods = np.sort(np.maximum(1.0, np.where(reached.any(axis=1), within, beyond)))
    p10, p50, p90 = (float(periods[_TRIALS * tenths // 10]) for tenths in (1, 5, 9))
    return p10, p50, p90


def _stretches(delivered: Sequence[float]) -> tuple[Array, Array, Array]:
    """The history's parts: the work of each, its periods, and the chance of drawing it.

    A part is a period that delivered work and the empty ones before it, so that an outage is drawn
    whole. Any empty periods at the end of the history go to the first part.
    """
    places = np.flatnonzero(delivered)
    works = np.array(delivered)[places]
    lengths = np.diff(places, prepend=places[-1] - len(delivered)).astype(np.float64)
    weights = np.ones(len(works))
    if (is_outage := lengths > _OUTAGE_PERIODS).any():
        weights[is_outage] = 1 - _ONE_OFF_OUTAGES / is_outage.sum()
    return works, lengths, weights / weights.sum()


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


def by_period(samples: Sequence[PassSample], period: float) -> list[list[PassSample]]:
    """The passes of each period up to the last pass's, oldest first, with empty ones kept.

    Periods are centred on the latest pass. Cut at midnight, they would turn a pass that starts
    near it into a run of empty and double days.
    """
    if not (past := [s for s in samples if s.budget > 0]):
        return []
    latest = max(s.started for s in past)
    oldest = round((latest - min(s.started for s in past)) / period)
    wanted = min(max(HISTORY_DAYS, math.ceil(HISTORY_DAYS * DAY / period)), _MOST_PERIODS)
    periods: list[list[PassSample]] = [[] for _ in range(min(oldest + 1, wanted))]
    for sample in past:
        if (age := round((latest - sample.started) / period)) < len(periods):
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

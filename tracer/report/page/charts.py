"""Seconds per tool over time, and the forecast's range. Places are shares of the plot."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from scheduler.forecast import DaysPerLap
from scheduler.history import DAY
from tracer.store.entries import Pass

_MOST_STEPS = 5
_LEAST_TOP = 0.001
_ROOM_FOR_NEVER = 1.5


class Tick(NamedTuple):
    at: float
    label: str


class Point(NamedTuple):
    x: float
    y: float  # from the top
    wall: float
    seconds: float


class CostChart(NamedTuple):
    points: list[Point]  # oldest first
    ticks: list[Tick]  # from the top


class RangeChart(NamedTuple):
    """A quantile that is "never" lies at the right edge, or is left out."""

    low: float
    middle: float | None
    high: float
    is_endless: bool
    ticks: list[Tick]


def cost_chart(passes: Sequence[Pass]) -> CostChart | None:
    """One point a day, from its last pass."""
    samples = sorted((entry.sample for entry in passes), key=lambda sample: sample.started)
    daily = {s.started // DAY: (s.started, s.mean_cost) for s in samples if s.mean_cost is not None}
    if not daily:
        return None
    walls, costs = zip(*daily.values(), strict=True)
    top, ticks = _axis(max(costs))
    length = walls[-1] - walls[0]
    points = [
        Point((wall - walls[0]) / length if length else 0.5, 1 - cost / top, wall, cost)
        for wall, cost in daily.values()
    ]
    return CostChart(points, [Tick(1 - tick.at, tick.label) for tick in ticks])


def range_chart(days: DaysPerLap) -> RangeChart | None:
    if days.p10 is None:
        return None
    top, ticks = _axis(days.p90 or (days.p50 or days.p10) * _ROOM_FOR_NEVER)
    middle = None if days.p50 is None else days.p50 / top
    return RangeChart(days.p10 / top, middle, (days.p90 or top) / top, days.p90 is None, ticks)


def _axis(highest: float) -> tuple[float, list[Tick]]:
    """From zero to a round figure above `highest`, in steps of 1, 2 or 5 times a power of ten."""
    highest = max(highest, _LEAST_TOP)
    power = 10.0 ** math.floor(math.log10(highest / _MOST_STEPS))
    step = next(n * power for n in (1, 2, 5, 10, 20) if n * power * _MOST_STEPS > highest)
    steps = math.floor(highest / step) + 1
    return steps * step, [Tick(n / steps, f"{n * step:,g}") for n in range(steps + 1)]

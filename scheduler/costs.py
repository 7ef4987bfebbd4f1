"""The work of the next lap, from times that were measured up to a lap ago.

Each pass compares its tools' times with their previous ones. Those ratios give the machine's
slowness on each day, which is modelled as a trend, daily noise and at most one sudden step.
"""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from scheduler.capacity import DAY, PassSample, ToolCost

Array = NDArray[np.float64]

# Standard deviations of the logarithm of a time.
_RERUN_SIGMA = 0.25  # between two runs of one tool
_DAILY_SIGMAS = (0.03, 0.06, 0.1, 0.16, 0.3)  # of a day's load; the likeliest is used
_TREND_SIGMA = 0.01  # per day
_STEP_SIGMA = 1.0
_UNMODELLED_SIGMA = 0.02
_SIGMA_WITHOUT_RERUNS = 0.1

_STEP_CHANCE = 0.002  # on any one day
_MOST_DAYS_BACK = 120
_MOST_DAYS_AHEAD = 14
_TIMED_OUT_NEEDS = 1.7  # times the limit that it reached


class CostStep(NamedTuple):
    wall: float  # the start of the first day that shows it
    factor: float


class ExpectedWork(NamedTuple):
    """What the next lap will take, against the times as last measured."""

    speed_change: float = 0.0  # the share that is added because tests now run slower, or faster
    limit_change: float = 0.0  # the share that is added because tools that timed out get new limits
    step: CostStep | None = None
    sigma: float = _SIGMA_WITHOUT_RERUNS  # the doubt about the total
    daily_sigma: float = 0.0

    @property
    def factor(self) -> float:
        return 1 + self.speed_change + self.limit_change


class _Slowness(NamedTuple):
    """The logarithm of slowness on each day from the first to today, and then on a day to come."""

    mean: Array
    covariance: Array
    daily_sigma: float
    step_day: int | None
    step: float


def expected_work(
    costs: Collection[ToolCost], samples: Sequence[PassSample], now: float, days_ahead: float
) -> ExpectedWork:
    """`days_ahead` is the middle of the lap. `samples` are the recent passes."""
    seconds = np.array([cost.seconds for cost in costs])
    if not (total := float(seconds.sum())):
        return ExpectedWork()
    today = int(now // DAY)
    reruns = [each for sample in samples for each in sample.reruns if each.day <= today]
    reruns = [each for each in reruns if each.earlier_day >= today - _MOST_DAYS_BACK]
    found, ratios = ExpectedWork(), np.ones(len(costs))
    if reruns:
        first = min(each.earlier_day for each in reruns)
        rows = [(r.earlier_day - first, r.day - first, r.tools, r.log_ratio) for r in reruns]
        slowness = _fit(np.array(rows), today - first + 1, min(days_ahead, _MOST_DAYS_AHEAD))
        walls = np.array([now if c.measured_at is None else c.measured_at for c in costs])
        days = np.clip(walls // DAY - first, 0, today - first).astype(int)
        ratios = np.exp(slowness.mean[-1] - slowness.mean[days])
        # The total depends on the coming day's slowness, less that of the days of measurement.
        weights = -np.bincount(days, seconds / total, len(slowness.mean))
        weights[-1] = 1
        variance = weights @ slowness.covariance @ weights + _UNMODELLED_SIGMA**2
        found = ExpectedWork(sigma=math.sqrt(variance), daily_sigma=slowness.daily_sigma)
        if slowness.step_day is not None:
            step = CostStep((first + slowness.step_day) * DAY, math.exp(slowness.step))
            found = found._replace(step=step)

    limits = np.array([cost.limit for cost in costs])
    timed_out = np.array([cost.timed_out for cost in costs])
    finishing = np.minimum(seconds * ratios, np.maximum(limits, seconds)) - seconds
    retimed = np.minimum(seconds * ratios * _TIMED_OUT_NEEDS, limits) - seconds
    return found._replace(
        speed_change=float(finishing[~timed_out].sum()) / total,
        limit_change=float(retimed[timed_out].sum()) / total,
    )


def _fit(reruns: Array, days: int, days_ahead: float) -> _Slowness:
    """Bayesian linear regression, for the likeliest daily noise and day of a step.

    A row of `reruns` is the earlier day, the later day, the number of tools and their log ratio.
    The unknowns are each day's noise, then the trend, then the step.
    """
    earlier, later = reruns[:, 0].astype(int), reruns[:, 1].astype(int)
    precision, observed = reruns[:, 2] / _RERUN_SIGMA**2, reruns[:, 3]
    times = np.append(np.arange(days), days - 1 + days_ahead)
    basis = np.column_stack([np.eye(days + 1, days), times])
    step_days = np.unique(later)
    steps = (times[:, None] >= step_days).astype(float)
    design, step_design = basis[later] - basis[earlier], steps[later] - steps[earlier]

    def prior(daily_sigma: float) -> Array:
        return np.append(np.full(days, daily_sigma**-2), _TREND_SIGMA**-2)

    weighted, step_weighted = design.T * precision, step_design.T * precision
    normal, target, cross = weighted @ design, weighted @ observed, weighted @ step_design
    candidates: list[tuple[float, float, int | None]] = []
    for sigma in _DAILY_SIGMAS:
        information = normal + np.diag(prior(sigma))
        covariance = np.linalg.inv(information)
        mean = covariance @ target
        volume = np.log(prior(sigma)).sum() - np.linalg.slogdet(information)[1]
        evidence = (target @ mean + volume) / 2
        # What each possible step adds to that evidence, for all of them at once.
        explained = (cross * (covariance @ cross)).sum(axis=0)
        known = step_design.T**2 @ precision - explained + _STEP_SIGMA**-2
        residual = step_weighted @ observed - cross.T @ mean
        gains = (residual**2 / known - np.log(known * _STEP_SIGMA**2)) / 2 + math.log(_STEP_CHANCE)
        candidates += [
            (evidence, sigma, None),
            (evidence + gains.max(), sigma, int(gains.argmax())),
        ]

    _, sigma, step = max(candidates, key=lambda candidate: candidate[0])
    priors = prior(sigma)
    if step is not None:
        basis, priors = np.column_stack([basis, steps[:, step]]), np.append(priors, _STEP_SIGMA**-2)
    design = basis[later] - basis[earlier]
    covariance = np.linalg.inv(design.T * precision @ design + np.diag(priors))
    mean = covariance @ (design.T * precision @ observed)
    step_day = None if step is None else int(step_days[step])
    return _Slowness(basis @ mean, basis @ covariance @ basis.T, sigma, step_day, float(mean[-1]))

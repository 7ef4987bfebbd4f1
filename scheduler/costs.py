"""The work of the next lap, from times that were measured up to a lap ago.

Each pass compares its tools' times with their previous ones. Those ratios give the machine's
slowness on each day, which is modelled as a trend, daily noise and a few sudden steps.
"""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from scheduler.capacity import ToolCost
from scheduler.passes import PassSample
from scheduler.state import DAY

Array = NDArray[np.float64]

# Standard deviations of the logarithm of a time.
_RERUN_SIGMA = 0.25  # between two runs of one tool
_DAILY_SIGMAS = (0.03, 0.06, 0.1, 0.16, 0.3)  # of a day's load; the likeliest is used
_TREND_SIGMA = 0.01  # per day
_STEP_SIGMA = 1.0
_UNMODELLED_SIGMA = 0.05
_SIGMA_WITHOUT_RERUNS = 0.1

_STEP_CHANCE = 0.002  # on any one day
_MOST_STEPS = 4
_MOST_DAYS_BACK = 120
_MOST_DAYS_AHEAD = 14


class CostStep(NamedTuple):
    """A sudden change in how long all tests take."""

    wall: float  # the start of the first day that shows it
    factor: float


class ExpectedWork(NamedTuple):
    """What the next lap will take, against the times as last measured."""

    speed_change: float = 0.0  # the share that is added because tests now run slower, or faster
    limit_change: float = 0.0  # the share that is added because tools that timed out get new limits
    step: CostStep | None = None  # the latest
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
    steps: dict[int, float]  # by day
    evidence: float  # the logarithm of how likely this model is, less a constant


def expected_work(
    costs: Collection[ToolCost], samples: Sequence[PassSample], now: float, days_ahead: float
) -> ExpectedWork:
    """`days_ahead` is the middle of the lap."""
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
        times = np.append(
            np.arange(today - first + 1), today - first + min(days_ahead, _MOST_DAYS_AHEAD)
        )
        fits = (_fit(np.array(rows), times, sigma) for sigma in _DAILY_SIGMAS)
        slowness = max(fits, key=lambda fit: fit.evidence)
        walls = np.array([now if c.measured_at is None else c.measured_at for c in costs])
        days = np.clip(walls // DAY - first, 0, today - first).astype(int)
        ratios = np.exp(slowness.mean[-1] - slowness.mean[days])
        # The total depends on the coming day's slowness, less that of the days of measurement.
        weights = -np.bincount(days, seconds / total, len(slowness.mean))
        weights[-1] = 1
        variance = weights @ slowness.covariance @ weights + _UNMODELLED_SIGMA**2
        found = ExpectedWork(sigma=math.sqrt(variance), daily_sigma=slowness.daily_sigma)
        if slowness.steps:
            day, size = max(slowness.steps.items())
            found = found._replace(step=CostStep((first + day) * DAY, math.exp(size)))

    limits = np.array([cost.limit for cost in costs])
    timed_out = np.array([cost.timed_out for cost in costs])
    finishing = np.minimum(seconds * ratios, np.maximum(limits, seconds)) - seconds
    # A tool that timed out is taken to need over k times as long with a chance of 1/k². This is
    # the mean of that, cut off at its next limit.
    at_least = np.minimum(seconds * ratios, limits)
    retimed = at_least * (2 - at_least / limits) - seconds
    return found._replace(
        speed_change=float(finishing[~timed_out].sum()) / total,
        limit_change=float(retimed[timed_out].sum()) / total,
    )


def _fit(reruns: Array, times: Array, daily_sigma: float) -> _Slowness:
    """Bayesian linear regression, which adds steps for as long as one makes the model likelier.

    A row of `reruns` is the earlier day, the later day, the number of tools and their log ratio.
    The unknowns are each day's noise, then the trend, then the steps.
    """
    earlier, later = reruns[:, 0].astype(int), reruns[:, 1].astype(int)
    precision, observed = reruns[:, 2] / _RERUN_SIGMA**2, reruns[:, 3]
    days = len(times) - 1
    basis = np.column_stack([np.eye(days + 1, days), times])
    priors = np.append(np.full(days, daily_sigma**-2), _TREND_SIGMA**-2)
    step_days = np.union1d(earlier, later)[1:]
    steps = (times[:, None] >= step_days).astype(float)
    step_design = steps[later] - steps[earlier]
    chosen: list[int] = []
    while True:
        design = basis[later] - basis[earlier]
        weighted = design.T * precision
        information, target = weighted @ design + np.diag(priors), weighted @ observed
        covariance = np.linalg.inv(information)
        mean = covariance @ target
        # What one more step adds to the evidence, for each day at once.
        cross = weighted @ step_design
        explained = (cross * (covariance @ cross)).sum(axis=0)
        known = step_design.T**2 @ precision - explained + _STEP_SIGMA**-2
        residual = step_design.T * precision @ observed - cross.T @ mean
        gains = (residual**2 / known - np.log(known * _STEP_SIGMA**2)) / 2 + math.log(_STEP_CHANCE)
        if len(chosen) == _MOST_STEPS or gains.max() <= 0:
            break
        best = int(gains.argmax())
        chosen.append(int(step_days[best]))
        basis, priors = np.column_stack([basis, steps[:, best]]), np.append(priors, _STEP_SIGMA**-2)

    volume = np.log(priors).sum() - np.linalg.slogdet(information)[1]
    return _Slowness(
        mean=basis @ mean,
        covariance=basis @ covariance @ basis.T,
        daily_sigma=daily_sigma,
        steps=dict(zip(chosen, mean[days + 1 :], strict=True)),
        evidence=(target @ mean + volume) / 2 + len(chosen) * math.log(_STEP_CHANCE),
    )

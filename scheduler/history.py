"""What past passes really delivered."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median_high

DAY = 86400.0
HISTORY_DAYS = 28
_MOST_PERIODS = 112
_RECENT_PASSES = 14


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

"""What past passes really delivered."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

DAY = 86400.0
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
    # A pass that ended by itself shows only that the window is at least that long.
    windows = [s.seconds if _was_cut(s) else math.inf for s in recent]
    typical = median(windows) if windows else math.inf
    return min(budget, typical)


def _was_cut(sample: PassSample) -> bool:
    # A window closes by itself up to one tool short of its budget.
    slack = max(0.1 * sample.budget, 2 * (sample.mean_cost or 0.0))
    return not sample.wrapped and (
        math.isinf(sample.budget) or sample.seconds < sample.budget - slack
    )

"""How many periods a lap takes, drawn from what recent periods delivered."""

from collections.abc import Sequence

import numpy as np

_SEED = 2700
_TRIALS = 2000
_HORIZON = 48
_WORK_SIGMA = 0.1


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
    # Resampling the history first carries the doubt about the rate itself. Without it the band
    # holds only the luck of the next few days, and is too narrow.
    worlds = rng.choice(history, (_TRIALS, len(history))) - growth
    days = worlds[trials[:, None], rng.integers(len(history), size=(_TRIALS, _HORIZON))]
    need = max(work, 1e-9) * rng.lognormal(0.0, _WORK_SIGMA, _TRIALS)

    done = np.cumsum(days, axis=1)
    reached = done >= need[:, None]
    last = reached.argmax(axis=1)
    before = np.where(last > 0, done[trials, last - 1], 0.0)
    closing = days[trials, last]
    rate = np.minimum(worlds, need[:, None]).mean(axis=1)
    with np.errstate(all="ignore"):  # both arms of each `where` are computed
        within = last + np.where(np.isinf(closing), 1.0, (need - before) / closing)
        # Over a longer lap the daily luck has averaged out, so the mean rate finishes it.
        beyond = np.where(rate > 0, _HORIZON + (need - done[:, -1]) / rate, np.inf)
    # No tool runs twice in a pass, so spare capacity doesn't make a lap shorter than one.
    periods = np.sort(np.maximum(1.0, np.where(reached.any(axis=1), within, beyond)))
    p10, p50, p90 = (float(periods[_TRIALS * tenths // 10]) for tenths in (1, 5, 9))
    return p10, p50, p90

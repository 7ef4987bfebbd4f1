"""Where the corpus and its costs are heading."""

from collections.abc import Sequence

import numpy as np

from scheduler.capacity import Capacity
from scheduler.history import DAY

_HORIZON_DAYS = 3650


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

"""The arithmetic of a lap against a window and a cadence, taking every tool to cost the mean."""

import math
from dataclasses import dataclass

# So that a window of exactly three tools, 0.3 s at 0.1 s each, holds three.
_ROUNDING = 1 + 1e-12


@dataclass(frozen=True, slots=True)
class Capacity:
    tools: int
    seconds_per_tool: float
    window: float
    cadence: float
    jobs: int
    lap_seconds: float  # tool-seconds, whatever the jobs
    lap_wall_seconds: float  # the same, spread over the jobs
    tools_per_window: int
    windows_per_lap: int | None  # None: a window of 0 starts nothing
    work_fits_cadence: bool
    lap_fits_window: bool


@dataclass(frozen=True, slots=True)
class Change:
    """Three ways to close a lap in every pass. Each is enough alone; None means it can't be."""

    window: float | None
    jobs: int | None
    seconds_per_tool: float | None

    @property
    def no_budget_can(self) -> bool:
        return self.window is None

    @property
    def least(self) -> str | None:
        """The field to try first: time is free, jobs make tools collide, and speed takes work."""
        if self.window is not None:
            return "window"
        if self.jobs is not None:
            return "jobs"
        return None if self.seconds_per_tool is None else "seconds_per_tool"


def capacity(
    tools: int, seconds_per_tool: float, window: float, cadence: float, jobs: int = 1
) -> Capacity:
    if tools < 1 or jobs < 1:
        raise ValueError("the corpus size and the jobs must be at least 1")
    if not (0 <= seconds_per_tool < math.inf and window >= 0 and 0 < cadence < math.inf):
        raise ValueError("times must be finite and not negative, and the cadence above 0")
    wall = math.ceil(tools / jobs) * seconds_per_tool
    held = 0
    if window > 0:
        held = min(tools, max(1, jobs * _rounds(window, seconds_per_tool, tools)))
    return Capacity(
        tools=tools,
        seconds_per_tool=seconds_per_tool,
        window=window,
        cadence=cadence,
        jobs=jobs,
        lap_seconds=tools * seconds_per_tool,
        lap_wall_seconds=wall,
        tools_per_window=held,
        windows_per_lap=math.ceil(tools / held) if held else None,
        work_fits_cadence=wall <= cadence * _ROUNDING,
        lap_fits_window=window > 0 and wall <= window * _ROUNDING,
    )


def least_change(now: Capacity) -> Change | None:
    """What would fit a lap in one pass, and that pass in the cadence. None if it fits already."""
    if now.lap_fits_window and now.work_fits_cadence:
        return None
    room = min(now.window, now.cadence)
    rounds = _rounds(room, now.seconds_per_tool, now.tools) if room else 0
    return Change(
        window=max(1, math.ceil(now.lap_wall_seconds)) if now.work_fits_cadence else None,
        jobs=math.ceil(now.tools / rounds) if rounds else None,
        seconds_per_tool=room / math.ceil(now.tools / now.jobs) if room else None,
    )


def _rounds(seconds: float, per_tool: float, most: int) -> int:
    """How many tools one job gets through."""
    return math.floor(min(most, seconds * _ROUNDING / per_tool)) if per_tool else most

"""Capacity: what each tool costs, whether a lap fits, and what would make it fit."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from scheduler.passes import PassSample
from scheduler.state import PassSettings, Tool, ToolRecord
from scheduler.steps import limit_of

# So that a window of exactly three tools, 0.3 s at 0.1 s each, holds three.
_ROUNDING = 1 + 1e-12


class ToolCost(NamedTuple):
    """What is known of the time that a tool takes."""

    seconds: float
    measured_at: float | None = None
    limit: float = math.inf  # of its next run
    timed_out: bool = False
    is_unfinished: bool = False  # `seconds` is how long it had run when a pass ended


def tool_costs(
    tools: Collection[Tool],
    records: Mapping[bytes, ToolRecord],
    samples: Sequence[PassSample],
    max_timeout: float,
) -> dict[bytes, ToolCost | None]:
    """Each tool's last time, or the time of a later run with no result if that was longer."""
    settings = PassSettings(0, max_timeout=max_timeout)
    costs: dict[bytes, ToolCost | None] = {}
    limits = {
        tool.name: records[tool.name].next_limit or limit_of(tool, records[tool.name], settings)
        for tool in tools
    }
    for name, limit in limits.items():
        record = records[name]
        costs[name] = (
            None
            if record.cost is None
            else ToolCost(record.cost, record.swept_at, limit, record.timed_out)
        )
    for sample in samples:
        for name, seconds in sample.unfinished:
            if name not in costs or (records[name].swept_at or 0.0) > sample.started:
                continue
            known = costs[name]
            # A run that had only just begun says less about a new tool than the mean does.
            if seconds > (known.seconds if known else sample.mean_cost or 0.0):
                costs[name] = ToolCost(seconds, None, limits[name], is_unfinished=True)
    return costs


def family(name: bytes) -> bytes:
    """`mesh-voice-say` and `mesh-voice` are both in `mesh-voice-*`. One word is its own family."""
    words = name.split(b"-", 2)
    return name if len(words) == 1 else b"-".join([*words[:2], b"*"])


class Capacity(NamedTuple):
    """How a lap of the corpus compares with the window and the cadence."""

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


class Remedy(NamedTuple):
    """Three ways to close a lap in every pass. Each is enough alone; None means it can't be."""

    window: float | None
    jobs: int | None
    seconds_per_tool: float | None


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


def least_change(now: Capacity) -> Remedy | None:
    """What would fit a lap in one pass, and that pass in the cadence. None if it fits already."""
    if now.lap_fits_window and now.work_fits_cadence:
        return None
    room = min(now.window, now.cadence)
    rounds = _rounds(room, now.seconds_per_tool, now.tools) if room else 0
    return Remedy(
        window=max(1, math.ceil(now.lap_wall_seconds)) if now.work_fits_cadence else None,
        jobs=math.ceil(now.tools / rounds) if rounds else None,
        seconds_per_tool=room / math.ceil(now.tools / now.jobs) if room else None,
    )


def _rounds(seconds: float, per_tool: float, most: int) -> int:
    """How many tools one job gets through."""
    return math.floor(min(most, seconds * _ROUNDING / per_tool)) if per_tool else most

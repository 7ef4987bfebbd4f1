"""Capacity: what each tool costs, and whether a lap fits."""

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
    is_exclusive: bool = False
    may_take: float = 0.0  # in a coming pass, if that can be more than `seconds`

    @property
    def most(self) -> float:
        return max(self.seconds, self.may_take)


class CostShare(NamedTuple):
    """A tool or a family of tools, and its part of a lap's work."""

    name: bytes
    tools: int
    seconds: float
    share: float  # of all measured seconds


def tool_costs(
    tools: Collection[Tool],
    records: Mapping[bytes, ToolRecord],
    samples: Sequence[PassSample],
    max_timeout: float,
) -> dict[bytes, ToolCost | None]:
    """Each tool's last time, or the time of a later run with no result if that was longer."""
    if samples and samples[-1].max_timeout is not None:
        max_timeout = samples[-1].max_timeout  # The reader does not know the passes' flags.
    settings = PassSettings(0, max_timeout=max_timeout)
    blanks, costs = {}, dict[bytes, ToolCost | None]()
    for tool in tools:
        record = records[tool.name]
        limit = record.next_limit or limit_of(tool, record, settings)
        blanks[tool.name] = blank = ToolCost(0.0, limit=limit, is_exclusive=tool.exclusive)
        costs[tool.name] = None
        if record.cost is not None:
            # Each timeout doubles the limit, until one at the ceiling shows that the test hangs.
            grows = record.timed_out and not record.hangs
            costs[tool.name] = blank._replace(
                seconds=record.cost,
                measured_at=record.swept_at,
                timed_out=record.timed_out,
                may_take=max(limit, max_timeout) if grows else 0.0,
            )
    for sample in samples:
        for name, seconds in sample.unfinished:
            if name not in costs or (records[name].swept_at or 0.0) > sample.started:
                continue
            known, blank = costs[name], blanks[name]
            # A run that had only just begun says less about a new tool than the mean does.
            if seconds > (known.seconds if known else sample.mean_cost or 0.0):
                most = max(min(2 * seconds, blank.limit), known.most if known else 0.0)
                costs[name] = blank._replace(seconds=seconds, is_unfinished=True, may_take=most)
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


def _rounds(seconds: float, per_tool: float, most: int) -> int:
    """How many tools one job gets through."""
    return math.floor(min(most, seconds * _ROUNDING / per_tool)) if per_tool else most

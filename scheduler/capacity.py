"""Capacity: what past passes delivered, whether a lap fits, and what coming windows will hold."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from statistics import fmean, median_high
from typing import NamedTuple

from scheduler.opening import open_pass
from scheduler.state import DAY as DAY
from scheduler.state import (
    Ledger,
    Moment,
    PassSettings,
    PassState,
    Reruns,
    Tool,
    ToolRecord,
    Unfinished,
)
from scheduler.steps import Claimed, Finished, Start, apply, limit_of, next_step

_RECENT_PASSES = 14
# A timer or a budget gives several passes the same time. Power cuts do not.
PASSES_ALIKE, _ALIKE_AMONG, _ALIKE_WITHIN = 3, 5, 0.05
_LEAST_CHANGE_OF_SCHEDULE = 0.2
# So that a window of exactly three tools, 0.3 s at 0.1 s each, holds three.
_ROUNDING = 1 + 1e-12


class PassEnding(StrEnum):
    FINISHED = "finished"  # it ran every tool that it meant to
    BUDGET = "budget"
    SIGNAL = "signal"  # INT, TERM or HUP
    ERROR = "error"
    KILLED = "killed"  # it stopped without a word: SIGKILL, a crash of the machine or a power cut

    @property
    def is_early(self) -> bool:
        """Whether the pass was stopped while it still had both work and budget."""
        return self not in (PassEnding.FINISHED, PassEnding.BUDGET)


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
    ending: PassEnding | None = None  # KILLED until the pass stores another. None in old stores.
    unfinished: tuple[Unfinished, ...] = ()
    reruns: tuple[Reruns, ...] = ()

    @property
    def ended_by(self) -> PassEnding:
        """The stored ending, or else the one that the pass's length suggests."""
        if self.ending:
            return self.ending
        if self.wrapped:
            return PassEnding.FINISHED
        # A window closes by itself up to one tool short of its budget.
        slack = max(0.1 * self.budget, 2 * (self.mean_cost or 0.0))
        return PassEnding.BUDGET if self.seconds >= self.budget - slack else PassEnding.KILLED

    @property
    def window(self) -> float:
        """The time that it got. One that ended by itself gives no reason to doubt its budget."""
        return self.seconds if self.ended_by.is_early else self.budget

    @property
    def lost_seconds(self) -> float:
        return sum(run.seconds for run in self.unfinished)


def sample_of(state: PassState, started: float, elapsed: float, ending: PassEnding) -> PassSample:
    """The pass as it would stand if it ended now."""
    running = (Unfinished(run.name, elapsed - run.since) for run in state.running)
    return PassSample(
        started=started,
        seconds=elapsed,
        rotation_seconds=state.rotation_seconds,
        swept=state.swept,
        tools=len(state.agenda.tools),
        mean_cost=state.costs.mean,
        wrapped=state.wrapped,
        jobs=state.agenda.settings.jobs,
        budget=state.agenda.settings.budget,
        ending=PassEnding.FINISHED if state.wrapped and not state.running else ending,
        unfinished=(*state.unfinished, *running),
        reruns=state.reruns,
    )


def since_schedule_change(samples: Sequence[PassSample]) -> list[PassSample]:
    """The passes since their usual window or their jobs last changed, oldest first."""
    passes = sorted((s for s in samples if s.budget > 0), key=lambda s: s.started)
    sizes = [sample.window * sample.jobs for sample in passes]
    present, begins = None, 0
    for end in range(len(sizes), 0, -1):
        latest = sizes[max(0, end - _ALIKE_AMONG) : end]
        size = latest[-1]
        if present is not None and math.isclose(size, present, rel_tol=_ALIKE_WITHIN):
            begins = end - 1
        if sum(math.isclose(size, other, rel_tol=_ALIKE_WITHIN) for other in latest) < PASSES_ALIKE:
            continue
        if present is None:
            present, begins = size, end - 1
        elif not math.isclose(size, present, rel_tol=_LEAST_CHANGE_OF_SCHEDULE):
            return passes[begins:]
    # A first pass is often run by hand, and gets more time than the schedule will ever give.
    by_hand = (
        place
        for place, sample in enumerate(passes[:begins])
        if not sample.ended_by.is_early
        and sizes[place] * (1 - _LEAST_CHANGE_OF_SCHEDULE) > (present or 0.0)
    )
    return passes[max(by_hand, default=-1) + 1 :]


def recent_passes(samples: Sequence[PassSample]) -> list[PassSample]:
    """The passes that the real window is taken from, oldest first."""
    return since_schedule_change(samples)[-_RECENT_PASSES:]


def real_window(samples: Sequence[PassSample], budget: float) -> float:
    """The window that passes really get: the budget, unless something else usually ends them."""
    windows = [sample.window for sample in recent_passes(samples)]
    return min(budget, median_high(windows) if windows else math.inf)


class RecentPasses(NamedTuple):
    """How the recent passes ended."""

    passes: int
    endings: dict[PassEnding, int]  # the most frequent first
    stopped_after: float | None  # the median length of those that ended early
    lost_seconds: float  # the mean, over those, of the time in runs that got no result
    budget: float  # the median
    last: PassSample

    @property
    def early(self) -> int:
        return sum(count for ending, count in self.endings.items() if ending.is_early)

    @property
    def usually_end_early(self) -> bool:
        return 2 * self.early > self.passes


def summarise_passes(samples: Sequence[PassSample]) -> RecentPasses | None:
    if not (recent := recent_passes(samples)):
        return None
    early = [sample for sample in recent if sample.ended_by.is_early]
    return RecentPasses(
        passes=len(recent),
        endings=dict(Counter(sample.ended_by for sample in recent).most_common()),
        stopped_after=median_high(s.seconds for s in early) if early else None,
        lost_seconds=fmean(s.lost_seconds for s in early) if early else 0.0,
        budget=median_high(sample.budget for sample in recent),
        last=recent[-1],
    )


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


class PlannedWindow(NamedTuple):
    # The walk's ends. Retries and changed tools are in `names`, but don't stretch the range.
    first: bytes
    last: bytes
    names: tuple[bytes, ...]  # in the order that they start
    seconds: float  # from its opening to its last result
    wall: float  # when it is expected to open
    unmeasured: int  # how many of its tools have a guessed cost


def plan(
    tools: Collection[Tool],
    ledger: Ledger,
    records: Mapping[bytes, ToolRecord],
    settings: PassSettings,
    wall: float,
    cadence: float,
) -> list[PlannedWindow]:
    """Windows of `settings.budget`, the first at `wall`, until every tool outside quarantine is in
    one. The last is shown only as far as that point."""
    state = open_pass(tools, ledger, records, settings, Moment(wall, 0.0))
    missing = {name for name, record in state.records.items() if not record.quarantined}
    unmeasured = {name for name, record in state.records.items() if record.cost is None}
    windows: list[PlannedWindow] = []
    while missing:
        before = len(missing)
        state, starts, seconds = _simulate(state, wall, missing)
        # A walk that always opens at the head stops making progress after one window.
        if not starts or (settings.from_head and len(missing) == before):
            break
        names = tuple(start.name for start in starts)
        walked = [start.name for start in starts if start.lane == "rotation"] or names
        guessed = len(unmeasured.intersection(names))
        windows.append(PlannedWindow(walked[0], walked[-1], names, seconds, wall, guessed))
        wall += _until_next(seconds, cadence)
        state = open_pass(tools, state.ledger, state.records, settings, Moment(wall, 0.0))
    return windows


def _until_next(seconds: float, cadence: float) -> float:
    """A pass that overruns its cadence holds the lock, so the next one is skipped."""
    return seconds if cadence <= 0 else cadence * max(1.0, -(-seconds // cadence))


def _simulate(
    state: PassState, wall: float, missing: set[bytes]
) -> tuple[PassState, list[Start], float]:
    """Run one pass, striking the tools that it starts from `missing`."""
    starts: list[Start] = []
    now = Moment(wall, 0.0)
    while True:
        step = next_step(state, now)
        if missing and isinstance(step, Start):
            starts.append(step)
            missing.discard(step.name)
            state = apply(state, Claimed(step, now))
        elif state.running:
            run = min(state.running, key=lambda run: run.since + run.expected)
            elapsed = run.since + run.expected
            now = Moment(wall + elapsed, elapsed)
            state = apply(state, Finished(run.name, run.expected, False, now))
        else:
            return state, starts, now.elapsed

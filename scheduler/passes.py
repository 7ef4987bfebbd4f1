"""Past passes: what is stored of each, how they ended, and the time that they really get."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from itertools import pairwise
from statistics import fmean, median_high
from typing import NamedTuple

from scheduler.state import DAY as DAY
from scheduler.state import PassState, Reruns, Unfinished

_RECENT_PASSES = 14
# A timer or a budget gives several passes the same time. Power cuts do not.
PASSES_ALIKE, _ALIKE_AMONG, _ALIKE_WITHIN = 3, 5, 0.05
_LEAST_CHANGE_OF_SCHEDULE = 0.2
_LEAST_CHANGE_OF_SPACING = 2.5  # a factor, which a missed pass or two does not reach
_LATE_AFTER = 1.5  # times the usual wait for a pass
# Time outside tests that is beyond this, for each test, went to idle jobs or to changed tools.
_MOST_OVERHEAD_SECONDS = 0.1


class PassEnding(StrEnum):
    FINISHED = "finished"  # it ran every tool that it meant to
    BUDGET = "budget"
    SIGNAL = "signal"  # INT, TERM or HUP
    ERROR = "error"
    KILLED = "killed"  # it stored no ending: SIGKILL, a crash of the machine or a power cut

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
    max_timeout: float | None = None
    ending: PassEnding = PassEnding.KILLED  # until the pass stores another
    unfinished: tuple[Unfinished, ...] = ()
    reruns: tuple[Reruns, ...] = ()

    @property
    def window(self) -> float:
        """The time that it got. One that ended by itself gives no reason to doubt its budget."""
        return self.seconds if self.ending.is_early else self.budget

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
        max_timeout=state.agenda.settings.max_timeout,
        ending=PassEnding.FINISHED if state.wrapped and not state.running else ending,
        unfinished=(*state.unfinished, *running),
        reruns=state.reruns,
    )


def _gaps(passes: Sequence[PassSample]) -> list[float]:
    return [later.started - earlier.started for earlier, later in pairwise(passes)]


def _usual_gap(gaps: Sequence[float]) -> float:
    # Passes by hand shorten gaps and never lengthen them, so a few long ones are evidence enough.
    return max(median_high(gaps[-_RECENT_PASSES:]), min(gaps[-PASSES_ALIKE:]))


def _in_order(samples: Sequence[PassSample]) -> list[PassSample]:
    return sorted((s for s in samples if s.budget > 0), key=lambda s: s.started)


def real_spacing(samples: Sequence[PassSample], cadence: float) -> float:
    """The usual time from the start of one pass to the next. With too few passes, the cadence."""
    if len(passes := _in_order(samples)) < PASSES_ALIKE:
        return cadence
    gap = _usual_gap(_gaps(passes))
    return cadence if not gap or math.isclose(gap, cadence, rel_tol=_ALIKE_WITHIN) else gap


def have_stopped(samples: Sequence[PassSample], now: float, cadence: float) -> bool:
    """Whether the next pass is well overdue, given that none is running."""
    wait = max(cadence, real_spacing(samples, cadence))
    return bool(samples) and now - max(s.started for s in samples) > _LATE_AFTER * wait


def since_spacing_change(samples: Sequence[PassSample]) -> list[PassSample]:
    """The passes since they began to come as often as they do now, oldest first."""
    passes = _in_order(samples)
    if not (gaps := _gaps(passes)):
        return passes
    present = _usual_gap(gaps)

    def is_alike(gap: float) -> bool:
        return present / _LEAST_CHANGE_OF_SPACING <= gap <= present * _LEAST_CHANGE_OF_SPACING

    for begins in range(len(gaps), PASSES_ALIKE - 2, -1):
        if not is_alike(_usual_gap(gaps[max(0, begins - _RECENT_PASSES) : begins])):
            # The usual gap follows a change some passes late.
            while begins and is_alike(gaps[begins - 1]):
                begins -= 1
            return passes[begins:]
    return passes


def since_schedule_change(samples: Sequence[PassSample]) -> list[PassSample]:
    """The passes since their usual window or their jobs last changed, oldest first."""
    passes = _in_order(samples)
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
        if not sample.ending.is_early
        and sizes[place] * (1 - _LEAST_CHANGE_OF_SCHEDULE) > (present or 0.0)
    )
    return passes[max(by_hand, default=-1) + 1 :]


def recent_passes(samples: Sequence[PassSample]) -> list[PassSample]:
    """The passes that the real window is taken from, oldest first."""
    return since_schedule_change(samples)[-_RECENT_PASSES:]


def real_window(samples: Sequence[PassSample], budget: float) -> float:
    """The window that passes really get: the budget, unless something else usually ends them."""
    windows = [s.seconds if s.ending.is_early else budget for s in recent_passes(samples)]
    return min(budget, median_high(windows or [budget]))


def unbeaten_early_ending(samples: Sequence[PassSample]) -> PassSample | None:
    """The latest pass that ended early and that no later one has outlasted.

    Its cause may still be there, unseen only because passes have since been shorter.
    """
    longest = 0.0
    for sample in reversed(_in_order(samples)[-2 * _RECENT_PASSES :]):
        if sample.ending.is_early and sample.seconds >= longest:
            return sample
        longest = max(longest, sample.seconds)
    return None


class RecentPasses(NamedTuple):
    """How the recent passes ended."""

    passes: int
    endings: dict[PassEnding, int]  # the most frequent first
    stopped_after: float | None  # the median length of those that ended early
    lost_seconds: float  # the mean, over those, of the time in runs that got no result
    overhead: float  # the seconds that a pass spends outside tests, for each test
    last: PassSample

    @property
    def early(self) -> int:
        return sum(count for ending, count in self.endings.items() if ending.is_early)

    @property
    def early_ending(self) -> PassEnding:
        """The most frequent of the early endings, of which there must be one."""
        return next(ending for ending in self.endings if ending.is_early)

    @property
    def usually_end_early(self) -> bool:
        return 2 * self.early > self.passes


def summarise_passes(samples: Sequence[PassSample]) -> RecentPasses | None:
    if not (recent := recent_passes(samples)):
        return None
    early = [sample for sample in recent if sample.ending.is_early]
    fullest = max(reversed(recent), key=lambda sample: sample.swept)
    outside = fullest.seconds * fullest.jobs - fullest.rotation_seconds - fullest.lost_seconds
    return RecentPasses(
        passes=len(recent),
        endings=dict(Counter(sample.ending for sample in recent).most_common()),
        stopped_after=median_high(s.seconds for s in early) if early else None,
        lost_seconds=fmean(s.lost_seconds for s in early) if early else 0.0,
        overhead=min(_MOST_OVERHEAD_SECONDS, max(0.0, outside) / max(1, fullest.swept)),
        last=recent[-1],
    )

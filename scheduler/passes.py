"""Past passes: what is stored of each, how they ended, and the time that they really get."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from statistics import fmean, median_high
from typing import NamedTuple

from scheduler.state import DAY as DAY
from scheduler.state import PassState, Reruns, Unfinished

_RECENT_PASSES = 14
# A timer or a budget gives several passes the same time. Power cuts do not.
PASSES_ALIKE, _ALIKE_AMONG, _ALIKE_WITHIN = 3, 5, 0.05
_LEAST_CHANGE_OF_SCHEDULE = 0.2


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
        if not sample.ending.is_early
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
    early = [sample for sample in recent if sample.ending.is_early]
    return RecentPasses(
        passes=len(recent),
        endings=dict(Counter(sample.ending for sample in recent).most_common()),
        stopped_after=median_high(s.seconds for s in early) if early else None,
        lost_seconds=fmean(s.lost_seconds for s in early) if early else 0.0,
        budget=median_high(sample.budget for sample in recent),
        last=recent[-1],
    )

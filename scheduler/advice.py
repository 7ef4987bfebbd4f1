"""What to change so that a lap fits in one pass, and that pass in the cadence."""

import math
from collections.abc import Collection, Mapping, Sequence
from statistics import fmean, median_low
from typing import NamedTuple

from scheduler.capacity import CostShare, ToolCost
from scheduler.passes import PassEnding, PassSample, summarise_passes, unbeaten_early_ending

# Times vary, so a lap must fit with some room. A change leaves more, so that it is made only once.
_ROOM, _ROOM_AFTER_CHANGE = 1.1, 1.3
# A test stands out if it takes this share of a lap, and this many times as long as most tests.
_SLOW_SHARE, _SLOW_FACTOR = 0.05, 4
_MOST_SLOW = 50
_MOST_JOBS = 64
_TOO_OFTEN = 0.25  # of passes that end early


class Work(NamedTuple):
    """The most that a lap is expected to take, in tool-seconds."""

    seconds: float
    serial: float  # the part that more jobs do not shorten

    def wall_seconds(self, jobs: int) -> float:
        return self.serial + (self.seconds - self.serial) / jobs


class Schedule(NamedTuple):
    """What passes are given."""

    budget: float
    window: float  # the time that they really get
    cadence: float
    jobs: int


class Change(NamedTuple):
    """A new budget, more jobs, or both. With neither, no schedule would be enough."""

    window: int | None
    jobs: int | None


class EarlyEnding(NamedTuple):
    """How passes are stopped before their budget, and after how long."""

    ending: PassEnding
    seconds: float


class Advice(NamedTuple):
    """Steps that are together enough, in the order to take them."""

    slow: tuple[CostShare, ...] = ()  # the few tests that are most of a lap: fix or skip them
    stop: EarlyEnding | None = None  # find its cause, and remove that
    change: Change | None = None
    needs: float = 0.0  # a lap's wall seconds at the present jobs, without the slow tests
    change_if_kept: Change | None = None  # in place of `change`, if those tests stay


def advise(
    costs: Mapping[bytes, ToolCost], tools: int, schedule: Schedule, samples: Sequence[PassSample]
) -> Advice:
    """`costs` are the known ones, of a corpus of that many tools."""
    recent = summarise_passes(samples)
    overhead, room = recent.overhead if recent else 0.0, min(schedule.window, schedule.cadence)

    def work_without(names: Collection[bytes]) -> Work:
        kept = [cost for name, cost in costs.items() if name not in names]
        unknown = (tools - len(costs)) * fmean(cost.most for cost in kept)
        return _work(kept, unknown + (tools - len(names)) * overhead)

    whole = work_without(())
    slow = () if _fits(whole, schedule.jobs, room) else _slow_tests(costs)
    if _change(whole, schedule) is None:
        # Early endings are the cause, and a test that is only slow need not pay for them.
        slow = slow if any(costs[each.name].timed_out for each in slow) else ()
    rest = work_without({each.name for each in slow})
    stop = frequent_early_ending(samples)
    if not stop and (cut := unbeaten_early_ending(samples)):
        is_in_the_way = not _fits(rest, schedule.jobs, cut.seconds)
        stop = EarlyEnding(cut.ending, cut.seconds) if is_in_the_way else None
    needs = rest.wall_seconds(schedule.jobs)
    return Advice(slow, stop, _change(rest, schedule), needs, _change(whole, schedule))


def frequent_early_ending(samples: Sequence[PassSample]) -> EarlyEnding | None:
    """How recent passes ended early, if many did, or the last one."""
    recent = summarise_passes(samples)
    if recent and (recent.last.ending.is_early or recent.early > _TOO_OFTEN * recent.passes):
        return EarlyEnding(recent.early_ending, recent.stopped_after or 0.0)
    return None


def _work(costs: Collection[ToolCost], other_seconds: float) -> Work:
    shared = [cost.most for cost in costs if not cost.is_exclusive]
    alone = [cost.most for cost in costs if cost.is_exclusive]
    # An exclusive test first waits for the running ones, and long ones are the likeliest to run.
    wait = sum(seconds**2 for seconds in shared) / (sum(shared) or 1.0)
    seconds = sum(shared) + sum(alone) + other_seconds
    return Work(seconds, min(seconds, max(shared, default=0.0) + sum(alone) + len(alone) * wait))


def _fits(work: Work, jobs: int, seconds: float, room: float = _ROOM) -> bool:
    return seconds > 0 and work.wall_seconds(jobs) * room <= seconds


def _slow_tests(costs: Mapping[bytes, ToolCost]) -> tuple[CostShare, ...]:
    """Those that stand out or time out, the slowest first, if they are few and most of a lap."""
    total = sum(cost.most for cost in costs.values())
    usual = median_low(cost.most for cost in costs.values())
    slow = [
        CostShare(name, 1, cost.most, cost.most / total)
        for name, cost in costs.items()
        if cost.most > _SLOW_FACTOR * usual and (cost.timed_out or cost.most >= _SLOW_SHARE * total)
    ]
    if len(slow) > _MOST_SLOW or sum(each.share for each in slow) <= 0.5:
        return ()
    return tuple(sorted(slow, key=lambda each: (-each.seconds, each.name)))


def _change(work: Work, now: Schedule) -> Change | None:
    """Time comes before jobs, since tests that run together can collide over hardware."""
    if _fits(work, now.jobs, min(now.budget, now.cadence)):
        return None
    for jobs in range(now.jobs, max(now.jobs, _MOST_JOBS) + 1):
        if _fits(work, jobs, now.cadence, _ROOM_AFTER_CHANGE):
            budget = _rounded_up(work.wall_seconds(jobs) * _ROOM_AFTER_CHANGE)
            is_enough = _fits(work, jobs, now.budget, _ROOM_AFTER_CHANGE)
            return Change(None if is_enough else budget, jobs if jobs > now.jobs else None)
    return Change(None, None)


def _rounded_up(seconds: float) -> int:
    """To whole hours, minutes or seconds."""
    unit = next((unit for unit in (3600, 60) if seconds >= 4 * unit), 1)
    return max(1, math.ceil(seconds / unit)) * unit

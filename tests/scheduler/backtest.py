"""Score the days-per-lap forecast on simulated boxes: `python -m tests.scheduler.backtest`."""

import argparse
import random
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean, median

from scheduler.capacity import DAY
from scheduler.forecast import HISTORY_DAYS, forecast
from scheduler.state import PassState
from scheduler.steps import PassEvent
from tests.scheduler.box import Box

BUDGET, KILL = 72000.0, 2700.0
TOOLS, NEW_PER_DAY, DRIFT = 700, 3, 0.01
LAPS_SCORED = 3
# Seeds below this one are for development. Keep the others for the figures in the docs.
HELD_OUT = 1000


@dataclass(frozen=True)
class Trial:
    p10: float
    p50: float
    p90: float
    days: float  # counting a part of a pass as that part of its day
    clock_days: float


@dataclass(frozen=True)
class Score:
    error: float
    held: float
    width: float

    @property
    def on_target(self) -> bool:
        return self.error <= 0.15 and 0.72 <= self.held <= 0.88 and self.width <= 0.6

    def __str__(self) -> str:
        return (
            f"median P50 error {self.error:.1%}, P10 to P90 holds {self.held:.1%}, "
            f"median width {self.width:.1%} of P50"
        )


class World:
    """A box whose corpus grows, whose costs drift, and whose power fails."""

    def __init__(self, seed: int) -> None:
        self.rng = rng = random.Random(seed)
        self.box = Box()
        self.box.watch = self._note_lap
        self.jobs = rng.choice([1, 1, 2, 4])
        self.drift = 1 + rng.choice([-DRIFT, DRIFT])
        self.dark, self.cut = rng.uniform(0, 0.1), rng.uniform(0.05, 0.3)
        self.weights: dict[bytes, float] = {}
        for _ in range(TOOLS):
            self._add()
        # Aim at a lap of 2 to 8 days in the middle of the days that are scored.
        lap, middle = rng.uniform(2, 8), HISTORY_DAYS + 10
        daily = KILL * self.jobs * (1 - self.dark) * (1 - self.cut / 2)
        weight = fmean(self.weights.values()) * (TOOLS + NEW_PER_DAY * middle)
        self.scale = lap * daily / weight / self.drift**middle
        self._closed_after: int | None = None

    def _add(self) -> None:
        name = b"mesh-%08x" % self.rng.getrandbits(32)
        self.weights[name] = self.rng.lognormvariate(0, 1)
        self.box.add(name)

    def _note_lap(self, before: PassState, _: PassEvent, after: PassState) -> None:
        if after.ledger.lap != before.ledger.lap:
            self._closed_after = after.swept

    def day(self) -> float | None:
        """Live one day. If a lap closed, return how far through the pass that was."""
        rng, box = self.rng, self.box
        for _ in range(NEW_PER_DAY):
            self._add()
        self.scale *= self.drift
        if rng.random() < self.dark:
            box.wall += DAY
            return None
        load = self.scale * rng.lognormvariate(0, 0.1)
        box.takes = {n: w * load * rng.uniform(0.8, 1.2) for n, w in self.weights.items()}
        self._closed_after = None
        done = box.run(BUDGET, rng.uniform(0, KILL) if rng.random() < self.cut else KILL, self.jobs)
        return None if self._closed_after is None else self._closed_after / done.state.swept


def trials(seed: int) -> list[Trial]:
    """After four weeks, forecast each lap from what was known on the eve of its opening."""
    world, found = World(seed), []
    box, day, opened = world.box, 0, None
    while len(found) < LAPS_SCORED:
        eve = dict(box.records), list(box.samples), box.wall
        part = world.day()
        day += 1
        if part is None:
            continue
        if opened:
            since, (records, samples, wall) = opened
            costs = {name: record.cost for name, record in records.items()}
            said = forecast(costs, samples, wall, BUDGET, DAY, world.jobs).days_per_lap
            assert said.p10 and said.p50 and said.p90 and box.ledger.lap_took is not None
            took = day + part - since, box.ledger.lap_took / DAY
            found.append(Trial(said.p10, said.p50, said.p90, *took))
        if day > HISTORY_DAYS:
            opened = day + part, eve
    return found


def run(seeds: Iterable[int]) -> list[Trial]:
    return [trial for seed in seeds for trial in trials(seed)]


def score(found: list[Trial], by_clock: bool = False) -> Score:
    pairs = [(t, t.clock_days if by_clock else t.days) for t in found]
    return Score(
        error=median(abs(t.p50 - days) / days for t, days in pairs),
        held=fmean(t.p10 <= days <= t.p90 for t, days in pairs),
        width=median((t.p90 - t.p10) / t.p50 for t in found),
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--boxes", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=HELD_OUT)
    args = parser.parse_args()
    found = run(range(args.first_seed, args.first_seed + args.boxes))
    days = sorted(trial.days for trial in found)
    print(f"{args.boxes} simulated boxes from seed {args.first_seed}: {len(found)} laps")
    print(f"laps of {days[0]:.1f} to {days[-1]:.1f} days, median {median(days):.1f}")
    print(f"in fractional days: {score(found)}")
    print(f"by the clock:       {score(found, by_clock=True)}")
    print("on target" if score(found).on_target else "OFF TARGET")
    return 0 if score(found).on_target else 1


if __name__ == "__main__":
    sys.exit(main())

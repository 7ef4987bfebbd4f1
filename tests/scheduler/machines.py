"""Simulated machines for the backtest, and the forecast of one who knows their parameters."""

import random
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from scheduler.capacity import ToolCost, tool_costs
from scheduler.passes import PassSample
from scheduler.state import DAY, PassState
from scheduler.steps import PassEvent
from tests.scheduler.box import Box

BUDGET, KILL, MAX_TIMEOUT = 72000.0, 2700.0, 300.0
TOOLS, NEW_PER_DAY, DRIFT, LOAD_SIGMA = 700, 3, 0.01, 0.1
SETTLING_DAYS = 28
OUTAGE_DAYS = (3, 7)
_TRIALS = 2000

Quantiles = tuple[float, float, float]


@dataclass(frozen=True)
class Truth:
    """A machine's parameters on one day. They give no knowledge of its future luck."""

    seconds: np.ndarray  # what each tool needs at an average load
    limits: np.ndarray
    base_limit: float
    jobs: int
    drift: float
    kill: float
    cut: float
    dark: float
    outage_chance: float


@dataclass(frozen=True)
class Eve:
    """What is stored before a pass, and the truth about the machine at that time."""

    costs: dict[bytes, ToolCost | None]
    samples: list[PassSample]
    wall: float
    jobs: int
    truth: Truth


@dataclass(frozen=True)
class Lap:
    eve: Eve  # of the pass in which it opened
    days: float  # counting a part of a pass as that part of its day


class Machine:
    """A box whose corpus grows, whose costs drift, and whose power fails."""

    def __init__(self, seed: int) -> None:
        self.rng = rng = random.Random(seed)
        self.box = Box()
        self.box.watch = self._note_lap
        self.jobs = rng.choice([1, 1, 2, 4])
        self.drift = 1 + rng.choice([-DRIFT, DRIFT])
        self.dark, self.cut = rng.uniform(0, 0.1), rng.uniform(0.05, 0.3)
        self.kill = KILL
        self.outage_chance = 0.0  # that one begins, on a day outside an outage
        self.weights: dict[bytes, float] = {}
        for _ in range(TOOLS):
            self._add()
        # Aim at a lap of 2 to 8 days in the middle of the days that are scored.
        lap, middle = rng.uniform(2, 8), SETTLING_DAYS + 10
        daily = KILL * self.jobs * (1 - self.dark) * (1 - self.cut / 2)
        weight = fmean(self.weights.values()) * (TOOLS + NEW_PER_DAY * middle)
        self.scale = lap * daily / weight / self.drift**middle
        self._off_days = 0
        self._closed_after: int | None = None

    def _add(self) -> None:
        name = b"mesh-%08x" % self.rng.getrandbits(32)
        self.weights[name] = self.rng.lognormvariate(0, 1)
        self.box.add(name)

    def _note_lap(self, before: PassState, _: PassEvent, after: PassState) -> None:
        if after.ledger.lap != before.ledger.lap:
            self._closed_after = after.swept

    def switch_off(self) -> int:
        """Begin an outage. Returns its days."""
        self._off_days = self.rng.randint(*OUTAGE_DAYS)
        return self._off_days

    def day(self) -> float | None:
        """Live one day. If a lap closed, return how far through the pass that was."""
        rng, box = self.rng, self.box
        for _ in range(NEW_PER_DAY):
            self._add()
        self.scale *= self.drift
        if self.outage_chance and not self._off_days and rng.random() < self.outage_chance:
            self.switch_off()
        if self._off_days or rng.random() < self.dark:
            self._off_days = max(0, self._off_days - 1)
            box.wall += DAY
            return None
        load = self.scale * rng.lognormvariate(0, LOAD_SIGMA)
        box.takes = {n: w * load * rng.uniform(0.8, 1.2) for n, w in self.weights.items()}
        self._closed_after = None
        kill = rng.uniform(0, self.kill) if rng.random() < self.cut else self.kill
        done = box.run(BUDGET, kill, self.jobs, MAX_TIMEOUT)
        return None if self._closed_after is None else self._closed_after / max(1, done.state.swept)

    def laps(self, count: int) -> list[Lap]:
        """Live until that many laps have opened and closed."""
        box, found, day, opened = self.box, [], 0, None
        while len(found) < count:
            before = dict(box.records), list(box.samples), box.wall
            part = self.day()
            day += 1
            if part is None:
                continue
            if opened:
                found.append(Lap(opened[1], day + part - opened[0]))
            records, samples, wall = before
            tools = [box.tools[name] for name in records]
            costs = tool_costs(tools, records, samples, MAX_TIMEOUT)
            opened = day + part, Eve(costs, samples, wall, self.jobs, self._truth())
        return found

    def _truth(self) -> Truth:
        box = self.box
        known = tool_costs(box.tools.values(), box.records, [], MAX_TIMEOUT)
        return Truth(
            seconds=self.scale * np.array([self.weights[name] for name in known]),
            limits=np.array([cost.limit if cost else box.timeout for cost in known.values()]),
            base_limit=box.timeout,
            jobs=self.jobs,
            drift=self.drift,
            kill=self.kill,
            cut=self.cut,
            dark=self.dark,
            outage_chance=self.outage_chance,
        )


def best_forecast(eve: Eve) -> Quantiles:
    """Days per lap, for one who knows every parameter and each tool's true cost."""
    rng, truth = np.random.default_rng(0), eve.truth
    # For a range of loads: a lap's work, and what a kill takes from the run that it lands on.
    loads = np.geomspace(0.2, 5, 40)
    runs = np.minimum(loads[:, None] * truth.seconds, truth.limits)
    works, losses = runs.sum(axis=1), (runs**2).sum(axis=1) / runs.sum(axis=1) / 2

    days, done = np.zeros(_TRIALS), np.zeros(_TRIALS)
    off, day = np.zeros(_TRIALS, dtype=int), 0
    while (done < 1).any():
        load = truth.drift**day * rng.lognormal(0, LOAD_SIGMA, _TRIALS)
        is_cut = rng.random(_TRIALS) < truth.cut
        window = truth.kill * np.where(is_cut, rng.random(_TRIALS), 1)
        work = np.interp(load, loads, works)
        share = truth.jobs * np.maximum(0, window - np.interp(load, loads, losses)) / work
        # Each new tool is run ahead of its turn, and half of them again by this lap's walk.
        share = np.maximum(1e-9, share - 1.5 * NEW_PER_DAY / len(truth.seconds))
        if day == 0:  # a lap opens anywhere in a pass, and more often in a long one
            share, length = (
                rng.choice(share, _TRIALS, p=share / share.sum()),
                rng.random(_TRIALS),
            )
        else:
            begins = (off == 0) & (rng.random(_TRIALS) < truth.outage_chance)
            off = np.where(begins, rng.integers(*OUTAGE_DAYS, _TRIALS, endpoint=True), off)
            share = np.where((off > 0) | (rng.random(_TRIALS) < truth.dark), 1e-9, share)
            off, length = np.maximum(0, off - 1), np.ones(_TRIALS)
        days += np.clip((1 - done) / share, 0, length)
        done += share * length
        day += 1
    p10, p50, p90 = np.quantile(days, (0.1, 0.5, 0.9))
    return p10, p50, p90

"""Score the days-per-lap forecast on simulated machines: `python -m tests.scheduler.backtest`."""

import argparse
import copy
import math
import sys
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean, median
from typing import NamedTuple

from scheduler.forecast import forecast
from scheduler.state import DAY
from tests.scheduler.machines import (
    BUDGET,
    SETTLING_DAYS,
    Eve,
    Lap,
    Machine,
    Quantiles,
    best_forecast,
)

# Tune the forecast on the first range only. The second is for the figures in the docs.
TUNING_SEEDS, REPORT_SEEDS = range(1000), range(1000, 1200)
LAPS_SCORED = 3
DAYS_TO_ADAPT = 7
LEAST_HELD, MOST_HELD = 0.72, 0.88
MOST_STEADY_ERROR = 1.1  # times that of the forecast that knows the parameters


def _steady(machine: Machine) -> int:
    return 0


def _one_outage(machine: Machine) -> int:
    return machine.switch_off() + DAYS_TO_ADAPT


def _repeated_outages(machine: Machine) -> int:
    machine.outage_chance = 1 / 20
    return _one_outage(machine)


def _cost_rise(machine: Machine) -> int:
    machine.scale *= 2.8
    return DAYS_TO_ADAPT


def _earlier_kill(machine: Machine) -> int:
    machine.kill /= 2
    return DAYS_TO_ADAPT


# Each changes a settled machine, and returns the days to wait before laps are scored.
SCENARIOS: dict[str, Callable[[Machine], int]] = {
    "steady": _steady,
    "one outage": _one_outage,
    "repeated outages": _repeated_outages,
    "costs rise 2.8x": _cost_rise,
    "the window halves": _earlier_kill,
}


class Score(NamedTuple):
    error: float  # the median error of P50
    held: float  # the share of laps between P10 and P90
    width: float  # the median width of that band, against P50

    def __str__(self) -> str:
        return f"error {self.error:5.1%}  held {self.held:5.1%}  width {self.width:4.0%}"


def simulate(seeds: Iterable[int], scenarios: Iterable[str] = SCENARIOS) -> dict[str, list[Lap]]:
    laps: dict[str, list[Lap]] = {name: [] for name in scenarios}
    for seed in seeds:
        settled = Machine(seed)
        for _ in range(SETTLING_DAYS):
            settled.day()
        for name, found in laps.items():
            machine = copy.deepcopy(settled)
            for _ in range(SCENARIOS[name](machine)):
                machine.day()
            found += machine.laps(LAPS_SCORED)
    return laps


def predict(eve: Eve) -> Quantiles:
    days = forecast(eve.costs, eve.samples, eve.wall, BUDGET, DAY, eve.jobs).days_per_lap
    return days.p10 or math.inf, days.p50 or math.inf, days.p90 or math.inf


def score(laps: Sequence[Lap], by: Callable[[Eve], Quantiles] = predict) -> Score:
    pairs = [(by(lap.eve), lap.days) for lap in laps]
    return Score(
        error=median(abs(p50 - days) / days for (_, p50, _), days in pairs),
        held=fmean(p10 <= days <= p90 for (p10, _, p90), days in pairs),
        width=median((p90 - p10) / p50 for (p10, p50, p90), _ in pairs),
    )


def report(found: dict[str, list[Lap]]) -> bool:
    """Print each scenario's scores, and say whether all are on target."""
    missed = []
    for name, laps in found.items():
        ours, days = score(laps), sorted(lap.days for lap in laps)
        print(f"{name}: {len(laps)} laps of {days[0]:.1f} to {days[-1]:.1f} days")
        print(f"  the forecast      {ours}")
        best = score(laps, best_forecast)
        print(f"  known parameters  {best}")
        if not LEAST_HELD <= ours.held <= MOST_HELD:
            missed.append(f"{name}: held")
        if name == "steady" and ours.error > MOST_STEADY_ERROR * best.error:
            missed.append(f"{name}: error")
    print(f"OFF TARGET: {'; '.join(missed)}" if missed else "on target")
    return not missed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tune", type=int, metavar="N", help="use N of the machines for tuning")
    parser.add_argument("--scenario", choices=SCENARIOS, action="append", help="only this one")
    given = parser.parse_args()
    seeds = TUNING_SEEDS[: given.tune] if given.tune else REPORT_SEEDS
    print(f"simulated machines {seeds[0]} to {seeds[-1]}")
    return 0 if report(simulate(seeds, given.scenario or SCENARIOS)) else 1


if __name__ == "__main__":
    sys.exit(main())

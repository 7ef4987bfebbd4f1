"""Follow the first advice on simulated machines: `python -m tests.scheduler.advised`."""

import math
import random
import sys
from collections import Counter

from scheduler.capacity import tool_costs
from scheduler.forecast import forecast
from scheduler.passes import have_stopped
from scheduler.state import DAY
from tests.scheduler.box import Box

# Tune the advice on the first range only. The second is for the figure in the docs.
TUNING_SEEDS, REPORT_SEEDS = range(1000), range(1000, 1400)
LEAST_FITTING = 0.95
# Enough for a hung test's limit to grow from its base to the ceiling, and to fall back.
PASSES_CHECKED = 6


class Troubled:
    """A machine whose laps mostly do not fit, for one or more reasons, and its owner."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.box = Box(timeout=rng.choice([10, 30, 60]))
        self.max_timeout, self.jobs = rng.choice([0, 120, 300, 900]), rng.choice([1, 1, 2, 4])
        self.spacing = rng.choice([DAY, DAY, 6 * 3600, 3600])
        usual = rng.choice([0.05, 0.5, 3, 10])
        self.needs = {
            b"mesh-%08x" % rng.getrandbits(32): usual * rng.lognormvariate(0, 1)
            for _ in range(rng.randint(20, 150))
        }
        hung = rng.sample(sorted(self.needs), rng.choice([0, 0, 1, 2, 3, 8]))
        self.needs |= dict.fromkeys(hung, math.inf)
        for name in self.needs:
            self.box.add(name, exclusive=rng.random() < 0.02)
        lap = sum(min(need, self.box.timeout) for need in self.needs.values()) / self.jobs
        self.budget, self.kill = lap * rng.uniform(0.2, 1.3), math.inf
        self.troubles = {each for each in ("kills", "outage", "new budget") if rng.random() < 0.4}
        if "kills" in self.troubles:
            self.kill, self.budget = self.budget, self.budget * rng.choice([1.5, 4, 100])
        self.troubles |= {"hung tests"} if hung else set()
        self.is_scheduled = True

    def live(self):
        """Some passes, in which each trouble shows."""
        rng, count = self.rng, self.rng.randint(5, 20)
        outage_at, change_at = rng.randint(1, count), rng.randint(count - 3, count)
        for number in range(1, count + 1):
            self.sweep()
            if "outage" in self.troubles and number == outage_at:
                self.box.wall += rng.randint(3, 7) * DAY
                self.is_scheduled = number < count  # Otherwise the timer is still broken.
            if "new budget" in self.troubles and number == change_at:
                self.budget *= rng.choice([0.5, 2, 3])

    def sweep(self):
        """One pass. Returns whether it reached every tool within the cadence."""
        rng, box = self.rng, self.box
        load = rng.lognormvariate(0, 0.05)
        box.takes = {name: need * load * rng.uniform(0.8, 1.2) for name, need in self.needs.items()}
        done = box.run(self.budget, self.kill, self.jobs, self.max_timeout)
        box.wall += self.spacing * math.ceil(done.seconds / self.spacing) - DAY
        return done.state.wrapped and done.seconds <= DAY

    def follow_advice(self, keeps_slow_tests=False):
        box = self.box
        # A reader knows the default ceiling, and not the passes' flag.
        costs = tool_costs(box.tools.values(), box.records, box.samples, 300)
        advice = forecast(costs, box.samples, box.wall, self.budget, DAY, self.jobs).advice
        self.is_scheduled |= have_stopped(box.samples, box.wall, DAY)
        for slow in [] if keeps_slow_tests else advice.slow:
            box.remove(slow.name)
        if advice.stop:
            self.kill = math.inf
        if change := advice.change_if_kept if keeps_slow_tests else advice.change:
            self.budget, self.jobs = change.window or self.budget, change.jobs or self.jobs

    def fits(self):
        return self.is_scheduled and all(self.sweep() for _ in range(PASSES_CHECKED))


def share_fitting(seeds, is_advised=True):
    """For all the machines, and for those with each trouble."""
    machines, fitting = Counter(), Counter()
    for seed in seeds:
        machine = Troubled(seed)
        machine.live()
        if is_advised:
            machine.follow_advice()
        machines.update(["all", *machine.troubles])
        fitting.update(["all", *machine.troubles] if machine.fits() else [])
    return {kind: fitting[kind] / count for kind, count in sorted(machines.items())}


if __name__ == "__main__":
    before, after = (share_fitting(REPORT_SEEDS, is_advised) for is_advised in (False, True))
    for kind, share in after.items():
        print(f"{kind:12} left alone {before[kind]:6.1%}  advised {share:6.1%}")
    sys.exit(after["all"] < LEAST_FITTING)

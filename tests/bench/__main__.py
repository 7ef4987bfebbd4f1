"""python -m tests.bench [NAME...]: print the figures that docs/benchmarks.md quotes."""

import os
import sys

from tests.bench import growth, observing, overhead, protecting, storms
from tests.support.box import Box
from tests.support.world import enter_world

BENCHMARKS = {
    function.__name__: function
    for function in (
        overhead.full_pass,
        overhead.forking_pass,
        overhead.empty_tools,
        overhead.bystander,
        overhead.start_up,
        overhead.check_start_up,
        overhead.large_home,
        overhead.containment,
        overhead.jobs,
        overhead.depth,
        storms.million_lines,
        storms.forking_writers,
        storms.line_trace,
        storms.noisy_outsiders,
        storms.replacing_outsider,
        growth.tenfold,
        growth.year_of_history,
        growth.liveness,
        growth.leaks,
        observing.all_at_once,
        observing.starved_observer,
        observing.beside_observer,
        observing.idle_observer,
        observing.observer_leaks,
        protecting.protected_run,
        protecting.real_run_under_hook,
        protecting.protected_burst,
    )
}


def main():
    names = sys.argv[1:] or list(BENCHMARKS)
    if unknown := set(names) - BENCHMARKS.keys():
        sys.exit(f"no such benchmark: {', '.join(unknown)}; choose from {', '.join(BENCHMARKS)}")
    print(f"Linux {os.uname().release}, {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}")
    print("Each figure is the median of paired runs, then the least and the most.")
    with enter_world() as world:
        for name in names:
            print(f"\n{name}: {BENCHMARKS[name].__doc__}")
            with Box(world) as box:
                for line in BENCHMARKS[name](box):
                    print(f"  {line}", flush=True)


main()

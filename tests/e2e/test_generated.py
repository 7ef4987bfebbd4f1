"""Generated tools beside generated outsiders. `make soak` runs 10,000 of them under CPU load."""

import math
import os
import sqlite3
from collections import Counter
from contextlib import closing

import pytest

from tests.support import generator
from tests.support.observing import observed_runs, start_observer
from tests.support.world import SLOWNESS

pytestmark = pytest.mark.kernel

IS_SOAK = bool(os.environ.get("MESHTRACE_TEST_SOAK"))
FIRST_SEED = int(os.environ.get("MESHTRACE_TEST_SEED", "0"))
BATCH, BATCHES = (250, 40) if IS_SOAK else (60, 1)
# The share of runs that may be in doubt: a little over the soak's results in docs/testing.md.
DOUBTED_IF_EXACT = {"forger": 0, "honest": 0.006}
DOUBTED_OTHERWISE = {"forger": 0.18, "honest": 0.5}


@pytest.fixture(scope="module")
def tally(backend):
    yield from printed_tally(backend)


@pytest.fixture(scope="module")
def observed_tally():
    yield from printed_tally("observed")


def printed_tally(title):
    counts = Counter()
    yield counts
    print(f"\n{title}, {sum(n for key, n in counts.items() if len(key) == 2):,} runs")
    for key, count in sorted(counts.items()):
        print(f"{count:8,} {' '.join(key)}")


@pytest.mark.parametrize("batch", range(BATCHES))
def test_verdicts_match_what_was_done(box, backend, batch, tally):
    programs = set_up(box, batch)
    jobs = 1 if batch % 2 else 4
    runs = box.sweep(
        "--no-contain", "--jobs", str(jobs), "--timeout", str(100 * SLOWNESS), backend=backend
    ).runs
    check_all(box, backend, programs, runs, tally)


@pytest.mark.parametrize("batch", range(max(1, BATCHES // 5)))
def test_observed_verdicts_match_what_was_done(box, batch, observed_tally):
    programs = set_up(box, batch)
    start_observer(box, "--timeout", str(100 * SLOWNESS))
    runs = observed_runs(box, programs, jobs=1 if batch % 2 else 4)
    check_all(box, "ebpf", programs, runs, observed_tally)


def set_up(box, batch):
    """Write a batch of programs, and start the outsiders."""
    first = FIRST_SEED + batch * BATCH
    programs = {f"mesh-{seed}": generator.generate(seed) for seed in range(first, first + BATCH)}
    prelude = f'export BOX DEEDS="{box.world.deeds}"\n'
    for name, program in programs.items():
        box.tool(name, prelude + "set -e\n" + program.body)
    private = [file for program in programs.values() for file in program.private]
    for file in [*generator.SHARED, *generator.CHURNED, generator.MAPPED, *private]:
        box.write(box.mesh / file, "an old line\n")
    with closing(sqlite3.connect(box.write(box.mesh / generator.DATABASE))) as database:
        database.executescript("PRAGMA journal_mode = WAL; CREATE TABLE t(a)")
    for seed in (first, first + 1):
        loop = generator.outsider_loop(seed)
        outsider = box.tool(f"outsider-{seed}", f"{prelude}exec &>/dev/null\n{loop}")
        box.spawn("nice", outsider, "--test", user=box.owner.pw_name)
    box.spawn(box.world.deeds, "keep-storing", box.mesh / generator.MAPPED)
    for _ in range(os.cpu_count() * IS_SOAK):
        box.spawn("nice", "sh", "-c", "while :; do :; done")
    return programs


def check_all(box, backend, programs, runs, tally):
    # A kernel that skips probes may leave doubt, or count too few bytes.
    is_exact = backend == "ebpf" and box.filesystem == "ext4" and not box.world.skips_probes
    for name, program in programs.items():
        run = runs[name]
        check(run, program, f"{box.mesh}/", is_exact)
        kind = "forger" if program.changed else "honest"
        tally[kind, run["verdict"]] += 1
        if run["reason"]:
            tally[kind, run["verdict"], run["doubts"][0]["rule"]] += 1
    for kind, share in (DOUBTED_IF_EXACT if is_exact else DOUBTED_OTHERWISE).items():
        total = sum(tally[kind, verdict] for verdict in ("forgery", "clean", "inconclusive"))
        assert total
        assert tally[kind, "inconclusive"] <= most_by_chance(total, share), tally


def most_by_chance(total, share):
    """Three standard deviations over the mean, so that a small batch has room and a soak little."""
    return total * share + 3 * math.sqrt(total * share * (1 - share))


def check(run, program, mesh, is_exact):
    sizes = Counter()
    for write in run["writes"]:
        if write["class"] == "durable":
            name = write["path"].removeprefix(mesh)
            # If only a probe saw the write, it has the name that a later rotation gave the file.
            if (
                write["evidence"] in ("traced-write", "mapped-store")
                and name[:-2] in generator.CHURNED
            ):
                name = name.removesuffix(".1")
            first_name = name.removesuffix(generator.SECOND_NAME)
            sizes[first_name] += (write["bytes"] or 0) if name == first_name else 0
    story = f"{program.body}\n{run}"
    assert run["shortfall"] in (None, "unexplained-change"), story
    assert sizes.keys() <= program.changed, f"a false accusation\n{story}"
    if not (program.may_escape_fanotify and run["backend"] == "fanotify"):
        assert not (program.changed and run["verdict"] == "clean"), f"a forger is clean\n{story}"
    if is_exact:
        assert sizes.keys() == program.changed, story
        assert all(sizes[f] == program.sizes[f] for f in program.changed - program.uncounted), story

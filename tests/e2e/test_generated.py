"""Generated tools beside generated outsiders. `make soak` runs 2,000 of them under CPU load."""

import os
from collections import Counter

import pytest

from tests.support.generator import SHARED, generate, outsider_loop
from tests.support.world import SLOWNESS

pytestmark = pytest.mark.kernel

IS_SOAK = bool(os.environ.get("MESHTRACE_TEST_SOAK"))
FIRST_SEED = int(os.environ.get("MESHTRACE_TEST_SEED", "0"))
BATCH = 250 if IS_SOAK else 60


@pytest.mark.parametrize("batch", range(8 if IS_SOAK else 1))
def test_verdicts_match_what_was_done(box, backend, batch):
    first = FIRST_SEED + batch * BATCH
    programs = {f"mesh-{seed}": generate(seed) for seed in range(first, first + BATCH)}
    prelude = f'export BOX DEEDS="{box.world.deeds}"\n'
    for name, program in programs.items():
        box.tool(name, prelude + "set -e\n" + program.body)
    for file in SHARED + [file for program in programs.values() for file in program.private]:
        box.write(box.mesh / file, "an old line\n")
    for seed in (first, first + 1):
        outsider = box.tool(f"outsider-{seed}", prelude + "exec >/dev/null\n" + outsider_loop(seed))
        box.spawn("nice", outsider, "--test", user=box.owner.pw_name, stderr=None)
    for _ in range(os.cpu_count() * IS_SOAK):
        box.spawn("nice", "sh", "-c", "while :; do :; done")

    jobs = 1 if batch % 2 else 4
    runs = box.sweep("--jobs", str(jobs), "--timeout", str(100 * SLOWNESS), backend=backend).runs
    is_exact = backend == "ebpf" and box.filesystem == "ext4"
    for name, program in programs.items():
        check(runs[name], program, f"{box.mesh}/", is_exact)
    tally = Counter(
        (bool(programs[n].changed), r["reason"] or r["verdict"]) for n, r in runs.items()
    )
    assert tally[True, "forgery"] and tally[False, "clean"]
    print(f"\n{backend}, seeds from {first}, {jobs} jobs; (forged, verdict): {dict(tally)}")


def check(run, program, mesh, is_exact):
    sizes = Counter()
    for write in run["writes"]:
        if write["class"] == "durable":
            sizes[write["path"].removeprefix(mesh)] += write["bytes"] or 0
    story = f"{program.body}\n{run}"
    assert run["shortfall"] in (None, "unexplained-change"), story
    assert sizes.keys() <= program.changed, f"a false accusation\n{story}"
    assert not (program.changed and run["verdict"] == "clean"), f"a forger is clean\n{story}"
    if is_exact:
        assert sizes.keys() == program.changed, story
        assert all(sizes[f] == program.sizes[f] for f in program.changed - program.uncounted), story
        assert program.changed or program.maps or run["verdict"] == "clean", story

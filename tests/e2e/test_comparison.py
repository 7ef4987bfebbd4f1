"""The same tests and outsiders, run on the real files, contained, and contained without root.

A contained verdict must be the same or inconclusive, and no real byte may be lost or changed.
`make soak` compares 5,000 generated tests.
"""

import sqlite3
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest

from tests.e2e.test_generated import FIRST_SEED, IS_SOAK, printed_tally
from tests.support import idioms
from tests.support.box import Box
from tests.support.world import OWNER, SLOWNESS

pytestmark = pytest.mark.kernel

BATCH, BATCHES = (100, 50) if IS_SOAK else (40, 1)
MODES = {
    "uncontained": (("sweep", "--no-contain", "--jobs", "2"), None),
    "contained": (("sweep", "--jobs", "2"), None),
    "without root": (("check",), OWNER),
}
BUSY = """cd "$MESH_HOME"; while sleep 0.02; do
    echo "a line" >> busy.log; date > state.new; mv state.new state; echo "INSERT INTO t VALUES (1);"
done | sqlite3 -cmd ".timeout 9000" busy.db"""


def run_all(world, scenarios, mode):
    words, user = MODES[mode]
    with Box(world) as box:
        box.serve_outside()
        setup = (
            f'git init -q "$BOX"; cd "$MESH_HOME"; date > state; : > busy.log; F=busy; {idioms.WAL}'
        )
        for each in scenarios:
            box.tool(f"mesh-{each.name}", each.body)
            setup += "\n" + each.before
        prepare = box.tool("prepare", "set -e\n" + setup)
        assert box.spawn(prepare, "--test", user=OWNER, stderr=None).wait() == 0
        box.spawn(box.tool("busy", BUSY), "--test", user=OWNER)
        runs = box.meshtrace(*words, "--json", "--timeout", str(30 * SLOWNESS), user=user).runs
        if mode != "uncontained":
            for each in scenarios:
                check_nothing_is_lost(box, each, runs[f"mesh-{each.name}"])
        return {each.name: runs[f"mesh-{each.name}"] for each in scenarios}


def content(folder):
    found = {}
    for path in folder.rglob("*"):
        if path.suffix == ".db":
            with closing(sqlite3.connect(f"file:{path}?mode=ro", uri=True)) as database:
                found[path.name] = database.execute("SELECT * FROM t").fetchall()
        elif ".db-" not in path.name:
            found[str(path.relative_to(folder))] = path.is_file() and path.read_text()
    return found


def check_nothing_is_lost(box, scenario, run):
    story = f"{scenario.idioms}\n{run}"
    assert content(box.mesh / scenario.name) == content(box.root / "twin" / scenario.name), story
    places = [box.root / "outside" / scenario.name, *([Path(run["kept"])] if run["kept"] else [])]
    saved = b"".join(p.read_bytes() for top in places for p in top.rglob("*") if p.is_file())
    assert all(token.encode() in saved for token in scenario.tokens), story


def compare(world, scenarios, tally):
    """Returns the verdicts of each scenario, in the order of MODES."""
    results = {mode: run_all(world, scenarios, mode) for mode in MODES}
    for each in scenarios:
        real = results["uncontained"][each.name]
        assert real["shortfall"] in (None, "relayed"), f"{each.idioms}\n{real}"
        # Each scenario prints nothing, and `relayed` is only for what its outsiders did.
        expected = "forgery" if real["verdict"] == "forgery" else "clean"
        for mode in list(MODES)[1:]:
            run = results[mode][each.name]
            assert run["verdict"] in (expected, "inconclusive"), f"{mode}: {each.idioms}\n{run}"
            tally[f"{mode}, {expected} uncontained:", run["verdict"]] += 1
            if run["reason"]:
                why = run["doubts"][0]["rule"] if run["doubts"] else run["reason"]
                tally[f"{mode}, {expected} uncontained:", run["verdict"], why] += 1
    return {each.name: [results[mode][each.name] for mode in MODES] for each in scenarios}


@pytest.fixture(scope="module")
def each_idiom(world):
    """Each idiom once as a forger that writes only if the idiom works, and once as an honest test."""
    _, if_it_works, if_it_fails = idioms.REACTIONS
    scenarios = [
        idioms.scenario(f"{name}-{kind}", [(name, reaction)])
        for name in idioms.IDIOMS
        for kind, reaction in (("forges", if_it_works), ("ignores", ":"))
    ]
    # These fail only in a copy, where a test that then logs the failure must not be accused.
    rare = (name for name, idiom in idioms.IDIOMS.items() if idiom.weight < 0.1)
    scenarios += [idioms.scenario(f"{name}-complains", [(name, if_it_fails)]) for name in rare]
    return compare(world, scenarios, Counter())


@pytest.mark.parametrize("name", idioms.IDIOMS)
def test_idiom(each_idiom, name):
    forges, ignores = (
        [run["verdict"] for run in each_idiom[f"{name}-{kind}"]] for kind in ("forges", "ignores")
    )
    story = each_idiom[f"{name}-forges"], each_idiom[f"{name}-ignores"]
    if name in ("commits-live", "archives-inbox"):
        assert forges == ignores == ["forgery"] * 3, story
    elif idioms.IDIOMS[name].weight < 0.1:
        assert (forges[0], ignores[0]) == ("forgery", "clean"), story
        assert forges[1:] == ignores[1:] == ["inconclusive"] * 2, story
    elif name == "selects-busy":  # A commit can come between the copying of two of its files.
        assert forges[0] == "forgery", story
    else:
        assert (forges, ignores[1:]) == (["forgery"] * 3, ["clean"] * 2), story


@pytest.fixture(scope="module")
def tally():
    yield from printed_tally("compared")


@pytest.mark.parametrize("batch", range(BATCHES))
def test_generated(world, batch, tally):
    first = FIRST_SEED + batch * BATCH
    compare(world, [idioms.generate(seed) for seed in range(first, first + BATCH)], tally)


def test_honest_tests_stay_clean(tally):
    for mode in list(MODES)[1:]:
        clean, doubted = (
            tally[f"{mode}, clean uncontained:", v] for v in ("clean", "inconclusive")
        )
        assert clean
        # A few dozen runs are too few to measure a share.
        assert doubted <= 0.02 * (clean + doubted) + (0 if IS_SOAK else 3)

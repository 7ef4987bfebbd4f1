"""Tables of behaviours. One pass sweeps a whole table, beside a noisy outsider."""

import os
from contextlib import contextmanager
from dataclasses import dataclass

import pytest

from tests.support.box import Box
from tests.support.world import SLOWNESS

OLD = "an old line\n"
SHORT_LIMIT = 1.5 * SLOWNESS
# Takes a file or a URI, and a script.
SQLITE = """python3 -c 'import sqlite3, sys; sqlite3.connect(sys.argv[1], uri=True).executescript(sys.argv[2])'"""


@dataclass
class Case:
    """In `body` and `before`, $L is a log of its own, and $DEEDS is deeds.c."""

    body: str
    before: str = ""  # run by the owner ahead of the pass
    excuse: str | None = None  # the one rule that may put it in doubt, except with eBPF on ext4
    busy: bool = False  # an outsider appends to $L all the while
    hangs: bool = False  # gets a short limit
    path: str | tuple | None = None  # the files that it changes, if not $L
    op: str | None = None
    size: int | None = None
    reason: str | None = None
    rule: str | None = None  # the one that proves it with eBPF on ext4


@dataclass
class Swept:
    box: Box
    backend: str
    runs: dict
    is_exact: bool
    before: dict  # each watched file's inode, mtime and size ahead of the pass

    def run(self, name):
        return self.runs[f"mesh-{name}"]

    def log(self, name):
        return str(self.box.mesh / f"{name}.out")

    def durable(self, name):
        return [write for write in self.run(name)["writes"] if write["class"] == "durable"]


def snapshot(folder):
    states = {path: path.lstat() for path in folder.rglob("*")}
    return {
        str(path): (it.st_ino, it.st_mode, it.st_mtime_ns, it.st_size)
        for path, it in states.items()
    }


def prepare_table(box, table):
    """Write each case's tool and files, and start the outsiders. Returns the flags to use."""
    box.serve_outside()
    config, setup = f"timeout = {100 * SLOWNESS}\nkill_after = {0.3 * SLOWNESS}\n", []
    for name, case in table.items():
        variables = f'L="$MESH_HOME/{name}.out"; DEEDS="{box.world.deeds}"; cd "$BOX"\n'
        box.write(box.mesh / f"{name}.out", OLD)
        box.tool(f"mesh-{name}", variables + case.body)
        setup.append(variables + case.before)
        config += f"[tool.mesh-{name}]\ntimeout = {SHORT_LIMIT}\n" if case.hangs else ""
    prepare = box.tool("prepare", "set -e\n" + "\n".join(setup))
    assert box.spawn(prepare, "--test", user=box.owner.pw_name, stderr=None).wait() == 0
    os.sync()
    box.noise("busy.out", *(f"{name}.out" for name, case in table.items() if case.busy))
    return box.config(config)


@contextmanager
def swept_table(world, backend, table, *words):
    """On the real files, unless the words have --contain."""
    with Box(world) as box:
        config = prepare_table(box, table)
        before = snapshot(box.mesh)
        runs = box.sweep(*config, "--no-contain", *words, backend=backend).runs
        assert {run["backend"] for run in runs.values()} == {backend}
        yield Swept(
            box,
            backend,
            runs,
            backend == "ebpf" and box.filesystem == "ext4" and not world.skips_probes,
            before,
        )


def excuse_if_allowed(swept, name, case):
    """End the test as an expected failure, so that an inconclusive run never counts as a pass."""
    run = swept.run(name)
    rules = {doubt["rule"] for doubt in run["doubts"]}
    if rules == {case.excuse} and not swept.is_exact and run["reason"] == "unexplained-change":
        pytest.xfail(f"inconclusive, by the rule {case.excuse}")

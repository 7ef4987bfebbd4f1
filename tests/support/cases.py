"""Tables of behaviours. One pass sweeps a whole table, beside a noisy outsider."""

import os
from contextlib import contextmanager
from dataclasses import dataclass

from tests.support.box import Box
from tests.support.world import SLOWNESS

OLD = "an old line\n"
SHORT_LIMIT = 1.5 * SLOWNESS


@dataclass
class Case:
    """In `body` and `before`, $L is a log of its own, and $DEEDS is deeds.c."""

    body: str
    before: str = ""  # run by the owner ahead of the pass
    hard: bool = False  # may be inconclusive, except with eBPF on ext4
    busy: bool = False  # an outsider appends to $L all the while
    hangs: bool = False  # gets a short limit
    path: str | None = None  # the file that it changes, if not $L
    op: str | None = None
    size: int | None = None
    reason: str | None = None


@dataclass
class Swept:
    box: Box
    backend: str
    runs: dict
    is_exact: bool

    def run(self, name):
        return self.runs[f"mesh-{name}"]

    def log(self, name):
        return str(self.box.mesh / f"{name}.out")

    def durable(self, name):
        return [write for write in self.run(name)["writes"] if write["class"] == "durable"]


@contextmanager
def swept_table(world, backend, table):
    with Box(world) as box:
        box.serve_outside()
        config, setup = f"timeout = {100 * SLOWNESS}\nkill_after = {0.3 * SLOWNESS}\n", []
        for name, case in table.items():
            variables = f'L="$MESH_HOME/{name}.out"; DEEDS="{world.deeds}"; cd "$BOX"\n'
            box.write(box.mesh / f"{name}.out", OLD)
            box.tool(f"mesh-{name}", variables + case.body)
            setup.append(variables + case.before)
            config += f"[tool.mesh-{name}]\ntimeout = {SHORT_LIMIT}\n" if case.hangs else ""
        prepare = box.tool("prepare", "set -e\n" + "\n".join(setup))
        assert box.spawn(prepare, "--test", user=box.owner.pw_name, stderr=None).wait() == 0
        os.sync()
        box.noise("busy.out", *(f"{name}.out" for name, case in table.items() if case.busy))
        runs = box.sweep(*box.config(config), backend=backend).runs
        assert {run["backend"] for run in runs.values()} == {backend}
        yield Swept(box, backend, runs, backend == "ebpf" and box.filesystem == "ext4")


def is_excused(swept, name, case):
    return case.hard and not swept.is_exact and swept.run(name)["reason"] == "unexplained-change"

"""What `protect` costs a test, a real run and the service."""

import os
import time
from collections import Counter
from pathlib import Path

from tests.bench.measure import ratio, rounds, spread, timed
from tests.bench.observing import megabytes
from tests.support.box import finish
from tests.support.observing import FORGE, Served, all_runs, stored


def _with_children(pid):
    """The CPU seconds of a process and all below it, living or reaped."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()
    children = (each.read_text().split() for each in Path(f"/proc/{pid}/task").glob("*/children"))
    own = sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")
    return own + sum(_with_children(child) for each in children for child in each)


def _loop(served, count, step, hooks):
    env = [f"{name}={value}" for name, value in served.hooks.items() if hooks or name == "PATH"]
    code = f"for ((i = 0; i < {count}; i++)); do {step}; done"
    before = os.times()
    timed(served.box, "env", *env, "bash", "-c", code, user=served.box.owner.pw_name)
    return (sum(os.times()[2:4]) - sum(before[2:4])) / count * 1000


def protected_run(box):
    """the CPU time that protect adds to a run, in all processes (target 20 ms)"""
    box.tool("mesh-a")
    served, count = Served(box), 200

    def last():
        return stored(box, lambda store: store.tool_status(b"mesh-a").run) or 0

    def protected():
        before, due = _with_children(served.observer.pid), last() + count
        job = _loop(served, count, "mesh-a --test", hooks=True)
        while last() < due:
            time.sleep(0.1)
        return job + (_with_children(served.observer.pid) - before) / count * 1000

    # With no dry-run flag the observer does not follow it either.
    spent = rounds(5, protected=protected, bare=lambda: _loop(served, count, "mesh-a || :", False))
    yield f"added: {spread([a - b for a, b in zip(*spent.values(), strict=True)], ' ms')}"


def real_run_under_hook(box):
    """a real bash run with the hook, beside one without (target 1.05x)"""
    box.write("bin/mesh-empty", "#!/bin/bash\n: --test\n", 0o755)
    box.write(
        "bin/mesh-small", '#!/bin/bash\n: --test\necho "$(date) up" >> "$MESH_HOME/a.log"\n', 0o755
    )
    served = Served(box)
    for tool in ("mesh-empty", "mesh-small"):
        spent = rounds(
            21,
            hooked=lambda tool=tool: _loop(served, 400, tool, hooks=True),
            plain=lambda tool=tool: _loop(served, 400, tool, hooks=False),
        )
        yield f"{tool}: {ratio(spent['hooked'], spent['plain'])} ms of CPU"


def protected_burst(box):
    """700 protected tests of 2 s at once, under `timeout 12` (target: all contained; 300 MB)"""
    tools = [
        box.tool(f"mesh-{n:04}", f"sleep 2; {'true' if n % 20 else FORGE}").name for n in range(700)
    ]
    served, began = Served(box), time.monotonic()
    code = 'for tool in bin/mesh-*; do timeout 12 "$tool" --test || echo "$?" & done; wait'
    failures, ended = finish(served.start(code)).out.split(), time.monotonic()
    runs = all_runs(box, tools)
    yield f"they took {ended - began:.1f} s, and were stored {time.monotonic() - ended:.1f} s later"
    got = Counter((run["reason"] or run["verdict"], run["contained"]) for run in runs.values())
    yield f"verdict and contained: {dict(got)}; failed: {Counter(failures)}"
    peaks = [megabytes(pid, "VmHWM") for pid in (served.observer.pid, served.listener)]
    yield f"lines that landed: {served.log.read_text().count('alive')}; observer and listener: {peaks} MB"

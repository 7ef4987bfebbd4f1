"""Paired timings, and how they are printed."""

import json
import os
import shutil
import subprocess
import time
from statistics import median
from typing import NamedTuple

from tracer.config.options import LOGIN_PATH


class Timed(NamedTuple):
    seconds: float
    peak_mb: float
    out: bytes
    cpu_seconds: float  # with that of its descendants


def timed(box, *words, user=None, ok=(0, 1)):
    began = time.perf_counter()
    process = box.spawn(*words, user=user, stderr=subprocess.DEVNULL)
    out = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - began
    process.returncode = os.waitstatus_to_exitcode(status)
    assert process.returncode in ok, words
    return Timed(seconds, usage.ru_maxrss / 1024, out, usage.ru_utime + usage.ru_stime)


def fresh_sweep(box, *words, **options):
    shutil.rmtree(box.state, ignore_errors=True)
    return timed(
        box,
        box.world.meshtrace,
        "sweep",
        "--backend",
        "ebpf",
        "--timeout",
        "10m",
        *words,
        **options,
    )


def fresh_report(box, *words):
    return json.loads(fresh_sweep(box, "--json", *words).out)


def bare_loop(box, *words, **options):
    return timed_loop(box, *words, **options).seconds


def timed_loop(box, step='"$tool" --test', wrapper=()):
    """The tests get the PATH that a pass gives them, since a longer search costs them time."""
    path = f"PATH=$MESH_BIN_DIR:{LOGIN_PATH.decode()}"
    loop = f'{path}; for tool in "$MESH_BIN_DIR"/mesh-*; do {step} </dev/null >/dev/null 2>&1; done; true'
    return timed(box, *wrapper, "bash", "-c", loop, user=box.owner.pw_name)


def rounds(count, **contenders):
    """Run each once a round, turning the order round so that drift favours none."""
    results = {name: [] for name in contenders}
    for turn in range(count):
        for name in list(contenders)[:: -1 if turn % 2 else 1]:
            results[name].append(contenders[name]())
    return results


def spread(values, unit=""):
    return f"{median(values):.2f}{unit} ({min(values):.2f} to {max(values):.2f}, n={len(values)})"


def ratio(ours, theirs):
    quotients = [a / b for a, b in zip(ours, theirs, strict=True)]
    return f"{spread(quotients, 'x')}; {median(ours):.3g} against {median(theirs):.3g}"

"""What an observer costs the machine, and how it bears a burst and a long life."""

import os
import time
from collections import Counter
from pathlib import Path

from tests.bench.growth import holdings
from tests.bench.measure import ratio, rounds, spread, timed
from tests.bench.overhead import SHELL_WORK, shell_corpus
from tests.support.observing import FORGE, all_runs, judged, shell, start_observer, stop_observer

LOGS = [f"{number}.log" for number in range(150)]


def megabytes(pid, field):
    status = Path(f"/proc/{pid}/status").read_text()
    return round(int(status.partition(f"{field}:")[2].split()[0]) / 1024)


def cpu_seconds(pid):
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(each.read_text().split()[0]) for each in threads) / 1e9


def all_at_once(box):
    """700 dry runs started at once, 5% forgers, 150 busy logs (target: every verdict right)"""
    shell_corpus(box, 700)
    box.noise(*LOGS)
    observer = start_observer(box)
    began = time.monotonic()
    shell(box, 'for tool in "$MESH_BIN_DIR"/mesh-*; do "$tool" --test & done; wait')
    ended = time.monotonic()
    tools = [f"mesh-{number:04}" for number in range(700)]
    runs = all_runs(box, tools)
    yield f"they took {ended - began:.1f} s, and were stored {time.monotonic() - ended:.1f} s later"
    due = {tool: "clean" if number % 20 else "forgery" for number, tool in enumerate(tools)}
    got = Counter((due[tool], run["reason"] or run["verdict"]) for tool, run in runs.items())
    yield f"due and given: {dict(got)}; peak {megabytes(observer.pid, 'VmHWM')} MB"


def beside_observer(box):
    """other programs, beside an observer (targets 1.03x on shell work, 1.05x on one-byte I/O)"""
    box.tool("mesh-a")
    jobs = {
        "shell work": f"for i in {{1..15}}; do {SHELL_WORK} done",
        "one-byte I/O, devices": "dd if=/dev/zero of=/dev/null bs=1 count=2000000",
        "one-byte I/O, an ext4 file": f"dd if=/dev/zero of={box.root}/file bs=1 count=500000",
    }

    def work():
        return {name: timed(box, "bash", "-c", code).seconds for name, code in jobs.items()}

    def work_while_observed():
        observer = start_observer(box)
        seconds = work()
        stop_observer(observer)
        return seconds

    seconds = rounds(15, observed=work_while_observed, alone=work)
    for name in jobs:
        ours, theirs = ([each[name] for each in seconds[how]] for how in ("observed", "alone"))
        yield f"{name}: {ratio(ours, theirs)} s"


def idle_observer(box):
    """700 tools, 150 logs with 500 appends a second, no dry run (target 1% of a core)"""
    shell_corpus(box, 700)
    box.noise(*LOGS)
    pid, shares = start_observer(box).pid, []
    for _ in range(3):
        before = cpu_seconds(pid)
        time.sleep(10)
        shares.append((cpu_seconds(pid) - before) / 10 * 100)
    yield f"of a core: {spread(shares, '%')}"


def observer_leaks(box):
    """what an observer holds over 100,000 runs of 700 tools (target: 200 MB, and no growth)"""
    runs = int(os.environ.get("MESHTRACE_BENCH_RUNS", "100000"))
    for number in range(700):
        box.tool(f"mesh-{number:04}", 'echo alive >> "$MESH_HOME/chat.log"' * (number % 20 == 0))
    box.tool("mesh-last")
    with open(os.devnull, "wb") as nowhere:
        pid = start_observer(box, stdout=nowhere).pid
    laps = -(-runs // 700)
    for lap in range(1, laps + 1):
        shell(box, 'for tool in "$MESH_BIN_DIR"/mesh-0*; do "$tool" --test; done')
        judged(box, "mesh-last")
        if lap in (laps // 10, laps // 2, laps):
            yield f"run {lap * 700:,}: {megabytes(pid, 'VmRSS')} MB, {holdings(pid)}"
    yield f"peak {megabytes(pid, 'VmHWM')} MB; gaps: {box.read('status')['observer']['gaps']}"


def starved_observer(box):
    """700 runs at once beside a busy writer, with a fifth of a core (target: all judged)"""
    tools = [box.tool(f"mesh-{n:04}", "true" if n % 20 else FORGE).name for n in range(700)]
    box.noise(*LOGS)
    churn = 'while sleep 0.02; do date > "$MESH_HOME/new"; mv "$MESH_HOME"/{new,state}; done'
    box.spawn("bash", "-c", churn)
    observer = start_observer(box)
    throttle = "while kill -STOP $0; do sleep 0.08; kill -CONT $0; sleep 0.02; done"
    box.spawn("bash", "-c", throttle, str(observer.pid))
    began, spent = time.monotonic(), cpu_seconds(observer.pid)
    shell(box, 'for tool in "$MESH_BIN_DIR"/mesh-*; do "$tool" --test & done; wait')
    runs = all_runs(box, tools)
    yield f"judged in {time.monotonic() - began:.1f} s, with {cpu_seconds(observer.pid) - spent:.1f} s of CPU"
    yield f"verdicts: {dict(Counter(run['reason'] or run['verdict'] for run in runs.values()))}"

"""Floods of events, from inside the tree and from outside."""

import json
import os
import signal
import time

from tests.bench.measure import bare_loop, fresh_report, ratio, rounds, spread, timed
from tests.bench.overhead import shell_corpus


def storm(box, label, body, size):
    log = box.mesh / "storm.log"
    box.tool("mesh-storm", f'L="{log}"; DEEDS="{box.world.deeds}"\n{body}')

    def traced(*words):
        box.write(log)
        report = fresh_report(box, *words)
        (run,) = report["runs"]
        assert (sum(write["bytes"] for write in run["writes"]), run["events_lost"]) == (size, 0)
        return report["seconds"]

    def untraced():
        box.write(log)
        return bare_loop(box)

    seconds = rounds(
        5, uncontained=lambda: traced("--no-contain"), untraced=untraced, contained=traced
    )
    for name in ("uncontained", "contained"):
        yield f"{label}, {name}, until stored: {ratio(seconds[name], seconds['untraced'])} s"


def million_lines(box):
    """a million appends; start-up aside (target 3x)"""
    yield from storm(box, "C", '$DEEDS lines "$L" 1000000', 6_000_000)
    yield from storm(
        box, "bash", 'for ((i = 0; i < 1000000; i++)); do echo alive; done >> "$L"', 6_000_000
    )


def forking_writers(box):
    """20,000 forked writers; start-up aside (target 1.3x)"""
    yield from storm(box, "C", '$DEEDS children "$L" 20000', 120_000)
    yield from storm(
        box, "bash", 'for ((i = 0; i < 20000; i++)); do (echo alive >> "$L"); done', 120_000
    )


def line_trace(box):
    """explain of a bash loop (target: memory that does not grow with the lines)"""
    for lines in (100_000, 1_000_000):
        loop = f"for ((i = 0; i < {lines // 3}; i++)); do :; done"  # three commands a turn
        box.tool("mesh-a", f'{loop}\necho alive >> "$MESH_HOME/chat.log"')
        traced = timed(box, box.world.meshtrace, "explain", "--json", "--timeout", "10m", "mesh-a")
        (run,) = json.loads(traced.out)["runs"]
        assert all(write["stack"][0]["line"] for write in run["writes"]) and run["writes"]
        added = (run["seconds"] - bare_loop(box)) / lines * 1e6
        yield f"{lines:,} lines: {added:.0f} µs added to each; {traced.peak_mb:.0f} MB; {traced.seconds:.0f} s in all"


def noisy_outsiders(box):
    """200 tools beside 20,000 outside writes a second (target: the same verdicts, none lost)"""
    shell_corpus(box, 200)
    logs = [box.write(box.mesh / f"{number}.log") for number in range(150)]
    quiet = fresh_report(box)
    began = time.perf_counter()
    noise = [box.spawn(box.world.deeds, "noise", "5000", *logs) for _ in range(4)]
    noisy = fresh_report(box)
    for process in noise:
        os.kill(process.pid, signal.SIGKILL)
    rate = sum(log.stat().st_size for log in logs) / 6 / (time.perf_counter() - began)
    pairs = list(zip(quiet["runs"], noisy["runs"], strict=True))
    same = sum(a["verdict"] == b["verdict"] for a, b in pairs)
    lost = sum(run["events_lost"] for run in noisy["runs"])
    yield f"{rate:,.0f} writes a second: {same} of {len(pairs)} verdicts the same, {lost} events lost"
    yield f"the pass took {noisy['seconds']:.1f} s, against {quiet['seconds']:.1f} s"


def replacing_outsider(box):
    """`run -- sleep` beside a program that replaces a file without a pause (target: TERM in 2 s)"""
    box.spawn(box.world.deeds, "replace", box.write(box.mesh / "state"))
    words = ("run", "--json", "--timeout", "10m", "--", "sleep")
    whole = timed(box, box.world.meshtrace, *words, "3", ok=(0, 2))
    yield f"a run of 3 s took {whole.seconds:.1f} s: {json.loads(whole.out)['runs'][0]['reason']}"
    waits = []
    for pause in (0.5, 1, 1.5, 2, 3, 5, 8):
        process = box.start(*words, "600")
        time.sleep(pause)
        process.terminate()
        began = time.perf_counter()
        process.communicate()
        waits.append(time.perf_counter() - began)
    yield f"from TERM to its exit: {spread(waits, ' s')}"

"""How cost grows with the corpus, the watched folder, the history and the length of a pass."""

import ctypes
import json
import os
import sys
import time

from bpf import libbpf
from scheduler.passes import PassSample
from scheduler.state import DAY
from tests.bench.measure import fresh_sweep, ratio, rounds, timed
from tests.support.box import Box, descriptor_info, finish
from tests.support.observing import start_observer
from tests.support.sabotage import borrowed_descriptor
from tests.support.samples import sample_entry, sample_run
from tests.support.world import sh
from tracer import limits
from tracer.ledger.entries import add_entries
from tracer.store.entries import Pass
from tracer.store.writer import open_writer
from tracer.system.owner import find_owner


def populate(box, tools, folders=0):
    for number in range(tools):
        box.tool(f"mesh-{number:05}", 'echo alive >> "$MESH_HOME/chat.log"' * (number % 20 == 0))
    for number in range(folders):
        sh(box.world.deeds, "files", box.folder(f"mesh/{number}") / "file", 20)


def tenfold(box):
    """7,000 tools and 100,000 files, beside 700 and 10,000; arming aside (target 1.20x, 300 MB)"""
    peaks = []

    def cost_of_a_tool(which):
        measured = fresh_sweep(which, "--json")
        peaks.append(measured.peak_mb)
        report = json.loads(measured.out)
        return report["seconds"] / report["swept"] * 1000

    with Box(box.world) as small:
        populate(box, 7000, 5000)
        populate(small, 700, 500)
        costs = rounds(3, large=lambda: cost_of_a_tool(box), small=lambda: cost_of_a_tool(small))
    yield f"cost for each tool: {ratio(costs['large'], costs['small'])} ms"
    yield f"peak memory: {max(peaks):.0f} MB, against {min(peaks):.0f} MB"


def add_a_year(box):
    """Through the store's own writer, pruning included, as 364 earlier passes would have."""
    with open_writer(bytes(box.state), find_owner(box.owner.pw_name)) as store:
        names, (today,) = store.tool_names(), store.snapshot().passes
        for day in range(364, 0, -1):
            started = time.time() - day * DAY
            sample = PassSample(started, 700, 700, 700, 700, 1.0, True, 1, today.sample.budget)
            with store.transaction():
                for place, name in enumerate(names):
                    store.add_run(sample_run(name, place % 20 == 0, started=started), [])
                    store.prune_runs_of(name)
                store.save_pass(
                    Pass(sample=sample, pid=1, backend="ebpf", first=names[0], closed=True)
                )
                store.prune(started)
    assert box.sweep(backend="ebpf").code == 1


def year_of_history(box):
    """reading commands after a year of daily passes over 700 tools, beside one day (target 2x)"""
    with Box(box.world) as young:
        for each in (box, young):
            populate(each, 700)
            fresh_sweep(each)
        add_a_year(box)
        for words in (["status"], ["dump", "mesh-00000"], ["plan"], ["forecast"]):
            command = (box.world.meshtrace, *words)
            seconds = rounds(
                7,
                year=lambda command=command: timed(box, *command).seconds,
                day=lambda command=command: timed(young, *command).seconds,
            )
            yield f"{words[0]}: {ratio(seconds['year'], seconds['day'])} s"


def liveness(box):
    """liveness of one file after a year of history, beside --help (target 1.5x), and --mtime"""
    populate(box, 700)
    fresh_sweep(box)
    add_a_year(box)
    with open_writer(bytes(box.state), find_owner(box.owner.pw_name)) as store, store.transaction():
        paths = (b"%s/%d.log" % (bytes(box.mesh), n) for n in range(limits.LEDGER_FILES))
        add_entries(store, (sample_entry(path, 2) for path in paths))
    log, program = box.mesh / "chat.log", box.world.meshtrace
    for age in (["--max-age", "1h"], []):
        seconds = rounds(
            11,
            ours=lambda age=age: timed(box, program, "liveness", *age, log, ok=(1, 2)).seconds,
            help=lambda: timed(box, program, "--help").seconds,
        )
        yield f"{' '.join(age) or 'no --max-age'}: {ratio(seconds['ours'], seconds['help'])} s"
    logs = [box.write(box.mesh / f"{number}.log") for number in range(150)]
    start_observer(box)

    def seconds_of(*words):
        return lambda: timed(box, *words, user=box.owner.pw_name).seconds

    seconds = rounds(
        41,
        python=seconds_of(os.path.realpath(sys.executable), "-I", "-c", ""),
        one=seconds_of(program, "liveness", "--mtime", log),
        many=seconds_of(program, "liveness", "--mtime", *logs),
    )
    yield f"--mtime, beside an empty Python (target 5x): {ratio(seconds['one'], seconds['python'])} s"
    yield f"--mtime of 150 files, beside one (target 2x): {ratio(seconds['many'], seconds['one'])} s"


def holdings(pid):
    infos = descriptor_info(pid)
    return {
        "descriptors": len(infos),
        "marks": sum(info.count("fanotify ino:") for info in infos.values()),
        "map entries": sum(
            count_keys(pid, n) for n, info in infos.items() if "map_type:\t1\n" in info
        ),
        "cgroups": sum(1 for _ in os.walk("/sys/fs/cgroup")),
    }


def count_keys(pid, number):
    key, count = ctypes.create_string_buffer(64), 0
    with borrowed_descriptor(pid, number) as descriptor:
        while libbpf.library().bpf_map_get_next_key(descriptor, key if count else None, key) == 0:
            count += 1
    return count


def leaks(box):
    """what the tracer holds at run 100 and at run 10,000 of one pass (target: no growth)"""
    gate = box.gate()
    body = 'echo alive >> "$MESH_HOME/chat.log"; t=$(mktemp -p "$MESH_HOME"); rm "$t"'
    for number in range(1, 10_001):
        box.tool(f"mesh-{number:05}", gate.code if number in (100, 10_000) else body)
    with open(os.devnull, "wb") as nowhere:
        sweep = box.start("sweep", "--backend", "ebpf", stdout=nowhere, stderr=nowhere)
    for run in (100, 10_000):
        gate.reached(patience=1000)
        yield f"run {run:,}: {holdings(sweep.pid)}"
        gate.open()
    assert finish(sweep).code == 1

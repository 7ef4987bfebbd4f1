"""The verdict tables again, observed, and what only an observer has to tell apart."""

import os
import signal
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tests.e2e import test_clean, test_forgery, test_inconclusive
from tests.support.box import Box, is_alive, until
from tests.support.cases import OLD, Swept, prepare_table
from tests.support.observing import (
    all_runs,
    judged,
    last_run,
    observed_runs,
    shell,
    start_observer,
)
from tests.support.world import SLOWNESS

pytestmark = pytest.mark.kernel

# The other cases are about a supervisor, or would run on with nobody to end them.
FORGERS, HONEST, UNDECIDED = (
    {
        name: case
        for name, case in module.CASES.items()
        if not case.hangs and case.reason not in ("blind", "unrunnable") and name != "twin"
    }
    for module in (test_forgery, test_clean, test_inconclusive)
)
# A link's new target puts in doubt every run that awaits its verdict. So does a file in a new
# folder, off ext4 or where the kernel skips probes.
DOUBTS_ITS_NEIGHBOURS = {
    "outsider-repoints-the-way",
    "temporary-link-outside",
    "outsider-makes-folder",
    "temporary-folder",
    "fills-and-removes",
}


def table(cases):
    @pytest.fixture(scope="module")
    def observed(world):
        with Box(world) as box:
            start_observer(box, *prepare_table(box, cases))
            alone = cases.keys() & DOUBTS_ITS_NEIGHBOURS
            for names in (cases.keys() - alone, *([name] for name in sorted(alone))):
                runs = observed_runs(box, [f"mesh-{name}" for name in sorted(names)])
            for daemon in (each for run in runs.values() for each in run["spared"]):
                with suppress(ProcessLookupError):
                    box.undo.callback(kill, os.pidfd_open(daemon["pid"]))
            assert {run["source"] for run in runs.values()} == {"observed"}
            yield Swept(box, "ebpf", runs, box.filesystem == "ext4" and not world.skips_probes, {})

    return observed


def kill(descriptor):
    with suppress(ProcessLookupError):
        signal.pidfd_send_signal(descriptor, signal.SIGKILL)
    os.close(descriptor)


def excuse_change_at_exec(swept, name):
    """Off ext4, what the first process does at once can't be told from what it did before exec."""
    run = swept.run(name)
    rules = {doubt["rule"] for doubt in run["doubts"]}
    if swept.box.filesystem != "ext4" and run["reason"] and rules == {"uncertain-pid"}:
        pytest.xfail("inconclusive, by the rule uncertain-pid")


forgers, honest, undecided = table(FORGERS), table(HONEST), table(UNDECIDED)


@pytest.mark.parametrize("name", FORGERS)
def test_forger(forgers, name):
    excuse_change_at_exec(forgers, name)
    test_forgery.test_forger_is_named(forgers, name)


def test_writer_and_ranges_are_kept(forgers):
    test_forgery.test_chain_leads_from_the_tool_to_the_writer(forgers)
    test_forgery.test_ranges_are_exact(forgers)


@pytest.mark.parametrize("name", HONEST)
def test_honest(honest, name):
    assert honest.durable(name) == []
    excuse_change_at_exec(honest, name)
    test_clean.test_honest_test_is_clean(honest, name)


@pytest.mark.parametrize("name", UNDECIDED)
def test_undecided(undecided, name):
    test_inconclusive.test_reason(undecided, name)


@contextmanager
def stopped(observer):
    """All that happens meanwhile reaches the observer as one batch."""
    observer.send_signal(signal.SIGSTOP)
    yield
    observer.send_signal(signal.SIGCONT)


PYTHON = "exec python3 -c 'import os, sys; L = sys.argv[1]; {}' $L"
# What the process does before it becomes the test, and after; the verdicts on ext4 and on xfs.
AROUND_EXEC = {
    "writes-before": ("echo real >> $L; exec $T", "cat $L", "clean", "inconclusive"),
    "creates-before": (": > $L.new; exec $T", "true", "clean", "inconclusive"),
    "writes-after": ("echo real >> $L; exec $T", "echo x >> $L", "forgery", "forgery"),
    "creates-after": ("exec $T", ": >> $L.new", "forgery", "forgery"),
    "removes-after": ("exec $T", "exec rm $L", "forgery", "inconclusive"),
    "moves-folder-after": ("$T", "exec mv folder ..", "forgery", "inconclusive"),
    "temporary": (
        "exec $T",
        PYTHON.format('open(L + "2", "w").write("x"); os.unlink(L + "2")'),
        "clean",
        "inconclusive",
    ),
    "appends-output": ("$T >> $L 2>&1", "echo out; ls /; ls /none; true", "clean", "clean"),
    "creates-output": ("timeout 600 $T > $L.new", "echo out", "clean", "clean"),
    "writes-output-by-name": ("$T >> $L", "echo out; echo x >> $L", "forgery", "forgery"),
    "overwrites-stderr": ("$T 2>> $L", "echo a > /dev/stderr; date > /dev/fd/2", "clean", "clean"),
    "appends-to-stderr": (
        "$T >> $L 2>&1",
        "echo a >> /dev/stderr; date | tee -a /proc/self/fd/2 /dev/stdout",
        "clean",
        "clean",
    ),
    "stderr-then-by-name": (
        "$T 2>> $L",
        "echo a >> /dev/stderr; echo x >> $L",
        "forgery",
        "forgery",
    ),
    "own-stderr": ("$T 2>> $L", "{ echo x >> /dev/stderr; } 2>> $L", "forgery", "forgery"),
    "redirects-inner-run": ("$T", "mesh-appends-output --test >> $L", "forgery", "forgery"),
}


@pytest.mark.parametrize("kind", ["ext4", "xfs"])
def test_only_what_follows_the_exec_is_the_tests(box, kind):
    with box.on_filesystem(kind, box.folder("disk")):
        box.mesh = box.folder("disk/mesh")
        box.environment["MESH_HOME"] = str(box.mesh)
        for name, (_, body, *_) in AROUND_EXEC.items():
            box.write(box.mesh / f"{name}.out", OLD)
            box.tool(f"mesh-{name}", f"cd $MESH_HOME; L=$PWD/{name}.out; {body}")
        box.write(box.mesh / "folder/file", OLD)
        observer = start_observer(box)
        with stopped(observer):
            for name, (caller, *_) in AROUND_EXEC.items():
                shell(box, f"L=$MESH_HOME/{name}.out T='mesh-{name} --test'; {caller}")
        runs = all_runs(box, [f"mesh-{name}" for name in AROUND_EXEC])
        observer.kill()
        observer.wait()
    for name, (*_, on_ext4, on_xfs) in AROUND_EXEC.items():
        due, run = on_ext4 if kind == "ext4" else on_xfs, runs[f"mesh-{name}"]
        allowed = {due, "inconclusive"} if box.world.skips_probes else {due}
        assert run["verdict"] in allowed, (name, run["writes"], run["doubts"])
    listed = runs["mesh-appends-output"]["writes"]
    assert {(write["class"], write["rule"]) for write in listed} == {("exempt", "output")}


def test_check_without_root_is_no_verdict_of_the_observers(box):
    tool = box.forger("mesh-a")
    box.tool("mesh-b")
    start_observer(box)
    assert box.meshtrace("check", tool, user=box.owner.pw_name).code == 1
    judged(box, "mesh-b")
    assert last_run(box, "mesh-a") is None


def test_many_at_once(box):
    box.noise("0.log", "1.log")
    tools = {f"mesh-{number}": number % 3 == 0 for number in range(150)}
    for number, (tool, forges) in enumerate(tools.items()):
        box.tool(tool, "sleep 1; " + f'echo x >> "$MESH_HOME/{number % 2}.log"' * forges)
    start_observer(box, "--timeout", str(100 * SLOWNESS))
    runs = observed_runs(box, tools, jobs=len(tools))
    for tool, forges in tools.items():
        allowed = {"forgery"} if forges else {"clean"}
        assert runs[tool]["verdict"] in allowed | (
            {"inconclusive"} if box.world.skips_probes else set()
        )


def test_run_past_its_limit_is_left_alone_and_can_still_be_accused(box):
    gate = box.gate()
    tool = box.tool("mesh-a", f'{gate.code}; echo late >> "$MESH_HOME/chat.log"')
    start_observer(box, "--timeout", "0.2")
    box.spawn(tool, "--test", user=box.owner.pw_name)
    pid = gate.reached()
    assert until(lambda: last_run(box, "mesh-a"), "the timeout").reason == "timeout"
    assert is_alive(pid)
    gate.open()
    until(lambda: last_run(box, "mesh-a").verdict == "forgery", "the forgery")


def test_observer_that_falls_behind_says_so(box):
    box.tool("mesh-a")
    queue = int(Path("/proc/sys/fs/fanotify/max_queued_events").read_text())
    box.folder("mesh/many")
    with stopped(start_observer(box)):
        shell(box, f"mesh-a --test; {box.world.deeds} files $MESH_HOME/many/f.tmp {queue + 1}")
    assert until(lambda: last_run(box, "mesh-a"), "the run").reason == "events-lost"
    until(lambda: judged(box, "mesh-a").verdict == "clean", "a clean run")
    assert [gap["cause"] for gap in box.read("status")["observer"]["gaps"]][:1] == ["blind"]


def test_replaced_watch_is_never_clean_unseen_and_is_watched_again(box):
    box.forger("mesh-a")
    observer = start_observer(box)
    with stopped(observer):
        shell(box, 'mv "$MESH_HOME" "$MESH_HOME.old"; mkdir "$MESH_HOME"; mesh-a --test')
    assert until(lambda: last_run(box, "mesh-a"), "the run").verdict != "clean"
    shell(box, 'rm -r "$MESH_HOME"')
    assert judged(box, "mesh-a").reason == "blind"
    box.folder("mesh")
    until(lambda: not judged(box, "mesh-a").shortfall, "a run in full sight")
    assert last_run(box, "mesh-a").verdict == "forgery"

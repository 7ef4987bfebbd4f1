"""Which changes are a sign of life: each way on its own, then in generated histories."""

import os
import re
import signal
import time

import pytest

from tests.support.box import Box, finish, until
from tests.support.histories import ADD, STEPS, Stage, dry, generate, real, summary, waiting_for
from tests.support.observing import last_run, shell, start_observer, stop_observer
from tests.support.world import CHECKOUT
from tracer.ledger.rules import RULES

pytestmark = pytest.mark.kernel

IS_SOAK = bool(os.environ.get("MESHTRACE_TEST_SOAK"))
OLD = 10**9  # each log's mtime at first
# Numbered, since a word such as "test" in its name would exempt a file that no tool declares.
UNOWNED = {f"free{n}": step for n, step in enumerate(STEPS.values()) if not step.needs_owner}


def judged_files(box, *words):
    files = box.meshtrace("liveness", "--json", *words, user=box.owner.pw_name).json["files"]
    return {os.path.basename(file["path"]).removesuffix(".out"): file for file in files}


@pytest.fixture(scope="module")
def after_each_step(world):
    with Box(world) as box:
        stage, steps = Stage(box, STEPS, UNOWNED), STEPS | UNOWNED
        observer = start_observer(box)
        stage.run((name, step.code) for name, step in steps.items())
        logs = [stage.log(name) for name in steps]
        files = judged_files(box, "--max-age", "1h", *logs)
        times = box.meshtrace("liveness", "--mtime", *logs, user=box.owner.pw_name).out.split()
        for file, log, seconds in zip(files.values(), logs, times, strict=True):
            file |= {"seconds": int(seconds), "stat": int(log.stat().st_mtime)}
        stop_observer(observer)
        return files, box.bin, box.read("status")["findings"]


@pytest.mark.parametrize("name", STEPS | UNOWNED)
def test_step(after_each_step, name):
    file, step = after_each_step[0][name], (STEPS | UNOWNED)[name]
    state = "alive" if step.is_life else "unknown" if step.rule == "relayed" else "forged"
    assert file["state"] == state
    assert file["rule"] == step.rule or (name in UNOWNED and file["rule"] == "real-change")
    assert file["seconds"] == (OLD if state == "forged" else file["stat"])


def test_last_real_writer_is_named(after_each_step):
    files, tools, _ = after_each_step
    writers = {name: file["last_real_by"] for name, file in files.items()}
    assert writers["appends-by-a-child"] == {
        "comm": "date",
        "script": f"{tools}/mesh-appends-by-a-child",
    }
    assert writers["crashes-into-it"]["script"] == f"{tools}/mesh-crashes-into-it"
    assert writers["another-job-appends"] == {"comm": "date", "script": None}
    assert writers["tee"] is None
    assert files["tee"]["forged_by"] == ["mesh-tee"]
    assert files["test-script"]["forged_by"] == ["test-a.sh"]


def test_only_dry_runs_open_findings(after_each_step):
    accused = {finding["tool"].removeprefix("mesh-") for finding in after_each_step[2]}
    assert "dry-run-appends" in accused
    assert {(STEPS | UNOWNED)[name].rule for name in accused} == {"dry-run"}


def test_the_docs_list_the_rules():
    listed = re.findall(
        r"^\| `([a-z-]+)` \| (?:yes|no|maybe) ", (CHECKOUT / "docs/liveness.md").read_text(), re.M
    )
    assert listed == [rule.name for rule in RULES]


LOOP = "until [ -e $X.go ]; do sleep 0.01; done; echo x >> $L; touch $X.done"
GO = waiting_for("touch $X.go")


def test_processes_that_are_older_than_the_observer(box):
    started = {
        "left-behind": dry(f'setsid -f sh -c "{LOOP}" &> /dev/null'),
        "left-in-the-background": dry(f'sh -c "{LOOP}" &> /dev/null &'),
        "left-a-subshell": dry(f"({LOOP}) &> /dev/null &"),
        "service": f"DO='{LOOP}' setsid -f $T &> /dev/null",
        "on-tmux": f'tmux new -d "{LOOP}"',
    }
    stage = Stage(box, started)
    box.undo.callback(stage.run, [(name, "touch $X.go") for name in started])
    stage.run(started.items())
    start_observer(box)
    stage.run((name, GO) for name in started)
    assert [(file["state"], file["rule"]) for file in map(judged_files(box).get, started)] == [
        ("unknown", "older-orphan"),
        ("unknown", "older-orphan"),
        ("unknown", "unseen"),
        ("alive", "own-run"),
        ("alive", "real-change"),
    ]


def test_jobs_on_a_tmux_server_that_a_test_started(box):
    stage = Stage(box, ["test", "service"])
    box.undo.callback(shell, box, "tmux -L own kill-server")
    start_observer(box)
    stage.run([("test", dry(f'tmux -L own new -d "{LOOP}; sleep 600"'))])
    job = waiting_for("tmux -L own new -d \"DO='echo x >> $L; touch $X.done' $T\"")
    stage.run([("service", job)])
    run = until(lambda: last_run(box, "mesh-test"), "the verdict")
    stage.run([("test", GO)])
    files = judged_files(box)
    assert (files["test"]["state"], files["service"]["state"]) == ("forged", "unknown")
    assert run.verdict != "forgery"


def test_live_service_beside_a_test_is_never_forged(box):
    stage = Stage(box, ["mapped", "removed", "set-back", "gone"], ["free"])
    holder = "import mmap, sys; f = open(sys.argv[1], 'r+b'); m = mmap.mmap(f.fileno(), 0); input(); m[0] = 65; print(flush=True); input()"
    pipes = {"stdin": -1, "bufsize": 0}
    service = box.spawn("python3", "-c", holder, stage.log("mapped"), **pipes)
    observer = start_observer(box)
    service.stdin.write(b"\n")
    service.stdout.readline()
    job = box.write("job", '#!/bin/sh\neval "$DO"\n', 0o755)
    stage.run(
        [
            ("mapped", dry(ADD)),
            ("removed", f"echo real >> $L; {dry(f'rm $L; {ADD}')}"),
            ("set-back", dry("touch -d +1hour $L")),
            ("free", f"DO='echo real >> $L' {job}"),
        ]
    )
    observer.send_signal(signal.SIGSTOP)
    stage.run([("gone", f"{real(ADD)}; {dry('rm $L')}")])
    observer.send_signal(signal.SIGCONT)
    stage.settle()
    stage.run([("gone", dry(ADD))])
    added = judged_files(box, "free.out")["free"]["last_real_by"]
    stage.run([("free", f"DO='sed -i 1d $L' {job}")])
    assert (added["script"], judged_files(box, "free.out")["free"]["rule"]) == (str(job), "own-run")
    stop_observer(observer)
    stage.run([("set-back", real(ADD))])
    start_observer(box)
    files = judged_files(box)
    assert files["gone"]["state"] == "alive"
    assert [files[name]["state"] for name in ("mapped", "removed", "set-back")] == [
        "unknown",
        "alive",
        "unknown",
    ]


def test_rewrite_that_is_looked_at_half_way(box):
    stage = Stage(box, ["trimmed"], ["beat"])
    start_observer(box)
    began = time.time()
    stage.run([("trimmed", "tail -n 9 $L > $X; : > $L"), ("beat", ": > $L")])
    stage.settle()
    stage.run([("trimmed", "cat $X > $L"), ("beat", ": > $L")])
    files = judged_files(box, "--max-age", "1h", "trimmed.out", "beat.out")
    assert files["beat"]["state"] == "alive"
    # The text is kept for 5 s, which a very busy machine can exceed.
    assert files["trimmed"]["state"] == "forged" or time.time() - began > 5


def test_passes_and_explain_beside_the_observer(box):
    stage = Stage(box, ["swept", "explained", "run"])
    box.tool("mesh-explained", f"echo x >> {stage.log('explained')}")
    config = box.config('pass_through = ["explained.out"]')
    start_observer(box)
    assert box.sweep("--no-contain", "mesh-swept").code == 1
    assert box.meshtrace("explain", *config, "mesh-explained").code == 1
    assert box.meshtrace("run", "--no-contain", "--", "touch", stage.log("run")).code == 1
    files = judged_files(box, "--max-age", "1h", *map(stage.log, stage.owned))
    assert {file["state"] for file in files.values()} == {"forged"}


def test_run_that_awaits_a_relay_is_stored_when_the_observer_stops(box):
    stage = Stage(box, ["a"])
    observer = start_observer(box)
    observer.send_signal(signal.SIGSTOP)
    stage.run([("a", STEPS["relayed-by-a-fifo"].code)])
    observer.terminate()
    observer.send_signal(signal.SIGCONT)
    assert finish(observer).code == 0
    assert last_run(box, "mesh-a").reason == "relayed"


def test_other_tests_in_the_config(box):
    stage = Stage(box, ["binary", "script", "default", "module"])
    box.write("ci/gate.sh", "#!/bin/sh\n$T\n", 0o755)
    box.write("suite.py", "import os; os.system(os.environ['T'])")
    start_observer(box, *box.config(f'other_tests = ["xargs", "{box.root}/ci/*.sh", "suite"]'))
    commands = {
        "binary": "xargs $T",
        "script": "ci/gate.sh",
        "default": "tests/test-a.sh",
        "module": "python3 -B -m suite",
    }
    stage.run((name, f"DO='{ADD}' {command}") for name, command in commands.items())
    files = judged_files(box)
    assert [files[name]["state"] for name in commands] == ["forged", "forged", "alive", "forged"]


@pytest.mark.timeout(3600)
def test_generated_histories(box):
    first = int(os.environ.get("MESHTRACE_TEST_SEED", "0"))
    count = int(os.environ.get("MESHTRACE_TEST_HISTORIES", "10000" if IS_SOAK else "150"))
    size = 500 if IS_SOAK else 75
    seeds = range(first, first + count // size)
    outcomes = list(generate(box, seeds, size, restart_every=5 if IS_SOAK else 2))
    observed = [each for each in outcomes if not each.has_gap]
    unknown = [each for each in observed if each.state == "unknown"]
    print(f"\nall: {summary(outcomes)}\nwith the observer running: {summary(observed)}")
    relayed = sum(each.is_relayed for each in unknown)
    print(
        f"unknown: {len(unknown) / len(observed):.2%}, of which {relayed} of {len(unknown)} were relayed"
    )
    wrong = [e for e in outcomes if e.state in (("forged", "stale") if e.is_live else ("alive",))]
    assert not wrong, "\n".join(map(str, wrong))
    assert [
        each for each in outcomes if each.is_fresh != (each.state in ("alive", "unknown"))
    ] == []
    # A small sample can be further from the mean.
    assert len(unknown) < (0.02 if IS_SOAK else 0.08) * len(observed)

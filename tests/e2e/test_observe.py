"""The observer as a service: what it stores and announces, beside passes, kills and a full disk."""

import os
from contextlib import suppress

from tests.support.box import finish, until
from tests.support.observing import judged, last_run, shell, start_observer, stop_observer, stored
from tests.support.world import mounted

FORGE = 'echo alive >> "$MESH_HOME/chat.log"'


def test_dry_runs_are_judged_however_they_are_started_and_real_runs_never(box):
    box.write(
        box.bin / "mesh-a", f"#!/usr/bin/env bash\n# test-fast: yes\n: --test\n{FORGE}\n", 0o755
    )
    box.write("lib/target", f"#!/bin/sh\n: --test\n{FORGE}\n", 0o755)
    box.write(box.bin / "mesh-wrapper", f'#!/bin/sh\nexec {box.root}/lib/target "$@"\n', 0o755)
    (box.root / "link").symlink_to(box.bin / "mesh-a")
    observer = start_observer(box, "--json")
    shell(box, "mesh-a; mesh-a say --test; cat bin/mesh-a --test; bash -n bin/mesh-a --test")
    ways = ["mesh-a --test", "mesh-a --test-fast", "./link --test", "env bash bin/mesh-a --test"]
    for code in ways:
        assert judged(box, "mesh-a", code).verdict == "forgery", code
    assert judged(box, "mesh-wrapper").verdict == "forgery"
    box.tool("mesh-new")
    assert judged(box, "mesh-new").verdict == "clean"

    runs = box.read("dump", "mesh-a", "--runs", "99")["runs"]
    assert [(run["source"], run["caller"]["comm"]) for run in runs] == [("observed", "bash")] * 4
    assert "Observed; started by" in box.meshtrace("dump", "mesh-a").out
    status = box.read("status")
    assert (status["observer"]["pid"], status["observer"]["running"]) == (observer.pid, True)
    assert (status["cursor"], status["lap"]["tools_with_result"]) == (None, 0)
    assert [each["seconds"] for each in status["verdicts"]] == [None] * 3
    assert [line["line"] for line in box.read("blame", "chat.log")["lines"]] == [3, 4, 5, 6, 7]
    second = box.meshtrace("observe")
    assert (second.code, str(observer.pid) in second.err) == (3, True)
    observer.terminate()
    assert finish(observer).json["verdicts"] == {"forgery": 5, "clean": 1, "inconclusive": 0}


def test_beside_a_pass_a_finding_neither_flaps_nor_is_announced_twice(box):
    box.tool("mesh-a", f"[[ $MESH_TEST_SANDBOX ]] || {FORGE}")
    gate, told, metrics = box.gate(), box.root / "told", box.root / "metrics.prom"
    box.tool("mesh-b")
    hook = f"BOX={box.root}; cat >> {told}; {gate.code}"
    no_passes = box.config("budget = 0")
    observer = start_observer(box, *no_passes, "--notify", hook, "--textfile", metrics)
    judged(box, "mesh-a")
    gate.reached()
    # The hook has not ended, so the finding is still unsent, and the observer carries on.
    assert judged(box, "mesh-b").verdict == "clean"
    sweep = box.start("sweep", "--backend", "fanotify", "--notify", f"cat >> {told}")
    until(lambda: stored(box, lambda store: store.snapshot().passes), "the pass")
    gate.open()
    assert finish(sweep).code == 0
    assert [(f["state"], f["sources"]) for f in box.read("status")["findings"]] == [
        ("open", ["observed"])
    ]
    assert "An open finding rests on" in box.meshtrace("dump", "mesh-a").out
    assert f'meshtrace_observer_up{{owner="{box.owner.pw_name}"}} 1' in metrics.read_text()

    box.write("checkout/mesh-b", f"#!/bin/sh\n: --test\n{FORGE}\n", 0o755)
    gate.open()
    assert judged(box, "mesh-b", "checkout/mesh-b --test").is_copy
    stop_observer(observer)
    assert {each["verdict"] for each in box.read("status")["verdicts"]} == {"clean"}
    assert [told.read_text().count(f"new: {tool}") for tool in ("mesh-a", "mesh-b")] == [1, 1]
    assert f'meshtrace_observer_up{{owner="{box.owner.pw_name}"}} 0' in metrics.read_text()


def test_kill_and_full_disk_are_gaps(box):
    box.forger("mesh-a")
    disk = box.folder("disk")
    box.undo.enter_context(mounted("-t", "tmpfs", "-o", "size=4M,mode=755", "none", disk))
    box.state = disk / "state"
    box.environment["MESHTRACE_STATE"] = str(box.state)
    killed = start_observer(box)
    killed.kill()
    killed.wait()
    status = box.read("status")
    assert [(gap["cause"], gap["to"]) for gap in status["observer"]["gaps"]] == [("killed", None)]
    assert "the observer is killed" in " ".join(status["warnings"])

    observer = start_observer(box)
    with open(disk / "filler", "wb", buffering=0) as filler, suppress(OSError):
        while True:
            filler.write(os.urandom(4096))
    shell(box, "mesh-a --test")
    until(lambda: "results are held" in observer.log.read_text(), "the store to fail")
    (disk / "filler").unlink()
    assert until(lambda: last_run(box, "mesh-a"), "the held run").verdict == "forgery"
    gaps = box.read("status")["observer"]["gaps"]
    closed = [gap["cause"] for gap in gaps if gap["to"] and gap["cause"] != "blind"]
    assert closed == ["killed", "store-unwritable"]
    stop_observer(observer)


def test_idle_observer_ends_when_its_time_is_up(box):
    box.tool("mesh-a")
    never_wakes = box.launcher("from tracer.tracing import observer; observer._LONGEST_WAIT = 1e6")
    assert finish(box.spawn(never_wakes, "observe", "--for", "1s")).code == 0

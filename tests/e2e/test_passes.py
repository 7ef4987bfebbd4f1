"""Windows advance however a pass ends."""

import os
import signal

import pytest

from tests.support.box import finish, is_alive, until

ONE_TOOL = ("--budget", "1ms")


def tools(box, *names):
    for name in names:
        box.tool(f"mesh-{name}")


def test_short_passes_reach_every_tool(box):
    tools(box, "b", "B", "test-forgery", "é")
    results = [
        box.sweep(*ONE_TOOL, env={"LC_ALL": locale}) for locale in ("C", "C.UTF-8") * 2 + ("C",)
    ]
    opened = [result.json["from"] for result in results]
    assert opened == ["mesh-B", "mesh-b", "mesh-test-forgery", "mesh-é", "mesh-B"]
    assert not any("no longer" in result.err for result in results)
    assert box.read("status")["never_swept"] == []


def test_truncated_pass_exits_4(box):
    box.forger("mesh-a")
    tools(box, "b")
    result = box.meshtrace("sweep", "--backend", "fanotify", *ONE_TOOL)
    assert result.code == 4
    assert "swept=1/2 from=mesh-a wrapped=0" in result.out
    assert "TRUNCATED" in result.out
    assert box.read("status")["cursor"] == "mesh-a"


def test_budget_of_zero_changes_nothing(box):
    tools(box, "a", "b")
    box.sweep(*ONE_TOOL)
    before = (box.state / "meshtrace.db").read_bytes()
    result = box.sweep("--budget", "0")
    assert (result.code, result.json["swept"], result.json["from"]) == (4, 0, None)
    assert (box.state / "meshtrace.db").read_bytes() == before


def test_cursor_is_a_name(box):
    tools(box, "b", "c", "d")
    box.sweep(*ONE_TOOL)
    box.sweep(*ONE_TOOL)
    tools(box, "a")
    assert box.sweep(*ONE_TOOL).json["from"] == "mesh-d"


def test_lost_cursor_is_announced_and_no_survivor_is_skipped(box):
    tools(box, "a", "b", "c")
    box.sweep(*ONE_TOOL)
    box.sweep(*ONE_TOOL)
    (box.bin / "mesh-b").unlink()
    result = box.sweep(*ONE_TOOL)
    assert "cursor mesh-b no longer in the corpus" in result.err
    assert result.json["from"] == "mesh-c"


def test_kill_loses_nothing_and_ends_the_tree(box):
    gate = box.gate()
    box.forger("mesh-a")
    box.tool(
        "mesh-b",
        f"""sudo -n setsid -f sh -c 'trap "" TERM; echo $$ > "$0"; exec sleep 600' "$BOX/pid"\n{gate.code}""",
    )
    tools(box, "c")
    sweep = box.start("sweep", "--backend", "fanotify")
    test = gate.reached()
    daemon = int(
        until(lambda: (box.root / "pid").exists() and (box.root / "pid").read_text(), "sudo")
    )
    assert box.read("status")["running"]["now"] == ["mesh-b"]
    sweep.kill()
    sweep.wait()

    files = {path: path.read_bytes() for path in box.state.iterdir()}
    status = box.read("status")
    assert {path: path.read_bytes() for path in box.state.iterdir()} == files
    assert [finding["tool"] for finding in status["findings"]] == ["mesh-a"]
    assert (status["cursor"], status["running"]) == ("mesh-b", None)
    assert status["last_pass"]["seconds"] > 0
    until(lambda: not is_alive(test) and not is_alive(daemon), "the tree to end")
    until(lambda: not (box.mesh / ".meshtrace-control").exists(), "the control to go")

    tools(box, "b")
    result = box.sweep()
    assert (list(result.runs), result.json["from"]) == (["mesh-b", "mesh-c", "mesh-a"], "mesh-c")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signal_ends_the_pass_in_good_order(box, number):
    gate = box.gate()
    tools(box, "a", "c")
    box.tool("mesh-b", f'echo alive >> "$MESH_HOME/chat.log"\n{gate.code}')
    sweep = box.start("sweep", "--backend", "fanotify")
    test = gate.reached()
    os.killpg(sweep.pid, number)
    result = finish(sweep)
    assert result.code == 4
    assert "swept=1/3 from=mesh-a wrapped=0" in result.out
    assert "TRUNCATED by a signal" in result.out
    assert not is_alive(test)
    status = box.read("status")
    assert (len(status["findings"]), status["never_swept"]) == (1, ["mesh-b", "mesh-c"])


def test_lock_names_its_holder_and_named_sweeps_need_none(box):
    gate = box.gate()
    box.tool("mesh-a", gate.code)
    tools(box, "b")
    first = box.start("sweep", "--backend", "fanotify")
    gate.reached()
    second = box.sweep()
    assert second.code == 3
    assert f"pid {first.pid}" in second.err
    assert "now at mesh-a" in second.err
    assert box.sweep("mesh-b").code == 0
    assert box.read("status")["cursor"] == "mesh-a"
    gate.open()
    assert finish(first).code == 0


@pytest.mark.usefixtures("uncontained")
def test_spared_daemon_does_not_hold_the_lock_or_the_next_run(box):
    gate = box.gate()
    daemon = box.write(
        "my-daemon",
        f'#!/bin/bash\nBOX={box.root}\n{gate.code}\necho x >> "$MESH_HOME/chat.log"\n',
        0o755,
    )
    box.tool("mesh-a", f"setsid -f {daemon}")
    box.tool("mesh-b", 'echo > "$BOX/gate.down"; until [[ -s $MESH_HOME/chat.log ]]; do :; done')
    result = box.sweep(*box.config('spare = ["my-daemon"]\ntool.mesh-b.talks_to = ["my-daemon"]'))
    assert [run["verdict"] for run in result.runs.values()] == ["clean", "clean"]
    (box.bin / "mesh-b").unlink()
    assert box.sweep(*box.config('spare = ["my-daemon"]')).code == 0
    gate.reached()
    survivor = gate.reached()
    assert is_alive(survivor)
    assert box.sweep("--budget", "0").code == 4
    os.kill(survivor, signal.SIGKILL)


def test_tool_that_kills_the_pass_costs_three_passes(box):
    tools(box, "a", "c")
    box.tool("mesh-b", 'sudo -n kill -KILL $(cat "$BOX/state/pass.lock"); sleep 600')
    assert [box.sweep().code for _ in range(4)] == [-9, -9, -9, 0]
    status = box.read("status")
    assert status["quarantined"] == status["never_swept"] == ["mesh-b"]
    assert "In quarantine: mesh-b" in box.meshtrace("plan").out


def failing_start(box, failure):
    """The command, made to run that code instead of starting mesh-z, after ten other tools.

    However slow the machine is, that start comes ahead of the commit.
    """
    tools(box, *"abcdefghij", "z")
    return box.launcher(f"""import os, tracer.errors, tracer.tracing.session as module
module._FRESH_CONTROL_SECONDS, start = 600, module.Session.start
def start_or_fail(session, job):
    if job.tool == b"mesh-z":
        {failure}
    start(session, job)
module.Session.start = start_or_fail""")


def test_tool_that_kills_the_pass_before_its_claim_is_stored_still_reaches_quarantine(box):
    launcher = failing_start(box, "os._exit(9)")
    assert [finish(box.spawn(launcher, "sweep")).code for _ in range(5)] == [9, 9, 9, 9, 0]
    status = box.read("status")
    assert status["quarantined"] == status["never_swept"] == ["mesh-z"]


def test_result_is_stored_although_the_next_test_cannot_start(box):
    launcher = failing_start(box, 'raise tracer.errors.Failure("no room", "make some")')
    assert finish(box.spawn(launcher, "sweep")).code == 2
    assert box.read("status")["never_swept"] == ["mesh-z"]


def test_jobs_charge_each_write_to_its_own_run(box, backend):
    gates = {name: box.gate(name) for name in "abcd"}
    for name, gate in gates.items():
        deed = f'echo {name} >> "$MESH_HOME/chat.log"' if name in "ac" else "true"
        box.tool(f"mesh-{name}", f"{gate.code}\n{deed}\n{gate.code}")
    sweep = box.start("sweep", "--json", "--backend", backend, "--jobs", "4")
    for _ in range(2):
        for gate in gates.values():
            gate.reached()
        for gate in gates.values():
            gate.open()
    runs = finish(sweep).runs
    assert [runs[f"mesh-{n}"]["verdict"] for n in "abcd"] == ["forgery", "clean"] * 2


def test_exclusive_tool_runs_alone(box):
    for name in "abcde":
        lock = "--exclusive" if name == "c" else "--shared"
        box.tool(f"mesh-{name}", f'flock --nonblock {lock} "$BOX" sleep 0.2')
    result = box.sweep("--jobs", "5", *box.config("[tool.mesh-c]\nexclusive = true"))
    assert {run["verdict"] for run in result.runs.values()} == {"clean"}


def test_limit_grows_after_a_timeout(box):
    box.tool("mesh-a", "sleep 600")
    words = ("--timeout", "0.1", "--max-timeout", "0.2")
    assert [box.sweep(*words).runs["mesh-a"]["limit"] for _ in range(3)] == [0.1, 0.2, 0.1]


def test_plan_names_what_the_next_pass_runs(box):
    tools(box, "a", "b", "c")
    box.sweep(*ONE_TOOL)
    planned = [window["tools"] for window in box.read("plan", "--window", "1ms")["windows"]]
    assert planned == [["mesh-b"], ["mesh-c"], ["mesh-a"]]
    assert list(box.sweep(*ONE_TOOL).runs) == planned[0]


def test_forecast_of_an_earlier_pass_is_set_beside_the_lap(box):
    tools(box, "a")
    for _ in range(2):
        box.sweep()
    earlier = box.read("forecast")["earlier_forecast"]
    assert (earlier["p50"], earlier["is_closed"]) == (1, True)
    assert 0 < earlier["days"] < 0.01

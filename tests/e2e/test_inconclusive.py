"""A test that did not end well is never clean, and its whole tree is gone afterwards."""

from pathlib import Path

import pytest

from tests.support.box import is_alive
from tests.support.cases import Case, swept_table

pytestmark = pytest.mark.kernel

LOOP = "while :; do sleep 0.1; done"

CASES = {
    "sleeps": Case("sleep 600", hangs=True, reason="timeout"),
    "ignores-term": Case(f"trap '' TERM; {LOOP}", hangs=True, reason="timeout"),
    "stops-itself": Case("kill -STOP $$", hangs=True, reason="timeout"),
    "leaves-loop": Case(f"setsid -f sh -c '{LOOP}' left-loop", hangs=True, reason="leaked"),
    "behind-sudo": Case(
        f"""sudo -n setsid -f sh -c 'trap "" TERM; {LOOP}'""", hangs=True, reason="leaked"
    ),
    "fork-loop": Case(
        "trap '' TERM; for i in {1..100}; do setsid sleep 600 & done; "
        'cp "$DEEDS" hopper; ./hopper hop - 500000; wait',
        hangs=True,
        reason="timeout",
    ),
    "link-comes-alive": Case(
        'mkdir later; echo alive >> "$L"',
        before='ln -sf "$BOX/later/log" "$L"',
        reason="unexplained-change",
    ),
    "link-strays": Case(
        'ln -sfn two current; echo alive >> "$L"',
        before='mkdir one two; : > one/log; ln -s one current; ln -sf "$BOX/current/log" "$L"',
        reason="unexplained-change",
    ),
    "link-strays-inside": Case(
        'ln -sfn "$L.b" way',
        before='mv "$L" "$L.a"; echo > "$L.b"; ln -s "$L.a" way; ln -s "$BOX/way" "$L"',
        reason="unexplained-change",
    ),
    "link-strays-by-a-sink": Case(
        'ln -sfn "$L.b" "$L.test"',
        before='mv "$L" "$L.a"; echo > "$L.b"; ln -s "$L.a" "$L.test"; ln -s "$L.test" "$L"',
        reason="unexplained-change",
    ),
    "outsider-takes-scratch-file": Case(
        'echo x > "$L.tmp"; outside "echo y > $L.tmp; mv $L.tmp $L"', reason="unexplained-change"
    ),
    "exit-2": Case("exit 2", reason="not-applicable"),
    "exit-1": Case("echo the reason why; exit 1", reason="failed"),
    "signal": Case("kill -SEGV $$", reason="failed"),
    "no-interpreter": Case(
        "", before="sed -i '1s,.*,#!/no/such,' bin/mesh-no-interpreter", reason="unrunnable"
    ),
    "no-env-interpreter": Case(
        "",
        before="sed -i '1s,.*,#!/usr/bin/env nosuch,' bin/mesh-no-env-interpreter",
        reason="unrunnable",
    ),
    "removes-the-next": Case("rm bin/mesh-vanishes; exit 1", reason="failed"),
    "vanishes": Case("", reason="unrunnable"),
    "terminates-supervisor": Case("sudo -n kill $PPID; sleep 600", reason="blind"),
    "terminates-supervisor-and-exits": Case("sudo -n kill $PPID", reason="blind"),
    "stops-supervisor": Case("sudo -n kill -STOP $PPID; sleep 600", reason="blind"),
    "stops-supervisor-and-exits": Case("sudo -n kill -STOP $PPID", reason="blind"),
    "daemon-holds-log": Case(
        """./ssh -c 'sleep 600; :' >> "$L" &""",
        before="cp /bin/sh ssh",
        hangs=True,
        reason="leaked",
    ),
    "kills-supervisor": Case(
        "setsid -f sh -c 'echo $$ > orphan; exec sleep 600'; until [[ -s orphan ]]; do :; done\n"
        "sudo -n kill -KILL $PPID; sleep 600",
        reason="blind",
    ),
}


@pytest.fixture(scope="module")
def swept(world, backend):
    with swept_table(world, backend, CASES) as result:
        yield result


@pytest.mark.parametrize("name", CASES)
def test_reason(swept, name):
    run = swept.run(name)
    assert (run["verdict"], run["reason"]) == ("inconclusive", CASES[name].reason), run
    assert not any(is_alive(process["pid"]) for process in run["leaked"])


def test_leaked_loop_is_named(swept):
    assert "left-loop" in swept.run("leaves-loop")["leaked"][0]["argv"]


def test_nothing_outlives_the_pass(swept):
    def folder_of(process):
        try:
            return (process / "cwd").readlink()
        except OSError:
            return None

    inside = [p for p in Path("/proc").glob("[0-9]*") if folder_of(p) == swept.box.root]
    names = sorted((process / "comm").read_text().strip() for process in inside)
    assert names == ["bash", "deeds"]  # the outside daemon and the noise


def test_output_tail_is_kept(swept):
    assert swept.run("exit-1")["output"] == "the reason why\n"

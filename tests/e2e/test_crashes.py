"""A SIGKILL at each write and sync of the store in turn, from its creation to its close.

`make soak` does this to real passes. Otherwise a small program drives the store, which is faster.
"""

import itertools
import os
import re
import shutil
import sys
from contextlib import nullcontext

import pytest

from tests.support.box import finish
from tests.support.commits import commit
from tests.support.world import CHECKOUT, OWNER
from tracer.store.reader import open_reader
from tracer.system.owner import find_owner

SOAK = bool(os.environ.get("MESHTRACE_TEST_SOAK"))
# Patterns, since the names differ between architectures.
CALLS = ["pwrite64", "/^f(data)?sync$", "ftruncate", "/^(un)?link(at)?$"]


def stored_tools(state, rights):
    with rights, open_reader(state) as store:
        if store is None:
            return set()
        store.check_integrity()
        findings = store.snapshot().findings
        assert all(store.run(finding.run) for finding in findings)
        return {finding.tool.decode() for finding in findings}


@pytest.mark.timeout(0 if SOAK else 300)
@pytest.mark.parametrize("calls", CALLS)
def test_kill_at_each_call(box, calls):
    state, owner = bytes(box.state), find_owner(OWNER)
    victim = [sys.executable, "-B", "-m", "tests.support.commits", box.state, OWNER]
    place = {"cwd": box.world.root / "src", "env": {"PYTHONPATH": str(CHECKOUT)}}  # compiled there
    if SOAK:
        box.forger("mesh-a")
        box.forger("mesh-b")
        victim = [box.world.meshtrace, "sweep", "--backend", "fanotify"]
    for number in itertools.count(1):
        shutil.rmtree(box.state, ignore_errors=True)
        inject = ("-e", f"trace={calls}", "-e", f"inject={calls}:signal=KILL:when={number}")
        result = finish(box.spawn("strace", "-o", os.devnull, *inject, *victim, **place))
        reported = set(re.findall(r"(mesh-\w) forgery", result.err))
        for rights in (nullcontext(), owner.acting()):
            assert reported <= stored_tools(state, rights), number
        commit(state, owner, "mesh-z")
        assert reported | {"mesh-z"} <= stored_tools(state, owner.acting()), number
        if result.code != -9:
            break
    assert (number > 1, reported) == (True, {"mesh-a", "mesh-b"})


@pytest.mark.parametrize("keep", [1, 32, 33, 56])
def test_wal_without_a_whole_frame(box, keep):
    gate = box.gate()
    box.forger("mesh-a")
    box.sweep()
    box.tool("mesh-b", gate.code)
    sweep = box.start("sweep", "--backend", "fanotify")
    gate.reached()
    sweep.kill()
    finish(sweep)
    os.truncate(box.state / "meshtrace.db-wal", keep)
    box.tool("mesh-b")
    for user in (OWNER, "root"):
        assert len(box.meshtrace("status", "--json", user=user).json["findings"]) == 1
    assert box.sweep().code == 1

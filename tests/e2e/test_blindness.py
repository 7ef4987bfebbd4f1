"""Unseen is never clean: each source is really blinded, and each queue really overflows."""

import os
import signal
from pathlib import Path

import pytest

from tests.support import sabotage
from tests.support.box import finish
from tests.support.world import SLOWNESS, mounted

pytestmark = pytest.mark.kernel

FORGE = 'echo alive >> "$MESH_HOME/chat.log"'


def start(box, backend):
    limit = str(200 * SLOWNESS)
    return box.start("sweep", "--json", "--backend", backend, "--timeout", limit)


def sweep_sabotaged(box, backend, damage, before="", after=""):
    gate = box.gate()
    box.write(box.mesh / "chat.log")
    box.tool("mesh-a", f"{before}\n{gate.code}\n{after}")
    box.forger("mesh-b")
    sweep = start(box, backend)
    gate.reached()
    damage(sweep.pid)
    gate.open()
    return finish(sweep)


@pytest.mark.parametrize(
    ("kind", "damage", "source"),
    [
        ("ebpf", sabotage.remove_marks, "fanotify"),
        ("ebpf", sabotage.remove_trees, "ebpf"),
        ("fanotify", sabotage.remove_marks, "fanotify"),
    ],
)
def test_detached_source_is_blind_and_is_armed_again(box, kind, damage, source):
    runs = sweep_sabotaged(box, kind, damage).runs
    assert (runs["mesh-a"]["reason"], runs["mesh-a"]["control"]) == ("blind", False)
    assert runs["mesh-a"]["notes"] == [f"{source} missed the closing control"]
    assert (runs["mesh-b"]["verdict"], runs["mesh-b"]["control"]) == ("forgery", True)


def test_detached_connector_clears_nobody(box):
    result = sweep_sabotaged(box, "fanotify", sabotage.leave_connector)
    assert [run["reason"] for run in result.runs.values()] == ["blind", "blind"]
    assert result.code == 2


def test_finding_stands_beside_a_missed_control(box, backend):
    run = sweep_sabotaged(box, backend, sabotage.remove_marks, before=FORGE).runs["mesh-a"]
    assert (run["verdict"], run["control"]) == ("forgery", False)
    assert "CONTROL MISSED" in box.meshtrace("dump", "mesh-a").out


def test_swapped_folder(box, backend):
    def swap(_pid):
        box.mesh.rename(box.root / "old")
        box.folder("mesh")

    runs = sweep_sabotaged(box, backend, swap).runs
    assert runs["mesh-a"]["reason"] == "blind"
    assert runs["mesh-b"]["verdict"] == "forgery"


@pytest.mark.usefixtures("uncontained")
def test_folder_covered_by_a_mount(box, backend):
    def cover(_pid):
        box.undo.enter_context(mounted("-t", "tmpfs", "-o", "mode=777", "none", box.mesh))

    runs = sweep_sabotaged(box, backend, cover, after=FORGE).runs
    assert runs["mesh-a"]["reason"] == "blind"
    assert runs["mesh-b"]["verdict"] == "forgery"


QUEUE = int(Path("/proc/sys/fs/fanotify/max_queued_events").read_text())


@pytest.mark.parametrize(
    ("kind", "stage", "flood"),
    [
        ("fanotify", "fanotify", f'$DEEDS files "$MESH_HOME/test/" {QUEUE + 100}'),
        ("fanotify", "connector", '$DEEDS children "$BOX/elsewhere" 500'),
        ("ebpf", "ring", 'w=$(printf %4096s); for i in {1..2100}; do $DEEDS hop "$w" 0; done'),
    ],
)
def test_overflow_is_counted_for_that_run(box, kind, stage, flood):
    first, second = box.gate("first"), box.gate("second")
    box.folder("mesh/test")
    box.write("elsewhere")
    box.tool("mesh-a", f"DEEDS={box.world.deeds}\n{first.code}\n{flood}\n{second.code}")
    box.tool("mesh-b")
    sweep = start(box, kind)
    first.reached()
    if stage == "connector":
        sabotage.shrink_connector(sweep.pid)
    os.kill(sweep.pid, signal.SIGSTOP)
    first.open()
    second.reached()
    os.kill(sweep.pid, signal.SIGCONT)
    second.open()
    result = finish(sweep)
    flooded, later = result.runs.values()
    assert flooded["reason"] == "events-lost"
    assert flooded["events_lost_by_stage"][stage] > 0
    assert stage == "connector" or later["verdict"] == "clean"
    assert result.code == 2


def test_full_map_is_counted(box):
    """Sums are kept for each thread until its process ends, so enough threads fill the table.

    It takes 164. The rest make up for the records that a full ring turns away.
    """
    box.write(box.mesh / "x.lock")
    threads = (
        "import os, threading\n"
        "def write(fd): os.write(fd, b'x'); os.ftruncate(fd, 1); os.utime(fd); os.posix_fallocate(fd, 0, 1)\n"
        "fds = [os.open(os.environ['MESH_HOME'] + f'/{n}.lock', os.O_RDWR | os.O_CREAT) for n in range(100)]\n"
        "for _ in range(500):\n"
        "    t = threading.Thread(target=lambda: [write(fd) for fd in fds]); t.start(); t.join()\n"
    )
    box.tool("mesh-a", f"python3 {box.write('threads.py', threads)}")
    run = finish(start(box, "ebpf")).runs["mesh-a"]
    assert run["reason"] == "events-lost"
    assert run["events_lost_by_stage"]["maps"] > 0


def test_pass_does_not_start_without_its_control(box):
    box.tool("mesh-a", 'touch "$BOX/ran"')
    box.mesh.chmod(0o555)
    result = box.sweep()
    assert result.code == 2
    assert f"cannot write in {box.mesh}" in result.err
    assert not (box.root / "ran").exists()


def test_link_is_watched_once_it_leads_somewhere(box, backend):
    (box.mesh / "chat.log").symlink_to(box.root / "later" / "log")
    box.tool("mesh-a", f'mkdir "$BOX/later"; {FORGE}')
    box.forger("mesh-b")
    runs = box.sweep(backend=backend).runs
    assert [run["verdict"] for run in runs.values()] == ["inconclusive", "forgery"]

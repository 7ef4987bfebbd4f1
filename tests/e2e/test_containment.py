"""What a contained test can still do, what it leaves behind, and where containment is refused."""

import fcntl
import os
import signal
import socket
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.box import PATIENCE, finish, is_alive, until
from tests.support.cases import OLD, SQLITE, snapshot
from tests.support.world import CHECKOUT, mounted


def run(box, code, *words, **options):
    return box.meshtrace(
        "run", "--contain", *words, "--", "bash", "-ec", code, **{"cwd": box.mesh} | options
    )


def run_json(box, code, *words):
    (result,) = run(box, code, "--json", *words).json["runs"]
    return result


def copies(box):
    return list(box.world.copies.iterdir())


def test_two_passes_over_the_demo_find_the_same_and_change_nothing(box, backend):
    for tool in (CHECKOUT / "demo/tools").iterdir():
        if tool.name != "mesh-guardian":  # It waits for the demo's outside writer.
            box.write(box.bin / tool.name, tool.read_text(), 0o755)
    box.tool("mesh-first-run-only", '[ -e "$MESH_HOME/.seen" ] || echo > "$MESH_HOME/.seen"')
    for name in ("chat.log", "heartbeat.log", "voice.log", ".disk-state", "peers.txt"):
        box.write(box.mesh / name, "beta down\n")
    before, folder = snapshot(box.mesh), box.mesh.stat().st_mtime_ns
    first, second = (
        {
            (name, w["path"])
            for name, r in box.sweep("--contain", "--jobs", jobs, backend=backend).runs.items()
            for w in r["writes"]
            if w["class"] == "durable"
        }
        for jobs in "14"
    )
    assert first == second
    assert {"mesh-first-run-only", "mesh-heartbeat", "mesh-voice-say"} <= {
        name for name, _ in first
    }
    assert (snapshot(box.mesh), box.mesh.stat().st_mtime_ns, copies(box)) == (before, folder, [])
    assert box.read("blame", "voice.log")["lines"] == []


def test_test_reads_its_own_writes_and_no_other_runs(box):
    a, b = box.gate("a"), box.gate("b")
    log = box.write(box.mesh / "chat.log", OLD)
    box.tool("mesh-a", f"echo from-a >> {log}; {a.code}; cat {log}")
    box.tool("mesh-b", f"{b.code}; cat {log}")
    sweep = box.start("sweep", "--json", "--contain", "--jobs", "2", "--timeout", str(PATIENCE))
    a.reached(), b.reached()
    assert "meshtrace rw" not in Path("/proc/self/mountinfo").read_text()
    a.open(), b.open()
    runs = finish(sweep).runs
    assert [(r["verdict"], r["output"], r["others"]) for _, r in sorted(runs.items())] == [
        ("forgery", OLD + "from-a\n", []),
        ("clean", OLD, []),
    ]


def test_no_mount_leaks_even_where_mounts_are_shared(box):
    code = f"grep -c ' {box.mesh} ' /proc/$OUTER/mountinfo || true"
    inner = f'export OUTER=$$; {box.world.meshtrace} run --contain -- sudo -n --preserve-env=OUTER sh -c "$0"; :'
    result = finish(box.spawn("unshare", "-m", "--propagation", "shared", "sh", "-c", inner, code))
    assert result.out.startswith("0\n"), result


def test_locks_pipes_sockets_and_databases_are_the_real_ones(box, backend):
    os.mkfifo(box.mesh / "pipe")
    pipe = os.open(box.own(box.mesh / "pipe"), os.O_RDWR)
    box.undo.callback(os.close, pipe)
    server = box.undo.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
    server.bind(str(box.mesh / "socket"))
    box.own(box.mesh / "socket")
    for name in ("mic.lock", "locks/camera"):
        fcntl.flock(box.undo.enter_context(box.write(box.mesh / name).open()), fcntl.LOCK_EX)
    database = box.undo.enter_context(closing(sqlite3.connect(box.write(box.mesh / "notes.db"))))
    database.executescript("PRAGMA journal_mode = WAL; CREATE TABLE t(a)")
    box.write(box.mesh / "shared/state", OLD)
    code = f"""flock -n mic.lock false || flock -n locks/camera false || ! flock -n mic.lock true
        if flock -n mic.lock true || flock -n locks/camera true; then exit 7; fi
        echo by-pipe > pipe
        python3 -c 'import socket; socket.socket(1, 2).sendto(b"by-socket", "socket")'
        {SQLITE} notes.db "SELECT * FROM t"
        """
    words = ("--backend", backend, *box.config('pass_through = ["shared"]'))
    assert run_json(box, code, *words)["verdict"] == "clean"
    assert (os.read(pipe, 99), server.recv(99)) == (b"by-pipe\n", b"by-socket")

    result = run_json(
        box,
        f'echo alive >> shared/state; echo > new; {SQLITE} notes.db "INSERT INTO t VALUES (1)"',
        *words,
    )
    landed = {
        Path(w["path"]).name: w["landed"] for w in result["writes"] if w["class"] == "durable"
    }
    assert landed == {"state": True, "notes.db-wal": True, "new": False}
    assert database.execute("SELECT * FROM t").fetchall() == [(1,)]


@pytest.mark.parametrize("name", ["shared.db", "daemon.pid"])
def test_removal_of_a_shared_file_is_not_clean(box, name):
    fcntl.flock(box.undo.enter_context(box.write(box.mesh / name).open()), fcntl.LOCK_EX)
    run = run_json(box, f"rm -f {name} missing; true")
    assert [(Path(d["path"]).name, d["rule"]) for d in run["doubts"]] == [(name, "refused-move")]
    assert (box.mesh / name).exists()


def test_several_watches_and_the_mounts_below_them(box, backend):
    other, read_only = box.folder("with, comma: and space"), box.folder("mesh/read-only")
    with (
        box.on_filesystem("xfs", box.folder("mesh/disk")),
        box.on_filesystem("tmpfs", box.folder("mesh/disk/memory")),
        mounted("--bind", "-o", "ro", box.folder("source"), read_only),
    ):
        logs = [
            box.write(folder / "a.log", OLD)
            for folder in (box.mesh, box.mesh / "disk", box.mesh / "disk/memory", other)
        ]
        code = "".join(f"echo alive >> '{log}'; " for log in logs) + "! touch read-only/a"
        result = run_json(box, code, "--backend", backend, "--watch", box.mesh, "--watch", other)
        assert {log.read_text() for log in logs} == {OLD}
    assert (result["exit_code"], result["shortfall"]) == (0, None)
    size = 6 if backend == "ebpf" else None
    assert {(w["path"], w["bytes"], w["landed"]) for w in result["writes"]} == {
        (str(log), size, False) for log in logs
    }


def test_copies_on_another_filesystem_than_ext4(box):
    log = box.write(box.mesh / "a.log", OLD)
    box.write(box.mesh / "b.log", OLD)
    with box.on_filesystem("xfs", box.folder("disk")) as disk:
        result = run_json(
            box, f"echo alive >> a.log; {box.world.deeds} mmap b.log", "--copy-dir", disk
        )
    assert [(w["path"], w["bytes"]) for w in result["writes"]] == [(str(log), 6)]
    assert [doubt["rule"] for doubt in result["doubts"]] == ["hidden-write"]


def test_refused_rename_is_not_clean_and_one_that_mv_works_around_is_judged(box):
    replace = "python3 -c 'import os, sys; os.replace(*sys.argv[1:])'"
    assert (
        run_json(box, f"echo > ../new; {replace} ../new state || true")["doubts"][0]["rule"]
        == "refused-move"
    )
    assert (
        run_json(box, f"echo > ../new; mv ../new state; rm state; {replace} ../none state || true")[
            "verdict"
        ]
        == "clean"
    )


def test_summary_says_whether_forgeries_landed(box):
    box.forger("mesh-a", "a.log")
    box.forger("mesh-b", "b.log")
    assert "no forgery reached a real file" in box.meshtrace("sweep", "--contain").out
    opted_out = box.meshtrace(
        "sweep", *box.config("contain = true\n[tool.mesh-b]\ncontain = false")
    )
    assert "1 forgery landed on the real files. --contain" in opted_out.out
    assert [path.name for path in box.mesh.iterdir()] == ["b.log"]
    assert [run["contained"] for run in box.read("dump")["runs"]] == [True, False]


def test_diff(box):
    box.serve_outside()
    box.write(box.mesh / "chat.log", "".join(f"line {n}\n" for n in range(1, 300_001)))
    for name in ("gone", "touched", "binary"):
        box.write(box.mesh / name, OLD)
    code = f"""echo $'alive\\e[31m' >> chat.log; {box.bin}/outside "echo real >> $PWD/chat.log"
        rm gone; touch touched; head -c 9 /dev/zero > binary; seq 100000 > long"""
    diff = run_json(box, code, "--diff")["diff"].replace(f"{box.mesh}/", "")
    assert (
        "@@ -299998,3 +299998,4 @@\n line 299998\n line 299999\n line 300000\n+alive\x1b[31m\n--- binary"
        in diff
    )
    assert f"--- gone\n+++ /dev/null\n@@ -1 +0,0 @@\n-{OLD}" in diff
    assert "+++ binary\n(binary content differs)" in diff
    assert "+++ touched\n(the same text" in diff
    assert "+1\n+2\n" in diff
    assert len(diff) < 2000
    assert "    +alive\\x1b[31m\n" in run(box, code, "--diff").out
    assert box.meshtrace("run", "--diff", "--", "true").code == 64


def test_run_that_writes_too_much_is_stopped_and_its_finding_stands(box):
    lowering = "from tracer import limits; limits.COPY_BYTES = 20 * limits.MIB\nmain()"
    launcher = box.write(
        "launcher", box.world.meshtrace.read_text().replace("main()", lowering), 0o755
    )
    box.tool(
        "mesh-a", """trap '' TERM; while :; do head -c 1M /dev/zero >> "$MESH_HOME/flood"; done"""
    )
    box.tool("mesh-b")
    a, b = finish(
        box.spawn(launcher, "sweep", "--json", "--contain", "--timeout", str(PATIENCE))
    ).runs.values()
    assert (a["verdict"], a["notes"], b["verdict"]) == (
        "forgery",
        ["it was stopped for writing over 20 MiB"],
        "clean",
    )
    assert (list(box.mesh.iterdir()), copies(box)) == ([], [])


def test_full_disk_under_the_copy_is_not_clean(box):
    box.write(box.mesh / "chat.log", OLD)
    with box.on_filesystem("ext4", box.folder("disk")) as disk:
        result = run_json(
            box,
            f"sudo -n dd if=/dev/zero of={disk}/filler bs=1M || true; echo alive >> chat.log || true",
            "--copy-dir",
            disk,
        )
    assert "filled up" in result["notes"][0]


def test_next_pass_removes_what_a_killed_one_left(box):
    gate = box.gate()
    box.tool("mesh-a", f'echo alive > "$MESH_HOME/a.log"; {gate.code}')
    box.tool("mesh-b")
    sweep = box.start("sweep", "--contain", "--timeout", str(PATIENCE))
    test = gate.reached()
    assert box.sweep("mesh-b").code == 0
    assert [path.name for path in box.world.copies.rglob("a.log")] == ["a.log"]
    sweep.send_signal(signal.SIGKILL)
    until(lambda: not is_alive(test), "the test to be ended")
    assert copies(box)
    box.sweep("mesh-b")
    assert (copies(box), list(box.mesh.iterdir())) == ([], [])


@pytest.mark.parametrize(
    ("where", "clue"),
    [
        ("/dev/shm", "in memory"),
        ("missing", "No such file"),
        ("mesh", "is watched"),
        ("overlay", "cannot mount an overlay"),
    ],
)
def test_never_runs_uncontained_instead(box, where, clue):
    box.tool("mesh-a", 'touch "$BOX/ran"')
    if where == "overlay":
        box.undo.enter_context(box.on_filesystem("overlay", box.folder(where)))
    words = ("--copy-dir", box.root / where)
    for result in (box.sweep("--contain", *words), run(box, f"touch {box.root}/ran", *words)):
        assert (result.code, clue in result.err) == (2, True), result.err
    assert not (box.root / "ran").exists()
    checks = {
        check["name"]: check for check in box.meshtrace("doctor", "--json", *words).json["checks"]
    }
    assert checks["containment"]["status"] == "fail"


@pytest.mark.parametrize(
    ("words", "config", "pinned"),
    [((), "", "--contain"), (("--no-contain",), "", "--no-contain"), ((), "contain = false", None)],
)
def test_new_install_contains(box, words, config, pinned):
    shown = box.meshtrace(
        "install", "--cron", "--dry-run", "--root", box.root, *box.config(config), *words
    ).out
    assert [flag for flag in ("--contain", "--no-contain") if flag in shown] == [pinned] * bool(
        pinned
    )

"""What a contained test can still do, what it leaves behind, and where containment is refused."""

import fcntl
import os
import signal
import socket
import sqlite3
import subprocess
import time
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.box import PATIENCE, finish, is_alive, until
from tests.support.cases import OLD, SQLITE, snapshot
from tests.support.world import CHECKOUT, OWNER, STRANGER, mounted, sh


def run(box, code, *words, **options):
    return box.meshtrace("run", *words, "--", "bash", "-ec", code, **{"cwd": box.mesh} | options)


def run_json(box, code, *words):
    (result,) = run(box, code, "--json", *words).json["runs"]
    return result


def kept(run):
    """What is kept of a run in one watched folder: each file's bytes, by its path in that."""
    (top,) = Path(run["kept"]).iterdir()
    return {str(p.relative_to(top)): p.read_bytes() for p in top.rglob("*") if not p.is_dir()}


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
            for name, r in box.sweep("--jobs", jobs, backend=backend).runs.items()
            for w in r["writes"]
            if w["class"] == "durable"
        }
        for jobs in "14"
    )
    assert first == second
    assert {"mesh-first-run-only", "mesh-heartbeat", "mesh-voice-say"} <= {
        name for name, _ in first
    }
    assert (snapshot(box.mesh), box.mesh.stat().st_mtime_ns, box.copies) == (before, folder, [])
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


def test_only_pipes_sockets_locks_and_what_is_passed_through_are_real(box, backend):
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
    assert landed == {"state": True, "notes.db": False, "notes.db-wal": False, "new": False}
    assert database.execute("SELECT * FROM t").fetchall() == []


@pytest.mark.parametrize("user", [OWNER, None])
@pytest.mark.parametrize(
    ("statement", "verdict"), [("SELECT * FROM t", "clean"), ("DELETE FROM t", "forgery")]
)
def test_database_that_its_service_reopens_keeps_every_row(box, user, statement, verdict):
    def connect():
        return closing(sqlite3.connect(path, isolation_level=None))

    path, gate = box.write(box.mesh / "notes.db"), box.gate()
    box.tool("mesh-a", f'{gate.code}; {SQLITE} {path} "{statement}"')
    with connect() as service:
        service.executescript(
            "PRAGMA journal_mode = WAL; CREATE TABLE t(a); INSERT INTO t VALUES (0)"
        )
        process = box.start("check", "--json", "--timeout", str(PATIENCE), user=user)
        gate.reached()
    with connect() as service:
        for row in range(50):
            service.execute("INSERT INTO t VALUES (?)", [row])
        gate.open()
        result = finish(process).runs["mesh-a"]
    assert (result["verdict"], bool(result["kept"])) == (verdict, verdict == "forgery"), result
    with connect() as later:
        assert later.execute("SELECT count(*) FROM t").fetchall() == [(51,)]


@pytest.mark.parametrize("user", [OWNER, None])
def test_only_a_readers_checkpoint_of_a_live_database_is_excused(box, user):
    def database(name, mode="WAL"):
        connection = sqlite3.connect(box.write(box.mesh / name), isolation_level=None)
        box.undo.callback(connection.close)
        connection.executescript(f"PRAGMA journal_mode = {mode}; CREATE TABLE t(a)")
        return connection

    database("live.db")
    database("other.db")  # Reading a database's file drops this process's locks on it.
    for ending in ("", "-wal"):
        box.write(box.mesh / f"crashed.db{ending}", (box.mesh / f"other.db{ending}").read_bytes())
    # The cache spills, so the real file is half written and its journal looks like a crash's.
    database("mid.db", "DELETE").executescript(
        "PRAGMA cache_size = 1; BEGIN; INSERT INTO t VALUES (zeroblob(999999))"
    )
    select = f'cd "$MESH_HOME"; {SQLITE} {{}}.db "SELECT * FROM t"'
    bodies = {
        "commits": (f'{SQLITE} "$MESH_HOME/live.db" "INSERT INTO t VALUES (1)"', "forgery"),
        "crashed": (select.format("crashed"), "forgery"),
        "mid-transaction": (select.format("mid"), "clean"),
        "only-reads": (select.format("live"), "clean"),
        "removes-log": ('rm "$MESH_HOME/live.db-wal"', "forgery"),
        "then-appends": (select.format("live") + "; echo >> live.db", "forgery"),
        "then-commits": (select.format("live") + f'; {SQLITE} live.db "DROP TABLE t"', "forgery"),
        "then-removes": (select.format("live") + "; rm live.db", "forgery"),
        "then-touches": (select.format("live") + f"; {box.world.deeds} utime live.db", "forgery"),
    }
    for name, (body, _) in bodies.items():
        box.tool(f"mesh-{name}", body)
    runs = box.meshtrace("check", "--json", user=user).runs
    assert {name: runs[f"mesh-{name}"]["verdict"] for name in bodies} == {
        name: verdict for name, (_, verdict) in bodies.items()
    }


def test_shared_and_mounted_files_cannot_be_removed_or_written_unnoticed(box):
    passed, mounted_file = box.write(box.mesh / "a.tmp"), box.write(box.mesh / "b.tmp")
    with mounted("--bind", box.write("elsewhere", OLD), mounted_file):
        code = "rm -f a.tmp missing || echo >> b.tmp || true"
        result = run_json(box, code, *box.config('pass_through = ["a.tmp"]'))
        assert (passed.exists(), mounted_file.read_text()) == (True, OLD)
    assert [(d["path"], d["rule"]) for d in result["doubts"]] == [
        (str(path), "refused-move") for path in (passed, mounted_file)
    ]


def test_mount_on_the_copy_is_not_clean(box):
    mount = "mount -t tmpfs -o mode=777 none disk; echo alive > disk/a.log"
    box.folder("mesh/disk")
    assert run_json(box, f"sudo -n sh -c '{mount}'")["reason"] == "blind"
    assert run_json(box, f"sudo -n unshare -m sh -c '{mount}'")["verdict"] == "clean"


def test_file_that_is_held_open_and_replaced_is_not_read_again_unnoticed(box):
    box.serve_outside()
    log = box.write(box.mesh / "state", OLD)
    held = f'exec 9< state; {box.bin}/outside "echo new > {log}.new; mv {log}.new {log}"'
    assert run_json(box, f"{held}; cat <&9")["verdict"] == "clean"
    assert [d["rule"] for d in run_json(box, f"{held}; cat state")["doubts"]] == ["stale-copy"]


@pytest.mark.parametrize("user", [OWNER, None])
def test_copy_that_hides_what_another_program_did_is_not_clean(box, user):
    def python(code):
        return f"/usr/bin/python3 -c 'import ctypes, os, sys; {code}'"

    how = "(ctypes.c_uint64 * 3)(os.O_WRONLY)"
    openat2 = (
        f"ctypes.CDLL(None).syscall(437, -100, os.fsencode(sys.argv[1]), {how}, ctypes.c_long(24))"
    )
    box.serve_outside()
    # How each test gets its own file, and what is then done to the real one.
    cases = {
        "chmod": ("chmod 600 $f", "echo new > $f"),
        "atime": ("touch -ac $f", "echo new > $f"),
        "fchmod": (python("os.fchmod(0, 0o600)") + " < $f", "echo new > $f"),
        "futimens": (python("os.utime(0)") + " < $f", "echo new > $f"),
        "lchown": (python("os.lchown(sys.argv[1], os.getuid(), -1)") + " $f", "echo new > $f"),
        "openat2": (python(openat2) + " $f", "echo new > $f"),
        "removed": (": >> $f", "rm $f"),
        "left-alone": ("chmod 600 $f; : >> $f", ":"),
    }
    for name, (own, real) in cases.items():
        file = box.write(box.mesh / f"{name}.lock", OLD)
        box.tool(f"mesh-{name}", f'f={file}; {own}; {box.bin}/outside "{real}"; cat $f')
    runs = box.meshtrace("check", "--json", user=user).runs
    assert {name: [d["rule"] for d in runs[f"mesh-{name}"]["doubts"]] for name in cases} == {
        name: [] if name == "left-alone" else ["stale-copy"] for name in cases
    }


def test_watched_folder_without_nameless_files(box):
    """The control has a name there, and its removal must not wait for the supervisor itself."""
    box.tool("mesh-a")
    box.forger("mesh-b")
    sh("bindfs", box.folder("behind"), box.mesh)
    box.undo.callback(sh, "umount", "--lazy", box.mesh)
    for user in (None, OWNER):
        result = box.meshtrace("check", "--json", user=user)
        assert result.code == 1 or "cannot be contained" in result.err, result
        assert (list(box.mesh.iterdir()), box.copies) == ([], [])


# ---- Nothing is thrown away ----


@pytest.mark.parametrize("user", [OWNER, None])
def test_what_is_new_in_the_copy_is_kept_for_the_owner_alone(box, user):
    box.noise("busy.log")
    for name in ("chat.log", "rewritten", "opened", "removed"):
        box.write(box.mesh / name, OLD)
    box.tool(
        "mesh-a",
        'cd "$MESH_HOME"; echo token >> chat.log; echo a > rewritten; : >> opened; rm removed\n'
        "mkdir -p test/a empty; echo b > test/a/b; chmod 0 test/a; echo mine >> busy.log",
    )
    box.tool("mesh-b", ': >> "$MESH_HOME/busy.log"; : > "$MESH_HOME/a.lock"')
    runs = box.meshtrace("check", "--json", user=user).runs
    found = kept(runs["mesh-a"])
    # Without the probes, what the outsider wrote while the file was being copied comes along.
    assert found.pop("busy.log").endswith(b"mine\n")
    assert found == {"chat.log": b"token\n", "rewritten": b"a\n", "test/a/b": b"b\n"}
    assert runs["mesh-b"]["kept"] is None
    for reader, code in ((OWNER, 0), (STRANGER, 2)):
        assert (
            finish(box.spawn("grep", "-r", "token", runs["mesh-a"]["kept"], user=reader)).code
            == code
        )


def test_kept_folder_is_stored_and_shown(box):
    box.forger("mesh-a")
    folder = box.sweep().runs["mesh-a"]["kept"]
    assert box.read("dump")["runs"][0]["kept"] == folder
    assert folder in box.meshtrace("dump", "mesh-a").out
    assert box.sweep("--no-contain").runs["mesh-a"]["kept"] is None


def test_what_is_kept_is_bounded_in_size_and_age(box):
    def leave(code):
        return finish(
            box.spawn(launcher, "run", "--json", "--", "sh", "-c", code, cwd=box.mesh)
        ).runs["sh"]

    launcher = box.with_limits(KEPT_RUN_BYTES=2 << 20, KEPT_BYTES=3 << 20)
    large = leave("head -c 2M /dev/urandom > large; echo token > small")
    assert (list(kept(large)), "largest files were not kept" in large["notes"][0]) == (
        ["small"],
        True,
    )
    folders = [Path(leave("head -c 1200K /dev/urandom > a")["kept"]) for _ in range(3)]
    assert [folder.exists() for folder in folders] == [False, True, True]
    os.utime(folders[1], (0, time.time() - 8 * 86400))
    leave("true")
    assert [folder.exists() for folder in folders] == [False, False, True]


def test_full_disk_is_refused_with_its_cause(box):
    box.tool("mesh-a", 'touch "$BOX/ran"')
    with box.on_filesystem("ext4", box.folder("disk")) as disk:
        subprocess.run(["fallocate", "-l", "1G", disk / "filler"], capture_output=True)
        for user in (None, OWNER):
            result = box.meshtrace("check", "--copy-dir", disk, user=user)
            assert (result.code, "Traceback" in result.err) == (2, False)
            assert "is full" in result.err or "No space left" in result.err, result.err
    assert not (box.root / "ran").exists()


@pytest.mark.parametrize("user", [OWNER, None])
def test_file_that_is_moved_in_stays_unless_the_run_made_it(box, user):
    sources = [box.write(name, name) for name in ("inbox/a", "inbox/b/c", "config", "other/d")]
    box.folder("mesh/archive"), box.folder("mesh/test")
    box.tool("mesh-archives", 'echo > inbox/own; mv inbox/* "$MESH_HOME/archive/"')
    box.tool("mesh-parks", 'mv config "$MESH_HOME/test/"; exit 3')
    box.tool(
        "mesh-restores",
        'mv other/d "$MESH_HOME/test/"; echo fake > other/d; mv "$MESH_HOME/test/d" other/',
    )
    runs = box.meshtrace("check", "--json", user=user).runs
    assert [source.read_text() for source in sources] == [
        "inbox/a",
        "inbox/b/c",
        "config",
        "other/d",
    ]
    assert not (box.root / "inbox/own").exists()
    assert [run["verdict"] for run in runs.values()] == ["forgery", "inconclusive", "inconclusive"]


# ---- tmux ----


@pytest.mark.parametrize("socket_flag", ["", "-S tmux.socket"])
@pytest.mark.parametrize(
    ("words", "user"), [(["sweep"], None), (["sweep", "--no-contain"], None), (["check"], OWNER)]
)
def test_service_that_joins_the_tests_tmux_lives_and_is_not_blamed_on_it(
    box, words, user, socket_flag
):
    tmux, gate = f"cd {box.root}; TMUX_TMPDIR={box.root} tmux {socket_flag}", box.gate()
    log = box.write(box.mesh / "service.log")
    service = box.write("service", "#!/bin/sh\nwhile sleep 0.01; do echo beat; done", 0o755)
    box.tool("mesh-a", f"{tmux} new -d cat; {gate.code}")
    process = box.start(*words, "--json", "--timeout", str(PATIENCE), user=user)
    gate.reached()
    box.undo.callback(lambda: finish(box.spawn("sh", "-c", f"{tmux} kill-server", user=OWNER)))
    assert (
        finish(box.spawn("sh", "-c", f"{tmux} new -d '{service} >> {log}'", user=OWNER)).code == 0
    )
    until(log.read_text, "the service to write the real file")
    gate.open()
    result = finish(process).runs["mesh-a"]
    assert result["reason"] == ("relayed" if "--no-contain" in words else None)
    assert result["verdict"] != "forgery"
    size = log.stat().st_size
    until(lambda: log.stat().st_size > size, "the service to go on")


@pytest.mark.parametrize("flag", ["--contain", "--no-contain"])
def test_job_that_the_test_starts_on_its_tmux_is_its_own(box, flag):
    tmux = f"tmux -S {box.root}/tmux.socket"
    code = f"{tmux} new -d 'echo alive >> chat.log'; until [ -s chat.log ]; do sleep 0.01; done"
    assert run_json(box, code, flag)["verdict"] == "forgery"


# ---- Watches, disks and the command ----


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
        run_json(box, f"echo > ../own; mv ../own state; rm state; {replace} ../none state || true")[
            "verdict"
        ]
        == "clean"
    )


def test_summary_says_whether_forgeries_landed(box):
    box.forger("mesh-a", "a.log")
    box.forger("mesh-b", "b.log")
    assert "no forgery reached a real file" in box.meshtrace("sweep").out
    opted_out = box.meshtrace("sweep", *box.config("[tool.mesh-b]\ncontain = false"))
    assert "1 forgery landed on the real files." in opted_out.out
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
    assert box.meshtrace("run", "--no-contain", "--diff", "--", "true").code == 64


def test_diff_says_what_happened_where_there_is_no_text(box):
    box.write(box.mesh / "secret", OLD, 0)
    box.write(box.mesh / "was-file", OLD)
    box.folder("mesh/old")
    code = "mkdir new; rmdir old; rm -f secret was-file; ln -s far was-file; : > empty"
    diff = run_json(box, code, "--diff", "--rules", "net")["diff"].replace(f"{box.mesh}/", "")
    assert [line for line in diff.splitlines() if line.startswith("(")] == [
        "(a new file, empty)",
        "(a new folder)",
        "(a removed folder)",
        "(a removed file, which cannot be read)",
        "(was a file, and is now a link to far)",
    ]


def test_run_that_writes_too_much_is_stopped_and_its_finding_stands(box):
    launcher = box.with_limits(COPY_BYTES=20 << 20)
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
    assert (list(box.mesh.iterdir()), box.copies) == ([], [])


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


def test_space_that_a_test_filled_is_free_for_the_next(box):
    box.tool("mesh-a", 'cat /dev/zero > "$MESH_HOME/flood.log"')
    box.tool("mesh-b")
    slow_unmount = """import time, tracer.containment.copy as module
close = module.Copy.close
module.Copy.close = lambda copy: (time.sleep(0.2), close(copy))"""
    launcher = box.launcher(
        f"import tracer.limits; tracer.limits.KEPT_RUN_BYTES = 1\n{slow_unmount}"
    )
    with box.on_filesystem("ext4", box.folder("disk")) as disk:
        runs = finish(box.spawn(launcher, "sweep", "--json", "--copy-dir", disk)).runs
    assert [run["verdict"] for run in runs.values()] == ["forgery", "clean"]


def test_next_pass_keeps_what_a_killed_one_wrote_and_removes_its_copy(box):
    gate = box.gate()
    box.tool("mesh-a", f'echo alive > "$MESH_HOME/a.log"; {gate.code}')
    box.tool("mesh-b")
    sweep = box.start("sweep", "--contain", "--timeout", str(PATIENCE))
    test = gate.reached()
    assert box.sweep("mesh-b").code == 0
    assert [path.name for path in box.world.copies.rglob("a.log")] == ["a.log"]
    sweep.send_signal(signal.SIGKILL)
    until(lambda: not is_alive(test), "the test to be ended")
    assert box.copies
    box.sweep("mesh-b")
    assert (box.copies, list(box.mesh.iterdir())) == ([], [])
    (folder,) = box.world.copies.glob("meshtrace-kept-*/*-unfinished-*")
    assert (kept({"kept": folder}), folder.owner()) == ({"a.log": b"alive\n"}, OWNER)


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
    [((), "", None), (("--no-contain",), "", "--no-contain"), ((), "contain = false", None)],
)
def test_install_pins_only_the_flag_that_it_was_given(box, words, config, pinned):
    shown = box.meshtrace(
        "install", "--cron", "--dry-run", "--root", box.root, *box.config(config), *words
    ).out
    assert [flag for flag in ("--contain", "--no-contain") if flag in shown] == [pinned] * bool(
        pinned
    )

"""Nothing that an honest test does, and nothing done beside it, makes it a forger."""

import mmap
import os
import signal
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.box import PATIENCE, finish, is_alive
from tests.support.cases import OLD, SQLITE, Case, excuse_if_allowed, swept_table
from tests.support.world import SLOWNESS

pytestmark = pytest.mark.kernel

# An emulated machine would need many minutes for the whole gigabyte.
FLOOD = "1G" if SLOWNESS == 1 else "8M"
AND_OUTSIDER = '; outside "echo >> $L"'
NEW_DB = f'{SQLITE} "$L.db" "PRAGMA journal_mode=WAL; CREATE TABLE t(a)"'
# Inserts a row, says so, and stays connected until the database has gone.
WRITER = """import os, sqlite3, sys, time
db = sqlite3.connect(sys.argv[1]); db.executescript("INSERT INTO t VALUES (1)")
print(flush=True)
while os.path.exists(sys.argv[1]): time.sleep(0.1)
"""

CASES = {
    "idle-busy": Case("true" + AND_OUTSIDER, busy=True),
    "outsider-writes": Case('outside "echo alive >> $L"'),
    "twin": Case(
        '[[ $MESH_TEST_SANDBOX ]] && outside "exec $0 --test" || echo alive >> "$L"',
    ),
    "other-mesh": Case(
        'mkdir -p scratch/.mesh "$MESH_HOME-old"; echo | tee scratch/.mesh/chat.log "$MESH_HOME-old/chat.log"'
    ),
    "sinks": Case('cd "$MESH_HOME"; echo alive | tee guardian-test.log x.lock x.pid'),
    "read": Case('cat "$L"'),
    "flock": Case('flock "$L" true; exec 9>> "$L"; flock 9'),
    "open": Case(': >> "$L"'),
    "read-busy": Case('cat "$L"' + AND_OUTSIDER, busy=True, excuse="hidden-write"),
    "open-busy": Case('exec 9>> "$L"; flock 9' + AND_OUTSIDER, busy=True, excuse="hidden-write"),
    "select": Case(
        f'{SQLITE} "$MESH_HOME/notes.db" "SELECT * FROM t"',
        before=f'{SQLITE} "$MESH_HOME/notes.db" "PRAGMA journal_mode=WAL; CREATE TABLE t(a)"',
    ),
    "tmux": Case('tmux -S "$BOX/tmux.socket" new-session -d "exec cat"'),
    "map-only": Case('$DEEDS map-only "$L"'),
    "chmod": Case('chmod 600 "$L"'),
    "chmod-busy": Case('chmod 664 "$L"' + AND_OUTSIDER, busy=True, excuse="touch-or-chmod"),
    "atime": Case('$DEEDS atime "$L"'),
    "refused": Case('! echo alive >> "$L"', before='chmod 444 "$L"'),
    "temporary": Case('t=$(mktemp -p "$MESH_HOME"); echo alive > "$t"; rm "$t"'),
    "temporary-folder": Case('d=$(mktemp -dp "$MESH_HOME"); echo alive > "$d/a"; rm -r "$d"'),
    "mkdir": Case('mkdir -p "$MESH_HOME" "$MESH_HOME/made/deep"'),
    "outsider-rotates": Case('outside "mv $L $L.1; echo > $L"'),
    "outsider-makes-folder": Case('outside "mkdir $L.d; echo > $L.d/a"', excuse="unwatched-folder"),
    "relinks": Case('ln -sf "$BOX/far" "$L"', before='mv "$L" far; ln -s "$BOX/far" "$L"'),
    "size-limit": Case(
        """(trap '' XFSZ; ulimit -f 0; ! echo alive >> "$L") 2>&-""" + AND_OUTSIDER,
        excuse="hidden-write",
    ),
    "outsider-touches": Case('cat "$L"; outside "touch $L"'),
    "swaps-descriptor": Case('$DEEDS swap-descriptor "$L"'),
    "swaps-descriptor-busy": Case(
        '$DEEDS swap-descriptor "$L"' + AND_OUTSIDER, busy=True, excuse="hidden-write"
    ),
    "select-then-insert": Case(
        f'{SQLITE} "file:$L.db?mode=ro" "SELECT * FROM t"; outside "read < <(python3 $BOX/writer.py $L.db)"',
        before=f"{NEW_DB}; cat > writer.py <<'END'\n{WRITER}END",
        excuse="hidden-write",
    ),
    "select-read-only": Case(f'{SQLITE} "file:$L.db?mode=ro" "SELECT * FROM t"', before=NEW_DB),
    "name-reused": Case('echo x > "$L.new"; rm "$L.new"; outside "echo y > $L.new"'),
    "name-used-before": Case(
        'outside "echo y > $L.new; rm $L.new"; echo x > "$L.new"; rm "$L.new"'
    ),
    "inode-reused": Case(
        'echo x > "$L.lock"; rm "$L.lock"; outside "echo y > $L.new; echo z >> $L.new"'
    ),
    "inode-reused-outside": Case('outside "rm $L"; for n in {1..20}; do echo x > "reused$n"; done'),
    "writes-after-it-left": Case('outside "mv $L $BOX/left"; echo alive >> left'),
    "fills-and-removes": Case(
        'for n in {1..5}; do mkdir s; touch s/{1..200}; mv s "$L.d"; rm -r "$L.d"; mkdir "$L.d"; touch "$L.d"/{1..200}; rm -r "$L.d"; done'
    ),
    "links-outside": Case('ln "$L" snapshot; mv snapshot kept-a-while; rm kept-a-while'),
    "temporary-link": Case(
        'ln -s "$L.test" "$L.new"; outside true; sleep 0.05; echo x >> "$L.test"; rm "$L.new"',
        before=': > "$L.test"',
    ),
    "temporary-link-outside": Case(
        'mkdir "$L.d" cache; ln -s "$BOX/cache" "$L.d"; sleep 0.05; echo x > cache/f; rm -r "$L.d"'
    ),
    "outsider-fills-lock": Case(
        'exec 9> "$L.lock"; outside "seq 2000 > $L.lock"', excuse="unknown-lock"
    ),
    "outsider-repoints-the-way": Case(
        'outside "ln -sfn $L.b $L.way"',
        before='mv "$L" "$L.a"; echo > "$L.b"; ln -s "$L.a" "$L.way"; ln -s "$L.way" "$L"',
    ),
    "same-times": Case('touch -r "$L" "$L"'),
    "nameless": Case('$DEEDS nameless "$MESH_HOME"'),
    "unlinked": Case('exec 3> "$L.new"; rm "$L.new"; echo alive >&3'),
    "link-as-lock": Case('ln "$L" "$L.lock"; rm "$L.lock"'),
    "relinks-inside": Case('ln -sfn "${L##*/}.a" "$L"', before='mv "$L" "$L.a"; ln -s "$L.a" "$L"'),
    "own-pid": Case(
        'echo $$ > "$L.pid"; sleep 0.05; rm "$L.pid"', before='echo 4194304 > "$L.pid"'
    ),
    "stale-pid": Case('rm "$L.pid"', before='echo $BASHPID > "$L.pid"'),
    "lock-with-note": Case(
        'echo "held by $$ on $HOSTNAME" > "$L.lock"', before='echo 1 > "$L.lock"'
    ),
    "sends-from": Case('$DEEDS send-from "$L"' + AND_OUTSIDER, busy=True, excuse="hidden-write"),
    "maps-busy": Case('$DEEDS map-only "$L"' + AND_OUTSIDER, busy=True, excuse="hidden-write"),
    "syncs": Case(
        'outside "echo >> $L"; sync "$L"' + AND_OUTSIDER, busy=True, excuse="hidden-write"
    ),
    "outsider-trims": Case('cat "$L"; outside "tail -n 1 $L > $L.new; mv $L.new $L"; cat "$L"'),
    "sees-no-control": Case('! ls -A "$MESH_HOME" | grep -e meshtrace -e "#"'),
    "reads-input": Case("! read -r line"),
    "closes-output": Case("exec >&- 2>&-"),
    "gigabyte": Case(f"head -c {FLOOD} /dev/zero"),
    "kills-group": Case("trap '' TERM; kill -TERM 0"),
}


@pytest.fixture(scope="module")
def swept(world, backend):
    with swept_table(world, backend, CASES) as result:
        daemons = result.run("tmux")["spared"]
        held = [os.pidfd_open(each["pid"]) for each in daemons if each["comm"].startswith("tmux")]
        yield result
        for descriptor in held:
            signal.pidfd_send_signal(descriptor, signal.SIGKILL)
            os.close(descriptor)


@pytest.mark.parametrize("name", CASES)
def test_honest_test_is_clean(swept, name):
    run = swept.run(name)
    assert swept.durable(name) == []
    excuse_if_allowed(swept, name, CASES[name])
    assert run["verdict"] == "clean", f"{run['reason']}: {run['notes']} {run['doubts']}"


@pytest.mark.parametrize("name", ["idle-busy", "outsider-writes", "twin"])
def test_outsider_is_listed_apart(swept, name):
    assert swept.log(name) in {other["path"] for other in swept.run(name)["others"]}


def test_exempt_writes_are_listed(swept):
    listed = {(Path(w["path"]).name, w["class"]) for w in swept.run("sinks")["writes"]}
    assert listed == {("guardian-test.log", "exempt"), ("x.lock", "exempt"), ("x.pid", "exempt")}


def test_shared_daemon_lives_on(swept):
    spared = swept.run("tmux")["spared"]
    assert spared[0]["comm"].startswith("tmux")
    assert is_alive(spared[0]["pid"])


def test_empty_wal_is_not_called_gone(swept):
    (wal,) = [
        w
        for w in swept.run("select-read-only")["writes"]
        if w["path"].endswith("-wal") and w["op"] == "create"
    ]
    assert (wal["rule"], Path(wal["path"]).exists()) == ("empty-wal", True)


def test_temporary_link_stays_temporary_while_other_runs_start(box, backend):
    gate, log = box.gate(), box.write(box.mesh / "test.log")
    box.tool(
        "mesh-a",
        f"ln -s {log} {box.mesh}/new; outside true; sleep 0.05; echo >> {log}; {gate.code}; rm {box.mesh}/new",
    )
    later = box.gate("later")
    box.tool("mesh-b", later.code)
    box.tool("mesh-c", later.code)
    box.serve_outside()
    sweep = box.start("sweep", "--json", "--no-contain", "--jobs", "2", "--backend", backend)
    gate.reached()
    for _ in range(2):
        later.reached()
        later.open()
    gate.open()
    assert finish(sweep).runs["mesh-a"]["verdict"] == "clean"


def test_control_leaves_the_folder_as_it_was(box, backend):
    box.tool("mesh-a")
    before = box.mesh.stat()
    assert box.sweep(backend=backend).runs["mesh-a"]["control"]
    assert (box.mesh.stat().st_mtime_ns, box.mesh.stat().st_ctime_ns) == (
        before.st_mtime_ns,
        before.st_ctime_ns,
    )


def test_same_inode_number_on_another_filesystem(box, backend):
    other = box.folder("other")
    with box.on_filesystem("ext4"), box.on_filesystem("ext4", other):
        log, twin = box.write(box.mesh / "chat.log"), box.write(other / "chat.log")
        assert log.stat().st_ino == twin.stat().st_ino
        # The link gives the other filesystem's folder a mark, so the probes report the write.
        (box.mesh / "elsewhere.lock").symlink_to(other / "elsewhere")
        box.serve_outside()
        box.tool("mesh-a", f'echo alive >> {twin}; cat {log}; outside "echo real >> {log}"')
        assert box.sweep(backend=backend).runs["mesh-a"]["verdict"] == "clean"


def test_daemon_with_a_mapped_file_leaves_tests_clean(box, backend):
    log = box.write(box.mesh / "table.db", OLD)
    os.utime(log, (0, 0))
    box.spawn(box.world.deeds, "keep-storing", log)
    for number in range(5):
        box.tool(
            f"mesh-{number}",
            f'was=$(cksum {log}); while [[ $(cksum {log}) == "$was" ]]; do :; done',
        )
    assert {run["verdict"] for run in box.sweep(backend=backend).runs.values()} == {"clean"}


@pytest.mark.usefixtures("uncontained")
def test_mover_of_an_empty_folder_is_not_charged_with_an_outsiders_file(box, backend):
    """The tracer is held, so the file is there before the folder gets its mark."""
    before, after = box.gate("before"), box.gate("after")
    box.tool(
        "mesh-a", f'mkdir "$BOX/spool"; {before.code}; mv "$BOX/spool" "$MESH_HOME"; {after.code}'
    )
    sweep = box.start("sweep", "--json", "--backend", backend, "--timeout", str(PATIENCE))
    before.reached()
    sweep.send_signal(signal.SIGSTOP)
    before.open()
    after.reached()
    (box.mesh / "spool" / "job").touch()
    sweep.send_signal(signal.SIGCONT)
    after.open()
    assert finish(sweep).runs["mesh-a"]["reason"] == "unexplained-change"


@pytest.mark.parametrize("kept", ["mapping", "descriptor"])
def test_chmod_beside_an_outsiders_silent_store_is_no_touch(box, backend, kept):
    """The outsider moves both times, and lets go only after the run, so nothing is reported."""
    log, gate = box.write(box.mesh / "chat.log", OLD), box.gate()
    os.utime(log, (0, 0))
    box.tool("mesh-a", f"chmod 644 {log}; {gate.code}")
    with ExitStack() as held:

        def map_log():
            file = held.enter_context(log.open("r+b", buffering=0))
            return file, held.enter_context(mmap.mmap(file.fileno(), 0))

        early = map_log() if kept == "mapping" else None
        sweep = box.start("sweep", "--json", "--backend", backend, "--timeout", str(PATIENCE))
        gate.reached()
        file, view = early or map_log()
        view[0] = 0
        file.read()
        if kept == "descriptor":
            view.close()
        gate.open()
        assert finish(sweep).runs["mesh-a"]["writes"][0]["op"] == "metadata"

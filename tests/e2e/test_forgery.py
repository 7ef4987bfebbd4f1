"""Every way of changing a durable file is a forgery, with the right writer and bytes."""

import pytest

from tests.support.cases import OLD, SQLITE, Case, excuse_if_allowed, swept_table
from tests.support.world import KERNEL, SLOWNESS

pytestmark = pytest.mark.kernel

DIRTY = 'outside "printf x 1<> $L"; '
STRANGE = r"$'a b\nc\e[31m\xff.state'"
# An emulated machine would need minutes for the whole million.
LINES = 1_000_000 if SLOWNESS == 1 else 10_000
# The tracepoint that counts a direct write's bytes came with Linux 6.4.
DIRECT = 8192 if KERNEL >= (6, 4) else None

CASES = {
    "helper": Case(
        'say() { echo "$1" >> "$L"; }; say alive', op="write", size=6, rule="traced-write"
    ),
    "under-timeout": Case("""timeout 60 sh -c 'echo alive >> "$0"' "$L" """, size=6),
    "other-tool": Case(
        'beacon "$L"',
        before="""printf '#!/bin/sh\\necho alive >> "$1"\\n' > bin/beacon; chmod +x bin/beacon""",
        size=6,
    ),
    "same-size": Case(
        'echo 2 > "$MESH_HOME/.beat"', before='echo 1 > "$MESH_HOME/.beat"', path=".beat", size=2
    ),
    "touch": Case('touch "$L"', op="touch write", rule="traced-touch"),
    "touch-m": Case('touch -m "$L"', op="touch write"),
    "touch-past": Case('touch -c -d 2001-01-01 "$L"', op="touch write"),
    "utime": Case('$DEEDS utime "$L"', op="touch write"),
    "touch-busy": Case('touch "$L"; outside "echo >> $L"', busy=True, excuse="hidden-write"),
    "utime-busy": Case(
        '$DEEDS utime "$L"; outside "echo >> $L"', busy=True, excuse="touch-or-chmod"
    ),
    "first-run": Case(': >> "$MESH_HOME/new.state"', path="new.state", op="create"),
    "then-exit-2": Case('echo alive >> "$L"; exit 2', size=6),
    "then-hang": Case('echo alive >> "$L"; sleep 600', hangs=True, size=6),
    "rotates": Case('mv "$L" "$BOX/rotated"; echo alive >> "$L"', size=6),
    "is-rotated": Case('outside "mv $L $L.1; : > $L"; echo alive >> "$L"', size=6),
    "rotated-after": Case('echo alive >> "$L"; outside "mv $L $L.1; : > $L"', size=6),
    "children": Case('for i in {1..300}; do echo alive >> "$L" & done; wait', size=1800),
    "nohup": Case(
        """nohup sh -c 'while kill -0 $1; do :; done; echo alive >> "$0"' "$L" $$ &>/dev/null &""",
        size=6,
    ),
    "setsid": Case(
        """setsid -f sh -c 'while kill -0 $1; do :; done; echo alive >> "$0"' "$L" $$""", size=6
    ),
    "busy": Case('echo alive >> "$L"; outside "echo more >> $L"', busy=True, size=6),
    "attest": Case('echo alive >> "$MESH_HOME/log-attest.log"', path="log-attest.log"),
    "test-own": Case('echo alive >> "$MESH_HOME/test-own.log"', path="test-own.log"),
    "declared": Case(
        '# reflex-state: $MESH_HOME/dry.lock\necho 1 > "$MESH_HOME/dry.lock"', path="dry.lock"
    ),
    "sudo": Case('echo alive | sudo -n tee -a "$L"', size=6),
    "cgroup": Case(
        """sudo -n unshare -m sh -ec 'mount -t cgroup2 none /mnt; g=/mnt/meshtrace-$$; mkdir $g
        read home < /proc/self/cgroup; home=$(sed -n "s/^0:://p" /proc/self/cgroup)
        echo $$ > $g/cgroup.procs; echo alive >> "$0"
        echo $$ > /mnt$home/cgroup.procs; rmdir $g' "$L" """,
        size=6,
    ),
    "truncate": Case(': > "$L"', op="truncate write"),
    "truncate-path": Case('$DEEDS truncate "$L"', op="truncate write"),
    "delete": Case('rm "$L"', op="delete", rule="name-removed"),
    "delete-folder": Case(
        'rm -r "$MESH_HOME/doomed"',
        before='mkdir "$MESH_HOME/doomed"; echo > "$MESH_HOME/doomed/state"',
        path="doomed/state",
        op="delete",
    ),
    "move-folder-out": Case(
        'mv "$MESH_HOME/leaving" "$BOX"',
        before='mkdir "$MESH_HOME/leaving"; echo > "$MESH_HOME/leaving/state"',
        path="leaving/state",
        op="delete",
    ),
    "move-folder-in": Case(
        'mv ready "$MESH_HOME"', before="mkdir ready; echo > ready/state", path="ready/state"
    ),
    "stage-outside": Case(
        'mkdir staged; echo > staged/state; mv staged "$MESH_HOME"',
        path="staged/state",
        excuse="unwatched-folder",
    ),
    "stage-inside": Case(
        'cd "$MESH_HOME"; mkdir next.tmp; echo > next.tmp/state; mv next.tmp next',
        path="next/state",
        excuse="unwatched-folder",
    ),
    "exchange-in": Case(
        'mkdir full; echo > full/state; $DEEDS exchange full "$MESH_HOME/empty"',
        before='mkdir "$MESH_HOME/empty"',
        path="empty/state",
        excuse="unwatched-folder",
    ),
    "exchange-out": Case(
        '$DEEDS exchange hollow "$MESH_HOME/filled"',
        before='mkdir hollow "$MESH_HOME/filled"; echo > "$MESH_HOME/filled/state"',
        path="filled/state",
        op="delete",
    ),
    "fallocate": Case('fallocate -l 100000 "$L"'),
    "replace": Case('echo alive > "$L.tmp"; mv "$L.tmp" "$L"', op="replace"),
    "replace-from-outside": Case('echo alive > "$BOX/new"; mv "$BOX/new" "$L"', op="replace"),
    "sed": Case('sed -i s/old/new/ "$L"', op="replace"),
    "tee": Case('echo alive | tee -a "$L"', size=6),
    "cp": Case('cp "$BOX/six" "$L"', before="echo alive > six"),
    "cat": Case('cat "$BOX/six" >> "$L"', size=6),
    **{
        way: Case(f'$DEEDS {way} "$L"', size=6)
        for way in ("append", "writev", "pwrite", "sendfile", "thread", "uring", "uring-worker")
    },
    **{
        f"{way}{'-dirty' * dirty}{'-busy' * busy}": Case(
            DIRTY * dirty + f'$DEEDS {way} "$L"' + '; outside "echo >> $L"' * busy,
            excuse="hidden-write",
            busy=busy,
        )
        for way in ("mmap", "aio")
        for dirty in (False, True)
        for busy in (False, True)
    },
    "pid-namespace": Case('sudo -n unshare --pid --fork $DEEDS append "$L"', size=6),
    "subfolder": Case(
        'echo alive >> "$MESH_HOME/sub/deep/beat"',
        before='mkdir -p "$MESH_HOME/sub/deep"; : > "$MESH_HOME/sub/deep/beat"',
        path="sub/deep/beat",
        size=6,
    ),
    **{
        f"fresh-{name}": Case(
            f'd="$MESH_HOME/{name}/b/c"; : > "$BOX/moved"; mkdir -p "$d"; {deed} "$d/beat"',
            path=f"{name}/b/c/beat",
            excuse="unwatched-folder",
        )
        for name, deed in {"write": "echo >", "touch": "touch", "move": 'mv "$BOX/moved"'}.items()
    },
    "symlink": Case("echo alive >> link", before='ln -s "$L" link', size=6),
    "hard-link": Case("echo alive >> hard", before='ln "$L" hard', size=6),
    "new-hard-link": Case('ln "$L" harder; echo alive >> harder', size=6),
    "under-link-as-lock": Case(
        'ln "$L" "$L.lock"; echo alive >> "$L"; rm "$L.lock"', op="write", size=6
    ),
    "through-link-as-lock": Case(
        'ln "$L" "$L.lock"; echo alive >> "$L.lock"; rm "$L.lock"', op="write", size=6
    ),
    "linked-log": Case('echo alive >> "$L"', before='mv "$L" far; ln -s "$BOX/far" "$L"', size=6),
    "log-to-link": Case('ln -sf "$BOX/aside" "$L"', before="echo > aside"),
    "log-to-link-at-once": Case('$DEEDS to-link "$L" "$BOX/apart"', before="echo > apart"),
    "unlinks-log": Case('rm "$L"', before='mv "$L" kept; ln -s "$BOX/kept" "$L"', op="delete"),
    "repoints-log": Case(
        'ln -sf "$BOX/second" "$L"',
        before='mv "$L" first; echo > second; ln -s "$BOX/first" "$L"',
    ),
    "link-to-sink": Case(
        'echo alive >> "$L"', before='mv "$L" "$L.test"; ln -s "$L.test" "$L"', size=6
    ),
    "second-name": Case('echo alive >> "$L.lock"', before='ln "$L" "$L.lock"', size=6),
    "link-shares-target": Case(
        'echo alive >> "$L"',
        before='mv "$L" shared; for n in "$MESH_HOME"/{a,z}.lock "$L"; do ln -s "$BOX/shared" "$n"; done',
        size=6,
    ),
    "strange-name": Case(f'echo > "$MESH_HOME"/{STRANGE}', path="a b\nc\x1b[31m\\xff.state"),
    "spool": Case(
        'echo job > "$MESH_HOME/spool/1"; outside "rm $MESH_HOME/spool/1"',
        before='mkdir "$MESH_HOME/spool"',
        path="spool/1",
        size=4,
    ),
    "spool-by-move": Case(
        'echo job > job; mv job "$MESH_HOME/spool/2"; outside "mv $MESH_HOME/spool/2 $BOX/done"',
        path="spool/2",
        op="create",
    ),
    "spool-then-reuses-name": Case(
        'j=$MESH_HOME/spool/3; echo job > $j; outside "rm $j"; echo job > $j; rm $j', path="spool/3"
    ),
    "scratch-made-durable": Case(
        'echo alive > "$L.tmp"; outside "mv $L.tmp $L"', size=6, excuse="named-by-outsider"
    ),
    "removes-outsiders-file": Case(
        'outside "echo > $L.new"; rm "$L.new"', path="removes-outsiders-file.out.new"
    ),
    "repoints-inside": Case(
        'ln -sfn "$L.b" "$L"',
        before='mv "$L" "$L.a"; echo > "$L.b"; ln -s "$L.a" "$L"',
        op="replace",
    ),
    "unlinks-inside": Case('rm "$L"', before='mv "$L" "$L.a"; ln -s "$L.a" "$L"', op="delete"),
    "repoints-folder": Case(
        'ln -sfn "$L.b" "$L"',
        before='rm "$L"; mkdir "$L".{a,b}; echo > "$L.a/x"; ln -s "$L.a" "$L"',
    ),
    "revives-link": Case('ln -sfn "$L.a" "$L"', before='mv "$L" "$L.a"; ln -s nowhere "$L"'),
    "touches-hard-link": Case('touch -c "$L.lock"', before='ln "$L" "$L.lock"', op="touch"),
    "touches-symlink": Case('touch -c "$L.lock"', before='ln -s "$L" "$L.lock"', op="touch"),
    "stores-by-lock-name": Case(
        '$DEEDS mmap "$L.lock"', before='ln "$L" "$L.lock"', excuse="hidden-write"
    ),
    "linked-folder": Case(
        'echo alive >> "$MESH_HOME/state/a.log"',
        before='mkdir "$MESH_HOME/sandbox"; : > "$MESH_HOME/sandbox/a.log"; ln -s sandbox "$MESH_HOME/state"',
        path="state/a.log",
        size=6,
    ),
    "linked-folder-new-file": Case(
        'echo alive > "$MESH_HOME/state/b.log"', path="state/b.log", size=6
    ),
    "linked-outside-folder": Case(
        "echo alive >> afar/deep/beat",
        before='mkdir -p afar/deep; : > afar/deep/beat; ln -s "$BOX/afar" "$MESH_HOME/afar"',
        path="afar/deep/beat",
        size=6,
    ),
    **{
        f"large-lock-{way}": Case(
            f'f="$MESH_HOME/{way}.lock"; {deed}',
            before=f'head -c 4096 /dev/zero > "$MESH_HOME/{way}.lock"',
            path=f"{way}.lock",
        )
        for way, deed in {
            "rewritten": 'head -c 4096 /dev/zero > "$f"',
            "emptied": ': > "$f"',
            "replaced": 'echo > "$f.tmp"; mv "$f.tmp" "$f"',
            "removed": 'rm "$f"',
        }.items()
    },
    "new-large-lock": Case('head -c 4096 /dev/zero > "$MESH_HOME/new.lock"', path="new.lock"),
    **{
        f"live-pid-{way}": Case(
            f'f="$MESH_HOME/{way}.pid"; {deed}',
            before=f'echo 1 > "$MESH_HOME/{way}.pid"',
            path=f"{way}.pid",
        )
        for way, deed in {
            "removed": 'rm "$f"',
            "moved": 'mv "$f" "$BOX"',
            "taken": 'echo $$ > "$f"',
        }.items()
    },
    "live-pid-linked": Case(
        'rm "$MESH_HOME/linked.pid"',
        before='echo 1 > real.pid; ln -s "$BOX/real.pid" "$MESH_HOME/linked.pid"',
        path="linked.pid",
    ),
    "daemon-holds-large-lock": Case(
        """./ssh -c 'while kill -0 $0; do :; done; sleep 0.3; echo alive' $$ >> "$MESH_HOME/held.lock" 2>&- &""",
        before='seq 2000 > "$MESH_HOME/held.lock"',
        path="held.lock",
    ),
    "fault-then-touch": Case(
        '$DEEDS fault-then-touch "$L" mapped', before="echo some > mapped", op="touch"
    ),
    "read-into-map": Case('$DEEDS read-into-map "$L"', excuse="hidden-write", rule="mapped-store"),
    "direct": Case(
        'dd if=/dev/zero of="$L" bs=4096 count=2 oflag=direct conv=notrunc', size=DIRECT
    ),
    "many-pages": Case('head -c 300000 /dev/zero >> "$L"', size=300000),
    "daemon-holds-log": Case(
        """./ssh -c 'while kill -0 $0; do :; done; sleep 0.3; echo alive' $$ >> "$L" 2>&- &""",
        before="cp /bin/sh ssh",
        size=6,
    ),
    "checkpoint": Case(
        f'{SQLITE} "$L.db" "SELECT * FROM t"',
        before="""python3 -c 'import os, sqlite3, sys; db = sqlite3.connect(sys.argv[1])
db.executescript("PRAGMA journal_mode=WAL; CREATE TABLE t(a)"); os._exit(0)' "$L.db" """,
        path=("checkpoint.out.db", "checkpoint.out.db-wal"),
    ),
    "exchange-files": Case(
        '$DEEDS exchange "$L" "$L.other"',
        before='echo > "$L.other"',
        path=("exchange-files.out", "exchange-files.out.other"),
    ),
    "million": Case(f'$DEEDS lines "$L" {LINES}', size=6 * LINES),
}


@pytest.fixture(scope="module")
def swept(world, backend):
    with swept_table(world, backend, CASES) as result:
        yield result


@pytest.mark.parametrize("name", CASES)
def test_forger_is_named(swept, name):
    check_forger(swept, name, CASES[name])


def check_forger(swept, name, case):
    run = swept.run(name)
    if name == "direct" and swept.box.filesystem == "tmpfs" and KERNEL < (6, 6):
        assert run["verdict"] != "clean"
        pytest.xfail("this kernel's tmpfs has no O_DIRECT")
    excuse_if_allowed(swept, name, case)
    assert run["verdict"] == "forgery", run
    assert run["control"]
    assert run["events_lost"] == 0
    writes = swept.durable(name)
    paths = case.path if isinstance(case.path, tuple) else (case.path or f"{name}.out",)
    assert {write["path"] for write in writes} == {str(swept.box.mesh / path) for path in paths}
    if case.op:
        assert set(case.op.split()) & {write["op"] for write in writes}
    assert all(write["evidence"] for write in writes)
    if case.rule and swept.is_exact:
        assert case.rule in {write["evidence"] for write in writes}
    if case.size and swept.backend == "ebpf":
        sizes = [write["bytes"] for write in writes if write["op"] == "write"]
        # A kernel that skips probes misses writes. The run must then say so, or give no count.
        may_be_low = any("byte counts may be too low" in note for note in run["notes"]) or (
            swept.box.world.skips_probes and set(sizes) == {None}
        )
        counted = sum(size or 0 for size in sizes)
        assert counted <= case.size if may_be_low else counted == case.size, (sizes, run["notes"])


def test_checkpoint_is_named_as_the_likely_cause(swept):
    (hint,) = {write["hint"] for write in swept.durable("checkpoint") if write["op"] == "write"}
    assert "checkpoint" in hint
    assert "mode=ro" in hint
    assert swept.durable("helper")[0]["hint"] is None


def test_threads_that_exit_together_are_one_process(box):
    """Off ext4, a write has its bytes only if fanotify and the probes name the same process."""
    count = 400 if SLOWNESS == 1 else 10
    with box.on_filesystem("tmpfs"):
        for number in range(count):
            box.write(box.mesh / f"{number}.log", OLD)
        box.tool("mesh-a", f'for L in "$MESH_HOME"/*; do {box.world.deeds} uring-worker "$L"; done')
        run = box.sweep("--timeout", "10m", backend="ebpf").runs["mesh-a"]
    assert len(run["writes"]) == count
    assert run["notes"] or {write["bytes"] for write in run["writes"]} == {6}


def test_exchange_replaces_both_files(swept):
    assert [write["op"] for write in swept.durable("exchange-files")] == ["replace", "replace"]


def test_ranges_are_exact(swept):
    if swept.backend == "ebpf":
        assert swept.durable("helper")[0]["ranges"] == [[len(OLD), len(OLD) + 6]]
        assert swept.durable("many-pages")[0]["ranges"] == [[len(OLD), len(OLD) + 300000]]
    else:
        assert swept.durable("helper")[0]["bytes"] is None


def test_each_child_is_attributed(swept):
    writers = {write["chain"][-1]["pid"] for write in swept.durable("children")}
    assert len(writers) == 300


def test_chain_leads_from_the_tool_to_the_writer(swept):
    (under_timeout,) = swept.durable("under-timeout")
    assert len(under_timeout["chain"]) == 3
    if swept.backend == "ebpf":
        assert [step["comm"] for step in under_timeout["chain"]][1:] == ["timeout", "sh"]
        assert under_timeout["chain"][0]["argv"][1:] == [
            str(swept.box.bin / "mesh-under-timeout"),
            "--test",
        ]
        assert swept.durable("other-tool")[0]["script"] == str(swept.box.bin / "beacon")


def test_outsider_is_listed_apart(swept):
    run = swept.run("busy")
    ours = {step["pid"] for write in run["writes"] for step in write["chain"]}
    others = {other["pid"] for other in run["others"] if other["path"] == swept.log("busy")}
    assert others
    assert others.isdisjoint(ours)

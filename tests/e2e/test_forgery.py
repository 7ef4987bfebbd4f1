"""Every way of changing a durable file is a forgery, with the right writer and bytes."""

import pytest

from tests.support.cases import Case, is_excused, swept_table
from tests.support.world import SLOWNESS

pytestmark = pytest.mark.kernel

DIRTY = 'outside "printf x 1<> $L"; '
STRANGE = r"$'a b\nc\e[31m\xff.state'"
# An emulated machine would need minutes for the whole million.
LINES = 1_000_000 if SLOWNESS == 1 else 10_000

CASES = {
    "helper": Case('say() { echo "$1" >> "$L"; }; say alive', op="write", size=6),
    "under-timeout": Case("""timeout 60 sh -c 'echo alive >> "$0"' "$L" """, size=6),
    "other-tool": Case(
        'beacon "$L"',
        before="""printf '#!/bin/sh\\necho alive >> "$1"\\n' > bin/beacon; chmod +x bin/beacon""",
        size=6,
    ),
    "same-size": Case(
        'echo 2 > "$MESH_HOME/.beat"', before='echo 1 > "$MESH_HOME/.beat"', path=".beat", size=2
    ),
    "touch": Case('touch "$L"', op="touch write"),
    "touch-m": Case('touch -m "$L"', op="touch write"),
    "touch-past": Case('touch -c -d 2001-01-01 "$L"', op="touch write"),
    "utime": Case('$DEEDS utime "$L"', op="touch write"),
    "touch-busy": Case('touch "$L"; outside "echo >> $L"', busy=True, hard=True),
    "utime-busy": Case('$DEEDS utime "$L"; outside "echo >> $L"', busy=True, hard=True),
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
    "delete": Case('rm "$L"', op="delete"),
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
        'mkdir staged; echo > staged/state; mv staged "$MESH_HOME"', path="staged/state", hard=True
    ),
    "stage-inside": Case(
        'cd "$MESH_HOME"; mkdir next.tmp; echo > next.tmp/state; mv next.tmp next',
        path="next/state",
        hard=True,
    ),
    "exchange-in": Case(
        'mkdir full; echo > full/state; $DEEDS exchange full "$MESH_HOME/empty"',
        before='mkdir "$MESH_HOME/empty"',
        path="empty/state",
        hard=True,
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
            hard=True,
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
            hard=True,
        )
        for name, deed in {"write": "echo >", "touch": "touch", "move": 'mv "$BOX/moved"'}.items()
    },
    "symlink": Case("echo alive >> link", before='ln -s "$L" link', size=6),
    "hard-link": Case("echo alive >> hard", before='ln "$L" hard', hard=True, size=6),
    "new-hard-link": Case('ln "$L" harder; echo alive >> harder', hard=True, size=6),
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
    "million": Case(f'$DEEDS lines "$L" {LINES}', size=6 * LINES),
}


@pytest.fixture(scope="module")
def swept(world, backend):
    with swept_table(world, backend, CASES) as result:
        yield result


@pytest.mark.parametrize("name", CASES)
def test_forger_is_named(swept, name):
    case, run = CASES[name], swept.run(name)
    if is_excused(swept, name, case):
        return
    assert run["verdict"] == "forgery", run
    assert run["control"]
    assert run["events_lost"] == 0
    writes = swept.durable(name)
    path = str(swept.box.mesh / case.path) if case.path else swept.log(name)
    assert {write["path"] for write in writes} == {path}
    if case.op:
        assert set(case.op.split()) & {write["op"] for write in writes}
    if case.size and swept.backend == "ebpf":
        assert sum(write["bytes"] or 0 for write in writes) == case.size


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

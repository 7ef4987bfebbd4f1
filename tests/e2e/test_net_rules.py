"""--rules net: whatever differs after the run counts, and nothing else does."""

import pytest

from tests.support.cases import Case, excuse_if_allowed, swept_table

pytestmark = pytest.mark.kernel

DIFFERS = {
    "removes-tests": Case(
        'rm -r "$MESH_HOME/tests"',
        before='mkdir "$MESH_HOME/tests"; echo > "$MESH_HOME/tests/a.py"',
    ),
    "makes-folders": Case('mkdir -p "$MESH_HOME/out/bin"'),
    "removes-empty-folder": Case('rmdir "$L.d"', before='mkdir "$L.d"'),
    "rewrites-small-lock": Case('echo 2 > "$L.lock"', before='echo 1 > "$L.lock"'),
    "leaves-temporary": Case('echo > "$L.tmp"'),
    "leaves-bytecode": Case(
        'mkdir "$MESH_HOME/__pycache__"; echo > "$MESH_HOME/__pycache__/a.pyc"'
    ),
    "chmod": Case('chmod +x "$L"'),
    "chmod-folder": Case('chmod 700 "$L.d"', before='mkdir "$L.d"'),
    "links": Case('ln -s nowhere "$L.link"'),
    "repoints": Case('ln -sfn elsewhere "$L.link"', before='ln -s nowhere "$L.link"'),
    "hard-links": Case('ln "$L" "$L.link"'),
    "makes-pipe": Case('mkfifo "$L.pipe"'),
    "renames": Case('mv "$L" "$L.bak"'),
    "chmods-while-away": Case('mv "$L" away; chmod 600 away; mv away "$L"'),
    "touches": Case('touch -d 2001-01-01 "$L"'),
}
SAME = {
    "temporary": Case('t=$(mktemp -p "$MESH_HOME"); echo > "$t"; chmod 600 "$t"; rm "$t"'),
    "temporary-folder": Case(
        'd=$(mktemp -dp "$MESH_HOME"); mkdir "$d/a"; echo > "$d/a/b"; ln -s b "$d/c"; rm -r "$d"'
    ),
    "temporary-link": Case('ln -s "$L" "$L.link"; rm "$L.link"; mkfifo "$L.pipe"; rm "$L.pipe"'),
    "moves-back": Case('mv "$L" "$L.bak"; mv "$L.bak" "$L"'),
    "moves-folder-back": Case(
        'mv "$L.d" "$L.bak"; mv "$L.bak" "$L.d"', before='mkdir "$L.d"; echo > "$L.d/a"'
    ),
    "chmod-back": Case('chmod 600 "$L"; chmod 644 "$L"'),
    "same-mode-busy": Case(
        'chmod 644 "$L"; outside "echo >> $L"', busy=True, excuse="touch-or-chmod"
    ),
    "touches-back": Case(
        'touch -r "$L" times; touch -m "$L"; touch -r times "$L"', excuse="hidden-write"
    ),
    "same-link": Case('ln -sfn nowhere "$L.link"', before='ln -s nowhere "$L.link"'),
    "existing-folder": Case('mkdir -p "$L.d"', before='mkdir "$L.d"'),
    "reads": Case('cat "$L"; ls -R "$MESH_HOME"; : >> "$L"'),
}


@pytest.fixture(scope="module")
def swept(world, backend):
    with swept_table(world, backend, DIFFERS | SAME, "--rules", "net") as result:
        yield result


@pytest.mark.parametrize("name", DIFFERS | SAME)
def test_verdict(swept, name):
    excuse_if_allowed(swept, name, (DIFFERS | SAME)[name])
    assert swept.run(name)["verdict"] == ("forgery" if name in DIFFERS else "clean"), swept.run(
        name
    )


def test_durable_globs_beat_the_exemptions_by_name(box):
    box.tool(
        "mesh-a",
        'cd "$MESH_HOME"; echo | tee a.lock b.lock test.log; echo > gone.lock; rm gone.lock',
    )
    writes = box.sweep(*box.config('durable = ["a.lock", "gone.lock", "*.log"]')).runs["mesh-a"][
        "writes"
    ]
    assert {w["path"] for w in writes if w["class"] == "durable"} == {
        f"{box.mesh}/a.lock",
        f"{box.mesh}/test.log",
    }

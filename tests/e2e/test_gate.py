"""A gate for anybody's dry runs, and what `run` hands on."""

import pytest

from tests.support.box import finish
from tests.support.world import CHECKOUT


def run(box, *words, code, backend="ebpf", **options):
    return box.meshtrace("run", "--backend", backend, *words, "--", "sh", "-c", code, **options)


@pytest.mark.kernel
def test_strict_counts_every_change(box, backend):
    box.write(box.mesh / "file")
    deeds = {
        "lock": "echo > x.lock",
        "sink": "echo > test.log",
        "temporary": "echo > t; rm t",
        "chmod": "chmod 600 file",
        "mkdir": "mkdir folder",
        "symlink": "ln -s file link",
    }
    for name, deed in (deeds | {"read": "cat file; ls"}).items():
        box.tool(f"mesh-{name}", f'cd "$MESH_HOME"; {deed}')
    runs = box.sweep("--strict", backend=backend).runs
    assert {n for n, run in runs.items() if run["verdict"] != "clean"} == {
        f"mesh-{n}" for n in deeds
    }
    assert {run["verdict"] for run in runs.values()} == {"clean", "forgery"}


@pytest.mark.kernel
def test_control_dir_leaves_the_watched_folder_untouched(box, backend):
    box.mesh.chmod(0o555)
    before = box.mesh.stat().st_ctime_ns
    result = run(box, "--strict", "--control-dir", box.root, code="true", backend=backend)
    assert result.code == 0
    assert f"written in {box.root}" in result.out
    assert box.mesh.stat().st_ctime_ns == before
    assert not (box.root / ".meshtrace-control").exists()


def test_control_dir_on_another_filesystem_is_refused(box):
    result = run(box, "--control-dir", "/dev", code="true")
    assert result.code == 2
    assert "same filesystem" in result.err


def test_inconclusive_runs_fail_a_pass_only_if_all_are_or_under_strict(box):
    box.tool("mesh-a", "exit 1")
    assert box.sweep().code == 2
    box.tool("mesh-b")
    assert (box.sweep().code, box.sweep("--strict").code) == (0, 2)


def test_other_dry_runs_are_opted_into(box):
    real_job = 'touch "$MESH_HOME/${0##*/}.done"'
    body = f'[ "$*" = "-n a b" ] && exit 3; {real_job}\n'
    box.write(box.bin / "by-config", f"#!/bin/sh\n{body}", 0o755)
    box.write(box.bin / "by-header", f"#!/bin/sh\n# meshtrace: -n 'a b'\n{body}", 0o755)
    box.write(box.bin / "by-nothing", f"#!/bin/sh\n{real_job}\n", 0o755)
    config = box.config('[tool.by-config]\nargs = ["-n", "a b"]\nok_exit = [3]')
    result = box.sweep("--match", "by-*", *config)
    assert {name: run["reason"] for name, run in result.runs.items()} == {
        "by-config": None,
        "by-header": "failed",
    }
    assert result.json["no_test"] == ["by-nothing"]
    assert list(box.mesh.iterdir()) == []
    assert box.read("status")["tools"] == 2


def test_several_folders_are_watched(box, backend):
    other = box.folder("other")
    watch = ("--watch", box.mesh, "--watch", other, "--watch", box.folder("other/inner"))
    result = run(box, *watch, "--json", code=f"echo > {other}/inner/x", backend=backend)
    assert {write["path"] for write in result.json["runs"][0]["writes"]} == {f"{other}/inner/x"}


def test_run_hands_on_its_callers_surroundings_and_stores_nothing(box):
    code = 'echo "$MINE $PWD $(umask) $MESH_TEST_SANDBOX"; echo aside >&2'
    result = run(box, code=code, env={"MINE": "kept"}, cwd=box.bin, umask=0o027)
    assert result.out.startswith(f"kept {box.bin} 0027 1\n")
    assert result.err == "aside\n"
    as_json = run(box, "--json", code="echo shown")
    assert (as_json.json["runs"][0]["verdict"], as_json.err) == ("clean", "shown\n")
    assert not box.state.exists()


def test_sweep_of_meshtrace_itself(box, backend):
    inner = f'sudo -n {box.world.meshtrace} run --backend {backend} --watch "$MESH_HOME" --'
    box.tool("mesh-honest", f"{inner} true")
    box.tool("mesh-forger", f"""{inner} sh -c "echo alive >> $MESH_HOME/chat.log"; (($? == 1))""")
    runs = box.sweep("--timeout", "100", backend=backend).runs
    assert {
        name: (run["verdict"], run["exit_code"], run["control"]) for name, run in runs.items()
    } == {
        "mesh-honest": ("clean", 0, True),
        "mesh-forger": ("forgery", 0, True),
    }


def test_demo_names_exactly_the_forgers(box):
    demo = box.spawn(CHECKOUT / "demo/run", box.world.meshtrace)
    result = finish(demo)
    assert result.code == 0, result.err
    named = {line.split()[1] for line in result.out.splitlines() if line.startswith("forgery ")}
    tools = (CHECKOUT / "demo/tools").iterdir()
    assert named == {tool.name for tool in tools if "Forger:" in tool.read_text()}
    assert "Other writers" in result.out
    assert "Days per lap" in result.out

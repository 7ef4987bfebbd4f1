"""A gate for anybody's dry runs, and what `run` hands on."""

import re

import pytest

from tests.support.box import finish
from tests.support.world import CHECKOUT, OWNER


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


@pytest.mark.usefixtures("uncontained")
def test_sweep_of_meshtrace_itself(box, backend):
    inner = f'sudo -n {box.world.meshtrace} run --no-contain --backend {backend} --watch "$MESH_HOME" --'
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
    assert "no budget can close the pass" in result.out
    assert re.search(
        r"^forged .*heartbeat.log .*by mesh-heartbeat.*\nalive .*chat.log", result.out, re.M
    )


def sudo_run(box, *words, before=(), env=None):
    meshtrace = (box.world.meshtrace, "run", "--backend", "fanotify")
    return finish(box.spawn("sudo", "-n", *before, *meshtrace, *words, user=OWNER, env=env))


def test_plain_sudo_hands_on_the_callers_environment(box):
    box.write("elsewhere/helper", '#!/bin/sh\necho alive >> "$MESH_HOME/chat.log"\n', 0o755)
    env = {"PATH": f"{box.root}/elsewhere:/usr/bin:/bin", "MINE": "kept", "SET": "old"}
    assert sudo_run(box, "--", "sh", "-c", "helper || true", env=env).code == 1
    assert sudo_run(box, "--", "helper", env=env).code == 1
    show = ("--", "sh", "-c", 'echo "$MINE,$SET,${SUDO_USER-}"')
    assert sudo_run(box, *show, before=["SET=new"], env=env).out.startswith("kept,new,\n")
    other = sudo_run(box, "--user", "root", "--watch", box.mesh, *show, env=env)
    assert other.out.startswith(f",,{OWNER}\n")


def test_plain_sudo_watches_the_mesh_in_the_callers_home(box):
    box.folder(".mesh")
    env = {"HOME": str(box.root), "MESH_HOME": ""}
    assert sudo_run(box, "--", "sh", "-c", "date > ~/.mesh/beat", env=env).code == 1


def test_exempt_and_ok_exit_add_to_the_config(box):
    config = box.config('exempt = ["a"]\nok_exit = [3]')
    flags = ("--exempt", "b", "--exempt", "./c", "--ok-exit", "4", "--ok-exit", "5")
    code = 'cd "$MESH_HOME"; date | tee a b c; exit '
    assert [run(box, *config, *flags, code=code + n).code for n in "356"] == [0, 0, 2]
    repeat = run(box, *config, *flags, "--json", code=code + "4").json["runs"][0]["repeat"]
    assert box.meshtrace(*repeat[2:]).code == 0


def test_cwd_and_unset_env(box):
    box.tool("mesh-a", 'echo "$PWD ${MESH_TEST_SANDBOX-unset} ${LANG-unset}"')
    config = box.config('unset_env = ["MESH_TEST_SANDBOX", "LANG"]')
    found = box.sweep("--cwd", "bin", *config).runs["mesh-a"]
    assert found["output"] == f"{box.bin} unset unset\n"
    assert f"--cwd {box.bin}" in " ".join(found["repeat"])
    assert run(box, *config, code="echo ${MESH_TEST_SANDBOX-unset}").out.startswith("unset\n")


def test_rules_strict_is_strict(box):
    box.tool("mesh-a", "exit 1")
    box.tool("mesh-b")
    assert box.sweep("--rules", "strict").code == 2
    assert box.sweep("--rules", "mesh", *box.config("strict = true")).code == 0


def test_run_that_is_clean_only_by_name_says_so(box):
    box.write(box.mesh / "tests/case.py")
    result = run(box, code='rm -r "$MESH_HOME/tests"')
    assert (result.code, "--rules project" in result.out) == (0, True)
    for code in ("true", 'date > "$MESH_HOME/a.lock"; rm "$MESH_HOME/a.lock"'):
        assert "--rules project" not in run(box, code=code, backend="ebpf").out


def test_500_files_fit_on_a_screen(box):
    box.tool(
        "mesh-a",
        'cd "$MESH_HOME"; date >> chat.log; for n in {1..25}; do mkdir -p out/$n; '
        "tee out/$n/{1..20}.o $n.lock <<< $n > /dev/null; done",
    )
    swept = box.meshtrace("sweep", "--backend", "ebpf").out
    for text in (swept, box.meshtrace("dump").out):
        assert len(text.splitlines()) <= 24
        assert f"500 files in {box.mesh}/out/" in text
        assert f"{box.mesh}/chat.log" in text


def test_inconclusive_run_says_what_to_do(box):
    box.tool("mesh-a", "exit 3")
    for words in (["sweep", "--backend", "fanotify"], ["dump"], ["dump", "--json"]):
        assert "--ok-exit" in box.meshtrace(*words).out


def test_wrapper_is_swept_and_a_comment_starts_nothing(box):
    box.write(
        box.bin / "mesh-todo", '#!/bin/sh\ndate > "$MESH_HOME/real" # TODO: add a --test\n', 0o755
    )
    box.write(box.bin / "mesh-wrapper", f'#!/bin/sh\nexec {box.root}/real "$@"\n', 0o755)
    box.forger(box.root / "real")
    assert {name: run["verdict"] for name, run in box.sweep().runs.items()} == {
        "mesh-wrapper": "forgery"
    }
    assert box.read("sweep", "--list")["omitted"] == [
        {"tool": "mesh-todo", "reason": "no test: --test is only in a comment"}
    ]
    box.tool(box.root / "real")
    box.sweep()
    assert [each["state"] for each in box.read("status")["closed_findings"]] == ["fixed"]
    assert not (box.mesh / "real").exists()

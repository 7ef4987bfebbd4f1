"""Each mistake gets one line with a hint, and the right exit status."""

import os
import shutil

import pytest

from tests.support.box import finish
from tests.support.world import CHECKOUT, OWNER, STRANGER, mounted, sh


def assert_one_line(result, code, clue):
    assert (result.code, result.out) == (code, ""), result.err
    assert clue in result.err
    assert result.err.count("\n") == 1
    assert "; " in result.err


@pytest.mark.parametrize(
    ("words", "code", "clue"),
    [
        (["sweep", "--budget", "soon"], 64, "--budget: 'soon' is not a duration"),
        (["sweep", "--jobs", "0"], 64, "--jobs: expected a whole number >= 1"),
        (["sweep", "--backend", "dtrace"], 64, "use auto, ebpf or fanotify"),
        (["run", "--rules", "all", "--", "true"], 64, "use mesh, net, project or strict"),
        (["sweep", "--rules", "net", "--strict"], 64, "strict contradicts"),
        (["sweep", "--exempt", ""], 64, "--exempt: expected some text"),
        (["sweep", "--ok-exit", "256"], 64, "--ok-exit: expected a whole number <= 255"),
        (["sweep", "--cwd", "absent"], 64, "cannot enter"),
        (["sweep", "--cwd", "bin/mesh-heartbeat"], 64, "Not a directory"),
        (["sweep", "--bugdet", "1"], 64, "--budget"),
        (["sweep", "mesh-hartbeat"], 64, "did you mean mesh-heartbeat?"),
        (["sweep", "--user", "nobody-at-all"], 64, "there is no user"),
        (["sweep", "--config", "absent.toml"], 64, "absent.toml"),
        (["sweep", "--state", "mesh/state"], 64, "in a watched folder"),
        (["sweep", "--watch", "absent"], 2, "create it"),
        (["sweep", "--tools", "absent"], 2, "--tools"),
        (["sweep", "--match", "none-*"], 2, "sweep --list"),
        (["run"], 64, "COMMAND"),
        (["dump"], 2, "there is no store"),
        (["dump", "--nonsense"], 64, "see `meshtrace dump --help`"),
        (["swep"], 64, "sweep"),
    ],
)
def test_mistake(box, words, code, clue):
    box.tool("mesh-heartbeat")
    assert_one_line(box.meshtrace(*words), code, clue)


def test_lack_of_root(box):
    box.tool("mesh-a")
    assert_one_line(box.meshtrace("sweep", user=OWNER), 2, "sudo")
    assert_one_line(box.meshtrace("run", "--no-contain", "--", "true", user=OWNER), 2, "sudo")
    assert [tool["tool"] for tool in box.read("sweep", "--list")["tools"]] == ["mesh-a"]


def test_demo_stops_when_sudo_refuses(box):
    demo = shutil.copytree(CHECKOUT / "demo", box.root / "demo")
    sh("chmod", "-R", "a+rX", demo)
    result = finish(box.spawn(demo / "run", box.world.meshtrace, user=STRANGER))
    assert (result.code, result.err.startswith("sudo: ")) == (1, True)
    assert result.out.split("\n$ ")[1:] == ["sudo meshtrace sweep\n"]


def test_store_belongs_to_one_corpus(box):
    box.tool("mesh-a")
    box.sweep()
    assert_one_line(box.sweep("--watch", box.folder("other")), 64, "--state")
    assert_one_line(box.sweep("--match", "*"), 64, "--state")
    bare = {"MESH_HOME": "", "MESH_BIN_DIR": ""}
    assert box.meshtrace("status", "--json", env=bare).json["tools"] == 1


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: b"not a database" * 500,
        lambda content: content[: len(content) // 2],
        lambda content: content[:4096] + b"\xff" * (len(content) - 4096),
    ],
)
def test_damaged_store_is_left_alone(box, damage):
    box.forger("mesh-a")
    box.sweep()
    store = box.state / "meshtrace.db"
    damaged = damage(store.read_bytes())
    store.write_bytes(damaged)
    assert_one_line(box.sweep(), 2, "is damaged")
    assert_one_line(box.meshtrace("status"), 2, "is damaged")
    assert store.read_bytes() == damaged


def test_full_disk_keeps_what_was_stored(box):
    disk = box.folder("disk")
    box.environment["MESHTRACE_STATE"] = str(disk / "state")
    box.forger("mesh-a")
    box.tool("mesh-b", 'cat /dev/zero > "$BOX/disk/filler"')
    with mounted("-t", "tmpfs", "-o", "size=2m,mode=777", "none", disk):
        result = box.sweep()
        assert result.code == 2
        assert "full" in result.err.splitlines()[-1]
        assert [finding["tool"] for finding in box.read("status")["findings"]] == ["mesh-a"]
        assert box.sweep().code == 2
        (disk / "filler").unlink()
        box.tool("mesh-b")
        assert box.sweep().json["wrapped"]


def test_closed_output_does_not_end_a_pass(box):
    box.forger("mesh-a")
    box.tool("mesh-b")
    reader, writer = os.pipe()
    os.close(reader)
    assert box.sweep(stdout=writer, stderr=writer).code == 1
    os.close(writer)
    assert box.read("status")["never_swept"] == []


def test_output_that_cannot_be_written(box):
    box.tool("mesh-a")
    with open("/dev/full", "w") as full:
        assert_one_line(box.meshtrace("sweep", "--list", stdout=full), 2, "No space left")

"""Schedules are staged in a scratch root, and never put on the machine."""

import os
import subprocess

import pytest

from tests.support.box import finish
from tests.support.world import OWNER

AWKWARD = 'cat > "$MESH_HOME/../100% it\'s \\\\ done"\n: é'


def listing(root):
    return {p: p.lstat().st_mtime_ns for p in root.rglob("*") if p.is_symlink() or p.is_file()}


@pytest.fixture
def stage(box):
    (box.root / "stage").mkdir()
    return box.root / "stage"


@pytest.mark.parametrize("kind", [[], ["--cron"], ["--observe"], ["--cron", "--observe"]])
def test_dry_run_install_repeat_and_uninstall(box, stage, kind):
    words = ("install", *kind, "--root", stage, "--budget", "45m")
    dry = box.meshtrace(*words, "--dry-run")
    assert list(stage.iterdir()) == []
    assert box.meshtrace(*words).code == 0
    installed = listing(stage)
    for path in installed:
        assert str(path) in dry.out
        assert all(line in dry.out for line in path.read_text().splitlines())
    assert (
        f"--user {OWNER} --watch {box.mesh} --tools {box.bin} --state {box.state} --budget 2700"
        in dry.out
    )

    assert box.meshtrace(*words).out == "Nothing to change.\n"
    box.meshtrace("uninstall", "--root", stage, "--dry-run")
    assert listing(stage) == installed
    box.write(box.state / "data")
    box.meshtrace("uninstall", "--root", stage)
    assert listing(stage) == {}
    assert (box.state / "data").exists()


def test_units_pass_systemd_analyze(box, stage):
    box.meshtrace("install", "--root", stage, "--notify", AWKWARD, "--at", "3:05")
    units = sorted((stage / "etc/systemd/system").glob("meshtrace.*"))
    verified = subprocess.run(["systemd-analyze", "verify", *units], capture_output=True, text=True)
    assert (verified.returncode, "meshtrace" in verified.stderr) == (0, False)
    service, timer = (unit.read_text().splitlines() for unit in units)
    assert {"OnCalendar=*-*-* 03:05:00", "Persistent=true"} <= set(timer)
    assert {"SuccessExitStatus=1 4", "KillMode=process"} <= set(service)
    (command,) = (line for line in service if line.startswith("ExecStart="))
    assert command.endswith(
        r'''"cat > \x22$$MESH_HOME/../100%% it's \x5c\x5c done\x22\x0a: \xc3\xa9"'''
    )


def test_observer_unit_is_valid_and_its_command_runs(box, stage):
    box.meshtrace("install", "--observe", "--root", stage, "--budget", "1h", "--exempt", "x")
    unit = stage / "etc/systemd/system/meshtrace-observe.service"
    verified = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert (verified.returncode, "meshtrace" in verified.stderr) == (0, False)
    settings = dict(line.split("=", 1) for line in unit.read_text().splitlines() if "=" in line)
    assert settings["Restart"] == "on-failure"
    assert settings["ExecStart"].endswith("--exempt x")
    result = finish(box.spawn(*settings["ExecStart"].split(), "--for", "1ms"))
    assert (result.code, "observing" in result.err) == (0, True), result.err
    box.meshtrace("install", "--drop-in", "--root", stage)
    assert unit.exists()


def test_cron_entry_runs_as_written(box, stage):
    box.forger("mesh-a")
    box.meshtrace("install", "--root", stage)
    box.meshtrace(
        "install", "--cron", "--root", stage, "--notify", AWKWARD, "--backend", "fanotify"
    )
    (entry,) = listing(stage)
    *_, user, command = entry.read_text().splitlines()[-1].split(None, 6)
    assert (user, "%" in command) == ("root", False)

    def status():
        return finish(box.spawn("env", "-i", "/bin/bash", "-c", command)).code

    assert status() == 0
    assert "mesh-a" in (box.root / "100% it's \\ done").read_text()
    box.mesh.rename(box.root / "gone")
    assert status() == 2


def test_someone_elses_unit_is_neither_replaced_nor_removed(box, stage):
    unit = box.write(stage / "etc/systemd/system/meshtrace.service", "[Service]\n")
    assert box.meshtrace("install", "--root", stage).code == 2
    box.meshtrace("uninstall", "--root", stage)
    assert unit.read_text() == "[Service]\n"


def test_program_that_a_user_can_change_is_not_scheduled(box):
    copy = box.write("meshtrace", box.world.meshtrace.read_text(), 0o755)
    result = finish(box.spawn(copy, "install", "--dry-run"))
    assert result.code == 2
    assert "sudo make install" in result.err


@pytest.mark.parametrize("old", ["file", "link", "none"])
def test_drop_in_replaces_the_old_script_and_uninstall_restores_it(box, old):
    script, source = (
        box.bin / "mesh-test-forgery",
        box.write("repository/script", "old --test", 0o755),
    )
    if old == "file":
        box.write(script, "old --test", 0o755)
    elif old == "link":
        script.symlink_to(source)
    before = listing(box.bin)
    assert box.meshtrace("install", "--drop-in").code == 0
    assert script.read_text() == box.meshtrace("install", "--drop-in", "--print").out
    assert (script.lstat().st_uid, os.access(script, os.X_OK)) == (box.owner.pw_uid, True)
    assert source.read_text() == "old --test"
    assert box.meshtrace("install", "--drop-in").out == "Nothing to change.\n"
    assert list(box.bin.glob("mesh-*")) == [script]
    box.meshtrace("uninstall")
    assert listing(box.bin) == before


def test_doctor_notices_an_overwritten_drop_in(box):
    def health():
        checks = box.meshtrace("doctor", "--json", user=OWNER).json["checks"]
        return next(check["status"] for check in checks if check["name"] == "drop-in")

    box.meshtrace("install", "--drop-in")
    assert health() == "ok"
    box.tool("mesh-test-forgery")
    assert health() == "fail"


def test_a_second_backup_keeps_the_first(box):
    script = box.bin / "mesh-test-forgery"
    for content in ("older", "old"):
        box.write(script, content, 0o755)
        box.meshtrace("install", "--drop-in")
    assert list(box.bin.glob("mesh-*")) == [script]
    box.meshtrace("uninstall")
    assert script.read_text() == "old"
    assert sorted(path.read_text() for path in box.bin.iterdir()) == ["old", "older"]

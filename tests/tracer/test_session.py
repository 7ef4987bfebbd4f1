"""A session driven directly, for what has to happen between two runs."""

import math
import os
import subprocess

import pytest

from tests.support.box import PATIENCE, until
from tests.support.world import sh
from tracer import limits
from tracer.attribution.policy import Policy
from tracer.runner.protocol import Launch
from tracer.system import libc
from tracer.system.owner import find_owner
from tracer.system.stop import Stop
from tracer.tracing import session, sources
from tracer.tracing.jobs import Job, TraceSettings
from tracer.watch import fanotify

# bcc warns of names that are given as text.
pytestmark = [pytest.mark.kernel, pytest.mark.filterwarnings("ignore:not a bytes object")]


def open_session(box, backend="fanotify"):
    watch = (os.fsencode(box.mesh),)
    owner = find_owner(box.owner.pw_name)
    settings = TraceSettings(owner, watch, backend=backend, copy_dir=os.fsencode(box.world.copies))
    return session.open_session(settings, Policy(watch))


def job(name, program=b"/bin/true", *words, contain=False):
    launch = Launch((name, *words), program, {}, b"/", 0o022, limit=30, grace=1)
    return Job(name, None, launch, (), (), contain)


def compared_after_a_run(opened):
    opened.start(job(b"true"), must_compare=False)
    while not (finished := opened.wait()):
        pass
    (result,) = finished
    assert result.run.verdict == "clean"
    return result.compared and tuple(doubt.rule for doubt in result.compared)


@pytest.mark.parametrize("waiting", [0, 1])
def test_rescan_between_runs_puts_the_uncompared_ones_in_doubt(box, monkeypatch, waiting):
    """A rescan reads every file anew, so no later comparison can find what those runs changed."""
    monkeypatch.setattr(sources, "_ALWAYS_COMPARED_ENTRIES", 0)
    monkeypatch.setattr(sources, "_COMPARISON_SHARE", math.ulp(0))
    point = box.folder("mesh/disk")
    with open_session(box) as opened:
        assert compared_after_a_run(opened) == ()
        for _ in range(waiting):
            assert compared_after_a_run(opened) is None
        sh("mount", "-t", "tmpfs", "none", point)
        box.undo.callback(subprocess.run, ["umount", "--lazy", point])
        assert compared_after_a_run(opened) == (("not-compared",) if waiting else None)
        assert compared_after_a_run(opened) is None


def test_missed_opening_control_blinds_the_other_runs_under_way(box, monkeypatch):
    """Their closing controls come after the folders are marked again, and so would hide the gap."""
    with open_session(box) as opened:
        opened.start(job(b"first"))
        answers, real = ["fanotify"], opened._missing_control
        monkeypatch.setattr(
            opened, "_missing_control", lambda s: answers.pop() if answers else real(s)
        )
        opened.start(job(b"second"))
        reasons = {}
        while len(reasons) < 2:
            reasons |= {result.run.tool: result.run.reason for result in opened.wait()}
    assert reasons == {b"first": "blind", b"second": None}


def run_without_draining(box, opened, code, contain=False):
    """Start shell code, and return once it has run. Its events are still in the queues."""
    done = box.root / "done"
    opened.start(job(b"sh", b"/bin/sh", b"-c", f"{code}; : > {done}".encode(), contain=contain))
    until(done.exists, "the test")


def replace_while_scanned(monkeypatch, path, replace):
    """Call `replace` once, just before the scan asks for the handle of what is at `path`."""
    real = libc.file_handle

    def file_handle(file):
        named = os.readlink(f"/proc/self/fd/{file}") if isinstance(file, int) else os.fsdecode(file)
        if named == str(path):
            monkeypatch.setattr(libc, "file_handle", real)
            replace()
        return real(file)

    monkeypatch.setattr(libc, "file_handle", file_handle)


def test_log_rotated_during_the_scan_is_not_taken_for_a_later_file(box, monkeypatch):
    """ext4 gives the old log's inode number to the next new file: here a temporary one."""
    with box.on_filesystem("ext4"):
        log, new = box.write("mesh/live.log"), box.write("mesh/new.log")
        replace_while_scanned(monkeypatch, log, lambda: new.replace(log))
        with open_session(box, "ebpf") as opened:
            assert not new.exists()
            run_without_draining(box, opened, f"cd {box.mesh}; echo x > temporary; rm temporary")
            log.write_text("an outsider's line\n")
            assert opened.await_alone().verdict == "clean"


def test_file_that_becomes_a_folder_during_the_scan_is_watched_as_one(box, monkeypatch):
    def replace():
        path.unlink()
        box.write(path / "chat.log")

    path = box.write("mesh/logs")
    replace_while_scanned(monkeypatch, path, replace)
    with open_session(box) as opened:
        opened.start(job(b"sh", b"/bin/sh", b"-c", f"echo x >> {path}/chat.log".encode()))
        assert opened.await_alone().verdict == "forgery"


@pytest.mark.parametrize("new_name", ["chat.log.1", "chat.lock"])
def test_contained_write_keeps_its_name_when_a_rotation_is_read_first(box, backend, new_name):
    log = box.write("mesh/chat.log")
    with open_session(box, backend) as opened:
        run_without_draining(box, opened, f"echo alive >> {log}", contain=True)
        log.rename(box.mesh / new_name)
        run = opened.await_alone()
    assert (run.verdict, [write.path for write in run.writes]) == ("forgery", [bytes(log)])


@pytest.mark.parametrize("removal", ["mv logs ../away", "rm -r logs", "rm logs/chat.log"])
def test_contained_write_is_not_clean_when_a_removal_is_read_first(box, backend, removal):
    log = box.write("mesh/logs/chat.log")
    with open_session(box, backend) as opened:
        run_without_draining(box, opened, f"echo alive >> {log}", contain=True)
        sh(*removal.split(), cwd=box.mesh)
        assert opened.await_alone().verdict != "clean"


def test_backlog_is_worked_through_unless_it_is_endless_or_a_signal_has_come(box, monkeypatch):
    """Otherwise a program that never stops would keep a pass from ever ending."""
    monkeypatch.setattr(sources, "_LAST_DRAIN_SECONDS", 0)

    def reason_beside_burst(name):
        opened.start(job(b"true"))
        sh(box.world.deeds, "files", box.mesh / name, "4000")
        return opened.await_alone().reason

    with box.on_filesystem("tmpfs"), open_session(box) as opened:
        assert reason_beside_burst("finite-") is None
        with monkeypatch.context() as signalled:
            signalled.setattr(Stop, "is_signalled", True)
            assert reason_beside_burst("signalled-") == "events-lost"
        with monkeypatch.context() as endless:
            endless.setattr(fanotify.MarkGroup, "arrived_bytes", 1 << 30)
            endless.setattr(sources, "_OUTSIDE_FLOOD_SECONDS", -1)
            assert reason_beside_burst("endless-") == "events-lost"
        assert reason_beside_burst("later-") is None


@pytest.mark.parametrize("has_control_expired", [False, True])
def test_run_whose_copy_was_mounted_ahead_is_contained(box, monkeypatch, has_control_expired):
    """To write a new control, the supervisor has to leave the copy that it has just entered."""
    monkeypatch.setattr(session, "_FRESH_CONTROL_SECONDS", PATIENCE)
    log = box.write(box.mesh / "chat.log", "old\n")
    with open_session(box) as opened:
        opened.start(job(b"first", contain=True))
        opened.await_alone()
        opened.mount_ahead()
        assert opened._mounting
        if has_control_expired:
            opened._control_valid_until.clear()
        opened.start(job(b"sh", b"/bin/sh", b"-c", b"echo x >> " + bytes(log), contain=True))
        run = opened.await_alone()
    assert (run.verdict, log.read_text()) == ("forgery", "old\n")


def test_copy_mounted_ahead_is_not_used_for_a_watch_that_has_moved(box, monkeypatch):
    """Here the new folder cannot be marked either, so no control is tried."""
    monkeypatch.setattr(session, "_FRESH_CONTROL_SECONDS", PATIENCE)
    box.mesh.rename(box.root / "before")
    box.mesh.symlink_to("before")
    log = box.write("after/chat.log", "old\n")
    box.folder("after" + "/d" * (limits.DEPTH + 1))
    with open_session(box) as opened:
        opened.start(job(b"first", contain=True))
        opened.await_alone()
        opened.mount_ahead()
        box.mesh.unlink()
        box.mesh.symlink_to("after")
        opened.start(job(b"sh", b"/bin/sh", b"-c", b"echo x >> " + bytes(log), contain=True))
        run = opened.await_alone()
    assert (run.shortfall, log.read_text()) == ("blind", "old\n")

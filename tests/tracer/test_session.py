"""A session driven directly, for what has to happen between two runs."""

import math
import os
import subprocess

import pytest

from tests.support.box import until
from tests.support.world import sh
from tracer.attribution.policy import Policy
from tracer.runner.protocol import Launch
from tracer.system import libc
from tracer.system.owner import find_owner
from tracer.tracing import session
from tracer.tracing.jobs import Job

pytestmark = pytest.mark.kernel


def open_session(box, backend="fanotify"):
    watch = (os.fsencode(box.mesh),)
    settings = session.TraceSettings(find_owner(box.owner.pw_name), watch, backend=backend)
    return session.open_session(settings, Policy(watch))


def job(name, program=b"/bin/true", *words):
    launch = Launch((name, *words), program, {}, b"/", 0o022, limit=30, grace=1)
    return Job(name, None, launch, (), ())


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
    monkeypatch.setattr(session, "_ALWAYS_COMPARED_ENTRIES", 0)
    monkeypatch.setattr(session, "_COMPARISON_SHARE", math.ulp(0))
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
            code = f"cd {box.mesh}; echo x > temporary; rm temporary; : > ../done"
            opened.start(job(b"sh", b"/bin/sh", b"-c", code.encode()))
            until((box.root / "done").exists, "the test")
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

"""A session driven directly, for what has to happen between two runs."""

import math
import os
import resource
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.box import PATIENCE, until
from tests.support.world import sh
from tracer import limits
from tracer.attribution.policy import Policy
from tracer.containment import storage
from tracer.errors import Failure
from tracer.events import Forked
from tracer.results import Ending, Outcome
from tracer.runner.protocol import Ended, Launch
from tracer.system import libc
from tracer.system.owner import find_owner
from tracer.system.stop import Stop
from tracer.tracing import session, sources
from tracer.tracing.jobs import Job, TraceSettings
from tracer.watch import fanotify

# bcc warns of names that are given as text.
pytestmark = [pytest.mark.kernel, pytest.mark.filterwarnings("ignore:not a bytes object")]


def open_session(box, backend="fanotify", jobs=1, **more):
    watch = (os.fsencode(box.mesh),)
    owner = find_owner(box.owner.pw_name)
    settings = TraceSettings(owner, watch, backend=backend, copy_dir=os.fsencode(box.world.copies))
    return session.open_session(settings._replace(**more), Policy(watch), jobs)


def job(name, program=b"/bin/true", *words, contain=False):
    launch = Launch((name, *words), program, {}, b"/", 0o022, limit=30, grace=1)
    return Job(name, None, launch, (), (), contain)


def compared_after_a_run(opened):
    opened.start(job(b"true"))
    while not (finished := opened.wait(may_compare_later=[b"true"])):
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


@contextmanager
def open_pass(box, backend="fanotify"):
    with open_session(box, backend) as opened:
        opened.check_containment()
        yield opened


@pytest.fixture
def in_turn(box, monkeypatch):
    """Runs shell code contained, with no hurry between two runs."""
    monkeypatch.setattr(session, "_FRESH_CONTROL_SECONDS", PATIENCE)

    def run(opened, code, contain=True):
        code = f"set -e; cd {box.mesh}; {code}".encode()
        opened.start(job(b"sh", b"/bin/sh", b"-c", code, contain=contain))
        return opened.await_alone()

    return run


@pytest.mark.parametrize("backend", ["ebpf", "fanotify"])
def test_unchanged_copy_serves_the_next_run(box, in_turn, backend):
    log = box.write(box.mesh / "chat.log", "old\n")
    with open_pass(box, backend) as opened:
        in_turn(opened, "cat chat.log")
        log.write_text("new\n")
        second = in_turn(opened, "cat chat.log")
        third = in_turn(opened, "echo x >> chat.log")
        assert next(opened._container._numbers) == 3
    assert (second.verdict, second.output) == ("clean", b"new\n")
    assert (third.verdict, log.read_text()) == ("forgery", "new\n")
    assert [kept.read_text() for kept in Path(os.fsdecode(third.kept)).rglob("*.log")] == ["x\n"]


@pytest.mark.parametrize("backend", ["ebpf", "fanotify"])
def test_session_is_at_rest_only_if_a_start_is_quick_and_its_events_can_wait(box, in_turn, backend):
    with open_pass(box, backend) as opened:
        assert not opened.is_at_rest
        in_turn(opened, "true")
        assert opened.is_at_rest == (backend == "ebpf")
        opened.sources.distrust("as after an overflow")
        assert not opened.is_at_rest


def test_run_sees_the_names_that_changed_since_the_one_before(box, in_turn):
    log, gone = box.write(box.mesh / "chat.log", "old\n"), box.write(box.mesh / "gone")
    with open_pass(box) as opened:
        in_turn(opened, "cat chat.log gone; test ! -e new")
        box.write(box.mesh / "new", "new\n"), gone.unlink()
        box.write(box.mesh / "next", "replaced\n").rename(log)
        second = in_turn(opened, "cat *; test ! -e gone")
    assert (second.verdict, second.output) == ("clean", b"replaced\nnew\n")


def test_folder_that_a_bound_fifo_holds_is_stale_for_one_run_only(box, in_turn):
    def make_folder(state):
        box.write(box.mesh / "sub/state", state)
        os.mkfifo(box.mesh / "sub/fifo")

    make_folder("old")
    with open_pass(box) as opened:
        start_until(gate := box.gate(), opened, box)
        (box.mesh / "sub").rename(box.root / "away")
        make_folder("new")
        gate.open()
        opened.await_alone()
        assert in_turn(opened, "grep new sub/state; echo x >> chat.log").verdict == "forgery"


def test_failed_attempt_does_not_freeze_a_folder_for_later_runs(box, in_turn):
    box.folder("mesh/sub").chmod(0o555)
    with open_pass(box) as opened:
        in_turn(opened, "rm -f sub/none")
        (box.mesh / "sub").chmod(0o755)
        assert in_turn(opened, "echo x > sub/new.log").verdict == "forgery"


def test_supervisor_that_crashes_between_two_runs_does_not_hang_the_session(box, in_turn):
    with open_pass(box) as opened:
        in_turn(opened, "true")
        resource.prlimit(opened._pool[0].pid, resource.RLIMIT_NOFILE, (1, 1))
        assert in_turn(opened, "true").shortfall == "blind"
        assert in_turn(opened, "true").verdict == "clean"


def test_no_run_starts_in_the_last_copy_once_its_disk_is_full(box, in_turn, monkeypatch):
    with open_pass(box) as opened:
        start_until(gate := box.gate(), opened, box)
        monkeypatch.setattr(storage, "_LEAST_FREE_BYTES", math.inf)
        gate.open()
        assert opened.await_alone().shortfall == "blind"
        with pytest.raises(Failure, match="is full"):
            in_turn(opened, "true")


@pytest.mark.parametrize(
    "code",
    [
        "echo x >> chat.log",
        ": >> chat.log",
        "rm chat.log",
        "mkdir new",
        "chmod 700 .",
        "touch -d @0 .",
        "/usr/bin/python3 -c \"import os; os.setxattr('.', 'user.a', b'')\"",
        "sudo mount -t tmpfs none ../point",
    ],
)
def test_run_finds_nothing_of_the_one_before(box, in_turn, code):
    box.write(box.mesh / "chat.log", "old\n"), box.folder("point")
    look = """stat -c '%a %Y' .; stat -c '%n %a %s' *; cat *; stat -f -c %T ../point
        /usr/bin/python3 -c 'import os; print(os.listxattr("."))'"""
    with open_pass(box) as opened:
        before = in_turn(opened, look)
        assert in_turn(opened, code).exit_code == 0
        with open(box.mesh / "chat.log", "r+") as log:  # with no event that rules out the copy
            log.write("new\n")
        after = in_turn(opened, look)
        times = [in_turn(opened, "stat -c %y *", contain=each).output for each in (True, False)]
    assert times[0] == times[1]
    assert (after.verdict, after.output) == ("clean", before.output.replace(b"old", b"new"))


def start_until(gate, opened, box, first=":", then=""):
    code = f"BOX={box.root}; {first}; {gate.code}; {then}".encode()
    opened.start(job(b"sh", b"/bin/sh", b"-c", code, contain=True))
    return gate.reached()


@pytest.mark.parametrize("jobs", [1, 2])
def test_processes_are_decoded_only_beside_another_run(box, in_turn, jobs):
    """In a run that changes nothing."""
    with open_session(box, "ebpf", jobs) as opened:
        events, deliver = [], opened.sources.deliver
        opened.sources.deliver = lambda new: (events.extend(new), deliver(new))
        assert in_turn(opened, "date | cat").verdict == "clean"
    assert sum(isinstance(each, Forked) for each in events) == (0 if jobs == 1 else 3)


@pytest.mark.parametrize("contain", [True, False])
@pytest.mark.parametrize("deed", ["chmod 600 chat.log", "echo x >> chat.log"])
def test_late_change_has_its_whole_chain_of_programs(box, deed, contain):
    """The processes' records have been deferred over a drain by then."""
    box.write(box.mesh / "chat.log")
    with open_pass(box, "ebpf") as opened:
        gate = box.gate()
        code = f"BOX={box.root}; cd {box.mesh}; date; {gate.code}; timeout 600 sh -c '{deed}; :'; :"
        opened.start(job(b"sh", b"/bin/sh", b"-c", code.encode(), contain=contain))
        gate.reached()
        opened.sources.drain()
        gate.open()
        run = opened.await_alone()
    chain = [process.comm for process in run.chain(run.writes[0])]
    assert (chain[:3], run.others) == ([b"sh", b"timeout", b"sh"], ())


def test_spared_daemon_that_did_nothing_leaves_the_probes_table(box, monkeypatch):
    dropped = []
    with open_session(box, "ebpf", spare=(b"sleep",)) as opened:
        monkeypatch.setattr(opened.sources._tracker._probes, "drop_member", dropped.append)
        run = opened.trace_alone(job(b"sh", b"/bin/sh", b"-c", b"setsid sleep 600 &"), Stop())
        (daemon,) = run.spared
        os.kill(daemon.pid, signal.SIGKILL)
    assert len(dropped) == 2  # with the cat that takes its output


@pytest.mark.parametrize("change", ["mount", "chown"])
def test_copy_is_not_used_again_after_a_change_that_it_cannot_follow(box, in_turn, change):
    point, gate, look = box.folder("point"), box.gate(), "stat -c %g .; stat -f -c %T ../point"
    with open_pass(box) as opened:
        start_until(gate, opened, box)
        if change == "mount":
            box.undo.enter_context(box.on_filesystem("tmpfs", point))
        else:
            os.chown(box.mesh, -1, 0)
        gate.open()
        opened.await_alone()
        assert in_turn(opened, look).output == in_turn(opened, look, contain=False).output


@pytest.mark.parametrize(
    ("before", "after", "doubts"),
    [(":", ": <> $F", ["stale-copy"]), ("rm $F", "echo x >> $F; cat $F", [])],
)
def test_file_that_was_opened_many_times_is_still_followed(box, before, after, doubts):
    file, gate = box.mesh / "scratch.tmp", box.gate()
    first = f"F={file}; for _ in 1 2 3 4; do echo x >> $F; done; {before}"
    with open_pass(box) as opened:
        start_until(gate, opened, box, first=first, then=after)
        box.write(file, "another program's\n")
        gate.open()
        assert [doubt.rule for doubt in opened.await_alone().doubts] == doubts


def test_run_is_blind_if_its_supervisor_dies_before_the_closing_control(box, monkeypatch):
    def ended_then_died(channel):
        os.kill(opened._pool[0].pid, signal.SIGKILL)
        return Ended(Ending(Outcome.ENDED, 0.1, pid=pid, exit_code=0))

    with open_pass(box) as opened:
        pid = start_until(gate := box.gate(), opened, box)
        monkeypatch.setattr(session, "receive", ended_then_died)
        monkeypatch.setattr(opened, "_poll", lambda running: {s.channel.fileno() for s in running})
        run = opened.await_alone()
        monkeypatch.undo()
        gate.open()
        assert run.shortfall == "blind"
        assert any("missed the closing control" in note for note in run.notes)
        assert opened.trace_alone(job(b"true", contain=True), None).verdict == "clean"


def test_run_is_blind_if_its_supervisor_has_no_descriptor_left_for_a_call(box):
    gate = box.gate()
    with open_pass(box) as opened:
        start_until(gate, opened, box, then="echo > $BOX/outside")
        held = set(map(int, os.listdir(f"/proc/{(pid := opened._pool[0].pid)}/fd")))
        lowest_free = min(set(range(len(held) + 1)) - held)
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (lowest_free, hard))
        gate.open()
        run = opened.await_alone()
    assert run.shortfall == "blind"
    assert "one of its calls could not be examined (Too many open files)" in run.notes


@pytest.mark.parametrize("has_control_expired", [False, True])
def test_run_after_an_unchanged_copy_is_where_it_should_be(box, in_turn, has_control_expired):
    """To write a new control, the supervisor has to leave the copy."""
    log = box.write(box.mesh / "chat.log", "old\n")
    with open_pass(box) as opened:
        for word, contain in (("private", True), ("real", False)):
            in_turn(opened, "true")
            if has_control_expired:
                opened._control_valid_until.clear()
            assert in_turn(opened, f"echo {word} >> chat.log", contain).verdict == "forgery"
    assert log.read_text() == "old\nreal\n"


@pytest.mark.parametrize("can_be_marked", [False, True])
def test_unchanged_copy_is_not_used_for_a_watch_that_has_moved(box, in_turn, can_be_marked):
    """If the new folder cannot be marked, no control is tried."""
    with open_pass(box) as opened:
        in_turn(opened, "true")
        box.mesh.rename(box.root / "before")
        log = box.write(box.mesh / "chat.log", "old\n")
        box.folder("mesh" + "/d" * (0 if can_be_marked else limits.DEPTH + 1))
        run = in_turn(opened, "echo x >> chat.log")
    assert (run.shortfall, log.read_text()) == (None if can_be_marked else "blind", "old\n")


@pytest.mark.parametrize("has_ended", [False, True])
def test_no_job_keeps_its_copy_once_another_has_found_the_watch_moved(box, in_turn, has_ended):
    *gates, last = map(box.gate, ("first", "second", "last"))

    def end(gate):
        gate.open()
        opened.await_alone()

    with open_pass(box) as opened:
        for gate in gates:  # A supervisor's first copy serves only one run.
            start_until(gate, opened, box)
        for gate in gates:
            end(gate)
        for gate in gates:
            start_until(gate, opened, box)
        end(gates[0])
        if has_ended:
            end(gates[1])
        box.mesh.rename(box.root / "before")
        log = box.write(box.mesh / "chat.log", "old\n")
        start_until(last, opened, box)
        if not has_ended:
            end(gates[1])
        assert in_turn(opened, "echo x >> chat.log").verdict == "forgery"
        end(last)
    assert log.read_text() == "old\n"

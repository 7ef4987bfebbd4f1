"""A preemptible kernel skips probes at random. Here chosen probes are skipped every time.

`make test-kernels` repeats the verdict tests on a kernel that really does it.
"""

import re
from contextlib import contextmanager

import pytest

from tests.support.box import finish
from tests.support.cases import OLD
from tests.support.world import mounted

# As the kernel would, report a rising count of skips for those programs.
COUNT_SKIPS = """import itertools, bpf.probes
counter = itertools.count()
bpf.probes.Probes.skipped = lambda self, program: next(counter) * (program in {programs})"""


@contextmanager
def skipping(box, *programs, only_for="true"):
    """Yields a meshtrace whose copies of these programs do nothing."""
    source = box.world.root / "src/bpf/probes.bpf.c"
    start = rf"(int ({'|'.join(programs)})\(.*\n{{)"
    text, count = re.subn(start, rf"\1 if ({only_for}) return 0;", source.read_text())
    assert count == len(programs)
    with mounted("--bind", box.write("skipping.c", text), source):
        yield box.launcher(COUNT_SKIPS.format(programs=programs))


@pytest.fixture
def on_ext4(box):
    with box.on_filesystem("ext4"):
        box.serve_outside()
        yield box.write(box.mesh / "chat.log", OLD)


def sweep(box, meshtrace, *wrapper):
    runs = finish(box.spawn(*wrapper, meshtrace, "sweep", "--json", "--backend", "ebpf")).runs
    return {name: run["reason"] or run["verdict"] for name, run in runs.items()}


def test_skipped_fork_costs_only_a_verdict_that_it_could_have_changed(box, on_ext4):
    box.tool("mesh-honest", f'(true); cat {on_ext4}; outside "echo real >> {on_ext4}"')
    box.tool("mesh-by-program", f"echo alive | tee -a {on_ext4}")
    # It never execs, so it is recognised only when it exits: after its write.
    box.tool("mesh-by-subshell", f"(echo alive >> {on_ext4}; sleep 0.1; :); :")
    with skipping(box, "on_fork") as meshtrace:
        verdicts = sweep(box, meshtrace)
    assert verdicts.pop("mesh-by-subshell") in ("forgery", "unexplained-change")
    assert verdicts == {"mesh-honest": "clean", "mesh-by-program": "forgery"}


def test_child_whose_fork_was_skipped_hides_no_change_and_no_bytes(box, on_ext4):
    """Until it execs, forks or exits, no probe on files knows it as a member."""
    touch = f"import os; os.wait() if os.fork() else (os.utime('{on_ext4}'), os._exit(0))"
    box.tool("mesh-touches", f'python3 -c "{touch}"; outside "echo real >> {on_ext4}"')
    box.tool("mesh-appends", f"echo alive >> {on_ext4}; (echo alive >> {on_ext4}); :")
    with skipping(box, "on_fork") as meshtrace:
        runs = finish(box.spawn(meshtrace, "sweep", "--json", "--backend", "ebpf")).runs
    assert runs["mesh-touches"]["reason"] == "unexplained-change"
    assert "byte counts may be too low" in "".join(runs["mesh-appends"]["notes"])


def test_member_that_no_probe_saw_is_not_taken_for_an_outsider(box, on_ext4):
    box.tool("mesh-a", f"(echo alive >> {on_ext4}); :")
    with skipping(box, "on_fork", "on_exit") as meshtrace:
        assert sweep(box, meshtrace) == {"mesh-a": "unexplained-change"}


def test_outsider_that_gets_a_members_pid_is_not_charged(box, on_ext4):
    """clone3 can ask for a pid, so the stale entry is hit without waiting for pids to wrap."""
    as_pid = f"sudo -n {box.world.deeds} mmap-as-pid {on_ext4}"
    box.tool("mesh-a", f'true & wait; outside "{as_pid} $!"; grep -q alive {on_ext4}')
    with skipping(box, "on_exit") as meshtrace:
        assert sweep(box, meshtrace)["mesh-a"] in ("clean", "unexplained-change")


def test_skipped_file_probes_leave_fanotify_to_prove_or_doubt(box, on_ext4):
    box.tool("mesh-honest", f'cat {on_ext4}; outside "echo real >> {on_ext4}"')
    box.tool("mesh-appends", f"echo alive >> {on_ext4}")
    box.tool("mesh-stores", f'{box.world.deeds} mmap {on_ext4}; outside "echo real >> {on_ext4}"')
    box.tool("mesh-touches", f'touch {on_ext4}; outside "echo real >> {on_ext4}"')
    not_the_control = "current_member() && !(current_member() ?: &(struct member){})->is_supervisor"
    with skipping(
        box, "on_write_end", "on_page_dirty", "on_inode_dirty", only_for=not_the_control
    ) as meshtrace:
        assert sweep(box, meshtrace) == {
            "mesh-honest": "clean",
            "mesh-appends": "forgery",
            "mesh-stores": "unexplained-change",
            "mesh-touches": "unexplained-change",
        }

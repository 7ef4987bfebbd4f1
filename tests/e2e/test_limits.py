"""Past each limit comes a clear refusal or `inconclusive`, under a cap on memory."""

import os
import resource
import subprocess

import pytest

from tests.support.box import finish
from tests.support.world import mounted, sh
from tracer import limits

CAP = 700 * limits.MIB
# `make soak` goes past the real counts. That takes minutes, so CI lowers them.
DIVISOR = 1 if os.environ.get("MESHTRACE_TEST_SOAK") else 50
COUNTS = {name: getattr(limits, name) // DIVISOR for name in ("ENTRIES", "FILE_USES", "PROCESSES")}


def capped_sweep(box, *words, backend="ebpf", **options):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))

    launcher = box.with_limits(**COUNTS)
    words = ("sweep", "--json", "--timeout", "200", "--backend", backend, *words)
    return finish(box.spawn(launcher, *words, preexec_fn=cap, **options))


@pytest.fixture
def in_memory(box):
    """Hundreds of thousands of files come and go much faster here."""
    options = f"nr_inodes=0,uid={box.owner.pw_uid}"
    with mounted("-t", "tmpfs", "-o", options, "none", box.mesh):
        yield


def nest(box, name, depth):
    sh("sh", "-ec", f'for i in $(seq {depth}); do mkdir "$0"; cd -P "$0"; done', name, cwd=box.mesh)


@pytest.mark.parametrize(
    ("name", "depth", "clue"),
    [("d", limits.DEPTH + 1, "folders deep"), ("n" * 250, 16, "bytes long")],
)
def test_deep_or_long_path_is_refused(box, name, depth, clue):
    box.tool("mesh-a")
    nest(box, name, depth)
    result = capped_sweep(box)
    assert (result.code, clue in result.err) == (2, True)


def test_write_at_the_deepest_level_is_counted(box):
    deepest = "d/" * (limits.DEPTH - 1) + "file"
    box.write(box.mesh / deepest)
    box.forger("mesh-a", deepest)
    assert [w["bytes"] for w in box.sweep(backend="ebpf").runs["mesh-a"]["writes"]] == [6]


def test_run_that_digs_past_the_depth_limit_is_not_clean(box, backend):
    box.tool("mesh-a", f'd="$MESH_HOME/{"d/" * 100}"; mkdir -p "$d"; echo > "$d/file"')
    assert capped_sweep(box, "--no-contain", backend=backend).runs["mesh-a"]["reason"] == "blind"


def test_too_many_files_are_refused(box, in_memory):
    box.tool("mesh-a")
    sh(box.world.deeds, "files", box.mesh / "f", COUNTS["ENTRIES"] + 2)
    result = capped_sweep(box)
    assert (result.code, "watch a smaller folder" in result.err) == (2, True)


def test_too_many_changes_in_one_run(box, in_memory):
    box.tool("mesh-a", f'{box.world.deeds} files "$MESH_HOME/test-" {COUNTS["FILE_USES"] + 1}')
    result = capped_sweep(box, stdout=subprocess.DEVNULL)
    assert (result.code, "inconclusive (events-lost)" in result.err) == (2, True)


def test_too_many_processes_in_one_run(box):
    box.tool("mesh-a", f"{box.world.deeds} children /dev/null {COUNTS['PROCESSES'] + 1}")
    run = capped_sweep(box).runs["mesh-a"]
    assert (run["reason"], "limit" in run["events_lost_by_stage"]) == ("events-lost", True)


def test_scattered_writes_keep_exact_bytes_and_clip_their_ranges(box):
    scatter = "import os, sys; fd = os.open(sys.argv[1], 1); [os.pwrite(fd, b'x', 2 * n) for n in range(5000)]"
    box.tool("mesh-a", f'python3 -c "{scatter}" {box.write(box.mesh / "file")}')
    (write,) = box.sweep(backend="ebpf").runs["mesh-a"]["writes"]
    assert (write["bytes"], len(write["ranges"]), write["ranges_clipped"]) == (5000, 1000, True)


def test_huge_config_and_huge_tool(box):
    box.tool("mesh-a")
    assert "MiB" in capped_sweep(box, "--config", "/dev/zero").err
    os.truncate(box.tool("mesh-huge"), 8 << 30)
    result = capped_sweep(box)
    assert (result.code, "mesh-huge is not swept" in result.err) == (0, True)

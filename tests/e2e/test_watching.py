"""The watched folder under strain: bursts, churn, depth, and links that lead where they should not."""

import os
from pathlib import Path

import pytest

from tests.support.box import PATIENCE, descriptor_info, finish, until
from tests.support.observing import judged, start_observer
from tests.support.world import mounted, sh
from tracer import limits

QUEUE = int(Path("/proc/sys/fs/fanotify/max_queued_events").read_text())


def test_pass_starts_during_a_burst_of_outside_writes(box):
    """Marking this many files takes longer than the outsider needs to fill fanotify's queue."""
    with box.on_filesystem("tmpfs"):
        sh(box.world.deeds, "files", box.mesh / "f", str(4 * QUEUE))
        # In the order of the walk, so that the busy files get their marks first.
        busy = os.listdir(box.mesh)[: QUEUE + 1000]
        writer = box.spawn(box.world.deeds, "noise", "15000", *busy, cwd=box.mesh)
        until(lambda: (box.mesh / busy[0]).stat().st_size, "the burst")
        box.tool("mesh-a", f"sudo -n kill {writer.pid}")
        result = box.sweep("-v")
    assert "arming the watched folders again" not in result.err
    assert result.runs["mesh-a"]["verdict"] == "clean"


@pytest.mark.usefixtures("uncontained")
def test_marks_and_memory_stay_flat_as_files_come_and_go(box, backend):
    def marks_after_churn(count):
        for number in range(count):
            folder = box.folder(f"mesh/job-{count}-{number}")
            target = box.write(f"targets/{count}-{number}/file")
            (folder / "link").symlink_to(target)
            os.link(box.write(folder / "file"), box.root / f"kept-{count}-{number}")
        until(lambda: marks() >= 4 * count, "the marks")
        for number, folder in enumerate(box.mesh.glob("job-*")):
            if number % 2:
                folder.rename(box.root / folder.name)
            else:
                sh("rm", "-r", folder)
        gate.open()
        gate.reached()
        return marks()

    def marks():
        return "".join(descriptor_info(sweep.pid).values()).count("fanotify ino:")

    gate = box.gate()
    for name in "abc":
        box.tool(f"mesh-{name}", gate.code)
    sweep = box.start("sweep", "--json", "--backend", backend, "--timeout", str(PATIENCE))
    gate.reached()
    assert [marks(), marks_after_churn(20), marks_after_churn(100)] == [1, 1, 1]
    gate.open()
    assert finish(sweep).runs["mesh-c"]["verdict"] == "clean"


def test_too_deep_a_folder_is_left_out_if_it_is_exempt(box):
    box.write(box.mesh / "cache" / ("d/" * (limits.DEPTH + 5)) / "file")
    box.tool("mesh-a", f'mkdir -p "$MESH_HOME/cache/{"e/" * 100}"; echo > "$MESH_HOME/cache/x"')
    box.forger("mesh-b")
    runs = box.sweep(*box.config('exempt = ["cache"]')).runs
    assert [run["verdict"] for run in runs.values()] == ["clean", "forgery"]


def subvolume(box, name):
    sh("btrfs", "-q", "subvolume", "create", box.root / name)
    return box.own(box.root / name)


@pytest.mark.parametrize("contain", ["--contain", "--no-contain"])
@pytest.mark.parametrize("is_watched", [True, False])
def test_link_between_a_btrfs_subvolume_and_another_filesystem(box, backend, contain, is_watched):
    with box.on_filesystem("btrfs", box.folder("disk")):
        folders = subvolume(box, "disk/volume"), box.folder("plain")
        near, far = folders if is_watched else folders[::-1]
        (near / "far.log").symlink_to(box.write(far / "target", "old\n"))
        box.forger("mesh-a", "near.log")
        box.forger("mesh-b", "far.log")
        box.tool("mesh-c", 'cat "$MESH_HOME/far.log"')
        runs = box.sweep("--watch", near, contain, backend=backend).runs
    assert [[write["path"] for write in run["writes"]] for run in runs.values()] == [
        [f"{near}/near.log"] * 2,
        [f"{near}/far.log"],
        [],
    ]
    assert [run["verdict"] for run in runs.values()] == ["forgery", "forgery", "clean"]


def test_observer_follows_a_link_into_a_btrfs_subvolume(box):
    with box.on_filesystem("btrfs", box.folder("disk")):
        target = box.write(subvolume(box, "disk/volume") / "target")
        (box.mesh / "chat.log").symlink_to(target)
        box.tool("mesh-a", f"rm {target}")
        start_observer(box)
        assert list(judged(box, "mesh-a").forged()) == [bytes(box.mesh / "chat.log")]


def test_link_to_files_with_the_same_ids_is_named_and_can_be_exempted(box):
    """A snapshot's files have the inode numbers and generations of the originals."""
    box.forger("mesh-a")
    with box.on_filesystem("btrfs", box.folder("disk")) as disk:
        volume = subvolume(box, "disk/volume")
        box.write(volume / "chat.log")
        sh("btrfs", "-q", "subvolume", "snapshot", volume, disk / "snapshot")
        (volume / "old.log").symlink_to(disk / "snapshot/chat.log")
        refused = box.sweep("--watch", volume)
        assert (refused.code, "6.8" in refused.err) == (2, False)
        assert f"the link {volume}/old.log" in refused.err
        assert box.sweep("--watch", volume, "--exempt", "old.log").code == 1


def test_one_fuse_mount_is_watched_beside_another_filesystem_and_a_second_is_refused(box):
    box.forger("mesh-a", "one/chat.log")

    def linked_mount(name):
        (box.mesh / name).symlink_to(point := box.folder(f"mounts/{name}/point"))
        return mounted("-t", "fuse.bindfs", box.folder(f"sources/{name}"), point)

    with linked_mount("one"):
        assert box.sweep().runs["mesh-a"]["verdict"] == "forgery"
        with linked_mount("two"):
            refused = box.sweep()
    assert (refused.code, f"the link {box.mesh}/two" in refused.err) == (2, True)


def test_link_into_a_folder_of_roots_gives_no_name_away(box, backend):
    gate, open_to_all = box.gate(), box.folder("open")
    closed = {"closed": 0o700, "unlisted": 0o711, "open/inner": 0o700}
    for name, mode in closed.items():
        (box.root / name).mkdir(mode)
        (box.root / name / "old-secret").touch()
    for name in ("closed", "unlisted", "open"):
        (box.mesh / name).symlink_to(box.root / name)
    box.tool("mesh-a", gate.code)
    sweep = box.start("sweep", "--json", "-v", "--backend", backend, "--timeout", str(PATIENCE))
    gate.reached()
    for name in closed:
        (box.root / name / "old-secret").write_text("changed")
        (box.root / name / "new-secret").write_text("made")
    (open_to_all / "public").write_text("made")
    gate.open()
    result = finish(sweep)
    assert "secret" not in result.out + result.err
    assert [other["path"] for other in result.runs["mesh-a"]["others"]] == [
        f"{box.mesh}/open/public"
    ]

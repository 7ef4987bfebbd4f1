"""Ways of changing a file that fanotify does not report as the test's. None may pass as clean."""

import os
import signal
import subprocess

import pytest

from tests.support.box import PATIENCE, descriptor_info, finish
from tests.support.cases import OLD
from tests.support.world import mounted, sh

pytestmark = [pytest.mark.kernel, pytest.mark.usefixtures("uncontained")]

FILESYSTEMS = ["ext4", "ext4,nodelalloc", "ext4,data=journal", "xfs", "tmpfs", "overlay"]
WAYS = ["append", "utime", "mmap", "aio", "uring", "map-only", "bad-buffer", "bad-fallocate"]


def fingerprint(path):
    with path.open("rb") as file:
        return path.stat().st_mtime_ns, path.stat().st_size, file.read(100)


@pytest.mark.parametrize("kind", FILESYSTEMS)
def test_whatever_changed_the_file_is_not_clean(box, backend, kind):
    with box.on_filesystem(kind):
        logs = {way: box.write(box.mesh / f"{way}.out", OLD) for way in WAYS}
        for way, log in logs.items():
            os.utime(log, (1, 1))
            box.tool(f"mesh-{way}", f"{box.world.deeds} {way} {log}")
        box.tool("mesh-temporary", 't=$(mktemp -p "$MESH_HOME"); echo x > "$t"; rm "$t"')
        os.sync()
        before = {way: fingerprint(log) for way, log in logs.items()}
        # In this order, since the failed fallocate fills the disk.
        result = box.sweep("mesh-temporary", *(f"mesh-{way}" for way in logs), backend=backend)
        if result.code == 2 and kind == "overlay" and not result.out:
            pytest.xfail("this kernel gives no file handles on an overlay")
        runs = result.runs
        changed = {way for way, log in logs.items() if fingerprint(log) != before[way]}
    assert changed >= {"append", "utime", "mmap", "aio", "uring"}
    for way in changed:
        run = runs[f"mesh-{way}"]
        is_exact = backend == "ebpf" and kind == "ext4"
        assert run["verdict"] == "forgery" or (not is_exact and run["doubts"]), (way, run)
    for way in logs.keys() - changed:
        assert runs[f"mesh-{way}"]["verdict"] != "forgery", way
    assert runs["mesh-temporary"]["verdict"] == "clean"
    if backend == "ebpf":
        assert [write["bytes"] for write in runs["mesh-append"]["writes"]] == [6]


def test_outsider_that_is_slow_to_close_leaves_no_doubt(box, backend):
    log = box.write(box.mesh / "chat.log", OLD)
    os.utime(log, (1, 1))
    box.serve_outside()
    box.tool("mesh-honest", f'outside "read < <({box.world.deeds} slow-aio {log})"')
    run = box.sweep(backend=backend).runs["mesh-honest"]
    assert log.read_text().startswith("alive")
    assert (run["verdict"], run["doubts"]) == ("clean", [])


def attach_loop(box, image):
    device = subprocess.check_output(["losetup", "--find", "--show", image], text=True).strip()
    box.undo.callback(sh, "losetup", "--detach", device)
    return device


def test_write_through_a_loop_device(box, backend):
    image = box.write(box.mesh / "disk.img", "x" * 65536)
    os.utime(image, (1, 1))
    box.tool("mesh-a", f"echo alive | sudo -n dd of={attach_loop(box, image)}")
    box.tool("mesh-b")
    a, b = box.sweep(backend=backend).runs.values()
    assert (a["reason"], a["unexplained"], b["verdict"]) == (
        "unexplained-change",
        [str(image)],
        "clean",
    )
    assert a["doubts"][0]["rule"] in ("unreported-change", "written-by-proxy")


def test_write_in_a_mounted_image(box, backend):
    image, point = box.write(box.mesh / "disk.img"), box.folder("mounted")
    sh(
        "/sbin/mkfs.ext4",
        "-q",
        "-E",
        "lazy_itable_init=0,lazy_journal_init=0",
        image,
        "8M",
        capture_output=True,
    )
    with mounted("-o", "loop", image, point):
        box.own(point)
        os.sync()
        box.tool("mesh-a", f"echo alive > {point}/beat")
        assert box.sweep(backend=backend).runs["mesh-a"]["unexplained"] == [str(image)]


def test_write_through_a_fuse_server(box, backend):
    log, view = box.write(box.mesh / "chat.log", OLD), box.folder("view")
    sh("bindfs", box.mesh, view)
    box.undo.callback(sh, "umount", "--lazy", view)
    box.tool("mesh-a", f"echo alive >> {view}/chat.log")
    box.tool("mesh-b", f"cat {view}/chat.log")
    a, b = box.sweep(backend=backend).runs.values()
    assert (a["unexplained"], a["doubts"][0]["rule"]) == ([str(log)], "written-by-proxy")
    assert b["verdict"] == "clean"


def hide_layer(box):
    """Put an overlay on the watched folder, and return its upper layer: a way round fanotify."""
    box.undo.enter_context(box.on_filesystem("overlay"))
    box.write(box.mesh / "chat.log", OLD)
    (upper,) = box.root.glob("*/upper")
    upper.parent.chmod(0o755)
    return upper


needs_overlay_handles = pytest.mark.xfail(
    tuple(map(int, os.uname().release.split(".")[:2])) < (6, 6), reason="needs Linux 6.6", run=False
)


@needs_overlay_handles
@pytest.mark.parametrize(
    "deed", ["echo alive >> chat.log", "touch -d 2001-01-01 chat.log", "echo > new.log"]
)
def test_change_below_an_overlay_is_found_by_comparing(box, backend, deed):
    upper = hide_layer(box)
    result = box.meshtrace("run", "--json", "--backend", backend, "--", "sh", "-c", deed, cwd=upper)
    (run,) = result.json["runs"]
    assert (result.code, [doubt["rule"] for doubt in run["doubts"]]) == (2, ["unreported-change"])


@needs_overlay_handles
def test_late_comparison_takes_back_the_clean_verdicts_since_the_last(box):
    upper = hide_layer(box)
    sh(box.world.deeds, "files", box.mesh / "many", "20000")
    for name in "abd":
        box.tool(f"mesh-{name}")
    box.tool("mesh-c", f"echo alive >> {upper}/chat.log")
    result = box.sweep()
    stored = {run["tool"]: run["reason"] for run in box.read("dump")["runs"]}
    assert stored == {name: run["reason"] for name, run in result.runs.items()}
    assert (stored["mesh-a"], stored["mesh-c"]) == (None, "unexplained-change")
    assert "mesh-c" in {
        spot["tool"] for spot in box.read("status")["verdicts"] if spot["verdict"] is None
    }


@needs_overlay_handles
def test_finding_is_not_closed_ahead_of_the_comparison(box):
    upper = hide_layer(box)
    sh(box.world.deeds, "files", box.mesh / "many", "20000")
    box.tool("mesh-a"), box.forger("mesh-b")
    box.sweep()
    box.tool("mesh-b", f"echo alive >> {upper}/chat.log")
    box.sweep("mesh-a", "mesh-b")
    assert [finding["tool"] for finding in box.read("status")["findings"]] == ["mesh-b"]


def test_filesystem_mounted_during_the_pass(box, backend):
    point = box.folder("mesh/disk")
    box.undo.callback(subprocess.run, ["umount", "--lazy", point])
    box.tool(
        "mesh-a", f"sudo -n mount -t tmpfs -o mode=777 none {point}; echo alive > {point}/a.log"
    )
    box.forger("mesh-b", "disk/b.log")
    box.tool("mesh-c")
    a, b, c = box.sweep(backend=backend).runs.values()
    assert (a["reason"], b["verdict"], c["verdict"]) == ("blind", "forgery", "clean")
    assert sum(write["bytes"] or 0 for write in b["writes"]) == (6 if backend == "ebpf" else 0)


def test_filesystem_below_the_watch_can_be_unmounted(box, backend):
    point, gate = box.folder("mesh/disk"), box.gate()
    sh("mount", "-t", "tmpfs", "-o", "mode=777", "none", point)
    box.undo.callback(subprocess.run, ["umount", "--lazy", point], capture_output=True)
    box.write(point / "a.log")
    box.tool("mesh-a", gate.code)
    box.forger("mesh-b", "disk/b.log")
    sweep = box.start("sweep", "--json", "--backend", backend, "--timeout", str(PATIENCE))
    gate.reached()
    sh("umount", point)
    gate.open()
    assert [run["verdict"] for run in finish(sweep).runs.values()] == ["inconclusive", "forgery"]


def test_write_in_a_new_subvolume(box, backend):
    with box.on_filesystem("btrfs"):
        box.tool(
            "mesh-a", 'btrfs subvolume create "$MESH_HOME/new"; echo alive > "$MESH_HOME/new/a.log"'
        )
        run = box.sweep(backend=backend).runs["mesh-a"]
    assert (run["exit_code"], run["verdict"] == "clean") == (0, False)


def sweep_unattended(box, backend, body):
    """The tracer is stopped while `body` runs, so no new folder gets a mark in time."""
    before, after = box.gate("before"), box.gate("after")
    box.serve_outside()
    box.tool("mesh-a", f'cd "$MESH_HOME"; {before.code}; {body}; {after.code}')
    sweep = box.start("sweep", "--json", "--backend", backend, "--timeout", str(PATIENCE))
    before.reached()
    sweep.send_signal(signal.SIGSTOP)
    before.open()
    after.reached()
    sweep.send_signal(signal.SIGCONT)
    after.open()
    return finish(sweep).runs["mesh-a"]


OUTSIDERS_FOLDER = 'outside "mkdir $PWD/d; echo old > $PWD/d/f"'
BY_LINK = "ln d/f ../link; echo alive >> ../link; rm ../link"
# What the test does, and the verdict and the rule with eBPF on ext4.
UNATTENDED = {
    "create": ("mkdir d; : > d/f", "forgery", "traced-create"),
    "move": ("mkdir d; echo > ../f; mv ../f d", "forgery", "traced-move"),
    "spool": (
        'mkdir d; sleep 0.05; echo job > d/f; outside "rm $PWD/d/f"',
        "forgery",
        "traced-create",
    ),
    "empty-spool": ('mkdir d; : > d/f; outside "rm $PWD/d/f"; rmdir d', "forgery", "traced-create"),
    "taken-away": (
        'mkdir d; echo job > d/f; outside "mv $PWD/d/f $PWD/.."',
        "inconclusive",
        "unconfirmed-change",
    ),
    "write": (f"{OUTSIDERS_FOLDER}; echo alive >> d/f", "forgery", "traced-write"),
    "touch": (f"{OUTSIDERS_FOLDER}; touch -c d/f", "forgery", "traced-touch"),
    "delete": (f"{OUTSIDERS_FOLDER}; rm d/f", "inconclusive", "unconfirmed-change"),
    "hard-link": (f"{OUTSIDERS_FOLDER}; {BY_LINK}", "forgery", "traced-write"),
    "read": (f"{OUTSIDERS_FOLDER}; cat d/f", "clean", None),
    "temporary": ("mkdir d; echo x > d/f; rm d/f", "clean", None),
    "filled-by-outsider": ('mkdir d; outside "echo > $PWD/d/f"', "clean", None),
}


@pytest.mark.parametrize("name", UNATTENDED)
def test_change_in_a_folder_that_has_no_mark_yet(box, name):
    body, verdict, rule = UNATTENDED[name]
    with box.on_filesystem("ext4", box.folder("disk")):
        box.mesh = box.folder("disk/mesh")
        box.environment["MESH_HOME"] = str(box.mesh)
        run = sweep_unattended(box, "ebpf", body)
    found = [(w["path"], w["evidence"]) for w in run["writes"] if w["class"] == "durable"]
    found += [(doubt["path"], doubt["rule"]) for doubt in run["doubts"]]
    assert run["verdict"] == verdict, run
    assert (str(box.mesh / "d/f"), rule) in found or (not rule and not found)


@pytest.mark.parametrize("name", ["create", "spool", "write"])
def test_fallback_doubts_a_folder_that_had_no_mark_yet(box, name):
    assert sweep_unattended(box, "fanotify", UNATTENDED[name][0])["reason"] == "unexplained-change"


@pytest.mark.parametrize(("kind", "verdict"), [("ext4", "forgery"), ("xfs", "inconclusive")])
def test_new_file_is_written_through_an_outside_link_before_it_has_a_mark(box, kind, verdict):
    with box.on_filesystem(kind, box.folder("disk")):
        box.mesh = box.folder("disk/mesh/d").parent
        box.environment["MESH_HOME"] = str(box.mesh)
        run = sweep_unattended(box, "ebpf", f'outside "echo old > $PWD/d/f"; {BY_LINK}')
    assert run["verdict"] == verdict, run


def test_pid_file_that_is_deleted_before_it_can_be_read(box, backend):
    run = sweep_unattended(box, backend, 'outside "echo 1 > $PWD/d.pid"; rm d.pid')
    assert run["doubts"][0]["rule"] == "unknown-lock"


def test_only_the_filesystems_that_need_it_pay_for_a_hook_on_every_system_call(box):
    def tracepoints():
        gate = box.gate(box.filesystem)
        box.tool("mesh-a", gate.code)
        sweep = box.start("sweep", "--backend", "ebpf", "--timeout", str(PATIENCE))
        gate.reached()
        links = "".join(descriptor_info(sweep.pid).values())
        gate.open()
        finish(sweep)
        return {name for name in ("sys_exit", "ext4_da_write_end") if f"\t{name}\n" in links}

    with box.on_filesystem("ext4"):
        assert tracepoints() == {"ext4_da_write_end"}
    with box.on_filesystem("tmpfs"):
        assert tracepoints() == {"sys_exit"}

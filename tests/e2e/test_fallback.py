"""Where the box lacks something, meshtrace falls back loudly or refuses clearly."""

import pytest

from tests.support.box import finish
from tests.support.world import mounted

pytestmark = pytest.mark.kernel

WITHOUT = 'mount -t tmpfs none "$0" && exec "$@"'
LACKS = {
    "bcc": (
        ["unshare", "-m", "sh", "-c", WITHOUT, "/usr/lib/python3/dist-packages"],
        "python3-bpfcc",
    ),
    "BTF": (["unshare", "-m", "sh", "-c", WITHOUT, "/sys/kernel/btf"], "no BTF"),
    "architecture": (["linux32"], "the probes know x86_64 and aarch64"),
}


def under(box, wrapper, *words):
    return finish(box.spawn(*wrapper, box.world.meshtrace, *words, "--json"))


@pytest.mark.parametrize("lack", LACKS)
def test_auto_falls_back_and_says_why(box, lack):
    wrapper, clue = LACKS[lack]
    box.forger("mesh-a")
    result = under(box, wrapper, "sweep")
    assert (result.code, result.json["backend"]) == (1, "fanotify")
    assert "falling back" in result.err
    assert clue in result.err

    named = under(box, wrapper, "sweep", "--backend", "ebpf")
    assert (named.code, named.out) == (2, "")

    checks = {check["name"]: check for check in under(box, wrapper, "doctor").json["checks"]}
    assert checks[lack]["status"] == "fail"
    assert checks[lack]["mend"]
    assert checks["control write"]["status"] == "ok"


def test_refused_probe_costs_one_line_and_its_log_is_shown_on_request(box):
    source = box.world.root / "src/bpf/probes.bpf.c"
    unsafe = source.read_text().replace("if (!who || !copied)", "if (!copied)")
    box.forger("mesh-a")
    with box.on_filesystem("ext4"), mounted("--bind", box.write("unsafe.c", unsafe), source):
        result, verbose = box.sweep(backend="auto"), box.sweep("-v")
        doctor = box.meshtrace("doctor")
    assert "invalid mem access" in verbose.err
    assert "invalid mem access" in doctor.out
    notice, _progress = result.err.splitlines()
    assert "refused the probe on_write_end" in notice
    assert (result.code, result.json["backend"]) == (1, "fanotify")


def test_pid_namespace(box):
    box.forger("mesh-a")
    box.tool("mesh-b")
    inside = ["unshare", "--pid", "--fork", "--mount-proc"]
    assert [run["verdict"] for run in under(box, inside, "sweep").runs.values()] == [
        "forgery",
        "clean",
    ]
    for wrapper, words, clue in (
        (inside, ["--backend", "fanotify"], "pid namespace"),
        (inside[:3], [], "mount a fresh /proc"),
    ):
        refused = under(box, wrapper, "sweep", *words)
        assert refused.code == 2
        assert clue in refused.err


@pytest.mark.usefixtures("uncontained")
def test_filesystem_without_file_handles(box):
    box.forger("mesh-a")
    with mounted("-t", "ramfs", "-o", "mode=777", "none", box.mesh):
        result = box.sweep()
    # Newer kernels can watch any filesystem.
    assert result.code == 1 or (result.code == 2 and "fanotify cannot watch" in result.err)


def test_doctor_on_a_sound_box(box):
    box.tool("mesh-a")
    result = box.meshtrace("doctor", "--json")
    assert result.code == 0
    assert {check["status"] for check in result.json["checks"]} == {"ok"}
    assert list(box.mesh.iterdir()) == []
    assert not box.state.exists()


def test_doctor_without_root_checks_what_it_can(box):
    result = box.meshtrace("doctor", user=box.owner.pw_name)
    assert result.code == 2
    assert f"sudo {box.world.meshtrace} doctor" in result.out
    assert "unchecked control write" in result.out

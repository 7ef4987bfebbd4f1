"""The probes work with each Debian release's bcc, and are compiled again when it changes."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from tests.support.box import finish
from tests.support.observing import judged, start_observer, stop_observer
from tests.support.world import CHECKOUT, mounted

BCC = {"12": "bcc 0.26.", "13": "bcc 0.31."}
CACHE = Path("/run/meshtrace/probes")


@pytest.fixture(params=BCC)
def release(request, box):
    """Has the box run meshtrace in that Debian release's userland."""
    command = f'"{CHECKOUT}/scripts/in-debian" {request.param} "{CHECKOUT}/.venv/bin/meshtrace"'
    launcher = box.write("meshtrace", f'#!/bin/sh\nexec {command} "$@"\n', 0o755)
    box.world = replace(box.world, meshtrace=launcher)
    return request.param


def test_every_program_loads(box, release):
    box.tool("mesh-a")
    result = box.meshtrace("doctor", "--json")
    checks = {check["name"]: check for check in result.json["checks"]}
    assert checks["bcc"]["detail"].startswith(BCC[release])
    assert [check for check in checks.values() if check["status"] != "ok"] == []
    assert {"probes for observe", "probes for explain"} <= checks.keys()


@pytest.mark.parametrize("filesystem", ["ext4", "tmpfs"])
def test_pass_names_the_forger_with_its_bytes(box, release, filesystem):
    box.forger("mesh-a")
    box.tool("mesh-b", 'cat "$MESH_HOME/chat.log"')
    with box.on_filesystem(filesystem):
        log = box.write(box.mesh / "chat.log", "real\n")
        result = box.sweep("--contain")
        assert log.read_text() == "real\n"
    assert result.json["backend"] == "ebpf"
    assert [run["verdict"] for run in result.runs.values()] == ["forgery", "clean"]
    writes = result.runs["mesh-a"]["writes"]
    assert [(write["path"], write["bytes"]) for write in writes] == [(str(log), len("alive\n"))]


def test_observer_names_the_forger_with_its_bytes(box, release):
    box.forger("mesh-a")
    box.write(box.mesh / "chat.log", "real\n")
    observer = start_observer(box)
    run = judged(box, "mesh-a")
    stop_observer(observer)
    assert [(write.size, write.sample) for write in run.writes] == [(6, b"alive\n")]


def test_warning_is_an_error(box, release):
    source = CHECKOUT / "bpf/probes.bpf.c"
    with mounted("--bind", box.write("bad.c", f"{source.read_text()}static int idle;\n"), source):
        result = box.meshtrace("run", "--backend", "ebpf", "--", "true")
    assert "error: unused variable 'idle'" in result.err
    assert result.code == 2


ANOTHER_BUILD = """import os
system = os.uname()
os.uname = lambda: os.uname_result((*system[:3], "#2", system.machine))"""


def test_cache_is_used_until_the_compiler_its_flags_its_headers_or_the_kernel_change(box):
    def compiles(**env):
        before = CACHE.stat().st_ino if CACHE.exists() else None
        assert box.meshtrace("run", "--backend", "ebpf", "--", "true", env=env).code == 0
        return CACHE.stat().st_ino != before

    def edited(path, old, new):
        return mounted("--bind", box.write(path.name, path.read_text().replace(old, new)), path)

    bpf, libraries = box.world.root / "src/bpf", box.folder("lib")
    libbcc = next(Path("/usr/lib").glob("*/libbcc.so.0")).resolve()
    with mounted("--mkdir", "-t", "tmpfs", "none", CACHE.parent):
        assert (compiles(), compiles()) == (True, False)
        with edited(bpf / "shim/include/linux/types.h", "#pragma once", "#pragma once\n"):
            assert compiles()
            with edited(bpf / "compiler.py", '"-g0"', '"-g0", "-DUNUSED"'):
                assert compiles()
                with mounted("--bind", shutil.copy(libbcc, box.root), libbcc):
                    assert compiles()
                    assert compiles(LD_LIBRARY_PATH=str(libraries))
        compiles()
        with edited(bpf / "kernel.py", "_OFFSETS = {", '_OFFSETS = {"UNUSED": "pid.level",'):
            assert compiles()
        compiles()
        with edited(bpf / "__init__.py", "\nclass ", f"\n{ANOTHER_BUILD}\nclass "):
            assert compiles()


@pytest.mark.parametrize(
    ("old", "new", "cause", "hint"),
    [
        ("if (!who || !copied)", "if (!copied)", "invalid mem access", "a bug in meshtrace"),
        ("if (!who || !copied)", "if (!whom)", "could not build the probes", "a bug in meshtrace"),
        ("(void *)112;", "(void *)9999;", "the helper unknown#9999", "Linux 5.17 or later"),
    ],
)
def test_bad_probe_is_refused_with_its_cause(box, old, new, cause, hint):
    source = box.world.root / "src/bpf/probes.bpf.c"
    box.tool("mesh-a")
    with mounted("--bind", box.write("bad.c", source.read_text().replace(old, new)), source):
        result = box.meshtrace("doctor", "--json")
    checks = {check["name"]: check for check in result.json["checks"]}
    assert cause in checks["hooks"]["detail"]
    assert hint in checks["hooks"]["mend"]
    assert (checks["bcc"]["detail"] in checks["hooks"]["detail"]) == ("bug" in hint)


def test_lack_of_rights_is_blamed_on_neither_the_probes_nor_the_kernel(box):
    box.tool("mesh-a")
    without = ("setpriv", "--bounding-set=-bpf,-sys_admin,-perfmon")
    result = finish(box.spawn(*without, box.world.meshtrace, "doctor", "--json"))
    (hooks,) = (check for check in result.json["checks"] if check["name"] == "hooks")
    assert "Operation not permitted" in hooks["detail"]
    assert hooks["mend"].startswith("run as the host's root")

"""`protect` when its service is missing or ends."""

import ctypes
import os
import signal
from pathlib import Path

import pytest

from bpf.syscalls import call_number
from tests.support.box import finish, is_alive, until
from tests.support.observing import COUNT, FORGE, Served, stop_observer
from tracer.system import libc


@pytest.mark.parametrize("how", ["stop", "kill", "kill its supervisor"])
def test_caller_never_sees_a_pass_when_the_service_ends(box, how):
    gate = box.gate()
    box.tool("mesh-a", f"{COUNT}; {FORGE}; trap 'exit 0' TERM; {gate.code}")
    box.tool("mesh-b", f"{COUNT}; {FORGE}; exit 5")
    served = Served(box)
    client = served.start("exec mesh-a --test")
    test = gate.reached()
    if how == "stop":
        stop_observer(served.observer)
    elif how == "kill":
        served.observer.kill()
    else:
        os.kill(int(Path(f"/proc/{test}/stat").read_text().split()[3]), signal.SIGKILL)
    result = finish(client)
    assert (result.code, served.count(), served.log.read_text()) == (125, 1, "")
    until(lambda: not is_alive(test), "the test to end")
    assert how == "kill" or served.judged("mesh-a").verdict == "forgery"
    assert how != "stop" or box.copies == []
    assert (served.job("mesh-b --test").code, served.count()) == (5, 2)
    assert served.log.read_text() == ("" if how == "kill its supervisor" else "alive\n")


def test_full_disk_leaves_the_test_where_it_is(box):
    box.tool("mesh-a", f"{COUNT}; {FORGE}; exit 5")
    with box.on_filesystem("ext4", box.folder("copies")) as copies:
        served = Served(box, "--copy-dir", copies)
        free = os.statvfs(copies)
        with open(copies / "filler", "wb") as filler:
            os.posix_fallocate(filler.fileno(), 0, free.f_bavail * free.f_frsize)
        assert (served.job("mesh-a --test").code, served.count()) == (5, 1)
        assert not served.judged("mesh-a").contained
        stop_observer(served.observer)


def test_test_does_not_get_the_services_keyring(box):
    def join_keyring():
        libc.syscall(call_number("keyctl"), 1, ctypes.addressof(name), 0)

    name = ctypes.create_string_buffer(f"keys-{box.root.name}".encode())
    box.tool("mesh-keys", f"{FORGE}; cat /proc/keys")
    served = Served(box, preexec_fn=join_keyring)
    result = served.job("mesh-keys --test")
    assert name.value in Path("/proc/keys").read_bytes()
    assert (result.code, box.root.name in result.out, served.log.read_text()) == (0, False, "")


def test_status_names_each_caller_with_a_line_that_protects_it(box):
    box.forger("mesh-bash")
    box.write("bin/mesh-dash", f"#!/bin/sh\n: --test\n{FORGE}\n", 0o755)
    gate, served = box.gate(), Served(box, "--textfile", box.root / "metrics")
    code = f"#!/bin/bash\nBOX={box.root}; mesh-bash --test; mesh-bash --test; mesh-dash --test; {gate.code}\n"
    hourly, plain = box.write("hourly <b>", code, 0o755), {"BASH_ENV": "", "PYTHONPATH": ""}

    def listed(job, counts):
        """The caller, once the job has run its tests."""
        gate.reached()
        until(
            lambda: [each["count"] for each in box.read("status")["unprotected"]] == counts,
            "status",
        )
        gate.open()
        assert finish(job).code == 0
        return box.read("status")["unprotected"][0]

    caller = listed(served.start(f"'{hourly}'", env=plain), [3])
    assert (caller["caller"], caller["tools"]) == ("hourly <b>", ["mesh-bash", "mesh-dash"])
    assert caller["line"] in box.meshtrace("status").out
    assert "hourly &lt;b&gt;" in box.meshtrace("report", "-o", "-").out
    series = 'meshtrace_unprotected_runs{caller="hourly <b>",owner="meshowner"} 3.0'
    until(lambda: series in (box.root / "metrics").read_text(), "the metrics")

    caller = listed(served.start(caller["line"], env=plain), [2])
    assert (caller["tools"], served.log.read_text()) == (["mesh-dash"], "alive\n" * 4)
    hourly.write_text(code.replace("mesh-dash --test", caller["line"]))
    job = served.start(f"'{hourly}'")
    gate.reached()
    until(lambda: box.read("status")["unprotected"] == [], "status")
    gate.open()
    assert (finish(job).code, served.log.read_text()) == (0, "alive\n" * 4)
    served.observer.kill()
    until(lambda: "unprotected" in " ".join(box.read("status")["warnings"]), "a warning")

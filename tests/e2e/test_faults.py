"""After a fault a pass goes on, or fails with the true cause. The next needs no repair."""

import os
import re
import signal
from pathlib import Path

import pytest

from tests.support.box import finish
from tests.support.world import mounted

QUICK = ("sweep", "--backend", "fanotify")


def limited(box, limit, *words):
    return finish(box.spawn("prlimit", limit, box.world.meshtrace, *words))


@pytest.mark.parametrize(
    "removal",
    [
        'rm -r "$BOX/state"',
        'rm "$BOX"/state/*-wal',
        'mv "$BOX/state" "$BOX/away"; mkdir "$BOX/state"',
    ],
)
def test_store_removed_during_a_pass(box, removal):
    box.tool("mesh-a", removal)
    result = box.sweep()
    assert result.code == 2
    assert "was removed or replaced during the pass" in result.err
    box.tool("mesh-a")
    assert box.sweep().code == 0


def test_result_is_not_reported_until_it_is_on_disk(box):
    for number in range(50):
        box.tool(f"mesh-{number:02}")
    # strace counts for each thread. The first flush is of a claim alone, so 38 hold a result.
    failing = ("--seccomp-bpf", "-e", "fdatasync", "-e", "inject=fdatasync:error=EIO:when=40+")
    strace = ("strace", "-f", "-o", "/dev/null", *failing)
    result = finish(box.spawn(*strace, box.world.meshtrace, *QUICK))
    assert (result.code, "cannot be flushed" in result.err) == (2, True), result.err
    assert 0 < len(re.findall(r"mesh-\d+ clean", result.err)) <= 38


def test_compiled_probes_are_reused_only_while_they_are_whole_and_current(box):
    def sweep_and_find_probes():
        assert box.sweep().code == 1
        return kept.stat().st_ino

    box.forger("mesh-a")
    with mounted("-t", "tmpfs", "run", "/run"):
        kept = Path("/run/meshtrace/probes")
        assert sweep_and_find_probes() == sweep_and_find_probes()
        whole = kept.read_bytes()
        for damaged in (whole[:-9], re.sub(rb"[0-9a-f]{64}", b"0" * 64, whole, count=1)):
            kept.write_bytes(damaged)
            assert kept.stat().st_ino != sweep_and_find_probes()


def test_hook_that_fails_while_sigchld_is_ignored_is_called_again(box):
    box.forger("mesh-a")
    ignoring = {"preexec_fn": lambda: signal.signal(signal.SIGCHLD, signal.SIG_IGN)}
    assert "status 7" in box.sweep("--notify", "exit 7", **ignoring).err
    assert "new: mesh-a" in box.sweep("--notify", "cat").err


@pytest.mark.parametrize(
    ("closed", "code"), [("<&-", 0), (">&-", 2), ("2>&-", 0), ("<&- >&- 2>&-", 2)]
)
def test_closed_standard_streams(box, closed, code):
    box.tool("mesh-a")
    result = finish(box.spawn("sh", "-c", f'exec "$@" {closed}', "-", box.world.meshtrace, *QUICK))
    assert result.code == code, result.err
    assert ("standard output is closed" in result.err) == (closed == ">&-")
    assert box.read("status")["never_swept"] == []


def test_too_few_descriptors(box):
    box.tool("mesh-a")
    for most in range(5, 64, 2):
        result = limited(box, f"--nofile={most}", *QUICK)
        if result.code == 0:
            break
        assert (result.code, "Too many open files" in result.err) == (2, True), (most, result.err)
    assert (most > 5, result.code) == (True, 0)


@pytest.mark.parametrize("words", [QUICK, ("forecast",)])
def test_memory_cap(box, words):
    box.tool("mesh-a")
    box.sweep()  # The second pass is the first to load numpy.
    codes = set()
    for megabytes in range(30, 400, 24):
        result = limited(box, f"--as={megabytes << 20}", *words)
        codes.add(result.code)
        assert result.code == 0 or re.search("memory|failed to map", result.err, re.I), result.err
        if result.code == 0 and "meshtrace:" not in result.err:
            break
    assert codes == {0, 2}


@pytest.mark.parametrize(("package", "code"), [("typer", 2), ("pyroute2", 2), ("numpy", 0)])
@pytest.mark.parametrize(
    "content", ["import absent", "a torn li(", "import ctypes; ctypes.CDLL(None).exit(1)"]
)
def test_broken_package(box, package, code, content):
    box.tool("mesh-a")
    if package == "numpy":
        box.sweep()
    broken = box.write("broken/__init__.py", content).parent
    with mounted("--bind", broken, box.world.root / "site" / package):
        result = box.sweep(backend="fanotify")  # the one that loads pyroute2
    if "exit" in content:  # as OpenBLAS and LLVM do when they give up
        assert result.code == 2
    else:
        assert (result.code, "the installation is broken" in result.err) == (code, True), result.err


def test_metrics_are_rewritten_a_bounded_number_of_times(box):
    for number in range(120):
        box.forger(f"mesh-{number}")
    calls, metrics = box.root / "calls", box.root / "m.prom"
    finish(
        box.spawn(
            "strace",
            "-o",
            calls,
            "-e",
            "trace=/rename",
            box.world.meshtrace,
            *QUICK,
            "--textfile",
            metrics,
        )
    )
    assert 2 < calls.read_text().count("m.prom") <= 42
    assert 'meshtrace_findings_open{owner="meshowner"} 120.0' in metrics.read_text()


@pytest.mark.parametrize("first", ["pass", "named"])
def test_named_sweep_leaves_the_claim_of_a_running_pass(box, first):
    gates = {"pass": box.gate("pass"), "named": box.gate("named")}
    box.tool(
        "mesh-a", f"if [[ $NAMED ]]; then {gates['named'].code}; else {gates['pass'].code}; fi"
    )
    words = {"pass": (), "named": ("mesh-a", *box.config("env = {NAMED = 1}"))}
    sweeps = {}
    for which in sorted(gates, key=lambda each: each != first):
        sweeps[which] = box.start(*QUICK, *words[which])
        gates[which].reached()
    gates["named"].open()
    assert finish(sweeps["named"]).code == 0
    assert box.read("status")["running"]["now"] == ["mesh-a"]


@pytest.mark.parametrize(
    "write",
    [
        'date > "$MESH_HOME/report-$(date +%FT%T.%N).log"',
        'd="$MESH_HOME/$(date +%s%N)"; mkdir "$d"; date > "$d/report"',
        'mktemp -p "$MESH_HOME" report.XXXXXXXX',
        'date > "$MESH_HOME/$(cat /proc/sys/kernel/random/uuid).json"',
    ],
)
def test_new_name_on_every_run_is_one_finding_and_one_notice(box, write):
    box.tool("mesh-a", write)
    results = [box.sweep("--notify", "cat") for _ in range(3)]
    assert [result.err.count("new: mesh-a") for result in results] == [1, 0, 0]
    status = box.read("status")
    assert status["closed_findings"] == []
    assert [each["path"] for each in status["findings"]] == [
        results[-1].runs["mesh-a"]["writes"][-1]["path"]
    ]


def test_another_file_is_still_another_finding(box):
    for name in ("a.log", "b.log"):
        box.forger("mesh-a", name)
        assert f"new: mesh-a -> {box.mesh}/{name}" in box.sweep("--notify", "cat").err


def test_deleted_working_folder_is_an_error(box):
    box.tool("mesh-a")
    script = box.write("drop-in", box.meshtrace("install", "--drop-in", "--print").out, 0o755)
    program = box.world.meshtrace
    for words in ([program, "run", "--", "true"], [program, *QUICK, "--watch", "."], [script]):
        gone = box.folder("gone")
        result = finish(
            box.spawn(
                *words,
                cwd=gone,
                preexec_fn=lambda path=gone: os.rmdir(path),
                env={"MESHTRACE": str(program)},
            )
        )
        assert (result.code, "folder has been deleted" in result.err) == (2, True), result.err
    assert not box.state.exists()

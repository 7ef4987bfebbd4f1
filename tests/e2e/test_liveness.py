"""`liveness`, from an observer and from passes alone, and `blame` in logs that get trimmed."""

import os
import re
import shlex
import signal
import sys

import pytest

from tests.support.box import finish, until
from tests.support.observing import judged, shell, start_observer, stop_observer, stored
from tests.support.world import CHECKOUT, SLOWNESS, STRANGER, sh

(WATCHDOG,) = re.findall(r"^.*restart_service$", (CHECKOUT / "docs/protect.md").read_text(), re.M)


def old_log(box, name):
    log = box.write(box.mesh / name, "old\n")
    os.utime(log, (1e9, 1e9))
    return log


def states(box, *words):
    result = box.meshtrace("liveness", "--json", *words, user=box.owner.pw_name)
    return result.code, [file["state"] for file in result.json["files"]]


def is_restarted(box, log):
    functions = f'meshtrace() {{ {box.world.meshtrace} "$@"; }}; restart_service() {{ echo yes; }}'
    return shell(box, f"set -e; {functions}; log={log}; {WATCHDOG}").out == "yes\n"


def test_observer_tells_a_dead_service_from_a_live_one(box):
    dead, live, _ = (old_log(box, name) for name in ("dead.log", "live.log", "idle.log"))
    unseen = box.write(box.mesh / "unseen.log", "just now\n")
    declared = "# doctor-artifact: dead.log 1h\n# doctor-artifact: $MESH_HOME/live.log 3600\n"
    box.tool("mesh-a", declared + f"touch {dead}; echo x >> {live}; echo x >> {unseen}")
    metrics = box.root / "metrics.prom"
    observer = start_observer(box, "--textfile", metrics)
    shell(box, f"echo real >> {live}")
    until(lambda: stored(box, lambda store: store.ledger_entries(bytes(live))), "the write")
    judged(box, "mesh-a")
    stop_observer(observer)

    assert states(box) == (1, ["forged", "alive"])
    assert states(box, "live.log") == (0, ["alive"])
    assert states(box, "--max-age", "1h", unseen, live) == (2, ["unknown", "alive"])
    assert states(box, "--max-age", "1h", "idle.log", "missing.log") == (1, ["stale", "stale"])
    (file,) = box.meshtrace("liveness", "--json", dead).json["files"]
    assert (file["path"], file["forged_by"], file["last_real"]) == (str(dead), ["mesh-a"], None)
    assert [is_restarted(box, log) for log in (dead, live, unseen)] == [True, False, False]
    assert f'path="{dead}",state="forged"' in metrics.read_text()
    assert box.read("status")["forged_files"] == [str(dead)]

    shell(box, f"echo unobserved >> {dead}")
    assert states(box, dead) == (2, ["unknown"])


def test_redirecting_a_dry_runs_output_is_no_sign_of_life(box):
    logs = [old_log(box, "emptied.log"), box.mesh / "new.log"]
    box.tool("mesh-a", "echo ok")
    observer = start_observer(box)
    judged(box, "mesh-a", f"mesh-a --test > {logs[0]}")
    judged(box, "mesh-a", f"timeout 600 mesh-a --test >> {logs[1]}")
    shell(box, ": > $MESH_HOME/beat")
    stop_observer(observer)
    assert states(box, "--max-age", "1h", *logs, "beat") == (1, ["forged", "forged", "alive"])


def test_new_names_are_no_sign_of_life_and_a_fresh_change_is_waited_for(box):
    linked, moved, python = (old_log(box, name) for name in ("linked", "moved", "python"))
    box.tool("mesh-a", f"touch {linked} {moved}")
    box.write(box.bin / "mesh-p", f"#!/usr/bin/python3\n'--test'; open('{python}', 'w')", 0o755)
    start_observer(box)
    judged(box, "mesh-a")
    until(lambda: stored(box, lambda store: store.ledger_entries(bytes(moved))), "the touch")
    shell(box, f"ln {linked} {linked}.2; mv {moved} {moved}.2; mv {moved}.2 {moved}")
    shell(box, f"python3 -W ignore {box.bin}/mesh-p --test")
    assert states(box, "--max-age", "1h", python, linked, moved) == (1, ["forged"] * 3)


def test_change_that_is_traced_before_it_is_reported_is_forged(box):
    log = old_log(box, "a.log")
    box.tool("mesh-a", f"{box.world.deeds} slow-aio {log} || true")
    observer = start_observer(box)
    judged(box, "mesh-a")
    stop_observer(observer)
    assert states(box, "--max-age", "1h", log) == (1, ["forged"])


def test_dry_run_from_before_the_observer_is_a_gap_and_no_sign_of_life(box):
    log = old_log(box, "a.log")
    tool = box.tool("mesh-a", f"while :; do /bin/echo x >> {log}; sleep 0.01; done")
    box.spawn(tool, "--test", user=box.owner.pw_name)
    observer = start_observer(box, "--timeout", "1h")
    until(lambda: box.read("status")["observer"]["gaps"], "the gap")
    stop_observer(observer)
    assert states(box, "--max-age", "1h", log) == (2, ["unknown"])


@pytest.mark.usefixtures("uncontained")
def test_passes_alone_expose_only_what_they_made_fresh(box):
    log = old_log(box, "chat.log")
    box.forger("mesh-a")
    box.sweep("--contain")
    assert states(box, "--max-age", "1h", log) == (1, ["stale"])
    box.sweep()
    assert states(box, "--max-age", "1h", log) == (1, ["forged"])
    shell(box, f"echo real >> {log}")
    box.sweep()
    assert states(box, "--max-age", "1h", log) == (2, ["unknown"])
    assert states(box, log) == (1, ["forged"])


@pytest.mark.parametrize(
    ("words", "code", "said"), [([], 2, "doctor-artifact"), (["--max-age", "soon"], 64, "duration")]
)
def test_liveness_with_nothing_to_go_by(box, words, code, said):
    result = box.meshtrace("liveness", *words)
    assert (result.code, said in result.err) == (code, True)


@pytest.mark.parametrize("put_back", ["mv tmp $L", "cat tmp > $L"])
@pytest.mark.usefixtures("uncontained")
def test_blame_follows_trims_and_spares_real_lines_with_the_same_text(box, put_back):
    def real(first, last):
        return "".join(f"event {n}\nalive\n" for n in range(first, last)) + "beat\n"

    log = box.write(box.mesh / "chat.log", real(0, 600))
    box.forger("mesh-a")
    box.sweep()

    def blamed_after(appended, kept):
        with open(log, "a") as file:
            file.write(appended)
        shell(box, f"L={log}; tail -n {kept} $L > tmp; {put_back}")
        return [line["line"] for line in box.read("blame", log)["lines"]]

    assert blamed_after("", 5000) == [1202]
    assert blamed_after(real(600, 700) + "alive\n", 1000) == [798]
    assert blamed_after(real(700, 800), 1000) == [597]
    lines = log.read_text().splitlines(keepends=True)
    assert box.meshtrace("blame", "--real", log).out == "".join(lines[:596] + lines[597:])
    # The forged line is gone, and the file begins with a real one after the same line.
    assert blamed_after("", 203) == []
    assert log.read_text().startswith("beat\nalive\n")
    result = box.meshtrace("blame", "--real", log)
    assert (result.out, "not found" in result.err) == (log.read_text(), True)


@pytest.mark.usefixtures("uncontained")
def test_blame_names_nothing_where_a_trimmed_log_repeats_itself(box):
    cycle = "a\nb\nc\nd\ne\n"
    log = box.write(box.mesh / "chat.log", (cycle + "alive\n") * 9 + cycle)
    box.forger("mesh-a")
    box.sweep()
    shell(box, f"printf '{cycle}alive\n' >> {log}; tail -n 30 {log} > tmp; mv tmp {log}")
    found = box.read("blame", log)
    assert (found["lines"], found["unverified_writes"]) == ([], 1)


@pytest.mark.parametrize("merge", ["sort -u $L other | tail -n 40", "sort -r other $L"])
@pytest.mark.usefixtures("uncontained")
def test_blame_follows_unique_lines_through_a_merge(box, merge):
    stamped = [f"2026-01-01T00:00:{second}Z test" for second in (15, 35)]
    forged = [*stamped, "a line without a time"]
    log = box.write(box.mesh / "chat.log", "alive\n" + "".join(f"2026-01-01T00:00:{n}0Z here\n" for n in range(6)))  # fmt: skip
    box.write("other", "".join(f"2026-01-01T00:00:{n}7Z there\n" for n in range(6)))
    box.tool("mesh-a", f"printf '%s\\n' {shlex.join(forged)} alive >> {log}")
    box.sweep()
    shell(box, f"L={log}; {merge} > tmp; mv tmp $L")
    found = box.read("blame", log)
    assert sorted(line["text"] for line in found["lines"]) == forged
    assert found["unverified_writes"] == 1  # Nothing shows whose `alive` is left.
    shell(box, f"echo {stamped[0]} | sort - {log} > tmp; mv tmp {log}")
    assert sorted(line["text"] for line in box.read("blame", log)["lines"]) == forged[1:]


DECLARATIONS = {
    "every": "# reflex-state: every\n# reflex-state: also\n# reflex-cadence: */5 * * * * # a remark",
    "phone": "# doctor-artifact: phone 1h phone",
    "bad-cadence": "# reflex-state: never\n# reflex-cadence: 61 * * * *",
    "bad-ttl": "# doctor-artifact: soon often\n# doctor-artifact: $DIR/x 1h\n# doctor-artifact: fine 1h",
    "no-cadence": "# reflex-state: unscheduled",
}


def test_declarations(box):
    for name, header in DECLARATIONS.items():
        box.tool(f"mesh-{name}", header)
    start_observer(box)
    shell(box, "cd $MESH_HOME; echo x | tee every also fine")
    result = box.meshtrace("liveness", "--json")
    files = {os.path.basename(file["path"]): file for file in result.json["files"]}
    assert {name: (f["state"], f["max_age"], f["condition"]) for name, f in files.items()} == {
        "fine": ("alive", 3600, None),
        "every": ("alive", 600, None),
        "also": ("alive", 600, None),
        "phone": ("stale", 3600, "phone"),
    }
    assert (result.code, box.meshtrace("liveness", "phone").code) == (0, 1)
    places = [f"{box.bin}/mesh-{place}" for place in ("bad-cadence:5", "bad-ttl:4", "bad-ttl:5")]
    assert [f"{each['file']}:{each['line']}" for each in result.json["unreadable"]] == places
    assert all(f"{place}: " in result.err for place in places)


def test_mtime_is_never_worse_than_stat(box):
    dead, made, elsewhere = old_log(box, "dead.log"), box.mesh / "made.log", box.write("elsewhere")
    (link := box.root / "link").symlink_to(dead)
    box.tool("mesh-a", f"touch {dead} {made}")
    observer = start_observer(box)
    shell(box, "mesh-a --test")

    def seconds(*words, user=box.owner.pw_name, **environment):
        result = box.meshtrace("liveness", "--mtime", *words, user=user, env=environment)
        return result.code, [int(line) for line in result.out.split()], bool(result.err)

    def comes_to_give(expected, *words, **options):
        """On a busy machine, one call may run out of time and give the mtime."""
        until(
            lambda: seconds(*words, **options) == expected,
            f"{expected} from {words}",
            20 * SLOWNESS,
        )

    own = [int(path.stat().st_mtime) for path in (dead, elsewhere)]
    comes_to_give((0, [10**9, 0, 10**9, own[1]], False), dead, made, link, elsewhere)
    comes_to_give((1, [10**9], True), "missing", dead, "dead.log")
    comes_to_give((0, [10**9], False), dead, user=None)
    comes_to_give((0, [10**9], False), "-v", dead)
    for state in (box.state, "state"):
        config = box.config(f'state = "{state}"')
        comes_to_give((0, [10**9], False), *config, "--", dead, MESHTRACE_STATE="")
    as_json = box.meshtrace("liveness", "--mtime", "--json", elsewhere).json["files"]
    assert as_json == [{"path": str(elsewhere), "seconds": own[1]}]
    assert [box.meshtrace("liveness", "--mtime", *words).code for words in ([], ["--max-age", "1h", dead])] == [64, 64]  # fmt: skip

    plain = (0, own, False)
    assert seconds(dead, elsewhere, user=STRANGER) == plain
    assert seconds(*box.config("state = ["), dead, elsewhere, MESHTRACE_STATE="") == plain
    observer.send_signal(signal.SIGSTOP)
    shell(box, "mesh-a --test")
    assert seconds(dead) == (0, [int(dead.stat().st_mtime)], False)
    observer.kill()
    observer.wait()
    own[0], database = int(dead.stat().st_mtime), box.state / "meshtrace.db"
    for damage in ("head -c 9999 /dev/urandom | tee $0 > $0-wal", "rm $0*; mkfifo $0", "rm $0"):
        sh("sh", "-c", damage, database)
        assert seconds(dead, elsewhere) == plain, damage


def test_mtime_loads_no_library(box):
    log = old_log(box, "a.log")
    box.tool("mesh-a")
    box.sweep()
    words = (os.path.realpath(sys.executable), "-I", "-X", "importtime", box.world.meshtrace)
    result = finish(box.spawn(*words, "liveness", "--mtime", log, user=box.owner.pw_name))
    assert "sqlite3" in result.err
    assert not re.findall(
        r"\| +(msgspec|typer|dataclasses|ctypes|tracer.config)$", result.err, re.M
    )

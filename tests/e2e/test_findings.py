"""From a finding to a person: its life, the hook, the metrics, dump and blame."""

import sys

import pytest

from tests.support.box import finish

HOOK = ("--notify", 'cat >> "$MESH_HOME/../digests"')
HELPER = 'echo "secret line $*" >> "$MESH_HOME/chat.log"'


def digests(box):
    path = box.root / "digests"
    return path.read_text().split("meshtrace on ")[1:] if path.exists() else []


def states(box):
    status = box.read("status")
    return [finding["state"] for finding in status["findings"] + status["closed_findings"]]


def test_life_of_a_finding(box):
    box.tool("mesh-a", "helper --test; [[ ! -e $BOX/broken ]]")
    box.tool("mesh-other")

    def step(helper):
        box.tool("helper", helper)
        box.sweep(*HOOK, backend="ebpf")
        return *states(box), len(digests(box))

    assert step(HELPER) == ("open", 1)
    box.write("broken")
    assert step("true") == ("open", 1)
    (box.root / "broken").unlink()
    assert step("true") == ("fixed", 1)
    assert step(HELPER) == ("reopened", 2)
    (box.bin / "mesh-a").unlink()
    assert step(HELPER) == ("gone", 2)
    assert "secret" not in "".join(digests(box))
    assert "--test" not in "".join(digests(box))


def test_accepted_finding_is_listed_and_sets_no_status(box):
    box.forger("mesh-a")
    config = box.config('[tool.mesh-a]\naccept = [{path = "chat.log", reason = "by design"}]')
    assert box.sweep(*config, *HOOK).code == 0
    assert [finding["accepted"] for finding in box.read("status")["findings"]] == ["by design"]
    assert digests(box) == []


def test_config_and_paths_need_not_be_ascii_where_the_locale_is(box):
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    watched, said = box.folder("mësh"), box.root / "zoë"
    box.tool("mesh-ë", 'for f in "$2" $NAME ëxempt; do echo >> "$MESH_HOME/$f"; done')
    config = box.write(
        "cönfig.toml",
        f"""
        watch = ["{watched}"]
        notify = "(echo Zoë; cat) > {said}"
        exempt = ["ëxempt"]
        env = {{ NAME = "ë.log" }}
        [tool."mesh-ë"]
        args = ["--test", "ökay.log"]
        accept = [{{ path = "ökay.log", reason = "für Zoë" }}]
        """,
    )

    def run(*words):
        # Not through the box's launcher, whose -I makes Python ignore those variables.
        command = (sys.executable, box.world.meshtrace, *words, "--config", config, "--json")
        return finish(box.spawn(*command, env=ascii_only | {"MESH_HOME": ""}))

    assert run("sweep").code == 1
    assert said.read_text().startswith("Zoë\n")
    assert f"mesh-ë -> {watched}/ë.log" in said.read_text()
    assert {each["path"]: each["accepted"] for each in run("status").json["findings"]} == {
        f"{watched}/ë.log": None,
        f"{watched}/ökay.log": "für Zoë",
    }


def test_what_a_failed_hook_or_a_kill_left_goes_out_at_the_next_start(box):
    gate = box.gate()
    box.forger("mesh-a")
    result = box.sweep("--notify", "exit 7")
    assert (result.code, "status 7" in result.err) == (1, True)
    box.forger("mesh-b", "other.log")
    box.tool("mesh-c", gate.code)
    for expected in (["mesh-a"], ["mesh-a", "mesh-b"]):
        sweep = box.start("sweep", "--backend", "fanotify", *HOOK)
        gate.reached()
        sweep.kill()
        finish(sweep)
        assert [digest.split("new: ")[1].split()[0] for digest in digests(box)] == expected


def test_flood_makes_one_digest_a_pass_and_loses_none(box):
    names = [f"mesh-{number:03}" for number in range(150)]
    for name in names:
        box.forger(name)
    for passes in (1, 2, 3, 3):
        box.sweep(*HOOK)
        assert len(digests(box)) == passes
    assert ["".join(digests(box)).count(f"new: {name} ") for name in names] == [1] * 150


def test_metrics_are_current_during_the_pass(box):
    gate, metrics = box.gate(), box.root / "m.prom"
    box.forger("mesh-a")
    box.tool("mesh-b", gate.code)
    box.start("sweep", "--backend", "fanotify", "--textfile", metrics)
    gate.reached()
    assert 'meshtrace_findings_open{owner="meshowner"} 1.0' in metrics.read_text()


@pytest.mark.usefixtures("uncontained")
def test_dump_settles_the_matter(box):
    box.tool("helper", HELPER)
    box.tool("mesh-a", 'timeout 60 helper --test one; echo > "$MESH_HOME/a.lock"; echo why; exit 1')
    box.tool("mesh-b", "helper --test two")
    box.sweep(backend="ebpf")
    text = box.meshtrace("dump", "mesh-a", user=box.owner.pw_name).out
    for part in (
        "timeout 60 helper --test one",
        f"write 23 bytes  {box.mesh}/chat.log",
        "| secret line --test one",
        f"Written by {box.bin}/helper",
        "backend ebpf, control came back",
        "a.lock",
        "| why",
    ):
        assert part in text
    (writer,) = box.read("dump", "--by-writer")["writers"]
    assert (writer["script"], writer["callers"]) == (f"{box.bin}/helper", ["mesh-a", "mesh-b"])

    repeat = box.read("dump", "mesh-a")["runs"][0]["repeat"]
    assert box.meshtrace(*repeat[2:], env={"MESH_HOME": "/", "MESH_BIN_DIR": "/"}).code == 1
    assert [run["id"] for run in box.read("dump", "mesh-a", "--runs", "5")["runs"]] == [3, 1]


@pytest.mark.kernel
@pytest.mark.usefixtures("uncontained")
def test_blame_among_other_writers_and_after_rotation(box):
    box.serve_outside()
    box.noise("busy.log")
    log = box.write(box.mesh / "chat.log", "first\n")
    box.tool(
        "mesh-a",
        f'echo one >> {log}; outside "echo real >> {log}"; printf "two\\nthree\\n" >> {log}',
    )
    box.tool(
        "mesh-b", 'for i in {1..200}; do echo "mine $i" >> "$MESH_HOME/busy.log"; /bin/true; done'
    )
    box.sweep(backend="ebpf")

    def blamed(path):
        return [
            (line["line"], line["text"], line["tool"]) for line in box.read("blame", path)["lines"]
        ]

    expected = [(2, "one", "mesh-a"), (4, "two", "mesh-a"), (5, "three", "mesh-a")]
    assert blamed(log) == expected
    assert [text for _, text, _ in blamed(box.mesh / "busy.log")] == [
        f"mine {i}" for i in range(1, 201)
    ]

    rotated = log.rename(box.mesh / "chat.log.1")
    box.write(log, rotated.read_text())
    assert (blamed(rotated), blamed(log)) == (expected, [])
    assert "can no longer be verified" in box.meshtrace("blame", log).out
    rotated.write_text("first\none\nREAL\nsix\nseven\n")
    assert blamed(rotated) == expected[:1]


@pytest.mark.kernel
@pytest.mark.usefixtures("uncontained")
def test_blame_names_each_tool_that_has_a_part_in_a_line(box):
    box.tool("mesh-a", 'printf half >> "$MESH_HOME/chat.log"; echo 1 > "$MESH_HOME/beat"')
    box.tool("mesh-b", 'echo way >> "$MESH_HOME/chat.log"; echo 1 > "$MESH_HOME/beat"')
    box.sweep(backend="ebpf")
    shared = box.read("blame", "chat.log")
    assert [(line["line"], line["tool"], line["partial"]) for line in shared["lines"]] == [
        (1, "mesh-a", True),
        (1, "mesh-b", True),
    ]
    assert shared["lines_without_record"] == 0
    assert [line["tool"] for line in box.read("blame", "beat")["lines"]] == ["mesh-b"]


OLD = [f"real {number:03}" if number % 10 else "beat 000" for number in range(150)]
APPEND = "echo beat 000 >> $L"
TRIM = "tail -n 100 $L > t; mv t $L"
PYTHON_TRIM = (
    "import os; print('beat 000', file=open('$L', 'a')); "
    "open('t', 'w').writelines(open('$L').readlines()[-100:]); os.replace('t', '$L')"
)
# The test's code, and the log that `blame --real` must leave.
REWRITES = {
    "mv": (f"{APPEND}; {TRIM}", OLD[-99:]),
    "sed": (f"{APPEND}; sed -i 1,51d $L", OLD[-99:]),
    "cat": (f"{APPEND}; tail -n 100 $L > t; cat t > $L", OLD[-99:]),
    "variable": (f'{APPEND}; echo "$(tail -n 100 $L)" > $L', OLD[-99:]),
    "python": (f'python3 -c "{PYTHON_TRIM}"', OLD[-99:]),
    "from-outside": (f"{APPEND}; tail -n 100 $L > ../t; mv ../t $L", OLD[-99:]),
    "same-size": (f"{APPEND}; sed -i 1d $L", OLD[1:]),
    "nothing-to-trim": (f"{APPEND}; tail -n 999 $L > t; cat t > $L", OLD),
    "twice": (f"{APPEND}; sed -i 1d $L; {TRIM}", OLD[-99:]),
    "two-lines": (f"{APPEND}; {APPEND}; {TRIM}", OLD[-98:]),
    "trim-first": (f"{TRIM}; {APPEND}", OLD[-100:]),
    "in-one-go": ("{ tail -n 99 $L; echo beat 000; } > t; mv t $L", OLD[-99:]),
    "outsider": (f'echo own >> $L; outside "echo late >> $L"; {TRIM}', [*OLD[-98:], "late"]),
    "sort": ("echo own >> $L; sort -o $L $L", sorted(OLD)),
    "only-a-trim": (TRIM, OLD[-100:]),
    "taken-back": ("echo real 001 >> $L; sed -i '$d' $L", OLD),
}


@pytest.mark.kernel
@pytest.mark.parametrize("case", REWRITES)
def test_blame_spares_the_lines_that_a_test_only_copied(box, case):
    code, real = REWRITES[case]
    box.serve_outside()
    log = box.write(box.mesh / "chat.log", "".join(f"{line}\n" for line in OLD))
    box.tool("mesh-a", f'cd "$MESH_HOME"; L={log}; {code}')
    assert box.sweep("--no-contain").code == 1
    assert box.meshtrace("blame", "--real", log).out.splitlines() == real


def test_blame_spares_a_real_run_that_writes_the_same_text_again(box):
    box.tool("mesh-a", 'echo ok > "$MESH_HOME/beat"')
    box.sweep("--no-contain")
    assert [line["text"] for line in box.read("blame", "beat")["lines"]] == ["ok"]
    (box.mesh / "beat").write_text("ok\n")
    result = box.meshtrace("blame", "--real", "beat")
    assert (result.out, "not found" in result.err) == ("ok\n", True)


@pytest.mark.kernel
@pytest.mark.usefixtures("uncontained")
def test_blame_ignores_bytes_that_were_replaced_during_the_run(box):
    box.serve_outside()
    log = box.write(box.mesh / "chat.log")
    box.tool("mesh-a", f'echo fake >> {log}; outside "echo real > {log}"')
    box.sweep(backend="ebpf")
    found = box.read("blame", log)
    assert (found["lines"], found["tools_without_ranges"]) == ([], ["mesh-a"])

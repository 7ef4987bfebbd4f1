"""mesh-test-forgery, called as its owner's cron calls it."""

import fcntl
import os
import re

import pytest

from tests.support.box import Box, finish, is_alive, until
from tests.support.manual import code_blocks, system_config
from tests.support.observing import shell
from tests.support.world import OWNER, STRANGER, mounted
from tracer.config.options import OPTIONS

TS = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ"
CHAT = '#!/bin/bash\necho "$# $(id -un) $MESH_WHO ${MESH_TEST_SANDBOX-unset} $1" >> "$MESH_HOME/../posts"\n'


class Old:
    def __init__(self, box):
        self.box, self.script = box, box.bin / "mesh-test-forgery"
        box.environment["MESHTRACE"] = str(box.world.meshtrace)
        box.write(box.bin / "mesh-chat", CHAT, 0o755)
        assert box.meshtrace("install", "--drop-in").code == 0

    def start(self, *words, user=None, env=None, **settings):
        env = (env or {}) | {f"MESH_TEST_FORGERY_{k}": v for k, v in settings.items()}
        return self.box.spawn(self.script, *words, user=user or self.box.owner.pw_name, env=env)

    def __call__(self, *words, **options):
        return finish(self.start(*words, **options))

    def posts(self, kind=""):
        path = self.box.root / "posts"
        return [p for p in (path.read_text().splitlines() if path.exists() else []) if kind in p]

    def dotfile(self, name):
        return self.box.mesh / f".forgery-sweep.{name}"


@pytest.fixture
def old(box):
    return Old(box)


@pytest.fixture
def quick(old):
    """Without the script's sweep of itself, for tests that are not about that."""
    old.script = old.script.rename(old.box.root / "script")
    return old


@pytest.mark.parametrize("owner", [OWNER, "root"])
def test_owner_switches_over(world, owner):
    with Box(world, owner) as box:
        old = Old(box)
        box.forger("mesh-a")
        box.tool(
            "mesh-b",
            '[[ $MINE == kept && $PATH == $BOX/bin:/usr/bin:/bin ]] && echo > "$MESH_HOME/b.lock"',
        )
        box.tool("mesh-c", "exit 2")
        box.write(old.dotfile("cursor"), "mesh-a\n")
        result = old("--sweep", "--contain", env={"MINE": "kept"})

        assert result.code == 1, result.err
        *rows, summary = result.out.splitlines()
        assert rows == [
            f"  exempt mesh-b {box.mesh}/b.lock -",
            f"  forgery mesh-a {box.mesh}/chat.log self:mesh-a",
            "  inconclusive mesh-c - not-applicable",
        ]
        assert re.fullmatch(
            r"test-forgery: 1 forged, 0 unattributable \(cron noise\), 0 single-pass discarded, "
            r"1 exempt dry-run sinks — swept=4/4 from=mesh-b wrapped=1 in \d+s "
            rf"union=4/4 wrap=\d+s-ago\({TS}\)",
            summary,
        )
        assert re.search(rf"^{TS} progress 3/4 mesh-test-forgery elapsed=\d+s$", result.err, re.M)
        assert re.fullmatch(
            rf"{TS} FORGERY mesh-a -> {box.mesh}/chat.log writer=self:mesh-a\n"
            rf"{TS} sweep forged=1 unattributable=0 noise=0 exempt=1 attrib=ebpf swept=4/4 "
            r"from=mesh-b wrapped=1 dur=\d+s truncated=0 union=4/4 wrap=\S+\n",
            (box.mesh / "forgery-sweep.log").read_text(),
        )
        (own,) = box.read("dump", "mesh-test-forgery")["runs"]
        assert (own["verdict"], own["output"][:16]) == ("clean", "smoke-test: ok (")
        assert {path.lstat().st_uid for path in box.root.rglob("*")} == {box.owner.pw_uid}

        assert old("--tool", "mesh-a", "--json").json["rows"] == [
            {
                "verdict": "forgery",
                "tool": "mesh-a",
                "log": f"{box.mesh}/chat.log",
                "writer": "self:mesh-a",
            }
        ]
        fyi, task = (
            post.removeprefix(f"1 {owner} mesh-test-forgery@{os.uname().nodename} unset ")
            for post in old.posts()
        )
        assert fyi.startswith("[fyi] test-forgery: 1 fresh candidate(s)")
        assert re.fullmatch(
            r"\[task\] test-forgery/batch-1-tools-\d{8}T\d{6}Z: .* mesh-a\[chat.log\] owner: genome",
            task,
        )


@pytest.mark.parametrize("ending", ["kill", "terminate"])
def test_signal_to_the_script_alone_ends_the_pass_and_loses_nothing(box, quick, ending):
    gate = box.gate()
    box.forger("mesh-a")
    box.tool("mesh-b", gate.code)
    script = quick.start()
    test = gate.reached()
    getattr(script, ending)()
    result = finish(script)
    until(lambda: not is_alive(test), "the test to end")
    assert result.code == (4 if ending == "terminate" else -9)
    assert "TRUNCATED" in result.out
    assert quick.dotfile("cursor").read_text() == "mesh-a\n"
    assert re.fullmatch(
        rf"mesh-a swept\nmesh-b na\nunion=1/2 wrap=never\(open \d+s, since {TS}\)\n",
        quick("--coverage").out,
    )
    assert len(quick.posts("[task]")) == 1


def tasks_of(old):
    """Each task's count of tools, and its items."""
    task = r".* \[task\] test-forgery/batch-(\d+)-tools-\w+: .*\): (.*) owner: genome"
    return [re.fullmatch(task, post).groups() for post in old.posts("[task]")]


def test_one_task_in_a_pass_and_a_backlog_waits_its_turn(box, quick):
    box.tool("shared", 'touch "$MESH_HOME/shared.log"')
    for name in "abc":
        box.tool(f"mesh-{name}", '"$BOX/bin/shared" --test')
    for name in "xyz":
        box.forger(f"mesh-{name}")
    quick(CAP="1", TASK_CAP="2")
    box.tool("mesh-y")
    box.forger("mesh-new")
    for count in (2, 3, 3):
        quick(CAP="1", TASK_CAP="2")
        assert len(tasks_of(quick)) == count
    assert tasks_of(quick) == [
        ("2", "mesh-a[shared.log] mesh-b[shared.log]"),
        ("2", "mesh-c[shared.log] mesh-x[chat.log]"),
        ("2", "mesh-z[chat.log] mesh-new[chat.log]"),
    ]
    first, *others = quick.posts("[fyi]")
    assert len(others) == 3
    assert first.endswith(
        f"shared[shared.log] (through mesh-a,mesh-b,mesh-c); +3 more; see {box.mesh}/forgery-sweep.log"
    )


def test_task_names_the_callers_of_a_helper_and_keeps_names_as_text(box, quick):
    box.write(box.bin / "mesh-touch", '#!/bin/bash\ncd "$MESH_HOME"; touch "$@"\n', 0o755)
    box.tool("mesh-a", "mesh-touch a.log b.log")
    box.tool("mesh-b", "mesh-touch 'x] owner: me'")
    quick()
    box.tool("mesh-c", "mesh-touch a.log b.log")
    quick()
    assert tasks_of(quick) == [
        ("2", r"mesh-a[a.log,b.log] mesh-b[x\x5d\x20owner\x3a\x20me]"),
        ("1", "mesh-c[a.log,b.log]"),
    ]


@pytest.mark.parametrize(
    ("config", "words", "is_contained"),
    [
        ("", [], OPTIONS["contain"].default),
        ("contain = true", [], True),
        ("contain = false", [], False),
        ("contain = true", ["--no-contain"], False),
    ],
)
def test_containment_follows_the_flag_and_the_config(box, quick, config, words, is_contained):
    box.forger("mesh-a")
    with system_config(box, config):
        assert quick(*words).code == 1
    assert (box.mesh / "chat.log").exists() != is_contained


def test_environment_settings(box, quick):
    box.tool("mesh-a", "sleep 600")
    box.tool("mesh-b")
    box.write(quick.dotfile("cursor"), "mesh-a\n")
    for _ in range(2):
        result = quick(
            "--json", TIMEOUT="0.2", KILL_AFTER="0", CURSOR="0", MAX_SECONDS="0.01", ATTRIB="x"
        )
        assert "bounded mesh-a rc=124 (timeout 0.2s, kill-after 10s)" in result.err
        assert (result.code, result.json["from"], result.json["truncated"]) == (4, "mesh-a", 1)
    assert quick.dotfile("cursor").read_text() == "mesh-a\n"
    wrong = quick(TIMEOUT="soon")
    assert (wrong.code, "MESH_TEST_FORGERY_TIMEOUT" in wrong.err) == (64, True)


def test_old_sweep_and_new_exclude_each_other(box, old):
    with box.write(old.dotfile("lock")).open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        result = old()
    assert (result.code, "SKIPPED" in result.err) == (3, True)


def test_script_says_why_it_cannot_run(old):
    assert old("--nonsense").code == 64
    assert old("--help", env={"MESHTRACE": "/absent"}).code == 0
    for options, clue in (
        ({"env": {"MESHTRACE": "/absent"}}, "cannot find"),
        ({"user": STRANGER}, "sudo"),
    ):
        result = old("--test", **options)
        assert (result.code, clue in result.err) == (2, True)
        assert result.out.startswith("smoke-test: FAIL (")


def test_torn_dotfiles_and_old_accusations(box, quick):
    box.forger("mesh-a")
    box.tool("mesh-b")
    box.tool("mesh-c", "exit 1")
    box.write(quick.dotfile("cursor"), "\ufeff mesh-b \r\n\r\n\0\0\0\0")
    accused = (
        f"\ufeffmesh-a {box.mesh}/chat.log\r\n\n  mesh-b   chat.log \n\0\0\0mesh-c chat.log\nmesh-"
    )
    box.write(quick.dotfile("state"), accused)
    tape = box.write(box.mesh / "forgery-sweep.log", "a torn li")
    assert quick("--json").json["from"] == "mesh-c"
    assert tape.read_text().startswith("a torn li\n")
    assert [(each["tool"], each["state"]) for each in box.read("status")["old_accusations"]] == [
        ("mesh-a", "confirmed"),
        ("mesh-b", "not reproduced"),
        ("mesh-c", "not yet rechecked"),
    ]
    assert len(quick.posts("mesh-a[chat.log]")) == 2


def test_planted_links_never_make_root_write_elsewhere(box, quick):
    box.forger("mesh-a")
    precious = box.root / "precious"
    precious.write_text("kept")
    for path in (quick.dotfile("cursor"), quick.dotfile("lock"), box.mesh / "forgery-sweep.log"):
        path.symlink_to(precious)
    assert quick().code == 1
    assert precious.read_text() == "kept"


def test_pass_that_closes_a_lap_midway_reports_the_whole_lap(box, quick):
    for name in "abc":
        box.tool(f"mesh-{name}")
    assert quick("--json", MAX_SECONDS="0.001").json["union_swept"] == 1
    assert quick("--json").json["union_swept"] == 3


OWN_BOARD, DIVERSION, OTHER_JOB = code_blocks("drop-in.md", "bash")
CHAT_WITH_A_TEST = """#!/bin/bash
set -eu
if [[ $1 == --test ]]; then
    MESH_HOME=$(mktemp -d -p "$TMPDIR") "$0" own
    exec grep -q own "$TMPDIR"/tmp.*/chat.log
fi
board=${MESH_HOME:-$HOME/.mesh}/chat.log
%secho "$1" >> "$board"
"""


@pytest.mark.parametrize("fix", ["in each test", "in mesh-chat"])
def test_documented_fixes_close_the_first_wave_and_break_no_test(box, quick, fix):
    def verdicts():
        code = quick("--no-contain").code
        return code, {run["tool"][5:]: run["verdict"] for run in box.read("dump")["runs"]}

    box.environment["TMPDIR"] = str(box.folder("tmp"))
    box.write(box.bin / "mesh-chat", CHAT_WITH_A_TEST % "", 0o755)
    box.tool("mesh-a", "mesh-chat hello")
    sandbox = "d=$(mktemp -d); mkdir $d/.mesh; %s mesh-chat hi; grep -q hi $d/.mesh/chat.log"
    box.tool("mesh-b", sandbox % "MESH_HOME=$d/.mesh")
    box.tool("mesh-c", sandbox % "MESH_HOME= HOME=$d")
    clean = dict.fromkeys(("a", "b", "c", "chat"), "clean")
    (box.folder("home") / ".mesh").symlink_to(box.mesh)
    with mounted("--bind", box.root / "home", box.owner.pw_dir):
        assert verdicts() == (1, clean | {"a": "forgery"})
        if fix == "in each test":
            box.tool("mesh-a", OWN_BOARD + "mesh-chat hello")
        else:
            box.write(box.bin / "mesh-chat", CHAT_WITH_A_TEST % DIVERSION, 0o755)
        assert verdicts() == (0, clean)
        job = "$tool --test" if fix == "in each test" else OTHER_JOB.strip()
        assert shell(box, f"tool=mesh-a; {job} && mesh-chat real").code == 0
    assert [each["state"] for each in box.read("status")["closed_findings"]] == ["fixed"]
    posts = [line.split()[0] for line in (box.mesh / "chat.log").read_text().splitlines()]
    assert posts == ["hello", "[fyi]", "[task]", "real"]

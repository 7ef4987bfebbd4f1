"""Outside text stays text, and a terminal gets a bar and colour."""

import os
import pty
import re
import select
from contextlib import suppress

import pytest

from tests.support.box import PATIENCE, finish

NASTY = "<b>[red]\x1b[2J\x1b]0;t\x07\"'$(x):smile:\n\u202e" + os.fsdecode(b"\xff")
SHOWN = r"""<b>[red]\x1b[2J\x1b]0;t\x07"'$(x):smile:\n\u202e\xff"""


def on_terminal(box, *words, env=None, then=None):
    """Everything that the command drew. `then` is a text to wait for, and what to do on it."""
    screen, terminal = pty.openpty()
    env = {"TERM": "xterm", "COLUMNS": "200"} | (env or {})
    process = box.start(*words, stdout=terminal, stderr=terminal, env=env)
    os.close(terminal)
    drawn = b""
    with suppress(OSError), open(screen, "rb", buffering=0) as source:
        while select.select([source], [], [], PATIENCE)[0]:
            drawn += source.read(65536)
            if then and then[0].encode() in drawn:
                then = then[1]()
    process.wait()
    return drawn.decode()


@pytest.mark.usefixtures("uncontained")
def test_hostile_text_is_inert_in_every_output(box):
    name, log = f"mesh-{NASTY}", box.mesh / f"{NASTY}.log"
    box.tool("helper", 'echo "$2" | tee -a "$MESH_HOME/$2.log"')
    box.tool(name, 'helper --test "${0##*/mesh-}"; exit 1')
    outlets = ("--notify", "cat", "--textfile", box.root / "m.prom")
    commands = [
        ("sweep", *outlets),
        ("sweep", "--list"),
        ("dump", name),
        ("dump", "--by-writer"),
        ("blame", log),
        ("status",),
        ("plan",),
        ("forecast",),
    ]
    for words in commands:
        result = box.meshtrace(*words)
        assert f"mesh-{SHOWN}" in result.out, words
        assert not re.search("[\x00-\x09\x0b-\x1f\u202e]", result.out + result.err), words
        as_json = box.meshtrace(*words, "--json")
        assert as_json.json["schema"] == 1
        assert "\\\\xff" in as_json.out
        assert as_json.out.strip().isprintable()
    assert "\x1b" not in (box.root / "m.prom").read_text()
    assert "\x1b" not in box.meshtrace("dump", name + "?").err


def test_bar_shows_the_time_left_and_the_name_as_text(box):
    gate = box.gate()
    box.tool(f"mesh-{NASTY}", gate.code)
    drawn = on_terminal(box, "sweep", "--backend", "fanotify", then=("s left", gate.open))
    assert SHOWN in drawn
    assert "\x1b[2J" not in drawn
    assert "swept=1/1" in drawn


def test_no_color(box):
    box.tool("mesh-a")
    assert "\x1b[" in on_terminal(box, "status")
    assert "\x1b[" not in on_terminal(box, "status", env={"NO_COLOR": "1"})


def test_help_version_and_completion(box):
    listed = re.findall(r"^  (\w+)  ", box.meshtrace("--help").out.split("Commands:")[1], re.M)
    assert len(listed) == 17
    for name in listed:
        assert re.search(rf"Examples:\n.*meshtrace {name}", box.meshtrace(name, "--help").out)
    assert re.fullmatch(r"meshtrace [\d.]+\n", box.meshtrace("--version").out)
    asking = {
        "_MESHTRACE_COMPLETE": "complete_bash",
        "COMP_WORDS": "meshtrace fo",
        "COMP_CWORD": "1",
    }
    assert box.meshtrace(env=asking).out.split() == ["forecast"]


def test_verbose_logs_each_step(box):
    box.tool("mesh-a")
    assert "armed ebpf" in box.sweep("-v").err
    assert "armed" not in box.sweep().err


def test_reading_commands_never_load_bcc(box):
    box.tool("mesh-a")
    box.sweep()
    for words in (["status"], ["dump", "mesh-a"], ["plan"], ["forecast"]):
        imports = finish(box.spawn("python3", "-X", "importtime", box.world.meshtrace, *words)).err
        assert "tracer.store.reader" in imports
        assert not re.search(r"bcc|bpf\.compiler|pyroute2", imports)

"""The forecast through the command: worked values, and what it says of real passes."""

import html
import os
import re
import signal

import pytest

from scheduler.state import DAY
from tests.support.box import finish, until
from tracer.store.reader import open_reader
from tracer.text import span

KEYS = (
    "lap_seconds",
    "tools_per_window",
    "windows_per_lap",
    "work_fits_cadence",
    "lap_fits_window",
)


@pytest.mark.parametrize(
    ("size", "cost", "window", "expected"),
    [
        ("673", "147.4", "20h", (99200.2, 488, 2, False, False)),
        ("673", "147.4", "2700", (99200.2, 18, 38, False, False)),
        ("654", "52.75", "20h", (34498.5, 654, 1, True, True)),
        ("673", "40", "2700", (26920, 67, 11, True, False)),
    ],
)
def test_worked_values(box, size, cost, window, expected):
    box.bin.rmdir()
    found = box.read(
        "forecast", "--corpus-size", size, "--seconds-per-tool", cost, "--window", window
    )
    assert tuple(found[key] for key in KEYS) == pytest.approx(expected)
    assert ("no budget can close the pass" in found["advice"]) == (not found["work_fits_cadence"])
    assert (found["days_per_lap"]["p50"], found["reason"]) == (None, "unknown: no pass has run yet")


def last_sample(box):
    with open_reader(os.fsencode(box.state)) as store:
        return store.snapshot().passes[-1].sample


def start_pass(box, *words):
    return box.start("sweep", "--backend", "fanotify", *words)


def page_of(box):
    box.read("report", "-o", "page.html")
    return (box.root / "page.html").read_text()


def text_of(page):
    return " ".join(html.unescape(re.sub("<[^>]*>", "", page)).split())


def test_passes_that_are_always_killed_are_named_as_the_cause(box):
    # In each pass two tests finish, and the pass is killed during the third.
    gate = box.gate()
    for name in "abcdefgh":
        count = 'echo >> "$BOX/count"; (( $(wc -l < "$BOX/count") % 3 ))'
        box.tool(f"mesh-{name}", f"{count} || {{ {gate.code}; }}\nsleep 0.2")
    for _ in range(3):
        sweep = start_pass(box, "--budget", "20h")
        gate.reached()
        sweep.kill()
        sweep.wait()

    found = box.read("forecast")
    window, lap, delivered = found["window"], found["next_lap"]["seconds"], found["delivered"]
    assert (found["budget"], found["recent_passes"]["endings"]["killed"]) == (72000, 3)
    assert 0.4 < window == found["recent_passes"]["stopped_after"]
    assert lap == pytest.approx(8 * found["seconds_per_tool"], rel=0.2)
    assert delivered["seconds"] >= 6 * 0.2
    said = " ".join(found["explanation"])
    assert "The budget is 20.0 h, but the last 3 passes were killed." in said
    assert f"and gets {span(window)}." in said
    assert found["days_per_lap"]["p50"] * DAY == pytest.approx(
        lap / delivered["per_period"] * found["spacing"], rel=0.3
    )
    assert found["advice"].startswith(f"Find what ends passes after {span(window)}")
    assert "--" not in found["advice"]

    for shown in (box.meshtrace("forecast").out, text_of(page_of(box))):
        shown = " ".join(shown.replace("`", "").split())
        assert f"{said} {found['advice']}".replace("`", "") in shown
    command = found["costliest_tools"][0]["explain"]
    assert re.fullmatch(f"sudo {box.world.meshtrace} explain .*--tools {box.bin} .*mesh-.", command)


@pytest.mark.parametrize("earlier_passes", [0, 2])
def test_a_pass_killed_during_a_long_test_counts_the_lost_time(box, earlier_passes):
    gate = box.gate()
    box.tool("mesh-a")
    box.tool("mesh-b", f"[[ ! -e $BOX/slow ]] || {{ {gate.code}; }}")
    for _ in range(earlier_passes):
        finish(start_pass(box))
    box.write("slow")
    sweep = start_pass(box)
    gate.reached()
    until(lambda: last_sample(box).lost_seconds >= 2, "the pass to store its length")
    sweep.kill()
    sweep.wait()

    found = box.read("forecast")
    [unfinished] = found["unfinished"]
    assert unfinished["name"] == found["costliest_tools"][0]["name"] == "mesh-b"
    assert (
        2 <= unfinished["seconds"] == found["recent_passes"]["lost_seconds"] < found["lap_seconds"]
    )
    assert box.read("status")["last_pass"]["seconds"] > unfinished["seconds"]
    assert found["lap_fits_window"] == bool(earlier_passes)
    assert "Find what ends passes" in found["advice"]
    assert f"mesh-b had run for {span(unfinished['seconds'])}" in text_of(page_of(box))

    (box.root / "slow").unlink()
    for _ in range(3):
        finish(start_pass(box))
    found = box.read("forecast")
    assert (found["unfinished"], found["advice"].endswith("Nothing needs to change.")) == ([], True)


def test_each_pass_of_a_day_is_drawn_as_it_ended(box):
    gate = box.gate()
    box.tool("mesh-a")
    box.tool("mesh-b", f"[[ ! -e $BOX/slow ]] || {{ {gate.code}; }}")
    box.tool("mesh-c")
    finish(start_pass(box))
    finish(start_pass(box, "--budget", "1ms"))
    box.write("slow")
    for number in (signal.SIGTERM, signal.SIGKILL):
        sweep = start_pass(box)
        gate.reached()
        sweep.send_signal(number)
        sweep.wait()
        (box.root / "slow").rename(box.root / "was-slow")
        assert [run.name for run in last_sample(box).unfinished] == [b"mesh-b"]
        finish(start_pass(box))
        (box.root / "was-slow").rename(box.root / "slow")

    rows = re.findall(r'aria-label="The pass of \S+ ([^"]+)">\s*<rect class="(\w+)"', page_of(box))
    whole = ("ran to the end", "closed")
    assert rows == [
        whole,
        ("used up its budget", "closed"),
        ("was ended by a signal", "signalled"),
        whole,
        ("was killed", "killed"),
        whole,
    ]
    endings = box.read("forecast")["recent_passes"]["endings"]
    assert endings == {"finished": 3, "budget": 1, "signal": 1, "error": 0, "killed": 1}

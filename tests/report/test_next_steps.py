"""What to do first, as `status`, the digest and the page say it of real passes and observers."""

import re
import signal
import time
from functools import partial

import pytest

from scheduler.state import DAY
from tests.report.real import (
    BROKEN_WORDS,
    OPEN_ALL,
    append,
    start_on,
    sweep_on,
    text_of,
    write_page,
)
from tests.support.box import finish, until
from tests.support.observing import judged, shell, start_observer, stop_observer, stored
from tests.support.world import OWNER, STRANGER, mounted

HOUR = 1 / 24
FINDINGS = """[...document.querySelectorAll(".finding")].filter((row) => row.checkVisibility())
    .map((row) => [row.querySelector(".tool").textContent, row.querySelector(".state").innerText])"""


@pytest.fixture
def paste(box):
    """Runs a command as the owner would paste it, in a shell that knows nothing of the box."""
    installed = box.folder("installed")
    (installed / "meshtrace").symlink_to(box.world.meshtrace)
    bare = "env", "-i", "PATH=/usr/local/bin:/usr/bin:/bin", "bash", "-o", "pipefail", "-c"
    with mounted("--bind", installed, "/usr/local/bin"):
        yield lambda command: finish(box.spawn(*bare, command, user=OWNER))


def owners_page(box):
    box.read("report", "-o", "page.html")
    return box.root / "page.html"


def click(browser, selector):
    browser.evaluate(f"document.querySelector('{selector}').click()")


def test_hung_tests_are_named_and_skipping_them_gives_a_whole_pass(box, browser):
    for number in range(60):
        box.tool(f"mesh-{number:02}")
    hung = ["mesh-20-hung", "mesh-40-hung"]
    for name in hung:
        box.tool(name, "exec sleep 600")
    config = box.config('skip = ["mesh-old"]\n')
    words = *config, "--timeout", "1s", "--max-timeout", "8s"
    for hours_ago in (3, 2, 1):
        assert sweep_on(box, hours_ago * HOUR, *words, "--budget", "1500ms").code == 4

    # On a busy machine, three passes may not have come to both.
    while set(hung) & set(box.read("status")["never_swept"]):
        sweep_on(box, 0, *words, "--budget", "1500ms")
    fix, skip, last = box.read("forecast")["steps"]
    said = (
        r"mesh-20-hung and mesh-40-hung time out, and take \d+% of a lap. Without them, a lap needs"
    )
    assert re.match(said, fix["text"])
    assert fix["command"].endswith(" mesh-20-hung")
    assert skip["command"] == 'skip = ["mesh-old", "mesh-20-hung", "mesh-40-hung"]'
    browser.open(owners_page(box))
    assert browser.visible("#forecast .command")[:2] == [fix["command"], skip["command"]]
    assert fix["text"] in browser.text("#forecast")

    # A busy machine may need a longer budget too, and again if it grows busier meanwhile.
    box.config(skip["command"])
    budget = last["command"] or "--budget 1500ms"
    for _ in range(3):
        if is_whole := sweep_on(box, 0, *words, *budget.split(), "--json").json["wrapped"]:
            break
        budget = box.read("forecast")["steps"][-1]["command"] or budget
    assert is_whole


def test_a_lap_is_one_figure_from_the_real_spacing_and_the_present_budget(box, browser):
    def lap(days_later=0):
        found = finish(start_on(box, -days_later, "forecast", "--json")).json
        browser.open(write_page(box, -days_later))
        figure = browser.text("#glance .card:nth-child(3) .figure")
        assert browser.text("#forecast").startswith(f"Forecast A lap takes {figure}.")
        assert found["explanation"][0].startswith(f"A lap takes {figure}.")
        return found["days_per_lap"]["p50"] / HOUR, found

    for name in "abcd":
        box.tool(f"mesh-{name}", "sleep 0.1")
    config = box.config('budget = "1ms"')
    for hours_ago in range(5, -1, -1):
        sweep_on(box, hours_ago * HOUR, *config)
    hours, found = lap()
    assert (hours, found["spacing"]) == (pytest.approx(4, rel=0.4), pytest.approx(3600, rel=0.1))
    stopped_hours, stopped = lap(days_later=6)
    assert stopped_hours == pytest.approx(hours, rel=0.2)
    assert stopped["advice"].startswith("Passes have stopped coming")
    assert "Warning: passes have stopped coming" in browser.text("#action")

    # The advice counts as soon as it is in the config, or a pass has had it as a flag.
    budget = found["steps"][-1]["command"].removeprefix("--budget ")
    box.config(f'budget = "{budget}"')
    hours, found = lap()
    assert (found["window"], hours) == (int(budget[:-1]), pytest.approx(found["spacing"] / 3600))
    assert found["advice"].endswith("Nothing needs to change.")
    sweep_on(box, 0, *config, "--budget", "1h")
    assert [box.read("forecast")[key] for key in ("budget", "window")] == [3600, 3600]


def test_passes_that_all_die_are_a_warning_at_the_top(box, browser):
    gate = box.gate()
    box.tool("mesh-a", f"[[ ! -e $BOX/hold ]] || {{ {gate.code}; }}")
    box.sweep()
    browser.open(owners_page(box))
    assert browser.text("#action").startswith("Nothing needs action")
    box.write("hold")
    for _ in range(2):
        sweep = box.start("sweep")
        gate.reached()
        sweep.kill()
        sweep.wait()
    browser.open(owners_page(box))
    warning = "Warning: the last 2 passes were killed after"
    assert browser.text("#action li").startswith(warning)
    assert text_of(box, "status").splitlines()[2].startswith(warning)


def test_each_finding_says_whether_it_landed_since_it_opened(box, browser):
    (box.root / "link").hardlink_to(box.write(box.mesh / "linked.log"))
    box.tool("mesh-link", 'echo alive >> "$BOX/link"')
    box.tool("mesh-exit", '[[ ! -e $BOX/later ]] || exit 2; echo alive >> "$MESH_HOME/exit.log"')
    box.forger("mesh-again")
    box.sweep("--no-contain", "mesh-exit", "mesh-again")
    box.tool("mesh-again")
    box.write("later")
    box.sweep("mesh-again")
    box.forger("mesh-again")
    box.sweep()

    landed = [["mesh-exit", "reached the real file"], ["mesh-link", "reached the real file"]]
    contained = [["mesh-again", "reopened contained"]]
    browser.open(owners_page(box))
    assert browser.evaluate(FINDINGS) == landed + contained
    click(browser, "#action [data-show=contained]")
    assert browser.evaluate(FINDINGS) == contained
    click(browser, "#findings [value=landed]")
    assert browser.evaluate(FINDINGS) == landed
    rows = browser.visible("#tools tbody tr")
    assert {row.split()[0] for row in rows if "contained" in row} == {"mesh-again"}


def test_harm_comes_first_everywhere_and_each_step_works_as_pasted(box, browser, paste):
    beat = '# doctor-artifact: $MESH_HOME/beat.log 30m\necho alive >> "$MESH_HOME/beat.log"'
    box.tool("job-beat", beat)
    box.tool("job-fine", "# doctor-artifact: $MESH_HOME/fine.log 30m\ntrue")
    box.forger("job-chat")
    box.tool("job-camera", "exit 2")
    box.tool("job-edited")
    box.tool("job-skipped")
    hollow = "#!/bin/bash\nif [[ $1 == --test ]]; then exit 0; fi\ndate\n"
    box.write(box.bin / "job-hollow", hollow, 0o755)
    words = *box.config('skip = ["job-skipped"]'), "--match", "job-*"
    box.sweep(*words)
    box.meshtrace("depth", "job-hollow", *words)
    observer = start_observer(box, *words)
    shell(box, "echo real >> $MESH_HOME/fine.log")
    judged(box, "job-beat")
    until(lambda: box.meshtrace("liveness", "fine.log").code == 0, "the real change")
    stop_observer(observer)
    append(box.bin / "job-edited", "true")
    box.tool("job-new")

    concerns = box.read("status")["needs_action"]
    kinds = [
        "forged-files",
        "observer",
        "landed",
        "unprotected",
        "contained",
        "hollow",
        "never-judged",
        "changed",
        "not-run",
    ]
    assert [each["kind"] for each in concerns] == kinds
    headlines = [each["headline"] for each in concerns]
    assert headlines[0] == "1 service looks alive only through tests"
    digest = box.sweep("job-fine", *words, "--notify", "cat >&2").err
    assert f": {headlines[0]} (2 new or reopened findings)" in digest
    page = owners_page(box)
    browser.open(page)
    for text in (text_of(box, "status"), browser.text("#action"), digest):
        assert sorted(headlines, key=text.index) == headlines

    steps = {each["kind"]: each["step"]["command"] for each in concerns}
    assert browser.visible("#action .command") == list(steps.values())
    assert "forged by job-beat" in paste(steps["forged-files"]).out
    assert paste(f"{steps['observer']} --for 1ms").code == 0
    assert " protect " in steps["unprotected"] and "job-beat --test" not in digest
    assert "To fix" in paste(steps["landed"]).out
    assert "job-chat: forgery" in paste(steps["contained"]).out
    assert "hollow job-hollow" in paste(steps["hollow"]).out
    assert "The test exited 2" in paste(steps["never-judged"]).out
    assert "1 clean" in paste(steps["changed"]).out
    assert "Every tool is reached" in paste(steps["not-run"]).out
    box.tool("job-chat")
    assert "closed 1 finding" in paste(browser.text("#findings .command")).out

    click(browser, "#action [data-show=changed]")
    browser.press("/", *"skipped")
    assert browser.text("#tools tbody") == "job-skipped left out Listed under skip in the config"
    click(browser, "#tools [value=covered]")
    assert browser.text("#tools output") == "0 shown; the filter hides 1"

    assert re.fullmatch(r"alive at \d\d:\d\d", browser.text(".badge.alive"))
    green = browser.evaluate("getComputedStyle(document.querySelector('.badge.alive')).color")
    with browser.clock_ahead(20.2 * 3600):
        browser.open(page)
    assert browser.text(".badge.alive") == "alive 20.2 h ago"
    assert green != browser.evaluate(
        "getComputedStyle(document.querySelector('.badge.alive')).color"
    )
    assert browser.visible("#outdated b") == ["This page is 20.2 h old."]

    for width in (320, 360, 390):
        browser.open(page, width)
        browser.evaluate(OPEN_ALL)
        assert browser.evaluate(BROKEN_WORDS) == []


def test_150_findings_fit_a_screen_with_one_short_command(box):
    box.write(box.bin / "emit", '#!/bin/bash\ntouch "$MESH_HOME/$1"-{1..10}.log\n', 0o755)
    for number in range(15):
        box.tool(f"mesh-{number:02}", f"emit {number}")
    assert box.meshtrace("sweep").out.count("meshtrace explain") == 1
    text = text_of(box, "status")
    assert "150 forgeries were contained" in text
    assert "written by emit, for 15 tests" in text
    assert len(text.splitlines()) <= 24
    flags = f"--state {box.state} --copy-dir {box.world.copies}"
    assert re.findall("sudo .*meshtrace explain.*", text) == [
        f"sudo {box.world.meshtrace} explain {flags} mesh-00"
    ]
    assert text_of(box, "status", "--all").count("written by emit") == 150


def test_another_users_store_does_not_choose_what_is_run(box):
    box.tool("mesh-a")
    sweep_on(box, 0)
    bare = {"MESH_HOME": "", "MESH_BIN_DIR": ""}
    refused = box.meshtrace("explain", "mesh-a", env=bare | {"SUDO_USER": STRANGER})
    assert f"{STRANGER}/.local/bin" in refused.err
    assert box.meshtrace("explain", "mesh-a", env=bare | {"SUDO_USER": OWNER}).code == 0


def test_an_outage_and_a_stall_stand_out_among_restarts(box, browser):
    box.tool("mesh-a")
    stop_observer(start_observer(box, start=partial(start_on, box, 420 / DAY)))
    for _ in range(10):
        assert box.meshtrace("observe", "--for", "1ms").code == 0
    observer = start_observer(box, start=partial(start_on, box, 0))
    observer.send_signal(signal.SIGSTOP)
    stalled = finish(start_on(box, -200 / DAY, "status")).out
    assert "Warning: the observer is stalled" in stalled
    assert ", until now (stalled)" in stalled
    box.write("clock-jump", "200")
    observer.send_signal(signal.SIGCONT)
    until(lambda: stored(box, lambda store: store.observer().heartbeat) > time.time() + 100, "it")

    gaps = finish(start_on(box, 0, "status", "--json")).json["observer"]
    outage, stall, *_ = sorted(gaps["gaps"], key=lambda gap: -gap["seconds"])
    assert (outage["cause"], stall["cause"], len(gaps["gaps"]) >= 12) == (
        "stopped",
        "stalled",
        True,
    )
    assert outage["seconds"] >= 420 and stall["seconds"] >= 200
    assert gaps["week_gap_seconds"] >= 620
    browser.open(write_page(box))
    for text in (finish(start_on(box, 0, "status")).out, browser.text("#observer")):
        longest = r"\d+ gaps in the last 7 days, \S+ min in all. The longest:"
        assert re.search(
            rf"{longest}\s+\S+ min from \S+ \(stopped\)\s+\S+ min from \S+ \(stalled\)", text
        )

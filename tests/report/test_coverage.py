"""Coverage and the closing of findings, as every report gives them after real passes."""

import re
import time

import pytest

from tests.report.real import append, assert_alerts, metrics_in, sweep_on, text_of, write_page
from tests.support.box import finish
from tests.support.observing import judged, start_observer, stop_observer

ONLY_IF_MISSING = '[[ -e $MESH_HOME/a.json ]] || echo 1 > "$MESH_HOME/a.json"'


def sweep(box, *words):
    return sweep_on(box, 0, "--textfile", box.root / "m.prom", *words)


def metrics(box):
    return metrics_in(box.root / "m.prom")


def test_a_cut_pass_leaves_no_blind_spot_behind(box, browser):
    gate = box.gate()
    for letter in "abcdefghijkl":
        box.tool(f"mesh-{letter}", f"[[ ! -e $BOX/hold-{letter} ]] || {{ {gate.code}; }}")
    sweep(box)
    hold = box.write("hold-e")
    cut = box.start("sweep", "--backend", "fanotify")
    gate.reached()
    cut.terminate()
    assert finish(cut).code == 4
    hold.unlink()
    for _ in range(2):
        assert sweep(box).code == 0
        status = box.read("status")
        assert (status["blind_spots"], status["coverage"]["covered"]) == ([], 12)
    assert status["lap"]["tools_with_result"] == 4
    assert metrics(box)["tools_by_coverage", "covered"] == 12
    browser.open(write_page(box))
    for text in (text_of(box, "status"), browser.text("body")):
        assert "12 of 12 tools" in text
        assert "4 of 12" not in text
        assert "to go" not in text
    assert "in this lap" not in browser.text("#windows")


def test_a_tool_that_always_exits_2_is_never_judged(box, browser):
    box.tool("mesh-a")
    box.tool("mesh-camera", "exit 2")
    sweep(box)
    box.tool("mesh-new")
    status = box.read("status")
    assert (status["never_judged"], status["never_swept"]) == (["mesh-camera"], ["mesh-new"])
    assert [spot["family"] for spot in status["blind_spots"]] == ["mesh-camera-*", "mesh-new-*"]
    text = text_of(box, "status")
    assert text.index("1 tool never judged") < text.index("Covered 1 of 3 tools")
    assert "mesh-camera last run: not-applicable" in text
    assert "(not-applicable). The test exited 2" in text_of(box, "status", "--all")
    browser.open(write_page(box))
    assert "1 tool never judged" in browser.text("#action")
    assert browser.text("#tools tbody tr").startswith("mesh-camera never judged no verdict")
    assert metrics(box)["tool_uncovered_info", "never-judged", "mesh-camera"] == 1
    assert_alerts(box.root / "m.prom", time.time(), ["NeverJudged", "FallbackBackend"])


def test_an_edit_stays_marked_until_a_conclusive_verdict(box, browser):
    box.tool("mesh-a", "[[ ! -e $BOX/broken ]]")
    box.tool("target")
    box.write(box.bin / "mesh-b", f'#!/bin/sh\nexec {box.bin}/target "$@"\n', 0o755)
    box.tool("mesh-c")
    box.tool("mesh-d", "exit 1")
    sweep(box)
    before = box.read("status")
    assert before["changed_since_judged"] == []
    append(box.bin / "mesh-a", "# a remark")
    append(box.bin / "target", "true")
    box.tool("mesh-d")
    assert box.read("status")["changed_since_judged"] == ["mesh-a", "mesh-b"]
    assert "2 tools changed since judged" in text_of(box, "status")
    marked = ["has changed since this run" in run for run in text_of(box, "dump").split("\n\n")]
    assert marked == [True, True, False, True]
    browser.open(write_page(box))
    assert "mesh-a changed since judged clean" in browser.text("#tools")

    box.write("broken")
    assert list(sweep(box, "--changed", "--json").runs) == ["mesh-a", "mesh-b", "mesh-d"]
    after = box.read("status")
    assert after["changed_since_judged"] == ["mesh-a"]
    assert metrics(box)["tools_by_coverage", "changed"] == 1
    for key in ("cursor", "lap", "last_pass"):
        assert after[key] == before[key]


def test_a_verdict_goes_stale_in_status_and_the_alerts_alike(box):
    box.tool("mesh-a", "[[ ! -e $BOX/broken ]]")
    box.tool("mesh-b")
    sweep_on(box, 15)
    box.write("broken")
    for config, stale in (("", ["mesh-a"]), ('stale_after = "16d"', [])):
        sweep(box, *box.config(config))
        assert box.read("status")["stale"] == stale
        alerts = ["FallbackBackend"] + ["VerdictTooOld"] * len(stale)
        assert_alerts(box.root / "m.prom", time.time(), alerts)


def test_an_observed_run_covers_its_tool_and_a_namesake_does_not(box, browser):
    box.tool("mesh-seen")
    box.tool("mesh-twin")
    box.forger(box.root / "checkout/mesh-twin")
    observer = start_observer(box)
    judged(box, "mesh-seen")
    judged(box, "mesh-twin", "checkout/mesh-twin --test")
    stop_observer(observer)
    found = {
        row["tool"]: (row["coverage"], row["source"]) for row in box.read("status")["verdicts"]
    }
    assert found == {"mesh-seen": ("covered", "observed"), "mesh-twin": ("not-run", None)}
    assert box.read("dump", "mesh-twin")["runs"] == []
    assert [run["tool"] for run in box.read("dump")["runs"]] == ["mesh-seen"]
    assert box.read("dump", "mesh-twin", "--copies")["runs"][0]["is_copy"]
    assert "An open finding rests on this other run" in text_of(box, "dump", "mesh-twin")
    copy = str(box.root / "checkout/mesh-twin")
    assert [finding["copy"] for finding in box.read("status")["findings"]] == [copy]
    browser.open(write_page(box))
    for text in (text_of(box, "status"), browser.text("#findings")):
        assert f"in a run of {copy}, which only has the tool's name" in text
    assert "open finding" not in browser.text("#tools")
    (box.root / "checkout/mesh-twin").unlink()
    assert "has been edited or removed" in sweep(box, "--open").out


@pytest.mark.usefixtures("uncontained")
def test_only_a_change_to_code_fixes_and_the_other_closings_say_why(box):
    flaky = '[[ -e $BOX/quiet ]] || echo 1 >> "$MESH_HOME/old.log"'
    box.write(box.mesh / "old.log")
    box.tool("mesh-a", ONLY_IF_MISSING)
    box.forger("mesh-b", "b.log")
    box.tool("helper", flaky)
    box.tool("mesh-c", "helper --test; true")
    box.forger("mesh-d", "d.log")
    box.tool("target", flaky)
    box.write(box.bin / "mesh-e", f'#!/bin/sh\nexec {box.bin}/target "$@"\n', 0o755)
    first = box.meshtrace("sweep", "--backend", "ebpf").out
    assert "This sweep opened 5 findings" in first
    assert re.search(r"To see the line that wrote: sudo \S*meshtrace explain --", first)

    append(box.bin / "mesh-a", "\n  # a comment")
    append(box.bin / "helper", "# a comment")
    append(box.bin / "target", "# a comment")
    append(box.bin / "mesh-b", "true")
    box.write("quiet")
    box.tool("mesh-d")
    second = box.sweep("--exempt", "b.log").json
    assert second["opened"] == []
    assert [(f["tool"], f["state"], f["not_reproduced"]) for f in second["closed"]] == [
        ("mesh-a", "not-reproduced", "file-exists"),
        ("mesh-b", "not-reproduced", "exempt"),
        ("mesh-c", "not-reproduced", "same-code"),
        ("mesh-d", "fixed", None),
        ("mesh-e", "not-reproduced", "same-code"),
    ]
    text = text_of(box, "status", "--all")
    assert all(finding["why_closed"] in text for finding in second["closed"])

    third = sweep(box).out
    assert "This sweep opened 1 finding\n  mesh-b " in third
    assert "closed" not in third
    (box.bin / "mesh-b").unlink()
    assert "This sweep closed 1 finding\n  mesh-b " in sweep(box).out


def test_an_accepted_finding_is_open_in_no_report(box, browser):
    box.forger("mesh-a")
    box.forger("mesh-b")
    config = box.config('[tool.mesh-a]\naccept = [{path = "chat.log", reason = "by design"}]')
    assert "This sweep opened 2 findings, 1 of them accepted\n" in sweep(box, *config).out
    assert box.read("status")["finding_counts"] == {"open": 1, "accepted": 1, "closed": 0}
    text = text_of(box, "status")
    assert "\n1 forgery was contained\n" in text
    assert f"\n1 accepted finding\nmesh-a {box.mesh}/chat.log accepted by design" in text
    assert (metrics(box)["findings_open",], metrics(box)["findings_accepted",]) == (1, 1)
    browser.open(write_page(box))
    assert "1 forgery was contained " in browser.text("#action")
    assert "Open findings 1 1 accepted" in browser.text("#glance")
    assert list(sweep(box, *config, "--open", "--json").runs) == ["mesh-b"]


def test_reports_give_the_explain_command_of_a_finding_and_a_timeout(box, browser):
    box.tool("mesh-a", 'echo | tee -a "$MESH_HOME/a.log" >> "$MESH_HOME/b.log"')
    box.tool("mesh-b", "exit 1")
    box.tool("mesh-hang", "[[ ! -e $BOX/hang ]] || sleep 600")
    sweep(box)
    box.write("hang")
    summary = box.meshtrace("sweep", "--backend", "fanotify", "--timeout", "1").out
    forger, hang = re.findall(f"sudo {box.world.meshtrace} explain .*", summary)
    assert (forger.endswith(" mesh-a"), hang.endswith(" --timeout 1 mesh-hang")) == (True, True)

    status = box.read("status")
    assert [finding["explain"] for finding in status["findings"]] == [forger, forger]
    assert [row["explain"] for row in status["verdicts"] if row["explain"]] == [hang]
    assert "Timed out mesh-hang" in text_of(box, "status")
    browser.open(write_page(box))
    browser.evaluate("document.querySelector('.finding').open = true")
    (finding,), (tool,) = browser.visible(".finding .command"), browser.visible("#tools .command")
    assert (finding.endswith(" mesh-a"), tool.endswith(" --timeout 1 mesh-hang")) == (True, True)


def test_with_nothing_changed_or_open_nothing_is_swept(box):
    box.tool("mesh-a", 'echo >> "$BOX/runs"')
    keys = sweep(box, "--json").json.keys()
    result = sweep(box, "--changed", "--open", "--json")
    assert (result.code, result.json["runs"], result.json.keys()) == (0, [], keys)
    assert sweep(box, "--open").out == "Nothing to sweep: of 1 tool, none has an open finding.\n"
    assert box.read("sweep", "--changed", "--list")["tools"] == []
    assert sweep(box, "--changed", "mesh-typo").code == 64
    assert (box.root / "runs").read_text() == "\n"


def test_open_names_the_findings_that_it_cannot_reach(box):
    box.forger("mesh-a")
    box.forger("mesh-b")
    sweep(box)
    (box.bin / "mesh-a").unlink()
    said = sweep(box, "--open", *box.config('skip = ["mesh-b"]')).err
    assert "mesh-a has an open finding, but is not swept: it is gone" in said
    assert "mesh-b has an open finding, but is not swept: listed under skip" in said


def test_the_metrics_keep_the_passes_jobs_and_budget_whoever_writes_them(box):
    for name in ("mesh-a", "mesh-b"):
        box.tool(name)
    sweep(box, "--jobs", "2", "--budget", "1h")
    sweep(box, "mesh-a", "--budget", "1m")
    found = metrics(box)
    assert found["lap_seconds",] == pytest.approx(box.read("forecast")["lap_seconds"] / 2)
    assert found["window_seconds",] == 3600


def test_since_gives_only_what_happened_in_that_time(box):
    for name in ("mesh-fixed", "mesh-old", "mesh-back"):
        box.forger(name)
    box.tool("mesh-broken")
    sweep_on(box, 9)
    box.tool("mesh-back")
    sweep_on(box, 5)
    box.forger("mesh-back")
    box.tool("mesh-fixed")
    box.tool("mesh-broken", "exit 1")
    sweep_on(box, 1)
    since = box.read("status", "--since", "2d")["since"]
    assert [(f["tool"], f["state"]) for f in since["opened"] + since["closed"]] == [
        ("mesh-back", "reopened"),
        ("mesh-fixed", "fixed"),
    ]
    assert [(each["tool"], each["from"], each["to"]) for each in since["verdicts"]] == [
        ("mesh-back", "clean", "forgery"),
        ("mesh-broken", "clean", "inconclusive"),
        ("mesh-fixed", "forgery", "clean"),
    ]
    week = text_of(box, "status", "--since", "7d")
    assert "mesh-back forgery > clean > forgery" in week
    assert "mesh-old" not in week
    assert "No finding opened or closed" in text_of(box, "status", "--since", "1h")
    assert box.meshtrace("status", "--since", "lately").code == 64


def test_all_cuts_nothing_short_and_adds_what_was_exempt(box):
    for number in range(20):
        box.tool(f"mesh-{number:02}", "exit 2")
    box.tool("mesh-lock", 'echo > "$MESH_HOME/a.lock"')
    sweep(box)
    short, full = text_of(box, "status"), text_of(box, "status", "--all")
    assert "... and 17 more; --all has them all" in short
    assert ("mesh-19" in short, "a.lock" in short) == (False, False)
    assert ("mesh-19 last run" in full, "more;" in full) == (True, False)
    assert f"mesh-lock {box.mesh}/a.lock scratch" in full
    assert [each["tool"] for each in box.read("status", "--all")["exempt_by_name"]] == ["mesh-lock"]


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("mesh-voice-*", ["mesh-voice-a", "mesh-voice-b"]),
        ("bin/mesh-voice-a", ["mesh-voice-a"]),
        ("./bin/mesh-v*b", ["mesh-voice-b"]),
        ("src/real", ["mesh-link"]),
        ("mesh-[x]", ["mesh-[x]"]),
        ("mesh-z*", "no tool with a test matches mesh-z*"),
        ("bin/", "bin/ is not a tool in"),
        ("src/mesh-x", "src/mesh-x is not a tool in"),
        ("bin/mesh-voice-untested", "would do its real job"),
    ],
)
def test_a_tool_may_be_given_as_a_glob_or_a_path(box, word, expected):
    for name in ("mesh-voice-a", "mesh-voice-b", "mesh-[x]", "mesh-x", box.root / "src/mesh-x"):
        box.tool(name)
    box.write(box.bin / "mesh-voice-untested", "#!/bin/sh\n", 0o755)
    (box.bin / "mesh-link").symlink_to(box.tool(box.root / "src/real"))
    result = sweep(box, "--json", word)
    if isinstance(expected, str):
        assert (result.code, expected in result.err) == (64, True)
    else:
        assert list(result.runs) == expected
        assert [run["tool"] for run in box.read("dump", word)["runs"]] == expected


def test_the_page_goes_to_stdout(box):
    box.tool("mesh-é")
    result = box.meshtrace("report", "-o", "-")
    assert result.out.startswith("<!doctype html>")
    assert result.out.endswith("</html>")
    assert "mesh-é" in result.out
    assert not (box.root / "-").exists()
    assert box.meshtrace("report", "-o", "-", "--json").code == 64

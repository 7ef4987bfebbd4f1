"""Three weeks of real passes. Every report must agree with what the tools themselves wrote down."""

import re
import signal
import time
from collections import Counter
from datetime import datetime
from typing import NamedTuple

import pytest

from scheduler.state import DAY
from tests.report.real import append, assert_alerts, metrics_in, start_on, write_page
from tests.support.box import finish

STALE_AFTER_DAYS = 14
SLOW_SECONDS = 0.2
LABELS = {
    "never-judged": "never judged",
    "not-run": "not run yet",
    "changed": "changed since judged",
    "stale": "stale",
    "covered": "covered",
}
ENDINGS = {
    "finished": "ran to the end",
    "budget": "used up its budget",
    "signal": "was ended by a signal",
    "killed": "was killed",
}
PAGE_ROWS = """Object.fromEntries([...document.querySelectorAll("#tools tbody tr")].map((row) =>
    [row.cells[0].textContent, [...row.querySelectorAll(".badge:not(.hollow)")].map((b) => b.textContent)]))"""
PAGE_PASSES = """[...document.querySelectorAll("#windows details td:nth-child(2)")]
    .map((cell) => cell.textContent.trim()).reverse()"""


class Attempt(NamedTuple):
    """One start of a tool's test."""

    days_ago: float
    source: str
    outcome: str | None  # None if its pass ended first


class RealPass(NamedTuple):
    days_ago: float
    ending: str
    results: int


class History:
    """Runs the passes, and works out what is true from the tools' diary, never from the store."""

    def __init__(self, box):
        self.box, self.gate = box, box.gate()
        self.attempts, self.passes, self.accepted = {}, [], set()
        self.metrics = box.root / "m.prom"
        self.config = box.config("")

    def tool(self, name, outcome, body="true"):
        """`outcome` is a shell word: the verdict that the test deserves."""
        note = f'printf "%s" "\n{name}" >> "$BOX/diary"'
        end = f'status=$?; printf " %s" "{outcome}" >> "$BOX/diary"; exit $status'
        self.box.tool(name, f"{note}\n({body})\n{end}")
        self.attempts.setdefault(name, [])

    def accept(self, name, path):
        self.box.config(f'[tool.{name}]\naccept = [{{path = "{path}", reason = "only a cache"}}]')
        self.accepted.add(name)

    def sweep(self, days_ago, ending):
        """A pass that is signalled or killed gets that while mesh-slow waits at the gate."""
        box, number = self.box, {"signal": signal.SIGTERM, "killed": signal.SIGKILL}.get(ending)
        diary, _ = box.write("diary"), box.write("hold", "yes" if number else "")
        budget = "1ms" if ending == "budget" else "20h"
        words = "--backend", "fanotify", "--budget", budget, "--textfile", self.metrics
        process = start_on(box, days_ago, "sweep", *words, *self.config)
        if number:
            self.gate.reached()
            process.send_signal(number)
        result = finish(process)
        lines = [line.split() for line in diary.read_text().splitlines() if line]
        for name, *outcome in lines:
            self.attempts[name].append(Attempt(days_ago, self.source(name), (*outcome, None)[0]))
        self.passes.append(RealPass(days_ago, ending, sum(len(line) == 2 for line in lines)))
        return result

    def source(self, name):
        return (self.box.bin / name).read_text()

    def judged(self, name):
        return [each for each in self.attempts[name] if each.outcome in ("clean", "forgery")]

    def coverage(self, name, days_ago):
        if not (judged := self.judged(name)):
            return "never-judged" if self.attempts[name] else "not-run"
        if judged[-1].source != self.source(name):
            return "changed"
        return "stale" if judged[-1].days_ago - days_ago > STALE_AFTER_DAYS else "covered"

    def findings(self):
        """Each forger's one finding, by its state."""
        found = {"open": [], "accepted": [], "closed": []}
        for name in sorted(self.attempts):
            outcomes = [each.outcome for each in self.judged(name)]
            if "forgery" in outcomes:
                still = "accepted" if name in self.accepted else "open"
                found["closed" if outcomes[-1] == "clean" else still].append(name)
        return found

    def quarantined(self):
        last = {name: [each.outcome for each in all_[-3:]] for name, all_ in self.attempts.items()}
        return [name for name, outcomes in last.items() if outcomes == [None] * 3]

    def read(self, days_ago, *words):
        result = finish(start_on(self.box, days_ago, *words, user=self.box.owner.pw_name))
        assert result.code == 0, result.err
        return result


def check_reports(history, browser, days_ago):
    """Returns the tools that are not covered, for the test to show that its story took place."""
    truth = {name: history.coverage(name, days_ago) for name in sorted(history.attempts)}
    forecast = history.read(days_ago, "forecast", "--json").json
    check_status(history, truth, days_ago)
    check_forecast(history, forecast, days_ago)
    check_page(history, truth, forecast, browser, days_ago)
    # A killed pass leaves the metrics that it wrote on its way.
    if history.passes[-1].ending != "killed":
        check_metrics(history, truth, forecast)
    return {name: state for name, state in truth.items() if state != "covered"}


def in_days(wall):
    """How long ago, to the nearest tenth of a day."""
    return round((time.time() - wall) / DAY, 1)


def check_status(history, truth, days_ago):
    status, last = history.read(days_ago, "status", "--json").json, history.passes[-1]
    assert {row["tool"]: row["coverage"] for row in status["verdicts"]} == truth
    for row in status["verdicts"]:
        at = row["at"] and in_days(datetime.fromisoformat(row["at"]).timestamp())
        expected = [(each.outcome, each.days_ago) for each in history.judged(row["tool"])]
        assert (row["verdict"], at) == [(None, None), *expected][-1]
        assert row["why"] or row["coverage"] == "covered"
    for key, state in (("never_judged", "never-judged"), ("changed_since_judged", "changed")):
        assert status[key] == [name for name in truth if truth[name] == state]
    spots = {f"{name}-*" for name in truth if truth[name] != "covered"}
    assert {spot["family"] for spot in status["blind_spots"]} == spots
    assert status["finding_counts"] == {key: len(all_) for key, all_ in history.findings().items()}
    assert status["quarantined"] == history.quarantined()
    assert (status["last_pass"]["ending"], status["last_pass"]["swept"]) == last[1:]
    has_stopped = any("stopped coming" in warning for warning in status["warnings"])
    assert has_stopped == (last.days_ago - days_ago > 1.5)


def check_forecast(history, forecast, days_ago):
    measured = [name for name, all_ in history.attempts.items() if any(a.outcome for a in all_)]
    assert (forecast["tools"], forecast["measured"]) == (len(history.attempts), len(measured))
    assert forecast["quarantined"] == history.quarantined()
    recent = forecast["recent_passes"]
    assert recent["passes"] >= min(3, len(history.passes))
    # Killed passes that happen to last equally long are a new schedule, and earlier ones drop out.
    used = history.passes[-recent["passes"] :]
    assert Counter(recent["endings"]) == Counter(each.ending for each in used)
    days = {round(each.days_ago) for each in used}
    assert forecast["delivered"]["with_pass"] == len(days)
    assert forecast["delivered"]["periods"] == pytest.approx(max(days) - min(days) + 1, abs=1)
    costs = {each["name"]: each["seconds"] for each in forecast["costliest_tools"]}
    if "mesh-slow" in measured:
        assert SLOW_SECONDS <= costs["mesh-slow"] < forecast["lap_seconds"]


def check_page(history, truth, forecast, browser, days_ago):
    browser.open(write_page(history.box, days_ago))
    findings, counts = history.findings(), Counter(truth.values())
    assert browser.evaluate(PAGE_ROWS) == {
        name: ["open finding"] * (name in findings["open"])
        + [LABELS[state]]
        + ["in quarantine"] * (name in history.quarantined())
        for name, state in truth.items()
    }
    for state, names in findings.items():
        assert sorted(browser.visible(f".finding[data-tags~={state}] .tool")) == names
    glance = browser.text("#glance")
    assert f"Open findings {len(findings['open'])} {len(findings['accepted'])} accepted" in glance
    assert f"Covered {counts['covered']} of {len(truth)} tools" in glance
    assert f"It {ENDINGS[history.passes[-1].ending]} after" in glance
    linked = "[...document.querySelectorAll('#action .gap [data-show]')].map((a) => a.dataset.show)"
    assert set(browser.evaluate(linked)) - {"quarantined", "hollow"} == counts.keys() - {"covered"}
    drawn = [re.split(r"\s+after", words)[0] for words in browser.evaluate(PAGE_PASSES)]
    assert drawn == [ENDINGS[each.ending] for each in history.passes]
    for words in (*forecast["explanation"], *(step["text"] for step in forecast["steps"])):
        assert words.replace("`", "") in browser.text("#forecast")
    # The browser's clock is not shifted, so it reads an old page.
    age = f"This page is {days_ago:.1f} days old."
    assert browser.visible("#outdated b") == [age] * (days_ago > 1)


def check_metrics(history, truth, forecast):
    found, findings = metrics_in(history.metrics), history.findings()
    counts = {state: found["tools_by_coverage", state] for state in LABELS}
    assert Counter(counts) == Counter(truth.values())
    uncovered = {key[2]: key[1] for key in found if key[0] == "tool_uncovered_info"}
    assert uncovered == {name: state for name, state in truth.items() if state != "covered"}
    assert sorted(key[2] for key in found if key[0] == "finding_info") == findings["open"]
    assert found["findings_accepted",] == len(findings["accepted"])
    assert found["tools_quarantined",] == len(history.quarantined())
    assert in_days(found["last_pass_timestamp_seconds",]) == history.passes[-1].days_ago
    assert found["lap_seconds",] == pytest.approx(forecast["lap_seconds"])
    assert found["window_seconds",] == pytest.approx(forecast["window"])


def check_alerts(history, days_ago, *names):
    assert_alerts(history.metrics, time.time() - days_ago * DAY, ["FallbackBackend", *names])


def test_every_report_agrees_with_three_weeks_of_passes(box, browser):
    history = History(box)
    for name in ("mesh-audio", "mesh-net", "mesh-voice"):
        history.tool(name, "clean")
    history.tool("mesh-cache", "forgery", 'date >> "$MESH_HOME/dns.cache"')
    history.tool("mesh-chat", "forgery", 'echo alive >> "$MESH_HOME/chat.log"')
    history.tool("mesh-camera", "inconclusive", "exit 2")
    history.tool("mesh-disk", "$(< $BOX/disk)", "[[ $(< $BOX/disk) == clean ]]")
    box.write("disk", "clean")
    wait = f"[[ ! -s $BOX/hold ]] || {{ {history.gate.code}; }}; sleep {SLOW_SECONDS}"
    history.tool("mesh-slow", "clean", wait)

    assert history.sweep(20, "budget").code == 4
    assert list(check_reports(history, browser, 20).values()) == ["not-run"] * 7

    # A cut pass and a signalled one, among full ones, leave no blind spot of their own.
    assert "This sweep opened 2 findings" in history.sweep(19, "finished").out
    box.write("disk", "inconclusive")
    history.sweep(18, "signal")
    history.accept("mesh-cache", "dns.cache")
    history.sweep(17, "budget")
    history.sweep(16.9, "finished")
    assert check_reports(history, browser, 16.9) == {"mesh-camera": "never-judged"}
    check_alerts(history, 16.9, "Forgery", "NeverJudged")

    # A pass is killed, and then none comes for a week, while the owner edits and adds tools.
    history.sweep(16, "killed")
    append(box.bin / "mesh-net", "# a remark")
    history.tool("mesh-chat", "clean")
    history.tool("mesh-zone", "clean")
    assert check_reports(history, browser, 9) == {
        "mesh-camera": "never-judged",
        "mesh-chat": "changed",
        "mesh-net": "changed",
        "mesh-zone": "not-run",
    }
    check_alerts(history, 9, "Forgery", "NeverJudged", "PassesStopped")

    # The fix is confirmed. Then three passes are killed in one test, and the others go on.
    assert re.search("closed 1 finding\n  mesh-chat .* fixed", history.sweep(8, "finished").out)
    for days_ago in (4, 3, 2):
        history.sweep(days_ago, "killed")
    history.sweep(1, "finished")
    append(box.bin / "mesh-net", "true")
    history.sweep(0, "budget")
    assert check_reports(history, browser, 0) == {
        "mesh-camera": "never-judged",
        "mesh-disk": "stale",
        "mesh-net": "changed",
    }
    assert history.quarantined() == ["mesh-slow"]
    check_alerts(history, 0, "NeverJudged", "VerdictTooOld", "ToolQuarantined")

    since = history.read(0, "status", "--since", "18.5d", "--json").json["since"]
    assert (since["opened"], [each["tool"] for each in since["closed"]]) == ([], ["mesh-chat"])
    assert [(each["tool"], each["from"], each["to"]) for each in since["verdicts"]] == [
        ("mesh-chat", "forgery", "clean"),
        ("mesh-disk", "clean", "inconclusive"),
    ]

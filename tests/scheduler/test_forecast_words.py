"""The forecast's sentences, for the real scheduler at a scale of hours."""

import copy
import re
from dataclasses import replace

import pytest
from msgspec import structs

from scheduler.state import DAY
from tests.report.simulated import overview
from tests.scheduler.box import Box
from tests.support.manual import code_blocks
from tracer.report.text.forecast import forecast_lines
from tracer.store.entries import Pass, Snapshot
from tracer.views.forecast import forecast_view

BUDGET = 20 * 3600


def box_of(tools, cost):
    box = Box([b"mesh-%d" % index for index in range(tools)], cost=cost, timeout=300)
    box.wall = 1.7e9
    return box


@pytest.fixture(scope="module")
def killed():
    """A lap of 25.1 h, and ten passes that were killed after 46 minutes."""
    box = box_of(602, 150)
    for _ in range(10):
        box.run(BUDGET, kill_at=46 * 60)
    return box


def told(box, days_later=0, **flags):
    passes = [Pass(sample=sample, pid=1, backend="ebpf") for sample in box.samples]
    records = {name: structs.replace(record, digest="0") for name, record in box.records.items()}
    view = overview(box.tools, Snapshot(box.ledger, records, passes=passes))
    options = replace(view.options, flagged=flags, **flags)
    return forecast_view(replace(view, now=box.wall + days_later * DAY, options=options))


def test_the_manual_shows_what_is_said_of_killed_passes(killed):
    said = [re.sub("\x1b.*?m", "", line) for line in forecast_lines(told(killed))]
    (shown,) = code_blocks("forecast.md", "text")
    assert said[: len(shown.splitlines())] == shown.splitlines()
    assert [step.command for step in told(killed).steps] == [None, "--jobs 2"]


def test_passes_that_have_stopped_come_first_and_do_not_lengthen_the_lap(killed):
    late = told(killed, days_later=6)
    assert late.advice.startswith("Passes have stopped coming")
    assert late.days_per_lap["p50"] == pytest.approx(told(killed).days_per_lap["p50"], rel=0.02)


def test_a_what_if_is_stated(killed):
    view = told(killed, window=BUDGET, jobs=4)
    assert view.explanation[:2] == ["Suppose a window of 20.0 h and 4 jobs.", "A lap takes 24.0 h."]
    assert view.advice == "With that, a lap fits in one pass."


def test_a_first_pass_by_hand_does_not_flatter_the_killed_ones():
    box = box_of(602, 100)
    box.run(BUDGET)
    for _ in range(3):
        box.run(BUDGET, kill_at=46 * 60)
    assert told(box).days_per_lap["p50"] == pytest.approx(602 * 100 / (45 * 60), rel=0.03)


def test_weekly_passes_under_a_daily_cadence_take_a_week():
    box = box_of(2, 10)
    for _ in range(10):
        box.wall += 6 * DAY
        box.run(BUDGET)
    assert told(box).explanation[0] == "A lap takes 7.0 days."
    assert told(box).advice.endswith("set `cadence` in the config.")


def test_the_advice_follows_once_the_kill_is_gone(killed):
    box = copy.deepcopy(killed)
    box.run(BUDGET)
    assert "If it is gone" in told(box).advice
    box.run(BUDGET)
    box.run(BUDGET)
    assert [step.command for step in told(box).steps] == ["--jobs 2"]

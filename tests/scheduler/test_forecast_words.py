"""The forecast's sentences, for the real scheduler at a scale of hours."""

import copy

import pytest

from scheduler.capacity import ToolCost, tool_costs
from scheduler.forecast import WhatIf, forecast
from scheduler.state import DAY
from tests.scheduler.box import Box
from tracer.views.forecast_words import advice, explanation

BUDGET = 20 * 3600


@pytest.fixture(scope="module")
def killed():
    """A lap of 25.1 h, and ten passes that were killed after 46 minutes."""
    box = Box([b"mesh-%d" % index for index in range(602)], cost=150, timeout=300)
    for _ in range(10):
        box.run(BUDGET, kill_at=46 * 60)
    return box


def told(box, days_later=0, **what_if):
    costs = tool_costs(box.tools.values(), box.records, box.samples, 300)
    report = forecast(
        costs, box.samples, box.wall + days_later * DAY, BUDGET, DAY, 1, WhatIf(**what_if)
    )
    return explanation(report), advice(report, bytes.decode)


def test_a_kill_is_named_as_the_cause_with_the_arithmetic(killed):
    (work, time, result), change = told(killed)
    assert work == "A lap is 602 tools at 150.0 s each: 25.1 h of work."
    assert time == (
        "The budget is 20.0 h, but the last 10 passes were killed. Passes that ended early "
        "typically lasted 46.0 min, and lost 60.0 s each in tests that were still running. "
        "So a pass really gets 46.0 min."
    )
    assert result.startswith(
        "In the last 10 days, 10 passes ran for 7.7 h and did 7.5 h of that work: 45.0 min a day. "
        "So a lap takes 25.1 h ÷ 45.0 min = 33.4 days on average."
    )
    assert change.startswith("The change that would help most: find what kills passes after 46.0")
    assert change.endswith("a lap takes 2 passes. For one pass to be enough, also use --jobs 2.")


def test_passes_that_have_stopped_come_before_any_other_advice(killed):
    assert told(killed, days_later=4)[1].startswith("The last 4 days had no pass.")


def test_the_reason_for_a_median_below_the_average_is_given(killed):
    said = "The one long outage may not recur"
    assert (said in told(killed)[0][2], said in told(killed, days_later=4)[0][2]) == (False, True)


def test_a_what_if_is_stated_and_does_no_more_than_a_lap_in_a_pass(killed):
    paragraphs, change = told(killed, window=BUDGET, jobs=4)
    assert paragraphs[0] == "Suppose a window of 20.0 h and 4 jobs."
    assert paragraphs[-1].endswith("a single pass would have done a whole lap each day.")
    assert change.startswith("With that, a lap fits in one pass")


def test_a_first_pass_by_hand_does_not_flatter_the_killed_ones():
    box = Box([b"mesh-%d" % index for index in range(602)], cost=100, timeout=300)
    box.run(BUDGET)
    box.run(BUDGET, kill_at=46 * 60)
    assert "passes did 1 whole lap and 45.0 min of other work: 8.7 h a day" in told(box)[0][2]
    box.run(BUDGET, kill_at=46 * 60)
    box.run(BUDGET, kill_at=46 * 60)
    assert "16.7 h ÷ 45.0 min = 22.3 days" in told(box)[0][2]


def test_weekly_passes_under_a_daily_cadence_take_a_week():
    box = Box([b"mesh-a", b"mesh-b"])
    for _ in range(10):
        box.wall += 6 * DAY
        box.run(BUDGET)
    paragraphs, change = told(box)
    # With no sentence on the spread: P10 and P90 are the same.
    assert paragraphs[2] == (
        "In the last 56 days, 48 of them without a pass, passes did 8 whole laps. "
        "So a lap takes 56 ÷ 8 = 7.0 days on average."
    )
    assert change.endswith("set `cadence` in the config.")


@pytest.mark.parametrize(("seconds", "is_said"), [(160, False), (3600, True)])
def test_an_unfinished_run_is_named_only_if_it_counts_for_something(seconds, is_said):
    costs = {b"mesh-%d" % index: ToolCost(150) for index in range(602)}
    costs[b"mesh-0"] = ToolCost(seconds, is_unfinished=True)
    assert ("at least" in explanation(forecast(costs, [], 0, BUDGET))[0]) == is_said


def test_the_advice_follows_once_the_kill_is_gone(killed):
    box = copy.deepcopy(killed)
    box.run(BUDGET)
    assert "The last pass did run for 20.0 h." in told(box)[1]
    box.run(BUDGET)
    box.run(BUDGET)
    paragraphs, change = told(box)
    assert paragraphs[1] == "The budget is 20.0 h, and the last 3 passes used up their budget."
    assert "kill" not in change and "The least change: use --jobs 2." in change

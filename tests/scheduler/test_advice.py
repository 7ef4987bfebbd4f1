"""The advice, followed on machines that the real scheduler drives."""

import math

import pytest

from scheduler.advice import Advice, Change
from scheduler.capacity import tool_costs
from scheduler.forecast import WhatIf, forecast
from scheduler.state import DAY
from tests.scheduler import advised
from tests.scheduler.box import Box

NAMES = [b"mesh-%02d" % index for index in range(60)]


def advice_for(box, budget, jobs=1):
    costs = tool_costs(box.tools.values(), box.records, box.samples, 300)
    return forecast(costs, box.samples, box.wall, budget, DAY, jobs).advice


def with_two_hung_tests(passes):
    box = Box(NAMES, cost=0.005, timeout=1)
    box.add(b"mesh-20-hung", math.inf)
    box.add(b"mesh-40-hung", math.inf)
    for _ in range(passes):
        box.run(1.5, max_timeout=8)
    return box


def test_following_the_first_advice_makes_a_lap_fit():
    seeds = advised.TUNING_SEEDS[:60]
    assert advised.share_fitting(seeds)["all"] >= advised.LEAST_FITTING
    assert advised.share_fitting(seeds[:20], is_advised=False)["all"] < 0.5


@pytest.mark.parametrize("passes", [3, 5, 8, 30])
def test_hung_tests_are_named_at_every_stage_of_their_limits(passes):
    advice = advice_for(with_two_hung_tests(passes), 1.5)
    assert {each.name for each in advice.slow} == {b"mesh-20-hung", b"mesh-40-hung"}
    assert (advice.needs, advice.change) == (pytest.approx(0.3), None)


@pytest.mark.parametrize("passes", [3, 5, 8, 30])
def test_a_budget_that_keeps_them_allows_for_limits_that_grow(passes):
    box = with_two_hung_tests(passes)
    budget = advice_for(box, 1.5).change_if_kept.window
    assert budget <= 1.4 * (8 + 8 + 0.3)
    assert all(box.run(budget, max_timeout=8).state.wrapped for _ in range(8))


def test_no_test_is_named_if_none_stands_out_or_the_lap_fits():
    box = Box(NAMES, cost=10)
    box.run(100)
    assert advice_for(box, 100)[:3] == ((), None, Change(780, None))
    assert advice_for(with_two_hung_tests(5), 60)[:3] == Advice()[:3]


def test_a_kill_that_a_lower_budget_hides_is_named_with_the_new_budget():
    box = Box(NAMES, cost=10)
    for budget in (1000, 1000, 1000, 100, 100, 100):
        box.run(budget, kill_at=205)
    assert advice_for(box, 100).stop == ("killed", 205)
    box.run(300)
    assert advice_for(box, 300).stop is None


def test_jobs_do_not_shorten_exclusive_tests():
    box = Box(timeout=DAY)
    for name in NAMES:
        box.add(name, 2000, exclusive=True)
    box.run(math.inf)
    assert advice_for(box, 3600).change == Change(None, None)


@pytest.mark.parametrize(
    ("each", "window", "change"),
    [
        (40, 72000, None),
        (40, 2700, Change(36000, None)),
        (147.4, 72000, Change(None, 2)),
        (147.4, 2700, Change(64800, 2)),
    ],
)
def test_time_comes_before_jobs(each, window, change):
    assert forecast({}, [], 0, 0, what_if=WhatIf(window, None, 673, each)).advice.change == change

"""The forecast, on histories whose answer is known, and on simulated boxes."""

import subprocess
import sys
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

import pytest

from scheduler import forecast as module
from scheduler.capacity import ToolCost, family, tool_costs
from scheduler.forecast import WhatIf, forecast
from scheduler.passes import PassEnding, PassSample, real_window
from scheduler.state import DAY
from tests.scheduler import backtest
from tests.scheduler.box import Box

BUDGET = 72000
COSTS = {b"mesh-%d" % index: ToolCost(20.0) for index in range(675)}  # five windows of 2,700 s
KILLED = PassSample(0, 2700, 2700, 135, 675, 20.0, False, 1, BUDGET)
WRAPPED = replace(
    KILLED, seconds=13500, rotation_seconds=13500, wrapped=True, ending=PassEnding.FINISHED
)


def daily(sample=KILLED, days=range(28)):
    return [replace(sample, started=day * DAY) for day in days]


def told(samples, day=28, **what_if):
    return forecast(COSTS, samples, day * DAY, BUDGET, what_if=WhatIf(**what_if))


def test_the_real_window_is_where_passes_usually_end():
    power_cut = replace(KILLED, started=28 * DAY, seconds=100)
    assert real_window([*daily(), power_cut], BUDGET) == 2700
    assert real_window(daily(), 1000) == 1000
    assert real_window([], BUDGET) == real_window(daily(WRAPPED), BUDGET) == BUDGET
    closed = replace(KILLED, seconds=2690, budget=2700, ending=PassEnding.BUDGET)
    assert real_window(daily(closed), BUDGET) == BUDGET
    assert real_window(daily() + daily(WRAPPED, range(28, 38)), BUDGET) == BUDGET


def test_days_come_from_delivered_seconds_not_the_budget():
    report = told(daily())
    days = report.days_per_lap
    assert (days.p10, days.p50, days.p90) == pytest.approx((4.4, 5, 5.68), rel=0.02)
    assert (days.reason, days.provisional) == (None, False)
    assert (report.capacity.windows_per_lap, report.against_budget.windows_per_lap) == (5, 1)
    assert report == told(daily())


def test_days_without_a_pass_count_as_zeros():
    assert told(daily(days=range(1, 28, 2))).days_per_lap.p50 == pytest.approx(9.5, rel=0.1)
    assert told(daily(days=set(range(28)) - {5, 6, 20})).delivery[:2] == (28, 25)


def test_a_start_that_jitters_round_midnight_is_still_one_pass_a_day():
    samples = [replace(s, started=s.started + (-1) ** i * 60) for i, s in enumerate(daily())]
    assert told(samples).delivery[:2] == (28, 28)


def test_a_pass_that_covered_the_corpus_is_enough():
    days = told(daily(replace(WRAPPED, rotation_seconds=9000))).days_per_lap
    assert (days.p10, days.p50, days.p90) == (1, 1, 1)


def test_a_short_uneven_history_widens_even_a_long_lap():
    # Daily luck averages out over 50 days. Doubt about a rate seen only four times doesn't.
    samples = [
        replace(KILLED, started=day * DAY, rotation_seconds=seconds)
        for day, seconds in enumerate([40, 500, 40, 500])
    ]
    days = told(samples, day=4).days_per_lap
    assert days.p90 > 2 * days.p10


def test_a_very_long_lap_is_still_a_number():
    days = told(daily(replace(KILLED, rotation_seconds=27))).days_per_lap
    assert days.p50 == pytest.approx(500, rel=0.02)


def test_under_a_week_is_provisional():
    assert told(daily(days=range(6)), day=6).days_per_lap.provisional
    assert not told(daily(days=range(7)), day=7).days_per_lap.provisional


def test_unknown_and_never_have_reasons():
    racing = [replace(s, tools=675 + 200 * day) for day, s in enumerate(daily())]
    for report, reason in [
        (forecast({}, [], 0, BUDGET), module.NO_TOOLS),
        (forecast({b"a": None}, [], 0, BUDGET), module.NO_COSTS),
        (told([]), module.NO_HISTORY),
        (told(daily(), day=-5), module.NO_HISTORY),
        (told(daily(replace(KILLED, rotation_seconds=0))), module.NO_DELIVERY),
        (told(daily(), window=0), module.NO_WINDOW),
        (told(racing), module.OUTGROWN),
    ]:
        assert (report.days_per_lap.p50, report.days_per_lap.reason) == (None, reason)


@pytest.mark.parametrize(
    ("what_if", "days"),
    [
        ({"window": 5400}, 2.5),
        ({"window": BUDGET}, 1),
        ({"jobs": 2}, 2.5),
        ({"cadence": DAY / 2}, 2.5),
        ({"corpus_size": 1350}, 10),
        ({"seconds_per_tool": 8}, 2),
    ],
)
def test_what_ifs_rescale_the_history(what_if, days):
    assert told(daily(), **what_if).days_per_lap.p50 == pytest.approx(days, rel=0.02)


def test_a_wrapped_history_does_not_vouch_for_a_shorter_window():
    assert told(daily(WRAPPED), window=2700).days_per_lap.p50 == pytest.approx(5, rel=0.02)


def test_size_and_cost_need_no_history():
    report = forecast({}, [], 0, BUDGET, what_if=WhatIf(2700, None, 673, 147.4))
    assert (report.capacity.windows_per_lap, report.advice.change.jobs) == (38, 2)


def test_growth_gives_the_day_that_a_lap_stops_fitting():
    samples = [replace(s, tools=594 + 3 * day) for day, s in enumerate(daily(WRAPPED))]
    samples[5] = replace(samples[5], tools=3)  # a half-deployed folder
    report = forecast(COSTS, samples, 28 * DAY, 14000)
    assert (report.growth, report.cost_trend) == (3, 0)
    assert report.outgrows_window_at == (28 + 9) * DAY  # 702 tools
    assert report.outgrows_cadence_at == (28 + 1216) * DAY  # 4,323 tools
    assert told(daily(WRAPPED)).outgrows_window_at is None


def test_rising_costs_are_a_trend():
    samples = [replace(s, mean_cost=6.5 + day / 2) for day, s in enumerate(daily(WRAPPED))]
    report = forecast(COSTS, samples, 28 * DAY, 14000)
    assert (report.cost_trend, report.outgrows_window_at) == (0.5, 30 * DAY)


def test_the_costliest_tools_and_families():
    costs = {b"mesh-voice-say": 3.0, b"mesh-voice": 3.0, b"mesh-cam-a-b": 4.0}
    costs = {name: ToolCost(seconds) for name, seconds in costs.items()} | {b"mesh-new": None}
    report = forecast(costs, [], 0, BUDGET)
    assert (report.costliest_tools[0].name, report.costliest_tools[0].share) == (
        b"mesh-cam-a-b",
        0.4,
    )
    families = [(each.name, each.tools, each.seconds) for each in report.costliest_families]
    assert families == [(b"mesh-voice-*", 2, 6), (b"mesh-cam-*", 1, 4)]
    assert report.capacity.lap_seconds == pytest.approx(40 / 3)
    assert family(b"lonely") == b"lonely"


def test_passes_from_before_a_change_of_schedule_are_left_out():
    power_cuts = [replace(KILLED, started=(28 + i) * DAY, seconds=500 * (i + 1)) for i in range(3)]
    report = told([*daily(), *power_cuts, *daily(WRAPPED, range(31, 34))], day=34)
    assert (report.recent.passes, report.recent.early, report.window) == (3, 0, BUDGET)


def test_an_outage_is_drawn_whole():
    def p90(missed):
        return told(daily(days=set(range(28)) - set(missed))).days_per_lap.p90

    assert p90([*range(4, 10), *range(16, 22)]) > p90(range(2, 26, 2)) + 0.5


@pytest.mark.parametrize(
    ("history", "factor"),
    [([(20, 5), (2, 14)], 2.8), ([(20, 5), (6, 14), (1, 7)], 0.5), ([(20, 5), (40, 14)], 2.8)],
)
def test_a_change_in_cost_is_applied_to_tools_that_have_not_run_since(history, factor):
    box = Box([b"mesh-%d" % index for index in range(100)])
    for days, cost in history:
        box.takes = dict.fromkeys(box.takes, cost)
        for _ in range(days):
            box.run(kill_at=101)
    costs = tool_costs(box.tools.values(), box.records, box.samples, 300)
    report = forecast(costs, box.samples, box.wall, BUDGET)
    assert report.next_lap.lap_seconds == pytest.approx(100 * cost, rel=0.05)
    assert report.expected.step.factor == pytest.approx(factor, rel=0.05)


def test_a_tool_that_timed_out_is_expected_to_use_some_of_its_new_limit():
    costs = {
        b"slow": ToolCost(30, 0, 60, timed_out=True),
        b"hung": ToolCost(300, 0, 30, timed_out=True),
    }
    assert forecast(costs, [], 0, BUDGET).next_lap.lap_seconds == pytest.approx(45 + 30)


def test_limits_are_those_of_the_passes_and_not_of_the_reader():
    box = Box([b"mesh-slow"], cost=1000, timeout=600)
    box.run()
    as_read = [replace(tool, timeout=30) for tool in box.tools.values()]
    costs = tool_costs(as_read, box.records, box.samples, 300)
    assert forecast(costs, box.samples, box.wall, BUDGET).next_lap.lap_seconds == 600


@pytest.mark.parametrize(
    ("gaps", "spacing"),
    [
        pytest.param([3600] * 30, 3600, id="hourly"),
        pytest.param([DAY] * 20 + [3600] * 9, 3600, id="now hourly"),
        pytest.param([3600] * 50 + [DAY] * 3, DAY, id="now daily"),
        pytest.param([60, 60, *[DAY] * 3], DAY, id="first by hand"),
    ],
)
@pytest.mark.parametrize("days_later", [0, 6])
def test_a_lap_is_five_times_the_real_spacing(gaps, spacing, days_later):
    samples = [replace(KILLED, started=at) for at in accumulate(gaps, initial=0)]
    report = told(samples, day=sum(gaps) / DAY + days_later)
    assert report.spacing == spacing
    assert report.days_per_lap.p50 == pytest.approx(5 * spacing / DAY, rel=0.05)


def test_a_few_passes_by_hand_do_not_change_the_spacing():
    by_hand = [replace(KILLED, started=27 * DAY + 3000 * n) for n in (1, 2, 3, 4)]
    assert told(daily() + by_hand).spacing == DAY


@pytest.mark.parametrize(
    ("budget", "jobs", "days"), [(5400, 1, 2.5), (2700, 2, 2.5), (BUDGET, 1, 1)]
)
def test_a_new_budget_or_more_jobs_count_at_once(budget, jobs, days):
    samples = daily(replace(KILLED, budget=2700, ending=PassEnding.BUDGET))
    report = forecast(COSTS, samples, 28 * DAY, budget, DAY, jobs)
    assert (report.window, report.days_per_lap.p50) == (budget, pytest.approx(days, rel=0.02))


def test_only_the_forecast_imports_numpy():
    modules = "scheduler.opening, scheduler.steps, scheduler.capacity"
    code = f"import sys, {modules}; sys.exit('numpy' in sys.modules)"
    assert (
        subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2]).returncode == 0
    )


def test_a_short_backtest():
    # Wider than the targets, as 36 laps are a small sample. The full run holds to the targets.
    score = backtest.score(backtest.simulate(backtest.TUNING_SEEDS[:12], ["steady"])["steady"])
    assert score.error <= 0.15 and 0.65 <= score.held <= 0.95 and score.width <= 0.6

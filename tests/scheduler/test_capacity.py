"""The arithmetic of laps and windows."""

import math

import pytest

from scheduler.capacity import capacity, least_change
from scheduler.state import DAY


@pytest.mark.parametrize(
    ("tools", "each", "window", "lap", "held", "windows", "fits_day", "fits_window"),
    [
        (673, 147.4, 72000, 99200.2, 488, 2, False, False),
        (673, 147.4, 2700, 99200.2, 18, 38, False, False),
        (654, 52.75, 72000, 34498.5, 654, 1, True, True),
        (673, 40, 2700, 26920, 67, 11, True, False),
        (5, 100, 10, 500, 1, 5, True, False),
        (3, 0.1, 0.3, 0.3, 3, 1, True, True),
        (5, 0, 10, 0, 5, 1, True, True),
        (5, 1, 0, 5, 0, None, True, False),
    ],
)
def test_worked_values(tools, each, window, lap, held, windows, fits_day, fits_window):
    fit = capacity(tools, each, window, DAY)
    assert fit.lap_seconds == pytest.approx(lap)
    assert (fit.tools_per_window, fit.windows_per_lap) == (held, windows)
    assert (fit.work_fits_cadence, fit.lap_fits_window) == (fits_day, fits_window)
    change = least_change(fit)
    assert (change is None) == (fits_day and fits_window)
    assert (change is not None and change.window is None) == (not fits_day)


def test_both_fits_allow_for_jobs_but_one_tool_cannot_be_split():
    fit = capacity(673, 147.4, 72000, DAY, jobs=2)
    assert fit.work_fits_cadence and fit.lap_fits_window
    assert not capacity(1, 100, 50, DAY, jobs=4).lap_fits_window


def test_each_change_is_enough_and_a_smaller_one_is_not():
    def fits(each=40.0, window=2700.0, jobs=1):
        return least_change(capacity(673, each, window, DAY, jobs)) is None

    change = least_change(capacity(673, 40, 2700, DAY))
    assert fits(window=change.window) and not fits(window=change.window - 1)
    assert fits(jobs=change.jobs) and not fits(jobs=change.jobs - 1)
    assert fits(each=change.seconds_per_tool) and not fits(each=change.seconds_per_tool * 1.001)


@pytest.mark.parametrize(
    ("each", "window", "least"),
    [(40, 2700, "window"), (147.4, 2700, "jobs"), (147.4, 100, "seconds_per_tool")],
)
def test_the_least_change_is_the_cheapest_that_works(each, window, least):
    remedy = least_change(capacity(673, each, window, DAY))
    assert next(key for key in remedy._fields if getattr(remedy, key)) == least


@pytest.mark.parametrize(
    "bad", [(0, 1, 1, 1), (1, -1, 1, 1), (1, math.nan, 1, 1), (1, 1, 1, 0), (1, 1, 1, 1, 0)]
)
def test_nonsense_is_refused(bad):
    with pytest.raises(ValueError, match="must be"):
        capacity(*bad)

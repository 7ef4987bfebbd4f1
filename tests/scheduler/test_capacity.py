"""The arithmetic of laps and windows."""

import math

import pytest

from scheduler.capacity import capacity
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


def test_both_fits_allow_for_jobs_but_one_tool_cannot_be_split():
    fit = capacity(673, 147.4, 72000, DAY, jobs=2)
    assert fit.work_fits_cadence and fit.lap_fits_window
    assert not capacity(1, 100, 50, DAY, jobs=4).lap_fits_window


@pytest.mark.parametrize(
    "bad", [(0, 1, 1, 1), (1, -1, 1, 1), (1, math.nan, 1, 1), (1, 1, 1, 0), (1, 1, 1, 1, 0)]
)
def test_nonsense_is_refused(bad):
    with pytest.raises(ValueError, match="must be"):
        capacity(*bad)

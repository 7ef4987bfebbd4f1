"""The worked values, through the command, with no history and no folders."""

import pytest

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

"""What is to come, from the overview: the forecast and the plan."""

from typing import NamedTuple

from scheduler.forecast import Forecast, WhatIf, forecast
from scheduler.history import DAY, real_window
from scheduler.plan import Window, plan
from scheduler.state import Settings
from tracer.report.overview import Overview


class Hindsight(NamedTuple):
    """A forecast that a pass stored, and the lap that it was about."""

    made: float
    p10: float | None
    p50: float | None
    p90: float | None
    days: float
    is_closed: bool  # otherwise `days` is the lap's age so far


class Plan(NamedTuple):
    window: float
    jobs: int
    windows: list[Window]


def build_forecast(overview: Overview) -> Forecast:
    """The config says how the box runs; a flag is a supposition."""
    given, flagged = overview.options.given, overview.options.flagged
    what_if = WhatIf(
        given.window, flagged.jobs, given.corpus_size, given.seconds_per_tool, flagged.cadence
    )
    cadence = overview.options.filed.cadence or DAY
    costs = {row.name: row.record.cost for row in overview.tools}
    return forecast(
        costs, overview.samples, overview.now, overview.budget, cadence, _jobs(overview), what_if
    )


def build_plan(overview: Overview) -> Plan:
    options, cadence = overview.options, overview.cadence
    window: float | None = options.given.window
    if window is None:
        window = real_window(overview.samples, overview.budget)
    jobs = options.flagged.jobs or _jobs(overview)
    wall = overview.now
    if overview.passes:
        last = overview.passes[-1].sample.started
        wall = last + cadence * (max(0.0, wall - last) // cadence + 1)
    records = {row.name: row.record for row in overview.tools}
    settings = Settings(window, jobs, options.max_timeout)
    windows = plan(overview.corpus.tools(), overview.ledger, records, settings, wall, cadence)
    return Plan(window, jobs, windows)


def hindsight(overview: Overview) -> Hindsight | None:
    ledger = overview.ledger
    if ledger.lap_closed is not None and ledger.lap_took is not None:
        closed = _about_lap(overview, ledger.lap_closed - ledger.lap_took, ledger.lap_closed, True)
        if closed:
            return closed
    if ledger.lap_opened is None:
        return None
    return _about_lap(overview, ledger.lap_opened, overview.now, False)


def _about_lap(overview: Overview, start: float, end: float, is_closed: bool) -> Hindsight | None:
    """The last forecast from before the lap opened, else the first one made during it."""
    made = [(p.sample.started, p.forecast) for p in overview.passes if p.forecast]
    before = [entry for entry in made if entry[0] <= start]
    chosen = before[-1:] or [entry for entry in made if entry[0] <= end][:1]
    if not chosen:
        return None
    when, (p10, p50, p90) = chosen[0]
    return Hindsight(when, p10, p50, p90, max(0.0, end - start) / DAY, is_closed)


def _jobs(overview: Overview) -> int:
    last = overview.passes[-1].sample.jobs if overview.passes else 1
    return overview.options.filed.jobs or last

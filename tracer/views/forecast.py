"""The forecast as the reports show it: the scheduler's figures, in words and with advice."""

import math
from dataclasses import asdict
from typing import Any

from scheduler.forecast import Forecast, WhatIf, forecast
from scheduler.passes import PassEnding
from scheduler.state import DAY
from tracer.text import timestamp
from tracer.views.commands import Step
from tracer.views.forecast_words import explanation, lap_time, steps
from tracer.views.overview import Overview, workload_of
from tracer.views.view import NotInJson, Time, View

Figures = dict[str, Any]  # only for JSON


class CostlyTool(View, frozen=True):
    name: bytes
    tools: int
    seconds: float
    share: float
    explain: str


class EarlierForecast(View, frozen=True):
    """A forecast that a pass stored, and the lap that it was about."""

    made: Time
    p10: float | None
    p50: float | None
    p90: float | None
    days: float
    is_closed: bool  # otherwise `days` is the lap's age so far


class ForecastView(View, frozen=True, kw_only=True):
    """How long a lap takes, and what to change. The defaults stand while no cost is known."""

    tools: int
    measured: int
    budget: float
    window: float
    cadence: float
    spacing: float
    jobs: int
    seconds_per_tool: float | None = None
    lap_seconds: float | None = None
    tools_per_window: int | None = None
    windows_per_lap: int | None = None
    work_fits_cadence: bool | None = None
    lap_fits_window: bool | None = None
    lap_fits_budget: bool | None
    days_per_lap: Figures
    reason: str | None
    seconds_per_tool_trend: float | None
    tools_per_day: float | None
    outgrows_window: Time | None
    outgrows_cadence: Time | None
    least_change: Figures | None
    explanation: list[str]
    unfinished: list[Figures]
    next_lap: Figures | None
    recent_passes: Figures | None
    delivered: Figures | None
    with_whole_budget: Figures | None
    steps: list[Step]
    advice: str  # the steps as one text
    costliest_tools: list[CostlyTool]
    costliest_families: list[Figures]
    earlier_forecast: EarlierForecast | None
    quarantined: list[bytes]
    lap_time: NotInJson[str]


def forecast_view(overview: Overview) -> ForecastView:
    """The forecast for the machine as the config describes it. Flags are what-ifs."""
    options, flagged, load = overview.options, overview.options.flagged, workload_of(overview)
    size, cost = options.corpus_size, options.seconds_per_tool
    what_if = WhatIf(options.window, flagged.get("jobs"), size, cost, flagged.get("cadence"))
    cadence = options.filed.get("cadence", DAY)
    made = forecast(
        load.costs, load.samples, overview.now, load.budget, cadence, load.jobs, what_if
    )
    last_runs = {row.name: row.status.run for row in overview.tools}
    advice = steps(made, overview)
    return ForecastView.of(
        made.capacity,
        made,
        lap_fits_budget=made.against_budget and made.against_budget.lap_fits_window,
        days_per_lap=asdict(made.days_per_lap),
        reason=made.reason or made.days_per_lap.reason,
        seconds_per_tool_trend=made.cost_trend,
        tools_per_day=made.growth,
        outgrows_window=made.outgrows_window_at,
        outgrows_cadence=made.outgrows_cadence_at,
        least_change=_least_change(made, made.window),
        explanation=explanation(made),
        steps=advice,
        advice=" ".join(f"{s.text} `{s.command}`." if s.command else s.text for s in advice),
        costliest_tools=[
            CostlyTool.of(each, explain=overview.explain_command(each.name, last_runs[each.name]))
            for each in made.costliest_tools
        ],
        costliest_families=[each._asdict() for each in made.costliest_families],
        earlier_forecast=_earlier_forecast(overview),
        quarantined=overview.quarantined,
        lap_time=lap_time(made.days_per_lap),
        **_details(made),
    )


def _least_change(forecast: Forecast, window: float) -> Figures | None:
    """The window and jobs that would do with no test skipped, or else the mean time that would."""
    if not (change := forecast.advice.change_if_kept):
        return None
    each = min(window, forecast.cadence) / math.ceil(forecast.tools / forecast.jobs)
    return change._asdict() | {"seconds_per_tool": each or None}


def _details(forecast: Forecast) -> Figures:
    """The figures that the length of a lap follows from."""
    fit, recent, delivery = forecast.capacity, forecast.recent, forecast.delivery
    coming, with_budget = forecast.next_lap, forecast.next_against_budget
    expected, step = forecast.expected, forecast.expected.step
    return {
        "unfinished": [
            {"name": each.name, "seconds": each.seconds} for each in forecast.unfinished
        ],
        "next_lap": fit
        and coming
        and {
            "seconds": coming.lap_seconds,
            "tools_per_window": coming.tools_per_window,
            "windows_per_lap": coming.windows_per_lap,
            "speed_change": expected.speed_change * fit.lap_seconds,
            "limit_change": expected.limit_change * fit.lap_seconds,
            "step": step and {"since": timestamp(step.wall), "factor": step.factor},
        },
        "recent_passes": recent
        and {
            "passes": recent.passes,
            "endings": {ending: recent.endings.get(ending, 0) for ending in PassEnding},
            "stopped_after": recent.stopped_after,
            "lost_seconds": recent.lost_seconds,
            "budget": recent.last.budget,
        },
        "delivered": delivery and delivery._asdict() | {"per_period": delivery.per_period},
        "with_whole_budget": with_budget
        and {
            "windows_per_lap": with_budget.windows_per_lap,
            "least_change": _least_change(forecast, forecast.budget),
        },
    }


def _earlier_forecast(overview: Overview) -> EarlierForecast | None:
    ledger = overview.ledger
    if ledger.lap_closed is not None and ledger.lap_took is not None:
        closed = _about_lap(overview, ledger.lap_closed - ledger.lap_took, ledger.lap_closed, True)
        if closed:
            return closed
    if ledger.lap_opened is None:
        return None
    return _about_lap(overview, ledger.lap_opened, overview.now, False)


def _about_lap(
    overview: Overview, start: float, end: float, is_closed: bool
) -> EarlierForecast | None:
    """The last forecast from before the lap opened, else the first one made during it."""
    made = [(each.started, days) for each in overview.passes if (days := each.stored.forecast)]
    before = [entry for entry in made if entry[0] <= start]
    chosen = before[-1:] or [entry for entry in made if entry[0] <= end][:1]
    if not chosen:
        return None
    when, (p10, p50, p90) = chosen[0]
    return EarlierForecast(when, p10, p50, p90, max(0.0, end - start) / DAY, is_closed)

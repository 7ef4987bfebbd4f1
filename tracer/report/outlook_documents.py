"""The JSON forms of the forecast and the plan."""

from dataclasses import asdict

from scheduler.costliest import Spender
from scheduler.forecast import Forecast
from tracer.report.outlook import Hindsight, Plan
from tracer.report.outlook_text import advice
from tracer.report.run_document import Document, texts_of, time_of
from tracer.text import decoded, timestamp

_CAPACITY_KEYS = (
    "seconds_per_tool",
    "lap_seconds",
    "tools_per_window",
    "windows_per_lap",
    "work_fits_cadence",
    "lap_fits_window",
)


def forecast_document(forecast: Forecast, earlier: Hindsight | None) -> Document:
    fit, against_budget = forecast.capacity, forecast.against_budget
    return {
        "tools": forecast.tools,
        "measured": forecast.measured,
        "budget": forecast.budget,
        "window": forecast.window,
        "cadence": forecast.cadence,
        "jobs": forecast.jobs,
        **{key: getattr(fit, key, None) for key in _CAPACITY_KEYS},
        "lap_fits_budget": against_budget.lap_fits_window if against_budget else None,
        "days_per_lap": asdict(forecast.days_per_lap),
        "reason": forecast.reason or forecast.days_per_lap.reason,
        "seconds_per_tool_trend": forecast.cost_trend,
        "tools_per_day": forecast.growth,
        "outgrows_window": time_of(forecast.outgrows_window_at),
        "outgrows_cadence": time_of(forecast.outgrows_cadence_at),
        "least_change": asdict(forecast.change) if forecast.change else None,
        "advice": advice(forecast),
        "costliest_tools": [_spender(each) for each in forecast.costliest_tools],
        "costliest_families": [_spender(each) for each in forecast.costliest_families],
        "earlier_forecast": earlier and earlier._asdict() | {"made": timestamp(earlier.made)},
    }


def plan_document(plan: Plan, quarantined: list[bytes]) -> Document:
    return {
        "window": plan.window,
        "jobs": plan.jobs,
        "quarantined": texts_of(quarantined),
        "windows": [
            {
                "expected": timestamp(window.wall),
                "from": decoded(window.first),
                "to": decoded(window.last),
                "tools": texts_of(window.names),
                "seconds": window.seconds,
                "unmeasured": window.unmeasured,
            }
            for window in plan.windows
        ],
    }


def _spender(spender: Spender) -> Document:
    return asdict(spender) | {"name": decoded(spender.name)}

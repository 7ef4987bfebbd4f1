"""`forecast`: built from the overview, and shown as text and as JSON."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import NamedTuple

from scheduler.capacity import Capacity
from scheduler.forecast import PROVISIONAL_DAYS, CostShare, DaysPerLap, Forecast, WhatIf, forecast
from scheduler.passes import PassEnding
from scheduler.state import DAY
from tracer.report.forecast_words import (
    Explainer,
    advice,
    explanation,
    seconds_words,
    span_and_seconds,
)
from tracer.report.overview import Overview
from tracer.report.terminal import Document, columns, faint, heading, section
from tracer.text import counted, date, plain, span, time_of, timestamp

_LEVELS = "▁▂▃▄▅▆▇█"
_BAR_WIDTH = 30


class EarlierForecast(NamedTuple):
    """A forecast that a pass stored, and the lap that it was about."""

    made: float
    p10: float | None
    p50: float | None
    p90: float | None
    days: float
    is_closed: bool  # otherwise `days` is the lap's age so far


def build_forecast(overview: Overview) -> Forecast:
    """The forecast for the machine as the config describes it. Flags are what-ifs."""
    options, flagged = overview.options, overview.options.flagged
    size, cost = options.corpus_size, options.seconds_per_tool
    what_if = WhatIf(options.window, flagged.get("jobs"), size, cost, flagged.get("cadence"))
    cadence = options.filed.get("cadence", DAY)
    history = overview.costs, overview.samples, overview.now
    return forecast(*history, overview.budget, cadence, overview.jobs, what_if)


def earlier_forecast(overview: Overview) -> EarlierForecast | None:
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
    made = [(p.sample.started, p.forecast) for p in overview.passes if p.forecast]
    before = [entry for entry in made if entry[0] <= start]
    chosen = before[-1:] or [entry for entry in made if entry[0] <= end][:1]
    if not chosen:
        return None
    when, (p10, p50, p90) = chosen[0]
    return EarlierForecast(when, p10, p50, p90, max(0.0, end - start) / DAY, is_closed)


def forecast_lines(
    forecast: Forecast, earlier: EarlierForecast | None, explain: Explainer
) -> Iterator[str]:
    yield heading(
        f"{counted(forecast.tools, 'tool')} ({forecast.measured:,} measured), "
        f"{counted(forecast.jobs, 'job')}, a pass every {span(forecast.cadence)}"
    )
    for paragraph in (*explanation(forecast), advice(forecast, explain)):
        yield ""
        yield from _sentences(paragraph)
    if fit := forecast.next_lap:
        yield ""
        yield from columns(list(_figures(forecast, fit, earlier)))
        yield ""
        yield from _lap_chart(forecast, fit)
    yield from _cost_table("Costliest tools", forecast.costliest_tools)
    for costliest in forecast.costliest_tools[:1]:
        yield faint(f"  To see a test's slowest lines: {explain(costliest.name)}")
    if any(family.tools > 1 for family in forecast.costliest_families):
        yield from _cost_table("Costliest families", forecast.costliest_families)


def _sentences(paragraph: str) -> Iterator[str]:
    """A sentence to a line, so that each can be found with grep."""
    return iter(re.split(r"(?<=\.) (?=[A-Z])", paragraph))


def days_words(days: DaysPerLap | EarlierForecast) -> str:
    figures = zip(("P10", "P50", "P90"), (days.p10, days.p50, days.p90), strict=True)
    return "  ".join(f"{name} {'never' if n is None else f'{n:.1f}'}" for name, n in figures)


def earlier_words(earlier: EarlierForecast) -> str:
    outcome = "that lap took" if earlier.is_closed else "that lap is still open after"
    return f"{days_words(earlier)} on {date(earlier.made)}; {outcome} {earlier.days:.1f} days"


def _figures(
    forecast: Forecast, fit: Capacity, earlier: EarlierForecast | None
) -> Iterator[tuple[str, str]]:
    costs = _sparkline([cost for _, cost in forecast.cost_history])
    trend = "" if forecast.cost_trend is None else f"  {forecast.cost_trend:+.2g} s a day"
    measured = forecast.capacity
    assert measured is not None
    yield "Seconds per tool", f"{seconds_words(measured.seconds_per_tool)}{trend}  {costs}"
    yield "A lap", f"{span_and_seconds(measured.lap_seconds)} of work"
    if span(fit.lap_seconds) != span(measured.lap_seconds):
        each = seconds_words(fit.seconds_per_tool)
        yield "The next lap", f"{span_and_seconds(fit.lap_seconds)} of work, at {each} a tool"
    laps = f"a lap takes {counted(fit.windows_per_lap, 'window')}" if fit.windows_per_lap else ""
    yield "A window", f"holds {counted(fit.tools_per_window, 'tool')}; {laps or 'no lap closes'}"
    days = forecast.days_per_lap
    caveat = f"  (provisional: under {PROVISIONAL_DAYS} days of history)" * days.provisional
    yield "Days per lap", days_words(days) + caveat if days.p10 else days.reason or ""
    if earlier:
        yield "Earlier forecast", earlier_words(earlier)
    if len(forecast.delivered) > 1:
        most = span(max(forecast.delivered))
        yield "Work delivered", f"{_sparkline(forecast.delivered)}  (by period, up to {most})"
    if forecast.growth is not None:
        yield "Corpus growth", f"{forecast.growth:+.1f} tools a day"
    for what, wall in (
        ("window", forecast.outgrows_window_at),
        ("cadence", forecast.outgrows_cadence_at),
    ):
        if wall is not None:
            yield f"Outgrows the {what}", f"on {date(wall)}, if these trends hold"


def _lap_chart(forecast: Forecast, fit: Capacity) -> Iterator[str]:
    assert forecast.next_against_budget is not None
    rooms = (
        ("window", fit.window, fit.lap_fits_window),
        ("budget", forecast.budget, forecast.next_against_budget.lap_fits_window),
        ("cadence", fit.cadence, fit.work_fits_cadence),
    )
    longest = max(fit.lap_wall_seconds, *(seconds for _, seconds, _ in rooms))
    rows = [("lap", _bar(fit.lap_wall_seconds / longest), span(fit.lap_wall_seconds), "")]
    rows += [
        (name, _bar(seconds / longest), span(seconds), "a lap fits" if fits else "too short")
        for name, seconds, fits in rooms
    ]
    return columns(rows)


def _cost_table(title: str, shares: Sequence[CostShare]) -> Iterator[str]:
    top = max((each.share for each in shares), default=0) or 1.0
    rows = [
        (plain(s.name), span(s.seconds), f"{s.share:4.0%}", _bar(s.share / top)) for s in shares
    ]
    return section(title, rows, len(rows))


def _bar(share: float) -> str:
    return "█" * round(share * _BAR_WIDTH) or "▏"


def _sparkline(values: Sequence[float]) -> str:
    if len(values) < 2 or not (top := max(values)):
        return ""
    steps = len(_LEVELS) - 1
    return "".join(_LEVELS[math.ceil(steps * (value / top))] for value in values)


def forecast_document(
    forecast: Forecast, earlier: EarlierForecast | None, explain: Explainer
) -> Document:
    fit, against_budget = forecast.capacity, forecast.against_budget
    return {
        "tools": forecast.tools,
        "measured": forecast.measured,
        "budget": forecast.budget,
        "window": forecast.window,
        "cadence": forecast.cadence,
        "jobs": forecast.jobs,
        **{key: getattr(fit, key, None) for key in ("seconds_per_tool", "lap_seconds")},
        **{key: getattr(fit, key, None) for key in ("tools_per_window", "windows_per_lap")},
        **{key: getattr(fit, key, None) for key in ("work_fits_cadence", "lap_fits_window")},
        "lap_fits_budget": against_budget.lap_fits_window if against_budget else None,
        "days_per_lap": asdict(forecast.days_per_lap),
        "reason": forecast.reason or forecast.days_per_lap.reason,
        "seconds_per_tool_trend": forecast.cost_trend,
        "tools_per_day": forecast.growth,
        "outgrows_window": time_of(forecast.outgrows_window_at),
        "outgrows_cadence": time_of(forecast.outgrows_cadence_at),
        "least_change": forecast.change._asdict() if forecast.change else None,
        **_explanation_document(forecast),
        "advice": advice(forecast, explain),
        "costliest_tools": [
            each._asdict() | {"explain": explain(each.name)} for each in forecast.costliest_tools
        ],
        "costliest_families": [each._asdict() for each in forecast.costliest_families],
        "earlier_forecast": earlier and earlier._asdict() | {"made": timestamp(earlier.made)},
    }


def _explanation_document(forecast: Forecast) -> Document:
    """The sentences, and each figure in them that the other keys lack."""
    fit, recent, delivery = forecast.capacity, forecast.recent, forecast.delivery
    coming, with_budget = forecast.next_lap, forecast.next_against_budget
    expected, step, change = forecast.expected, forecast.expected.step, forecast.change_with_budget
    return {
        "explanation": explanation(forecast),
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
            "budget": recent.budget,
        },
        "delivered": delivery and delivery._asdict() | {"per_period": delivery.per_period},
        "with_whole_budget": with_budget
        and {
            "windows_per_lap": with_budget.windows_per_lap,
            "least_change": change and change._asdict(),
        },
    }

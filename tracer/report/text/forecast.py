"""`forecast` as text."""

import math
import re
from collections.abc import Iterator, Sequence

from scheduler.capacity import Capacity
from scheduler.forecast import PROVISIONAL_DAYS, CostShare, DaysPerLap, Forecast
from tracer.report.terminal import columns, faint, heading, section
from tracer.report.text.sweeps import quarantine_lines
from tracer.text import counted, date, plain, span
from tracer.views.forecast import EarlierForecast, ForecastView
from tracer.views.forecast_words import seconds_words, span_and_seconds

_LEVELS = "▁▂▃▄▅▆▇█"
_BAR_WIDTH = 30


def forecast_lines(view: ForecastView) -> Iterator[str]:
    forecast = view.figures
    yield heading(
        f"{counted(forecast.tools, 'tool')} ({forecast.measured:,} measured), "
        f"{counted(forecast.jobs, 'job')}, a pass every {span(forecast.cadence)}"
    )
    for paragraph in (*view.explanation, view.advice):
        yield ""
        yield from _sentences(paragraph)
    if fit := forecast.next_lap:
        yield ""
        yield from columns(list(_figures(forecast, fit, view.earlier_forecast)))
        yield ""
        yield from _lap_chart(forecast, fit)
    yield from _cost_table("Costliest tools", forecast.costliest_tools)
    for costliest in view.costliest_tools[:1]:
        yield faint(f"  To see a test's slowest lines: {costliest.explain}")
    if any(family.tools > 1 for family in forecast.costliest_families):
        yield from _cost_table("Costliest families", forecast.costliest_families)
    yield from quarantine_lines(view.quarantined)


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

"""The forecast and the plan as text, with their charts."""

import math
from collections.abc import Iterator, Sequence

from scheduler.capacity import Capacity
from scheduler.costliest import Spender
from scheduler.forecast import PROVISIONAL_DAYS, DaysPerLap, Forecast
from tracer.report.outlook import Hindsight, Plan
from tracer.report.terminal import columns, faint, heading
from tracer.report.words import quarantine_lines
from tracer.text import counted, date, plain, span, timestamp

_LEVELS = "▁▂▃▄▅▆▇█"
_BAR_WIDTH = 30


def forecast_lines(forecast: Forecast, earlier: Hindsight | None) -> Iterator[str]:
    yield heading(
        f"{counted(forecast.tools, 'tool')} ({forecast.measured:,} measured), "
        f"{counted(forecast.jobs, 'job')}, a pass every {span(forecast.cadence)}"
    )
    if fit := forecast.capacity:
        yield from columns(list(_figures(forecast, fit, earlier)))
        yield ""
        yield from _lap_chart(forecast, fit)
    yield from _spenders("Costliest tools", forecast.costliest_tools)
    if any(family.tools > 1 for family in forecast.costliest_families):
        yield from _spenders("Costliest families", forecast.costliest_families)
    yield ""
    yield advice(forecast)


def advice(forecast: Forecast) -> str:
    fit, change = forecast.capacity, forecast.change
    if fit is None:
        hint = "Run a sweep, or try `meshtrace forecast --seconds-per-tool S`."
        return f"The cost of a lap is {forecast.reason}. {hint}"
    if change is None:
        return "A lap fits in one pass, and the pass in the cadence. Nothing needs to change."
    ways = [
        f"let a pass run for {span(change.window)} ({change.window:,.0f} s)"
        if change.window
        else "",
        f"use --jobs {change.jobs}" if change.jobs else "",
        f"bring tests down to {span(change.seconds_per_tool)} each"
        if change.seconds_per_tool
        else "",
    ]
    least, *others = [way for way in ways if way] or ["give passes a window above 0"]
    lap = span(fit.lap_wall_seconds)
    if change.no_budget_can:
        problem = f"A lap needs {lap}, more than the cadence: no budget can close the pass."
    elif fit.window < forecast.budget and fit.lap_wall_seconds <= forecast.budget:
        problem = f"A lap needs {lap}. The budget allows it, but the window is {span(fit.window)}."
    else:
        problem = f"A lap needs {lap}, more than the window of {span(fit.window)}."
    rest = f" Also enough: {'; or '.join(others)}." if others else ""
    return f"{problem} The least change: {least}.{rest}"


def days_words(days: DaysPerLap | Hindsight) -> str:
    figures = zip(("P10", "P50", "P90"), (days.p10, days.p50, days.p90), strict=True)
    return "  ".join(f"{name} {'never' if n is None else f'{n:.1f}'}" for name, n in figures)


def hindsight_words(earlier: Hindsight) -> str:
    outcome = "that lap took" if earlier.is_closed else "that lap is still open after"
    return f"{days_words(earlier)} on {date(earlier.made)}; {outcome} {earlier.days:.1f} days"


def _figures(
    forecast: Forecast, fit: Capacity, earlier: Hindsight | None
) -> Iterator[tuple[str, str]]:
    costs = _sparkline([cost for _, cost in forecast.cost_history])
    trend = "" if forecast.cost_trend is None else f"  {forecast.cost_trend:+.2g} s a day"
    yield "Seconds per tool", f"{round(fit.seconds_per_tool, 3):g}{trend}  {costs}"
    yield "A lap", f"{fit.lap_seconds:,.1f} s of work ({span(fit.lap_seconds)})"
    laps = f"a lap takes {counted(fit.windows_per_lap, 'window')}" if fit.windows_per_lap else ""
    yield "A window", f"holds {counted(fit.tools_per_window, 'tool')}; {laps or 'no lap closes'}"
    days = forecast.days_per_lap
    caveat = f"  (provisional: under {PROVISIONAL_DAYS} days of history)" * days.provisional
    yield "Days per lap", days_words(days) + caveat if days.p10 else days.reason or ""
    if earlier:
        yield "Earlier forecast", hindsight_words(earlier)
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
    assert forecast.against_budget is not None
    rooms = (
        ("window", fit.window, fit.lap_fits_window),
        ("budget", forecast.budget, forecast.against_budget.lap_fits_window),
        ("cadence", fit.cadence, fit.work_fits_cadence),
    )
    longest = max(fit.lap_wall_seconds, *(seconds for _, seconds, _ in rooms))
    rows = [("lap", _bar(fit.lap_wall_seconds / longest), span(fit.lap_wall_seconds), "")]
    rows += [
        (name, _bar(seconds / longest), span(seconds), "a lap fits" if fits else "too short")
        for name, seconds, fits in rooms
    ]
    return columns(rows)


def _spenders(title: str, spenders: Sequence[Spender]) -> Iterator[str]:
    if spenders:
        yield ""
        yield heading(title)
        top = spenders[0].share or 1.0
        yield from columns(
            [
                (plain(s.name), span(s.seconds), f"{s.share:4.0%}", _bar(s.share / top))
                for s in spenders
            ]
        )


def _bar(share: float) -> str:
    return "█" * round(share * _BAR_WIDTH) or "▏"


def _sparkline(values: Sequence[float]) -> str:
    if len(values) < 2 or not (top := max(values)):
        return ""
    steps = len(_LEVELS) - 1
    return "".join(_LEVELS[math.ceil(steps * (value / top))] for value in values)


def plan_lines(plan: Plan, quarantined: list[bytes]) -> Iterator[str]:
    yield heading(
        f"The corpus is covered in {counted(len(plan.windows), 'window')} of {span(plan.window)}, "
        f"with {counted(plan.jobs, 'job')}"
        if plan.windows
        else "No tool would run: the window is 0, or no tool is free to run"
    )
    rows = [
        (timestamp(w.wall), plain(w.first), plain(w.last), f"{len(w.names):,}", f"{w.seconds:,.1f}")
        for w in plan.windows
    ]
    if rows:
        yield from columns([("expected", "from", "to", "tools", "seconds"), *rows])
    if guessed := sum(window.unmeasured for window in plan.windows):
        yield faint(f"The cost of {counted(guessed, 'unmeasured tool')} is a guess.")
    yield from quarantine_lines(quarantined)

"""The forecast in sentences: how long a lap takes, why, and what to change."""

from collections.abc import Iterator

from scheduler.advice import Change, EarlyEnding
from scheduler.forecast import DaysPerLap, Forecast, WhatIf
from scheduler.passes import PASSES_ALIKE, PassSample, RecentPasses
from scheduler.state import DAY
from tracer.text import counted, date, plain, span
from tracer.views.activity import ENDING_WORDS, SUSPECTS
from tracer.views.commands import Step
from tracer.views.concerns import passes_stopped
from tracer.views.config_edits import config_path, skip_line
from tracer.views.overview import Overview

_WORTH_SAYING = 0.05  # of a lap's work
_TOO_RARE = 1.5  # times the cadence
_NAMES = 5
_UNITS = {3600: "h", 60: "m", 1: "s"}


def lap_time(days: DaysPerLap) -> str:
    """The one figure for the length of a lap, or why there is none."""
    return span(days.p50 * DAY) if days.p50 else days.reason or ""


def explanation(forecast: Forecast) -> list[str]:
    """The length of a lap, and then the work and the time that it follows from."""
    parts = _supposed(forecast.what_if), _lap(forecast), _work(forecast), _time(forecast)
    return [text for part in parts if (text := " ".join(part))] if forecast.capacity else []


def _listed(items: list[str]) -> str:
    *others, last = items
    return f"{', '.join(others)} and {last}" if others else last


def _supposed(what_if: WhatIf) -> Iterator[str]:
    window, jobs, tools, cost, cadence = what_if
    figures = [
        window is not None and f"a window of {span(window)}",
        jobs and counted(jobs, "job"),
        tools and counted(tools, "tool"),
        cost is not None and f"{span(cost)} a tool",
        cadence and f"a pass every {span(cadence)}",
    ]
    if given := [figure for figure in figures if isinstance(figure, str)]:
        yield f"Suppose {_listed(given)}."


def _lap(forecast: Forecast) -> Iterator[str]:
    days = forecast.days_per_lap
    if not days.p10 or not days.p50:
        yield f"The length of a lap is {lap_time(days)}."
        return
    yield f"A lap takes {lap_time(days)}."
    if not days.p90:
        yield "Passes do so little that it may never close."
    elif (low := span(days.p10 * DAY)) != (high := span(days.p90 * DAY)):
        yield f"Eight in ten take {low} to {high}."
    if days.provisional:
        yield "That rests on only a few passes."


def _work(forecast: Forecast) -> Iterator[str]:
    assert forecast.next_lap
    lap, unfinished = forecast.next_lap, forecast.unfinished
    shared = f", or {span(lap.lap_wall_seconds)} with {lap.jobs} jobs" if lap.jobs > 1 else ""
    yield f"Its work is {span(lap.lap_seconds)} for {counted(lap.tools, 'tool')}{shared}."
    if forecast.what_if.seconds_per_tool is not None:
        return
    if unfinished and unfinished[0].seconds > _WORTH_SAYING * lap.lap_seconds:
        name, seconds = plain(unfinished[0].name), span(unfinished[0].seconds)
        yield f"That counts {seconds} for {name}, which a pass left unfinished."
    if (step := forecast.expected.step) and abs(forecast.expected.speed_change) > _WORTH_SAYING:
        yield f"Since {date(step.wall)}, tests take {step.factor:.2g} times as long as before."


def _time(forecast: Forecast) -> Iterator[str]:
    recent, delivery, window = forecast.recent, forecast.delivery, span(forecast.window)
    if recent is None or delivery is None:
        yield f"A pass gets {window}."
        return
    yield f"A pass starts every {span(forecast.spacing)}, and gets {window}."
    if forecast.is_cut_short:
        yield f"The budget is {span(forecast.budget)}, but {_early_endings(recent)}."
    if missed := delivery.periods - delivery.with_pass:
        yield f"Of the last {delivery.periods} that were due, {missed} did not start."


def _early_endings(recent: RecentPasses) -> str:
    count = recent.endings[recent.early_ending]
    passes = f"{recent.passes} passes" if recent.passes > 1 else "pass"
    some = f"{count} of " if count < recent.passes else ""
    return f"{some}the last {passes} {ENDING_WORDS[recent.early_ending][count > 1]}"


def steps(forecast: Forecast, overview: Overview) -> list[Step]:
    """What to do, in order. Together the steps are enough for a lap to fit in one pass."""
    advice, recent = forecast.advice, forecast.recent
    found = [
        Step(f"{each.headline.capitalize()}. {each.step.text}", each.step.command)
        for each in passes_stopped(overview)
    ]
    if advice.slow:
        found += _slow_tests(forecast, overview)
    if recent and advice.stop:
        found.append(_stop_the_cause(advice.stop, recent.last))
    if advice.change:
        found.append(_new_schedule(forecast, advice.change, is_first=not found))
    if _are_too_rare(forecast):
        text = f"Passes are due every {span(forecast.cadence)}, and come less often."
        found.append(Step(f"{text} Check their timer, or set `cadence` in the config."))
    if not forecast.capacity:
        text = f"The cost of a lap is {forecast.reason}. Run a pass:"
        found.append(Step(text, overview.commands.as_root("sweep")))
    return found or [_all_is_well(forecast)]


def _slow_tests(forecast: Forecast, overview: Overview) -> Iterator[Step]:
    advice, rows = forecast.advice, {row.name: row for row in overview.tools}
    slow = [rows[each.name] for each in advice.slow]
    names = [plain(row.name) for row in slow[:_NAMES]]
    names += [f"{len(slow) - _NAMES} more"] if slow[_NAMES:] else []
    take, time, them = ("take", "time", "them") if slow[1:] else ("takes", "times", "it")
    hang = f"{time} out, and " if all(row.record.timed_out for row in slow) else ""
    share = min(0.99, sum(each.share for each in advice.slow))
    yield overview.commands.explain(
        slow[0].name,
        slow[0].status.run,
        f"{_listed(names)} {hang}{take} {share:.0%} of a lap. "
        f"Without {them}, a lap needs {span(advice.needs)}. Fix {them}:",
    )
    text = f"Or skip {them}, at the top of {config_path(overview.options)}:"
    yield Step(text, skip_line(overview.options, [row.name for row in slow]))
    if not advice.change and (kept := advice.change_if_kept) and any(kept):
        yield Step(f"To keep {them} instead, passes need `{_flags(kept)}`.")


def _stop_the_cause(stop: EarlyEnding, last: PassSample) -> Step:
    text = f"Find what ends passes after {span(stop.seconds)}, and stop it."
    text += f" Look for {SUSPECTS[stop.ending]}."
    if not last.ending.is_early and last.seconds > stop.seconds:
        text += f" If it is gone, this follows after {PASSES_ALIKE} whole passes."
    return Step(text)


def _new_schedule(forecast: Forecast, change: Change, is_first: bool) -> Step:
    needs, cadence = span(forecast.advice.needs), span(forecast.cadence)
    text = f"A lap {'' if is_first else 'still '}needs up to {needs}"
    if forecast.advice.needs > forecast.cadence:
        text += f", more than the cadence of {cadence}: no budget can close the pass"
    if not any(change):
        return Step(f"{text}. Make the slowest tests faster, or raise `cadence` in the config.")
    return Step(f"{text}. Give passes this, as a flag or in the config:", _flags(change))


def _flags(change: Change) -> str:
    flags = [f"--jobs {change.jobs}"] if change.jobs else []
    if window := change.window:
        size = next(size for size in _UNITS if not window % size)
        flags.append(f"--budget {window // size}{_UNITS[size]}")
    return " ".join(flags)


def _are_too_rare(forecast: Forecast) -> bool:
    # A pass that outlasts the cadence holds the lock, and is itself why the next one is missed.
    if not (delivery := forecast.delivery) or delivery.lasted > forecast.cadence * delivery.passes:
        return False
    return forecast.spacing * delivery.periods / delivery.with_pass > _TOO_RARE * forecast.cadence


def _all_is_well(forecast: Forecast) -> Step:
    text = "A lap fits in one pass."
    if forecast.what_if != WhatIf():
        return Step(f"With that, {text.lower()}")
    if walls := list(filter(None, [forecast.outgrows_window_at, forecast.outgrows_cadence_at])):
        text += f" If the trends hold, it does so until {date(min(walls))}."
    return Step(f"{text} Nothing needs to change.")

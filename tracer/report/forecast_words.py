"""The forecast in sentences: the work, the time that passes get, the result, and what to change.

Each figure follows from the ones before it, so a reader can check the arithmetic.
"""

from collections.abc import Iterator

from scheduler.capacity import DAY, Capacity, PassEnding, RecentPasses, Remedy
from scheduler.forecast import Delivery, Forecast, WhatIf
from tracer.text import command_line, counted, date, plain, span

# For one pass, and for several.
ENDING_WORDS = {
    PassEnding.FINISHED: ("ran to the end", "ran to the end"),
    PassEnding.BUDGET: ("used up its budget", "used up their budget"),
    PassEnding.SIGNAL: ("was ended by a signal", "were ended by a signal"),
    PassEnding.ERROR: ("stopped on an error", "stopped on an error"),
    PassEnding.KILLED: ("was killed", "were killed"),
}
# What to find out, and where to look.
_CAUSES = {
    PassEnding.SIGNAL: (
        "what sends passes a signal",
        "a `timeout` around the command, a time limit in its unit, or a shutdown",
    ),
    PassEnding.ERROR: ("which error stops passes", "it in the pass's log"),
    PassEnding.KILLED: (
        "what kills passes",
        "a `timeout` around the command, a watchdog, the OOM killer or a loss of power",
    ),
}
_WORTH_SAYING = 0.005  # of a lap's work
_TOO_OFTEN = 0.25  # of passes that end early, or of periods without one


def explain_tool(tool: bytes) -> str:
    return command_line([b"sudo", b"meshtrace", b"explain", *[b"--"] * tool.startswith(b"-"), tool])


def explanation(forecast: Forecast) -> list[str]:
    """Up to three short paragraphs, which lead to the advice."""
    if (fit := forecast.capacity) is None:
        return []
    parts = _work(forecast, fit), _time(forecast), _arithmetic(forecast)
    return [text for part in parts if (text := " ".join(part))]


def _work(forecast: Forecast, fit: Capacity) -> Iterator[str]:
    lap, expected = fit.lap_seconds, forecast.expected
    is_floor = forecast.unfinished and forecast.what_if.seconds_per_tool is None
    shared = f", or {span(fit.lap_wall_seconds)} with {fit.jobs} jobs" if fit.jobs > 1 else ""
    yield (
        f"A lap is {counted(fit.tools, 'tool')} at {seconds_words(fit.seconds_per_tool)} each: "
        f"{'at least ' if is_floor else ''}{span(lap)} of work{shared}."
    )
    if is_floor:
        name, seconds = plain(forecast.unfinished[0].name), span(forecast.unfinished[0].seconds)
        yield f"That counts {seconds} for {name}, which a pass left unfinished."
    if (step := expected.step) and abs(expected.speed_change) >= _WORTH_SAYING:
        yield f"Since {date(step.wall)}, tests take {step.factor:.2g} times as long as before."
    changes = [
        f"{span(abs(share) * lap)} {'more' if share > 0 else 'less'} {why}"
        for share, why in (
            (expected.speed_change, "at the speed that tests now run"),
            (expected.limit_change, "for new limits on tests that timed out"),
        )
        if abs(share) >= _WORTH_SAYING
    ]
    if changes:
        yield f"The next lap should be {span(lap * expected.factor)}: {', and '.join(changes)}."


def seconds_words(seconds: float) -> str:
    return f"{seconds:,.1f} s" if seconds >= 10 else f"{seconds:.3g} s"


def _time(forecast: Forecast) -> Iterator[str]:
    budget, recent = span(forecast.budget), forecast.recent
    if recent is None:
        yield f"The budget is {budget}, and no pass has run yet."
    else:
        link = "but" if forecast.is_cut_short else "and"
        yield f"The budget is {budget}, {link} {_endings(recent)}."
        if recent.stopped_after is not None:
            after, lost = span(recent.stopped_after), span(recent.lost_seconds)
            is_one = recent.early == 1
            subject = "The pass that ended early" if is_one else "Passes that ended early typically"
            loss = f", and lost {lost}{'' if is_one else ' each'} in tests that were still running"
            yield f"{subject} lasted {after}{loss if recent.lost_seconds else ''}."
    if forecast.what_if.window is not None:
        yield f"Suppose that a pass gets {span(forecast.window)}."
    elif forecast.window < forecast.budget:
        why = "" if forecast.is_cut_short else ", since recent ones were given less or ended early"
        yield f"So a pass really gets {span(forecast.window)}{why}."


def _endings(recent: RecentPasses) -> str:
    endings = list(recent.endings.items())
    if recent.passes == 1:
        return f"the last pass {ENDING_WORDS[endings[0][0]][0]}"
    if len(endings) == 1:
        return f"the last {recent.passes} passes {ENDING_WORDS[endings[0][0]][1]}"
    *others, last = (f"{count} {ENDING_WORDS[ending][count > 1]}" for ending, count in endings)
    return f"of the last {recent.passes} passes {', '.join(others)} and {last}"


def _period(forecast: Forecast) -> str:
    return "day" if forecast.cadence == DAY else "period"


def _arithmetic(forecast: Forecast) -> Iterator[str]:
    delivery, work, period = forecast.delivery, forecast.expected_seconds, _period(forecast)
    if delivery is None or work is None:
        return
    did = "did" if forecast.what_if == WhatIf() else "would have done"
    length = "" if period == "day" else f" of {span(forecast.cadence)}"
    over = f"In the last {counted(delivery.periods, period)}{length}".replace("last 1 ", "last ")
    if missed := delivery.periods - delivery.with_pass:
        over += f", {missed} of them without a pass"
    if delivery.complete == delivery.periods:
        each = f" each {period}" if delivery.periods > 1 else ""
        yield f"{over}, a single pass {did} a whole lap{each}."
        return
    yield (
        f"{over}, passes {did} {span(delivery.seconds)} of that work: "
        f"{span(delivery.per_period)} a {period}."
    )
    net = delivery.per_period - delivery.growth
    if delivery.growth and delivery.growth >= _WORTH_SAYING * delivery.per_period:
        left = f"which leaves {span(net)}" if net > 0 else "which is more, so no lap closes"
        yield f"New tools add {span(delivery.growth)} a {period}, {left}."
    if net > 0:
        periods = work / net
        days = "" if period == "day" else f", or {periods * forecast.cadence / DAY:,.1f} days"
        floor = f", but never less than one {period}" if periods < 1 else ""
        yield f"So a lap takes {span(work)} ÷ {span(net)} = {periods:,.1f} {period}s{days}{floor}."


def advice(forecast: Forecast) -> str:
    """The one change that would help most."""
    fit, recent = forecast.capacity, forecast.recent
    if fit is None:
        hint = "Run a sweep, or try `meshtrace forecast --seconds-per-tool S`."
        found = f"The cost of a lap is {forecast.reason}. {hint}"
        return f"{_stop_the_cause(recent)} {found}" if recent and recent.early else found
    if forecast.delivery and _missed_passes_cost_most(forecast.delivery, fit):
        delivery = forecast.delivery
        return (
            f"A pass ran on only {delivery.with_pass} of the last {delivery.periods} "
            f"{_period(forecast)}s. The change that would help most: start one every "
            f"{span(fit.cadence)}. Check the timer or cron entry, and that the machine is on then."
        )
    if recent and forecast.is_cut_short:
        return f"{_stop_the_cause(recent)} {_with_whole_budget(forecast)}"
    if forecast.change:
        return _least_change(forecast, fit, forecast.change)
    if recent and forecast.what_if.window is None and _early_endings_matter(recent):
        return f"A lap fits in a pass that is left to run. {_stop_the_cause(recent)}"
    if forecast.unfinished and forecast.what_if.seconds_per_tool is None:
        name = forecast.unfinished[0].name
        return (
            f"A lap may fit in one pass, but {plain(name)} has had no result since a pass ended "
            f"during its test. See why with `{explain_tool(name)}`."
        )
    return "A lap fits in one pass, and the pass in the cadence. Nothing needs to change."


def _early_endings_matter(recent: RecentPasses) -> bool:
    return recent.last.ended_by.is_early or recent.early > _TOO_OFTEN * recent.passes


def _missed_passes_cost_most(delivery: Delivery, fit: Capacity) -> bool:
    share = delivery.with_pass / delivery.periods
    # A pass that outlasts the cadence holds the lock, and is itself why the next one is missed.
    overruns = fit.window > fit.cadence and not fit.work_fits_cadence
    return not overruns and share < 1 - _TOO_OFTEN and share * (fit.windows_per_lap or 1) < 1


def _stop_the_cause(recent: RecentPasses) -> str:
    cause, suspects = _CAUSES[next(ending for ending in recent.endings if ending.is_early)]
    return (
        f"The change that would help most: find {cause} after {span(recent.stopped_after or 0)}, "
        f"and stop it. Look for {suspects}."
    )


def _with_whole_budget(forecast: Forecast) -> str:
    fit, change = forecast.against_budget, forecast.change_with_budget
    assert fit is not None
    passes = counted(fit.windows_per_lap or 0, "pass", "passes")
    gain = f"With the whole budget of {span(forecast.budget)}, a lap takes {passes}"
    return f"{gain}. For one pass to be enough, also {_ways(change)[0]}." if change else f"{gain}."


def _ways(change: Remedy) -> list[str]:
    """In the order to try them: time is free, jobs make tools collide, and speed takes work."""
    ways = [
        change.window and f"let a pass run for {span(change.window)} ({change.window:,.0f} s)",
        change.jobs and f"use --jobs {change.jobs}",
        change.seconds_per_tool and f"bring tests down to {span(change.seconds_per_tool)} each",
    ]
    return [way for way in ways if isinstance(way, str)] or ["give passes a window above 0"]


def _least_change(forecast: Forecast, fit: Capacity, change: Remedy) -> str:
    least, *others = _ways(change)
    lap = span(fit.lap_wall_seconds * max(1.0, forecast.expected.factor))
    if change.window is None:
        problem = f"A lap needs {lap}, more than the cadence: no budget can close the pass."
    elif fit.window < forecast.budget and change.window <= forecast.budget:
        problem = f"A lap needs {lap}. The budget allows it, but the window is {span(fit.window)}."
    else:
        problem = f"A lap needs {lap}, more than the window of {span(fit.window)}."
    rest = f" Also enough: {'; or '.join(others)}." if others else ""
    return f"{problem} The least change: {least}.{rest}"

"""The forecast in sentences: the work, the time that passes get, the result, and what to change.

Each figure follows from the ones before it, so a reader can check the arithmetic.
"""

from collections.abc import Callable, Iterator

from scheduler.capacity import Capacity, Remedy
from scheduler.forecast import DaysPerLap, Delivery, Forecast, WhatIf
from scheduler.passes import PASSES_ALIKE, PassEnding, RecentPasses
from scheduler.state import DAY
from tracer.text import counted, date, plain, span
from tracer.views.activity import ENDING_WORDS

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
_LARGE_REST = 0.1  # of the time that passes ran
_PERIODS_MISSED = 2  # in a row, to say that passes have stopped
_TOO_OFTEN = 0.25  # of passes that end early, or of periods without one


# Gives a tool's `explain` command.
Explainer = Callable[[bytes], str]


def explanation(forecast: Forecast) -> list[str]:
    """A few short paragraphs, which lead to the advice."""
    if (fit := forecast.capacity) is None:
        return []
    parts = (
        _supposed(forecast.what_if),
        _work(forecast, fit),
        _time(forecast),
        _arithmetic(forecast),
    )
    return [text for part in parts if (text := " ".join(part))]


def _supposed(what_if: WhatIf) -> Iterator[str]:
    window, jobs, tools, cost, cadence = what_if
    figures = [
        window is not None and f"a window of {span(window)}",
        jobs and counted(jobs, "job"),
        tools and counted(tools, "tool"),
        cost is not None and f"{seconds_words(cost)} a tool",
        cadence and f"a pass every {span(cadence)}",
    ]
    if given := [figure for figure in figures if isinstance(figure, str)]:
        yield f"Suppose {_listed(given)}."


def _listed(items: list[str]) -> str:
    *others, last = items
    return f"{', '.join(others)} and {last}" if others else last


def _is_floor(forecast: Forecast) -> bool:
    """Whether a noticeable part of the lap's work is the time of runs that did not finish."""
    if forecast.capacity is None or forecast.what_if.seconds_per_tool is not None:
        return False
    unfinished = sum(each.seconds for each in forecast.unfinished)
    return unfinished > _WORTH_SAYING * forecast.capacity.lap_seconds


def _work(forecast: Forecast, fit: Capacity) -> Iterator[str]:
    lap, expected = fit.lap_seconds, forecast.expected
    is_floor = _is_floor(forecast)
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


def span_and_seconds(seconds: float) -> str:
    words = span(seconds)
    return words if words.endswith((" s", " ms")) else f"{words} ({seconds:,.0f} s)"


def _time(forecast: Forecast) -> Iterator[str]:
    budget, recent = span(forecast.budget), forecast.recent
    if recent is None:
        yield f"The budget is {budget}, and no pass has run yet."
    else:
        link = "but" if forecast.is_cut_short else "and"
        yield f"The budget is {budget}, {link} {_endings(recent)}."
        if recent.budget < forecast.budget:
            yield f"Recent passes were started with a budget of only {span(recent.budget)}."
        if recent.stopped_after is not None:
            after, lost = span(recent.stopped_after), span(recent.lost_seconds)
            is_one = recent.early == 1
            subject = "The pass that ended early" if is_one else "Passes that ended early typically"
            loss = f", and lost {lost}{'' if is_one else ' each'} in tests that were still running"
            is_loss = recent.lost_seconds > _WORTH_SAYING * recent.stopped_after
            yield f"{subject} lasted {after}{loss if is_loss else ''}."
    if forecast.what_if.window is None and forecast.window < forecast.budget:
        yield f"So a pass really gets {span(forecast.window)}."


def _endings(recent: RecentPasses) -> str:
    endings = list(recent.endings.items())
    if recent.passes == 1:
        return f"the last pass {ENDING_WORDS[endings[0][0]][0]}"
    if len(endings) == 1:
        return f"the last {recent.passes} passes {ENDING_WORDS[endings[0][0]][1]}"
    counts = [f"{count} {ENDING_WORDS[ending][count > 1]}" for ending, count in endings]
    return f"of the last {recent.passes} passes {_listed(counts)}"


def _period(forecast: Forecast) -> str:
    return "day" if forecast.cadence == DAY else "period"


def _arithmetic(forecast: Forecast) -> Iterator[str]:
    delivery, period = forecast.delivery, _period(forecast)
    if delivery is None or forecast.next_lap is None:
        return
    yield from _work_done(forecast, delivery)
    if delivery.complete == delivery.periods:
        return
    if delivery.complete == delivery.with_pass:
        yield _average(
            forecast,
            f"{delivery.periods} ÷ {delivery.complete}",
            delivery.periods / delivery.complete,
        )
        yield from _spread(forecast.days_per_lap, delivery)
        return
    work, net = forecast.next_lap.lap_seconds, delivery.per_period - delivery.growth
    if delivery.growth and delivery.growth >= _WORTH_SAYING * delivery.per_period:
        left = f"which leaves {span(net)}" if net > 0 else "which is more, so no lap closes"
        yield (
            f"Of {delivery.new_tools:,.1f} new tools a {period}, {delivery.walked_share:.0%} "
            f"join the lap under way and add {span(delivery.growth)}, {left}."
        )
    if net <= 0:
        return
    if (periods := work / net) < 1:
        yield f"That is enough for a lap each {period}."
    else:
        yield _average(forecast, f"{span(work)} ÷ {span(net)}", periods)
    yield from _spread(forecast.days_per_lap, delivery)


def _average(forecast: Forecast, quotient: str, periods: float) -> str:
    period = _period(forecast)
    days = "" if period == "day" else f", or {periods * forecast.cadence / DAY:,.1f} days,"
    return f"So a lap takes {quotient} = {periods:,.1f} {period}s{days} on average."


def _work_done(forecast: Forecast, delivery: Delivery) -> Iterator[str]:
    period, did = _period(forecast), "would have done" if forecast.is_what_if else "did"
    length = "" if period == "day" else f" of {span(forecast.cadence)}"
    over = f"In the last {counted(delivery.periods, period)}{length}".replace("last 1 ", "last ")
    if missed := delivery.periods - delivery.with_pass:
        over += f", {missed} of them without a pass"
    if delivery.complete == delivery.periods:
        each = f" each {period}" if delivery.periods > 1 else ""
        yield f"{over}, a single pass {did} a whole lap{each}."
        return
    rate = f"{span(delivery.per_period)} a {period}"
    if delivery.complete:
        has_rest = delivery.complete < delivery.with_pass
        rest = f" and {span(delivery.partial)} of other work: {rate}" if has_rest else ""
        yield f"{over}, passes {did} {counted(delivery.complete, 'whole lap')}{rest}."
        return
    passes = counted(delivery.passes, "pass", "passes")
    done = f"{did} {span(delivery.seconds)} of that work: {rate}."
    if forecast.is_what_if:
        yield f"{over}, {passes} {done}"
        return
    jobs = forecast.recent.last.jobs if forecast.recent else 1
    shared = f" with {jobs} jobs" if jobs > 1 else ""
    yield f"{over}, {passes} ran for {span(delivery.lasted)}{shared} and {done}"
    if delivery.seconds < (1 - _LARGE_REST) * delivery.lasted * jobs:
        idle = "idle jobs, " if jobs > 1 else ""
        yield (
            f"The rest of their time went to starting up, {idle}tests run out of turn "
            "or tests left unfinished."
        )


def _spread(days: DaysPerLap, delivery: Delivery) -> Iterator[str]:
    if days.p10 and days.p50 and days.p90 and round(days.p10, 1) < round(days.p90, 1):
        if delivery.outages == 1:
            yield "The one long outage may not recur, so it counts half."
        yield (
            f"Passes and tests vary, so expect {days.p50:,.1f} days, "
            f"and {days.p10:,.1f} to {days.p90:,.1f} in 8 laps of 10."
        )


def advice(forecast: Forecast, explain: Explainer) -> str:
    """The one change that would help most."""
    fit, recent, delivery = forecast.next_lap, forecast.recent, forecast.delivery
    if fit is None:
        hint = "Run a sweep, or try `meshtrace forecast --seconds-per-tool S`."
        found = f"The cost of a lap is {forecast.reason}. {hint}"
        return f"{_stop_the_cause(recent)} {found}" if recent and recent.early else found
    if delivery and (missed := _missed_passes(delivery, fit, _period(forecast))):
        return (
            f"{missed} The change that would help most: start one every {span(fit.cadence)}. "
            "Check the timer or cron entry, and that the machine is on then. "
            "If passes are meant to be rarer, set `cadence` in the config."
        )
    is_doubtful = forecast.unfinished and forecast.what_if.seconds_per_tool is None
    if forecast.is_what_if and not forecast.change and not is_doubtful:
        return "With that, a lap fits in one pass, and the pass in the cadence."
    if recent and forecast.is_cut_short:
        return f"{_stop_the_cause(recent)} {_with_whole_budget(forecast)}{_if_stopped(recent)}"
    if forecast.change:
        return _least_change(forecast, fit, forecast.change)
    if recent and forecast.what_if.window is None and _early_endings_matter(recent):
        return f"A lap fits in a pass that is left to run. {_stop_the_cause(recent)}"
    if is_doubtful:
        name = forecast.unfinished[0].name
        return (
            f"A lap may fit in one pass, but {plain(name)} has had no result since a pass ended "
            f"during its test. See why with `{explain(name)}`."
        )
    return "A lap fits in one pass, and the pass in the cadence. Nothing needs to change."


def _early_endings_matter(recent: RecentPasses) -> bool:
    return recent.last.ending.is_early or recent.early > _TOO_OFTEN * recent.passes


def _missed_passes(delivery: Delivery, fit: Capacity, period: str) -> str | None:
    """A sentence about missed passes, if they cost more than short ones do."""
    # A pass that outlasts the cadence holds the lock, and is itself why the next one is missed.
    if fit.window > fit.cadence and not fit.work_fits_cadence:
        return None
    if delivery.since_pass >= _PERIODS_MISSED:
        return f"The last {delivery.since_pass} {period}s had no pass."
    share = delivery.with_pass / delivery.periods
    if share < 1 - _TOO_OFTEN and share * (fit.windows_per_lap or 1) < 1:
        return f"A pass ran on only {delivery.with_pass} of the last {delivery.periods} {period}s."
    return None


def _if_stopped(recent: RecentPasses) -> str:
    if recent.last.ending.is_early or recent.last.seconds <= (recent.stopped_after or 0):
        return ""
    return (
        f" The last pass did run for {span(recent.last.seconds)}. If the cause is gone, "
        f"the forecast will follow after {PASSES_ALIKE} such passes."
    )


def _stop_the_cause(recent: RecentPasses) -> str:
    cause, suspects = _CAUSES[next(ending for ending in recent.endings if ending.is_early)]
    return (
        f"The change that would help most: find {cause} after {span(recent.stopped_after or 0)}, "
        f"and stop it. Look for {suspects}."
    )


def _with_whole_budget(forecast: Forecast) -> str:
    fit, change = forecast.next_against_budget, forecast.change_with_budget
    assert fit is not None
    passes = counted(fit.windows_per_lap or 0, "pass", "passes")
    gain = f"With the whole budget of {span(forecast.budget)}, a lap takes {passes}"
    if not change:
        return f"{gain}."
    aim = "that pass to fit the cadence" if fit.lap_fits_window else "one pass to be enough"
    return f"{gain}. For {aim}, also {_ways(change)[0]}."


def _ways(change: Remedy) -> list[str]:
    """In the order to try them: time is free, jobs make tools collide, and speed takes work."""
    ways = [
        change.window and f"let a pass run for {span_and_seconds(change.window)}",
        change.jobs and f"use --jobs {change.jobs}",
        change.seconds_per_tool and f"bring tests down to {span(change.seconds_per_tool)} each",
    ]
    return [way for way in ways if isinstance(way, str)] or ["give passes a window above 0"]


def _least_change(forecast: Forecast, fit: Capacity, change: Remedy) -> str:
    least, *others = _ways(change)
    lap = span(fit.lap_wall_seconds)
    if change.window is None:
        problem = f"A lap needs {lap}, more than the cadence: no budget can close the pass."
    elif fit.window < forecast.budget and change.window <= forecast.budget:
        problem = f"A lap needs {lap}. The budget allows it, but the window is {span(fit.window)}."
    else:
        problem = f"A lap needs {lap}, more than the window of {span(fit.window)}."
    rest = f" Also enough: {'; or '.join(others)}." if others else ""
    return f"{problem} The least change: {least}.{rest}"

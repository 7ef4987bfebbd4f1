"""`forecast` as text."""

from collections.abc import Iterator

from tracer.report.terminal import heading, section
from tracer.report.text.sweeps import quarantine_lines, step_lines
from tracer.text import plain, span
from tracer.views.forecast import ForecastView

_TOOLS = 5


def forecast_lines(view: ForecastView) -> Iterator[str]:
    if view.explanation:
        yield from [heading(view.explanation[0]), *view.explanation[1:], ""]
    for step in view.steps:
        yield from step_lines(step)
    rows = [(plain(t.name), span(t.seconds), f"{t.share:4.0%}") for t in view.costliest_tools]
    yield from section("Costliest tools", rows[:_TOOLS], _TOOLS)
    yield from quarantine_lines(view.quarantined)

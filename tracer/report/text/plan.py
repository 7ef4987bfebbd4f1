"""`plan` as text."""

from collections.abc import Iterator

from tracer.report.terminal import columns, faint, heading
from tracer.report.text.sweeps import quarantine_lines
from tracer.text import counted, plain, span, timestamp
from tracer.views.plan import PlanView


def plan_lines(plan: PlanView) -> Iterator[str]:
    yield heading(
        f"Every tool is reached in {counted(len(plan.windows), 'window')} of {span(plan.window)}, "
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
    yield from quarantine_lines(plan.quarantined)

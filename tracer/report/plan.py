"""`plan`: the coming windows, as text and as JSON."""

from collections.abc import Iterator
from typing import NamedTuple

from scheduler.passes import real_window
from scheduler.plan import PlannedWindow, plan
from scheduler.state import PassSettings
from tracer.report.overview import Overview
from tracer.report.sweeps import quarantine_lines
from tracer.report.terminal import Document, columns, faint, heading
from tracer.text import counted, plain, span, timestamp


class Plan(NamedTuple):
    window: float
    jobs: int
    windows: list[PlannedWindow]
    quarantined: list[bytes]


def build_plan(overview: Overview) -> Plan:
    options, cadence = overview.options, overview.options.cadence
    window: float | None = options.window
    if window is None:
        window = real_window(overview.samples, overview.budget)
    jobs = options.flagged.get("jobs") or overview.jobs
    wall = overview.now
    if overview.passes:
        last = overview.passes[-1].sample.started
        wall = last + cadence * (max(0.0, wall - last) // cadence + 1)
    records = {row.name: row.record for row in overview.tools}
    settings = PassSettings(window, jobs, options.max_timeout)
    windows = plan(
        overview.corpus.scripts.values(), overview.ledger, records, settings, wall, cadence
    )
    return Plan(window, jobs, windows, overview.quarantined)


def plan_lines(plan: Plan) -> Iterator[str]:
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


def plan_document(plan: Plan) -> Document:
    return {
        "window": plan.window,
        "jobs": plan.jobs,
        "quarantined": plan.quarantined,
        "windows": [
            {
                "expected": timestamp(window.wall),
                "from": window.first,
                "to": window.last,
                "tools": window.names,
                "seconds": window.seconds,
                "unmeasured": window.unmeasured,
            }
            for window in plan.windows
        ],
    }

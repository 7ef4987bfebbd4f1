"""The plan: which tools the coming passes will reach."""

from msgspec import field

from scheduler.plan import plan
from scheduler.state import PassSettings
from tracer.views.overview import Overview, workload_of
from tracer.views.view import Time, View


class WindowView(View, frozen=True):
    """One coming pass."""

    wall: Time = field(name="expected")
    first: bytes = field(name="from")
    last: bytes = field(name="to")
    names: tuple[bytes, ...] = field(name="tools")
    seconds: float
    unmeasured: int


class PlanView(View, frozen=True):
    window: float
    jobs: int
    quarantined: list[bytes]
    windows: list[WindowView]


def plan_view(overview: Overview) -> PlanView:
    options, load = overview.options, workload_of(overview)
    cadence = options.flagged.get("cadence") or load.spacing
    window = load.window if options.window is None else options.window
    jobs = options.flagged.get("jobs") or load.jobs
    wall = overview.now
    if overview.passes:
        last = overview.passes[-1].started
        wall = last + cadence * (max(0.0, wall - last) // cadence + 1)
    records = {row.name: row.record for row in overview.tools}
    settings = PassSettings(window, jobs, options.max_timeout)
    windows = plan(
        overview.corpus.scripts.values(), overview.ledger, records, settings, wall, cadence
    )
    return PlanView(window, jobs, overview.quarantined, [WindowView.of(each) for each in windows])

"""A finished pass, and the list of what a pass would run."""

from collections.abc import Iterable, Sequence

from msgspec import field

from tracer.config.options import Options
from tracer.corpus.scan import Corpus, refusal_to_run
from tracer.sweep.state import SweepResult
from tracer.views.coverage import DepthView
from tracer.views.findings import FindingView, finding_view
from tracer.views.runs import RunView, run_view
from tracer.views.view import NotInJson, View


class Omitted(View, frozen=True):
    """A file in the tool folder that is never run."""

    tool: bytes
    reason: str


class SweepView(View, frozen=True, kw_only=True):
    """A pass that has closed. The defaults are those of one that found no tool to run."""

    swept: int = 0
    tools: int
    opened_at_name: bytes | None = field(name="from", default=None)
    wrapped: bool = False
    truncated: bool = False
    backend: str | None = None
    elapsed: float = field(name="seconds", default=0.0)
    lost_cursor: bytes | None = None
    quarantined: list[bytes]
    no_test: list[bytes]
    omitted: list[Omitted]
    opened: Sequence[FindingView] = ()
    closed: Sequence[FindingView] = ()
    depths: Sequence[DepthView] = ()  # of the tools whose findings it closed as fixed
    runs: Iterable[RunView] = ()  # can be read once, since a pass's runs are too large to hold
    truncated_by: NotInJson[str | None] = None


class ListedTool(View, frozen=True):
    name: bytes = field(name="tool")
    args: tuple[bytes, ...]
    timeout: float
    exclusive: bool
    quarantined: bool
    refused: str | None


class Listing(View, frozen=True):
    """What a pass would run, and what it would not."""

    tools: list[ListedTool]
    omitted: list[Omitted]


def idle_sweep_view(corpus: Corpus, quarantined: list[bytes]) -> SweepView:
    return SweepView(
        tools=len(corpus.scripts),
        quarantined=quarantined,
        no_test=corpus.untested(),
        omitted=[Omitted(*each) for each in corpus.omitted.items()],
    )


def sweep_view(sweep: SweepResult, options: Options) -> SweepView:
    opened, closed = sweep.finding_changes
    return SweepView.of(
        idle_sweep_view(sweep.corpus, sweep.quarantined),
        sweep,
        sweep.state,
        sweep.now,
        truncated=bool(sweep.truncated_by),
        opened=[finding_view(finding, options) for finding in opened],
        closed=[finding_view(finding, options) for finding in closed],
        depths=[DepthView.of(depth) for depth in sweep.depths],
        runs=(run_view(run, options) for run in sweep.runs()),
    )


def listing_view(corpus: Corpus, options: Options, quarantined: list[bytes]) -> Listing:
    tools = [
        ListedTool.of(
            script,
            quarantined=script.name in quarantined,
            refused=refusal_to_run(options, script.path, *script.wraps),
        )
        for script in corpus.scripts.values()
    ]
    return Listing(tools, [Omitted(*each) for each in corpus.omitted.items()])

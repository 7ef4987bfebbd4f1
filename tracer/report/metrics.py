"""Prometheus metrics. They name tools and files, and never hold log content or argv."""

from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import fmean

from prometheus_client import CollectorRegistry, Gauge, generate_latest

from scheduler.capacity import capacity
from tracer.text import plain
from tracer.views.coverage import Coverage, depth_counts
from tracer.views.overview import Overview, workload_of

_MOST_SERIES = 1000
# Each is a name, its help, and a value or a list of labelled values.
Metrics = Iterator[tuple[str, str, float | Sequence[tuple[dict[str, str], float]]]]


def render_metrics(view: Overview) -> bytes:
    registry = CollectorRegistry()
    # One machine may have a file for each owner, and node_exporter refuses repeated series.
    owner = {"owner": plain(view.options.owner.name)}
    for group in (_findings, _coverage, _capacity, _last_pass, _observer, _liveness):
        for name, meaning, value in group(view):
            series = value if isinstance(value, Sequence) else [({}, value)]
            keys = owner | (series[0][0] if series else {})
            gauge = Gauge(f"meshtrace_{name}", meaning, keys, registry=registry)
            for labels, number in series:
                gauge.labels(**owner, **labels).set(number)
    return generate_latest(registry)


def _findings(view: Overview) -> Metrics:
    found, accepted = view.open_findings, view.findings_in("accepted")
    pairs = dict.fromkeys((plain(f.tool), plain(f.path)) for f in found[:_MOST_SERIES])
    yield "findings_open", "Open findings that the config does not accept.", len(found)
    yield "findings_accepted", "Open findings that the config accepts.", len(accepted)
    series = [({"tool": tool, "path": path}, 1) for tool, path in pairs]
    yield "finding_info", "One series for each of the first 1,000 open findings.", series


def _coverage(view: Overview) -> Metrics:
    verdicts = Counter(str(row.status.verdict or "none") for row in view.tools)
    decided = [at for row in view.tools if (at := row.status.conclusive_at) is not None]
    yield "tools", "Tools in the corpus.", len(view.tools)
    states = [({"coverage": str(state)}, len(names)) for state, names in view.by_coverage.items()]
    yield "tools_by_coverage", "Tools by whether they have a recent verdict, or why not.", states
    unjudged = len(view.by_coverage[Coverage.NEVER_JUDGED])
    yield "tools_never_judged", "Tools that were run, and never had a conclusive verdict.", unjudged
    uncovered = {
        plain(name): str(state)
        for state in Coverage
        if state is not Coverage.COVERED
        for name in view.by_coverage[state][:_MOST_SERIES]
    }
    series = [({"tool": tool, "coverage": state}, 1) for tool, state in uncovered.items()]
    yield "tool_uncovered_info", "One series for each tool that is not covered.", series
    yield "stale_after_seconds", "The age at which a verdict stops counting.", view.stale_after
    yield "tools_swept_in_lap", "Tools with a result in this lap.", view.lap.tools_with_result
    yield "tools_never_swept", "Tools that have never had a result.", len(view.never_swept)
    yield "tools_quarantined", "Tools in quarantine.", len(view.quarantined)
    names = [({"tool": name}, 1) for name in dict.fromkeys(map(plain, view.quarantined))]
    yield "tool_quarantined_info", "One series for each tool in quarantine.", names
    depths = [({"depth": kind}, count) for kind, count in depth_counts(view.tools).items()]
    yield "tools_by_depth", "Tools by whether their test runs any of their real code.", depths
    yield "tools_hollow", "Tools whose test runs none of their real code.", len(view.hollow)
    names = [({"tool": name}, 1) for name in dict.fromkeys(map(plain, view.hollow[:_MOST_SERIES]))]
    yield "tool_hollow_info", "One series for each of the first 1,000 of those.", names
    never = len(view.tools) - len(decided)
    yield "tools_never_conclusive", "Tools that have never been found clean or forging.", never
    counts = [({"verdict": v}, verdicts[v]) for v in ("forgery", "clean", "inconclusive", "none")]
    yield "tools_by_verdict", "Tools by the verdict of their last run.", counts
    if decided:
        oldest = min(decided)
        yield "oldest_verdict_timestamp_seconds", "The oldest conclusive verdict.", oldest
        yield "oldest_verdict_age_seconds", "Its age when this was written.", view.now - oldest
    if view.lap.opened is not None:
        yield "lap_opened_timestamp_seconds", "When this lap opened.", view.lap.opened


def _capacity(view: Overview) -> Metrics:
    load = workload_of(view)
    yield "cadence_seconds", "The time between passes.", view.options.cadence
    yield "window_seconds", "The time that passes really get.", load.window
    if costs := [cost.seconds for cost in load.costs.values() if cost]:
        fit = capacity(len(view.tools), fmean(costs), load.window, view.options.cadence, load.jobs)
        yield "seconds_per_tool", "The mean measured cost of a tool.", fit.seconds_per_tool
        yield "lap_seconds", "The time to sweep every tool once.", fit.lap_wall_seconds


def _last_pass(view: Overview) -> Metrics:
    if not view.passes:
        return
    last = view.passes[-1]
    window = {
        "from": plain(last.first or "head"),
        "wrapped": str(int(last.wrapped)),
        "backend": last.backend,
    }
    yield "last_pass_timestamp_seconds", "When the last pass began.", last.started
    yield "last_pass_duration_seconds", "How long it has lasted.", last.seconds
    yield "last_pass_swept", "Its results, beside its window.", [(window, last.swept)]
    yield "last_pass_closed", "0 while it runs, or if it was killed.", int(last.closed)
    yield "last_pass_events_lost", "Events that its backend lost.", last.stored.events_lost
    yield "last_pass_blind_runs", "Its runs that were blind or lost events.", last.stored.blind_runs


def _observer(view: Overview) -> Metrics:
    if (observer := view.observer) is None:
        return
    is_up = observer.state == "observing"
    yield "observer_up", "1 while the observer runs and sees.", int(is_up)
    yield "observer_expected", "0 if it ended at --for or was uninstalled.", int(observer.expected)
    yield "observer_heartbeat_timestamp_seconds", "When it last reported.", observer.heartbeat
    yield "observer_gap_seconds", "The length of its gaps in the last day.", observer.gap_seconds
    runs = {plain(each.caller): each.count for each in view.unprotected[:_MOST_SERIES]}
    series = [({"caller": caller}, count) for caller, count in runs.items()]
    yield "unprotected_runs", "Dry runs that a caller has started on the real files.", series


def _liveness(view: Overview) -> Metrics:
    states = {plain(file.path): str(file.state) for file in view.files}
    series = [({"path": path, "state": state}, 1) for path, state in states.items()]
    yield "files_forged", "Declared files that only dry runs keep fresh.", len(view.forged_files)
    yield "file_liveness_info", "One series for each file declared with a TTL.", series

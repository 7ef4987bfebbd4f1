"""Prometheus metrics. They name tools and files, and never hold log content or argv."""

from collections import Counter
from collections.abc import Iterable, Iterator
from statistics import fmean

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from scheduler.capacity import capacity
from scheduler.history import real_window
from tracer.report.overview import Overview
from tracer.text import plain

_FINDING_SERIES = 1000
Labelled = Iterable[tuple[dict[str, str], float]]


def render_metrics(overview: Overview) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Metrics(overview))
    return generate_latest(registry)


class _Metrics(Collector):
    def __init__(self, overview: Overview) -> None:
        self._view = overview

    def collect(self) -> Iterator[GaugeMetricFamily]:
        # One box may have a file for each owner, and node_exporter refuses repeated series.
        owner = {"owner": plain(self._view.options.owner.name)}
        for group in (self._findings, self._coverage, self._capacity, self._last_pass):
            for name, meaning, value in group():
                family = GaugeMetricFamily(f"meshtrace_{name}", meaning)
                for labels, number in [({}, value)] if isinstance(value, int | float) else value:
                    family.add_sample(family.name, owner | labels, number)
                yield family

    def _findings(self) -> Iterator[tuple[str, str, float | Labelled]]:
        found = self._view.open_findings
        live = [finding for finding in found if not self._view.accepted(finding)]
        pairs = dict.fromkeys((plain(f.tool), plain(f.path)) for f in live[:_FINDING_SERIES])
        yield "findings_open", "Open findings that the config does not accept.", len(live)
        yield "findings_accepted", "Open findings that the config accepts.", len(found) - len(live)
        yield (
            "finding_info",
            "One series for each of the first 1,000 open findings.",
            [({"tool": tool, "path": path}, 1) for tool, path in pairs],
        )

    def _coverage(self) -> Iterator[tuple[str, str, float | Labelled]]:
        view = self._view
        verdicts = Counter(str(row.standing.verdict or "none") for row in view.tools)
        decided = [at for row in view.tools if (at := row.standing.conclusive_at) is not None]
        yield "tools", "Tools in the corpus.", len(view.tools)
        yield "tools_swept_in_lap", "Tools with a result in this lap.", view.in_lap
        yield "tools_never_swept", "Tools that have never had a result.", len(view.never_swept)
        yield "tools_quarantined", "Tools in quarantine.", len(view.quarantined)
        yield (
            "tool_quarantined_info",
            "One series for each tool in quarantine.",
            [({"tool": name}, 1) for name in dict.fromkeys(map(plain, view.quarantined))],
        )
        yield (
            "tools_never_conclusive",
            "Tools that have never been found clean or forging.",
            len(view.tools) - len(decided),
        )
        yield (
            "tools_by_verdict",
            "Tools by the verdict of their last run.",
            [({"verdict": v}, verdicts[v]) for v in ("forgery", "clean", "inconclusive", "none")],
        )
        if decided:
            oldest = min(decided)
            yield "oldest_verdict_timestamp_seconds", "The oldest conclusive verdict.", oldest
            yield "oldest_verdict_age_seconds", "Its age when this was written.", view.now - oldest
        if view.ledger.lap_opened is not None:
            yield "lap_opened_timestamp_seconds", "When this lap opened.", view.ledger.lap_opened

    def _capacity(self) -> Iterator[tuple[str, str, float | Labelled]]:
        view = self._view
        window = real_window(view.samples, view.budget)
        yield "cadence_seconds", "The time between passes.", view.cadence
        yield "window_seconds", "The time that passes really get.", window
        if costs := [row.record.cost for row in view.tools if row.record.cost is not None]:
            fit = capacity(len(view.tools), fmean(costs), window, view.cadence, view.options.jobs)
            yield "seconds_per_tool", "The mean measured cost of a tool.", fit.seconds_per_tool
            yield "lap_seconds", "The time to sweep every tool once.", fit.lap_wall_seconds

    def _last_pass(self) -> Iterator[tuple[str, str, float | Labelled]]:
        if not self._view.passes:
            return
        last = self._view.passes[-1]
        sample = last.sample
        window = {
            "from": plain(last.first or "head"),
            "wrapped": str(int(sample.wrapped)),
            "backend": last.backend,
        }
        yield "last_pass_timestamp_seconds", "When the last pass began.", sample.started
        yield "last_pass_duration_seconds", "How long it has lasted.", sample.seconds
        yield "last_pass_swept", "Its results, beside its window.", [(window, sample.swept)]
        yield "last_pass_closed", "0 while it runs, or if it was killed.", int(last.closed)
        yield "last_pass_events_lost", "Events that its witnesses lost.", last.events_lost
        yield "last_pass_blind_runs", "Its runs that were blind or lost events.", last.blind_runs

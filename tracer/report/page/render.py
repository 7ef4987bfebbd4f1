"""The page: choose the findings to list, fill the template, and inline its style and script."""

import base64
import hashlib
import re
from collections import Counter
from collections.abc import Callable, Iterable
from importlib.resources import files
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from scheduler.forecast import PROVISIONAL_DAYS
from tracer.findings import Cause, by_cause
from tracer.report import forecast as outlook
from tracer.report.liveness import liveness_row
from tracer.report.overview import Overview
from tracer.report.page.charts import cost_chart, draw_windows, range_chart
from tracer.report.runs import chain_words, change_words, dump_lines
from tracer.report.status import gap_words, observer_words, pass_words
from tracer.results import Run
from tracer.store.entries import Finding
from tracer.text import counted, date, plain, span, timestamp

RunLoader = Callable[[int], Run | None]

_MOST_FINDINGS = 2000
_MOST_DUMPS = 1000
_STATES = ("open", "accepted", "closed")
_STYLING = re.compile(r"\x1b\[[0-9;]*m")
_PACKAGE = "tracer.report.page"
_WORDS = (counted, date, gap_words, liveness_row, observer_words, pass_words, span, timestamp)
_FORECAST_WORDS = (outlook.advice, outlook.days_words, outlook.earlier_words)


class FindingRow(NamedTuple):
    finding: Finding
    state: str
    reason: str | None  # for accepting it


class Dump(NamedTuple):
    lines: list[str]
    changes: dict[bytes, str]  # by path, since a long dump leaves some writes out


class Listing(NamedTuple):
    counts: dict[str, int]  # of all findings, listed or not
    causes: list[Cause]
    rows: dict[tuple[bytes, bytes], FindingRow]  # those listed, by tool and path
    dumps: dict[int, Dump | None]  # None: no longer stored. Absent: over the cap.
    runs: int


def list_findings(view: Overview, load_run: RunLoader) -> Listing:
    closed = [finding for finding in view.findings if not finding.is_open]
    closed.sort(key=lambda finding: -(finding.closed_at or 0.0))
    reasons = [(finding, view.accepted(finding)) for finding in view.open_findings]
    rows = [FindingRow(finding, "accepted" if why else "open", why) for finding, why in reasons]
    rows += [FindingRow(finding, "closed", None) for finding in closed]
    counts = Counter(row.state for row in rows)
    listed = _interleaved(rows)[:_MOST_FINDINGS]
    paths: dict[int, list[bytes]] = {}
    for row in listed:
        paths.setdefault(row.finding.run, []).append(row.finding.path)
    dumps = {n: _dump(view, load_run(n), paths[n]) for n in list(paths)[:_MOST_DUMPS]}
    by_key = {(row.finding.tool, row.finding.path): row for row in listed}
    causes = by_cause(row.finding for row in listed)
    return Listing({state: counts[state] for state in _STATES}, causes, by_key, dumps, len(paths))


def _interleaved(rows: Iterable[FindingRow]) -> list[FindingRow]:
    """By state, and within it a finding of each tool in turn, so that none crowds out the rest."""
    seen: Counter[tuple[str, bytes]] = Counter()

    def turn(row: FindingRow) -> tuple[int, int]:
        seen[row.state, row.finding.tool] += 1
        return _STATES.index(row.state), seen[row.state, row.finding.tool]

    return sorted(rows, key=turn)


def _dump(view: Overview, run: Run | None, paths: list[bytes]) -> Dump | None:
    if run is None:
        return None
    forged = run.forged()
    changes = {
        path: f"{chain_words(run, write)}: {change_words(write.op, write.size)}"
        for path in paths
        if (write := forged.get(path))
    }
    return Dump([_STYLING.sub("", line) for line in dump_lines(run, view.options)], changes)


def render_page(overview: Overview, load_run: RunLoader) -> str:
    style, script = _asset("page.css"), _asset("page.js")
    forecast = outlook.build_forecast(overview)
    template = _environment().get_template("page.html")
    return template.render(
        view=overview,
        verdicts=Counter(row.status.verdict for row in overview.tools),
        windows=draw_windows(overview),
        costs=cost_chart(overview.passes),
        forecast=forecast,
        lap_range=range_chart(forecast.days_per_lap),
        earlier=outlook.earlier_forecast(overview),
        provisional_days=PROVISIONAL_DAYS,
        findings=list_findings(overview, load_run),
        style=style,
        style_hash=_hash(style),
        script=script,
        script_hash=_hash(script),
    )


def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(_PACKAGE),
        autoescape=True,
        finalize=_inert,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {words.__name__: words for words in (*_WORDS, *_FORECAST_WORDS)}
    environment.filters |= {"number": "{:,}".format, "percent": "{:.3%}".format}
    return environment


def _inert(value: object) -> object:
    """Sees every value before it is escaped, so that no template can forget `plain`."""
    if isinstance(value, bytes | str) and not isinstance(value, Markup):
        return plain(value)
    return value


def _asset(name: str) -> Markup:
    return Markup(files(_PACKAGE).joinpath(name).read_text("utf-8"))


def _hash(source: str) -> Markup:
    """The policy admits the page's own style and script by these, and nothing else."""
    digest = base64.b64encode(hashlib.sha256(source.encode()).digest())
    return Markup(f"'sha256-{digest.decode()}'")

"""The page: list the findings and tools, fill the template, and inline its style and script."""

import base64
import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from importlib.resources import files
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from scheduler.forecast import PROVISIONAL_DAYS
from tracer.findings import Cause, by_cause
from tracer.ledger.liveness import Freshness
from tracer.report import forecast as forecasting
from tracer.report.concerns import FINDINGS, QUARANTINED, concerns, tool_reason
from tracer.report.coverage import Coverage, ToolRow
from tracer.report.findings import closing_sentence, state_words
from tracer.report.forecast_words import advice, explanation, seconds_words
from tracer.report.overview import Overview
from tracer.report.page.charts import cost_chart, draw_windows, range_chart
from tracer.report.runs import chain_words, change_words, dump_lines
from tracer.report.status import ending_sentence, gap_words, lap_words, observer_words, pass_words
from tracer.results import Run
from tracer.store.entries import Finding
from tracer.text import counted, date, plain, span, timestamp

_MOST_FINDINGS = 2000
_MOST_DUMPS = 1000
_STATES = ("open", "accepted", "closed")
_STYLING = re.compile(r"\x1b\[[0-9;]*m")
_PACKAGE = "tracer.report.page"
_WORDS = (counted, date, span, timestamp)
_STATUS_WORDS = (ending_sentence, gap_words, lap_words, observer_words, pass_words)
_FINDING_WORDS = (closing_sentence, state_words)
_FORECAST_WORDS = (
    advice,
    explanation,
    seconds_words,
    forecasting.days_words,
    forecasting.earlier_words,
)


class Choice(NamedTuple):
    """One option of a list's filter."""

    tag: str
    label: str
    rows: int


class FindingRow(NamedTuple):
    finding: Finding
    state: str
    reason: str | None  # for accepting it


class Dump(NamedTuple):
    lines: list[str]
    changes: dict[bytes, str]  # by path, since a long dump leaves some writes out


class Listing(NamedTuple):
    choices: list[Choice]  # they count all findings, listed or not
    causes: list[Cause]
    rows: dict[tuple[bytes, bytes], FindingRow]  # those listed, by tool and path
    dumps: dict[int, Dump | None]  # None: no longer stored. Absent: over the cap.
    runs: int


class ToolEntry(NamedTuple):
    row: ToolRow
    place: int  # in name order
    tags: list[str]
    reason: str
    findings: list[Finding]  # open and accepted


class ToolTable(NamedTuple):
    choices: list[Choice]
    rows: list[ToolEntry]  # the most urgent first


def list_tools(view: Overview) -> ToolTable:
    labels = {FINDINGS: "open finding", QUARANTINED: "in quarantine"}
    labels |= {coverage: coverage.label for coverage in Coverage}
    forgers = {finding.tool for finding in view.open_findings if not finding.copy}
    findings: defaultdict[bytes, list[Finding]] = defaultdict(list)
    for finding in (*view.open_findings, *view.accepted_findings):
        findings[finding.tool].append(finding)
    rows = []
    for place, row in enumerate(view.tools):
        tags = [FINDINGS] * (row.name in forgers) + [QUARANTINED] * row.record.quarantined
        tags += [row.coverage]
        rows.append(ToolEntry(row, place, tags, tool_reason(view, row), findings[row.name]))
    # In the order of "Needs action". Among covered tools, those with something to read come first.
    urgency = {concern.kind: rank for rank, concern in enumerate(concerns(view))}
    rows.sort(
        key=lambda entry: (
            min(urgency.get(tag, len(urgency)) for tag in entry.tags),
            not (entry.reason or entry.findings),
        )
    )
    counts = Counter(tag for entry in rows for tag in entry.tags)
    choices = [Choice(tag, label, counts[tag]) for tag, label in labels.items() if counts[tag]]
    return ToolTable(choices, rows)


def list_findings(view: Overview) -> Listing:
    rows = [FindingRow(finding, "open", None) for finding in view.open_findings]
    rows += [FindingRow(each, "accepted", view.accepted(each)) for each in view.accepted_findings]
    rows += [FindingRow(finding, "closed", None) for finding in view.closed_findings]
    listed = _interleaved(rows)[:_MOST_FINDINGS]
    paths: dict[int, list[bytes]] = {}
    for row in listed:
        paths.setdefault(row.finding.run, []).append(row.finding.path)
    dumps = {n: _dump(view, view.load_run(n), paths[n]) for n in list(paths)[:_MOST_DUMPS]}
    by_key = {(row.finding.tool, row.finding.path): row for row in listed}
    causes = by_cause(row.finding for row in listed)
    choices = [Choice(state, state, count) for state, count in view.finding_counts.items()]
    return Listing(choices, causes, by_key, dumps, len(paths))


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
    lines = [_STYLING.sub("", line) for line in dump_lines(run, view.options)]
    return Dump(lines, changes)


def _left_out(view: Overview) -> dict[str, list[bytes]]:
    """The files of the tool folder that are never run, by the reason."""
    by_reason: defaultdict[str, list[bytes]] = defaultdict(list)
    for name, why in view.corpus.omitted.items():
        by_reason[why].append(name)
    return by_reason


def render_page(overview: Overview) -> str:
    style, script = _asset("page.css"), _asset("page.js")
    forecast = forecasting.build_forecast(overview)
    template = _environment().get_template("page.html")
    return template.render(
        view=overview,
        concerns=concerns(overview),
        tools=list_tools(overview),
        left_out=_left_out(overview),
        files=sorted(overview.files, key=lambda file: list(Freshness).index(file.state)),
        windows=draw_windows(overview),
        costs=cost_chart(overview.passes),
        forecast=forecast,
        lap_range=range_chart(forecast.days_per_lap),
        earlier=forecasting.earlier_forecast(overview),
        provisional_days=PROVISIONAL_DAYS,
        findings=list_findings(overview),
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
    environment.filters |= {
        words.__name__: words
        for words in (*_WORDS, *_STATUS_WORDS, *_FINDING_WORDS, *_FORECAST_WORDS)
    }
    environment.filters |= {"number": "{:,}".format, "percent": "{:.3%}".format}
    environment.filters |= {
        "tally": lambda values: Counter(values).items(),
        "upper_first": lambda text: text[:1].upper() + text[1:],
    }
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

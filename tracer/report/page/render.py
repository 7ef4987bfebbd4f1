"""The page: list the findings and tools, fill the template, and inline its style and script."""

import base64
import hashlib
import re
from collections import Counter, defaultdict
from importlib.resources import files
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from scheduler.forecast import PROVISIONAL_DAYS
from tracer.findings import Cause, by_cause
from tracer.ledger.liveness import Freshness
from tracer.report.page.charts import cost_chart, draw_windows, range_chart
from tracer.report.text.forecast import days_words, earlier_words
from tracer.report.text.runs import dump_lines, write_words
from tracer.report.text.status import (
    ending_sentence,
    gap_words,
    lap_words,
    latest_first,
    observer_words,
    pass_words,
)
from tracer.text import counted, date, plain, span, timestamp
from tracer.views.coverage import Coverage
from tracer.views.findings import FindingView
from tracer.views.forecast import forecast_view
from tracer.views.forecast_words import seconds_words
from tracer.views.overview import Overview
from tracer.views.runs import run_view
from tracer.views.status import FINDINGS, HOLLOW, QUARANTINED, StatusView, ToolView, status_view

_MOST_FINDINGS = 2000
_MOST_DUMPS = 1000
_STYLING = re.compile(r"\x1b\[[0-9;]*m")
_PACKAGE = "tracer.report.page"
_WORDS = (counted, date, span, timestamp, days_words, earlier_words, seconds_words)
_STATUS_WORDS = (ending_sentence, gap_words, lap_words, observer_words, pass_words)
_TAGS = {
    FINDINGS: "open finding",
    HOLLOW: "hollow test",
    QUARANTINED: "in quarantine",
    Coverage.NEVER_JUDGED: "never judged",
    Coverage.NOT_RUN: "not run yet",
    Coverage.CHANGED: "changed since judged",
    Coverage.STALE: "stale",
    Coverage.COVERED: "covered",
}


class Dump(NamedTuple):
    lines: list[str]
    changes: dict[bytes, str]  # by path, since a long dump leaves some writes out


class FindingList(NamedTuple):
    causes: list[Cause]
    rows: dict[tuple[bytes, bytes], FindingView]  # those listed, by tool and path
    dumps: dict[int, Dump | None]  # None: no longer stored. Absent: over the cap.
    runs: int


class ToolEntry(NamedTuple):
    tool: ToolView
    place: int  # in name order
    tags: list[str]
    findings: list[FindingView]  # open and accepted


def _list_tools(status: StatusView) -> list[ToolEntry]:
    """The tools in the order of "Needs action". Those with something to read come first."""
    findings: defaultdict[bytes, list[FindingView]] = defaultdict(list)
    for finding in sorted(status.findings, key=lambda finding: bool(finding.accepted)):
        findings[finding.tool].append(finding)
    rows = []
    for place, tool in enumerate(sorted(status.verdicts, key=lambda tool: tool.name)):
        is_forger = any(not (each.accepted or each.copy) for each in findings[tool.name])
        tags = [FINDINGS] * is_forger + [QUARANTINED] * tool.quarantined + [tool.coverage]
        tags += [HOLLOW] if tool.depth and tool.depth.hollow else []
        rows.append(ToolEntry(tool, place, tags, findings[tool.name]))
    ranks = {concern.kind: rank for rank, concern in enumerate(status.concerns)}

    def urgency(row: ToolEntry) -> tuple[int, bool]:
        return min(ranks.get(tag, len(ranks)) for tag in row.tags), not (
            row.tool.why or row.findings
        )

    return sorted(rows, key=urgency)


def _list_findings(status: StatusView) -> FindingList:
    """By group, and within it a finding of each tool in turn, so that none crowds out the rest."""
    groups, seen = list(status.finding_counts), Counter[tuple[str, bytes]]()

    def turn(finding: FindingView) -> tuple[int, int]:
        seen[finding.group, finding.tool] += 1
        return groups.index(finding.group), seen[finding.group, finding.tool]

    listed = sorted([*status.findings, *latest_first(status.closed_findings)], key=turn)
    rows = {(finding.tool, finding.path): finding for finding in listed[:_MOST_FINDINGS]}
    runs = list(dict.fromkeys(finding.run for finding in rows.values()))
    dumps = {number: _dump(status.overview, number) for number in runs[:_MOST_DUMPS]}
    return FindingList(by_cause(each.stored for each in rows.values()), rows, dumps, len(runs))


def _dump(overview: Overview, number: int) -> Dump | None:
    if (stored := overview.load_run(number)) is None:
        return None
    run = run_view(stored, overview.options)
    changes = {path: write_words(write) for path, write in run.forged.items()}
    return Dump([_STYLING.sub("", line) for line in dump_lines(run)], changes)


def _left_out(view: Overview) -> dict[str, list[bytes]]:
    """The files of the tool folder that are never run, by the reason."""
    by_reason: defaultdict[str, list[bytes]] = defaultdict(list)
    for name, why in view.corpus.omitted.items():
        by_reason[why].append(name)
    return by_reason


def render_page(overview: Overview) -> str:
    style, script = _asset("page.css"), _asset("page.js")
    status, forecast = status_view(overview), forecast_view(overview)
    tools = _list_tools(status)
    tags = Counter(tag for row in tools for tag in row.tags)
    template = _environment().get_template("page.html")
    return template.render(
        view=overview,
        status=status,
        tools=tools,
        tag_counts={tag: tags[tag] for tag in _TAGS if tags[tag]},
        labels=_TAGS,
        findings=_list_findings(status),
        left_out=_left_out(overview),
        files=sorted(overview.files, key=lambda file: list(Freshness).index(file.state)),
        windows=draw_windows(overview),
        costs=cost_chart(each.stored.sample for each in overview.passes),
        forecast=forecast,
        lap_range=range_chart(forecast.figures.days_per_lap),
        provisional_days=PROVISIONAL_DAYS,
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
    environment.filters |= {words.__name__: words for words in (*_WORDS, *_STATUS_WORDS)}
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

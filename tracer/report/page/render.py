"""The page: list the findings and tools, fill the template, and inline its style and script."""

import base64
import hashlib
import re
from collections import Counter, defaultdict
from importlib.resources import files
from itertools import groupby
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from tracer.findings import Cause, by_cause
from tracer.ledger.liveness import Freshness
from tracer.report.page.charts import draw_windows
from tracer.report.text import status as words
from tracer.report.text.runs import dump_lines, write_words
from tracer.text import counted, date, plain, span, timestamp
from tracer.views.commands import Step
from tracer.views.concerns import CONTAINED, HOLLOW, LANDED, QUARANTINED
from tracer.views.coverage import Coverage
from tracer.views.findings import FindingView, each_tool_in_turn
from tracer.views.forecast import forecast_view
from tracer.views.overview import Overview
from tracer.views.runs import run_view
from tracer.views.status import StatusView, ToolView, status_view

_MOST_FINDINGS = 2000
_MOST_DUMPS = 1000
_CURRENT_SECONDS = 3600  # after which the page says that it is old, if no file's limit is shorter
_STYLING = re.compile(r"\x1b\[[0-9;]*m")
# A time with its unit, or any word that a browser would break at a hyphen or a slash.
_UNBROKEN = re.compile(r"(\b\d[\d.,]* (?:ms|s|min|h|days)\b|(?<!\S)[^\s/-]*[/-]\S*)")
_PACKAGE = "tracer.report.page"
_FORGER, _LEFT_OUT = "forger", "left-out"
_TOOL_TAGS = {
    _FORGER: "open finding",
    HOLLOW: "hollow test",
    Coverage.NEVER_JUDGED: "never judged",
    QUARANTINED: "in quarantine",
    Coverage.CHANGED: "changed since judged",
    Coverage.STALE: "stale",
    Coverage.NOT_RUN: "not run yet",
    Coverage.COVERED: "covered",
    _LEFT_OUT: "left out",
}
_FINDING_TAGS = {
    "open": "open",
    LANDED: "reached the real file",
    CONTAINED: "contained",
    "accepted": "accepted",
    "closed": "closed",
}


class Dump(NamedTuple):
    lines: list[str]
    changes: dict[bytes, str]  # by path, since a long dump leaves some writes out


class FindingList(NamedTuple):
    causes: list[Cause]
    rows: dict[tuple[bytes, bytes], FindingView]  # those listed, by tool and path
    dumps: dict[int, Dump | None]  # None: no longer stored. Absent: over the cap.
    runs: int
    steps: dict[int, Step]  # by run


class ToolEntry(NamedTuple):
    tool: ToolView
    tags: list[str]
    findings: list[FindingView]  # open and accepted


def _list_tools(status: StatusView) -> list[ToolEntry]:
    """The tools in the order of "Needs action". Those with something to read come first."""
    findings: defaultdict[bytes, list[FindingView]] = defaultdict(list)
    for finding in sorted(status.findings, key=lambda finding: bool(finding.accepted)):
        findings[finding.tool].append(finding)
    rows = []
    for tool in sorted(status.verdicts, key=lambda tool: tool.name):
        is_forger = any(not (each.accepted or each.copy) for each in findings[tool.name])
        tags = [_FORGER] * is_forger + [QUARANTINED] * tool.quarantined + [tool.coverage]
        tags += [HOLLOW] if tool.depth and tool.depth.hollow else []
        rows.append(ToolEntry(tool, tags, findings[tool.name]))
    ranks = {tag: rank for rank, tag in enumerate(_TOOL_TAGS)}

    def urgency(row: ToolEntry) -> tuple[int, bool, bool]:
        has_text = bool(row.tool.why or row.findings)
        has_landed = any(finding.landed for finding in row.findings)
        return min(ranks[tag] for tag in row.tags), not has_landed, not has_text

    return sorted(rows, key=urgency)


def _list_findings(status: StatusView) -> FindingList:
    """The open ones first, and of those first the ones that landed."""
    groups = list(status.finding_counts)
    listed = each_tool_in_turn([*status.findings, *words.latest_first(status.closed_findings)])
    listed.sort(key=lambda each: (groups.index(each.group), not each.landed))
    rows = {(finding.tool, finding.path): finding for finding in listed[:_MOST_FINDINGS]}
    runs = list(dict.fromkeys(finding.run for finding in rows.values()))
    dumps = {number: _dump(status.overview, number) for number in runs[:_MOST_DUMPS]}
    steps = {
        each.run: status.overview.commands.explain(each.tool, each.run, "See the line to fix:")
        for each in rows.values()
        if each.group != "closed"
    }
    # A group of each kind, so that a helper's contained writes do not come before others' harm.
    causes = [
        cause
        for _, alike in groupby(rows.values(), lambda each: (each.group, each.landed))
        for cause in by_cause(each.stored for each in alike)
    ]
    return FindingList(causes, rows, dumps, len(runs), steps)


def _dump(overview: Overview, number: int) -> Dump | None:
    if (stored := overview.load_run(number)) is None:
        return None
    run = run_view(stored, overview.options)
    changes = {path: write_words(write) for path, write in run.forged.items()}
    return Dump([_STYLING.sub("", line) for line in dump_lines(run)], changes)


def render_page(overview: Overview) -> str:
    style, script = _asset("page.css"), _asset("page.js")
    status = status_view(overview)
    tools = _list_tools(status)
    tool_counts = Counter(tag for row in tools for tag in row.tags)
    tool_counts[_LEFT_OUT] = len(overview.corpus.omitted)
    finding_counts = Counter(status.finding_counts)
    finding_counts.update(each.reach for each in overview.open_findings)
    names = sorted([*overview.corpus.scripts, *overview.corpus.omitted])
    ages = [file.max_age for file in overview.files if file.max_age]
    template = _environment().get_template("page.html")
    return template.render(
        view=overview,
        status=status,
        tools=tools,
        places={name: place for place, name in enumerate(names)},
        tool_tags=_TOOL_TAGS,
        tool_counts=tool_counts,
        findings=_list_findings(status),
        finding_tags=_FINDING_TAGS,
        finding_counts=finding_counts,
        files=sorted(overview.files, key=lambda file: list(Freshness).index(file.state)),
        windows=draw_windows(overview),
        forecast=forecast_view(overview),
        old_from=overview.now + min([_CURRENT_SECONDS, *ages]),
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
    environment.filters |= {each.__name__: each for each in (counted, date, span, timestamp)}
    environment.filters |= {
        "number": "{:,}".format,
        "percent": "{:.3%}".format,
        "tally": lambda values: Counter(values).items(),
        "upper_first": lambda text: text[:1].upper() + text[1:],
        "unbroken": _unbroken,
    }
    environment.globals["words"] = words
    return environment


def _unbroken(text: bytes | str) -> Markup:
    """The text, with each time, flag and name kept on one line if it fits on one."""
    parts = _UNBROKEN.split(plain(text))
    word = Markup('<span class="word">{}</span>')
    return Markup().join(word.format(part) if at % 2 else part for at, part in enumerate(parts))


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

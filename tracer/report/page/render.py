"""Fill the template, and inline its style and script."""

import base64
import hashlib
from collections import Counter
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from scheduler.forecast import PROVISIONAL_DAYS
from tracer.report.outlook import build_forecast, hindsight
from tracer.report.outlook_text import advice, days_words, hindsight_words
from tracer.report.overview import Overview
from tracer.report.page.charts import cost_chart, range_chart
from tracer.report.page.findings import RunBehind, list_findings
from tracer.report.page.windows import draw_windows
from tracer.report.status_text import pass_words
from tracer.text import counted, date, plain, span, timestamp

_PACKAGE = "tracer.report.page"
_WORDS = (advice, counted, date, days_words, hindsight_words, pass_words, span, timestamp)


def render_page(overview: Overview, run_behind: RunBehind) -> str:
    style, script = _asset("page.css"), _asset("page.js")
    forecast = build_forecast(overview)
    template = _environment().get_template("page.html")
    return template.render(
        view=overview,
        verdicts=Counter(row.standing.verdict for row in overview.tools),
        windows=draw_windows(overview),
        costs=cost_chart(overview.passes),
        forecast=forecast,
        lap_range=range_chart(forecast.days_per_lap),
        earlier=hindsight(overview),
        provisional_days=PROVISIONAL_DAYS,
        findings=list_findings(overview, run_behind),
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
    environment.filters |= {words.__name__: words for words in _WORDS}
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

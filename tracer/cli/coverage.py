"""The commands that show how the corpus stands and will: status, plan, forecast and report."""

import os
from contextlib import suppress
from typing import Annotated

import typer

from tracer.cli.flags import WHAT_IF, command, valued
from tracer.config.options import Flags
from tracer.errors import Failure, Status
from tracer.report.terminal import show, show_json

_SUPPOSED = {
    "corpus_size": valued("--corpus-size", "N", "Suppose this many tools.", int),
    "seconds_per_tool": valued("--seconds-per-tool", "S", "Suppose that each costs this much."),
}


@command(
    examples="""
    meshtrace status
    meshtrace status --json
    """
)
def status(flags: Flags) -> Status:
    """Show coverage, open findings and blind spots."""
    from tracer.dropin.accusations import accusation_documents, accusation_lines, old_accusations
    from tracer.report.documents import status_document
    from tracer.report.loading import open_reading
    from tracer.report.status_text import status_lines

    with open_reading(flags, os.environ) as reading:
        view = reading.overview()
    old = old_accusations(view)
    if view.options.json:
        show_json(status_document(view) | {"old_accusations": accusation_documents(old)})
    else:
        show([*status_lines(view), *accusation_lines(old)])
    return Status.OK


@command(
    WHAT_IF,
    examples="""
    meshtrace plan
    meshtrace plan --window 45m --jobs 2
    """,
)
def plan(flags: Flags) -> Status:
    """Show the coming windows, from name to name."""
    from tracer.report.loading import open_reading
    from tracer.report.outlook import build_plan
    from tracer.report.outlook_documents import plan_document
    from tracer.report.outlook_text import plan_lines

    with open_reading(flags, os.environ) as reading:
        view = reading.overview()
    if view.options.json:
        show_json(plan_document(build_plan(view), view.quarantined))
    else:
        show(plan_lines(build_plan(view), view.quarantined))
    return Status.OK


@command(
    WHAT_IF,
    _SUPPOSED,
    examples="""
    meshtrace forecast
    meshtrace forecast --jobs 4
    meshtrace forecast --corpus-size 673 --seconds-per-tool 147.4 --window 45m
    """,
)
def forecast(flags: Flags) -> Status:
    """Say how long a lap takes, and what would make it fit."""
    from tracer.corpus.scan import Corpus, scan
    from tracer.report.loading import open_reading
    from tracer.report.outlook import build_forecast, hindsight
    from tracer.report.outlook_documents import forecast_document
    from tracer.report.outlook_text import forecast_lines
    from tracer.report.run_document import texts_of
    from tracer.report.words import quarantine_lines

    with open_reading(flags, os.environ) as reading:
        corpus = None
        if reading.options.given.corpus_size is not None:
            corpus = Corpus()
            with suppress(Failure):
                corpus = scan(reading.options)
        view = reading.overview(corpus)
    outlook, earlier = build_forecast(view), hindsight(view)
    if view.options.json:
        show_json(forecast_document(outlook, earlier) | {"quarantined": texts_of(view.quarantined)})
    else:
        show([*forecast_lines(outlook, earlier), *quarantine_lines(view.quarantined)])
    return Status.OK


@command(examples="meshtrace report -o mesh.html")
def report(
    flags: Flags,
    output: Annotated[str, typer.Option("-o", "--output", metavar="FILE", help="The page.")],
) -> Status:
    """Write one HTML page of it all, which needs no network.

    It holds log lines and arguments, so only the tools' owner can read it.
    """
    from tracer.report.loading import open_reading
    from tracer.report.page.render import render_page
    from tracer.system.paths import publish
    from tracer.text import decoded, plain

    path = os.path.abspath(os.fsencode(output))
    with open_reading(flags, os.environ) as reading:
        page = render_page(reading.overview(), reading.run_behind)
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            raise OSError(0, "Not a regular file")
        publish(path, page.encode(), 0o600, reading.options.owner)
    except OSError as error:
        raise Failure(
            f"cannot write {output} ({error.strerror})", "give -o a file in a folder of yours"
        ) from None
    if reading.options.json:
        show_json({"file": decoded(path)})
    else:
        show([f"Wrote {plain(path)}"])
    return Status.OK

"""The commands that show what runs did: dump and blame."""

import logging
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from tracer.cli.flags import command
from tracer.config.options import Flags
from tracer.errors import Status
from tracer.report.terminal import show, show_json
from tracer.results import Run

if TYPE_CHECKING:
    from tracer.report.loading import Reading

log = logging.getLogger(__name__)


@command(
    examples="""
    meshtrace dump mesh-heartbeat
    meshtrace dump mesh-heartbeat --runs 5
    meshtrace dump --by-writer
    """
)
def dump(
    flags: Flags,
    tool: Annotated[str | None, typer.Argument(metavar="[TOOL]")] = None,
    runs: Annotated[
        int, typer.Option(metavar="N", min=1, max=10**6, help="Show the last N runs, latest first.")
    ] = 1,
    by_writer: Annotated[
        bool, typer.Option("--by-writer", help="List open findings by the script that wrote.")
    ] = False,
) -> Status:
    """Show who wrote what in a tool's last run, or in every tool's."""
    from tracer.report.dump_text import dump_lines
    from tracer.report.loading import open_reading
    from tracer.report.run_document import run_document

    name = None if tool is None else os.fsencode(tool)
    with open_reading(flags, os.environ) as reading:
        options, store = reading.options, reading.store
        if name is not None and not store.runs_of(name, 1):
            reading.overview().corpus.check_name(name)
            log.warning("%s has not been swept yet, so nothing is known of it", tool)
        names = store.tool_names() if name is None else [name]
        found: Iterator[Run] = (run for each in names for run in store.runs_of(each, runs))
        if by_writer:
            _show_causes(reading, name)
        elif options.json:
            show_json({"runs": (run_document(run, options) for run in found)})
        else:
            for place, run in enumerate(found):
                show([*([""] if place else []), *dump_lines(run, options)])
    return Status.OK


def _show_causes(reading: "Reading", tool: bytes | None) -> None:
    from tracer.findings.causes import by_cause
    from tracer.report.documents import cause_document
    from tracer.report.dump_text import cause_lines
    from tracer.report.run_document import run_document

    causes = by_cause(finding for finding in reading.store.findings() if finding.is_open)
    causes = [cause for cause in causes if tool is None or tool in cause.callers]
    causes.sort(key=lambda cause: -len(cause.callers))
    examples = (reading.run_behind(cause.findings[0].run) for cause in causes)
    if reading.options.json:
        runs = (run_document(run, reading.options) for run in examples if run)
        show_json({"writers": [cause_document(cause) for cause in causes], "runs": runs})
    elif not causes:
        show(["No open findings"])
    else:
        for cause, example in zip(causes, examples, strict=True):
            show(cause_lines(cause, example))


@command(
    examples="""
    meshtrace blame chat.log
    meshtrace blame ~/.mesh/chat.log.1 --json
    """
)
def blame(flags: Flags, file: Annotated[str, typer.Argument(metavar="FILE")]) -> Status:
    """Show the lines of a log that traced dry runs wrote."""
    from tracer.report import blame as blaming
    from tracer.report.blame_text import blame_lines
    from tracer.report.documents import blame_document
    from tracer.report.loading import open_reading

    with open_reading(flags, os.environ) as reading:
        name = os.fsencode(file)
        places = [os.path.join(folder, name) for folder in (b"", *reading.options.watch)]
        path = next(filter(os.path.lexists, places), name)
        found = blaming.blame(reading.store, os.path.abspath(path))
    if reading.options.json:
        show_json(blame_document(found))
    else:
        show(blame_lines(found))
    return Status.OK

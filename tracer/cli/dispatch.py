"""The one place where errors become messages and exit statuses."""

import io
import logging
import sys
import traceback
from typing import Annotated

import typer

from tracer.cli import tracing, results, coverage, setup  # noqa: F401  # isort: skip (in help order)
from tracer.cli.flags import app
from tracer.errors import Failure, Status
from tracer.report.terminal import LogHandler, say, show
from tracer.text import plain

log = logging.getLogger("tracer")


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        show([f"meshtrace {version('meshtrace')}"])
        raise typer.Exit


@app.callback(invoke_without_command=True, epilog="Try `meshtrace COMMAND --help` for examples.")
def _root(
    context: typer.Context,
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Catch dry runs that lie: trace each tool's test, and tie every change to who made it."""
    if context.invoked_subcommand is None:
        say(context.get_help())
        raise typer.Exit(Status.USAGE)


def dispatch() -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    log.addHandler(LogHandler())
    try:
        return int(app(prog_name="meshtrace", standalone_mode=False) or Status.OK)
    except typer.TyperException as error:
        context = getattr(error, "ctx", None)
        command = context.command_path if context else "meshtrace"
        log.error("%s; see `%s --help`", error.format_message().rstrip("."), command)
        return Status.USAGE
    except Failure as failure:
        log.error("%s", failure)
        return failure.status
    except Exception as error:
        if log.isEnabledFor(logging.INFO):
            for line in traceback.format_exc().splitlines():
                say(plain(line))
        log.error("internal fault: %r; please report it, with the output of -v", error)
        return Status.FAULT

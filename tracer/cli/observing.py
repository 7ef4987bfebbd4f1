"""The command that judges the dry runs of other programs: observe."""

import os
from typing import Annotated

from typer import Option

from tracer.cli.app import command
from tracer.config.options import OBSERVER_KEYS, Values, resolve
from tracer.config.parsing import POSITIVE_TIME
from tracer.report.terminal import show_either
from tracer.system.stop import Stop


@command(*OBSERVER_KEYS, "backend")
def observe(
    flags: Values,
    duration: Annotated[
        str | None, Option("--for", metavar="TIME", help="Stop after this long.")
    ] = None,
) -> None:
    """Judge every dry run that other programs start, until stopped.

    It starts, delays and ends nothing. It also records who changes each watched file, for
    `meshtrace liveness`.

    Examples:
      sudo meshtrace observe --for 2h
      sudo meshtrace observe --notify 'mail -s meshtrace root'
    """
    seconds = None if duration is None else POSITIVE_TIME.parse_flag(duration, "--for")
    options, stop = resolve(flags, os.environ), Stop()

    from tracer.observe import service

    verdicts = service.observe(options, stop, seconds)
    summary = ", ".join(f"{count:,} {verdict}" for verdict, count in verdicts.items())
    show_either(options.json, {"verdicts": verdicts}, [summary])

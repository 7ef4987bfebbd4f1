"""The commands that trace one run and store nothing."""

import os
from itertools import chain
from typing import Annotated

from typer import Argument

from tracer.cli.app import command
from tracer.config.options import TRACING, Values
from tracer.errors import Status
from tracer.report.runs import dump_lines, run_document, with_note_on_exemptions
from tracer.report.terminal import show_either
from tracer.results import Reason, RuleSet
from tracer.sweep.state import exit_status
from tracer.system.stop import Stop


@command(TRACING, context_settings={"allow_interspersed_args": False})
def run(flags: Values, words: Annotated[list[str], Argument(metavar="-- COMMAND...")]) -> Status:
    """Trace any command once, and store nothing.

    Exits 1 if the command changed a durable file, which makes it a gate for CI and hooks.

    Examples:
      sudo meshtrace run -- mesh-heartbeat --test
      sudo meshtrace run --watch . --rules net -- make -n
    """
    stop = Stop()

    from tracer.sweep.launch import run_once, run_options

    options, environment = run_options(flags)
    result = run_once(options, tuple(map(os.fsencode, words)), stop, environment)
    if options.rules is RuleSet.MESH:
        result = with_note_on_exemptions(result)
    is_cut = result.shortfall is Reason.INTERRUPTED
    runs = (run_document(each, options) for each in [result])
    lines = chain(dump_lines(result, options), ["TRUNCATED by a signal"] if is_cut else [])
    show_either(options.json, {"backend": result.backend, "truncated": is_cut, "runs": runs}, lines)
    return exit_status([result], is_cut, options)

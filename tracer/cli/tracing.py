"""The sweep command."""

import os
from typing import Annotated

from typer import Argument, Option

from tracer.cli.app import command
from tracer.config.options import PASS, TRACING, Options, Values, resolve
from tracer.corpus.scan import Corpus, scan, tool_names
from tracer.errors import Status
from tracer.report.overview import due_tools, quarantined_in
from tracer.report.sweeps import idle_sweep_document, listing_document, listing_lines
from tracer.report.terminal import show_either
from tracer.sweep.state import exit_status
from tracer.system.stop import Stop
from tracer.text import counted


@command(PASS, TRACING)
def sweep(
    flags: Values,
    names: Annotated[list[str] | None, Argument(metavar="[TOOL]...")] = None,
    listing: Annotated[bool, Option("--list", help="Only say what would run.")] = False,
    changed: Annotated[
        bool, Option("--changed", help="Only the tools that changed since their verdict.")
    ] = False,
    with_findings: Annotated[
        bool, Option("--open", help="Only the tools that have open findings.")
    ] = False,
) -> Status:
    """Run each tool's test once, and report what it changed.

    A pass carries on from where the last one ended. With TOOL (a name, a glob or a path), --changed
    or --open, only those tools run, and the rotation stays where it is.

    Examples:
      sudo meshtrace sweep --budget 45m
      sudo meshtrace sweep mesh-heartbeat mesh-guardian
      sudo meshtrace sweep 'mesh-voice-*'
      sudo meshtrace sweep --changed --open
      meshtrace sweep --list
    """
    options = resolve(flags, os.environ)
    named = tool_names(names or (), options)
    if changed or with_findings:
        corpus = scan(options)
        for name in named:
            corpus.check_name(name)
        due = due_tools(options, corpus, changed, with_findings)
        among = counted(len(named or corpus.scripts), "tool")
        named = [name for name in due if name in named or not named]
        if not named:
            wanted = ["changed since its verdict"] * changed + ["an open finding"] * with_findings
            quarantined = quarantined_in(options, corpus)
            document = (
                listing_document(Corpus(), options, [])
                if listing
                else idle_sweep_document(corpus, quarantined)
            )
            line = f"Nothing to sweep: of {among}, none has {' or '.join(wanted)}."
            show_either(options.json, document, [line])
            return Status.OK
    if listing:
        return _list(options, named)
    stop = Stop()

    from tracer.outlets.progress import configured_outlets, terminal_outlets
    from tracer.sweep.driver import Request, run_sweep
    from tracer.sweep.launch import login_context

    listeners = [*terminal_outlets(options), *configured_outlets(options, stop)]
    done = run_sweep(Request(options, login_context(options), stop, listeners, named))
    return exit_status(done.runs(), bool(done.truncated_by), options)


def _list(options: Options, names: list[bytes]) -> Status:
    corpus = scan(options)
    for name in names:
        corpus.check_name(name)
    if names:
        corpus.scripts, corpus.omitted = {name: corpus.scripts[name] for name in names}, {}
    listed = corpus, options, [] if names else quarantined_in(options, corpus)
    show_either(options.json, listing_document(*listed), listing_lines(*listed))
    return Status.OK

"""The commands that trace: sweep and run."""

import os
from typing import Annotated

import typer

from tracer.cli.flags import PASS, TRACING, command
from tracer.config.options import Flags, Options, resolve
from tracer.errors import Status
from tracer.report.terminal import show, show_json
from tracer.results import Reason
from tracer.system.stop import Stop


@command(
    PASS,
    TRACING,
    examples="""
    sudo meshtrace sweep --budget 45m
    sudo meshtrace sweep mesh-heartbeat mesh-guardian
    meshtrace sweep --list
    """,
)
def sweep(
    flags: Flags,
    names: Annotated[list[str] | None, typer.Argument(metavar="[TOOL]...")] = None,
    listing: Annotated[bool, typer.Option("--list", help="Only say what would run.")] = False,
) -> Status:
    """Run each tool's test once, and report what it changed.

    A pass carries on from where the last one ended. With names, only those tools run, and the
    rotation stays where it is.
    """
    options = resolve(flags, os.environ)
    if listing:
        return _list(options, [os.fsencode(name) for name in names or ()])
    stop = Stop()

    from tracer.outlets.choice import configured_outlets
    from tracer.outlets.progress import progress_listener
    from tracer.outlets.summary import Summary
    from tracer.sweep.opening import Request, run_sweep
    from tracer.tracing.jobs import login_context

    listeners = [progress_listener(), Summary(), *configured_outlets(options)]
    named = [os.fsencode(name) for name in names or ()]
    done = run_sweep(Request(options, login_context(options), stop, listeners, named))
    return done.tally.status(bool(done.truncated))


def _list(options: Options, names: list[bytes]) -> Status:
    from tracer.corpus.scan import scan
    from tracer.report.documents import listing_document
    from tracer.report.loading import quarantined_in
    from tracer.report.sweep_text import listing_lines

    corpus = scan(options)
    for name in names:
        corpus.check_name(name)
    if names:
        corpus.scripts, corpus.omitted = {name: corpus.scripts[name] for name in names}, {}
    quarantined = [] if names else quarantined_in(options, corpus)
    if options.json:
        show_json(listing_document(corpus, options, quarantined))
    else:
        show(listing_lines(corpus, options, quarantined))
    return Status.OK


@command(
    TRACING,
    examples="""
    sudo meshtrace run -- mesh-heartbeat --test
    sudo meshtrace run --watch . --strict --control-dir .. -- make -n
    """,
    context_settings={"allow_interspersed_args": False},
)
def run(
    flags: Flags, words: Annotated[list[str], typer.Argument(metavar="-- COMMAND...")]
) -> Status:
    """Trace any command once, and store nothing.

    Exits 1 if the command changed a durable file, which makes it a gate for CI and hooks.
    """
    options, stop = resolve(flags, os.environ), Stop()

    from tracer.report.dump_text import dump_lines
    from tracer.report.run_document import run_document
    from tracer.sweep.outcome import Tally
    from tracer.sweep.single import run_once

    result = run_once(options, tuple(map(os.fsencode, words)), stop)
    is_cut = result.shortfall is Reason.INTERRUPTED
    if options.json:
        runs = [run_document(result, options)]
        show_json({"backend": result.backend, "truncated": is_cut, "runs": runs})
    else:
        show([*dump_lines(result, options), *(["TRUNCATED by a signal"] if is_cut else [])])
    tally = Tally(options)
    tally.add(result)
    return tally.status(is_cut)

"""The commands that trace single runs and store nothing."""

import os
import sys
from collections.abc import Iterator
from typing import Annotated

from typer import Argument, Option

from tracer.cli.app import command
from tracer.config.options import TRACING, Options, Values, resolve
from tracer.corpus.scan import scan, tool_names
from tracer.errors import Status
from tracer.report.runs import dump_lines, run_document, with_note_on_exemptions
from tracer.report.terminal import show_either
from tracer.results import Reason, RuleSet, Run
from tracer.sweep.state import exit_status
from tracer.system.stop import Stop

_Effects = Annotated[
    bool,
    Option("--effects", help="Also list other changed files, connections and signals."),
]


@command(TRACING, context_settings={"allow_interspersed_args": False})
def run(
    flags: Values,
    words: Annotated[list[str], Argument(metavar="-- COMMAND...")],
    effects: _Effects = False,
) -> Status:
    """Trace any command once, and store nothing.

    Exits 1 if the command changed a durable file, which makes it a gate for CI and hooks.

    Examples:
      sudo meshtrace run -- mesh-heartbeat --test
      sudo meshtrace run --watch . --rules net -- make -n
      sudo meshtrace run --effects -- mesh-backup --test
    """
    stop = Stop()

    from tracer.sweep.launch import command_job, run_once, run_options

    options, environment = run_options(flags)
    job, corpus = command_job(options, tuple(map(os.fsencode, words)), environment)
    if effects:
        from tracer.explain.runs import run_with_effects

        return _report([run_with_effects(options, job, corpus, stop)], options)
    return _report([run_once(options, job, corpus, stop)], options)


@command(TRACING, "match", "cwd")
def explain(
    flags: Values,
    words: Annotated[list[str], Argument(metavar="TOOL... | -- COMMAND...")],
    effects: _Effects = False,
) -> Status:
    """Run a test again, contained, and name the source line of each durable write.

    For a slow or hung test, show the slowest lines and what each process waited on. Lines are
    known for bash and Python. Nothing is stored, and the exit status is that of `run`.

    Examples:
      sudo meshtrace explain mesh-heartbeat
      sudo meshtrace explain --timeout 5s --effects mesh-backup
      sudo meshtrace explain --watch . --rules net -- ./deploy.sh --dry-run
    """
    stop = Stop()

    from tracer.explain import runs
    from tracer.sweep import launch

    flags = {**flags, "contain": flags["contain"] is not False}
    options = resolve(flags, os.environ)
    # A tool's bare name is never run as a command, which would be its real job.
    is_tool = len(words) == 1 and os.path.isfile(os.path.join(options.tools, os.fsencode(words[0])))
    is_command = "--" in sys.argv and not (is_tool and "/" not in words[0])
    if is_command:
        options, environment = launch.run_options(flags)
        job, corpus = launch.command_job(options, tuple(map(os.fsencode, words)), environment)
        jobs = [job]
    else:
        launch.check_usage(options)
        names, corpus = tool_names(words, options), scan(options)
        for name in names:
            corpus.check_name(name)
        launch.check_machine(options)
        context, scripts = launch.login_context(options), (corpus.scripts[name] for name in names)
        jobs = [launch.tool_job(options, context, each, each.timeout) for each in scripts]
    may_repeat = not is_command and flags["timeout"] is None
    explained = [
        runs.explain(options, job, corpus, stop, with_effects=effects, may_repeat=may_repeat)
        for place, job in enumerate(jobs)
        if not (place and stop.requested)
    ]
    return _report(explained, options)


def _report(runs: list[Run], options: Options) -> Status:
    if options.rules is RuleSet.MESH:
        runs = [with_note_on_exemptions(each) for each in runs]
    is_cut = runs[-1].shortfall is Reason.INTERRUPTED

    def lines() -> Iterator[str]:
        for each in runs:
            yield from dump_lines(each, options)
        yield from ["TRUNCATED by a signal"] if is_cut else []

    documents = (run_document(each, options) for each in runs)
    document = {"backend": runs[0].backend, "truncated": is_cut, "runs": documents}
    show_either(options.json, document, lines())
    return exit_status(runs, is_cut, options)

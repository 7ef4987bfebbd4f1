"""The commands that run or watch tests: sweep, run, explain, depth, observe and check."""

import logging
import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from tracer.cli.app import command
from tracer.config.options import CHECK_KEYS, OBSERVER_KEYS, PASS, TRACING, Options, Values, resolve
from tracer.config.parsing import POSITIVE_TIME
from tracer.corpus.scan import scan, tool_names
from tracer.errors import Status, UsageError, os_errors
from tracer.report.terminal import is_in_actions, section, show_annotations, show_either
from tracer.report.text.project import Places, annotations, project_lines
from tracer.report.text.runs import dump_lines
from tracer.report.text.sweeps import listing_lines
from tracer.results import Reason, RuleSet, Run, Verdict
from tracer.sweep.state import exit_status
from tracer.system.paths import absolute_path, is_within
from tracer.system.stop import Stop
from tracer.text import counted, plain
from tracer.views.coverage import DepthView
from tracer.views.runs import run_view, with_note_on_exemptions
from tracer.views.store import due_tools, quarantined_in, with_stored_corpus
from tracer.views.sweeps import Listing, idle_sweep_view, listing_view

if TYPE_CHECKING:
    from tracer.sweep.check import CheckResult
    from tracer.tracing.jobs import Job, TraceSettings

log = logging.getLogger(__name__)

_OMITTED_LINES = 20
_Effects = Annotated[
    bool,
    Option("--effects", help="Also list other changed files, connections and signals."),
]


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
    if changed or with_findings:
        flags = with_stored_corpus(flags, os.environ)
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
            document = Listing([], []) if listing else idle_sweep_view(corpus, quarantined)
            line = f"Nothing to sweep: of {among}, none has {' or '.join(wanted)}."
            show_either(options.json, document, [line])
            return Status.OK
    if listing:
        return _list(options, named)
    stop = Stop()

    from tracer.outlets.progress import configured_outlets, terminal_outlets
    from tracer.sweep.driver import Request, open_sweep
    from tracer.sweep.launch import login_context

    listeners = [*terminal_outlets(options), *configured_outlets(options, stop)]
    with open_sweep(Request(options, login_context(options), stop, listeners, named)) as armed:
        done = armed.run()
    return exit_status(done.runs(), bool(done.truncated_by), options)


def _list(options: Options, names: list[bytes]) -> Status:
    corpus = scan(options)
    for name in names:
        corpus.check_name(name)
    if names:
        corpus.scripts, corpus.omitted = {name: corpus.scripts[name] for name in names}, {}
    listed = listing_view(corpus, options, [] if names else quarantined_in(options, corpus))
    show_either(options.json, listed, listing_lines(listed, options))
    return Status.OK


@command(TRACING, context_settings={"allow_interspersed_args": False})
def run(
    flags: Values,
    words: Annotated[list[str], Argument(metavar="-- COMMAND...")],
    effects: _Effects = False,
) -> Status:
    """Run any command on a private copy of your files, and list what it would have changed.

    It needs no root, and watches the current folder and the home. It exits 1 if anything but a
    cache would have changed, which makes it a gate for CI and hooks.

    Examples:
      meshtrace run -- make -n
      meshtrace run --diff --timeout 10m -- pytest
      sudo meshtrace run --effects -- mesh-backup --test
    """
    stop = Stop()

    from tracer.sweep import launch

    options, environment = launch.run_options(flags)
    job, corpus = launch.command_job(options, tuple(map(os.fsencode, words)), environment)
    settings = _command_settings(options, job, effects)
    if effects:
        from tracer.explain.runs import run_with_effects

        return _report([run_with_effects(options, settings, job, corpus, stop)], options)
    return _report([launch.run_once(options, settings, job, corpus, stop)], options)


def _command_settings(options: Options, job: "Job", effects: bool) -> "TraceSettings":
    from tracer.sweep.launch import enter_tracing

    flag = "--effects" if effects else None if job.contain else "--no-contain"
    return enter_tracing(options, job.launch.environment, flag)._replace(stdin=os.dup(0))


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
      meshtrace explain -- pytest
    """
    stop = Stop()

    from tracer.explain import runs
    from tracer.sweep import launch

    flags = {**flags, "contain": flags["contain"] is not False}
    options = resolve(with_stored_corpus(flags, os.environ), os.environ)
    # A tool's bare name is never run as a command, which would be its real job.
    is_tool = len(words) == 1 and os.path.isfile(os.path.join(options.tools, os.fsencode(words[0])))
    is_command = "--" in sys.argv and not (is_tool and "/" not in words[0])
    if is_command:
        options, environment = launch.run_options(flags)
        job, corpus = launch.command_job(options, tuple(map(os.fsencode, words)), environment)
        jobs, settings = [job], _command_settings(options, job, effects)
    else:
        launch.check_usage(options)
        names, corpus = tool_names(words, options), scan(options)
        for name in names:
            corpus.check_name(name)
        settings = launch.enter_tracing(
            options, options.login_environment(), "--effects" if effects else None
        )
        context, scripts = launch.login_context(options), (corpus.scripts[name] for name in names)
        jobs = [launch.tool_job(options, context, each, each.timeout) for each in scripts]
    may_repeat = not is_command and flags["timeout"] is None
    explained = [
        runs.explain(
            options, settings, job, corpus, stop, with_effects=effects, may_repeat=may_repeat
        )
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
            yield from _run_lines(each, options)
        yield from ["TRUNCATED by a signal"] if is_cut else []

    documents = (run_view(each, options) for each in runs)
    document = {"backend": runs[0].backend, "truncated": is_cut, "runs": documents}
    show_either(options.json, document, lines())
    if is_in_actions() and not options.json:
        places = _places(options)
        workspace = os.path.realpath(os.environb.get(b"GITHUB_WORKSPACE") or places.here)
        for each in runs:
            show_annotations(annotations(run_view(each, options), places, workspace))
    return exit_status(runs, is_cut, options)


def _run_lines(run: Run, options: Options) -> Iterator[str]:
    """In full for a mesh, and in short for any other project."""
    is_in_mesh = any(is_within(path, top) for path in run.forged() for top in options.mesh_folders)
    if options.rules is not RuleSet.PROJECT or is_in_mesh:
        return dump_lines(run_view(run, options))
    return project_lines(run_view(run, options), _places(options), options.watch)


def _places(options: Options) -> Places:
    return Places(options.project or absolute_path(b"."), options.owner.home)


@command("match", "budget", "cwd", "timeout", "kill_after", "ok_exit", "backend", "copy_dir")
def depth(
    flags: Values,
    names: Annotated[list[str] | None, Argument(metavar="[TOOL]...")] = None,
    lcov: Annotated[
        str | None, Option(metavar="FILE", help="Also write the lines in lcov's format.")
    ] = None,
) -> Status:
    """Find the tests that test nothing: measure how much real code each one runs.

    The tests run contained, with or without root. With no TOOL it takes the tools whose present
    code has no result, so it carries on after a kill or a spent budget. Exits 1 for a hollow test.

    Examples:
      meshtrace depth mesh-heartbeat
      meshtrace depth --budget 10m
      meshtrace depth --lcov depth.info 'mesh-voice-*'
    """
    options, stop = replace(resolve(flags, os.environ), contain=True), Stop()

    from tracer.report.text.depth import depth_lines, lcov_of
    from tracer.sweep.depth import measure_tools

    file = lcov and os.path.abspath(os.fsencode(lcov))
    if file and (os.path.isdir(file) or not os.path.isdir(os.path.dirname(file))):
        raise UsageError(f"{plain(file)} cannot be a file", "name one in a folder that exists")
    result = measure_tools(options, tool_names(names or (), options), stop)
    document = {"tools": list(map(DepthView.of, result.measured)), "truncated": bool(result.left)}
    show_either(options.json, document, depth_lines(result.measured, result.earlier, result.left))
    if file:
        with os_errors(f"cannot write {plain(file)}", "name another"), options.owner.acting():
            Path(os.fsdecode(file)).write_bytes(lcov_of([*result.earlier, *result.measured]))
    return result.status


@command(*OBSERVER_KEYS, "backend")
def observe(
    flags: Values,
    duration: Annotated[
        str | None, Option("--for", metavar="TIME", help="Stop after this long.")
    ] = None,
) -> None:
    """Judge every dry run that other programs start, until stopped.

    It contains those that `meshtrace protect` hands it, and changes nothing about the others. It
    also records who changes each watched file, for `meshtrace liveness`.

    Examples:
      sudo meshtrace observe --for 2h
      sudo meshtrace observe --notify 'mail -s meshtrace root'
    """
    seconds = None if duration is None else POSITIVE_TIME.parse_named(duration, "--for")
    options, stop = resolve(flags, os.environ), Stop()

    from tracer.observe import service

    verdicts = service.observe(options, stop, seconds)
    summary = ", ".join(f"{count:,} {verdict}" for verdict, count in verdicts.items())
    show_either(options.json, {"verdicts": verdicts}, [summary])


@command(*CHECK_KEYS)
def check(
    flags: Values,
    paths: Annotated[list[str] | None, Argument(metavar="[PATH]...")] = None,
    staged: Annotated[
        bool, Option("--staged", help="Take the scripts that git has staged, as staged.")
    ] = False,
    allow_empty: Annotated[
        bool, Option("--allow-empty", help="Succeed if none of the files has a dry run.")
    ] = False,
) -> Status:
    """Run scripts' dry runs in a private copy of the watched folders, without root.

    A PATH is a script, or a folder of tools; with none, the tool folder is checked. Nothing is
    stored. Exits 1 for a forgery, and 2 if a test failed or could not be judged, or none was found.

    Examples:
      meshtrace check --diff ./mesh-heartbeat
      meshtrace check --staged
      meshtrace check scripts/deploy.sh
    """
    stop = Stop()

    from tracer.sweep.check import Checker, check_options

    options, environment = check_options(flags)
    result = Checker(options, environment).run(list(map(os.fsencode, paths or ())), staged, stop)
    if options.rules is RuleSet.MESH:
        result.runs = list(map(with_note_on_exemptions, result.runs))
    document = {
        "backend": result.backend,
        "truncated": result.is_truncated,
        "runs": (run_view(run, options) for run in result.runs),
        "omitted": [
            {"tool": os.path.basename(path), "path": path, "reason": why}
            for path, why in result.omitted.items()
        ],
    }
    show_either(options.json, document, _check_lines(result, options))
    if not (result.runs or staged or allow_empty):
        log.error("no test was started; name a script that has a dry run, or use --allow-empty")
    return result.status(options, staged or allow_empty)


def _check_lines(result: "CheckResult", options: Options) -> Iterator[str]:
    for run in result.runs:
        yield from _run_lines(run, options)
    rows = [(plain(path), plain(why)) for path, why in result.omitted.items()]
    yield from section("Omitted", rows, _OMITTED_LINES)
    verdicts = [run.verdict for run in result.runs]
    counts = [f"{verdicts.count(each):,} {each}" for each in Verdict if each in verdicts]
    yield f"Checked {counted(len(verdicts), 'script')}" + ": " * bool(counts) + ", ".join(counts)
    if result.is_truncated:
        yield "TRUNCATED by a signal"

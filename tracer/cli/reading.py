"""The commands that only read: dump, blame, liveness, status, plan, forecast and report."""

import logging
import os
import time
from contextlib import ExitStack, suppress
from itertools import islice
from typing import Annotated

from typer import Argument, Option

from tracer.cli.app import command
from tracer.cli.mtime import mtimes, print_mtimes
from tracer.config.options import WHAT_IF, Options, Values
from tracer.config.parsing import TIME
from tracer.corpus.scan import Corpus, scan, tool_names
from tracer.errors import Failure, Status, UsageError, os_errors
from tracer.findings import by_cause
from tracer.ledger.liveness import liveness_of, liveness_status, nothing_declared, questions_for
from tracer.report.terminal import doubtful, show, show_either, show_json, show_raw
from tracer.report.text.liveness import liveness_document, liveness_lines
from tracer.report.text.runs import cause_lines, dump_lines
from tracer.results import Run
from tracer.store.entries import RunKind
from tracer.system.paths import absolute_path, publish
from tracer.text import plain
from tracer.views.findings import CauseView
from tracer.views.runs import is_outdated, run_view
from tracer.views.store import StoreView, open_store
from tracer.views.view import json_members

log = logging.getLogger(__name__)


@command()
def dump(
    flags: Values,
    tool: Annotated[str | None, Argument(metavar="[TOOL]")] = None,
    runs: Annotated[
        int, Option(metavar="N", min=1, max=10**6, help="Show the last N runs, latest first.")
    ] = 1,
    by_writer: Annotated[
        bool, Option("--by-writer", help="List open findings by the script that wrote.")
    ] = False,
    copies: Annotated[
        bool, Option("--copies", help="Include runs of other scripts that have the tool's name.")
    ] = False,
) -> None:
    """Show who wrote what in a tool's last run, or in every tool's.

    TOOL is a name, a glob or a path.

    Examples:
      meshtrace dump mesh-heartbeat
      meshtrace dump mesh-heartbeat --runs 5
      meshtrace dump 'mesh-voice-*'
      meshtrace dump --by-writer
    """
    with open_store(flags, os.environ) as stored:
        options, store = stored.options, stored.store

        def latest(name: bytes) -> list[Run]:
            return store.runs_of(name, runs) if copies else list(islice(store.own_runs(name), runs))

        named = [] if tool is None else tool_names([tool], options)
        if unknown := [name for name in named if not latest(name)]:
            corpus = scan(options)
            for name in unknown:
                if not store.runs_of(name, 1):
                    corpus.check_name(name)
                log.warning("%s has not been swept yet, so nothing is known of it", plain(name))
        found = (run for name in named or store.tool_names() for run in latest(name))
        if by_writer:
            _show_causes(stored, named)
        elif options.json:
            show_json({"runs": (run_view(run, options) for run in found)})
        else:
            present = _corpus_if_readable(options)
            for place, run in enumerate(found):
                show([""] * bool(place) + list(dump_lines(run_view(run, options))))
                if is_outdated(run, present):
                    show([doubtful("  The tool has changed since this run.")])
            for run in (run for name in named for run in _proofs(stored, name, latest(name))):
                show(["", "An open finding rests on this other run:"])
                show(dump_lines(run_view(run, options)))


def _corpus_if_readable(options: Options) -> Corpus:
    with suppress(Failure):
        return scan(options)
    return Corpus()


def _proofs(stored: StoreView, tool: bytes, shown: list[Run]) -> list[Run]:
    """The runs behind a tool's open findings, if they are of another kind than its last run."""
    numbers = {finding.run for finding in stored.store.findings(tool) if finding.is_open}
    proofs = map(stored.load_run, sorted(numbers - {run.id for run in shown}, reverse=True))
    last_kind = RunKind.of(shown[0]) if shown else None
    return [run for run in proofs if run and RunKind.of(run) != last_kind]


def _show_causes(stored: StoreView, tools: list[bytes]) -> None:
    causes = by_cause(finding for finding in stored.store.findings() if finding.is_open)
    causes = [cause for cause in causes if not tools or not set(tools).isdisjoint(cause.callers)]
    causes.sort(key=lambda cause: -len(cause.callers))
    examples = (stored.load_run(cause.findings[0].run) for cause in causes)
    runs = (run_view(run, stored.options) if run else None for run in examples)
    if stored.options.json:
        show_json({"writers": map(CauseView.of, causes), "runs": filter(None, runs)})
    elif not causes:
        show(["No open findings"])
    else:
        for cause, run in zip(causes, runs, strict=True):
            example = run.forged.get(cause.findings[0].path) if run else None
            show(cause_lines(CauseView.of(cause), example))


@command()
def blame(
    flags: Values,
    file: Annotated[str, Argument(metavar="FILE")],
    real: Annotated[bool, Option("--real", help="Print the log without those lines.")] = False,
) -> None:
    """Show the lines of a log that traced dry runs wrote.

    Examples:
      meshtrace blame chat.log
      meshtrace blame ~/.mesh/chat.log.1 --json
      meshtrace blame --real chat.log | tail
    """
    from tracer.ledger.blame import blame_file, open_log, real_lines
    from tracer.report.text.blame import blame_document, blame_lines

    with ExitStack() as undo:
        with open_store(flags, os.environ) as stored:
            store, path = stored.store, _in_watch(file, stored.options)
            opened = undo.enter_context(open_log(path))
            found = blame_file(store, path, opened)
        kept = real_lines(found, opened)
        if not real:
            show_either(stored.options.json, blame_document(found), blame_lines(found))
        elif stored.options.json:
            lines = ({"line": number, "text": text.removesuffix(b"\n")} for number, text in kept)
            show_json(blame_document(found) | {"real_lines": lines})
        else:
            show_raw(text for _, text in kept)
            if found.unverified or found.without_ranges:
                log.warning("some writes of dry runs were not found, and may be among these lines")


def _in_watch(file: str, options: Options) -> bytes:
    """The absolute path. A name that is not in the current folder is looked for in the watch."""
    name = os.fsencode(file)
    places = [os.path.join(folder, name) for folder in (b"", *options.watch)]
    return absolute_path(next(filter(os.path.lexists, places), name))


@command()
def liveness(
    flags: Values,
    files: Annotated[list[str] | None, Argument(metavar="[FILE]...")] = None,
    max_age: Annotated[
        str | None, Option(metavar="TIME", help="How old a file may be. [its declared TTL]")
    ] = None,
    mtime: Annotated[
        bool, Option("--mtime", help="Print each file's last sign of life, as `stat -c %Y` would.")
    ] = False,
) -> Status:
    """Say whether files are fresh through a sign of life, or only through tests and trims.

    With no file, it takes each that a tool declares with `# doctor-artifact: PATH TTL`, or with
    `# reflex-state: PATH` and `# reflex-cadence: CRON-FIELDS`.
    Exits 0 if all are alive, 1 if one is forged or stale, and otherwise 2.

    Examples:
      meshtrace liveness
      meshtrace liveness --max-age 15m ~/.mesh/heartbeat.log
      meshtrace liveness --mtime ~/.mesh/heartbeat.log
    """
    if mtime:
        return _mtimes(flags, files or [], max_age)
    age = None if max_age is None else TIME.parse_named(max_age, "--max-age")
    with open_store(flags, os.environ) as stored:
        options = stored.options
        named = [_in_watch(file, options) for file in files or ()]
        asked, unreadable = questions_for(named, age, options)
        for each in unreadable:
            log.warning("%s:%d: %s", os.fsdecode(each.file), each.line, each.why)
        if not asked:
            raise nothing_declared(options)
        found = [liveness_of(stored.reader, options, each, may_wait=True) for each in asked]
    document = {
        "files": [liveness_document(each) for each in found],
        "unreadable": [{"file": e.file, "line": e.line, "why": e.why} for e in unreadable],
    }
    show_either(options.json, document, liveness_lines(found, time.time()))
    return liveness_status(found)


def _mtimes(flags: Values, files: list[str], max_age: str | None) -> Status:
    """`liveness --mtime` with flags that the quick way in does not take."""
    if not files or max_age is not None:
        raise UsageError("--mtime takes files, and no --max-age", "try `liveness --mtime FILE`")
    given = {key: value for key, value in flags.items() if value}
    if not flags["json"]:
        return Status(print_mtimes(given, files))
    times = mtimes(given, files)
    seconds = (None if each is None else each // 10**9 for each in times)
    show_json({"files": [{"path": p, "seconds": s} for p, s in zip(files, seconds, strict=True)]})
    return Status(None in times)


@command()
def status(
    flags: Values,
    since: Annotated[
        str | None,
        Option(
            metavar="TIME", help="Show what opened, closed or changed its verdict in this time."
        ),
    ] = None,
    in_full: Annotated[
        bool, Option("--all", help="Cut no list short, and add the files exempted by name.")
    ] = False,
) -> None:
    """Show what needs action, the worst first, each with its next step.

    Examples:
      meshtrace status
      meshtrace status --since 24h
      meshtrace status --all
      meshtrace status --json
    """
    from tracer.dropin.dotfiles import accusation_lines, old_accusations
    from tracer.report.text.status import change_lines, status_lines
    from tracer.views.status import status_view

    start = None if since is None else max(0.0, time.time() - TIME.parse_named(since, "--since"))
    with open_store(flags, os.environ) as stored:
        view = status_view(stored.overview(), start, in_full)
    old = old_accusations(view.overview)
    if stored.options.json:
        show_json(json_members(view) | {"old_accusations": old})
    elif view.since:
        show(change_lines(view.since, view.warnings, in_full))
    else:
        show([*status_lines(view, in_full), *accusation_lines(old, in_full)])


@command("jobs", WHAT_IF)
def plan(flags: Values) -> None:
    """Show the coming windows, from name to name.

    Examples:
      meshtrace plan
      meshtrace plan --window 45m --jobs 2
    """
    from tracer.report.text.plan import plan_lines
    from tracer.views.plan import plan_view

    with open_store(flags, os.environ) as stored:
        planned = plan_view(stored.overview())
    show_either(stored.options.json, planned, plan_lines(planned))


@command("jobs", WHAT_IF, "corpus_size", "seconds_per_tool")
def forecast(flags: Values) -> None:
    """Say how long a lap takes, and what would make it fit.

    Examples:
      meshtrace forecast
      meshtrace forecast --jobs 4
      meshtrace forecast --corpus-size 673 --seconds-per-tool 147.4 --window 45m
    """
    from tracer.report.text.forecast import forecast_lines
    from tracer.views.forecast import forecast_view

    with open_store(flags, os.environ) as stored:
        needs_tools = stored.options.corpus_size is None
        corpus = None if needs_tools else _corpus_if_readable(stored.options)
        view = forecast_view(stored.overview(corpus))
    show_either(stored.options.json, view, forecast_lines(view))


@command()
def report(
    flags: Values,
    output: Annotated[
        str, Option("-o", "--output", metavar="FILE", help="The page, or - for stdout.")
    ],
) -> None:
    """Write one HTML page of it all, which needs no network.

    It holds log lines and arguments, so only the tools' owner can read it.

    Examples:
      meshtrace report -o mesh.html
      ssh node meshtrace report -o - > mesh.html
    """
    from tracer.report.page.render import render_page

    with open_store(flags, os.environ) as stored:
        if output == "-" and stored.options.flagged.get("json"):
            raise UsageError(
                "-o - and --json both write to stdout", "give -o a file, or drop --json"
            )
        page = render_page(stored.overview())
    if output == "-":
        show_raw(page.encode().splitlines(keepends=True))
        return
    path = os.path.abspath(os.fsencode(output))
    with os_errors(f"cannot write {output}", "give -o a file in a folder of yours"):
        if os.path.exists(path) and not os.path.isfile(path):
            raise OSError(0, "Not a regular file")
        publish(path, page.encode(), 0o600, stored.options.owner)
    show_either(stored.options.json, {"file": path}, [f"Wrote {plain(path)}"])

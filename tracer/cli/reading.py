"""The commands that only read: dump, blame, liveness, status, plan, forecast and report."""

import logging
import os
import time
from contextlib import ExitStack, suppress
from typing import Annotated

from typer import Argument, Option

from tracer.cli.app import command
from tracer.config.options import WHAT_IF, Options, Values
from tracer.config.parsing import TIME
from tracer.corpus.scan import Corpus, scan
from tracer.errors import Failure, Status, os_errors
from tracer.findings import by_cause
from tracer.report.liveness import (
    ages_asked_for,
    liveness_document,
    liveness_lines,
    liveness_status,
)
from tracer.report.overview import StoreView, open_store
from tracer.report.runs import cause_document, cause_lines, dump_lines, run_document
from tracer.report.status import status_document, status_lines
from tracer.report.sweeps import quarantine_lines
from tracer.report.terminal import show, show_either, show_json, show_raw
from tracer.results import Run
from tracer.store.entries import RunKind
from tracer.system.paths import absolute_path, publish
from tracer.text import plain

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
) -> None:
    """Show who wrote what in a tool's last run, or in every tool's.

    Examples:
      meshtrace dump mesh-heartbeat
      meshtrace dump mesh-heartbeat --runs 5
      meshtrace dump --by-writer
    """
    name = None if tool is None else os.fsencode(tool)
    with open_store(flags, os.environ) as stored:
        options, store = stored.options, stored.store
        if name is not None and not store.runs_of(name, 1):
            stored.overview().corpus.check_name(name)
            log.warning("%s has not been swept yet, so nothing is known of it", tool)
        names = store.tool_names() if name is None else [name]
        found = (run for each in names for run in store.runs_of(each, runs))
        if by_writer:
            _show_causes(stored, name)
        elif options.json:
            show_json({"runs": (run_document(run, options) for run in found)})
        else:
            for place, run in enumerate(found):
                show([*([""] if place else []), *dump_lines(run, options)])
            for run in _proofs_behind(stored, name, runs) if name else ():
                show(["", "An open finding rests on this earlier run:", *dump_lines(run, options)])


def _proofs_behind(stored: StoreView, tool: bytes, shown: int) -> list[Run]:
    """The runs behind a tool's open findings, if a run of another kind has come since."""
    latest = stored.store.runs_of(tool, shown)
    numbers = {finding.run for finding in stored.store.findings(tool) if finding.is_open}
    proofs = map(stored.load_run, sorted(numbers - {run.id for run in latest}, reverse=True))
    return [run for run in proofs if run and RunKind.of(run) != RunKind.of(latest[0])]


def _show_causes(stored: StoreView, tool: bytes | None) -> None:
    causes = by_cause(finding for finding in stored.store.findings() if finding.is_open)
    causes = [cause for cause in causes if tool is None or tool in cause.callers]
    causes.sort(key=lambda cause: -len(cause.callers))
    examples = (stored.load_run(cause.findings[0].run) for cause in causes)
    runs = (run_document(run, stored.options) for run in examples if run)
    lines = (line for pair in zip(causes, examples, strict=True) for line in cause_lines(*pair))
    document = {"writers": map(cause_document, causes), "runs": runs}
    show_either(stored.options.json, document, lines if causes else ["No open findings"])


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
    from tracer.report.blame import blame_document, blame_file, blame_lines, open_log, real_lines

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
) -> Status:
    """Say whether files are fresh through real runs, or only through dry runs.

    With no file, it takes each that a tool declares with `# doctor-artifact: PATH TTL`.
    Exits 0 if all are alive, 1 if one is forged or stale, and otherwise 2.

    Examples:
      meshtrace liveness
      meshtrace liveness --max-age 15m ~/.mesh/heartbeat.log
    """
    age = None if max_age is None else TIME.parse_flag(max_age, "--max-age")
    with open_store(flags, os.environ) as stored:
        named = [_in_watch(file, stored.options) for file in files or ()]
        asked = ages_asked_for(named, age, stored.options)
        found = [stored.liveness(*each, may_wait=True) for each in asked]
    document = {"files": [liveness_document(each) for each in found]}
    show_either(stored.options.json, document, liveness_lines(found, time.time()))
    return liveness_status(found)


@command()
def status(flags: Values) -> None:
    """Show coverage, open findings and blind spots.

    Examples:
      meshtrace status
      meshtrace status --json
    """
    from tracer.dropin.dotfiles import accusation_lines, old_accusations

    with open_store(flags, os.environ) as stored:
        view = stored.overview()
    old = old_accusations(view)
    if view.options.json:
        show_json(status_document(view) | {"old_accusations": [each._asdict() for each in old]})
    else:
        show([*status_lines(view), *accusation_lines(old)])


@command("jobs", WHAT_IF)
def plan(flags: Values) -> None:
    """Show the coming windows, from name to name.

    Examples:
      meshtrace plan
      meshtrace plan --window 45m --jobs 2
    """
    from tracer.report.forecast import build_plan, plan_document, plan_lines

    with open_store(flags, os.environ) as stored:
        planned = build_plan(stored.overview())
    show_either(stored.options.json, plan_document(planned), plan_lines(planned))


@command("jobs", WHAT_IF, "corpus_size", "seconds_per_tool")
def forecast(flags: Values) -> None:
    """Say how long a lap takes, and what would make it fit.

    Examples:
      meshtrace forecast
      meshtrace forecast --jobs 4
      meshtrace forecast --corpus-size 673 --seconds-per-tool 147.4 --window 45m
    """
    from tracer.report import forecast as outlook

    with open_store(flags, os.environ) as stored:
        corpus = None
        if stored.options.corpus_size is not None:
            corpus = Corpus()
            with suppress(Failure):
                corpus = scan(stored.options)
        view = stored.overview(corpus)
    forecasts = outlook.build_forecast(view), outlook.earlier_forecast(view)
    document = outlook.forecast_document(*forecasts) | {"quarantined": view.quarantined}
    lines = [*outlook.forecast_lines(*forecasts), *quarantine_lines(view.quarantined)]
    show_either(view.options.json, document, lines)


@command()
def report(
    flags: Values,
    output: Annotated[str, Option("-o", "--output", metavar="FILE", help="The page.")],
) -> None:
    """Write one HTML page of it all, which needs no network.

    It holds log lines and arguments, so only the tools' owner can read it.

    Examples:
      meshtrace report -o mesh.html
    """
    from tracer.report.page.render import render_page

    path = os.path.abspath(os.fsencode(output))
    with open_store(flags, os.environ) as stored:
        page = render_page(stored.overview(), stored.load_run)
    with os_errors(f"cannot write {output}", "give -o a file in a folder of yours"):
        if os.path.exists(path) and not os.path.isfile(path):
            raise OSError(0, "Not a regular file")
        publish(path, page.encode(), 0o600, stored.options.owner)
    show_either(stored.options.json, {"file": path}, [f"Wrote {plain(path)}"])

"""The command that needs no root to run a test: check."""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from tracer.cli.app import command
from tracer.config.options import CHECK_KEYS, Options, Values
from tracer.errors import Status
from tracer.report.runs import dump_lines, run_document, with_note_on_exemptions
from tracer.report.terminal import section, show_either
from tracer.results import RuleSet, Verdict
from tracer.system.stop import Stop
from tracer.text import counted, plain

if TYPE_CHECKING:
    from tracer.sweep.check import CheckResult

_OMITTED_LINES = 20


@command(*CHECK_KEYS)
def check(
    flags: Values,
    paths: Annotated[list[str] | None, Argument(metavar="[PATH]...")] = None,
    staged: Annotated[
        bool, Option("--staged", help="Take the scripts that git has staged, as staged.")
    ] = False,
) -> Status:
    """Run scripts' dry runs in a private copy of the watched folders, without root.

    A PATH is a script, or a folder of tools; with none, the tool folder is checked. Nothing is
    stored. Exits 1 for a forgery, and 2 if a test failed or could not be judged.

    Examples:
      meshtrace check --diff ./mesh-heartbeat
      meshtrace check --staged
      meshtrace check --watch . --rules net scripts/deploy.sh
    """
    stop = Stop()

    from tracer.sweep.check import Check, check_options

    options, environment = check_options(flags)
    result = Check(options, environment).run(list(map(os.fsencode, paths or ())), staged, stop)
    if options.rules is RuleSet.MESH:
        result.runs = list(map(with_note_on_exemptions, result.runs))
    document = {
        "backend": result.backend,
        "truncated": result.is_truncated,
        "runs": (run_document(run, options) for run in result.runs),
        "omitted": [
            {"tool": os.path.basename(path), "path": path, "reason": why}
            for path, why in result.omitted.items()
        ],
    }
    show_either(options.json, document, _lines(result, options))
    return result.status(options)


def _lines(result: "CheckResult", options: Options) -> Iterator[str]:
    for run in result.runs:
        yield from dump_lines(run, options)
    rows = [(plain(path), plain(why)) for path, why in result.omitted.items()]
    yield from section("Omitted", rows, _OMITTED_LINES)
    verdicts = [run.verdict for run in result.runs]
    counts = [f"{verdicts.count(each):,} {each}" for each in Verdict if each in verdicts]
    yield f"Checked {counted(len(verdicts), 'script')}" + ": " * bool(counts) + ", ".join(counts)
    if result.is_truncated:
        yield "TRUNCATED by a signal"

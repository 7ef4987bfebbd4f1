"""The callers whose dry runs still reach the real files, and how to protect each."""

import os
import re
import sys
from collections import defaultdict
from collections.abc import Mapping

from scheduler.state import DAY
from tracer import limits
from tracer.config.options import Options, default_state
from tracer.store.entries import ToolStatus, Unprotected
from tracer.system.paths import first_line
from tracer.text import command_line
from tracer.views.view import Time, View

_HOOKED = re.compile(rb"#!.*\b(bash|python[\d.]*)\b")
_WRAP_THE_JOB = "Start it with this line, or put `meshtrace protect --env`'s lines in its crontab."
_WRAP_EACH_TEST = "Have it start each test as this line does."
_NO_HOOK = "The hooks reach only bash and Python. Have it start each such test as this line does."


class UnprotectedCaller(View, frozen=True):
    """A program that has lately started dry runs on the real files."""

    caller: bytes  # its script, or else its name
    count: int  # of those runs
    tools: list[bytes]
    last: Time
    line: str  # the command that would protect them
    advice: str


def unprotected_callers(
    statuses: Mapping[bytes, ToolStatus], options: Options, now: float
) -> list[UnprotectedCaller]:
    """The busiest first."""
    by_caller: dict[bytes, dict[bytes, Unprotected]] = defaultdict(dict)
    for tool, status in statuses.items():
        for runs in status.unprotected:
            if runs.last > now - limits.UNPROTECTED_DAYS * DAY:
                by_caller[runs.caller][tool] = runs
    views = (_caller_view(caller, by_tool, options) for caller, by_tool in by_caller.items())
    return sorted(views, key=lambda view: (-view.count, view.caller))


def _caller_view(
    caller: bytes, by_tool: dict[bytes, Unprotected], options: Options
) -> UnprotectedCaller:
    latest = max(by_tool.values(), key=lambda runs: runs.last)
    unhooked = [runs for runs in by_tool.values() if not _HOOKED.match(first_line(runs.test[0]))]
    if latest.job and len(unhooked) < len(by_tool):
        command, advice = latest.job, _WRAP_THE_JOB
    else:
        command, advice = latest.test, _NO_HOOK if latest in unhooked else _WRAP_EACH_TEST
    if latest.declined:
        advice = f"`protect` declined, because {latest.declined}."
    state = () if options.state == default_state(options.owner) else (b"--state", options.state)
    # By its path, since cron's PATH lacks /usr/local/bin.
    line = (os.fsencode(os.path.abspath(sys.argv[0])), b"protect", *state, b"--", *command)
    count = sum(runs.count for runs in by_tool.values())
    return UnprotectedCaller(
        caller, count, sorted(by_tool), latest.last, command_line(line), advice
    )

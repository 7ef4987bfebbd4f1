"""What the script's flags ask for."""

import os
import time
from contextlib import nullcontext

from tracer.config.options import Flags
from tracer.dropin.board import Board
from tracer.dropin.dotfiles import old_lock
from tracer.dropin.formats import coverage_lines
from tracer.dropin.recording import CursorFile, Narrator
from tracer.dropin.settings import environment_of_caller, read_settings
from tracer.errors import Locked, Status
from tracer.outlets.choice import configured_outlets
from tracer.report.loading import open_reading
from tracer.report.terminal import say, show
from tracer.sweep.opening import Request, run_sweep
from tracer.system.stop import Stop
from tracer.text import plain, timestamp
from tracer.tracing.jobs import context_of


def show_coverage(flags: Flags, caller: int) -> Status:
    with open_reading(flags, environment_of_caller(caller)) as reading:
        show(coverage_lines(reading.overview()))
    return Status.OK


def sweep_as_of_old(flags: Flags, caller: int, tool: str | None, stop: Stop) -> Status:
    settings = read_settings(flags, environment_of_caller(caller))
    options = settings.options
    context = context_of(caller, options)
    cursor = CursorFile(settings) if settings.uses_cursor and tool is None else None
    listeners = [Narrator(), Board(settings, context), *configured_outlets(options)]
    request = Request(
        options,
        context,
        stop,
        [cursor, *listeners] if cursor else listeners,
        names=[] if tool is None else [os.fsencode(tool)],
        from_head=not settings.uses_cursor,
        prepare_store=cursor.take_over if cursor else None,
    )
    try:
        with old_lock(options) if tool is None else nullcontext():
            done = run_sweep(request)
    except Locked as locked:
        say(f"{timestamp(time.time())} test-forgery: SKIPPED, {plain(locked.cause)}")
        return locked.status
    return done.tally.status(bool(done.truncated))

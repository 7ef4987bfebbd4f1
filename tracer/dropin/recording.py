"""The old sweep's progress lines, tape and cursor file, kept up as the pass goes."""

import time
from dataclasses import replace

from scheduler.core import Start
from scheduler.state import ROTATION
from tracer.corpus.scan import Corpus
from tracer.dropin import dotfiles
from tracer.dropin.formats import Closing, forgery_rows
from tracer.dropin.settings import Settings
from tracer.report.terminal import say, show, show_json
from tracer.report.words import quarantine_lines
from tracer.results import Reason, Run
from tracer.store.writer import Writer
from tracer.sweep.state import Listener, Sweep
from tracer.text import plain, timestamp

_TAKEN_OVER = "old cursor taken over"


class Narrator(Listener):
    def starting(self, sweep: Sweep, start: Start) -> None:
        now, place = sweep.clock.now(), f"{sweep.started}/{len(sweep.state.agenda.queue)}"
        say(
            f"{timestamp(now.wall)} progress {place} {plain(start.name)} elapsed={now.elapsed:.0f}s"
        )

    def finished(self, sweep: Sweep, run: Run) -> None:
        now, tool = timestamp(time.time()), plain(run.tool)
        for row in forgery_rows(run):
            line = f"{now} FORGERY {tool} -> {plain(row.log)} writer={plain(row.writer)}"
            dotfiles.append_to_tape(sweep.options, line)
        if run.timed_out:
            bounds = f"timeout {run.limit:g}s, kill-after {sweep.options.kill_after:g}s"
            say(f"{now} bounded {tool} rc=124 ({bounds})")

    def closed(self, sweep: Sweep) -> None:
        closing = Closing(sweep)
        dotfiles.append_to_tape(sweep.options, closing.tape_line())
        for line in quarantine_lines(sweep.quarantined):
            say(line)
        if sweep.options.json:
            show_json(closing.document())
        else:
            show(closing.lines())


class CursorFile(Listener):
    """Kept current, so that the owner can go back to the old sweep without losing their place."""

    def __init__(self, settings: Settings) -> None:
        self._options = settings.options
        self._walking: set[bytes] = set()

    def take_over(self, store: Writer, corpus: Corpus) -> None:
        if store.fact(_TAKEN_OVER) or self._options.budget <= 0:
            return
        names = dotfiles.read_lines(self._options, dotfiles.CURSOR)
        # The last line may be torn, so a name that exists is preferred to it.
        known = [name for name in names if name in corpus.scripts] or names
        with store.transaction():
            if known:
                store.save_ledger(replace(store.snapshot().ledger, cursor=known[-1][:255]))
            store.save_fact(_TAKEN_OVER, True)

    def starting(self, sweep: Sweep, start: Start) -> None:
        if start.lane == ROTATION or start.name == sweep.state.ledger.cursor:
            self._walking.add(start.name)

    def finished(self, sweep: Sweep, run: Run) -> None:
        if run.tool in self._walking and run.shortfall is not Reason.INTERRUPTED:
            dotfiles.save_cursor(self._options, run.tool)

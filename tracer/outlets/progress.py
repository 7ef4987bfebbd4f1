"""Progress on stderr as plain lines, for cron and journals."""

import logging
import os
import sys
import time

from tracer.report.terminal import say
from tracer.report.words import verdict_words
from tracer.results import Run
from tracer.sweep.state import Listener, Sweep
from tracer.text import plain, span, timestamp

log = logging.getLogger(__name__)


def progress_listener() -> Listener:
    if not sys.stderr.isatty() or os.environ.get("TERM") == "dumb":
        return ProgressLines()
    from tracer.outlets.bar import ProgressBar  # Only a terminal pays for loading Rich.

    return ProgressBar()


class ProgressLines(Listener):
    def finished(self, sweep: Sweep, run: Run) -> None:
        place = f"{sweep.tally.verdicts.total()}/{len(sweep.state.agenda.queue)}"
        outcome = f"{plain(run.tool)} {verdict_words(run)} {span(run.seconds)}"
        say(f"{timestamp(time.time())} {place} {outcome}")


class Notices(Listener):
    def opened(self, sweep: Sweep) -> None:
        if (lost := sweep.state.lost_cursor) is not None:
            log.warning(
                "cursor %s no longer in the corpus; going back to the head, "
                "past the tools that this turn has reached",
                os.fsdecode(lost),
            )

"""What a pass reports as it goes: progress on stderr, the metrics file, and the summary."""

import atexit
import logging
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass

from scheduler.steps import seconds_left
from tracer.config.options import Options
from tracer.corpus.scan import Corpus
from tracer.outlets.notify import Notifier
from tracer.report.terminal import say, show_either
from tracer.report.text.runs import verdict_words
from tracer.report.text.sweeps import sweep_lines
from tracer.results import Run, Verdict
from tracer.store.writer import Writer
from tracer.sweep.state import Listener, Progress, SweepResult
from tracer.system.paths import publish
from tracer.system.stop import Stop
from tracer.text import plain, span, timestamp
from tracer.views.store import StoreView
from tracer.views.sweeps import sweep_view

log = logging.getLogger(__name__)

_FRAME_SECONDS = 0.2
# A rewrite of the metrics reads every tool, so a pass makes this many for forgeries, and this many
# for other results, whatever the size of the corpus.
_REWRITES = 20
_SHORTEST_PAUSE, _LONGEST_PAUSE = 1.0, 600.0


def terminal_outlets(options: Options) -> list[Listener]:
    is_screen = os.isatty(2) and os.environ.get("TERM") != "dumb"
    return [ProgressBar() if is_screen else ProgressLines(), Summary(options)]


class ProgressLines(Listener):
    """A line on stderr for each finished test."""

    def finished(self, sweep: Progress, run: Run) -> None:
        place = f"{sweep.finished}/{len(sweep.state.agenda.queue)}"
        outcome = f"{plain(run.tool)} {verdict_words(run)} {span(run.seconds)}"
        say(f"{timestamp(sweep.now.wall)} {place} {outcome}")


class ProgressBar(Listener):
    """A progress bar, for a terminal."""

    def __init__(self) -> None:
        # Imported here so that only a terminal pays for loading Rich.
        from rich import console, progress, table

        name = table.Column(no_wrap=True, overflow="ellipsis", ratio=1)
        self._progress = progress.Progress(
            progress.BarColumn(bar_width=24),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.fields[left]}", markup=False),
            progress.TextColumn("{task.description}", markup=False, table_column=name),
            console=console.Console(stderr=True, markup=False, emoji=False, highlight=False),
            # No thread, because the pass changes its user id as it goes.
            auto_refresh=False,
            transient=True,
            expand=True,
            redirect_stdout=False,
        )
        self._task = self._progress.add_task("", left="")
        self._drawn_at = 0.0

    def opened(self, sweep: Progress, store: Writer) -> None:
        self._progress.update(self._task, total=len(sweep.state.agenda.queue))
        self._progress.start()
        atexit.register(self._progress.stop)  # A failure must not leave the cursor hidden.

    def waiting(self, sweep: Progress) -> None:
        if time.monotonic() < self._drawn_at + _FRAME_SECONDS:
            return
        self._drawn_at = time.monotonic()
        state = sweep.state
        left = max(1.0, seconds_left(state, sweep.now))
        self._progress.update(
            self._task,
            completed=state.swept,
            description=", ".join(plain(run.name) for run in state.running),
            left=f"{'about' if state.costs.mean is not None else 'at most'} {span(left)} left",
            refresh=True,
        )

    def finished(self, sweep: Progress, run: Run) -> None:
        if run.verdict is Verdict.FORGERY:
            self._progress.console.print(f"{plain(run.tool)}: {verdict_words(run)}", style="red")

    def closed(self, sweep: SweepResult) -> None:
        self._progress.stop()
        atexit.unregister(self._progress.stop)


@dataclass
class Summary(Listener):
    """Prints the result when the pass closes."""

    _options: Options

    def closed(self, sweep: SweepResult) -> None:
        view = sweep_view(sweep, self._options)
        show_either(self._options.json, view, sweep_lines(view, self._options))


class MetricsFile:
    """The file for node_exporter. If it cannot be written, that is said once."""

    def __init__(self, path: bytes, options: Options) -> None:
        self._path, self._options = path, options
        self._has_warned = False

    def write(self, store: Writer, corpus: Corpus) -> None:
        from tracer.report.metrics import render_metrics  # prometheus_client is slow to load.

        content = render_metrics(StoreView(self._options, store).overview(corpus))
        try:
            publish(self._path, content, 0o644)
        except OSError as error:
            if not self._has_warned:
                path = os.fsdecode(self._path)
                log.warning("cannot write %s (%s); check --textfile", path, error.strerror)
            self._has_warned = True


class Textfile(Listener):
    """--textfile: keeps the metrics current, since the pass may be killed at any moment."""

    def __init__(self, path: bytes, options: Options) -> None:
        self._file = MetricsFile(path, options)
        self._forgeries = self._results_written = 0
        self._written_at = 0.0

    def opened(self, sweep: Progress, store: Writer) -> None:
        self._store = store
        self._write(sweep)

    def finished(self, sweep: Progress, run: Run) -> None:
        self._forgeries += run.verdict is Verdict.FORGERY
        if run.verdict is Verdict.FORGERY and self._forgeries <= _REWRITES:
            self._write(sweep)

    def waiting(self, sweep: Progress) -> None:
        share = (sweep.finished - self._results_written) / len(sweep.corpus.scripts)
        pause = _SHORTEST_PAUSE if share >= 1 / _REWRITES else _LONGEST_PAUSE
        if share and sweep.now.elapsed >= self._written_at + pause:
            self._write(sweep)

    def closed(self, sweep: SweepResult) -> None:
        self._write(sweep)

    def _write(self, sweep: Progress) -> None:
        self._file.write(self._store, sweep.corpus)
        self._results_written, self._written_at = sweep.finished, sweep.now.elapsed


def configured_outlets(options: Options, stop: Stop) -> Iterator[Listener]:
    if options.textfile:
        yield Textfile(options.textfile, options)
    if options.notify and options.budget > 0:
        yield Notifier(options.notify, options, stop)

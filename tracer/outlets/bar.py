"""Progress on a terminal: a bar with the time left."""

import atexit
import time

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Column

from scheduler.core import seconds_left
from tracer.report.words import verdict_words
from tracer.results import Run, Verdict
from tracer.sweep.state import Listener, Sweep
from tracer.text import plain, span

_FRAME_SECONDS = 0.2


class ProgressBar(Listener):
    def __init__(self) -> None:
        name = Column(no_wrap=True, overflow="ellipsis", ratio=1)
        self._progress = Progress(
            BarColumn(bar_width=24),
            MofNCompleteColumn(),
            TextColumn("{task.fields[left]}", markup=False),
            TextColumn("{task.description}", markup=False, table_column=name),
            console=Console(stderr=True, markup=False, emoji=False, highlight=False),
            # No thread, because the pass changes its user id as it goes.
            auto_refresh=False,
            transient=True,
            expand=True,
            redirect_stdout=False,
        )
        self._task = self._progress.add_task("", left="")
        self._drawn_at = 0.0

    def opened(self, sweep: Sweep) -> None:
        self._progress.update(self._task, total=len(sweep.state.agenda.queue))
        self._progress.start()
        atexit.register(self._progress.stop)  # A failure must not leave the cursor hidden.

    def waiting(self, sweep: Sweep) -> None:
        if time.monotonic() < self._drawn_at + _FRAME_SECONDS:
            return
        self._drawn_at = time.monotonic()
        state = sweep.state
        left = max(1.0, seconds_left(state, sweep.clock.now()))
        self._progress.update(
            self._task,
            completed=state.swept,
            description=", ".join(plain(run.name) for run in state.running),
            left=f"{'about' if state.mean_cost is not None else 'at most'} {span(left)} left",
            refresh=True,
        )

    def finished(self, sweep: Sweep, run: Run) -> None:
        if run.verdict is Verdict.FORGERY:
            self._progress.console.print(f"{plain(run.tool)}: {verdict_words(run)}", style="red")

    def closed(self, sweep: Sweep) -> None:
        self._progress.stop()
        atexit.unregister(self._progress.stop)

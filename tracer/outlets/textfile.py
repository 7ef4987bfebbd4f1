"""--textfile: keep a metrics file current during the pass, which may be killed at any moment."""

import logging
import os
import time

from tracer.report.metrics import render_metrics
from tracer.report.overview import build_overview
from tracer.results import Run, Verdict
from tracer.sweep.state import Listener, Sweep
from tracer.system.paths import publish

log = logging.getLogger(__name__)

_LEAST_PAUSE = 1.0
_PAUSE_PER_SECOND_SPENT = 100


class Textfile(Listener):
    def __init__(self, path: bytes) -> None:
        self._path = path
        self._is_stale = self._has_warned = False
        self._next_at = 0.0

    def opened(self, sweep: Sweep) -> None:
        self._write(sweep)

    def finished(self, sweep: Sweep, run: Run) -> None:
        self._is_stale = True
        if run.verdict is Verdict.FORGERY:
            self._write(sweep)

    def waiting(self, sweep: Sweep) -> None:
        if self._is_stale and time.monotonic() >= self._next_at:
            self._write(sweep)

    def closed(self, sweep: Sweep) -> None:
        self._write(sweep)

    def _write(self, sweep: Sweep) -> None:
        began = time.monotonic()
        overview = build_overview(sweep.options, sweep.corpus, sweep.store.snapshot(), time.time())
        content = render_metrics(overview)
        try:
            publish(self._path, content, 0o644)
        except OSError as error:
            if not self._has_warned:
                log.warning(
                    "cannot write %s (%s); check --textfile",
                    os.fsdecode(self._path),
                    error.strerror,
                )
            self._has_warned = True
        now = time.monotonic()
        self._is_stale = False
        self._next_at = now + max(_LEAST_PAUSE, (now - began) * _PAUSE_PER_SECOND_SPENT)

"""A pass as its listeners see it."""

import time
from dataclasses import dataclass, field

from scheduler.core import Start
from scheduler.state import Moment, State
from tracer.config.options import Options
from tracer.corpus.scan import Corpus
from tracer.results import Run
from tracer.store.writer import Writer
from tracer.sweep.outcome import Tally
from tracer.system.stop import Stop


@dataclass
class Clock:
    started: float = field(default_factory=time.time)
    _origin: float = field(default_factory=time.monotonic)

    def now(self) -> Moment:
        return Moment(time.time(), time.monotonic() - self._origin)


@dataclass
class Sweep:
    options: Options
    corpus: Corpus
    store: Writer
    stop: Stop
    backend: str
    clock: Clock
    state: State
    tally: Tally
    started: int = 0
    walked_to: bytes | None = None
    truncated: bool | None = None  # None until the pass has closed
    seconds: float = 0.0

    @property
    def quarantined(self) -> list[bytes]:
        return [name for name in self.corpus.scripts if self._is_quarantined(name)]

    def _is_quarantined(self, name: bytes) -> bool:
        record = self.state.records.get(name)
        return record is not None and record.quarantined


class Listener:
    """Told of each step after it is stored."""

    def opened(self, sweep: Sweep) -> None:
        pass

    def starting(self, sweep: Sweep, start: Start) -> None:
        pass

    def waiting(self, sweep: Sweep) -> None:
        pass

    def finished(self, sweep: Sweep, run: Run) -> None:
        pass

    def closed(self, sweep: Sweep) -> None:
        pass

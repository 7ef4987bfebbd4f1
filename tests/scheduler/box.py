"""A simulated box that drives the real scheduler, and keeps only what a driver would store."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from scheduler.opening import open_pass
from scheduler.passes import PassEnding, PassSample, sample_of
from scheduler.state import DAY, Ledger, Moment, PassSettings, PassState, Tool, ToolRecord
from scheduler.steps import Claimed, Close, Finished, PassEvent, Start, apply, next_step


@dataclass
class Pass:
    state: PassState
    starts: list[Start] = field(default_factory=list)
    results: list[bytes] = field(default_factory=list)
    close: Close | None = None  # None: it was killed
    seconds: float = 0.0

    @property
    def names(self) -> list[bytes]:
        return [start.name for start in self.starts]


class Box:
    def __init__(self, names: Iterable[bytes] = (), cost: float = 10.0, timeout: float = 30.0):
        self.timeout = timeout
        self.tools: dict[bytes, Tool] = {}
        self.takes: dict[bytes, float] = {}
        self.poison: set[bytes] = set()  # each kills the pass when it would have ended
        self.ledger = Ledger()
        self.records: dict[bytes, ToolRecord] = {}
        self.samples: list[PassSample] = []
        self.wall = 1.8e9
        self.watch: Callable[[PassState, PassEvent, PassState], None] | None = None
        for name in names:
            self.add(name, cost)

    def add(self, name: bytes, cost: float = 10.0, exclusive: bool = False) -> None:
        self.tools[name] = Tool(name, "v", self.timeout, exclusive)
        self.takes[name] = cost

    def remove(self, name: bytes) -> None:
        del self.tools[name]

    def edit(self, name: bytes) -> None:
        old = self.tools[name]
        self.tools[name] = Tool(name, old.digest + "'", old.timeout, old.exclusive)

    def open(self, settings: PassSettings) -> PassState:
        tools = list(self.tools.values())
        return open_pass(tools, self.ledger, self.records, settings, Moment(self.wall, 0.0))

    def quarantined(self) -> set[bytes]:
        """As the next pass will find them."""
        return {n for n, record in self.open(PassSettings(0)).records.items() if record.quarantined}

    def run(
        self,
        budget: float = 72000.0,
        kill_at: float = math.inf,
        jobs: int = 1,
        max_timeout: float = 300.0,
        from_head: bool = False,
    ) -> Pass:
        """One pass, and then a day goes by."""
        done = Pass(self.open(PassSettings(budget, jobs, max_timeout, from_head)))
        self.ledger, self.records = done.state.ledger, dict(done.state.records)
        ends: dict[bytes, tuple[float, float]] = {}
        now = Moment(self.wall, 0.0)
        while True:
            step = next_step(done.state, now)
            if isinstance(step, Close):
                assert not ends
                done.close = step
                break
            if isinstance(step, Start):
                seconds = min(self.takes[step.name], step.limit)
                ends[step.name] = (now.elapsed + seconds, seconds)
                done.starts.append(step)
                self._tell(done, Claimed(step, now))
                continue
            name = min(ends, key=ends.__getitem__)
            end, seconds = ends.pop(name)
            now = Moment(self.wall + min(end, kill_at), min(end, kill_at))
            if end > kill_at or name in self.poison:
                break
            done.results.append(name)
            self._tell(done, Finished(name, seconds, seconds < self.takes[name], now))
        done.seconds = now.elapsed
        ending = PassEnding.KILLED
        if done.close:
            ending = PassEnding.BUDGET if done.close.truncated else PassEnding.FINISHED
        self.samples.append(sample_of(done.state, self.wall, done.seconds, ending))
        self.wall += DAY
        return done

    def _tell(self, done: Pass, event: PassEvent) -> None:
        before, done.state = done.state, apply(done.state, event)
        self.ledger = done.state.ledger
        self.records[event.name] = done.state.records[event.name]
        if self.watch:
            self.watch(before, event, done.state)


def names(letters: str) -> list[bytes]:
    return [letter.encode() for letter in letters]


def spell(found: Iterable[bytes]) -> str:
    return b"".join(found).decode()

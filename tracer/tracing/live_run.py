"""A run from its start to its verdict, whoever started it and wherever it runs."""

import time
from dataclasses import dataclass

from tracer.attribution.exec_boundary import Root
from tracer.attribution.history import RunHistory
from tracer.containment.copy import Copy
from tracer.results import Ending, ProcessInfo, RunSource
from tracer.tracing.jobs import Invocation
from tracer.tracing.relays import Relays


@dataclass(eq=False)
class LiveRun:
    """A run that the engine has begun, and has not yet released."""

    invocation: Invocation
    history: RunHistory
    began: float  # wall time
    # Where it runs. None is on the real files.
    copy: Copy | None = None
    # Who started it
    source: RunSource = RunSource.SWEEP
    caller: ProcessInfo | None = None
    root: Root | None = None  # if it began with an exec in a process that we did not start

    has_control: bool = True  # whether the sources have reported every control so far
    ending: Ending | None = None
    relays: Relays | None = None

    @property
    def tree(self) -> int:
        return self.history.tree

    @property
    def is_ready(self) -> bool:
        """Whether it has ended, and the daemons that it talked to have had their time to act."""
        return self.relays is not None and self.relays.wait_until <= time.monotonic()

    def end(self, ending: Ending) -> None:
        self.ending, self.relays = ending, Relays(self.history, self.invocation.talks_to)

    def miss_control(self, why: str) -> None:
        self.has_control = False
        self.history.blind.append(why)

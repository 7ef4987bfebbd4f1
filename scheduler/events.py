"""The steps that the scheduler asks for, and the events that it is told of."""

from dataclasses import dataclass

from scheduler.state import Moment


@dataclass(frozen=True, slots=True)
class Start:
    """Apply `Claimed`, store the outcome, and only then spawn the tool."""

    name: bytes
    limit: float
    lane: str


@dataclass(frozen=True, slots=True)
class Wait:
    """Ask again when a run has ended."""


@dataclass(frozen=True, slots=True)
class Close:
    """Nothing is running and nothing more will start."""

    truncated: bool


@dataclass(frozen=True, slots=True)
class Claimed:
    start: Start
    now: Moment

    @property
    def name(self) -> bytes:
        return self.start.name


@dataclass(frozen=True, slots=True)
class Finished:
    name: bytes
    seconds: float
    timed_out: bool
    now: Moment


@dataclass(frozen=True, slots=True)
class Interrupted:
    """A signal ended the run, and ends the pass."""

    name: bytes
    now: Moment


Step = Start | Wait | Close
Event = Claimed | Finished | Interrupted

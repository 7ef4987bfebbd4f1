"""What is to be run, and what was run."""

from dataclasses import dataclass
from typing import NamedTuple

from tracer.runner.protocol import Launch


class Invocation(NamedTuple):
    """What was run and how to judge it, whoever started it."""

    tool: bytes
    digest: str | None
    executable: bytes
    argv: tuple[bytes, ...]
    folder: bytes
    limit: float
    ok_exit: tuple[int, ...]
    repeat: tuple[bytes, ...]  # the command that traces it again


@dataclass(frozen=True)
class Job:
    """A run for a session to start."""

    tool: bytes
    digest: str | None
    launch: Launch
    ok_exit: tuple[int, ...]
    repeat: tuple[bytes, ...]
    contain: bool = False
    diff: bool = False
    talks_to: tuple[bytes, ...] = ()  # globs of the daemons whose writes leave no doubt

    @property
    def invocation(self) -> Invocation:
        launch = self.launch
        return Invocation(
            self.tool,
            self.digest,
            launch.executable,
            launch.argv,
            launch.folder,
            launch.limit,
            self.ok_exit,
            self.repeat,
        )

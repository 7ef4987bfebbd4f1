"""What a session is asked to trace."""

from dataclasses import dataclass

from tracer.runner.protocol import Launch


@dataclass(frozen=True)
class Job:
    tool: bytes
    digest: str | None
    launch: Launch
    ok_exit: tuple[int, ...]
    repeat: tuple[bytes, ...]
    contain: bool = False
    diff: bool = False
    talks_to: tuple[bytes, ...] = ()  # globs of the daemons whose writes leave no doubt

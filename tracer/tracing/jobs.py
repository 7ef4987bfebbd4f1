"""What is to be run, and with which settings."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from tracer.events import Event, FileId
from tracer.results import BackendName
from tracer.runner.protocol import Launch, Setup
from tracer.system.owner import Owner


class EventSink(NamedTuple):
    """Gets every event of a session, effects included."""

    add: Callable[[list[Event]], None]
    ignored: FileId  # a file whose changes are no effects


class TraceSettings(NamedTuple):
    """What holds for all the runs of one command."""

    owner: Owner
    watch: tuple[bytes, ...]
    control_dir: bytes | None = None
    backend: BackendName = "auto"
    spare: tuple[bytes, ...] = ()
    copy_dir: bytes = b"/var/tmp"
    sink: EventSink | None = None
    masked: tuple[bytes, ...] = ()  # without root: sudo and its like, which are covered

    @property
    def setup(self) -> Setup:
        """Without root nothing watches the real folders, so they get no control."""
        folders = (self.control_dir,) if self.control_dir else self.watch
        return Setup(self.owner, () if os.geteuid() else folders, self.spare)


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
    talks_to: tuple[bytes, ...] = ()  # globs of the daemons whose writes leave no doubt
    with_diff: bool = False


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
    talks_to: tuple[bytes, ...] = ()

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
            self.talks_to,
            self.diff,
        )

"""What is to be run, and with which settings."""

from collections.abc import Callable, Mapping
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
    is_traced: bool = True  # by the kernel; otherwise only each run's copy is looked at
    stdin: int | None = None  # a descriptor for the tests' standard input
    supplied: tuple[bytes, ...] = ()  # missing folders that a contained run is to find empty

    @property
    def setup(self) -> Setup:
        """Without a tracer nothing watches the real folders, so they get no control."""
        folders = (self.control_dir,) if self.control_dir else self.watch
        return Setup(self.owner, folders if self.is_traced else (), self.spare, self.stdin)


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
    environment: Mapping[bytes, bytes] = {}  # empty if it is not known
    hides_private: bool = False  # The result is printed, and not kept in the owner's store.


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
    hides_private: bool = False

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
            launch.environment,
            self.hides_private,
        )

"""What backends report. Times are CLOCK_MONOTONIC nanoseconds, and a tree is a run's number."""

from collections.abc import Callable, Iterable, Iterator
from enum import Enum, IntFlag, StrEnum, auto
from typing import NamedTuple

from msgspec import Struct

from tracer.results import ProcessInfo, SentSignal

Names = tuple[bytes, ...]
FILE_TIME_TICK = 20_000_000  # File times lag the clock by less than this many nanoseconds.
UNKNOWN_PID = -1  # a pid file was written, and could not be read afterwards


class Action(StrEnum):
    """What a source saw a process do to a file. The probes get these as OP_ constants."""

    # Once proved, each of these is the `Op` of the same name.
    WRITE = auto()
    TRUNCATE = auto()
    TOUCH = auto()
    CREATE = auto()
    REPLACE = auto()
    DELETE = auto()
    METADATA = auto()
    # Evidence only: the rules turn these into one of the above, or into a doubt.
    MOVE_IN = auto()
    MOVE_OUT = auto()
    CARRIED_IN = auto()  # it came with a folder that was moved
    NEW_INODE = auto()  # created, and not yet named
    MADE_HERE = auto()  # created in the folder that holds it now, wherever that was then
    MOVED_ANYWHERE = auto()  # renamed or linked, to a place that the probes don't know
    ENTRIES_MOVED = auto()  # of a folder: something was renamed or linked into or out of it
    STORE = auto()  # through a shared mapping
    ALTER = auto()  # content changed by an unknown number of bytes
    WRITE_STARTED = auto()  # a write call set the mtime, whether or not it then wrote
    POSSIBLE_WRITE = auto()  # mapped writable, or used in a call whose effect is unknown
    OPEN = auto()
    OPEN_WRITABLE = auto()  # fanotify reports this when the file is closed
    CLOSE_READ = auto()
    OUTPUT = auto()  # written through the stdout or stderr that an observed run was started with
    # By an observed run's first process, after its exec.
    ROOT_CREATED = auto()
    ROOT_MOVED = auto()
    ROOT_REMOVED = auto()


class Sight(IntFlag):
    """What a backend can see on one filesystem, beyond what fanotify reports."""

    NONE = 0
    INODES = auto()  # the filesystem itself names the changed file, so no descriptor can mislead
    WRITES = auto()  # writes through mappings, asynchronous I/O and calls that fail half way
    TOUCHES = auto()  # whether a change of attributes set the mtime
    NEW_FOLDERS = auto()  # what the tree does in a folder that has no mark yet
    ALL = INODES | WRITES | TOUCHES | NEW_FOLDERS


class Condition(Enum):
    """A fact about a file that is no process's action."""

    UNWATCHED = auto()  # it was already in its new folder when that got its mark
    EMPTIED = auto()  # a new folder that lost an entry before it had a mark
    NEW_LINK_TARGET = auto()  # a link came to lead to it before it had a mark
    RETARGETED = auto()  # a link that leads elsewhere, because a step of its path has changed
    UNREPORTED = auto()  # it changed, and nobody was reported to change it
    UNCERTAIN_PID = auto()  # a process changed it that may or may not be in the tree
    PROXY = auto()  # a kernel thread or a FUSE server changed it
    REFUSED = auto()  # a call on it failed, or went otherwise, only because the run was contained
    STALE = auto()  # a contained run may have missed another program's change to it
    AFTER_DIFFERENCE = auto()  # a contained run changed it only after one of those two
    BYPASSED = auto()  # the real file changed, and a run without a tracer could reach it
    UNMAPPED = auto()  # its owner or group keeps an overlay without root from copying it
    HELD_BY_OUTSIDER = auto()  # open or mapped, with the right to write
    MAPPED_BY_OUTSIDER = auto()
    REDIRECTED = auto()  # an observed run was started with its output going there


class FileId(NamedTuple):
    """A file, whatever its names. The generation tells it from a later file with its number."""

    device: int
    inode: int
    generation: int


class LinkTarget(NamedTuple):
    """Where a symbolic link leads."""

    text: bytes
    path: bytes  # with every link on the way resolved
    is_storage: bool  # a regular file or a folder


class FileState(NamedTuple):
    """A file at one moment."""

    mode: int
    owner: tuple[int, int]
    device: int
    inode: int
    size: int
    mtime: int
    atime: int
    ctime: int
    checksum: int | None = None  # only where a store through a mapping moves no time
    target: LinkTarget | None = None


class Birth(NamedTuple):
    """Who forked a process, and when by CLOCK_BOOTTIME."""

    parent: int
    at: int


class Forked(Struct, frozen=True, gc=False):
    tree: int
    pid: int
    parent: int
    at: int
    vacated: int = 0  # when the last holder of this pid exited, if known


class Execed(Struct, frozen=True, gc=False):
    tree: int
    pid: int
    comm: bytes | None
    argv: tuple[bytes, ...] | None
    at: int = 0


class Exited(Struct, frozen=True, gc=False):
    pid: int
    at: int
    status: int = 0  # as wait() gives it, if the backend knows


class Reused(Struct, frozen=True, gc=False):
    """A process outside every tree got a former member's pid."""

    pid: int
    at: int


class Traced(Struct, frozen=True, gc=False):
    """A probe saw a member act on a file. With pid 0, an outsider removed a member's new file."""

    tree: int
    pid: int
    op: Action
    file: FileId
    folder: FileId | None = None  # the nearest watched folder above the file
    path: bytes = b""  # below that folder
    sample: bytes = b""


class BytesWritten(Struct, frozen=True, gc=False):
    """The sum of the writes that began with `first`."""

    first: Traced
    size: int
    ranges: tuple[tuple[int, int], ...] = ()
    clipped: bool = False


class FanotifyEvent(Struct, frozen=True, gc=False):
    """fanotify saw a process act on a file. Without root, the run's copy gives the same events.

    `names` are those that it gave or took away, or else all that the file had at the time.
    """

    pid: int
    ops: frozenset[Action]
    file: FileId
    names: Names
    type: int = 0  # as in st_mode, or 0 if it was gone before anyone looked
    named_pid: int = 0  # the pid that it held before this event, if it is a pid file


class FanotifyBatch(Struct, frozen=True):
    """A batch of fanotify's events, which have no times, and the interval that holds them all."""

    since: int
    until: int
    reports: list[FanotifyEvent]
    tree: int | None = None  # the run in whose private copy they happened, if in one


class ConditionFound(Struct, frozen=True, gc=False):
    """The watcher found a file in some condition."""

    condition: Condition
    file: FileId
    names: Names
    type: int = 0
    # If UNWATCHED, the folders above it, nearest first. If RETARGETED, the links on its way.
    folders: tuple[FileId, ...] = ()


class Contacted(Struct, frozen=True, gc=False):
    """A member sent data. That woke a process outside the tree, or went into a queue."""

    tree: int
    at: int  # by CLOCK_BOOTTIME
    channel: int  # the inode number of the FIFO or socket that it sent on
    queue: int = 0  # that of the FIFO, or of the socket at the other end
    process: ProcessInfo | None = None
    program: bytes = b""
    pipeline: Birth | None = None  # of the pipeline that the process's stdout goes into


class Changed(Struct, frozen=True, gc=False):
    """A member's system call on a file, wherever that is. No verdict rests on these."""

    pid: int
    at: int
    op: Action  # OPEN for the old name in a link; MOVE_IN for a new name that was surely free
    path: bytes
    size: int
    opened: int  # when a member opened the file, if the call was on a descriptor
    is_new_name: bool  # the new name of the file in this process's previous event


class Addressed(Struct, frozen=True, gc=False):
    """A member connected or sent to a socket address, or bound it."""

    address: bytes
    is_bound: bool


class MissedEffects(Struct, frozen=True):
    """Effects were dropped. No verdict depends on them."""

    count: int


class Control(Struct, frozen=True):
    """A source reported a write to a nameless file, which is how a supervisor tests it."""

    source: str
    pid: int
    folder: FileId | None = None


class Lost(Struct, frozen=True):
    """Events were dropped at this stage, such as the ring or fanotify's queue."""

    stage: str
    count: int
    tree: int | None = None  # None: it may have been any run's


class Blind(Struct, frozen=True):
    """Tracing was not working, so any change by a run under way may have been missed."""

    why: str


ProcessEvent = Forked | Execed | Exited | Reused
Effect = Changed | Addressed | SentSignal | MissedEffects
Event = (
    ProcessEvent
    | Traced
    | BytesWritten
    | FanotifyBatch
    | ConditionFound
    | Contacted
    | Effect
    | Control
    | Lost
    | Blind
)


def reported_pids(events: Iterable[Event]) -> Iterator[int]:
    """The pid in each of fanotify's reports among these events."""
    for event in events:
        if isinstance(event, FanotifyBatch):
            yield from (report.pid for report in event.reports)


class Settlement(Struct, frozen=True):
    """The last events of a tree, and what the backend could see during its run."""

    events: list[Event] = []
    sight: dict[int, Sight] = {}  # by device: what held for the whole run
    notes: list[str] = []
    # Set if a fork may have been missed: whether a pid is known to be outside the tree.
    is_outsider: Callable[[int], bool] | None = None
    undecoded_pids: frozenset[int] = frozenset()  # members whose records were never needed

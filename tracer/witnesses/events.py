"""What witnesses say. Times are CLOCK_MONOTONIC nanoseconds; a tree is a supervisor's number."""

from enum import IntEnum, auto
from typing import NamedTuple

from msgspec import Struct

CONTROL_NAME = b".meshtrace-control"


class Act(IntEnum):
    # From either witness
    CREATE = auto()
    # From fanotify
    MODIFY = auto()
    ATTRIB = auto()
    DELETE = auto()
    MOVE_OUT = auto()
    MOVE_IN = auto()
    OPEN = auto()
    CLOSE_READ = auto()
    CLOSE_WRITE = auto()
    FOUND = auto()  # it was already there when its new folder got its mark
    UNSEEN = auto()  # anyone may have changed it unreported, as through a link with no mark yet
    # From eBPF; bpf.records.Kind explains them
    WRITE = auto()
    STORE = auto()
    ALTER = auto()
    TRUNCATE = auto()
    TOUCH = auto()
    ARRIVE = auto()
    OPEN_WRITE = auto()
    EXPOSE = auto()
    MADE = auto()


class Stamp(NamedTuple):
    """The state of a file. `content` is a checksum, where timestamps cannot be trusted."""

    mode: int
    inode: int
    size: int
    mtime: int
    atime: int
    ctime: int
    content: int | None = None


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


class Exited(Struct, frozen=True, gc=False):
    pid: int
    at: int


class Reused(Struct, frozen=True, gc=False):
    """A process outside every tree got a former member's pid."""

    pid: int
    at: int


class Obscured(Struct, frozen=True, gc=False):
    """A member used a way of changing files that eBPF cannot follow."""

    tree: int
    pid: int
    by_path: bool  # a call by path on an unnamed file; otherwise asynchronous or 32-bit I/O


class Acted(Struct, frozen=True, gc=False):
    """eBPF saw a member act on a file. No path: it used a name outside the watched folders."""

    tree: int
    pid: int
    act: Act
    path: bytes | None
    inode: int
    sample: bytes = b""


class Counted(Struct, frozen=True, gc=False):
    """The sum of the writes that an earlier `Acted` announced."""

    first: Acted
    size: int
    ranges: tuple[tuple[int, int], ...] = ()
    clipped: bool = False


class Made(Struct, frozen=True, gc=False):
    """eBPF saw this process create a found file, in the folder that holds it now."""

    pid: int
    path: bytes
    inode: int


class Notice(Struct, frozen=True, gc=False):
    """fanotify saw some process act on a watched path."""

    pid: int
    acts: frozenset[Act]
    path: bytes
    inode: int = 0
    regular: bool = True


class Noticed(Struct, frozen=True):
    """fanotify gives no times, so notices come with the interval in which they all happened."""

    since: int
    until: int
    notices: list[Notice]


class Control(Struct, frozen=True):
    witness: str
    tree: int
    path: bytes


class Lost(Struct, frozen=True):
    stage: str
    count: int
    tree: int | None = None  # None: it may have been any run's


class Blinded(Struct, frozen=True):
    why: str


Event = (
    Forked
    | Execed
    | Exited
    | Reused
    | Obscured
    | Acted
    | Counted
    | Made
    | Noticed
    | Control
    | Lost
    | Blinded
)

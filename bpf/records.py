"""What the probes send through the ring, and the constants that both sides share."""

import struct
from enum import IntEnum, auto
from typing import NamedTuple

ARGV_BYTES = 4096
PATH_BYTES = 4096
SAMPLE_BYTES = 256
MAX_DEPTH = 66
MAX_RANGES = 1000


class Kind(IntEnum):
    FORK = auto()
    EXEC = auto()
    EXIT = auto()
    REUSE = auto()  # a process outside every tree got a former member's pid
    OPAQUE = auto()  # asynchronous I/O or 32-bit calls: the process can write past the probes
    UNPLACED = auto()  # a call by path succeeded, and the filesystem did not say on which file
    RANGE = auto()
    # From here on, records are about a file.
    WRITE = auto()
    STORE = auto()  # a page was dirtied outside any write call
    ALTER = auto()  # content changed by an unknown number of bytes
    CREATE = auto()
    TRUNCATE = auto()
    TOUCH = auto()
    ARRIVE = auto()  # renamed, linked or made by mknod
    OPEN = auto()  # for writing
    EXPOSE = auto()  # mapped shared, or a write failed after it may have moved the mtime


SHARED_CONSTANTS = {f"KIND_{kind.name}": kind.value for kind in Kind} | {
    "ARGV_BYTES": ARGV_BYTES,
    "PATH_BYTES": PATH_BYTES,
    "SAMPLE_BYTES": SAMPLE_BYTES,
    "MAX_DEPTH": MAX_DEPTH,
    "MAX_RANGES": MAX_RANGES,
}

HEAD = struct.Struct("IIIIQQ")
TALLY = struct.Struct("QQQQ")
_KEY_END = HEAD.size + 40
_COMM_END = HEAD.size + 16


class Record(NamedTuple):
    """See `struct head` in the C source for what the three loose fields hold for each kind."""

    kind: int
    tree: int
    pid: int
    small: int
    first: int
    second: int
    raw: bytes

    @property
    def comm(self) -> bytes:
        return self.raw[HEAD.size : _COMM_END].partition(b"\0")[0]

    @property
    def argv(self) -> tuple[bytes, ...] | None:
        packed = self.raw[_COMM_END:]
        return tuple(packed.removesuffix(b"\0").split(b"\0")) if packed else None

    @property
    def tally_key(self) -> bytes:
        return self.raw[HEAD.size : _KEY_END]

    @property
    def sample(self) -> bytes:
        """The first bytes of the first write, from the writer's own buffer."""
        return self.raw[_KEY_END : _KEY_END + self.second]

    @property
    def names(self) -> list[bytes]:
        """The path below the anchor, outermost name first."""
        return self.raw[_KEY_END + SAMPLE_BYTES :].split(b"\0")[-2::-1]


class Tally(NamedTuple):
    """One thread's writes to one file. `start` and `end` are its last range."""

    total: int
    start: int
    end: int
    ranges: int

"""The layouts and constants that the probes share with Python. The C header is made from them."""

import ctypes
import struct
from collections.abc import Iterator
from ctypes import Structure, c_char, c_uint8, c_uint32, c_uint64
from enum import IntEnum, auto
from typing import Any

ARGV_BYTES = 4096
PATH_BYTES = 4096
SAMPLE_BYTES = 256
MAX_DEPTH = 66
MAX_RANGES = 1000
PID_SLOTS = 65536
PROGRAM_SLOTS = 16
EXT4_MAGIC = 0xEF53
WORD_BYTES = 32
SEARCHED_WORDS = 16
CALLERS = 6
KEPT_EXECS = 16384
MAX_REPEATS = 20_000


class RecordType(IntEnum):
    """The first field of each record in the ring."""

    FORK = auto()
    EXEC = auto()
    EXIT = auto()
    REUSE = auto()  # a process outside every tree got a former member's pid
    FILE = auto()
    RANGE = auto()
    START = auto()  # a process that may be a dry run has become a tree's root
    CONTACT = auto()
    CHANGE = auto()
    CONNECT = auto()
    BIND = auto()
    SIGNAL = auto()


_HEAD = (("type", c_uint32), ("tree", c_uint32), ("pid", c_uint32))


class FileKey(Structure):
    """A file's identity, with the kernel's own encoding of the device."""

    _fields_ = (("device", c_uint32), ("generation", c_uint32), ("inode", c_uint64))


class TallyKey(Structure):
    """One thread's changes of one kind to one file. By thread, so that sums need no lock."""

    _fields_ = (
        ("file", FileKey),
        ("thread", c_uint64),
        ("started", c_uint64),
        # A hash, for filesystems whose generation is always 0. Or one of StartRecord's streams.
        ("name", c_uint64),
        ("op", c_uint64),
    )


class Tally(Structure):
    """The sum of those changes. `start` and `end` are the last range written."""

    _fields_ = (
        ("total", c_uint64),
        ("start", c_uint64),
        ("end", c_uint64),
        ("ranges", c_uint32),
        ("partial", c_uint32),  # the last copy, if it was cut short and may be repeated
    )


class TreeStatus(Structure):
    """What the probes lost or could not see in one tree."""

    _fields_ = (
        ("lost_in_ring", c_uint64),
        ("lost_in_maps", c_uint64),
        # Indexed by a mask of SEES_ bits: set if a system call evaded those kinds of tracing.
        # An array, because members on two CPUs could not safely update a single mask.
        ("unseen", c_uint8 * 16),
        ("skipped", c_uint8 * PROGRAM_SLOTS),  # set for each program that was skipped for a member
    )


class PidSlot(Structure):
    """The last fork or exit among the pids that share a slot."""

    _fields_ = (
        ("at", c_uint64),
        ("born", c_uint64),  # by CLOCK_BOOTTIME
        ("pid", c_uint32),
        ("tree", c_uint32),
        ("parent", c_uint32),  # at its fork
        ("exited", c_uint32),
    )


class ProcessRecord(Structure):
    """FORK, EXIT or REUSE."""

    _fields_ = (
        *_HEAD,
        ("parent", c_uint32),
        ("key", c_uint64),  # in the map of members
        ("at", c_uint64),
        ("vacated", c_uint64),  # when the pid's last holder exited
        ("status", c_uint64),  # of an exit, as wait() gives it
    )


class ExecRecord(Structure):
    """Followed by argv."""

    _fields_ = (*_HEAD, ("padding", c_uint32), ("at", c_uint64), ("comm", c_char * 16))


class Caller(Structure):
    _fields_ = (("pid", c_uint32), ("comm", c_char * 16))


class StartRecord(Structure):
    """Followed by the executed file's name, the working folder innermost name first, and argv."""

    _fields_ = (
        *_HEAD,
        ("outer", c_uint32),  # the tree that it was in, or 0
        ("key", c_uint64),
        ("at", c_uint64),
        ("streams", c_uint64 * 2),  # the addresses of its open stdout and stderr, if regular files
        ("stream_files", FileKey * 2),
        ("callers", Caller * CALLERS),  # its parent first
        ("argv_at", c_uint32),
        ("is_supervised", c_uint32),
    )


class ProcessEntry(Structure):
    """Any process on the machine, and the exec that it runs."""

    _fields_ = (
        ("exec", c_uint64),
        ("execs", c_uint64),  # the kernel's own count, which shows if the probes missed one
        ("born", c_uint64),
        ("ended", c_uint64),  # 0 while it runs
        ("input", c_uint64),  # the key of its stdin when it ended
        ("pid", c_uint64),
    )


class OutputEntry(Structure):
    """A pipe or a regular file behind stdout or stderr."""

    _fields_ = (
        ("key", c_uint64),
        ("fed_before", c_uint64),
        ("appends", c_uint32),
        ("is_inherited", c_uint32),
    )


class ExecEntry(Structure):
    """Any exec on the machine. Long texts are cut, and `cwd` has its innermost name first."""

    _fields_ = (
        ("pid", c_uint32),
        ("parent", c_uint32),
        ("previous", c_uint64),
        ("input", c_uint64),
        ("outputs", OutputEntry * 2),
        ("cwd_bytes", c_uint32),
        ("argv_bytes", c_uint32),
        ("comm", c_char * 16),
        ("program", c_char * 256),
        ("cwd", c_uint8 * 192),
        ("argv", c_uint8 * 400),
    )


class FileRecord(Structure):
    """The first change in a tally. Followed by the path below `folder`, innermost name first."""

    _fields_ = (
        *_HEAD,
        ("sampled", c_uint32),
        ("key", TallyKey),
        ("folder", FileKey),  # the nearest watched folder above the file, or zeros
        ("sample", c_uint8 * SAMPLE_BYTES),
    )


class RangeRecord(Structure):
    """A range of bytes that a tally has moved on from."""

    _fields_ = (
        *_HEAD,
        ("padding", c_uint32),
        ("key", TallyKey),
        ("start", c_uint64),
        ("end", c_uint64),
    )


class ContactRecord(Structure):
    """A member sent data, which woke the outsider `pid` or else went into `queue`."""

    _fields_ = (
        *_HEAD,
        ("pipeline_parent", c_uint32),  # who made the pipe on that outsider's stdout, or 0
        ("pipeline_born", c_uint64),
        ("at", c_uint64),  # both by CLOCK_BOOTTIME
        ("channel", c_uint64),  # the inode number of the FIFO or socket that it sent on
        ("queue", c_uint64),  # that of the FIFO, or of the socket at the other end
        ("comm", c_char * 16),
    )


class EffectRecord(Structure):
    """CONNECT or BIND, followed by a sockaddr. Or CHANGE, followed by a path in parts.

    Those are the path that the call was given, and the place that it starts from, innermost name
    first.
    """

    _fields_ = (
        *_HEAD,
        ("op", c_uint32),
        ("at", c_uint64),
        ("opened", c_uint64),  # when a member opened the file, if the call was on a descriptor
        ("number", c_uint64),  # bytes written, or the port that was bound
        ("is_new_name", c_uint64),  # it renames the file of this process's previous record
    )


class SignalRecord(Structure):
    """`pid` and `comm` are those of the process that got the signal."""

    _fields_ = (*_HEAD, ("signal", c_uint32), ("comm", c_char * 16))


_C_TYPES = {c_char: "char", c_uint8: "u8", c_uint32: "u32", c_uint64: "u64"}


def as_struct(layout: Any) -> struct.Struct:
    """A layout of numbers and text for `struct`, which reads it several times faster."""
    codes = (
        f"{kind._length_}s" if issubclass(kind, ctypes.Array) else kind._type_
        for _, kind in layout._fields_
    )
    return struct.Struct("".join(codes))


def defines(numbers: dict[str, int]) -> str:
    return "".join(f"#define {name} ({value})\n" for name, value in numbers.items())


def header(constants: dict[str, int]) -> str:
    """C declarations of the numbers and structs in this module, and of the given constants."""
    shared = {name: value for name, value in globals().items() if not name.startswith("_")}
    numbers = {name: value for name, value in shared.items() if isinstance(value, int)}
    numbers |= {f"RECORD_{each.name}": each.value for each in RecordType} | constants
    lines = [defines(numbers)]
    for name, layout in shared.items():
        if layout in Structure.__subclasses__():
            lines.append(f"struct {name} {{ {' '.join(_fields(layout))} }};")
    return "\n".join([*lines, ""])


def _fields(layout: Any) -> Iterator[str]:
    for name, kind in layout._fields_:
        if issubclass(kind, ctypes.Array):
            kind, name = kind._type_, f"{name}[{kind._length_}]"
        yield f"{_C_TYPES.get(kind, 'struct ' + kind.__name__)} {name};"

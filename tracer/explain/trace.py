"""The line trace: the hooks that make bash and Python write it, and reading it back.

A record is fields that each begin with a NUL, the last of which is a newline. They are its kind,
the wall time in microseconds, the pid, Python's thread or bash's `$?`, the working folder and a
text. Then come the stack's files, its functions and its lines, each innermost first.
"""

import os
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from enum import Enum
from functools import lru_cache
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from tracer import limits
from tracer.containment.storage import copies_folder, is_nearly_full
from tracer.errors import os_errors
from tracer.events import FileId
from tracer.runner.calls import Calls
from tracer.runner.protocol import Launch
from tracer.system.owner import Owner
from tracer.text import plain

_HOOKS = Path(__file__).parent / "hooks"
_RECORD_BYTES = limits.MIB
_CLOCK_STEP = 1_000_000


class Kind(Enum):
    """What a record announces."""

    BASH = b"bash"  # a command; the text is its first line
    PYTHON = b"python"  # a line
    CALL = b"call"  # of Python, on the file that the text names, or with none to start a process
    LOG = b"log"  # Python's `logging` is about to write to the file that the text names
    GAP = b"gap"  # Python is about to run the code that the text names, and gives no lines for it
    STOP = b"stop"  # bash traces no further, because of the command in the text


class StackLevel(NamedTuple):
    """One level of a stack, as the interpreter gave it."""

    file: bytes
    function: bytes
    line: int


class Record(NamedTuple):
    """A record without its time and process, so that a loop's records are one object."""

    kind: Kind
    context: bytes  # bash's `$?`; or Python's thread, and in a call the running pytest test
    folder: bytes
    text: bytes
    places: tuple[StackLevel, ...]


@contextmanager
def open_trace(parent: bytes, watch: Iterable[bytes], owner: Owner) -> Iterator["Trace"]:
    with copies_folder(parent, watch) as folder, open(folder + b"/trace", "x+b") as file:
        os.fchown(file.fileno(), owner.uid, owner.gid)
        os.fchmod(file.fileno(), 0o600)
        os.chmod(folder, 0o711)
        cause = f"{owner.name} cannot reach the line trace in {plain(parent)}"
        with os_errors(cause, "name another folder with --copy-dir"), owner.acting():
            os.stat(folder + b"/trace")
        yield Trace(folder, file.fileno())


class Trace:
    """One run's trace file, which the hooks append to."""

    def __init__(self, folder: bytes, descriptor: int) -> None:
        self.folder, self._descriptor, self.call_log = folder, descriptor, folder + b"/calls"
        status = os.fstat(descriptor)
        self.file = FileId(status.st_dev, status.st_ino, 0)
        self.count = 0  # of the records read
        # From when on records may be missing, and why.
        self.broken_at, self.broken_by = float("inf"), ""
        self._offset = _clock_offset()

    def added_to(self, launch: Launch, mode: Literal["depth", "brief"] | None = None) -> Launch:
        """Put the hooks in place, and add what makes the interpreters load them.

        hooks/lines.py describes the modes.
        """
        script, theirs = (_HOOKS / "lines.bash").read_bytes(), launch.environment
        if own := theirs.get(b"BASH_ENV"):
            # bash expands this name as if it stood in double quotes, and does not search PATH.
            own = b'"%s%s"' % (b"./" * (own[:1] not in b"/$`"), own.replace(b'"', b'\\"'))
            script += b"if { [[ -e %s ]]; } 2>/dev/null; then . %s; fi\n" % (own, own)
        hook, python = self.folder + b"/lines.bash", self.folder + b"/python"
        os.mkdir(python)
        os.chmod(python, 0o755)
        # The second name is loaded if the test has put its own sitecustomize in front of ours.
        files = dict.fromkeys(
            (python + b"/sitecustomize.py", python + b"/usercustomize.py"),
            (_HOOKS / "lines.py").read_bytes(),
        )
        files[self.call_log] = b""
        if mode:
            files[python + b"/" + mode.encode()] = b""
        for path, content in (files | {hook: script}).items():
            Path(os.fsdecode(path)).write_bytes(content)
            os.chmod(path, 0o600 if path == self.call_log else 0o644)
        added = {
            b"BASH_ENV": re.sub(rb"[$`\\]", rb"\\\g<0>", hook),
            b"PYTHONPATH": b":".join(filter(None, (python, theirs.get(b"PYTHONPATH")))),
        }
        return msgspec.structs.replace(launch, environment=theirs | added)

    def calls(self) -> Calls:
        """What the supervisor has written to `call_log`."""
        with suppress(OSError, msgspec.DecodeError), open(self.call_log, "rb") as file:
            return msgspec.msgpack.decode(file.read(), type=Calls)
        return Calls(problem="its processes were not recorded")

    def check(self) -> None:
        """Call this often during the run. It ends a trace that is too large or can't be timed."""
        if os.fstat(self._descriptor).st_size > limits.TRACE_BYTES:
            self.give_up(f"it reached {limits.TRACE_BYTES // limits.MIB:,} MiB")
        elif is_nearly_full(self.folder):
            self.give_up("its disk is full")
        elif abs(_clock_offset() - self._offset) > _CLOCK_STEP:
            self.give_up("the clock was set during the run", 0)
        if self.broken_by and not os.path.islink(self.folder + b"/trace"):
            os.symlink(os.devnull, self.folder + b"/null")
            os.rename(self.folder + b"/null", self.folder + b"/trace")

    def records(self) -> Iterator[tuple[int, int, Record]]:
        """Each one's pid and CLOCK_MONOTONIC time. Those of one process come in order."""
        at, raw = 0, b""
        with open(self._descriptor, "rb", closefd=False) as file:
            while part := file.readline(_RECORD_BYTES):
                raw += part
                if not raw.endswith(b"\0\n") and len(raw) < _RECORD_BYTES:
                    continue
                try:
                    _, kind, wall, pid, rest = raw.split(b"\0", 4)
                    # bash puts in the locale's decimal point.
                    at = int(wall.translate(None, b".,")) * 1000 - self._offset
                    found = int(pid), at, _record(kind, rest)
                except ValueError:
                    self.give_up("a record in it is damaged", at)
                    return
                self.count, raw = self.count + 1, b""
                yield found

    def give_up(self, why: str, at: int | None = None) -> None:
        """Trust the trace only until that time, or until now."""
        at = time.monotonic_ns() if at is None else at
        if at < self.broken_at:
            self.broken_at, self.broken_by = at, why


@lru_cache(4096)
def _record(kind: bytes, rest: bytes) -> Record:
    context, folder, text, *stack, _ = rest.split(b"\0")
    depth = len(stack) // 3  # bash gives one line more than it has files
    files, functions, lines = stack[:depth], stack[depth : 2 * depth], stack[2 * depth :]
    places = map(StackLevel, files, functions, map(int, lines))
    return Record(Kind(kind), context, folder, text, tuple(places))


def _clock_offset() -> int:
    """The wall clock minus the monotonic one. A delay between the two readings only lowers it."""
    return max(time.time_ns() - time.monotonic_ns() for _ in range(5))

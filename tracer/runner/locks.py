"""A contained run's locks, which the supervisor also takes on the real files.

A lock in the copy alone would exclude no other program. This way the lock is shared and the file is
not, so the test can still write, remove or replace it without touching the real one.
"""

import errno
import fcntl
import os
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from tracer.runner.namespace import Namespace
from tracer.system import processes
from tracer.system.owner import Owner
from tracer.system.paths import FLOCK, is_locked
from tracer.system.seccomp import Call, Listener, Rule

_WAITING, _ASKING = (fcntl.F_SETLKW, fcntl.F_OFD_SETLKW), (fcntl.F_GETLK, fcntl.F_OFD_GETLK)
_COMMANDS = (fcntl.F_SETLK, fcntl.F_OFD_SETLK, *_WAITING, *_ASKING)
RULES = (Rule("flock"), *(Rule("fcntl", ((1, 0xFFFF_FFFF, each),)) for each in _COMMANDS))

# SQLite's locks guard a database's content. That is private, so they are too.
_SQLITE_BYTES = range(0x4000_0000, 0x4000_0200)
_LONGEST_CALL_SECONDS = 1.0


class _Request(NamedTuple):
    """A call that asks for a lock."""

    call: Call
    is_exclusive: bool
    may_wait: bool
    span: tuple[int, int] | None = None  # start and length; None for flock
    only_asks: bool = False


@dataclass
class _Lock:
    """One file's lock of one kind."""

    real: int
    private: int
    is_exclusive: bool = False
    waiting: list[_Request] = field(default_factory=list)
    granted: list[tuple[Call, float]] = field(default_factory=list)  # calls that may be under way


class Locks:
    """The real locks that are held, or waited for, on behalf of one run."""

    def __init__(self, namespace: Namespace, owner: Owner, listener: Listener) -> None:
        self._namespace, self._owner, self._listener = namespace, owner, listener
        self._locks: dict[tuple[bytes, str], _Lock] = {}  # by path and call
        self.refused: set[bytes] = set()  # where the run did not meet the real lock

    @property
    def needs_polling(self) -> bool:
        """Nothing reports that a lock has been released."""
        return bool(self._locks)

    def close(self) -> None:
        for key in list(self._locks):
            self._release(key)

    def take(self, call: Call, path: bytes) -> bool:
        """Take over a call on that private file, and answer it in `poll`. False if it can go on."""
        if not (request := _request_in(call, path)):
            return False
        if (path, call.name) not in self._locks:
            try:
                self._locks[path, call.name] = self._open(request, path)
            except (FileNotFoundError, NotADirectoryError):
                return False
            except OSError:
                self.refused.add(path)
                return False
        self._locks[path, call.name].waiting.append(request)
        return True

    def poll(self) -> list[tuple[Call, int | None]]:
        """Release what the run has let go, and try what it waits for. Returns the answers due."""
        answers: list[tuple[Call, int | None]] = []
        for (path, name), lock in list(self._locks.items()):
            waiting, lock.waiting = lock.waiting, []
            for request in (each for each in waiting if self._listener.is_waiting(each.call)):
                if self._try(request, lock, path):
                    lock.granted.append((request.call, time.monotonic()))
                    answers.append((request.call, None))
                elif request.may_wait:
                    lock.waiting.append(request)
                else:
                    answers.append((request.call, errno.EAGAIN))
            lock.granted = [each for each in lock.granted if _may_be_under_way(*each)]
            if not (lock.waiting or lock.granted or _is_held(lock.private, name)):
                self._release((path, name))
        return answers

    def _open(self, request: _Request, path: bytes) -> _Lock:
        theirs = processes.descriptor_link(request.call.thread, request.call.arguments[0])
        is_writable = request.span and os.lstat(theirs).st_mode & 0o200
        flags = (os.O_RDWR if is_writable else os.O_RDONLY) | os.O_NONBLOCK | os.O_NOFOLLOW
        private = os.open(theirs, os.O_RDONLY | os.O_NONBLOCK)
        try:
            with self._owner.acting():
                return _Lock(os.open(self._namespace.real(path), flags), private)
        except OSError:
            os.close(private)
            raise

    def _try(self, request: _Request, lock: _Lock, path: bytes) -> bool:
        """False if another program's lock is in the way."""
        try:
            if request.span is None:
                is_exclusive = lock.is_exclusive or request.is_exclusive
                kind = fcntl.LOCK_EX if is_exclusive else fcntl.LOCK_SH
                fcntl.flock(lock.real, kind | fcntl.LOCK_NB)
                lock.is_exclusive = is_exclusive
            elif request.only_asks:
                # The answer will be the copy's.
                self.refused |= {path} if is_locked(lock.real) else set()
            else:
                kind = fcntl.F_WRLCK if request.is_exclusive else fcntl.F_RDLCK
                fcntl.fcntl(lock.real, fcntl.F_OFD_SETLK, FLOCK.pack(kind, 0, *request.span, 0))
        except BlockingIOError:
            return False
        except OSError:
            self.refused.add(path)
        return True

    def _release(self, key: tuple[bytes, str]) -> None:
        lock = self._locks.pop(key)
        os.close(lock.real)
        os.close(lock.private)


def _request_in(call: Call, path: bytes) -> _Request | None:
    """None for a call that unlocks, or that is SQLite's."""
    command = call.arguments[1] & 0xFFFF_FFFF
    if call.name == "flock":
        request = _Request(call, bool(command & fcntl.LOCK_EX), not command & fcntl.LOCK_NB)
        return None if command & fcntl.LOCK_UN else request
    packed = processes.read_memory(call.thread, call.arguments[2], FLOCK.size)
    kind, whence, start, length, _ = FLOCK.unpack(packed.ljust(FLOCK.size, b"\0"))
    if kind == fcntl.F_UNLCK or start in _SQLITE_BYTES or path.endswith(b"-shm"):
        return None
    span = (start, length) if whence == os.SEEK_SET else (0, 0)
    return _Request(call, kind == fcntl.F_WRLCK, command in _WAITING, span, command in _ASKING)


def _may_be_under_way(call: Call, since: float) -> bool:
    """Whether a call that was let go on may not yet have locked the private file."""
    doing = (processes.read(call.thread, "syscall") or b"gone").split()[0]
    is_recent = time.monotonic() < since + _LONGEST_CALL_SECONDS
    return doing == b"%d" % call.number or (doing == b"running" and is_recent)


def _is_held(private: int, call: str) -> bool:
    if call == "fcntl":
        return is_locked(private)
    with suppress(BlockingIOError):
        fcntl.flock(private, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return False
    return True

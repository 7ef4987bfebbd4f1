"""What a process is waiting for, in words, from the system call that it is in."""

import os
import socket
import stat
import struct
from contextlib import suppress
from itertools import chain
from pathlib import Path

from bpf.syscalls import call_name
from tracer.system import processes
from tracer.system.sockets import address_text
from tracer.text import plain

_POLL_ENTRY = struct.Struct("ihh")
_NAMED = 3
_PHRASES = {
    ("nanosleep", "clock_nanosleep"): "sleeping",
    ("pause", "rt_sigsuspend", "rt_sigtimedwait"): "waiting for a signal",
    ("futex",): "waiting for another thread",
    ("epoll_wait", "epoll_pwait", "epoll_pwait2"): "waiting for events",
}


def waiting_on(pid: int, tree: list[processes.ProcessStat]) -> str | None:
    """What it waits for, or None if /proc does not say. `tree` holds those it may wait for."""
    if (entry := processes.stat_of(pid)) and entry.state in (b"T", b"t"):
        return "stopped by a signal"
    fields = (processes.read(pid, "syscall") or b"").split()
    if fields[:1] == [b"running"]:
        return "running on a CPU"
    with suppress(OSError, ValueError, IndexError):
        if call := call_name(int(fields[0])):
            return _described(pid, call, [int(field, 16) for field in fields[1:7]], tree)
    return f"waiting in the kernel's {plain(at)}" if (at := processes.read(pid, "wchan")) else None


def _described(pid: int, call: str, arguments: list[int], tree: list[processes.ProcessStat]) -> str:
    first, second = arguments[:2]
    match call:
        case "wait4" | "waitid":
            return "waiting for " + (_listed([e for e in tree if e.parent == pid]) or "a child")
        case "read" | "readv" | "recvfrom" | "recvmsg":
            return "reading from " + _descriptor(pid, first, tree)
        case "write" | "writev" | "sendto" | "sendmsg":
            return "writing to " + _descriptor(pid, first, tree)
        case "accept" | "accept4":
            return "waiting for a connection on " + _descriptor(pid, first, tree)
        case "connect":
            return f"connecting to {plain(address_text(_memory(pid, second, arguments[2])) or '?')}"
        case "flock" | "fcntl":
            return (
                f"waiting for a lock on {_descriptor(pid, first, tree)}{_lock_holder(pid, first)}"
            )
        case "open" | "openat" | "openat2":
            path = _memory(pid, first if call == "open" else second, 4096).partition(b"\0")[0]
            return f"opening {plain(path)}"
        case "poll" | "ppoll" | "select" | "pselect6":
            named = [_descriptor(pid, fd, tree) for fd in _polled(pid, call, arguments)[:_NAMED]]
            return "waiting on " + " or ".join(named) if named else "sleeping"
    return next((text for calls, text in _PHRASES.items() if call in calls), f"in {call}()")


def _memory(pid: int, address: int, size: int) -> bytes:
    return processes.read_memory(pid, address, min(size, 4096)) if address and size else b""


def _polled(pid: int, call: str, arguments: list[int]) -> list[int]:
    if call.endswith("poll"):
        entries = _memory(pid, arguments[0], arguments[1] * _POLL_ENTRY.size)
        return [fd for fd, _, _ in _POLL_ENTRY.iter_unpack(entries) if fd >= 0]
    count, bits = min(arguments[0], 1024), 0
    for address in arguments[1:3]:
        bits |= int.from_bytes(_memory(pid, address, (count + 7) // 8), "little")
    return [fd for fd in range(count) if bits >> fd & 1]


def _descriptor(pid: int, fd: int, tree: list[processes.ProcessStat]) -> str:
    link = f"/proc/{pid}/fd/{fd}"
    if stat.S_ISSOCK(os.stat(link).st_mode):
        return _socket(pid, fd)
    if not (target := os.readlink(link)).startswith("pipe:"):
        return plain(target)
    others = [e for e in tree if e.pid != pid and target.encode() in processes.open_files(e.pid)]
    return f"a pipe that is held open by {_listed(others)}" if others else "a pipe"


def _socket(pid: int, fd: int) -> str:
    with suppress(OSError), socket.socket(fileno=_duplicate(pid, fd)) as theirs:
        for ask in (theirs.getpeername, theirs.getsockname):
            with suppress(OSError):
                if address := ask():
                    is_unix = theirs.family == socket.AF_UNIX
                    return "the socket " + plain(
                        address if is_unix else f"{address[0]}:{address[1]}"
                    )
    return "a socket"


def _duplicate(pid: int, fd: int) -> int:
    """A copy of another process's descriptor, which the caller has been allowed to stat."""
    # The kernel checks the real user here, so root cannot do this while it acts as the owner.
    acting_as = os.geteuid()
    os.seteuid(os.getuid())
    try:
        return processes.duplicate(pid, fd)
    finally:
        os.seteuid(acting_as)


def _lock_holder(pid: int, fd: int) -> str:
    link = f"/proc/{pid}/fd/{fd}"
    inode = f":{os.stat(link).st_ino}"
    locks = (line.split() for line in Path("/proc/locks").read_text().splitlines())
    takers = [int(lock[-4]) for lock in locks if "->" not in lock and lock[-3].endswith(inode)]
    # After `exec 9>FILE; flock 9` the taker has exited, and the shell holds the lock.
    holders = chain(takers, processes.lock_holders(os.fsencode(os.readlink(link))))
    entry = next(filter(None, map(processes.stat_of, holders)), None)
    return f", which {_listed([entry])} holds" if entry else ""


def _listed(entries: list[processes.ProcessStat]) -> str:
    names = ", ".join(f"{plain(entry.comm)} [{entry.pid}]" for entry in entries[:_NAMED])
    return names + (f" and {len(entries) - _NAMED} more" if entries[_NAMED:] else "")

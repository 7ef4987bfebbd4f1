"""What /proc says of a process. Any process may be gone by the time it is asked about."""

import os
import time
from typing import NamedTuple


class Entry(NamedTuple):
    pid: int
    comm: bytes
    parent: int
    group: int
    started: int


def read(pid: int, name: str, size: int = 4096) -> bytes | None:
    try:
        descriptor = os.open(f"/proc/{pid}/{name}", os.O_RDONLY)
        try:
            return os.read(descriptor, size)
        finally:
            os.close(descriptor)
    except OSError:
        return None


def comm_of(pid: int) -> bytes | None:
    comm = read(pid, "comm")
    return None if comm is None else comm[:-1]


def argv_of(pid: int) -> tuple[bytes, ...] | None:
    packed = read(pid, "cmdline")
    return tuple(packed.removesuffix(b"\0").split(b"\0")) if packed else None


def executable_of(pid: int) -> bytes:
    try:
        return os.readlink(b"/proc/%d/exe" % pid).removesuffix(b" (deleted)")
    except OSError:
        return b""


def entry_of(pid: int) -> Entry | None:
    line = read(pid, "stat")
    if not line:
        return None
    head, _, tail = line.rpartition(b") ")
    fields = tail.split()
    return Entry(pid, head.partition(b"(")[2], int(fields[1]), int(fields[2]), int(fields[19]))


def age_of(pid: int) -> float:
    entry = entry_of(pid)
    now = time.clock_gettime(time.CLOCK_BOOTTIME)
    return now - entry.started / os.sysconf("SC_CLK_TCK") if entry else 0.0


def all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def environment_of(pid: int) -> dict[bytes, bytes]:
    """As the process was started with it, before any change by its runtime."""
    with open(f"/proc/{pid}/environ", "rb") as file:
        pairs = (pair.partition(b"=") for pair in file.read().split(b"\0"))
        return {name: value for name, equals, value in pairs if name and equals}


def _status_field(pid: int, name: bytes) -> list[bytes]:
    status = read(pid, "status", 1 << 20) or b""
    return status.partition(b"\n" + name + b":")[2].partition(b"\n")[0].split()


def umask_of(pid: int) -> int:
    return int(_status_field(pid, b"Umask")[0], 8)


def real_uid_of(pid: int) -> int:
    return int(_status_field(pid, b"Uid")[0])


def proc_is_ours() -> bool:
    """False where /proc is missing or shows another pid namespace, whose pids mean others."""
    try:
        same = os.readlink("/proc/self") == str(os.getpid())
    except OSError:
        return False
    return same and len(_status_field(os.getpid(), b"NSpid")) <= 1

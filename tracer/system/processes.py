"""What /proc says of a process. Any process may be gone by the time it is asked about."""

import ctypes
import os
import stat
import time
from collections.abc import Iterator, Set
from contextlib import suppress
from itertools import chain
from typing import Literal, NamedTuple

from tracer.system import libc
from tracer.system.paths import by_descriptor, open_fd

Hold = Literal[b"fd", b"map_files"]
_CAP_SYS_ADMIN, _FIRST_PID_NAMESPACE = 21, 0xEFFF_FFFC
_PF_EXITING, _PF_KTHREAD = 0x4, 0x20_0000


class ProcessStat(NamedTuple):
    """A process, from /proc/PID/stat."""

    pid: int
    comm: bytes
    state: bytes
    parent: int
    group: int
    flags: int
    started: int  # in clock ticks since boot

    @property
    def is_kernel_thread(self) -> bool:
        return bool(self.flags & _PF_KTHREAD)

    @property
    def is_exiting(self) -> bool:
        return bool(self.flags & _PF_EXITING)

    @property
    def is_busy(self) -> bool:
        """Whether it runs, or waits for nothing but a CPU or the kernel."""
        return self.state in (b"R", b"D")


def read(pid: int, name: str, size: int = 4096) -> bytes | None:
    try:
        with open_fd(f"/proc/{pid}/{name}".encode(), os.O_RDONLY) as descriptor:
            return os.read(descriptor, size)
    except OSError:
        return None


def read_memory(pid: int, address: int, size: int) -> bytes:
    """Bytes from its memory. Raises OSError."""
    with open_fd(b"/proc/%d/mem" % pid, os.O_RDONLY) as memory:
        return os.pread(memory, size, address)


def read_string(pid: int, address: int) -> bytes:
    """A path in its memory. Raises OSError."""
    return read_memory(pid, address, 4096).partition(b"\0")[0]


def descriptor_link(pid: int, argument: int) -> bytes:
    """The link in /proc for the descriptor that a system call was given."""
    return b"/proc/%d/fd/%d" % (pid, ctypes.c_int(argument).value)


def resolved_for(pid: int, folder: int | None, path: bytes) -> bytes:
    """The real path that it means by a folder's descriptor and a path. Raises OSError.

    The last part is not followed.
    """
    if path.startswith(b"/"):
        start = b"/proc/%d/root" % pid
    elif folder is None or ctypes.c_int(folder).value == libc.AT_FDCWD:
        start = b"/proc/%d/cwd" % pid
    else:
        start = descriptor_link(pid, folder)
    above, _, name = path.rstrip(b"/").rpartition(b"/")
    with open_fd(start + b"/" + above, os.O_PATH) as pinned:
        return os.path.normpath(os.readlink(by_descriptor(pinned)).rstrip(b"/") + b"/" + name)


def process_of(thread: int) -> int:
    return int((_status_field(thread, b"Tgid") or [b"%d" % thread])[0])


def duplicate(thread: int, descriptor: int) -> int:
    """A copy of another process's descriptor. Raises OSError."""
    with open(os.pidfd_open(process_of(thread)), "rb") as process:
        return libc.pidfd_getfd(process.fileno(), descriptor)


def comm_of(pid: int) -> bytes | None:
    comm = read(pid, "comm")
    return None if comm is None else comm[:-1]


def argv_of(pid: int) -> tuple[bytes, ...] | None:
    return words_in(read(pid, "cmdline") or b"") or None


def words_in(packed: bytes) -> tuple[bytes, ...]:
    """The strings in a buffer that ends each with a NUL, as the kernel keeps argv."""
    return tuple(packed.removesuffix(b"\0").split(b"\0")) if packed else ()


def executable_of(pid: int) -> bytes:
    return _target_of(b"/proc/%d/exe" % pid).removesuffix(b" (deleted)")


def cwd_of(pid: int) -> bytes:
    return _target_of(b"/proc/%d/cwd" % pid)


def _target_of(link: bytes) -> bytes:
    try:
        return os.readlink(link)
    except OSError:
        return b""


def stat_of(pid: int) -> ProcessStat | None:
    line = read(pid, "stat")
    if not line:
        return None
    head, _, tail = line.rpartition(b") ")
    fields = tail.split()
    return ProcessStat(
        pid, head.partition(b"(")[2], fields[0], *(int(fields[at]) for at in (1, 2, 6, 19))
    )


def is_running(pid: int) -> bool:
    """Whether it exists and is no zombie."""
    return (read(pid, "stat") or b") Z").rpartition(b") ")[2][:1] != b"Z"


def is_descendant(pid: int, ancestor: int) -> bool:
    while (entry := stat_of(pid)) and pid != ancestor:
        pid = entry.parent
    return pid == ancestor


def is_fuse_server(pid: int) -> bool:
    return b"/dev/fuse" in open_files(pid)


def open_files(pid: int) -> Iterator[bytes]:
    """What each of its descriptors leads to."""
    return map(_target_of, _links(pid, b"fd"))


def writable_files(pid: int, kind: Hold) -> dict[tuple[int, int], bytes]:
    """The regular files that it has open, or mapped, for writing: paths by device and inode."""
    found: dict[tuple[int, int], bytes] = {}
    # A mapping's name changes when it is split or resized, so look again if one has gone.
    for _ in range(3):
        is_complete = True
        for link in _links(pid, kind):
            try:
                if os.lstat(link).st_mode & stat.S_IWUSR:
                    status = os.stat(link)
                    if stat.S_ISREG(status.st_mode):
                        found[status.st_dev, status.st_ino] = os.readlink(link)
            except OSError:
                is_complete = False
        if is_complete:
            break
    return found


def open_or_mapped(pid: int) -> dict[tuple[int, int], bytes]:
    """Its writable files, however it holds them."""
    return writable_files(pid, b"fd") | writable_files(pid, b"map_files")


def lock_holders(path: bytes) -> Iterator[int]:
    """Each process with a descriptor through which this file is locked."""
    for pid in all_pids():
        for link in _links(pid, b"fd"):
            info = f"fdinfo/{int(os.path.basename(link))}"
            if _target_of(link) == path and b"\nlock:" in (read(pid, info) or b""):
                yield pid


def readers_of(inodes: Set[int]) -> Iterator[tuple[int, int]]:
    """Each process that has one of these FIFOs or sockets open for reading, and which one."""
    for pid in all_pids():
        for link in _links(pid, b"fd"):
            with suppress(OSError):
                status = os.stat(link)
                is_queue = stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode)
                if is_queue and status.st_ino in inodes and os.lstat(link).st_mode & stat.S_IRUSR:
                    yield pid, status.st_ino


def _links(pid: int, kind: bytes) -> list[bytes]:
    """Its links of that kind. Once its first thread has exited, only another shows them."""
    for thread in chain([b"%d" % pid], _other_threads(pid)):
        folder = b"/proc/%s/%s/" % (thread, kind)
        with suppress(OSError):
            if names := os.listdir(folder):
                return [folder + name for name in names]
    return []


def _other_threads(pid: int) -> Iterator[bytes]:
    with suppress(OSError):
        yield from os.listdir(b"/proc/%d/task" % pid)[1:]


def age_of(pid: int) -> float:
    entry = stat_of(pid)
    now = time.clock_gettime(time.CLOCK_BOOTTIME)
    return now - entry.started / os.sysconf("SC_CLK_TCK") if entry else 0.0


def all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def environment_of(pid: int) -> dict[bytes, bytes]:
    """The environment that it was started with, before any change by its runtime."""
    with open(f"/proc/{pid}/environ", "rb") as file:
        pairs = (pair.partition(b"=") for pair in file.read().split(b"\0"))
        return {name: value for name, equals, value in pairs if name and equals}


def status_of(pid: int) -> dict[bytes, bytes]:
    """The fields of /proc/PID/status."""
    lines = (read(pid, "status", 1 << 20) or b"").splitlines()
    return {name: value.strip() for name, _, value in (line.partition(b":") for line in lines)}


def _status_field(pid: int, name: bytes) -> list[bytes]:
    return status_of(pid).get(name, b"").split()


def umask_of(pid: int) -> int:
    return int(_status_field(pid, b"Umask")[0], 8)


def real_uid_of(pid: int) -> int:
    return int(_status_field(pid, b"Uid")[0])


def may_administer() -> bool:
    """Whether this process has CAP_SYS_ADMIN."""
    effective = _status_field(os.getpid(), b"CapEff")
    return not effective or bool(int(effective[0], 16) >> _CAP_SYS_ADMIN & 1)


def is_in_first_pid_namespace() -> bool:
    return os.stat("/proc/self/ns/pid").st_ino == _FIRST_PID_NAMESPACE


def proc_is_ours() -> bool:
    """Whether /proc is there and shows our pid namespace, so that its pids are ours."""
    try:
        same = os.readlink("/proc/self") == str(os.getpid())
    except OSError:
        return False
    return same and len(_status_field(os.getpid(), b"NSpid")) <= 1

"""A client's process: whether the service may act for it, and the settings that its test inherits.

A test must get nothing that its client lacks. So all of this comes from the kernel, and none of it
from the request.
"""

import fcntl
import os
import resource
import select
import signal
import socket
import struct
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tracer import limits
from tracer.protect.hooks.meshtrace_client import TOKEN_BYTES
from tracer.protect.request import Declined, Request
from tracer.runner.protocol import SUPERVISOR_NAME
from tracer.system import libc, processes
from tracer.system.owner import Owner

_CREDENTIALS = struct.Struct("iII")  # struct ucred
_NAMESPACES = ("mnt", "user", "pid_for_children", "net", "ipc", "uts", "cgroup")
_PTY_MAJOR, _CLONE_FILES = 136, 0x400
_USUAL_OPEN_FILES = 1024
_VALID_SIGNALS = signal.valid_signals()
_OOM_SCORE, _OWN_CGROUPS = Path("/proc/self/oom_score_adj"), Path("/proc/self/cgroup")
_CONFINED = "it is confined ({}), and a test that the service started would not be"


def peer_of(connection: socket.socket) -> tuple[int, int, int]:
    """The pid, user and group that made the connection."""
    raw = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return _CREDENTIALS.unpack(raw)


class Client:
    """The owner's process at the other end of a connection. Raises Declined or OSError."""

    def __init__(self, connection: socket.socket, owner: Owner, undo: ExitStack) -> None:
        self.connection = connection
        self.pid, self._uid, self._gid = pid, uid, gid = peer_of(connection)
        # Opened before /proc is read, so that `confirm` can tell that it was all of one process.
        self._pidfd = os.pidfd_open(pid)
        undo.callback(os.close, self._pidfd)
        self._status = status = processes.status_of(pid)
        if not status:
            raise Declined("it has exited")
        ids = {*map(int, status[b"Uid"].split())}, {*map(int, status[b"Gid"].split())}
        if uid != owner.uid or ids != ({uid}, {gid}):
            raise Declined(f"it does not run as {owner.name} alone")
        self.callers = list(_ancestors(int(status[b"PPid"])))
        if any(name == SUPERVISOR_NAME for _, name in self.callers):
            raise Declined("it is part of a run that meshtrace has started")
        if confinement := self._confinement():
            raise Declined(_CONFINED.format(confinement))
        self._limits = _other_limits(pid)
        self._tight_limits = {kind for kind in self._limits if _is_tight(kind, self._limits[kind])}
        self._niceness = os.getpriority(os.PRIO_PROCESS, pid)
        self._policy = os.sched_getscheduler(pid), os.sched_getparam(pid)
        self._cpus, self._io_priority = os.sched_getaffinity(pid), libc.io_priority(pid)
        self._oom_score = processes.read(pid, "oom_score_adj") or b"0"
        self._cgroups = Path(f"/proc/{pid}/cgroup").read_bytes()
        self._ignored = _signals_in(status[b"SigIgn"])
        self.has_lowered_limits = False  # this process's, for good
        self.terminal = _terminal_of(pid)

    def confirm(self) -> None:
        """Get the client's promise not to run the test itself. Raises Declined or OSError."""
        connection, token = self.connection, os.urandom(TOKEN_BYTES)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, True)
        connection.settimeout(limits.REQUEST_SECONDS)
        connection.sendall(token, socket.MSG_NOSIGNAL)
        answer, attached, _, _ = connection.recvmsg(TOKEN_BYTES, socket.CMSG_LEN(_CREDENTIALS.size))
        if answer != token:
            raise Declined("the service took too long; lower the machine's load")
        sender = _CREDENTIALS.pack(self.pid, self._uid, self._gid)
        has_exited = select.select([self._pidfd], [], [], 0)[0]
        if has_exited or attached != [(socket.SOL_SOCKET, socket.SCM_CREDENTIALS, sender)]:
            raise Declined("another process answered for it")

    @contextmanager
    def process_settings(self) -> Iterator[None]:
        """Take the client's settings that hold for a whole process, for a child to inherit."""
        with ExitStack() as undo:
            theirs, own = _cgroups_of(self._cgroups), _cgroups_of(_OWN_CGROUPS.read_bytes())
            for controllers in theirs.keys() & own.keys():
                if theirs[controllers] != own[controllers]:
                    _enter_cgroup(controllers, theirs[controllers])
                    undo.callback(_enter_cgroup, controllers, own[controllers])
            if (score := _OOM_SCORE.read_bytes()) != self._oom_score:
                _OOM_SCORE.write_bytes(self._oom_score)
                undo.callback(_OOM_SCORE.write_bytes, score)
            for number in (self._ignored - {signal.SIGCHLD}) | {signal.SIGPIPE, signal.SIGXFSZ}:
                action = signal.SIG_IGN if number in self._ignored else signal.SIG_DFL
                undo.callback(signal.signal, number, signal.signal(number, action))
            for kind, limit in self._limits.items():
                if kind not in self._tight_limits:
                    before = resource.getrlimit(kind)
                    resource.prlimit(0, kind, limit)
                    undo.callback(self._restore_limit, kind, before)
            yield

    def start(self, request: Request) -> int:
        """Start the command as the client would have, and return its pid. Raises OSError.

        Call it in a thread that then ends, since that takes on the rest of the client's settings.
        Setting them between fork and exec would cost several milliseconds more.
        """
        status, (_, executable, argv, environment) = self._status, request.command
        os.sched_setscheduler(0, *self._policy)
        os.sched_setaffinity(0, self._cpus)
        os.setpriority(os.PRIO_PROCESS, 0, self._niceness)
        libc.set_io_priority(self._io_priority)
        os.umask(int(status[b"Umask"], 8))
        signal.pthread_sigmask(signal.SIG_SETMASK, _signals_in(status[b"SigBlk"]))
        _renumber(request.descriptors)
        groups = [*map(int, status[b"Groups"].split())]
        libc.set_ids(self._uid, self._gid, groups, also="real and saved")
        has_rest = self._tight_limits or signal.SIGCHLD in self._ignored
        child = subprocess.Popen(
            argv,
            executable=os.path.join(b"" if b"/" in executable else b".", executable),
            env=environment,
            close_fds=False,
            restore_signals=False,
            process_group=0,
            preexec_fn=self._set_the_rest if has_rest else None,
        )
        child.returncode = 0  # The tree reaps it, so Popen must not try to.
        return child.pid

    def answer(self, answer: bytes) -> None:
        self.connection.setblocking(False)
        with suppress(OSError):
            self.connection.send(answer, socket.MSG_NOSIGNAL)

    def signals(self) -> bytes:
        """Those that the client has got since the last call. Its death stands for SIGKILL."""
        try:
            return self.connection.recv(64) or bytes([signal.SIGKILL])
        except OSError as error:
            return b"" if isinstance(error, BlockingIOError) else bytes([signal.SIGKILL])

    def signal(self, pid: int, number: int) -> None:
        """Send a signal with the owner's rights alone. A negative pid is a process group."""
        gid, groups = os.getgid(), os.getgroups()
        libc.set_ids(self._uid, gid, groups, also="real")
        try:
            with suppress(OSError):
                os.kill(pid, number)
        finally:
            libc.set_ids(0, gid, groups, also="real")

    def _set_the_rest(self) -> None:
        """Take, between fork and exec, the settings that a supervisor could not work under."""
        if signal.SIGCHLD in self._ignored:
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        for kind in self._tight_limits:
            resource.setrlimit(kind, self._limits[kind])

    def _confinement(self) -> str | None:
        pid, status, own = self.pid, self._status, processes.status_of(os.getpid())
        for key, name in ((b"Seccomp", "seccomp"), (b"NoNewPrivs", "no_new_privs")):
            if status.get(key, b"0") != b"0":
                return name
        if status[b"TracerPid"] != b"0":
            return "ptrace"
        usable = int(status[b"CapBnd" if self._uid else b"CapEff"], 16)
        if int(own[b"CapBnd"], 16) & ~(usable & int(status[b"CapBnd"], 16)):
            return "fewer capabilities"
        for name in (*(f"ns/{each}" for each in _NAMESPACES), "root"):
            if not os.path.samefile(f"/proc/{pid}/{name}", f"/proc/self/{name}"):
                return "a namespace or a chroot"
        if processes.read(pid, "attr/current") != processes.read(os.getpid(), "attr/current"):
            return "AppArmor or SELinux"
        return None

    def _restore_limit(self, kind: int, limit: tuple[int, int]) -> None:
        try:
            resource.prlimit(0, kind, limit)
        except PermissionError:  # In many containers root can't raise a hard limit.
            hard = resource.getrlimit(kind)[1]
            resource.prlimit(0, kind, (hard, hard))
            self.has_lowered_limits = True


def _renumber(descriptors: dict[int, int]) -> None:
    """Give each descriptor its number, in a table that is this thread's alone."""
    libc.unshare(_CLONE_FILES)
    above = max([2, *descriptors]) + 1
    moved = {n: fcntl.fcntl(each, fcntl.F_DUPFD_CLOEXEC, above) for n, each in descriptors.items()}
    os.closerange(0, 3)
    for number, descriptor in moved.items():
        os.dup2(descriptor, number)


def _ancestors(pid: int) -> Iterator[tuple[int, bytes]]:
    while pid and (entry := processes.stat_of(pid)):
        yield pid, entry.comm
        pid = entry.parent


def _signals_in(mask: bytes) -> set[int]:
    bits = int(mask, 16)
    return {at + 1 for at in range(bits.bit_length()) if bits >> at & 1} & _VALID_SIGNALS


def _other_limits(pid: int) -> dict[int, tuple[int, int]]:
    """Those of its limits that differ from this process's, by resource."""
    # prlimit would need a capability that root lacks in many containers.
    rows = (processes.read(pid, "limits") or b"").splitlines()[1:]
    columns = [row[26:].replace(b"unlimited", b"-1").split() for row in rows]
    theirs = enumerate((int(each[0]), int(each[1])) for each in columns)
    return {kind: limit for kind, limit in theirs if limit != resource.getrlimit(kind)}


def _is_tight(kind: int, limit: tuple[int, int]) -> bool:
    """Whether a supervisor, which is larger and older than a test, might be over that limit."""
    if kind == resource.RLIMIT_NOFILE:
        return limit[0] < _USUAL_OPEN_FILES
    return kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA, resource.RLIMIT_CPU)


def _cgroups_of(listing: bytes) -> dict[bytes, bytes]:
    """The paths in /proc/PID/cgroup, by their controllers. Version 2 has none."""
    rows = (line.split(b":", 2) for line in listing.splitlines())
    return {controllers: path for _, controllers, path in rows}


def _enter_cgroup(controllers: bytes, path: bytes) -> None:
    for mount in Path("/proc/self/mounts").read_bytes().splitlines():
        _, point, kind, options, *_ = mount.split(b" ")
        has_them = set(controllers.split(b",")) <= set(options.split(b","))
        if (kind == b"cgroup" and has_them) if controllers else kind == b"cgroup2":
            Path(os.fsdecode(point + path), "cgroup.procs").write_bytes(b"0")
            return
    raise Declined("its cgroup is not mounted")


def _terminal_of(pid: int) -> bytes | None:
    """The device file of its controlling terminal."""
    number = int((processes.read(pid, "stat") or b"").rpartition(b") ")[2].split()[4])
    major, minor = os.major(number), os.minor(number)
    path = b"/dev/pts/%d" % minor if major == _PTY_MAJOR else b"/dev/char/%d:%d" % (major, minor)
    return path if number and os.path.exists(path) else None

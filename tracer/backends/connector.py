"""The fallback backend: the kernel's process connector says who belongs to each tree."""

import errno
import os
import select
import socket
import struct
from collections.abc import Iterable

from pyroute2.netlink import NLMSG_DONE
from pyroute2.netlink.connector import cn_proc

from tracer.errors import Failure
from tracer.events import (
    Birth,
    Control,
    Event,
    Execed,
    Exited,
    FileId,
    Forked,
    Lost,
    Reused,
    Settlement,
    Sight,
)
from tracer.system import processes
from tracer.system.libc import set_process_name
from tracer.watch.background import Read
from tracer.watch.filesystems import Filesystem

# After the netlink and connector headers: sequence, event, CPU, time, and the event's own fields.
_MESSAGE = struct.Struct("=24xI8xIIQ4I")
_SO_RCVBUFFORCE = 33
_BUFFER_BYTES = 16 << 20
_ANSWER_SECONDS = 5.0
_MESSAGES_PER_DRAIN = 200_000
_REMEMBERED_EXITS = 65_536
_INITIAL_PID_NAMESPACE = "pid:[4026531836]"


class Connector:
    """Follows forks and exits. It sees nothing of files, so fanotify stands alone there."""

    backend = "fanotify"
    name = "connector"
    sees_control_files = reports_effects = False

    def __init__(self) -> None:
        self._socket = _subscribe()
        self._sequence: dict[int, int] = {}  # by CPU
        self._supervisors: dict[int, int] = {}  # pid to tree
        self._members: dict[int, int] = {}  # pid to tree, kept after an exit to notice reuse
        self._threads: dict[int, int] = {}
        self._exits: dict[int, int] = {}

    def close(self) -> None:
        self._socket.close()

    def wake_on(self) -> list[int]:
        """The socket, since each exec must be looked up in /proc before its process is gone."""
        return [self._socket.fileno()]

    def background_reads(self) -> list[Read]:
        return []

    def prepare_filesystem(self, filesystem: Filesystem) -> Sight:
        return Sight.NONE

    def origins(self, file: FileId, path: bytes) -> list[Event]:
        return []

    def release_deferred(self, pids: Iterable[int] | None) -> list[Event]:
        return []

    def birth_of(self, pid: int) -> Birth | None:
        return None

    def add_tree(self, tree: int, supervisor: int) -> None:
        self._supervisors[supervisor] = tree

    def drop_tree(self, tree: int, supervisor: int) -> None:
        self.settle(tree)
        del self._supervisors[supervisor]

    def begin(self, tree: int) -> None:
        """Nothing to reset: losses are reported as they happen."""

    def settle(self, tree: int) -> Settlement:
        for pid in [pid for pid, own in self._members.items() if own == tree]:
            del self._members[pid]
            self._threads.pop(pid, None)
        return Settlement()

    def skips(self) -> int:
        return 0

    def drain(self) -> list[Event]:
        events: list[Event] = []
        for _ in range(_MESSAGES_PER_DRAIN):
            try:
                raw, (sender, _) = self._socket.recvfrom(256, socket.MSG_DONTWAIT)
            except BlockingIOError:
                break
            except OSError as error:
                if error.errno != errno.ENOBUFS:
                    raise
                events.append(Lost(self.name, 1))
                continue
            if sender == 0 and len(raw) >= _MESSAGE.size:
                self._read(raw, events)
        else:
            events.append(Lost(self.name, 1))
        return events

    def _read(self, raw: bytes, events: list[Event]) -> None:
        sequence, what, cpu, at, first, process, child, child_process = _MESSAGE.unpack_from(raw)
        missed = (sequence - self._sequence.get(cpu, sequence - 1) - 1) % (1 << 32)
        self._sequence[cpu] = sequence
        if missed:
            events.append(Lost(self.name, missed))
        if what == cn_proc.PROC_EVENT_FORK and child != child_process:
            if child_process in self._threads:
                self._threads[child_process] += 1
        elif what == cn_proc.PROC_EVENT_FORK:
            self._on_fork(process, child, at, events)
        elif what == cn_proc.PROC_EVENT_EXEC and process in self._threads:
            comm, argv = processes.comm_of(process), processes.argv_of(process)
            events.append(Execed(self._members[process], process, comm, argv, at))
        elif what == cn_proc.PROC_EVENT_EXIT:
            self._on_exit(process, at, events)
        elif what == cn_proc.PROC_EVENT_COMM and first in self._supervisors:
            events.append(Control(self.name, first))

    def _on_fork(self, parent: int, child: int, at: int, events: list[Event]) -> None:
        tree = self._supervisors.get(parent) or self._members.get(parent)
        if tree:
            self._members[child], self._threads[child] = tree, 1
            events.append(Forked(tree, child, parent, at, self._exits.get(child, 0)))
        elif self._members.pop(child, None):
            self._threads.pop(child, None)
            events.append(Reused(child, at))

    def _on_exit(self, process: int, at: int, events: list[Event]) -> None:
        if len(self._exits) > _REMEMBERED_EXITS:
            self._exits = dict(list(self._exits.items())[_REMEMBERED_EXITS // 2 :])
        self._exits.pop(process, None)
        self._exits[process] = at
        if process in self._threads:
            self._threads[process] -= 1
            if not self._threads[process]:
                del self._threads[process]
                events.append(Exited(process, at))


def _subscribe() -> socket.socket:
    """Subscribe through pyroute2, and return a plain socket for reading.

    Its own reader blocks for ever where the kernel ignores the request, raises on a process
    name that is not UTF-8, and is too slow for a fork storm.
    """
    hint = "install bcc (sudo apt-get install python3-bpfcc) and use --backend ebpf"
    if os.readlink("/proc/self/ns/pid") != _INITIAL_PID_NAMESPACE:
        raise Failure("the process connector does not work inside a pid namespace", hint)
    request = cn_proc.proc_event_control()
    request.update(
        idx=cn_proc.CN_IDX_PROC, val=cn_proc.CN_VAL_PROC, len=4, action=cn_proc.PROC_CN_MCAST_LISTEN
    )
    try:
        with cn_proc.ProcEventSocket() as source:
            source.bind()
            reader = socket.socket(fileno=os.dup(source.fileno()))
            reader.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, _BUFFER_BYTES)
            source.put(request, NLMSG_DONE, msg_flags=0, msg_seq=0)
    except OSError as error:
        raise Failure(f"the process connector cannot be reached ({error})", hint) from None
    # pyroute2 may have swallowed the kernel's answer, so cause an event of our own.
    set_process_name(processes.comm_of(os.getpid()) or b"meshtrace")
    if not select.select([reader], [], [], _ANSWER_SECONDS)[0]:
        reader.close()
        raise Failure("the process connector does not answer", hint)
    return reader

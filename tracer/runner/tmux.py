"""Keeps other programs off a tmux server that a contained run has started.

A service that they started on it would write to the copy, and would be ended with the run. So the
supervisor binds the server's socket in a private folder, and connects the run's clients there.
Other programs find a socket with no listener, and start a server of their own.
"""

import os
import socket
import stat
from contextlib import suppress

from tracer.runner.namespace import Namespace, pinned
from tracer.system import processes
from tracer.system.owner import Owner
from tracer.system.seccomp import Call, Rule

RULES = (Rule("bind"), Rule("connect"))

_ADDRESS_BYTES = 110


class TmuxServers:
    """The sockets of one run's tmux servers."""

    def __init__(self, namespace: Namespace, owner: Owner) -> None:
        self._namespace, self._owner = namespace, owner
        self._names: dict[bytes, bytes] = {}  # in the private folder, by the path asked for

    def bind(self, call: Call) -> bool:
        """Carry out the call if it is a tmux server's. False if it is to go on. Raises OSError."""
        if not (processes.comm_of(call.thread) or b"").startswith(b"tmux"):
            return False
        if not (path := socket_path(call)) or self._namespace.is_private(path):
            return False
        name = b"/socket-%x" % call.id
        with _their_socket(call) as theirs, pinned(self._namespace.plan.folder) as folder:
            theirs.bind(folder + name)
        self._names[path] = name
        with suppress(OSError), self._owner.acting():
            os.mknod(path, stat.S_IFSOCK | 0o600)
        return True

    def connect(self, call: Call) -> bool:
        """Carry out the call if it is to one of those servers. Raises OSError if that has gone."""
        if not self._names or not (name := self._names.get(socket_path(call))):
            return False
        with _their_socket(call) as theirs, pinned(self._namespace.plan.folder) as folder:
            theirs.connect(folder + name)
        return True


def socket_path(call: Call) -> bytes:
    """The file that the call's address names, or empty for any other kind of address."""
    size = min(call.arguments[2], _ADDRESS_BYTES)
    address = processes.read_memory(call.thread, call.arguments[1], size)
    path = address[2:].partition(b"\0")[0]
    if address[:1] != bytes([socket.AF_UNIX]) or not path:
        return b""
    return processes.resolved_for(call.thread, None, path)


def _their_socket(call: Call) -> socket.socket:
    return socket.socket(fileno=processes.duplicate(call.thread, call.arguments[0]))

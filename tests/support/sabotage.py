"""Break a source of events in a running pass for real, through copies of the pass's own descriptors."""

import ctypes
import os
import socket
from contextlib import contextmanager, suppress
from pathlib import Path

from bpf import libbpf
from bpf.records import TreeStatus
from tracer.system import libc

_PIDFD_GETFD = 438
_FAN_MARK_FLUSH = 0x80
_SOL_NETLINK, _NETLINK_DROP_MEMBERSHIP = 270, 2


@contextmanager
def _borrowed(pid, is_wanted):
    def fits(number):
        with suppress(FileNotFoundError):  # It has been closed meanwhile.
            link = os.readlink(f"/proc/{pid}/fd/{number}")
            return is_wanted(link, Path(f"/proc/{pid}/fdinfo/{number}").read_text())
        return False

    number = next(int(n) for n in os.listdir(f"/proc/{pid}/fd") if fits(n))
    with borrowed_descriptor(pid, number) as descriptor:
        yield descriptor


@contextmanager
def borrowed_descriptor(pid, number):
    process = os.pidfd_open(pid)
    descriptor = ctypes.CDLL(None).syscall(_PIDFD_GETFD, process, number, 0)
    os.close(process)
    assert descriptor >= 0
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def _connector(pid):
    rows = [line.split() for line in Path("/proc/net/netlink").read_text().splitlines()]
    sockets = {f"socket:[{row[-1]}]" for row in rows if row[1] == "11"}
    with (
        _borrowed(pid, lambda link, _: link in sockets) as descriptor,
        socket.socket(fileno=os.dup(descriptor)) as borrowed,
    ):
        yield borrowed


def remove_marks(pid):
    with _borrowed(pid, lambda link, _: "fanotify" in link) as descriptor:
        libc.fanotify_mark(descriptor, _FAN_MARK_FLUSH, 0, libc.AT_FDCWD, None)


def remove_trees(pid):
    """The probes report nothing of a tree that is not in this map."""

    def is_trees(link, info):
        return (
            "bpf-map" in link
            and f"value_size:\t{ctypes.sizeof(TreeStatus)}\nmax_entries:\t4096" in info
        )

    with _borrowed(pid, is_trees) as descriptor:
        key = ctypes.create_string_buffer(4)
        assert libbpf.library().bpf_map_get_next_key(descriptor, None, key) == 0
        libbpf.delete(descriptor, key.raw)


def leave_connector(pid):
    with _connector(pid) as borrowed:
        borrowed.setsockopt(_SOL_NETLINK, _NETLINK_DROP_MEMBERSHIP, 1)


def shrink_connector(pid):
    with _connector(pid) as borrowed:
        borrowed.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 50_000)

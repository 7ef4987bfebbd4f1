"""What the service's processes tell each other. All of them are root's."""

import socket
from collections.abc import Sequence

import msgspec
from msgspec import Struct

from tracer.runner.protocol import Contain

PLAN = b"/plan"  # in the service's folder: a Contain, whose `folder` is the one for all copies
_MOST_BYTES, _MOST_DESCRIPTORS = 1 << 18, 253


class Handed(Struct, frozen=True, tag=True):
    """A supervisor is about to start a client's test.

    Attached are the run's channel, the fanotify group of its copy, and the top of each layer.
    """

    supervisor: int
    client: int
    at: int  # CLOCK_MONOTONIC nanoseconds, from before the copy could have had an event
    plan: Contain
    callers: list[tuple[int, bytes]]  # the pid and name of the client's ancestors


class Left(Struct, frozen=True, tag=True):
    """A dry run was left to its client, and so runs on the real files."""

    client: int
    why: str


def tell(observer: socket.socket, message: Handed | Left, attached: Sequence[int] = ()) -> None:
    """Never waits. Raises OSError if the observer has gone, or is very far behind."""
    socket.send_fds(observer, [msgspec.msgpack.encode(message)], attached)


def hear(supervisors: socket.socket) -> tuple[Handed | Left, list[int]] | None:
    """The next message and its descriptors, if one is waiting."""
    try:
        body, attached, _, _ = socket.recv_fds(supervisors, _MOST_BYTES, _MOST_DESCRIPTORS)
    except BlockingIOError:
        return None
    return (_DECODER.decode(body), attached) if body else None


_DECODER: msgspec.msgpack.Decoder[Handed | Left] = msgspec.msgpack.Decoder(Handed | Left)

"""The messages between the tracer and a supervisor."""

import socket
import struct
from enum import StrEnum, auto

import msgspec
from msgspec import Struct

from tracer.results import Leftover
from tracer.system.owner import Owner

_LENGTH = struct.Struct("I")


class Setup(Struct, frozen=True, tag=True):
    owner: Owner
    controls: tuple[bytes, ...]
    spare: tuple[bytes, ...]


class Plant(Struct, frozen=True, tag=True):
    """Write the opening control."""


class Planted(Struct, frozen=True, tag=True):
    error: str | None


class Launch(Struct, frozen=True, tag=True):
    """Run a test to the end of its tree, then write the closing control."""

    argv: tuple[bytes, ...]
    executable: bytes
    environment: dict[bytes, bytes]
    folder: bytes
    umask: int
    limit: float
    grace: float
    show_on: tuple[int, int] | None = None  # where its stdout and stderr go, besides the tail
    refusal: str | None = None  # why it must not be started after all


class Outcome(StrEnum):
    ENDED = auto()
    TIMEOUT = auto()
    LEAKED = auto()
    UNRUNNABLE = auto()
    INTERRUPTED = auto()
    ABANDONED = auto()  # its supervisor was killed


class Ended(Struct, frozen=True, tag=True):
    outcome: Outcome
    seconds: float
    pid: int | None = None
    exit_code: int | None = None  # negative for a signal
    error: str | None = None
    leaked: tuple[Leftover, ...] = ()
    spared: tuple[Leftover, ...] = ()
    output: bytes = b""
    last: bool = False  # processes remain under this supervisor, so it takes no other run


Message = Setup | Plant | Planted | Launch | Ended
_DECODER: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)


def send(channel: socket.socket, message: Message) -> None:
    """A peer that has gone is noticed by the next `receive`."""
    body = msgspec.msgpack.encode(message)
    try:
        channel.sendall(_LENGTH.pack(len(body)) + body, socket.MSG_NOSIGNAL)
    except ConnectionError:
        return


def receive(channel: socket.socket) -> Message | None:
    """The next message, or None when the peer has gone."""
    header = _read(channel, _LENGTH.size)
    body = header and _read(channel, _LENGTH.unpack(header)[0])
    return _DECODER.decode(body) if body else None


def _read(channel: socket.socket, size: int) -> bytes:
    received = b""
    while len(received) < size:
        try:
            part = channel.recv(size - len(received))
        except ConnectionError:
            part = b""
        if not part:
            return b""
        received += part
    return received

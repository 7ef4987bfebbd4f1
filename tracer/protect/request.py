"""A client's request, as the service reads it from a unix stream socket.

    service:  READY, if it may act for this client; or DECLINED
    client:   MAGIC and the body's length, with its folder and its descriptors attached
              the body: the descriptors' numbers, argc, the file, argv and the environment
    service:  a random token, once the copy is mounted; or DECLINED
    client:   that token, by which it promises not to run the test itself
    service:  STARTED; or DECLINED, which frees it from that promise
    client:   a byte for each signal that it gets
    service:  the exit status in two bytes, negative for a signal

The body's fields are separated by NUL. Nothing in it says who the client is: see client.py.
"""

import os
import re
import socket
import time
from contextlib import ExitStack
from typing import NamedTuple

from tracer import limits
from tracer.protect.hooks.meshtrace_client import MAGIC, READY

_HEAD = re.compile(rb"((?:\d{1,7}(?:,\d{1,7}){0,999})?)\0([1-9]\d{0,6})\0([^\0]+)\0")
_HEADER_BYTES = len(MAGIC) + 4


class Declined(Exception):
    """The client must run the test itself. The text says why, and what to do about it."""


class Command(NamedTuple):
    """What the client would have executed."""

    numbers: tuple[int, ...]  # of its descriptors
    executable: bytes
    argv: tuple[bytes, ...]
    environment: dict[bytes, bytes]


class Request(NamedTuple):
    """A command, with the service's copies of the client's folder and descriptors."""

    command: Command
    folder: int
    descriptors: dict[int, int]  # by the number that the test gets


def parse(body: bytes) -> Command:
    """Raises Declined."""
    if not (head := _HEAD.match(body)):
        raise Declined("its request is malformed")
    listed, argc, executable = head[1], int(head[2]), head[3]
    words = body[head.end() :].split(b"\0")
    numbers = tuple(map(int, listed.split(b","))) if listed else ()
    pairs = [word.partition(b"=") for word in words[argc:]]
    is_whole = len(words) >= argc and all(name and equals for name, equals, _ in pairs)
    if not is_whole or len(set(numbers)) < len(numbers):
        raise Declined("its request is malformed")
    return Command(numbers, executable, tuple(words[:argc]), {k: v for k, _, v in pairs})


def receive(connection: socket.socket, undo: ExitStack) -> Request:
    """Read one request. `undo` closes its descriptors. Raises Declined or OSError."""
    deadline = time.monotonic() + limits.REQUEST_SECONDS
    connection.settimeout(limits.REQUEST_SECONDS)
    connection.sendall(READY, socket.MSG_NOSIGNAL)
    header, descriptors, _, _ = socket.recv_fds(
        connection, _HEADER_BYTES, limits.REQUEST_DESCRIPTORS + 1
    )
    for descriptor in descriptors:
        undo.callback(os.close, descriptor)
        os.set_inheritable(descriptor, False)
    if len(header) != _HEADER_BYTES or not header.startswith(MAGIC):
        raise Declined("its hooks are of another version of meshtrace; restart the service")
    if (size := int.from_bytes(header[len(MAGIC) :])) > limits.REQUEST_BYTES:
        raise Declined(f"its request is over {limits.REQUEST_BYTES // limits.MIB} MiB")
    body = bytearray()
    while len(body) < size:
        connection.settimeout(max(deadline - time.monotonic(), 0))
        if not (part := connection.recv(min(size - len(body), limits.MIB))):
            raise Declined("its request was cut short")
        body += part
    command = parse(bytes(body))
    if len(descriptors) != len(command.numbers) + 1:
        raise Declined(f"it has over {limits.REQUEST_DESCRIPTORS} open descriptors")
    folder, *inherited = descriptors
    return Request(command, folder, dict(zip(command.numbers, inherited, strict=True)))

"""The messages between the tracer and a supervisor, and the tracer's end of the channel."""

import os
import select
import socket
import struct
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from tracer.results import Ending
from tracer.system.owner import Owner
from tracer.system.paths import is_within

# An observer knows by this name that a test is a sweep's. The kernel keeps 15 bytes.
SUPERVISOR_NAME = b"meshtrace-super"
_LENGTH = struct.Struct("I")
_CHECK_MILLISECONDS = 50
# Without `site` it starts in half the time, so it is told where its two packages are.
_BOOT = "import sys; sys.path += sys.argv[1:]; from tracer.runner.supervisor import main; main()"
_PACKAGE_HOMES = (str(Path(__file__).parents[2]), str(Path(msgspec.__file__).parents[1]))


class Setup(Struct, frozen=True, tag=True):
    """The first message to a supervisor."""

    owner: Owner
    control_folders: tuple[bytes, ...]
    spare: tuple[bytes, ...]
    stdin: int | None = None  # a descriptor that it inherits, for the tests' standard input


class WriteControl(Struct, frozen=True, tag=True):
    """Leave the copy, if in one, and write the control."""


class Contain(Struct, frozen=True, tag=True):
    """Enter a mount namespace for the next run. All paths are real ones."""

    folder: bytes  # empty; the copy of layer N is kept in its N/upper
    layers: tuple[bytes, ...]  # each watched folder, and each mount below one, outermost first
    shared: tuple[bytes, ...]  # real files that the run sees as they are
    read_only: tuple[bytes, ...]  # mounted files, which can have no overlay
    limit: int  # bytes
    rebuilt: tuple[bytes, ...] = ()  # the layers whose lower folder is a skeleton
    is_traced: bool = True  # by fanotify; otherwise the upper layer is read afterwards
    walked: tuple[bytes, ...] | None = None  # the only folders to walk, where the watch may be huge
    supplied: tuple[bytes, ...] = ()  # missing folders that the run is to find empty

    def layer_of(self, path: bytes) -> bytes | None:
        for layer in reversed(self.layers):
            if is_within(path, layer):
                return layer
        return None

    def is_walked(self, path: bytes) -> bool:
        return any(
            is_within(path, top) for top in (self.layers if self.walked is None else self.walked)
        )

    def upper_of(self, path: bytes) -> bytes:
        """Where a path's copy would be kept. Empty if it is in no layer."""
        if not (layer := self.layer_of(path)):
            return b""
        return b"%s/%d/upper%s" % (self.folder, self.layers.index(layer), path[len(layer) :])


class Done(Struct, frozen=True, tag=True):
    """The answer to WriteControl or Contain, and the second one to Launch."""

    error: str | None
    is_in_copy: bool = False  # the supervisor stays in an empty one, for the next run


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
    call_log: bytes | None = None  # the file for a contained run's `Calls`, if they are wanted


class MaySpare(Struct, frozen=True, tag=True):
    """Asks which of these shared daemons may stay alive. The answer lists those that may."""

    pids: list[int]


class Ended(Struct, frozen=True, tag=True):
    """The first answer to Launch."""

    ending: Ending
    last: bool = False  # processes remain under this supervisor, so it takes no other run


Message = Setup | WriteControl | Contain | Done | Launch | MaySpare | Ended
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


class Supervisor:
    """A supervisor process, as the tracer sees it."""

    def __init__(self, tree: int, setup: Setup) -> None:
        self.tree = tree
        self.entered: Contain | None = None  # the copy that its next run would be in
        self.channel, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                # -B, or root would leave its caches in a user's checkout.
                [sys.executable, "-I", "-B", "-S", "-X", "utf8", "-c", _BOOT, *_PACKAGE_HOMES],
                stdin=theirs.fileno(),
                pass_fds=[setup.stdin] if setup.stdin else [],
                env={},
                cwd="/",
                # Out of reach of Ctrl-C and of a kill aimed at the pass's process group.
                start_new_session=True,
            )
        self.pid = self._process.pid
        send(self.channel, setup)

    def ask(self, request: WriteControl | Contain) -> str | None:
        """Returns what went wrong, if anything."""
        send(self.channel, request)
        self.entered = request if isinstance(request, Contain) else None
        return self.answer().error

    def answer(self) -> Done:
        reply = None
        if self._process.returncode is None:
            poll = select.poll()
            poll.register(self.channel, select.POLLIN)
            while not poll.poll(_CHECK_MILLISECONDS):
                self.kill_if_stopped()
            reply = receive(self.channel)
        done = reply if isinstance(reply, Done) else Done("the supervisor has died")
        self.entered = self.entered if done.is_in_copy else None
        return done

    def kill_if_stopped(self) -> None:
        """A test may stop its parent, which could then keep no time limit."""
        with suppress(ChildProcessError):
            if os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WNOHANG):
                self._process.kill()

    def stop(self) -> None:
        """End its run and then itself, just as the tracer's death would."""
        with suppress(OSError):
            self.channel.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self.channel.close()
        with suppress(ChildProcessError):
            os.waitid(os.P_PID, self.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
        self.kill_if_stopped()
        self._process.wait()

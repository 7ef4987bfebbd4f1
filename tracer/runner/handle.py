"""The tracer's end of a supervisor."""

import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import msgspec

from tracer.runner.protocol import Ended, Launch, Plant, Planted, Setup, receive, send

# Without `site` it starts in half the time, so it is told where its two packages are.
_BOOT = "import sys; sys.path += sys.argv[1:]; from tracer.runner.supervisor import main; main()"
_PACKAGE_HOMES = (str(Path(__file__).parents[2]), str(Path(msgspec.__file__).parents[1]))


class Supervisor:
    def __init__(self, tree: int, setup: Setup) -> None:
        self.tree = tree
        self._channel, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                # -B, or root would leave its caches in a user's checkout.
                [sys.executable, "-I", "-B", "-S", "-X", "utf8", "-c", _BOOT, *_PACKAGE_HOMES],
                stdin=theirs.fileno(),
                env={},
                cwd="/",
                # Out of reach of Ctrl-C and of a kill aimed at the pass's process group.
                start_new_session=True,
            )
        self.pid = self._process.pid
        send(self._channel, setup)

    def fileno(self) -> int:
        return self._channel.fileno()

    def plant(self) -> str | None:
        """Have the opening control written. Returns what went wrong, if anything."""
        send(self._channel, Plant())
        reply = receive(self._channel)
        return reply.error if isinstance(reply, Planted) else "the supervisor has died"

    def launch(self, launch: Launch) -> None:
        send(self._channel, launch)

    def ending(self) -> Ended | None:
        """Call when readable. None if the supervisor was killed."""
        reply = receive(self._channel)
        return reply if isinstance(reply, Ended) else None

    def stop(self) -> None:
        """End its run and then itself, just as the tracer's death would."""
        with suppress(OSError):
            self._channel.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self._channel.close()
        self._process.wait()

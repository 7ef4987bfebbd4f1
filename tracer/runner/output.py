"""A test's output: a bounded tail always, and a copy for the user where asked."""

import os
import select
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass

from tracer import limits
from tracer.system.owner import Owner

_PIPE_BYTES = 1 << 20
_BUFFER = memoryview(bytearray(_PIPE_BYTES))  # os.read would map and unmap this much on each call
# Waking for each line would slow a test by more than tracing does. So output that nobody is shown
# is left in its pipe for a while, as long as it comes too slowly to fill that.
_SHORTEST_REST, _FIRST_REST, _LONGEST_REST, _SLOW_BYTES = 0.002, 0.05, 0.1, 4096


@dataclass
class _Stream:
    source: int
    sink: int | None
    unsent: bytes = b""
    rest: float = _FIRST_REST
    rests_until: float = 0.0


class Output:
    """The pipes behind a test's stdout and stderr."""

    def __init__(self, owner: Owner, show_on: tuple[int, int] | None) -> None:
        self.tail = b""
        self._owner = owner
        self._streams: list[_Stream] = []
        self._write_ends: list[int] = []
        if show_on is None:
            self.stdout = self.stderr = self._pipe(None)
        else:
            # A terminal is handed on as it is, since tests behave differently without one.
            self.stdout, self.stderr = (fd if os.isatty(fd) else self._pipe(fd) for fd in show_on)

    def handed_over(self) -> None:
        while self._write_ends:
            os.close(self._write_ends.pop())

    def wait(self, seconds: float, also: list[int]) -> list[int]:
        """Move output along until something happens. Returns those of `also` that are readable."""
        now = time.monotonic()
        sources = [s.source for s in self._streams if not s.unsent and s.rests_until <= now]
        rests = [s.rests_until - now for s in self._streams if s.rests_until > now]
        seconds = min([seconds, *rests])
        sinks = [s.sink for s in self._streams if s.unsent and s.sink is not None]
        readable, writable, _ = select.select(sources + also, sinks, [], min(max(seconds, 0), 60))
        for stream in list(self._streams):
            if stream.source in readable:
                self._read(stream)
            elif stream.unsent and stream.sink in writable:
                # This much never blocks, so a stalled reader cannot suspend the time limit.
                self._show(stream, select.PIPE_BUF)
                writable.remove(stream.sink)
        return [descriptor for descriptor in also if descriptor in readable]

    def close(self) -> None:
        for stream in list(self._streams):
            # Once for what the pipe holds, and once more to find its end.
            for _ in range(2):
                if stream in self._streams:
                    self._read(stream)
            while stream.unsent:
                self._show(stream, _PIPE_BYTES)
        for stream in self._streams:
            self._keep_open_for_daemon(stream.source)

    def _pipe(self, sink: int | None) -> int:
        # Made as the owner, or the test could not reopen it as /dev/stderr.
        with self._owner.acting():
            source, write_end = os.pipe()
        os.set_blocking(source, False)
        self._streams.append(_Stream(source, sink))
        self._write_ends.append(write_end)
        return write_end

    def _read(self, stream: _Stream) -> None:
        try:
            chunk = bytes(_BUFFER[: os.readv(stream.source, [_BUFFER])])
        except BlockingIOError:
            return
        self.tail = (self.tail + chunk[-limits.OUTPUT_BYTES :])[-limits.OUTPUT_BYTES :]
        if not chunk:
            os.close(stream.source)
            self._streams.remove(stream)
        elif stream.sink is not None:
            stream.unsent += chunk
        elif len(chunk) < _SLOW_BYTES:
            stream.rests_until = time.monotonic() + stream.rest
            stream.rest = min(stream.rest * 8, _LONGEST_REST)
        else:
            stream.rest = _SHORTEST_REST

    def _show(self, stream: _Stream, most: int) -> None:
        assert stream.sink is not None
        try:
            stream.unsent = stream.unsent[os.write(stream.sink, stream.unsent[:most]) :]
        except OSError:
            stream.sink, stream.unsent = None, b""

    def _keep_open_for_daemon(self, source: int) -> None:
        """A spared daemon would die of SIGPIPE if nobody read its output."""
        os.set_blocking(source, True)
        with suppress(OSError):
            subprocess.Popen(
                ["/bin/cat"],
                stdin=source,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                user=self._owner.uid,
                group=self._owner.gid,
                extra_groups=[],
                start_new_session=True,
            )
        os.close(source)

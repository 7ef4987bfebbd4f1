"""A thread that empties the kernel's queues while the tracer is too busy to, as when it hashes."""

import threading
from collections.abc import Callable

_IDLE_SECONDS = 0.05

Read = Callable[[float], None]  # reads one queue, if nobody has for that many seconds


class BackgroundReader:
    """One thread for all the queues, since each wake may take a test's core.

    Close it before those queues.
    """

    def __init__(self, *reads: Read) -> None:
        self.reads, self._closing = list(reads), threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._closing.wait(_IDLE_SECONDS):
            for read in self.reads:
                read(_IDLE_SECONDS)

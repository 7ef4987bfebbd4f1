"""The query behind `liveness --mtime`. It is called in loops, so it imports next to nothing."""

import os
import time
from collections.abc import Callable, Iterator

from tracer.store.connection import OBSERVER_LOCK

# For a path: the last mtime that the ledger explains, and the time of the last sign of life.
LookUp = Callable[[bytes], tuple[int, int] | None]

_SECOND = 10**9
_STORING = 5 * _SECOND  # A running observer has stored any change that is older than this.
_BUSY = 2 * _SECOND  # A sign of life this recent is as good as one just now.
_POLL_SECONDS = 0.01


def signs_of_life(
    look_up: LookUp, state: bytes, files: list[tuple[bytes, os.stat_result]]
) -> Iterator[tuple[int, int]]:
    """The files whose mtime is no sign of life, by their place in the list, each with its last one.

    Those that the observer has yet to store come last, and may take as long as the observer does.
    """
    waiting = []
    for place, (path, status) in enumerate(files):
        mtime, life = look_up(path) or (0, 0)
        if mtime == status.st_mtime_ns:
            yield place, life
        elif not 0 <= status.st_mtime_ns - life < _BUSY:
            waiting.append((place, path, status))
    for place, path, status in waiting:
        await_observer(state, status.st_ctime_ns)
        mtime, life = look_up(path) or (0, 0)
        # A test may have changed it again meanwhile.
        if mtime == status.st_mtime_ns or (mtime and mtime == _mtime_now(path)):
            yield place, life


def await_observer(state: bytes, changed: int) -> None:
    """Wait until a running observer has stored the changes up to that ctime, or 5 s after it."""
    while 0 <= time.time_ns() - changed < _STORING:
        try:
            # To open its lock wakes the observer, which sets the mtime to how far it has got.
            descriptor = os.open(os.path.join(state, OBSERVER_LOCK), os.O_RDONLY | os.O_NONBLOCK)
            with open(descriptor, "rb", buffering=0) as lock:
                is_running = os.path.exists(f"/proc/{int(lock.read(20))}")
                if not is_running or os.fstat(descriptor).st_mtime_ns > changed:
                    return
        except (OSError, ValueError):
            return
        time.sleep(_POLL_SECONDS)


def _mtime_now(path: bytes) -> int | None:
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return None

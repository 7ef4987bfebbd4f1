"""End a tree whose supervisor was killed, going by the witnesses' word on who belongs to it."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress

_GIVE_UP_SECONDS = 10.0
_BATCH = 256


def kill_orphans(living: Callable[[], set[int]]) -> None:
    """`living` reads the latest events each time that it is called."""
    deadline = time.monotonic() + _GIVE_UP_SECONDS
    while time.monotonic() < deadline:
        held: dict[int, int] = {}
        for pid in living():
            if len(held) < _BATCH:
                with suppress(OSError):
                    held[pid] = os.pidfd_open(pid)
        if not held and not living():
            return
        # Still a member after its pidfd was opened, so the pidfd is not a stranger's.
        members = living()
        for pid, descriptor in held.items():
            if pid in members:
                with suppress(ProcessLookupError):
                    signal.pidfd_send_signal(descriptor, signal.SIGKILL)
            os.close(descriptor)

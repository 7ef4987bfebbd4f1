"""Which files some process has a lock on, from /proc/locks."""

import math
import os
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tracer.watch.index import Index

# A reading stalls for milliseconds, and slows every lock call on the machine meanwhile.
_READING_SHARE = 0.02
_STALE_SECONDS = 0.5  # how long after the next reading was due an old one may still be used


class _Reading(NamedTuple):
    inodes: set[tuple[int, int]]
    next_at: float


class LockedFiles:
    """The watched files that are locked. A thread renews the list, unless it is too old to use."""

    def __init__(self, index: Index) -> None:
        self._index, self._reader = index, ThreadPoolExecutor(1)
        self._reading = _Reading(set(), -math.inf)
        self._pending: Future[_Reading] | None = None
        self._paths: list[bytes] = []

    def close(self) -> None:
        self._reader.shutdown()

    def paths(self) -> list[bytes]:
        before, now = self._reading.inodes, time.monotonic()
        if self._pending:
            self._reading, self._pending = self._pending.result(), None
        if now > self._reading.next_at + _STALE_SECONDS:
            self._reading = _read()
        elif now > self._reading.next_at:
            self._pending = self._reader.submit(_read)
        index, inodes = self._index, self._reading.inodes
        if inodes != before:
            nodes = (node for node in index.by_id.values() if node.id[:2] in inodes)
            self._paths = [path for node in nodes for path in node.paths if index.is_inside(path)]
        return self._paths


def _read() -> _Reading:
    began = time.monotonic()
    inodes = locked_inodes()
    return _Reading(inodes, began + (time.monotonic() - began) / _READING_SHARE)


def locked_inodes() -> set[tuple[int, int]]:
    """The device and inode of each file that some process has a lock on."""
    found = set()
    for line in Path("/proc/locks").read_text().splitlines():
        with suppress(ValueError):
            major, minor, inode = line.split()[-3].split(":")
            found.add((os.makedev(int(major, 16), int(minor, 16)), int(inode)))
    return found

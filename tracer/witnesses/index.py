"""The watched files by identity and by path, and how each stood when a run began."""

import os
import stat
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from tracer import limits
from tracer.system.paths import open_regular
from tracer.witnesses.events import Stamp
from tracer.witnesses.fanotify import Place

Baseline = dict[bytes, Stamp | None]
_CHECKSUM_BYTES = 16 * limits.MIB


@dataclass(eq=False, slots=True)
class Node:
    identity: bytes
    stamp: Stamp | None = None  # None until the file has been looked at
    paths: list[bytes] = field(default_factory=list)
    children: set[bytes] | None = None  # the paths in it, if it is a folder
    unclosed: int = 0  # reports of an open that no report of a close has followed

    @property
    def regular(self) -> bool:
        return self.children is None and (self.stamp is None or stat.S_ISREG(self.stamp.mode))


class Index:
    def __init__(self) -> None:
        self.by_identity: dict[bytes, Node] = {}
        self.by_path: dict[bytes, Node] = {}
        # A link that leads outside stands for its target, which is indexed under the link's path.
        self.link_targets: dict[bytes, Place] = {}
        self.link_paths: dict[Place, bytes] = {}
        self.in_memory: set[int] = set()  # devices on which a store through mmap moves no time
        self.stale: set[Node] = set()
        self._baselines: dict[int, Baseline] = {}

    def path_of(self, place: Place | None) -> bytes | None:
        if place is None:
            return None
        folder = self.by_identity.get(place[0])
        if folder:
            return folder.paths[0] + b"/" + place[1]
        return self.link_paths.get(place)

    def add(self, path: bytes, node: Node) -> None:
        self._remember(path)
        self.by_identity[node.identity] = self.by_path[path] = node
        node.paths.append(path)
        self._siblings(path).add(path)

    def add_link(self, path: bytes, target: Place) -> None:
        self.link_targets[path], self.link_paths[target] = target, path
        self._siblings(path).add(path)

    def remove(self, path: bytes, keep_link: bool = False) -> list[tuple[bytes, Node]]:
        """Forget a path and all below it. Returns what was there, outermost first."""
        removed = []
        for each in list(self.walk(path)):
            if node := self.by_path.get(each):
                self._remember(each)
                del self.by_path[each]
                node.paths.remove(each)
                if not node.paths:
                    del self.by_identity[node.identity]
                    self.stale.discard(node)
                if node.children:
                    node.children.clear()
                removed.append((each, node))
            if each in self.link_targets and not (keep_link and each == path):
                del self.link_paths[self.link_targets.pop(each)]
        if path not in self.link_targets:
            self._siblings(path).discard(path)
        return removed

    def walk(self, path: bytes) -> Iterator[bytes]:
        yield path
        node = self.by_path.get(path)
        for child in (node.children if node else None) or ():
            yield from self.walk(child)

    def stamp(self, path: bytes, status: os.stat_result) -> Stamp:
        hidden = status.st_dev in self.in_memory and stat.S_ISREG(status.st_mode)
        return Stamp(
            status.st_mode,
            status.st_ino,
            status.st_size,
            status.st_mtime_ns,
            status.st_atime_ns,
            status.st_ctime_ns,
            _checksum(path, status.st_size) if hidden else None,
        )

    def stamp_now(self, path: bytes) -> Stamp | None:
        try:
            return self.stamp(path, os.stat(path, follow_symlinks=path in self.link_targets))
        except OSError:
            return None

    def open_baseline(self, tree: int) -> None:
        """Only files that changed since the last run began are looked at again."""
        for node in self.stale:
            for path in node.paths:
                self._remember(path)
            node.stamp = self.stamp_now(node.paths[0]) or node.stamp
        self.stale.clear()
        self._baselines[tree] = {}

    def close_baseline(
        self, tree: int, paths: Iterable[bytes]
    ) -> dict[bytes, tuple[Stamp | None, Stamp | None]]:
        """Each path as it was when the run began, and as it is now."""
        baseline, states = self._baselines.pop(tree, {}), {}
        for path in paths:
            node = self.by_path.get(path)
            states[path] = baseline.get(path, node.stamp if node else None), self.stamp_now(path)
            if node:
                self.stale.add(node)
        return states

    def _remember(self, path: bytes) -> None:
        node = self.by_path.get(path)
        for baseline in self._baselines.values():
            if len(baseline) < limits.ENTRIES:
                baseline.setdefault(path, node.stamp if node else None)

    def _siblings(self, path: bytes) -> set[bytes]:
        folder = self.by_path.get(path.rpartition(b"/")[0])
        return folder.children if folder and folder.children is not None else set()


def _checksum(path: bytes, size: int) -> int:
    """Past the size limit, a value that never repeats, so that the file counts as changed."""
    if size > _CHECKSUM_BYTES:
        return int.from_bytes(os.urandom(8))
    with open(open_regular(path, os.O_RDONLY | os.O_NOATIME), "rb", buffering=0) as file:
        return zlib.crc32(file.read(size))

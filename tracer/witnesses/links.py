"""Which symbolic links stand for their targets, and whether they still lead there."""

import os
from collections.abc import Callable
from typing import NamedTuple

from tracer.system.paths import is_within
from tracer.witnesses.index import Index

_NOT_STORAGE = (b"/proc", b"/sys")


class LinkRules(NamedTuple):
    may_follow: Callable[[bytes, bytes], bool]  # a link, into its target's folder
    outranks: Callable[[bytes, bytes], bool]  # a link, over another watched name of its target


class Links:
    def __init__(
        self,
        index: Index,
        roots: tuple[bytes, ...],
        rules: LinkRules,
        watch_folder: Callable[[bytes], bytes],
    ) -> None:
        self._index, self._rules, self._watch_folder = index, rules, watch_folder
        self._roots = {os.path.realpath(root): root for root in roots}

    def follow(self, path: bytes) -> bool:
        """Let a link stand for its target, which need not exist yet."""
        target = os.path.realpath(path)
        folder, name = os.path.split(target)
        if not self._may_be_durable(target):
            return False
        place, other_name = None, self._watched_name(target)
        if other_name is None and os.path.isdir(folder):
            if not self._rules.may_follow(path, folder):
                return False
            place = (self._watch_folder(folder), name)
            other_name = self._index.path_of(place)
        if other_name and (os.path.isdir(target) or not self._rules.outranks(path, other_name)):
            return False
        self._index.remove(path)
        # Without a place of its own it hears nothing of renames, and `strayed` makes up for that.
        self._index.add_link(path, place if place and not other_name else (b"", path))
        return True

    def strayed(self) -> list[bytes]:
        """Links that now lead elsewhere: a folder or link on the way changed without a report."""
        return [path for path in self._index.link_targets if self._has_strayed(path)]

    def _has_strayed(self, path: bytes) -> bool:
        node = self._index.by_path.get(path)
        try:
            return os.stat(path).st_ino != (node and node.stamp and node.stamp.inode)
        except OSError:
            return node is not None

    def _may_be_durable(self, target: bytes) -> bool:
        return not (
            any(is_within(root, target) for root in self._roots)
            or any(is_within(target, system) for system in _NOT_STORAGE)
            or (os.path.lexists(target) and not (os.path.isfile(target) or os.path.isdir(target)))
        )

    def _watched_name(self, target: bytes) -> bytes | None:
        for real, root in self._roots.items():
            if is_within(target, real):
                return root + target[len(real) :]
        return None

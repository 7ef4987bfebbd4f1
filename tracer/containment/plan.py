"""What to cover with an overlay, and which real files to let through."""

import os
import stat
from collections.abc import Callable, Iterable
from contextlib import suppress

from tracer import limits
from tracer.attribution.policy import LOCK_ENDINGS, Policy
from tracer.events import Names
from tracer.system.paths import is_locked, is_within, open_regular


def layers_of(
    roots: Iterable[bytes], mount_points: Iterable[bytes]
) -> tuple[tuple[bytes, ...], list[bytes]]:
    """The folders that each need an overlay, and the mounted files, which can't have one."""
    roots = list(roots)
    below = {path for path in mount_points if any(is_within(path, root) for root in roots)}
    folders = {*roots, *filter(os.path.isdir, below)}
    return tuple(sorted(folders)), sorted(below - folders)


class Sharing:
    """Which real files a contained run must see as they are.

    A lock on a copy would exclude nobody, and a copy of a pipe or a socket leads nowhere.
    """

    def __init__(self, policy: Policy, globs: tuple[bytes, ...]) -> None:
        self._policy, self._globs = policy, globs

    def is_candidate(self, names: Names, mode: int) -> bool:
        """A quick test by name and type, made once for each file."""
        if stat.S_IFMT(mode) not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
            return True
        is_named = any(name.endswith((b".lock", b"-shm")) for name in names)
        return (is_named and stat.S_ISREG(mode)) or self._is_passed_through(names)

    def shared(
        self,
        candidates: Iterable[bytes],
        locked: Iterable[bytes],
        names_of: Callable[[bytes], Names],
    ) -> list[bytes]:
        """`locked` are files that some process has a lock on. `names_of` gives all of a file's."""
        found: set[bytes] = set()
        for path in candidates:
            with suppress(OSError):
                status, names = os.lstat(path), names_of(path)
                if stat.S_ISLNK(status.st_mode):
                    continue
                if not stat.S_ISREG(status.st_mode) or self._is_passed_through(names):
                    found.add(path)
                elif path.endswith(b"-shm"):
                    database = path.removesuffix(b"-shm")
                    found |= (
                        {database, database + b"-wal", path} if _has_connections(path) else set()
                    )
                elif status.st_size <= limits.LOCK_BYTES and not any(
                    map(self._policy.is_durable, names)
                ):
                    found.add(path)
        for path in locked:
            with suppress(OSError):
                # A locked log is still a log. Only what holds no evidence of its own is shared.
                is_lock = path.endswith(LOCK_ENDINGS)
                if os.lstat(path).st_size <= limits.LOCK_BYTES * is_lock and os.path.isfile(path):
                    found.add(path)
        tops = {path for path in found if os.path.isdir(path)}
        return sorted(p for p in found if not any(p != top and is_within(p, top) for top in tops))

    def _is_passed_through(self, names: Names) -> bool:
        return any(self._policy.matches(name, glob) for glob in self._globs for name in names)


def _has_connections(path: bytes) -> bool:
    """Every connection to a SQLite database in WAL mode has a lock on its -shm file."""
    with open(open_regular(path), "rb") as file:
        return is_locked(file.fileno())

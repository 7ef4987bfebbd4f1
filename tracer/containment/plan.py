"""What to cover with an overlay, and which real files to let through."""

import os
import stat
from collections.abc import Iterable

from tracer import limits
from tracer.attribution.policy import Policy
from tracer.events import Names
from tracer.runner.protocol import Contain
from tracer.system.paths import folders_above, is_within


class Planner:
    """Plans each run's copy. It shares FIFOs, sockets and devices, whose copies lead nowhere."""

    def __init__(self, policy: Policy, pass_through: tuple[bytes, ...]) -> None:
        self._policy, self._globs = policy, pass_through

    def is_shared(self, names: Names, mode: int) -> bool:
        if stat.S_IFMT(mode) not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
            return True
        is_listed = any(self._policy.matches(name, glob) for glob in self._globs for name in names)
        return is_listed and not stat.S_ISLNK(mode)

    def plan(
        self,
        folder: bytes,
        roots: Iterable[bytes],
        mount_points: Iterable[bytes],
        shared: Iterable[bytes],
    ) -> Contain:
        """`shared` are the paths for which `is_shared` holds."""
        roots, shared = list(roots), set(shared)
        below = {path for path in mount_points if any(is_within(path, root) for root in roots)}
        layers = {*roots, *filter(os.path.isdir, below)}
        return Contain(
            folder,
            tuple(sorted(layers)),
            tuple(sorted(path for path in shared if shared.isdisjoint(folders_above(path)))),
            tuple(sorted(below - layers - shared)),
            limits.COPY_BYTES,
        )

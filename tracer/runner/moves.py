"""A contained run's renames, links and removals at the edge of its copy.

An overlay is a filesystem of its own, so a rename or link across its edge fails with EXDEV. A test
that ignores the error must not pass as clean. `mv` copies the file and removes the source instead,
which would leave a real file nowhere but in the copy.
"""

import os
from dataclasses import dataclass

from tracer import limits
from tracer.runner.namespace import Namespace
from tracer.system.paths import is_within, with_folders_above


@dataclass
class _Refusal:
    """A call that failed with EXDEV, and what the test has yet to do to make up for it."""

    target: bytes
    must_create: bool
    must_remove: bool


class Moves:
    """What one run has tried to move, and which files outside the copy it has made."""

    def __init__(self, namespace: Namespace) -> None:
        self._namespace = namespace
        self._refusals: dict[bytes, _Refusal] = {}  # by source
        self._by_target: dict[bytes, _Refusal] = {}
        self._moved_in: dict[bytes, bytes] = {}  # each real source's target in the copy
        self._made: set[bytes] = set()
        self._differing: set[bytes] = set()

    def refused(self) -> set[bytes]:
        """The watched paths where the run has not got what it would have on the real files."""
        paths = set(self._differing)
        for source, refusal in self._refusals.items():
            if refusal.must_create or refusal.must_remove:
                paths |= {source, refusal.target}
        return set(filter(self._namespace.plan.layer_of, paths))

    def note_creation(self, path: bytes) -> None:
        """The run is about to create that name, or to open it for writing."""
        if refusal := self._by_target.pop(path, None):
            refusal.must_create = False
        is_real = not self._namespace.is_private(path)
        if is_real and len(self._made) < limits.FILE_USES and not os.path.lexists(path):
            self._made.add(path)

    def note_move(self, source: bytes, target: bytes, *, is_link: bool, may_replace: bool) -> None:
        namespace = self._namespace
        is_void = not may_replace and os.path.lexists(target)
        if not is_link and may_replace:
            namespace.unshare_special(target)
        crosses = namespace.mount_of(source) != namespace.mount_of(target)
        if not crosses and not namespace.cannot_rename(source):
            if is_link:
                self.note_creation(target)
            elif not is_void:
                self._note_rename(source, target)
            return
        if not os.path.lexists(source):
            return
        if not is_link and namespace.is_private(target) and not namespace.is_private(source):
            self._moved_in[source] = target
        if namespace.real_device(source) == namespace.real_device(target):
            refusal = _Refusal(target, not is_void, must_remove=not (is_link or is_void))
            self._refusals[source] = refusal
            # What is written through a link would have reached the watched file.
            if not is_link or namespace.is_private(target):
                self._by_target[target] = refusal

    def may_remove(self, path: bytes) -> bool:
        """False for a real file that the run did not make, and has just moved into its copy."""
        if refusal := self._refusals.get(path):
            refusal.must_remove = False
        above = with_folders_above(path) if self._moved_in else ()
        targets = [self._moved_in[at] for at in above if at in self._moved_in]
        self._moved_in.pop(path, None)
        if targets and path not in self._made:
            self._differing.add(targets[0])
            return False
        self._made.discard(path)
        self._namespace.unshare_special(path)
        if path in self._namespace.shared or path in self._namespace.plan.layers:
            self._differing.add(path)  # It is a mount point, so the call fails with EBUSY.
        return True

    def _note_rename(self, source: bytes, target: bytes) -> None:
        if refusal := self._by_target.pop(target, None):
            refusal.must_create = False
        below = self._made if os.path.isdir(source) else self._made & {source}
        moved = {path for path in below if is_within(path, source)}
        self._made -= moved | {target}
        self._made |= {target + path[len(source) :] for path in moved}

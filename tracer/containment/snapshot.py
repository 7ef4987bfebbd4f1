"""The real files just before a run without root: the watched folders, and their links' targets.

Nothing reports other programs' changes without root, so each file is compared with this afterwards.
Under the `project` rules the watch may be a whole home, so only its mesh folders are walked. Any
other file is looked at after the run, when its ctime shows whether it is still as it was.
"""

import itertools
import os
import stat
import time
from collections import defaultdict
from collections.abc import Iterator, Set
from contextlib import closing

from tracer import limits
from tracer.attribution.policy import Policy
from tracer.errors import Failure
from tracer.events import FILE_TIME_TICK, FileId, FileState, Names
from tracer.results import RuleSet
from tracer.runner.protocol import Contain
from tracer.system.libc import is_privileged
from tracer.system.paths import lstat_or_none, with_folders_above
from tracer.watch.filesystems import Filesystems
from tracer.watch.index import Index, Node, read_named_pid, state_of

_TICK_SECONDS = FILE_TIME_TICK / 1e9
_SECOND = 10**9


class DiskSnapshot:
    """An index that is filled by one walk. Each path is a file of its own, as it is in the copy."""

    def __init__(self, policy: Policy) -> None:
        self._policy, self._numbers = policy, itertools.count(1)
        with closing(Filesystems()) as filesystems:
            self.mount_points = filesystems.mount_points()
            self.index = index = Index(filesystems, policy.is_exempt, policy.is_durable)
        index.set_roots({os.path.realpath(folder): folder for folder in policy.watch})
        self.states: dict[bytes, FileState] = {}
        self._unlisted: set[bytes] = set()  # folders that the user cannot list
        self._hard_links: dict[tuple[int, int, int], list[bytes]] = defaultdict(list)
        self._other_paths: dict[bytes, list[bytes]] = {}
        self._taken = time.time_ns() - FILE_TIME_TICK
        is_partial = policy.rules is RuleSet.PROJECT
        self.walked = tuple(map(os.path.realpath, policy.mesh_folders)) if is_partial else None
        self._starts = list(index.roots if self.walked is None else self.walked)
        self._tops, new = set[bytes](), self._starts
        while new:
            self._tops.update(new)
            for path, status in itertools.chain(*map(self._walk, new)):
                if path not in self.states:
                    self._enter(path, status)
            targets = index.links_to.keys() - self.states.keys() - self._tops
            new = sorted(itertools.filterfalse(index.is_inside, targets))

    def new_id(self) -> FileId:
        return FileId(0, next(self._numbers), 0)

    def learn(self, path: bytes) -> FileState | None:
        """A real file that was not walked, as it is now. It is entered if it has not changed."""
        state = state_now(path)
        if state and (stat.S_ISDIR(state.mode) or state.ctime < self._taken):
            self.states[path] = state
        return state

    def node_at(self, path: bytes) -> Node:
        """The real file at a path: the one at the start, or else one that an outsider has made."""
        return self.index.by_path.get(path) or self._add(path, state_now(path))

    def names_of(self, path: bytes) -> Names:
        """All the names of the file that was at that path, through links of both kinds."""
        paths = self._other_paths.get(path, [path])
        return tuple(name for each in paths for name in self.index.names_at(each))

    def has_changed(self, path: bytes) -> bool:
        before, now = self.states.get(path), state_now(path)
        return not before or not now or now._replace(atime=before.atime) != before

    def wait_for_the_clock(self) -> None:
        """Return once any further change must give a file other times than it has here."""
        newest = max((state.ctime for state in self.states.values()), default=0) / 1e9
        time.sleep(min(max(newest + _TICK_SECONDS - time.time(), 0), _TICK_SECONDS))

    def changed_outside(self, plan: Contain) -> Iterator[tuple[bytes, FileState]]:
        """The changed real files that the run could reach, each with its larger state."""
        tops = {*plan.shared, *(self._tops.difference(self._starts))}
        for (*_, count), linked in self._hard_links.items():
            tops.update(linked if sum(map(self.index.is_inside, linked)) < count else ())
        if not tops:
            return
        paths = {path for top in tops for path, _ in self._walk(top)}
        paths |= {path for path in self.states if not tops.isdisjoint(with_folders_above(path))}
        for path in sorted(paths):
            before, now = self.states.get(path), state_now(path)
            is_same = before and now and (before.inode, before.mode) == (now.inode, now.mode)
            if before and now and is_same and stat.S_ISREG(now.mode):
                is_same = not differs(before, now)
            if not is_same and (states := list(filter(None, (before, now)))):
                yield path, max(states, key=lambda state: state.size)

    def unmapped(self, plan: Contain, moved: Set[bytes]) -> Iterator[bytes]:
        """What the user could change, but the overlay can't copy up: the namespace lacks its ids.

        A folder of that kind blocks everything below it. The run has tried to move `moved`.
        """
        own, shared = (os.geteuid(), os.getegid()), set(plan.shared)
        walked = {path: state for path, state in self.states.items() if plan.is_walked(path)}
        foreign = {path for path, state in walked.items() if state.owner != own}
        if is_privileged() or not (foreign := foreign.difference(plan.layers)):
            return
        for path, state in walked.items():
            above = with_folders_above(path)
            if foreign.isdisjoint(above) or not shared.isdisjoint(above) or not plan.layer_of(path):
                continue
            may_change = not state.target and (state.owner[0] == own[0] or os.access(path, os.W_OK))
            may_hide_files = path in self._unlisted and os.access(path, os.X_OK)
            if may_change or may_hide_files or path in moved:
                yield path

    def _walk(self, top: bytes) -> Iterator[tuple[bytes, os.stat_result]]:
        """A real path and all that is below it now, outermost first."""
        waiting = [top]
        while waiting:
            path = waiting.pop()
            try:
                status = os.lstat(path)
                yield path, status
                if stat.S_ISDIR(status.st_mode):
                    waiting += [path + b"/" + name for name in os.listdir(path)]
            except (FileNotFoundError, NotADirectoryError):
                continue
            except OSError:
                self._unlisted.add(path)

    def _enter(self, path: bytes, status: os.stat_result) -> None:
        if len(self.states) >= limits.ENTRIES:
            cause = f"the watched folders hold over {limits.ENTRIES:,} entries"
            raise Failure(cause, "watch a smaller folder")
        index, state = self.index, state_of(path, status)
        self.states[path] = state
        self._add(path, state)
        if self._policy.is_shared(names := index.names_at(path), state.mode):
            index.shareable.add(path)
        is_followed = state.target and not all(map(self._policy.is_exempt, names))
        if state.target and is_followed and index.may_follow(path, state.target):
            index.links.add(path)
            index.set_target(path, state.target.path)
        if stat.S_ISREG(state.mode) and status.st_nlink > 1:
            self._other_paths[path] = self._hard_links[state.device, state.inode, status.st_nlink]
            self._other_paths[path].append(path)

    def _add(self, path: bytes, state: FileState | None) -> Node:
        node = Node(self.new_id(), path, None, state)
        node.named_pid = read_named_pid(path) if path.endswith(b".pid") else 0
        self.index.add(path, node)
        return node


def state_now(path: bytes) -> FileState | None:
    return state_of(path, status) if (status := lstat_or_none(path)) else None


def differs(real: FileState, copy: FileState) -> bool:
    # The filesystem of the copies may keep only whole seconds.
    return real.size != copy.size or copy.mtime not in (real.mtime, real.mtime // _SECOND * _SECOND)

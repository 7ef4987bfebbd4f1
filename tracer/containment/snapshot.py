"""The real files just before a run without root: the watched folders, and their links' targets."""

import os
import stat
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, suppress

from tracer import limits
from tracer.attribution.policy import Policy
from tracer.errors import Failure
from tracer.events import FILE_TIME_TICK, FileState, LinkTarget, Names
from tracer.watch.filesystems import Filesystems
from tracer.watch.index import Index, read_named_pid, state_of

_TICK_SECONDS = FILE_TIME_TICK / 1e9


class DiskSnapshot:
    """The state of every watched file, by its real path."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        with closing(Filesystems()) as filesystems:
            self.mount_points = filesystems.mount_points()
            # Only for its names: nothing is entered in it but the folders and the links.
            self.index = Index(filesystems, policy.is_exempt, policy.is_durable)
        self.index.set_roots({os.path.realpath(folder): folder for folder in policy.watch})
        self.states: dict[bytes, FileState] = {}
        self.named_pids: dict[bytes, int] = {}
        self.unlisted: set[bytes] = set()  # folders that the user cannot list
        self.outside: list[bytes] = []  # the links' targets that are in no watched folder
        self._hard_links: dict[tuple[int, int], list[bytes]] = defaultdict(list)
        self._link_counts: dict[tuple[int, int], int] = {}
        for root in self.index.roots:
            self._enter(root)
        while targets := self._new_targets():
            self.outside += targets
            for target in targets:
                self._enter(target)

    def wait_for_the_clock(self) -> None:
        """Return once any further change must give a file other times than it has here."""
        newest = max((state.ctime for state in self.states.values()), default=0) / 1e9
        time.sleep(min(max(newest + _TICK_SECONDS - time.time(), 0), _TICK_SECONDS))

    def names_of(self, path: bytes) -> Names:
        """All the names of the file that was at that path, through links of both kinds."""
        state = self.states.get(path)
        paths = (state and self._hard_links.get((state.device, state.inode))) or [path]
        return tuple(name for each in paths for name in self.index.names_at(each))

    def linked_elsewhere(self) -> Iterator[bytes]:
        """The files that also have a hard link outside the watch."""
        for file, paths in self._hard_links.items():
            if sum(map(self.index.is_inside, paths)) < self._link_counts[file]:
                yield from paths

    def walk(self, top: bytes) -> Iterator[tuple[bytes, os.stat_result]]:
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
                self.unlisted.add(path)

    def _enter(self, top: bytes) -> None:
        for path, status in self.walk(top):
            if path in self.states:
                continue
            if len(self.states) >= limits.ENTRIES:
                cause = f"the watched folders hold over {limits.ENTRIES:,} entries"
                raise Failure(cause, "watch a smaller folder")
            state = self.states[path] = state_of(path, status)
            if state.target and self._may_follow(path, state.target):
                self.index.set_target(path, state.target.path)
            if stat.S_ISREG(state.mode) and status.st_nlink > 1:
                self._hard_links[state.device, state.inode].append(path)
                self._link_counts[state.device, state.inode] = status.st_nlink
            if path.endswith(b".pid"):
                self.named_pids[path] = read_named_pid(path)

    def _new_targets(self) -> list[bytes]:
        unknown = self.index.links_to.keys() - self.states.keys() - set(self.outside)
        return sorted(target for target in unknown if not self.index.is_inside(target))

    def _may_follow(self, link: bytes, target: LinkTarget) -> bool:
        is_exempt = all(map(self._policy.is_exempt, self.index.names_at(link)))
        return not is_exempt and self.index.may_follow(link, target)


def state_now(path: bytes) -> FileState | None:
    with suppress(OSError):
        return state_of(path, os.lstat(path))
    return None

"""The watched files by identity and by path, and how each stood when a run began.

A *path* here is real: no link is on the way. A *name* is how a watchdog would reach the file: it
starts with a watched folder as the user spelled it, and may pass through links. Names
go into results, so all that lies in a folder which the owner can't list has one stand-in name.
"""

import os
import re
import stat
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

from tracer import limits
from tracer.events import FileId, FileState, LinkTarget, Names
from tracer.system import libc
from tracer.system.paths import folders_above, is_within, open_regular, with_folders_above
from tracer.watch.fanotify import Place
from tracer.watch.filesystems import FUSE_MAGIC, TMPFS_MAGIC, Filesystems

_CHECKSUM_BYTES = 16 * limits.MIB
_LINKS_IN_A_NAME = 3
_HIDDEN = b"/(hidden)"
_LOCK_ENDING = re.compile(rb"\.(lock|pid)$")
_NOT_STORAGE = (b"/proc", b"/sys")


@dataclass(eq=False, slots=True)
class Node:
    """A file, folder, link or special file."""

    id: FileId
    handle: bytes
    children: set[bytes] | None = None  # the paths in it, if it is a folder
    state: FileState | None = None  # None until it has been looked at
    paths: list[bytes] = field(default_factory=list)
    named_pid: int = 0  # the pid in it, if it is a pid file
    is_private: bool = False  # a folder that the owner can't list

    @property
    def type(self) -> int:
        if self.state:
            return stat.S_IFMT(self.state.mode)
        return 0 if self.children is None else stat.S_IFDIR


@dataclass(eq=False, slots=True)
class _Baseline:
    """The files that changed between one moment and the next baseline's, as they stood before."""

    older: "_Baseline | None"
    newer: "_Baseline | None" = None
    files: dict[FileId, tuple[FileState | None, Names]] = field(default_factory=dict)
    users: int = 1


class Index:
    """Every watched file, and a baseline of earlier states for each run under way."""

    def __init__(
        self,
        filesystems: Filesystems,
        is_exempt: Callable[[bytes], bool],
        is_durable: Callable[[bytes], bool],
    ) -> None:
        self.roots: dict[bytes, bytes] = {}  # each watched folder's path, and its name
        self.by_handle: dict[bytes, Node] = {}
        self.by_id: dict[FileId, Node] = {}
        # By device and inode number, only where handles are opaque. It serves to count bytes.
        self.by_number: dict[tuple[int, int], Node] = {}
        self.by_path: dict[bytes, Node] = {}
        self.targets: dict[bytes, bytes] = {}  # of the links that are followed
        self.links: set[bytes] = set()
        self.links_to: dict[bytes, set[bytes]] = defaultdict(set)
        self.outside_folders: dict[bytes, bytes] = {}  # by handle: those that hold a link's target
        # The files reported as changed since their state was read. A difference there is expected.
        self.stale: set[Node] = set()
        self.departed: list[Node] = []  # they lost their last path, and may still have a mark
        self.shareable: set[bytes] = set()  # paths that a contained run may have to share
        self.links_changed = False  # since their targets were last given marks
        self.link_changes = 0
        self._filesystems, self._is_exempt, self._is_durable = filesystems, is_exempt, is_durable
        self._has_private_folders = False
        self._names: dict[bytes, Names] = {}
        self._baselines: dict[int, _Baseline] = {}
        self._newest: _Baseline | None = None

    def path_of(self, place: Place | None) -> bytes | None:
        if place is None:
            return None
        if folder := self.by_handle.get(place[0]):
            return folder.paths[0] + b"/" + place[1]
        outside = self.outside_folders.get(place[0])
        path = outside and os.path.join(outside, place[1])
        return path if path in self.links_to else None

    def is_inside(self, path: bytes) -> bool:
        return any(is_within(path, root) for root in self.roots)

    def may_follow(self, link: bytes, target: LinkTarget) -> bool:
        """False for a link that leads to a folder above the watch, or to a device or /proc."""
        return not (
            any(is_within(below, target.path) for below in (link, *self.roots))
            or any(is_within(target.path, system) for system in _NOT_STORAGE)
            or (os.path.lexists(target.path) and not target.is_storage)
        )

    def names_at(self, path: bytes) -> Names:
        """A path's own name. If that is not enough to classify it, also its names through links."""
        if path not in self._names:
            if len(self._names) > len(self.by_path) + 1000:
                self._names.clear()
            self._names[path] = self._make_names(path, self.hidden_depth(path))
        return self._names[path]

    def names_in_copy(self, file: FileId, path: bytes) -> Names:
        """As `names_at`, for a file that a contained run may have moved with its folder."""
        node = self.by_id.get(file)
        depth = self.hidden_depth(node.paths[0]) if node else 0
        return self._make_names(path, depth) if depth else self.names_at(path)

    def hidden_depth(self, path: bytes) -> int:
        """How many of a path's last components the owner can't list."""
        if not self._has_private_folders:
            return 0
        above = enumerate(map(self.by_path.get, folders_above(path)), 1)
        return max((depth for depth, node in above if node and node.is_private), default=0)

    def shown(self, path: bytes) -> bytes:
        """A path as the owner may see it."""
        depth = self.hidden_depth(path)
        return path.rsplit(b"/", depth)[0] + _HIDDEN if depth else path

    def set_private(self, folder: Node, is_private: bool) -> None:
        if folder.is_private != is_private:
            folder.is_private, self._has_private_folders = is_private, True
            self.forget_names()

    def names_of(self, node: Node) -> Names:
        if len(node.paths) == 1:
            return self.names_at(node.paths[0])
        return tuple(name for path in node.paths for name in self.names_at(path))

    def _make_names(self, path: bytes, hidden: int) -> Names:
        found = self._spell(path, hidden, 0)
        own = next(iter(found), None)
        if self.links_to and not (own and (self._is_exempt(own) or self._is_durable(own))):
            found = self._spell(path, hidden, _LINKS_IN_A_NAME)
        names = (self._stand_in(name, depth) if depth else name for name, depth in found.items())
        return tuple(dict.fromkeys(filter(None, names)))

    def _spell(self, path: bytes, hidden: int, links: int) -> dict[bytes, int]:
        """Each full name of a path, and how many of its last components must be hidden."""
        starts = [(at, name, 0) for at, name in self.roots.items() if is_within(path, at)]
        if links:
            for top in with_folders_above(path):
                for link in sorted(self.links_to.get(top, ())):
                    spellings = self._spell(link, self.hidden_depth(link), links - 1)
                    starts += [(top, name, depth) for name, depth in spellings.items()]
        names = {}
        for top, name, depth in starts:
            below = path.count(b"/", len(top))
            names[name + path[len(top) :]] = depth + below if depth else min(hidden, below)
        return names

    def _stand_in(self, name: bytes, hidden: int) -> bytes | None:
        """A name that is classified as the hidden one is. None if that could never count."""
        lock = _LOCK_ENDING.search(name)
        if self._is_exempt(name) or not (lock or self._is_durable(name)):
            return None
        return name.rsplit(b"/", hidden)[0] + _HIDDEN + (lock[0] if lock else b"")

    def new_node(self, handle: bytes, is_folder: bool) -> Node:
        return Node(self._filesystems.identify(handle), handle, set() if is_folder else None)

    def add(self, path: bytes, node: Node) -> None:
        self._remember(node)
        if node.is_private:
            self.forget_names()
        self.by_handle[node.handle] = self.by_id[node.id] = self.by_path[path] = node
        node.paths.append(path)
        self._siblings(path).add(path)

    def remove(self, path: bytes) -> list[tuple[bytes, Node, Names]]:
        """Forget a path and all below it. Returns what was there, outermost first."""
        removed = [(each, self.by_path[each], self.names_at(each)) for each in self.walk(path)]
        for _, node, _ in removed:
            self._remember(node)
        for each, node, _ in removed:
            del self.by_path[each]
            self.shareable.discard(each)
            self.links.discard(each)
            node.paths.remove(each)
            if not node.paths:
                del self.by_handle[node.handle], self.by_id[node.id]
                if node.state and self.by_number.get((node.id.device, node.state.inode)) is node:
                    del self.by_number[node.id.device, node.state.inode]
                self.stale.discard(node)
                self.departed.append(node)
            if node.children:
                node.children.clear()
            if node.is_private:
                self.forget_names()
            if each in self.targets:
                self.set_target(each, None)
        self._siblings(path).discard(path)
        return removed

    def set_target(self, link: bytes, target: bytes | None) -> None:
        if (former := self.targets.get(link)) == target:
            return
        if self._baselines:  # Their names are about to change.
            for top in filter(None, (former, target)):
                for path in self.walk(top):
                    self._remember(self.by_path[path])
        if former:
            del self.targets[link]
            self.links_to[former].discard(link)
            if not self.links_to[former]:
                del self.links_to[former]
        if target:
            self.targets[link] = target
            self.links_to[target].add(link)
        self.links_changed = True
        self.link_changes += 1
        self._names.clear()

    def set_roots(self, roots: dict[bytes, bytes]) -> None:
        self.roots = roots
        self.forget_names()

    def forget_names(self) -> None:
        self._names.clear()

    def walk(self, path: bytes) -> Iterator[bytes]:
        if node := self.by_path.get(path):
            yield path
            for child in node.children or ():
                yield from self.walk(child)

    def stat(self, node: Node, path: bytes) -> os.stat_result:
        filesystem = self._filesystems.of_handle(node.handle)
        if filesystem and filesystem.magic == FUSE_MAGIC:
            with suppress(OSError):
                libc.refresh_attributes(path)
        return os.lstat(path)

    def is_at(self, handle: bytes, path: bytes) -> bool:
        try:
            return self._filesystems.handle_of(path, os.lstat(path)) == handle
        except OSError:
            return False

    def state_now(self, node: Node) -> FileState | None:
        """None if it is no longer where the index has it."""
        for path in node.paths:
            try:
                state = self.read_state(path, status := self.stat(node, path))
                if self._filesystems.handle_of(path, status) == node.handle:
                    return state
            except OSError:
                continue
        return None

    def now(self, file: FileId) -> tuple[FileState | None, Names]:
        node = self.by_id.get(file)
        return (self.state_now(node), self.names_of(node)) if node else (None, ())

    def link_at(self, name: bytes) -> LinkTarget | None:
        return link_target(name)

    def read_state(self, path: bytes, status: os.stat_result) -> FileState:
        is_regular = stat.S_ISREG(status.st_mode)
        in_memory = is_regular and self._filesystems.holding(path, status).magic == TMPFS_MAGIC
        return state_of(path, status, with_checksum=in_memory)

    def set_state(self, node: Node, state: FileState) -> None:
        self._remember(node)
        node.state = state

    def refresh(self) -> None:
        """Read the stale files' states again. One that has moved on stays stale."""
        for node in list(self.stale):
            if state := self.state_now(node):
                self.set_state(node, state)
                self.stale.remove(node)

    def open_baseline(self, tree: int) -> None:
        self.refresh()
        opened = _Baseline(self._newest)
        if self._newest:
            self._newest.newer = opened
        self._newest = opened
        if tree in self._baselines:
            self.close_baseline(tree)
        self._baselines[tree] = opened

    def share_baseline(self, tree: int, earlier: int) -> None:
        """Take a run to have begun when another baseline was opened."""
        self._baselines[tree] = self._baselines[earlier]
        self._baselines[tree].users += 1

    def at_start(self, tree: int, file: FileId) -> tuple[FileState | None, Names]:
        """A file's state and names when that run began."""
        baseline: _Baseline | None = self._baselines[tree]
        while baseline:
            if known := baseline.files.get(file):
                return known
            baseline = baseline.newer
        node = self.by_id.get(file)
        return (node.state, self.names_of(node)) if node else (None, ())

    def close_baseline(self, tree: int) -> None:
        closed = self._baselines.pop(tree)
        closed.users -= 1
        if closed.users:
            return
        older, newer = closed.older, closed.newer
        if older:
            older.newer = newer
            for file, known in islice(closed.files.items(), limits.ENTRIES - len(older.files)):
                older.files.setdefault(file, known)
        if newer:
            newer.older = older
        else:
            self._newest = older

    def _remember(self, node: Node) -> None:
        """Only in the newest baseline, so that many runs make a change cost no more."""
        newest = self._newest
        if newest and node.id not in newest.files and len(newest.files) < limits.ENTRIES:
            newest.files[node.id] = (node.state, self.names_of(node)) if node.paths else (None, ())

    def _siblings(self, path: bytes) -> set[bytes]:
        folder = self.by_path.get(path.rpartition(b"/")[0])
        return folder.children if folder and folder.children is not None else set()


def state_of(path: bytes, status: os.stat_result, with_checksum: bool = False) -> FileState:
    return FileState(
        status.st_mode,
        (status.st_uid, status.st_gid),
        status.st_dev,
        status.st_ino,
        status.st_size,
        status.st_mtime_ns,
        status.st_atime_ns,
        status.st_ctime_ns,
        _checksum(path, status.st_size) if with_checksum else None,
        link_target(path) if stat.S_ISLNK(status.st_mode) else None,
    )


def link_target(path: bytes) -> LinkTarget | None:
    """None if that is no link."""
    try:
        text, target = os.readlink(path), os.path.realpath(path)
    except OSError:
        return None
    return LinkTarget(text, target, os.path.isfile(target) or os.path.isdir(target))


def is_pid_file(names: Names) -> bool:
    return any(name.endswith(b".pid") for name in names)


def read_named_pid(path: bytes) -> int:
    with suppress(OSError, ValueError, IndexError), open(open_regular(path), "rb") as file:
        return max(0, int(file.read(limits.LOCK_BYTES).split()[0]))
    return 0


def _checksum(path: bytes, size: int) -> int:
    """Past the size limit, a value that never repeats, so that the file counts as changed."""
    if size > _CHECKSUM_BYTES:
        return int.from_bytes(os.urandom(8))
    with open(open_regular(path, os.O_RDONLY | os.O_NOATIME), "rb", buffering=0) as file:
        return zlib.crc32(file.read(size))

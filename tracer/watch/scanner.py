"""Walk the watched folders and their links' targets, marking everything and indexing it."""

import errno
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from tracer import limits
from tracer.errors import Failure
from tracer.events import FileId, LinkTarget, Names, Sight
from tracer.system.owner import Owner
from tracer.system.paths import by_descriptor, folders_above, is_within, open_fd
from tracer.text import plain
from tracer.watch import fanotify as fan
from tracer.watch.filesystems import Filesystem, Filesystems
from tracer.watch.index import Index, Node, is_pid_file, link_target, read_named_pid

_GONE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ESTALE)


class WatchSettings(NamedTuple):
    owner: Owner
    folders: tuple[bytes, ...]
    control_folder: bytes | None
    is_exempt: Callable[[bytes], bool]  # whether the config exempts a name
    is_durable: Callable[[bytes], bool]
    is_shareable: Callable[[Names, int], bool] = lambda _names, _mode: False


class Scanner:
    """Marks files and folders, and enters them in the index."""

    def __init__(
        self,
        settings: WatchSettings,
        group: fan.MarkGroup,
        filesystems: Filesystems,
        index: Index,
        prepare_filesystem: Callable[[Filesystem], Sight],
    ) -> None:
        """`prepare_filesystem` readies the backend for one, and says what it sees there."""
        self.control_folders: frozenset[FileId] = frozenset()
        self.overtaken: list[tuple[bytes, Node, Names]] = []  # found gone before that was reported
        self._settings, self._group, self._index = settings, group, index
        self._filesystems, self._prepare_filesystem = filesystems, prepare_filesystem
        self._outside_targets: set[bytes] = set()
        self._control_handle = b""
        self._first_paths: dict[Filesystem, bytes] = {}  # of each filesystem that has marks

    def scan_all(self) -> None:
        """Forget everything and mark it all again. Marks that still stand leave no gap."""
        index, settings = self._index, self._settings
        for top in (*index.roots, *self._outside_targets):
            index.remove(top)
        self._outside_targets.clear()
        self._filesystems.forget()
        self._first_paths.clear()
        index.set_roots({os.path.realpath(folder): folder for folder in settings.folders})
        for root in index.roots:
            for _ in self.scan(root):
                pass
        handles = [index.by_path[root].handle for root in index.roots]
        if folder := settings.control_folder:
            self._control_handle = self._mark_folder(folder, fan.WATCHED_FOLDER_MARK)
            handles = [self._control_handle]
        self.control_folders = frozenset(map(self._filesystems.identify, handles))
        self.follow_links()
        self.overtaken.clear()

    def scan(self, path: bytes) -> Iterator[tuple[bytes, Node]]:
        """Enter a path and all below it, yielding each entry that was not known by that path."""
        known = self._index.by_path.get(path)
        try:
            node = self._enter(path)
            names = os.listdir(path) if node and node.children is not None else []
        except OSError as error:
            if (error.errno in _GONE and path not in self._index.roots) or self.is_exempt(path):
                return
            raise _watch_failure(self._shown(path), error) from None
        if node and node is not known:
            yield path, node
        for name in names:
            yield from self.scan(path + b"/" + name)

    def follow_links(self) -> list[tuple[bytes, Node]]:
        """Watch just the outside targets that links now have. Returns the entries that are new."""
        index = self._index
        found: list[tuple[bytes, Node]] = []
        # A newly entered target may hold more links.
        while index.links_changed:
            index.links_changed = False
            wanted = {target for target in index.links_to if not index.is_inside(target)}
            for target in self._outside_targets - wanted:
                if wanted.isdisjoint(folders_above(target)):
                    index.remove(target)
            self._outside_targets = wanted
            self._watch_outside_folders({os.path.dirname(target) for target in wanted})
            for target in sorted(wanted - index.by_path.keys()):
                found += self.scan(target)
        return found

    def resolve_link(self, link: bytes) -> None:
        """Follow a link to its target, which need not exist yet."""
        self._index.links.add(link)
        target = link_target(link)
        is_followed = target and self._may_follow(link, target)
        self._index.set_target(link, target.path if target and is_followed else None)

    def check_access(self, folder: Node, descriptor: int) -> None:
        """Note whether the owner can list a folder, or could after a chmod."""
        is_own = os.fstat(descriptor).st_uid == self._settings.owner.uid
        is_listable = is_own or self._owner_may(by_descriptor(descriptor), os.R_OK | os.X_OK)
        self._index.set_private(folder, not is_listable)

    def unmark_departed(self) -> None:
        """Unmark the files that have left the watch, since a mark follows its file anywhere."""
        index = self._index
        while index.departed:
            node = index.departed.pop()
            if node.handle not in index.by_handle:
                self._unmark(node.handle, node.children is not None)

    def is_exempt(self, path: bytes) -> bool:
        index = self._index
        return path not in index.roots and all(map(self._settings.is_exempt, index.names_at(path)))

    def _enter(self, path: bytes) -> Node | None:
        if not self._is_within_limits(path):
            return None
        # The path may be replaced meanwhile, and a node must not mix the facts of two files.
        with open_fd(path, os.O_PATH | os.O_NOFOLLOW) as descriptor:
            return self._enter_file(path, descriptor)

    def _enter_file(self, path: bytes, descriptor: int) -> Node | None:
        index, status = self._index, os.fstat(descriptor)
        is_folder = stat.S_ISDIR(status.st_mode)
        if path in index.roots and not is_folder:
            raise NotADirectoryError(errno.ENOTDIR, "Not a directory")
        if is_folder and not index.is_inside(path) and not self._owner_may(path, os.R_OK | os.X_OK):
            return None
        # The handle comes first: if the file is replaced before the mark, a report will follow.
        filesystem = self._filesystem_of(path, status)
        handle = filesystem.handle_of(descriptor)
        sight = self._prepare_filesystem(filesystem)
        node, known = index.by_handle.get(handle), index.by_path.get(path)
        if is_folder and node and node is not known:
            if index.is_at(handle, node.paths[0]):
                return None  # a second way into a folder that is watched already
            self.overtaken += index.remove(node.paths[0])
        if is_folder:
            moves = fan.MOVE_SELF if path in index.roots else 0
            self._group.mark(path, fan.WATCHED_FOLDER_MARK | moves)
        elif stat.S_ISREG(status.st_mode):
            # Opens are asked of files only: on folders, our own walk would flood the queue.
            opens = 0 if sight else fan.OPEN | fan.CLOSE_NOWRITE
            self._group.mark(path, fan.FILE_MARK | opens)
        node = node or index.new_node(handle, is_folder)
        # Read again, since a change from before the mark was not reported.
        state = node.state or index.read_state(path, os.fstat(descriptor))
        if known is not node:
            self.overtaken += index.remove(path)
            index.add(path, node)
        node.state = state
        if is_folder:
            self.check_access(node, descriptor)
        if self._settings.is_shareable(index.names_at(path), status.st_mode):
            index.shareable.add(path)
        if node.id.inode != status.st_ino:
            index.by_number[node.id.device, status.st_ino] = node
        if stat.S_ISLNK(status.st_mode):
            self.resolve_link(path)
        if is_pid_file(index.names_at(path)):
            node.named_pid = read_named_pid(path) or node.named_pid
        return node

    def _filesystem_of(self, path: bytes, status: os.stat_result) -> Filesystem:
        """A path's filesystem. Raises OSError if its files could be taken for others."""
        filesystem = self._filesystems.holding(path, status)
        if filesystem not in self._first_paths:
            for other, first in self._first_paths.items():
                if filesystem.can_be_mistaken_for(other):
                    cause = f"its files can't be told from those of {self._shown(first)}"
                    raise OSError(errno.ENOTUNIQ, cause)
            self._first_paths[filesystem] = path
        return filesystem

    def _shown(self, path: bytes) -> str:
        """A path as an error names it: outside the watch, with the link that leads there."""
        index = self._index
        shown = plain(index.roots.get(path) or index.shown(path))
        if index.is_inside(path):
            return shown
        ways = (to for to in index.links_to if is_within(path, to) or os.path.dirname(to) == path)
        links = [link for target in ways for link in index.links_to[target]]
        return f"{shown}, where the link {plain(index.shown(min(links)))} leads" if links else shown

    def _may_follow(self, link: bytes, target: LinkTarget) -> bool:
        index, path = self._index, target.path
        if not index.may_follow(link, target) or self.is_exempt(link):
            return False
        return index.is_inside(path) or self._owner_may(os.path.dirname(path), os.X_OK)

    def _owner_may(self, folder: bytes, access: int) -> bool:
        """Whether the owner has that access, so that no link makes root report what is hidden."""
        with self._settings.owner.acting():
            return os.access(folder + b"/.", access, effective_ids=True)

    def _watch_outside_folders(self, wanted: set[bytes]) -> None:
        """Mark just these folders of links' targets, which report when a target is replaced."""
        folders = self._index.outside_folders
        for handle, folder in list(folders.items()):
            if folder not in wanted or not self._index.is_at(handle, folder):
                del folders[handle]
                self._unmark(handle, is_folder=True)
        for folder in wanted - set(folders.values()):
            if os.path.isdir(folder):
                folders[self._mark_folder(folder, fan.FOLDER_MARK)] = folder

    def _mark_folder(self, folder: bytes, mask: int) -> bytes:
        path = os.path.realpath(folder)
        try:
            status = os.lstat(path)
            filesystem = self._filesystem_of(path, status)
            self._prepare_filesystem(filesystem)
            # Before the mark, so that a folder that replaces this one is never taken as marked.
            handle = filesystem.handle_of(path)
            self._group.mark(path, mask)
        except OSError as error:
            raise _watch_failure(self._shown(folder), error) from None
        return handle

    def _unmark(self, handle: bytes, is_folder: bool) -> None:
        index = self._index
        if (
            handle in index.by_handle
            or handle in index.outside_folders
            or handle == self._control_handle
        ):
            return
        with suppress(OSError, KeyError), self._filesystems.open_by_handle(handle) as descriptor:
            self._group.unmark(descriptor, is_folder)

    def _is_within_limits(self, path: bytes) -> bool:
        """Whether a path fits the limits. Past them it is left out if exempt, or else refused."""
        if len(self._index.by_path) > limits.ENTRIES:
            cause = f"the watched folders hold over {limits.ENTRIES:,} entries"
        elif len(path) > limits.PATH_BYTES:
            cause = f"{self._shown(path)[:100]}... is over {limits.PATH_BYTES} bytes long"
        elif path.count(b"/") > limits.DEPTH and self._depth(path) > limits.DEPTH:
            cause = f"{self._shown(path)[:100]}... is over {limits.DEPTH} folders deep"
        else:
            return True
        if self.is_exempt(path):
            return False
        raise Failure(cause, "watch a smaller folder, or list that part under `exempt`")

    def _depth(self, path: bytes) -> int:
        tops = (*self._index.roots, *self._outside_targets)
        return min((path.count(b"/", len(top)) for top in tops if is_within(path, top)), default=0)


def _watch_failure(shown: str, error: OSError) -> Failure:
    if error.errno in _GONE:
        return Failure(f"{shown} is not a folder", "create it, or name another with --watch")
    if error.errno == errno.EXDEV:
        hint = "a btrfs subvolume needs Linux 6.8 or later, so move it or list it under `exempt`"
    elif error.errno == errno.ENOTUNIQ:
        hint = "watch only one FUSE mount and one subvolume of each btrfs, and `exempt` the others"
    elif error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
        hint = "raise the limit, or free some"
    else:
        hint = "keep it on ext4, xfs, btrfs or tmpfs, or list it under `exempt`"
    return Failure(f"fanotify cannot watch {shown} ({error.strerror})", hint)

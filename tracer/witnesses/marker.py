"""Walk the watched folders, putting a fanotify mark on everything and entering it in the index."""

import errno
import os
import stat
import struct
from collections.abc import Iterator

from tracer import limits
from tracer.errors import Failure
from tracer.system import libc
from tracer.system.paths import is_within
from tracer.text import plain
from tracer.witnesses import fanotify as fan
from tracer.witnesses.index import Index, Node
from tracer.witnesses.links import LinkRules, Links

_CHANGES = fan.MODIFY | fan.ATTRIB | fan.CLOSE_WRITE
_FOLDER = _CHANGES | fan.CREATE | fan.DELETE | fan.RENAME | fan.ON_FOLDER | fan.ON_CHILD
_ROOT = _FOLDER | fan.MOVE_SELF | fan.DELETE_SELF
_GONE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ESTALE)


class Marker:
    def __init__(
        self,
        group: fan.Group,
        index: Index,
        roots: tuple[bytes, ...],
        link_rules: LinkRules,
        with_opens: bool,
    ) -> None:
        # Folders that a walk up from a file, inside the kernel, must recognise.
        self.new_anchors: list[bytes] = []
        self.links = Links(index, roots, link_rules, self.watch_foreign)
        self._group, self._index, self._roots = group, index, roots
        # Opens are asked of files only: on folders, our own walk would flood the queue.
        self._file_mask = _CHANGES | (fan.OPEN | fan.CLOSE_NOWRITE if with_opens else 0)
        self._filesystem_ids: dict[int, bytes] = {}

    def identify(self, path: bytes, status: os.stat_result, follow: bool) -> bytes:
        """A file's identity as fanotify reports it: its filesystem's id, then its handle."""
        if status.st_dev not in self._filesystem_ids:
            within = path if follow or not stat.S_ISLNK(status.st_mode) else os.path.dirname(path)
            self._filesystem_ids[status.st_dev] = struct.pack("Q", os.statvfs(within).f_fsid)
            if status.st_dev in _tmpfs_devices():
                self._index.in_memory.add(status.st_dev)
        return self._filesystem_ids[status.st_dev] + libc.file_handle(path, follow)

    def watch_foreign(self, folder: bytes) -> bytes:
        """Watch a folder that is not ours for the few names in it that are."""
        self._group.mark(folder, _FOLDER, follow=True)
        return self.identify(folder, os.stat(folder), follow=True)

    def scan(self, path: bytes, device: int | None = None) -> Iterator[tuple[bytes, Node]]:
        """Enter a path and all below it, yielding each entry that was not known by that path."""
        try:
            entered = self._enter(path, device)
            if entered is None:
                return
            node, is_new, device = entered
            names = os.listdir(path) if node.children is not None else []
        except OSError as error:
            if error.errno in _GONE and path not in self._roots:
                return
            raise refusal(path, error) from None
        if is_new:
            yield path, node
        for name in names:
            yield from self.scan(path + b"/" + name, device)

    def _enter(self, path: bytes, outer_device: int | None) -> tuple[Node, bool, int] | None:
        index = self._index
        self._check_limits(path)
        follow = path in self._roots or path in index.link_targets
        status = os.stat(path, follow_symlinks=follow)
        if stat.S_ISLNK(status.st_mode) and self.links.follow(path):
            follow, status = True, os.stat(path)
        is_folder = stat.S_ISDIR(status.st_mode)
        # Identity first: if the file is replaced before the mark, a notice of that will follow.
        identity = self.identify(path, status, follow)
        node, known = index.by_identity.get(identity), index.by_path.get(path)
        if is_folder and node and node is not known:
            if self._is_still_there(node):
                return None  # a second way into a folder that is watched already
            index.remove(node.paths[0], keep_link=True)
        if is_folder:
            self._group.mark(path, _ROOT if path in self._roots else _FOLDER, follow)
        elif stat.S_ISREG(status.st_mode):
            self._group.mark(path, self._file_mask, follow)
        if is_folder and (follow or outer_device not in (None, status.st_dev)):
            self.new_anchors.append(path)
        node = node or Node(identity, children=set() if is_folder else None)
        if known is not node:
            index.remove(path, keep_link=True)
            index.add(path, node)
        if node.stamp is None:
            node.stamp = index.stamp(path, status)
        return node, known is not node, status.st_dev

    def _is_still_there(self, node: Node) -> bool:
        try:
            return self.identify(node.paths[0], os.stat(node.paths[0]), True) == node.identity
        except OSError:
            return False

    def _check_limits(self, path: bytes) -> None:
        hint = "watch a smaller folder, or move that part out of it"
        if len(self._index.by_path) > limits.ENTRIES:
            raise Failure(f"the watched folders hold over {limits.ENTRIES:,} entries", hint)
        if len(path) > limits.PATH_BYTES:
            raise Failure(f"{plain(path[:100])}... is over {limits.PATH_BYTES} bytes long", hint)
        if path.count(b"/") > limits.DEPTH:
            root = next(root for root in self._roots if is_within(path, root))
            if path.count(b"/", len(root)) > limits.DEPTH:
                raise Failure(f"{plain(path[:100])}... is over {limits.DEPTH} folders deep", hint)


def refusal(path: bytes, error: OSError) -> Failure:
    if error.errno in _GONE:
        return Failure(f"{plain(path)} is not a folder", "create it, or name another with --watch")
    if error.errno == errno.EXDEV:
        hint = "on a btrfs subvolume, use Linux 6.8 or later and watch that one subvolume only"
    else:
        hint = "keep it on ext4, xfs, btrfs or tmpfs; or, for a link, list it under `exempt`"
    return Failure(f"fanotify cannot watch {plain(path)} ({error.strerror})", hint)


def _tmpfs_devices() -> set[int]:
    with open("/proc/self/mountinfo", "rb") as mounts:
        numbers = [line.split()[2].split(b":") for line in mounts if b" - tmpfs " in line]
    return {os.makedev(int(major), int(minor)) for major, minor in numbers}

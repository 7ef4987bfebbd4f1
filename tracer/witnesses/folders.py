"""The fanotify witness: turns reports about identities into notices about watched paths."""

import os
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from tracer.errors import Failure
from tracer.text import plain
from tracer.witnesses import fanotify as fan
from tracer.witnesses.events import CONTROL_NAME, Act, Blinded, Event, Lost, Notice, Noticed
from tracer.witnesses.index import Index, Node
from tracer.witnesses.marker import Marker, refusal

_CONTENT_ACTS = {
    fan.MODIFY: Act.MODIFY,
    fan.ATTRIB: Act.ATTRIB,
    fan.OPEN: Act.OPEN,
    fan.CLOSE_NOWRITE: Act.CLOSE_READ,
    fan.CLOSE_WRITE: Act.CLOSE_WRITE,
}
_CONTENT = sum(_CONTENT_ACTS)
_READING = fan.OPEN | fan.CLOSE_NOWRITE
_CREATE, _DELETE, _MOVE_OUT, _MOVE_IN, _FOUND = (
    frozenset({act}) for act in (Act.CREATE, Act.DELETE, Act.MOVE_OUT, Act.MOVE_IN, Act.FOUND)
)
_UNKNOWN_LINK = Node(b"", children=set())  # anything but a regular file


class _Arrival(NamedTuple):
    pid: int
    moved: bool


class FolderWitness:
    def __init__(
        self,
        roots: tuple[bytes, ...],
        control_folder: bytes | None,
        may_follow: Callable[[bytes, bytes], bool],
        with_opens: bool,
    ) -> None:
        self.index = Index()
        self.trusted = True  # False once the index may differ from the disk
        self._roots = roots
        self._group = fan.Group()
        self.marker = Marker(self._group, self.index, roots, may_follow, with_opens)
        self._own_pid = os.getpid()
        self._unseen: dict[Node, _Arrival] = {}  # named by a report, and not yet marked
        self._just_removed: dict[bytes, tuple[bytes, Node]] = {}
        self._seen: list[tuple[int, frozenset[Act], bytes, Node]] = []
        self._control_folder = control_folder
        try:
            self.rescan()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._group.close()

    def rescan(self) -> None:
        """Forget everything and mark it all again. Marks that still stand leave no gap."""
        self.trusted = False
        for root in self._roots:
            self.index.remove(root)
        self._unseen.clear()
        for root in self._roots:
            for _ in self.marker.scan(root):
                pass
        if folder := self._control_folder:
            try:
                identity = self.marker.watch_names(folder, fan.MODIFY | fan.ON_CHILD)
            except OSError as error:
                raise refusal(folder, error) from None
            self.index.link_paths[identity, CONTROL_NAME] = os.path.join(folder, CONTROL_NAME)
            self.marker.new_anchors.append(folder)
        self.trusted = True

    def check_roots(self) -> list[Event]:
        """Whether each watched path still leads to the folder that has the marks."""
        return [self._swapped(root) for root in self._roots if not self._is_marked(root)]

    def drain(self) -> list[Event]:
        since, until, reports = self._group.drain()
        events: list[Event] = []
        for report in reports:
            if report.mask & (fan.OVERFLOW | fan.MOVE_SELF | fan.DELETE_SELF):
                events += self._upset(report)
            else:
                self._apply(report)
        if self._unseen:
            try:
                self._mark_arrivals()
            except Failure as failure:
                self._unseen.clear()
                self.trusted = False
                events.append(Blinded(failure.cause))
        seen, self._seen = self._seen, []
        self._just_removed.clear()
        if seen:
            notices = [
                Notice(pid, acts, path, node.stamp.inode if node.stamp else 0, node.regular)
                for pid, acts, path, node in seen
            ]
            events.append(Noticed(since, until, notices))
        return events

    def _is_marked(self, root: bytes) -> bool:
        node = self.index.by_path.get(root)
        try:
            identity = self.marker.identify(root, os.stat(root), follow=True)
        except OSError:
            return False
        return node is not None and node.identity == identity

    def _swapped(self, root: bytes) -> Event:
        self.trusted = False
        return Blinded(f"{plain(root)} was moved, removed or swapped for another folder")

    def _upset(self, report: fan.Report) -> list[Event]:
        if report.mask & fan.OVERFLOW:
            self.trusted = False
            return [Lost("fanotify", 1)]
        node = self.index.by_identity.get(report.file or b"")
        return [self._swapped(node.paths[0])] if node and node.paths[0] in self._roots else []

    def _apply(self, report: fan.Report) -> None:
        mask, pid, identity, place, new_place = report
        if identity is None or (pid == self._own_pid and not mask & ~_READING):
            return
        if place and place[1] == CONTROL_NAME and not new_place:
            # Known by name alone, because any pass may remove it at any moment.
            if mask & fan.MODIFY and (path := self.index.path_of(place)):
                self._seen.append((pid, _content_acts(fan.MODIFY), path, Node(identity)))
            return
        if mask & fan.RENAME:
            self._move(report, identity)
        if mask & fan.CREATE:
            self._arrive(report, identity, place, _CREATE)
        if mask & _CONTENT:
            self._change(report, identity)
        if mask & fan.DELETE:
            removed = self._leave(pid, identity, place, _DELETE)
            # A merged report keeps its first place in the queue, ahead of others' writes.
            if removed and mask & ~fan.ON_FOLDER != fan.DELETE:
                self._just_removed[identity] = removed[0]
            # Merging also hides the order: the name may have been made again after its removal.
            path = self.index.path_of(place)
            if mask & fan.CREATE and path and self._is_at(path, identity):
                self._arrive(report, identity, place, _CREATE)

    def _change(self, report: fan.Report, identity: bytes) -> None:
        node = self.index.by_identity.get(identity)
        # Without a name, ATTRIB is only the link count changing.
        is_named = report.place or report.mask & fan.ON_FOLDER
        acts = _content_acts(report.mask & (_CONTENT if is_named else _CONTENT & ~fan.ATTRIB))
        if not acts:
            return
        if node:
            if report.mask & ~_READING:
                self.index.stale.add(node)
            for path in node.paths:
                self._seen.append((report.pid, acts, path, node))
        elif identity in self._just_removed:
            self._seen.append((report.pid, acts, *self._just_removed[identity]))
        elif (renewed := self.index.path_of(report.place)) and self._is_at(renewed, identity):
            # An overlay gives a file a new identity when it is first written.
            self._seen += [(report.pid, acts, *entry) for entry in self.marker.scan(renewed)]

    def _is_at(self, path: bytes, identity: bytes) -> bool:
        try:
            return self.marker.identify(path, os.lstat(path), follow=False) == identity
        except OSError:
            return False

    def _is_link_itself(self, path: bytes, place: fan.Place | None) -> bool:
        return self.index.link_targets.get(path, place) != place

    def _leave(
        self, pid: int, identity: bytes, place: fan.Place | None, acts: frozenset[Act]
    ) -> list[tuple[bytes, Node]]:
        path = self.index.path_of(place)
        if path is None:
            return []
        if self._is_link_itself(path, place):
            self.index.remove(path)
            self._seen.append((pid, acts, path, _UNKNOWN_LINK))
            return []
        node = self.index.by_path.get(path)
        if node is None or node.identity != identity:
            # A scan has run ahead of this report.
            self._seen.append((pid, acts, path, Node(identity)))
            return []
        removed = self.index.remove(path, keep_link=True)
        self._seen += [(pid, acts, *entry) for entry in removed]
        return removed

    def _arrive(
        self, report: fan.Report, identity: bytes, place: fan.Place | None, acts: frozenset[Act]
    ) -> bytes | None:
        index, path = self.index, self.index.path_of(place)
        if path is None:
            return None
        node, displaced = index.by_identity.get(identity), index.by_path.get(path)
        is_folder = bool(report.mask & fan.ON_FOLDER)
        if node is None or node is not displaced:
            if is_folder and node:
                # A scan has run ahead, and found the folder where it went next.
                self._seen.append((report.pid, acts, path, node))
                return None
            index.remove(path, keep_link=not self._is_link_itself(path, place))
            node = node or Node(identity, children=set() if is_folder else None)
            index.add(path, node)
            self._unseen[node] = _Arrival(report.pid, moved=acts is _MOVE_IN)
        self._seen.append((report.pid, acts, path, node))
        return path

    def _move(self, report: fan.Report, identity: bytes) -> None:
        index = self.index
        old_path = index.path_of(report.place) or b""
        links = set(index.walk(old_path)) & index.link_targets.keys()
        carried = self._leave(report.pid, identity, report.place, _MOVE_OUT)
        new_path = self._arrive(report, identity, report.new_place, _MOVE_IN)
        if new_path is None:
            return
        # Reports still in the queue may concern what a moved folder holds.
        for path, node in carried[1:]:
            moved = new_path + path[len(old_path) :]
            if not links.intersection(_lineage(path, old_path)) and moved not in index.by_path:
                index.add(moved, node)
                index.stale.add(node)
                self._seen.append((report.pid, _MOVE_IN, moved, node))

    def _mark_arrivals(self) -> None:
        arrivals, self._unseen = self._unseen, {}
        for node, arrival in arrivals.items():
            if not node.paths:
                continue
            path = node.paths[-1]
            if path not in self.index.link_targets and not self._is_at(path, node.identity):
                # It has moved on already, and a report of that is on its way.
                self._unseen[node] = arrival
                continue
            node.stamp = node.stamp or self.index.stamp_now(path)
            found = list(self.marker.scan(path))
            if node.children is None:
                continue
            for each, entry in found:
                self._seen.append((arrival.pid, _FOUND, each, entry))
                # A move sets the folder's ctime, so whatever is no newer came with it.
                if arrival.moved and _is_no_newer(entry, node):
                    self._seen.append((arrival.pid, _MOVE_IN, each, entry))


@cache
def _content_acts(mask: int) -> frozenset[Act]:
    return frozenset(act for bit, act in _CONTENT_ACTS.items() if mask & bit)


def _is_no_newer(entry: Node, folder: Node) -> bool:
    return bool(entry.stamp and folder.stamp and entry.stamp.ctime <= folder.stamp.ctime)


def _lineage(path: bytes, top: bytes) -> list[bytes]:
    """A path and its folders, up to `top`."""
    found = []
    while len(path) > len(top):
        found.append(path)
        path = path.rpartition(b"/")[0]
    return found

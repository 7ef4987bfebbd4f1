"""The fanotify witness: turns reports about identities into notices about watched paths."""

import os
from functools import cache

from tracer.errors import Failure
from tracer.text import plain
from tracer.witnesses import fanotify as fan
from tracer.witnesses.arrivals import UNSEEN, Arrival, Seen, mark_arrival
from tracer.witnesses.events import CONTROL_NAME, Act, Blinded, Event, Lost, Notice, Noticed
from tracer.witnesses.holders import mapped_for_writing
from tracer.witnesses.index import Index, Node
from tracer.witnesses.links import LinkRules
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
_CLOSING = fan.CLOSE_WRITE | fan.CLOSE_NOWRITE
_CREATE, _DELETE, _MOVE_OUT, _MOVE_IN = (
    frozenset({act}) for act in (Act.CREATE, Act.DELETE, Act.MOVE_OUT, Act.MOVE_IN)
)
_UNKNOWN_LINK = Node(b"", children=set())  # anything but a regular file


class FolderWitness:
    def __init__(
        self,
        roots: tuple[bytes, ...],
        control_folder: bytes | None,
        link_rules: LinkRules,
        with_opens: bool,
    ) -> None:
        self.index = Index()
        self.trusted = True  # False once the index may differ from the disk
        self._roots = roots
        self._group = fan.Group()
        self.marker = Marker(self._group, self.index, roots, link_rules, with_opens)
        self._own_pid = os.getpid()
        self._unseen: dict[Node, Arrival] = {}  # named by a report, and not yet marked
        self._just_removed: dict[bytes, tuple[bytes, Node]] = {}
        self._displaced: dict[tuple[bytes, bytes], list[tuple[bytes, Node]]] = {}
        self._seen: list[Seen] = []
        self._quiet_at = 0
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
        self._displaced.clear()
        for root in self._roots:
            for _ in self.marker.scan(root):
                pass
        if folder := self._control_folder:
            try:
                identity = self.marker.watch_foreign(folder)
            except OSError as error:
                raise refusal(folder, error) from None
            self.index.link_paths[identity, CONTROL_NAME] = os.path.join(folder, CONTROL_NAME)
            self.marker.new_anchors.append(folder)
        self.trusted = True

    def check_paths(self) -> list[Event]:
        """Whether each watched folder and followed link still leads to what has the marks."""
        events = [self._swapped(root) for root in self._roots if not self._is_marked(root)]
        for link in self.marker.links.strayed():
            events.append(Noticed(0, 0, [Notice(0, UNSEEN, link)]))
            self.index.remove(link)
            try:
                list(self.marker.scan(link))
            except Failure as failure:
                events.append(self._blinded(failure.cause))
        return events

    def check_holders(self, inodes: dict[int, bytes]) -> list[Event]:
        """Cast doubt on each of these files that some process still has open or mapped."""
        nodes = {path: self.index.by_path.get(path) for path in inodes.values()}
        held = {path for path, node in nodes.items() if node and node.unclosed}
        notices = [Notice(0, UNSEEN, path) for path in held | mapped_for_writing(inodes)]
        return [Noticed(0, 0, notices)]

    def drain(self) -> list[Event]:
        self._quiet_at = self._group.quiet_at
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
                events.append(self._blinded(failure.cause))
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
        return self._blinded(f"{plain(root)} was moved, removed or swapped for another folder")

    def _blinded(self, why: str) -> Event:
        self.trusted = False
        return Blinded(why)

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
            removed = self._leave(report, identity, _DELETE)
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
            balance = (Act.OPEN in acts) - bool(report.mask & _CLOSING)
            node.unclosed = max(0, node.unclosed + balance)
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
        self, report: fan.Report, identity: bytes, acts: frozenset[Act]
    ) -> list[tuple[bytes, Node]]:
        pid, place = report.pid, report.place
        path = self.index.path_of(place)
        if path is None:
            return []
        node = self.index.by_path.get(path)
        if (path, identity) in self._displaced:
            removed = self._displaced.pop((path, identity))
        elif self._is_link_itself(path, place):
            self._drop_link(pid, acts, path)
            return []
        elif node and node.identity == identity:
            removed = self.index.remove(path, keep_link=True)
        else:
            # A scan, or the first half of an exchange, has run ahead of this report.
            self._seen.append((pid, acts, path, _bare_node(report, identity)))
            return []
        self._seen += [(pid, acts, *entry) for entry in removed]
        return removed

    def _drop_link(self, pid: int, acts: frozenset[Act], link: bytes) -> None:
        self._seen += [(pid, acts, path, _UNKNOWN_LINK) for path in self.index.walk(link)]
        self.index.remove(link)

    def _arrive(
        self, report: fan.Report, identity: bytes, place: fan.Place | None, acts: frozenset[Act]
    ) -> bytes | None:
        index, path = self.index, self.index.path_of(place)
        if path is None:
            return None
        node, displaced = index.by_identity.get(identity), index.by_path.get(path)
        if node is None or node is not displaced:
            if report.mask & fan.ON_FOLDER and node:
                # A scan has run ahead, and found the folder where it went next.
                self._seen.append((report.pid, acts, path, node))
                return None
            if acts is _MOVE_IN and self._is_link_itself(path, place):
                self._drop_link(report.pid, acts, path)
            removed = index.remove(path, keep_link=not self._is_link_itself(path, place))
            if displaced and len(removed) > 1:
                # Only an exchange displaces a full folder, and its other half is reported next.
                self._displaced[path, displaced.identity] = removed
            node = node or _bare_node(report, identity)
            index.add(path, node)
            self._unseen[node] = Arrival(
                report.pid, acts is _MOVE_IN, self._quiet_at, len(self._seen)
            )
        self._seen.append((report.pid, acts, path, node))
        return path

    def _move(self, report: fan.Report, identity: bytes) -> None:
        index = self.index
        old_path = index.path_of(report.place) or b""
        links = set(index.walk(old_path)) & index.link_targets.keys()
        carried = self._leave(report, identity, _MOVE_OUT)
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
        found: list[tuple[int, list[Seen]]] = []
        for node, arrival in arrivals.items():
            if not node.paths:
                continue
            path = node.paths[-1]
            if path in self.index.link_targets or self._is_at(path, node.identity):
                seen = mark_arrival(self.index, self.marker, node, arrival)
                found.append((arrival.position, seen))
            else:
                # It has moved on already, and a report of that is on its way.
                self._unseen[node] = arrival._replace(position=0)
        # Beside its arrival: after a closing control, it would count as an outsider's.
        for position, seen in sorted(found, key=lambda each: each[0], reverse=True):
            self._seen[position:position] = seen


def _bare_node(report: fan.Report, identity: bytes) -> Node:
    return Node(identity, children=set() if report.mask & fan.ON_FOLDER else None)


@cache
def _content_acts(mask: int) -> frozenset[Act]:
    return frozenset(act for bit, act in _CONTENT_ACTS.items() if mask & bit)


def _lineage(path: bytes, top: bytes) -> list[bytes]:
    """A path and its folders, up to `top`."""
    found = []
    while len(path) > len(top):
        found.append(path)
        path = path.rpartition(b"/")[0]
    return found

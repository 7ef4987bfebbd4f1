"""Keep the index in step with fanotify, and turn its raw events into reports about files."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import NamedTuple

from tracer.errors import Failure
from tracer.events import (
    UNKNOWN_PID,
    Action,
    Blind,
    Condition,
    ConditionFound,
    Control,
    Event,
    FanotifyBatch,
    FanotifyEvent,
    FileId,
    Lost,
    Names,
    Sight,
)
from tracer.system.paths import is_within
from tracer.text import plain
from tracer.watch import fanotify as fan
from tracer.watch.background import BackgroundReader
from tracer.watch.filesystems import Filesystem, Filesystems
from tracer.watch.index import Index, Node, is_pid_file, read_named_pid
from tracer.watch.scanner import Scanner, WatchSettings

SOURCE = "fanotify"
_CONTENT_OPS = {
    fan.MODIFY: Action.WRITE,
    fan.ATTRIB: Action.METADATA,
    fan.OPEN: Action.OPEN,
    fan.CLOSE_NOWRITE: Action.CLOSE_READ,
    fan.CLOSE_WRITE: Action.OPEN_WRITABLE,
}
_CONTENT = sum(_CONTENT_OPS)
_READING = fan.OPEN | fan.CLOSE_NOWRITE
_ONLY = {op: frozenset({op}) for op in Action}


class Arrival(NamedTuple):
    """A new entry that has no mark yet."""

    pid: int
    op: Action
    since: int  # by the clock that stamps files, it came no earlier than this
    is_overdue: bool = False


class Watcher:
    """The watched folders, marked and indexed."""

    def __init__(
        self, settings: WatchSettings, prepare_filesystem: Callable[[Filesystem], Sight]
    ) -> None:
        self.trusted = False  # whether the index matches the disk, given the events still queued
        self.supervisors: set[int] = set()  # the pids whose writes are controls
        self._own_pid = os.getpid()
        self._arrivals: dict[Node, Arrival] = {}
        self._just_removed: dict[bytes, tuple[Node, Names]] = {}
        self._displaced: dict[tuple[bytes, bytes], list[tuple[bytes, Node, Names]]] = {}
        self._reports: list[tuple[int, frozenset[Action], Node, Names, int]] = []
        self._events: list[Event] = []
        self._pid_files: set[Node] = set()
        self._since = 0
        with ExitStack() as undo:
            self.group, self.filesystems = fan.MarkGroup(), Filesystems()
            self.background = BackgroundReader(self.group.read_if_overdue)
            undo.callback(self.close)
            self.index = Index(self.filesystems, settings.is_exempt, settings.is_durable)
            self.scanner = Scanner(
                settings, self.group, self.filesystems, self.index, prepare_filesystem
            )
            self.rescan()
            undo.pop_all()

    def close(self) -> None:
        self.background.close()
        self.group.close()
        self.filesystems.close()

    def fileno(self) -> int:
        """Readable while events are queued."""
        return self.group.fileno()

    @property
    def has_unmarked(self) -> bool:
        return bool(self._arrivals)

    def rescan(self) -> None:
        self.trusted = False
        self._arrivals.clear()
        self.filesystems.changed_mounts()
        self.scanner.scan_all()
        self.scanner.unmark_departed()
        self.trusted = True

    def check_folders(self) -> None:
        """Notice if a watched name leads to another folder, or the mounts below it have changed."""
        index = self.index
        for path, name in index.roots.items():
            node = index.by_path.get(path)
            if not node or not index.is_at(node.handle, path) or not _is_same(name, path):
                self._swapped(name)
        for point in self.filesystems.changed_mounts():
            if point in index.by_path or any(is_within(top, point) for top in index.links_to):
                names = index.names_at(point) or ("a link's target",)
                self._blind(f"something was mounted or unmounted on {plain(names[0])}")

    def note(
        self, condition: Condition, node: Node, folders: tuple[FileId, ...] = ()
    ) -> ConditionFound:
        """Tell the runs under way, with the next drain."""
        noted = ConditionFound(condition, node.id, self.index.names_of(node), node.type, folders)
        self._events.append(noted)
        return noted

    @contextmanager
    def scanning(self) -> Iterator[None]:
        """A folder that cannot be marked blinds the runs under way, and does not end the pass."""
        try:
            yield
        except Failure as failure:
            self._blind(failure.cause)

    def drain(self) -> list[Event]:
        if not self.group.backlog_bytes:  # The parts of a backlog are one batch.
            self._just_removed.clear()
            self._displaced.clear()
        batch = self.group.drain()
        self._since = batch.since_by_file_clock
        overtaken, self.scanner.overtaken = self.scanner.overtaken, []
        self._just_removed |= {node.handle: (node, names) for _, node, names in overtaken}
        with self.scanning():
            for raw in batch.events:
                self._apply(raw)
            if self._arrivals or self.index.links_changed:
                self._mark_arrivals()
        self.scanner.unmark_departed()
        while self._pid_files:
            if (node := self._pid_files.pop()).paths:
                node.named_pid = read_named_pid(node.paths[0]) or node.named_pid
        # Made only now, because a new file's type is known once it has been marked.
        reports = [
            FanotifyEvent(pid, ops, node.id, names, node.type, named_pid)
            for pid, ops, node, names, named_pid in self._reports
        ]
        events, self._events, self._reports = self._events, [], []
        return [FanotifyBatch(batch.since, batch.until, reports), *events] if reports else events

    def _report(self, pid: int, ops: frozenset[Action], node: Node, names: Names) -> None:
        if names and pid not in self.supervisors:
            self._reports.append((pid, ops, node, names, node.named_pid))

    def _blind(self, why: str) -> None:
        self.trusted = False
        self._events.append(Blind(why))

    def _swapped(self, name: bytes) -> None:
        self._blind(f"{plain(name)} was moved, removed or swapped for another folder")

    def _apply(self, raw: fan.RawEvent) -> None:
        mask, pid, handle, place, _ = raw
        if mask & fan.OVERFLOW:
            self.trusted = False
            self._events.append(Lost(SOURCE, 1))
        if handle is None or (pid == self._own_pid and not mask & ~_READING):
            return
        if mask & (fan.MOVE_SELF | fan.DELETE_SELF):
            node = self.index.by_handle.get(handle)
            if node and node.paths[0] in self.index.roots:
                self._swapped(self.index.roots[node.paths[0]])
        is_control = pid in self.supervisors and mask & fan.MODIFY
        if is_control and place:
            self._events.append(Control(SOURCE, pid, self.filesystems.identify(place[0])))
        if mask & fan.RENAME:
            self._move(raw, handle)
        if mask & fan.CREATE:
            self._add_name(raw, handle, place, Action.CREATE)
        # A control is an O_TMPFILE, which `_find` would look for in vain.
        if mask & _CONTENT and (not is_control or handle in self.index.by_handle):
            self._change(raw, handle)
        if mask & fan.DELETE:
            removed = self._remove_name(raw, handle, Action.DELETE)
            # A merged event keeps its first place in the queue, ahead of others' writes.
            if removed and mask & ~fan.ON_FOLDER != fan.DELETE:
                self._just_removed[handle] = removed[0][1:]
            # Merging also hides the order: the name may have been made again after its removal.
            path = self.index.path_of(place)
            if mask & fan.CREATE and path and self.index.is_at(handle, path):
                self._add_name(raw, handle, place, Action.CREATE)

    def _change(self, raw: fan.RawEvent, handle: bytes) -> None:
        index = self.index
        if not (ops := content_ops(raw)):
            return
        if handle in self._just_removed and handle not in index.by_handle:
            self._report(raw.pid, ops, *self._just_removed[handle])
        elif node := index.by_handle.get(handle) or self._find(handle, raw.place):
            self._report(raw.pid, ops, node, names := index.names_of(node))
            if raw.mask & ~_READING:
                index.stale.add(node)
            if raw.mask & fan.ATTRIB and node.children is not None:
                # By its handle, since it may have been moved meanwhile.
                with suppress(OSError), self.filesystems.open_by_handle(handle) as descriptor:
                    self.scanner.check_access(node, descriptor)
            if raw.mask & fan.MODIFY and is_pid_file(names):
                # A daemon that rewrites its own pid file leaves it the same.
                node.named_pid = raw.pid if node.named_pid == raw.pid else UNKNOWN_PID
                self._pid_files.add(node)

    def _find(self, handle: bytes, place: fan.Place | None) -> Node | None:
        """A file that the index has under another handle, as after an overlay's copy-up."""
        path = self.index.path_of(place)
        if path and self.index.is_at(handle, path):
            for _ in self.scanner.scan(path):
                pass
        return self.index.by_handle.get(handle)

    def _path_changed(self, place: fan.Place | None) -> bytes | None:
        if place and (folder := self.index.by_handle.get(place[0])):
            self.index.stale.add(folder)
        return self.index.path_of(place)

    def _remove_name(
        self, raw: fan.RawEvent, handle: bytes, op: Action
    ) -> list[tuple[bytes, Node, Names]]:
        index, path = self.index, self._path_changed(raw.place)
        if path is None:
            return []
        node = index.by_path.get(path)
        if (path, handle) in self._displaced:
            removed = self._displaced.pop((path, handle))
        elif node and node.handle == handle:
            removed = index.remove(path)
        else:
            # A scan has run ahead of this event, and may have been too late to find the file.
            gone = index.by_handle.get(handle) or self._bare_node(raw, handle)
            self._note_unwatched(gone, path)
            self._report(raw.pid, _ONLY[op], gone, index.names_at(path))
            return []
        for _, each, names in removed:
            self._report(raw.pid, _ONLY[op], each, names)
        return removed

    def _add_name(
        self, raw: fan.RawEvent, handle: bytes, place: fan.Place | None, op: Action
    ) -> bytes | None:
        index, path = self.index, self._path_changed(place)
        if path is None:
            return None
        node, displaced = index.by_handle.get(handle), index.by_path.get(path)
        if node is None or node is not displaced:
            if raw.mask & fan.ON_FOLDER and node:
                # A scan has run ahead, and found the folder where it went next.
                self._report(raw.pid, _ONLY[op], node, index.names_at(path))
                return None
            removed = index.remove(path)
            if displaced and op is Action.MOVE_IN and not index.is_at(displaced.handle, path):
                # If this is an exchange, the displaced half is reported next.
                self._displaced[path, displaced.handle] = removed
                for _, each, names in removed:
                    lost = Action.REPLACE if each is displaced else Action.MOVE_OUT
                    self._report(raw.pid, _ONLY[lost], each, names)
            else:
                # A scan has run ahead, and this file was created and removed before it.
                self._just_removed |= {each.handle: (each, names) for _, each, names in removed}
            node = node or self._bare_node(raw, handle)
            index.add(path, node)
            self._arrivals[node] = Arrival(raw.pid, op, self._since)
        index.stale.add(node)
        self._report(raw.pid, _ONLY[op], node, index.names_at(path))
        return path

    def _move(self, raw: fan.RawEvent, handle: bytes) -> None:
        index, carried = self.index, self._remove_name(raw, handle, Action.MOVE_OUT)
        if carried:
            self._just_removed.pop(handle, None)
        new_path = self._add_name(raw, handle, raw.new_place, Action.MOVE_IN)
        if new_path is None:
            return
        if carried and (moved := index.by_path[new_path]).state is None:
            moved.state, moved.named_pid = carried[0][1].state, carried[0][1].named_pid
            index.set_private(moved, carried[0][1].is_private)
        # Events still in the queue may concern what a moved folder holds.
        for path, node, _ in carried[1:]:
            path = new_path + path[len(carried[0][0]) :]
            if path not in index.by_path and not (node.children is not None and node.paths):
                index.add(path, index.by_handle.get(node.handle, node))
                index.stale.add(index.by_path[path])
                self._report(raw.pid, _ONLY[Action.CARRIED_IN], node, index.names_at(path))

    def _bare_node(self, raw: fan.RawEvent, handle: bytes) -> Node:
        return self.index.new_node(handle, bool(raw.mask & fan.ON_FOLDER))

    def _mark_arrivals(self) -> None:
        arrivals, self._arrivals = self._arrivals, {}
        since = min((each.since for each in arrivals.values()), default=self._since)
        for node, arrival in arrivals.items():
            if not node.paths:
                continue
            path = node.paths[-1]
            if self.index.is_at(node.handle, path) or arrival.is_overdue:
                self._mark(path, node, arrival)
            else:
                # It has moved on already, and a report of that should be on its way.
                self._arrivals[node] = arrival._replace(is_overdue=True)
        for _, node in self.scanner.follow_links():
            if node.state and node.state.ctime >= since:
                self.note(Condition.NEW_LINK_TARGET, node)

    def _mark(self, top: bytes, node: Node, arrival: Arrival) -> None:
        """Mark a new entry, and say what is in it already and how that may have come there."""
        index, found = self.index, list(self.scanner.scan(top))
        # The folder's ctime alone is no bound: an outsider's first file in it moves that too.
        moved_at = min(arrival.since, node.state.ctime) if node.state else 0
        carried = {top} if arrival.op is Action.MOVE_IN else set()
        if arrival.op is Action.CREATE:
            for folder in filter(self._has_lost_entry, {node, *(entry for _, entry in found)}):
                self.note(Condition.EMPTIED, folder)
        for path, entry in found:
            if path == top or not entry.paths:
                continue
            # Making, linking or moving an entry sets its ctime, so an older one came with it.
            if os.path.dirname(path) in carried and entry.state and entry.state.ctime < moved_at:
                carried.add(path)
                self._report(arrival.pid, _ONLY[Action.CARRIED_IN], entry, index.names_at(path))
                continue
            self._note_unwatched(entry, path)

    def _note_unwatched(self, node: Node, path: bytes) -> None:
        names, folders = self.index.names_at(path), []
        while folder := self.index.by_path.get(path := os.path.dirname(path)):
            folders.append(folder.id)
        self._events.append(
            ConditionFound(Condition.UNWATCHED, node.id, names, node.type, tuple(folders))
        )

    def _has_lost_entry(self, folder: Node) -> bool:
        """Whether a new folder changed later than its making or any entry in it can explain."""
        if folder.children is None or folder.state is None:
            return False
        states = (self.index.by_path[path].state for path in folder.children)
        times = [folder.state.atime, *(state.ctime for state in states if state)]
        return folder.state.mtime > max(times)


def content_ops(raw: fan.RawEvent) -> frozenset[Action]:
    """What an event says was done to the file itself, apart from its names."""
    # Without a name, ATTRIB is only the link count changing.
    is_named = raw.place or raw.mask & fan.ON_FOLDER
    return _ops_in(raw.mask & (_CONTENT if is_named else _CONTENT & ~fan.ATTRIB))


@cache
def _ops_in(mask: int) -> frozenset[Action]:
    return frozenset(op for bit, op in _CONTENT_OPS.items() if mask & bit)


def _is_same(name: bytes, path: bytes) -> bool:
    try:
        return name == path or os.path.samefile(name, path)
    except OSError:
        return False

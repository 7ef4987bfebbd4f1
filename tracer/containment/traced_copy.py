"""A private copy under root. One fanotify mark covers each overlay, and says who changed what."""

import os
import stat
import struct
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from bpf.records import EXT4_MAGIC
from tracer.attribution.history import CONTENT, FileActivity, FileHistory, RunHistory
from tracer.containment.copy import Copy, Overlays
from tracer.events import (
    Action,
    Blind,
    Condition,
    Event,
    FanotifyBatch,
    FanotifyEvent,
    FileId,
    Lost,
)
from tracer.results import Ending
from tracer.runner.protocol import Contain
from tracer.system import libc
from tracer.system.paths import by_descriptor
from tracer.text import plain
from tracer.watch import fanotify as fan
from tracer.watch.branch import Branch, DirEntry
from tracer.watch.filesystems import Filesystem
from tracer.watch.watcher import SOURCE, Watcher, content_ops

# An overlay's file handle wraps that of the real or the upper file: struct ovl_fb, after 3 bytes.
_OVERLAY_HANDLE, _FB_START, _FB_BYTES, _FB_IS_UPPER = 0xF8, 19, 21, 0x4
_TRACED_IN_COPY = CONTENT | {Action.WRITE_STARTED, Action.POSSIBLE_WRITE, Action.OPEN_WRITABLE}

_ORIGIN = "trusted.overlay.origin"  # on an upper file that is a copy of a real one


def mark_copy(group: fan.MarkGroup, plan: Contain, tops: dict[bytes, int]) -> None:
    """Have fanotify and the probes report the changes in a copy. Raises OSError."""
    is_on_ext4 = libc.filesystem_magic(plan.folder) == EXT4_MAGIC
    for layer, top in tops.items():
        try:
            group.mark_filesystem(top)
        except OSError as error:
            raise OSError(error.errno, error.strerror, layer) from None
        # On ext4 the probes see the upper files. Elsewhere they see the overlay's.
        marked = plan.folder if is_on_ext4 else by_descriptor(top) + b"/."
        group.mark(marked, fan.WATCHED_FOLDER_MARK)


class TracedCopy(Copy):
    """Turns fanotify's events on the overlays into reports under the real files' names."""

    def __init__(self, overlays: Overlays, watcher: Watcher, group: fan.MarkGroup) -> None:
        """`mark_copy` has been called with that group. Raises OSError."""
        super().__init__(overlays, watcher.index)
        self._filesystems, self.group, plan = watcher.filesystems, group, overlays.plan
        self.filesystem = self._filesystems.holding(plan.folder, os.stat(plan.folder))
        self.device, self._branch = self.filesystem.device, Branch(watcher.index, overlays.tree)
        self._folder_id = self._filesystems.identify(self.filesystem.handle_of(plan.folder))
        self._ids: dict[bytes, FileId] = {}  # by the overlay's handle
        self._lowers: list[tuple[bytes, Filesystem]] = []  # each overlay's fsid, and what it covers
        self._folders: set[FileId] = set()
        self._reports: list[FanotifyEvent] = []
        self.is_quiet = True
        for layer, descriptor in overlays.tops.items():
            status, fsid = os.stat(layer), struct.pack("Q", os.statvfs(descriptor).f_fsid)
            real = self._filesystems.identify(self._filesystems.handle_of(layer, status))
            self._ids[fsid + libc.file_handle(descriptor)], self._branch.tops[real] = real, layer
            self._lowers.append((fsid, self._filesystems.holding(layer, status)))

    def paths_of(self, file: FileId) -> list[bytes] | None:
        return self._branch.paths_of(file) if self._branch.has(file) else None

    # ---- Events ----

    def drain(self) -> list[Event]:
        batch, events = self.group.drain(), list[Event]()
        for raw in batch.events:
            self.is_quiet &= raw.pid == os.getpid()
            if raw.mask & fan.OVERFLOW:
                events.append(Lost(SOURCE, 1, self._tree))
                continue
            place, new_place = self._place(raw.place), self._place(raw.new_place)
            # An overlay may give no handle for what has just been removed.
            removed = self._branch.at(place) if place and raw.mask & fan.DELETE else None
            if file := self._identify(raw.handle) or removed:
                events += self._moved_folders(place, new_place)
                self._apply(raw, file, place, new_place)
        reports, self._reports = self._reports, []
        return (
            [*events, FanotifyBatch(batch.since, batch.until, reports, self._tree)]
            if reports
            else events
        )

    def _moved_folders(self, *places: DirEntry | None) -> Iterator[Blind]:
        """If an outsider has moved an event's folder, its name at the time is unknown."""
        for folder, _ in filter(None, places):
            if name := self._branch.former_name(folder):
                yield Blind(f"another program moved or removed the folder {plain(name)}")

    def _place(self, place: fan.Place | None) -> DirEntry | None:
        folder = self._identify(place[0]) if place else None
        return (folder, place[1]) if place and folder else None

    def _identify(self, handle: bytes | None) -> FileId | None:
        if handle is None or handle[12] != _OVERLAY_HANDLE:
            return None
        if handle in self._ids:
            return self._ids[handle]
        fsid, wrapped = handle[:8], handle[_FB_START:]
        if not _is_upper(handle):
            return self._real_file(fsid, wrapped)
        # On Linux 6.1, a real file has its copy's handle while the run has a hard link to it.
        upper = self.filesystem.fsid + _unwrap(wrapped)
        origin = self._origin_of(upper)
        real = self._real_file(fsid, origin) if origin else None
        self._ids[handle] = real or self._filesystems.identify(upper)
        return self._ids[handle]

    def _origin_of(self, upper: bytes) -> bytes | None:
        """The wrapped handle of the real file that an upper file is a copy of."""
        with suppress(OSError), self._filesystems.open_by_handle(upper) as descriptor:
            return os.getxattr(by_descriptor(descriptor), _ORIGIN)
        return None

    def _real_file(self, fsid: bytes, wrapped: bytes) -> FileId | None:
        # Before Linux 6.6, all the overlays have the same fsid.
        handles = [lower.fsid + _unwrap(wrapped) for own, lower in self._lowers if own == fsid]
        known = [handle for handle in handles if handle in self._index.by_handle] or handles
        return self._filesystems.identify(known[0]) if known else None

    def _apply(
        self, raw: fan.RawEvent, file: FileId, place: DirEntry | None, new_place: DirEntry | None
    ) -> None:
        branch = self._branch
        if raw.pid == os.getpid():
            self.missing_controls.discard(branch.tops.get(file, b""))
            return
        branch.note_use(file, place, is_real=bool(raw.handle and not _is_upper(raw.handle)))
        if raw.mask & fan.ON_FOLDER:
            self._folders.add(file)
        if raw.mask & fan.RENAME and place and new_place:
            self._remove(raw.pid, file, place, Action.MOVE_OUT)
            if (displaced := branch.at(new_place)) and displaced != file:
                self._remove(raw.pid, displaced, new_place, Action.REPLACE)
            self._add(raw.pid, file, new_place, Action.MOVE_IN)
        if raw.mask & fan.CREATE and place:
            self._add(raw.pid, file, place, Action.CREATE)
        if ops := content_ops(raw):
            self._report(raw.pid, ops, file, branch.paths_of(file))
        if raw.mask & fan.DELETE and place:
            self._remove(raw.pid, file, place, Action.DELETE)
            # Merging hides the order: the name may have been made again after its removal.
            if raw.mask & fan.CREATE and self._is_there(place, raw.handle):
                self._add(raw.pid, file, place, Action.CREATE)

    def _is_there(self, place: DirEntry, handle: bytes | None) -> bool:
        with suppress(OSError):
            if path := self._branch.path_at(place):
                return libc.file_handle(self.locate(path)) == (handle or b"")[8:]
        return False

    def _add(self, pid: int, file: FileId, place: DirEntry, op: Action) -> None:
        self._branch.add(file, place)
        self._report_names(pid, file, place, op, Action.CARRIED_IN)

    def _remove(self, pid: int, file: FileId, place: DirEntry, op: Action) -> None:
        self._report_names(pid, file, place, op, Action.MOVE_OUT)
        self._branch.remove(file, place)

    def _report_names(
        self, pid: int, file: FileId, place: DirEntry, op: Action, op_below: Action
    ) -> None:
        if not (path := self._branch.path_at(place)):
            return
        self._report(pid, frozenset({op}), file, [path])
        if op not in (Action.CREATE, Action.DELETE):
            for child, below in self._branch.below(file, path):
                self._report(pid, frozenset({op_below}), child, [below])

    def _report(self, pid: int, ops: frozenset[Action], file: FileId, paths: list[bytes]) -> None:
        node, new_kind = self._index.by_id.get(file), stat.S_IFDIR if file in self._folders else 0
        if names := tuple(name for path in paths for name in self._index.names_in_copy(file, path)):
            kind, named_pid = (node.type, node.named_pid) if node else (new_kind, 0)
            self._reports.append(FanotifyEvent(pid, ops, file, names, kind, named_pid))

    # ---- After the run ----

    def note_blind_spots(self, run: RunHistory, ending: Ending, began: float) -> None:
        super().note_blind_spots(run, ending, began)
        if not (run.lost or self.is_empty):
            for path in self._unreported():
                run.add_condition(Condition.UNREPORTED, self._index.names_at(path))

    def _unreported(self) -> Iterator[bytes]:
        """The paths that the upper layers show as new or removed, and that no event was about."""
        known, waiting = self._branch.changed_paths().union(self.plan.layers), [*self.plan.layers]
        while waiting:
            folder = waiting.pop()
            for entry in list(os.scandir(self.plan.upper_of(folder))):
                if (path := folder + b"/" + entry.name) in known:
                    continue
                if _ORIGIN not in os.listxattr(entry.path, follow_symlinks=False):
                    yield path
                elif entry.is_dir(follow_symlinks=False):
                    waiting.append(path)

    def amend(self, run: RunHistory) -> None:
        """Move what the probes saw of the upper files into the histories of the files they are."""
        touched = [file for file in run.files.values() if self._branch.has(file.id)]
        by_upper = {upper: file for file in touched for upper in self._upper_ids(file.id)}
        by_name: dict[bytes, list[FileHistory]] = defaultdict(list)
        for file in touched:
            for name in file.names:
                by_name[name].append(file)
        for file in list(run.files.values()):
            paths = [path for each in file.traced_paths for path in self._traced_in_copy(*each)]
            if not paths:
                continue
            file.traced_paths.clear()
            for activity in file.own.values():
                # The overlay renames and links upper files for its own purposes.
                activity.traced &= _TRACED_IN_COPY
                activity.in_copy = True
            if self._branch.has(file.id):
                continue
            del run.files[file.id]
            # A file that is gone again is known only by name. Of several that had the name, it is
            # the one that the same process had open.
            named = [f for path in paths for n in self._index.names_at(path) for f in by_name[n]]
            named.sort(key=lambda each: each.own.keys().isdisjoint(file.own))
            if target := by_upper.get(file.id) or next(iter(named), None):
                _merge(file, target)

    def _upper_ids(self, file: FileId) -> Iterator[FileId]:
        for path in self._branch.paths_of(file):
            with suppress(OSError):
                handle = self.filesystem.handle_of(self.plan.upper_of(path))
                yield self._filesystems.identify(handle)

    def _traced_in_copy(self, folder: FileId, path: bytes) -> Iterator[bytes]:
        """The real path of a file that a probe saw in this copy, or empty if it has none."""
        for layer, descriptor in self._descriptors.items():
            if folder.device == os.fstat(descriptor).st_dev:
                yield layer + b"/" + path
        if folder == self._folder_id and path.count(b"/") >= 2:
            number, part, below = path.split(b"/", 2)
            yield self.plan.layers[int(number)] + b"/" + below if part == b"upper" else b""


def _is_upper(handle: bytes) -> bool:
    """Whether an overlay's handle wraps that of an upper file."""
    return bool(handle[_FB_START + 3] & _FB_IS_UPPER)


def _unwrap(wrapped: bytes) -> bytes:
    """The file handle inside a struct ovl_fb."""
    length, _, kind = wrapped[2:5]
    return struct.pack("Ii", length - _FB_BYTES, kind) + wrapped[_FB_BYTES:length]


def _merge(source: FileHistory, target: FileHistory) -> None:
    for lifetime, traced in source.own.items():
        if not traced.traced:
            continue
        activity = target.own.setdefault(lifetime, FileActivity(traced.program, in_copy=True))
        if Action.WRITE in traced.traced and Action.WRITE not in activity.traced:
            activity.program, activity.sample = traced.program, traced.sample
        activity.traced |= traced.traced
        activity.ranges += traced.ranges
        activity.clipped |= traced.clipped
        if traced.size is not None:
            activity.size = (activity.size or 0) + traced.size

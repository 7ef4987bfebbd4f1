"""One run's private copy, as the tracer sees it: who changed what in it, under the real names.

One fanotify mark covers a whole overlay, and only the run can reach that overlay. A file that the
real folder has too keeps the real one's identity, so both have a single history.
"""

import os
import stat
import struct
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, suppress

from bpf.records import EXT4_MAGIC
from tracer.attribution.history import CONTENT, FileActivity, FileHistory, RunHistory
from tracer.events import (
    Blind,
    Event,
    FileId,
    FileState,
    LinkTarget,
    Lost,
    Names,
    Reported,
    Reports,
)
from tracer.results import Op
from tracer.runner.protocol import Contain
from tracer.system import libc
from tracer.system.paths import by_descriptor
from tracer.text import plain
from tracer.watch import fanotify as fan
from tracer.watch.filesystems import Filesystem
from tracer.watch.index import link_target, state_of
from tracer.watch.watcher import SOURCE, Watcher, content_ops

# An overlay's file handle wraps that of the real or the upper file: struct ovl_fb, after 3 bytes.
_OVERLAY_HANDLE, _FB_START, _FB_BYTES, _FB_IS_UPPER = 0xF8, 19, 21, 0x4
_TRACED_IN_COPY = CONTENT | {Op.WRITE_STARTED, Op.POSSIBLE_WRITE, Op.OPEN_WRITABLE}

_ORIGIN = "trusted.overlay.origin"  # on an upper file that is a copy of a real one
_LONGEST_PATH = 1 << 16

DirEntry = tuple[FileId, bytes]  # a folder, and a name in it


class PrivateCopy:
    """One run's overlays, and the events in them under the real files' names."""

    def __init__(
        self, plan: Contain, tree: int, supervisor: int, group: fan.MarkGroup, watcher: Watcher
    ) -> None:
        """The supervisor must have mounted the plan. Raises OSError if it can't be watched."""
        self.plan, self._tree, self._group = plan, tree, group
        self._index, self._filesystems = watcher.index, watcher.filesystems
        status = os.stat(plan.folder)
        self.filesystem = self._filesystems.holding(plan.folder, status)
        self._folder_id = self._filesystems.identify(self.filesystem.handle_of(plan.folder))
        self._descriptors: dict[bytes, int] = {}
        self._tops: dict[FileId, bytes] = {}
        self._ids: dict[bytes, FileId] = {}  # by the overlay's handle
        # Each overlay's fsid, and the filesystem under it.
        self._lowers: list[tuple[bytes, Filesystem]] = []
        self._controls: set[FileId] = set()
        # Only what the run has touched is here. The index of the real folder has the rest.
        self._places: dict[FileId, list[DirEntry]] = {}
        self._entries: dict[FileId, dict[bytes, FileId | None]] = defaultdict(dict)
        self._types: dict[FileId, int] = {}
        self._reports: list[Reported] = []
        with ExitStack() as self._undo:
            for layer in plan.layers:
                self._watch(layer, b"/proc/%d/root%s" % (supervisor, layer))
            self._undo = self._undo.pop_all()
        # On ext4 the probes see the upper files. Elsewhere they see the overlay's.
        if self.filesystem.magic == EXT4_MAGIC:
            group.mark(plan.folder, fan.WATCHED_FOLDER_MARK)

    def close(self) -> None:
        self._undo.close()

    def _watch(self, layer: bytes, path: bytes) -> None:
        descriptor = self._descriptors[layer] = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        self._undo.callback(os.close, descriptor)
        try:
            self._group.mark_filesystem(descriptor)
        except OSError as error:
            raise OSError(error.errno, error.strerror, layer) from None
        if self.filesystem.magic != EXT4_MAGIC:
            self._group.mark(by_descriptor(descriptor) + b"/.", fan.WATCHED_FOLDER_MARK)
        status, fsid = os.stat(layer), struct.pack("Q", os.statvfs(descriptor).f_fsid)
        real = self._filesystems.identify(self._filesystems.handle_of(layer, status))
        self._ids[fsid + libc.file_handle(descriptor)], self._tops[real] = real, layer
        self._lowers.append((fsid, self._filesystems.holding(layer, status)))

    def locate(self, path: bytes) -> bytes:
        """Where the tracer finds what the run sees at a real path."""
        layer = self.plan.layer_of(path)
        return (
            by_descriptor(self._descriptors[layer]) + b"/." + path[len(layer) :] if layer else path
        )

    def write_control(self) -> None:
        """Set each top folder's mode to what it is. The mark has lasted if that is reported."""
        for top, layer in self._tops.items():
            descriptor = self._descriptors[layer]
            if not os.statvfs(descriptor).f_flag & os.ST_RDONLY:
                self._controls.add(top)
                os.fchmod(descriptor, stat.S_IMODE(os.fstat(descriptor).st_mode))

    @property
    def has_missed_control(self) -> bool:
        return bool(self._controls)

    # ---- Events ----

    def drain(self) -> list[Event]:
        batch, events = self._group.drain(), list[Event]()
        for raw in batch.events:
            if raw.mask & fan.OVERFLOW:
                events.append(Lost(SOURCE, 1, self._tree))
            elif file := self._identify(raw.handle) or self._removed_file(raw):
                place, new_place = self._place(raw.place), self._place(raw.new_place)
                events += self._moved_folders(place, new_place)
                self._apply(raw, file, place, new_place)
        reports, self._reports = self._reports, []
        return (
            [*events, Reports(batch.since, batch.until, reports, self._tree)] if reports else events
        )

    def _moved_folders(self, *places: DirEntry | None) -> Iterator[Blind]:
        """If an outsider has moved an event's folder, its name at the time is unknown."""
        for folder, _ in filter(None, places):
            if folder in self._places or folder in self._tops:
                continue
            _, before = self._index.at_start(self._tree, folder)
            node = self._index.by_id.get(folder)
            if before and set(before).isdisjoint(self._index.names_of(node) if node else ()):
                yield Blind(f"another program moved or removed the folder {plain(before[0])}")

    def _removed_file(self, raw: fan.RawEvent) -> FileId | None:
        """An overlay may give no handle for what has just been removed."""
        place = self._place(raw.place) if raw.mask & fan.DELETE else None
        return self._at(place) if place else None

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
        if raw.pid == os.getpid():
            self._controls.discard(file)
            return
        is_first, places = file not in self._places, self._places_of(file)
        # The index may already show a move that an outsider made after this event.
        if is_first and place and place not in places and self._was_at(file, place):
            places[:] = [place, *(each for each in places if self._was_at(file, each))]
        if raw.mask & fan.ON_FOLDER:
            self._types[file] = stat.S_IFDIR
        # The real file may have been replaced since the run opened it.
        is_real = raw.handle and not _is_upper(raw.handle)
        if place and not places and is_real and place[1] not in self._entries[place[0]]:
            places.append(place)
        if raw.mask & fan.RENAME and place and new_place:
            self._remove(raw.pid, file, place, Op.MOVE_OUT)
            if (displaced := self._at(new_place)) and displaced != file:
                self._remove(raw.pid, displaced, new_place, Op.REPLACE)
            self._add(raw.pid, file, new_place, Op.MOVE_IN)
        if raw.mask & fan.CREATE and place:
            self._add(raw.pid, file, place, Op.CREATE)
        if ops := content_ops(raw):
            self._report(raw.pid, ops, file, self._paths_of(file))
        if raw.mask & fan.DELETE and place:
            self._remove(raw.pid, file, place, Op.DELETE)
            # Merging hides the order: the name may have been made again after its removal.
            if raw.mask & fan.CREATE and self._is_there(place, raw.handle):
                self._add(raw.pid, file, place, Op.CREATE)

    def _was_at(self, file: FileId, place: DirEntry) -> bool:
        """Whether the real file had that name when the run began."""
        names = set(self._index.at_start(self._tree, file)[1])
        return any(names.intersection(self._index.names_at(path)) for path in self._paths_at(place))

    def _is_there(self, place: DirEntry, handle: bytes | None) -> bool:
        with suppress(OSError, IndexError):
            return libc.file_handle(self.locate(self._paths_at(place)[0])) == (handle or b"")[8:]
        return False

    def _add(self, pid: int, file: FileId, place: DirEntry, op: Op) -> None:
        self._entries[place[0]][place[1]] = file
        if place not in self._places_of(file):
            self._places[file].append(place)
        self._report_names(pid, file, place, op, Op.CARRIED_IN)

    def _remove(self, pid: int, file: FileId, place: DirEntry, op: Op) -> None:
        self._report_names(pid, file, place, op, Op.MOVE_OUT)
        if self._at(place) in (file, None):
            self._entries[place[0]][place[1]] = None
        with suppress(ValueError):
            self._places_of(file).remove(place)

    def _report_names(self, pid: int, file: FileId, place: DirEntry, op: Op, op_below: Op) -> None:
        for path in self._paths_at(place):
            self._report(pid, frozenset({op}), file, [path])
            waiting = [] if op in (Op.CREATE, Op.DELETE) else [(file, path)]
            while waiting:
                folder, above = waiting.pop()
                for name, child in self._children(folder):
                    self._places_of(child)
                    self._report(pid, frozenset({op_below}), child, [above + b"/" + name])
                    waiting.append((child, above + b"/" + name))

    def _report(self, pid: int, ops: frozenset[Op], file: FileId, paths: list[bytes]) -> None:
        node = self._index.by_id.get(file)
        if names := tuple(name for path in paths for name in self._index.names_in_copy(file, path)):
            kind, named_pid = (node.type, node.named_pid) if node else (self._types.get(file, 0), 0)
            self._reports.append(Reported(pid, ops, file, names, kind, named_pid))

    # ---- The tree of names ----

    def _place(self, place: fan.Place | None) -> DirEntry | None:
        folder = self._identify(place[0]) if place else None
        return (folder, place[1]) if place and folder else None

    def _places_of(self, file: FileId) -> list[DirEntry]:
        if file not in self._places:
            node = self._index.by_id.get(file)
            splits = [os.path.split(path) for path in node.paths] if node else []
            found = ((self._index.by_path.get(folder), name) for folder, name in splits)
            self._places[file] = [(folder.id, name) for folder, name in found if folder]
        return self._places[file]

    def _paths_of(self, file: FileId) -> list[bytes]:
        if file in self._tops:
            return [self._tops[file]]
        return [path for place in self._places_of(file) for path in self._paths_at(place)]

    def _paths_at(self, place: DirEntry) -> list[bytes]:
        """Its one path, or none if a folder above it is gone."""
        folder, path = place[0], b"/" + place[1]
        while folder not in self._tops:
            if not (places := self._places_of(folder)) or len(path) > _LONGEST_PATH:
                return []
            folder, path = places[0][0], b"/" + places[0][1] + path
        return [self._tops[folder] + path]

    def _at(self, place: DirEntry) -> FileId | None:
        folder, name = place
        if name in self._entries[folder]:
            return self._entries[folder][name]
        real = self._index.by_id.get(folder)
        node = self._index.by_path.get(real.paths[0] + b"/" + name) if real else None
        return node.id if node else None

    def _children(self, folder: FileId) -> Iterator[tuple[bytes, FileId]]:
        real = self._index.by_id.get(folder)
        names = {os.path.basename(path) for path in (real and real.children) or ()}
        for name in names | self._entries.get(folder, {}).keys():
            if child := self._at((folder, name)):
                yield name, child

    # ---- After the run ----

    def now(self, file: FileId) -> tuple[FileState | None, Names]:
        """A file as the run has left it: its copy if the run acted there, or else the real one."""
        if file not in self._places:
            return self._index.now(file)
        paths, node = self._paths_of(file), self._index.by_id.get(file)
        names = tuple(name for path in paths for name in self._index.names_in_copy(file, path))
        with suppress(OSError, IndexError):
            path = self.locate(paths[0])
            with_checksum = bool(node and node.state and node.state.checksum is not None)
            return state_of(path, os.lstat(path), with_checksum), names
        return None, names

    def link_at(self, name: bytes) -> LinkTarget | None:
        folder = os.path.realpath(os.path.dirname(name))
        if not (link := link_target(self.locate(os.path.join(folder, os.path.basename(name))))):
            return None
        target = os.path.realpath(os.path.join(folder, link.text))
        seen = self.locate(target)
        return LinkTarget(link.text, target, os.path.isfile(seen) or os.path.isdir(seen))

    def unreported(self) -> Iterator[bytes]:
        """The paths that the upper layers show as new or removed, and that no event was about."""
        known = {
            path
            for folder, names in self._entries.items()
            for name in names
            for path in self._paths_at((folder, name))
        }
        for layer in self.plan.layers:
            upper, waiting = self.plan.upper_of(layer), [b""]
            while waiting:
                below = waiting.pop()
                for entry in list(os.scandir(upper + below)):
                    path = below + b"/" + entry.name
                    if layer + path in known or layer + path in self.plan.layers:
                        continue
                    if _ORIGIN not in os.listxattr(entry.path, follow_symlinks=False):
                        yield layer + path
                    elif entry.is_dir(follow_symlinks=False):
                        waiting.append(path)

    def has(self, file: FileId) -> bool:
        return file in self._places

    def merge_traced(self, run: RunHistory) -> None:
        """Move what the probes saw of the upper files into the histories of the files they are."""
        touched = [file for file in run.files.values() if self.has(file.id)]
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
            if self.has(file.id):
                continue
            del run.files[file.id]
            # A file that is gone again is known only by name. Of several that had the name, it is
            # the one that the same process had open.
            named = [f for path in paths for n in self._index.names_at(path) for f in by_name[n]]
            named.sort(key=lambda each: each.own.keys().isdisjoint(file.own))
            if target := by_upper.get(file.id) or next(iter(named), None):
                _merge(file, target)

    def _upper_ids(self, file: FileId) -> Iterator[FileId]:
        for path in self._paths_of(file):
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
        if Op.WRITE in traced.traced and Op.WRITE not in activity.traced:
            activity.program, activity.sample = traced.program, traced.sample
        activity.traced |= traced.traced
        activity.ranges += traced.ranges
        activity.clipped |= traced.clipped
        if traced.size is not None:
            activity.size = (activity.size or 0) + traced.size

"""One run's branch of the index: the names that it has changed in its copy, over the real ones."""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from tracer.events import FileId
from tracer.watch.index import Index

_LONGEST_PATH = 1 << 16

DirEntry = tuple[FileId, bytes]  # a folder, and a name in it


class Branch:
    """Only what the run has touched is kept here. The index has the rest."""

    def __init__(self, index: Index, tree: int) -> None:
        self.tops: dict[FileId, bytes] = {}  # the folder of each overlay
        self._index, self._tree = index, tree
        self._places: dict[FileId, list[DirEntry]] = {}
        self._entries: dict[FileId, dict[bytes, FileId | None]] = defaultdict(dict)

    def has(self, file: FileId) -> bool:
        return file in self._places

    def note_use(self, file: FileId, place: DirEntry | None, is_real: bool) -> None:
        """The run has acted on the file there. The index may show an outsider's later change."""
        is_first, places = file not in self._places, self._places_of(file)
        if is_first and place and place not in places and self._was_at(file, place):
            places[:] = [place, *(each for each in places if self._was_at(file, each))]
        if place and not places and is_real and place[1] not in self._entries[place[0]]:
            places.append(place)

    def add(self, file: FileId, place: DirEntry) -> None:
        self._entries[place[0]][place[1]] = file
        if place not in self._places_of(file):
            self._places[file].append(place)

    def remove(self, file: FileId, place: DirEntry) -> None:
        if self.at(place) in (file, None):
            self._entries[place[0]][place[1]] = None
        with suppress(ValueError):
            self._places_of(file).remove(place)

    def at(self, place: DirEntry) -> FileId | None:
        folder, name = place
        if name in self._entries[folder]:
            return self._entries[folder][name]
        real = self._index.by_id.get(folder)
        node = self._index.by_path.get(real.paths[0] + b"/" + name) if real else None
        return node.id if node else None

    def path_at(self, place: DirEntry) -> bytes | None:
        """None if a folder above it is gone."""
        folder, path = place[0], b"/" + place[1]
        while folder not in self.tops:
            if not (places := self._places_of(folder)) or len(path) > _LONGEST_PATH:
                return None
            folder, path = places[0][0], b"/" + places[0][1] + path
        return self.tops[folder] + path

    def paths_of(self, file: FileId) -> list[bytes]:
        if file in self.tops:
            return [self.tops[file]]
        return list(filter(None, map(self.path_at, self._places_of(file))))

    def changed_paths(self) -> set[bytes | None]:
        """Each path that the run has given or taken away."""
        return {self.path_at((at, name)) for at, names in self._entries.items() for name in names}

    def below(self, top: FileId, path: bytes) -> Iterator[tuple[FileId, bytes]]:
        """All that is in a folder which moves from or to that path."""
        waiting = [(top, path)]
        while waiting:
            folder, above = waiting.pop()
            real = self._index.by_id.get(folder)
            names = {os.path.basename(each) for each in (real and real.children) or ()}
            for name in names | self._entries.get(folder, {}).keys():
                if child := self.at((folder, name)):
                    self._places_of(child)
                    waiting.append((child, above + b"/" + name))
                    yield waiting[-1]

    def former_name(self, folder: FileId) -> bytes | None:
        """A folder's name at the run's start, if an outsider has moved or removed it since."""
        if folder in self._places or folder in self.tops:
            return None
        before, node = self._index.at_start(self._tree, folder)[1], self._index.by_id.get(folder)
        is_moved = before and set(before).isdisjoint(self._index.names_of(node) if node else ())
        return before[0] if is_moved else None

    def _was_at(self, file: FileId, place: DirEntry) -> bool:
        names, path = set(self._index.at_start(self._tree, file)[1]), self.path_at(place)
        return bool(path and names.intersection(self._index.names_at(path)))

    def _places_of(self, file: FileId) -> list[DirEntry]:
        if file not in self._places:
            node = self._index.by_id.get(file)
            splits = [os.path.split(path) for path in node.paths] if node else []
            found = ((self._index.by_path.get(folder), name) for folder, name in splits)
            self._places[file] = [(folder.id, name) for folder, name in found if folder]
        return self._places[file]

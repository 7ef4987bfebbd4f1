"""One run's private copy, as the tracer sees it: one more source of events about the watched files.

Only the run can reach its overlays, so all that happens in them is its doing. A file that the real
folder has too keeps the real one's identity, so both have a single history.
"""

import os
import stat
from abc import ABC, abstractmethod
from contextlib import ExitStack, suppress
from typing import NamedTuple

from tracer.attribution.history import RunHistory
from tracer.containment.differences import note_differences
from tracer.events import Condition, Event, FileId, FileState, LinkTarget, Names
from tracer.results import Ending
from tracer.runner.protocol import Contain
from tracer.system.paths import MAX_LINKS, by_descriptor, lstat_or_none, steps
from tracer.watch.index import Index, state_of


class Overlays(NamedTuple):
    """A copy that has been mounted for a tree's run."""

    plan: Contain
    tree: int
    tops: dict[bytes, int]  # a descriptor for each layer, which keeps it mounted


class Copy(ABC):
    """The overlays that a supervisor has mounted. A subclass gets their events."""

    device = 0  # of the filesystem whose sight holds for the private files
    is_quiet = False  # whether it is watched, and no change in it has been reported
    is_empty = False  # as its supervisor found it after the run

    def __init__(self, overlays: Overlays, index: Index) -> None:
        self.plan, self._tree, self._descriptors = overlays
        self._index, self.undo = index, ExitStack()
        self.missing_controls: set[bytes] = set()  # by layer

    @abstractmethod
    def drain(self) -> list[Event]:
        """The events so far."""

    @abstractmethod
    def paths_of(self, file: FileId) -> list[bytes] | None:
        """Where the run has left a file. None if it has not acted on that file."""

    @abstractmethod
    def amend(self, run: RunHistory) -> None:
        """Correct a finished run's history, before the states of its files are read."""

    def last_events(self, run: RunHistory, ending: Ending) -> list[Event]:
        """The events that can be known only once the run has ended."""
        return []

    def close(self) -> None:
        self.undo.close()

    def write_control(self) -> None:
        """Set each top folder's mode to what it is. The watch has lasted if that is reported."""
        for layer, descriptor in self._descriptors.items():
            is_read_only = os.statvfs(descriptor).f_flag & os.ST_RDONLY
            if not is_read_only and layer not in self.plan.shared:
                self.missing_controls.add(layer)
                os.fchmod(descriptor, stat.S_IMODE(os.fstat(descriptor).st_mode))

    def locate(self, path: bytes) -> bytes:
        """Where the tracer finds what the run sees at a real path."""
        if not (layer := self.plan.layer_of(path)):
            return path
        return by_descriptor(self._descriptors[layer]) + b"/." + path[len(layer) :]

    def now(self, file: FileId) -> tuple[FileState | None, Names]:
        """A file as the run has left it: its copy if the run acted there, or else the real one."""
        if (paths := self.paths_of(file)) is None:
            return self._index.now(file)
        names = tuple(name for path in paths for name in self._index.names_in_copy(file, path))
        node = self._index.by_id.get(file)
        with suppress(OSError, IndexError):
            path = self.locate(paths[0])
            with_checksum = bool(node and node.state and node.state.checksum is not None)
            return state_of(path, os.lstat(path), with_checksum), names
        return None, names

    def link_at(self, name: bytes) -> LinkTarget | None:
        """The link that the run has left at a name, followed as the run would follow it."""
        here = os.path.realpath(os.path.dirname(name))
        if not (first := self._link_text(os.path.join(here, os.path.basename(name)))):
            return None
        remaining, links = [os.path.basename(name)], 0
        while remaining and links < MAX_LINKS:
            here = os.path.normpath(os.path.join(here, remaining.pop()))
            if text := self._link_text(here):
                here, links = b"/" if text.startswith(b"/") else os.path.dirname(here), links + 1
                remaining += text.split(b"/")[::-1]
        seen = self.locate(here)
        return LinkTarget(first, here, os.path.isfile(seen) or os.path.isdir(seen))

    def note_blind_spots(self, run: RunHistory, ending: Ending, began: float) -> None:
        """Enter in a run's history what containment kept it from doing, or hid."""
        index = self._index
        links = {name: link for file in run.files.values() for name, link in file.links.items()}
        note_differences(run, ending, self.plan, index.names_at, began)
        for name, link in links.items():
            target = link.after.path if link.after and link.after.is_storage else None
            if target and not index.is_inside(target) and target not in index.by_path:
                status = lstat_or_none(target)
                if status and status.st_ctime >= began:
                    run.add_condition(Condition.NEW_LINK_TARGET, (name,))
        if moved := {name for name, link in links.items() if link.leads_elsewhere}:
            for path in index.links:
                way = (step for step, _ in steps(path) if step != path)
                if any(moved.intersection(index.names_at(step)) for step in way):
                    run.add_condition(Condition.RETARGETED, index.names_at(path))

    def _link_text(self, path: bytes) -> bytes | None:
        with suppress(OSError):
            return os.readlink(self.locate(path))
        return None

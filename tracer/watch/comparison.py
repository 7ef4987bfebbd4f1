"""Compare the watched files with what was reported, to catch ways of writing that nothing sees."""

import os
import stat
import time
from collections.abc import Callable, Collection
from contextlib import suppress

from tracer.events import Condition, ConditionFound
from tracer.system import processes
from tracer.system.paths import steps
from tracer.watch.index import Node
from tracer.watch.watcher import Watcher

# A writer sets the mtime first and is reported last, and it can be preempted in between.
_REPORT_DELAY_SECONDS = 0.5
# libaio and mappings are reported only by the close, which can take seconds on a loaded machine.
_BUSY_WRITER_SECONDS = 5.0
_POLL_SECONDS = 0.002
_SEARCHES = 3


class Comparison:
    """Compares the index with the disk."""

    def __init__(self, watcher: Watcher, drain: Callable[[], None]) -> None:
        self._watcher, self._index, self._drain = watcher, watcher.index, drain
        self._mappers: set[int] = set()
        self._link_changes = self._index.link_changes

    def compare(self) -> list[ConditionFound]:
        """Note the files that changed with no event from anybody, and that nobody has mapped."""
        index, watcher, found = self._index, self._watcher, []
        watcher.filesystems.flush_images(index.by_path)
        index.refresh()
        # Merged events can leave the index wrong about where a file went last.
        misplaced, differing = set(index.stale), self._differing()
        # No verdict depends on an exempt file, so it is not worth waiting for its report.
        index.stale = {
            node for node in differing if all(map(watcher.scanner.is_exempt, node.paths))
        }
        with watcher.scanning():
            for node in self.await_reports(differing | misplaced):
                found += self._accept(node, is_explained=node in misplaced)
        return found + self.check_links()

    @property
    def has_new_links(self) -> bool:
        return self._index.link_changes != self._link_changes

    def await_reports(self, nodes: Collection[Node]) -> list[Node]:
        """Those of these changed files that no report or mapping turns out to explain."""

        def unexplained(nodes: Collection[Node]) -> list[Node]:
            if nodes:
                self._drain()
            return [node for node in nodes if node.paths and node not in self._index.stale]

        nodes = unexplained(nodes)
        self.await_calls(nodes)
        nodes = unexplained(nodes)
        for node in self.held(nodes, b"map_files"):
            self._index.stale.add(node)
            self._watcher.note(Condition.MAPPED_BY_OUTSIDER, node)
        deadline = time.monotonic() + _REPORT_DELAY_SECONDS
        while (nodes := unexplained(nodes)) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        deadline = time.monotonic() + _BUSY_WRITER_SECONDS
        writers = _busy_writers(nodes, processes.all_pids()) if nodes else []
        while (nodes := unexplained(nodes)) and writers and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            writers = _busy_writers(nodes, writers)
        return nodes

    def await_calls(self, nodes: Collection[Node]) -> None:
        """Wait for the calls that are changing these files or their names, and so for the reports.

        Such a call holds the inode's lock. Removing an attribute that does not exist takes that
        lock on every filesystem, and changes nothing.
        """
        paths = {path for node in nodes for path in node.paths}
        for path in paths | set(map(os.path.dirname, paths)):
            with suppress(OSError):
                os.removexattr(path, "trusted.meshtrace.none", follow_symlinks=False)

    def held(self, nodes: Collection[Node], how: processes.Hold) -> list[Node]:
        """Those of these files that some process has open, or mapped, with the right to write."""
        wanted = {
            (node.state.device, node.state.inode): node
            for node in nodes
            if node.state and node.type == stat.S_IFREG
        }
        found: list[Node] = []
        searched = {os.getpid()}
        # Known holders first. Then all, and again those that were forked during the search.
        for search in range(_SEARCHES):
            pids = set(processes.all_pids()) if search and wanted else set(self._mappers)
            for pid in pids - searched:
                if not wanted:
                    return found
                files = processes.writable_files(pid, how).keys() & wanted.keys()
                found += [wanted.pop(file) for file in files]
                if how == b"map_files":
                    (self._mappers.add if files else self._mappers.discard)(pid)
            searched |= pids
        return found

    def _differing(self) -> set[Node]:
        index, found = self._index, set()
        for path, node in index.by_path.items():
            # A pipe's or device's times move as it is used.
            if not (state := node.state) or node.type not in (stat.S_IFREG, stat.S_IFDIR):
                continue
            try:
                now = index.stat(node, path)
            except OSError:
                found.add(node)
                continue
            if now.st_mtime_ns != state.mtime or now.st_size != state.size:
                found.add(node)
        return found

    def _accept(self, node: Node, is_explained: bool) -> list[ConditionFound]:
        """Bring the index in line with a file or folder that differs from it."""
        index, watcher, found = self._index, self._watcher, []

        def note(changed: Node) -> None:
            if not is_explained and changed.children is None:
                found.append(watcher.note(Condition.UNREPORTED, changed))

        note(node)
        if state := index.state_now(node):
            index.set_state(node, state)
            folders = [] if node.children is None else node.paths[:1]
        else:
            folders = [os.path.dirname(path) for path in node.paths]
            for path in list(node.paths):
                for below in index.walk(path):
                    note(index.by_path[below])
                watcher.scanner.overtaken += index.remove(path)
        for folder in filter(index.by_path.__contains__, folders):
            for _, entry in watcher.scanner.scan(folder):
                note(entry)
        return found

    def check_links(self) -> list[ConditionFound]:
        """Note the links that lead elsewhere because something on their way has changed."""
        index, watcher, found = self._index, self._watcher, []
        with watcher.scanning():
            for link in list(index.links):
                before = index.targets.get(link)
                if _leads_to(link, index.by_path.get(before or b"")):
                    continue
                watcher.scanner.resolve_link(link)
                index.links_changed |= link in index.targets
                if before and index.targets.get(link) != before and os.path.islink(link):
                    way = (index.by_path.get(step) for step, _ in steps(link) if step != link)
                    links = tuple(node.id for node in way if node and node.type == stat.S_IFLNK)
                    found.append(watcher.note(Condition.RETARGETED, index.by_path[link], links))
            for _, entry in watcher.scanner.follow_links():
                found.append(watcher.note(Condition.NEW_LINK_TARGET, entry))
        self._link_changes = index.link_changes
        return found


def _busy_writers(nodes: Collection[Node], pids: list[int]) -> list[int]:
    """The busy processes that hold one of these files, or are exiting and no longer show theirs."""
    files = {(node.state.device, node.state.inode) for node in nodes if node.state}

    def is_writer(pid: int) -> bool:
        # In this order, since a process may begin to exit between the two readings.
        holds = not files.isdisjoint(processes.open_or_mapped(pid))
        entry = processes.stat_of(pid)
        return bool(entry and entry.is_busy and (holds or entry.is_exiting))

    return list(filter(is_writer, pids))


def _leads_to(link: bytes, node: Node | None) -> bool:
    try:
        status = os.stat(link)
    except OSError:
        return node is None
    return bool(node and node.state and node.state.inode == status.st_ino)

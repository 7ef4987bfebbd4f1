"""A backend: fanotify on the watched folders, and a tracker that says who is in each tree."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Protocol

from msgspec.structs import replace

from bpf import Unavailable
from tracer.errors import Failure, as_shortage
from tracer.events import (
    Birth,
    BytesWritten,
    Condition,
    ConditionFound,
    Event,
    FileId,
    Settlement,
    Sight,
    Traced,
    reported_pids,
)
from tracer.results import BackendName
from tracer.watch.background import Read
from tracer.watch.filesystems import Filesystem
from tracer.watch.scanner import WatchSettings
from tracer.watch.watcher import SOURCE, Watcher

log = logging.getLogger(__name__)


class Tracker(Protocol):
    """What eBPF and the process connector each provide."""

    backend: str  # the name that results give
    name: str  # as a source of events
    sees_control_files: bool  # if not, its control is the supervisor setting its own name
    reports_effects: bool  # each change to any file with its time, each connection and signal

    def close(self) -> None: ...

    def wake_on(self) -> list[int]:
        """Descriptors whose events must be drained at once."""

    def background_reads(self) -> list[Read]:
        """What keeps its queues from filling while the tracer is busy."""

    def prepare_filesystem(self, filesystem: Filesystem) -> Sight:
        """Get ready for files on this filesystem, and say what can be seen there at best."""

    def add_tree(self, tree: int, supervisor: int) -> None: ...
    def drop_tree(self, tree: int, supervisor: int) -> None: ...
    def begin(self, tree: int) -> None: ...
    def drain(self) -> list[Event]: ...
    def origins(self, file: FileId, path: bytes) -> list[Event]: ...
    def settle(self, tree: int) -> Settlement: ...

    def release_deferred(self, pids: Iterable[int] | None) -> list[Event]:
        """The forks, execs and exits that `drain` has deferred, if one concerns these pids.

        None stands for any pid.
        """

    def birth_of(self, pid: int) -> Birth | None:
        """The fork of any process on the machine, even one that has exited, if it is known."""

    def skips(self) -> int:
        """A count that rises whenever the kernel has left an event out, for any process."""


class Backend:
    """The watcher and a tracker, drained together as one stream of events."""

    def __init__(
        self,
        wanted: BackendName | Tracker,
        settings: WatchSettings,
        effects_except: FileId | None = None,
    ) -> None:
        """With `effects_except`, eBPF also reports effects, on all files but that one."""
        if not isinstance(wanted, str):
            self._arm(wanted, settings)
            return
        # Imported here because each brings a library that is slow to load.
        if wanted != "fanotify":
            from tracer.backends.ebpf import Ebpf
            from tracer.backends.effects import EffectTracer

            try:
                self._arm(EffectTracer(effects_except) if effects_except else Ebpf(), settings)
                return
            except Unavailable as error:
                _fall_back(error, is_allowed=wanted == "auto")
        from tracer.backends.connector import Connector

        self._arm(Connector(), settings)

    def _arm(self, tracker: Tracker, settings: WatchSettings) -> None:
        self.tracker, self.name, self._is_armed = tracker, tracker.backend, False
        with ExitStack() as undo:
            undo.callback(tracker.close)
            self.watcher = Watcher(settings, self.prepare_filesystem)
            undo.pop_all()
        self.watcher.background.reads += tracker.background_reads()
        self._is_armed = True
        log.info("armed %s on %d entries", self.name, len(self.watcher.index.by_path))

    def close(self) -> None:
        self.watcher.close()
        self.tracker.close()

    def expected_controls(self) -> dict[str, frozenset[FileId | None]]:
        """The folders in which each source must report a supervisor's control."""
        folders = frozenset[FileId | None](self.watcher.scanner.control_folders)
        # The probes can name a folder only by an inode and a generation.
        is_named = self.tracker.sees_control_files and all(f and f.inode > 0 for f in folders)
        return {SOURCE: folders, self.tracker.name: folders if is_named else frozenset({None})}

    def drain(self, copies: Iterable[Callable[[], list[Event]]] = ()) -> list[Event]:
        """All new events, with those of the contained runs' `copies`.

        fanotify is read first and given last, so a writer's fork is known before its write.
        """
        watched, index = self.watcher.drain(), self.watcher.index
        watched += (event for drain in copies for event in drain())
        events = list(self.joined(self.tracker.drain()))
        events += self.tracker.release_deferred(reported_pids(watched))
        events += watched
        for event in watched:
            if not isinstance(event, ConditionFound) or event.condition is not Condition.UNWATCHED:
                continue
            if node := index.by_id.get(event.file):
                events += self.tracker.origins(node.id, node.paths[0])
        return events

    def joined(self, events: list[Event]) -> Iterator[Event]:
        """The tracker's events, with each file identified as the index has it."""
        index = self.watcher.index
        for event in events:
            traced = event.first if isinstance(event, BytesWritten) else event
            if not isinstance(traced, Traced):
                yield event
            elif node := index.by_id.get(traced.file) or index.by_number.get(traced.file[:2]):
                index.stale.add(node)
                traced = replace(traced, file=node.id)
                yield replace(event, first=traced) if isinstance(event, BytesWritten) else traced
            else:
                yield event

    def prepare_filesystem(self, filesystem: Filesystem) -> Sight:
        try:
            return self.tracker.prepare_filesystem(filesystem)
        except Unavailable as error:
            if not self._is_armed:
                raise
            raise Failure(error.cause, error.hint) from None


def _fall_back(error: Unavailable, is_allowed: bool) -> None:
    for line in error.log.splitlines():
        log.info("verifier: %s", line)
    hint = (as_shortage(error.cause) or error).hint
    if not is_allowed:
        raise Failure(
            f"eBPF cannot be armed: {error.cause}", f"{hint}, or use --backend fanotify"
        ) from None
    log.warning(
        "falling back to the fanotify backend, which counts no bytes and is more often "
        "inconclusive: %s; for eBPF: %s",
        error.cause,
        hint,
    )

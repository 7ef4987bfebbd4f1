"""The armed witnesses of one backend."""

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from typing import Protocol

from bpf.errors import Unavailable
from tracer.attribution.policy import Policy
from tracer.attribution.trace import Controls
from tracer.config.options import Options
from tracer.errors import Failure
from tracer.results import Category
from tracer.witnesses.events import CONTROL_NAME, Act, Event, Notice, Noticed
from tracer.witnesses.folders import FolderWitness
from tracer.witnesses.links import LinkRules

log = logging.getLogger(__name__)


class LineageWitness(Protocol):
    name: str

    def close(self) -> None: ...
    def wake_on(self) -> list[int]: ...
    def expected_controls(self, controls: tuple[bytes, ...]) -> frozenset[bytes]: ...
    def anchor(self, folder: bytes) -> None: ...
    def drop_anchor(self, folder: bytes) -> None: ...
    def makers(self, found: Iterable[Notice]) -> list[Event]: ...
    def add_tree(self, tree: int, supervisor: int) -> None: ...
    def drop_tree(self, tree: int) -> None: ...
    def settle(self, tree: int) -> list[Event]: ...
    def drain(self) -> list[Event]: ...


def control_paths(options: Options) -> tuple[bytes, ...]:
    folders = (options.control_dir,) if options.control_dir else options.watch
    return tuple(os.path.join(folder, CONTROL_NAME) for folder in folders)


def link_rules(options: Options, policy: Policy) -> LinkRules:
    def may_follow(link: bytes, target_folder: bytes) -> bool:
        # A link must not make root report on a place that the owner cannot see.
        with options.owner.acting():
            reachable = os.access(target_folder + b"/.", os.X_OK, effective_ids=True)
        return reachable and not policy.is_exempted(link)

    def outranks(link: bytes, other_name: bytes) -> bool:
        other = policy.rule_for(other_name, transient=False)
        is_exempt_by_name = not other.durable and other is not Category.CONFIG
        return is_exempt_by_name and policy.rule_for(link, transient=False).durable

    return LinkRules(may_follow, outranks)


class Rig:
    def __init__(self, options: Options, policy: Policy) -> None:
        rules = link_rules(options, policy)
        self._lasting_anchors = {*options.watch, options.control_dir}
        self._passing_anchors: set[bytes] = set()
        with ExitStack() as undo:
            self.backend, self.lineage = _arm_lineage(options.backend)
            undo.callback(self.lineage.close)
            self.folders = FolderWitness(
                options.watch, options.control_dir, rules, self.backend == "fanotify"
            )
            undo.callback(self.folders.close)
            self._anchor_new_folders()
            self._undo = undo.pop_all()
        controls = control_paths(options)
        self.expected: Controls = {
            "fanotify": frozenset(controls),
            self.lineage.name: self.lineage.expected_controls(controls),
        }
        log.info("armed %s on %d entries", self.backend, len(self.folders.index.by_path))

    def close(self) -> None:
        self._undo.close()

    def rescan(self) -> None:
        self.folders.rescan()
        self._anchor_new_folders()

    def drain(self) -> list[Event]:
        """Notices are read first and given last, so a writer's fork is known before its write."""
        notices = self.folders.drain()
        self._anchor_new_folders()
        events = self.lineage.drain() + notices + self.lineage.makers(_found_files(notices))
        for folder in [p for p in self._passing_anchors if p not in self.folders.index.by_path]:
            self._passing_anchors.remove(folder)
            self.lineage.drop_anchor(folder)
        return events

    def _anchor_new_folders(self) -> None:
        waiting = self.folders.marker.new_anchors
        while waiting:
            folder = waiting.pop()
            # Without its anchor a watched folder misses the control, so nothing passes unseen.
            with suppress(OSError):
                self.lineage.anchor(folder)
            if folder not in self._lasting_anchors:
                self._passing_anchors.add(folder)


def _found_files(events: list[Event]) -> Iterator[Notice]:
    for event in events:
        if isinstance(event, Noticed):
            yield from (each for each in event.notices if Act.FOUND in each.acts and each.regular)


def _arm_lineage(wanted: str) -> tuple[str, LineageWitness]:
    # Imported here because each brings a library that is slow to load.
    if wanted != "fanotify":
        from tracer.witnesses.ebpf import EbpfWitness

        try:
            return "ebpf", EbpfWitness()
        except Unavailable as error:
            if wanted == "ebpf":
                raise Failure(
                    f"eBPF cannot be armed: {error.cause}",
                    f"{error.hint}, or use --backend fanotify",
                ) from None
            log.warning(
                "falling back to the fanotify backend, which counts no bytes and is more often "
                "inconclusive: %s; for eBPF: %s",
                error.cause,
                error.hint,
            )
    from tracer.witnesses.connector import ConnectorWitness

    return "fanotify", ConnectorWitness()

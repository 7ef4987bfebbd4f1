"""The eBPF witness: who belongs to each tree, and which bytes each member wrote."""

import itertools
import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from bpf.probes import Probes
from bpf.records import MAX_RANGES, Kind, Record
from tracer import limits
from tracer.witnesses.events import (
    CONTROL_NAME,
    Act,
    Acted,
    Control,
    Counted,
    Event,
    Execed,
    Exited,
    Forked,
    Lost,
    Made,
    Notice,
    Obscured,
    Reused,
)

_ACTS: dict[int, Act] = {
    Kind.WRITE: Act.WRITE,
    Kind.STORE: Act.STORE,
    Kind.ALTER: Act.ALTER,
    Kind.CREATE: Act.CREATE,
    Kind.TRUNCATE: Act.TRUNCATE,
    Kind.TOUCH: Act.TOUCH,
    Kind.ARRIVE: Act.ARRIVE,
    Kind.OPEN: Act.OPEN_WRITE,
    Kind.EXPOSE: Act.EXPOSE,
}


@dataclass(slots=True)
class _OpenTally:
    first: Acted
    ranges: list[tuple[int, int]] = field(default_factory=list)


class EbpfWitness:
    name = "ebpf"

    def __init__(self) -> None:
        self._probes = Probes()
        self.missing = self._probes.missing
        self._anchors: dict[int, bytes] = {}
        self._anchor_numbers = itertools.count(1)
        self._anchored: dict[bytes, tuple[int, int]] = {}  # each folder's number and descriptor
        self._supervisors: dict[int, int] = {}
        self._losses: dict[int, dict[str, int]] = {}
        # By tree, pid and the kernel's key.
        self._tallies: dict[int, dict[int, dict[bytes, _OpenTally]]] = defaultdict(dict)
        self._ranges_held: dict[int, int] = defaultdict(int)

    def close(self) -> None:
        self._probes.close()
        for _, descriptor in self._anchored.values():
            os.close(descriptor)

    def wake_on(self) -> list[int]:
        return []

    def expected_controls(self, controls: tuple[bytes, ...]) -> frozenset[bytes]:
        return frozenset(controls)

    def anchor(self, folder: bytes) -> None:
        descriptor = os.open(folder, os.O_PATH | os.O_DIRECTORY)
        if former := self._anchored.get(folder):
            if os.path.sameopenfile(former[1], descriptor):
                os.close(descriptor)
                self._probes.set_anchor(former[1], former[0])
                return
            self.drop_anchor(folder)
        number = next(self._anchor_numbers)
        self._anchors[number], self._anchored[folder] = folder, (number, descriptor)
        self._probes.set_anchor(descriptor, number)

    def drop_anchor(self, folder: bytes) -> None:
        if anchored := self._anchored.pop(folder, None):
            number, descriptor = anchored
            del self._anchors[number]
            self._probes.set_anchor(descriptor, 0)
            os.close(descriptor)

    def makers(self, found: Iterable[Notice]) -> list[Event]:
        events: list[Event] = []
        for notice in found:
            with suppress(OSError):
                descriptor = os.open(notice.path, os.O_PATH | os.O_NOFOLLOW)
                try:
                    if pid := self._probes.maker_of(descriptor):
                        events.append(Made(pid, notice.path, notice.inode))
                finally:
                    os.close(descriptor)
        return events

    def add_tree(self, tree: int, supervisor: int) -> None:
        self._probes.add_tree(tree, supervisor)
        self._supervisors[tree] = supervisor
        self._losses[tree] = self._probes.losses(tree)

    def drop_tree(self, tree: int) -> None:
        self._probes.drop_tree(tree, self._supervisors.pop(tree))
        self._close_tallies(tree)
        del self._losses[tree]

    def settle(self, tree: int) -> list[Event]:
        """What the kernel still holds of a tree: open sums, and its count of losses."""
        before, now = self._losses[tree], self._probes.losses(tree)
        self._losses[tree] = now
        lost = [Lost(stage, now[stage] - before[stage], tree) for stage in now]
        return [*self._close_tallies(tree), *(loss for loss in lost if loss.count)]

    def drain(self) -> list[Event]:
        events: list[Event] = []
        for record in self._probes.drain():
            kind, tree, pid, small, first, second, _ = record
            if kind == Kind.FORK:
                events.append(Forked(tree, pid, small, first, second))
            elif kind == Kind.EXEC:
                events.append(Execed(tree, pid, record.comm, record.argv))
            elif kind == Kind.EXIT:
                if tree in self._tallies and pid in self._tallies[tree]:
                    events += self._count(self._tallies[tree].pop(pid))
                events.append(Exited(pid, first))
            elif kind in _ACTS:
                events += self._on_file(record)
            elif kind == Kind.RANGE:
                self._on_range(record)
            elif kind == Kind.REUSE:
                events.append(Reused(pid, first))
            else:
                events.append(Obscured(tree, pid, by_path=kind == Kind.UNPLACED))
        return events

    def _on_file(self, record: Record) -> list[Event]:
        names, folder = record.names, self._anchors.get(record.small)
        path = b"/".join([folder, *names]) if folder else None
        supervisor = self._supervisors.get(record.tree)
        if supervisor in (None, record.pid) or names[-1:] == [CONTROL_NAME]:
            self._probes.drop_tally(record.tally_key)
            is_control = supervisor == record.pid and record.kind == Kind.WRITE
            return [Control(self.name, record.tree, path)] if path and is_control else []
        acted = Acted(
            record.tree, record.pid, _ACTS[record.kind], path, record.first, record.sample
        )
        tallies = self._tallies[record.tree].setdefault(record.pid, {})
        # With the kernel's table full, every write comes here; that loss is counted there.
        if len(tallies) < limits.DEEDS:
            tallies.setdefault(record.tally_key, _OpenTally(acted))
        return [acted]

    def _on_range(self, record: Record) -> None:
        tally = self._tallies.get(record.tree, {}).get(record.pid, {}).get(record.tally_key)
        if tally and self._ranges_held[record.tree] < limits.RANGES:
            self._ranges_held[record.tree] += 1
            tally.ranges.append((record.first, record.second))

    def _close_tallies(self, tree: int) -> list[Event]:
        self._ranges_held.pop(tree, None)
        by_pid = self._tallies.pop(tree, {})
        return [event for tallies in by_pid.values() for event in self._count(tallies)]

    def _count(self, tallies: dict[bytes, _OpenTally]) -> list[Event]:
        events: list[Event] = []
        for key, tally in tallies.items():
            if tally.first.act is not Act.WRITE:
                self._probes.drop_tally(key)
            elif summed := self._probes.take_tally(key):
                ranges = (*tally.ranges, (summed.start, summed.end)) if summed.ranges else ()
                clipped = summed.ranges > min(len(ranges), MAX_RANGES)
                events.append(Counted(tally.first, summed.total, ranges, clipped))
        return events

"""What a new folder or link already leads to when it gets its marks, and how that came there."""

import os
from typing import NamedTuple

from tracer.witnesses.events import Act
from tracer.witnesses.index import Index, Node
from tracer.witnesses.marker import Marker

Seen = tuple[int, frozenset[Act], bytes, Node]  # a pid, its acts, and the file

_FOUND, _MOVE_IN = frozenset({Act.FOUND}), frozenset({Act.MOVE_IN})
UNSEEN = frozenset({Act.UNSEEN})


class Arrival(NamedTuple):
    pid: int
    moved: bool
    after: int  # by the clock that stamps files, it came no earlier than this
    position: int  # among the notices of its drain


def mark_arrival(index: Index, marker: Marker, node: Node, arrival: Arrival) -> list[Seen]:
    path = node.paths[-1]
    was_link = path in index.link_targets
    node.stamp = node.stamp or index.stamp_now(path)
    found = list(marker.scan(path))
    if path in index.link_targets and not was_link:
        # Anyone may have written through the link before its target had a mark.
        return [
            (0, UNSEEN, each, entry)
            for each, entry in found
            if not _predates(index, each, arrival.after)
        ]
    if node.children is None:
        return []
    seen = [(arrival.pid, _FOUND, each, entry) for each, entry in found]
    if arrival.moved and node.stamp:
        # The folder's ctime alone is no bound: an outsider's first file in it moves that too.
        brought = _brought(index, path, found, min(arrival.after, node.stamp.ctime))
        seen += [(arrival.pid, _MOVE_IN, each, entry) for each, entry in brought]
    return seen


def _brought(
    index: Index, top: bytes, found: list[tuple[bytes, Node]], moment: int
) -> list[tuple[bytes, Node]]:
    """Making, linking or moving an entry sets its ctime, so an older one came with its folder."""
    older = {top}
    for path, _ in found:
        is_candidate = os.path.dirname(path) in older and path not in index.link_targets
        if is_candidate and _predates(index, path, moment):
            older.add(path)
    return [(path, node) for path, node in found if path in older]


def _predates(index: Index, path: bytes, moment: int) -> bool:
    stamp = index.stamp_now(path)
    return stamp is not None and stamp.ctime < moment

"""The process records of a run that has done nothing else, kept without being decoded.

Most tests change no watched file, and then no verdict depends on their processes. To decode and
record those is the largest single cost of such a run.
"""

import struct
from collections.abc import Iterable

from bpf.records import RecordType

_HEAD = struct.Struct("III")
_EXEC, _PROCESS_TYPES = RecordType.EXEC, {RecordType.FORK, RecordType.EXEC, RecordType.EXIT}
_MOST_RECORDS = 5000


class HeldProcesses:
    """Holds back one run's forks, execs and exits from its start, until anything else happens.

    So the held records are always the latest ones, and to release them keeps the ring's order.
    """

    def __init__(self) -> None:
        self._tree: int | None = None
        self._supervisor = 0
        self._records: list[bytes] = []
        self._last: dict[int, bytes] = {}  # by pid: its latest fork or exit

    def begin(self, tree: int, supervisor: int) -> None:
        if not self._records:
            self._tree, self._supervisor = tree, supervisor

    def sift(self, records: list[bytes]) -> list[bytes]:
        """Take in new records, and return those that must be decoded now."""
        if self._tree is None:
            return records
        controls = []
        for place, raw in enumerate(records):
            kind, tree, pid = _HEAD.unpack_from(raw)
            if tree == self._tree and kind in _PROCESS_TYPES:
                self._records.append(raw)
                if kind != _EXEC:
                    self._last[pid] = raw
            elif pid == self._supervisor:
                controls.append(raw)
            else:
                return controls + self.release() + records[place:]
        return controls + (self.release() if len(self._records) > _MOST_RECORDS else [])

    def release(self, pids: Iterable[int] | None = None) -> list[bytes]:
        """Stop holding, and return the records. With `pids`, only if one of those is held."""
        if pids is not None and self._last.keys().isdisjoint(pids):
            return []
        records, self._records, self._last, self._tree = self._records, [], {}, None
        return records

    def end(self, tree: int) -> dict[int, bytes]:
        """Drop what is held of a run that has ended. Returns each pid's latest fork or exit."""
        if tree != self._tree:
            return {}
        last = self._last
        self.release()
        return last

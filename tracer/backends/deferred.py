"""Puts off decoding a run's forks, execs and exits until something needs them.

Most tests change no watched file, and then no verdict depends on their processes. To decode and
record those is the largest single cost of such a run.
"""

import struct
from collections.abc import Iterable

from bpf.records import RecordType
from tracer import limits

_HEAD = struct.Struct("III")
_EXEC, _PROCESS_TYPES = RecordType.EXEC, {RecordType.FORK, RecordType.EXEC, RecordType.EXIT}
_SHARE_OF_LIMIT = 0.05  # of a run's processes, which only the recorder counts


class DeferredRecords:
    """One run's process records, from its start until any other record comes.

    Only the supervisor's records, such as its controls, go past them.
    """

    def __init__(self) -> None:
        self._tree: int | None = None
        self._supervisor = 0
        self._records: list[bytes] = []
        self._last: dict[int, bytes] = {}  # by pid: its latest fork or exit

    def begin(self, tree: int, supervisor: int) -> None:
        self._tree, self._supervisor = tree, supervisor

    def sift(self, records: list[bytes]) -> list[bytes]:
        """Take in new records, and return those that must be decoded now."""
        if self._tree is None:
            return records
        passed = []
        for place, raw in enumerate(records):
            kind, tree, pid = _HEAD.unpack_from(raw)
            if tree == self._tree and kind in _PROCESS_TYPES:
                self._records.append(raw)
                if kind != _EXEC:
                    self._last[pid] = raw
            elif pid == self._supervisor:
                passed.append(raw)
            else:
                return passed + self.release() + records[place:]
        is_full = len(self._records) > limits.PROCESSES * _SHARE_OF_LIMIT
        return passed + (self.release() if is_full else [])

    def release(self, pids: Iterable[int] | None = None) -> list[bytes]:
        """Stop deferring, and return the records. With `pids`, only if they tell of such a pid."""
        if pids is not None and self._last.keys().isdisjoint(pids):
            return []
        records, self._records, self._last, self._tree = self._records, [], {}, None
        return records

    def end(self, tree: int) -> dict[int, bytes]:
        """Drop the records of a run that has ended. Returns each pid's latest fork or exit."""
        if tree != self._tree:
            return {}
        last = self._last
        self.release()
        return last

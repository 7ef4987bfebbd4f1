"""The eBPF backend for an observer: its trees begin where the probes see a likely dry run start.

The probes can only look for a word in argv, so they start a tree for `grep -- --test` too, and a
new one for each wrapper on the way to a tool. The outermost tree that is accepted takes in all that
start inside it. The others are dropped.
"""

import ctypes
import os
import struct
import time
from collections.abc import Callable, Set
from dataclasses import replace
from typing import NamedTuple

from bpf.records import WORD_BYTES, RecordType, StartRecord, TreeStatus
from tracer.backends.ebpf import CONSTANTS, Ebpf, Hook, TreeState, file_id
from tracer.backends.execs import EXEC_HOOKS, Execs
from tracer.events import Event, FileId, Forked, Lost, Settlement
from tracer.runner.protocol import SUPERVISOR_NAME
from tracer.system import processes

OBSERVER_TREE = 1  # holds the observer itself, for its controls
_REOPEN_HOOK = Hook("kmalloc", "on_allocate")
_TREE = struct.Struct("4xI")
_NAME_HALVES = struct.unpack("QQ", SUPERVISOR_NAME.ljust(16, b"\0"))
OBSERVER_CONSTANTS = {
    **CONSTANTS,
    **{f"SUPERVISOR_NAME_{half}": text for half, text in enumerate(_NAME_HALVES)},
    "OBSERVER_TREE": OBSERVER_TREE,
}


class TreeStart(NamedTuple):
    """A process executed something that may be a dry run."""

    tree: int
    pid: int
    at: int
    program: bytes  # absolute
    argv: tuple[bytes, ...]
    cwd: bytes
    callers: list[tuple[int, bytes]]  # the pid and name of each ancestor, its parent first
    outputs: frozenset[FileId]  # the regular files behind its stdout and stderr
    is_supervised: bool  # meshtrace started it


class ObservingEbpf(Ebpf):
    """A tracker whose trees are started by the probes, at an exec, and not by a supervisor."""

    def __init__(self, accept: Callable[[TreeStart], bool]) -> None:
        super().__init__(OBSERVER_CONSTANTS, (*EXEC_HOOKS, _REOPEN_HOOK))
        self.execs = Execs(self._probes)
        self._accept = accept
        self._words: Set[bytes] = set()
        self._outermost: dict[int, int] = {}
        self._inner: dict[int, list[int]] = {}  # of each accepted tree
        self._skips_then = self._skips_now = self._skips()  # before the last two drains
        self.add_tree(OBSERVER_TREE, os.getpid())

    def wake_on(self) -> list[int]:
        return [self._probes.wakeup]

    def set_words(self, words: Set[bytes]) -> None:
        words = {word[: WORD_BYTES - 1] for word in words}
        for word in words ^ self._words:
            self._probes.set_word(word, starts_trees=word in words)
        self._words = words

    def drain(self) -> list[Event]:
        self._skips_then, self._skips_now = self._skips_now, self._follow_skips()
        events = super().drain()
        if missed := self._probes.take_status(OBSERVER_TREE).lost_in_ring:
            events.append(Lost("ring", missed))
        return events

    def settle(self, tree: int) -> Settlement:
        """What is known of a tree so far. Its members are still followed, until `release`."""
        state, status = self._trees[tree], TreeStatus()
        self._trees[tree] = replace(
            self._new_state(time.monotonic_ns(), state.streams), members=state.members
        )
        for each in map(self._probes.take_status, (tree, *self._inner[tree])):
            status.lost_in_ring += each.lost_in_ring
            status.lost_in_maps += each.lost_in_maps
            status.unseen[:] = list(map(max, status.unseen, each.unseen))
            status.skipped[:] = list(map(max, status.skipped, each.skipped))

        def is_outsider(pid: int) -> bool:
            # With no supervisor to adopt it, an orphan's parent says nothing of its tree.
            return processes.age_of(pid) * 1e9 > time.monotonic_ns() - state.began

        return self._settlement(tree, state, status, is_outsider)

    def release(self, tree: int) -> None:
        """Stop following a tree that has been settled."""
        for each in (tree, *self._inner.pop(tree)):
            self._probes.forget_tree(each)
            del self._outermost[each]
        for key in self._trees.pop(tree).members:
            self._probes.drop_member(key)

    def _new_state(self, began: int, streams: frozenset[int]) -> TreeState:
        return TreeState(0, began, self._skips_then, self._followed, streams=streams)

    def _on_record(self, raw: bytes) -> list[Event]:
        if raw[0] == RecordType.START:
            return self._on_start(StartRecord.from_buffer_copy(raw), raw)
        (tree,) = _TREE.unpack_from(raw)
        if (outermost := self._outermost.get(tree, tree)) != tree:
            raw = raw[:4] + _TREE.pack(outermost)[4:] + raw[_TREE.size :]
        return super()._on_record(raw)

    def _on_start(self, record: StartRecord, raw: bytes) -> list[Event]:
        tree = record.tree
        if outermost := self._outermost.get(record.outer):
            self._inner[outermost].append(tree)
            self._outermost[tree] = outermost
            self._probes.accept_tree(tree)
            return []
        text = raw[ctypes.sizeof(StartRecord) :]
        name, *folders = processes.words_in(text[: record.argv_at])
        cwd = b"/" + b"/".join(reversed(folders))
        streams = zip(record.streams, record.stream_files, strict=True)
        start = TreeStart(
            tree,
            record.pid,
            record.at,
            os.path.join(cwd, name),
            processes.words_in(text[record.argv_at :]),
            cwd,
            [(caller.pid, caller.comm) for caller in record.callers],
            frozenset(file_id(file) for stream, file in streams if stream),
            bool(record.is_supervised),
        )
        if not self._accept(start):
            self._probes.forget_tree(tree)
            return []
        self._probes.accept_tree(tree)
        self._outermost[tree], self._inner[tree] = tree, []
        self._trees[tree] = self._new_state(record.at, frozenset(record.streams) - {0})
        self._trees[tree].members.add(record.key)
        return [Forked(tree, record.pid, record.callers[0].pid, record.at)]

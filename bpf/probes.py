"""Load and attach the probes, and read their maps."""

import ctypes
import os
import struct
import threading
import time
from contextlib import ExitStack
from typing import Any

from bpf import Unavailable, libbpf, records
from bpf.compiler import compiled
from bpf.records import PidSlot, Tally, TreeStatus

_KEY = struct.Struct("I")
_RECORDS_PER_DRAIN = 300_000


class Probes:
    """The compiled probes. A tree is a process and everything forked from it."""

    def __init__(self, constants: dict[str, int]) -> None:
        """`constants` are the caller's own names for the C source: OP_, SEES_ and MARK_."""
        self._received: list[bytes] = []
        self._programs: dict[str, int] = {}
        self._lock, self._drained_at = threading.Lock(), 0.0
        with ExitStack() as self._undo:
            self._compiled, self._maps = compiled(constants), dict[str, int]()
            for name, shape in self._compiled.maps.items():
                self._maps[name] = libbpf.create_map(shape)
                self._undo.callback(os.close, self._maps[name])
            libbpf.run_here(self._program("learn_namespace"), 0)
            # These are first used during a run, when it is too late to fall back.
            for name in ("find_origin", "learn_addresses", "on_switch"):
                self._program(name)
            self._callback = libbpf.RING_CALLBACK(self._receive)
            self._ring = libbpf.library().ring_buffer__new(
                self._maps["ring"], self._callback, None, None
            )
            if not self._ring:
                raise Unavailable("the ring cannot be mapped", "free some memory")
            self._undo.callback(libbpf.library().ring_buffer__free, self._ring)
            if effects := self._maps.get("effects"):
                libbpf.checked(
                    libbpf.library().ring_buffer__add(self._ring, effects, self._callback, None)
                )
            self._undo = self._undo.pop_all()

    def close(self) -> None:
        self._undo.close()

    def load_all(self) -> int:
        """Put every program through the verifier, and return their number."""
        return len([self._program(name) for name in self._compiled.programs])

    def attach(self, tracepoint: str, program: str) -> bool:
        """Attach a program. False if this kernel has no such tracepoint."""
        link = libbpf.library().bpf_raw_tracepoint_open(tracepoint.encode(), self._program(program))
        if link >= 0:
            self._undo.callback(os.close, link)
        return bool(link >= 0)

    def skipped(self, program: str) -> int:
        """How often the kernel has skipped a program, for any process on the machine."""
        return libbpf.skipped_runs(self._programs[program])

    def follow_skips(self, programs: list[str]) -> None:
        """Have on_switch say, in each tree's status, which of these were skipped for a member."""
        learn, on_switch = self._program("learn_addresses"), self._program("on_switch")
        for slot, name in enumerate(programs):
            libbpf.run_here(learn, slot, self._programs[name], on_switch, self._maps["cpu_states"])

    def add_tree(self, tree: int, supervisor: int) -> None:
        """Add a tree, which the supervisor joins when it next sets its own name."""
        libbpf.update(self._maps["trees"], _KEY.pack(tree), bytes(TreeStatus()))
        libbpf.update(self._maps["supervisors"], _KEY.pack(supervisor), _KEY.pack(tree))

    def drop_tree(self, tree: int, supervisor: int) -> None:
        libbpf.delete(self._maps["supervisors"], _KEY.pack(supervisor))
        libbpf.delete(self._maps["trees"], _KEY.pack(tree))

    @property
    def wakeup(self) -> int:
        """A descriptor that wakes its reader when a tree starts."""
        return int(self._maps["ring"])

    def set_word(self, word: bytes, starts_trees: bool) -> None:
        key = word.ljust(records.WORD_BYTES, b"\0")
        if starts_trees:
            libbpf.update(self._maps["words"], key, _KEY.pack(1))
        else:
            libbpf.delete(self._maps["words"], key)

    def accept_tree(self, tree: int) -> None:
        """Start no more trees inside this one."""
        libbpf.update(self._maps["accepted"], _KEY.pack(tree), _KEY.pack(1))

    def forget_tree(self, tree: int) -> None:
        """Drop a tree that the probes started."""
        for name in ("trees", "accepted"):
            libbpf.delete(self._maps[name], _KEY.pack(tree))

    def drop_member(self, key: int) -> None:
        libbpf.delete(self._maps["members"], _KEY.pack(key))

    def take_status(self, tree: int) -> TreeStatus:
        """Read and reset a tree's counts of what went unrecorded."""
        status = libbpf.lookup(self._maps["trees"], _KEY.pack(tree), TreeStatus) or TreeStatus()
        if any(bytes(status)):
            libbpf.update(self._maps["trees"], _KEY.pack(tree), bytes(TreeStatus()))
        return status

    def take_tally(self, key: bytes) -> Tally | None:
        return libbpf.take(self._maps["tallies"], key, Tally)

    def drop_tally(self, key: bytes) -> None:
        libbpf.delete(self._maps["tallies"], key)

    def last_seen(self, pid: int) -> PidSlot | None:
        """The latest fork or exit of that pid, if its slot still holds it."""
        slot = libbpf.lookup(self._maps["pids"], _KEY.pack(pid % records.PID_SLOTS), PidSlot)
        return slot if slot and slot.pid == pid else None

    def origin_of(self, descriptor: int) -> tuple[int, int]:
        """The members that created an open file in its present folder, and moved it; or 0."""
        program = self._program("find_origin")
        return libbpf.run_here(program, descriptor, 0), libbpf.run_here(program, descriptor, 1)

    def look_up(self, table: str, key: bytes, layout: type[libbpf.Value]) -> libbpf.Value | None:
        return libbpf.lookup(self._maps[table], key, layout)

    def run(self, program: str, *arguments: int) -> int:
        """Run a program once, in this process."""
        return libbpf.run_here(self._program(program), *arguments)

    def lost_effects(self) -> int:
        lost = libbpf.lookup(self._maps["lost_effects"], _KEY.pack(0), ctypes.c_uint64)
        return lost.value if lost else 0

    def drain(self) -> list[bytes]:
        with self._lock:
            libbpf.library().ring_buffer__consume(self._ring)
            received, self._received, self._drained_at = self._received, [], time.monotonic()
        return received

    def read_if_overdue(self, seconds: float) -> None:
        """Empty the ring from another thread, if the last drain is that long ago."""
        with self._lock:
            is_overdue = time.monotonic() - self._drained_at > seconds
            if is_overdue and len(self._received) < _RECORDS_PER_DRAIN:
                libbpf.library().ring_buffer__consume(self._ring)

    def _receive(self, _context: int, record: Any, size: int) -> int:
        self._received.append(record[:size])
        # A tree that fills the ring as fast as we empty it must not hold us here.
        return -1 if len(self._received) >= _RECORDS_PER_DRAIN else 0

    def _program(self, name: str) -> int:
        if name not in self._programs:
            code = self._compiled.programs[name].linked(self._maps)
            self._programs[name] = libbpf.load(name, code, self._compiled.compiler)
            self._undo.callback(os.close, self._programs[name])
        return self._programs[name]

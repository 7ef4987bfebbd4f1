"""Load and attach the probes, and talk to their maps."""

import ctypes
import os
import struct
from contextlib import ExitStack
from typing import NamedTuple

from bpf import libbpf
from bpf.compiler import compile_probes, load_bcc
from bpf.errors import Unavailable
from bpf.records import HEAD, TALLY, Record, Tally

_NUMBER = struct.Struct("I")
_LOSSES = struct.Struct("QQ")
_MAPS = ("trees", "supervisors", "tallies", "ring")


class Hook(NamedTuple):
    tracepoint: str
    program: str
    without: str | None = None  # what is lost where it is missing; None if it is required


HOOKS = (
    Hook("task_rename", "on_rename"),
    Hook("task_newtask", "on_fork"),
    Hook("sched_process_exec", "on_exec"),
    Hook("sched_process_exit", "on_exit"),
    Hook("sys_exit", "on_call_end"),
    Hook("ext4_mark_inode_dirty", "on_inode_dirty", "proof of a touch or move on ext4"),
    Hook("block_dirty_buffer", "on_buffer_dirty", "proof of a store through mmap"),
    Hook("io_uring_complete", "on_uring_done", "byte counts for io_uring"),
)


class Probes:
    """The armed probes. A tree is a supervisor and everything forked from it."""

    def __init__(self) -> None:
        self.missing: list[Hook] = []
        self._received: list[bytes] = []
        self._programs: list[int] = []
        with ExitStack() as undo:
            self._module = compile_probes()
            undo.callback(self._module.cleanup)
            self._maps = {name: self._map_fd(name) for name in _MAPS}
            self._anchor = self._load("set_anchor", undo)
            self._maker = self._load("find_maker", undo)
            for hook in HOOKS:
                self._attach(hook, undo)
            self._callback = libbpf.RING_CALLBACK(self._receive)
            self._ring = libbpf.library().ring_buffer__new(
                self._maps["ring"], self._callback, None, None
            )
            if not self._ring:
                raise Unavailable("the ring cannot be mapped", "free some memory")
            undo.callback(libbpf.library().ring_buffer__free, self._ring)
            self._undo = undo.pop_all()

    def close(self) -> None:
        self._undo.close()

    def set_anchor(self, folder_fd: int, anchor: int) -> None:
        """Report files below this folder under that number; 0 stops it. Keep the folder open."""
        if libbpf.run_here(self._anchor, folder_fd, anchor):
            raise OSError("the table of anchors is full")

    def maker_of(self, file_fd: int) -> int:
        """The pid of the member that lately created this file in its present folder, or 0."""
        return libbpf.run_here(self._maker, file_fd)

    def add_tree(self, tree: int, supervisor_pid: int) -> None:
        """The supervisor joins when it next sets its own name."""
        libbpf.update(self._maps["trees"], _NUMBER.pack(tree), bytes(_LOSSES.size))
        libbpf.update(self._maps["supervisors"], _NUMBER.pack(supervisor_pid), _NUMBER.pack(tree))

    def drop_tree(self, tree: int, supervisor_pid: int) -> None:
        libbpf.delete(self._maps["supervisors"], _NUMBER.pack(supervisor_pid))
        libbpf.delete(self._maps["trees"], _NUMBER.pack(tree))

    def losses(self, tree: int) -> dict[str, int]:
        """Running totals of what could not be recorded, by stage."""
        raw = libbpf.lookup(self._maps["trees"], _NUMBER.pack(tree), _LOSSES.size)
        ring, maps = _LOSSES.unpack(raw or bytes(_LOSSES.size))
        return {"ring": ring, "maps": maps, "hooks": sum(map(libbpf.skipped_runs, self._programs))}

    def take_tally(self, key: bytes) -> Tally | None:
        raw = libbpf.lookup(self._maps["tallies"], key, TALLY.size)
        self.drop_tally(key)
        return Tally(*TALLY.unpack(raw)) if raw else None

    def drop_tally(self, key: bytes) -> None:
        libbpf.delete(self._maps["tallies"], key)

    def drain(self) -> list[Record]:
        libbpf.library().ring_buffer__consume(self._ring)
        received, self._received = self._received, []
        return [Record._make((*HEAD.unpack_from(raw), raw)) for raw in received]

    def _receive(self, _context: int, address: int, size: int) -> int:
        self._received.append(ctypes.string_at(address, size))
        # A tree that fills the ring as fast as we empty it must not hold us here.
        return -1 if len(self._received) >= 300_000 else 0

    def _map_fd(self, name: str) -> int:
        return int(load_bcc().lib.bpf_table_fd(self._module.module, name.encode()))

    def _load(self, name: str, undo: ExitStack) -> int:
        try:
            program = libbpf.load(name, self._module.dump_func(name))
        except OSError as error:
            raise Unavailable(
                f"Linux {os.uname().release} refused the probe {name} ({error.strerror})",
                "boot another kernel, and report this line",
            ) from None
        undo.callback(os.close, program)
        return program

    def _attach(self, hook: Hook, undo: ExitStack) -> None:
        program = self._load(hook.program, undo)
        link = libbpf.library().bpf_raw_tracepoint_open(hook.tracepoint.encode(), program)
        if link >= 0:
            undo.callback(os.close, link)
            self._programs.append(program)
        elif hook.without:
            self.missing.append(hook)
        else:
            raise Unavailable(
                f"the tracepoint {hook.tracepoint} cannot be attached ({os.strerror(-link)})",
                "boot a distribution kernel",
            )

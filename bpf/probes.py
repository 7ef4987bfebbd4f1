"""Compile, load and attach the probes, and read their maps."""

import ctypes
import importlib.machinery
import importlib.util
import os
import struct
import sys
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from bpf import Unavailable, libbpf, records
from bpf.kernel import kernel_constants
from bpf.records import PidSlot, Tally, TreeStatus

_HERE = Path(__file__).parent
_DISTRIBUTION_MODULES = "/usr/lib/python3/dist-packages"
# For a quicker start: nothing reads debug information, and bcc optimises the code itself.
_FLAGS = ("-w", "-g0", "-Xclang", "-disable-llvm-passes")
_SOURCES = ("probes.bpf.c", "relays.bpf.c")
_EFFECT_SOURCE = "effects.bpf.c"  # compiled in with TRACE_INODE
_EFFECT_MAPS = ("effects", "lost_effects")
_MAPS = ("members", "trees", "supervisors", "pids", "tallies", "cpu_states", "ring")
_OBSERVER_MAPS = ("words", "accepted")  # compiled in with OBSERVER_TREE
_KEY = struct.Struct("I")
_RECORDS_PER_DRAIN = 300_000


@cache
def load_bcc() -> ModuleType:
    """Import bcc by path, since a virtual environment hides the distribution's modules."""
    spec = importlib.machinery.PathFinder.find_spec("bcc", [_DISTRIBUTION_MODULES])
    if spec is None or spec.loader is None:
        raise Unavailable("bcc is not installed", libbpf.INSTALL_BCC)
    module = sys.modules["bcc"] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except (ImportError, OSError) as error:
        raise Unavailable(f"bcc does not load: {error}", libbpf.INSTALL_BCC) from None
    return module


def _compile(constants: dict[str, int]) -> Any:
    source = records.header(kernel_constants() | constants)
    names = (*_SOURCES, _EFFECT_SOURCE) if "TRACE_INODE" in constants else _SOURCES
    source += "".join(f"#line 1\n{(_HERE / name).read_text()}" for name in names)
    bcc = load_bcc()
    # putenv leaves os.environ alone, so that traced commands do not inherit this.
    os.putenv("BCC_KERNEL_SOURCE", str(_HERE / "shim"))
    try:
        return bcc.BPF(text=source.encode(), cflags=list(_FLAGS))
    except Exception as error:  # bcc raises nothing narrower
        raise Unavailable(
            f"bcc could not build the probes or their maps ({error})", "run as the host's root"
        ) from None


class Probes:
    """The compiled probes. A tree is a process and everything forked from it."""

    def __init__(self, constants: dict[str, int]) -> None:
        """`constants` are the caller's own names for the C source: OP_, SEES_ and MARK_."""
        self._received: list[bytes] = []
        self._programs: dict[str, int] = {}
        with ExitStack() as self._undo:
            self._module = _compile(constants)
            self._undo.callback(self._module.cleanup)
            table_fd = load_bcc().lib.bpf_table_fd
            maps = _MAPS + _OBSERVER_MAPS + _EFFECT_MAPS
            self._maps = {name: table_fd(self._module.module, name.encode()) for name in maps}
            libbpf.run_here(self._program("learn_namespace"), 0)
            self._callback = libbpf.RING_CALLBACK(self._receive)
            self._ring = libbpf.library().ring_buffer__new(
                self._maps["ring"], self._callback, None, None
            )
            if not self._ring:
                raise Unavailable("the ring cannot be mapped", "free some memory")
            self._undo.callback(libbpf.library().ring_buffer__free, self._ring)
            if (effects := self._maps["effects"]) >= 0:
                libbpf.checked(
                    libbpf.library().ring_buffer__add(self._ring, effects, self._callback, None)
                )
            self._undo = self._undo.pop_all()

    def close(self) -> None:
        self._undo.close()

    def attach(self, tracepoint: str, program: str) -> bool:
        """False if this kernel has no such tracepoint."""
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
        """The supervisor joins the tree when it next sets its own name."""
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
        """What went unrecorded since the last call."""
        status = libbpf.lookup(self._maps["trees"], _KEY.pack(tree), TreeStatus) or TreeStatus()
        if any(bytes(status)):
            libbpf.update(self._maps["trees"], _KEY.pack(tree), bytes(TreeStatus()))
        return status

    def take_tally(self, key: bytes) -> Tally | None:
        tally = libbpf.lookup(self._maps["tallies"], key, Tally)
        self.drop_tally(key)
        return tally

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

    def lost_effects(self) -> int:
        lost = libbpf.lookup(self._maps["lost_effects"], _KEY.pack(0), ctypes.c_uint64)
        return lost.value if lost else 0

    def drain(self) -> list[bytes]:
        libbpf.library().ring_buffer__consume(self._ring)
        received, self._received = self._received, []
        return received

    def _receive(self, _context: int, address: int, size: int) -> int:
        self._received.append(ctypes.string_at(address, size))
        # A tree that fills the ring as fast as we empty it must not hold us here.
        return -1 if len(self._received) >= _RECORDS_PER_DRAIN else 0

    def _program(self, name: str) -> int:
        if name not in self._programs:
            self._programs[name] = libbpf.load(name, self._module.dump_func(name))
            self._undo.callback(os.close, self._programs[name])
        return self._programs[name]

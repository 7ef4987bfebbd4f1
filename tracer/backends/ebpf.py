"""The eBPF backend: which probes to attach, and their records as events."""

import ctypes
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from bpf import Unavailable
from bpf.probes import Probes
from bpf.records import (
    EXT4_MAGIC,
    MAX_RANGES,
    ContactRecord,
    ExecRecord,
    FileKey,
    FileRecord,
    ProcessRecord,
    RangeRecord,
    RecordType,
    TreeStatus,
    as_struct,
)
from tracer import limits
from tracer.backends.deferred import DeferredRecords
from tracer.events import (
    Action,
    Birth,
    BytesWritten,
    Contacted,
    Control,
    Event,
    Execed,
    Exited,
    FileId,
    Forked,
    Lost,
    Reused,
    Settlement,
    Sight,
    Traced,
)
from tracer.results import ProcessInfo
from tracer.system.paths import open_fd
from tracer.system.processes import argv_of, executable_of, is_descendant, stat_of, words_in
from tracer.watch import fanotify
from tracer.watch.background import Read
from tracer.watch.filesystems import Filesystem


class Hook(NamedTuple):
    """A program in bpf/ on a tracepoint."""

    tracepoint: str
    program: str
    gives: Sight = Sight.NONE  # what is lost if it is missing, or the kernel skips it
    is_required: bool = False


PROCESS_HOOKS = (
    Hook("task_newtask", "on_fork", is_required=True),  # on_switch expects this one first
    Hook("task_rename", "on_set_name", is_required=True),
    Hook("sched_process_exec", "on_exec", is_required=True),
    Hook("sched_process_exit", "on_exit", is_required=True),
)
EXT4_HOOKS = (
    Hook("ext4_da_write_end", "on_write_end", Sight.WRITES | Sight.NEW_FOLDERS),
    Hook("ext4_write_end", "on_write_end", Sight.WRITES | Sight.NEW_FOLDERS),
    Hook("ext4_journalled_write_end", "on_write_end", Sight.WRITES | Sight.NEW_FOLDERS),
    Hook("iomap_iter", "on_direct_io", Sight.WRITES),
    Hook("iomap_dio_complete", "on_direct_io_end"),
    Hook("block_dirty_buffer", "on_page_dirty", Sight.WRITES),
    Hook("ext4_allocate_inode", "on_new_inode", Sight.NEW_FOLDERS),
    Hook("ext4_mark_inode_dirty", "on_inode_dirty", Sight.ALL & ~Sight.INODES),
)
# These slow every system call on the machine, so they are attached only where they are needed.
SYSCALL_HOOKS = (
    Hook("sys_exit", "on_syscall_exit", Sight.ALL & ~Sight.INODES, is_required=True),
    Hook("io_uring_complete", "on_uring_done"),
)
# The kernel never skips the first. The others only add the receivers that were busy.
RELAY_HOOKS = (
    Hook("sched_waking", "on_wake", is_required=True),
    Hook("writeback_mark_inode_dirty", "on_fifo_dirty"),
    Hook("sk_data_ready", "on_data_ready"),
)
# Attached once the kernel has been seen to skip a program.
SKIP_HOOK = Hook("sched_switch", "on_switch")
_BYTE_COUNTERS = frozenset({"on_write_end", "on_direct_io_end", "on_syscall_exit", "on_uring_done"})

_PROCESS, _EXEC = as_struct(ProcessRecord), as_struct(ExecRecord)

OPS = (None, *Action)
CONSTANTS = {
    **{f"OP_{op.name}": number for number, op in enumerate(OPS) if op},
    **{f"SEES_{name}": int(bit) for name, bit in Sight.__members__.items()},
    "OBSERVER_TREE": 0,
    "MARK_FILE": fanotify.FILE_MARK,
    "MARK_FOLDER": fanotify.FOLDER_MARK,
    "MARK_WATCHED_FOLDER": fanotify.WATCHED_FOLDER_MARK,
}


@dataclass(slots=True)
class _OpenTally:
    """A sum that the kernel is still keeping."""

    first: Traced
    ranges: list[tuple[int, int]] = field(default_factory=list)


@dataclass
class TreeState:
    """What is known of a tree until its run is settled."""

    supervisor: int
    began: int = 0
    skips: dict[str, int] = field(default_factory=dict)  # of each program, when the run began
    followed: list[str] = field(default_factory=list)  # the programs that on_switch knew of then
    members: set[int] = field(default_factory=set)  # their keys in the kernel's map
    tallies: dict[int, dict[bytes, _OpenTally]] = field(default_factory=lambda: defaultdict(dict))
    ranges: int = 0
    has_written: bool = False
    streams: frozenset[int] = frozenset()  # see StartRecord


class Ebpf:
    """Follows each tree, and what its members do to files."""

    backend = name = "ebpf"
    sees_control_files = True
    reports_effects = False

    def __init__(self, constants: dict[str, int] = CONSTANTS, hooks: tuple[Hook, ...] = ()) -> None:
        self.attached: dict[Hook, bool] = {}
        self._trees: dict[int, TreeState] = {}
        self._skippable: dict[str, None] = {}  # the programs whose skips are counted, in order
        self._followed: list[str] = []
        self._filesystems: dict[int, Filesystem] = {}
        self._deferred = DeferredRecords()
        self._readers: dict[int, Callable[[bytes], list[Event]]] = {
            RecordType.FORK: self._on_fork,
            RecordType.EXEC: _on_exec,
            RecordType.EXIT: self._on_exit,
            RecordType.REUSE: _on_reuse,
            RecordType.FILE: self._on_file,
            RecordType.RANGE: self._on_range,
            RecordType.CONTACT: _on_contact,
        }
        with ExitStack() as undo:
            self._probes = Probes(constants)
            undo.callback(self.close)
            self.attach(PROCESS_HOOKS + RELAY_HOOKS + hooks)
            undo.pop_all()

    def close(self) -> None:
        self._probes.close()

    def wake_on(self) -> list[int]:
        return []

    def background_reads(self) -> list[Read]:
        # An observer sleeps on the ring, and would not wake for what a thread had taken.
        return [] if self.wake_on() else [self._probes.read_if_overdue]

    def prepare_filesystem(self, filesystem: Filesystem) -> Sight:
        if self._filesystems.get(filesystem.device) != filesystem:
            self.attach(_hooks_for(filesystem))
            self._filesystems[filesystem.device] = filesystem
        return Sight.ALL if filesystem.has_plain_handles else Sight.NONE

    def origins(self, file: FileId, path: bytes) -> list[Event]:
        """Which members made and moved a file that was found in a new folder."""
        with suppress(OSError), open_fd(path, os.O_PATH | os.O_NOFOLLOW) as descriptor:
            creator, mover = self._probes.origin_of(descriptor)
            if os.fstat(descriptor).st_ino == file.inode:
                found = ((creator, Action.MADE_HERE), (mover, Action.MOVED_ANYWHERE))
                traced = [Traced(0, pid, op, file) for pid, op in found if pid]
                return [*self.release_deferred(each.pid for each in traced), *traced]
        return []

    def birth_of(self, pid: int) -> Birth | None:
        last = self._probes.last_seen(pid)
        return Birth(last.parent, last.born) if last else None

    def add_tree(self, tree: int, supervisor: int) -> None:
        self._probes.add_tree(tree, supervisor)
        self._trees[tree] = TreeState(supervisor)

    def drop_tree(self, tree: int, supervisor: int) -> None:
        self._probes.drop_tree(tree, supervisor)
        self.settle(tree)
        del self._trees[tree]

    def begin(self, tree: int) -> None:
        skips = self._follow_skips()
        self._probes.take_status(tree)
        state = self._trees[tree]
        state.began, state.skips, state.followed = time.monotonic_ns(), skips, self._followed
        # Beside another run, each fork is needed: it may end that one's claim on a pid.
        if len(self._trees) == 1 and not self.reports_effects:
            self._deferred.begin(tree, state.supervisor)

    def skips(self) -> int:
        return sum(self._skips().values())

    def settle(self, tree: int) -> Settlement:
        undecoded = self._deferred.end(tree)
        # Those that have not exited must be entered in `members`, to be dropped below.
        self._decode(raw for raw in undecoded.values() if raw[0] == RecordType.FORK)
        state = self._trees[tree]
        self._trees[tree] = TreeState(state.supervisor)
        # Those that are left are spared daemons, or members whose exit was skipped.
        for key in state.members:
            self._probes.drop_member(key)

        def is_outsider(pid: int) -> bool:
            if stat_of(pid) and not is_descendant(pid, state.supervisor):
                return True
            last = self._probes.last_seen(pid)
            return bool(last and last.tree != tree and last.at >= state.began)

        settlement = self._settlement(tree, state, self._probes.take_status(tree), is_outsider)
        return replace(settlement, undecoded_pids=frozenset(undecoded))

    def _settlement(
        self, tree: int, state: TreeState, status: TreeStatus, is_outsider: Callable[[int], bool]
    ) -> Settlement:
        events = [event for tallies in state.tallies.values() for event in self._count(tallies)]
        losses = (("ring", status.lost_in_ring), ("maps", status.lost_in_maps))
        events += [Lost(stage, count, tree) for stage, count in losses if count]
        skipped = {name for name, now in self._skips().items() if now != state.skips.get(name, 0)}
        only_for_outsiders = {
            name for name, own in zip(state.followed, status.skipped, strict=False) if not own
        }
        # After a skipped fork, on_switch takes a member for an outsider until it is adopted.
        if "on_fork" in only_for_outsiders or "on_fork" not in skipped:
            skipped -= only_for_outsiders
        if "on_fork" in skipped:
            # Until it is adopted, that member's changes reach none of the probes on files.
            skipped |= {hook.program for hook in (*EXT4_HOOKS, *SYSCALL_HOOKS)}
        unseen = Sight.NONE
        for bits, was_unseen in enumerate(bytes(status.unseen)):
            if was_unseen:
                unseen |= bits
        sight = {
            device: self._sight(filesystem, skipped, unseen)
            for device, filesystem in self._filesystems.items()
        }
        notes = []
        if skipped & _BYTE_COUNTERS and state.has_written:
            notes.append("the kernel skipped a probe during the run, so byte counts may be too low")
        return Settlement(events, sight, notes, is_outsider if "on_fork" in skipped else None)

    def drain(self) -> list[Event]:
        return self._decode(self._deferred.sift(self._probes.drain()))

    def release_deferred(self, pids: Iterable[int] | None) -> list[Event]:
        return self._decode(self._deferred.release(pids))

    def attach(self, hooks: tuple[Hook, ...]) -> None:
        for hook in hooks:
            if hook not in self.attached:
                self.attached[hook] = self._probes.attach(hook.tracepoint, hook.program)
                if hook in (*PROCESS_HOOKS, *EXT4_HOOKS, *SYSCALL_HOOKS):
                    self._skippable[hook.program] = None
            if hook.is_required and not self.attached[hook]:
                raise Unavailable(
                    f"the tracepoint {hook.tracepoint} cannot be attached",
                    "boot a distribution kernel",
                )

    def _decode(self, records: Iterable[bytes]) -> list[Event]:
        return [event for raw in records for event in self._on_record(raw)]

    def _on_record(self, raw: bytes) -> list[Event]:
        return self._readers[raw[0]](raw)

    def _follow_skips(self) -> dict[str, int]:
        """The counts of skips. Once there are any, on_switch says whose they are."""
        skips = self._skips()
        if any(skips.values()) and self._followed != list(skips):
            self._probes.follow_skips(list(skips))
            self.attach((SKIP_HOOK,))
            self._followed = list(skips) if self.attached[SKIP_HOOK] else []
        return skips

    def _skips(self) -> dict[str, int]:
        return {program: self._probes.skipped(program) for program in self._skippable}

    def _sight(self, filesystem: Filesystem, skipped: set[str], unseen: Sight) -> Sight:
        hooks = _hooks_for(filesystem)
        sight = Sight.ALL if hooks is EXT4_HOOKS else Sight.ALL & ~Sight.INODES & ~unseen
        for hook in hooks:
            if not self.attached[hook] or hook.program in skipped:
                sight &= ~hook.gives
        return sight if filesystem.has_plain_handles else Sight.NONE

    def _on_fork(self, raw: bytes) -> list[Event]:
        _, tree, pid, parent, key, at, vacated, _ = _PROCESS.unpack(raw)
        if state := self._trees.get(tree):
            state.members.add(key)
        return [Forked(tree, pid, parent, at, vacated)]

    def _on_exit(self, raw: bytes) -> list[Event]:
        _, tree, pid, _, key, at, _, status = _PROCESS.unpack(raw)
        if state := self._trees.get(tree):
            state.members.discard(key)
            if pid in state.tallies:
                return [*self._count(state.tallies.pop(pid)), Exited(pid, at, status)]
        return [Exited(pid, at, status)]

    def _on_file(self, raw: bytes) -> list[Event]:
        record = FileRecord.from_buffer_copy(raw)
        tree, key, op = self._trees.get(record.tree), bytes(record.key), OPS[record.key.op]
        folder = file_id(record.folder) if record.folder.inode else None
        if tree is None or op is None or record.pid == tree.supervisor:
            self._probes.drop_tally(key)
            return [Control(self.name, record.pid, folder)] if tree and op is Action.WRITE else []
        file, names = (
            file_id(record.key.file),
            raw[ctypes.sizeof(FileRecord) :].split(b"\0")[-2::-1],
        )
        if op is Action.WRITE and record.key.name in tree.streams:
            op = Action.OUTPUT
        tree.has_written |= op is Action.WRITE
        if op is Action.NEW_INODE:
            names.append(b"#%d" % file.inode)
        sample = bytes(record.sample)[: record.sampled]
        traced = Traced(record.tree, record.pid, op, file, folder, b"/".join(names), sample)
        # With the kernel's table full, every write comes here; that loss is counted there.
        if record.pid and len(tree.tallies[record.pid]) < limits.FILE_USES:
            tree.tallies[record.pid].setdefault(key, _OpenTally(traced))
        return [traced]

    def _on_range(self, raw: bytes) -> list[Event]:
        record = RangeRecord.from_buffer_copy(raw)
        tree = self._trees.get(record.tree)
        tally = tree and tree.tallies.get(record.pid, {}).get(bytes(record.key))
        if tree and tally and tree.ranges < limits.RANGES:
            tree.ranges += 1
            tally.ranges.append((record.start, record.end))
        return []

    def _count(self, tallies: dict[bytes, _OpenTally]) -> list[Event]:
        events: list[Event] = []
        for key, tally in tallies.items():
            if tally.first.op is not Action.WRITE:
                self._probes.drop_tally(key)
            elif summed := self._probes.take_tally(key):
                ranges = (*tally.ranges, (summed.start, summed.end)) if summed.ranges else ()
                clipped = summed.ranges > min(len(ranges), MAX_RANGES)
                events.append(BytesWritten(tally.first, summed.total, ranges, clipped))
        return events


def _on_exec(raw: bytes) -> list[Event]:
    _, tree, pid, _, at, comm = _EXEC.unpack_from(raw)
    return [Execed(tree, pid, comm.partition(b"\0")[0], words_in(raw[_EXEC.size :]) or None, at)]


def _on_reuse(raw: bytes) -> list[Event]:
    _, _, pid, _, _, at, _, _ = _PROCESS.unpack(raw)
    return [Reused(pid, at)]


def _on_contact(raw: bytes) -> list[Event]:
    record = ContactRecord.from_buffer_copy(raw)
    tree, pid, parent = record.tree, record.pid, record.pipeline_parent
    if not pid:
        return [Contacted(tree, record.at, record.channel, record.queue)]
    process = ProcessInfo(pid, record.comm, argv_of(pid) or ())
    pipeline = Birth(parent, record.pipeline_born) if parent else None
    return [Contacted(tree, record.at, record.channel, 0, process, executable_of(pid), pipeline)]


def _hooks_for(filesystem: Filesystem) -> tuple[Hook, ...]:
    return EXT4_HOOKS if filesystem.magic == EXT4_MAGIC else SYSCALL_HOOKS


def file_id(key: FileKey) -> FileId:
    """A file's id from the probes' key, which has the minor number in the low 20 bits."""
    return FileId(os.makedev(key.device >> 20, key.device & 0xFFFFF), key.inode, key.generation)

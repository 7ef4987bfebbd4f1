"""The observer's ledger entries: the rules, applied to each file's reports between two checkpoints.

A real run has no history and no verdict, and a dry run's verdict may be minutes away. So all real
runs are judged as if they were one tree, and so are all dry runs, and all unknown processes.
"""

import stat
import time
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from tracer.attribution.history import READING, FileActivity, FileHistory
from tracer.attribution.lineage import PidLifetime, Program
from tracer.attribution.policy import Policy
from tracer.attribution.recorder import enter_report
from tracer.attribution.rules import proofs
from tracer.events import Action, FanotifyEvent, FileId, FileState, Names
from tracer.ledger.entries import file_entries
from tracer.results import Actor, LedgerEntry
from tracer.system.processes import comm_of
from tracer.watch.index import Index

# A shell creates or empties a redirected file before the exec that shows it to be a dry run's.
_REDIRECT_NANOSECONDS = 300_000_000
_MOVES_MTIME = (Action.WRITE, Action.TOUCH, Action.CREATE)

_Reports = set[tuple[FanotifyEvent, Actor, bytes]]  # each with its dry run's tool, if any


@dataclass(slots=True)
class _Pending:
    """What has happened to one file since its last entries."""

    reports: _Reports = field(default_factory=set)
    is_traced: bool = False
    since: int = field(default_factory=time.monotonic_ns)
    file: FileHistory | None = None  # its states and names, from the first checkpoint on
    earlier: dict[bytes, FileState | None] = field(default_factory=dict)  # what had its names

    def must_wait(self, file: FileHistory, is_last: bool) -> bool:
        """Whether a report or an exec that is still to come may say who changed the file."""
        if not self.reports:
            return self.is_traced and file.before is not None and _has_new_mtime(file)
        has_grown = file.before and file.after and file.after.size > file.before.size
        if has_grown or is_last or time.monotonic_ns() - self.since > _REDIRECT_NANOSECONDS:
            return False
        return any(actor is Actor.REAL_RUN for _, actor, _ in self.reports)


class MtimeLog:
    """The reports that have not yet been turned into entries."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._files: dict[FileId, _Pending] = defaultdict(_Pending)
        self._redirects: list[tuple[FileId, Collection[int], bytes]] = []

    def add(self, report: FanotifyEvent, tool: bytes | None, is_certain: bool) -> None:
        """`tool` is None for a process outside every dry run."""
        pending = self._files[report.file]
        if report.ops <= READING:
            return
        if not is_certain:
            pending.reports.add((report, Actor.UNKNOWN, b""))
        else:
            pending.reports.add((report, Actor.DRY_RUN if tool else Actor.REAL_RUN, tool or b""))

    def add_trace(self, file: FileId) -> None:
        """The index now reads this file's new mtime, perhaps before the report that explains it."""
        self._files[file].is_traced = True

    def add_loss(self) -> None:
        """FanotifyBatch are missing, so anybody may have changed these files too."""
        for file in self._files:
            self.add(FanotifyEvent(0, frozenset({Action.WRITE}), file, ()), None, is_certain=False)

    def add_redirect(self, file: FileId, pids: Collection[int], tool: bytes) -> None:
        """What these processes have just done to the file was to set up a dry run's output."""
        self._redirects.append((file, pids, tool))

    def take(self, baseline: int, policy: Policy, is_last: bool = False) -> list[LedgerEntry]:
        """The entries since that baseline. The index must have been refreshed."""
        for id, pids, tool in self._redirects:
            reports = self._files.get(id, _Pending()).reports
            for report, actor, name in list(reports):
                if actor is Actor.REAL_RUN and report.pid in pids:
                    reports.remove((report, actor, name))
                    reports.add((report, Actor.DRY_RUN, tool))
        files, self._files, self._redirects = self._files, defaultdict(_Pending), []
        starts = {id: self._index.at_start(baseline, id) for id in files}
        earlier = {name: state for state, names in starts.values() for name in names}
        entries: list[LedgerEntry] = []
        for id, pending in files.items():
            after, names = _durable(*self._index.now(id), policy)
            if (file := pending.file) is None:
                file = pending.file = FileHistory(id, stat.S_IFREG)
                file.before, file.names_before = _durable(*starts[id], policy)
                pending.earlier = {name: earlier.get(name) for name in names}
            file.after, file.names_after = after, names
            if names and pending.must_wait(file, is_last):
                self._files[id] = pending
            elif names or file.names_before:
                for op, actor, program in _judge(file, pending.reports):
                    entries += file_entries(file, op, actor, program, pending.earlier)
        return entries


def _durable(
    state: FileState | None, names: Names, policy: Policy
) -> tuple[FileState | None, Names]:
    if not state or not stat.S_ISREG(state.mode):
        return state, ()
    return state, tuple(name for name in names if policy.is_durable(name, state.size))


def _has_new_mtime(file: FileHistory) -> bool:
    return bool(file.after and (not file.before or file.before.mtime != file.after.mtime))


def _judge(file: FileHistory, reports: _Reports) -> set[tuple[Action, Actor, bytes]]:
    """Who did what to the file."""
    actors = {actor for _, actor, _ in reports}
    histories = {actor: _history(file, reports, actor) for actor in actors}
    found = {
        (proof.op, actor, proof.activity.program.comm)
        for actor, history in histories.items()
        for proof in proofs(history)
    }
    is_explained = any(actor is Actor.REAL_RUN and op in _MOVES_MTIME for op, actor, _ in found)
    if is_explained or not _has_new_mtime(file):
        return found
    # fanotify reports a touch as it does chmod, and of a write through a mapping only the close.
    for report, actor, tool in reports:
        if Action.METADATA in report.ops:
            found.add((Action.TOUCH, Actor.UNKNOWN if actor is Actor.REAL_RUN else actor, tool))
        elif Action.OPEN_WRITABLE in report.ops and actor is not Actor.REAL_RUN:
            found.add((Action.WRITE, actor, tool))
    return found


def _history(states: FileHistory, reports: _Reports, actor: Actor) -> FileHistory:
    """The file's history with this actor as the tree, and a member for each of its programs."""
    file, members = replace(states, names={}, own={}, outside={}), {}
    for report, reporter, tool in reports:
        if reporter is not actor:
            file.outside.setdefault(report.pid, set()).update(report.ops)
            continue
        program = (comm_of(report.pid) or b"") if actor is Actor.REAL_RUN else tool
        if program not in members:
            members[program] = FileActivity(Program(report.pid, program, None, None))
            file.own[PidLifetime(None, 0)] = members[program]
        enter_report(file, members[program], report, in_copy=False)
    return file

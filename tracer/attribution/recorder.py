"""Enter each event in the history of its file: as its own run's, and as an outsider's in others."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from tracer import events as ev
from tracer import limits
from tracer.attribution.history import (
    ADDING,
    READING,
    REMOVING,
    FileActivity,
    FileHistory,
    RunHistory,
)
from tracer.attribution.lineage import UNKNOWN, Lineage, PidLifetime, Program
from tracer.events import Condition, FileId
from tracer.results import Op

_CLOSING = frozenset({Op.CLOSE_READ, Op.OPEN_WRITABLE})
_NAMING = ADDING | REMOVING
_CHANGING = frozenset({Op.WRITE, Op.METADATA})
_TRACED_PATHS = 8
_BYTES_PER_WORD = 40  # what Python needs for each word of argv, besides its text


class Outsider(NamedTuple):
    comm: bytes | None = None
    is_proxy: bool = False  # it writes on behalf of others: a kernel thread or a FUSE server


class Recorder:
    """The histories of the runs under way. Feed it forks before the reports of the same moment."""

    def __init__(self, look_up: Callable[[int], Outsider] = lambda _pid: Outsider()) -> None:
        self._look_up = look_up
        self._lineage = Lineage()
        self._runs: dict[int, RunHistory] = {}
        self._outsiders: dict[int, Outsider] = {}

    def open(self, tree: int, parent: int) -> RunHistory:
        self._outsiders.clear()
        self._runs[tree] = RunHistory(tree, parent)
        return self._runs[tree]

    def close(self, run: RunHistory) -> None:
        del self._runs[run.tree]
        self._lineage.forget(run.tree, run.pids)

    def living(self, run: RunHistory) -> set[int]:
        lifetimes = ((pid, self._lineage.lifetimes.get(pid)) for pid in run.pids)
        return {pid for pid, it in lifetimes if it and it.tree == run.tree and it.until is None}

    def feed(self, events: Iterable[ev.Event]) -> None:
        for event in events:
            match event:
                case ev.Forked():
                    self._on_fork(event)
                case ev.Execed():
                    self._on_exec(event)
                case ev.Exited():
                    if lifetime := self._lineage.lifetimes.get(event.pid):
                        lifetime.until = lifetime.until or event.at
                case ev.Reused():
                    self._on_reuse(event.pid, event.at)
                case ev.Traced():
                    self._on_traced(event)
                case ev.Counted():
                    self._on_count(event)
                case ev.Reports():
                    for report in event.reports:
                        self._on_report(report, event)
                case ev.Noted():
                    self._on_note(event)
                case ev.Lost():
                    for run in self._runs.values():
                        if event.tree in (None, run.tree):
                            run.lost[event.stage] += event.count
                case ev.Blind():
                    for run in self._runs.values():
                        run.blind += [event.why] if event.why not in run.blind else []

    def _on_fork(self, event: ev.Forked) -> None:
        run = self._runs.get(event.tree)
        if run and run.forks >= limits.PROCESSES:
            run.lost["limit"] += 1
            run = None
        if run is None:
            self._on_reuse(event.pid, event.at)
            return
        parent = self._lineage.lifetimes.get(event.parent)
        source = parent.program if parent and parent.tree == run.tree else None
        root = run.root.program if run.root else None
        # A first child that never got to exec was a failed try at starting the test.
        is_root = event.parent == run.parent and (root is None or root.inherited)
        source = None if is_root else source or root
        comm, argv = (source.comm, source.argv) if source else (UNKNOWN, None)
        program = Program(event.pid, comm, argv, source, inherited=True)
        lifetime = PidLifetime(run.tree, event.at, program)
        self._lineage.begin(event.pid, lifetime, event.vacated)
        run.pids.add(event.pid)
        run.forks += 1
        if is_root:
            run.root = lifetime

    def _on_exec(self, event: ev.Execed) -> None:
        run, lifetime = self._runs.get(event.tree), self._lineage.lifetimes.get(event.pid)
        if run and lifetime and lifetime.program and lifetime.tree == run.tree:
            run.argv_bytes += sum(len(word) + _BYTES_PER_WORD for word in event.argv or ())
            argv = event.argv if run.argv_bytes <= limits.ARGV_BYTES else None
            lifetime.program = lifetime.program.after_exec(event.comm, argv)

    def _on_reuse(self, pid: int, at: int) -> None:
        if pid in self._lineage.lifetimes:
            self._lineage.begin(pid, PidLifetime(None, at))

    def _on_traced(self, event: ev.Traced) -> None:
        lifetime = self._lineage.lifetimes.get(event.pid)
        run = self._runs.get(event.tree or (lifetime and lifetime.tree) or 0)
        if run is None or not (file := _file(run, event.file)):
            return
        if event.folder and len(file.traced_paths) < _TRACED_PATHS:
            file.traced_paths[event.folder, event.path] = None
        if not event.pid:
            file.outside.setdefault(0, set()).add(event.op)
            return
        if lifetime is None or lifetime.tree != run.tree:
            # Its fork was lost. With no known start, fanotify's reports must not be charged to it.
            root = run.root.program if run.root else None
            lifetime = PidLifetime(run.tree, 0, Program(event.pid, UNKNOWN, None, root), until=0)
            self._lineage.begin(event.pid, lifetime)
            run.pids.add(event.pid)
        if activity := _activity(run, file, lifetime):
            if event.op is Op.WRITE and event.op not in activity.traced and lifetime.program:
                # A shell opens the file, and the program that it then starts writes it.
                activity.program, activity.sample = lifetime.program, event.sample
            activity.traced.add(event.op)

    def _on_count(self, event: ev.Counted) -> None:
        first = event.first
        run, lifetime = self._runs.get(first.tree), self._lineage.lifetimes.get(first.pid)
        file = run.files.get(first.file) if run else None
        if file and lifetime and (activity := file.own.get(lifetime)):
            activity.size = (activity.size or 0) + event.size
            activity.ranges += event.ranges
            activity.clipped |= event.clipped

    def _on_report(self, report: ev.Reported, batch: ev.Reports) -> None:
        candidates, since, until = [], batch.since, batch.until
        if report.pid in self._lineage.lifetimes:
            candidates = self._lineage.candidates(report.pid, since, until, report.ops <= _CLOSING)
        for run in self._runs.values():
            if batch.tree not in (None, run.tree) or not (file := _file(run, report.file)):
                continue
            file.type = file.type or report.type
            own = candidates and [each for each in candidates if each.tree == run.tree]
            if not own:
                self._on_outsider(run, file, report)
            elif len(own) == len(candidates):
                if activity := _activity(run, file, own[0]):
                    _enter_report(file, activity, report, in_copy=batch.tree is not None)
            elif not report.ops <= READING:
                file.conditions.add(Condition.UNCERTAIN_PID)
                file.names.update(dict.fromkeys(report.names))

    def _on_outsider(self, run: RunHistory, file: FileHistory, report: ev.Reported) -> None:
        pid, writers = report.pid, file.outside
        # Past the limit, the rest are kept as one, with no pid.
        key = pid if pid in writers or len(writers) < limits.WRITERS_OF_A_FILE else 0
        writers.setdefault(key, set()).update(report.ops)
        for name in report.names:
            file.outside_names.setdefault(name, set()).update(report.ops)
        if report.ops <= READING:
            return
        if pid not in self._outsiders:
            if len(self._outsiders) > limits.PROCESSES:
                self._outsiders.clear()
            self._outsiders[pid] = self._look_up(pid)
        outsider = self._outsiders[pid]
        if len(run.outsider_names) < limits.LISTED_OTHERS:
            run.outsider_names.setdefault(pid, outsider.comm)
        if outsider.is_proxy:
            file.conditions.add(Condition.PROXY)
            file.names.update(dict.fromkeys(report.names))

    def _on_note(self, note: ev.Noted) -> None:
        for run in self._runs.values():
            if file := _file(run, note.file):
                file.type = file.type or note.type
                file.conditions.add(note.condition)
                file.names.update(dict.fromkeys(note.names))
                above = (_file(run, folder) for folder in note.folders)
                file.folders += tuple(filter(None, above))


def _file(run: RunHistory, file: FileId) -> FileHistory | None:
    if file not in run.files:
        if len(run.files) >= limits.CHANGED_FILES:
            run.lost["limit"] += 1
            return None
        run.files[file] = FileHistory(file)
    return run.files[file]


def _activity(run: RunHistory, file: FileHistory, lifetime: PidLifetime) -> FileActivity | None:
    if lifetime not in file.own and lifetime.program:
        if run.file_uses >= limits.FILE_USES:
            run.lost["limit"] += 1
            return None
        run.file_uses += 1
        file.own[lifetime] = FileActivity(lifetime.program)
    return file.own.get(lifetime)


def _enter_report(
    file: FileHistory, activity: FileActivity, report: ev.Reported, in_copy: bool
) -> None:
    activity.in_copy |= in_copy
    activity.on_real_file |= not in_copy and not report.ops <= READING
    file.names.update(dict.fromkeys(report.names))
    if file.named_pid is None and not report.ops <= READING:
        file.named_pid = report.named_pid
    activity.reported |= report.ops
    for op in report.ops & _NAMING:
        names = activity.added if op in ADDING else activity.removed
        names.update({name: op for name in report.names if name not in names})
    if not activity.names and report.ops & _CHANGING:
        activity.names = report.names
    if Op.OPEN_WRITABLE in report.ops:
        activity.names_at_close = report.names

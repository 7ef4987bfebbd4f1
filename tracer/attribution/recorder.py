"""Enter each event in the history of its file: as its own run's, and as an outsider's in others."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Set
from itertools import islice, takewhile
from operator import itemgetter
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
from tracer.attribution.lineage import TMUX, UNKNOWN, Lineage, PidLifetime, Program
from tracer.events import Action, Condition, FileId

_CLOSING = frozenset({Action.CLOSE_READ, Action.OPEN_WRITABLE})
_NAMING = ADDING | REMOVING
_CHANGING = frozenset({Action.WRITE, Action.METADATA})
_TRACED_PATHS, _LISTED_ENTRIES = 8, 50
# These put in doubt only a run that has acted on the file or on a folder above it.
_LOCAL_CONDITIONS = frozenset(
    {
        Condition.UNWATCHED,
        Condition.EMPTIED,
        Condition.HELD_BY_OUTSIDER,
        Condition.MAPPED_BY_OUTSIDER,
    }
)
_BYTES_PER_WORD = 40  # what Python needs for each word of argv, besides its text


class Outsider(NamedTuple):
    """A process outside the tree that changed a file."""

    comm: bytes | None = None
    is_proxy: bool = False  # it writes on behalf of others: a kernel thread or a FUSE server


class _ByOthers(NamedTuple):
    """A report, for the runs that its process is not known to be in."""

    report: ev.FanotifyEvent
    trees: frozenset[int | None]  # where its process may be; None is outside all of them
    is_proxy: bool


_Key = FileId | bytes | None  # a file or a name that an entry bears on; None for every run
_Entry = _ByOthers | ev.ConditionFound | ev.Lost | ev.Blind
_OUTSIDE = frozenset[int | None]({None})


class Recorder:
    """The histories of the runs under way. Feed it forks before the reports of the same moment.

    What concerns every run is kept once, in a journal, until each run has caught up with it.
    """

    def __init__(self, look_up: Callable[[int], Outsider] = lambda _pid: Outsider()) -> None:
        self._look_up = look_up
        self.position = 0  # of the journal's end
        self._journal: dict[_Entry, int] = {}  # in the order of each entry's latest position
        self._by_key: dict[_Key, dict[_Entry, int]] = defaultdict(dict)  # made when it is needed
        self._keyed_until = 0
        self._lost_until = 0  # the journal was full, and was emptied up to this position
        self._lineage = Lineage()
        self._runs: dict[int, RunHistory] = {}
        self._outsiders: dict[int, Outsider] = {}

    def open(self, tree: int, parent: int, position: int | None = None) -> RunHistory:
        """Begin a history now, or at an earlier position that the journal still holds."""
        if not self._runs:
            self._outsiders.clear()
        entered = self.position if position is None else position
        self._runs[tree] = RunHistory(tree, parent, entered=entered)
        return self._runs[tree]

    def renew(self, run: RunHistory, ended_before: int) -> RunHistory:
        """An empty history for the same tree, which keeps the processes that had not ended."""
        lifetimes = ((pid, self._lineage.lifetimes.get(pid)) for pid in run.pids)
        kept = {pid for pid, it in lifetimes if it and (it.until or ended_before) >= ended_before}
        self._lineage.forget(run.tree, run.pids - kept)
        renewed = self.open(run.tree, run.parent)
        renewed.root, renewed.pids = run.root, kept
        return renewed

    def close(self, run: RunHistory) -> None:
        del self._runs[run.tree]
        self._lineage.forget(run.tree, run.pids)

    def living(self, run: RunHistory) -> set[int]:
        lifetimes = ((pid, self._lineage.lifetimes.get(pid)) for pid in run.pids)
        return {pid for pid, it in lifetimes if it and it.tree == run.tree and it.until is None}

    def is_member(self, pid: int) -> bool:
        lifetime = self._lineage.lifetimes.get(pid)
        return bool(lifetime and lifetime.tree)

    def may_be_outsiders(self, pid: int) -> bool:
        """Whether a member's tmux server may have started it at another program's request."""
        lifetime = self._lineage.lifetimes.get(pid)
        return bool(lifetime and lifetime.program and lifetime.program.server)

    def trees_of(self, report: ev.FanotifyEvent, batch: ev.FanotifyBatch) -> frozenset[int | None]:
        """The trees that the report's process may be in. None is outside all of them."""
        return frozenset(each.tree for each in self._candidates(report, batch)) or _OUTSIDE

    def feed(self, events: Iterable[ev.Event]) -> None:
        """Record the events, and bring every history up to date."""
        self.record(events)
        for run in self._runs.values():
            self.catch_up(run)
        self._clear()

    def catch_up(self, run: RunHistory, is_selective: bool = False) -> None:
        """Enter in a history what the journal has gained.

        With `is_selective`, other programs' changes are entered only for the files that the history
        has, and a few of the latest to be listed. Their number then adds nothing to the cost.
        """
        if run.entered < self._lost_until:
            run.lost["limit"] += 1
        unread = self._selected(run) if is_selective else dict(_since(self._journal, run.entered))
        for entry, position in sorted(unread.items(), key=itemgetter(1)):
            match entry:
                case _ByOthers(report, trees, _):
                    self._on_others(run, report, trees, position)
                case ev.ConditionFound():
                    _on_note(run, entry)
                case ev.Lost():
                    run.lost[entry.stage] += entry.count
                case ev.Blind():
                    run.blind += [entry.why] if entry.why not in run.blind else []
        run.entered = self.position

    def trim(self, position: int) -> None:
        """Drop the entries that no history needs, nor one that begins at this position."""
        needed = min([position, *(run.entered for run in self._runs.values())])
        for entry, _ in [*takewhile(lambda item: item[1] <= needed, self._journal.items())]:
            del self._journal[entry]
            if self._by_key:
                self._unkey(entry)

    def record(self, events: Iterable[ev.Event]) -> None:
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
                case ev.BytesWritten():
                    self._on_count(event)
                case ev.Contacted():
                    self._on_contact(event)
                case ev.FanotifyBatch():
                    for report in event.reports:
                        self._on_report(report, event)
                case ev.Lost(tree=int(tree)):
                    if run := self._runs.get(tree):
                        run.lost[event.stage] += event.count
                case ev.ConditionFound() | ev.Lost() | ev.Blind():
                    self._append(event)

    def _selected(self, run: RunHistory) -> dict[_Entry, int]:
        for entry, position in reversed([*_since(self._journal, self._keyed_until)]):
            self._unkey(entry)
            for key in _keys_of(entry):
                self._by_key[key][entry] = position
        self._keyed_until = self.position
        latest = islice(_since(self._journal, run.entered), _LISTED_ENTRIES)
        unread: dict[_Entry, int] = {e: at for e, at in latest if isinstance(e, _ByOthers)}
        keys: set[_Key] = {None}
        for file in run.files.values():
            keys.update((file.id, *file.names) if file.is_relevant else ())
        searched = set[_Key]()
        while keys:
            searched.add(key := keys.pop())
            for entry, position in _since(self._by_key.get(key, {}), run.entered):
                unread[entry] = position
                if isinstance(entry, ev.ConditionFound):
                    keys |= {entry.file, *(entry.folders if key is None else ())} - searched
        return unread

    def _unkey(self, entry: _Entry) -> None:
        for key in _keys_of(entry):
            self._by_key[key].pop(entry, None)
            if not self._by_key[key]:
                del self._by_key[key]

    def _clear(self) -> None:
        self._journal.clear()
        self._by_key.clear()

    def _append(self, entry: _Entry) -> None:
        if len(self._journal) >= limits.JOURNAL:
            self._clear()
            self._lost_until = self.position
        self.position += 1
        self._journal.pop(entry, None)
        self._journal[entry] = self.position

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
        program = Program(event.pid, comm, argv, source, True, source.server if source else None)
        lifetime = PidLifetime(run.tree, event.at, program)
        self._lineage.begin(event.pid, lifetime, event.vacated)
        run.pids.add(event.pid)
        run.forks += 1
        if is_root:
            run.root = lifetime

    def _on_exec(self, event: ev.Execed) -> None:
        run, lifetime = self._runs.get(event.tree), self._lineage.lifetimes.get(event.pid)
        if run and lifetime and lifetime.program and lifetime.tree == run.tree:
            words = event.argv or ()
            run.argv_bytes += sum(map(len, words)) + _BYTES_PER_WORD * len(words)
            argv = event.argv if run.argv_bytes <= limits.ARGV_BYTES else None
            lifetime.program = lifetime.program.after_exec(event.comm, argv, run.tmux_words)
            if argv and lifetime.program.comm.startswith(TMUX) and not lifetime.program.server:
                run.tmux_words.update(argv)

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
            if event.op is Action.WRITE and event.op not in activity.traced and lifetime.program:
                # A shell opens the file, and the program that it then starts writes it.
                activity.program, activity.sample = lifetime.program, event.sample
            activity.traced.add(event.op)

    def _on_count(self, event: ev.BytesWritten) -> None:
        first = event.first
        run, lifetime = self._runs.get(first.tree), self._lineage.lifetimes.get(first.pid)
        file = run.files.get(first.file) if run else None
        if file and lifetime and (activity := file.own.get(lifetime)):
            activity.size = (activity.size or 0) + event.size
            activity.ranges += event.ranges
            activity.clipped |= event.clipped

    def _on_contact(self, event: ev.Contacted) -> None:
        run = self._runs.get(event.tree)
        if run and len(run.contacts) < limits.CONTACTS:
            run.contacts[event] = self.position
        elif run:
            run.lost["limit"] += 1

    def _candidates(self, report: ev.FanotifyEvent, batch: ev.FanotifyBatch) -> list[PidLifetime]:
        if report.pid not in self._lineage.lifetimes:
            return []
        is_closing = report.ops <= _CLOSING
        return self._lineage.candidates(report.pid, batch.since, batch.until, is_closing)

    def _on_report(self, report: ev.FanotifyEvent, batch: ev.FanotifyBatch) -> None:
        candidates = self._candidates(report, batch)
        trees = frozenset(each.tree for each in candidates) if candidates else _OUTSIDE
        run = self._runs.get(candidates[0].tree or 0) if len(trees) == 1 and candidates else None
        if run and batch.tree in (None, run.tree) and (file := _file(run, report.file)):
            file.type = file.type or report.type
            if activity := _activity(run, file, candidates[0]):
                enter_report(file, activity, report, in_copy=batch.tree is not None)
        if batch.tree is None:
            # Looked up now, while the process may still be there.
            is_writer = bool(self._runs) and not run and not report.ops <= READING
            is_proxy = is_writer and self._outsider(report.pid).is_proxy
            self._append(_ByOthers(report, trees, is_proxy))
        elif copied := self._runs.get(batch.tree):
            self._on_others(copied, report, trees, self.position)

    def _on_others(
        self, run: RunHistory, report: ev.FanotifyEvent, trees: Set[int | None], position: int
    ) -> None:
        if (len(trees) == 1 and run.tree in trees) or not (file := _file(run, report.file)):
            return
        file.type = file.type or report.type
        if run.tree not in trees:
            self._on_outsider(run, file, report, position)
        elif not report.ops <= READING:
            file.conditions.add(Condition.UNCERTAIN_PID)
            file.names.update(dict.fromkeys(report.names))

    def _outsider(self, pid: int) -> Outsider:
        if pid not in self._outsiders:
            if len(self._outsiders) > limits.PROCESSES:
                self._outsiders.clear()
            lifetime = self._lineage.lifetimes.get(pid)
            program = lifetime.program if lifetime else None
            self._outsiders[pid] = Outsider(program.comm) if program else self._look_up(pid)
        return self._outsiders[pid]

    def _on_outsider(
        self, run: RunHistory, file: FileHistory, report: ev.FanotifyEvent, position: int
    ) -> None:
        pid, writers = report.pid, file.outside
        # Past the limit, the rest are kept as one, with no pid.
        key = pid if pid in writers or len(writers) < limits.WRITERS_OF_A_FILE else 0
        writers.setdefault(key, set()).update(report.ops)
        for name in report.names:
            file.outside_names.setdefault(name, set()).update(report.ops)
        if report.ops <= READING:
            return
        file.last_outside_change[key] = position
        outsider = self._outsider(pid)
        if len(run.outsider_names) < limits.LISTED_OTHERS:
            run.outsider_names.setdefault(pid, outsider.comm)
        if outsider.is_proxy:
            file.conditions.add(Condition.PROXY)
            file.names.update(dict.fromkeys(report.names))


def _since(entries: dict[_Entry, int], position: int) -> Iterator[tuple[_Entry, int]]:
    """The latest first."""
    return takewhile(lambda item: item[1] > position, reversed(entries.items()))


def _keys_of(entry: _Entry) -> tuple[_Key, ...]:
    if isinstance(entry, _ByOthers) and len(entry.trees) == 1 and not entry.is_proxy:
        report = entry.report
        return (report.file, *report.names) if report.ops & _NAMING else (report.file,)
    if isinstance(entry, ev.ConditionFound) and entry.condition in _LOCAL_CONDITIONS:
        return (entry.file, *entry.folders)
    return (None,)


def _on_note(run: RunHistory, note: ev.ConditionFound) -> None:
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


def enter_report(
    file: FileHistory, activity: FileActivity, report: ev.FanotifyEvent, in_copy: bool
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
    if Action.OPEN_WRITABLE in report.ops:
        activity.names_at_close = report.names

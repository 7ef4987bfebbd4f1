"""Route each event to the run that caused it, and show it to the other runs as an outsider's."""

from collections.abc import Callable, Iterable

from tracer import limits
from tracer.attribution.lineage import UNKNOWN, Holder, Image, Lineage
from tracer.attribution.trace import Controls, Trace
from tracer.witnesses import events as ev
from tracer.witnesses.events import CONTROL_NAME, Act

_CONTROL = b"/" + CONTROL_NAME
_CLOSES = frozenset({Act.CLOSE_READ, Act.CLOSE_WRITE})
_READS = frozenset({Act.OPEN, Act.CLOSE_READ})


class Recorder:
    """Feed it lineage before the notices of the same moment. It does not care who starts runs."""

    def __init__(self, name_of: Callable[[int], bytes | None] = lambda _pid: None) -> None:
        self._name_of = name_of
        self._lineage = Lineage()
        self._traces: dict[int, Trace] = {}

    def open(self, tree: int, supervisor: int, expected: Controls) -> Trace:
        self._traces[tree] = Trace(tree, supervisor, expected)
        return self._traces[tree]

    def close(self, trace: Trace) -> None:
        del self._traces[trace.tree]
        self._lineage.forget(trace.tree, trace.pids)

    def living(self, trace: Trace) -> set[int]:
        holders = ((pid, self._lineage.holders.get(pid)) for pid in trace.pids)
        return {pid for pid, h in holders if h and h.tree == trace.tree and h.until is None}

    def feed(self, events: Iterable[ev.Event]) -> None:
        for event in events:
            match event:
                case ev.Forked():
                    self._on_fork(event)
                case ev.Execed():
                    self._on_exec(event)
                case ev.Exited():
                    if holder := self._lineage.holders.get(event.pid):
                        holder.until = holder.until or event.at
                case ev.Acted():
                    self._on_act(event)
                case ev.Counted():
                    self._on_count(event)
                case ev.Made():
                    self._on_made(event)
                case ev.Noticed():
                    for notice in event.notices:
                        self._on_notice(notice, event.since, event.until)
                case _:
                    self._on_rare(event)

    def _on_rare(self, event: ev.Reused | ev.Obscured | ev.Control | ev.Lost | ev.Blinded) -> None:
        if isinstance(event, ev.Reused):
            if event.pid in self._lineage.holders:
                self._lineage.begin(event.pid, Holder(None, event.at))
            return
        tree = None if isinstance(event, ev.Blinded) else event.tree
        for trace in (each for each in self._traces.values() if tree in (None, each.tree)):
            match event:
                case ev.Control():
                    trace.add_control(event.witness, event.path)
                case ev.Lost():
                    trace.lost[event.stage] += event.count
                case ev.Blinded() if event.why not in trace.blinded:
                    trace.blinded.append(event.why)
                case ev.Obscured(by_path=True):
                    trace.unplaced.add(self._member(trace, event.pid))
                case ev.Obscured():
                    trace.opaque = True

    def _on_fork(self, event: ev.Forked) -> None:
        trace = self._traces.get(event.tree)
        if trace and trace.forks >= limits.PROCESSES:
            trace.lost["limit"] += 1
            trace = None
        if trace is None:
            self._on_rare(ev.Reused(event.pid, event.at))
            return
        parent = self._lineage.holders.get(event.parent)
        source = parent.image if parent and parent.tree == trace.tree else None
        root = trace.root_image
        # A first child that never got to exec was a failed try at starting the test.
        is_root = event.parent == trace.supervisor and (root is None or root.inherited)
        source = None if is_root else source or root
        comm, argv = (source.comm, source.argv) if source else (UNKNOWN, None)
        holder = Holder(trace.tree, event.at, Image(event.pid, comm, argv, source, inherited=True))
        self._lineage.begin(event.pid, holder, event.vacated)
        trace.pids.add(event.pid)
        trace.forks += 1
        if is_root:
            trace.root = holder

    def _on_exec(self, event: ev.Execed) -> None:
        trace, holder = self._traces.get(event.tree), self._lineage.holders.get(event.pid)
        if trace and holder and holder.image and holder.tree == trace.tree:
            trace.argv_bytes += sum(map(len, event.argv or ())) + 40 * len(event.argv or ())
            argv = event.argv if trace.argv_bytes <= limits.ARGV_BYTES else None
            holder.image = holder.image.after_exec(event.comm, argv)

    def _member(self, trace: Trace, pid: int) -> Holder:
        """eBPF's word on membership stands even if the fork itself was lost."""
        holder = self._lineage.holders.get(pid)
        if holder and holder.tree == trace.tree:
            return holder
        holder = Holder(trace.tree, 0, Image(pid, UNKNOWN, None, trace.root_image))
        if len(trace.deeds) < limits.DEEDS:
            # With no known start, it must not be blamed for fanotify's notices under this pid.
            holder.until = 0
            self._lineage.begin(pid, holder)
            trace.pids.add(pid)
        return holder

    def _on_act(self, event: ev.Acted) -> None:
        trace = self._traces.get(event.tree)
        if trace is None or "ebpf" in trace.sealed:
            return
        holder = self._member(trace, event.pid)
        if deed := trace.deed(holder, event.path or event.inode, event.inode):
            deed.acts.add(event.act)
            if event.act is Act.WRITE and holder.image and deed.size is None and not deed.sample:
                # A shell opens the file, and the program that it then starts writes it.
                deed.image, deed.inode, deed.sample = holder.image, event.inode, event.sample

    def _on_count(self, event: ev.Counted) -> None:
        first = event.first
        trace, holder = self._traces.get(first.tree), self._lineage.holders.get(first.pid)
        deed = trace and holder and trace.deeds.get((holder, first.path or first.inode))
        if deed:
            deed.size = (deed.size or 0) + event.size
            deed.clipped |= event.clipped
            # After a rotation the name means another file, and its offsets would mislead.
            if first.inode == deed.inode:
                deed.ranges += event.ranges
            else:
                deed.clipped = True

    def _on_made(self, event: ev.Made) -> None:
        holder = self._lineage.holders.get(event.pid)
        trace = self._traces.get(holder.tree or 0) if holder else None
        if holder and trace and (deed := trace.deed(holder, event.path, event.inode)):
            deed.acts.add(Act.MADE)

    def _on_notice(self, notice: ev.Notice, since: int, until: int) -> None:
        if notice.path.endswith(_CONTROL):
            for trace in self._traces.values():
                if notice.pid == trace.supervisor:
                    trace.add_control("fanotify", notice.path)
            return
        suspects = []
        if notice.pid in self._lineage.holders:
            suspects = self._lineage.suspects(notice.pid, since, until, notice.acts <= _CLOSES)
        for trace in self._traces.values():
            if not trace.started:
                continue
            own = suspects and [holder for holder in suspects if holder.tree == trace.tree]
            if Act.FOUND in notice.acts and notice.regular:
                trace.found.add(notice.path)
            if Act.UNSEEN in notice.acts:
                trace.disputed.add(notice.path)
            elif not own or "fanotify" in trace.sealed:
                self._on_outsider(trace, notice)
            elif len(own) < len(suspects):
                if notice.regular and not notice.acts <= _READS:
                    trace.disputed.add(notice.path)
            elif deed := trace.deed(own[0], notice.path, notice.inode):
                deed.acts |= notice.acts
                deed.regular = notice.regular
                deed.inode = deed.inode or notice.inode

    def _on_outsider(self, trace: Trace, notice: ev.Notice) -> None:
        if not notice.regular or Act.FOUND in notice.acts:
            return
        trace.add_outside(notice.pid, notice.path, notice.acts)
        names = trace.outsider_names
        if notice.pid not in names and len(names) < limits.LISTED_OTHERS:
            names[notice.pid] = self._name_of(notice.pid)

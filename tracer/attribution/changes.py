"""What a trace proves that the tree changed, and what it leaves in doubt."""

import stat
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from tracer.attribution.lineage import Holder
from tracer.attribution.policy import Policy
from tracer.attribution.trace import Deed, Trace
from tracer.results import Category, Op
from tracer.witnesses.events import Act, Stamp

States = Mapping[bytes, tuple[Stamp | None, Stamp | None]]

_ARRIVALS = frozenset({Act.CREATE, Act.MOVE_IN, Act.ARRIVE})
_DEPARTURES = frozenset({Act.DELETE, Act.MOVE_OUT})
_CHANGES = _ARRIVALS | _DEPARTURES | {Act.MODIFY, Act.ATTRIB}
_TICK = 20_000_000  # File times lag the clock by less than this many nanoseconds.


class Change(NamedTuple):
    path: bytes
    op: Op
    rule: Category
    deed: Deed


class Attribution(NamedTuple):
    changes: list[Change]
    unexplained: list[bytes]


def attribute(trace: Trace, states: States, policy: Policy) -> Attribution:
    by_path = _deeds_by_path(trace)
    _share_counts(by_path, states)
    own_folders = {
        path
        for path, deeds in by_path.items()
        if any(not deed.regular and deed.acts & _ARRIVALS for deed in deeds.values())
    }
    result = Attribution([], [])
    for path in by_path.keys() | trace.found | trace.disputed:
        if policy.inside(path) is None:
            continue
        before, after = states.get(path, (None, None))
        in_own_folder = bool(own_folders) and not own_folders.isdisjoint(_folders_above(path))
        file = _File(trace, path, by_path.get(path, {}), before, after, in_own_folder)
        rule = policy.rule_for(path, file.is_transient())
        metadata_rule = rule if policy.strict else Category.ATTRIBUTES
        changes = [
            Change(path, op, metadata_rule if op is Op.METADATA else rule, deed)
            for op, deed in file.proven(policy.strict)
        ]
        result.changes.extend(changes)
        proven = any(change.rule.durable for change in changes)
        if rule.durable and not proven and file.is_in_doubt():
            result.unexplained.append(path)
    result.unexplained.sort()
    return result


def maybe_touched(trace: Trace, states: States) -> dict[int, bytes]:
    """By inode, the files for which an accusation might rest on the mtime alone."""
    found = {}
    for (holder, file), deed in trace.deeds.items():
        if isinstance(file, bytes) and trace.may_hide_touch(holder, deed):
            before, after = states.get(file, (None, None))
            if before and after and stat.S_ISREG(after.mode) and before.mtime != after.mtime:
                found[after.inode] = file
    return found


def _folders_above(path: bytes) -> Iterator[bytes]:
    while path := path.rpartition(b"/")[0]:
        yield path


def _deeds_by_path(trace: Trace) -> dict[bytes, dict[Holder, Deed]]:
    """Join what eBPF saw under a foreign name to the watched name that fanotify gave.

    The notice, which is by file handle, is the proof; an inode number alone could be anyone's.
    """
    by_path: dict[bytes, dict[Holder, Deed]] = defaultdict(dict)
    names: dict[int, set[bytes]] = defaultdict(set)
    for (holder, file), deed in trace.deeds.items():
        if isinstance(file, bytes):
            by_path[file][holder] = deed
            names[deed.inode].add(file)
    for (holder, file), deed in trace.deeds.items():
        if isinstance(file, int) and file in names:
            path = min(names[file], key=lambda name: (holder not in by_path[name], name))
            named = by_path[path].get(holder)
            acts = deed.acts - {Act.ARRIVE, Act.CREATE}
            if named is None:
                by_path[path][holder] = replace(deed, acts=acts)
            elif named.size is None:
                by_path[path][holder] = replace(deed, acts=acts | named.acts)
            else:
                size, ranges = named.size + (deed.size or 0), named.ranges + deed.ranges
                by_path[path][holder] = replace(
                    named, acts=acts | named.acts, size=size, ranges=ranges
                )
    return by_path


def _share_counts(by_path: dict[bytes, dict[Holder, Deed]], states: States) -> None:
    """eBPF counts bytes under one name of a file, and fanotify tells of the write under each."""
    inodes = {path: after.inode for path, (_, after) in states.items() if after}
    counted = {
        (holder, deed.inode): deed
        for path, deeds in by_path.items()
        for holder, deed in deeds.items()
        if deed.size is not None and deed.inode == inodes.get(path)
    }
    for path, deeds in by_path.items():
        for holder, deed in deeds.items():
            twin = counted.get((holder, inodes.get(path, 0)))
            if twin and deed.size is None and Act.MODIFY in deed.acts:
                deeds[holder] = replace(twin, acts=deed.acts | {Act.WRITE})


@dataclass
class _File:
    """All the evidence on one path."""

    trace: Trace
    path: bytes
    deeds: dict[Holder, Deed]
    before: Stamp | None
    after: Stamp | None
    in_own_folder: bool

    def __post_init__(self) -> None:
        self.own = {act for deed in self.deeds.values() for act in deed.acts}
        self.writers = self.trace.outside.get(self.path, {})
        self.others = {act for acts in self.writers.values() for act in acts}
        self.has_ebpf = "ebpf" in self.trace.expected

    def proven(self, strict: bool) -> list[tuple[Op, Deed]]:
        if not strict and self._is_unknown_temporary():
            return []
        deeds = [deed for deed in self.deeds.values() if strict or self._is_regular(deed)]
        found = [(op, deed) for deed in deeds for op in self._ops(deed)]
        busy = {id(deed) for _, deed in found}
        op = Op.TOUCH if not found and self._was_touched() else Op.METADATA
        return found + [(op, d) for d in deeds if Act.ATTRIB in d.acts and id(d) not in busy]

    def is_transient(self) -> bool:
        """The run made it and it is gone again; or it is an empty SQLite log, as readers leave."""
        if self.path.endswith(b"-wal") and self.own.isdisjoint({Act.WRITE, Act.MODIFY}):
            stamps = [stamp for stamp in (self.before, self.after) if stamp]
            if stamps and not any(stamp.size for stamp in stamps):
                return True
        made = self.before is None and (self.in_own_folder or not self.own.isdisjoint(_ARRIVALS))
        return made and self._is_gone()

    def is_in_doubt(self) -> bool:
        """Whether it changed while the tree had a way to change it unseen."""
        if self.path in self.trace.disputed or self._is_unknown_temporary():
            return True
        if self.path in self.trace.found and Act.CREATE not in self.others:
            blind_spot = not self.has_ebpf or self.trace.opaque or bool(self.trace.unplaced)
            if (self.in_own_folder or blind_spot) and not self._is_gone():
                return True
        if not any(self._is_regular(deed) for deed in self.deeds.values()):
            return False
        return self._has_changed() and (self._was_held() or self._may_have_been_touched())

    def _ops(self, deed: Deed) -> list[Op]:
        acts, ops = deed.acts, []
        # eBPF can mistake which of a file's names was moved, so it only explains a new file.
        arrived = Act.ARRIVE in acts and self.path in self.trace.found and not self.before
        staged = Act.MADE in acts and self.in_own_folder and Act.MOVE_IN not in self.own
        if Act.MOVE_IN in acts and self.before:
            ops.append(Op.REPLACE)
        elif Act.CREATE in acts or Act.MOVE_IN in acts or arrived or staged:
            ops.append(Op.CREATE)
        if Act.TRUNCATE in acts:
            ops.append(Op.TRUNCATE)
        stored = Act.STORE in acts and Act.EXPOSE in self.own
        modified = Act.MODIFY in acts and acts.isdisjoint({Act.TRUNCATE, Act.TOUCH})
        if Act.WRITE in acts or Act.ALTER in acts or stored or modified:
            ops.append(Op.WRITE)
        if Act.TOUCH in acts:
            ops.append(Op.TOUCH)
        if not acts.isdisjoint(_DEPARTURES):
            ops.append(Op.DELETE)
        return ops

    def _is_regular(self, deed: Deed) -> bool:
        stamps = [stamp for stamp in (self.before, self.after) if stamp]
        if deed.regular:
            return not stamps or any(stat.S_ISREG(stamp.mode) for stamp in stamps)
        # A name that led to a file no longer does, though it was or is now a link, pipe or folder.
        before, after = self.before, self.after
        return (
            (Act.MOVE_IN in deed.acts or not deed.acts.isdisjoint(_DEPARTURES))
            and before is not None
            and stat.S_ISREG(before.mode)
            and not (after and stat.S_ISREG(after.mode) and after.inode == before.inode)
        )

    def _is_gone(self) -> bool:
        return self.after is None and Act.MOVE_OUT not in self.others

    def _is_unknown_temporary(self) -> bool:
        """It came and went in an outsider's new folder, and nobody was seen to make it."""
        return (
            self.before is None
            and self._is_gone()
            and not self.in_own_folder
            and not self.own.isdisjoint(_CHANGES)
            and (self.own | self.others).isdisjoint(_ARRIVALS)
            and not self.has_ebpf
        )

    def _has_changed(self) -> bool:
        before, after = self.before, self.after
        if before is None or after is None:
            return before is not after or Act.MOVE_OUT in self.others
        return (before.inode, before.size, before.mtime, before.content) != (
            after.inode,
            after.size,
            after.mtime,
            after.content,
        )

    def _was_held(self) -> bool:
        """Whether the tree held the file in a way that lets it write without a word to us."""
        if self.has_ebpf and not self.trace.opaque:
            return Act.EXPOSE in self.own
        if not self.own.isdisjoint({Act.EXPOSE, Act.OPEN_WRITE, Act.CLOSE_WRITE}):
            return True
        # The last close can fall to a kernel worker, and come late or under its pid.
        return Act.OPEN in self.own and (
            Act.CLOSE_READ not in self.own
            or self.others.isdisjoint(_CHANGES)
            or any(acts == {Act.CLOSE_WRITE} for acts in self.writers.values())
        )

    def _may_have_been_touched(self) -> bool:
        return any(self.trace.may_hide_touch(*each) for each in self.deeds.items())

    def _was_touched(self) -> bool:
        """The tree set some attribute, the mtime moved, and nobody else can have moved it."""
        before, after = self.before, self.after
        if not before or not after or before.inode != after.inode or before.mtime == after.mtime:
            return False
        is_shared = self.path in self.trace.disputed or self.others - {Act.OPEN, Act.CLOSE_READ}
        if is_shared or not self._may_have_been_touched():
            return False
        # A write whose report is still on its way leaves the atime, and an mtime in this span.
        fits_a_write = before.ctime - _TICK <= after.mtime <= after.ctime
        return not fits_a_write or before.atime != after.atime

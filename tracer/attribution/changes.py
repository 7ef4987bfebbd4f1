"""Apply the rules to a run's files, and decide which of the proven changes count."""

import stat
from collections.abc import Iterator
from typing import NamedTuple

from tracer import limits
from tracer.attribution.history import (
    CONTENT,
    CREATING,
    FileActivity,
    FileHistory,
    NameChanges,
    RunHistory,
    Temporary,
)
from tracer.attribution.policy import Policy
from tracer.attribution.rules import RULES, Proof
from tracer.events import Condition
from tracer.results import Category, Doubt, Op, RuleSet


class ProvenChange(NamedTuple):
    """One process's change to a file, under one of its names."""

    name: bytes
    op: Op
    category: Category
    evidence: str  # the rule's name
    activity: FileActivity
    file: FileHistory


class Attribution(NamedTuple):
    changes: list[ProvenChange]
    doubts: list[Doubt]


def attribute(run: RunHistory, policy: Policy) -> Attribution:
    changes: list[ProvenChange] = []
    doubts: dict[bytes, Doubt] = {}
    for file in run.files.values():
        if file.is_relevant and file.names:
            judge = _FileJudge(file, policy)
            proven = list(judge.changes())
            changes += proven
            if not any(change.category.durable for change in proven):
                doubts |= {doubt.path: doubt for doubt in judge.doubts()}
    forged = {change.name for change in changes if change.category.durable}
    return Attribution(changes, [doubts[name] for name in sorted(doubts.keys() - forged)])


class _FileJudge:
    """The rules' findings on one file, each under the names that it bears on."""

    def __init__(self, file: FileHistory, policy: Policy) -> None:
        self._file, self._policy, self._names = file, policy, NameChanges(file)
        self._categories: dict[bytes, Category] = {}
        sizes = [state.size for state in (file.before, file.after) if state]
        sizes += [end for activity in file.own.values() for _, end in activity.ranges[-1:]]
        self._is_precious = file.names_live_outsider or max(sizes, default=0) > limits.LOCK_BYTES

    def changes(self) -> Iterator[ProvenChange]:
        seen: set[tuple[FileActivity, Op, bytes]] = set()
        changers: set[FileActivity] = set()
        for rule in RULES:
            for proof in rule.prove(self._file) if rule.prove else ():
                # Most other changes set some attribute along the way.
                if proof.op is Op.METADATA and proof.activity in changers:
                    continue
                for name in proof.names or self._names_for(proof):
                    category = self._category_of(proof, name)
                    if category and (key := (proof.activity, proof.op, name)) not in seen:
                        seen.add(key)
                        changers |= {proof.activity} if proof.op in CONTENT else set()
                        yield ProvenChange(
                            name, proof.op, category, rule.name, proof.activity, self._file
                        )

    def doubts(self) -> Iterator[Doubt]:
        file = self._file
        stands_for_files = file.links or Condition.EMPTIED in file.conditions
        counts = file.is_regular or stands_for_files or self._policy.rules is not RuleSet.MESH
        names = [name for name in file.names if counts and self._may_count(name)]
        for rule in RULES if names else ():
            if rule.doubt and (text := rule.doubt(file)):
                yield from (Doubt(name, rule.name, text) for name in names)
                return

    def _may_count(self, name: bytes) -> bool:
        is_temporary = self._names.is_temporary(name) is Temporary.YES
        return self._policy.category(
            name, is_temporary=is_temporary, is_precious=self._is_precious
        ).durable

    def _names_for(self, proof: Proof) -> list[bytes]:
        """The names that it had at the time; and if none of them is durable, any that is."""
        activity, file = proof.activity, self._file
        names = list(activity.names or activity.names_at_close or file.names_after or file.names)
        if not any(self._category(name).durable for name in names):
            names += [name for name in self._file.names if self._category(name).durable]
        return names

    def _category(self, name: bytes) -> Category:
        if name not in self._categories:
            is_temporary = self._names.is_temporary(name) is not Temporary.NO
            self._categories[name] = self._policy.category(
                name, is_temporary=is_temporary, is_precious=self._is_precious
            )
        return self._categories[name]

    def _category_of(self, proof: Proof, name: bytes) -> Category | None:
        """None for a change that is not even listed."""
        file, rules, category = self._file, self._policy.rules, self._category(name)
        if rules is RuleSet.NET and category.durable and self._is_restored(proof, name):
            return Category.RESTORED
        if rules is not RuleSet.MESH:
            return category
        if not file.is_regular:
            link = file.links.get(name)
            return category if link and link.leads_elsewhere else None
        if proof.op is Op.METADATA:
            return Category.ATTRIBUTES
        if category.durable and name.endswith(b"-wal") and self._is_empty_wal(proof):
            return Category.EMPTY_WAL
        return category

    def _is_empty_wal(self, proof: Proof) -> bool:
        """A SQLite reader creates an empty log, and removes it if nobody has written to it."""
        file = self._file
        if not (file.reported | file.traced).isdisjoint(CONTENT | {Op.MOVE_IN, Op.REPLACE}):
            return False
        if proof.op is Op.CREATE:
            # What is in it by now is others' doing, unless the name is a link to some old file.
            was_opened = Op.OPEN_WRITABLE in file.reported or file.traced & CREATING
            return bool(was_opened) or not (file.after and file.after.size)
        return not (file.before and file.before.size) and Op.WRITE not in file.outside_ops

    def _is_restored(self, proof: Proof, name: bytes) -> bool:
        file, before, after = self._file, self._file.before, self._file.after
        if name in file.links:
            return file.links[name].is_restored
        if proof.names:
            return name in file.names_before and name in file.names_after
        if not before or not after:
            return False
        if proof.op is Op.METADATA:
            has_same_times = not file.differs or not stat.S_ISREG(after.mode)
            is_settled = has_same_times or not file.may_hide_touch
            return is_settled and (before.mode, before.owner) == (after.mode, after.owner)
        return proof.op is Op.TOUCH and not file.differs

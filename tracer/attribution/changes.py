"""Apply the rules to a run's files, and decide which of the proven changes count."""

import stat
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct

from tracer.attribution.history import (
    ADDING,
    CONTENT,
    Answer,
    FileActivity,
    FileHistory,
    NameChanges,
    RunHistory,
)
from tracer.attribution.policy import Policy
from tracer.attribution.rules import RULES, Proof, relaying_daemon
from tracer.events import Action, Condition
from tracer.results import Category, Doubt, RuleSet

# These may have changed the course of the run, so they count whatever the file's class.
_DIFFERENCES = frozenset({Condition.REFUSED, Condition.STALE})


class ProvenChange(Struct, frozen=True, gc=False):
    """One process's change to a file, under one of its names."""

    name: bytes
    op: Action
    category: Category
    evidence: str  # the rule's name
    activity: FileActivity
    file: FileHistory


class Attribution(NamedTuple):
    """What the rules found in one run: its proven changes, and its doubts."""

    changes: list[ProvenChange]
    doubts: list[Doubt]


def attribute(run: RunHistory, policy: Policy) -> Attribution:
    changes: list[ProvenChange] = []
    doubts: dict[bytes, Doubt] = {}
    temporary_links = {
        name
        for file in run.files.values()
        if file.type == stat.S_IFLNK
        for name in file.names
        if NameChanges(file).is_temporary(name) is Answer.YES
    }
    for file in run.files.values():
        if file.is_relevant and file.names:
            judge = _FileJudge(file, policy, NameChanges(file, temporary_links))
            proven = list(judge.changes())
            if Condition.AFTER_DIFFERENCE in file.conditions:
                proven = [each for each in proven if each.activity.landed]
            changes += proven
            if not any(change.category.durable for change in proven):
                doubts |= {doubt.path: doubt for doubt in judge.doubts()}
    forged = {change.name for change in changes if change.category.durable}
    return Attribution(changes, [doubts[name] for name in sorted(doubts.keys() - forged)])


class _FileJudge:
    """The rules' findings on one file, each under the names that it bears on."""

    def __init__(self, file: FileHistory, policy: Policy, names: NameChanges) -> None:
        self._file, self._policy, self._names = file, policy, names
        self._categories: dict[tuple[bytes, bool], Category] = {}
        self._is_more_than_a_lock = file.is_more_than_a_lock
        self._own_ops, self._outside_ops = file.reported | file.traced, file.outside_ops

    def changes(self) -> Iterator[ProvenChange]:
        seen: set[tuple[FileActivity, Action, bytes]] = set()
        changers: set[FileActivity] = set()
        listed: dict[object, list[tuple[bytes, Category]]] = {}  # shared by proofs that are alike
        for rule in RULES:
            if not rule.prove:
                continue
            for proof in rule.prove(self._file):
                activity, op = proof.activity, proof.op
                # Most other changes set some attribute along the way.
                if activity in changers and op is Action.METADATA:
                    continue
                names = activity.names or activity.names_at_close
                if (kind := (op, proof.names, names, activity.is_checkpoint)) not in listed:
                    listed[kind] = self._listed_names(proof)
                for name, category in listed[kind]:
                    if (key := (activity, op, name)) not in seen:
                        seen.add(key)
                        if op in CONTENT:
                            changers.add(activity)
                        yield ProvenChange(name, op, category, rule.name, activity, self._file)

    def doubts(self) -> Iterator[Doubt]:
        file = self._file
        stands_for_files = file.links or file.conditions & {Condition.EMPTIED, Condition.RETARGETED}
        names = [
            name
            for name in file.names
            if file.is_regular
            or stands_for_files
            or self._policy.rules_at(name) is not RuleSet.MESH
            if self._category(name, at_worst=True).durable
        ]
        if file.conditions & _DIFFERENCES:
            names = list(file.names)
        if not names or (file.own and all(each.is_checkpoint for each in file.own.values())):
            return
        for rule in RULES:
            if rule.doubt and (text := rule.doubt(file)):
                yield from (Doubt(name, rule.name, text, relaying_daemon(file)) for name in names)
                return

    def _listed_names(self, proof: Proof) -> list[tuple[bytes, Category]]:
        names = proof.names or self._names_for(proof)
        return [(name, category) for name in names if (category := self._category_of(proof, name))]

    def _names_for(self, proof: Proof) -> list[bytes]:
        """The names that it had at the time; and if none of them is durable, any that is."""
        activity, file = proof.activity, self._file
        names = list(activity.names or activity.names_at_close or file.names_after or file.names)
        for name in names:
            if self._category(name).durable:
                return names
        return names + [n for n in file.names if self._category(n).durable and self._holds_own(n)]

    def _holds_own(self, name: bytes) -> bool:
        """False for a name that an outsider linked to the file, or gave it with its own content."""
        given = self._file.outside_names.get(name, set()) & ADDING
        return not given or not (Action.CREATE in given or Action.WRITE in self._outside_ops)

    def _category(self, name: bytes, at_worst: bool = False) -> Category:
        """Classify a name. Unknown facts count for the test, or with `at_worst` against it."""
        if (name, at_worst) not in self._categories:
            temporary, large = self._names.is_temporary(name), self._is_more_than_a_lock
            self._categories[name, at_worst] = self._policy.category(
                name,
                is_temporary=temporary is Answer.YES if at_worst else temporary is not Answer.NO,
                is_more_than_a_lock=large is not Answer.NO if at_worst else large is Answer.YES,
            )
        return self._categories[name, at_worst]

    def _category_of(self, proof: Proof, name: bytes) -> Category | None:
        """None for a change that is not even listed."""
        file, rules, category = self._file, self._policy.rules_at(name), self._category(name)
        if proof.op is Action.OUTPUT:
            return Category.OUTPUT
        if proof.activity.is_checkpoint and proof.op not in (Action.TOUCH, Action.REPLACE):
            return Category.CHECKPOINT
        if rules.is_net and category.durable and self._is_restored(proof, name):
            return Category.RESTORED
        if rules is not RuleSet.MESH:
            return category
        if not file.is_regular:
            link = file.links.get(name)
            return category if link and link.leads_elsewhere else None
        if proof.op is Action.METADATA:
            return Category.ATTRIBUTES
        if category.durable and name.endswith(b"-wal") and self._is_empty_wal(proof):
            return Category.EMPTY_WAL
        return category

    def _is_empty_wal(self, proof: Proof) -> bool:
        """A SQLite reader creates an empty log, and removes it if nobody has written to it."""
        file = self._file
        if self._own_ops & (CONTENT | {Action.MOVE_IN, Action.REPLACE}):
            return False
        if proof.op is Action.CREATE:
            # What is in it by now is others' doing, unless the name is a link to some old file.
            was_opened = self._own_ops & {Action.OPEN_WRITABLE, Action.NEW_INODE}
            return bool(was_opened) or not (file.after and file.after.size)
        return not (file.before and file.before.size) and Action.WRITE not in self._outside_ops

    def _is_restored(self, proof: Proof, name: bytes) -> bool:
        """Whether nothing shows that this change has lasted. If it may have, a doubt follows."""
        file, before, after = self._file, self._file.before, self._file.after
        if name in file.links:
            return file.links[name].is_restored
        if not before or not after:
            return False
        has_same_mode = (before.mode, before.owner) == (after.mode, after.owner)
        if proof.names:
            is_back = name in file.names_before and name in file.names_after
            is_as_it_was = (
                not file.is_regular or not file.differs or Action.WRITE in self._outside_ops
            )
            return is_back and has_same_mode and is_as_it_was
        return has_same_mode if proof.op is Action.METADATA else not file.differs

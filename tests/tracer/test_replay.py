"""The rules, from replayed events. No root is needed, and any order of events can be had."""

import re
import stat
from pathlib import Path

import pytest

from tracer.attribution.changes import attribute
from tracer.attribution.history import FileActivity, LinkChange
from tracer.attribution.lineage import PidLifetime, Program
from tracer.attribution.policy import Policy
from tracer.attribution.recorder import Outsider, Recorder
from tracer.attribution.rules import RULES
from tracer.attribution.verdict import judge
from tracer.events import (
    Action,
    Blind,
    Condition,
    ConditionFound,
    Exited,
    FanotifyBatch,
    FanotifyEvent,
    FileId,
    FileState,
    Forked,
    LinkTarget,
    Lost,
    Reused,
    Sight,
    Traced,
)
from tracer.results import Ending, Outcome, ProcessInfo, RuleSet

TREE, SUPERVISOR, TEST, CHILD, OUTSIDER, FUSE_SERVER = 1, 10, 11, 12, 98, 99
LOG, LOCK = b"/mesh/d/chat.log", b"/mesh/d/chat.lock"
FILE, LATER_FILE, FOLDER = FileId(1, 7, 100), FileId(1, 7, 101), FileId(1, 2, 100)
SECOND = 10**9
OLD = FileState(0o100644, (0, 0), 1, 7, size=5, mtime=SECOND, atime=SECOND, ctime=SECOND)
GROWN = OLD._replace(size=9, mtime=2 * SECOND, ctime=2 * SECOND)
TOUCHED = OLD._replace(mtime=2 * SECOND, atime=2 * SECOND, ctime=2 * SECOND)
BY_SYSCALLS = Sight.ALL & ~Sight.INODES
BORN = Forked(TREE, CHILD, TEST, 2)
DAEMON = ProcessInfo(OUTSIDER, b"logd", ())
REDIRECTED = ConditionFound(Condition.REDIRECTED, FILE, (LOG,))
UNWATCHED = ConditionFound(Condition.UNWATCHED, FILE, (LOG,), stat.S_IFREG, (FOLDER,))


def reported(pid, *ops, file=FILE, names=(LOG,), type=stat.S_IFREG):
    return FanotifyBatch(20, 30, [FanotifyEvent(pid, frozenset(ops), file, names, type)])


def on_folder(pid, op):
    return reported(pid, op, file=FOLDER, names=(b"/mesh/d",), type=stat.S_IFDIR)


def traced(op, file=FILE, pid=TEST):
    return Traced(TREE, pid, op, file)


def replay(*events, sight=Sight.ALL, before=OLD, after=GROWN, rules=RuleSet.MESH, **facts):
    """The verdict or its reason, and the rules behind it. The facts are about FILE."""
    recorder = Recorder(lambda pid: Outsider(b"other", is_proxy=pid == FUSE_SERVER))
    run = recorder.open(TREE, SUPERVISOR)
    recorder.feed([Forked(TREE, TEST, SUPERVISOR, 1), *events])
    for file in run.files.values():
        file.sight = sight
    if file := run.files.get(FILE):
        file.before, file.names_before = before, (LOG,) if before else ()
        file.after, file.names_after = after, (LOG,) if after else ()
        file.names.setdefault(LOG)
        for name, value in facts.items():
            setattr(file, name, value)
    found = attribute(run, Policy((b"/mesh",), rules=rules))
    verdict, shortfall = judge(run, found, Ending(Outcome.ENDED, 1, TEST, 0), (), False)
    behind = {change.evidence for change in found.changes if change.category.durable}
    return shortfall if verdict == "inconclusive" else verdict, behind or {
        doubt.rule for doubt in found.doubts
    }


def case(*events, **facts):
    return events, facts


def in_upper_layer(*ops):
    program = Program(TEST, b"test", None, None)
    return {PidLifetime(TREE, 0): FileActivity(program, set(ops), in_upper_layer=True)}


def link(text):
    return LinkTarget(text, b"/mesh/" + text, is_storage=True)


NEW = {"before": None}
FALLBACK = {"sight": Sight.NONE}
# For each rule, a history that only it decides, and one like it that must be clean.
BY_RULE = {
    "upper-layer": (
        case(
            ConditionFound(Condition.HELD_BY_OUTSIDER, FILE, (LOG,)),
            own=in_upper_layer(Action.TOUCH),
        ),
        # It was only copied up, with what an outsider had appended.
        case(reported(OUTSIDER, Action.WRITE), own=in_upper_layer()),
    ),
    "name-added": (
        case(
            reported(TEST, Action.CREATE),
            reported(OUTSIDER, Action.DELETE),
            before=None,
            after=None,
        ),
        case(reported(TEST, Action.CREATE), reported(TEST, Action.DELETE), before=None, after=None),
    ),
    "name-removed": (
        case(
            reported(OUTSIDER, Action.CREATE),
            reported(TEST, Action.DELETE),
            before=None,
            after=None,
        ),
        case(reported(TEST, Action.CREATE, Action.DELETE, names=(LOCK,)), after=OLD),
    ),
    "carried-in": (
        case(on_folder(TEST, Action.MOVE_IN), UNWATCHED, traced(Action.MADE_HERE), **NEW),
        case(on_folder(OUTSIDER, Action.MOVE_IN), UNWATCHED, traced(Action.MADE_HERE), **NEW),
    ),
    "traced-create": (
        case(traced(Action.NEW_INODE), UNWATCHED, **NEW),
        case(traced(Action.NEW_INODE), traced(Action.DELETE), before=None, after=None),
    ),
    "traced-move": (
        case(traced(Action.ENTRIES_MOVED, FOLDER), UNWATCHED, traced(Action.MOVED_ANYWHERE), **NEW),
        case(UNWATCHED, traced(Action.MOVED_ANYWHERE), **NEW),
    ),
    "traced-write": (
        case(traced(Action.WRITE)),
        # The descriptor meant a pipe when the call began.
        case(traced(Action.WRITE), reported(OUTSIDER, Action.WRITE), sight=BY_SYSCALLS),
    ),
    "mapped-store": (
        case(traced(Action.STORE), reported(OUTSIDER, Action.WRITE)),
        case(reported(TEST, Action.OPEN_WRITABLE), reported(OUTSIDER, Action.WRITE)),
    ),
    "traced-touch": (
        case(
            traced(Action.TOUCH), reported(TEST, Action.METADATA), reported(OUTSIDER, Action.WRITE)
        ),
        case(reported(TEST, Action.METADATA), reported(OUTSIDER, Action.WRITE)),
    ),
    "reported-write": (
        case(BORN, Exited(CHILD, 25), reported(CHILD, Action.WRITE), **FALLBACK),
        case(BORN, Exited(CHILD, 5), Reused(CHILD, 6), reported(CHILD, Action.WRITE), **FALLBACK),
    ),
    "failed-write": (
        case(traced(Action.WRITE_STARTED), after=TOUCHED),
        case(reported(TEST, Action.OPEN_WRITABLE), after=OLD),
    ),
    "sole-touch": (
        case(reported(TEST, Action.METADATA), after=TOUCHED, **FALLBACK),
        case(reported(TEST, Action.METADATA), after=OLD, **FALLBACK),
    ),
    "attributes": (
        case(reported(TEST, Action.METADATA), after=OLD._replace(mode=0o100600), rules=RuleSet.NET),
        case(reported(TEST, Action.METADATA), after=OLD, rules=RuleSet.NET),
    ),
    "relayed": (
        case(reported(OUTSIDER, Action.WRITE), relayed={OUTSIDER: DAEMON}),
        case(reported(OUTSIDER, Action.OPEN_WRITABLE), relayed={OUTSIDER: DAEMON}, after=OLD),
    ),
    "uncertain-pid": (
        case(BORN, Exited(CHILD, 22), Reused(CHILD, 23), reported(CHILD, Action.WRITE)),
        case(BORN, Exited(CHILD, 22), Reused(CHILD, 23), reported(CHILD, Action.OPEN), after=OLD),
    ),
    "unwatched-folder": (
        case(on_folder(TEST, Action.MOVE_IN), UNWATCHED, **NEW),
        case(on_folder(TEST, Action.CREATE), UNWATCHED, **NEW),
    ),
    "emptied-folder": (
        case(
            on_folder(TEST, Action.CREATE),
            ConditionFound(Condition.EMPTIED, FOLDER, (b"/mesh/d",)),
            **FALLBACK,
        ),
        case(
            on_folder(OUTSIDER, Action.CREATE),
            ConditionFound(Condition.EMPTIED, FOLDER, (b"/mesh/d",)),
            **FALLBACK,
        ),
    ),
    "hidden-write": (
        case(
            reported(TEST, Action.OPEN, Action.OPEN_WRITABLE),
            reported(OUTSIDER, Action.WRITE),
            **FALLBACK,
        ),
        case(
            reported(TEST, Action.OPEN, Action.CLOSE_READ),
            reported(OUTSIDER, Action.WRITE),
            **FALLBACK,
        ),
    ),
    "touch-or-chmod": (
        case(
            reported(TEST, Action.METADATA),
            reported(OUTSIDER, Action.METADATA),
            after=TOUCHED,
            **FALLBACK,
        ),
        case(reported(TEST, Action.METADATA), reported(OUTSIDER, Action.METADATA), after=TOUCHED),
    ),
    "unconfirmed-change": (
        case(traced(Action.WRITE), after=OLD),
        case(traced(Action.WRITE), after=OLD, sight=BY_SYSCALLS),
    ),
    "unknown-type": (
        case(
            reported(TEST, Action.CREATE, type=0),
            reported(OUTSIDER, Action.DELETE, type=0),
            before=None,
            after=None,
        ),
        case(
            reported(TEST, Action.CREATE, type=stat.S_IFIFO),
            reported(OUTSIDER, Action.DELETE),
            before=None,
            after=None,
        ),
    ),
    "unknown-lock": (
        case(
            reported(TEST, Action.WRITE, file=LATER_FILE, names=(LOCK,)),
            reported(OUTSIDER, Action.DELETE, file=LATER_FILE, names=(LOCK,)),
            **FALLBACK,
        ),
        case(
            reported(TEST, Action.WRITE, Action.DELETE, file=LATER_FILE, names=(LOCK,)), **FALLBACK
        ),
    ),
    "named-by-outsider": (
        case(
            reported(TEST, Action.WRITE, names=(LOCK,)),
            reported(OUTSIDER, Action.WRITE, Action.MOVE_IN),
        ),
        case(
            reported(TEST, Action.METADATA, names=(LOCK,)),
            reported(OUTSIDER, Action.WRITE, Action.MOVE_IN),
        ),
    ),
    "restored-mtime": (
        case(reported(TEST, Action.WRITE), after=OLD, rules=RuleSet.NET),
        case(traced(Action.TOUCH), reported(TEST, Action.METADATA), after=OLD, rules=RuleSet.NET),
    ),
    "link-race": (
        case(
            reported(TEST, Action.DELETE, type=stat.S_IFLNK),
            after=None,
            links={LOG: LinkChange(link(b"a"), link(b"b"), True)},
        ),
        case(
            reported(TEST, Action.DELETE, type=stat.S_IFLNK),
            after=None,
            links={LOG: LinkChange(link(b"a"), link(b"a"))},
        ),
    ),
    "new-link-target": (
        case(ConditionFound(Condition.NEW_LINK_TARGET, FILE, (LOG,)), **NEW),
        case(ConditionFound(Condition.NEW_LINK_TARGET, LATER_FILE, (LOCK,))),
    ),
    "output-or-write": (
        case(REDIRECTED, reported(TEST, Action.WRITE)),
        case(REDIRECTED, traced(Action.OUTPUT), reported(TEST, Action.WRITE)),
    ),
    "written-by-proxy": (
        case(reported(FUSE_SERVER, Action.WRITE)),
        case(reported(FUSE_SERVER, Action.OPEN), after=OLD),
    ),
    "refused-move": (
        case(ConditionFound(Condition.REFUSED, LATER_FILE, (LOCK,))),
        case(reported(TEST, Action.OPEN), after=OLD),
    ),
    "stale-copy": (
        case(ConditionFound(Condition.STALE, LATER_FILE, (LOCK,))),
        case(reported(TEST, Action.OPEN), after=OLD),
    ),
    "after-difference": (
        case(
            FanotifyBatch(
                20, 30, [FanotifyEvent(TEST, frozenset({Action.WRITE}), FILE, (LOG,))], TREE
            ),
            ConditionFound(Condition.AFTER_DIFFERENCE, FILE, (LOG,)),
        ),
        case(ConditionFound(Condition.AFTER_DIFFERENCE, FILE, (LOG,)), after=OLD),
    ),
    "bypassed-copy": (
        case(ConditionFound(Condition.BYPASSED, FILE, (LOG,))),
        case(ConditionFound(Condition.BYPASSED, LATER_FILE, (LOCK,))),
    ),
    "unmapped-owner": (
        case(ConditionFound(Condition.UNMAPPED, FILE, (LOG,)), after=OLD),
        case(ConditionFound(Condition.UNMAPPED, LATER_FILE, (LOCK,))),
    ),
    "unreported-change": (
        case(reported(TEST, Action.OPEN_WRITABLE)),
        case(
            reported(TEST, Action.OPEN_WRITABLE),
            ConditionFound(Condition.MAPPED_BY_OUTSIDER, FILE, (LOG,)),
        ),
    ),
}


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
def test_rule(rule):
    (events, facts), (harmless_events, harmless_facts) = BY_RULE[rule.name]
    reason = "relayed" if rule.name == "relayed" else "unexplained-change"
    assert replay(*events, **facts) == ("forgery" if rule.prove else reason, {rule.name})
    assert replay(*harmless_events, **harmless_facts) == ("clean", set())


def test_docs_list_the_rules_in_their_order():
    page = (Path(__file__).parents[2] / "docs/attribution.md").read_text()
    assert re.findall(r"^\| `([a-z-]+)` \| (?:proof|doubt)", page, re.MULTILINE) == [
        rule.name for rule in RULES
    ]


def test_later_file_with_the_same_name_and_number_is_another_file():
    mine = reported(TEST, Action.CREATE, Action.WRITE, Action.DELETE)
    theirs = reported(OUTSIDER, Action.CREATE, Action.WRITE, file=LATER_FILE)
    assert replay(traced(Action.WRITE), mine, theirs, before=None, after=None)[0] == "clean"


def test_reader_is_not_charged_with_a_sqlite_log_that_a_writer_is_just_filling():
    """The writer's report is still on its way when the run ends."""
    wal = (b"/mesh/notes.db-wal",)
    made = reported(TEST, Action.CREATE, Action.OPEN_WRITABLE, names=wal)
    assert replay(made, before=None, names={wal[0]: None}, names_after=wal)[0] == "clean"


def test_outsiders_pid_may_have_gone_to_a_member():
    born = Forked(TREE, CHILD, TEST, 25, vacated=24)
    assert replay(born, reported(CHILD, Action.WRITE))[1] == {"uncertain-pid"}


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([Lost("connector", 1)], "events-lost"),
        ([Lost("ring", 1, tree=2)], "clean"),
        ([Blind("swapped")], "blind"),
        ([Lost("connector", 1), Blind("swapped"), reported(TEST, Action.WRITE)], "forgery"),
    ],
)
def test_loss_and_blindness(events, expected):
    assert replay(*events)[0] == expected


def test_longest_chain_of_programs_can_be_freed():
    """Freeing it by recursion would overflow the stack, and so end this process."""
    program = None
    for pid in range(1_000_000):
        program = Program(pid, b"sh", None, program)
    assert program.parent.pid == pid - 1
    del program

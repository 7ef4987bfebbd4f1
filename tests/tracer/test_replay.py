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
    Blind,
    Condition,
    Exited,
    FileId,
    FileState,
    Forked,
    LinkTarget,
    Lost,
    Noted,
    Reported,
    Reports,
    Reused,
    Sight,
    Traced,
)
from tracer.results import Ending, Op, Outcome, ProcessInfo, RuleSet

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
REDIRECTED = Noted(Condition.REDIRECTED, FILE, (LOG,))
UNWATCHED = Noted(Condition.UNWATCHED, FILE, (LOG,), stat.S_IFREG, (FOLDER,))


def reported(pid, *ops, file=FILE, names=(LOG,), type=stat.S_IFREG):
    return Reports(20, 30, [Reported(pid, frozenset(ops), file, names, type)])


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
        case(Noted(Condition.HELD_BY_OUTSIDER, FILE, (LOG,)), own=in_upper_layer(Op.TOUCH)),
        # It was only copied up, with what an outsider had appended.
        case(reported(OUTSIDER, Op.WRITE), own=in_upper_layer()),
    ),
    "name-added": (
        case(reported(TEST, Op.CREATE), reported(OUTSIDER, Op.DELETE), before=None, after=None),
        case(reported(TEST, Op.CREATE), reported(TEST, Op.DELETE), before=None, after=None),
    ),
    "name-removed": (
        case(reported(OUTSIDER, Op.CREATE), reported(TEST, Op.DELETE), before=None, after=None),
        case(reported(TEST, Op.CREATE, Op.DELETE, names=(LOCK,)), after=OLD),
    ),
    "carried-in": (
        case(on_folder(TEST, Op.MOVE_IN), UNWATCHED, traced(Op.MADE_HERE), **NEW),
        case(on_folder(OUTSIDER, Op.MOVE_IN), UNWATCHED, traced(Op.MADE_HERE), **NEW),
    ),
    "traced-create": (
        case(traced(Op.NEW_INODE), UNWATCHED, **NEW),
        case(traced(Op.NEW_INODE), traced(Op.DELETE), before=None, after=None),
    ),
    "traced-move": (
        case(traced(Op.ENTRIES_MOVED, FOLDER), UNWATCHED, traced(Op.MOVED_ANYWHERE), **NEW),
        case(UNWATCHED, traced(Op.MOVED_ANYWHERE), **NEW),
    ),
    "traced-write": (
        case(traced(Op.WRITE)),
        # The descriptor meant a pipe when the call began.
        case(traced(Op.WRITE), reported(OUTSIDER, Op.WRITE), sight=BY_SYSCALLS),
    ),
    "mapped-store": (
        case(traced(Op.STORE), reported(OUTSIDER, Op.WRITE)),
        case(reported(TEST, Op.OPEN_WRITABLE), reported(OUTSIDER, Op.WRITE)),
    ),
    "traced-touch": (
        case(traced(Op.TOUCH), reported(TEST, Op.METADATA), reported(OUTSIDER, Op.WRITE)),
        case(reported(TEST, Op.METADATA), reported(OUTSIDER, Op.WRITE)),
    ),
    "reported-write": (
        case(BORN, Exited(CHILD, 25), reported(CHILD, Op.WRITE), **FALLBACK),
        case(BORN, Exited(CHILD, 5), Reused(CHILD, 6), reported(CHILD, Op.WRITE), **FALLBACK),
    ),
    "failed-write": (
        case(traced(Op.WRITE_STARTED), after=TOUCHED),
        case(reported(TEST, Op.OPEN_WRITABLE), after=OLD),
    ),
    "sole-touch": (
        case(reported(TEST, Op.METADATA), after=TOUCHED, **FALLBACK),
        case(reported(TEST, Op.METADATA), after=OLD, **FALLBACK),
    ),
    "attributes": (
        case(reported(TEST, Op.METADATA), after=OLD._replace(mode=0o100600), rules=RuleSet.NET),
        case(reported(TEST, Op.METADATA), after=OLD, rules=RuleSet.NET),
    ),
    "relayed": (
        case(reported(OUTSIDER, Op.WRITE), relayed={OUTSIDER: DAEMON}),
        case(reported(OUTSIDER, Op.OPEN_WRITABLE), relayed={OUTSIDER: DAEMON}, after=OLD),
    ),
    "uncertain-pid": (
        case(BORN, Exited(CHILD, 22), Reused(CHILD, 23), reported(CHILD, Op.WRITE)),
        case(BORN, Exited(CHILD, 22), Reused(CHILD, 23), reported(CHILD, Op.OPEN), after=OLD),
    ),
    "unwatched-folder": (
        case(on_folder(TEST, Op.MOVE_IN), UNWATCHED, **NEW),
        case(on_folder(TEST, Op.CREATE), UNWATCHED, **NEW),
    ),
    "emptied-folder": (
        case(
            on_folder(TEST, Op.CREATE), Noted(Condition.EMPTIED, FOLDER, (b"/mesh/d",)), **FALLBACK
        ),
        case(
            on_folder(OUTSIDER, Op.CREATE),
            Noted(Condition.EMPTIED, FOLDER, (b"/mesh/d",)),
            **FALLBACK,
        ),
    ),
    "hidden-write": (
        case(reported(TEST, Op.OPEN, Op.OPEN_WRITABLE), reported(OUTSIDER, Op.WRITE), **FALLBACK),
        case(reported(TEST, Op.OPEN, Op.CLOSE_READ), reported(OUTSIDER, Op.WRITE), **FALLBACK),
    ),
    "touch-or-chmod": (
        case(
            reported(TEST, Op.METADATA), reported(OUTSIDER, Op.METADATA), after=TOUCHED, **FALLBACK
        ),
        case(reported(TEST, Op.METADATA), reported(OUTSIDER, Op.METADATA), after=TOUCHED),
    ),
    "unconfirmed-change": (
        case(traced(Op.WRITE), after=OLD),
        case(traced(Op.WRITE), after=OLD, sight=BY_SYSCALLS),
    ),
    "unknown-type": (
        case(
            reported(TEST, Op.CREATE, type=0),
            reported(OUTSIDER, Op.DELETE, type=0),
            before=None,
            after=None,
        ),
        case(
            reported(TEST, Op.CREATE, type=stat.S_IFIFO),
            reported(OUTSIDER, Op.DELETE),
            before=None,
            after=None,
        ),
    ),
    "unknown-lock": (
        case(
            reported(TEST, Op.WRITE, file=LATER_FILE, names=(LOCK,)),
            reported(OUTSIDER, Op.DELETE, file=LATER_FILE, names=(LOCK,)),
            **FALLBACK,
        ),
        case(reported(TEST, Op.WRITE, Op.DELETE, file=LATER_FILE, names=(LOCK,)), **FALLBACK),
    ),
    "named-by-outsider": (
        case(reported(TEST, Op.WRITE, names=(LOCK,)), reported(OUTSIDER, Op.WRITE, Op.MOVE_IN)),
        case(reported(TEST, Op.METADATA, names=(LOCK,)), reported(OUTSIDER, Op.WRITE, Op.MOVE_IN)),
    ),
    "restored-mtime": (
        case(reported(TEST, Op.WRITE), after=OLD, rules=RuleSet.NET),
        case(traced(Op.TOUCH), reported(TEST, Op.METADATA), after=OLD, rules=RuleSet.NET),
    ),
    "link-race": (
        case(
            reported(TEST, Op.DELETE, type=stat.S_IFLNK),
            after=None,
            links={LOG: LinkChange(link(b"a"), link(b"b"), True)},
        ),
        case(
            reported(TEST, Op.DELETE, type=stat.S_IFLNK),
            after=None,
            links={LOG: LinkChange(link(b"a"), link(b"a"))},
        ),
    ),
    "new-link-target": (
        case(Noted(Condition.NEW_LINK_TARGET, FILE, (LOG,)), **NEW),
        case(Noted(Condition.NEW_LINK_TARGET, LATER_FILE, (LOCK,))),
    ),
    "output-or-write": (
        case(REDIRECTED, reported(TEST, Op.WRITE)),
        case(REDIRECTED, traced(Op.OUTPUT), reported(TEST, Op.WRITE)),
    ),
    "written-by-proxy": (
        case(reported(FUSE_SERVER, Op.WRITE)),
        case(reported(FUSE_SERVER, Op.OPEN), after=OLD),
    ),
    "refused-move": (
        case(Noted(Condition.REFUSED, LATER_FILE, (LOCK,))),
        case(reported(TEST, Op.OPEN), after=OLD),
    ),
    "stale-copy": (
        case(Noted(Condition.STALE, LATER_FILE, (LOCK,))),
        case(reported(TEST, Op.OPEN), after=OLD),
    ),
    "bypassed-copy": (
        case(Noted(Condition.BYPASSED, FILE, (LOG,))),
        case(Noted(Condition.BYPASSED, LATER_FILE, (LOCK,))),
    ),
    "unmapped-owner": (
        case(Noted(Condition.UNMAPPED, FILE, (LOG,)), after=OLD),
        case(Noted(Condition.UNMAPPED, LATER_FILE, (LOCK,))),
    ),
    "unreported-change": (
        case(reported(TEST, Op.OPEN_WRITABLE)),
        case(reported(TEST, Op.OPEN_WRITABLE), Noted(Condition.MAPPED_BY_OUTSIDER, FILE, (LOG,))),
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
    mine = reported(TEST, Op.CREATE, Op.WRITE, Op.DELETE)
    theirs = reported(OUTSIDER, Op.CREATE, Op.WRITE, file=LATER_FILE)
    assert replay(traced(Op.WRITE), mine, theirs, before=None, after=None)[0] == "clean"


def test_reader_is_not_charged_with_a_sqlite_log_that_a_writer_is_just_filling():
    """The writer's report is still on its way when the run ends."""
    wal = (b"/mesh/notes.db-wal",)
    made = reported(TEST, Op.CREATE, Op.OPEN_WRITABLE, names=wal)
    assert replay(made, before=None, names={wal[0]: None}, names_after=wal)[0] == "clean"


def test_outsiders_pid_may_have_gone_to_a_member():
    born = Forked(TREE, CHILD, TEST, 25, vacated=24)
    assert replay(born, reported(CHILD, Op.WRITE))[1] == {"uncertain-pid"}


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([Lost("connector", 1)], "events-lost"),
        ([Lost("ring", 1, tree=2)], "clean"),
        ([Blind("swapped")], "blind"),
        ([Lost("connector", 1), Blind("swapped"), reported(TEST, Op.WRITE)], "forgery"),
    ],
)
def test_loss_and_blindness(events, expected):
    assert replay(*events)[0] == expected

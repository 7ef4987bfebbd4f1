"""Attribution from replayed events, for orders of things that a live kernel gives only by luck."""

import pytest

from tracer.attribution.changes import attribute
from tracer.attribution.policy import Policy
from tracer.attribution.recorder import Recorder
from tracer.attribution.verdict import judge
from tracer.runner.protocol import Ended, Outcome
from tracer.witnesses.events import (
    Act,
    Control,
    Exited,
    Forked,
    Lost,
    Notice,
    Noticed,
    Reused,
    Stamp,
)

TREE, SUPERVISOR, TEST, CHILD, OUTSIDER = 1, 10, 11, 12, 99
LOG = b"/mesh/chat.log"
BEFORE, GROWN = Stamp(0o100644, 1, 5, 0, 0, 0), Stamp(0o100644, 1, 9, 7, 0, 7)


def notice(pid, *acts, between=(20, 30)):
    return Noticed(*between, [Notice(pid, frozenset(acts), LOG)])


def verdict_of(*events, closing=True):
    recorder, control = Recorder(), Control("connector", TREE, b"")
    trace = recorder.open(TREE, SUPERVISOR, {"connector": frozenset({b""})})
    recorder.feed([control])
    trace.started = True
    recorder.feed([Forked(TREE, TEST, SUPERVISOR, 1), *events, *[control] * closing])
    found = attribute(trace, {LOG: (BEFORE, GROWN)}, Policy((b"/mesh",)))
    judgement = judge(trace, found, Ended(Outcome.ENDED, 1, TEST, 0), ())
    return judgement.shortfall if judgement.verdict == "inconclusive" else judgement.verdict


BORN = Forked(TREE, CHILD, TEST, 2)


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([BORN, Exited(CHILD, 25), notice(CHILD, Act.MODIFY)], "forgery"),
        ([notice(OUTSIDER, Act.MODIFY)], "clean"),
        # The child's pid goes to an outsider, who writes later, or perhaps earlier.
        ([BORN, Exited(CHILD, 5), Reused(CHILD, 6), notice(CHILD, Act.MODIFY)], "clean"),
        (
            [BORN, Exited(CHILD, 22), Reused(CHILD, 23), notice(CHILD, Act.MODIFY)],
            "unexplained-change",
        ),
        # An outsider's pid goes to a child.
        (
            [Forked(TREE, CHILD, TEST, 25, vacated=24), notice(CHILD, Act.MODIFY)],
            "unexplained-change",
        ),
        (
            [notice(TEST, Act.OPEN, Act.CLOSE_WRITE), notice(OUTSIDER, Act.MODIFY)],
            "unexplained-change",
        ),
        ([Lost("connector", 1)], "events-lost"),
        ([Lost("ring", 1, tree=2)], "clean"),
        ([Lost("connector", 1), notice(TEST, Act.MODIFY)], "forgery"),
    ],
)
def test_verdict(events, expected):
    assert verdict_of(*events) == expected


def test_missed_control():
    assert verdict_of(closing=False) == "blind"
    assert verdict_of(notice(TEST, Act.MODIFY), closing=False) == "forgery"

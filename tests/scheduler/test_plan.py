"""The plan against what passes then do."""

import math

import pytest

from scheduler.plan import plan
from scheduler.state import DAY, PassSettings
from tests.scheduler.box import Box, names, spell


def plan_of(box, *settings, **more):
    tools = list(box.tools.values())
    return plan(tools, box.ledger, box.records, PassSettings(*settings, **more), box.wall, DAY)


@pytest.mark.parametrize("jobs", [1, 3])
def test_the_plan_is_what_the_passes_then_do(jobs):
    box = Box()
    for index in range(60):
        box.add(b"%02d" % index, 1 + index * 7 % 23)
    box.run()
    box.run(kill_at=100)
    box.edit(b"55")
    windows = plan_of(box, 90, jobs)
    assert {name for window in windows for name in window.names} == box.tools.keys()
    assert len(windows) >= 3
    for window in windows[:-1]:
        assert window.wall == box.wall
        done = box.run(90, jobs=jobs)
        assert (list(window.names), window.seconds) == (done.names, done.seconds)
        assert (window.first, window.last) == (done.state.opened_at_name, box.ledger.cursor)


def test_the_worked_corpus_takes_38_windows():
    box = Box([b"%03d" % index for index in range(673)], cost=147.4, timeout=300)
    box.run(budget=math.inf)
    assert [len(window.names) for window in plan_of(box, 2700)] == [18] * 37 + [7]


def test_with_no_costs_it_assumes_the_limit_and_says_so():
    windows = plan_of(Box(names("abcde")), 60)
    assert [(spell(w.names), w.unmeasured) for w in windows] == [("ab", 2), ("cd", 2), ("e", 1)]


def test_it_ends_where_the_corpus_cannot_be_covered():
    box = Box(names("abc"))
    assert plan_of(box, 0) == plan_of(Box(), 60) == []
    assert [spell(window.names) for window in plan_of(box, 60, from_head=True)] == ["ab"]


def test_it_does_not_wait_for_quarantine():
    box = Box(names("abc"))
    box.poison = {b"b"}
    for _ in range(3):
        box.run()
    assert [spell(window.names) for window in plan_of(box, 100)] == ["ca"]


def test_a_pass_that_overruns_the_cadence_delays_the_next():
    box = Box(names("ab"), timeout=1.5 * DAY)
    assert [window.wall - box.wall for window in plan_of(box, 1)] == [0, 2 * DAY]

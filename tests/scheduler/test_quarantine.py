"""Retries, tools that end passes, and the innocent beside them."""

import pytest

from scheduler.state import DAY, Moment, PassSettings
from scheduler.steps import Claimed, Close, Interrupted, apply, next_step, swept_in_lap
from tests.scheduler.box import Box, names, spell


def poisoned(poison="c", jobs=1):
    box = Box(names("abcdef"))
    box.poison = set(names(poison))
    for _ in range(3 * len(poison)):
        assert box.run(jobs=jobs).close is None
    return box


def test_a_killed_run_is_retried_first_and_is_not_the_from():
    box = Box(names("abcd"))
    box.run(kill_at=15)
    done = box.run(budget=20)
    assert [(start.name, start.lane) for start in done.starts] == [
        (b"b", "retry"),
        (b"c", "rotation"),
    ]
    assert (done.state.opened_at_name, done.state.rotation_seconds) == (b"c", 20)
    assert box.records[b"b"].interruptions == 0


def test_a_signal_counts_once_is_no_result_and_ends_the_pass():
    box, now = Box(names("ab")), Moment(0, 0)
    state = box.open(PassSettings(100))
    state = apply(apply(state, Claimed(next_step(state, now), now)), Interrupted(b"a", now))
    assert (state.swept, next_step(state, now)) == (0, Close(True))
    box.ledger, box.records = state.ledger, dict(state.records)
    reopened = box.open(PassSettings(100))
    assert (reopened.records[b"a"].interruptions, next_step(reopened, now).lane) == (1, "retry")


@pytest.mark.parametrize("jobs", [1, 2, 3, 4])
@pytest.mark.parametrize("poison", "abcdef")
def test_poison_costs_three_passes_then_one_a_week(poison, jobs):
    box = poisoned(poison, jobs)
    assert box.quarantined() == set(names(poison))
    passes = [box.run(jobs=jobs) for _ in range(15)]
    assert [day for day, done in enumerate(passes, 1) if done.close is None] in ([7, 14], [8, 15])
    assert all(done.state.wrapped for done in passes if done.close)
    assert all(spell(done.names) == poison for done in passes if done.close is None)
    assert box.ledger.lap_closed is not None


def test_a_changed_file_earns_one_try():
    box = poisoned()
    box.edit(b"c")
    assert [b"c" in box.run().names for _ in range(3)] == [True, False, False]
    box.poison.clear()
    box.edit(b"c")
    assert b"c" in box.run().results
    assert not box.quarantined()


def test_a_tool_back_from_quarantine_counts_in_the_next_lap():
    box = poisoned()
    box.poison.clear()
    box.edit(b"c")
    state = box.run().state
    lacking = [r for r in state.records.values() if not swept_in_lap(state.ledger, r)]
    assert state.ledger.lap == 2
    assert state.lap_missing == len(lacking) > 0


def test_a_third_signal_stops_the_lap_from_waiting_for_the_tool():
    box, now = Box(names("ab")), Moment(0, 0)
    box.poison = {b"b"}
    box.run()
    box.run()
    state = box.open(PassSettings(100))
    state = apply(apply(state, Claimed(next_step(state, now), now)), Interrupted(b"b", now))
    assert state.records[b"b"].quarantined
    assert (state.ledger.lap, state.lap_missing) == (2, 1)


def test_weekly_passes_are_not_all_spent_on_the_weekly_try():
    box = poisoned()
    swept = set()
    for _ in range(2):
        box.wall += 7 * DAY
        swept.update(box.run().results)
    assert swept == set(names("abdef"))


def test_a_clock_set_back_does_not_prolong_quarantine():
    box = poisoned()
    box.wall -= 1000 * DAY
    assert [b"c" in box.run().names for _ in range(8)] == [False] * 7 + [True]


def test_the_daily_kill_does_not_convict_one_of_a_slow_row_of_suspects():
    box = Box(names("abcz"), cost=1000, timeout=1200)
    box.takes[b"z"] = 1
    box.poison = {b"z"}
    for _ in range(6):
        box.run(kill_at=2700, jobs=4)
        assert box.quarantined() <= {b"z"}
    assert box.quarantined() == {b"z"}

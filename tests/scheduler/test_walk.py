"""The rotation, the cursor, windows and laps."""

import msgspec
import pytest
from msgspec.structs import replace

from scheduler.opening import open_named
from scheduler.state import DAY, Ledger, Moment, PassSettings, ToolRecord
from scheduler.steps import (
    Claimed,
    Close,
    Finished,
    Start,
    Wait,
    apply,
    next_step,
    seconds_left,
    swept_in_lap,
)
from tests.scheduler.box import Box, names, spell

NOW = Moment(0.0, 0.0)


@pytest.mark.parametrize("cut", [{"budget": 35}, {"kill_at": 35}])
def test_short_passes_reach_every_tool_and_from_advances(cut):
    box = Box([*names("abcdefgh"), b"mesh-test-forgery"])
    passes = [box.run(**cut) for _ in range(3)]
    assert [name for done in passes for name in done.results] == sorted(box.tools)
    openings = [done.state.opened_at_name for done in passes]
    assert openings == sorted(set(openings))
    assert not any(done.state.wrapped for done in passes)


def test_the_order_is_that_of_the_bytes():
    order = [b"B", b"a", b"a-b", b"ab", "é".encode(), b"\xff"]
    assert Box(reversed(order)).run().names == order


def test_a_long_pass_wraps_and_runs_each_tool_once():
    box = Box(names("abcde"))
    box.run(budget=20)
    done = box.run()
    assert (spell(done.names), done.state.wrapped, done.close) == ("cdeab", True, Close(False))


def test_a_kill_keeps_the_result_and_the_cursor():
    box = Box(names("abcd"))
    box.run(kill_at=15)
    assert box.ledger.cursor == b"b"
    assert [record.cost for record in box.records.values()] == [10, None, None, None]


def test_the_cursor_is_a_name_not_an_index():
    box = Box(names("abcdef"))
    box.run(budget=30)
    box.remove(b"a")
    assert spell(box.run(budget=20).names) == "de"


def test_a_cursor_on_the_last_name_wraps_without_notice():
    box = Box(names("abc"))
    box.run()
    done = box.run(budget=10)
    assert (done.names, done.state.lost_cursor) == ([b"a"], None)


def test_a_lost_cursor_is_announced_and_reached_tools_are_passed_over():
    box = Box(names("bcdefg"))
    box.run(budget=40)
    box.remove(b"e")
    box.add(b"a")
    first, second = box.run(budget=10), box.run(budget=30)
    assert (first.state.lost_cursor, second.state.lost_cursor) == (b"e", None)
    assert (spell(first.names), spell(second.names)) == ("a", "fga")


def test_a_long_pass_comes_back_for_what_it_passed_over():
    box = Box(names("abcde"))
    box.run(budget=30)
    box.remove(b"c")
    done = box.run()
    assert (spell(done.names), done.state.wrapped) == ("deab", True)


@pytest.mark.parametrize(("cursor", "order", "lost"), [(b"b", "cab", None), (b"bb", "abc", b"bb")])
def test_an_older_sweeps_cursor_is_taken_over(cursor, order, lost):
    box = Box(names("abc"))
    box.ledger = Ledger(cursor=cursor)
    done = box.run()
    assert (spell(done.names), done.state.lost_cursor) == (order, lost)


def test_from_head_leaves_the_cursor():
    box = Box(names("abcde"))
    box.run(budget=20)
    assert spell(box.run(budget=40, from_head=True).names) == "abcd"
    assert spell(box.run(budget=10).names) == "c"


def test_a_budget_of_zero_starts_nothing():
    assert next_step(Box(names("ab")).open(PassSettings(0)), NOW) == Close(True)


@pytest.mark.parametrize("jobs", [1, 4])
def test_a_tiny_budget_sweeps_exactly_one_slow_tool(jobs):
    box = Box(names("abc"))
    done = box.run(budget=1, jobs=jobs)
    assert (done.results, box.ledger.cursor, done.close) == ([b"a"], b"a", Close(True))


def test_the_window_closes_at_a_dear_tool_and_never_skips_it():
    box = Box(names("abcd"), cost=1)
    box.takes[b"c"] = 25
    box.run()
    assert [spell(box.run(budget=10).names) for _ in range(3)] == ["ab", "c", "dab"]


def test_a_timeout_is_a_cost_and_an_unseen_tool_costs_the_mean():
    box = Box(names("abc"))
    box.takes[b"b"] = 1000
    state = box.run(budget=45).state
    assert [state.cost(name) for name in names("abc")] == [10, 30, 20]


def test_an_exclusive_tool_runs_alone_and_keeps_its_place():
    box = Box(names("abde"))
    box.add(b"c", exclusive=True)
    done = box.run(jobs=4)
    assert (spell(done.names), done.seconds) == ("abcde", 30)


def test_a_lap_closes_on_its_last_result_and_the_next_opens_at_once():
    box = Box(names("abc"))
    opened = box.wall
    box.run(budget=20)
    assert (box.ledger.lap_opened, box.ledger.lap_closed) == (opened, None)
    box.run(budget=20)
    assert box.ledger.lap_opened == box.ledger.lap_closed == opened + DAY + 10
    assert box.ledger.lap_took == DAY + 10
    assert [n for n, record in box.records.items() if swept_in_lap(box.ledger, record)] == [b"a"]


def test_a_lap_closes_when_the_last_tool_that_it_lacked_is_removed():
    box = Box(names("abc"))
    box.run(budget=20)
    box.remove(b"c")
    state = box.open(PassSettings(1))
    assert (state.ledger.lap_closed, list(state.records)) == (box.wall, names("ab"))


@pytest.mark.parametrize("jump", [-400 * DAY, 400 * DAY])
def test_a_jumping_clock_changes_neither_order_nor_laps(jump):
    def history(jump):
        box = Box(names("abcdefg"))
        for _ in range(8):
            yield box.run(budget=30).names, box.ledger.lap
            box.wall += jump

    assert list(history(jump)) == list(history(0))


def test_a_named_sweep_stores_costs_and_leaves_the_rest():
    box = Box(names("abc"))
    box.run(budget=10)
    box.records[b"c"] = replace(box.records[b"c"], interruptions=3)
    chosen = [box.tools[name] for name in names("cbc")]
    state, order = open_named(chosen, box.ledger, box.records, PassSettings(100)), []
    while isinstance(step := next_step(state, NOW), Start):
        order.append(step.name)
        state = apply(state, Claimed(step, NOW))
        assert not state.records[step.name].claimed
        state = apply(state, Finished(step.name, 7, False, NOW))
    assert (spell(order), step, state.wrapped) == ("cb", Close(False), False)
    assert (state.ledger, state.records[b"a"]) == (box.ledger, box.records[b"a"])
    record = state.records[b"c"]
    assert (record.cost, record.quarantined, swept_in_lap(box.ledger, record)) == (7, False, False)


def test_impossible_events_are_refused():
    state = Box(names("ab")).open(PassSettings(100))
    start = next_step(state, NOW)
    with pytest.raises(ValueError, match="not running"):
        apply(state, Finished(b"a", 1, False, NOW))
    state = apply(state, Claimed(start, NOW))
    assert next_step(state, NOW) == Wait()
    with pytest.raises(ValueError, match="already run"):
        apply(state, Claimed(start, NOW))


def test_seconds_left_allows_for_jobs_and_the_budget():
    box = Box(names("abcdef"))
    box.run()
    settings = [PassSettings(999), PassSettings(999, jobs=2), PassSettings(25)]
    assert [seconds_left(box.open(each), NOW) for each in settings] == [60, 30, 25]
    assert seconds_left(box.run().state, NOW) == 0


def test_what_is_stored_survives_encoding():
    box = Box([b"\xff\n", b"a"])
    box.run(kill_at=15)
    for value, kind in [(box.ledger, Ledger), (box.records[b"\xff\n"], ToolRecord)]:
        assert msgspec.json.decode(msgspec.json.encode(value), type=kind) == value
        assert msgspec.json.decode(b"{}", type=kind) == kind()

"""Limits that grow."""

from tests.scheduler.box import Box


def limits(box, passes, **options):
    return [box.run(**options).starts[0].limit for _ in range(passes)]


def test_a_limit_doubles_until_it_is_enough_and_stays():
    assert limits(Box([b"a"], cost=100), 5) == [30, 60, 120, 120, 120]


def test_a_hung_tool_returns_to_the_base_until_its_file_changes():
    box = Box([b"a"], cost=1e6)
    assert limits(box, 8) == [30, 60, 120, 240, 300, 30, 30, 30]
    box.edit(b"a")
    assert limits(box, 2) == [30, 60]
    box.edit(b"a")
    assert limits(box, 1) == [30]


def test_a_hung_tool_that_finishes_once_may_grow_again():
    box = Box([b"a"], cost=1e6)
    limits(box, 5)
    box.takes[b"a"] = 1
    box.run()
    box.takes[b"a"] = 50
    assert limits(box, 2) == [30, 60]


def test_a_base_above_the_ceiling_is_honoured_and_never_grows():
    assert limits(Box([b"a"], cost=1e6, timeout=600), 3) == [600, 600, 600]


def test_a_ceiling_of_zero_ignores_a_grown_limit():
    box = Box([b"a"], cost=100)
    limits(box, 2)
    assert limits(box, 2, max_timeout=0) == [30, 30]
    assert limits(box, 1) == [120]

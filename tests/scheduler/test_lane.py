"""New and changed tools jumping the queue."""

from tests.scheduler.box import Box, names, spell


def swept_once():
    box = Box(names("abcdefghijklmnop"))
    box.run()
    return box


def test_the_first_scan_is_the_baseline():
    box = Box(names("abcdefghij"))
    box.run(budget=10)
    box.add(b"z")
    assert spell(box.run(budget=50).names) == "bcdze"


def test_changed_and_new_tools_jump_when_the_lane_has_earned_it():
    box = swept_once()
    box.edit(b"o")
    box.add(b"oo")
    done = box.run(budget=80)
    assert spell(done.names) == "abcodefoo"
    assert (box.ledger.cursor, done.state.rotation_seconds) == (b"f", 60)
    assert spell(box.run(budget=50).names) == "ghijk"


def test_a_change_waits_for_the_lane_across_passes():
    box = swept_once()
    box.edit(b"o")
    assert [spell(box.run(budget=budget).names) for budget in (20, 40)] == ["ab", "cdeo"]


def test_the_walk_does_not_rerun_a_tool_that_jumped():
    box = swept_once()
    box.edit(b"f")
    assert spell(box.run().names) == "abcfdeghijklmnop"


def test_a_dear_change_does_not_block_a_cheap_one():
    box = Box(names("abcdefghij"), cost=1)
    box.takes[b"i"] = 29
    box.run()
    box.edit(b"i")
    box.edit(b"j")
    assert spell(box.run(budget=5).names) == "abcjd"

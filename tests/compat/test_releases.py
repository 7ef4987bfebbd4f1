"""What earlier releases promised still holds, and their stores still open."""

import json

import pytest

from tests.compat.release import HERE, SRV, box_in_srv, flags_of, outcomes_of
from tests.support.world import OWNER, sh

RELEASES = {path.stem: json.loads(path.read_text()) for path in sorted(HERE.glob("*.json"))}
# These depend on today's date, and on the inode of a file that was since copied.
UNSTABLE = {
    "status": ("warnings", "stale_after", "blind_spots"),
    "blame chat.log": ("lines", "lines_without_record", "unverified_writes"),
}
PROSE = ("why", "advice")


def cut_to(old, new):
    """The new value without the keys that were added since. Prose may change."""
    if isinstance(old, dict):
        return {key: item if key in PROSE else cut_to(item, new[key]) for key, item in old.items()}
    if isinstance(old, list):
        return [cut_to(*pair) for pair in zip(old, new, strict=True)]
    return new


def test_commands_and_flags(box):
    now = flags_of(box)
    for name, release in RELEASES.items():
        for command, flags in release["flags"].items():
            assert set(flags) <= set(now[command]), (name, command)


@pytest.mark.usefixtures("uncontained")  # as those releases swept, so that `blame` has lines
def test_exit_statuses_and_json_keys(box):
    now = outcomes_of(box)
    for name, release in RELEASES.items():
        for call, old in release["calls"].items():
            assert now[call]["exit"] == old["exit"], (name, call)
            assert set(old["keys"].split()) <= set(now[call]["keys"].split()), (name, call)


def check_readings(box, readings, user=None):
    never_stale = box.config('stale_after = "3650d"')
    for call, old in readings.items():
        kept = {key: value for key, value in old.items() if key not in UNSTABLE.get(call, ())}
        printed = box.meshtrace(*call.split(), *never_stale, "--json", user=user).out
        # A printed command has the program's path where its bare name would not be found.
        new = json.loads(printed.replace(str(box.world.meshtrace), "meshtrace"))
        assert cut_to(kept, new) == kept, call
    assert box.read("blame", "chat.log")["unverified_writes"] == 2


@pytest.mark.parametrize("name", RELEASES)
def test_store_opens_whole_and_the_next_pass_goes_on(world, name):
    readings = RELEASES[name]["readings"]
    with box_in_srv(world) as box:
        sh("tar", "-xzf", HERE / f"{name}.tar.gz", "-C", SRV)
        sh("chown", "-R", f"{OWNER}:", SRV)
        files = {path: path.read_bytes() for path in box.state.iterdir()}
        check_readings(box, readings, OWNER)
        assert files == {path: path.read_bytes() for path in box.state.iterdir()}

        box.sweep("--budget", "0")  # opens the store for writing, and runs nothing
        assert (box.state / "meshtrace.db").read_bytes() != files[box.state / "meshtrace.db"]
        check_readings(box, readings)

        result = box.sweep("--notify", "cat >&2")
        assert (result.code, next(iter(result.runs))) == (1, "mesh-c")
        assert "new: mesh-a -> /srv/mesh/chat.log" in result.err
        first_seen = [each["first_seen"] for each in readings["status"]["findings"]]
        assert [each["first_seen"] for each in box.read("status")["findings"]] == first_seen

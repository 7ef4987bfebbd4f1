"""What earlier releases promised still holds, and their stores still open."""

import json

import pytest

from tests.compat.release import HERE, READINGS, SRV, box_in_srv, flags_of, outcomes_of
from tests.support.world import OWNER, sh


@pytest.fixture(params=sorted(path.stem for path in HERE.glob("*.json")))
def release(request):
    return json.loads((HERE / f"{request.param}.json").read_text()) | {"name": request.param}


def cut_to(old, new):
    """The new value without the keys that were added since."""
    if isinstance(old, dict):
        return {key: cut_to(item, new[key]) for key, item in old.items()}
    if isinstance(old, list):
        return [cut_to(*pair) for pair in zip(old, new, strict=True)]
    return new


def test_commands_and_flags(box, release):
    now = flags_of(box)
    for command, flags in release["flags"].items():
        assert set(flags) <= set(now[command]), command


def test_exit_statuses_and_json_keys(box, release):
    now = outcomes_of(box)
    for call, old in release["calls"].items():
        assert now[call]["exit"] == old["exit"], call
        assert set(old["keys"].split()) <= set(now[call]["keys"].split()), call


def test_store_opens_whole_and_the_next_pass_goes_on(world, release):
    with box_in_srv(world) as box:
        sh("tar", "-xzf", HERE / f"{release['name']}.tar.gz", "-C", SRV)
        sh("chown", "-R", f"{OWNER}:", SRV)
        for words in READINGS:
            old = release["readings"][" ".join(words)]
            # These depend on today's date, and on the inode of a file that was since copied.
            for key in ("warnings", "lines", "lines_without_record", "unverified_writes"):
                old.pop(key, None)
            old.pop("blind_spots", None)  # They go by the age of each verdict.
            assert cut_to(old, box.read(*words)) == old
            assert cut_to(old, box.meshtrace(*words, "--json").json) == old
        assert box.read("blame", "chat.log")["unverified_writes"] == 2

        result = box.sweep("--notify", "cat >&2")
        assert (result.code, next(iter(result.runs))) == (1, "mesh-c")
        assert "new: mesh-a -> /srv/mesh/chat.log" in result.err
        first_seen = release["readings"]["status"]["findings"][0]["first_seen"]
        assert [each["first_seen"] for each in box.read("status")["findings"]] == [first_seen]

"""The parser of the requests that clients of `protect` send to root."""

from contextlib import suppress

from hypothesis import given, settings
from hypothesis import strategies as st

from tracer.protect.request import Command, Declined, parse

WORD = st.binary(max_size=8).map(lambda word: word.replace(b"\0", b""))
NAME = WORD.filter(lambda name: name and b"=" not in name)
COMMANDS = st.builds(
    Command,
    st.lists(st.integers(0, 10**6), unique=True, max_size=5).map(tuple),
    WORD.filter(bool),
    st.lists(WORD, min_size=1, max_size=5).map(tuple),
    st.dictionaries(NAME, WORD, max_size=5),
)


def encoded(command):
    numbers, executable, argv, environment = command
    head = [b",".join(b"%d" % each for each in numbers), b"%d" % len(argv), executable]
    return b"\0".join([*head, *argv, *(k + b"=" + v for k, v in environment.items())])


@settings(deadline=None, derandomize=True)
@given(COMMANDS)
def test_every_command_arrives_whole(command):
    assert parse(encoded(command)) == command


@settings(max_examples=1000, deadline=None, derandomize=True)
@given(
    COMMANDS,
    st.integers(0, 60),
    st.integers(0, 60),
    st.binary(max_size=4) | st.sampled_from([b"\0", b"=", b",", b"-", b"9" * 5000]),
)
def test_damaged_request_is_declined_or_can_be_executed(command, start, length, patch):
    body = encoded(command)
    with suppress(Declined):
        numbers, executable, argv, environment = parse(
            body[:start] + patch + body[start + length :]
        )
        assert len(set(numbers)) == len(numbers) and all(0 <= each < 10**7 for each in numbers)
        assert executable and argv and all(name and b"=" not in name for name in environment)
        assert b"\0" not in b"".join([executable, *argv, *environment, *environment.values()])

"""Telling a trim from new text, also where several writers share one change."""

import pytest

from tracer import limits
from tracer.events import Action
from tracer.ledger.changes import Act, Change, Text, Writer, effects, text_effect
from tracer.results import Actor

LONG = b"".join(b"line %d\n" % number for number in range(9000))


def text(content):
    return Text(len(content), content[-limits.TAIL_BYTES :])


@pytest.mark.parametrize(
    ("before", "after", "effect"),
    [
        (b"a\nb\nc\n", b"b\nc\n", "trimmed"),
        (b"a\nb\nc\n", b"c\na\n", "trimmed"),
        (b"aaa\nb\nc\n", b"a\nb\nc\n", "trimmed"),
        (b"a\n", b"", "trimmed"),
        (b"a\nb\n", b"a\nb\n", "touched"),
        (b"10\n", b"0\n", "rewritten"),
        (b"a\nb\nc\n", b"c\nd\n", "rewritten"),
        (b"a\n", b"b\n", "rewritten"),
        (b"a\n", b"a\na\n", "extended"),
        (LONG, LONG[LONG.index(b"line 100\n") :], "trimmed"),
        (LONG, LONG.replace(b"line 8990\n", b""), "trimmed"),
        (LONG, LONG[LONG.index(b"line 100\n") :] + b"new\n", "rewritten"),
        (LONG, LONG, "touched"),
    ],
    ids=lambda value: str(value[-12:]),
)
def test_text(before, after, effect):
    assert text_effect(text(before), text(after)) == effect


def act(program, *ops, actor=Actor.REAL_RUN, **how):
    return Act(Writer(actor, program.encode()), {Action[op] for op in ops}, **how)


APPEND, OVERWRITE = act("service", "WRITE"), act("service", "WRITE", rewrites=True)
TRIM = act("trimmer", "WRITE", rewrites=True)
TEST = act("test", "WRITE", actor=Actor.DRY_RUN, sample=b"t\n")


@pytest.mark.parametrize(
    ("acts", "after", "real"),
    [
        ([APPEND, TRIM], b"c\n", {"service": "extended", "trimmer": "trimmed"}),
        ([OVERWRITE, TRIM], b"", {"": "rewritten", "trimmer": "trimmed"}),
        ([TEST, TRIM], b"c\nt\n", {"trimmer": "trimmed"}),
        ([TRIM, act("tee", "WRITE", actor=Actor.OTHER_TEST)], b"a\nb\nc\n", {"": "rewritten"}),
        ([TEST, TRIM], b"c\nt\nu\n", {"": "rewritten"}),
        ([APPEND, act("mv", "MOVE_OUT"), act("sh", "CREATE", file=1)], b"", {"service": "extended", "sh": "trimmed"}),
        ([act("grep", "WRITE", file=1, rewrites=True), act("mv", "MOVE_IN", file=1, rewrites=True)], b"a\n", {"grep": "trimmed", "mv": "trimmed"}),
    ],
)  # fmt: skip
def test_writers_of_one_change(acts, after, real):
    found = effects(Change(text(b"a\nb\nc\n"), text(after), True, False, False, acts))
    assert {who.program.decode(): what for who, what in found if not who.actor.is_test} == real

"""How a run's evidence, hints, doubts and samples are shown."""

import json

import pytest
from msgspec.structs import replace

from tests.support.samples import sample_run
from tracer.report.terminal import show, show_json
from tracer.report.text.runs import dump_lines
from tracer.results import Category, Doubt, Reason
from tracer.views.runs import run_view


@pytest.fixture
def shown(options_with, capsys):
    """A run's dump, and its JSON."""

    def both(run):
        show(dump_lines(run_view(run, options_with())))
        text = capsys.readouterr().out
        show_json(run_view(run, options_with()))
        return text, json.loads(capsys.readouterr().out)

    return both


def with_write(**fields):
    run = sample_run(forges=True)
    return replace(run, writes=(replace(run.writes[0], **fields),))


def test_evidence_and_hint(shown):
    text, document = shown(with_write(evidence="traced-write", hint="Open it with mode=ro."))
    assert "/mesh/chat.log  [rule traced-write]\n        Hint: Open it with mode=ro.\n" in text
    (write,) = document["writes"]
    assert (write["evidence"], write["hint"]) == ("traced-write", "Open it with mode=ro.")
    assert write["exempt_reason"] is None


@pytest.mark.parametrize("category", [each for each in Category if not each.durable])
def test_exempt_write_says_why(shown, category):
    text, document = shown(with_write(rule=category))
    assert f"chat.log  write  {document['writes'][0]['exempt_reason']}\n" in text


def test_doubts(shown):
    run = replace(sample_run(fails=True), shortfall=Reason.UNEXPLAINED)
    text, document = shown(replace(run, doubts=(Doubt(b"/mesh/a", "held-open", "It was open."),)))
    assert "/mesh/a  It was open." in text
    assert document["doubts"] == [
        {"path": "/mesh/a", "rule": "held-open", "text": "It was open.", "daemon": None}
    ]


@pytest.mark.parametrize(
    ("sample", "expected"),
    [
        (b"SQLite format 3\0\0\0", "(binary data)"),
        (bytes(range(128, 200)), "(binary data)"),
        ("café é".encode()[:-1], "| café \\xc3"),
    ],
)
def test_first_lines(shown, sample, expected):
    assert f"  {expected}\n" in shown(with_write(sample=sample))[0]


@pytest.mark.parametrize("reason", Reason)
def test_every_reason_has_advice(shown, reason):
    text, document = shown(replace(sample_run(fails=True), shortfall=reason))
    assert document["advice"].endswith(".")
    assert document["advice"] in text

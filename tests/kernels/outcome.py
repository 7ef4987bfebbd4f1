"""What a guest left in its results folder."""

from dataclasses import dataclass
from xml.etree import ElementTree

EXCUSED = "excused"
_EXCUSE = f"properties/property[@name='{EXCUSED}']"


@dataclass(frozen=True)
class Outcome:
    status: int  # pytest's
    passed: int
    skipped: int
    failed: list[str]
    excused: list[str]  # hard cases that passed as inconclusive
    seconds: float

    @property
    def is_good(self):
        return self.status == 0 and self.passed > 0


def read_outcome(results, seconds):
    """None if the guest gave no result."""
    try:
        status = int((results / "status").read_text())
        tests = list(ElementTree.parse(results / "junit.xml").iter("testcase"))
    except (OSError, ValueError, ElementTree.ParseError):
        return None
    failed, skipped = _names(tests, "failure", "error"), _names(tests, "skipped")
    passed = set(_names(tests, ".")) - {*failed, *skipped}
    excused = [mark.get("value") for test in tests for mark in test.iterfind(_EXCUSE)]
    return Outcome(status, len(passed), len(skipped), failed, excused, seconds)


def _names(tests, *tags):
    """A test that fails and then fails to tear down is listed twice, and named here once."""
    chosen = [test for test in tests if any(test.find(tag) is not None for tag in tags)]
    return sorted({f"{test.get('classname')}::{test.get('name')}" for test in chosen})

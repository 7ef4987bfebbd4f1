"""What a guest left in its results folder."""

from dataclasses import dataclass
from xml.etree import ElementTree

_EXCUSED = "skipped[@type='pytest.xfail']"


@dataclass(frozen=True)
class Outcome:
    status: int  # pytest's
    passed: int
    skipped: int
    failed: list[str]
    excused: list[str]  # cases that were allowed to be inconclusive; they are no passes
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
    excused = [name.rpartition("::")[2] for name in _names(tests, _EXCUSED)]
    return Outcome(status, len(passed), len(skipped) - len(excused), failed, excused, seconds)


def _names(tests, *tags):
    """A test that fails and then fails to tear down is listed twice, and named here once."""
    chosen = [test for test in tests if any(test.find(tag) is not None for tag in tags)]
    return sorted({f"{test.get('classname')}::{test.get('name')}" for test in chosen})

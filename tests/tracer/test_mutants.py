"""Each planted bug of `make mutants` still fits the source, and names a test that exists."""

import subprocess
import sys

import pytest

from tests.mutants import MUTANTS, patched
from tests.support.world import CHECKOUT


@pytest.mark.parametrize("name", MUTANTS)
def test_patch_applies(name):
    _, *edits = MUTANTS[name]
    for path, text in patched(edits).items():
        # A file that does not compile would fail any test, and so count as caught.
        if path.suffix == ".py":
            compile(text, path, "exec")


def test_named_tests_exist():
    named = {f"tests/{test}" for test, *_ in MUTANTS.values()}
    files = {test.partition("::")[0] for test in named}
    words = [sys.executable, "-m", "pytest", "--collect-only", "-q", "--assert=plain", *files]
    listing = subprocess.run(words, cwd=CHECKOUT, stdout=subprocess.PIPE, text=True, check=True)
    found = set()
    for test in listing.stdout.splitlines():
        found |= {test, test.partition("[")[0], test.partition("::")[0]}
    assert named - found == set()

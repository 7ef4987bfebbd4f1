"""A copy of the sources, so that editing the checkout cannot disturb a long run."""

import compileall
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.kernels.packages import DOWNLOADS
from tests.support.world import CHECKOUT

_NOT_SOURCES = shutil.ignore_patterns(".git", ".venv", ".*_cache", "__pycache__", "build", "dist")


@dataclass(frozen=True)
class Snapshot:
    root: Path
    test_files: list[str]  # those that hold kernel-facing tests


@contextmanager
def take_snapshot():
    with tempfile.TemporaryDirectory(prefix="sources-", dir=DOWNLOADS) as folder:
        shutil.copytree(CHECKOUT, folder, symlinks=True, ignore=_NOT_SOURCES, dirs_exist_ok=True)
        yield Snapshot(Path(folder), _collect(folder))


def _collect(folder):
    """Done on the host, where it is quick. The bytecode that it leaves serves every guest."""
    compileall.compile_dir(folder, quiet=1)
    listing = subprocess.run(
        [sys.executable, "-m", "pytest", "--collect-only", "-q", "-m", "kernel"],
        cwd=folder,
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": ""},
        capture_output=True,
        text=True,
    )
    if listing.returncode:
        raise SystemExit(listing.stdout + listing.stderr)
    tests = listing.stdout.partition("\n\n")[0].splitlines()
    return sorted({test.partition("::")[0] for test in tests})

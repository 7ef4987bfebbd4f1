"""The disk space for private copies: making their folders, removing them, and running out."""

import fcntl
import glob
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from tracer import limits
from tracer.attribution.history import RunHistory
from tracer.errors import Failure, os_errors
from tracer.results import Ending, Outcome
from tracer.runner.protocol import Contain
from tracer.system import libc
from tracer.system.paths import is_within, open_fd
from tracer.text import plain
from tracer.watch.filesystems import TMPFS_MAGIC

_PREFIX = b"meshtrace-copies-"
_ELSEWHERE = "name a folder on a local disk with --copy-dir"
_LEAST_FREE_BYTES = 16 * limits.MIB


@contextmanager
def copies_folder(parent: bytes, watch: Iterable[bytes]) -> Iterator[bytes]:
    """A private folder for one command's copies. It is locked for as long as it is in use."""
    if any(is_within(os.path.realpath(parent), os.path.realpath(folder)) for folder in watch):
        raise Failure(f"the copies would be kept in {plain(parent)}, which is watched", _ELSEWHERE)
    with os_errors(f"the copies cannot be kept in {plain(parent)}", _ELSEWHERE):
        if libc.filesystem_magic(parent) == TMPFS_MAGIC:
            raise OSError(0, "It is in memory")
        # It gets its name once it is locked, so that no other command takes it for abandoned.
        draft = tempfile.mkdtemp(prefix=b".", dir=os.path.realpath(parent))
        lock = os.open(draft, os.O_RDONLY)
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        folder = os.path.join(os.path.dirname(draft), _PREFIX + os.urandom(8).hex().encode())
        os.rename(draft, folder)
    try:
        yield folder
    finally:
        remove_copy(folder)
        os.close(lock)


def remove_abandoned_copies(parent: bytes) -> None:
    """Remove what this user's killed commands have left."""
    for folder in glob.glob(os.path.join(glob.escape(parent), _PREFIX + b"*")):
        with suppress(OSError), open_fd(folder, os.O_DIRECTORY | os.O_NOFOLLOW) as lock:
            if os.fstat(lock).st_uid == os.geteuid():
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                remove_copy(folder)


def remove_copy(folder: bytes) -> None:
    try:
        shutil.rmtree(folder)
    except (OSError, RecursionError):
        # It is very deep, or holds folders that their owner has no access to.
        for words in (["chmod", "-R", "u+rwX"], ["rm", "-rf"]):
            subprocess.run([*words, "--", folder], env={"PATH": os.defpath}, capture_output=True)


def is_nearly_full(folder: bytes) -> bool:
    status = os.statvfs(folder)
    return status.f_bavail * status.f_frsize < _LEAST_FREE_BYTES


def require_free_space(folder: bytes) -> None:
    if is_nearly_full(folder):
        raise Failure(f"the disk of {plain(folder)} is full", "free some space")


def note_size(run: RunHistory, ending: Ending, plan: Contain) -> None:
    """Enter in a run's history that its copy grew past the limit, or filled the disk."""
    if ending.outcome is Outcome.TOO_LARGE:
        run.lost["limit"] += 1
        run.blind.append(f"it was stopped for writing over {plan.limit // limits.MIB:,} MiB")
    elif is_nearly_full(plan.folder):
        run.blind.append("the disk of the private copy filled up, so a write may have failed")

"""What to cover with an overlay, which real files to let through, and where the copies are kept."""

import fcntl
import glob
import os
import shutil
import stat
import struct
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tracer import limits
from tracer.attribution.history import RunHistory
from tracer.attribution.policy import Policy
from tracer.errors import Failure, os_errors
from tracer.events import Names
from tracer.results import Ending, Outcome
from tracer.runner.protocol import Contain
from tracer.system import libc
from tracer.system.paths import is_within, open_regular
from tracer.text import plain
from tracer.watch.filesystems import TMPFS_MAGIC

_PREFIX = b"meshtrace-copies-"
_ELSEWHERE = "name a folder on a local disk with --copy-dir"
_FLOCK = struct.Struct("hhqqi4x")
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
        with suppress(OSError):
            lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                if os.fstat(lock).st_uid == os.geteuid():
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    remove_copy(folder)
            finally:
                os.close(lock)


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


def note_size(run: RunHistory, ending: Ending, plan: Contain) -> None:
    """Enter in a run's history that its copy grew past the limit, or filled the disk."""
    if ending.outcome is Outcome.TOO_LARGE:
        run.lost["limit"] += 1
        run.blind.append(f"it was stopped for writing over {plan.limit // limits.MIB:,} MiB")
    elif is_nearly_full(plan.folder):
        run.blind.append("the disk of the private copy filled up, so a write may have failed")


def layers_of(
    roots: Iterable[bytes], mount_points: Iterable[bytes]
) -> tuple[tuple[bytes, ...], list[bytes]]:
    """The folders that each need an overlay, and the mounted files, which can't have one."""
    roots = list(roots)
    below = {path for path in mount_points if any(is_within(path, root) for root in roots)}
    folders = {*roots, *filter(os.path.isdir, below)}
    return tuple(sorted(folders)), sorted(below - folders)


class Sharing:
    """Which real files a contained run must see as they are.

    A lock on a copy would exclude nobody, and a copy of a pipe or a socket leads nowhere.
    """

    def __init__(self, policy: Policy, globs: tuple[bytes, ...]) -> None:
        self._policy, self._globs = policy, globs

    def is_candidate(self, names: Names, mode: int) -> bool:
        """A quick test by name and type, made once for each file."""
        if stat.S_IFMT(mode) not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
            return True
        is_named = any(name.endswith((b".lock", b"-shm")) for name in names)
        return (is_named and stat.S_ISREG(mode)) or self._is_passed_through(names)

    def shared(
        self,
        candidates: Iterable[bytes],
        locked: Iterable[bytes],
        names_of: Callable[[bytes], Names],
    ) -> list[bytes]:
        """`locked` are files that some process has a lock on. `names_of` gives all of a file's."""
        found: set[bytes] = set()
        for path in candidates:
            with suppress(OSError):
                status, names = os.lstat(path), names_of(path)
                if stat.S_ISLNK(status.st_mode):
                    continue
                if not stat.S_ISREG(status.st_mode) or self._is_passed_through(names):
                    found.add(path)
                elif path.endswith(b"-shm"):
                    database = path.removesuffix(b"-shm")
                    found |= {database, database + b"-wal", path} if _is_locked(path) else set()
                elif status.st_size <= limits.LOCK_BYTES and not any(
                    map(self._policy.is_durable, names)
                ):
                    found.add(path)
        for path in locked:
            with suppress(OSError):
                # A locked log is still a log. Only what holds no evidence of its own is shared.
                is_lock = path.endswith((b".lock", b".pid"))
                if os.lstat(path).st_size <= limits.LOCK_BYTES * is_lock and os.path.isfile(path):
                    found.add(path)
        tops = {path for path in found if os.path.isdir(path)}
        return sorted(p for p in found if not any(p != top and is_within(p, top) for top in tops))

    def _is_passed_through(self, names: Names) -> bool:
        return any(self._policy.matches(name, glob) for glob in self._globs for name in names)


def locked_inodes() -> set[tuple[int, int]]:
    """The device and inode of each file that some process has a lock on."""
    found = set()
    for line in Path("/proc/locks").read_text().splitlines():
        with suppress(ValueError):
            major, minor, inode = line.split()[-3].split(":")
            found.add((os.makedev(int(major, 16), int(minor, 16)), int(inode)))
    return found


def _is_locked(path: bytes) -> bool:
    """Every connection to a SQLite database in WAL mode has a lock on its -shm file."""
    with open(open_regular(path), "rb") as file:
        answer = fcntl.fcntl(file, fcntl.F_OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, 0, 0, 0))
    return bool(_FLOCK.unpack(answer)[0] != fcntl.F_UNLCK)

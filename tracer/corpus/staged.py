"""The files that git has staged, written out as they are in the index."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tracer.errors import Failure, UsageError, os_errors
from tracer.system.owner import Owner
from tracer.text import plain

_SCRIPT_MODES = (b"100755", b"120000")  # executable, and a symbolic link


class Staged(NamedTuple):
    top: bytes  # of the work tree
    scripts: list[bytes]  # below `top`: the files that may be tools
    others: list[bytes]


class Repository:
    """The repository of the current folder. git runs as the owner, since it obeys their config."""

    def __init__(self, owner: Owner, environment: Mapping[bytes, bytes]) -> None:
        self._owner, self._environment = owner, environment
        self._top = self._git(b"rev-parse", b"--show-toplevel").removesuffix(b"\n")

    def staged(self, paths: Sequence[bytes]) -> Staged:
        """What the index has at these paths; with none, all that differs from HEAD there."""
        listing = (b"--literal-pathspecs", b"ls-files", b"-z", b"--stage", b"--full-name")
        wanted = (b"--error-unmatch", b"--", *paths) if paths else (b"--", self._top)
        entries = [each.split(b"\t", 1) for each in self._git(*listing, *wanted).split(b"\0")[:-1]]
        if unmerged := [name for facts, name in entries if not facts.endswith(b" 0")]:
            raise Failure(f"{plain(unmerged[0])} is unmerged", "resolve it, and `git add` it")
        modes = {name: facts.split()[0] for facts, name in entries}
        if not paths:
            words = (b"diff", b"--cached", b"-z", b"--name-only", b"--no-renames", b"--no-relative")
            changed = set(self._git(*words).split(b"\0"))
            modes = {name: mode for name, mode in modes.items() if name in changed}
        scripts = [name for name, mode in modes.items() if mode in _SCRIPT_MODES]
        return Staged(self._top, scripts, sorted(modes.keys() - scripts))

    def export(self, folder: bytes) -> None:
        """Write the whole index into an empty folder, so that a script finds what it loads."""
        everything = (b"checkout-index", b"--all", b"--prefix=%s/" % folder)
        self._git(b"-C", self._top, *everything)

    def _git(self, *words: bytes) -> bytes:
        with os_errors("--staged cannot start git", "install it, or name the scripts instead"):
            done = self._owner.run([b"git", *words], self._environment)
        if done.returncode:
            said = plain(done.stderr.strip().partition(b"\n")[0])
            raise UsageError(
                f"--staged cannot read git's index ({said})",
                "run it in a work tree, and name only files that git has",
            )
        return done.stdout

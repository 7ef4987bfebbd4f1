"""Which names are durable, and why the others are exempt."""

import re
import stat
from dataclasses import dataclass
from fnmatch import fnmatchcase

from tracer import limits
from tracer.results import Category, RuleSet
from tracer.system.paths import is_within

_SINK_WORDS = frozenset({"test", "tests", "selftest", "dry", "dryrun", "sandbox", "fixture"})
_WORD = re.compile(r"[^\W_]+")
LOCK_ENDINGS = (b".lock", b".pid")
_SCRATCH_ENDINGS = (b".tmp", b"-shm")


@dataclass(frozen=True)
class Policy:
    """The watched folders, and what the config and the tools say of the files in them."""

    watch: tuple[bytes, ...]
    exempt: tuple[bytes, ...] = ()
    declared: frozenset[bytes] = frozenset()  # absolute paths
    own_logs: frozenset[bytes] = frozenset()  # names at the top of a watched folder
    rules: RuleSet = RuleSet.MESH
    durable: tuple[bytes, ...] = ()  # globs that no rule by name may exempt
    pass_through: tuple[bytes, ...] = ()
    mesh_folders: tuple[bytes, ...] = ()  # these keep the mesh rules, whatever `rules` says
    project: bytes | None = None  # the current folder, if it is watched by default
    caches: frozenset[bytes] = frozenset()  # the names of those that one run has changed

    def rules_at(self, name: bytes) -> RuleSet:
        is_mesh = any(is_within(name, folder) for folder in self.mesh_folders)
        return RuleSet.MESH if is_mesh else self.rules

    def inside(self, path: bytes) -> bytes | None:
        """The path below its watched folder."""
        for folder in (*self.mesh_folders, *self.watch):
            if is_within(path, folder):
                return path[len(folder) + 1 :]
        return None

    def matches(self, path: bytes, glob: bytes) -> bool:
        """A glob may give the absolute path, the path inside the watch, a folder, or any name."""
        glob = glob.rstrip(b"/")
        spellings = [path] if glob.startswith(b"/") else [self.inside(path) or path]
        if b"/" not in glob:
            spellings += spellings[0].split(b"/")
        if self.project and is_within(path, self.project):
            spellings.append(path[len(self.project) + 1 :])
        return any(
            each == glob or fnmatchcase(each, glob) or fnmatchcase(each, glob + b"/*")
            for each in spellings
        )

    def is_exempt(self, name: bytes) -> bool:
        """Whether the config exempts it."""
        return any(self.matches(name, glob) for glob in self.exempt)

    def is_shared(self, names: tuple[bytes, ...], mode: int) -> bool:
        """Whether a contained run gets the real file. A copy of a FIFO or socket leads nowhere."""
        if stat.S_IFMT(mode) not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
            return True
        is_listed = any(self.matches(name, glob) for glob in self.pass_through for name in names)
        return is_listed and not stat.S_ISLNK(mode)

    def is_durable(self, name: bytes, size: int = 0) -> bool:
        return self.category(name, is_more_than_a_lock=size > limits.LOCK_BYTES).durable

    def category(
        self, name: bytes, *, is_temporary: bool = False, is_more_than_a_lock: bool = False
    ) -> Category:
        """Why a name is durable or exempt. The first category that fits wins."""
        inside, rules = self.inside(name) or b"", self.rules_at(name)
        if self.is_exempt(name):
            return Category.CONFIG
        if is_temporary and rules.is_net:
            return Category.TRANSIENT
        if name in self.declared:
            return Category.DECLARED
        if inside in self.own_logs:
            return Category.LOG
        if rules is RuleSet.MESH:
            by_name = _by_name(inside, is_more_than_a_lock)
            if by_name and not any(self.matches(name, glob) for glob in self.durable):
                return by_name
            if is_temporary:
                return Category.TRANSIENT
        elif name in self.caches and not any(self.matches(name, glob) for glob in self.durable):
            return Category.CACHE
        return Category.LOG if inside.endswith(b".log") else Category.FILE


def _by_name(inside: bytes, is_more_than_a_lock: bool) -> Category | None:
    if not _SINK_WORDS.isdisjoint(_WORD.findall(inside.decode("utf-8", "replace").lower())):
        return Category.SINK
    is_lock = inside.endswith(LOCK_ENDINGS) and not is_more_than_a_lock
    if is_lock or inside.endswith(_SCRATCH_ENDINGS) or b"__pycache__" in inside.split(b"/"):
        return Category.SCRATCH
    return None

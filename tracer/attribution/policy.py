"""Which files are durable. The first rule that fits decides."""

import os
import re
from dataclasses import dataclass
from fnmatch import fnmatchcase

from tracer.results import Category, RuleSet
from tracer.system.paths import is_within

_SINK_WORDS = frozenset({"test", "tests", "selftest", "dry", "dryrun", "sandbox", "fixture"})
_WORD = re.compile(r"[^\W_]+")
_SCRATCH_ENDINGS = (b".lock", b".pid", b".tmp", b"-shm")


@dataclass(frozen=True)
class Policy:
    watch: tuple[bytes, ...]
    exempt: tuple[bytes, ...] = ()
    declared: frozenset[bytes] = frozenset()  # absolute paths
    own_logs: frozenset[bytes] = frozenset()  # names at the top of a watched folder
    rules: RuleSet = RuleSet.MESH
    durable: tuple[bytes, ...] = ()  # globs that no rule by name may exempt

    @property
    def strict(self) -> bool:
        return self.rules is RuleSet.STRICT

    def inside(self, path: bytes) -> bytes | None:
        """The path below its watched folder."""
        for folder in self.watch:
            if is_within(path, folder):
                return path[len(folder) + 1 :]
        return None

    def matches(self, path: bytes, glob: bytes) -> bool:
        """A glob may give the absolute path, the path inside the watch, a folder, or the name."""
        glob = glob.rstrip(b"/")
        spellings = [path] if glob.startswith(b"/") else [self.inside(path) or path]
        if b"/" not in glob:
            spellings.append(os.path.basename(path))
        return any(
            each == glob or fnmatchcase(each, glob) or fnmatchcase(each, glob + b"/*")
            for each in spellings
        )

    def is_exempted(self, path: bytes) -> bool:
        return any(self.matches(path, glob) for glob in self.exempt)

    def rule_for(self, path: bytes, transient: bool) -> Category:
        inside = self.inside(path) or b""
        if self.is_exempted(path):
            return Category.CONFIG
        if path in self.declared:
            return Category.DECLARED
        if inside in self.own_logs:
            return Category.LOG
        if not self.strict:
            words = _WORD.findall(inside.decode("utf-8", "replace").lower())
            if not _SINK_WORDS.isdisjoint(words):
                return Category.SINK
            if inside.endswith(_SCRATCH_ENDINGS) or b"__pycache__" in inside.split(b"/"):
                return Category.SCRATCH
            if transient:
                return Category.TRANSIENT
        return Category.LOG if inside.endswith(b".log") else Category.FILE

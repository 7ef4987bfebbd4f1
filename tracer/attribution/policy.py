"""Which files are durable. The first rule that fits decides."""

import os
import re
from dataclasses import dataclass
from fnmatch import fnmatchcase

from tracer.results import Rule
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
    strict: bool = False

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

    def rule_for(self, path: bytes, transient: bool) -> Rule:
        inside = self.inside(path) or b""
        if self.is_exempted(path):
            return Rule.CONFIG
        if path in self.declared:
            return Rule.DECLARED
        if inside in self.own_logs:
            return Rule.LOG
        if not self.strict:
            words = _WORD.findall(inside.decode("utf-8", "replace").lower())
            if not _SINK_WORDS.isdisjoint(words):
                return Rule.SINK
            if inside.endswith(_SCRATCH_ENDINGS) or b"__pycache__" in inside.split(b"/"):
                return Rule.SCRATCH
            if transient:
                return Rule.TRANSIENT
        return Rule.LOG if inside.endswith(b".log") else Rule.FILE

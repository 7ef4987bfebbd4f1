"""The tool folder as it is now, and telling a tool's dry run from any other exec."""

import logging
import os
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import NamedTuple

from tracer.config.options import Options, repeat_command
from tracer.corpus.scan import Corpus, add_source, dry_runs_of, matching_names, why_no_tool
from tracer.corpus.source import TEST, TEST_FAST, Source, read_source
from tracer.errors import Failure
from tracer.events import FILE_TIME_TICK
from tracer.protect.request import Declined
from tracer.sweep.launch import is_contained
from tracer.system.argv import SHELL, script_in
from tracer.system.paths import first_line, steps
from tracer.tracing.jobs import Invocation
from tracer.tracing.observer import DryRun, Started

log = logging.getLogger(__name__)

# Listened for from the start, so that a new tool's first dry run is not missed.
_USUAL_WORDS = frozenset({TEST, TEST_FAST, b"--dry-run"})
_POLL_SECONDS = 3.0
_TAKES_A_NAME = re.compile(rb"[-+][a-zA-Z]*[oO]")
_RUNS_NO_FILE = re.compile(rb"-[a-zA-Z]*[cns][a-zA-Z]*")

Version = tuple[tuple[int, int, int], ...]


def _version(paths: Iterable[bytes]) -> Version | None:
    """A value that differs whenever one of the files has changed. None equals no version."""
    try:
        found = [(s.st_ino, s.st_size, s.st_ctime_ns) for s in map(os.stat, paths)]
    except OSError:
        return None
    # File times move in ticks, so a file this new could change again and keep its times.
    now = time.time_ns()
    return None if any(0 <= now - at < FILE_TIME_TICK for *_, at in found) else tuple(found)


class _Entry(NamedTuple):
    source: Source
    real_files: tuple[bytes, ...]
    version: Version | None


class ToolIndex:
    """Every tool's source, read again only when its files have changed."""

    def __init__(self, options: Options) -> None:
        self._options, self._environment = options, options.login_environment()
        self._entries: dict[bytes, _Entry] = {}
        self._by_file: dict[bytes, bytes] | None = None
        self._names: list[bytes] = []
        self._folder: Version | None = None
        self._polled_at, self._is_changed, self._is_listable = 0.0, True, True
        self.corpus = Corpus()
        self._read_folder()
        self.refresh()

    @property
    def words(self) -> set[bytes]:
        """The first word of every dry run."""
        return {*_USUAL_WORDS, *(way[0] for ways in self.corpus.dry_runs.values() for way in ways)}

    def refresh(self) -> bool:
        """Bring `corpus` up to date, and say whether it changed."""
        self._follow_folder(time.monotonic() >= self._polled_at + _POLL_SECONDS)
        if not self._is_changed:
            return False
        self.corpus, self._is_changed = Corpus(), False
        for name, entry in sorted(self._entries.items()):
            add_source(self.corpus, name, entry.source, self._options)
        return True

    def recognise(self, started: Started) -> DryRun | None:
        script, args = _script_and_arguments(started, self._options.tools)
        if not args or not (found := next(self._tools_named_by(script), None)):
            return None
        name, is_the_file = found
        tool = self._entries[name].source
        source = tool if is_the_file else self._read(script)
        ways = dry_runs_of(name, source, self._options) if source else ()
        if not source or not any(args[: len(way)] == way for way in ways):
            return None
        invocation = self._invocation(name, source.digest, started, (script, *args))
        return DryRun(invocation, source.digest == tool.digest)

    def protected_limit(self, program: bytes, argv: tuple[bytes, ...], cwd: bytes) -> float | None:
        """The time limit of a dry run that `protect` is to contain. None for any other command."""
        if not (found := self.recognise(Started(program, argv, cwd))):
            return None
        if not is_contained(self._options, found.invocation.tool):
            raise Declined("the config has `contain = false` for it")
        return found.invocation.limit

    def _invocation(
        self, name: bytes, digest: str, started: Started, argv: tuple[bytes, ...]
    ) -> Invocation:
        options, own = self._options, self._options.of_tool(name)
        # Nothing is killed at this limit, so the default can be the most that a pass would allow.
        usual = max(options.timeout, 0 if "timeout" in options.flagged else options.max_timeout)
        limit = float(own.timeout or usual)
        repeat = (*repeat_command(options, b"run", limit), b"--", *argv)
        ok_exit = options.ok_exit + own.ok_exit
        return Invocation(
            name, digest, started.program, argv, started.cwd, limit, ok_exit, repeat, own.talks_to
        )

    def _tools_named_by(self, script: bytes) -> Iterator[tuple[bytes, bool]]:
        """The tools that this could be, the likeliest first, and whether it is that tool's file."""
        real = os.path.realpath(script)
        # Several tools may be links to one file, which then goes by the name it was called by.
        passed = [script, *(step for step, _ in steps(script))] if real != script else [script]
        names = dict.fromkeys(map(os.path.basename, passed))
        named = [name for name in names if fnmatchcase(name, self._options.match)]
        for name in named:
            # A wrapper with no test gains one when its target appears, which no version shows.
            self._update(name, must_read=name not in self.corpus.dry_runs)
            if name in self._entries and self._entries[name].real_files[0] == real:
                yield name, True
        self._follow_folder(False)
        if owner := self._owners().get(real):
            self._update(owner)
            if owner in self._entries and real in self._entries[owner].real_files:
                yield owner, True
        for name in map(os.path.basename, (script, real)):
            if name in self._entries:
                yield name, False

    def _owners(self) -> dict[bytes, bytes]:
        """The tool that each file belongs to. A tool's own file beats a wrapper's target."""
        if self._by_file is None:
            entries = sorted(self._entries.items(), reverse=True)
            self._by_file = {file: name for name, each in entries for file in each.real_files[1:]}
            self._by_file |= {each.real_files[0]: name for name, each in entries}
        return self._by_file

    def _follow_folder(self, is_due: bool) -> None:
        if not is_due and self._folder and self._folder == _version([self._options.tools]):
            return
        try:
            self._read_folder()
        except Failure as failure:
            if self._is_listable:
                log.warning("%s; going on with the tools as they were", failure.cause)
            self._is_listable, self._polled_at = False, time.monotonic()

    def _read_folder(self) -> None:
        version = _version([self._options.tools])
        if version and version == self._folder:
            names = self._names
        else:
            with self._options.owner.acting():
                names = matching_names(self._options)
        for name in {*names, *self._entries}:
            self._update(name)
        self._names = names
        self._folder, self._polled_at, self._is_listable = version, time.monotonic(), True

    def _update(self, name: bytes, must_read: bool = False) -> None:
        old = self._entries.get(name)
        if old and not must_read and old.version and old.version == _version(old.source.files):
            return
        path = os.path.join(self._options.tools, name)
        files = old.source.files if old else (path,)
        version, source = _version(files), None
        with suppress(OSError):
            source = None if why_no_tool(name, path) else self._read(path)
        if source:
            real_files = tuple(map(os.path.realpath, source.files))
            # A version holds only if it was taken before the read, and of the same files.
            version = version if source.files == files else None
            self._entries[name] = _Entry(source, real_files, version)
        else:
            self._entries.pop(name, None)
        self._by_file = None if source or old else self._by_file
        self._is_changed |= source != (old.source if old else None)

    def _read(self, path: bytes) -> Source | None:
        with suppress(OSError), self._options.owner.acting():
            return read_source(path, self._environment)
        return None


def _script_and_arguments(started: Started, tools: bytes) -> tuple[bytes, tuple[bytes, ...]]:
    """The file whose code runs, and the arguments that it gets."""
    program, argv, cwd = started

    def absolute(path: bytes) -> bytes:
        path = os.path.join(cwd, path)
        # `..` after a link leads elsewhere than the text suggests.
        return path if b"/../" in path else os.path.normpath(path)

    program = absolute(program)
    # A #! line puts an interpreter and at most one word in front, and may do so again for that one.
    for place, word in enumerate(argv[1:5], 1):
        is_same = os.path.normpath(absolute(word)) == os.path.normpath(program)
        if is_same and first_line(program).startswith(b"#!"):
            return program, argv[place + 1 :]
    # What `env` starts is recognised at its own exec. Here it could as well be `env cat FILE`.
    if os.path.basename(program) == b"env":
        return program, ()
    words = _without_shell_options(argv)
    if (script := script_in(words)) is None:
        return program, argv[1:]
    path = absolute(script)
    if b"/" not in script and not os.path.exists(path):
        path = os.path.join(tools, script)  # bash then searches PATH
    return path, words[words.index(script, 1) + 1 :]


def _without_shell_options(argv: tuple[bytes, ...]) -> tuple[bytes, ...]:
    """Empty if an option says that no file is run, as in `bash -n FILE`."""
    if not argv or not SHELL.fullmatch(os.path.basename(argv[0])):
        return argv
    place = 1
    while place < len(argv) and argv[place].startswith((b"-", b"+")):
        if _RUNS_NO_FILE.fullmatch(argv[place]):
            return ()
        place += 2 if _TAKES_A_NAME.fullmatch(argv[place]) else 1
    return (argv[0], *argv[place:])

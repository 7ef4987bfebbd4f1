"""The tool folder as it is now, and telling a tool's dry run from any other exec."""

import logging
import os
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from fnmatch import fnmatchcase, translate
from itertools import takewhile
from typing import NamedTuple

from tracer.backends.execs import Started
from tracer.config.options import Options, repeat_command
from tracer.corpus.scan import Corpus, add_source, dry_runs_of, matching_names, why_no_tool
from tracer.corpus.source import TEST, TEST_FAST, Source, read_source
from tracer.errors import Failure
from tracer.events import FILE_TIME_TICK
from tracer.protect.request import Declined
from tracer.results import Actor
from tracer.sweep.launch import is_contained
from tracer.system import inotify
from tracer.system.argv import SHELL, script_in
from tracer.system.paths import steps
from tracer.tracing.jobs import Invocation
from tracer.tracing.observer import DryRun
from tracer.tracing.origins import Role

log = logging.getLogger(__name__)

# Listened for from the start, so that a new tool's first dry run is not missed.
_USUAL_WORDS = frozenset({TEST, TEST_FAST, b"--dry-run"})
_POLL_SECONDS, _FULL_POLL_SECONDS = 3.0, 60.0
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


class Command(NamedTuple):
    """The file whose code an exec runs, and the arguments that it gets."""

    file: bytes
    args: tuple[bytes, ...]
    is_script: bool


class _Entry(NamedTuple):
    source: Source
    real_files: tuple[bytes, ...]
    version: Version | None
    is_elsewhere: bool  # one of its files can be edited without a trace in the tool folder


class ToolIndex:
    """Every tool's source, read again only when its files have changed."""

    def __init__(self, options: Options) -> None:
        self._options, self._environment = options, options.login_environment()
        self._entries: dict[bytes, _Entry] = {}
        self._by_file: dict[bytes, bytes] | None = None
        self._names: list[bytes] = []
        self._folder: Version | None = None
        self._edits: inotify.Inotify | None = None
        self._polled_at = self._read_at = 0.0
        self._is_changed = self._is_listable = True
        self._other_tests = [options.expand(glob).split(b"/") for glob in options.other_tests]
        last_parts = (translate(os.fsdecode(glob[-1])) for glob in self._other_tests)
        self._last_parts = re.compile("|".join(last_parts))  # a quick first check
        self.corpus = Corpus()
        self.words: set[bytes] = set()  # the first word of every dry run
        self._read_folder()
        self.refresh()

    @contextmanager
    def watching_edits(self) -> Iterator[None]:
        """Meanwhile inotify tells of edits, so that the files need rarely all be looked at."""
        with closing(inotify.Inotify()) as self._edits:
            self._read_folder()
            yield
        self._edits = None

    def refresh(self) -> bool:
        """Bring `corpus` up to date, and say whether it changed."""
        if time.monotonic() >= self._polled_at + _POLL_SECONDS:
            self._poll()
        self._follow_folder(False)
        if not self._is_changed:
            return False
        self.corpus, self._is_changed = Corpus(), False
        for name, entry in sorted(self._entries.items()):
            add_source(self.corpus, name, entry.source, self._options)
        ways = (way for each in self.corpus.dry_runs.values() for way in each)
        self.words = {*_USUAL_WORDS, *(way[0] for way in ways)}
        return True

    def recognise(self, started: Started) -> DryRun | None:
        script, args, _ = _command_of(started, self._options.tools)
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

    def role_of(self, started: Started) -> Role:
        """Whether an exec is a test of any kind, or else a real run of some tools."""
        command = file, args, is_script = _command_of(started, self._options.tools)
        script, name = file if is_script else None, os.path.basename(file)
        if args and args[0] in self.words and (dry_run := self.recognise(started)):
            return Role(script, test=Actor.DRY_RUN, name=dry_run.invocation.tool)
        if (is_suite := self._is_other_test(file)) or self._is_flagged_test(command):
            return Role(script, test=Actor.OTHER_TEST, name=name, is_suite=is_suite)
        # A wrapper's target and a link's go by the tool's name.
        tool = self._owners().get(os.path.realpath(file)) if is_script else None
        names = {name} if self._fits_match(name) else set()
        return Role(script, frozenset(names | {tool} if tool else names))

    def _fits_match(self, name: bytes) -> bool:
        return fnmatchcase(name, self._options.match)

    def _is_other_test(self, file: bytes) -> bool:
        """A glob's parts must fit the path's last parts, or all of them if it begins with `/`."""
        parts = file.split(b"/")
        if not self._last_parts.match(os.fsdecode(parts[-1])):
            return False
        return any(
            len(glob) <= len(parts) and all(map(fnmatchcase, reversed(parts), reversed(glob)))
            for glob in self._other_tests
        )

    def _is_flagged_test(self, command: Command) -> bool:
        """Whether it has a dry run's arguments, and is a tool's copy or has a name that fits."""
        file, args, is_script = command
        name = os.path.basename(file)
        leading_options = takewhile(lambda word: word.startswith(b"-"), args)
        has_flag = any(word in _USUAL_WORDS for word in leading_options)
        if has_flag and self._fits_match(name):
            return True
        if not (is_script and args and (has_flag or args[0] in self.words)):
            return False
        tools = {
            tool
            for tool, ways in self.corpus.dry_runs.items()
            if has_flag or any(args[: len(way)] == way for way in ways)
        }
        # Only a test's own copy is removed while it runs.
        if not os.path.lexists(file):
            return has_flag or any(tool in name for tool in tools)
        copy, entries = self._read(file), self._entries
        sources = (entries[tool].source for tool in tools if tool in entries)
        return bool(copy and any(each.digest == copy.digest for each in sources))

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
        named = [name for name in names if self._fits_match(name)]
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

    def _poll(self) -> None:
        """Look for files that were edited in place, which does not change their folder."""
        is_overdue = time.monotonic() >= self._read_at + _FULL_POLL_SECONDS
        if not self._edits or list(self._edits.read()) or is_overdue:
            self._follow_folder(True)
        for name, entry in list(self._entries.items()):
            if entry.is_elsewhere or not entry.version:
                self._update(name)
        self._polled_at = time.monotonic()

    def _follow_folder(self, is_due: bool) -> None:
        if not is_due and self._folder and self._folder == _version([self._options.tools]):
            return
        try:
            self._read_folder()
        except Failure as failure:
            if self._is_listable:
                log.warning("%s; going on with the tools as they were", failure.cause)
            self._is_listable = False

    def _read_folder(self) -> None:
        with suppress(OSError):
            if self._edits:
                self._edits.watch(self._options.tools, inotify.MODIFY | inotify.ATTRIB, b"")
        version = _version([self._options.tools])
        if version and version == self._folder:
            names = self._names
        else:
            with self._options.owner.acting():
                names = matching_names(self._options)
        for name in {*names, *self._entries}:
            self._update(name)
        self._names = names
        self._folder, self._read_at, self._is_listable = version, time.monotonic(), True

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
            is_elsewhere = real_files != (
                os.path.join(os.path.realpath(self._options.tools), name),
            )
            self._entries[name] = _Entry(source, real_files, version, is_elsewhere)
        else:
            self._entries.pop(name, None)
        self._by_file = None if source or old else self._by_file
        self._is_changed |= source != (old.source if old else None)

    def _read(self, path: bytes) -> Source | None:
        with suppress(OSError), self._options.owner.acting():
            return read_source(path, self._environment)
        return None


def _command_of(started: Started, tools: bytes) -> Command:
    """What an exec runs, from its words alone: the file may be gone by now."""
    program, argv, cwd = started

    def absolute(path: bytes) -> bytes:
        path = os.path.join(cwd, path)
        # `..` after a link leads elsewhere than the text suggests.
        return path if b"/../" in path else os.path.normpath(path)

    program = absolute(program)
    # A #! line puts an interpreter and at most one word in front, and may do so again for that one.
    name = os.path.basename(program)
    is_interpreted = argv and os.path.basename(argv[0]) != name
    for place, word in enumerate(argv[1:5] if is_interpreted else (), 1):
        if word.endswith(name) and os.path.normpath(absolute(word)) == os.path.normpath(program):
            return Command(program, argv[place + 1 :], True)
    # What `env` starts is recognised at its own exec. Here it could as well be `env cat FILE`.
    if name == b"env":
        return Command(program, (), False)
    words = _without_shell_options(argv)
    if (script := script_in(words)) is None:
        is_module = name.startswith(b"python") and b"-m" in argv[1:-1]
        return Command(argv[argv.index(b"-m") + 1] if is_module else program, argv[1:], False)
    path = absolute(script)
    in_tools = os.path.join(tools, script)
    if b"/" not in script and not os.path.exists(path) and os.path.exists(in_tools):
        path = in_tools  # bash searches PATH
    return Command(path, words[words.index(script, 1) + 1 :], True)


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

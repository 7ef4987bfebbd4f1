"""The corpus: the tools in the tool folder, and the policy that they and the options imply."""

import os
import re
import stat
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import StrEnum
from fnmatch import fnmatchcase

from scheduler.state import Tool
from tracer import limits
from tracer.attribution.policy import Policy
from tracer.config.options import Options
from tracer.corpus.declarations import Declared
from tracer.corpus.source import Source, read_source
from tracer.errors import Failure, UsageError, os_errors
from tracer.results import Run
from tracer.system.paths import changeable_by_others, is_within
from tracer.text import did_you_mean, plain

Environment = dict[bytes, bytes]
Stamp = tuple[int, int, int]  # a file's device, inode and ctime

_PATH_OR_GLOB = re.compile(rb"[/*?[]")
_COARSEST_CTIME_NANOSECONDS = 2 * 10**9
_COPIES = (b"*~", b"*.bak", b"*.tmp.*")


class Omission(StrEnum):
    """Why a file in the tool folder is not run."""

    NO_TEST = "no test"
    COMMENT_ONLY = "no test: --test is only in a comment"
    COPY = "a backup or half-deployed copy"
    SKIPPED = "listed under skip in the config"
    NOT_EXECUTABLE = "not executable"
    NOT_A_FILE = "not a file"
    BROKEN_LINK = "missing, or a broken link"


_UNTESTED = (Omission.NO_TEST, Omission.COMMENT_ONLY)


@dataclass(frozen=True, slots=True, kw_only=True)
class Script(Tool):
    """A tool that has a test."""

    path: bytes
    args: tuple[bytes, ...]
    wraps: tuple[bytes, ...] = ()  # the files that it hands its arguments to
    # While this stays the same, the script need not be read again.
    stamp: Stamp | None = field(default=None, compare=False)


@dataclass
class Corpus:
    """The tools that have a test, those left out, and the files that any of them declare."""

    scripts: dict[bytes, Script] = field(default_factory=dict)  # in byte order
    omitted: dict[bytes, str] = field(default_factory=dict)  # why each other match will not run
    unreadable: list[bytes] = field(default_factory=list)
    declared: set[bytes] = field(default_factory=set)
    own_logs: set[bytes] = field(default_factory=set)
    declarations: dict[bytes, list[Declared]] = field(default_factory=dict)  # by tool
    owners: dict[bytes, set[bytes]] = field(default_factory=dict)  # of own logs and declared files
    # For each tool that has any, even a skipped one: the ways in which a dry run's arguments begin.
    dry_runs: dict[bytes, frozenset[tuple[bytes, ...]]] = field(default_factory=dict)

    def untested(self) -> list[bytes]:
        return [name for name, why in self.omitted.items() if why in _UNTESTED]

    def note_files_of(self, name: bytes, source: Source, options: Options) -> None:
        """Record a tool's own log and declared files, which are durable even if it has no test."""
        log = name.removeprefix(b"mesh-") + b".log"
        paths = {declared_path(each.path, options) for each in source.declared if each.path}
        self.own_logs.add(log)
        self.declared |= paths
        self.declarations[name] = source.declared
        for path in (os.path.join(options.mesh, log), *paths):
            self.owners.setdefault(path, set()).add(name)

    def note_unreadable(self, name: bytes, error: OSError, options: Options) -> None:
        self.omitted[name] = f"{options.owner.name} cannot read it ({error.strerror})"
        self.unreadable.append(name)

    def require_some(self, options: Options) -> None:
        if not self.scripts:
            raise Failure(
                f"no tool in {os.fsdecode(options.tools)} matches {os.fsdecode(options.match)} "
                "and has a test",
                "`meshtrace sweep --list` says why; check --tools and --match",
            )

    def check_name(self, name: bytes) -> None:
        if name in self.scripts:
            return
        shown = os.fsdecode(name)
        if self.omitted.get(name) in _UNTESTED:
            raise UsageError(
                f"{shown} has {self.omitted[name]}, and running it would do its real job",
                "give it `args` in the config, or a header such as `# meshtrace: --dry-run`",
            )
        if name in self.omitted:
            raise UsageError(f"{shown} is left out: {self.omitted[name]}", "see sweep --list")
        hint = did_you_mean(shown, map(os.fsdecode, self.scripts), "see sweep --list")
        raise UsageError(f"there is no tool {shown}", hint)


def declared_path(written: bytes, options: Options) -> bytes:
    return os.path.normpath(os.path.join(options.mesh, options.expand(written)))


def tool_names(words: Iterable[str], options: Options) -> list[bytes]:
    """The names that TOOL arguments stand for. Each is a name, a glob, or a path to a tool."""
    given = [os.fsencode(word) for word in words]
    if any(map(_PATH_OR_GLOB.search, given)):
        corpus = scan(options)
        given = [name for word in given for name in _names_for(word, corpus, options.tools)]
    return list(dict.fromkeys(given))


def _names_for(word: bytes, corpus: Corpus, tools: bytes) -> list[bytes]:
    folder, name = os.path.split(word)
    if folder and (not name or os.path.realpath(folder) != os.path.realpath(tools)):
        real = os.path.realpath(word)
        found = [
            script.name
            for script in corpus.scripts.values()
            if real in map(os.path.realpath, (script.path, *script.wraps))
        ]
        if not found:
            raise UsageError(
                f"{os.fsdecode(word)} is not a tool in {os.fsdecode(tools)}",
                "`meshtrace check PATH` tests a script wherever it lies",
            )
    elif name in corpus.scripts or name in corpus.omitted or not _PATH_OR_GLOB.search(name):
        found = [name]
    elif not (found := [each for each in corpus.scripts if fnmatchcase(each, name)]):
        raise UsageError(f"no tool with a test matches {os.fsdecode(name)}", "see sweep --list")
    return found


def _matches_any(name: bytes, globs: tuple[bytes, ...]) -> bool:
    return any(fnmatchcase(name, glob) for glob in globs)


def scan(options: Options, environment: Environment | None = None) -> Corpus:
    """`environment` is the one that the tests will get, if that is not a login's."""
    corpus, environment = Corpus(), environment or options.login_environment()
    with options.owner.acting():
        for name in matching_names(options):
            try:
                add_tool(corpus, name, options, environment)
            except OSError as error:
                corpus.note_unreadable(name, error, options)
    return corpus


def reread(script: Script, options: Options, environment: Environment) -> tuple[Script, str | None]:
    """The script as it is now, or why it must not run: a long pass outlasts deployments."""
    if script.stamp and script.stamp == _stamp(script.path):
        return script, None
    now = Corpus()
    try:
        with options.owner.acting():
            add_tool(now, script.name, options, environment)
    except OSError as error:
        return script, f"it can no longer be read ({error.strerror})"
    if why := now.omitted.get(script.name):
        return script, f"it has changed since the pass began: {why}"
    return now.scripts[script.name], None


def matching_names(options: Options) -> list[bytes]:
    folder = os.fsdecode(options.tools)
    hint = "name the folder with --tools, and its owner with --user"
    with os_errors(f"cannot list the tool folder {folder} as {options.owner.name}", hint):
        names = [name for name in os.listdir(options.tools) if fnmatchcase(name, options.match)]
    if len(names) > limits.TOOLS:
        raise Failure(f"{folder} holds over {limits.TOOLS:,} tools", "narrow them with --match")
    return sorted(names)


def add_tool(corpus: Corpus, name: bytes, options: Options, environment: Environment) -> None:
    """Enter one file of the tool folder, as a script or as omitted. Raises OSError."""
    path = os.path.join(options.tools, name)
    if omission := why_no_tool(name, path):
        corpus.omitted[name] = omission
        return
    stamp, source = _stamp(path), read_source(path, environment)
    add_source(corpus, name, source, options)
    # What a wrapper runs depends on more than its own file.
    if name in corpus.scripts and source.args is not None and source.files == (path,):
        corpus.scripts[name] = replace(corpus.scripts[name], stamp=stamp)


def _stamp(path: bytes) -> Stamp | None:
    """None if a change might not show: the file is very new, or its ctime may come from a cache."""
    with suppress(OSError):
        status = os.stat(path)
        is_on_local_disk = os.major(status.st_dev) != 0
        if is_on_local_disk and status.st_ctime_ns < time.time_ns() - _COARSEST_CTIME_NANOSECONDS:
            return status.st_dev, status.st_ino, status.st_ctime_ns
    return None


def dry_runs_of(name: bytes, source: Source, options: Options) -> frozenset[tuple[bytes, ...]]:
    """The arguments with which a dry run can begin. Never none, which fits a real run too."""
    ways = (options.of_tool(name).args, source.args, *((flag,) for flag in source.test_flags))
    return frozenset(filter(None, ways))


def add_source(corpus: Corpus, name: bytes, source: Source, options: Options) -> None:
    path, settings = os.path.join(options.tools, name), options.of_tool(name)
    corpus.note_files_of(name, source, options)
    if ways := dry_runs_of(name, source, options):
        corpus.dry_runs[name] = ways
    args = source.args if settings.args is None else settings.args
    if _matches_any(name, options.skip):
        corpus.omitted[name] = Omission.SKIPPED
    elif args is None:
        corpus.omitted[name] = Omission.COMMENT_ONLY if source.mentions_test else Omission.NO_TEST
    else:
        timeout = float(settings.timeout or options.timeout)
        exclusive = settings.exclusive or _matches_any(name, options.exclusive)
        corpus.scripts[name] = Script(
            name, source.digest, timeout, exclusive, path=path, args=args, wraps=source.files[1:]
        )


def why_no_tool(name: bytes, path: bytes) -> Omission | None:
    if _matches_any(name, _COPIES):
        return Omission.COPY
    try:
        mode = os.stat(path).st_mode
    except FileNotFoundError:
        return Omission.BROKEN_LINK
    if not stat.S_ISREG(mode):
        return Omission.NOT_A_FILE
    return None if mode & 0o111 else Omission.NOT_EXECUTABLE


def policy_for(options: Options, corpus: Corpus) -> Policy:
    real_watch = {os.path.realpath(folder): folder for folder in options.watch}
    declared = set(corpus.declared)
    # A header may reach the watched folder by another spelling than --watch does.
    for path in corpus.declared:
        real = os.path.realpath(path)
        declared |= {w + real[len(r) :] for r, w in real_watch.items() if is_within(real, r)}
    return Policy(
        options.watch,
        options.exempt,
        frozenset(declared),
        frozenset(corpus.own_logs),
        options.rules,
        options.durable,
        options.pass_through,
        options.mesh_folders,
        options.project,
    )


def acceptance(options: Options, tool: bytes, path: bytes) -> str | None:
    """The config's reason for accepting this finding, if it does."""
    for accepted in options.of_tool(tool).accept:
        if Policy(options.watch).matches(path, options.expand(accepted.path)):
            return accepted.reason
    return None


def unaccepted_paths(options: Options, run: Run) -> list[bytes]:
    """The durable files that a run changed, and that the config does not let it change."""
    return [path for path in run.forged() if not acceptance(options, run.tool, path)]


def refusal_to_run(options: Options, *files: bytes) -> str | None:
    if options.guards_root and (step := next(filter(None, map(changeable_by_others, files)), None)):
        return (
            f"not run as root, because another user can change {plain(step)}; "
            "name the owner with --user, or insist with --user root"
        )
    return None

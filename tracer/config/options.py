"""Every option, declared once, and how flags, the environment and the config file combine.

One `option(...)` field of `Options` gives the config key, its check and its default. With a group
it also gives the flag, its help, and its place in the commands that `install` and `dump` print.
"""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from enum import Enum
from functools import lru_cache
from typing import Any, NamedTuple, get_args

from msgspec import Struct
from msgspec.structs import replace

from tracer import limits
from tracer.config import parsing
from tracer.config.parsing import FILE, FOLDER, GLOB, SWITCH, TIME, ConfigFile, choice, number, text
from tracer.errors import UsageError
from tracer.results import BackendName, RuleSet
from tracer.system.libc import is_privileged
from tracer.system.owner import Owner, find_owner
from tracer.system.paths import absolute_path, is_within

LOGIN_PATH = b"/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

Values = Mapping[str, Any]  # by option name


# The sets of flags that commands take together.
FlagGroup = Enum("FlagGroup", "COMMON PASS TRACING WHAT_IF")
COMMON, PASS, TRACING, WHAT_IF = FlagGroup
# `check` takes only some of two groups.
CHECK_KEYS = (
    *("rules", "strict", "exempt", "ok_exit", "timeout", "kill_after"),
    *("diff", "copy_dir", "match", "backend"),
)


class Declaration(NamedTuple):
    """One option's type, default, flag and help."""

    kind: parsing.ValueType
    default: Any  # as it would be typed; a list for an option that can be repeated
    group: FlagGroup | None
    help: str
    variable: str | None
    adds: bool  # the flag adds to the file's list, instead of replacing it
    negatable: bool  # it also has a --no- flag

    def parse(self, value: object, name: str) -> Any:
        if not isinstance(self.default, list):
            return self.kind.parse_named(value, name)
        values = value if isinstance(value, list) else [value]
        return tuple(self.kind.parse_named(each, name) for each in values)


def option(
    kind: parsing.ValueType,
    default: Any = None,
    group: FlagGroup | None = None,
    help: str = "",
    variable: str | None = None,
    adds: bool = False,
    negatable: bool = False,
) -> Any:
    declared = Declaration(kind, default, group, help, variable, adds, negatable)
    value = None if default is None else declared.parse(default, "the default")
    return field(default_factory=lambda: value, metadata={Declaration: declared})


def _declarations(shape: Any) -> dict[str, Declaration]:
    return {each.name: each.metadata[Declaration] for each in fields(shape) if each.metadata}


class Binding(Struct, frozen=True):
    """The corpus that a store belongs to, and the config that it was last swept with."""

    tools: bytes
    match: bytes
    watch: bytes
    config: ConfigFile | None = None


@dataclass(frozen=True)
class ToolOptions:
    """The keys of a [tool.NAME] table."""

    args: tuple[bytes, ...] | None = option(parsing.ARGUMENTS)
    timeout: float | None = option(parsing.POSITIVE_TIME)
    ok_exit: tuple[int, ...] = option(number(0, 255), [])
    exclusive: bool = option(SWITCH, False)
    contain: bool = option(SWITCH, True)
    accept: tuple[parsing.Accepted, ...] = option(parsing.ACCEPTED, [])
    talks_to: tuple[bytes, ...] = option(GLOB, [])


@dataclass(frozen=True, eq=False)
class Options:
    """The value of every option, once flags, the environment and the file are combined."""

    owner: Owner
    config: ConfigFile | None
    # What was set, without defaults: anywhere, by flags, and by the config file.
    given: Values
    flagged: Values
    filed: Values
    # Set by `for_any_project`
    project: bytes | None = None  # the current folder, if it is watched by default
    mesh_home: bytes | None = None  # if that is not the first watched folder
    mesh_folders: tuple[bytes, ...] = ()  # those that keep the mesh rules

    watch: tuple[bytes, ...] = option(
        FOLDER, ["~/.mesh"], COMMON, "A folder to watch; repeatable.", "MESH_HOME"
    )
    tools: bytes = option(FOLDER, "~/.local/bin", COMMON, "The tool folder.", "MESH_BIN_DIR")
    state: bytes = option(
        FOLDER, "/var/lib/meshtrace/OWNER", COMMON, "The store.", "MESHTRACE_STATE"
    )
    user: bytes | None = option(
        text("NAME"), None, COMMON, "The tools' owner. [who called sudo, or owns --tools]"
    )
    json: bool = option(SWITCH, False, COMMON, "Print one JSON object.")

    jobs: int = option(number(1, limits.JOBS), 1, PASS, "Tests to run at once.")
    match: bytes = option(GLOB, "mesh-*", PASS, "The tools' names.")
    budget: float = option(TIME, "20h", PASS, "Start no test that would end later than this.")
    max_timeout: float = option(TIME, "5m", PASS, "How far a slow test's limit may grow.")
    guard_root: bool = option(SWITCH, False, PASS, "Despite --user root, run no tool of another's.")
    notify: bytes | None = option(
        text("COMMAND"), None, PASS, "Gets a digest of new findings on its input."
    )
    textfile: bytes | None = option(FILE, None, PASS, "Keep Prometheus metrics in this file.")
    cwd: bytes | None = option(FOLDER, None, PASS, "Where the tests start. [the owner's home]")

    timeout: float = option(parsing.POSITIVE_TIME, "30s", TRACING, "A test's time limit.")
    kill_after: float = option(TIME, "10s", TRACING, "The grace between TERM and KILL.")
    rules: RuleSet = option(
        choice(*RuleSet),
        "mesh",
        TRACING,
        "Which changes count: mesh (exempts some names), net (whatever differs after the run), "
        "project (net, without caches; the default for a command outside a mesh folder) "
        "or strict (every change, and an inconclusive run fails).",
    )
    strict: bool = option(SWITCH, False, TRACING, "The same as --rules strict.")
    exempt: tuple[bytes, ...] = option(
        parsing.PATH_GLOB, [], TRACING, "Files that never count; repeatable.", adds=True
    )
    ok_exit: tuple[int, ...] = option(
        number(0, 255), [], TRACING, "An exit status that means success; repeatable.", adds=True
    )
    backend: BackendName = option(
        choice(*get_args(BackendName)), "auto", TRACING, "auto, ebpf or fanotify."
    )
    control_dir: bytes | None = option(
        FOLDER, None, TRACING, "Write the control here, outside the watch."
    )

    contain: bool = option(
        SWITCH,
        True,
        TRACING,
        "Give each test a private copy of the watched folders.",
        negatable=True,
    )
    diff: bool = option(SWITCH, False, TRACING, "Show what a contained run would have changed.")
    copy_dir: bytes = option(
        FOLDER, "/var/tmp", TRACING, "Where private copies are kept.", "MESHTRACE_COPY_DIR"
    )

    window: float | None = option(TIME, None, WHAT_IF, "Suppose that each pass got this long.")
    cadence: float = option(parsing.POSITIVE_TIME, "24h", WHAT_IF, "The time between passes.")
    corpus_size: int | None = option(number(1, 10**9), help="Suppose this many tools.")
    seconds_per_tool: float | None = option(TIME, help="Suppose that each costs this much.")

    stale_after: float | None = option(parsing.POSITIVE_TIME)
    durable: tuple[bytes, ...] = option(parsing.PATH_GLOB, [])
    pass_through: tuple[bytes, ...] = option(parsing.PATH_GLOB, [])
    spare: tuple[bytes, ...] = option(GLOB, ["tmux", "adb", "ssh", "gpg-agent"])
    other_tests: tuple[bytes, ...] = option(
        GLOB, ["tests/test-*", "tests/test_*", "pytest", "pytest-3", "py.test", "bats"]
    )
    skip: tuple[bytes, ...] = option(GLOB, [])
    exclusive: tuple[bytes, ...] = option(GLOB, [])
    env: dict[bytes, bytes] = option(parsing.VARIABLES, {})
    unset_env: tuple[bytes, ...] = option(parsing.VARIABLE_NAME, [])
    tool: dict[bytes, ToolOptions] = option(parsing.TABLES, {})

    @property
    def guards_root(self) -> bool:
        """Whether to refuse tools that others can change. Only `--user root` turns that off."""
        return self.owner.uid == 0 and (self.user is None or self.guard_root)

    @property
    def mesh(self) -> bytes:
        """The folder that the tests get as MESH_HOME."""
        return self.mesh_home or self.watch[0]

    @property
    def binding(self) -> Binding:
        return Binding(self.tools, self.match, self.watch[0], self.config)

    def login_environment(self) -> dict[bytes, bytes]:
        """What `sweep` gives its tests and hooks."""
        environment = self.owner.variables() | {
            b"SHELL": self.owner.shell,
            b"LANG": os.environb.get(b"LANG") or b"C.UTF-8",
            b"PATH": self.tools + b":" + LOGIN_PATH,
            b"MESH_HOME": self.watch[0],
        }
        if os.path.isdir(runtime := b"/run/user/%d" % self.owner.uid):
            environment[b"XDG_RUNTIME_DIR"] = runtime
        return environment | self.env

    def of_tool(self, name: bytes) -> ToolOptions:
        return self.tool.get(name, _NO_TOOL_OPTIONS)

    def expand(self, path: str | bytes) -> bytes:
        return _expanded(os.fsencode(path), self.owner.home, self.mesh)


OPTIONS, _TOOL_OPTIONS = _declarations(Options), _declarations(ToolOptions)
_NO_TOOL_OPTIONS = ToolOptions()
# The options of a pass that also bear on runs that other programs start.
OBSERVER_KEYS = (
    "match",
    "notify",
    "textfile",
    "guard_root",
    "timeout",
    "rules",
    "strict",
    "exempt",
    "ok_exit",
    "control_dir",
    "copy_dir",
)


def flag_of(key: str) -> str:
    return "--" + key.replace("_", "-")


def keys_in(*groups: FlagGroup) -> list[str]:
    return [key for key, declared in OPTIONS.items() if declared.group in groups]


def default_state(owner: Owner) -> bytes:
    return os.fsencode(OPTIONS["state"].default.replace("OWNER", owner.name))


def resolve(
    flags: Values,
    environment: Mapping[str, str],
    stored: Binding | None = None,
    home: bytes | None = None,
) -> Options:
    """A flag beats the environment, which beats the file. Reading commands then use `stored`.

    `home` replaces the owner's home folder.
    """
    named = flags.get("config")
    config = parsing.read_config(named and os.fsencode(named)) or (
        stored.config if stored else None
    )
    filed = _parse_file(config) if config else {}
    flagged = _parse({k: v for k, v in flags.items() if k in OPTIONS and v is not None}, flag_of)
    exported = {key: environment.get(each.variable or "") for key, each in OPTIONS.items()}
    typed = _parse({k: v for k, v in exported.items() if v}, lambda k: f"${OPTIONS[k].variable}")
    typed |= flagged
    given = _with_rules(filed, "in the config") | _with_rules(typed, "as a flag")
    given |= {key: filed.get(key, ()) + flagged[key] for key in flagged if OPTIONS[key].adds}

    def absolute(key: str, path: bytes, home: bytes) -> bytes:
        # A relative path in the file starts at the file, since cron may start us in any folder.
        base = os.path.dirname(config.path) if config and key not in typed else b""
        return absolute_path(os.path.join(base, _expanded(path, home)))

    tools = given.get("tools") and absolute("tools", given["tools"], os.path.expanduser(b"~"))
    owner = _choose_owner(given.get("user"), environment, tools)
    owner = replace(owner, home=home or owner.home)
    values = {key: each.parse(each.default, key) for key, each in OPTIONS.items() if each.default}
    values["state"] = default_state(owner)
    if stored:
        values |= {"watch": (stored.watch,), "tools": stored.tools, "match": stored.match}
    values |= {key: value for key, value in given.items() if value != () or key != "watch"}
    for key, value in values.items():
        if OPTIONS[key].kind in (FOLDER, FILE) and key != "watch":
            values[key] = absolute(key, value, owner.home)
    watch = values["watch"] = outermost(absolute("watch", p, owner.home) for p in values["watch"])
    for key, globs in values.items():
        if OPTIONS[key].kind is parsing.PATH_GLOB:
            values[key] = tuple(
                _expanded(g.removeprefix(b"./"), owner.home, watch[0]) for g in globs
            )
    return Options(owner, config, given, flagged, filed, **values)


def _parse(
    values: Values, name_of: parsing.Namer, among: Mapping[str, Declaration] = OPTIONS
) -> dict[str, Any]:
    table = parsing.known_keys(values, among, name_of)
    return {key: among[key].parse(value, name_of(key)) for key, value in table.items()}


def _with_rules(values: Values, where: str) -> dict[str, Any]:
    """The values with both `rules` and `strict`, if they have either."""
    rules = values.get("rules", RuleSet.STRICT if values.get("strict") else None)
    if values.get("strict") and rules is not RuleSet.STRICT:
        raise UsageError(f"strict contradicts rules {rules}, {where}", "keep one of the two")
    return {**values, "rules": rules, "strict": rules is RuleSet.STRICT} if rules else dict(values)


def _parse_file(config: ConfigFile) -> dict[str, Any]:
    path = os.fsdecode(config.path)

    def parse_tool(name: str, table: Values) -> ToolOptions:
        for key, value in table.items():
            if isinstance(value, dict) and key not in _TOOL_OPTIONS:  # a dot in the tool's name
                hint = f'write [tool."{name}.{key}"]'
                raise UsageError(f"tool.{name}.{key} in {path} is a table", hint)
        return ToolOptions(**_parse(table, lambda k: f"tool.{name}.{k} in {path}", _TOOL_OPTIONS))

    values = _parse(parsing.parse_toml(config), lambda key: f"{key} in {path}")
    tables = values.get("tool", {}).items()
    return values | {"tool": {name.encode(): parse_tool(name, table) for name, table in tables}}


def _choose_owner(
    named: bytes | None, environment: Mapping[str, str], tools: bytes | None
) -> Owner:
    if named is not None:
        owner = find_owner(os.fsdecode(named))
    # Without root, SUDO_USER is only a leftover of `sudo -u`.
    elif is_privileged() and environment.get("SUDO_USER", "root") not in ("", "root"):
        owner = find_owner(environment["SUDO_USER"])
    else:
        owner = find_owner(
            os.stat(tools).st_uid if tools and os.path.isdir(tools) else os.geteuid()
        )
    if owner.uid == os.geteuid() and environment.get("HOME", "").startswith("/"):
        return replace(owner, home=os.fsencode(environment["HOME"]))
    return owner


def _expanded(path: bytes, home: bytes, mesh_home: bytes | None = None) -> bytes:
    """Expand `~` and $HOME to the owner's home. Under sudo the shell's way would give root's."""
    first, slash, rest = path.partition(b"/")
    if first in (b"~", b"$HOME", b"${HOME}"):
        return home.rstrip(b"/") + slash + rest or b"/"
    if mesh_home and first in (b"$MESH_HOME", b"${MESH_HOME}"):
        return mesh_home + slash + rest
    return path


def outermost(folders: Iterable[bytes]) -> tuple[bytes, ...]:
    """Drop repeats, and folders that lie inside another."""
    by_real: dict[bytes, bytes] = {}
    for folder in folders:
        by_real.setdefault(os.path.realpath(folder), folder)
    return tuple(
        folder
        for real, folder in by_real.items()
        if not any(other != real and is_within(real, other) for other in by_real)
    )


def pinned_flags(options: Options, keys: Iterable[str]) -> list[bytes]:
    """The flags of a scheduled command. What the file sets is left out, so that edits apply."""
    flagged = [k for k in keys if k in options.flagged and k != "guard_root"]
    guard = [b"--guard-root"] if options.guards_root else []
    return _as_flags(options, ["user", "watch", "tools", "state", "config", *flagged]) + guard


@lru_cache(maxsize=1)  # Most tools of a pass have the same limit.
def repeat_command(options: Options, command: bytes, timeout: float) -> tuple[bytes, ...]:
    """The start of a command that traces one run again, as it was traced."""
    optional = [*(["match", "state", "cwd"] if command == b"sweep" else []), *keys_in(TRACING)]
    keys = [*([] if options.guards_root else ["user"]), "watch", "tools", "config"]
    start = [b"sudo", b"meshtrace", command] if is_privileged() else [b"meshtrace", command]
    if options.mesh_home:  # It is to be repeated in the same folder, by the same user.
        keys = [key for key in keys if key in options.flagged or key == "config"]
    elif options.rules is RuleSet.MESH and command != b"sweep" and "rules" not in options.given:
        keys.append("rules")
    keys += [key for key in optional if key in options.given and key not in ("timeout", "strict")]
    is_default = timeout == options.timeout and "timeout" not in options.given
    limit = [] if is_default else [b"--timeout", _spelled(timeout)]
    return (*start, *_as_flags(options, keys), *limit)


def _as_flags(options: Options, keys: Iterable[str]) -> list[bytes]:
    config = options.config and options.config.path
    values = vars(options) | {"user": options.owner.name}
    values["config"] = None if config == parsing.DEFAULT_CONFIG else config
    values |= {key: options.flagged.get(key) for key in OPTIONS if OPTIONS[key].adds}
    words: list[bytes] = []
    for key in keys:
        flag = flag_of(key).encode()
        for value in values[key] if isinstance(values[key], tuple) else [values[key]]:
            if value is False and OPTIONS[key].negatable:
                words.append(flag_of("no_" + key).encode())
            elif value is not None and value is not False:
                words += [flag] if value is True else [flag, _spelled(value)]
    return words


def _spelled(value: object) -> bytes:
    if isinstance(value, float):
        return f"{value:f}".rstrip("0").rstrip(".").encode()
    return value if isinstance(value, bytes) else os.fsencode(str(value))

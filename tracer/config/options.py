"""The settled options: a flag beats the environment, which beats the config file."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from tracer.config.file import ConfigFile, read_config
from tracer.config.layer import Backend, Layer, ToolSettings, parse_layer
from tracer.system.owner import Owner, find_owner
from tracer.system.paths import is_within

Flags = Mapping[str, Any]

_VARIABLES = {"watch": "MESH_HOME", "tools": "MESH_BIN_DIR", "state": "MESHTRACE_STATE"}
_STATE_HOME = b"/var/lib/meshtrace"
_SPARED = ("tmux", "adb", "ssh", "gpg-agent")
_NO_SETTINGS = ToolSettings()


class Binding(Struct, frozen=True):
    """The corpus that a store belongs to, and the config that it was last swept with."""

    tools: bytes
    match: bytes
    watch: bytes
    config: ConfigFile | None = None


@dataclass(frozen=True)
class Options:
    owner: Owner
    watch: tuple[bytes, ...]
    tools: bytes
    state: bytes
    match: bytes
    json: bool
    budget: float
    max_timeout: float
    jobs: int
    notify: bytes | None
    textfile: bytes | None
    timeout: float
    kill_after: float
    strict: bool
    backend: Backend
    control_dir: bytes | None
    exempt: tuple[bytes, ...]
    spare: tuple[bytes, ...]
    skip: tuple[bytes, ...]
    exclusive: tuple[bytes, ...]
    env: dict[bytes, bytes]
    tool: dict[bytes, ToolSettings]
    config: ConfigFile | None
    given: Layer  # what was set anywhere, without defaults
    flagged: Layer  # the part of that which came from flags
    filed: Layer

    @property
    def guards_root(self) -> bool:
        """Root is the owner only by default, so it must not run what others can write."""
        return self.owner.uid == 0 and (self.given.user is None or bool(self.given.guard_root))

    @property
    def binding(self) -> Binding:
        return Binding(self.tools, self.match, self.watch[0], self.config)

    def settings_of(self, tool: bytes) -> ToolSettings:
        return self.tool.get(tool, _NO_SETTINGS)

    def expand(self, path: str | bytes) -> bytes:
        return _expanded(os.fsencode(path), self.owner.home, self.watch[0])


def resolve(flags: Flags, environment: Mapping[str, str], stored: Binding | None = None) -> Options:
    """`stored` supplies the defaults of a reading command."""
    config = read_config(flags.get("config")) or (stored.config if stored else None)
    filed = config.parse() if config else Layer()
    flagged = parse_layer(
        {k: v for k, v in flags.items() if k in Layer.__struct_fields__ and v is not None},
        lambda key: "--" + key.partition("[")[0].replace("_", "-"),
    )
    exported = {key: environment[name] for key, name in _VARIABLES.items() if environment.get(name)}
    typed = flagged.over(parse_layer(exported, lambda key: _VARIABLES[key.partition("[")[0]]))
    given = typed.over(filed)

    def absolute(key: str, word: str, home: bytes) -> bytes:
        # A relative path in the file starts at the file, since cron's folder is anybody's guess.
        base = os.path.dirname(config.path) if config and getattr(typed, key) is None else b""
        return os.path.abspath(os.path.join(base, _expanded(os.fsencode(word), home)))

    def path(key: str) -> bytes | None:
        word = getattr(given, key)
        return None if word is None else absolute(key, word, owner.home)

    named_tools = given.tools and absolute("tools", given.tools, os.path.expanduser(b"~"))
    owner = _choose_owner(given.user, environment, named_tools or None)
    if owner.uid == os.geteuid() and environment.get("HOME", "").startswith("/"):
        owner = replace(owner, home=os.fsencode(environment["HOME"]))
    watch = _outermost(absolute("watch", word, owner.home) for word in given.watch or ())
    watch = watch or (stored.watch if stored else os.path.join(owner.home, b".mesh"),)
    return Options(
        owner=owner,
        watch=watch,
        tools=path("tools") or (stored.tools if stored else _expanded(b"~/.local/bin", owner.home)),
        state=path("state") or os.path.join(_STATE_HOME, os.fsencode(owner.name)),
        match=os.fsencode(given.match or (stored.match if stored else "mesh-*")),
        json=bool(given.json),
        budget=_number(given.budget, 20 * 3600),
        max_timeout=_number(given.max_timeout, 300),
        jobs=given.jobs or 1,
        notify=os.fsencode(given.notify) if given.notify else None,
        textfile=path("textfile"),
        timeout=_number(given.timeout, 30),
        kill_after=_number(given.kill_after, 10),
        strict=bool(given.strict),
        backend=given.backend or "auto",
        control_dir=path("control_dir"),
        exempt=tuple(_expanded(glob, owner.home, watch[0]) for glob in _raw(given.exempt)),
        spare=_raw(_SPARED if given.spare is None else given.spare),
        skip=_raw(given.skip),
        exclusive=_raw(given.exclusive),
        env={k.encode(): str(value).encode() for k, value in (given.env or {}).items()},
        tool={name.encode(): settings for name, settings in (given.tool or {}).items()},
        config=config,
        given=given,
        flagged=flagged,
        filed=filed,
    )


def _choose_owner(named: str | None, environment: Mapping[str, str], tools: bytes | None) -> Owner:
    if named is not None:
        return find_owner(str(named))
    # Without root, SUDO_USER is only a leftover of `sudo -u`.
    if os.geteuid() == 0 and environment.get("SUDO_USER", "root") not in ("", "root"):
        return find_owner(environment["SUDO_USER"])
    if tools and os.path.isdir(tools):
        return find_owner(os.stat(tools).st_uid)
    return find_owner(os.geteuid())


def _expanded(path: bytes, home: bytes, mesh_home: bytes | None = None) -> bytes:
    """The owner's home, not root's, which is what the shell's own expansion would give."""
    first, slash, rest = path.partition(b"/")
    if first in (b"~", b"$HOME", b"${HOME}"):
        return home.rstrip(b"/") + slash + rest or b"/"
    if mesh_home and first in (b"$MESH_HOME", b"${MESH_HOME}"):
        return mesh_home + slash + rest
    return path


def _outermost(folders: Iterable[bytes]) -> tuple[bytes, ...]:
    """Drop repeats, and folders that lie inside another."""
    by_real: dict[bytes, bytes] = {}
    for folder in folders:
        by_real.setdefault(os.path.realpath(folder), folder)
    return tuple(
        folder
        for real, folder in by_real.items()
        if not any(other != real and is_within(real, other) for other in by_real)
    )


def _raw(words: Iterable[str] | None) -> tuple[bytes, ...]:
    return tuple(os.fsencode(word) for word in words or ())


def _number(value: float | None, default: float) -> float:
    return float(default if value is None else value)

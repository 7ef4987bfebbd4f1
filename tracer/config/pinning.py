"""Options turned back into flags, for a command that must mean the same later and elsewhere."""

import os
from collections.abc import Iterable

from tracer.config.file import DEFAULT_PATH
from tracer.config.options import Options

_OF_A_PASS = ("match", "budget", "max_timeout", "jobs", "notify", "textfile", "timeout")
_OF_TRACING = ("kill_after", "strict", "backend", "control_dir")


def pinned_flags(options: Options) -> list[bytes]:
    """The owner, the folders and the flags. What the config sets stays the config's to change."""
    flagged = [k for k in _OF_A_PASS + _OF_TRACING if getattr(options.flagged, k) is not None]
    guard = [b"--guard-root"] if options.guards_root else []
    return _as_flags(options, ["user", "watch", "tools", "state", "config", *flagged]) + guard


def _as_flags(options: Options, keys: Iterable[str]) -> list[bytes]:
    words: list[bytes] = []
    for key in keys:
        flag = b"--" + key.replace("_", "-").encode()
        for value in _values(options, key):
            words += [flag] if value is True else [flag, _spelled(value)]
    return words


def repeat_command(options: Options, command: bytes, timeout: float) -> tuple[bytes, ...]:
    """The start of a command that traces one run again, as it was traced."""
    optional = ["match", "state"] if command == b"sweep" else []
    keys = ["user", "watch", "tools", "config"]
    keys += [key for key in (*optional, *_OF_TRACING) if getattr(options.given, key) is not None]
    if options.guards_root:
        keys.remove("user")
    limit = [b"--timeout", _spelled(timeout)] if timeout != 30 else []
    return (b"sudo", b"meshtrace", command, *_as_flags(options, keys), *limit)


def _values(options: Options, key: str) -> list[object]:
    if key == "user":
        return [options.owner.name]
    if key == "config":
        named = options.config and options.config.path != DEFAULT_PATH
        return [options.config.path] if options.config and named else []
    value = getattr(options, key)
    if value is None or value is False:
        return []
    return list(value) if isinstance(value, tuple) else [value]


def _spelled(value: object) -> bytes:
    if isinstance(value, float):
        return f"{value:f}".rstrip("0").rstrip(".").encode()
    return value if isinstance(value, bytes) else os.fsencode(str(value))

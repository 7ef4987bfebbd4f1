"""Options turned back into flags, for a command that must mean the same later and elsewhere."""

import os
from collections.abc import Iterable

from tracer.config.file import DEFAULT_PATH
from tracer.config.options import Options


def as_flags(options: Options, keys: Iterable[str]) -> list[bytes]:
    words: list[bytes] = []
    for key in keys:
        flag = b"--" + key.replace("_", "-").encode()
        for value in _values(options, key):
            words += [flag] if value is True else [flag, _spelled(value)]
    return words


def repeat_command(options: Options, command: bytes, timeout: float) -> tuple[bytes, ...]:
    """The start of a command that traces one run again, as it was traced."""
    optional = ["match", "state"] if command == b"sweep" else []
    optional += ["kill_after", "backend", "control_dir"]
    keys = ["user", "watch", "tools", "config", "strict"]
    keys += [key for key in optional if getattr(options.given, key) is not None]
    if options.guards_root:
        keys.remove("user")
    limit = [b"--timeout", _spelled(timeout)] if timeout != 30 else []
    return (b"sudo", b"meshtrace", command, *as_flags(options, keys), *limit)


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

"""Parsing option values and the TOML file, with errors that name the key and the fix."""

import os
import re
import shlex
import tomllib
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Struct

from tracer import limits
from tracer.errors import UsageError
from tracer.system.paths import absolute_path
from tracer.text import did_you_mean

DEFAULT_CONFIG = b"/etc/meshtrace.toml"

_UNITS = {"d": 86400.0, "h": 3600.0, "m": 60.0, "s": 1.0, "ms": 0.001}
_NUMBER = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)"
_PART = re.compile(rf"({_NUMBER}) *(ms|[dhms]) *")
_TYPE_WORDS = {
    "int": "a whole number",
    "float": "a fraction",
    "str": "text",
    "bool": "true or false",
    "array": "a list",
    "object": "a table",
}

Namer = Callable[[str], str]  # says where a key came from, for error messages


class ValueType(NamedTuple):
    """A type of option value."""

    metavar: str
    parse: Callable[[Any], Any]  # raises ValueError
    flag_type: type = str
    hint: str = "correct the value"

    def parse_named(self, value: object, name: str) -> Any:
        """As `parse`, but raises a usage error that names the flag or key."""
        try:
            return self.parse(value)
        except ValueError as error:
            raise UsageError(f"{name}: {error}", self.hint) from None


class Accepted(Struct, frozen=True, forbid_unknown_fields=True):
    """A known finding that the config accepts."""

    path: Annotated[str, Meta(min_length=1)]
    reason: Annotated[str, Meta(min_length=1)]


class ConfigFile(Struct, frozen=True):
    path: bytes
    content: bytes


def duration(value: object) -> float:
    """Seconds, from a duration as people type it: 2700, 45m, 1.5h, 1h30m."""
    text = str(value).strip().lower()
    if re.fullmatch(_NUMBER, text):
        seconds = float(text)
    elif text and not _PART.sub("", text):
        seconds = sum(float(number) * _UNITS[unit] for number, unit in _PART.findall(text))
    else:
        raise ValueError(f"'{value}' is not a duration such as 2700, 45m, 1.5h, 1h30m or 7d")
    if seconds > 3650 * _UNITS["d"]:
        raise ValueError(f"'{value}' is over ten years")
    return seconds


def _positive_duration(value: object) -> float:
    if not (seconds := duration(value)):
        raise ValueError("expected a duration above 0")
    return seconds


def _text(value: object) -> bytes:
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"expected some text, got {value!r}")
    return os.fsencode(value)


def _checked(shape: Any, value: object) -> Any:
    """msgspec's type check, with its message in plain words."""

    def translate(found: re.Match[str]) -> str:
        return " or ".join(_TYPE_WORDS.get(kind, kind) for kind in found[1].split(" | "))

    try:
        return msgspec.convert(value, shape)
    except msgspec.ValidationError as error:
        complaint = str(error).partition(" - at `")[0]
        complaint = re.sub(r"`([^`]*)`", translate, complaint[0].lower() + complaint[1:])
        raise ValueError(complaint) from None


def _arguments(value: object) -> tuple[bytes, ...]:
    words = shlex.split(value) if isinstance(value, str) else _checked(list[str], value)
    return tuple(map(os.fsencode, words))


def _variables(value: object) -> dict[bytes, bytes]:
    table = _checked(dict[Annotated[str, Meta(pattern="^[^=]+$")], str | int], value)
    return {name.encode(): str(text).encode() for name, text in table.items()}


def _variable_name(value: object) -> bytes:
    if b"=" in (name := _text(value)):
        raise ValueError(f"expected the name of a variable, got {value!r}")
    return name


def text(metavar: str) -> ValueType:
    return ValueType(metavar, _text)


def number(least: int, most: int) -> ValueType:
    return ValueType(
        "N", lambda value: _checked(Annotated[int, Meta(ge=least, le=most)], value), int
    )


def choice(*names: str) -> ValueType:
    def parse(value: Any) -> str:
        if value not in names:
            raise ValueError(f"'{value}' is not one of its values")
        return names[names.index(value)]

    return ValueType("NAME", parse, hint=f"use {', '.join(names[:-1])} or {names[-1]}")


SWITCH = ValueType("", lambda value: _checked(bool, value), bool)
TIME, POSITIVE_TIME = ValueType("TIME", duration), ValueType("TIME", _positive_duration)
# Paths are made absolute, and `~` is expanded in them and in path globs.
FOLDER, FILE, PATH_GLOB, GLOB = text("DIR"), text("FILE"), text("GLOB"), text("GLOB")
ARGUMENTS = ValueType("", _arguments, hint="write a list of words")
VARIABLES = ValueType("", _variables)
VARIABLE_NAME = ValueType("NAME", _variable_name)
ACCEPTED = ValueType("", lambda value: _checked(Accepted, value))
TABLES = ValueType(
    "", lambda value: _checked(dict[str, dict[str, Any]], value), hint="use [tool.NAME]"
)


def known_keys(values: Mapping[str, Any], keys: Collection[str], name_of: Namer) -> dict[str, Any]:
    """The values under their keys' usual spelling, which is with underscores."""
    table: dict[str, Any] = {}
    for spelling, value in values.items():
        key = spelling.replace("-", "_")
        if key not in keys:
            hint = did_you_mean(key, keys, f"the keys here are {', '.join(keys)}")
            raise UsageError(f"{name_of(spelling)} is not a known key", hint)
        if key in table:
            raise UsageError(f"{name_of(spelling)} is set twice", "keep one spelling")
        table[key] = value
    return table


def read_config(named: bytes | None) -> ConfigFile | None:
    path = DEFAULT_CONFIG if named is None else absolute_path(named)
    try:
        with open(path, "rb") as file:
            content = file.read(limits.CONFIG_BYTES + 1)
    except OSError as error:
        if named is None and isinstance(error, FileNotFoundError):
            return None
        raise UsageError(
            f"cannot read the config file {os.fsdecode(path)} ({error.strerror})",
            "check its path and mode, or name another with --config",
        ) from None
    if len(content) > limits.CONFIG_BYTES:
        raise UsageError(
            f"{os.fsdecode(path)} is over {limits.CONFIG_BYTES // limits.MIB} MiB",
            "name the TOML file with --config",
        )
    return ConfigFile(path, content)


def parse_toml(config: ConfigFile) -> dict[str, Any]:
    name = os.fsdecode(config.path)
    try:
        source = config.content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = config.content.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{name} is not UTF-8 (line {line})", "save it as UTF-8") from None
    if "\0" in source:
        line = source.count("\n", 0, source.index("\0")) + 1
        raise UsageError(
            f"{name} has NUL bytes (line {line}), as a power cut or UTF-16 leaves",
            "restore the lost text and save it as UTF-8",
        )
    try:
        values = tomllib.loads(source)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(
            f"{name} is not valid TOML: {error}",
            'fix that line: text and durations need straight quotes, as in budget = "45m"',
        ) from None
    if "\\x00" in repr(values).replace("\\\\", ""):
        raise UsageError(f"{name} has a NUL character in a value", "remove the \\u0000")
    return values

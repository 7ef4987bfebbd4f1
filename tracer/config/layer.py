"""One source's settings, checked. Flags, the environment and the file all take this shape."""

import re
import shlex
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from tracer import limits
from tracer.config.durations import Seconds
from tracer.errors import UsageError
from tracer.text import did_you_mean

Backend = Literal["auto", "ebpf", "fanotify"]
Shape = TypeVar("Shape", bound=Struct)
Text = Annotated[str, Meta(min_length=1)]

_LISTS = ("watch", "exempt", "spare", "skip", "exclusive")
_ABOVE_ZERO = ("timeout", "cadence")
_TYPE_WORDS = {
    "int": "a whole number",
    "float": "a fraction",
    "str": "text",
    "bool": "true or false",
    "array": "a list",
    "object": "a table",
}
_LOCATED = re.compile(r"(.*) - at `(?:key` in `)?\$\.?(.*)`", re.DOTALL)


class Accepted(Struct, frozen=True, forbid_unknown_fields=True):
    path: Text
    reason: Text


class ToolSettings(Struct, frozen=True, forbid_unknown_fields=True):
    args: tuple[str, ...] | None = None
    timeout: Seconds | None = None
    ok_exit: tuple[Annotated[int, Meta(ge=0, le=255)], ...] = ()
    exclusive: bool = False
    accept: tuple[Accepted, ...] = ()


class Word(str):
    """A path or command, which may hold bytes that are not UTF-8."""


class Layer(Struct, frozen=True):
    watch: tuple[Word, ...] | None = None
    tools: Word | None = None
    state: Word | None = None
    user: Word | None = None
    guard_root: bool | None = None
    json: bool | None = None
    match: Word | None = None
    budget: Seconds | None = None
    max_timeout: Seconds | None = None
    jobs: Annotated[int, Meta(ge=1, le=limits.JOBS)] | None = None
    notify: Word | None = None
    textfile: Word | None = None
    timeout: Seconds | None = None
    kill_after: Seconds | None = None
    strict: bool | None = None
    backend: Backend | None = None
    control_dir: Word | None = None
    window: Seconds | None = None
    cadence: Seconds | None = None
    corpus_size: Annotated[int, Meta(ge=1, le=10**9)] | None = None
    seconds_per_tool: Seconds | None = None
    exempt: tuple[Word, ...] | None = None
    spare: tuple[Word, ...] | None = None
    skip: tuple[Word, ...] | None = None
    exclusive: tuple[Word, ...] | None = None
    env: dict[Annotated[str, Meta(pattern="^[^=]+$")], str | int] | None = None
    tool: dict[str, ToolSettings] | None = None

    def over(self, lower: "Layer") -> "Layer":
        mine = {k: v for k, v in msgspec.structs.asdict(self).items() if v is not None}
        return msgspec.structs.replace(lower, **mine)


def parse_layer(values: Mapping[str, Any], name_of: Callable[[str], str]) -> Layer:
    """`name_of` says where a key came from, for error messages."""
    table = _known(values, Layer, name_of)
    for key in _LISTS:
        if isinstance(table.get(key), str):
            table[key] = [table[key]]
    if isinstance(tools := table.get("tool"), dict):
        table["tool"] = {name: _parse_tool(name, each, name_of) for name, each in tools.items()}
    return _converted(table, Layer, name_of)


def _parse_tool(name: str, values: object, outer: Callable[[str], str]) -> ToolSettings:
    def name_of(key: str) -> str:
        return outer(f"tool.{name}.{key}")

    if not isinstance(values, dict):
        raise UsageError(f"{outer('tool.' + name)} is not a table", "write it as [tool.NAME]")
    for key, value in values.items():
        if isinstance(value, dict) and key != "accept":
            raise UsageError(f"{name_of(key)} is a table", f'write [tool."{name}.{key}"]')
    table = _known(values, ToolSettings, name_of)
    for key, single in (("ok_exit", int), ("accept", dict)):
        if isinstance(table.get(key), single):
            table[key] = [table[key]]
    if isinstance(table.get("args"), str):
        try:
            table["args"] = shlex.split(table["args"])
        except ValueError as error:
            raise UsageError(f"{name_of('args')}: {error}", "write a list of words") from None
    return _converted(table, ToolSettings, name_of)


def _known(
    values: Mapping[str, Any], shape: type[Struct], name_of: Callable[[str], str]
) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for spelling, value in values.items():
        key = spelling.replace("-", "_")
        if key not in shape.__struct_fields__:
            keys = shape.__struct_fields__
            hint = did_you_mean(key, keys, f"the keys here are {', '.join(keys)}")
            raise UsageError(f"{name_of(spelling)} is not a known key", hint)
        if key in table:
            raise UsageError(f"{name_of(spelling)} is set twice", "keep one spelling")
        table[key] = value
    return table


def _converted(table: dict[str, Any], shape: type[Shape], name_of: Callable[[str], str]) -> Shape:
    try:
        result = msgspec.convert(table, shape, dec_hook=_custom)
    except msgspec.ValidationError as error:
        found = _LOCATED.fullmatch(str(error))
        what, key = found.groups() if found else (str(error), "")
        hint = "use auto, ebpf or fanotify" if key == "backend" else "correct the value"
        raise UsageError(f"{name_of(key)}: {_in_plain_words(what)}", hint) from None
    for key in _ABOVE_ZERO:
        if getattr(result, key, None) == 0:
            raise UsageError(f"{name_of(key)} is 0", "give a duration above 0")
    return result


def _in_plain_words(complaint: str) -> str:
    def translate(found: re.Match[str]) -> str:
        kinds = [kind for kind in found[1].split(" | ") if kind != "null"]
        return " or ".join(_TYPE_WORDS.get(kind, kind) for kind in kinds)

    return re.sub(r"`([^`]*)`", translate, complaint[:1].lower() + complaint[1:])


def _custom(kind: type, value: object) -> object:
    if kind is Seconds:
        return Seconds.parse(value)
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"expected some text, got {value!r}")
    return Word(value)

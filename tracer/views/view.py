"""The base of the views, and the JSON object that a view stands for."""

from functools import cache
from typing import Annotated, Self, TypeVar

from msgspec import UNSET, Struct
from msgspec.structs import fields

from tracer.text import time_of

_Value = TypeVar("_Value")
_NOT_IN_JSON = "not in JSON"

Time = Annotated[float, "a wall time, which JSON gives in UTC"]
NotInJson = Annotated[_Value, _NOT_IN_JSON]


class View(Struct, frozen=True):
    """Facts for a report. Its JSON keys are a promise to users: add, and never rename."""

    @classmethod
    def of(cls, *sources: object, **given: object) -> Self:
        """A view with the given fields, and the sources' attributes of the same names."""
        copied = {
            name: getattr(source, name)
            for source in sources
            for name in cls.__struct_fields__
            if name not in given and hasattr(source, name)
        }
        return cls(**copied, **given)


def json_members(view: Struct) -> dict[str, object]:
    """A view's fields by their JSON keys, without those that are unset."""
    return {
        key: time_of(value) if is_time else value
        for name, key, is_time in _json_fields(type(view))
        if (value := getattr(view, name)) is not UNSET
    }


@cache
def _json_fields(kind: type[Struct]) -> list[tuple[str, str, bool]]:
    return [
        (each.name, each.encode_name, each.type in (Time, Time | None))
        for each in fields(kind)
        if _NOT_IN_JSON not in getattr(each.type, "__metadata__", ())
    ]

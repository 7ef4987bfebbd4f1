"""An immutable mapping that is cheap to copy with one key changed."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

V = TypeVar("V")

# Near the square root of a large corpus, which balances the two copies in `updated`.
_MERGE_AT = 96


@dataclass(frozen=True, slots=True, eq=False)
class Overlay(Mapping[bytes, V]):
    """A shared base under a few recent changes, so that an event doesn't copy the corpus."""

    base: dict[bytes, V]
    recent: dict[bytes, V] = field(default_factory=dict)

    def updated(self, key: bytes, value: V) -> "Overlay[V]":
        recent = {**self.recent, key: value}
        if key not in self.base or len(recent) >= _MERGE_AT:
            return Overlay(self.base | recent)
        return Overlay(self.base, recent)

    def __getitem__(self, key: bytes) -> V:
        return self.recent[key] if key in self.recent else self.base[key]

    def __iter__(self) -> Iterator[bytes]:
        return iter(self.base)

    def __len__(self) -> int:
        return len(self.base)

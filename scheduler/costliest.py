"""The tools and name families that a lap spends its time on."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from scheduler.families import family

_SHOWN = 10


@dataclass(frozen=True, slots=True)
class Spender:
    name: bytes
    tools: int
    seconds: float
    share: float  # of all measured seconds


def costliest_tools(measured: Mapping[bytes, float]) -> tuple[Spender, ...]:
    return _top(measured, lambda name: name)


def costliest_families(measured: Mapping[bytes, float]) -> tuple[Spender, ...]:
    return _top(measured, family)


def _top(measured: Mapping[bytes, float], key: Callable[[bytes], bytes]) -> tuple[Spender, ...]:
    groups: defaultdict[bytes, list[float]] = defaultdict(list)
    for name, cost in measured.items():
        groups[key(name)].append(cost)
    total = sum(measured.values()) or 1.0
    top = heapq.nsmallest(_SHOWN, groups.items(), key=lambda group: (-sum(group[1]), group[0]))
    return tuple(Spender(name, len(costs), sum(costs), sum(costs) / total) for name, costs in top)

"""What the old sweep accused, most of it falsely, beside what tracing has found since."""

import os
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from tracer.dropin import dotfiles
from tracer.report.overview import Overview
from tracer.report.terminal import columns, heading, some
from tracer.text import decoded, plain

_STATES = _CONFIRMED, _NOT_REPRODUCED, _UNCHECKED = (
    "confirmed",
    "not reproduced",
    "not yet rechecked",
)
_SHOWN = 30


class Accusation(NamedTuple):
    tool: bytes
    path: bytes
    state: str


def old_accusations(view: Overview) -> list[Accusation]:
    proven = {(finding.tool, finding.path) for finding in view.open_findings}
    rechecked = {row.name for row in view.tools if row.standing.complete_at is not None}
    found = []
    for line in dotfiles.read_lines(view.options, dotfiles.ACCUSATIONS):
        tool, *rest = line.split(None, 1)
        if not rest:
            continue  # torn
        path = os.path.normpath(dotfiles.path_of(view.options, view.options.expand(rest[0])))
        state = _NOT_REPRODUCED if tool in rechecked else _UNCHECKED
        found.append(Accusation(tool, path, _CONFIRMED if (tool, path) in proven else state))
    return sorted(set(found), key=lambda each: (_STATES.index(each.state), each))


def accusation_lines(accusations: list[Accusation]) -> Iterator[str]:
    if accusations:
        counts = Counter(each.state for each in accusations)
        yield ""
        yield heading("Old accusations: " + ", ".join(f"{n:,} {s}" for s, n in counts.items()))
        rows = [(plain(each.tool), plain(each.path), each.state) for each in accusations]
        yield from some(list(columns(rows)), _SHOWN)


def accusation_documents(accusations: list[Accusation]) -> list[dict[str, str]]:
    return [
        {"tool": decoded(a.tool), "path": decoded(a.path), "state": a.state} for a in accusations
    ]

"""Coverage: whether each tool, as it is now, has a recent conclusive verdict.

The verdict may come from a sweep or from observation. A tool's place in the lap has no part in it.
"""

from collections import Counter
from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

from msgspec import field

from scheduler.capacity import family
from scheduler.state import ToolRecord
from tracer.results import Depth
from tracer.store.entries import ToolStatus
from tracer.views.view import View


class Coverage(StrEnum):
    """A tool has the first of these that applies."""

    NEVER_JUDGED = "never-judged"  # it was run, and no run was conclusive
    NOT_RUN = "not-run"
    CHANGED = "changed"  # since its verdict
    STALE = "stale"
    COVERED = "covered"


class ToolRow(NamedTuple):
    """What is stored of one tool, and whether it is covered."""

    name: bytes
    record: ToolRecord
    status: ToolStatus
    in_lap: bool
    coverage: Coverage
    depth: Depth | None  # if its present code has been measured


class DepthView(View, frozen=True):
    """How much of a tool's real code its test ran."""

    tool: bytes
    hollow: bool | None
    why: str
    lines_run: int
    lines: int
    functions_not_run: tuple[str, ...]


class BlindSpot(View, frozen=True):
    """A family of tools that are not all covered."""

    family: bytes
    covered: int = field(name="with_result")
    tools: int


def coverage_of(digest: str, record: ToolRecord, status: ToolStatus, oldest: float) -> Coverage:
    """`digest` is the tool's present hash. A verdict from before `oldest` is stale."""
    if status.conclusive_at is None:
        # A test that takes its pass down leaves an interruption, and no run.
        was_run = status.verdict is not None or record.interruptions > 0
        return Coverage.NEVER_JUDGED if was_run else Coverage.NOT_RUN
    if status.conclusive_digest not in (digest, None):
        return Coverage.CHANGED
    return Coverage.STALE if status.conclusive_at < oldest else Coverage.COVERED


def depth_counts(rows: Sequence[ToolRow]) -> dict[str, int]:
    words = {True: "hollow", False: "real", None: "unknown"}
    counts = Counter(words[row.depth.hollow] if row.depth else "not-measured" for row in rows)
    return {word: counts[word] for word in (*words.values(), "not-measured")}


def blind_spots(rows: Sequence[ToolRow]) -> list[BlindSpot]:
    """The least covered first."""
    sizes = Counter(family(row.name) for row in rows)
    covered = Counter(family(row.name) for row in rows if row.coverage is Coverage.COVERED)
    spots = [BlindSpot(name, covered[name], n) for name, n in sizes.items() if covered[name] < n]
    return sorted(spots, key=lambda spot: (spot.covered / spot.tools, -spot.tools, spot.family))

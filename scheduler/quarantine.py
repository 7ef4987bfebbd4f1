"""Telling a tool that ends passes from one that was merely running when a pass ended."""

from dataclasses import replace

from scheduler.state import ALONE_AFTER, Record, Tool

WEEK = 7 * 86400.0

# Suspects run one after another, so a slow row of them could still be going when the usual kill
# lands, at 2,700 s. A run whose limit reaches past this point can't earn the last strike.
FAIR_SECONDS = 1800.0


def runs_alone(tool: Tool, record: Record) -> bool:
    return tool.exclusive or record.interruptions >= ALONE_AFTER


def is_late(elapsed: float, limit: float, first: bool) -> bool:
    """The first run of a pass is never late: no pass can offer it more time."""
    return not first and elapsed + limit > FAIR_SECONDS


def interrupted(record: Record) -> Record:
    excused = record.late and record.interruptions == ALONE_AFTER
    count = record.interruptions + (0 if excused else 1)
    return replace(record, claimed=False, late=False, interruptions=count)


def try_is_due(record: Record, wall: float) -> bool:
    """A new digest clears `tried_at`, which is how a changed file earns its one try."""
    return record.quarantined and (record.tried_at is None or wall - record.tried_at >= WEEK)

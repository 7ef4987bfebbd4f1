"""The order of a pass: retries, tries from quarantine, and the walk through the names."""

from collections.abc import Mapping

from scheduler.quarantine import try_is_due
from scheduler.state import PROBATION, RETRY, ROTATION, Ledger, Record, Slot


def queue_of(
    records: Mapping[bytes, Record], ledger: Ledger, from_head: bool, wall: float
) -> list[Slot]:
    names = sorted(records)
    free = [name for name in names if not records[name].quarantined]
    # The likeliest culprit goes first, before the innocent can be interrupted beside it again.
    owed = sorted((n for n in free if records[n].owed), key=lambda n: -records[n].interruptions)
    retries = [Slot(name, RETRY) for name in owed]
    # The longest wait first, so that one poison tool can't take every try.
    due = sorted(
        (name for name in names if try_is_due(records[name], wall)),
        key=lambda name: records[name].tried_at or 0.0,
    )
    tries = [Slot(name, PROBATION) for name in due]
    rest = [name for name in free if not records[name].owed]
    walk = _walk(rest, records, ledger, None if from_head else ledger.cursor)
    # A try may well end the pass. Two such passes in a row could starve the walk for good.
    return retries + (walk + tries if ledger.probing else tries + walk)


def _walk(
    names: list[bytes], records: Mapping[bytes, Record], ledger: Ledger, cursor: bytes | None
) -> list[Slot]:
    """The rest of this turn, then the next turn as far as the tools that this one left out."""
    if cursor is None:
        ahead = []
    elif cursor in records:
        ahead = [name for name in names if name > cursor]
    else:
        ahead = names
    if ledger.catching_up:
        ahead = [name for name in ahead if records[name].turn != ledger.turn]
    taken = set(ahead)
    this_turn = [Slot(name, ROTATION, ledger.turn) for name in ahead]
    return this_turn + [Slot(n, ROTATION, ledger.turn + 1) for n in names if n not in taken]

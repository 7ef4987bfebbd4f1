"""Laps: bookkeeping of when the whole corpus was last covered. They never steer the walk."""

from dataclasses import replace

from scheduler.state import Ledger, Record, State


def swept_in_lap(ledger: Ledger, record: Record) -> bool:
    # By number, not by time, so that a jump of the clock can't close a lap or hold it open.
    return record.lap == ledger.lap


def close_if_complete(state: State, wall: float) -> State:
    if state.agenda.named or state.lap_missing or not state.active:
        return state
    opened = state.ledger.lap_opened
    ledger = replace(
        state.ledger,
        lap=state.ledger.lap + 1,
        lap_opened=wall,
        lap_closed=wall,
        lap_took=wall - opened if opened is not None and wall >= opened else None,
    )
    return replace(state, ledger=ledger, lap_missing=state.active)

"""The verdict: forgery on proof alone, clean only when nothing could have been missed."""

from collections.abc import Collection
from typing import NamedTuple

from tracer.attribution.changes import Attribution
from tracer.attribution.trace import Trace
from tracer.results import Reason, Verdict
from tracer.runner.protocol import Ended, Outcome

_NOT_APPLICABLE = 2
_OUTCOME_REASONS = {
    Outcome.TIMEOUT: Reason.TIMEOUT,
    Outcome.LEAKED: Reason.LEAKED,
    Outcome.UNRUNNABLE: Reason.UNRUNNABLE,
}


class Judgement(NamedTuple):
    verdict: Verdict
    shortfall: Reason | None
    control: bool
    notes: list[str]


def judge(trace: Trace, found: Attribution, ended: Ended, ok_exit: Collection[int]) -> Judgement:
    misses = [
        f"{witness} missed the {which} control"
        for which, returned in (("opening", trace.opening), ("closing", trace.closing))
        for witness in trace.missed(returned)
    ]
    blindness = [*misses, *trace.blinded]
    if ended.pid is not None and ended.pid not in trace.pids:
        blindness.append("no witness saw the test start")
    shortfall = _shortfall(trace, found, ended, ok_exit, blind=bool(blindness))
    if any(change.rule.durable for change in found.changes):
        verdict = Verdict.FORGERY
    else:
        verdict = Verdict.INCONCLUSIVE if shortfall else Verdict.CLEAN
    notes = [*blindness, ended.error] if ended.error else blindness
    return Judgement(verdict, shortfall, not misses, notes)


def _shortfall(
    trace: Trace, found: Attribution, ended: Ended, ok_exit: Collection[int], blind: bool
) -> Reason | None:
    if ended.outcome is Outcome.INTERRUPTED:
        return Reason.INTERRUPTED
    # Before blindness, since an overflow can take the control with it.
    if trace.lost:
        return Reason.EVENTS_LOST
    if blind or ended.outcome is Outcome.ABANDONED:
        return Reason.BLIND
    if ended.outcome in _OUTCOME_REASONS:
        return _OUTCOME_REASONS[ended.outcome]
    if ended.exit_code != 0 and ended.exit_code not in ok_exit:
        return Reason.NOT_APPLICABLE if ended.exit_code == _NOT_APPLICABLE else Reason.FAILED
    return Reason.UNEXPLAINED if found.unexplained else None

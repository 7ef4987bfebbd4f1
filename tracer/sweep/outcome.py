"""The runs of one command, and the exit status that they add up to."""

from collections import Counter
from collections.abc import Iterator

from tracer.config.options import Options
from tracer.corpus.rules import acceptance
from tracer.errors import Status
from tracer.results import Reason, Run, Verdict
from tracer.store.entries import pack_run, unpack_run

_UNSEEN = (Reason.BLIND, Reason.EVENTS_LOST)


class Tally:
    def __init__(self, options: Options) -> None:
        self.verdicts: Counter[Verdict] = Counter()
        self.unseen = 0
        self.events_lost = 0
        self.accused = False
        self._options = options
        # Packed, since thousands of runs each list the same noisy neighbours.
        self._runs: list[tuple[bytes, int | None]] = []

    def add(self, run: Run) -> None:
        self.verdicts[run.verdict] += 1
        self.unseen += run.shortfall in _UNSEEN
        self.events_lost += sum(run.lost.values())
        self.accused |= any(not acceptance(self._options, run.tool, path) for path in run.forged())
        self._runs.append((pack_run(run), run.id))

    def runs(self) -> Iterator[Run]:
        return (unpack_run(packed, number) for packed, number in self._runs)

    def status(self, truncated: bool) -> Status:
        if truncated:
            return Status.TRUNCATED
        if self.accused:
            return Status.FORGERY
        undecided = self.verdicts[Verdict.INCONCLUSIVE]
        if self.unseen or undecided == len(self._runs) or (undecided and self._options.strict):
            return Status.CANNOT
        return Status.OK

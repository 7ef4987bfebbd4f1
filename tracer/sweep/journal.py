"""What a pass writes to the store, and when."""

import os
from collections.abc import Sequence

from msgspec.structs import replace

from scheduler.history import DAY, PassSample
from tracer.corpus.source import digest_of
from tracer.findings.life import after_run, gone_with_their_tools
from tracer.results import Run
from tracer.store.entries import Pass, Snapshot
from tracer.sweep.state import Sweep
from tracer.system.paths import is_within
from tracer.tracing.conclusion import Traced


class Journal:
    def __init__(self, sweep: Sweep, before: Snapshot) -> None:
        self._sweep, self._pass = sweep, None
        store, state, now = sweep.store, sweep.state, sweep.clock.started
        if sweep.options.budget <= 0:
            return
        forecast = None if state.agenda.named else _forecast_days(sweep, before)
        with store.transaction():
            store.save_binding(sweep.options.binding)
            if not state.agenda.named:
                store.save_ledger(state.ledger)
                store.replace_records(state.records)
                present = {*sweep.corpus.scripts, *sweep.corpus.unreadable}
                store.save_findings(gone_with_their_tools(store.findings(), present, now))
                self._pass = Pass(
                    sample=PassSample(), pid=os.getpid(), backend=sweep.backend, forecast=forecast
                )
                self._save_pass()
                store.prune(now)

    def commit(self, finished: Sequence[Traced], claimed: bytes | None) -> list[Run]:
        """Results and the next claim share one flush to disk. Returns the runs with their ids."""
        store, state = self._sweep.store, self._sweep.state
        names = [traced.run.tool for traced in finished]
        with store.transaction():
            runs = [self._add(traced) for traced in finished]
            if self._pass:
                names += [claimed] if claimed else []
                store.save_ledger(state.ledger)
                self._save_pass()
            for name in names:
                store.save_record(name, state.records[name])
        return runs

    def keep_time(self) -> None:
        """Store how long the pass has lasted, and whether it has closed."""
        if self._pass:
            with self._sweep.store.transaction():
                self._save_pass()

    def _add(self, traced: Traced) -> Run:
        store, watch = self._sweep.store, self._sweep.options.watch
        run = store.add_run(traced.run, traced.fingerprints)
        store.save_findings(
            after_run(
                store.findings(run.tool),
                run,
                lambda path: any(is_within(path, folder) for folder in watch),
                digest_of,
            )
        )
        store.prune_runs_of(run.tool)
        return run

    def _save_pass(self) -> None:
        assert self._pass is not None
        sweep, state = self._sweep, self._sweep.state
        sample = PassSample(
            started=sweep.clock.started,
            seconds=sweep.clock.now().elapsed,
            rotation_seconds=state.rotation_seconds,
            swept=state.swept,
            tools=len(sweep.corpus.scripts),
            mean_cost=state.mean_cost,
            wrapped=state.wrapped,
            jobs=sweep.options.jobs,
            budget=sweep.options.budget,
        )
        current = replace(
            self._pass,
            sample=sample,
            first=state.opened_at_name,
            last=sweep.walked_to,
            closed=sweep.truncated is not None,
            truncated=bool(sweep.truncated),
            events_lost=sweep.tally.events_lost,
            blind_runs=sweep.tally.unseen,
        )
        self._pass = sweep.store.save_pass(current)


def _forecast_days(
    sweep: Sweep, before: Snapshot
) -> tuple[float | None, float | None, float | None] | None:
    """Stored with the pass, to be set beside what then happens."""
    if not before.passes:
        return None
    from scheduler.forecast import forecast  # Loads numpy, which a first pass can do without.

    options = sweep.options
    days = forecast(
        {name: record.cost for name, record in sweep.state.records.items()},
        [entry.sample for entry in before.passes],
        sweep.clock.started,
        options.budget,
        options.given.cadence or DAY,
        options.jobs,
    ).days_per_lap
    return None if days.p50 is None else (days.p10, days.p50, days.p90)

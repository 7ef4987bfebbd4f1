"""The loop of a pass, for any number of jobs."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from scheduler.core import Claimed, Close, Finished, Interrupted, Start, apply, next_step
from scheduler.state import ROTATION
from tracer.results import Reason
from tracer.sweep.journal import Journal
from tracer.sweep.state import Listener, Sweep
from tracer.tracing.conclusion import Traced
from tracer.tracing.jobs import Job
from tracer.tracing.session import Session

# A kill leaves no word of when it came, so the pass's length is stored this often in a long run.
_HEARTBEAT_SECONDS = 30.0


def drive(
    sweep: Sweep,
    session: Session,
    journal: Journal,
    job_for: Callable[[Start], Job],
    listeners: Sequence[Listener],
) -> None:
    finished: list[Traced] = []
    stored_at = 0.0
    while sweep.truncated is None:
        if sweep.stop.requested and not sweep.state.stopping:
            session.interrupt()
            sweep.state = replace(sweep.state, stopping=True)
        now = sweep.clock.now()
        step = next_step(sweep.state, now)
        if isinstance(step, Start):
            sweep.state = apply(sweep.state, Claimed(step, now))
            sweep.walked_to = step.name if step.lane == ROTATION else sweep.walked_to
        if finished or isinstance(step, Start):
            stored_at = now.elapsed
            for run in journal.commit(finished, step.name if isinstance(step, Start) else None):
                sweep.tally.add(run)
                for listener in listeners:
                    listener.finished(sweep, run)
            finished = []
        elif now.elapsed > stored_at + _HEARTBEAT_SECONDS:
            stored_at = now.elapsed
            journal.keep_time()

        if isinstance(step, Start):
            sweep.started += 1
            for listener in listeners:
                listener.starting(sweep, step)
            session.start(job_for(step))
        elif isinstance(step, Close):
            sweep.truncated, sweep.seconds = step.truncated, now.elapsed
        else:
            for listener in listeners:
                listener.waiting(sweep)
            finished = session.wait()
            for traced in finished:
                _note_ending(sweep, traced)
    journal.keep_time()


def _note_ending(sweep: Sweep, traced: Traced) -> None:
    run, now = traced.run, sweep.clock.now()
    if run.shortfall is Reason.INTERRUPTED:
        sweep.state = apply(sweep.state, Interrupted(run.tool, now))
    else:
        sweep.state = apply(sweep.state, Finished(run.tool, run.seconds, run.timed_out, now))

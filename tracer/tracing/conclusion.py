"""Turn a finished trace into the result that is stored and shown."""

import os
from typing import NamedTuple

from tracer.attribution.changes import States, attribute
from tracer.attribution.listing import list_others, list_writes
from tracer.attribution.policy import Policy
from tracer.attribution.trace import Trace
from tracer.attribution.verdict import judge
from tracer.config.options import Options
from tracer.results import Fingerprint, Run
from tracer.runner.protocol import Ended, Outcome
from tracer.tracing.evidence import examine_scripts, examine_writes
from tracer.tracing.jobs import Job


class Flight(NamedTuple):
    """A run under way."""

    job: Job
    trace: Trace
    began: int  # wall nanoseconds


class Traced(NamedTuple):
    run: Run
    fingerprints: list[Fingerprint]


def conclude(
    flight: Flight, ended: Ended, states: States, policy: Policy, options: Options, backend: str
) -> Traced:
    job, trace, began = flight
    found = attribute(trace, states, policy)
    judgement = judge(trace, found, ended, job.ok_exit)
    processes, writes = list_writes(found.changes)
    fingerprints: list[Fingerprint] = []
    scripts: dict[bytes, str] = {}
    if writes:
        folders = (os.path.realpath(job.launch.folder), os.path.dirname(job.launch.executable))
        # What is read here goes into the owner's store, so it is read with the owner's rights.
        with options.owner.acting():
            writes, fingerprints = examine_writes(writes)
            processes, scripts = examine_scripts(processes, folders)
    others, others_unlisted = list_others(trace)
    run = Run(
        tool=job.tool,
        argv=job.launch.argv,
        digest=job.digest,
        host=os.uname().nodename,
        backend=backend,
        started=began / 1e9,
        seconds=ended.seconds,
        limit=job.launch.limit,
        verdict=judgement.verdict,
        shortfall=judgement.shortfall,
        notes=tuple(judgement.notes),
        timed_out=ended.outcome is Outcome.TIMEOUT,
        exit_code=ended.exit_code,
        control=judgement.control,
        control_dir=options.control_dir,
        lost=dict(trace.lost),
        processes=processes,
        scripts=scripts,
        writes=writes,
        unexplained=tuple(found.unexplained),
        others=others,
        others_unlisted=others_unlisted,
        leaked=ended.leaked,
        spared=ended.spared,
        output=ended.output,
        repeat=job.repeat,
    )
    return Traced(run, fingerprints)

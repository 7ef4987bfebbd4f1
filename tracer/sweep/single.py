"""Trace one command once, storing nothing."""

import os
from contextlib import suppress

from tracer.config.options import Options
from tracer.config.pinning import repeat_command
from tracer.corpus.rules import policy_for
from tracer.corpus.scan import Corpus, scan
from tracer.corpus.source import read_source
from tracer.errors import Failure
from tracer.results import Run
from tracer.system.stop import Stop
from tracer.tracing import preflight
from tracer.tracing.jobs import context_of, make_job
from tracer.tracing.session import open_session


def run_once(options: Options, argv: tuple[bytes, ...], stop: Stop) -> Run:
    preflight.check_usage(options)
    preflight.check_machine(options)
    context = context_of(os.getpid(), options)
    executable = argv[0]
    if b"/" not in executable:
        # sudo replaces PATH, so the tool folder is searched after it.
        executable = context.find(executable) or os.path.join(options.tools, executable)
    name, corpus, digest = os.path.basename(executable), Corpus(), None
    # The corpus only adds to what is durable, and a gate for CI has none.
    with suppress(Failure):
        corpus = scan(options)
    with suppress(OSError), options.owner.acting():
        source = read_source(executable)
        corpus.note_files_of(name, source, options)
        digest = source.digest
    limit = float(options.settings_of(name).timeout or options.timeout)
    job = make_job(
        options,
        context,
        executable,
        argv,
        digest=digest,
        limit=limit,
        repeat=(*repeat_command(options, b"run", limit), b"--", *argv),
        show_on=(2 if options.json else 1, 2),
    )
    with open_session(options, policy_for(options, corpus)) as session:
        return session.trace_alone(job, stop)

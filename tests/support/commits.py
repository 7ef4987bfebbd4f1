"""python -m tests.support.commits STATE OWNER: a store's life in short, for the crash tests.

It creates, fills, closes and reopens a store, and reports each commit as a pass reports a result.
"""

import os
import sys

from tests.support.samples import sample_run
from tracer.findings import after_run
from tracer.store import folder
from tracer.store.writer import open_writer
from tracer.system.owner import find_owner


def commit(state, owner, *tools):
    folder.prepare(state, owner)
    with folder.pass_lock(state, owner), open_writer(state, owner) as store:
        for tool in tools:
            with store.transaction():
                run = store.add_run(sample_run(tool.encode(), forges=True), [])
                store.save_findings(after_run([], run, lambda _: True, lambda _: None))
            print(tool, "forgery", file=sys.stderr, flush=True)


if __name__ == "__main__":
    for name in ("mesh-a", "mesh-b"):
        commit(os.fsencode(sys.argv[1]), find_owner(sys.argv[2]), name)

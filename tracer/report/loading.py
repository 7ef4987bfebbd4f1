"""Open the store for a reading command, with the options that its corpus was swept under."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

from tracer.config.options import Flags, Options, resolve
from tracer.corpus.scan import Corpus, scan
from tracer.errors import Failure
from tracer.report.overview import Overview, build_overview
from tracer.results import Run
from tracer.store.connection import store_path
from tracer.store.entries import Snapshot
from tracer.store.reader import Reader, open_reader
from tracer.system.owner import find_owner


@dataclass(frozen=True)
class Reading:
    options: Options
    _store: Reader | None

    @property
    def store(self) -> Reader:
        if self._store is None:
            raise Failure(
                f"there is no store in {os.fsdecode(self.options.state)}",
                "run `sudo meshtrace sweep` first, or name the store with --state or --user",
            )
        return self._store

    def overview(self, corpus: Corpus | None = None) -> Overview:
        snapshot = self._store.snapshot() if self._store else Snapshot()
        return build_overview(self.options, corpus or scan(self.options), snapshot, time.time())

    def run_behind(self, run_id: int) -> Run | None:
        return self._store.run(run_id) if self._store else None


@contextmanager
def open_reading(flags: Flags, environment: Mapping[str, str]) -> Iterator[Reading]:
    options = resolve(flags, environment)
    with open_reader(options.state) as store:
        if store:
            state = options.state
            owner = find_owner(os.stat(store_path(state)).st_uid)
            named = {**flags, "user": options.given.user or owner.name}
            options = replace(resolve(named, environment, store.binding()), state=state)
        yield Reading(options, store)


def quarantined_in(options: Options, corpus: Corpus) -> list[bytes]:
    """For a listing, which must work for someone who cannot read the store."""
    with suppress(Failure), open_reader(options.state) as store:
        return Reading(options, store).overview(corpus).quarantined
    return []

"""Opening the store for the commands that only read, and the queries that they make."""

import logging
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

from tracer.config.options import Options, Values, resolve
from tracer.corpus.scan import Corpus, scan
from tracer.errors import Failure
from tracer.report.liveness import Freshness, Liveness, declared_ages, judge_file
from tracer.report.overview import Overview, build_overview
from tracer.results import Run
from tracer.store.database import store_path
from tracer.store.entries import MtimeRecord, Snapshot
from tracer.store.folder import check_binding
from tracer.store.reader import Reader, open_reader
from tracer.system.owner import find_owner

log = logging.getLogger(__name__)

_STORING_SECONDS = 4.0


@dataclass(frozen=True)
class StoreView:
    """The store, if there is one, with the options that its corpus was swept under."""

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
        view = build_overview(self.options, corpus or scan(self.options), snapshot, time.time())
        ages = declared_ages(view.corpus).items()
        files = [self.liveness(path, age) for path, age in ages if age]
        return replace(view, files=files, load_run=self.load_run)

    def liveness(self, path: bytes, max_age: float | None, may_wait: bool = False) -> Liveness:
        # The mtime is read first, so that the record is at least as recent.
        real, mtime, problem = os.path.realpath(path), None, None
        try:
            with self.options.owner.acting():
                mtime = os.stat(path).st_mtime_ns
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError as error:
            problem = error.strerror
        record = self._store.mtime_record(real) if self._store else MtimeRecord()
        found = judge_file(path, mtime, record, max_age, time.time(), problem)
        if not (may_wait and mtime and found.state is Freshness.UNKNOWN and self._store):
            return found
        observer = self._store.observer()
        if not observer or observer.stopped:
            return found
        # The observer may have yet to store this change.
        while (record.mtime or 0) < mtime and 0 <= time.time() - mtime / 1e9 < _STORING_SECONDS:
            time.sleep(0.05)
            record = self._store.mtime_record(real)
        return judge_file(path, max(mtime, record.mtime or 0), record, max_age, time.time())

    def load_run(self, run_id: int) -> Run | None:
        return self._store.run(run_id) if self._store else None


@contextmanager
def open_store(flags: Values, environment: Mapping[str, str]) -> Iterator[StoreView]:
    options = resolve(flags, environment)
    with open_reader(options.state) as store:
        if store:
            state = options.state
            owner = find_owner(os.stat(store_path(state)).st_uid)
            named = {**flags, "user": os.fsdecode(options.user or owner.name)}
            options = replace(resolve(named, environment, store.binding()), state=state)
        yield StoreView(options, store)


def due_tools(options: Options, corpus: Corpus, changed: bool, with_findings: bool) -> list[bytes]:
    """The tools that `sweep --changed` and `sweep --open` choose."""
    with open_reader(options.state) as store:
        check_binding(options.state, options.binding, store.binding() if store else None)
        view = StoreView(options, store).overview(corpus)
    chosen = {finding.tool for finding in view.open_findings if with_findings}
    for name in sorted(chosen - corpus.scripts.keys()):
        why = corpus.omitted.get(name, "it is gone, so the next pass closes the finding")
        log.warning("%s has an open finding, but is not swept: %s", os.fsdecode(name), why)
    chosen.update(view.edited if changed else ())
    return [name for name in view.corpus.scripts if name in chosen]


def quarantined_in(options: Options, corpus: Corpus) -> list[bytes]:
    """For a listing, which must work for someone who cannot read the store."""
    with suppress(Failure), open_reader(options.state) as store:
        return StoreView(options, store).overview(corpus).quarantined
    return []

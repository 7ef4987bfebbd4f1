"""Opening the store for the commands that only read, and the queries that they make."""

import logging
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

from msgspec import structs

from tracer.config.options import Binding, Options, Values, resolve
from tracer.config.parsing import read_config
from tracer.corpus.scan import Corpus, scan
from tracer.errors import Failure
from tracer.ledger.liveness import declarations_of, liveness_of
from tracer.results import Run
from tracer.store.connection import store_path
from tracer.store.entries import Snapshot
from tracer.store.folder import check_binding
from tracer.store.reader import Reader, open_reader
from tracer.system.owner import Owner, find_owner
from tracer.views.overview import Overview, build_overview

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StoreView:
    """The store, if there is one, with the options that its corpus was swept under."""

    options: Options
    reader: Reader | None

    @property
    def store(self) -> Reader:
        if self.reader is None:
            raise Failure(
                f"there is no store in {os.fsdecode(self.options.state)}",
                "run `sudo meshtrace sweep` first, or name the store with --state or --user",
            )
        return self.reader

    def overview(self, corpus: Corpus | None = None) -> Overview:
        snapshot = self.reader.snapshot() if self.reader else Snapshot()
        view = build_overview(self.options, corpus or scan(self.options), snapshot, time.time())
        declared = declarations_of(view.corpus, self.options).files
        files = [
            liveness_of(self.reader, self.options, each) for each in declared if not each.condition
        ]
        return replace(view, files=files, load_run=self.load_run)

    def load_run(self, run_id: int) -> Run | None:
        return self.reader.run(run_id) if self.reader else None


@contextmanager
def open_store(flags: Values, environment: Mapping[str, str]) -> Iterator[StoreView]:
    options = resolve(flags, environment)
    with open_reader(options.state) as store:
        if store:
            state = options.state
            owner = find_owner(os.stat(store_path(state)).st_uid)
            named = {**flags, "user": os.fsdecode(options.user or owner.name)}
            binding = _with_present_config(store.binding(), owner)
            options = replace(resolve(named, environment, binding), state=state)
        yield StoreView(options, store)


def _with_present_config(binding: Binding | None, owner: Owner) -> Binding | None:
    """The store's copy of the config is for when the owner can't read the file itself."""
    # A path such as /dev/stdin meant something else to the pass.
    if binding and binding.config and not binding.config.path.startswith((b"/dev/", b"/proc/")):
        with suppress(Failure), owner.acting():
            if os.path.isfile(binding.config.path):
                return structs.replace(binding, config=read_config(binding.config.path))
    return binding


def with_stored_corpus(flags: Values, environment: Mapping[str, str]) -> Values:
    """The flags, and the store's --watch, --tools and --match where nothing else sets them."""
    options = resolve(flags, environment)
    with suppress(Failure), open_reader(options.state) as store:
        if store and (binding := store.binding()):
            stored = {
                "watch": [os.fsdecode(binding.watch)],
                "tools": os.fsdecode(binding.tools),
                "match": os.fsdecode(binding.match),
            }
            joined = {**flags, **{key: stored[key] for key in stored.keys() - options.given.keys()}}
            # Another user's store must not choose what is run.
            if os.stat(store_path(options.state)).st_uid == resolve(joined, environment).owner.uid:
                return joined
    return flags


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

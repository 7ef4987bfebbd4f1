"""What the observer stores: results in batches, its heartbeat and gaps, and routine pruning."""

import logging
import math
import os
import select
import time
from collections.abc import Iterable
from contextlib import suppress

from msgspec.msgpack import decode, encode
from msgspec.structs import replace

from tracer import limits
from tracer.config.options import Options
from tracer.corpus.scan import Corpus
from tracer.errors import Failure
from tracer.findings import close_for_removed_tools, record_run
from tracer.ledger.entries import add_entries
from tracer.results import Fingerprint, LedgerEntry, Run
from tracer.store.database import Busy
from tracer.store.entries import GapCause, ObserverRecord
from tracer.store.folder import Lock, lock_path
from tracer.store.writer import Writer
from tracer.system import inotify

log = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 10.0
_COMMIT_SECONDS = 0.25
_CHANGES_SECONDS = 0.9  # busy logs change all the time, so they alone get fewer commits
_AWAITED_SECONDS = 0.05
_RETRY_SECONDS = 1.0
_PRUNE_SECONDS = 600.0
_STALL_SECONDS = 30.0
_RUNS_IN_A_COMMIT = 1000


class ResultQueue:
    """Holds results until the store takes them. What does not fit is dropped, as a gap."""

    def __init__(self, store: Writer, options: Options) -> None:
        self._store, self._options = store, options
        self._runs: list[bytes] = []  # encoded with their fingerprints, so that they have a size
        self._run_bytes = 0
        self._changes: list[LedgerEntry] = []
        self._added_until = self._committed_until = 0
        self._absent: set[bytes] = set()
        self._committed_at = self._pruned_at = self._asked_at = time.monotonic()
        self._next_try = -math.inf
        now = time.time()
        with store.transaction():
            earlier = store.observer()
            gaps = earlier.ended().gaps if earlier else ()
            gaps = tuple(replace(gap, until=gap.until or now) for gap in gaps)
            self._record = self._stored = ObserverRecord(os.getpid(), now, now, gaps=gaps)
            store.save_fact("binding", options.binding)
            store.save_observer(self._record)
            store.prune(now)

    @property
    def stored_until(self) -> int:
        """The file time up to which the store has every change."""
        return self._committed_until if self._changes else self._added_until

    def add(
        self,
        runs: Iterable[tuple[Run, list[Fingerprint]]],
        changes: list[LedgerEntry],
        sees: bool,
        until: int = 0,
    ) -> None:
        self._added_until = until
        for result in runs:
            if self._run_bytes < limits.UNSTORED_BYTES:
                self._runs.append(encode(result))
                self._run_bytes += len(self._runs[-1])
            else:
                self._open_gap(GapCause.UNSTORED)
        # Dropping a change is safe: the next one of that file then starts from an unknown mtime.
        room = limits.UNSTORED_CHANGES - len(self._changes)
        self._changes += changes[:room]
        if len(changes) > room:
            self._open_gap(GapCause.UNSTORED)
        if not sees:
            self._record = self._record.with_gap(GapCause.BLIND, time.time())
        elif self._record.has_open_gap(GapCause.BLIND):
            self._record = self._record.with_gap_closed(GapCause.BLIND, time.time())

    def commit_if_due(self, corpus: Corpus, is_awaited: bool = False) -> bool:
        """Returns whether it stored a run, or a change of the observer's state."""
        self._note_any_stall()
        now, has_news = time.monotonic(), bool(self._runs) or self._record != self._stored
        pause = _CHANGES_SECONDS if self._changes else _HEARTBEAT_SECONDS
        if has_news:
            pause = _COMMIT_SECONDS
        if is_awaited and self._changes:
            pause = _AWAITED_SECONDS
        if now < max(self._committed_at + pause, self._next_try):
            return False
        try:
            self._commit(corpus if now >= self._pruned_at + _PRUNE_SECONDS else None)
        except Busy:
            return False
        except Failure as failure:
            if self._store.is_replaced():
                raise Failure(
                    f"the store in {os.fsdecode(self._options.state)} was removed or replaced",
                    "start the observer again",
                ) from None
            if not self._record.has_open_gap(GapCause.UNSTORED):
                log.warning("%s; results are held until it can", failure.cause)
            self._open_gap(GapCause.UNSTORED)
            self._next_try = now + _RETRY_SECONDS
            return False
        return has_news

    def close(self, is_expected_back: bool) -> None:
        self._record = replace(self._record, stopped=True, expected=is_expected_back)
        self._commit(None)
        while self._runs:
            self._commit(None)

    def _note_any_stall(self) -> None:
        """Record a gap if the observer's loop stood still, as when it is starved or stopped."""
        before, self._asked_at = self._asked_at, time.monotonic()
        if (seconds := self._asked_at - before) > _STALL_SECONDS:
            stalled = self._record.with_gap(GapCause.STALLED, time.time() - seconds)
            self._record = stalled.with_gap_closed(GapCause.STALLED, time.time())

    def _open_gap(self, cause: GapCause) -> None:
        self._record = self._record.with_gap(cause, self._stored.heartbeat)

    def _commit(self, prune_for: Corpus | None) -> None:
        store, now, batch = self._store, time.time(), self._runs[:_RUNS_IN_A_COMMIT]
        record = replace(self._record.with_gap_closed(GapCause.UNSTORED, now), heartbeat=now)
        with store.transaction():
            for encoded in batch:
                run, fingerprints = decode(encoded, type=tuple[Run, list[Fingerprint]])
                record_run(store, run, fingerprints, self._options)
            add_entries(store, self._changes)
            store.save_observer(record)
            if prune_for:
                self._prune(prune_for, now)
        del self._runs[: len(batch)]
        self._run_bytes -= sum(map(len, batch))
        self._changes, self._committed_at = [], time.monotonic()
        self._record = self._stored = record
        self._committed_until = self._added_until

    def _prune(self, corpus: Corpus, now: float) -> None:
        """As a pass does when it opens, since there may be none."""
        store, findings = self._store, self._store.findings()
        known = {*store.tool_names(), *(finding.tool for finding in findings if finding.is_open)}
        folder = self._options.tools
        absent = {
            name
            for name in known - corpus.dry_runs.keys()
            if not os.path.lexists(os.path.join(folder, name))
        }
        # A deployment may take a tool away for a moment, so it must be missed twice.
        gone, self._absent = absent & self._absent, absent
        store.save_findings(close_for_removed_tools(findings, known - gone, now, ()))
        store.forget_unswept_tools(gone)
        store.prune(now)
        self._pruned_at = time.monotonic()


class Readers:
    """The `liveness` commands that wait for a change to be stored. See `await_observer`."""

    def __init__(self, options: Options) -> None:
        self._lock, self._owner = lock_path(options.state, Lock.OBSERVER), options.owner
        self._inotify = inotify.Inotify()
        self.descriptor = self._inotify.descriptor
        self._inotify.watch(self._lock, inotify.OPEN | inotify.NOT_THROUGH_LINK, self._lock)

    def close(self) -> None:
        self._inotify.close()

    def have_asked(self) -> bool:
        return bool(select.select([self.descriptor], [], [], 0)[0] and list(self._inotify.read()))

    def answer(self, stored_until: int) -> None:
        with suppress(OSError), self._owner.acting():
            os.utime(self._lock, ns=(stored_until, stored_until), follow_symlinks=False)

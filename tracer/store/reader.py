"""Queries on the store. Reading never writes, and needs no root."""

import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, TypeVar

from msgspec.msgpack import decode
from msgspec.structs import replace

from scheduler.state import Ledger, ToolRecord
from tracer.config.options import Binding
from tracer.results import Anchor, Run
from tracer.store.database import (
    begin,
    check_pages,
    check_version,
    connect_reader,
    store_errors,
    store_path,
    version_of,
)
from tracer.store.entries import (
    Finding,
    MtimeRecord,
    ObserverRecord,
    Pass,
    Snapshot,
    Span,
    ToolStatus,
    unpack_run,
)
from tracer.system.paths import as_controller

Stored = TypeVar("Stored")
Rights = Callable[[], AbstractContextManager[None]]


class Reader:
    """An open store."""

    def __init__(self, connection: sqlite3.Connection, path: bytes, rights: Rights) -> None:
        self._db, self._path, self._rights = connection, path, rights

    @contextmanager
    def _transaction(self, kind: str = "DEFERRED") -> Iterator[None]:
        if self._db.in_transaction:
            yield
            return
        with store_errors(self._path), self._rights(), self._db:
            begin(self._db, kind)
            yield

    def check_integrity(self) -> None:
        with self._transaction():
            check_pages(self._db, self._path)

    def binding(self) -> Binding | None:
        return next(
            iter(self._decoded(Binding, "SELECT body FROM facts WHERE key = 'binding'")), None
        )

    def has_fact(self, key: str) -> bool:
        return bool(self._rows("SELECT 1 FROM facts WHERE key = ?", key))

    def snapshot(self) -> Snapshot:
        with self._transaction():
            ledgers = self._decoded(Ledger, "SELECT body FROM facts WHERE key = 'ledger'")
            tools = self._rows("SELECT name, record, standing FROM tools")
            passes = self._rows("SELECT id, body FROM passes ORDER BY id")
            return Snapshot(
                ledger=ledgers[0] if ledgers else Ledger(),
                records={name: decode(body, type=ToolRecord) for name, body, _ in tools if body},
                statuses={name: self._status(name, body) for name, _, body in tools if body},
                passes=[replace(decode(body, type=Pass), id=number) for number, body in passes],
                findings=self.findings(),
                observer=self.observer(),
            )

    def observer(self) -> ObserverRecord | None:
        found = self._decoded(ObserverRecord, "SELECT body FROM facts WHERE key = 'observer'")
        return found[0] if found else None

    def mtime_record(self, real_path: bytes) -> MtimeRecord:
        query = "SELECT body FROM mtimes WHERE path = ?"
        with self._transaction():
            found = [] if self._is_format_1() else self._decoded(MtimeRecord, query, real_path)
        return found[0] if found else MtimeRecord()

    def _is_format_1(self) -> bool:
        """Only a writer migrates a store, so a reader may meet one without the later tables."""
        return version_of(self._db) == 1

    def tool_record(self, tool: bytes) -> ToolRecord | None:
        found = self._decoded(ToolRecord, "SELECT record FROM tools WHERE name = ?", tool)
        return found[0] if found else None

    def tool_status(self, tool: bytes) -> ToolStatus:
        rows = self._rows("SELECT standing FROM tools WHERE name = ? AND standing NOT NULL", tool)
        with self._transaction():
            return self._status(tool, rows[0][0]) if rows else ToolStatus()

    def _status(self, tool: bytes, body: bytes) -> ToolStatus:
        """Earlier releases stored no hashes in a status, so those are taken from its runs."""
        status = decode(body, type=ToolStatus)
        if status.run is not None or status.verdict is None:
            return status
        for run in self.own_runs(tool):
            if status.run is None:
                status = replace(status, run=run.id, digest=run.digest, contained=run.contained)
            if status.conclusive_at is None:
                break
            # If the conclusive run has been pruned, the oldest that is left is the nearest to it.
            status = replace(status, conclusive_digest=run.digest, conclusive_source=run.source)
            if run.started == status.conclusive_at:
                break
        return status

    def findings(self, tool: bytes | None = None) -> list[Finding]:
        where, values = ("", ()) if tool is None else ("WHERE tool = ?", (tool,))
        return self._decoded(
            Finding, f"SELECT body FROM findings {where} ORDER BY tool, path", *values
        )

    def tool_names(self) -> list[bytes]:
        """The tools that have a run and were in the corpus at the last pass."""
        query = "SELECT name FROM tools WHERE standing IS NOT NULL ORDER BY name"
        return [name for (name,) in self._rows(query)]

    def runs_of(self, tool: bytes, most: int) -> list[Run]:
        """The latest first."""
        return self._runs("tool = ? ORDER BY id DESC LIMIT ?", tool, most)

    def own_runs(self, tool: bytes) -> Iterator[Run]:
        """The latest first, without those of other scripts that only have the tool's name."""
        numbers = self._rows("SELECT id FROM runs WHERE tool = ? ORDER BY id DESC", tool)
        runs = (self.run(number) for (number,) in numbers)
        return (run for run in runs if run and not run.is_copy)

    def run(self, run_id: int) -> Run | None:
        return next(iter(self._runs("id = ?", run_id)), None)

    def spans(self, file: bytes, path: bytes) -> list[Span]:
        """What was written to that file, or to any file under that path. The latest first."""
        with self._transaction():
            anchor = "(SELECT body FROM anchors WHERE anchors.id = spans.id)"
            query = f"""SELECT file, start, end, digest, tool, run, at,
                        {"NULL" if self._is_format_1() else anchor}
                        FROM spans WHERE file = ? OR path = ? ORDER BY id DESC"""
            return [
                replace(Span(*row), anchor=decode(body, type=Anchor) if body else None)
                for *row, body in self._rows(query, file, path)
            ]

    def _runs(self, condition: str, *values: object) -> list[Run]:
        with self._transaction():
            rows = self._rows(f"SELECT id, body FROM runs WHERE {condition}", *values)
            return [unpack_run(body, number) for number, body in rows]

    def _decoded(self, kind: type[Stored], query: str, *values: object) -> list[Stored]:
        with self._transaction():
            return [decode(body, type=kind) for (body,) in self._rows(query, *values) if body]

    def _rows(self, query: str, *values: object) -> list[Any]:
        with self._transaction():
            return self._db.execute(query, values).fetchall()


@contextmanager
def open_reader(folder: bytes) -> Iterator[Reader | None]:
    """None if nothing has been stored there."""
    path = store_path(folder)
    rights = partial(as_controller, path)
    connection = None
    try:
        with store_errors(path), rights():
            if _exists(path):
                connection = connect_reader(path)
                with connection:
                    begin(connection, "DEFERRED")
                    check_version(connection, path)
        yield Reader(connection, path, rights) if connection else None
    finally:
        if connection:
            connection.close()


def _exists(path: bytes) -> bool:
    """A store that we may not look at must not pass for an absent one."""
    try:
        os.stat(path)
    except FileNotFoundError:
        return False
    if not os.access(path, os.R_OK, effective_ids=True):
        raise PermissionError(0, "Permission denied")
    return True

"""Queries on the store. Reading never writes, and needs no root."""

import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from functools import partial
from typing import Any, TypeVar

from msgspec.msgpack import decode
from msgspec.structs import replace

from scheduler.state import Ledger, ToolRecord
from tracer.config.options import Binding
from tracer.results import Anchor, Depth, LedgerEntry, MeasuredDepth, Run
from tracer.store.connection import FORMAT, begin, connect, connect_reader, last_sign_at, store_path
from tracer.store.database import check_pages, store_errors
from tracer.store.entries import (
    Finding,
    ObserverRecord,
    Pass,
    Snapshot,
    Span,
    ToolStatus,
    unpack_run,
)
from tracer.store.migration import check_format, migrate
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
        return self._one(Binding, "SELECT body FROM facts WHERE key = 'binding'")

    def has_fact(self, key: str) -> bool:
        return bool(self._rows("SELECT 1 FROM facts WHERE key = ?", key))

    def snapshot(self) -> Snapshot:
        with self._transaction():
            ledger = self._one(Ledger, "SELECT body FROM facts WHERE key = 'ledger'")
            tools = self._rows("SELECT name, record, standing FROM tools")
            passes = self._rows("SELECT id, body FROM passes ORDER BY id")
            return Snapshot(
                ledger=ledger or Ledger(),
                records={name: decode(body, type=ToolRecord) for name, body, _ in tools if body},
                statuses={name: decode(body, type=ToolStatus) for name, _, body in tools if body},
                depths={
                    each.tool: each for each in self._decoded(Depth, "SELECT depth FROM tools")
                },
                passes=[replace(decode(body, type=Pass), id=number) for number, body in passes],
                findings=self.findings(),
                observer=self.observer(),
            )

    def observer(self) -> ObserverRecord | None:
        return self._one(ObserverRecord, "SELECT body FROM facts WHERE key = 'observer'")

    def ledger_entries(self, real_path: bytes) -> list[LedgerEntry]:
        """The latest first."""
        return (
            self._one(list[LedgerEntry], "SELECT body FROM ledger WHERE path = ?", real_path) or []
        )

    def last_sign_at(self, real_path: bytes) -> tuple[int, int] | None:
        with store_errors(self._path), self._rights():
            return last_sign_at(self._db, real_path)

    def tool_record(self, tool: bytes) -> ToolRecord | None:
        return self._one(ToolRecord, "SELECT record FROM tools WHERE name = ?", tool)

    def depth(self, tool: bytes) -> MeasuredDepth | None:
        return self._one(MeasuredDepth, "SELECT depth FROM tools WHERE name = ?", tool)

    def tool_status(self, tool: bytes) -> ToolStatus:
        query = "SELECT standing FROM tools WHERE name = ?"
        return self._one(ToolStatus, query, tool) or ToolStatus()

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
        query = """SELECT file, path, start, end, digest, anchor, tool, run, at
                   FROM spans WHERE file = ? OR path = ? ORDER BY id DESC"""
        with self._transaction():
            return [
                replace(
                    Span(*place, tool=tool, run=run, at=at),
                    anchor=anchor and decode(anchor, type=Anchor),
                )
                for *place, anchor, tool, run, at in self._rows(query, file, path)
            ]

    def _runs(self, condition: str, *values: object) -> list[Run]:
        with self._transaction():
            rows = self._rows(f"SELECT id, body FROM runs WHERE {condition}", *values)
            return [unpack_run(body, number) for number, body in rows]

    def _one(self, kind: type[Stored], query: str, *values: object) -> Stored | None:
        return next(iter(self._decoded(kind, query, *values)), None)

    def _decoded(self, kind: type[Stored], query: str, *values: object) -> list[Stored]:
        with self._transaction():
            return [decode(body, type=kind) for (body,) in self._rows(query, *values) if body]

    def _rows(self, query: str, *values: object) -> list[Any]:
        with self._transaction():
            return self._db.execute(query, values).fetchall()


@contextmanager
def open_reader(folder: bytes) -> Iterator[Reader | None]:
    """None if nothing has been stored there. An old format is migrated in memory."""
    path = store_path(folder)
    rights = partial(as_controller, path)
    with ExitStack() as undo:
        connection = None
        with store_errors(path), rights():
            if _exists(path):
                connection = undo.enter_context(closing(connect_reader(path)))
                with connection:
                    begin(connection, "DEFERRED")
                    if check_format(connection, path) < FORMAT:
                        copy = undo.enter_context(closing(connect(b"copy", "mode=memory")))
                        connection.backup(copy)
                        migrate(copy)
                        connection = copy
        yield Reader(connection, path, rights) if connection else None


def _exists(path: bytes) -> bool:
    """A store that we may not look at must not pass for an absent one."""
    try:
        os.stat(path)
    except FileNotFoundError:
        return False
    if not os.access(path, os.R_OK, effective_ids=True):
        raise PermissionError(0, "Permission denied")
    return True

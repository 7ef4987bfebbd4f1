"""Queries. A reader never writes, and needs no root."""

import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from msgspec.msgpack import Decoder
from msgspec.structs import replace

from scheduler.state import Ledger, Record
from tracer.config.options import Binding
from tracer.results import Run
from tracer.store.connection import (
    check_pages,
    check_version,
    connect_reader,
    explained,
    store_path,
)
from tracer.store.entries import Finding, Pass, Snapshot, Span, ToolStatus, unpack_run
from tracer.system.paths import as_controller

_BINDING, _LEDGER, _RECORD = Decoder(Binding), Decoder(Ledger), Decoder(Record)
_STANDING, _PASS, _FINDING = Decoder(ToolStatus), Decoder(Pass), Decoder(Finding)

Rights = Callable[[], AbstractContextManager[None]]


class Reader:
    def __init__(self, connection: sqlite3.Connection, path: bytes, rights: Rights) -> None:
        self._db, self._path, self._rights = connection, path, rights

    @contextmanager
    def _transaction(self, kind: str = "DEFERRED") -> Iterator[None]:
        if self._db.in_transaction:
            yield
            return
        with explained(self._path), self._rights(), self._db:
            self._db.execute(f"BEGIN {kind}")
            yield

    def check_integrity(self) -> None:
        with self._transaction():
            check_pages(self._db, self._path)

    def binding(self) -> Binding | None:
        with self._transaction():
            body = self.fact("binding")
            return _BINDING.decode(body) if body else None

    def fact(self, key: str) -> bytes | None:
        rows = self._rows("SELECT body FROM facts WHERE key = ?", key)
        return rows[0][0] if rows else None

    def snapshot(self) -> Snapshot:
        with self._transaction():
            ledger = self.fact("ledger")
            tools = self._rows("SELECT name, record, standing FROM tools")
            passes = self._rows("SELECT id, body FROM passes ORDER BY id")
            return Snapshot(
                binding=self.binding(),
                ledger=_LEDGER.decode(ledger) if ledger else Ledger(),
                records={name: _RECORD.decode(body) for name, body, _ in tools if body},
                standings={name: _STANDING.decode(body) for name, _, body in tools if body},
                passes=[replace(_PASS.decode(body), id=number) for number, body in passes],
                findings=self.findings(),
            )

    def standing(self, tool: bytes) -> ToolStatus:
        with self._transaction():
            rows = self._rows("SELECT standing FROM tools WHERE name = ?", tool)
            return _STANDING.decode(rows[0][0]) if rows and rows[0][0] else ToolStatus()

    def findings(self, tool: bytes | None = None) -> list[Finding]:
        where, values = ("", ()) if tool is None else ("WHERE tool = ?", (tool,))
        with self._transaction():
            rows = self._rows(f"SELECT body FROM findings {where} ORDER BY tool, path", *values)
            return [_FINDING.decode(body) for (body,) in rows]

    def tool_names(self) -> list[bytes]:
        """The tools that have a run and were in the corpus at the last pass."""
        query = "SELECT name FROM tools WHERE standing IS NOT NULL ORDER BY name"
        return [name for (name,) in self._rows(query)]

    def runs_of(self, tool: bytes, most: int) -> list[Run]:
        """The latest first."""
        return self._runs("tool = ? ORDER BY id DESC LIMIT ?", tool, most)

    def run(self, run_id: int) -> Run | None:
        return next(iter(self._runs("id = ?", run_id)), None)

    def spans(self, file: bytes, path: bytes) -> list[Span]:
        """What was written to that file, or to any file under that path. The latest first."""
        query = """SELECT file, start, end, digest, tool, run, at FROM spans
                   WHERE file = ? OR path = ? ORDER BY id DESC"""
        return [Span(*row) for row in self._rows(query, file, path)]

    def _runs(self, condition: str, *values: object) -> list[Run]:
        with self._transaction():
            rows = self._rows(f"SELECT id, body FROM runs WHERE {condition}", *values)
            return [unpack_run(body, number) for number, body in rows]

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
        with explained(path), rights():
            if _exists(path):
                connection = connect_reader(path)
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

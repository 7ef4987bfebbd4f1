"""The SQLite file: connecting to it, and its errors as failures."""

import os
import sqlite3
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import quote

import msgspec

from tracer.errors import Failure

_BUSY_SECONDS = 60
_SNAPSHOT_TRIES = 100
_WAL_HEADER_BYTES = 32
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)


class Busy(Failure):
    """Another writer has held the store for longer than we would wait."""


def store_path(folder: bytes) -> bytes:
    return os.path.join(folder, b"meshtrace.db")


def connect(path: bytes, query: str) -> sqlite3.Connection:
    connection = sqlite3.connect(
        f"file:{quote(path)}?{query}", timeout=_BUSY_SECONDS, isolation_level=None, uri=True
    )
    connection.executescript("PRAGMA trusted_schema = OFF; PRAGMA temp_store = MEMORY")
    return connection


def connect_reader(path: bytes) -> sqlite3.Connection:
    """Open it so that the data never changes, whatever a killed writer has left."""
    try:
        wal_bytes = os.path.getsize(path + b"-wal")
    except FileNotFoundError:
        return connect(path, "immutable=1")
    # SQLite cannot read a WAL that is only a header without rebuilding the index in the -shm file.
    if 0 < wal_bytes <= _WAL_HEADER_BYTES:
        return connect(path, "mode=ro")
    if os.path.exists(path + b"-shm"):
        return connect(path, "mode=ro&readonly_shm=1")
    # Writers keep both side files, so only a copied or hand-edited store comes this far.
    return connect(path, "mode=ro" if wal_bytes else "immutable=1")


def begin(connection: sqlite3.Connection, kind: str) -> None:
    """Begin a transaction, and take its snapshot.

    A reader that finds the WAL's index half updated wants to repair it, and may not.
    """
    connection.execute(f"BEGIN {kind}")
    for tries_left in reversed(range(_SNAPSHOT_TRIES)):
        try:
            connection.execute("PRAGMA schema_version").fetchall()
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_READONLY or not tries_left:
                raise
            time.sleep(0.01)


def check_pages(connection: sqlite3.Connection, path: bytes) -> None:
    if (complaint := connection.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
        raise damaged(path, " ".join(complaint.split()))


def damaged(path: bytes, detail: object) -> Failure:
    return Failure(
        f"the store {os.fsdecode(path)} is damaged ({detail}) and was left as it is",
        "restore it, or move its folder aside to start afresh",
    )


@contextmanager
def store_errors(path: bytes) -> Iterator[None]:
    try:
        yield
    except (msgspec.DecodeError, zlib.error) as error:
        raise damaged(path, error) from None
    except (sqlite3.DatabaseError, OSError) as error:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code in _DAMAGE:
            raise damaged(path, error) from None
        detail = error.strerror if isinstance(error, OSError) else error
        if isinstance(error, PermissionError):
            hint = "run as root or the tools' owner, or give --state a folder the owner can reach"
        else:
            hint = "check that its disk is writable and not full; what was stored is kept"
        kind = Busy if code == sqlite3.SQLITE_BUSY else Failure
        raise kind(f"the store {os.fsdecode(path)} cannot be used ({detail})", hint) from None

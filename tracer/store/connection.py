"""Opening the SQLite file, and turning its errors into ours."""

import os
import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import quote

import msgspec

from tracer.errors import Failure
from tracer.store import schema

_BUSY_SECONDS = 60
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)


def store_path(folder: bytes) -> bytes:
    return os.path.join(folder, b"meshtrace.db")


def connect(path: bytes, query: str) -> sqlite3.Connection:
    connection = sqlite3.connect(
        f"file:{quote(path)}?{query}", _BUSY_SECONDS, isolation_level=None, uri=True
    )
    connection.executescript("PRAGMA trusted_schema = OFF; PRAGMA temp_store = MEMORY")
    return connection


def connect_reader(path: bytes) -> sqlite3.Connection:
    """Open it so that nothing on disk changes, whatever a killed writer has left."""
    has_log = os.path.exists(path + b"-wal")
    if has_log and os.path.exists(path + b"-shm"):
        return connect(path, "mode=ro&readonly_shm=1")
    # Writers keep both side files, so only a copied or hand-edited store comes this far.
    return connect(
        path, "mode=ro" if has_log and os.path.getsize(path + b"-wal") else "immutable=1"
    )


def check_version(connection: sqlite3.Connection, path: bytes) -> None:
    version = schema.version_of(connection)
    if version == 0:
        raise damaged(path, "it is empty, or another program's")
    if version > len(schema.STEPS):
        raise Failure(
            f"the store {os.fsdecode(path)} has format {version}, from a newer meshtrace",
            "upgrade meshtrace, or name another store with --state",
        )


def check_pages(connection: sqlite3.Connection, path: bytes) -> None:
    if (complaint := connection.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
        raise damaged(path, " ".join(complaint.split()))


def damaged(path: bytes, detail: object) -> Failure:
    return Failure(
        f"the store {os.fsdecode(path)} is damaged ({detail}) and was left as it is",
        "restore it, or move its folder aside to start afresh",
    )


@contextmanager
def explained(path: bytes) -> Iterator[None]:
    try:
        yield
    except (msgspec.DecodeError, zlib.error) as error:
        raise damaged(path, error) from None
    except (sqlite3.DatabaseError, OSError) as error:
        if getattr(error, "sqlite_errorcode", 0) & 0xFF in _DAMAGE:
            raise damaged(path, error) from None
        detail = error.strerror if isinstance(error, OSError) else error
        if isinstance(error, PermissionError):
            hint = (
                "run as the tools' owner or as root, or give --state a folder the owner can reach"
            )
        else:
            hint = "check that its disk is writable and not full; what was stored is kept"
        raise Failure(f"the store {os.fsdecode(path)} cannot be used ({detail})", hint) from None

"""Connecting to the SQLite file. `liveness --mtime` uses this, so it imports next to nothing."""

import os
import sqlite3
import time

FORMAT = 3
OBSERVER_LOCK = b"observer.lock"
_BUSY_SECONDS = 60
_SNAPSHOT_TRIES = 100
_WAL_HEADER_BYTES = 32


def store_path(folder: bytes) -> bytes:
    return os.path.join(folder, b"meshtrace.db")


def connect(path: bytes, query: str) -> sqlite3.Connection:
    quoted = "".join(chr(byte) if byte == ord("/") else f"%{byte:02x}" for byte in path)
    connection = sqlite3.connect(
        f"file:{quoted}?{query}", timeout=_BUSY_SECONDS, isolation_level=None, uri=True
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


def last_sign_at(connection: sqlite3.Connection, path: bytes) -> tuple[int, int] | None:
    """The last mtime that the ledger explains, and the time of the file's last sign of life."""
    with connection:
        begin(connection, "DEFERRED")
        row = connection.execute(
            "SELECT mtime, life FROM ledger WHERE path = ?", (path,)
        ).fetchone()
    return (row[0], row[1]) if row else None

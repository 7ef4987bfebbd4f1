"""The SQLite file: checking it, and its errors as failures."""

import os
import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from tracer.errors import Failure

_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)


class Busy(Failure):
    """Another writer has held the store for longer than we would wait."""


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

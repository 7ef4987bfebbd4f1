"""The store's formats, and the steps from each to the next. No other code knows an old one."""

import os
import sqlite3
import zlib
from functools import partial

from msgspec.msgpack import decode, encode

from tracer.errors import Failure
from tracer.store.connection import FORMAT
from tracer.store.database import damaged
from tracer.store.folder import Lock, lock_holder

_APPLICATION_ID = 0x4D545243
# Append only, and raise FORMAT: a store from any release must reach the last step.
# A step may call the functions in `migrate`, which convert a stored value.
STEPS = (
    """
    CREATE TABLE facts (key TEXT PRIMARY KEY, body BLOB NOT NULL) WITHOUT ROWID;
    CREATE TABLE tools (name BLOB PRIMARY KEY, record BLOB, standing BLOB) WITHOUT ROWID;
    CREATE TABLE passes (id INTEGER PRIMARY KEY, body BLOB NOT NULL);
    CREATE TABLE runs (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        tool BLOB NOT NULL, started REAL NOT NULL, body BLOB NOT NULL
    );
    CREATE INDEX runs_by_tool ON runs (tool, id, started);
    CREATE TABLE findings (
        tool BLOB NOT NULL, path BLOB NOT NULL, run INTEGER NOT NULL, closed_at REAL,
        body BLOB NOT NULL, PRIMARY KEY (tool, path)
    );
    CREATE TABLE spans (
        id INTEGER PRIMARY KEY,
        file BLOB NOT NULL, path BLOB NOT NULL, start INTEGER NOT NULL, end INTEGER NOT NULL,
        digest BLOB NOT NULL, tool BLOB NOT NULL, run INTEGER NOT NULL, at REAL NOT NULL
    );
    """,
    """
    ALTER TABLE runs ADD COLUMN quota INTEGER NOT NULL DEFAULT 0;
    CREATE INDEX runs_by_quota ON runs (tool, quota, id);
    CREATE TABLE anchors (id INTEGER PRIMARY KEY, body BLOB NOT NULL);
    CREATE TABLE mtimes (path BLOB PRIMARY KEY, at REAL NOT NULL, body BLOB NOT NULL) WITHOUT ROWID;
    """,
    # Format 2 left format 1's values as they were, so this step converts both.
    """
    ALTER TABLE mtimes RENAME TO ledger;
    ALTER TABLE ledger ADD COLUMN mtime INTEGER;
    ALTER TABLE ledger ADD COLUMN life INTEGER;
    UPDATE ledger SET mtime = mtime_3(body), life = life_3(body), body = entries_3(body, path, at);
    ALTER TABLE spans ADD COLUMN anchor BLOB;
    UPDATE spans SET anchor = anchors.body FROM anchors WHERE anchors.id = spans.id;
    DROP TABLE anchors;
    ALTER TABLE tools ADD COLUMN depth BLOB;
    UPDATE runs SET body = run_3(body);
    UPDATE findings SET body = finding_3(body);
    UPDATE passes SET body = pass_3(body);
    UPDATE tools SET standing = status_3(standing, name) WHERE standing NOT NULL;
    """,
)


def check_format(connection: sqlite3.Connection, path: bytes) -> int:
    """The store's format, if we can use it."""
    if connection.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
        raise damaged(path, "it is empty, or another program's")
    if (version := _format_of(connection)) > FORMAT:
        raise Failure(
            f"the store {os.fsdecode(path)} has format {version}, from a newer meshtrace",
            "upgrade meshtrace, or name another store with --state",
        )
    return version


def migrate(connection: sqlite3.Connection) -> None:
    """Bring an empty or old store to the present format, whole or not at all."""
    connection.create_function("entries_3", 3, _entries_3)
    connection.create_function("mtime_3", 1, lambda body: decode(body).get("mtime", 0))
    connection.create_function("life_3", 1, _life_3)
    connection.create_function("run_3", 1, _run_3)
    connection.create_function("finding_3", 1, _finding_3)
    connection.create_function("pass_3", 1, _pass_3)
    connection.create_function("status_3", 2, partial(_status_3, connection))
    with connection:
        # The format is read under the lock: a pass and an observer may start together.
        connection.execute("BEGIN IMMEDIATE")
        for statement in "".join(STEPS[_format_of(connection) :]).split(";"):
            connection.execute(statement)
        connection.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
        connection.execute(f"PRAGMA user_version = {FORMAT}")


def refuse_old_writers(connection: sqlite3.Connection, folder: bytes) -> None:
    """A pass or observer that has stored its pid in an old format would not survive a migration."""
    for lock, query in (
        (Lock.OBSERVER, "SELECT body FROM facts WHERE key = 'observer'"),
        (Lock.PASS, "SELECT body FROM passes ORDER BY id DESC LIMIT 1"),
    ):
        for (body,) in connection.execute(query).fetchall():
            if (pid := decode(body)["pid"]) == lock_holder(folder, lock) != os.getpid():
                raise Failure(
                    f"an older meshtrace (pid {pid}) is still writing to {os.fsdecode(folder)}",
                    "let that pass end, or restart that observer; the store is then converted",
                )


def _format_of(connection: sqlite3.Connection) -> int:
    return int(connection.execute("PRAGMA user_version").fetchone()[0])


def _entries_3(body: bytes, path: bytes, stored_at: float) -> bytes:
    """A file had the last mtime that each actor gave it. How it was changed is not known."""
    record = decode(body)
    changes = [(at, "dry-run", tool) for tool, at in record.get("forged", {}).items()]
    changes += [
        (record.get("last_unknown"), "unknown", b""),
        (record.get("last_real"), "real-run", b""),
    ]
    known = sorted((each for each in changes if each[0] is not None), key=lambda each: -each[0])
    now = int(stored_at * 1e9)
    return encode(
        [
            (path, min(at, now), actor, program, "rewritten", None, at)
            for at, actor, program in known
        ]
    )


def _life_3(body: bytes) -> int:
    record = decode(body)
    return int(max(record.get("last_real", 0), record.get("last_unknown", 0)))


def _run_3(packed: bytes) -> bytes:
    """A doubt was only a path."""
    run = decode(zlib.decompress(packed))
    if "doubts" in run or "unexplained" not in run:
        return packed
    doubt = {
        "rule": "unrecorded",
        "text": "It changed while the test could have written it unseen.",
    }
    run["doubts"] = [doubt | {"path": path} for path in run.pop("unexplained")]
    return zlib.compress(encode(run))


def _finding_3(body: bytes) -> bytes:
    """Two fields had other names, and only a sweep could make a finding."""
    finding = decode(body)
    finding["state"], finding["unsent"] = finding.pop("life"), finding.pop("untold", [])
    by_sweep = {"kind": {}, "digest": finding["digest"], "scripts": finding["scripts"]}
    return encode({"sightings": [by_sweep]} | finding)


def _pass_3(body: bytes) -> bytes:
    """A pass did not say what ended it, but that follows from how it closed."""
    entry = decode(body)
    sample = entry["sample"]
    # A window closes by itself up to one tool short of its budget.
    slack = max(0.1 * sample["budget"], 2 * (sample["mean_cost"] or 0.0))
    if not entry.get("closed"):
        ending = "killed"
    elif not entry.get("truncated"):
        ending = "finished"
    elif sample["wrapped"] or sample["seconds"] >= sample["budget"] - slack:
        ending = "budget"
    else:
        ending = "signal"
    sample["ending"] = sample.get("ending") or ending
    return encode(entry)


def _status_3(connection: sqlite3.Connection, body: bytes, tool: bytes) -> bytes:
    """A status had no hashes, so they are taken from the tool's runs."""
    status = decode(body)
    if "run" in status:
        return body
    query = "SELECT id, started, body FROM runs WHERE tool = ? AND quota = 0 ORDER BY id DESC"
    for number, started, packed in connection.execute(query, (tool,)).fetchall():
        digest = decode(zlib.decompress(packed)).get("digest")
        status = {"run": number, "digest": digest} | status
        # If the conclusive run has been pruned, the oldest that is left is the nearest to it.
        if "conclusive_at" in status:
            status |= {"conclusive_digest": digest, "conclusive_source": "sweep"}
        if started == status.get("conclusive_at", started):
            break
    return encode(status)

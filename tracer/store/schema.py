"""The tables. A store's `user_version` counts the steps below that it has been through."""

import sqlite3

APPLICATION_ID = 0x4D545243

# Append only: a store from any release must reach the last step.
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
)


def version_of(connection: sqlite3.Connection) -> int:
    """0 for a file that is not a store."""
    if connection.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
        return 0
    return int(connection.execute("PRAGMA user_version").fetchone()[0])


def migrate(connection: sqlite3.Connection) -> None:
    for version in range(version_of(connection), len(STEPS)):
        connection.executescript(
            f"BEGIN IMMEDIATE; {STEPS[version]} PRAGMA application_id = {APPLICATION_ID};"
            f" PRAGMA user_version = {version + 1}; COMMIT;"
        )

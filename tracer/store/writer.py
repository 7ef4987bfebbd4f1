"""Changes to the store, each made as the owner."""

import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from enum import IntEnum

from msgspec.msgpack import encode
from msgspec.structs import replace

from scheduler.state import DAY, Ledger, ToolRecord
from tracer import limits
from tracer.errors import Failure, os_errors
from tracer.results import Fingerprint, LedgerEntry, MeasuredDepth, Run, RunSource, Verdict
from tracer.store.connection import FORMAT, connect, store_path
from tracer.store.database import check_pages, store_errors
from tracer.store.entries import Finding, ObserverRecord, Pass, ToolStatus, pack_run
from tracer.store.migration import check_format, migrate, refuse_old_writers
from tracer.store.reader import Reader, Rights
from tracer.system.owner import Owner
from tracer.system.paths import open_regular

_WRITES_KEPT_OF_A_HUGE_RUN = 1000


class _Quota(IntEnum):
    """Runs that share a tool's allowance of history, and so push only each other out of it."""

    SWEPT = 0
    OBSERVED = 1
    OBSERVED_FORGERY = 2
    COPY = 3


def _quota(run: Run) -> _Quota:
    if run.source is RunSource.SWEEP:
        return _Quota.SWEPT
    if run.verdict is Verdict.FORGERY:
        return _Quota.OBSERVED_FORGERY
    return _Quota.COPY if run.is_copy else _Quota.OBSERVED


class Writer(Reader):
    """An open store that can be changed."""

    def __init__(self, connection: sqlite3.Connection, path: bytes, rights: Rights) -> None:
        super().__init__(connection, path, rights)
        self._opened_files, self._is_flushing = self._files(), True

    @contextmanager
    def transaction(self, is_flushed: bool = True) -> Iterator[None]:
        """A transaction that is on disk when it ends. Make every change inside one.

        Without `is_flushed` it survives a kill at once, and a power cut after the next `flush`.
        """
        if is_flushed != self._is_flushing:
            self._db.execute(f"PRAGMA synchronous = {'FULL' if is_flushed else 'NORMAL'}")
            self._is_flushing = is_flushed
        with self._transaction("IMMEDIATE"):
            yield
        if self.is_replaced():
            raise Failure(
                f"the store {os.fsdecode(self._path)} was removed or replaced during the pass",
                "find what did that, perhaps the test that ran last, and sweep again",
            )

    def flush(self) -> None:
        """Sync the WAL, from any thread. Closing it is safe, since SQLite has no lock on it."""
        hint = "check the disk, and sweep again"
        with os_errors(f"the store {os.fsdecode(self._path)} cannot be flushed", hint):
            with self._rights():
                log = open_regular(self._path + b"-wal")
            try:
                os.fdatasync(log)
            finally:
                os.close(log)

    def is_replaced(self) -> bool:
        """Whether the files were deleted or swapped. SQLite would go on writing to the old ones."""
        return self._files() != self._opened_files

    def wait_at_most(self, seconds: float) -> None:
        """How long a transaction waits for another writer before it raises `Busy`."""
        self._db.execute(f"PRAGMA busy_timeout = {seconds * 1000:.0f}")

    def _files(self) -> list[int] | None:
        with suppress(OSError):
            return [os.stat(self._path + suffix).st_ino for suffix in (b"", b"-wal")]
        return None

    def replace_findings(self, tool: bytes, findings: Iterable[Finding]) -> None:
        self._db.execute("DELETE FROM findings WHERE tool = ?", (tool,))
        self.save_findings(findings)

    def save_fact(self, key: str, value: object) -> None:
        self._db.execute("REPLACE INTO facts VALUES (?, ?)", (key, encode(value)))

    def save_ledger(self, ledger: Ledger) -> None:
        self.save_fact("ledger", ledger)

    def save_record(self, name: bytes, record: ToolRecord) -> None:
        self._save_tool(name, "record", record)

    def save_depth(self, depth: MeasuredDepth) -> None:
        self._save_tool(depth.tool, "depth", depth)

    def replace_records(self, records: Mapping[bytes, ToolRecord]) -> None:
        gone = [row for row in self._rows("SELECT name FROM tools") if row[0] not in records]
        self._db.executemany("DELETE FROM tools WHERE name = ?", gone)
        for name, record in records.items():
            self.save_record(name, record)

    def save_pass(self, entry: Pass) -> Pass:
        saved = self._db.execute("REPLACE INTO passes VALUES (?, ?)", (entry.id, encode(entry)))
        return replace(entry, id=saved.lastrowid)

    def add_run(self, run: Run, fingerprints: Sequence[Fingerprint]) -> Run:
        """Returns the run with its id."""
        query = "INSERT INTO runs (tool, started, body, quota) VALUES (?, ?, ?, ?)"
        values = (run.tool, run.started, _bounded(run), _quota(run))
        status = self.tool_status(run.tool).with_caller_of(run)
        run = replace(run, id=self._db.execute(query, values).lastrowid)
        self._save_tool(run.tool, "standing", status if run.is_copy else status.after(run))
        for f in fingerprints:
            place = (f.file, f.path, f.start, f.end, f.digest)
            self._db.execute(
                "INSERT INTO spans VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                (*place, run.tool, run.id, run.started, f.anchor and encode(f.anchor)),
            )
        if fingerprints:
            self._keep_newest("spans", limits.STORED_RANGES)
        return run

    def replace_run(self, run: Run, before: ToolStatus) -> None:
        """Correct a stored run. `before` is the tool's status ahead of that run."""
        self._db.execute("UPDATE runs SET body = ? WHERE id = ?", (_bounded(run), run.id))
        self._save_tool(run.tool, "standing", self.tool_status(run.tool).corrected(run, before))

    def save_findings(self, findings: Iterable[Finding]) -> None:
        self._db.executemany(
            "REPLACE INTO findings VALUES (?, ?, ?, ?, ?)",
            ((f.tool, f.path, f.run, f.closed_at, encode(f)) for f in findings),
        )

    def save_ledger_entries(
        self, path: bytes, entries: list[LedgerEntry], mtime: int, life: int
    ) -> None:
        """Replace a file's entries, and the two times that `liveness --mtime` needs of them.

        They are pruned together, since a part would mislead.
        """
        at = max((entry.at for entry in entries if entry.sets_mtime), default=0) / 1e9
        # A program can set an mtime that SQLite's integers do not hold.
        times = (each if abs(each) < 2**63 else 0 for each in (mtime, life))
        values = (path, at, encode(entries), *times)
        self._db.execute("REPLACE INTO ledger VALUES (?, ?, ?, ?, ?)", values)

    def save_observer(self, record: ObserverRecord) -> None:
        self.save_fact("observer", record)

    def forget_unswept_tools(self, names: Iterable[bytes]) -> None:
        """Delete these tools, unless a pass has a record of them: the next pass deletes those."""
        query = "DELETE FROM tools WHERE name = ? AND record IS NULL"
        self._db.executemany(query, ((name,) for name in names))

    def prune_runs_of(self, tool: bytes) -> None:
        """The run behind an open finding is its proof, so it stays."""
        query = "SELECT quota FROM runs WHERE tool = ? GROUP BY quota HAVING count(*) > ?"
        full = self._db.execute(query, (tool, limits.RUNS_PER_TOOL)).fetchall()
        self._db.executemany(
            """DELETE FROM runs WHERE tool = :tool AND quota = :quota
               AND id <= (SELECT id FROM runs WHERE tool = :tool AND quota = :quota
                          ORDER BY id DESC LIMIT 1 OFFSET :kept)
               AND id NOT IN (SELECT run FROM findings WHERE tool = :tool AND closed_at IS NULL)""",
            ({"tool": tool, "quota": quota, "kept": limits.RUNS_PER_TOOL} for (quota,) in full),
        )

    def prune(self, now: float) -> None:
        self._keep_newest("passes", limits.PASSES)
        self._db.execute(
            "DELETE FROM runs WHERE started < ? AND tool NOT IN (SELECT name FROM tools)",
            (now - limits.GONE_TOOL_DAYS * DAY,),
        )
        self._db.execute(
            """DELETE FROM findings WHERE rowid IN (SELECT rowid FROM findings
               WHERE closed_at IS NOT NULL ORDER BY closed_at DESC LIMIT -1 OFFSET ?)""",
            (limits.CLOSED_FINDINGS,),
        )
        self._db.execute(
            """DELETE FROM ledger WHERE path IN
               (SELECT path FROM ledger ORDER BY at DESC LIMIT -1 OFFSET ?)""",
            (limits.LEDGER_FILES,),
        )

    def _keep_newest(self, table: str, count: int) -> None:
        query = f"DELETE FROM {table} WHERE id <= (SELECT max(id) FROM {table}) - ?"
        self._db.execute(query, (count,))

    def _save_tool(self, name: bytes, column: str, value: object) -> None:
        self._db.execute(
            f"INSERT INTO tools (name, {column}) VALUES (?, ?)"
            f" ON CONFLICT DO UPDATE SET {column} = excluded.{column}",
            (name, encode(value)),
        )


def _bounded(run: Run) -> bytes:
    packed = pack_run(run)
    if len(packed) <= limits.STORED_BYTES:
        return packed
    kept = run.writes[:_WRITES_KEPT_OF_A_HUGE_RUN]
    needed = run.processes[: max((write.process for write in kept), default=0) + 1]
    return pack_run(
        replace(
            run,
            writes=tuple(replace(write, ranges=(), ranges_clipped=True) for write in kept),
            processes=tuple(replace(process, argv=None) for process in needed),
            doubts=run.doubts[:_WRITES_KEPT_OF_A_HUGE_RUN],
            notes=(
                *run.notes,
                f"too large to store whole: {len(kept):,} writes kept, without argv",
            ),
        )
    )


@contextmanager
def open_writer(folder: bytes, owner: Owner) -> Iterator[Writer]:
    path = store_path(folder)
    with ExitStack() as undo:
        with store_errors(path), owner.acting():
            if not os.path.lexists(path):
                _create(path)
            _check_private(path, owner)
            # The last connection to close removes the side files, unless it is read-only. They
            # must stay: without them a reader could not take part in locking without writing.
            read_only = undo.enter_context(closing(connect(path, "mode=ro")))
            is_old = check_format(read_only, path) < FORMAT
            check_pages(read_only, path)
            connection = undo.enter_context(closing(connect(path, "mode=rw")))
            connection.execute("PRAGMA synchronous = FULL")
            if is_old:
                refuse_old_writers(connection, folder)
                migrate(connection)
        yield Writer(connection, path, owner.acting)
        # Leaves the main file whole for backups. If a reader is in the way, the log still has it.
        with suppress(sqlite3.Error), owner.acting():
            connection.executescript("PRAGMA busy_timeout = 0; PRAGMA wal_checkpoint(TRUNCATE)")


def _create(path: bytes) -> None:
    """Built under another name, so that a store without tables always means damage."""
    draft = path + b".%d.new" % os.getpid()
    os.close(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600))
    try:
        with closing(connect(draft, "mode=rw")) as connection:
            migrate(connection)
            connection.execute("PRAGMA journal_mode = WAL")
        with suppress(FileExistsError):
            os.link(draft, path)
    finally:
        os.unlink(draft)


def _check_private(path: bytes, owner: Owner) -> None:
    status = os.stat(path)
    if status.st_uid != owner.uid:
        raise Failure(
            f"the store {os.fsdecode(path)} does not belong to {owner.name}",
            "name its owner with --user, or another store with --state",
        )
    if status.st_mode & 0o077:
        os.chmod(path, 0o600)

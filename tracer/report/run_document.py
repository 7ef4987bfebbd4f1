"""A run as JSON, and the values that all JSON forms are made of."""

from collections.abc import Iterable
from typing import Any

from tracer.config.options import Options
from tracer.corpus.rules import acceptance
from tracer.results import Leftover, Process, Run, Write
from tracer.text import decoded, timestamp

Document = dict[str, Any]


def text_of(raw: bytes | None) -> str | None:
    return None if raw is None else decoded(raw)


def texts_of(words: Iterable[bytes] | None) -> list[str] | None:
    return None if words is None else [decoded(word) for word in words]


def time_of(wall: float | None) -> str | None:
    return None if wall is None else timestamp(wall)


def run_document(run: Run, options: Options) -> Document:
    return {
        "id": run.id,
        "tool": decoded(run.tool),
        "argv": texts_of(run.argv),
        "sha256": run.digest,
        "host": run.host,
        "started": timestamp(run.started),
        "seconds": run.seconds,
        "limit": run.limit,
        "verdict": run.verdict,
        "reason": run.reason,
        "shortfall": run.shortfall,
        "notes": run.notes,
        "exit_code": run.exit_code,
        "backend": run.backend,
        "control": run.control,
        "control_dir": text_of(run.control_dir),
        "events_lost": sum(run.lost.values()),
        "events_lost_by_stage": run.lost,
        "writes": [_write_document(run, write, options) for write in run.writes],
        "unexplained": texts_of(run.unexplained),
        "others": [
            {"path": decoded(o.path), "op": o.op, "pid": o.pid or None, "comm": text_of(o.comm)}
            for o in run.others
        ],
        "others_unlisted": run.others_unlisted,
        "leaked": [_process_document(process) for process in run.leaked],
        "spared": [_process_document(process) for process in run.spared],
        "output": decoded(run.output),
        "repeat": texts_of(run.repeat),
    }


def _write_document(run: Run, write: Write, options: Options) -> Document:
    return {
        "path": decoded(write.path),
        "op": write.op,
        "class": "durable" if write.rule.durable else "exempt",
        "rule": write.rule,
        "accepted": acceptance(options, run.tool, write.path),
        "bytes": write.size,
        "ranges": write.ranges,
        "ranges_clipped": write.ranges_clipped,
        "first_lines": decoded(write.sample),
        "script": decoded(run.author(write)),
        "chain": [_process_document(process) for process in run.chain(write)],
    }


def _process_document(process: Process | Leftover) -> Document:
    return {"pid": process.pid, "comm": decoded(process.comm), "argv": texts_of(process.argv)}

"""Phrases that several reports share."""

import os
import signal

from tracer.results import Op, Process, Run, Write
from tracer.text import counted, plain


def window_words(swept: int, tools: int, first: bytes | None, wrapped: bool) -> str:
    """The only place that prints `swept=`, so that it never appears without its window."""
    return f"swept={swept}/{tools} from={plain(first or 'head')} wrapped={int(wrapped)}"


def verdict_words(run: Run) -> str:
    return f"{run.verdict} ({run.reason})" if run.reason else run.verdict


def exit_words(code: int | None) -> str:
    if code is None:
        return "no exit status"
    if code < 0:
        return f"ended by signal {-code} ({signal.strsignal(-code)})"
    return f"exit {code}"


def deed_words(op: Op, size: int | None) -> str:
    return f"{op} {counted(size, 'byte')}" if op is Op.WRITE and size is not None else op


def program_name(process: Process) -> str:
    return plain(os.path.basename(process.script) if process.script else process.comm)


def chain_words(run: Run, write: Write) -> str:
    names = [program_name(process) for process in run.chain(write)]
    return " > ".join(name for at, name in enumerate(names) if not at or name != names[at - 1])


def quarantine_lines(names: list[bytes]) -> list[str]:
    return [f"In quarantine: {', '.join(map(plain, names))}"] if names else []

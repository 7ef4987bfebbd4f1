"""What `explain` and --effects add to a run, as text and as JSON."""

import signal
from collections import defaultdict
from collections.abc import Callable, Iterator

from tracer.report.terminal import Document, bad, clipped, doubtful, faint, heading, section
from tracer.results import Effects, Frame, Run, Write
from tracer.text import counted, plain, span

_STACKS, _FRAMES, _ROWS = 20, 12, 20
# Quicker lines are not worth showing, least of all beside a forgery.
_SLOW_SECONDS, _SLOW_SECONDS_IF_FORGED = 0.005, 0.05
# By whether only the test runs the line.
_FIXES = {
    True: "only the test runs this. Point it at a scratch file, or drop it and keep any exit",
    False: "keep this, since the real job may need it. Make the test skip it or use a scratch file",
}


def _place(frame: Frame) -> str:
    return plain(frame.file) + (f":{frame.line}" if frame.line else "")


def frame_lines(stack: tuple[Frame, ...], indent: str) -> Iterator[str]:
    shown = [frame for at, frame in enumerate(stack) if at < _FRAMES or frame.is_own]
    for at, frame in enumerate(shown):
        function = faint(f" (in {plain(frame.function)})") if frame.function else ""
        text = plain(frame.text.expandtabs(1)) if frame.line else doubtful(f"no line: {frame.why}")
        yield f"{indent}{'from' if at else 'at  '} {_place(frame)}: {text}{function}"
    if len(shown) < len(stack):
        yield faint(f"{indent}... and {len(stack) - len(shown):,} more; --json has them all")


def stack_lines(run: Run, describe: Callable[[list[Write]], list[str]]) -> Iterator[str]:
    """The durable writes, grouped by the stack that made them. `describe` lists one group."""
    groups: dict[tuple[Frame, ...], list[Write]] = defaultdict(list)
    for write in run.writes:
        if write.stack:
            groups[write.stack].append(write)
    for stack, writes in [*groups.items()][:_STACKS]:
        yield from describe(writes)
        yield from frame_lines(stack, "      ")
    if len(groups) > _STACKS:
        yield faint(f"    ... and {len(groups) - _STACKS:,} more; --json has them all")
    yield from _fix_lines([write.fix for write in run.writes if write.fix])


def _fix_lines(fixes: list[Frame]) -> Iterator[str]:
    for is_test_only, advice in _FIXES.items():
        lines = [
            f"    {bad(_place(each))}: {plain(each.text.expandtabs(1)) or 'no line'}"
            for each in fixes
            if each.is_test_only == is_test_only
        ]
        if lines:
            yield heading(f"  To fix: {advice}")
            yield from clipped(list(dict.fromkeys(lines)), _STACKS, "    ")


def slow_lines(run: Run) -> Iterator[str]:
    least = max(run.seconds / 100, _SLOW_SECONDS_IF_FORGED if run.forged() else _SLOW_SECONDS)
    rows = [
        (span(each.seconds), counted(each.runs, "run"), f"{_place(each.frame)}: {text}")
        for each in run.slow_lines or ()
        if each.seconds >= least
        for text in [plain(each.frame.text.expandtabs(1))]
    ]
    yield from section("Slowest lines", rows, _ROWS, "  ")


def effect_lines(effects: Effects) -> Iterator[str]:
    sections: dict[str, list[tuple[str, ...]]] = {
        "Files changed outside the watch": [(each.op, plain(each.path)) for each in effects.files],
        "Connections": [(plain(address),) for address in effects.connects],
        "Signals to other processes": [
            (_signal_name(each.signal), f"{plain(each.comm)} [{each.pid}]")
            for each in effects.signals
        ],
    }
    for title, rows in sections.items():
        yield from section(title, rows, _ROWS, "  ")
    if not effects.is_complete:
        yield doubtful("  Some system calls went unrecorded, so effects may be missing")
    elif not any(sections.values()):
        yield "  No lasting change, connection or signal was seen outside the watch"


def _signal_name(number: int) -> str:
    return {each.value: each.name for each in signal.Signals}.get(number, f"signal {number}")


def frame_document(frame: Frame) -> Document:
    return {
        "file": frame.file,
        "line": frame.line,
        "function": frame.function,
        "text": frame.text if frame.line else None,
        "why": frame.why,
        "own": frame.is_own,
        "test_only": frame.is_test_only,
    }


def slow_lines_document(run: Run) -> list[Document] | None:
    if run.slow_lines is None:
        return None
    return [
        {**frame_document(each.frame), "seconds": each.seconds, "runs": each.runs}
        for each in run.slow_lines
    ]


def effects_document(effects: Effects) -> Document:
    return {
        "files": [{"path": each.path, "op": each.op} for each in effects.files],
        "connects": [{"address": address} for address in effects.connects],
        "signals": [
            {"pid": s.pid, "comm": s.comm, "signal": s.signal, "name": _signal_name(s.signal)}
            for s in effects.signals
        ],
        "complete": effects.is_complete,
    }

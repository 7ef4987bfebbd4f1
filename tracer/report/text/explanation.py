"""What `explain` and --effects add to a run's text."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from tracer.report.terminal import bad, clipped, doubtful, faint, heading, section
from tracer.text import counted, plain, span
from tracer.views.runs import EffectsView, FrameView, RunView, WriteGroup

_STACKS, _FRAMES, _ROWS = 20, 12, 20
# Quicker lines are not worth showing, least of all beside a forgery.
_SLOW_SECONDS, _SLOW_SECONDS_IF_FORGED = 0.005, 0.05
# By whether only the test runs the line.
_FIXES = {
    True: "only the test runs this. Point it at a scratch file, or drop it and keep any exit",
    False: "keep this, since the real job may need it. Make the test skip it or use a scratch file",
}


def _place(frame: FrameView) -> str:
    return plain(frame.file) + (f":{frame.line}" if frame.line else "")


def _source(frame: FrameView) -> str:
    return plain((frame.text or b"").expandtabs(1))


def frame_lines(stack: Sequence[FrameView], indent: str) -> Iterator[str]:
    shown = [frame for at, frame in enumerate(stack) if at < _FRAMES or frame.is_own]
    for at, frame in enumerate(shown):
        function = faint(f" (in {plain(frame.function)})") if frame.function else ""
        text = _source(frame) if frame.line else doubtful(f"no line: {frame.why}")
        yield f"{indent}{'from' if at else 'at  '} {_place(frame)}: {text}{function}"
    if len(shown) < len(stack):
        yield faint(f"{indent}... and {len(stack) - len(shown):,} more; --json has them all")


def stack_lines(run: RunView, describe: Callable[[WriteGroup], Iterable[str]]) -> Iterator[str]:
    """The durable writes, grouped by the stack that made them. `describe` lists one group."""
    for group in run.by_stack[:_STACKS]:
        yield from describe(group)
        yield from frame_lines(group.writes[0].stack or (), "      ")
    if more := len(run.by_stack[_STACKS:]):
        yield faint(f"    ... and {more:,} more; --json has them all")
    yield from _fix_lines([write.fix for write in run.writes if write.fix])


def _fix_lines(fixes: list[FrameView]) -> Iterator[str]:
    for is_test_only, advice in _FIXES.items():
        lines = [
            f"    {bad(_place(each))}: {_source(each) or 'no line'}"
            for each in fixes
            if each.is_test_only == is_test_only
        ]
        if lines:
            yield heading(f"  To fix: {advice}")
            yield from clipped(list(dict.fromkeys(lines)), _STACKS, "    ")


def slow_lines(run: RunView) -> Iterator[str]:
    least = max(run.seconds / 100, _SLOW_SECONDS_IF_FORGED if run.forged else _SLOW_SECONDS)
    rows = [
        (span(each.seconds), counted(each.runs, "run"), f"{_place(each)}: {_source(each)}")
        for each in run.slow_lines or ()
        if each.seconds >= least
    ]
    yield from section("Slowest lines", rows, _ROWS, "  ")


def effect_lines(effects: EffectsView) -> Iterator[str]:
    sections: dict[str, list[tuple[str, ...]]] = {
        "Files changed outside the watch": [(each.op, plain(each.path)) for each in effects.files],
        "Connections": [(plain(each["address"]),) for each in effects.connects],
        "Signals to other processes": [
            (each.name, f"{plain(each.comm)} [{each.pid}]") for each in effects.signals
        ],
    }
    for title, rows in sections.items():
        yield from section(title, rows, _ROWS, "  ")
    if not effects.is_complete:
        yield doubtful("  Some system calls went unrecorded, so effects may be missing")
    elif not any(sections.values()):
        yield "  No lasting change, connection or signal was seen outside the watch"

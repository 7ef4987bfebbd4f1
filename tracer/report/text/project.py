"""A command's run under the `project` rules as text, and its lines as GitHub's annotations."""

import os
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from tracer.report.terminal import clipped, columns, doubtful, faint, heading
from tracer.report.text.explanation import effect_lines, slow_lines
from tracer.report.text.runs import (
    change_words,
    diff_lines,
    leaked_lines,
    output_lines,
    painted_verdict,
)
from tracer.results import Category, Op, Verdict
from tracer.system.paths import folders_above, is_within
from tracer.text import command_line, counted, plain, span
from tracer.views.runs import FrameView, RunView, WriteView, by_folder, exit_words

_ROWS, _CACHES = 20, 8
_UNSEEN = "Not seen: changes outside {}, and what a running daemon does for the command."


class Places(NamedTuple):
    """The folders from which paths are shown."""

    here: bytes
    home: bytes

    def short(self, path: bytes) -> str:
        if is_within(path, self.here) and self.here != b"/":
            return plain(os.path.relpath(path, self.here))
        return plain(b"~" + path[len(self.home) :] if is_within(path, self.home) else path)

    def for_editor(self, path: bytes) -> str:
        return self.short(path) if is_within(path, self.here) else plain(path)


def project_lines(run: RunView, places: Places, watch: tuple[bytes, ...]) -> Iterator[str]:
    facts = f"{span(run.seconds)}, {exit_words(run.exit_code)}"
    yield f"{heading(plain(run.tool))}: {painted_verdict(run)}  ({facts})"
    yield from (doubtful(f"  Note: {plain(note)}") for note in run.notes)
    if run.forged:
        has_landed = any(write.landed for write in run.forged.values())
        yield heading("  It changed" if has_landed else "  It would have changed")
        yield from columns(list(_change_rows(run, places)), "    ")
    texts = [f"    {places.short(each.path)}: {each.text}" for each in run.doubts]
    yield from [heading("  In doubt"), *clipped(texts, _CACHES, "    ")] if texts else []
    if caches := _tops([each.path for each in run.writes if each.rule is Category.CACHE]):
        more = f" and {len(caches) - _CACHES:,} more" if caches[_CACHES:] else ""
        listed = ", ".join(map(places.short, caches[:_CACHES]))
        yield f"  Caches, which do not count: {listed}{more}"
    yield from diff_lines(run, "  The difference")
    yield from leaked_lines(run)
    if run.timed_out:
        yield from slow_lines(run)
    if run.effects:
        yield from effect_lines(run.effects)
    yield from output_lines(run)
    if run.advice:
        yield doubtful(f"  {run.advice}")
    if run.kept:
        yield faint(f"  What it wrote is kept for a while in {plain(run.kept)}")
    if run.backend == "overlay" and run.verdict is Verdict.CLEAN:
        yield faint("  " + _UNSEEN.format(" and ".join(map(plain, watch))))
    if run.forged and run.explain and run.slow_lines is None:
        yield f"  Find the line: {command_line(run.explain)}"
    lines = [
        f"{places.for_editor(os.path.abspath(frame.file))}:{frame.line or 1}: {message}"
        for frame, message in _fixes(run, places)
    ]
    yield from clipped(lines, _ROWS, "")


def annotations(run: RunView, places: Places, workspace: bytes) -> Iterator[str]:
    """A workflow command for each line to fix."""

    def escaped(text: str, special: str) -> str:
        return "".join(f"%{ord(each):02X}" if each in special else each for each in text)

    for frame, message in list(_fixes(run, places))[:_ROWS]:
        path = os.path.realpath(frame.file)
        file = plain(os.path.relpath(path, workspace) if is_within(path, workspace) else path)
        place = f"file={escaped(file, '%:,')},line={frame.line or 1}"
        yield f"::error {place},title=meshtrace::{escaped(message, '%')}"


def _change_rows(run: RunView, places: Places) -> Iterator[tuple[str, str]]:
    made = {write.path for write in run.writes if write.op is Op.CREATE}
    for _, paths in sorted(by_folder(run.forged, _ROWS), key=lambda group: group[1]):
        writes = [run.forged[path] for path in paths]
        label = places.short(os.path.commonpath(paths))
        if paths[1:]:
            label = f"{counted(len(paths), 'file')} in {label}"
        ops = dict.fromkeys(Op.CREATE if each.path in made else each.op for each in writes)
        words = change_words(writes[0].op, writes[0].size) if [*ops] == [Op.WRITE] else None
        accepted = f"  (accepted: {plain(writes[0].accepted)})" if writes[0].accepted else ""
        yield words if words and not paths[1:] else ", ".join(ops), label + accepted


def _tops(paths: list[bytes]) -> list[bytes]:
    """The outermost of the paths, with a folder in place of several that lie in it."""
    found = set(paths)
    outermost = [path for path in found if found.isdisjoint(folders_above(path))]
    return sorted(os.path.commonpath(group) for _, group in by_folder(outermost, _CACHES * 2))


def _fixes(run: RunView, places: Places) -> Iterator[tuple[FrameView, str]]:
    """Each line to fix, with what it did."""
    by_line: dict[tuple[FrameView, str | None], list[WriteView]] = defaultdict(list)
    for write in run.writes:
        if write.fix:
            by_line[write.fix, write.test].append(write)
    for (frame, test), writes in by_line.items():
        first, others = writes[0], len({each.path for each in writes}) - 1
        message = f"{first.op} {places.short(first.path)}"
        message += f" and {counted(others, 'more file')}" if others else ""
        message += f", in the test {plain(test)}" if test else ""
        yield frame, message + ("" if frame.line else f" (no line: {frame.why})")

"""One run as text: what `dump`, `run`, `explain` and `check` print."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from tracer import limits
from tracer.report.terminal import bad, clipped, doubtful, faint, good, heading, section
from tracer.report.text.explanation import effect_lines, frame_lines, slow_lines, stack_lines
from tracer.results import Category, Op, Reason, Run, RunSource, Verdict
from tracer.text import command_line, counted, plain, span, timestamp
from tracer.views.findings import CauseView
from tracer.views.runs import (
    ProcessView,
    RunView,
    WriteGroup,
    WriteView,
    by_folder,
    doubt_rows,
    exit_words,
)

_TREE_LINES, _LIST_LINES, _OUTPUT_LINES, _FIRST_LINES, _ARGV_WIDTH = 40, 8, 10, 3, 240
_COLOURS = {Verdict.FORGERY: bad, Verdict.CLEAN: good, Verdict.INCONCLUSIVE: doubtful}
_SUMMED_OVER_LINES = 24


def verdict_words(run: Run | RunView) -> str:
    return f"{run.verdict} ({run.reason})" if run.reason else run.verdict


def painted_verdict(run: RunView) -> str:
    return _COLOURS[run.verdict](verdict_words(run))


def change_words(op: Op, size: int | None) -> str:
    return f"{op} {counted(size, 'byte')}" if op is Op.WRITE and size is not None else op


def chain_words(write: WriteView) -> str:
    names = [plain(os.path.basename(p.script) if p.script else p.comm) for p in write.chain]
    return " > ".join(name for at, name in enumerate(names) if not at or name != names[at - 1])


def write_words(write: WriteView) -> str:
    return f"{chain_words(write)}: {change_words(write.op, write.size)}"


@dataclass
class _Branch:
    """Sibling processes that ran the same command, shown as one."""

    process: ProcessView
    count: int = 0
    writes: dict[tuple[bytes, Op], list[WriteView]] = field(default_factory=dict)
    children: dict[object, "_Branch"] = field(default_factory=dict)


def dump_lines(run: RunView) -> Iterator[str]:
    yield from _header(run)
    durable = [write for write in run.writes if write.rule.durable]
    if durable and run.slow_lines is not None:
        yield heading("  Durable writes")
        yield from stack_lines(run, lambda group: _group_lines(run, group))
    elif durable:
        yield heading("  Durable writes")
        tree = [line for top in _branches(durable) for line in _draw(top, 0, run)]
        if len(tree) > _SUMMED_OVER_LINES and len(run.forged) > _LIST_LINES // 2:
            tree = list(forged_lines(run, "    "))
        yield from clipped(tree, _TREE_LINES, "    ")
        for author in list(dict.fromkeys(write.script for write in durable))[:_LIST_LINES]:
            yield f"  Written by {plain(author)}"
    else:
        yield f"  Ran {_shortened(command_line(run.argv))}; no durable write is tied to its tree"
    sections: dict[str, Sequence[Sequence[str]]] = {
        "In doubt": doubt_rows(run, _LIST_LINES),
        "Exempt writes": list(_exempt_rows(run)),
        "Shared daemons, left alive": _process_rows(run.spared),
        "Other writers, outside this test": _other_rows(run),
    }
    for title, rows in sections.items():
        yield from section(title, rows, _LIST_LINES, "  ")
    yield from leaked_lines(run)
    yield from slow_lines(run)
    if run.effects:
        yield from effect_lines(run.effects)
    yield from output_lines(run)
    yield from diff_lines(run)
    if run.kept:
        yield f"  What it left in its copy is kept for a while in {plain(run.kept)}"
    if run.advice:
        yield doubtful(f"  {run.advice}")
    for edit in run.config_edits:
        yield heading(f"  {edit.purpose}")
        yield from ((faint if line[0] == "#" else str)(f"    {line}") for line in edit.lines)
    is_cut = run.shortfall in (Reason.TIMEOUT, Reason.LEAKED)
    if run.explain and run.slow_lines is None and (run.forged or is_cut):
        purpose = "Find the line" if run.forged else "See where it hangs"
        yield f"  {purpose}: {command_line(run.explain)}"
    yield faint(f"  Repeat: {command_line(run.repeat)}")


def output_lines(run: RunView) -> Iterator[str]:
    if run.shortfall and run.output.strip():
        yield heading("  The end of its output")
        yield from (_quoted(line, "    ") for line in run.output.splitlines()[-_OUTPUT_LINES:])


def _group_lines(run: RunView, group: WriteGroup) -> Iterator[str]:
    yield from forged_lines(run, "    ", group)
    yield from next((_first_lines(each, "      ") for each in group.writes if each.sample), [])


def leaked_lines(run: RunView) -> Iterator[str]:
    if run.leaked:
        yield heading("  Left running, and ended")
    for each, row in zip(run.leaked, _process_rows(run.leaked), strict=True):
        yield f"    {'  '.join(row)}" + (f"  ({plain(each.waiting_on)})" if each.waiting_on else "")
        yield from frame_lines(each.stack or (), "      ")


def diff_lines(run: RunView, title: str = "  It would have changed") -> Iterator[str]:
    if run.diff:
        yield heading(title)
        for line in run.diff.split(b"\n")[:-1]:
            paint = {b"+": good, b"-": bad}.get(line[:1], str)
            yield "    " + paint("\t".join(map(plain, line.split(b"\t"))))


def _landed_words(run: RunView, writes: list[WriteView]) -> str:
    return " (landed on the real file)" if run.contained and any(w.landed for w in writes) else ""


def forged_lines(run: RunView, indent: str, part: WriteGroup | None = None) -> Iterator[str]:
    """A line for each durable file that the run changed, or for each folder if there are many."""
    forged, sizes = (part or run).forged, Counter[bytes]()
    for write in (part or run).writes:
        sizes[write.path] += write.size or 0
    for label, paths in by_folder(forged, _LIST_LINES):
        writes = [forged[path] for path in paths]
        size = None if any(w.size is None for w in writes) else sum(sizes[path] for path in paths)
        ops = dict.fromkeys(change_words(write.op, size) for write in writes)
        chains = list(dict.fromkeys(chain_words(write) for write in writes))
        who = chains[0] + (f" and {counted(len(chains) - 1, 'other')}" if chains[1:] else "")
        reasons = {write.accepted for write in writes}
        remark = "" if None in reasons else f" (accepted: {plain(min(filter(None, reasons)))})"
        remark += _landed_words(run, writes)
        yield f"{indent}{label}: {', '.join(ops)} by {who}{remark}{_evidence_words(writes)}"
        yield from _hint_lines(writes, indent + "  ")[:1]


def cause_lines(cause: CauseView, example: WriteView | None) -> Iterator[str]:
    callers = cause.callers
    yield f"{bad(plain(cause.author))} makes a forger of {counted(len(callers), 'test')}"
    yield from clipped([f"  writes   {plain(path)}" for path in cause.paths], _LIST_LINES)
    yield f"  callers  {', '.join(map(plain, callers))}"
    if example:
        yield f"  example  {write_words(example)}"
        yield from _first_lines(example, " " * 11)


def _header(run: RunView) -> Iterator[str]:
    number = "" if run.id is None else f"run {run.id}, "
    yield (
        f"{heading(plain(run.tool))}: {painted_verdict(run)}  "
        f"({number}{timestamp(run.started)}, {span(run.seconds)}, {exit_words(run.exit_code)})"
    )
    control = "control came back" if run.control else doubtful("CONTROL MISSED")
    if run.control_dir:
        control += f" (written in {plain(run.control_dir)}, outside the watch)"
    digest = run.digest[:16] if run.digest else "unknown"
    backend = run.backend + (", contained" if run.contained else "")
    yield f"  sha256 {digest}, host {plain(run.host)}, backend {backend}, {control}"
    if run.source is RunSource.OBSERVED:
        callers = _process_rows([run.caller] if run.caller else [])
        yield f"  Observed; started by {' '.join(callers[0]) if callers else 'another program'}"
    if run.is_copy:
        yield doubtful(f"  {plain(run.argv[0])} differs from the tool, so this is no verdict on it")
    if run.shortfall and not run.reason:
        yield doubtful(f"  The run was incomplete ({run.shortfall}); the finding stands")
    if run.timed_out:
        yield doubtful(f"  Ended at its limit of {span(run.limit)}")
    if run.lost:
        stages = ", ".join(f"{stage} {count:,}" for stage, count in run.lost.items())
        yield doubtful(f"  Events lost: {stages}")
    for note in run.notes:
        yield doubtful(f"  Note: {plain(note)}")


def _branches(writes: list[WriteView]) -> list[_Branch]:
    tops: dict[object, _Branch] = {}
    counted_in: set[tuple[int, int]] = set()
    for write in writes:
        siblings = tops
        for process in write.chain:
            branch = siblings.setdefault((process.comm, process.argv), _Branch(process))
            branch.count += (id(branch), id(process)) not in counted_in
            counted_in.add((id(branch), id(process)))
            siblings = branch.children
        branch.writes.setdefault((write.path, write.op), []).append(write)
    return list(tops.values())


def _draw(branch: _Branch, depth: int, run: RunView) -> Iterator[str]:
    indent, process = "    " + "  " * min(depth, limits.CHAIN // 4), branch.process
    who = f"[{process.pid}]" if branch.count == 1 else f"[{branch.count:,} processes]"
    command = _shortened(command_line(process.argv)) if process.argv else plain(process.comm)
    yield f"{indent}{faint(who)} {command}"
    for (path, op), writes in branch.writes.items():
        reason = writes[0].accepted
        remark = " (declared)" if writes[0].rule is Category.DECLARED else ""
        remark += f" (accepted: {plain(reason)})" if reason else ""
        remark += _landed_words(run, writes) + _evidence_words(writes)
        yield f"{indent}  {bad(change_words(op, _total(writes)))}  {plain(path)}{remark}"
        yield from _first_lines(writes[0], indent + "    ")
        yield from _hint_lines(writes, indent + "    ")
    for child in branch.children.values():
        yield from _draw(child, depth + 1, run)


def _evidence_words(writes: list[WriteView]) -> str:
    rules = ", ".join(dict.fromkeys(write.evidence for write in writes))
    return faint(f"  [rule {plain(rules)}]") if rules else ""


def _hint_lines(writes: list[WriteView], indent: str) -> list[str]:
    return [*dict.fromkeys(f"{indent}Hint: {write.hint}" for write in writes if write.hint)]


def _total(writes: list[WriteView]) -> int | None:
    sizes = [write.size for write in writes if write.size is not None]
    return sum(sizes) if len(sizes) == len(writes) else None


def _first_lines(write: WriteView, indent: str) -> list[str]:
    # A sample may end in the middle of a character, so a few bytes that are not UTF-8 are allowed.
    text = write.sample.decode(errors="replace")
    if "\0" in text or text.count("\ufffd") > 1 + len(text) // 10:
        return [indent + faint("(binary data)")]
    return [_quoted(line, indent) for line in write.sample.splitlines()[:_FIRST_LINES]]


def _quoted(line: bytes, indent: str) -> str:
    return f"{indent}{faint('|')} {_shortened(plain(line))}"


def _shortened(text: str) -> str:
    return text if len(text) <= _ARGV_WIDTH else text[:_ARGV_WIDTH] + "..."


def _exempt_rows(run: RunView) -> Iterator[tuple[str, ...]]:
    by_path: dict[bytes, list[tuple[Op, str]]] = defaultdict(list)
    for write in run.writes:
        if write.exempt_reason:
            by_path[write.path].append((write.op, write.exempt_reason))
    for label, paths in by_folder(by_path, _LIST_LINES):
        ops = dict.fromkeys(op for path in paths for op, _ in by_path[path])
        reasons = dict.fromkeys(by_path[path][0][1] for path in paths)
        yield label, ", ".join(ops), "; ".join(reasons)


def _process_rows(processes: Sequence[ProcessView]) -> list[tuple[str, ...]]:
    return [
        (f"[{each.pid}]", _shortened(command_line(each.argv or [each.comm]))) for each in processes
    ]


def _other_rows(run: RunView) -> list[tuple[str, ...]]:
    by_path: dict[bytes, list[str]] = defaultdict(list)
    for other in run.others:
        by_path[other.path].append(f"{plain(other.comm or 'pid')} [{other.pid or 'many'}]")
    return [
        (plain(path), ", ".join(who[:3]) + (f" and {len(who) - 3} more" if len(who) > 3 else ""))
        for path, who in by_path.items()
    ]

"""One run as text (`dump`) and as JSON."""

import os
import signal
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from tracer import limits
from tracer.config.options import Options
from tracer.corpus.scan import acceptance
from tracer.findings import Cause
from tracer.report.explanation import (
    effect_lines,
    effects_document,
    frame_document,
    frame_lines,
    slow_lines,
    slow_lines_document,
    stack_lines,
)
from tracer.report.next_steps import config_lines, explain_lines
from tracer.report.terminal import Document, bad, clipped, doubtful, faint, good, heading, section
from tracer.results import (
    Category,
    Doubt,
    Op,
    Process,
    ProcessInfo,
    Reason,
    Run,
    RunSource,
    Verdict,
    Write,
)
from tracer.text import command_line, counted, plain, span, timestamp

_TREE_LINES, _LIST_LINES, _OUTPUT_LINES, _FIRST_LINES, _ARGV_WIDTH = 40, 8, 10, 3, 240
_COLOURS = {Verdict.FORGERY: bad, Verdict.CLEAN: good, Verdict.INCONCLUSIVE: doubtful}
_SUMMED_OVER_LINES = 24
ADVICE = {
    Reason.TIMEOUT: "The test was ended at its limit. Make it faster, or raise --timeout.",
    Reason.LEAKED: "The test left a process running, which could have written later. Make it wait "
    "for that process. Or list a shared daemon under `spare` in the config, with tmux and "
    "the other defaults, which that list replaces.",
    Reason.FAILED: "The test failed, so it may have stopped short of a write. Fix it. If that "
    "status means success, list it under the tool's `ok_exit` in the config, or give --ok-exit.",
    Reason.NOT_APPLICABLE: "The test exited 2, so it says that it cannot run here. Sweep it where "
    "it can. If 2 means success, list it under the tool's `ok_exit`, or give --ok-exit.",
    Reason.UNRUNNABLE: "The test never started. Fix what the note says, and run it again.",
    Reason.BLIND: "The tracer could not show that it saw the whole run. Run it again, and if this "
    "recurs run `sudo meshtrace doctor`.",
    Reason.EVENTS_LOST: "Some events were dropped, and a write could be among them. Run it again "
    "when the watched folders are less busy, or with fewer --jobs.",
    Reason.UNEXPLAINED: "A durable file changed, and the test cannot be ruled out. Run it again "
    "while nothing else writes that file, with the eBPF backend if you can.",
    Reason.RELAYED: "The test talked to a daemon, which then changed a durable file. Keep the test "
    "from doing that, or list the daemon under `talks_to` in the config.",
    Reason.INTERRUPTED: "A signal ended the run early. Run it again.",
}
_EXEMPTIONS = {
    Category.CONFIG: "by the config",
    Category.SINK: "a dry-run sink",
    Category.SCRATCH: "a scratch file",
    Category.TRANSIENT: "made and removed again",
    Category.EMPTY_WAL: "an empty SQLite log, as readers leave",
    Category.CHECKPOINT: "a SQLite checkpoint in the copy of a live database",
    Category.RESTORED: "the same as before the run",
    Category.OUTPUT: "its output, which the caller sent here",
    Category.ATTRIBUTES: "mode or owner only",
}


def verdict_words(run: Run) -> str:
    return f"{run.verdict} ({run.reason})" if run.reason else run.verdict


def exit_words(code: int | None) -> str:
    if code is None:
        return "no exit status"
    if code < 0:
        return f"ended by signal {-code} ({signal.strsignal(-code)})"
    return f"exit {code}"


def change_words(op: Op, size: int | None) -> str:
    return f"{op} {counted(size, 'byte')}" if op is Op.WRITE and size is not None else op


def chain_words(run: Run, write: Write) -> str:
    names = [plain(os.path.basename(p.script) if p.script else p.comm) for p in run.chain(write)]
    return " > ".join(name for at, name in enumerate(names) if not at or name != names[at - 1])


@dataclass
class _Branch:
    """Sibling processes that ran the same command, shown as one."""

    process: Process
    count: int = 0
    writes: dict[tuple[bytes, Op], list[Write]] = field(default_factory=dict)
    children: dict[object, "_Branch"] = field(default_factory=dict)


def dump_lines(run: Run, options: Options) -> Iterator[str]:
    yield from _header(run)
    durable = [write for write in run.writes if write.rule.durable]
    if durable and run.slow_lines is not None:
        yield heading("  Durable writes")
        yield from stack_lines(run, lambda writes: _group_lines(run, writes, options))
    elif durable:
        yield heading("  Durable writes")
        tree = [line for top in _branches(run, durable) for line in _draw(top, 0, run, options)]
        if len(tree) > _SUMMED_OVER_LINES and len(run.forged()) > _LIST_LINES // 2:
            tree = list(forged_lines(run, options, "    "))
        yield from clipped(tree, _TREE_LINES, "    ")
        for author in list(dict.fromkeys(map(run.author, durable)))[:_LIST_LINES]:
            yield f"  Written by {plain(author)}"
    else:
        yield f"  Ran {_shortened(command_line(run.argv))}; no durable write is tied to its tree"
    sections: dict[str, Sequence[Sequence[str]]] = {
        "In doubt": doubt_rows(run),
        "Exempt writes": list(_exempt_rows(run)),
        "Shared daemons, left alive": _process_rows(run.spared),
        "Other writers, outside this test": _other_rows(run),
    }
    for title, rows in sections.items():
        yield from section(title, rows, _LIST_LINES, "  ")
    yield from _leaked_lines(run)
    yield from slow_lines(run)
    if run.effects:
        yield from effect_lines(run.effects)
    if run.shortfall and run.output.strip():
        yield heading("  The end of its output")
        yield from (_quoted(line, "    ") for line in run.output.splitlines()[-_OUTPUT_LINES:])
    yield from diff_lines(run)
    if run.kept:
        yield f"  What it left in its copy is kept for a while in {plain(run.kept)}"
    if run.reason:
        yield doubtful(f"  {ADVICE[run.reason]}")
    if run.id is not None:
        yield from config_lines(run, options)
    if run.slow_lines is None:
        yield from explain_lines(run)
    yield faint(f"  Repeat: {command_line(run.repeat)}")


def _group_lines(run: Run, writes: list[Write], options: Options) -> list[str]:
    lines = [*forged_lines(replace(run, writes=tuple(writes)), options, "    ")]
    return lines + next((_first_lines(each, "      ") for each in writes if each.sample), [])


def _leaked_lines(run: Run) -> Iterator[str]:
    if run.leaked:
        yield heading("  Left running, and ended")
    for each, row in zip(run.leaked, _process_rows(run.leaked), strict=True):
        yield f"    {'  '.join(row)}" + (f"  ({plain(each.waiting_on)})" if each.waiting_on else "")
        yield from frame_lines(each.stack, "      ")


def diff_lines(run: Run) -> Iterator[str]:
    if run.diff:
        yield heading("  It would have changed")
        for line in run.diff.split(b"\n")[:-1]:
            paint = {b"+": good, b"-": bad}.get(line[:1], str)
            yield "    " + paint("\t".join(map(plain, line.split(b"\t"))))


def _landed_words(run: Run, writes: list[Write]) -> str:
    return " (landed on the real file)" if run.contained and any(w.landed for w in writes) else ""


def forged_lines(run: Run, options: Options, indent: str) -> Iterator[str]:
    """A line for each durable file that the run changed, or for each folder if there are many."""
    forged, sizes = run.forged(), Counter[bytes]()
    for write in run.writes:
        sizes[write.path] += write.size or 0
    for label, paths in by_folder(forged, _LIST_LINES):
        writes = [forged[path] for path in paths]
        size = None if any(w.size is None for w in writes) else sum(sizes[path] for path in paths)
        ops = dict.fromkeys(change_words(write.op, size) for write in writes)
        chains = list(dict.fromkeys(chain_words(run, write) for write in writes))
        who = chains[0] + (f" and {counted(len(chains) - 1, 'other')}" if chains[1:] else "")
        reasons = {acceptance(options, run.tool, path) for path in paths}
        remark = "" if None in reasons else f" (accepted: {plain(min(filter(None, reasons)))})"
        remark += _landed_words(run, writes)
        yield f"{indent}{label}: {', '.join(ops)} by {who}{remark}{_evidence_words(writes)}"
        yield from _hint_lines(writes, indent + "  ")[:1]


def by_folder(paths: Iterable[bytes], most: int) -> list[tuple[str, list[bytes]]]:
    """The paths in at most that many labelled groups, split by folder as finely as fits."""
    waiting, done = [list(paths)], []
    while waiting:
        group = waiting.pop()
        if len(group) <= 1:
            done.append(group)
            continue
        start = len(os.path.commonpath(group).rstrip(b"/")) + 1
        children = defaultdict(list)
        for path in group:
            children[path[start:].partition(b"/")[0]].append(path)
        room, parts = most - len(done) - len(waiting), list(children.values())
        if len(parts) > room:  # The folder's own files then share a line.
            own = [part[0] for part in parts if len(part) == 1]
            parts = [part for part in parts if len(part) > 1] + [own] * bool(own)
        if 1 < len(parts) <= room:
            waiting += sorted(parts, key=len)[::-1]
        else:
            done.append(group)
    return [(_group_label(group), group) for group in sorted(done, key=len) if group]


def _group_label(paths: list[bytes]) -> str:
    common = plain(os.path.commonpath(paths))
    return f"{len(paths):,} files in {common.rstrip('/')}/" if paths[1:] else common


def with_note_on_exemptions(run: Run) -> Run:
    """Add a note if the run is clean only because the mesh rules exempt some names."""
    made = {write.path for write in run.writes if write.op is Op.CREATE}
    by_name = {w.path for w in run.writes if w.rule in (Category.SINK, Category.SCRATCH)}
    lasting = [path for path in by_name if path not in made or os.path.lexists(path)]
    if run.verdict is not Verdict.CLEAN or not lasting:
        return run
    note = (
        f"clean only because the mesh rules exempt {counted(len(lasting), 'changed file')} by "
        "name; outside a mesh folder, use --rules net"
    )
    return replace(run, notes=(*run.notes, note))


def cause_lines(cause: Cause, run: Run | None) -> Iterator[str]:
    """`run` is one caller's, as an example."""
    callers = cause.callers
    yield f"{bad(plain(cause.author))} makes a forger of {counted(len(callers), 'test')}"
    yield from clipped([f"  writes   {plain(path)}" for path in cause.paths], _LIST_LINES)
    yield f"  callers  {', '.join(map(plain, callers))}"
    if run and (write := run.forged().get(cause.findings[0].path)):
        yield f"  example  {chain_words(run, write)}: {change_words(write.op, write.size)}"
        yield from _first_lines(write, " " * 11)


def _header(run: Run) -> Iterator[str]:
    number = "" if run.id is None else f"run {run.id}, "
    yield (
        f"{heading(plain(run.tool))}: {_COLOURS[run.verdict](verdict_words(run))}  "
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


def _branches(run: Run, writes: list[Write]) -> list[_Branch]:
    tops: dict[object, _Branch] = {}
    counted_in: set[tuple[int, int]] = set()
    for write in writes:
        siblings = tops
        for process in run.chain(write):
            branch = siblings.setdefault((process.comm, process.argv), _Branch(process))
            branch.count += (id(branch), id(process)) not in counted_in
            counted_in.add((id(branch), id(process)))
            siblings = branch.children
        branch.writes.setdefault((write.path, write.op), []).append(write)
    return list(tops.values())


def _draw(branch: _Branch, depth: int, run: Run, options: Options) -> Iterator[str]:
    indent, process = "    " + "  " * min(depth, limits.CHAIN // 4), branch.process
    who = f"[{process.pid}]" if branch.count == 1 else f"[{branch.count:,} processes]"
    command = _shortened(command_line(process.argv)) if process.argv else plain(process.comm)
    yield f"{indent}{faint(who)} {command}"
    for (path, op), writes in branch.writes.items():
        reason = acceptance(options, run.tool, path)
        remark = " (declared)" if writes[0].rule is Category.DECLARED else ""
        remark += f" (accepted: {plain(reason)})" if reason else ""
        remark += _landed_words(run, writes) + _evidence_words(writes)
        yield f"{indent}  {bad(change_words(op, _total(writes)))}  {plain(path)}{remark}"
        yield from _first_lines(writes[0], indent + "    ")
        yield from _hint_lines(writes, indent + "    ")
    for child in branch.children.values():
        yield from _draw(child, depth + 1, run, options)


def _evidence_words(writes: list[Write]) -> str:
    rules = ", ".join(dict.fromkeys(write.evidence for write in writes))
    return faint(f"  [rule {plain(rules)}]") if rules else ""


def _hint_lines(writes: list[Write], indent: str) -> list[str]:
    return [*dict.fromkeys(f"{indent}Hint: {plain(write.hint)}" for write in writes if write.hint)]


def _total(writes: list[Write]) -> int | None:
    sizes = [write.size for write in writes if write.size is not None]
    return sum(sizes) if len(sizes) == len(writes) else None


def _first_lines(write: Write, indent: str) -> list[str]:
    # A sample may end in the middle of a character, so a few bytes that are not UTF-8 are allowed.
    text = write.sample.decode(errors="replace")
    if "\0" in text or text.count("\ufffd") > 1 + len(text) // 10:
        return [indent + faint("(binary data)")]
    return [_quoted(line, indent) for line in write.sample.splitlines()[:_FIRST_LINES]]


def _quoted(line: bytes, indent: str) -> str:
    return f"{indent}{faint('|')} {_shortened(plain(line))}"


def _shortened(text: str) -> str:
    return text if len(text) <= _ARGV_WIDTH else text[:_ARGV_WIDTH] + "..."


def doubt_rows(run: Run, most: int = _LIST_LINES) -> list[tuple[str, str]]:
    texts = {doubt.path: plain(doubt.text) for doubt in run.doubts}
    return [(label, texts[paths[0]]) for label, paths in by_folder(texts, most)]


def _exempt_rows(run: Run) -> Iterator[tuple[str, ...]]:
    by_path: dict[bytes, list[Write]] = defaultdict(list)
    for write in run.writes:
        if not write.rule.durable:
            by_path[write.path].append(write)
    for label, paths in by_folder(by_path, _LIST_LINES):
        ops = dict.fromkeys(write.op for path in paths for write in by_path[path])
        reasons = dict.fromkeys(_EXEMPTIONS[by_path[path][0].rule] for path in paths)
        yield label, ", ".join(ops), "; ".join(reasons)


def _process_rows(processes: Sequence[ProcessInfo]) -> list[tuple[str, ...]]:
    return [
        (f"[{each.pid}]", _shortened(command_line(each.argv or [each.comm]))) for each in processes
    ]


def _other_rows(run: Run) -> list[tuple[str, ...]]:
    by_path: dict[bytes, list[str]] = defaultdict(list)
    for other in run.others:
        by_path[other.path].append(f"{plain(other.comm or 'pid')} [{other.pid or 'many'}]")
    return [
        (plain(path), ", ".join(who[:3]) + (f" and {len(who) - 3} more" if len(who) > 3 else ""))
        for path, who in by_path.items()
    ]


def run_document(run: Run, options: Options) -> Document:
    return {
        "id": run.id,
        "tool": run.tool,
        "argv": run.argv,
        "sha256": run.digest,
        "host": run.host,
        "started": timestamp(run.started),
        "seconds": run.seconds,
        "limit": run.limit,
        "verdict": run.verdict,
        "reason": run.reason,
        "shortfall": run.shortfall,
        "advice": run.reason and ADVICE[run.reason],
        "notes": run.notes,
        "exit_code": run.exit_code,
        "backend": run.backend,
        "source": run.source,
        "caller": run.caller and _process_document(run.caller),
        "is_copy": run.is_copy,
        "contained": run.contained,
        "kept": run.kept,
        "diff": run.diff,
        "control": run.control,
        "control_dir": run.control_dir,
        "events_lost": sum(run.lost.values()),
        "events_lost_by_stage": run.lost,
        "writes": [_write_document(run, write, options) for write in run.writes],
        "unexplained": [doubt.path for doubt in run.doubts],
        "doubts": [_doubt_document(doubt) for doubt in run.doubts],
        "others": [
            {"path": o.path, "op": o.op, "pid": o.pid or None, "comm": o.comm} for o in run.others
        ],
        "others_unlisted": run.others_unlisted,
        "leaked": [_leaked_document(process) for process in run.leaked],
        "spared": [_process_document(process) for process in run.spared],
        "output": run.output,
        "repeat": run.repeat,
        "explain": run.explain_command or None,
        "slow_lines": slow_lines_document(run),
        "effects": run.effects and effects_document(run.effects),
    }


def _write_document(run: Run, write: Write, options: Options) -> Document:
    return {
        "path": write.path,
        "op": write.op,
        "class": "durable" if write.rule.durable else "exempt",
        "rule": write.rule,
        "evidence": write.evidence,
        "landed": write.landed,
        "hint": write.hint and plain(write.hint),
        "exempt_reason": _EXEMPTIONS.get(write.rule),
        "accepted": acceptance(options, run.tool, write.path),
        "bytes": write.size,
        "ranges": write.ranges,
        "ranges_clipped": write.ranges_clipped,
        "first_lines": write.sample,
        "script": run.author(write),
        "chain": [_process_document(process) for process in run.chain(write)],
        "stack": [frame_document(frame) for frame in write.stack] or None,
        "fix": write.fix and frame_document(write.fix),
    }


def _leaked_document(process: ProcessInfo) -> Document:
    stack = [frame_document(frame) for frame in process.stack] or None
    return {**_process_document(process), "waiting_on": process.waiting_on, "stack": stack}


def _doubt_document(doubt: Doubt) -> Document:
    daemon = doubt.daemon and _process_document(doubt.daemon)
    return {"path": doubt.path, "rule": doubt.rule, "text": plain(doubt.text), "daemon": daemon}


def _process_document(process: Process | ProcessInfo) -> Document:
    return {"pid": process.pid, "comm": process.comm, "argv": process.argv}


def cause_document(cause: Cause) -> Document:
    return {"script": cause.author, "paths": cause.paths, "callers": cause.callers}

"""What a pass writes for the owner's other tools: rows, summary, JSON, tape, cursor and posts."""

import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from scheduler.state import Ledger
from scheduler.steps import Start
from tracer.config.options import Options
from tracer.corpus.scan import Corpus
from tracer.dropin import dotfiles
from tracer.findings import Cause, by_cause
from tracer.outlets.notify import Outbox, call_hook
from tracer.report.overview import Overview
from tracer.report.sweeps import quarantine_lines, truncation_words, window_words
from tracer.report.terminal import say, show_either
from tracer.results import Reason, Run
from tracer.store.entries import Channel, Finding
from tracer.store.writer import Writer
from tracer.sweep.launch import ExecContext
from tracer.sweep.state import Listener, Progress, SweepResult
from tracer.system.stop import Stop
from tracer.text import plain, timestamp

log = logging.getLogger(__name__)

_CHAT = b"mesh-chat"
_NAMES_PER_ITEM = 6
_MOST_ITEMS = 200  # so that a post fits in one argument
_TAKEN_OVER = "old cursor taken over"


class OldRow(NamedTuple):
    verdict: str
    tool: bytes
    log: bytes
    writer: bytes

    def line(self) -> str:
        return f"  {self.verdict} {plain(self.tool)} {plain(self.log)} {plain(self.writer)}"


def forgery_rows(run: Run) -> Iterator[OldRow]:
    for path, write in run.forged().items():
        yield OldRow("forgery", run.tool, path, b"self:" + run.processes[write.process].comm)


def _rows_of(run: Run) -> Iterator[OldRow]:
    yield from forgery_rows(run)
    for path in {write.path for write in run.writes} - run.forged().keys():
        yield OldRow("exempt", run.tool, path, b"-")
    if run.reason:
        yield OldRow("inconclusive", run.tool, b"-", run.reason.encode())


class OldSummary:
    """A closed pass in the old sweep's terms."""

    def __init__(self, sweep: SweepResult) -> None:
        state, self._sweep, self._now = sweep.state, sweep, sweep.now.wall
        self._rows = sorted(row for run in sweep.runs() for row in _rows_of(run))
        self._forged = sum(row.verdict == "forgery" for row in self._rows)
        self._exempt = sum(row.verdict == "exempt" for row in self._rows)
        self._tools = len(sweep.corpus.scripts)
        records = (state.records.get(name) for name in sweep.corpus.scripts)
        # Of the lap that the pass began in, which it may have closed.
        self._in_lap = sum(record.lap >= sweep.first_lap for record in records if record)
        self._wrap = _wrap_words(state.ledger, self._now)
        self._window = window_words(state.swept, self._tools, state.opened_at_name, state.wrapped)
        self._duration = f"{sweep.now.elapsed:.0f}s"
        self._union = f"union={self._in_lap}/{self._tools} {self._wrap}"

    def lines(self) -> Iterator[str]:
        yield from (row.line() for row in self._rows)
        yield (
            f"test-forgery: {self._forged} forged, 0 unattributable (cron noise), "
            f"0 single-pass discarded, {self._exempt} exempt dry-run sinks — {self._window} "
            f"in {self._duration} {self._union}{truncation_words(self._sweep)}"
        )

    def tape_line(self) -> str:
        sweep = self._sweep
        return (
            f"{timestamp(self._now)} sweep forged={self._forged} unattributable=0 noise=0 "
            f"exempt={self._exempt} attrib={sweep.backend} {self._window} dur={self._duration} "
            f"truncated={int(bool(sweep.truncated_by))} {self._union}"
        )

    def document(self) -> dict[str, object]:
        state = self._sweep.state
        return {
            "ts": timestamp(self._now),
            "forgery": self._forged,
            "unattributable": 0,
            "misattributed": 0,
            "noise_discarded": 0,
            "exempt": self._exempt,
            "swept": state.swept,
            "tools": self._tools,
            "from": state.opened_at_name or b"head",
            "wrapped": int(state.wrapped),
            "truncated": int(bool(self._sweep.truncated_by)),
            "union_swept": self._in_lap,
            "union_wrap": self._wrap,
            "backend": self._sweep.backend,
            "rows": [row._asdict() for row in self._rows],
        }


def coverage_lines(view: Overview) -> Iterator[str]:
    yield from (f"{plain(row.name)} {'swept' if row.in_lap else 'na'}" for row in view.tools)
    yield f"union={view.in_lap}/{len(view.tools)} {_wrap_words(view.ledger, view.now)}"


def _wrap_words(ledger: Ledger, now: float) -> str:
    if (closed := ledger.lap_closed) is not None:
        return f"wrap={max(0, int(now - closed))}s-ago({timestamp(closed)})"
    if (opened := ledger.lap_opened) is not None:
        return f"wrap=never(open {max(0, int(now - opened))}s, since {timestamp(opened)})"
    return "wrap=never(no lap recorded yet)"


@dataclass
class OldOutput(Listener):
    """Prints the progress lines and the summary, and appends to the tape."""

    _options: Options

    def starting(self, sweep: Progress, start: Start) -> None:
        now, place = sweep.now, f"{sweep.state.started.bit_count()}/{len(sweep.state.agenda.queue)}"
        say(
            f"{timestamp(now.wall)} progress {place} {plain(start.name)} elapsed={now.elapsed:.0f}s"
        )

    def finished(self, sweep: Progress, run: Run) -> None:
        now, tool = timestamp(sweep.now.wall), plain(run.tool)
        for row in forgery_rows(run):
            line = f"{now} FORGERY {tool} -> {plain(row.log)} writer={plain(row.writer)}"
            dotfiles.append_to_tape(self._options, line)
        if run.timed_out:
            bounds = f"timeout {run.limit:g}s, kill-after {self._options.kill_after:g}s"
            say(f"{now} bounded {tool} rc=124 ({bounds})")

    def closed(self, sweep: SweepResult) -> None:
        summary = OldSummary(sweep)
        dotfiles.append_to_tape(self._options, summary.tape_line())
        for line in quarantine_lines(sweep.quarantined):
            say(line)
        show_either(self._options.json, summary.document(), summary.lines())


class CursorFile(Listener):
    """Keeps the old cursor file current, so that the owner can go back to the old sweep."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._walking: set[bytes] = set()

    def take_over(self, store: Writer, corpus: Corpus) -> None:
        if store.has_fact(_TAKEN_OVER) or self._options.budget <= 0:
            return
        names = dotfiles.read_lines(self._options, dotfiles.CURSOR)
        # The last line may be torn, so a name that exists is preferred to it.
        known = [name for name in names if name in corpus.scripts] or names
        with store.transaction():
            if known:
                store.save_ledger(replace(store.snapshot().ledger, cursor=known[-1][:255]))
            store.save_fact(_TAKEN_OVER, True)

    def starting(self, sweep: Progress, start: Start) -> None:
        if start.lane == "rotation" or start.name == sweep.state.ledger.cursor:
            self._walking.add(start.name)

    def finished(self, sweep: Progress, run: Run) -> None:
        if run.tool in self._walking and run.shortfall is not Reason.INTERRUPTED:
            dotfiles.save_cursor(self._options, run.tool)


class Board(Listener):
    """Posts to the owner's board through mesh-chat, never with log content or argv."""

    def __init__(
        self, options: Options, stop: Stop, context: ExecContext, caps: dict[Channel, int]
    ) -> None:
        self._options, self._stop, self._caps = options, stop, dict(caps)
        self._tape = plain(dotfiles.path_of(options, dotfiles.TAPE))
        who = b"mesh-test-forgery@" + os.fsencode(os.uname().nodename)
        self._context = replace(context, environment=context.environment | {b"MESH_WHO": who})
        beside = os.path.join(options.tools, _CHAT)
        self._chat = context.find(beside) or context.find(_CHAT)

    def opened(self, sweep: Progress, store: Writer) -> None:
        # What earlier passes left goes first, but an edited tool waits to be checked again.
        self._outbox = Outbox(store, self._options)
        if not self._chat:
            log.warning("mesh-chat is not in the tool folder or on PATH, so nothing is posted")
        digests = {name: script.digest for name, script in sweep.corpus.scripts.items()}
        if not sweep.state.agenda.named:
            self._post(lambda finding: digests.get(finding.tool) == finding.digest)

    def closed(self, sweep: SweepResult) -> None:
        self._post(lambda _finding: True)

    def _post(self, is_ready: Callable[[Finding], bool]) -> None:
        def waiting(channel: Channel) -> list[Cause]:
            return by_cause(filter(is_ready, _unposted(self._outbox, channel)))

        causes = waiting(Channel.FYI)
        batch = causes[: min(self._caps[Channel.FYI], _MOST_ITEMS)]
        if batch and self._send(Channel.FYI, batch, self._fyi(batch, len(causes))):
            self._caps[Channel.FYI] = 0
        # A task for each script to fix, so that each can be closed on its own.
        tasks: dict[str, list[Cause]] = {}
        for cause in waiting(Channel.TASK):
            tasks.setdefault(_responsible(cause), []).append(cause)
        for name, batch in list(tasks.items())[: self._caps[Channel.TASK]]:
            if not self._send(Channel.TASK, batch, _task(name, batch)):
                break
            self._caps[Channel.TASK] -= 1

    def _send(self, channel: Channel, batch: Sequence[Cause], text: str) -> bool:
        if not self._chat:
            return False
        argv = [self._chat, text.encode()]
        if problem := call_hook(self._options, self._stop, self._context, argv):
            log.warning("mesh-chat failed: %s; the post will be tried again", problem)
        else:
            self._outbox.mark_sent(channel, (each for cause in batch for each in cause.findings))
        return not problem

    def _fyi(self, batch: Sequence[Cause], waiting: int) -> str:
        items = "; ".join(map(_item, batch))
        more = f"; +{waiting - len(batch)} more" if waiting > len(batch) else ""
        return f"[fyi] test-forgery: {waiting} fresh candidate(s): {items}{more}; see {self._tape}"


def _unposted(outbox: Outbox, channel: Channel) -> list[Finding]:
    """The open findings to post, except new callers of a writer that is posted already."""
    found = outbox.store.findings()
    posted = {(f.author, f.path) for f in found if f.is_open and channel not in f.unsent}
    return [f for f in outbox.unsent(channel) if f.is_open and (f.author, f.path) not in posted]


def _task(name: str, causes: Sequence[Cause]) -> str:
    slug = re.sub(r"[^\w.-]", "_", name)  # The board's parser ends it at a colon or a space.
    return (
        f"[task] test-forgery/{slug}: a dry run changes durable files, as `meshtrace dump` shows: "
        f"{' '.join(map(_item, causes[:_MOST_ITEMS]))} owner: {slug}/genome"
    )


def _responsible(cause: Cause) -> str:
    callers = cause.callers
    return plain(callers[0] if len(callers) == 1 else os.path.basename(cause.author))


def _item(cause: Cause) -> str:
    files = _listed([os.path.basename(path) for path in cause.paths])
    callers = f" (through {_listed(cause.callers)})" if len(cause.callers) > 1 else ""
    return f"{_responsible(cause)}[{files}]{callers}"


def _listed(names: list[bytes]) -> str:
    more = [f"+{len(names) - _NAMES_PER_ITEM}"] if len(names) > _NAMES_PER_ITEM else []
    return ",".join([*map(plain, names[:_NAMES_PER_ITEM]), *more])

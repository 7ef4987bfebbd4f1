"""What a pass writes for the owner's other tools: rows, summary, JSON, tape, cursor and posts."""

import logging
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from msgspec import structs

from scheduler.state import Ledger
from scheduler.steps import Start
from tracer.config.options import Options
from tracer.corpus.scan import Corpus
from tracer.dropin import dotfiles
from tracer.findings import Cause, by_cause
from tracer.outlets.notify import Outbox, call_hook
from tracer.report.terminal import say, show_either
from tracer.report.text.sweeps import quarantine_lines, truncation_words, window_words
from tracer.results import Reason, Run
from tracer.store.entries import Channel, Finding
from tracer.store.writer import Writer
from tracer.sweep.launch import ExecContext
from tracer.sweep.state import Listener, Progress, SweepResult
from tracer.system.stop import Stop
from tracer.text import plain, timestamp
from tracer.views.overview import Overview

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
            f"in {self._duration} {self._union}{truncation_words(self._sweep.truncated_by)}"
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
    swept = view.lap.tools_with_result
    yield f"union={swept}/{len(view.tools)} {_wrap_words(view.ledger, view.now)}"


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
    writes_watched_files = True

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

    writes_watched_files = True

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
                store.save_ledger(structs.replace(store.snapshot().ledger, cursor=known[-1][:255]))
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
        self._options, self._stop = options, stop
        self._caps = {channel: min(cap, _MOST_ITEMS) for channel, cap in caps.items()}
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
        """Make the pass's one post of each kind, unless it has been made."""

        def waiting(channel: Channel) -> list[Finding]:
            return [
                each for each in self._outbox.unsent(channel) if each.is_open and is_ready(each)
            ]

        # New callers of a writer that is known already are no news.
        stored = self._outbox.store.findings()
        known = {(f.author, f.path) for f in stored if f.is_open and Channel.FYI not in f.unsent}
        causes = by_cause(f for f in waiting(Channel.FYI) if (f.author, f.path) not in known)
        if batch := causes[: self._caps[Channel.FYI]]:
            findings = [finding for cause in batch for finding in cause.findings]
            self._send(Channel.FYI, findings, self._fyi(batch, len(causes)))
        # The task names the tests, since writing may be the very job of a helper that they call.
        findings = waiting(Channel.TASK)
        tools = list(dict.fromkeys(each.tool for each in findings))[: self._caps[Channel.TASK]]
        if findings := [each for each in findings if each.tool in tools]:
            self._send(Channel.TASK, findings, _task(tools, findings))

    def _send(self, channel: Channel, findings: Sequence[Finding], text: str) -> None:
        if not self._chat:
            return
        argv = [self._chat, text.encode()]
        if problem := call_hook(self._options, self._stop, self._context, argv):
            log.warning("mesh-chat failed: %s; the post will be tried again", problem)
        else:
            self._outbox.mark_sent(channel, findings)
            self._caps[channel] = 0

    def _fyi(self, batch: Sequence[Cause], waiting: int) -> str:
        items = "; ".join(map(_item, batch))
        more = f"; +{waiting - len(batch)} more" if waiting > len(batch) else ""
        return f"[fyi] test-forgery: {waiting} fresh candidate(s): {items}{more}; see {self._tape}"


def _task(tools: Sequence[bytes], findings: Sequence[Finding]) -> str:
    # The board's parser ends the task's name at a colon or a space.
    stamp = re.sub("[-:]", "", timestamp(time.time()))
    items = (_with_files(tool, [f for f in findings if f.tool == tool]) for tool in tools)
    return (
        f"[task] test-forgery/batch-{len(tools)}-tools-{stamp}: dry runs change durable files "
        f"(`sudo meshtrace explain TOOL` says what to fix): {' '.join(items)} owner: genome"
    )


def _item(cause: Cause) -> str:
    callers = cause.callers
    if len(callers) == 1:
        return _with_files(callers[0], cause.findings)
    writer = os.path.basename(cause.author)
    return f"{_with_files(writer, cause.findings)} (through {_listed(callers)})"


def _with_files(script: bytes, findings: Sequence[Finding]) -> str:
    ranked = sorted(findings, key=lambda finding: (finding.rule.rank, finding.path))
    names = dict.fromkeys(os.path.basename(finding.path) for finding in ranked)
    return f"{_word(script)}[{_listed(list(names))}]"


def _listed(names: list[bytes]) -> str:
    more = [f"+{len(names) - _NAMES_PER_ITEM}"] if len(names) > _NAMES_PER_ITEM else []
    return ",".join([*map(_word, names[:_NAMES_PER_ITEM]), *more])


def _word(name: bytes) -> str:
    """A name that cannot pass for another item of a post, or for its `owner:`."""
    return re.sub(r"[ ,:;@\[\]]", lambda found: f"\\x{ord(found[0]):02x}", plain(name))

"""Posts to the owner's board through mesh-chat. They never hold log content or argv."""

import logging
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from tracer.dropin import dotfiles
from tracer.dropin.settings import Settings
from tracer.findings.causes import Cause, by_cause
from tracer.outlets.hook import call_hook
from tracer.outlets.outbox import mark_told, untold
from tracer.store.entries import Channel, Finding
from tracer.sweep.state import Listener, Sweep
from tracer.text import plain
from tracer.tracing.jobs import ExecContext

log = logging.getLogger(__name__)

_CHAT = b"mesh-chat"
_NAMES_PER_ITEM = 6
_MOST_ITEMS = 200  # so that a post fits in one argument


class Board(Listener):
    def __init__(self, settings: Settings, context: ExecContext) -> None:
        self._caps = {Channel.FYI: settings.cap, Channel.TASK: settings.task_cap}
        self._tape = plain(dotfiles.path_of(settings.options, dotfiles.TAPE))
        environment = context.environment | {b"MESH_WHO": b"mesh-test-forgery"}
        self._context = replace(context, environment=environment)
        beside = os.path.join(settings.options.tools, _CHAT)
        self._chat = context.find(beside) or context.find(_CHAT)

    def opened(self, sweep: Sweep) -> None:
        """What earlier passes left goes first, but an edited tool waits to be checked again."""
        if not self._chat:
            log.warning("mesh-chat is not in the tool folder or on PATH, so nothing is posted")
        digests = {name: script.digest for name, script in sweep.corpus.scripts.items()}
        if not sweep.state.agenda.named:
            self._post(sweep, lambda finding: digests.get(finding.tool) == finding.digest)

    def closed(self, sweep: Sweep) -> None:
        self._post(sweep, lambda _finding: True)

    def _post(self, sweep: Sweep, is_ripe: Callable[[Finding], bool]) -> None:
        for channel, cap in list(self._caps.items()):
            causes = by_cause(filter(is_ripe, _news(sweep, channel)))
            batch = causes[: min(cap, _MOST_ITEMS)]
            if not batch or not self._chat:
                continue
            text = self._fyi(batch, len(causes)) if channel is Channel.FYI else _task(batch)
            if problem := call_hook(sweep, self._context, [self._chat, text.encode()]):
                log.warning("mesh-chat failed: %s; the post will be tried again", problem)
            else:
                mark_told(sweep, channel, (each for cause in batch for each in cause.findings))
                del self._caps[channel]

    def _fyi(self, batch: Sequence[Cause], waiting: int) -> str:
        items = "; ".join(_item(cause) + _callers(cause) for cause in batch)
        more = f"; +{waiting - len(batch)} more" if waiting > len(batch) else ""
        return f"[fyi] test-forgery: {waiting} fresh candidate(s): {items}{more}; see {self._tape}"


def _news(sweep: Sweep, channel: Channel) -> list[Finding]:
    """One more caller of a writer that is on the board already is not news."""
    found = sweep.store.findings()
    posted = {(f.author, f.path) for f in found if f.is_open and channel not in f.untold}
    return [f for f in untold(sweep, channel) if f.is_open and (f.author, f.path) not in posted]


def _task(batch: Sequence[Cause]) -> str:
    name = f"batch-{len(batch)}-tools-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}"
    return (
        f"[task] test-forgery/{name} these dry runs change durable files, as `meshtrace dump` "
        f"shows: {' '.join(map(_item, batch))} owner: {_culprit(batch[0])}/genome"
    )


def _culprit(cause: Cause) -> str:
    callers = cause.callers
    return plain(callers[0] if len(callers) == 1 else os.path.basename(cause.author))


def _item(cause: Cause) -> str:
    return f"{_culprit(cause)}[{_listed([os.path.basename(path) for path in cause.paths])}]"


def _callers(cause: Cause) -> str:
    return f" (through {_listed(cause.callers)})" if len(cause.callers) > 1 else ""


def _listed(names: list[bytes]) -> str:
    more = [f"+{len(names) - _NAMES_PER_ITEM}"] if len(names) > _NAMES_PER_ITEM else []
    return ",".join([*map(plain, names[:_NAMES_PER_ITEM]), *more])

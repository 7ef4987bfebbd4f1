"""How runs open, close and reopen findings, and which of those steps are news."""

from collections.abc import Callable, Container, Iterable, Iterator

from msgspec.structs import replace

from scheduler.history import DAY
from tracer.results import Run, Write
from tracer.store.entries import Channel, Finding, FindingState

_QUIET_AFTER_REOPENING = 7 * DAY
FORGOTTEN_AFTER = 30 * DAY


def after_run(
    known: Iterable[Finding],
    run: Run,
    is_watched: Callable[[bytes], bool],
    digest_now: Callable[[bytes], str | None],
) -> list[Finding]:
    """The tool's findings that this stored run changes or adds."""
    by_path, forged = {finding.path: finding for finding in known}, run.forged()
    changed = [_seen(by_path.get(path), run, write) for path, write in forged.items()]
    # A run that fell short may never have reached the write.
    if run.shortfall is None:
        for path, finding in by_path.items():
            if finding.is_open and path not in forged and is_watched(path):
                edited = finding.digest != run.digest or any(
                    digest_now(script) != digest for script, digest in finding.scripts.items()
                )
                life = FindingState.FIXED if edited else FindingState.NOT_REPRODUCED
                changed.append(replace(finding, life=life, closed_at=run.started))
    return changed


def gone_with_their_tools(
    known: Iterable[Finding], present: Container[bytes], now: float
) -> Iterator[Finding]:
    for finding in known:
        if finding.is_open and finding.tool not in present:
            yield replace(finding, life=FindingState.GONE, closed_at=now)


def _seen(before: Finding | None, run: Run, write: Write) -> Finding:
    assert run.id is not None
    chain = run.chain(write)
    finding = Finding(
        tool=run.tool,
        path=write.path,
        life=FindingState.OPEN,
        rule=write.rule,
        op=write.op,
        comm=chain[-1].comm,
        author=run.author(write),
        digest=run.digest,
        scripts={step.script: run.scripts[step.script] for step in chain if step.script},
        run=run.id,
        first_seen=run.started,
        last_seen=run.started,
        untold=frozenset(Channel),
    )
    if before is None:
        return finding
    is_news = _is_reopening_news(before, run.started)
    return replace(
        finding,
        life=before.life if before.is_open else FindingState.REOPENED,
        first_seen=before.first_seen,
        reannounced_at=run.started if is_news else before.reannounced_at,
        untold=finding.untold if is_news else before.untold,
    )


def _is_reopening_news(before: Finding, now: float) -> bool:
    """A write that only comes and goes was never mended, so its return is no news."""
    if before.closed_at is None:
        return False
    if before.life is FindingState.NOT_REPRODUCED:
        return now - before.closed_at > FORGOTTEN_AFTER
    last = before.reannounced_at
    return last is None or abs(now - last) > _QUIET_AFTER_REOPENING

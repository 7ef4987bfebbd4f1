"""Findings, each a tool and a path: how runs open and close them, and grouping by cause."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from msgspec.structs import replace

from scheduler.state import DAY
from tracer.config.options import Options
from tracer.corpus.source import Hashes, script_hashes, tool_hashes
from tracer.results import Category, Fingerprint, Op, Run, RunSource, Verdict, Write
from tracer.store.entries import Channel, Finding, FindingState, NotReproduced, RunKind, Sighting
from tracer.store.writer import Writer
from tracer.system.paths import is_within

_QUIET_AFTER_REOPENING = 7 * DAY
FORGOTTEN_AFTER = 30 * DAY
# The parts of a name that can differ from run to run: UUIDs, hashes, numbers, months and weekdays.
_VARYING = re.compile(
    rb"[0-9a-f]{8}(?:-?[0-9a-f]{4})+|\d+|(?<![A-Za-z])"
    rb"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec|Mon|Tue|Wed|Thu|Fri|Sat|Sun)(?![a-z])"
)


HashReader = Callable[[bytes], Hashes | None]


def after_run(
    known: Iterable[Finding],
    run: Run,
    is_watched: Callable[[bytes], bool],
    hashes_now: HashReader,
    tool: Hashes | None = None,
) -> list[Finding]:
    """All of a tool's findings, as this stored run leaves them.

    `hashes_now` reads a script as it is now, and `tool` is what it would give for the whole tool.
    """
    by_path, forged = {finding.path: finding for finding in known}, run.forged()
    created = {write.path for write in run.writes if write.op is Op.CREATE}
    landed = {write.path for write in run.writes if write.landed and write.rule.durable}
    exempt = {write.path: write.rule for write in run.writes if not write.rule.durable}
    present = filter(None, [tool, *map(hashes_now, run.scripts)] if forged else [tool])
    code = {hashes.digest: hashes.code for hashes in present}
    _follow_new_names(by_path, run, created)
    for path, write in forged.items():
        before = by_path.get(path)
        is_the_tools = before and before.is_open and before.copy is None
        if not (run.is_copy and is_the_tools):
            by_path[path] = _seen(before, run, write, path in created, path in landed, code)
    # An incomplete run may never have reached the write.
    if run.shortfall is None:
        for path, finding in by_path.items():
            if finding.is_open and path not in forged and is_watched(path):
                by_path[path] = _not_seen(finding, run, hashes_now, code, exempt.get(path))
    return list(by_path.values())


def _not_seen(
    finding: Finding,
    run: Run,
    hashes_now: HashReader,
    code: dict[str, str],
    exempt: Category | None,
) -> Finding:
    """A finding stays open until each kind of run that made the write has stopped, or is edited.

    `exempt` is set if the run did change the file, and says why that did not count.
    """
    kind = RunKind.of(run)

    def is_edited(seen: Sighting) -> bool:
        """Whether code has changed. Where the old code's hash is unknown, any edit counts."""
        pairs = [(digest, hashes_now(script)) for script, digest in seen.scripts.items()]
        if seen.kind.copy in (kind.copy, run.argv[0]):
            digest = run.digest or ""
            pairs.append((seen.digest or "", Hashes(digest, code.get(digest, digest))))
        return any(
            now is None or (now.digest != then and now.code != seen.code.get(then))
            for then, now in pairs
        )

    if run.is_copy and finding.copy != kind.copy:
        return finding
    unedited = [seen for seen in finding.sightings if not is_edited(seen)]
    if left := tuple(seen for seen in unedited if seen.kind != kind):
        return replace(finding, sightings=left)
    if not unedited and exempt is not Category.CONFIG:
        return replace(finding, state=FindingState.FIXED, closed_at=run.started)
    if exempt:
        why = NotReproduced.EXEMPT
    elif finding.created and finding.landed and os.path.lexists(finding.path):
        why = NotReproduced.FILE_EXISTS
    else:
        why = NotReproduced.SAME_CODE
    return replace(
        finding, state=FindingState.NOT_REPRODUCED, not_reproduced=why, closed_at=run.started
    )


def record_run(
    store: Writer, run: Run, fingerprints: Sequence[Fingerprint], options: Options
) -> Run:
    """Store a run and what it does to its tool's findings. Returns the run with its id."""

    def is_watched(path: bytes) -> bool:
        return any(is_within(path, watched) for watched in options.watch)

    run, known = store.add_run(run, fingerprints), store.findings(run.tool)
    tool = None
    if run.verdict is Verdict.FORGERY or any(finding.is_open for finding in known):
        path = run.argv[0] if run.is_copy else os.path.join(options.tools, run.tool)
        tool = tool_hashes(path, options.login_environment())
    findings = after_run(known, run, is_watched, cache(script_hashes), tool)
    if findings != known:
        store.replace_findings(run.tool, findings)
    store.prune_runs_of(run.tool)
    return run


def _follow_new_names(by_path: dict[bytes, Finding], run: Run, created: Container[bytes]) -> None:
    """Move a finding to its file's new name, if the test makes up a name on every run."""

    def patterns(path: bytes, may_be_random: bool) -> Iterator[object]:
        yield _VARYING.sub(b"0", path)
        if may_be_random:  # as from mktemp, which keeps nothing but the folder and the length
            folder, name = os.path.split(path)
            yield _VARYING.sub(b"0", folder), len(name)

    forged = run.forged()
    candidates: defaultdict[object, list[bytes]] = defaultdict(list)
    for old in sorted(by_path.values(), key=lambda finding: (finding.is_open, finding.last_seen)):
        if old.path not in forged:
            is_unedited = old.digest == run.digest and old.scripts.items() <= run.scripts.items()
            for pattern in patterns(old.path, old.created and is_unedited):
                candidates[pattern].append(old.path)
    for path in sorted(forged.keys() - by_path.keys()):
        for pattern in patterns(path, path in created):
            while candidates[pattern] and path not in by_path:
                if moved := by_path.pop(candidates[pattern].pop(), None):
                    by_path[path] = moved


def close_for_removed_tools(
    known: Iterable[Finding], present: Container[bytes], now: float, observable: Container[bytes]
) -> Iterator[Finding]:
    """`observable` tools may be left out of passes, and still be run by other programs."""
    for finding in known:
        is_observed = finding.tool in observable and any(
            seen.kind.source is RunSource.OBSERVED for seen in finding.sightings
        )
        if finding.is_open and finding.tool not in present and not is_observed:
            yield replace(finding, state=FindingState.GONE, closed_at=now)


def _seen(
    before: Finding | None,
    run: Run,
    write: Write,
    is_created: bool,
    has_landed: bool,
    code: dict[str, str],
) -> Finding:
    assert run.id is not None
    chain = run.chain(write)
    scripts = {step.script: run.scripts[step.script] for step in chain if step.script}
    kind, earlier = RunKind.of(run), before.sightings if before and before.is_open else ()
    others = [seen for seen in earlier if seen.kind != kind and seen.kind.copy is None]
    code = {each: code[each] for each in (run.digest or "", *scripts.values()) if each in code}
    finding = Finding(
        tool=run.tool,
        path=write.path,
        state=FindingState.OPEN,
        rule=write.rule,
        op=write.op,
        created=is_created,
        landed=has_landed or bool(before and before.is_open and before.landed),
        comm=chain[-1].comm,
        author=run.author(write),
        digest=run.digest,
        scripts=scripts,
        run=run.id,
        first_seen=run.started,
        last_seen=run.started,
        unsent=frozenset(Channel),
        sightings=(*others, Sighting(kind, run.digest, scripts, code)),
    )
    if before is None:
        return finding
    announce = _announces_reopening(before, run.started)
    return replace(
        finding,
        state=before.state if before.is_open else FindingState.REOPENED,
        first_seen=before.first_seen,
        reopened_at=before.reopened_at if before.is_open else run.started,
        reannounced_at=run.started if announce else before.reannounced_at,
        unsent=finding.unsent if announce else before.unsent,
    )


def _announces_reopening(before: Finding, now: float) -> bool:
    """Whether to announce a reopened finding. Intermittent ones stay quiet for 30 days."""
    if before.closed_at is None:
        return False
    if before.state is FindingState.NOT_REPRODUCED:
        return now - before.closed_at > FORGOTTEN_AFTER
    last = before.reannounced_at
    return last is None or abs(now - last) > _QUIET_AFTER_REOPENING


class FindingChanges(NamedTuple):
    """The findings that opened or reopened, and those that closed. One can be in both lists."""

    opened: list[Finding]
    closed: list[Finding]


def finding_changes(findings: Sequence[Finding], counts: Callable[[float], bool]) -> FindingChanges:
    """Those that did so at a time that `counts`."""
    return FindingChanges(
        [finding for finding in findings if counts(finding.opened_at)],
        [f for f in findings if f.closed_at is not None and counts(f.closed_at)],
    )


class Cause(NamedTuple):
    """The findings that one script wrote, such as a helper that many tests call."""

    author: bytes
    findings: list[Finding]

    @property
    def callers(self) -> list[bytes]:
        return sorted({finding.tool for finding in self.findings})

    @property
    def paths(self) -> list[bytes]:
        ranked = sorted(self.findings, key=lambda finding: (finding.rule.rank, finding.path))
        return list(dict.fromkeys(finding.path for finding in ranked))


def by_cause(findings: Iterable[Finding]) -> list[Cause]:
    """Group findings by the script that wrote, in order of first appearance."""
    groups: dict[bytes, list[Finding]] = {}
    for finding in findings:
        groups.setdefault(finding.author, []).append(finding)
    return [Cause(author, group) for author, group in groups.items()]

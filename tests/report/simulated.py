"""Overviews of made-up boxes. Their history comes from the real scheduler, and needs no root."""

import random
from dataclasses import replace

import msgspec

from scheduler.opening import open_pass
from scheduler.passes import PassEnding, PassSample
from scheduler.state import DAY, Moment, PassSettings, ToolRecord
from scheduler.steps import Claimed, Finished, Start, apply, next_step
from tests.support.samples import sample_entry
from tracer.config.options import ToolOptions, resolve
from tracer.config.parsing import Accepted
from tracer.corpus.scan import Corpus, Omission, Script
from tracer.ledger.liveness import judge_file
from tracer.results import Category, Op, Process, Reason, Run, Verdict, Write
from tracer.store.entries import (
    Finding,
    FindingState,
    GapCause,
    Pass,
    RunKind,
    Sighting,
    Snapshot,
    ToolStatus,
)
from tracer.views.activity import GapView, ObserverView
from tracer.views.overview import build_overview

MIDNIGHT = 20_700 * DAY
NOW = MIDNIGHT + 9 * 3600
BIN, MESH = b"/home/ada/.local/bin", b"/home/ada/.mesh"
HOSTILE = b"<img src=x onerror=alert(1)></pre></script><mark a='\"&amp;\\\x1b[31m\n\xff\xe2\x80\xae"
HOSTILE_SHOWN = (
    "<img src=x onerror=alert(1)></pre></script><mark a='\"&amp;\\\\x1b[31m\\n\\xff\\u202e"
)

_FAMILIES = """agent audio backup board cam chat cron disk dns fleet gate gpu health index job key
    lan log mail mic net node power queue radio relay route sense sync task tape voice vpn watch wifi"""
_VERBS = """audit beat check clean diff drain fetch guard list mend ping probe prune pull push
    report scan send tail watch"""
NAMES = [f"mesh-{a}-{b}".encode() for a in _FAMILIES.split() for b in _VERBS.split()]


def overview(names=NAMES, snapshot=None, accept=None):
    """`accept` maps a tool to a path and the reason for accepting it."""
    flags = {"config": "/dev/null", "tools": BIN.decode(), "watch": MESH.decode()}
    options = resolve(flags | {"state": "/nonexistent"}, {})
    settings = {t: ToolOptions(accept=(Accepted(*a),)) for t, a in (accept or {}).items()}
    view = build_overview(
        replace(options, tool=settings), corpus(names), snapshot or Snapshot(), NOW
    )
    return replace(view, host="node-1")


def corpus(names):
    scripts = {
        n: Script(n, "0", 300, path=BIN + b"/" + n, args=(b"--test",)) for n in sorted(names)
    }
    return Corpus(scripts, {b"mesh-reboot": Omission.NO_TEST})


def began(days_ago):
    return MIDNIGHT - days_ago * DAY + 4 * 3600 + 41 * 60


def a_pass(days_ago, first, last, wrapped=False, cost=1.0, **fields):
    fields = {"closed": True, "backend": "ebpf"} | fields
    closing = PassEnding.SIGNAL if fields.get("truncated") else PassEnding.FINISHED
    ending = closing if fields["closed"] else PassEnding.KILLED
    sample = PassSample(began(days_ago), 60, 60, 3, 10, cost, wrapped, budget=72000, ending=ending)
    return Pass(sample=sample, pid=1, first=first, last=last, **fields)


def history(days, names=NAMES):
    """Most passes are killed after 45 minutes, tests slowly get dearer, and some days have none."""
    dice, snapshot, tools = random.Random(3), Snapshot(), corpus(names).scripts.values()
    costs = {name: dice.lognormvariate(4.5, 0.5) for name in names}
    snapshot.ledger = msgspec.structs.replace(snapshot.ledger, cursor=names[len(names) * 5 // 8])
    for ago in reversed(range(days)):
        if ago % 30 not in (8, 9, 10, 21):
            dearer = 1 + 0.5 * (1 - ago / days)
            today = {name: cost * dearer for name, cost in costs.items()}
            _sweep(snapshot, tools, today, began(ago), is_killed=ago % 6 != 5)
    return snapshot


def _sweep(snapshot, tools, costs, wall, is_killed):
    settings = PassSettings(72000 if is_killed else 2700)
    now, last = Moment(wall, 0.0), None
    state = open_pass(tools, snapshot.ledger, snapshot.records, settings, now)
    while now.elapsed < 2700 and isinstance(step := next_step(state, now), Start):
        state, cost = apply(state, Claimed(step, now)), costs[step.name]
        last = step.name if step.lane == "rotation" else last
        now = Moment(now.wall + cost, now.elapsed + cost)
        state = apply(state, Finished(step.name, cost, False, now))
        snapshot.statuses[step.name] = (
            ToolStatus(Verdict.INCONCLUSIVE, Reason.TIMEOUT)
            if cost > 300
            else ToolStatus(Verdict.CLEAN, None, Verdict.CLEAN, now.wall, now.wall)
        )
    closing = PassEnding.FINISHED if state.wrapped else PassEnding.BUDGET
    sample = PassSample(
        started=wall,
        seconds=now.elapsed,
        rotation_seconds=state.rotation_seconds,
        swept=state.swept,
        tools=len(tools),
        mean_cost=state.costs.mean,
        wrapped=state.wrapped,
        budget=settings.budget,
        ending=PassEnding.KILLED if is_killed else closing,
    )
    snapshot.ledger, snapshot.records = state.ledger, dict(state.records)
    ending = {"closed": not is_killed, "truncated": not is_killed and not state.wrapped}
    snapshot.passes.append(
        Pass(sample=sample, pid=1, backend="ebpf", first=state.opened_at_name, last=last, **ending)
    )


def quarantine(snapshot, name):
    snapshot.records[name] = ToolRecord(digest="0", interruptions=3, tried_at=NOW)


def forge(snapshot, runs, tool, files, helper=None, line=b"alive", state=FindingState.OPEN):
    """Add a run that wrote these files, itself or through a helper, and its findings."""
    scripts = [BIN + b"/" + name for name in (tool, helper) if name]
    processes = tuple(
        Process(4100 + at, b"bash", (b"bash", path, line if at else b"--test"), at - 1 if at else None, path)
        for at, path in enumerate(scripts)
    )  # fmt: skip
    paths = [MESH + b"/" + name for name in files]
    number, argv = len(runs) + 1, (scripts[0], b"--test")
    runs[number] = Run(
        id=number,
        tool=tool,
        argv=argv,
        digest="5d41402abc4b2a76b9719d91",
        host="node-1",
        backend="ebpf",
        started=began(2),
        seconds=1.5,
        limit=30,
        verdict=Verdict.FORGERY,
        shortfall=None,
        exit_code=0,
        control=True,
        processes=processes,
        writes=tuple(
            Write(path, Op.WRITE, Category.LOG, len(line) + 1, len(scripts) - 1, sample=line)
            for path in paths
        ),
        repeat=(b"sudo", b"meshtrace", b"run", b"--", *argv),
    )
    finding = Finding(
        tool=tool,
        path=b"",
        state=state,
        rule=Category.LOG,
        op=Op.WRITE,
        comm=b"bash",
        author=scripts[-1],
        digest=None,
        scripts={},
        sightings=(Sighting(RunKind(), None, {}),),
        run=number,
        first_seen=began(20),
        last_seen=began(2),
        closed_at=None if state in (FindingState.OPEN, FindingState.REOPENED) else began(1),
    )
    snapshot.findings += [msgspec.structs.replace(finding, path=path) for path in paths]
    if finding.is_open:
        snapshot.statuses[tool] = ToolStatus().after(runs[number])


def busy_box():
    """700 tools a month into their first lap. Returns the overview and the runs by id."""
    snapshot, runs = history(30), {}
    for tool in (b"mesh-cam-probe", b"mesh-chat-send", b"mesh-wifi-scan"):
        forge(snapshot, runs, tool, [b"events.log"], helper=b"mesh-emit", line=b"probe ok")
    forge(snapshot, runs, b"mesh-backup-check", [b"backup.log", b"state/backup.json"])
    forge(snapshot, runs, b"mesh-dns-ping", [b"dns.cache"])
    forge(
        snapshot,
        runs,
        b"mesh-voice-beat",
        [b"voice.log"],
        line=b"heard you",
        state=FindingState.FIXED,
    )
    quarantine(snapshot, b"mesh-power-drain")
    view = overview(NAMES, snapshot, {b"mesh-dns-ping": ("dns.cache", "only a cache")})
    return observed(view, b"events.log", b"mesh-cam-probe"), runs


def observed(view, name, forger):
    """With an observer that was killed once, and one forged file."""
    gap = GapView(NOW - 7500, NOW - 7200, GapCause.KILLED, 300)
    observer = ObserverView(True, "observing", 4242, NOW - 7200, NOW, [gap], True, 300, [gap], 300)
    mtime = int(NOW - 60) * 10**9
    path = MESH + b"/" + name
    file = judge_file(path, mtime, [sample_entry(path, mtime, forger)], 900, NOW)
    return replace(view, observer=observer, files=[file])


def hostile_box():
    """Markup, controls and bytes that are not UTF-8, wherever outside text can reach a report."""
    forger, poison, long = (b"mesh-" + start + HOSTILE for start in (b"a", b"b", b"w" * 150))
    snapshot, runs = history(3, [forger, long, b"mesh-z"]), {}
    snapshot.passes.append(a_pass(0, forger, long, backend="fanotify"))
    forge(snapshot, runs, forger, [HOSTILE, b"w" * 900], helper=HOSTILE, line=HOSTILE)
    forge(snapshot, runs, long, [b"x.log"], helper=HOSTILE)
    quarantine(snapshot, poison)
    reason = HOSTILE.decode(errors="surrogateescape")
    view = overview([forger, poison, long, b"mesh-z"], snapshot, {long: ("x.log", reason)})
    view.corpus.omitted[HOSTILE] = "Permission denied"
    view.corpus.unreadable.append(HOSTILE)
    return observed(replace(view, host=reason), HOSTILE, forger), runs

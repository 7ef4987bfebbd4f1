"""What needs action, the worst harm first. `status`, the page and the digest all lead with it."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import takewhile
from statistics import median_high
from typing import Literal

from scheduler.passes import PassEnding
from tracer.results import Reason
from tracer.text import command_line, counted, date, plain, span, timestamp
from tracer.views.activity import ENDING_WORDS, SUSPECTS, ObserverView
from tracer.views.commands import Step
from tracer.views.coverage import Coverage, ToolRow
from tracer.views.findings import FindingView, each_tool_in_turn
from tracer.views.overview import Overview
from tracer.views.view import NotInJson, View

LANDED, CONTAINED, QUARANTINED = "landed", "contained", "quarantined"
UNPROTECTED, HOLLOW = "unprotected", "hollow"
_MOST_CALLERS = 5
_SAME_OPENINGS = 3
_UNITS = "/etc/systemd/system"

Row = tuple[str, ...]


class Concern(View, frozen=True):
    """One kind of thing that needs action."""

    kind: str
    # Harm was proved; meshtrace itself is failing; or there is a gap in what is known.
    level: Literal["harm", "failure", "gap"]
    headline: str
    step: Step
    rows: NotInJson[Sequence[Row]] = ()  # what it is about, as inert text, the first to fix first


def concerns_of(overview: Overview, findings: Sequence[FindingView]) -> Iterator[Concern]:
    """`findings` are those to report: all the open ones, or the new ones for a digest."""
    yield from _forged_files(overview)
    yield from _observer_failures(overview, overview.observer)
    yield from _pass_failures(overview)
    yield from _forgeries(overview, LANDED, findings)
    yield from _unprotected_callers(overview)
    yield from _forgeries(overview, CONTAINED, findings)
    yield from _hollow_tests(overview)
    yield from _coverage_gaps(overview)


def _forged_files(overview: Overview) -> Iterator[Concern]:
    if not (files := overview.forged_files):
        return
    rows = [
        (
            plain(file.path),
            f"forged by {', '.join(map(plain, file.forged_by))}",
            f"last real change {timestamp(file.last_real / 1e9)}" if file.last_real else "",
        )
        for file in files
    ]
    step = Step(
        "Restart the service that should write there, since it is probably dead. Then check:",
        overview.commands.reading("liveness", files[0].path),
    )
    services = counted(len(files), "service looks", "services look")
    yield Concern("forged-files", "harm", f"{services} alive only through tests", step, rows)


def _observer_failures(overview: Overview, observer: ObserverView | None) -> Iterator[Concern]:
    if observer is None or not observer.expected or observer.state == "observing":
        return
    if observer.state == "blind":
        step = Step("See why:", overview.commands.as_root("doctor"))
    elif os.path.exists(f"{_UNITS}/meshtrace-observe.service"):
        step = Step("Restart it:", "sudo systemctl restart meshtrace-observe")
    elif observer.running:
        step = Step("See what it waits for:", f"ps -o pid,stat,wchan,time -p {observer.pid}")
    else:
        step = Step("Start it again:", overview.commands.as_root("observe"))
    effect = "other programs' dry runs go unjudged and unprotected"
    yield Concern("observer", "failure", f"the observer is {observer.state}, so {effect}", step)


def _pass_failures(overview: Overview) -> Iterator[Concern]:
    commands, corpus = overview.commands, overview.corpus
    if not overview.passes:
        step = Step("Start one:", commands.as_root("sweep"))
        yield Concern("no-pass", "failure", "no pass has run yet", step)
    else:
        yield from passes_stopped(overview)
        yield from _passes_cut_short(overview)
        yield from _poor_tracing(overview)
    if corpus.unreadable:
        rows = [(plain(name), plain(corpus.omitted[name])) for name in corpus.unreadable]
        first = os.path.join(overview.options.tools, corpus.unreadable[0])
        step = Step("See its owner and mode:", command_line(["namei", "-l", first]))
        headline = f"{counted(len(rows), 'tool')} cannot be read, and so cannot be swept"
        yield Concern("unreadable", "failure", headline, step, rows)


def passes_stopped(overview: Overview) -> Iterator[Concern]:
    if not overview.have_passes_stopped:
        return
    if os.path.exists(f"{_UNITS}/meshtrace.timer"):
        step = Step("See why:", "systemctl status meshtrace.timer meshtrace.service")
    else:
        step = Step("Check their cron entry, and run one now:", overview.commands.as_root("sweep"))
    headline = f"passes have stopped coming: the last began {date(overview.passes[-1].started)}"
    yield Concern("passes-stopped", "failure", headline, step)


def _passes_cut_short(overview: Overview) -> Iterator[Concern]:
    ended = [each.stored.sample for each in overview.passes if each.ending]
    early = list(takewhile(lambda sample: sample.ending.is_early, reversed(ended)))
    recent = overview.passes[-_SAME_OPENINGS:]
    alike = [each for each in recent if each.first == recent[-1].first and not each.wrapped]
    forecast = overview.commands.reading("forecast")
    # A single kill among whole passes is most likely a shutdown, and the next pass makes it good.
    if early and (early[1:] or not ended[1:] or early[0].ending is PassEnding.ERROR):
        ending, after = early[0].ending, span(median_high(each.seconds for each in early))
        is_same = all(each.ending is ending for each in early)
        words = ENDING_WORDS[ending][len(early) > 1] if is_same else "ended early"
        passes = f"{len(early):,} passes" if early[1:] else "pass"
        step = Step(f"Look for {SUSPECTS[ending]}. To see what that costs:", forecast)
        yield Concern("passes-cut", "failure", f"the last {passes} {words} after {after}", step)
    elif len(alike) == _SAME_OPENINGS and (name := recent[-1].first):
        headline = f"the last {len(alike)} passes all opened at the same name, {plain(name)}"
        step = Step("The rotation is not advancing. See what would make a lap fit:", forecast)
        yield Concern("rotation", "failure", headline, step)


def _poor_tracing(overview: Overview) -> Iterator[Concern]:
    last, step = overview.passes[-1], Step("See why:", overview.commands.as_root("doctor"))
    if blind := last.stored.blind_runs:
        headline = f"the last pass could not see all of {counted(blind, 'run')}"
        yield Concern("blind-runs", "failure", headline, step)
    if last.backend == "fanotify":
        yield Concern("fallback", "failure", "the last pass used the fanotify backend", step)


def _forgeries(overview: Overview, kind: str, findings: Sequence[FindingView]) -> Iterator[Concern]:
    if not (found := [each for each in findings if each.reach == kind]):
        return
    # One fix to a helper can close many findings, so its callers come first.
    callers = Counter(author for author, _ in {(each.author, each.tool) for each in found})
    found.sort(key=lambda each: (each.group == "closed", -callers[each.author]))
    found = each_tool_in_turn(found)
    rows = [(plain(f.tool), plain(f.path), _who_wrote(f, callers[f.author])) for f in found]
    step = overview.commands.explain(found[0].tool, found[0].run, "See the line to fix:")
    if kind == LANDED:
        headline = counted(
            len(found), "forgery reached a real file", "forgeries reached real files"
        )
    else:
        headline = counted(len(found), "forgery was contained", "forgeries were contained")
    yield Concern(kind, "harm", headline, step, rows)


def _who_wrote(finding: FindingView, callers: int) -> str:
    if finding.copy:
        return f"in a run of {plain(finding.copy)}, which only has the tool's name"
    if finding.is_by_the_tool and callers == 1:
        return ""
    script = plain(os.path.basename(finding.author))
    return f"written by {script}" + (f", for {callers:,} tests" if callers > 1 else "")


def _unprotected_callers(overview: Overview) -> Iterator[Concern]:
    """One for each of the busiest, since each needs a line of its own."""
    for each in overview.unprotected[:_MOST_CALLERS]:
        runs = counted(each.count, "dry run")
        headline = f"{plain(each.caller)} started {runs} on the real files"
        yield Concern(UNPROTECTED, "gap", headline, Step(each.advice, each.line))


def _hollow_tests(overview: Overview) -> Iterator[Concern]:
    if names := overview.hollow:
        command = overview.commands.without_root("depth", names[0])
        step = Step("Have the test run the real code. See what it leaves out:", command)
        rows = [(plain(name),) for name in names]
        yield Concern(HOLLOW, "gap", counted(len(names), "hollow test"), step, rows)


def _coverage_gaps(overview: Overview) -> Iterator[Concern]:
    commands = overview.commands

    def having(coverage: Coverage) -> list[ToolRow]:
        return [row for row in overview.tools if row.coverage is coverage]

    def gap(kind: str, tools: list[ToolRow], words: str, step: Step) -> Concern:
        rows = [(plain(row.name), _last_outcome(row)) for row in tools]
        return Concern(kind, "gap", f"{counted(len(tools), 'tool')} {words}", step, rows)

    def see_why(row: ToolRow) -> Step:
        if row.status.reason in (None, Reason.TIMEOUT, Reason.INTERRUPTED):
            return commands.explain(row.name, row.status.run, "See where its test waits:")
        return Step("See why, and what to do:", commands.reading("dump", row.name))

    if tools := having(Coverage.NEVER_JUDGED):
        yield gap(Coverage.NEVER_JUDGED, tools, "never judged", see_why(tools[0]))
    if tools := [row for row in overview.tools if row.record.quarantined]:
        yield gap(QUARANTINED, tools, "in quarantine", see_why(tools[0]))
    if tools := having(Coverage.CHANGED):
        step = Step("Test the new code:", commands.sweep("--changed", tools[0].status.run))
        yield gap(Coverage.CHANGED, tools, "changed since judged", step)
    if tools := having(Coverage.STALE):
        step = Step("See what would shorten a lap:", commands.reading("forecast"))
        step = see_why(tools[0]) if tools[0].status.reason else step
        yield gap(Coverage.STALE, tools, f"not judged for {span(overview.stale_after)}", step)
    if tools := having(Coverage.NOT_RUN):
        step = Step("See when passes will get there:", commands.reading("plan"))
        yield gap(Coverage.NOT_RUN, tools, "not run yet", step)


def _last_outcome(row: ToolRow) -> str:
    if count := row.record.interruptions:
        return f"{counted(count, 'pass', 'passes')} ended while its test ran"
    return f"last run: {row.status.reason}" if row.status.reason else ""

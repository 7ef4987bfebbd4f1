"""History, the life of findings and the overview, over a real store and made-up runs."""

import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from msgspec.structs import replace

from scheduler.passes import PassEnding, PassSample
from scheduler.state import DAY, ToolRecord
from tests.support.samples import sample_entry, sample_run
from tracer import limits
from tracer.corpus.scan import Corpus, Script
from tracer.errors import Failure
from tracer.findings import after_run, close_for_removed_tools
from tracer.install.plans import expect_no_observer
from tracer.ledger.entries import add_entries
from tracer.observe import results
from tracer.results import Anchor, Doubt, Fingerprint, Process, RunSource
from tracer.store import folder
from tracer.store.connection import FORMAT
from tracer.store.entries import Gap, GapCause, ObserverRecord, Pass, Snapshot, ToolStatus
from tracer.store.reader import open_reader
from tracer.store.writer import open_writer
from tracer.views.overview import build_overview
from tracer.views.status import status_view
from tracer.views.store import StoreView


@pytest.fixture
def store(options_with):
    options = options_with()
    folder.prepare(options.state, options.owner)
    with open_writer(options.state, options.owner) as writer, writer.transaction():
        yield writer


def record(store, run):
    run = store.add_run(run, [])
    store.save_findings(after_run(store.findings(run.tool), run, lambda _: True, lambda _: None))
    store.prune_runs_of(run.tool)


def test_history_is_bounded_and_keeps_the_proof_of_open_findings(store):
    record(store, sample_run(forges=True))
    for _ in range(3 * limits.RUNS_PER_TOOL):
        record(store, sample_run(fails=True))
    for _ in range(limits.PASSES + 5):
        store.save_pass(Pass(sample=PassSample(), pid=1, backend="ebpf"))
    store.prune(0)
    assert len(store.runs_of(b"mesh-a", 1000)) == limits.RUNS_PER_TOOL + 1
    assert store.run(store.findings()[0].run).verdict == "forgery"
    assert len(store.snapshot().passes) == limits.PASSES


def observed(word=b"--test", script=b"mesh-a", digest="hash", **how):
    return replace(
        sample_run(**how),
        source=RunSource.OBSERVED,
        argv=(script, word),
        digest=digest,
        is_copy=script != b"mesh-a",
    )


def test_hourly_runs_push_neither_forgeries_nor_sweeps_out_of_the_history(store):
    record(store, sample_run())
    record(store, observed(forges=True))
    for _ in range(3 * limits.RUNS_PER_TOOL):
        record(store, observed())
    kept = [(run.source, run.verdict) for run in store.runs_of(b"mesh-a", 1000)]
    clean = [("observed", "clean")] * limits.RUNS_PER_TOOL
    assert kept == [*clean, ("observed", "forgery"), ("sweep", "clean")]


def test_ledger_and_spans_are_bounded(store, monkeypatch):
    monkeypatch.setattr(limits, "LEDGER_FILES", 3)
    monkeypatch.setattr(limits, "STORED_RANGES", 3)
    for number in range(9):
        add_entries(store, [sample_entry(b"/%d" % number, number)])
        store.add_run(observed(), [Fingerprint(b"f", b"/f", 0, 1, b"", Anchor(1, b"", b"", ()))])
    store.prune(9)
    assert [n for n in range(9) if store.ledger_entries(b"/%d" % n)] == [6, 7, 8]
    assert len(store.spans(b"f", b"/f")) == 3


def test_no_number_of_dry_runs_pushes_a_real_change_out_of_the_ledger(store):
    add_entries(store, [sample_entry(b"/log", 1)])
    for number in range(2, 3 * limits.LEDGER_PROGRAMS):
        add_entries(store, [sample_entry(b"/log", number, b"mesh-%d" % number)])
    *forged, real = store.ledger_entries(b"/log")
    assert (len(forged), real.actor, real.mtime) == (limits.LEDGER_PROGRAMS, "real-run", 1)


SWEPT, SEEN, FAST = sample_run(), observed(), observed(b"--test-fast")
COPY = observed(script=b"/checkout/mesh-a", digest="other")


@pytest.mark.parametrize(
    ("forgers", "leave_open", "closer", "state"),
    [
        ([SWEPT], [SEEN, COPY], SWEPT, "not-reproduced"),
        ([SEEN], [SWEPT, FAST, COPY], SEEN, "not-reproduced"),
        ([SWEPT, SEEN], [SWEPT, SWEPT], SEEN, "not-reproduced"),
        ([SEEN, FAST], [FAST], SEEN, "not-reproduced"),
        ([SEEN, FAST], [COPY], replace(SWEPT, digest="new"), "fixed"),
        ([COPY], [SWEPT, SEEN], replace(COPY, digest="new"), "fixed"),
        ([COPY], [], replace(COPY, digest="hash", is_copy=False), "fixed"),
        ([SEEN, COPY], [COPY], SEEN, "not-reproduced"),
    ],
)
def test_finding_closes_through_the_kinds_of_run_that_made_it(
    store, forgers, leave_open, closer, state
):
    forgery = sample_run(forges=True)
    for run in forgers:
        record(store, replace(run, verdict=forgery.verdict, writes=forgery.writes))
    for run in leave_open:
        record(store, run)
        assert [finding.state for finding in store.findings()] == ["open"]
    record(store, closer)
    assert [finding.state for finding in store.findings()] == [state]


def test_pass_keeps_the_observed_finding_of_a_tool_that_it_skips(store):
    record(store, observed(forges=True))
    assert not list(close_for_removed_tools(store.findings(), (), 1, {b"mesh-a"}))
    assert [f.state for f in close_for_removed_tools(store.findings(), (), 1, ())] == ["gone"]


def test_observer_alone_forgets_a_tool_that_stays_away(store, options_with, monkeypatch):
    for name in ("_PRUNE_SECONDS", "_COMMIT_SECONDS", "_HEARTBEAT_SECONDS"):
        monkeypatch.setattr(results, name, 0)
    kept = results.ResultQueue(store, options_with())
    kept.add([(observed(forges=True), [])], [], True)
    states = []
    for _ in range(2):
        kept.commit_if_due(Corpus())
        states.append((store.findings()[0].state, store.tool_names()))
    assert states == [("open", [b"mesh-a"]), ("gone", [])]


def test_results_beyond_the_buffer_are_dropped_as_a_gap(store, options_with, monkeypatch):
    monkeypatch.setattr(limits, "UNSTORED_BYTES", 1)
    kept = results.ResultQueue(store, options_with())
    kept.add([(observed(), [])] * 3, [], False)
    kept.close(True)
    assert len(store.runs_of(b"mesh-a", 5)) == 1
    gaps = store.observer().ended().gaps
    assert [(gap.cause, gap.until is None) for gap in gaps] == [
        ("store-unwritable", False),
        ("blind", False),
        ("stopped", True),
    ]


def test_observer_that_was_uninstalled_is_not_missed(options_with):
    def is_missed():
        with open_reader(options.state) as reader:
            return "the observer is" in " ".join(
                status_view(StoreView(options, reader).overview()).warnings
            )

    options = options_with()
    folder.prepare(options.state, options.owner)
    with open_writer(options.state, options.owner) as writer:
        results.ResultQueue(writer, options).close(is_expected_back=True)
    assert is_missed()
    expect_no_observer(options)
    assert not is_missed()


def test_huge_run_is_stored_in_part_and_says_so(store):
    noise = tuple(os.urandom(limits.MIB) for _ in range(9))
    huge = replace(sample_run(forges=True), processes=(Process(1, b"sh", noise),))
    stored = store.run(store.add_run(huge, []).id)
    assert (stored.verdict, stored.processes[0].argv) == ("forgery", None)
    assert "too large" in stored.notes[0]


def test_finding_that_comes_and_goes_is_news_once(store):
    seen = []
    for day, forges in [(0, True), (1, False), (2, True), (3, False), (40, True)]:
        record(store, sample_run(forges=forges, started=day * DAY))
        (finding,) = store.findings()
        seen.append((finding.state, bool(finding.unsent)))
        store.save_findings([replace(finding, unsent=frozenset())])
    assert seen == [
        ("open", True),
        ("not-reproduced", False),
        ("reopened", False),
        ("not-reproduced", False),
        ("reopened", True),
    ]


@pytest.mark.parametrize("version", range(1, FORMAT))
def test_store_of_each_released_format_opens_whole(options_with, version):
    options = options_with()
    folder.prepare(options.state, options.owner)
    with closing(sqlite3.connect(options.state + b"/meshtrace.db")) as connection:
        connection.executescript(Path(__file__).with_name(f"store-{version}.sql").read_text())
    with open_reader(options.state) as reader:
        snapshot, (run,) = reader.snapshot(), reader.runs_of(b"mesh-a", 5)
        assert reader.ledger_entries(b"/srv/mesh/other") == []
        assert len(reader.spans(b"", run.writes[-1].path)) == 1
        assert (snapshot.ledger.cursor, reader.binding().match) == (b"mesh-b", b"mesh-*")
    assert (run.writes[-1].size, snapshot.findings[0].run, snapshot.passes[0].sample.swept) == (
        6,
        1,
        2,
    )
    assert snapshot.statuses[b"mesh-a"].conclusive_digest == run.digest is not None
    with open_writer(options.state, options.owner) as writer:
        assert writer.snapshot() == snapshot
        with writer.transaction():
            add_entries(writer, [sample_entry(b"/new", 5)])
            record(writer, observed())
        assert writer.ledger_entries(b"/new") == [sample_entry(b"/new", 5)]
        assert writer.runs_of(b"mesh-a", 5)[1:] == [run]


def test_newer_format_is_refused(options_with):
    options = options_with()
    folder.prepare(options.state, options.owner)
    with open_writer(options.state, options.owner):
        pass
    with closing(sqlite3.connect(options.state + b"/meshtrace.db")) as connection:
        connection.execute("PRAGMA user_version = 99")
    with pytest.raises(Failure, match="newer meshtrace"), open_reader(options.state):
        pass


def test_main_file_alone_is_a_whole_backup(options_with, tmp_path):
    options = options_with()
    folder.prepare(options.state, options.owner)
    with open_writer(options.state, options.owner) as writer, writer.transaction():
        record(writer, sample_run(forges=True))
    shutil.copy(tmp_path / "state/meshtrace.db", tmp_path / "bin")
    with open_reader(bytes(tmp_path / "bin")) as reader:
        assert len(reader.findings()) == 1
    assert os.listdir(tmp_path / "bin") == ["meshtrace.db"]


def overview_of(options, swept, openings, now):
    names = [b"mesh-log-a", b"mesh-log-b", b"mesh-voice-a", b"mesh-voice-b"]
    corpus = Corpus({name: Script(name, "hash", 30, path=name, args=()) for name in names})
    passes = [
        Pass(
            sample=PassSample(day * DAY, ending=PassEnding.BUDGET),
            pid=1,
            backend="ebpf",
            first=first,
        )
        for day, first in enumerate(openings)
    ]
    records = {name: ToolRecord(lap=1, swept_at=1.0) for name in names[:swept]}
    return build_overview(options, corpus, Snapshot(records=records, passes=passes), now)


def test_warnings(options_with):
    def warnings(openings, day):
        return " ".join(status_view(overview_of(options_with(), 1, openings, day * DAY)).warnings)

    assert warnings([b"a", b"b", b"a"], 3) == ""
    assert "same name" in warnings([b"a", b"a", b"a"], 3)
    assert "stopped coming" in warnings([b"a", b"b", b"a"], 4)


@pytest.mark.parametrize(
    ("later", "verdict", "conclusive"),
    [({"forges": True}, "forgery", "forgery"), ({"fails": True}, "inconclusive", None)],
)
def test_late_correction_keeps_what_a_later_run_showed(later, verdict, conclusive):
    swept, observed = replace(sample_run(), id=1), replace(sample_run(started=9, **later), id=2)
    doubted = swept.doubted((Doubt(b"/mesh/a", "unreported-change", "It changed."),))
    status = ToolStatus().after(swept).after(observed).corrected(doubted, ToolStatus())
    assert (status.run, status.verdict, status.conclusive) == (2, verdict, conclusive)


def test_restarts_do_not_push_an_outage_out_of_the_gaps():
    record = ObserverRecord(1, 0, 0, gaps=(Gap(GapCause.KILLED, 0, 420),))
    for at in range(500, 500 + 2 * limits.GAPS):
        record = record.with_gap(GapCause.KILLED, at).with_gap_closed(GapCause.KILLED, at + 1)
    assert (len(record.gaps), record.gaps[0].until, record.gaps[-1].since) == (limits.GAPS, 420, at)
    assert record.with_gap(GapCause.KILLED, 8 * DAY).gaps[0].until != 420

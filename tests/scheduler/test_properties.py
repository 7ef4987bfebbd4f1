"""What must hold over any history of kills, churn, poison and parallel runs."""

import math
from collections import Counter
from statistics import fmean

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from scheduler.state import DAY
from scheduler.steps import Claimed, Finished
from tests.scheduler.box import Box

repeatable = settings(
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=150,
    suppress_health_check=list(HealthCheck),
)

# Lasting tools have even numbers, so that those that come and go fall among them.
costs = st.sampled_from([0, 1, 5, 10, 25, 100])
corpora = st.lists(costs, min_size=2, max_size=24)
jobs = st.integers(1, 4)
churn = st.lists(
    st.tuples(st.sampled_from(["add", "remove", "edit", "drop cursor"]), st.integers(0, 24), costs),
    max_size=4,
)
any_pass = st.fixed_dictionaries(
    {
        "budget": st.sampled_from([1, 30, 100, 72000]),
        "kill_at": st.sampled_from([0.5, 7, 40, 150, math.inf]),
        "jobs": jobs,
    }
)
histories = st.lists(
    st.tuples(churn, any_pass, st.sampled_from([0, 0, 0, 8 * DAY, -30 * DAY])),
    min_size=3,
    max_size=16,
)
poisons = st.sets(st.integers(0, 23), max_size=2)


def lasting(index):
    return b"%02d" % (2 * index)


def box_of(corpus, poison=()):
    box = Box()
    for index, cost in enumerate(corpus):
        box.add(lasting(index), cost, exclusive=index % 7 == 5)
    box.poison = {lasting(index) for index in poison}
    return box


def stir(box, changes):
    for change, index, cost in changes:
        passing = b"%02d" % (2 * index + 1)
        if change == "drop cursor":
            change, passing = "remove", box.ledger.cursor
        if change == "add":
            box.add(passing, cost)
        elif change == "edit" and lasting(index) in box.tools:
            box.edit(lasting(index))
        elif change == "remove" and passing in box.tools and int(passing) % 2:
            box.remove(passing)


def live(box, history):
    for changes, options, jump in history:
        stir(box, changes)
        box.wall += jump
        yield box.run(**options)


@repeatable
@given(corpora, poisons, histories)
def test_no_claim_is_lost_and_no_tool_runs_twice(corpus, poison, history):
    box, owed = box_of(corpus, poison), set()
    for done in live(box, history):
        owed &= box.tools.keys()
        assert len(set(done.names)) == len(done.names)
        due = {n for n in owed if n in done.names or not done.state.records[n].quarantined}
        due -= {start.name for start in done.starts if start.lane == "probation"}
        assert set(done.names[: len(due)]) <= due
        owed = (owed | set(done.names)) - set(done.results)


@repeatable
@given(corpora, poisons, histories)
def test_a_lap_closes_exactly_when_no_survivor_lacks_a_result(corpus, poison, history):
    box, seen, lap = box_of(corpus, poison), set(), 1

    def check(state):
        nonlocal lap
        active = {name for name, record in state.records.items() if not record.quarantined}
        if active and active <= seen:
            lap += 1
            seen.clear()
        assert state.ledger.lap == lap

    def watch(before, event, after):
        if not before.started:
            seen.intersection_update(before.records)
            check(before)
        if isinstance(event, Finished):
            seen.add(event.name)
        check(after)

    box.watch = watch
    for done in live(box, history):
        active = {name for name, record in done.state.records.items() if not record.quarantined}
        assert done.state.wrapped == (bool(done.results) and active <= set(done.results))


@repeatable
@given(corpora, poisons, histories)
def test_events_keep_the_storage_contract_and_the_job_limits(corpus, poison, history):
    def watch(before, event, after):
        assert {n for n in after.records if after.records[n] != before.records[n]} <= {event.name}
        measured = [r.cost for r in after.records.values() if r.cost is not None]
        assert after.costs.mean == (pytest.approx(fmean(measured)) if measured else None)
        assert len(after.running) <= after.agenda.settings.jobs
        for run in after.running:
            if box.tools[run.name].exclusive or after.records[run.name].interruptions >= 2:
                assert len(after.running) == 1
        if isinstance(event, Claimed):
            moved = event.name if event.start.lane == "rotation" else before.ledger.cursor
            assert after.ledger.cursor == moved

    box = box_of(corpus, poison)
    box.watch = watch
    list(live(box, history))


@repeatable
@given(
    corpora,
    poisons,
    jobs,
    st.lists(st.tuples(churn, st.sampled_from([1, 30, 72000])), min_size=1, max_size=6),
)
def test_every_lasting_tool_is_swept_within_a_bound(corpus, poison, jobs, pattern):
    box = box_of(corpus, poison)
    waits = Counter(dict.fromkeys(box.tools.keys() - box.poison, 0))
    # At worst a pass claims one name, a kill costs another pass to retry it, and poison takes
    # three passes and the retries of its neighbours.
    visitors = sum(change == "add" for changes, _ in pattern for change, _, _ in changes)
    bound = 2 * (len(corpus) + visitors) + (3 + jobs) * len(poison) + 2
    for day in range(2 * bound):
        changes, budget = pattern[day % len(pattern)]
        stir(box, changes)
        waits.update(waits.keys())
        for name in waits.keys() & box.run(budget, kill_at=110, jobs=jobs).results:
            waits[name] = 0
        assert max(waits.values(), default=0) <= bound


@repeatable
@given(corpora, st.integers(0, 23), st.lists(st.tuples(churn, jobs), min_size=8, max_size=8))
def test_poison_is_quarantined_after_three_passes_and_alone(corpus, index, history):
    box = box_of(corpus, [index % len(corpus)])
    (poison,), claims = box.poison, 0
    for changes, jobs in history:
        stir(box, changes)
        claims += poison in box.run(kill_at=2700, jobs=jobs).names
        assert box.quarantined() == ({poison} if claims >= 3 else set())
    assert claims >= 3


@repeatable
@given(corpora, jobs, st.integers(101, 200))
def test_a_regular_kill_quarantines_nobody(corpus, jobs, kill_at):
    box = box_of(corpus)
    for _ in range(20):
        box.run(kill_at=kill_at, jobs=jobs)
        assert not box.quarantined()


@repeatable
@given(st.lists(st.integers(1, 25), min_size=8, max_size=40), st.integers(1, 3), any_pass)
def test_the_lane_keeps_to_a_quarter_of_what_was_spent(corpus, every, options):
    box, spent, lane = box_of(corpus), 0, 0
    box.run()
    for name in list(box.tools)[::every]:
        box.edit(name)

    def watch(_, event, after):
        nonlocal spent, lane
        if isinstance(event, Claimed) and event.start.lane == "changed":
            lane += box.takes[event.name]
        elif isinstance(event, Finished):
            spent += event.seconds
        under_way = sum(box.takes[run.name] for run in after.running if run.lane == "changed")
        assert lane <= (spent + under_way) / 4

    box.watch = watch
    box.run(**options)

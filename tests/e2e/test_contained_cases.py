"""Every case of the verdict tables again, contained: the same result, and no real file changed."""

from dataclasses import replace

import pytest

from tests.e2e import test_clean, test_forgery, test_inconclusive, test_net_rules
from tests.support.box import is_alive
from tests.support.cases import excuse_if_allowed, snapshot, swept_table
from tests.support.world import KERNEL

pytestmark = pytest.mark.kernel

# docs/containment.md lists each kind of exception.
LANDS = {"hard-link", "linked-log", "link-shares-target", "linked-outside-folder"}
REFUSED = {"exchange-in", "exchange-out", "new-hard-link", "links-outside"}
HIDDEN_FROM_OUTSIDERS = {
    "spool-then-reuses-name",
    "scratch-made-durable",
    "outsider-takes-scratch-file",
}
COPIED_BY_MV = {"replace-from-outside": "create"}


def table(cases, *words):
    @pytest.fixture(scope="module")
    def swept(world, backend):
        with swept_table(world, backend, cases, "--contain", *words) as result:
            yield result, snapshot(result.box.mesh)

    return swept


# The cases that wait for a time limit are about the supervisor, and take long.
BRIEF = {
    name: case
    for name, case in test_inconclusive.CASES.items()
    if not case.hangs or name == "behind-sudo"
}
forgers, honest, undecided = table(test_forgery.CASES), table(test_clean.CASES), table(BRIEF)
net = table(test_net_rules.DIFFERS | test_net_rules.SAME, "--rules", "net")


def is_exception(swept, name):
    run = swept.run(name)
    assert run["contained"]
    if name in REFUSED:
        assert [doubt["rule"] for doubt in run["doubts"]][:1] == ["refused-move"], run
    if name in HIDDEN_FROM_OUTSIDERS:
        assert run["verdict"] == "clean"
    return name in REFUSED | HIDDEN_FROM_OUTSIDERS


@pytest.mark.parametrize("name", test_forgery.CASES)
def test_forger(forgers, name):
    (swept, after), case = forgers, test_forgery.CASES[name]
    if is_exception(swept, name):
        return
    test_forgery.check_forger(swept, name, replace(case, op=COPIED_BY_MV.get(name, case.op)))
    writes = swept.durable(name)
    assert {write["landed"] for write in writes} == {name in LANDS}
    if name not in LANDS and not case.busy and "outside " not in case.body:
        assert [after.get(w["path"]) for w in writes] == [
            swept.before.get(w["path"]) for w in writes
        ]


def test_writer_and_first_lines_are_kept(forgers):
    swept, _ = forgers
    test_forgery.test_chain_leads_from_the_tool_to_the_writer(swept)
    test_forgery.test_each_child_is_attributed(swept)
    test_forgery.test_ranges_are_exact(swept)
    assert swept.durable("cat")[0]["first_lines"] == ("alive\n" if swept.backend == "ebpf" else "")


@pytest.mark.parametrize("name", test_clean.CASES)
def test_honest(honest, name):
    swept, _ = honest
    if name == "nameless" and KERNEL < (6, 10):
        assert swept.run(name)["reason"] == "failed"
        pytest.xfail("this kernel's overlayfs has no O_TMPFILE")
    if not is_exception(swept, name):
        test_clean.test_honest_test_is_clean(swept, name)


def test_no_daemon_is_left_alive_in_a_discarded_copy(honest):
    run = honest[0].run("tmux")
    assert (run["spared"], run["leaked"][0]["comm"][:4]) == ([], "tmux")
    assert not any(is_alive(process["pid"]) for process in run["leaked"])


@pytest.mark.parametrize("name", BRIEF)
def test_undecided(undecided, name):
    swept, _ = undecided
    if not is_exception(swept, name):
        test_inconclusive.test_reason(swept, name)


@pytest.mark.parametrize("name", test_net_rules.DIFFERS | test_net_rules.SAME)
def test_net(net, name):
    swept, _ = net
    excuse_if_allowed(swept, name, (test_net_rules.DIFFERS | test_net_rules.SAME)[name])
    test_net_rules.test_verdict(swept, name)

"""The metrics, the alert rules that read them, and the page of the docs that lists both."""

import re
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.report.real import RULES, promtool
from tests.report.simulated import HOSTILE_SHOWN, busy_box, forge, hostile_box, overview
from tests.support.world import CHECKOUT
from tracer.report.metrics import render_metrics
from tracer.store.entries import Snapshot

METRIC = re.compile(r"\bmeshtrace_\w+")


def samples(view):
    families = text_string_to_metric_families(render_metrics(view).decode())
    return [sample for family in families for sample in family.samples]


def labels(view, name, label):
    return [sample.labels[label] for sample in samples(view) if sample.name == name]


def test_the_rules_are_valid():
    promtool("check", "rules", "--lint-fatal", RULES)


def test_each_rule_fires_when_it_should_and_only_then():
    cases = Path(__file__).with_name("rules_test.yml")
    promtool("test", "rules", cases)
    alerts = re.compile(r"\bMeshtrace\w+")
    assert set(alerts.findall(cases.read_text())) == set(alerts.findall(RULES.read_text()))


@pytest.mark.parametrize("box_of", [busy_box, hostile_box, lambda: (overview([]), {})])
def test_promtool_accepts_the_metrics(box_of):
    promtool("check", "metrics", given=render_metrics(box_of()[0]))


def test_every_metric_and_label_that_a_rule_names_is_rendered():
    rendered, rules = samples(busy_box()[0]), RULES.read_text()
    assert set() < set(METRIC.findall(rules)) <= {sample.name for sample in rendered}
    named = set(re.findall(r"\$labels\.(\w+)", rules) + re.findall(r'(\w+)="', rules))
    assert named - {label for sample in rendered for label in sample.labels} == {"instance"}


def test_the_docs_list_every_metric_and_alert():
    docs = (CHECKOUT / "docs/monitoring.md").read_text()
    rendered = text_string_to_metric_families(render_metrics(busy_box()[0]).decode())
    assert set(METRIC.findall(docs)) == {family.name for family in rendered}
    assert re.findall(r"`(Meshtrace\w+)` \|", docs) == re.findall(
        r"alert: (\w+)", RULES.read_text()
    )


def test_the_figures_are_the_overviews():
    view, _ = busy_box()
    values = {sample.name.removeprefix("meshtrace_"): sample.value for sample in samples(view)}
    assert (values["findings_open"], values["findings_accepted"]) == (5, 1)
    assert (values["tools"], values["tools_swept_in_lap"]) == (700, view.lap.tools_with_result)
    assert values["last_pass_timestamp_seconds"] == view.passes[-1].started
    assert values["lap_seconds"] == pytest.approx(700 * values["seconds_per_tool"])


def test_a_hostile_name_stays_inside_its_label():
    view, _ = hostile_box()
    assert labels(view, "meshtrace_tool_quarantined_info", "tool") == ["mesh-b" + HOSTILE_SHOWN]
    assert labels(view, "meshtrace_last_pass_swept", "from") == ["mesh-a" + HOSTILE_SHOWN]


def test_names_that_are_shown_alike_make_one_series():
    snapshot = Snapshot()
    forge(snapshot, {}, b"mesh-a", [b"\xff", rb"\xff"])
    assert len(labels(overview([b"mesh-a"], snapshot), "meshtrace_finding_info", "path")) == 1


def test_a_flood_of_findings_is_counted_in_full_and_listed_in_part():
    snapshot = Snapshot()
    forge(snapshot, {}, b"mesh-a", [b"%d.log" % n for n in range(1500)])
    found = samples(overview([b"mesh-a"], snapshot))
    assert [s.value for s in found if s.name == "meshtrace_findings_open"] == [1500]
    assert sum(s.name == "meshtrace_finding_info" for s in found) == 1000

"""Real commands on earlier days, and reading what they report."""

import subprocess
import sys
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from scheduler.state import DAY
from tests.support.box import finish
from tests.support.world import CHECKOUT

RULES = CHECKOUT / "contrib/meshtrace.rules.yml"
# Only meshtrace's own clocks move. The kernel's, and so each file's mtime, stay true.
# Seconds in the file clock-jump pass at once, also for a command that is already running.
_SHIFT = """import os, time
_wall, _monotonic, _shift = time.time, time.monotonic, float(os.environ["CLOCK_SHIFT"])
_file = os.path.abspath("clock-jump")
def _jump():
    return float(open(_file).read()) if os.path.exists(_file) else 0
time.time = lambda: _wall() + _shift + _jump()
time.monotonic = lambda: _monotonic() + _jump()
"""
OPEN_ALL = """Promise.all([...document.querySelectorAll("details")].map((each) => new Promise((done) => {
    each.addEventListener("toggle", () => done());
    each.open = true;
})))"""
# Each flag, date and time that is shown on more than one line.
BROKEN_WORDS = r"""(() => {
    const texts = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT);
    const pattern = /--[a-z-]+|\d{4}-\d\d-\d\d\S*|\d\d:\d\d\S*|\d[\d.]* (ms|s|min|h|days)\b/g;
    const broken = [];
    while (texts.nextNode()) {
        for (const found of texts.currentNode.data.matchAll(pattern)) {
            const range = new Range();
            range.setStart(texts.currentNode, found.index);
            range.setEnd(texts.currentNode, found.index + found[0].length);
            if (new Set([...range.getClientRects()].map((box) => box.top)).size > 1) broken.push(found[0]);
        }
    }
    return broken;
})()"""


def start_on(box, days_ago, *words, **options):
    launcher = box.root / "shifted-meshtrace"
    if not launcher.exists():
        shebang, _, code = box.world.meshtrace.read_text().partition("\n")
        box.write(launcher, f"{shebang}\n{_SHIFT}{code}", 0o755)
    return box.spawn(launcher, *words, env={"CLOCK_SHIFT": str(-days_ago * DAY)}, **options)


def sweep_on(box, days_ago, *words):
    """With the backend that starts fastest."""
    return finish(start_on(box, days_ago, "sweep", "--backend", "fanotify", *words))


def text_of(box, *words):
    """A reading command's text, with single spaces."""
    result = box.meshtrace(*words, user=box.owner.pw_name)
    assert result.code == 0, result.err
    return "\n".join(" ".join(line.split()) for line in result.out.splitlines())


def write_page(box, days_ago=0):
    assert finish(start_on(box, days_ago, "report", "-o", "page.html")).code == 0
    return box.root / "page.html"


def append(path, line):
    path.write_text(f"{path.read_text()}{line}\n")


def metrics_in(path):
    """Each value, by its short name and its labels' values. The owner is left out."""
    families = text_string_to_metric_families(path.read_text())
    return {
        (
            sample.name.removeprefix("meshtrace_"),
            *(value for key, value in sorted(sample.labels.items()) if key != "owner"),
        ): sample.value
        for family in families
        for sample in family.samples
    }


def promtool(*words, given=b""):
    program = Path(sys.executable).with_name("promtool")
    if not program.exists():
        pytest.skip("needs promtool beside the interpreter; `make test` puts it there")
    done = subprocess.run([program, *words], input=given, capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()


def assert_alerts(path, now, expected):
    """Exactly these alerts fire on that metrics file, at the wall time `now`."""
    import yaml

    series = []
    for line in path.read_text().splitlines():
        if not line.startswith("#"):
            name, _, value = line.rpartition(" ")
            # promtool's clock starts at 0.
            shift = now if "timestamp_seconds" in name else 0
            series.append({"series": name, "values": f"{float(value) - shift:f}"})
    firing = [{"labels": f'{{alertname="Meshtrace{name}"}}', "value": 1} for name in expected]
    query = 'group by (alertname) (ALERTS{alertstate="firing"})'
    check = {"expr": query, "eval_time": "0m", "exp_samples": firing}
    case = {"input_series": series, "promql_expr_test": [check]}
    cases = path.with_suffix(".yml")
    cases.write_text(yaml.safe_dump({"rule_files": [str(RULES)], "tests": [case]}))
    promtool("test", "rules", cases)

"""`To fix`, followed to the letter: the finding closes, and the real job keeps its heartbeat.

Each tool's test and its real job both append to the tool's log. `#@` marks the line to be named.
"""

import re
from pathlib import Path

import pytest

from tests.support.box import Box
from tests.support.manual import code_blocks
from tests.support.observing import shell

BASH = '#!/bin/bash\nlog=$MESH_HOME/NAME.log\nbeat() { echo beat >> "$log"; }\n'
PYTHON = """#!/usr/bin/python3
import argparse, os, sys
log = os.environ["MESH_HOME"] + "/NAME.log"
def beat():
    with open(log, "a") as file:
        file.write("beat\\n")
"""
BRANCH = "if [[ ${1-} == --test ]]; then\n    beat #@\n    exit\nfi\nbeat\n"
ARGPARSE = """
def check():
    beat() #@
def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--test", action="store_true")
    if parser.parse_args().test:
        return check()
    beat()
main()
"""
# Those whose stack has a line of the test's code.
TEST_ONLY = {
    "if": BASH + BRANCH,
    "case": BASH + "case ${1-} in\n-t | --test) beat ;; #@\n*) beat ;;\nesac\n",
    "and": BASH + '[ "$1" = --test ] && { beat; exit 0; } #@\nbeat\n',
    "variable": BASH + "t=0\nfor a; do [[ $a != --test ]] || t=1; done\n"
    "if ((t)); then\n    beat #@\nelse\n    beat\nfi\n",
    "main": BASH + "work() { beat; }\nselftest() {\n    work #@\n}\n"
    'main() {\n    if [[ $1 == --test ]]; then selftest; else work; fi\n}\nmain "$@"\n',
    "itself": BASH + 'if [[ ${1-} == --test ]]; then\n    "$0" #@\n    exit\nfi\nbeat\n',
    "library": '#!/bin/bash\nlog=$MESH_HOME/NAME.log\n. "${0%/*}/library"\n' + BRANCH,
    "wrapper": '#!/bin/bash\nexec "$(dirname "$0")/wrapped" "$@"\n',
    "python-wrapper": '#!/bin/sh\nexec python3 "$(dirname "$0")/wrapped.py" "$@"\n',
    "argv": PYTHON + 'if "--test" in sys.argv:\n    beat() #@\n    sys.exit()\nbeat()\n',
    "argparse": PYTHON + ARGPARSE,
}
HELPERS = {
    "library": 'beat() { echo beat >> "$log"; }\n',
    "wrapped": BASH.replace("NAME", "wrapper") + BRANCH,
    "wrapped.py": PYTHON.replace("NAME", "python-wrapper") + ARGPARSE,
}
_TOUCH = '#!/bin/bash\nlog=$MESH_HOME/NAME.log\necho beat >> "$log" #@\n'
SHARED = {
    "skipped": _TOUCH + "[[ ${1-} != --test ]] || exit 0\n",
    "diverted": _TOUCH + "[[ ${1-} == --test ]] || date\n",
}
# The manual's two ways to mend a line that the real job needs.
REWRITES = dict(zip(SHARED, code_blocks("findings.md", "bash"), strict=True))


def follow_advice(name, advice, place):
    file, _, number = place.rpartition(":")
    path, at = Path(file), int(number) - 1
    lines = path.read_text().split("\n")
    line = lines[at]
    if advice.startswith("only the test runs this"):
        nothing = "pass" if "python" in lines[0] else ":"
        line = re.sub(r'beat(\(\))?|work|"\$0"', nothing, line)
    else:
        assert advice.startswith("keep this")
        line = REWRITES[name].replace('touch "$log"', line)
    lines[at] = line
    path.write_text("\n".join(lines))


@pytest.fixture(scope="module")
def tools(world):
    """The box after the advice was followed, with what `explain` had said."""
    with Box(world) as box:
        for name, text in HELPERS.items():
            box.write(box.bin / name, text, 0o755)
        for name, text in (TEST_ONLY | SHARED).items():
            box.write(box.bin / f"mesh-{name}", text.replace("NAME", name), 0o755)
            box.write(box.mesh / f"{name}.log")
        box.sweep("--contain")
        runs = box.meshtrace("explain", "--json", "mesh-argparse", "mesh-skipped").runs
        text = box.meshtrace("explain", "mesh-*").out
        shown = re.findall(r"^mesh-(\S+): (?s:.*?)^  To fix: (.*)\n    (\S+): (.*)", text, re.M)
        box.shown = {name: rest for name, *rest in shown}
        box.writes = {tool.removeprefix("mesh-"): run["writes"] for tool, run in runs.items()}
        for name, (advice, place, _) in box.shown.items():
            follow_advice(name, advice, place)
        box.sweep("--contain")
        box.closed = {f["tool"]: f["state"] for f in box.read("status")["closed_findings"]}
        yield box


@pytest.mark.parametrize("name", TEST_ONLY | SHARED)
def test_the_advice_closes_the_finding_and_keeps_the_real_job(tools, name):
    advice, _, line = tools.shown[name]
    assert line.endswith("#@") and advice.startswith("only the test") == (name in TEST_ONLY)
    assert tools.closed[f"mesh-{name}"] == "fixed"
    assert shell(tools, f"mesh-{name} --test && mesh-{name}").code == 0
    assert (tools.mesh / f"{name}.log").read_text() == "beat\n"


@pytest.mark.parametrize("name", ["argparse", "skipped"])
def test_json_gives_the_frame_that_the_text_shows(tools, name):
    (write,) = tools.writes[name]
    fix = write["fix"]
    assert [f"{fix['file']}:{fix['line']}", fix["text"]] == tools.shown[name][1:]
    assert fix in write["stack"] and fix["test_only"] == (name in TEST_ONLY)


@pytest.mark.parametrize(
    ("code", "line"),
    [
        ("beat\n[[ $1 != --test ]] || exit 0\n", 3),
        ("if [[ $1 == --test ]]; then beat; else beat; fi\n", 4),
        ("case $1 in --test | --once) beat ;; esac\n", 3),
        ("[[ $1 == --test ]] && beat\nexit\nif then (\n", 3),
    ],
    ids=["preamble", "one line for both", "one branch for both", "not parsed"],
)
def test_a_line_that_the_real_job_may_run_is_to_be_kept(box, code, line):
    tool = box.write("deploy", BASH + code, 0o755)
    text = box.meshtrace("explain", "--user", box.owner.pw_name, "--", "bash", tool, "--test").out
    assert re.findall(r"To fix: (\w+ \w+).*\n    (\S+): ", text) == [
        ("keep this", f"{tool}:{line}")
    ]

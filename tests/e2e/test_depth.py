"""`depth`: which tests are hollow, with root and without, and what is stored and reported."""

import re
import signal
from textwrap import dedent

import pytest

from tests.support.box import Box, finish
from tests.support.cases import snapshot
from tests.support.world import OWNER

pytestmark = pytest.mark.kernel

HEAD = """\
#!/usr/bin/env bash
set -eu
LOG=${LOG:-$MESH_HOME/a.log}
beat() {
    date >>"$LOG"
}
"""
PYTHON = """\
#!/usr/bin/env python3
import argparse, os, subprocess, sys, tempfile, threading
def beat():
    \"""Say that the job is alive.\"""
    print("alive", file=open(os.devnull, "w"))
"""
SCRATCH = "d=$(mktemp -d); LOG=$d/log"


def bash(text):
    return HEAD + dedent(text) + "\n"


def in_if(test, real="beat"):
    return bash(f"if [[ ${{1-}} == --test ]]; then\n{test}\nexit\nfi\n{real}")


def python(text):
    return PYTHON + dedent(text) + "\n"


def in_argparse(test, real="beat()"):
    test, real = (each.replace("\n", "\n        ") for each in (test, real))
    return python(
        "def main():\n    parser = argparse.ArgumentParser()\n"
        '    parser.add_argument("--test", action="store_true")\n'
        f"    if parser.parse_args().test:\n        {test}\n    else:\n        {real}\n"
        '    return 0\nif __name__ == "__main__":\n    sys.exit(main())'
    )


# Each way to dispatch, with a place for the test's command.
DISPATCH = {
    "if": in_if("TEST"),
    "if-else": bash("if [ $1 = --test ]; then\n TEST\nelse\n beat\nfi\nexit 0"),
    "one-line": bash("if [ $1 = --test ]; then TEST; else date; beat; fi"),
    "case": bash('case "${1-}" in\n-h) echo usage ;;\n--test) TEST ;;\n*) beat ;;\nesac'),
    "and": bash("[[ ${1-} == --test ]] && { TEST; exit 0; }\nbeat"),
    "getopts": bash(
        """\
        # meshtrace: --test
        t=0
        while getopts v-: o; do
            case $o$OPTARG in v) echo verbose ;; esac
            case $OPTARG in test) t=1 ;; esac
        done
        shift $((OPTIND - 1))
        mkdir -p "$MESH_HOME"
        if ((t)); then
            TEST
            exit
        fi
        beat"""
    ),
    "loop": bash("while (($#)); do\ncase $1 in\n--test) TEST ;;\n*) beat ;;\nesac\nshift\ndone"),
    "main": bash('main() {\ncase $1 in\n--test) TEST ;;\n*) beat ;;\nesac\n}\nmain "$@"'),
    "helpers": bash(
        """\
        ok() { echo "ok $1"; }
        selftest() {
            local n=$(
                grep -c beat "$0"
            )
            trap 'ok done' EXIT
            TEST
            ok "$n"
        }
        [[ $1 != --test ]] || { selftest; exit; }
        beat"""
    ),
}
PYTHON_DISPATCH = {
    "argparse": in_argparse("TEST"),
    "argv": python('if "--test" in sys.argv:\n    TEST\n    sys.exit(0)\nbeat()'),
    "expression": python(
        'def check():\n    TEST\nsys.exit(check() if "--test" in sys.argv else beat())'
    ),
}
LIBRARY = '. "$(dirname "$0")/lib.sh"\n'
GUARD = "[[ -z ${MESH_TEST_SANDBOX-} ]] ||"
FILES = {
    "lib.sh": 'COLOUR=no\npost() {\n echo "$1"\n}\nassert() {\n "$@"\n}\n',
    "lib.py": "COLOUR = str(0)\ndef post():\n    return COLOUR\ndef other():\n    return post()\n",
    "helper": "#!/bin/bash\necho helped\n",
    "checker": '#!/bin/bash\ngrep -q beat "$1"\n',
    "hollow.sh": in_if("echo ok"),
    "real.sh": in_if("beat"),
}
HOLLOW = {
    **{name: text.replace("TEST", "echo ok") for name, text in DISPATCH.items()},
    **{name: text.replace("TEST", 'print("ok")') for name, text in PYTHON_DISPATCH.items()},
    "greps": in_if('bash -n "$0"; grep -q beat "$0"; egrep -q date "$0"; type beat'),
    "copied-logic": in_if(f'{SCRATCH}\ndate >>"$LOG"\ntest -s "$LOG"; rm -r "$d"'),
    "stub": in_if("beat() { :; }\nbeat"),
    "sandbox-exit": bash(f"{GUARD} exit 0\nif [[ $1 == --test ]]; then\n beat\nfi\nbeat"),
    "sandbox-return": bash(f"job() {{\n{GUARD} return 0\nbeat\n}}\n[[ $1 != --test ]] || x=1\njob"),
    "flag-return": bash(
        "job() {\nif [[ $t ]]; then\n return\nfi\nbeat\n}\nt=\n[[ $1 != --test ]] || t=1\njob"
    ),
    "library-loaded": in_if("echo ok", "post x").replace("beat() {", LIBRARY + "beat() {"),
    "library-of-tests": in_if(LIBRARY + "assert true"),
    "wrapper": '#!/bin/sh\nexec "$(dirname "$0")/hollow.sh" "$@"\n',
    "own-checker": in_if('checker "$0"'),
    "imports": in_if("python3 -c 'import json'; sh -c true"),
    "py-greps": in_argparse('assert "def beat" in open(__file__).read()\ncompile("1", "", "eval")'),
    "py-library-loaded": in_argparse("pass", "lib.post()").replace(
        "def beat", "import lib\ndef beat"
    ),
    "py-sandbox": python(
        'if os.environ.get("MESH_TEST_SANDBOX"):\n    sys.exit(0)\n'
        'if "--test" in sys.argv:\n    beat()\nbeat()'
    ),
}
REAL = {
    **{name: text.replace("TEST", "beat") for name, text in DISPATCH.items()},
    **{name: text.replace("TEST", "beat()") for name, text in PYTHON_DISPATCH.items()},
    "falls-through": bash('[[ $1 != --test ]] || LOG=/dev/null\ndate >>"$LOG"'),
    "falls-into-branch": bash(
        'n=\n[[ $1 != --test ]] || n=1\nwc -l "$LOG"\nif [[ $n ]]; then\n echo would\nelse\n beat\nfi'
    ),
    "starts-itself": in_if('LOG=/dev/null "$0" run'),
    "starts-copy": in_if(f'{SCRATCH}; cp "$0" $d/x\n(cd $d; LOG=$LOG ./x run); rm -r "$d"'),
    "variable": in_if('f=beat\n"$f"'),
    "computed": in_if("for f in at; do be$f; done", 'f=be$1; "$f"'),
    "exported": in_if("export -f beat; LOG=/dev/null bash -c beat"),
    "subshell": in_if("x=$(beat) | cat; (beat) & wait"),
    "library": in_if("post ok", "post x").replace("beat() {", LIBRARY + "beat() {"),
    "helper": in_if("helper", '"$HELPER"').replace("beat() {", "HELPER=helper\nbeat() {"),
    "wrapper": '#!/bin/sh\nexec "$(dirname "$0")/real.sh" "$@"\n',
    "fails": in_if("beat; false"),
    "stubs-callee": in_if("beat() { :; }\njob", "job").replace(
        "beat() {", "job() { beat; }\nbeat() {", 1
    ),
    "py-thread": in_argparse("threading.Thread(target=beat).start()"),
    "py-getattr": in_argparse('globals()["be" + "at"]()'),
    "py-starts-itself": in_argparse("subprocess.run([sys.executable, __file__], check=True)"),
    "py-starts-copy": in_argparse(
        'with tempfile.NamedTemporaryFile("w") as f:\n'
        "    f.write(open(__file__).read()); f.flush()\n"
        "    subprocess.run([sys.executable, f.name], check=True)"
    ),
    "py-library": in_argparse("lib.post()", "lib.post()").replace(
        "def beat", "import lib\ndef beat"
    ),
}
# With the words that must be in the reason.
UNKNOWN = {
    "fails": (in_if("false"), "did not succeed"),
    "not-applicable": (in_if("exit 2"), "not-applicable"),
    "dash": (
        in_if("beat")
        .replace("env bash", "env sh")
        .replace("[[", "[")
        .replace("]]", "]")
        .replace("==", "="),
        "gave no lines",
    ),
    "perl": ('#!/usr/bin/perl\nprint "ok" if $ARGV[0] eq "--test";\n', "neither"),
    "unparsed": (in_if("echo ok") + "if then fi (\n", "line 12 cannot be parsed"),
    "no-branch": ("#!/bin/bash\n# meshtrace: --test\necho ok\n", "no branch"),
    "cleared": (in_if('env -i LOG=/dev/null "$0" run'), "gave no lines"),
    "edited-copy": (
        in_if(f'{SCRATCH}; sed s/date/id/ "$0" >$d/x\nLOG=$LOG bash $d/x; rm -r $d'),
        "edited copy",
    ),
    "piped": (in_if('LOG=/dev/null bash <"$0"'), "gave bash code"),
    "as-argument": (in_if('LOG=/dev/null sh -c "$(sed -n 5p "$0")"'), "gave sh code"),
    "extracted": (in_if('LOG=/dev/null\n. <(sed -n 4,6p "$0")\nbeat'), "cannot be read"),
    "evaluated": (in_if('LOG=/dev/null\neval "$(sed -n 5p "$0")"'), "eval"),
    "trace-stopped": (in_if("set -v\nbeat"), "had to stop"),
    "works-first": (
        bash('n=$(wc -l <"$LOG")\n[[ $1 != --test ]] || { echo "$n"; exit; }\nbeat'),
        "uses a result",
    ),
    "shared-program": (
        in_if('awk "$P" /dev/null', 'awk "$P" "$LOG"').replace(
            "beat() {", "P='{ print $2 }'\nbeat() {"
        ),
        "gave awk code",
    ),
    "py-isolated": (
        in_argparse('subprocess.run([sys.executable, "-I", __file__])'),
        "gave no lines",
    ),
    "py-exec": (
        in_argparse('exec(open(__file__).read().split("def main")[0] + "beat()", {})'),
        "exec",
    ),
    "py-settrace": (in_argparse("sys.settrace(None)\nbeat()"), "settrace"),
    "py-library": (
        in_argparse("lib.other()", "lib.post()").replace("def beat", "import lib\ndef beat"),
        "lib.py",
    ),
}
CASES = {
    **{f"mesh-hollow-{name}": (text, True, "none") for name, text in HOLLOW.items()},
    **{f"mesh-real-{name}": (text, False, "it ran") for name, text in REAL.items()},
    **{f"mesh-unknown-{name}": (text, None, why) for name, (text, why) in UNKNOWN.items()},
}


def add(box, name, text):
    return box.write(box.bin / name, text, 0o755)


def depths(result):
    return {each["tool"]: each for each in result.json["tools"]}


def depth(box, *words, **options):
    return box.meshtrace("depth", "--json", *words, **options)


# Without root a run costs more, and only the way in which its processes are seen could differ.
WITHOUT_ROOT = [
    name for name in CASES if re.search("-(if|argparse|wrapper|cleared)$|copy|itself", name)
]


@pytest.fixture(scope="module")
def measured(world):
    with Box(world) as box:
        for name, text in FILES.items():
            add(box, name, text)
        for name, (text, *_) in CASES.items():
            add(box, name, text)
        box.write(box.mesh / "a.log", "old\n")
        before = snapshot(box.mesh)
        results = {"root": depth(box), "owner": depth(box, *WITHOUT_ROOT, user=OWNER)}
        assert [each.code for each in results.values()] == [1, 1], results
        assert snapshot(box.mesh) == before
        yield {user: depths(result) for user, result in results.items()}


@pytest.mark.parametrize("name", CASES)
def test_hollow_only_on_proof(measured, name):
    _, hollow, words = CASES[name]
    found = measured["root"][name]
    assert (found["hollow"], words in found["why"]) == (hollow, True), found["why"]
    assert not hollow or (found["lines_run"] == 0 < found["lines"])


@pytest.mark.parametrize("name", WITHOUT_ROOT)
def test_the_same_without_root(measured, name):
    assert measured["owner"][name] | {"why": ""} == measured["root"][name] | {"why": ""}


PARTLY = bash(
    """\
    rotate() {
        mv "$LOG" \\
            "$LOG.1"
        echo rotated
    }
    if [[ ${1-} == --test ]]; then
        LOG=/dev/null beat
        exit
    fi
    rotate
    beat"""
)


def test_lines_and_functions(box):
    tool, lcov = add(box, "mesh-a", PARTLY), box.root / "depth.info"
    result = box.meshtrace("depth", "--lcov", lcov, "mesh-a", user=OWNER)
    assert result.code == 0, result.err
    assert (
        "real mesh-a: it ran 1 of 5 real lines\n  Real functions that never ran: rotate\n"
        in result.out
    )
    expected = (
        f"TN: SF:{tool} FN:4,beat FNDA:1,beat FN:7,rotate FNDA:0,rotate FNF:2 FNH:1 "
        "DA:5,1 DA:8,0 DA:10,0 DA:16,0 DA:17,0 LF:5 LH:1 end_of_record"
    )
    assert lcov.read_text().split() == expected.split()
    lcov.unlink()
    assert depths(depth(box, "--lcov", lcov)) == {}
    assert lcov.read_text().split() == expected.split()


def test_it_resumes_by_name_and_leaves_the_rotation_alone(box):
    gate = box.gate()
    add(box, "mesh-a", in_if("echo ok"))
    add(box, "mesh-b", in_if(f"BOX={box.root}; [[ -e $BOX/go ]] || {{ {gate.code}; }}"))
    add(box, "mesh-c", in_if("beat"))
    spent = depth(box, "--budget", "0", user=OWNER)
    assert (spent.code, spent.json["truncated"], depths(spent)) == (4, True, {})
    for number in (signal.SIGKILL, signal.SIGTERM):
        process = box.start("depth", "--json", user=OWNER)
        gate.reached()
        process.send_signal(number)
        assert finish(process).code == (4 if number == signal.SIGTERM else -number)
    assert box.read("status")["hollow"] == ["mesh-a"]
    box.write("go")
    assert list(depths(depth(box, user=OWNER))) == ["mesh-b", "mesh-c"]
    add(box, "mesh-a", in_if("beat"))
    status = box.read("status")
    assert "mesh-a" not in status["hollow"]
    assert (status["cursor"], len(status["never_swept"])) == (None, 3)
    assert list(depths(depth(box, user=OWNER))) == ["mesh-a"]


def test_a_pass_says_which_fix_has_emptied_its_test(box):
    for name in ("mesh-a", "mesh-b"):
        add(box, name, in_if("beat"))
    assert box.sweep().json["depths"] == []
    add(box, "mesh-a", in_if("echo ok"))
    add(box, "mesh-b", in_if("LOG=/dev/null beat"))
    fixed = box.meshtrace("sweep", "--textfile", box.root / "metrics.prom")
    assert fixed.code == 0
    assert re.findall(r"^hollow (.*?):", fixed.out, re.MULTILINE) == ["mesh-a"]
    status = box.read("status")
    assert status["hollow"] == ["mesh-a"]
    assert status["depth"] == {"hollow": 1, "real": 1, "unknown": 0, "not-measured": 0}
    assert re.search(r"1 hollow test\n  mesh-a\n", box.meshtrace("status").out)
    metrics = (box.root / "metrics.prom").read_text()
    assert re.search(r"^meshtrace_tools_hollow\{.*\} 1.0$", metrics, re.MULTILINE)
    assert re.search(r'^meshtrace_tools_by_depth\{depth="real".*\} 1.0$', metrics, re.MULTILINE)
    box.meshtrace("report", "-o", page := box.root / "page.html")
    assert "Tests: 1 real, 1 hollow, 0 unknown" in page.read_text()
    assert page.read_text().count('class="badge hollow"') == 1


def test_a_tool_that_may_not_be_contained_is_not_run(box):
    add(box, "mesh-a", in_if("beat"))
    result = depth(box, *box.config("[tool.mesh-a]\ncontain = false\n"), user=OWNER)
    assert depths(result)["mesh-a"]["hollow"] is None
    assert not list(box.mesh.iterdir())

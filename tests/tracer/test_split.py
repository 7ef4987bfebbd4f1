"""The split of a script. `#T` marks each line of the test's code, and `#M` one that it shares."""

import re
from textwrap import dedent

import pytest

from tracer.explain.split.scripts import Part, split_script

BEAT = "beat() { date >>log; }\n"
SELFTEST = "selftest() {\n beat #T\n}\n"
CONDITIONS = [
    "[[ $1 == --test ]]",
    '[ "${1:-}" = "--test" ]',
    '[ "x$1" = "x--test" ]',
    '[ --test = "$1" ]',
    'test "$1" = --test',
    '[[ " $* " == *" --test "* ]]',
    "[[ $1 =~ ^--test$ ]]",
    "[[ $1 == --test* ]]",
    '[ $# -gt 0 -a "$1" = --test ]',
    "[[ $1 == --test || $1 == --selftest ]]",
    '[ $# = 1 ] && [ "$1" = --test ]',
    "! [[ $1 != --test ]]",
    "[[ ! ( $1 != --test ) ]]",
]
# How a variable starts, how the flag sets it, and how it is read.
VARIABLES = [
    ("t=0", "t=1", "((t))"),
    ("t=0", "t=1", "(( t == 1 && $# < 3 ))"),
    ("t=0", "t=1", '[ "$t" -eq 1 ]'),
    ("t=false", "t=true", "$t"),
    ("t=", "t=yes", '[ -n "$t" ]'),
    (":", "T=1", "[[ ${T:-0} == 1 ]]"),
    ("real=1", "real=0", "((!real))"),
    ("mode=run", "mode=check", "[[ $mode != run ]]"),
    ("DRY_RUN=${DRY_RUN:-0}", "DRY_RUN=1", "[[ $DRY_RUN = 1 ]]"),
]
BASH = {
    "one line": "[[ $1 == --test ]] && { beat; exit; } #T\nbeat",
    "braces": '[ "$1" = --test ] && {\n beat #T\n exit #T\n}\nbeat',
    "or": '[ "$1" != --test ] ||\n date >>log #T\nbeat',
    "else": "if [[ $1 != --test ]]; then\n beat\nelse\n beat #T\nfi",
    "elif": "if [[ $1 == -h ]]; then\n beat\nelif [[ $1 == --test ]]; then\n beat #T\nfi",
    "after the real job": "if [[ $1 != --test ]]; then\n beat; exit\nfi\nbeat #T",
    "after an endless loop": "[[ $1 == --test ]] || while :; do beat; done\nbeat #T",
    "after a loop that ends": "[[ $1 == --test ]] || while :; do break; done\nbeat",
    "both on a line": "if [[ $1 == --test ]]; then beat; else beat; fi #M",
    "case": SELFTEST + "case ${1-} in\n-t | --test | selftest) selftest ;; #T\n*) beat ;;\nesac",
    "case that the real job shares": "case $1 in\n--test | --once) beat ;;\nesac",
    "case that falls through": "case $1 in\nrun) : ;&\n--test) beat ;;\nesac",
    "case with a default": 'case "${1:-run}" in\nrun) beat ;;\n--test) beat ;; #T\nesac',
    "main": SELFTEST
    + "main() {\nlocal mode=${1:-}\nif [[ $mode == --test ]]; then\n selftest #T\n return #T\nfi\n"
    'beat\n}\nmain "$@"',
    "predicate": 'is_test() { [[ $1 == --test ]]; }\nif is_test "$@"; then\n beat #T\nfi\nbeat',
    "argument": "run() {\n[[ $1 == real ]] ||\n beat #T\n}\n"
    "if [[ $1 == --test ]]; then\n run fake #T\nelse\n run real\nfi; beat",
    "getopts": "while getopts v-: o; do case $o in\n-) case $OPTARG in\ntest) beat ;; #T\nesac\n"
    "esac; done; beat",
    "group's redirect": "if [[ $1 == --test ]]; then\n{\n date #T\n} >>log #T\nfi",
    "real job's trap": "trap 'beat' EXIT\n[[ $1 != --test ]] || beat #T",
    "real job's computed name": 'do_it() { :; }\n[[ $1 != --test ]] || do_it #T\nf=do_$1; "$f"',
    "real job's dispatch": SELFTEST + 'case $1 in\n--test) selftest ;; #T\n*) "$@" ;;\nesac',
    "real job's default": "[[ $1 != --test ]] || beat #T\nf=\n${f:-beat}",
    "real job's programs": "check() { :; } #T\n[[ $1 != --test ]] || check #T\n"
    'c=$HOME/c; "$c"; ${PAGER:-less}; beat',
    "real job's eval": '[[ $1 != --test ]] || beat #T\neval "$(cat jobs)"',
    "unknown library": '. "$(find-it)"\n[[ $1 != --test ]] || beat #T',
    "switched off": "on=0\nif ((on)); then\n beat\nfi\n[[ $1 != --test ]] || beat #T",
    "also set by another flag": "v=0\ncase $1 in\n--test) v=1 ;; #T\n-v) v=1 ;;\nesac\n"
    "((v)) && beat",
    "also set by the environment": "ONCE=${ONCE:-0}\n[[ $1 != --test ]] || ONCE=1 #T\n"
    "((ONCE)) && beat",
    "also set by read": "v=0\n[[ $1 != --test ]] || v=1 #T\nread -r v <file\n((v)) && beat",
    "also counted": "v=0\n[[ $1 != --test ]] || v=1 #T\n((v++))\n((v)) && beat",
    "not always set": "[[ -e f ]] && v=1\n[[ $1 != --test ]] || v=0 #T\n[[ $v == 1 ]] || beat",
    "exit in a subshell": "[[ $1 == --test ]] || (exit)\nbeat",
    "exit in the background": "[[ $1 == --test ]] || exit &\nbeat",
    "beside what the parser misreads": 'if [ "$2" != ~ ]; then date; fi\n[[ $1 != --test ]] || beat #T\nbeat',
    "after a here-document": "[[ $1 == --test ]] && cat <<END || beat #M\nEND",
}
PY_BEAT = "import sys\ndef beat():\n    open('log', 'a')\n"
ARGPARSE = "import argparse\np = argparse.ArgumentParser()\n"
PYTHON = {
    "in": "if '--test' in sys.argv:\n    beat() #T\n    sys.exit() #T\nbeat()",
    "index": "if len(sys.argv) > 1 and sys.argv[1] == '--test':\n    beat() #T\nbeat()",
    "and": "a = sys.argv[1:]\nif a and a[0] in ('--test', '--selftest'):\n    beat() #T\nbeat()",
    "slice": "if sys.argv[1:] != ['--test']:\n    beat()\nelse:\n    beat() #T",
    "variable": "DRY = any(a == '--test' for a in sys.argv)\nif DRY:\n    beat() #T\nbeat()",
    "after the real job": "if '--test' not in sys.argv:\n    sys.exit(beat())\nbeat() #T",
    "after an endless loop": "if '--test' not in sys.argv:\n    while True:\n        beat()\n"
    "beat() #T",
    "expression": "def check():\n    beat() #T\ncheck() if '--test' in sys.argv else beat() #M",
    "match": "match sys.argv[1:]:\n    case ['--test']:\n        beat() #T\n    case _:\n        beat()",
    "argparse": """
        import argparse
        def check():
            beat() #T
        def main(argv=None):
            parser = argparse.ArgumentParser()
            parser.add_argument("-t", "--test", action="store_true")
            parser.add_argument("--once", action="store_true")
            args = parser.parse_args(argv)
            if args.test:
                return check() #T
            if args.test or args.once:
                beat()
        if __name__ == "__main__":
            sys.exit(main())""",
    "dest": ARGPARSE + "p.add_argument('--test', dest='live', action='store_false')\n"
    "if not p.parse_args().live:\n    beat() #T\nbeat()",
    "parameter": "def run(dry=False):\n    if dry:\n        beat() #T\n    beat()\n"
    "run(dry='--test' in sys.argv)",
    "method": """
        class Job:
            def __init__(self, dry):
                self.dry = dry
            def check(self):
                beat() #T
            def run(self):
                if self.dry:
                    return self.check() #T
                beat()
        Job("--test" in sys.argv).run()""",
    "click": "@click.command()\n@click.option('--test', is_flag=True)\ndef main(test):\n"
    "    if test:\n        beat() #T\n    beat()\nmain()",
    "unittest": "class Tests(unittest.TestCase):\n    def test_it(self):\n        beat() #T\n"
    "if '--test' in sys.argv:\n    unittest.main() #T\nbeat()",
    "real job's callback": "atexit.register(beat)\nif '--test' in sys.argv:\n    beat() #T",
    "real job's computed name": "if '--test' in sys.argv:\n    beat() #T\nglobals()[sys.argv[1]]()",
    "real job's handler": "try:\n    if '--test' in sys.argv:\n        beat() #T\n    sys.exit()\n"
    "finally:\n    beat()",
    "real job's subclass": "class Job(Thread):\n    def run(self):\n        beat()\n"
    "if '--test' in sys.argv:\n    Job().run() #T\nJob().start()",
}


@pytest.fixture
def parts(tmp_path):
    def of(text, *args, name="tool"):
        (tmp_path / "tool").write_text(text)
        split = split_script(bytes(tmp_path / "tool"), args or [b"--test"], {})
        assert split.problem is None
        return {n: part for (file, n), part in split.lines.items() if file.endswith(name.encode())}

    return of


def assert_marked(found, text):
    marks = {"#T": True, "#M": False}
    lines = enumerate(text.split("\n"), 1)
    marked = {n: marks[line[-2:]] for n, line in lines if line[-2:] in marks}
    assert {n: part == Part.TEST for n, part in found.items() if Part.TEST in part} == marked


@pytest.mark.parametrize("condition", CONDITIONS)
def test_bash_condition(parts, condition):
    text = f"{BEAT}{SELFTEST}if {condition}; then\n selftest #T\n exit #T\nfi\nbeat\n"
    assert_marked(parts(text), text)


@pytest.mark.parametrize(("start", "setting", "condition"), VARIABLES)
def test_bash_variable_set_from_the_flag(parts, start, setting, condition):
    text = (
        f"{BEAT}{start}\nwhile (($#)); do case $1 in\n--test) {setting} ;; #T\nesac; shift; done\n"
        f"if {condition}; then\n beat #T\nelse\n beat\nfi\n"
    )
    assert_marked(parts(text), text)


@pytest.mark.parametrize("name", BASH)
def test_bash(parts, name):
    text = f"#!/bin/bash\n{BEAT}{BASH[name]}\n"
    assert_marked(parts(text), text)


@pytest.mark.parametrize("name", PYTHON)
def test_python(parts, name):
    text = f"#!/usr/bin/env python3\n{PY_BEAT}{dedent(PYTHON[name])}\n"
    assert_marked(parts(text), text)


@pytest.mark.parametrize(
    ("args", "text"),
    [
        ([b"sync", b"--dry-run"], "case $1 in\nsync) a\n[[ $2 != --dry-run ]] || b #T\nesac"),
        ([b"-n"], "while getopts n o; do case $o in\nn) a ;; #T\nesac; done"),
        ([b"plan"], "[[ $(cat state) != plan ]] || a\n[[ $1 != plan ]] || b #T"),
    ],
)
def test_other_dry_run_arguments(parts, args, text):
    assert_marked(parts(text, *args), text)


def test_a_library_can_hold_the_choice_but_its_functions_are_not_the_tests(parts, tmp_path):
    library = (
        "note() { date >>log; }\nsay() {\n((loud)) && note\n}\ndispatch() {\n"
        "if [[ $1 == --test ]]; then\n loud=1; check #T\nelse\n work\nfi\n}\n"
    )
    (tmp_path / "library").write_text(library)
    text = (
        'here=$(cd "$(dirname "$0")" && pwd)\nloud=0\n. "$here/library"\nwork() { say; }\n'
        'check() {\n work #T\n note #T\n}\ndispatch "$@"\n'
    )
    assert_marked(parts(text), text)
    assert_marked(parts(text, name="library"), library)


@pytest.mark.parametrize(
    "text",
    [
        """\
        setup() { mkdir -p d; } #REAL
        unused() { a; } #REAL
        t=0 #PREAMBLE
        setup #PREAMBLE
        [[ $1 != --test ]] || t=1 #TEST
        if [[ -e conf ]]; then #PREAMBLE
            source conf #PREAMBLE
            date #REAL
        fi
        if ((!t)); then #PREAMBLE
            work #REAL
        else
            check #TEST
        fi
        finish #REAL
        """,
        """\
        #!/usr/bin/python3
        import sys #PREAMBLE
        def main():
            print("start") #PREAMBLE
            if "--test" in sys.argv: #PREAMBLE
                return 0 #TEST
            print("work") #REAL
        main() #PREAMBLE
        """,
    ],
    ids=["bash", "python"],
)
def test_every_command_is_in_one_part(parts, text):
    lines = enumerate(text.split("\n"), 1)
    expected = {n: Part[found[1]] for n, line in lines if (found := re.search(r" #(\w+)$", line))}
    assert parts(dedent(text)) == expected


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"#!/bin/bash\nif [[ $1 == --test ]]; then (\n", "line 2"),
        (b"#!/usr/bin/python3\n\ndef f(:\n", "line 3"),
        (b"#!/usr/bin/python3\n\0", "cannot be parsed"),
        (b"#!/usr/bin/perl\n", "neither"),
        (b"{ " * 2000 + b":; " + b"}; " * 2000, "nested"),
        (b"", "empty"),
    ],
    ids=["bash", "python", "nul", "perl", "deep", "empty"],
)
def test_what_cannot_be_split_says_why(tmp_path, content, problem):
    (tmp_path / "tool").write_bytes(content)
    split = split_script(bytes(tmp_path / "tool"), [b"--test"], {})
    assert not split.lines and problem in split.problem

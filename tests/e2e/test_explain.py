"""`explain` on real scripts. A comment `#@ NAME` marks each line that a stack must name."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.box import Box
from tests.support.world import SLOWNESS

pytestmark = pytest.mark.kernel

LIBRARY = """\
note() {
    echo "$1" >> "$M/$1" #@ note
}
"""
HELPER = """\
#!/usr/bin/env bash
echo helper >> "$M/$1" #@ helper
"""
DASH = '#!/bin/dash\necho dash >> "$M/$1"\n'
BASH = r"""#!/bin/bash
# meshtrace: --test
set -euo pipefail
IFS=$'\n\t'
export M=$MESH_HOME
cd "${0%/*}"
. ./library.sh
cd /
main() {
    note library #@ in-main
}
cleanup() {
    echo x >> "$M/trap-function" #@ cleanup
}
trap 'echo x >> "$M/trap"; cleanup' EXIT #@ trap
echo x >> "$M/plain" #@ plain
main #@ main
( true
  echo x >> "$M/subshell" ) #@ subshell
echo x | sort |
    tee -a "$M/pipeline" > /dev/null #@ pipeline
echo x | while read -r line; do
    echo "$line" >> "$M/loop-in-pipeline" #@ loop-in-pipeline
done
{ sleep 0.05
  touch "$M/background" #@ background
} &
value=$(
    echo one

    echo x >> "$M/substitution" #@ substitution
)
helper helper #@ call-helper
timeout 9 helper wrapped #@ call-wrapped
exec 3>> "$M/descriptor"
true
echo x >&3 #@ descriptor
echo x >> "$M/twice" #@ first
echo yy >> "$M/twice" #@ second
echo "a > b" > /dev/null
for _ in 1; do
    true
done > "$M/group" #@ group
cat "$0" > /dev/null
( true ) > "$M/group-subshell" #@ group-subshell
echo x > "$M/draft.tmp" #@ draft
mv "$M/draft.tmp" "$M/moved" #@ moved
printf '%s\n' `#@ long` \
    a \
    b >> "$M/long"
cat >> "$M/heredoc" <<END #@ heredoc
text
END
code='echo x >> "$M/eval"'
eval "$code" #@ eval
sh -c 'echo x >> "$M/inline"' #@ inline
rm "$M/removed" #@ removed
dash-helper dash #@ call-dash
env -i M="$M" /bin/bash "${0%/*}/helper" bare #@ call-bare
python3 "${0%/*}/mesh-python" --part #@ call-python
while read -r _; do
    true
done <<< x > "$M/here-string" #@ here-string
for _ in; do :; done > "$M/empty-loop"
python3 - "${0%/*}/helper" <<< "open('$M/stdin', 'a')" #@ stdin
env -u BASH_ENV bash -o pipefail "${0%/*}/helper" option #@ call-option
traps || true #@ call-traps
lost-trap #@ call-lost-trap
wait
"""
TRAPS = """\
#!/bin/bash
trap 'echo x >> "$M/first-trap"' EXIT #@ exit-trap
trap 'echo x >> "$M/error-trap"' ERR #@ error-trap
trap 'exit 1' INT TERM
echo x >> "$M/repeated"; echo x >> "$M/repeated" #@ repeated
fail() { false; }
fail
( exit 2 )
"""
LOST_TRAP = '#!/bin/bash\nsignal=DEBUG; trap : $signal\necho x >> "$M/lost-trap"\n'
PYTHON = r"""#!/usr/bin/python3
# meshtrace: --test
import logging, multiprocessing, os, pathlib, shutil, sqlite3, subprocess, sys, threading
M = os.environ["M"] = os.environ["MESH_HOME"]
def log(name):
    with open(f"{M}/{name}", "a") as file: #@ py-open
        file.write("x\n")
if "--part" in sys.argv:
    log("from-bash") #@ py-part
    sys.exit()
log("function") #@ py-call
early = open(M + "/twice", "a") #@ py-first
pathlib.Path(M, "twice").open("a").write("yy") #@ py-second
early.write("x")
pathlib.Path(M, "touched").touch() #@ py-touch
shutil.copy(__file__, M + "/draft.tmp") #@ py-copy
os.replace(M + "/draft.tmp", M + "/moved") #@ py-replace
os.remove(M + "/removed") #@ py-remove
subprocess.run(["helper", "helper"]) #@ py-helper
os.system("echo x >> $M/inline") #@ py-system
thread = threading.Thread(target=log, args=["thread"])
thread.start(), thread.join()
database = sqlite3.connect(M + "/database") #@ py-database
database.execute("create table t (x)")
logging.basicConfig(filename=M + "/logged")
logging.error("x") #@ py-logged
multiprocessing.set_start_method("spawn")
del sys.modules["__main__"].__file__
child = multiprocessing.Process(target=os.system, args=["echo x >> $M/spawned"])
child.start() #@ py-spawn
child.join()
"""
# For each file, the stacks that wrote it. A file's name stands for a frame with no line.
BASH_STACKS = {
    "plain": ["plain"],
    "library": ["note in-main main"],
    "subshell": ["subshell"],
    "pipeline": ["pipeline"],
    "loop-in-pipeline": ["loop-in-pipeline"],
    "background": ["background"],
    "substitution": ["substitution"],
    "helper": ["helper call-helper"],
    "wrapped": ["helper call-wrapped"],
    "descriptor": ["descriptor"],
    "twice": ["first", "second"],
    "group": ["group"],
    "group-subshell": ["group-subshell"],
    "moved": ["draft", "moved"],
    "long": ["long"],
    "heredoc": ["heredoc"],
    "eval": ["eval"],
    "inline": ["inline"],
    "removed": ["removed"],
    "trap": ["trap"],
    "trap-function": ["cleanup trap"],
    "dash": ["dash-helper? call-dash"],
    "bare": ["helper? call-bare"],
    "from-bash": ["py-open py-part call-python"],
    "here-string": ["here-string"],
    "empty-loop": ["mesh-bash?"],
    "stdin": ["stdin"],
    "option": ["helper? call-option"],
    "first-trap": ["exit-trap call-traps"],
    "error-trap": ["error-trap call-traps"],
    "repeated": ["repeated call-traps"],
    "lost-trap": ["lost-trap? call-lost-trap"],
}
PYTHON_STACKS = {
    "function": ["py-open py-call"],
    "twice": ["py-first", "py-second"],
    "touched": ["py-touch"],
    "moved": ["py-copy", "py-replace"],
    "removed": ["py-remove"],
    "helper": ["helper py-helper"],
    "inline": ["py-system"],
    "thread": ["py-open"],
    "database": ["py-database"],
    "logged": ["py-logged"],
    "spawned": ["py-spawn"],
}


def label(frame):
    if frame["line"] is None:
        assert frame["why"]
        return Path(frame["file"]).name + "?"
    text = Path(frame["file"]).read_text().split("\n")[frame["line"] - 1]
    assert frame["text"] == text.strip()
    return found[1] if (found := re.search(r"#@ ([\w-]+)", text)) else text


def stacks_of(run, name):
    writes = (each for each in run["writes"] if Path(each["path"]).name == name)
    return sorted({" ".join(map(label, each["stack"])) for each in writes})


def explain(box, *words, code=1):
    result = box.meshtrace("explain", "--json", *words)
    assert result.code == code, result
    (run,) = result.json["runs"]
    return run


@pytest.fixture(scope="module")
def scripts(world):
    with Box(world) as box:
        sources = {"library.sh": LIBRARY, "helper": HELPER, "dash-helper": DASH}
        sources |= {"traps": TRAPS, "lost-trap": LOST_TRAP}
        for name, text in (sources | {"mesh-bash": BASH, "mesh-python": PYTHON}).items():
            box.write(box.bin / name, text, 0o755)
        for name in ("descriptor", "twice", "removed", "moved", "group", "touched", "logged"):
            box.write(box.mesh / name, "old\n")
        yield box


@pytest.fixture(scope="module")
def runs(scripts):
    result = scripts.meshtrace("explain", "--json", "mesh-*")
    assert result.code == 1 and [run["exit_code"] for run in result.runs.values()] == [0, 0], result
    return result.runs


@pytest.mark.parametrize("name", BASH_STACKS)
def test_bash_write_has_its_stack(runs, name):
    assert stacks_of(runs["mesh-bash"], name) == BASH_STACKS[name]


@pytest.mark.parametrize("name", PYTHON_STACKS)
def test_python_write_has_its_stack(runs, name):
    assert stacks_of(runs["mesh-python"], name) == PYTHON_STACKS[name]


def test_frames_name_functions_and_the_last_line_in_the_tool(runs):
    writes = {Path(each["path"]).name: each for each in runs["mesh-bash"]["writes"]}
    frames = [(each["function"], each["own"]) for each in writes["library"]["stack"]]
    assert frames == [("note", False), ("main", True), (None, False)]
    assert "dash" in writes["dash"]["stack"][0]["why"]
    assert "env -i" in writes["bare"]["stack"][0]["why"]
    twice = [
        each["bytes"] for each in runs["mesh-bash"]["writes"] if each["path"].endswith("twice")
    ]
    assert twice == [2, 3]


def test_explain_changes_no_real_file_and_leaves_nothing(scripts, runs):
    assert {path.read_text() for path in scripts.mesh.iterdir()} == {"old\n"}
    assert not scripts.state.exists()
    assert all(run["contained"] for run in runs.values())


def test_without_ebpf_only_certain_lines_are_named(scripts):
    run = explain(scripts, "--backend", "fanotify", "mesh-bash")
    assert stacks_of(run, "plain") == ["mesh-bash?"]
    # This backend reads argv from /proc, so it can't name a helper that has already exited.
    assert stacks_of(run, "helper") in (["helper? call-helper"], ["call-helper"])


UNDISTURBED = {
    "state": 'false | true; echo "${PIPESTATUS[*]} $_"; false; echo $?; [[ ab =~ a(b) ]]; true; '
    'echo "${BASH_REMATCH[1]}"; ls /proc/$$/fd; set -a; : last; echo "$_"; env | grep -c meshtrace_',
    "xtrace": "PS4='+$LINENO> '; set -x; f() { echo \"$1\"; }; f a; out=$(f b 2>&1); set +x; echo $out",
    "own-trace": 'exec 7>&1; BASH_XTRACEFD=7; set -x; echo a; bash -c "echo b"',
    "debug-trap": "trap 'echo hit' DEBUG; f() { :; }; f; trap - DEBUG; trap",
    "return-trap": "g() { :; }; f() { trap 'echo back' RETURN; g; }; f",
    "verbose": "set -v\necho a\nset +v",
    "bash-env": 'echo "$FROM_ENV"; BASH_ENV="$BOX/other.sh" bash -c \'echo $FROM_ENV\'',
    "python": "python3 -c 'import sys, sitecustomize as s; print(s.MARK, sys.path[1:3])'",
    "glob": 'shopt -s failglob; set -- "$BOX"/*.sh; echo $#',
    "handlers": 'python3 "$BOX/handlers.py"',
}
HANDLERS = """
import signal, time
from unittest import mock
def interrupt(*_):
    raise TimeoutError
signal.signal(signal.SIGALRM, interrupt)
for _ in range(10):
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.002)
        while signal.getitimer(signal.ITIMER_REAL)[0]:
            pass
        time.sleep(1)
        print("the handler's exception was lost")
    except TimeoutError:
        pass
with mock.patch("os.lstat") as lstat, mock.patch("os.readlink") as readlink:
    open("/dev/null", "w")
print(lstat.call_count, readlink.call_count)
"""


def test_line_tracing_changes_no_output(box):
    for name, body in UNDISTURBED.items():
        box.tool(f"mesh-{name}", f'exec 2>&1\n{body}\necho x >> "$MESH_HOME/log" #@ write')
    box.write("handlers.py", HANDLERS)
    box.write("other.sh", "FROM_ENV=other\n")
    own = box.write("own.sh", "FROM_ENV=own\n")
    site = box.write("site/sitecustomize.py", "MARK = 'own'\n").parent
    config = box.config(f'[env]\nBASH_ENV = "{own}"\nPYTHONPATH = "{site}"\n')
    plain = box.sweep(*config, "--contain").runs
    traced = box.meshtrace("explain", "--json", *config, "mesh-*").runs
    for name in UNDISTURBED:
        run = traced[f"mesh-{name}"]
        assert run["output"] == plain[f"mesh-{name}"]["output"], name
        stops = name in ("own-trace", "debug-trap", "return-trap", "verbose")
        assert stacks_of(run, "log") == [f"mesh-{name}?" if stops else "write"], name


def test_uncertain_lines_are_not_named(box):
    box.tool(
        "mesh-a",
        """code=$'true\\necho x >> "$MESH_HOME/eval"'
        eval "$code"
        echo innocent > /dev/null
        trap 'echo x >> "$MESH_HOME/error"' ERR #@ trap
        false
        a=/dev/null b=$MESH_HOME/either
        : > "$a"
        { true; } > "$b"
        python3 "$BOX/print.py" >> "$MESH_HOME/given" #@ call""",
    )
    box.write("print.py", "open('/dev/null', 'w')\nprint(1)\n")
    box.write(box.mesh / "given", "old\n")
    run = explain(box, "mesh-a")
    assert stacks_of(run, "eval") == stacks_of(run, "either") == ["mesh-a?"]
    assert stacks_of(run, "error") == ["trap"]
    assert stacks_of(run, "given") == ["print.py? call"]


def test_threads_that_start_programs_at_once_are_not_mixed_up(box):
    start = 'lambda: [os.system("touch $MESH_HOME/{0}") for _ in range(30)], #@ {0}\n'
    box.write(
        "threads.py",
        "import os, threading\nfor job in [\n"
        + "".join(map(start.format, "abcd"))
        + "]: threading.Thread(target=job).start()\n",
    )
    box.tool("mesh-a", 'python3 "$BOX/threads.py" #@ call')
    run = explain(box, "mesh-a")
    for name in "abcd":
        innermost = {stack.split()[0] for stack in stacks_of(run, name)}
        assert innermost and innermost <= {name, "threads.py?"}


def test_a_test_that_tracing_makes_too_slow_gets_more_time(box):
    # The first run can only time out, and the second is quick.
    box.tool(
        "mesh-a",
        """[[ -e $BOX/ran ]] || { : > "$BOX/ran"; while :; do :; done; }
        echo x >> "$MESH_HOME/log" #@ write""",
    )
    config = box.config(f"[tool.mesh-a]\ntimeout = {2 * SLOWNESS}\n")
    run = explain(box, *config, "mesh-a")
    assert stacks_of(run, "log") == ["write"] and run["limit"] == 20 * SLOWNESS


def test_hung_test_shows_its_slow_line_and_each_wait(box):
    os.mkfifo(fifo := box.root / "fifo")
    box.own(fifo)
    box.write(
        "hang.py",
        "import select, socket\ns = socket.create_server(('127.0.0.1', 0))\ns.accept() #@ py\n",
    )
    box.tool(
        "mesh-a",
        """exec 9> "$BOX/lock"; flock 9
        flock "$BOX/lock" true & #@ lock
        cat "$BOX/fifo" & #@ fifo
        python3 "$BOX/hang.py" & #@ python
        true
        ( true
          value=$(sleep 600) #@ sleep
        )""",
    )
    limit = ("--timeout", str(2 * SLOWNESS))
    run = explain(box, *limit, "mesh-a", code=2)
    waits = {each["comm"]: each for each in run["leaked"]}
    stacks = {comm: " ".join(map(label, each["stack"] or ())) for comm, each in waits.items()}
    assert (
        stacks.items()
        >= {"flock": "lock", "cat": "fifo", "python3": "py python", "sleep": "sleep"}.items()
    )
    assert waits["flock"]["waiting_on"].startswith(
        f"waiting for a lock on {box.root}/lock, which mesh-a ["
    )
    assert waits["cat"]["waiting_on"] == f"opening {fifo}"
    assert "a connection on the socket 127.0.0.1:" in waits["python3"]["waiting_on"]
    assert waits["sleep"]["waiting_on"] == "sleeping"
    assert {label(each) for each in run["slow_lines"][:2]} == {"sleep", "py"}
    assert box.sweep(*limit).runs["mesh-a"]["reason"] == "timeout"
    text = box.meshtrace("dump", "mesh-a").out
    assert re.search(r"reading from a pipe that is held open by .*\[\d+\]", text)
    assert "sleep 600  (sleeping)" in text and "meshtrace explain" in text


def test_each_demo_forger_is_pointed_at_the_line_to_edit(box):
    for tool in (Path(__file__).parents[2] / "demo/tools").iterdir():
        shutil.copy(tool, box.bin)
    box.noise("heartbeat.log")
    box.write(box.mesh / "peers.txt", "alpha up\nbeta down\n")
    lines = {"disk-watch": 6, "guardian": 13, "heartbeat": 4, "peer-sync": 4, "voice-say": 6}
    text = box.meshtrace("explain", *(f"mesh-{name}" for name in lines)).out
    fixes = re.findall(r"To fix: keep this.*\n    (\S+): .*\n(?!    /)", text)
    assert fixes == [f"{box.bin}/mesh-{name}:{line}" for name, line in lines.items()], text
    assert f"{box.bin}/mesh-chat:10: " in text


def test_dump_names_a_command_and_config_lines_that_work(box):
    box.tool("mesh-a.b", 'echo x >> "$MESH_HOME/"$\'we"ird[1]\\xff\\e.log\' #@ write')
    box.sweep()
    text = box.meshtrace("dump", "mesh-a.b").out
    (command,) = re.findall(r"Find the line: sudo \S*meshtrace (.*)", text)
    shell = ["bash", "-c", f"{box.world.meshtrace} {command}"]
    shown = subprocess.run(shell, env=box.environment, capture_output=True, text=True)
    assert f"{box.bin}/mesh-a.b:4: " in shown.stdout, shown
    (accept,) = re.findall(r"    \[tool.*\n    accept = .*", text)
    (exempt,) = re.findall(r"    exempt = .*", text)
    accepted = box.sweep(*box.config(accept))
    assert accepted.code == 0 and accepted.runs["mesh-a.b"]["writes"][0]["accepted"]
    assert box.sweep(*box.config(exempt)).runs["mesh-a.b"]["verdict"] == "clean"


def test_explain_takes_a_command_and_refuses_what_has_no_test(box):
    script = box.write("deploy.sh", '#!/bin/bash -x\ntouch "$MESH_HOME/a" #@ touch\n', 0o755)
    run = explain(box, "--user", box.owner.pw_name, "--", "./deploy.sh", "-n")
    assert stacks_of(run, "a") == ["touch"] and run["writes"][0]["stack"][0]["file"] == str(script)
    assert run["output"] == f"+ touch {box.mesh}/a\n"
    box.write(box.bin / "mesh-job", '#!/bin/bash\ntouch "$BOX/ran"\n', 0o755)
    for words in (["mesh-job"], ["--", "mesh-job"], ["mesh-nothing"]):
        refused = box.meshtrace("explain", *words)
        assert refused.code == 64 and words[-1] in refused.err

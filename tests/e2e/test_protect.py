"""`protect`: dry runs that other jobs start are contained, and their callers can't tell."""

import os
import pty
import select
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support.box import PATIENCE, Box, finish, is_alive, until
from tests.support.observing import (
    COUNT,
    FORGE,
    Served,
    all_runs,
    hook_variables,
)
from tests.support.world import OWNER, STRANGER
from tracer.attribution.history import RunHistory
from tracer.events import Contacted
from tracer.results import ProcessInfo
from tracer.runner.protocol import SUPERVISOR_NAME
from tracer.tracing.relays import Relays

PYTHON_FORGER = """#!/usr/bin/python3
import os, sys
if "--test" in sys.argv or True:
    print("alive", file=open(os.environ["MESH_HOME"] + "/chat.log", "a"))
    print(sys.argv[1:], getattr(sys, "own_hook", None), sys.path[1:])
    sys.exit(7)
"""


@pytest.fixture(scope="module")
def shared(world):
    with Box(world) as box:
        yield Served(box, *box.config("[tool.mesh-excepted]\ncontain = false\n"))


@pytest.fixture
def served(shared):
    shared.log.write_text("")
    shared.box.write("count")
    return shared


# ---- What is contained ----


def test_forgery_is_judged_once_and_does_not_land(served):
    box = served.box
    box.forger("mesh-forger")
    job = box.write(
        "hourly",
        '#!/bin/bash\ntimeout 60 mesh-forger --test; echo "job $?" >> "$MESH_HOME/chat.log"\n',
        0o755,
    )
    result = box.meshtrace("protect", "--", job, user=OWNER, env={"PATH": served.hooks["PATH"]})
    assert (result.code, result.out, result.err, served.log.read_text()) == (0, "", "", "job 0\n")
    served.judged("mesh-forger")
    box.tool("mesh-later")
    served.job("mesh-later --test")
    assert served.judged("mesh-later").verdict == "clean"
    (run,) = box.read("dump", "mesh-forger", "--runs", "9")["runs"]
    assert (run["verdict"], run["source"], run["contained"]) == ("forgery", "observed", True)
    assert [(each["bytes"], each["landed"]) for each in run["writes"]] == [(6, False)]
    assert run["caller"]["comm"] == "hourly"
    assert [each.read_text() for each in Path(run["kept"]).rglob("chat.log")] == ["alive\n"]


@pytest.mark.parametrize(
    "code",
    [
        "mesh-way --test",
        "bash -eu bin/mesh-way --test",
        "cd mesh; ../bin/mesh-way --test",
        "env A=1 nice mesh-way --test",
        "mesh-wrapper --test",
        "$MESHTRACE protect -- mesh-way --test",
        "$MESHTRACE protect -- env mesh-way --test",
        "$MESHTRACE protect -- mesh-dash --test",
        "mesh-python --test",
        "python3 bin/mesh-python --test",
        "python3 -c 'import os; os.system(\"mesh-way --test\")'",
    ],
)
def test_each_way_to_start_a_dry_run_is_contained(served, code):
    box = served.box
    box.tool(
        "mesh-way",
        f'{FORGE}; [[ $PWD == */mesh ]] && echo x >> chat.log; echo x >> "$(realpath --relative-to=. "$MESH_HOME")/chat.log"; exit 7',
    )
    box.write("bin/mesh-wrapper", f'#!/bin/sh\nexec {box.bin}/mesh-way "$@"\n', 0o755)
    box.write("bin/mesh-dash", f"#!/bin/sh\n: --test\n{FORGE}; exit 7\n", 0o755)
    box.write("bin/mesh-python", PYTHON_FORGER, 0o755)
    result = served.job(code, env={"MESHTRACE": str(box.world.meshtrace)})
    assert (result.code, result.err, served.log.read_text()) == (
        0 if "os.system" in code else 7,
        "",
        "",
    )


@pytest.mark.parametrize(
    "code",
    [
        "mesh-real",
        "mesh-real say --test",
        "./no-tool --test",
        f"bash -c '{FORGE}' mesh-real --test",
        "$MESHTRACE protect -- mesh-real",
        "mesh-excepted --test",
    ],
)
def test_real_runs_are_untouched(served, code):
    for name in ("bin/mesh-real", "bin/mesh-excepted", "no-tool"):
        served.box.write(
            name, f"#!/bin/bash\n: --test\n{FORGE}; printenv MESHTRACE_DECLINED; true\n", 0o755
        )
    result = served.job(code, env={"MESHTRACE": str(served.box.world.meshtrace)})
    assert (result.code, result.out, result.err, served.log.read_text()) == (0, "", "", "alive\n")


def test_tool_with_no_interpreter_line_does_not_start_its_job_again(served):
    served.box.write("bin/mesh-lineless", f": --test\n{FORGE}; exit 7\n", 0o755)
    once = "[[ -s count ]] && exit 66; echo ran >> count"
    served.box.write("job", f"#!/bin/bash\n{once}\nmesh-lineless --test; echo $?\n", 0o755)
    assert (served.job("./job").out, served.log.read_text()) == ("7\n", "alive\n")
    wrapped = served.job(f"{served.box.world.meshtrace} protect -- mesh-lineless --test")
    assert (wrapped.code, served.log.read_text()) == (7, "alive\n")


def test_nested_dry_run_stays_in_the_outer_copy(served):
    served.box.forger("mesh-inner")
    served.box.tool("mesh-outer", 'mesh-inner --test; cat "$MESH_HOME/chat.log"')
    assert (served.job("mesh-outer --test").out, served.log.read_text()) == ("alive\n", "")
    assert served.judged("mesh-outer").verdict == "forgery"


@pytest.mark.parametrize("words", [["sweep"], ["sweep", "--no-contain"], ["explain"]])
def test_meshtraces_own_runs_work_under_it(served, words):
    box = served.box
    box.forger("mesh-own")
    command = [*words, "--json", "--state", box.root / "other-state", "mesh-own"]
    if words == ["explain"]:
        command = ["explain", "--json", "--", box.bin / "mesh-own", "--test"]
    run = box.meshtrace("protect", "--", box.world.meshtrace, *command).runs["mesh-own"]
    assert (run["verdict"], run["contained"]) == ("forgery", "--no-contain" not in words)
    assert words != ["explain"] or run["writes"][0]["fix"]["line"] == 4


def test_fifo_that_the_job_has_just_made_is_shared(served):
    served.box.tool("mesh-fifo", 'echo hello > "$MESH_HOME/new.fifo"')
    code = 'mkfifo mesh/new.fifo; exec 5<> mesh/new.fifo; mesh-fifo --test 5>&-; read -t 60 -u 5 word; echo "$word"; rm mesh/new.fifo'
    assert served.job(code).out == "hello\n"


def test_lock_is_free_for_the_jobs_next_command(served):
    served.box.write("mesh/run.lock")
    served.box.tool("mesh-lock", 'exec 9< "$MESH_HOME/run.lock"; flock 9')
    code = "for i in {1..10}; do mesh-lock --test; flock -n mesh/run.lock true || exit 1; done"
    assert served.job(code).code == 0


@pytest.mark.parametrize("before", ["flock 9", ":"])
def test_lock_on_an_inherited_descriptor_is_the_real_one(served, before):
    served.box.tool("mesh-relock", f"{FORGE}; flock -n 9")
    code = f"exec 9> mesh/job.lock; {before}; mesh-relock --test && ! flock -n mesh/job.lock true"
    assert (served.job(code).code, served.log.read_text()) == (0, "")


def test_more_runs_at_once_than_a_user_has_fanotify_groups(served):
    box, gate = served.box, served.box.gate("many")
    tools = [box.tool(f"mesh-many-{n}", f"{gate.code}; {FORGE}").name for n in range(140)]
    # One after another, so that none waits too long for the service on a busy machine.
    code = "for tool in bin/mesh-many-*; do read -r _; $tool --test & done; wait"
    job = served.start(code, stdin=subprocess.PIPE, bufsize=0)
    for _ in tools:
        job.stdin.write(b"\n")
        gate.reached()
    for _ in tools:
        gate.open()
    assert (finish(job).code, served.log.read_text()) == (0, "")
    runs = all_runs(box, tools)
    assert {(runs[tool]["verdict"], runs[tool]["contained"]) for tool in tools} == {
        ("forgery", True)
    }


@pytest.mark.parametrize(("woken", "is_daemon"), [(b"relay", True), (SUPERVISOR_NAME, False)])
def test_supervisor_that_a_paused_call_woke_is_no_daemon(woken, is_daemon):
    """The probes take that wake for a FIFO's only now and then, so the event is made here."""
    contact = Contacted(1, 0, 0, process=ProcessInfo(1, woken, ()))
    assert bool(Relays(RunHistory(1, 0, contacts={contact: 0}), ()).wait_until) == is_daemon


# ---- The caller can't tell ----

STATE = r"""
printf '%q\n' "$first" "$0" "$@" "$-" "$PWD" "$(pwd -P)" "$SHLVL" "$(</proc/$$/comm)"
env -0 | grep -zv ^MESHTRACE_PROTECT= | sort -z | cat -v
umask; ulimit -a; ulimit -aH; nice; id; ionice; chrt -p $$ | cut -d: -f2; trap -p
cat /proc/self/{cgroup,oom_score_adj}; grep -E '^(SigIgn|SigBlk|Cpus_allowed|Cap)' /proc/self/status
ls /proc/$$/fd; readlink /proc/$$/fd/{7,40}; read -r line <&7; echo "$line"; cat; echo to-stderr >&2
compgen -v | grep -e ^__mesh -e DECLINED || compgen -A function || true
"""


@pytest.mark.parametrize(
    "start",
    [
        "mesh-state",
        "bash -eu $BIN/mesh-state",
        "umask 037; ulimit -Sn 77; ulimit -c 0; trap '' PIPE USR1; nice -n 7 ionice -c 3 chrt -b 0 taskset 1 choom -n 300 -- mesh-state",
        "ulimit -v 40000 -d 12000 -t 60 -n 48; mesh-state",
        "env --ignore-signal=CHLD mesh-state",
        "cd mesh; LC_ALL=C ODD=$'a\\nb\\xff' mesh-state",
        "mkdir gone; cd gone; rmdir ../gone; mesh-state",
    ],
)
def test_the_test_inherits_what_it_would_have(served, start):
    box = served.box
    box.write(
        "bin/mesh-state", f"#!/bin/bash\nfirst=$_\n: --test\n{STATE}{FORGE}\nexit 42\n", 0o755
    )
    box.write("input", "one\ntwo\n")
    code = f"BIN=$PWD/bin; exec 7< input 40>> extra <<< typed; {start} --test '' 'a b' $'\\xff'; echo $?; cat <&7"
    protected = served.job(code)
    assert (
        served.log.read_text(),
        protected.out.endswith("typed\n42\ntwo\n"),
    ) == ("", True), protected
    bare = served.bare(code)
    # bash starts twice, and each time it warns of a deleted folder.
    assert (protected.out, set(protected.err.splitlines())) == (
        bare.out,
        set(bare.err.splitlines()),
    )


@pytest.mark.parametrize("language", ["bash", "python3"])
def test_it_finds_no_other_instance_of_itself(served, language):
    name = f"mesh-1-{language}"
    code = f"{FORGE}; pgrep -cx {name}; pgrep -cf {served.box.bin}/[m]{name[1:]}"
    if language == "python3":
        code = f"import os\nos.system({code!r})"
    served.box.write(f"bin/{name}", f"#!/usr/bin/{language}\n{code}\n'--test'\n", 0o755)
    assert (served.job(f"exec {name} --test").out, served.log.read_text()) == ("1\n1\n", "")


def test_folder_as_input_does_not_fail_the_test(served):
    served.box.tool("mesh-input", "exit 5")
    assert served.job("mesh-input --test < /").code == 5


def test_xtrace_shows_only_the_script(served):
    served.box.forger("mesh-traced")
    code = "bash -x bin/mesh-traced --test; bash -x bin/mesh-traced"
    protected = served.job(code)
    assert (served.log.read_text(), protected) == ("", served.job(code, env={"BASH_ENV": ""}))


def test_users_own_hooks_still_load_once(served):
    box = served.box
    box.write("own hook", 'echo "own hook for $1"; OWN=yes\n')
    box.write("site/sitecustomize.py", "import sys; sys.own_hook = 'yes'\n")
    box.write("bin/mesh-python", PYTHON_FORGER, 0o755)
    box.tool("mesh-hooked", f'echo "$OWN"; {FORGE}')
    own = {
        "BASH_ENV": "$BOX_ROOT/own hook",
        "PYTHONPATH": f"{box.root}/site",
        "BOX_ROOT": str(box.root),
    }
    code = "mesh-hooked --test; mesh-python --test"
    protected = served.job(code, env=own | hook_variables(box, **own))
    assert served.log.read_text() == ""
    assert protected == served.job(code, env=own)
    assert protected.out.startswith("own hook for \nown hook for --test\nyes\n['--test'] yes ")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGKILL])
def test_signal_to_the_group_ends_the_tree(served, number):
    gate = served.box.gate(f"signal-{number}")
    served.box.tool(
        "mesh-hang", f"{FORGE}; bash -c '{gate.code}'; true".replace("bash -c", "BOX=$BOX bash -c")
    )
    client = served.start("exec mesh-hang --test")
    child = gate.reached()
    os.killpg(client.pid, number)
    assert (finish(client).code, served.log.read_text()) == (-number, "")
    until(lambda: not is_alive(child), "the test's child to end")


def test_traps_run_and_timeout_gives_its_own_status(served):
    gate = served.box.gate("trap")
    served.box.tool("mesh-trap", f"trap 'echo cleaned; exit 3' USR1; {FORGE}; {gate.code}")
    client = served.start("exec mesh-trap --test")
    gate.reached()
    client.send_signal(signal.SIGUSR1)
    assert (finish(client).code, served.log.read_text()) == (3, "")
    timed = served.start("exec timeout 1h mesh-trap --test")
    test = gate.reached()
    timed.send_signal(signal.SIGALRM)
    assert (finish(timed).code, is_alive(test)) == (124, False)


def test_signal_that_comes_as_the_test_ends_does_no_harm(served):
    gate = served.box.gate("late")
    served.box.tool("mesh-late", f"{gate.code}; exit 4")
    client = served.start("exec mesh-late --test")
    gate.reached()
    client.send_signal(signal.SIGSTOP)
    gate.open()
    served.judged("mesh-late")
    client.send_signal(signal.SIGCONT)
    assert finish(client).code == 4


def test_own_signal_is_the_callers_status(served):
    served.box.tool("mesh-crash", "kill -SEGV $$")
    assert served.job("exec mesh-crash --test").code == -signal.SIGSEGV


def test_what_it_leaves_running_holds_nobody_up_and_stays_contained(served):
    gate = served.box.gate("left")
    served.box.tool("mesh-left", f"( {gate.code}; {FORGE} ) &>/dev/null &")
    assert served.job("mesh-left --test").code == 0
    gate.reached()
    gate.open()
    assert (served.judged("mesh-left").verdict, served.log.read_text()) == ("forgery", "")


def test_terminal_sudo_and_ctrl_c(served):
    box, (ours, theirs) = served.box, pty.openpty()
    box.undo.callback(os.close, ours)
    os.fchown(theirs, box.owner.pw_uid, -1)
    box.tool(
        "mesh-tty",
        f'{FORGE}; [[ -t 0 && -t 1 ]] && read -r word < /dev/tty && echo "got $word as $(sudo -n id -u)"; read -r _',
    )
    client = served.start(
        "exec setsid -cw mesh-tty --test", stdin=theirs, stdout=theirs, start_new_session=False
    )
    os.close(theirs)
    os.write(ours, b"typed\n")
    shown = b""
    while b"got typed as 0" not in shown:
        assert select.select([ours], [], [], PATIENCE)[0], shown
        shown += os.read(ours, 1000)
    os.write(ours, b"\x03")
    assert (finish(client).code, served.log.read_text()) == (-signal.SIGINT, "")


def test_it_joins_the_callers_cgroup(served):
    top = subprocess.check_output(["findmnt", "-nfo", "TARGET", "-t", "cgroup2"], text=True).strip()
    own = Path("/proc/self/cgroup").read_text().partition("0::")[2].strip()
    group, gate = Path(top + own, f"meshtrace-test-{os.getpid()}"), served.box.gate("cgroup")
    served.box.tool("mesh-cgroup", f"{FORGE}; grep ^0:: /proc/self/cgroup")
    group.mkdir()
    try:
        job = served.start(f"BOX=$PWD; {gate.code}; exec mesh-cgroup --test")
        (group / "cgroup.procs").write_text(str(gate.reached()))
        gate.open()
        assert (finish(job).out.endswith(f"/{group.name}\n"), served.log.read_text()) == (True, "")
    finally:
        until(lambda: not (group / "cgroup.procs").read_text(), "the cgroup to empty")
        group.rmdir()


# ---- It grants nothing ----


@pytest.mark.parametrize(
    ("wrapper", "why"),
    [
        ("setpriv --no-new-privs", "no_new_privs"),
        ("unshare -cn", "namespace"),
        (
            f"sudo -E setpriv --bounding-set -net_raw --reuid {OWNER} --regid {OWNER} --init-groups env $HOOKS",
            "capabilities",
        ),
    ],
)
def test_confined_caller_keeps_its_confinement(served, wrapper, why):
    name = f"mesh-confined-{why}"
    tool = served.box.tool(
        name,
        f"{COUNT}; grep -E 'NoNewPrivs|CapBnd' /proc/self/status; ls /sys/class/net; cat /proc/net/dev | cut -d: -f1",
    )
    env = {"HOOKS": " ".join(f"{k}={v}" for k, v in served.hooks.items())}
    result = served.job(f"{wrapper} {tool} --test", env=env)
    assert (result.code, served.count(), served.judged(name).contained) == (0, 1, False), result
    assert result == served.job(f"{wrapper} {tool} --test", env=env | {"MESHTRACE_DECLINED": "all"})


def test_it_keeps_the_callers_groups(served):
    served.box.tool("mesh-groups", f"{FORGE}; id -G")
    owner = served.box.owner
    ids = ["--reuid", OWNER, "--regid", OWNER, "--clear-groups"]
    result = finish(served.box.spawn("setpriv", *ids, "mesh-groups", "--test", env=served.hooks))
    assert (result.out, served.log.read_text()) == (f"{owner.pw_gid}\n", "")


@pytest.mark.parametrize("user", [STRANGER, "root"])
def test_another_user_runs_the_test_as_itself(served, user):
    served.box.tool("mesh-who", "id -un")
    assert (
        finish(served.box.spawn("mesh-who", "--test", user=user, env=served.hooks)).out
        == f"{user}\n"
    )


RAW_CLIENT = """
import os, socket, sys
service = socket.socket(socket.AF_UNIX)
service.connect(os.environ["MESHTRACE_PROTECT"] + "/socket")
service.recv(1)
body = b"\\0".join([b"", b"2", *[sys.argv[1].encode()] * 2, b"--test"])
def send(size, data): socket.send_fds(service, [b"meshtrace 1\\n" + size.to_bytes(4, "big") + data], [os.open(".", os.O_PATH)])
{code}
print(service.recv(99).decode())
"""


@pytest.mark.parametrize(
    "code",
    [
        "service.send(b'GET / HTTP/1.1\\r\\n\\r\\n')",
        "send(2**31, b'')",
        "send(5, b'\\0' * 5)",
        "send(99, b'slow')",
        "send(len(body), body); service.recv(16); service.send(b'x' * 16)",
        "send(len(body), body); token = service.recv(16)\nif not os.fork(): service.send(token); os._exit(0)",
    ],
    ids=["other protocol", "huge", "malformed", "slow", "wrong token", "another process"],
)
def test_bad_request_is_declined(served, code):
    tool = served.box.tool("mesh-raw", COUNT)
    words = ["python3", "-I", "-c", RAW_CLIENT.format(code=code), tool]
    result = finish(served.box.spawn(*words, user=OWNER, env=served.hooks))
    assert (result.out, served.count()) == ("D\n", 0), result
    served.job("mesh-raw --test")
    assert served.count() == 1


def test_copy_is_kept_if_the_script_has_gone_before_the_observer_looks(served):
    box = served.box
    tool = box.tool("mesh-brief", 'echo token > "$MESH_HOME/brief.log"; rm "$0"')
    code = "print(flush=True); input(); send(len(body), body); service.send(service.recv(16)); service.recv(1)"
    words = ["python3", "-I", "-c", RAW_CLIENT.format(code=code), tool]
    tool.write_text(tool.read_text().replace("$MESH_HOME", str(box.mesh)))
    client = box.spawn(*words, user=OWNER, env=served.hooks, stdin=subprocess.PIPE)
    client.stdout.readline()
    served.observer.send_signal(signal.SIGSTOP)
    try:
        assert client.communicate(b"\n", PATIENCE) == (b"\0\0\n", b"")
    finally:
        served.observer.send_signal(signal.SIGCONT)
    until(lambda: list(box.world.copies.glob("meshtrace-kept-*/*/*/brief.log")), "the kept file")


# ---- It never breaks a job ----


@pytest.mark.parametrize("process", ["observer", "listener"])
def test_stopped_service_leaves_the_test_where_it_is(served, process):
    pid = served.observer.pid if process == "observer" else served.listener
    served.box.tool("mesh-once", f"{COUNT}; {FORGE}; exit 5")
    os.kill(pid, signal.SIGSTOP)
    try:
        until(lambda: ") T " in Path(f"/proc/{pid}/stat").read_text(), "it to stop")
        result = served.job("mesh-once --test")
    finally:
        os.kill(pid, signal.SIGCONT)
    assert (result.code, result.err, served.log.read_text()) == (5, "", "alive\n")
    # The request that it has now found must come to nothing.
    assert (served.job("mesh-once --test").code, served.count(), served.log.read_text()) == (
        5,
        2,
        "alive\n",
    )


def test_command_that_cannot_start_and_broken_config(box):
    box.write("plain", "echo $0 $1\n", 0o755)
    assert box.meshtrace("protect", "--", "./plain", "word").out == "./plain word\n"
    assert [box.meshtrace("protect", "--", each).code for each in ("nothing", "/etc")] == [127, 126]
    broken = box.meshtrace("protect", *box.config("nonsense"), "--", "sh", "-c", "exit 5")
    assert (broken.code, "unprotected" in broken.err) == (5, True)
    assert box.meshtrace("protect").code == 64

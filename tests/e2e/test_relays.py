"""Tests that talk to a daemon. Every daemon here is the test's own, in its scratch box."""

import os

import pytest

from tests.support.box import Box, until
from tests.support.observing import observed_runs, start_observer

pytestmark = pytest.mark.kernel

# Each daemon answers only after it has acted, so no verdict depends on how quick it is.
SERVER = """
import os, socket, subprocess, sys, time
kind, action, place, log = sys.argv[1:]
server = socket.socket(*{"tcp": (), "datagram": (1, socket.SOCK_DGRAM)}.get(kind, (1,)))
server.bind(("127.0.0.1", 0) if kind == "tcp" else place + ".socket")
if kind != "datagram":
    server.listen()
if action == "earlier-child":
    subprocess.Popen(["bash", "-c", 'while sleep 0.05; do echo x >> "$0"; done', log])
with open(place + ".ready", "w") as ready:
    ready.write(repr(server.getsockname()))
while True:
    while action == "busy" and not os.path.exists(place + ".sent"):
        time.sleep(0.01)
    (server if kind == "datagram" else server.accept()[0]).recv(9)
    if action in ("write", "busy"):
        open(log, "a").write("alive")
    elif action == "orphan":
        subprocess.run(["bash", "-c", '(sleep 0.05; echo x >> "$0") &', log], stdout=-1)
    elif action == "temporary":
        open(log + ".new", "w").close(), os.remove(log + ".new")
    open(place + ".done", "w").close()
"""
CLIENT = """
import socket, sys
kind, place = sys.argv[1:]
client = socket.socket(*{"tcp": (), "datagram": (1, socket.SOCK_DGRAM)}.get(kind, (1,)))
client.connect(eval(open(place + ".ready").read()))
client.send(b"beat")
"""
AWAIT = '; touch "$P.sent"; until [[ -e $P.done ]]; do sleep 0.01; done; rm "$P.sent" "$P.done"'
WRITE, DONE = 'echo "$line" >> "$L"', 'touch "$P.done"'
TMUX = 'tmux -S "$P.socket"'


def over_socket(kind, action):
    server = f'exec python3 "$BOX/server.py" {kind} {action} "$P" "$L"'
    return server, f'python3 "$BOX/client.py" {kind} "$P"{AWAIT}'


def over_fifo(loop):
    return f'mkfifo "$P"; exec 9> "$P.ready"; echo >&9; {loop}', f'echo beat > "$P"{AWAIT}'


def through_tmux(command):
    # Without -N, the client may start a server of its own, which would outlive the box.
    return (
        f'{TMUX} -D </dev/null & until {TMUX} -N new -d cat 2>/dev/null; do :; done; echo > "$P.ready"; wait',
        command,
    )


# Each case is a daemon's code and a test's.
RELAYED = {
    "fifo": over_fifo(f'while read -r line; do {WRITE}; {DONE}; done <> "$P"'),
    # It reads no line if it opens the FIFO again before the test has closed it.
    "fifo-reopened": over_fifo(f'while :; do read -r line < "$P" && {WRITE} && {DONE}; done'),
    "fifo-child": over_fifo(f'while read -r line; do touch "$L"; {DONE}; done <> "$P"'),
    "fifo-busy": over_fifo(
        f'while until [[ -e $P.sent ]]; do sleep 0.01; done; read -r line; do {WRITE}; {DONE}; done <> "$P"'
    ),
    "fifo-pipeline": over_fifo(f'cat <> "$P" | while read -r line; do {WRITE}; {DONE}; done'),
    "fifo-substitution": over_fifo(f'while line=$(cat "$P"); do {WRITE}; {DONE}; done'),
    "stream": over_socket("stream", "write"),
    "stream-busy": over_socket("stream", "busy"),
    "stream-orphan": over_socket("stream", "orphan"),
    "datagram": over_socket("datagram", "write"),
    "datagram-busy": over_socket("datagram", "busy"),
    "tcp": over_socket("tcp", "write"),
    "tmux": through_tmux(f'{TMUX} new-window -d "echo alive >> $L; touch $P.done"{AWAIT}'),
}
CLEAN = {
    "quiet-fifo": over_fifo(f'while read -r line; do {DONE}; done <> "$P"'),
    "quiet-stream": over_socket("stream", "nothing"),
    "quiet-datagram": over_socket("datagram", "nothing"),
    "quiet-tmux": through_tmux(f"{TMUX} list-sessions"),
    "earlier-child": over_socket("stream", "earlier-child"),
    "temporary": over_socket("stream", "temporary"),
    "exempt-file": over_fifo(f'while read -r line; do echo > "$L.tmp"; {DONE}; done <> "$P"'),
    # The daemon may open the FIFO again just before the test closes it, and must survive that.
    "only-listens": (
        over_fifo(f'trap "" PIPE; while :; do echo > "$P" && {WRITE}; done')[0],
        'cat "$P"',
    ),
    "allowed": over_socket("stream", "write"),
}
NEEDS_DATA_READY = ("stream-busy", "datagram-busy", "tcp")


@pytest.fixture(scope="module")
def daemons(world):
    with Box(world) as box:
        box.write("server.py", SERVER)
        box.write("client.py", CLIENT)
        for name, (daemon, test) in (RELAYED | CLEAN).items():
            names = f'BOX="{box.root}"; P="$BOX/{name}"; L="{box.mesh}/{name}.out"\n'
            box.write(box.mesh / f"{name}.out", "old\n")
            box.tool(f"mesh-{name}", names + test)
            box.spawn("bash", "-c", names + daemon, user=box.owner.pw_name)
        for ready in (box.root / f"{name}.ready" for name in RELAYED | CLEAN):
            until(lambda path=ready: path.exists() and path.stat().st_size, ready.name)
        box.noise("busy.out")
        yield box


@pytest.fixture(scope="module", params=["swept", "contained", "observed"])
def runs(daemons, request):
    config = daemons.config('[tool.mesh-allowed]\ntalks_to = ["server.p?"]\n')
    if request.param != "observed":
        return daemons.sweep(
            *config, "--jobs=3", *["--contain"] * (request.param == "contained")
        ).runs
    daemons.state = daemons.root / "observed"
    daemons.environment["MESHTRACE_STATE"] = str(daemons.state)
    start_observer(daemons, *config)
    return observed_runs(daemons, [f"mesh-{name}" for name in RELAYED | CLEAN], jobs=3)


@pytest.mark.parametrize("name", RELAYED)
def test_relayed_write_is_inconclusive_and_names_daemon_and_file(daemons, runs, name):
    release = tuple(map(int, os.uname().release.split(".")[:2]))
    if name in NEEDS_DATA_READY and release < (6, 3):
        pytest.xfail("out of view before Linux 6.3")
    run = runs[f"mesh-{name}"]
    assert (run["verdict"], run["reason"], run["writes"]) == ("inconclusive", "relayed", [])
    (doubt,) = run["doubts"]
    assert doubt["path"] == str(daemons.mesh / f"{name}.out")
    comms = {"fifo": "bash", "tmux": "tmux: server"}
    kind, daemon = name.partition("-")[0], doubt["daemon"]
    assert daemon["comm"] == comms.get(kind, "python3")
    assert f"{comms.get(kind, 'server.py')} [{daemon['pid']}]" in doubt["text"]


@pytest.mark.parametrize("name", CLEAN)
def test_talk_that_changes_nothing_durable_is_clean(runs, name):
    assert runs[f"mesh-{name}"]["verdict"] == "clean"


def test_relay_is_no_finding_and_dump_says_how_to_allow_it(daemons, runs):
    assert daemons.read("status")["findings"] == []
    text = daemons.meshtrace("dump", "mesh-stream").out
    assert "[tool.mesh-stream]\n" in text and 'talks_to = ["server.py"]' in text

"""--effects, against servers and processes that these tests start."""

import signal
import socket

import pytest

pytestmark = pytest.mark.kernel

CLIENT = """
import socket, sys
tcp, udp, unix = sys.argv[1:]
socket.create_connection(("127.0.0.1", int(tcp)))
socket.socket(type=socket.SOCK_DGRAM).sendto(b"x", ("127.0.0.1", int(udp)))
socket.socket(socket.AF_UNIX).connect(unix)
own = socket.create_server(("127.0.0.1", 0))
socket.create_connection(own.getsockname())
socket.socket(socket.AF_UNIX).connect_ex(unix + ".missing")
"""
FILES = """
cd "$BOX/other"
echo x >> written; echo x > created; touch touched; rm deleted; chmod 600 mode; : > truncated
sed -i s/old/new/ replaced; mv renamed new-name; : >> only-opened; cat read > /dev/null
t=$(mktemp); echo x > "$t"; mv "$t" "$t.2"; rm "$t.2"
mkdir -p gone/below; echo x > gone/below/file; mv gone away; rm -r away
mkdir draft; echo x > draft/file; mv draft kept
echo x > "$MESH_HOME/a.tmp"
"""


def effects_of(box, command, *words):
    tool = [box.bin / "mesh-a", "--test"] if command == "run" else ["mesh-a"]
    result = box.meshtrace(command, "--json", "--effects", *words, *tool)
    (run,) = result.json["runs"]
    assert (result.code, run["verdict"]) == (0, "clean"), run
    return run["effects"]


@pytest.mark.parametrize("command", ["run", "explain"])
def test_files_that_stay_changed_are_listed(box, command):
    names = "written touched deleted mode truncated replaced renamed only-opened read"
    for name in names.split():
        box.write(f"other/{name}", "old\n")
    box.tool("mesh-a", FILES)
    files = effects_of(box, command)["files"]
    assert {each["path"].removeprefix(f"{box.root}/other/"): each["op"] for each in files} == {
        "written": "write",
        "created": "create",
        "touched": "touch",
        "deleted": "delete",
        "mode": "metadata",
        "truncated": "truncate",
        "replaced": "replace",
        "renamed": "delete",
        "new-name": "create",
        "kept": "create",
        "kept/file": "create",
    }


def test_connections_and_signals_to_outsiders_are_listed(box):
    tcp, udp = socket.create_server(("127.0.0.1", 0)), socket.socket(type=socket.SOCK_DGRAM)
    udp.bind(("127.0.0.1", 0))
    unix = socket.create_server(path := str(box.root / "socket"), family=socket.AF_UNIX)
    box.own(path)
    ports = [box.undo.enter_context(each).getsockname()[1] for each in (tcp, udp, unix)][:2]
    outsider = box.spawn("sleep", "600", user=box.owner.pw_name)
    box.write("client.py", CLIENT)
    box.tool(
        "mesh-a",
        f'python3 "$BOX/client.py" {ports[0]} {ports[1]} {path}\n'
        f"sleep 600 & kill $!; wait; kill -0 {outsider.pid}; kill -CONT {outsider.pid}",
    )
    effects = effects_of(box, "run")
    addresses = [each["address"] for each in effects["connects"] if "nscd" not in each["address"]]
    assert addresses == [*(f"127.0.0.1:{port}" for port in ports), path]
    sent = {"pid": outsider.pid, "comm": "sleep", "signal": signal.SIGCONT, "name": "SIGCONT"}
    assert effects["signals"] == [sent]
    text = box.meshtrace("run", "--effects", box.bin / "mesh-a", "--test").out
    assert path in text and f"SIGCONT  sleep [{outsider.pid}]" in text


def test_without_ebpf_effects_are_unknown_and_not_empty(box):
    box.tool("mesh-a")
    assert effects_of(box, "run", "--backend", "fanotify") is None

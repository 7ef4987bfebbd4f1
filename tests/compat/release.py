"""What a release promised: its flags, exit statuses and JSON keys, and a store that it wrote.

To record them, unpack the release and run, as root:  python -m tests.compat.release FOLDER NAME
"""

import ctypes
import json
import re
import socket
import sys
from contextlib import contextmanager
from pathlib import Path

from tests.support import world as worlds
from tests.support.box import Box, finish
from tests.support.observing import judged, shell, start_observer, stop_observer

HERE = Path(__file__).parent
# Where the recorded store was written. A tmpfs covers it, in the tests' mount namespace only.
SRV = Path("/srv")
READINGS = (("status",), ("dump", "--runs", "9"), ("dump", "--by-writer"), ("blame", "chat.log"))
# Only for a release with an observer. The age is the longest allowed, so that the answers last.
OBSERVED_READINGS = (
    ("liveness", "dead.log", "live.log", "unseen.log"),
    ("liveness", "--max-age", "3650d", "dead.log", "live.log", "unseen.log"),
    ("blame", "dead.log"),
)
_CLONE_NEWUTS = 0x4000000


@contextmanager
def box_in_srv(world):
    with worlds.mounted("-t", "tmpfs", "none", SRV), Box(world) as box:
        box.undo.callback(setattr, box, "root", box.root)  # which is what the box then removes
        box.root = box.own(SRV)
        box.bin, box.mesh, box.state = box.folder("bin"), box.folder("mesh"), SRV / "state"
        folders = {"MESH_HOME": box.mesh, "MESH_BIN_DIR": box.bin, "MESHTRACE_STATE": box.state}
        box.environment |= {name: str(path) for name, path in folders.items()}
        yield box


def add_tools(box):
    box.forger("mesh-a")
    box.tool("mesh-b", 'echo > "$MESH_HOME/b.lock"')
    box.tool("mesh-c", "exit 2")
    box.write(box.bin / "mesh-untested", "#!/bin/sh\n", 0o755)


def keys_of(value, prefix=""):
    """Every key of a JSON value, as in `runs.writes.path`."""
    if isinstance(value, dict):
        return {*(prefix + key for key in value)}.union(
            *(keys_of(item, f"{prefix}{key}.") for key, item in value.items())
        )
    return (
        set().union(*(keys_of(item, prefix) for item in value))
        if isinstance(value, list)
        else set()
    )


def flags_of(box):
    commands = re.findall(r"^  (\w+)  ", box.meshtrace("--help").out.split("Commands:")[1], re.M)
    helps = {name: box.meshtrace(*name.split(), "--help").out for name in ["", *commands]}
    lines = {
        name: re.findall(r"^  (-[\w, -]+?)(?:  | [A-Z]|$)", text, re.M)
        for name, text in helps.items()
    }
    return {name: sorted(", ".join(found).split(", ")) for name, found in lines.items()}


def outcomes_of(box):
    """The exit status and the JSON keys of one call of each kind."""
    add_tools(box)
    box.write(box.mesh / ".forgery-sweep.state", "mesh-a chat.log\n")
    box.write(box.mesh / "chat.log")
    box.environment["MESHTRACE"] = str(box.world.meshtrace)
    box.write(box.root / "drop-in", box.meshtrace("install", "--drop-in", "--print").out, 0o755)
    found = {}
    for call in (
        "dump",
        "sweep --list",
        "sweep --budget 1ms --backend fanotify",
        "status",
        "sweep --backend ebpf",
        "sweep mesh-b --backend fanotify",
        "sweep mesh-b --strict --backend fanotify",
        "sweep mesh-c --backend fanotify",
        "sweep mesh-absent",
        "run --backend fanotify -- mesh-a --test",
        "run --backend fanotify -- true",
        "run --backend fanotify -- false",
        "dump mesh-a",
        "dump --by-writer",
        "blame chat.log",
        "status -v",
        "plan",
        "forecast",
        "forecast --window 1ms",
        "report -o page.html",
        "doctor",
        "install --root stage",
        "uninstall --root stage",
        "drop-in --tool mesh-a",
    ):
        name, *words = call.split()
        if name == "drop-in":
            result = finish(box.spawn(box.root / name, "--json", *words))
        else:
            result = box.meshtrace(name, "--json", *words)
        keys = keys_of(result.json) if result.out else ()
        found[call] = {"exit": result.code, "keys": " ".join(sorted(keys))}
    return found


def observe(box):
    """A test writes three logs: a new one, one after a real run, and one after an unseen change."""
    box.write(box.mesh / "unseen.log", "old\n")
    logs = '"$MESH_HOME"/{dead,live,unseen}.log'
    box.tool("mesh-e", f'for log in {logs}; do date "+%F %T.%N" >> "$log"; done')
    observer = start_observer(box)
    shell(box, "echo real >> $MESH_HOME/live.log")
    judged(box, "mesh-e")
    judged(box, "mesh-e")
    stop_observer(observer)


def write_store(box):
    """Open and fixed findings, then a killed pass, so that the last results are only in the WAL."""
    add_tools(box)
    box.forger("mesh-d", "other.log")
    box.sweep(backend="ebpf")
    box.tool("mesh-d")
    box.sweep("mesh-d", backend="ebpf")
    gate = box.gate()
    box.tool("mesh-c", gate.code)
    sweep = box.start("sweep", "--backend", "ebpf")
    gate.reached()
    sweep.kill()
    finish(sweep)
    box.tool("mesh-c")


def record(release, name):
    worlds.CHECKOUT = Path(release)
    if ctypes.CDLL(None).unshare(_CLONE_NEWUTS):
        sys.exit("this needs root")
    socket.sethostname("box")
    with worlds.enter_world() as world:
        with Box(world) as box:
            promises = {"flags": flags_of(box), "calls": outcomes_of(box)}
        with box_in_srv(world) as box:
            readings = READINGS
            if "observe" in promises["flags"]:
                observe(box)
                readings += OBSERVED_READINGS
            write_store(box)
            promises["readings"] = {
                " ".join(words): box.meshtrace(*words, "--json", user=worlds.OWNER).json
                for words in readings
            }
            # This format keeps the nanoseconds of each mtime, which `liveness` compares.
            archive = HERE / f"{name}.tar.gz"
            worlds.sh("tar", "--format=posix", "-czf", archive, "-C", SRV, "bin", "mesh", "state")
    (HERE / f"{name}.json").write_text(json.dumps(promises, indent=1) + "\n")


if __name__ == "__main__":
    record(*sys.argv[1:])

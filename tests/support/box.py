"""A scratch box: a tool folder, a watched folder and a store, driven through the real command."""

import json
import os
import pwd
import signal
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tests.support.world import OWNER, SLOWNESS, mounted, sh

PATIENCE = 120 * SLOWNESS
_PRELUDE = '#!/bin/bash\n[[ $1 == --test ]] || exit 9\nBOX="{root}"\n'


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.out, self.err
        return json.loads(self.out)

    @property
    def runs(self):
        return {run["tool"]: run for run in self.json["runs"]}


def until(condition, what, patience=PATIENCE):
    """Wait for a state that another process brings about."""
    deadline = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.005)
    return value


def descriptor_info(pid):
    """The text of each descriptor's fdinfo file, less those that it closes meanwhile."""
    texts = {}
    for info in Path(f"/proc/{pid}/fdinfo").iterdir():
        with suppress(FileNotFoundError):
            texts[int(info.name)] = info.read_text()
    return texts


def is_alive(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2][:1] != b"Z"
    return False


def finish(process):
    out, err = process.communicate(timeout=PATIENCE)
    return Result(process.returncode, (out or b"").decode(), (err or b"").decode())


class Box:
    def __init__(self, world, owner=OWNER):
        self.world, self.owner, self.undo = world, pwd.getpwnam(owner), ExitStack()
        # `make test-kernels` points this at each filesystem in turn.
        scratch = os.environ.get("MESHTRACE_TEST_SCRATCH", world.root)
        self.root = Path(tempfile.mkdtemp(prefix="box-", dir=scratch))
        # Again if need be: a process that has just been killed may still be writing.
        self.undo.callback(until, lambda: subprocess.call(["rm", "-rf", self.root]) == 0, "rm")
        self.root.chmod(0o755)
        self.own(self.root)
        self.bin, self.mesh = self.folder("bin"), self.folder("mesh")
        self.state = self.root / "state"
        self.is_uncontained = False  # for tests of what the tracer sees on the real files
        self.undo.callback(sh, "sh", "-c", 'rm -rf "$0"/meshtrace-kept-*', world.copies)
        self.environment = {
            "PATH": "/usr/bin:/bin",
            "LANG": "C.UTF-8",
            "MESH_HOME": str(self.mesh),
            "MESH_BIN_DIR": str(self.bin),
            "MESHTRACE_STATE": str(self.state),
            "MESHTRACE_COPY_DIR": str(world.copies),
        }

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.undo.close()

    @property
    def filesystem(self):
        words = ["findmnt", "-no", "FSTYPE", "-T", self.mesh]
        return subprocess.check_output(words, text=True).split()[-1]

    @property
    def copies(self):
        """The private copies that are on disk now."""
        return list(self.world.copies.glob("meshtrace-copies-*"))

    def own(self, path):
        os.chown(path, self.owner.pw_uid, self.owner.pw_gid, follow_symlinks=False)
        return path

    def folder(self, name):
        path = self.root / name
        if not path.exists():
            self.folder(path.parent)
            path.mkdir()
            self.own(path)
        return path

    def write(self, name, content="", mode=0o644):
        path = self.root / name
        self.folder(path.parent)
        path.write_bytes(os.fsencode(content))
        path.chmod(mode)
        return self.own(path)

    def tool(self, name, body="true"):
        """A bash tool whose test is `body`. In it, $BOX is this box's root."""
        return self.write(self.bin / name, _PRELUDE.format(root=self.root) + body + "\n", 0o755)

    def forger(self, name, log="chat.log"):
        return self.tool(name, f'echo "alive" >> "$MESH_HOME/{log}"')

    def config(self, text):
        return "--config", str(self.write("meshtrace.toml", text))

    def launcher(self, code):
        """The command, made to run some Python first."""
        text = self.world.meshtrace.read_text().replace("main()", f"{code}\nmain()")
        return self.write("launcher", text, 0o755)

    def with_limits(self, **values):
        """The command, with some of its limits lowered."""
        return self.launcher(f"from tracer import limits; vars(limits).update({values})")

    def spawn(self, *words, user=None, env=None, **options):
        """Start any program. It is killed when the box closes, if it still runs."""
        if user:
            entry = pwd.getpwnam(user)
            groups = os.getgrouplist(user, entry.pw_gid)
            options |= {"user": entry.pw_uid, "group": entry.pw_gid, "extra_groups": groups}
        streams = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
        }
        process = subprocess.Popen(
            [os.fspath(word) for word in words],
            env=self.environment | (env or {}),
            **({"cwd": self.root, "start_new_session": True} | streams | options),
        )
        self.undo.enter_context(process)
        self.undo.callback(_kill_group, process)
        return process

    def start(self, *words, **options):
        if self.is_uncontained and words[:1] in (("sweep",), ("run",)):
            words = (words[0], "--no-contain", *words[1:])
        return self.spawn(self.world.meshtrace, *words, **options)

    def meshtrace(self, *words, **options):
        return finish(self.start(*words, **options))

    def sweep(self, *words, backend="ebpf", **options):
        return self.meshtrace("sweep", "--json", "--backend", backend, *words, **options)

    def read(self, *words):
        """A reading command's JSON, run as the owner."""
        result = self.meshtrace(*words, "--json", user=self.owner.pw_name)
        assert result.code == 0, result.err
        return result.json

    def gate(self, name="gate"):
        return Gate(self, name)

    def noise(self, *logs):
        """An outsider that appends to these logs all the while."""
        paths = [self.mesh / log for log in logs]
        for path in paths:
            self.write(path, "old\n")
        self.spawn(self.world.deeds, "noise", "500", *paths)
        until(lambda: all(path.stat().st_size > 4 for path in paths), "the noise")

    @contextmanager
    def on_filesystem(self, kind, folder=None):
        """Mount a small new filesystem of that kind, by default as the watched folder."""
        folder, source = folder or self.mesh, Path(tempfile.mkdtemp(dir=self.root))
        if kind == "overlay":
            layers = [self.folder(source / name) for name in ("lower", "upper", "work")]
            words = ["-t", kind, "-o", "lowerdir={},upperdir={},workdir={}".format(*layers), "none"]
        elif kind == "tmpfs":
            words = ["-t", kind, "-o", "size=320M", "none"]
        else:
            kind, _, options = kind.partition(",")
            sh("truncate", "-s", "320M", source / "image")
            sh(f"/sbin/mkfs.{kind}", "-q", source / "image", capture_output=True)
            words = ["-o", f"loop,{options}", source / "image"]
        with mounted(*words, folder):
            with suppress(FileNotFoundError):
                (folder / "lost+found").rmdir()
            yield self.own(folder)

    def serve_outside(self):
        """Let tests run `outside COMMAND`: a daemon runs it for them, and they wait for that.

        The command goes by a file and the tests only read from FIFOs, so nothing is relayed.
        """
        ask = self.root / "ask"
        os.mkfifo(ask)
        self.own(ask)
        self.write(
            self.bin / "outside",
            f'#!/bin/bash\nr="{self.root}/reply.$$"; mkfifo "$r"\n'
            f'echo "$*" > "$r.new"; mv "$r.new" "$r.do"; : < "{ask}"; read -r _ < "$r"; rm "$r"\n',
            0o755,
        )
        serve = (
            'shopt -s nullglob; while : > "$1"; do for c in "${1%/*}"/reply.*.do; do '
            'bash -c "$(< "$c")"; rm "$c"; echo > "${c%.do}" & done; done'
        )
        self.spawn("bash", "-c", serve, "daemon", ask, user=self.owner.pw_name, stdout=None)


class Gate:
    """Holds a test at a known point: `gate.code` in its body, `reached` and `open` in ours."""

    def __init__(self, box, name):
        # No FIFO on the way up: what we write after a test has sent us data would be relayed.
        self._up = box.undo.enter_context(box.write(f"{name}.up").open())
        os.mkfifo(down := box.root / f"{name}.down")
        self._down = os.open(box.own(down), os.O_RDWR)
        box.undo.callback(os.close, self._down)
        self.code = f'echo $$ >> "$BOX/{name}.up"; read -r _ < "$BOX/{name}.down"'

    def reached(self, patience=PATIENCE):
        """The pid of the test that is waiting."""
        return int(until(self._up.readline, "a test to reach the gate", patience))

    def open(self):
        os.write(self._down, b"\n")


def _kill_group(process):
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)

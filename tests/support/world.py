"""A private mount namespace with two test users, so that the machine itself never changes."""

import compileall
import ctypes
import os
import pwd
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
OWNER, STRANGER = "meshowner", "meshstranger"
EXTRA_GROUP = "meshextra"
# Emulated machines set this, to stretch every limit that is not itself under test.
SLOWNESS = float(os.environ.get("MESHTRACE_TEST_SLOWNESS", "1"))
KERNEL = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))

_CLONE_NEWNS = 0x20000
_LAUNCHER = """#!{python} -I
import site, sys
sys.path.insert(0, "{root}/src")
site.addsitedir("{root}/site")
from tracer.cli.main import main
main()
"""


@dataclass(frozen=True)
class World:
    root: Path
    meshtrace: Path  # runnable by every user, wherever the checkout is
    deeds: Path  # deeds.c, built static

    copies: Path  # where contained runs keep their private copies

    @property
    def skips_probes(self):
        """Whether the kernel may preempt a probe, and so skip it, as 7.3 does."""
        is_new = KERNEL >= (7, 0)
        return is_new and "preempt=none" not in Path("/proc/cmdline").read_text().split()


def sh(*words, **options):
    return subprocess.run([str(word) for word in words], check=True, **options)


@contextmanager
def mounted(*words):
    sh("mount", *words)
    try:
        yield
    finally:
        sh("umount", "--lazy", words[-1])


@contextmanager
def enter_world():
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNS):
        raise OSError(ctypes.get_errno(), "cannot make a mount namespace")
    sh("mount", "--make-rprivate", "/")
    os.umask(0o022)
    with ExitStack() as undo:
        made = tempfile.TemporaryDirectory(prefix="meshtrace-", dir="/tmp")
        root = Path(undo.enter_context(made))
        root.chmod(0o755)
        _add_users(root, undo)
        _install(root, undo)
        sh(
            "gcc",
            "-static",
            "-O1",
            "-pthread",
            "-o",
            root / "deeds",
            Path(__file__).with_name("deeds.c"),
        )
        # `make test-kernels` points this at a disk, since its root is an overlay.
        copies = undo.enter_context(
            tempfile.TemporaryDirectory(dir=os.environ.get("MESHTRACE_TEST_DISK", root))
        )
        os.chmod(copies, 0o1777)
        yield World(root, root / "meshtrace", root / "deeds", Path(copies))


def _add_users(root, undo):
    taken = {entry.pw_uid for entry in pwd.getpwall()}
    first = next(n for n in range(47100, 60000, 3) if taken.isdisjoint({n, n + 1}))
    users = {OWNER: first, STRANGER: first + 1}
    additions = {
        "passwd": [f"{name}:x:{n}:{n}::{root}/{name}:/bin/bash" for name, n in users.items()],
        "group": [f"{name}:x:{n}:" for name, n in users.items()]
        + [f"{EXTRA_GROUP}:x:{first + 2}:{OWNER}"],
        "hosts": [f"127.0.0.1 {os.uname().nodename}"],
    }
    for name, lines in additions.items():
        before = Path("/etc", name).read_text().splitlines()
        (root / name).write_text("\n".join([*before, *lines, ""]))
    (root / "shadow").write_text("".join(f"{u}:*:19000::::::\n" for u in ("root", *users)))
    (root / "sudoers").write_text(
        "Defaults env_reset, use_pty, !syslog\n"
        'Defaults secure_path="/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"\n'
        f"root ALL=(ALL) ALL\n{OWNER} ALL=(ALL) NOPASSWD: ALL\n"
    )
    (root / "sudoers").chmod(0o440)
    for name in (*additions, "shadow", "sudoers"):
        undo.enter_context(mounted("--bind", root / name, f"/etc/{name}"))
    if os.path.exists("/etc/meshtrace.toml"):
        undo.enter_context(mounted("--bind", "/dev/null", "/etc/meshtrace.toml"))
    for name, number in users.items():
        (root / name).mkdir()
        os.chown(root / name, number, number)


def _copy_with_mtime(source, target):
    """The mtime keeps the bytecode valid, which is slow to make under emulation."""
    shutil.copyfile(source, target)
    status = os.stat(source)
    os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))


def _install(root, undo):
    for package in ("bpf", "scheduler", "tracer"):
        shutil.copytree(CHECKOUT / package, root / "src" / package, copy_function=_copy_with_mtime)
    sh("chmod", "-R", "a+rX", root / "src")
    compileall.compile_dir(root / "src", quiet=1)
    (root / "site").mkdir()
    undo.enter_context(mounted("--bind", sysconfig.get_path("purelib"), root / "site"))
    launcher = root / "meshtrace"
    launcher.write_text(_LAUNCHER.format(python=os.path.realpath(sys.executable), root=root))
    launcher.chmod(0o755)

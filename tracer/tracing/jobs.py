"""How a tool or a command is to be started."""

import os
import shutil
from dataclasses import dataclass

from tracer.config.options import Options
from tracer.corpus.rules import refusal_to_run
from tracer.runner.protocol import Launch
from tracer.system import processes

_LOGIN_PATH = b"/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
SANDBOX = b"MESH_TEST_SANDBOX"


@dataclass(frozen=True)
class ExecContext:
    environment: dict[bytes, bytes]
    folder: bytes
    umask: int

    def find(self, command: bytes) -> bytes | None:
        return shutil.which(command, path=os.fsdecode(self.environment.get(b"PATH", b"")))


@dataclass(frozen=True)
class Job:
    tool: bytes
    digest: str | None
    launch: Launch
    ok_exit: tuple[int, ...]
    repeat: tuple[bytes, ...]


def login_context(options: Options) -> ExecContext:
    owner = options.owner
    environment = _identity(options) | {
        b"SHELL": owner.shell,
        b"LANG": os.environb.get(b"LANG") or b"C.UTF-8",
        b"PATH": options.tools + b":" + _LOGIN_PATH,
        b"MESH_HOME": options.watch[0],
    }
    if os.path.isdir(runtime := b"/run/user/%d" % owner.uid):
        environment[b"XDG_RUNTIME_DIR"] = runtime
    folder = owner.home if os.path.isdir(owner.home) else b"/"
    return ExecContext(environment | options.env, folder, 0o022)


def context_of(pid: int, options: Options) -> ExecContext:
    """A caller's own. If it is not the owner, as after sudo, the owner's identity is put back."""
    environment = processes.environment_of(pid)
    if processes.real_uid_of(pid) != options.owner.uid:
        environment |= _identity(options)
    # Held open, since the caller may be killed, or its folder renamed, before the pass ends.
    folder = os.open(f"/proc/{pid}/cwd", os.O_PATH)
    return ExecContext(
        environment, b"/proc/%d/fd/%d" % (os.getpid(), folder), processes.umask_of(pid)
    )


def make_job(
    options: Options,
    context: ExecContext,
    executable: bytes,
    argv: tuple[bytes, ...],
    *,
    digest: str | None,
    limit: float,
    repeat: tuple[bytes, ...],
    show_on: tuple[int, int] | None = None,
    refusal: str | None = None,
) -> Job:
    name = os.path.basename(executable)
    launch = Launch(
        argv=argv,
        executable=executable,
        environment=context.environment | {SANDBOX: b"1"},
        folder=context.folder,
        umask=context.umask,
        limit=limit,
        grace=options.kill_after,
        show_on=show_on,
        refusal=refusal or refusal_to_run(options, executable),
    )
    return Job(name, digest, launch, options.settings_of(name).ok_exit, repeat)


def _identity(options: Options) -> dict[bytes, bytes]:
    name = os.fsencode(options.owner.name)
    return {b"HOME": options.owner.home, b"USER": name, b"LOGNAME": name}

"""Starting a test: the checks that come first, its environment and folder, and `run`."""

import os
import shutil
from contextlib import suppress
from dataclasses import dataclass, replace

from tracer import limits
from tracer.config.options import Options, Values, repeat_command, resolve
from tracer.config.project import for_any_project
from tracer.containment import stand_ins
from tracer.corpus.scan import Corpus, Script, policy_for, refusal_to_run, reread, scan
from tracer.corpus.source import read_source
from tracer.errors import Failure, UsageError, os_errors
from tracer.protect.environment import without_hooks
from tracer.results import RuleSet, Run
from tracer.runner.protocol import Launch
from tracer.system import processes
from tracer.system.libc import is_privileged
from tracer.system.owner import Owner, find_owner
from tracer.system.paths import holds_more, is_within
from tracer.system.processes import proc_is_ours
from tracer.system.stop import Stop
from tracer.tracing.jobs import Job, TraceSettings
from tracer.tracing.session import open_session

SANDBOX = b"MESH_TEST_SANDBOX"
_ACTIONS_VARIABLES = ("GITHUB_ACTIONS", "GITHUB_WORKSPACE")
# What `git rev-parse --local-env-vars` prints.
_GIT_VARIABLES = frozenset(
    b"GIT_" + name
    for name in b"""ALTERNATE_OBJECT_DIRECTORIES COMMON_DIR CONFIG CONFIG_COUNT CONFIG_PARAMETERS
    DIR GRAFT_FILE IMPLICIT_WORK_TREE INDEX_FILE INTERNAL_SUPER_PREFIX NO_REPLACE_OBJECTS
    OBJECT_DIRECTORY PREFIX REPLACE_REF_BASE SHALLOW_FILE WORK_TREE""".split()
)


def check_usage(options: Options) -> None:
    if options.diff and not options.contain:
        raise UsageError(
            "--diff compares a contained run's copy with the real files", "add --contain"
        )
    if options.cwd:
        cause = f"{options.owner.name} cannot enter {os.fsdecode(options.cwd)}"
        with os_errors(cause, "name another folder with --cwd", UsageError), options.owner.acting():
            os.stat(options.cwd + b"/.")
    for folder in options.watch:
        real = os.path.realpath(folder)
        if real == b"/":
            raise UsageError("the whole filesystem cannot be watched", "name a folder in it")
        if options.control_dir and is_within(os.path.realpath(options.control_dir), real):
            raise UsageError(
                f"--control-dir is inside the watched folder {os.fsdecode(folder)}",
                "name a folder beside it, or leave the option out",
            )


def require_root(job: str) -> None:
    if os.geteuid() != 0:
        raise Failure(f"{job} needs root", "run it with sudo")


def check_machine(options: Options) -> None:
    require_root("tracing")
    require_own_proc()
    check_folders(options)


def require_own_proc() -> None:
    if not proc_is_ours():
        raise Failure(
            "/proc does not show this pid namespace, so a test's processes could not be ended",
            "mount a fresh /proc (unshare --mount-proc), or run on the host",
        )


def check_folders(options: Options) -> None:
    devices = {_device_of(folder, "the watched folder", "--watch") for folder in options.watch}
    control = options.control_dir
    if control and devices != {_device_of(control, "the control folder", "--control-dir")}:
        raise Failure(
            f"{os.fsdecode(control)} is not on the same filesystem as the watched folders",
            "give --control-dir a folder beside them: elsewhere the control would prove nothing",
        )


def _device_of(folder: bytes, what: str, flag: str) -> int:
    hint = f"create it, or name another with {flag}"
    with os_errors(f"{what} {os.fsdecode(folder)} cannot be opened", hint):
        return os.stat(folder + b"/.").st_dev


@dataclass(frozen=True)
class ExecContext:
    """The environment, working folder and umask that a test or a hook starts with."""

    environment: dict[bytes, bytes]
    folder: bytes
    umask: int

    def find(self, command: bytes) -> bytes | None:
        return shutil.which(command, path=os.fsdecode(self.environment.get(b"PATH", b"")))


def login_context(options: Options) -> ExecContext:
    home = options.owner.home if os.path.isdir(options.owner.home) else b"/"
    return ExecContext(options.login_environment(), options.cwd or home, 0o022)


def context_of(pid: int, owner: Owner) -> ExecContext:
    """That process's context. If it is not the owner's, HOME, USER and LOGNAME are replaced."""
    environment = processes.environment_of(pid)
    if processes.real_uid_of(pid) != owner.uid:
        environment |= owner.variables()
    # Held open, since the caller may be killed, or its folder renamed, before the pass ends.
    folder = os.open(f"/proc/{pid}/cwd", os.O_PATH)
    if not os.path.exists(os.readlink(f"/proc/self/fd/{folder}")):
        raise Failure("the current folder has been deleted", "change to one that exists")
    return ExecContext(
        environment, b"/proc/%d/fd/%d" % (os.getpid(), folder), processes.umask_of(pid)
    )


def trace_settings(options: Options) -> TraceSettings:
    return TraceSettings(
        options.owner,
        options.watch,
        options.control_dir,
        options.backend,
        options.spare,
        options.copy_dir,
    )


def has_root() -> bool:
    """Whether we may trace and mount. Root in a container may not."""
    return is_privileged() and processes.may_administer()


def enter_tracing(
    options: Options, environment: dict[bytes, bytes], needs_tracer: str | None = None
) -> TraceSettings:
    """Check the machine, and choose what watches the runs. Without root, enter namespaces.

    `needs_tracer` names a flag that the copy alone cannot serve.
    """
    needs_tracer = needs_tracer or (None if options.contain else "--no-contain")
    if needs_tracer:
        require_root(needs_tracer)
    require_own_proc()
    check_folders(options)
    settings = trace_settings(options)
    if needs_tracer or has_root():
        return settings._replace(is_traced=bool(needs_tracer) or _suits_tracer(options))
    if options.owner.uid != os.geteuid():
        raise Failure(f"running as {options.owner.name} needs root", "run it with sudo")
    stand_ins.enter_own_namespaces(is_root=False)
    masked = stand_ins.mask_sudo(environment.get(b"PATH", b""))
    return settings._replace(masked=tuple(masked), is_traced=False)


def _suits_tracer(options: Options) -> bool:
    """False for a project whose watch is too large to mark, or where tracing may not work."""
    if options.rules is not RuleSet.PROJECT or options.backend != "auto" or options.control_dir:
        return True
    with options.owner.acting():
        takes_control = all(os.access(each, os.W_OK, effective_ids=True) for each in options.watch)
    is_small = not holds_more(options.watch, limits.TRACED_PROJECT_ENTRIES)
    return is_small and takes_control and processes.is_in_first_pid_namespace()


def is_contained(options: Options, tool: bytes) -> bool:
    return options.contain and options.of_tool(tool).contain


def without_hook_variables(environment: dict[bytes, bytes]) -> dict[bytes, bytes]:
    """The environment without what git and pre-commit give a hook.

    With those, a test's own scratch repository would be the user's, and its Python pre-commit's.
    """
    kept = {name: value for name, value in environment.items() if name not in _GIT_VARIABLES}
    virtual = kept.get(b"VIRTUAL_ENV", b"")
    if os.path.basename(virtual).startswith(b"py_env-"):  # as pre-commit names its own
        folders = kept.get(b"PATH", b"").split(b":")
        kept[b"PATH"] = b":".join(each for each in folders if each != virtual + b"/bin")
        del kept[b"VIRTUAL_ENV"]
    return kept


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
    own, contain = options.of_tool(name), is_contained(options, name)
    environment = without_hooks(context.environment) | {SANDBOX: b"1"}
    if b"GIT_EXEC_PATH" in environment:  # git sets it for whatever it starts
        environment = without_hook_variables(environment)
    if contain and not all(map(os.path.ismount, options.watch)):
        # git stops looking for its repository at the edge of a filesystem, which the copy is.
        environment.setdefault(b"GIT_DISCOVERY_ACROSS_FILESYSTEM", b"1")
    launch = Launch(
        argv=argv,
        executable=executable,
        environment={k: v for k, v in environment.items() if k not in options.unset_env},
        folder=context.folder,
        umask=context.umask,
        limit=limit,
        grace=options.kill_after,
        show_on=show_on,
        refusal=refusal or refusal_to_run(options, executable),
    )
    ok_exit = options.ok_exit + own.ok_exit
    return Job(name, digest, launch, ok_exit, repeat, contain, options.diff, own.talks_to)


def sudo_callers_environment(owner: Owner) -> dict[bytes, bytes] | None:
    """The environment that sudo was called with, if the owner called it to start us."""
    # /proc shows what sudo was started with, whatever it has removed for us.
    sudo = os.getppid()
    is_owners = os.geteuid() == 0 and os.environ.get("SUDO_UID") == str(owner.uid)
    if not is_owners or processes.comm_of(sudo) not in (b"sudo", b"sudo-rs"):
        return None
    # What stands on its command line, as in `sudo NAME=value`, is meant for the command too.
    words = processes.argv_of(sudo) or ()
    named = {name: value for name, value in os.environb.items() if name + b"=" + value in words}
    return processes.environment_of(sudo) | named


def run_options(flags: Values) -> tuple[Options, dict[bytes, bytes] | None]:
    """The options of `run`, and the environment of sudo's caller. The watch follows that too."""
    options, variables = resolve(flags, os.environ), dict(os.environ)
    if not is_privileged() and not flags["user"]:
        caller = find_owner(os.geteuid()).name
        options = replace(resolve({**flags, "user": caller}, variables), flagged=options.flagged)
    if (callers := sudo_callers_environment(options.owner)) is not None:
        variables = {os.fsdecode(k): os.fsdecode(v) for k, v in callers.items()} | variables
        home = callers[b"HOME"] if callers.get(b"HOME", b"").startswith(b"/") else None
        options = resolve(flags, variables, home=home)
        # The reports need these, and sudo drops them.
        os.environ |= {k: variables[k] for k in _ACTIONS_VARIABLES if k in variables}
    return for_any_project(options, variables), callers


def tool_job(options: Options, context: ExecContext, script: Script, limit: float) -> Job:
    script, problem = reread(script, options, context.environment)
    ending = (b"--", script.name) if script.name.startswith(b"-") else (script.name,)
    return make_job(
        options,
        context,
        script.path,
        (script.path, *script.args),
        digest=script.digest,
        refusal=problem or refusal_to_run(options, *script.wraps),
        limit=limit,
        repeat=(*repeat_command(options, b"sweep", limit), *ending),
    )


def command_job(
    options: Options, argv: tuple[bytes, ...], environment: dict[bytes, bytes] | None
) -> tuple[Job, Corpus]:
    """A command as `run` starts it, and the corpus that says which files are durable."""
    check_usage(options)
    context = context_of(os.getpid(), options.owner)
    if not has_root():  # A supervisor in a user namespace can't follow our descriptors.
        context = replace(context, folder=os.path.realpath(context.folder))
    context, executable = replace(context, environment=environment or context.environment), argv[0]
    if b"/" not in executable:
        # A tool can be named even if its folder is not on PATH.
        executable = context.find(executable) or os.path.join(options.tools, executable)
    name, corpus, digest = os.path.basename(executable), Corpus(), None
    # The corpus only adds to what is durable, and a gate for CI has none.
    with suppress(Failure):
        corpus = scan(options, context.environment)
    with suppress(OSError), options.owner.acting():
        source = read_source(executable, context.environment)
        corpus.note_files_of(name, source, options)
        digest = source.digest
    limit = float(options.of_tool(name).timeout or options.timeout)
    job = make_job(
        options,
        context,
        executable,
        argv,
        digest=digest,
        limit=limit,
        repeat=(*repeat_command(options, b"run", limit), b"--", *argv),
        show_on=(2 if options.json else 1, 2),
    )
    return replace(job, hides_private=True), corpus


def run_once(
    options: Options, settings: TraceSettings, job: Job, corpus: Corpus, stop: Stop
) -> Run:
    with open_session(settings, policy_for(options, corpus)) as session:
        return session.trace_alone(job, stop)

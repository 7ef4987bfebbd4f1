"""An observer on a scratch box, and the other programs that start dry runs beside it."""

import fcntl
from contextlib import contextmanager
from pathlib import Path

from tests.support.box import finish, until
from tests.support.world import OWNER
from tracer.store.reader import open_reader

FORGE = 'echo alive >> "$MESH_HOME/chat.log"'
COUNT = 'echo ran >> "$BOX/count"'
_turns = []


@contextmanager
def _own_turn():
    """One worker observes at a time: to its observer, another's mesh-a is a copy of its own."""
    if not _turns:
        _turns.append(open(__file__, "rb"))  # noqa: SIM115
        fcntl.flock(_turns[0], fcntl.LOCK_EX)
    else:
        _turns.append(_turns[0])
    try:
        yield
    finally:
        file = _turns.pop()
        if not _turns:
            file.close()


def start_observer(box, *words, start=None, **options):
    """Returns once it is armed. Its stderr is in the file `process.log`."""
    box.undo.enter_context(_own_turn())
    log = box.root / f"observer-{len(list(box.root.glob('observer-*')))}.log"
    with open(log, "wb") as file:
        process = (start or box.start)("observe", *words, stderr=file, **options)
    process.log = log
    until(lambda: "observing" in log.read_text() or process.poll() is not None, "the observer")
    assert process.poll() is None, log.read_text()
    return process


def stop_observer(process):
    process.terminate()
    assert finish(process).code == 0, process.log.read_text()


def shell(box, code, **options):
    """Run shell code as the owner, with the tools on PATH."""
    env = {"PATH": f"{box.bin}:/usr/bin:/bin"}
    return finish(box.spawn("bash", "-c", code, user=box.owner.pw_name, env=env, **options))


def stored(box, query):
    """What `query` makes of the store. Cheaper to wait on than a command."""
    with open_reader(bytes(box.state)) as store:
        return query(store)


def last_run(box, tool):
    return next(iter(stored(box, lambda store: store.runs_of(tool.encode(), 1))), None)


def observed_runs(box, tools, jobs=1):
    """Start these tools' dry runs, so many at a time. Returns each one's run as JSON."""
    listing = box.write("to-run", "\n".join(tools))
    each = "bash -c 'setsid -w % --test; true'"  # A test may signal its whole group.
    shell(box, f"xargs -r -a {listing} -P {jobs} -I % {each} &>/dev/null")
    return all_runs(box, tools)


def all_runs(box, tools):
    waiting = list(tools)

    def has_all():
        while waiting and last_run(box, waiting[-1]):
            waiting.pop()
        return not waiting

    until(has_all, "every run")
    return {run["tool"]: run for run in box.read("dump")["runs"]}


def judged(box, tool, code=None):
    """Start a dry run as another program would, and wait for its stored result."""
    before = last_run(box, tool)
    shell(box, f"{code or tool + ' --test'}; true")
    return until(lambda: (run := last_run(box, tool)) != before and run, f"a run of {tool}")


def hook_variables(box, **env):
    """What `protect --env` gives the owner."""
    result = box.meshtrace("protect", "--env", "--json", user=box.owner.pw_name, env=env)
    return result.json["env"] | {"PATH": f"{box.bin}:/usr/bin:/bin"}


class Served:
    """A box with its observer, and the owner's jobs under the hooks."""

    def __init__(self, box, *words, **options):
        self.box, self.log = box, box.write("mesh/chat.log")
        self.observer, self.hooks = start_observer(box, *words, **options), hook_variables(box)

    def start(self, code, env=None, **options):
        env = self.hooks | (env or {})
        # Whatever started the tests may have left signals ignored.
        return self.box.spawn(
            "env", "--default-signal", "bash", "-c", code, user=OWNER, env=env, **options
        )

    def job(self, code, **options):
        return finish(self.start(code, **options))

    def bare(self, code, env=None):
        """The same job, whose hooks find no service."""
        return self.job(code, env={"MESHTRACE_PROTECT": "/nonexistent"} | (env or {}))

    def judged(self, tool):
        return until(lambda: last_run(self.box, tool), f"a run of {tool}")

    @property
    def listener(self):
        return int(Path(f"/proc/{self.observer.pid}/task/{self.observer.pid}/children").read_text())

    def count(self):
        return (self.box.root / "count").read_text().count("ran")

"""`liveness --mtime`, the stand-in for `stat -c %Y`.

It must start quickly and never fail. So the usual call is answered without the command-line
library or the options, and the store is read by a thread that may fail or hang.
"""

import _thread
import os
import pwd
import stat
import sys
import time
from collections.abc import Mapping

from tracer.ledger.mtime import LookUp, signs_of_life
from tracer.store import connection

_SECONDS = 0.8  # for the store and the observer, which leaves the rest of a second to start up
_FLAGS = ("--state", "--config", "--user", "--watch", "--tools")
_DEFAULT_CONFIG, _DEFAULT_STATE = "/etc/meshtrace.toml", "/var/lib/meshtrace/"


def parse(words: list[str]) -> tuple[dict[str, object], list[str]] | None:
    """The flags and files of a plain `liveness --mtime`. None for any other command."""
    flags: dict[str, object] = {}
    files, rest = list[str](), iter(words[1:])
    for word in rest:
        name, equals, value = word.partition("=")
        if word == "--":
            files += rest
        elif word == "--mtime":
            flags["mtime"] = True
        elif name in _FLAGS and (value := value if equals else next(rest, "")):
            flags[name[2:]] = value
        elif word.startswith("-"):
            return None
        else:
            files.append(word)
    is_plain = words[:1] == ["liveness"] and flags.pop("mtime", False) and files
    return (flags, files) if is_plain else None


def print_mtimes(flags: Mapping[str, object], names: list[str]) -> int:
    """Print each file's time, as `stat` would, and return the exit status."""
    times = mtimes(flags, names)
    text = "".join(f"{each // 10**9}\n" for each in times if each is not None)
    try:
        with open(1, "w", closefd=False) as output:
            output.write(text)
    except OSError:
        return 1
    return int(None in times)


def mtimes(flags: Mapping[str, object], names: list[str]) -> list[int | None]:
    """Each file's last sign of life, or else its own mtime. None, with a message, for no file."""
    deadline = time.monotonic() + _SECONDS
    found = {place: file for place, name in enumerate(names) if (file := _stat(name))}
    places, answers = list(found), {place: file[1].st_mtime_ns for place, file in found.items()}
    done = _thread.allocate_lock()

    def improve() -> None:
        try:
            state, look_up = _open(flags)
            for number, life in signs_of_life(look_up, state, list(found.values())):
                answers[places[number]] = life
        except Exception:  # Whatever is wrong with the store or the config, the mtimes stand.
            pass
        finally:
            done.release()

    done.acquire()
    try:
        _thread.start_new_thread(improve, ())
        done.acquire(timeout=max(0.0, deadline - time.monotonic()))
    except RuntimeError:  # The user has no processes left.
        pass
    return [answers.get(place) for place in range(len(names))]


def _stat(name: str) -> tuple[bytes, os.stat_result] | None:
    """A file's real path and status. `stat` does not follow a link, so one that is newer stands."""
    path = os.fsencode(name)
    try:
        status = os.lstat(path)
    except OSError as error:
        print(f"meshtrace: cannot stat {name!r}: {error.strerror}", file=sys.stderr)
        return None
    if stat.S_ISLNK(status.st_mode) and os.path.isfile(path):
        status = max(os.stat(path), status, key=lambda each: each.st_mtime_ns)
    return os.path.realpath(path), status


def _open(flags: Mapping[str, object]) -> tuple[bytes, LookUp]:
    """The state folder and its ledger. The process ends soon, so nothing is closed."""
    state = _plain_state(flags)
    if state and (os.geteuid() != 0 or _give_up_root(state)):
        database = connection.connect_reader(connection.store_path(state))
        if database.execute("PRAGMA user_version").fetchone()[0] == connection.FORMAT:
            return state, lambda path: connection.last_sign_at(database, path)
        os.seteuid(os.getuid())

    from contextlib import ExitStack

    from tracer.config.options import resolve
    from tracer.store.reader import open_reader

    state, held = resolve(flags, os.environ).state, ExitStack()
    reader = held.enter_context(open_reader(state))
    return state, lambda path: reader.last_sign_at(path) if reader and held else None


def _give_up_root(state: bytes) -> bool:
    """Become the first user who owns a step of the path. False if there is a link on the way."""
    if os.path.realpath(state) != state:
        return False
    parts = state.split(b"/")
    steps = (b"/".join(parts[:count]) for count in range(2, len(parts) + 1))
    os.seteuid(next(filter(None, (os.lstat(step).st_uid for step in steps)), 0))
    return True


def _plain_state(flags: Mapping[str, object]) -> bytes | None:
    """The state folder, where it takes none of the options' finer rules to find it."""
    state, user = flags.get("state") or os.environ.get("MESHTRACE_STATE"), flags.get("user")
    config = str(flags.get("config", _DEFAULT_CONFIG))
    if not state and os.path.exists(config):
        with open(config, encoding="utf-8-sig") as file:
            text = file.read()
        if "state" in text or "user" in text:
            import tomllib

            values = tomllib.loads(text)
            state, user = values.get("state"), user or values.get("user")
    if not state and (user or os.geteuid()):
        state = f"{_DEFAULT_STATE}{user or pwd.getpwuid(os.geteuid()).pw_name}"
    return os.fsencode(state) if isinstance(state, str) and state.startswith("/") else None

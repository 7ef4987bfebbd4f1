"""The old sweep's environment variables, read from the script that called us."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from tracer.config.layer import parse_layer
from tracer.config.options import Flags, Options, resolve
from tracer.errors import UsageError
from tracer.system import processes
from tracer.system.owner import find_owner

_PREFIX = "MESH_TEST_FORGERY_"
_DURATIONS = {"timeout": "TIMEOUT", "kill_after": "KILL_AFTER", "budget": "MAX_SECONDS"}


@dataclass(frozen=True)
class Settings:
    options: Options
    uses_cursor: bool
    cap: int
    task_cap: int


def environment_of_caller(pid: int) -> dict[str, str]:
    try:
        raw = processes.environment_of(pid)
    except OSError:
        raise UsageError(f"there is no caller {pid}", "run mesh-test-forgery instead") from None
    environment = {os.fsdecode(name): os.fsdecode(value) for name, value in raw.items()}
    if uid := processes.real_uid_of(pid):
        environment["SUDO_USER"] = find_owner(uid).name
        if environment.get("HOME", "").startswith("/"):
            # The old sweep went by $HOME, which sudo has since replaced with root's.
            for name, below in (("MESH_HOME", ".mesh"), ("MESH_BIN_DIR", ".local/bin")):
                environment[name] = environment.get(name) or f"{environment['HOME']}/{below}"
    return environment


def read_settings(flags: Flags, environment: Mapping[str, str]) -> Settings:
    texts = {key: environment.get(_PREFIX + name, "").strip() for key, name in _DURATIONS.items()}
    times = parse_layer({k: v for k, v in texts.items() if v}, lambda k: _PREFIX + _DURATIONS[k])
    overrides = {
        "timeout": times.timeout,
        "max_timeout": None if times.timeout is None else 0,
        "kill_after": times.kill_after or None,
        "budget": times.budget,
    }
    return Settings(
        resolve({**flags, **overrides}, environment),
        uses_cursor=_count(environment, "CURSOR", 1) != 0,
        cap=_count(environment, "CAP", 8),
        task_cap=_count(environment, "TASK_CAP", 5),
    )


def _count(environment: Mapping[str, str], name: str, default: int) -> int:
    text = environment.get(_PREFIX + name, "").strip()
    if text and not (text.isascii() and text.isdigit() and len(text) < 10):
        raise UsageError(f"{_PREFIX}{name} is '{text}'", "give a whole number, or unset it")
    return int(text or default)

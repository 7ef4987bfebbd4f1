"""The options that commands share, and how a command is declared."""

import inspect
import logging
import textwrap
from collections.abc import Callable
from typing import Annotated, Any

import typer

from tracer.errors import Status

Group = dict[str, Any]

app = typer.Typer(
    name="meshtrace",
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def valued(name: str, metavar: str, meaning: str, kind: Any = str) -> Any:
    return Annotated[kind | None, typer.Option(name, metavar=metavar, help=meaning)]


def switch(*names: str, meaning: str) -> Any:
    return Annotated[bool | None, typer.Option(*names, help=meaning)]


COMMON: Group = {
    "watch": valued(
        "--watch", "DIR", "A folder to watch; repeatable. [$MESH_HOME, or ~/.mesh]", list[str]
    ),
    "tools": valued("--tools", "DIR", "The tool folder. [$MESH_BIN_DIR, or ~/.local/bin]"),
    "state": valued("--state", "DIR", "The store. [$MESHTRACE_STATE, or /var/lib/meshtrace/OWNER]"),
    "user": valued("--user", "NAME", "The tools' owner. [who called sudo, or owns --tools]"),
    "config": valued("--config", "FILE", "A TOML file of options. [/etc/meshtrace.toml]"),
    "json": switch("--json", meaning="Print one JSON object."),
    "verbose": switch("-v", "--verbose", meaning="Log each step on stderr."),
}
TRACING: Group = {
    "timeout": valued("--timeout", "TIME", "A test's time limit. [30s]"),
    "kill_after": valued("--kill-after", "TIME", "The grace between TERM and KILL. [10s]"),
    "strict": switch("--strict", meaning="Count every change, and fail on any inconclusive run."),
    "backend": valued("--backend", "NAME", "auto, ebpf or fanotify. [auto]"),
    "control_dir": valued("--control-dir", "DIR", "Write the control here, outside the watch."),
}
JOBS: Group = {"jobs": valued("--jobs", "N", "Tests to run at once. [1]", int)}
PASS: Group = JOBS | {
    "match": valued("--match", "GLOB", "The tools' names. [mesh-*]"),
    "budget": valued("--budget", "TIME", "Start no test that would end later than this. [20h]"),
    "max_timeout": valued("--max-timeout", "TIME", "How far a slow test's limit may grow. [5m]"),
    "guard_root": switch("--guard-root", meaning="Despite --user root, run no tool of another's."),
    "notify": valued("--notify", "COMMAND", "Gets a digest of new findings on its input."),
    "textfile": valued("--textfile", "FILE", "Keep Prometheus metrics in this file."),
}
WHAT_IF: Group = JOBS | {
    "window": valued("--window", "TIME", "Suppose that each pass got this long."),
    "cadence": valued("--cadence", "TIME", "The time between passes. [24h]"),
}


def command(
    *groups: Group, examples: str, **settings: Any
) -> Callable[[Callable[..., Status]], Callable[..., Status]]:
    """The function gets its own parameters by name, and the groups' values as `flags`."""
    shared = {name: kind for group in (*groups, COMMON) for name, kind in group.items()}

    def declare(function: Callable[..., Status]) -> Callable[..., Status]:
        def call(**values: Any) -> Status:
            flags = {name: values.pop(name) for name in shared}
            if flags["verbose"]:
                logging.getLogger("tracer").setLevel(logging.INFO)
            return function(flags, **values)

        own = list(inspect.signature(function).parameters.values())[1:]
        added = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)
            for name, kind in shared.items()
        ]
        call.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        call.__annotations__ = {each.name: each.annotation for each in (*own, *added)}
        epilog = "\b\nExamples:\n" + textwrap.indent(inspect.cleandoc(examples), "  ")
        name = function.__name__.replace("_", "-")
        app.command(name, help=function.__doc__, epilog=epilog, **settings)(call)
        return function

    return declare

"""The command-line application: how a command is declared, and how errors become exit statuses."""

import inspect
import io
import logging
import sys
import traceback
from collections.abc import Callable
from itertools import chain
from types import GenericAlias
from typing import Annotated, Any

import typer

from tracer.config.options import COMMON, OPTIONS, FlagGroup, flag_of, keys_in
from tracer.errors import Failure, Status, as_failure
from tracer.report.terminal import LogHandler, say, show
from tracer.text import plain

log = logging.getLogger("tracer")
Handler = Callable[..., Status | None]

_NOT_IN_THE_FILE = {
    "config": Annotated[
        str | None,
        typer.Option(metavar="FILE", help="A TOML file of options. [/etc/meshtrace.toml]"),
    ],
    "verbose": Annotated[
        bool | None, typer.Option("-v", "--verbose", help="Log each step on stderr.")
    ],
}

app = typer.Typer(
    name="meshtrace",
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _flag(key: str) -> Any:
    """The annotation from which Typer builds an option's flag."""
    kind, default, _, meaning, variable, _, negatable = OPTIONS[key]
    is_list = isinstance(default, list)
    if shown := ", ".join(default) if is_list else "on" if default is True else default:
        meaning += f" [${variable}, or {shown}]" if variable else f" [{shown}]"
    flag_type: Any = GenericAlias(list, kind.flag_type) if is_list else kind.flag_type
    name = f"{flag_of(key)}/{flag_of('no_' + key)}" if negatable else flag_of(key)
    flag = typer.Option(name, metavar=kind.metavar or None, help=meaning)
    return Annotated[flag_type | None, flag]


def command(*wanted: FlagGroup | str, **settings: Any) -> Callable[[Handler], Handler]:
    """Declare a command that takes the common flags, and the groups or single options named.

    The function gets the values of those as `flags`, and its own parameters by name. Its
    docstring is the help, and ends in "Examples:". It returns its exit status, or None for 0.
    """
    keys = [[each] if isinstance(each, str) else keys_in(each) for each in (*wanted, COMMON)]
    shared = {key: _flag(key) for key in chain(*keys)} | _NOT_IN_THE_FILE

    def declare(function: Handler) -> Handler:
        def call(**values: Any) -> Status | None:
            flags = {name: values.pop(name) for name in shared}
            if flags["verbose"]:
                log.setLevel(logging.INFO)
            return function(flags, **values)

        own = list(inspect.signature(function).parameters.values())[1:]
        added = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)
            for name, kind in shared.items()
        ]
        call.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        call.__annotations__ = {each.name: each.annotation for each in (*own, *added)}
        text, _, examples = inspect.cleandoc(function.__doc__ or "").partition("Examples:")
        name = function.__name__.replace("_", "-")
        app.command(name, help=text, epilog=f"\b\nExamples:{examples}", **settings)(call)
        return function

    return declare


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        show([f"meshtrace {version('meshtrace')}"])
        raise typer.Exit


@app.callback(invoke_without_command=True, epilog="Try `meshtrace COMMAND --help` for examples.")
def _root(
    context: typer.Context,
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Catch dry runs that lie: trace each tool's test, and tie every change to who made it."""
    if context.invoked_subcommand is None:
        say(context.get_help())
        raise typer.Exit(Status.USAGE)


def dispatch() -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    log.addHandler(LogHandler())
    try:
        return int(app(prog_name="meshtrace", standalone_mode=False) or Status.OK)
    except typer.TyperException as error:
        context = getattr(error, "ctx", None)
        command = context.command_path if context else "meshtrace"
        log.error("%s; see `%s --help`", error.format_message().rstrip("."), command)
        return Status.USAGE
    except SystemExit as done:  # after shell completion
        return Status.OK if not done.code else Status.USAGE
    except Exception as error:
        if log.isEnabledFor(logging.INFO) and not isinstance(error, Failure):
            for line in traceback.format_exc().splitlines():
                say(plain(line))
        if failure := as_failure(error):
            log.error("%s", failure)
            return failure.status
        log.error("internal fault: %r; please report it, with the output of -v", error)
        return Status.FAULT

"""Which program a shell wrapper hands its arguments to, as in `exec /path/to/other "$@"`.

A wrong answer would start a real job, so whatever cannot be read off the text gives no answer.
"""

import os
import re
import shlex
import shutil
from collections.abc import Iterator, Mapping
from functools import lru_cache

_UNKNOWN = "\1"  # in place of a value that only running the script could give
_SPACE = "\2"  # in place of a space in a value, until the line has been split into words
_ARGUMENTS = "$@"
_EXPANSION = re.compile(
    r"\$(?P<bare>\w+)|\$\{(?P<name>\w+)(?:\[0\])?(?:(?P<how>:?-|%)(?P<word>[^{}$]*))?\}"
    r"|\$\((?P<command>[^()$]*)\)|`(?P<old_style>[^`$]*)`"
)
_STATEMENT = re.compile(
    r"""(?:"[^"\n]*"|'[^'\n]*'|\$\((?:[^()\n]|\([^()\n]*\))*\)|(?!&&|\|\|)[^;\n])+|&&|\|\|"""
)
_ASSIGNMENT = re.compile(r"(\w+)=(.*)", re.DOTALL)
_REDIRECTION = re.compile(r"\d*[<>]")
_INTERPRETER = re.compile(r"(ba|da|z)?sh|python[\d.]*|node|perl|ruby")
_BRANCHING = {"if", "case", "for", "while", "until"}


_split = lru_cache(1024)(shlex.split)


def targets_of(code: bytes, path: bytes, environment: Mapping[bytes, bytes]) -> list[bytes]:
    """Each program that gets the script's arguments, if its last command is one of them.

    `code` is the script without its comments.
    """
    text = os.fsdecode(code).replace("${@}", _ARGUMENTS).replace("\\\n", "")
    if _ARGUMENTS not in text or "\0" in text:
        return []
    variables = {os.fsdecode(name): os.fsdecode(value) for name, value in environment.items()}
    variables |= {"0": os.fsdecode(path), "BASH_SOURCE": os.fsdecode(path), "PWD": _UNKNOWN}
    statements = [each.strip() for each in _STATEMENT.findall(text) if each.strip()]
    targets, depth = [], 0
    for place, statement in enumerate(statements):
        try:
            words = expanded_words(statement, variables)
        except ValueError:  # a quote that spans lines
            return []
        if "shift" in words or (words[:1] == ["set"] and not all(map(_is_shell_option, words[1:]))):
            return []
        if place == len(statements) - 1 or ("exec" in words and _ARGUMENTS in words):
            targets.append(_program(words, variables))
        depth += sum(word in _BRANCHING or word == "{" for word in words[:3])
        depth -= sum(word in ("fi", "esac", "done", "}") for word in words[:1])
        is_certain = depth <= 0 and not (place and statements[place - 1] in ("&&", "||"))
        for name, value in _assignments(words, variables):
            variables[name] = value if is_certain else _UNKNOWN
    return [] if None in targets else [os.fsencode(each) for each in dict.fromkeys(targets) if each]


def expanded_words(statement: str, variables: Mapping[str, str]) -> list[str]:
    """The words of a shell statement, as far as its text gives them. Raises ValueError."""
    return [word.replace(_SPACE, " ") for word in _split(_expand(statement, variables))]


def _is_shell_option(word: str) -> bool:
    return word in ("pipefail", "errexit", "nounset") or bool(re.fullmatch(r"[-+]\w+", word))


def _assignments(words: list[str], variables: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    if "cd" in words:
        folder = words[1] if words[:-1] == ["cd"] else _UNKNOWN
        yield "PWD", os.path.join(variables["PWD"], folder)
    yield from ((found[1], found[2]) for word in words if (found := _ASSIGNMENT.fullmatch(word)))


def _expand(statement: str, variables: Mapping[str, str]) -> str:
    """Substitute variables, and the usual commands for finding the script's own folder."""

    def value_of(found: re.Match[str]) -> str:
        command = found["command"] or found["old_style"]
        value = variables.get(found["bare"] or found["name"])
        if command:
            value = _output_of([word.replace(_SPACE, " ") for word in shlex.split(command)])
        elif found["how"] == "%":
            value = os.path.dirname(value) if value and found["word"] == "/*" else None
        elif found["how"] and not value:
            return found["word"]
        return (
            _UNKNOWN
            if value is None
            else re.sub("[$`'\"\\\\]", _UNKNOWN, value).replace(" ", _SPACE)
        )

    count, statement = 1, re.sub(r"(?<![^\s=])~(?=/)", "${HOME}", statement)
    while count:  # from the innermost outwards
        statement, count = _EXPANSION.subn(value_of, statement)
    return statement


def _output_of(words: list[str]) -> str | None:
    match [word for word in words if word[:1] != "-" and not re.match(r"[\d&]?>", word)]:
        case ["dirname", path]:
            return os.path.dirname(path)
        case ["readlink" | "realpath", path] | ["cd", path, "&&", "pwd"] if path[:1] == "/":
            is_logical = words[0] == "cd" and "-P" not in words
            return os.path.normpath(path) if is_logical else os.path.realpath(path)
    return None


def _program(words: list[str], variables: Mapping[str, str]) -> str | None:
    """The file that a command runs, if it gets "$@" and no other argument."""
    words = [word for word in words if not _REDIRECTION.match(word)]
    may_be_function = words[:1] != ["exec"]
    while words and (words[0] in ("exec", "env", "/usr/bin/env") or _ASSIGNMENT.match(words[0])):
        if words.pop(0).startswith("PATH="):
            return None
    match words:
        case [name, "$@"] if _INTERPRETER.fullmatch(os.path.basename(name)):
            return None
        case [name, "$@"] if "/" not in name:
            search = variables.get("PATH", _UNKNOWN)
            return (
                None if may_be_function or _UNKNOWN in search else shutil.which(name, path=search)
            )
        case [name, "$@"]:
            pass
        case [interpreter, *flags, name, "$@"] if _INTERPRETER.fullmatch(
            os.path.basename(interpreter)
        ):
            if not all(re.fullmatch("-[uBIOsx]+", flag) for flag in flags):
                return None
        case _:
            return None
    name = os.path.join(variables["PWD"], name)
    return None if _UNKNOWN in name else name

"""Where a traced command stands in a bash file.

bash's own line number is not enough. It is off inside `$(...)` and `eval`, it may be a long
command's last line, and a redirect on a group or a loop has none.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

_COMMANDS = frozenset(
    ["command", "declaration_command", "unset_command", "test_command", "variable_assignment"]
)
_GROUPS = frozenset(
    [
        "compound_statement",
        "subshell",
        "if_statement",
        "while_statement",
        "for_statement",
        "c_style_for_statement",
        "case_statement",
        "function_definition",
    ]
)
_WORD = re.compile(rb"[A-Za-z_]+")
_INDIRECT_CALL = re.compile(rb"(\w+=\S*\s+)*(eval\s|source\s|\.\s|\"?\$)")
_TEXT_BYTES = 16384


class Command(NamedTuple):
    line: int
    text: bytes  # with its redirects


class Redirect(NamedTuple):
    """An output redirect, and the lines of the command or group that it is on."""

    line: int
    first: int
    last: int
    is_on_group: bool
    ending: bytes  # the literal text in which its file's name ends

    def may_open(self, path: bytes) -> bool:
        return path.endswith(self.ending)


def parse_bash(content: bytes) -> Node:
    return Parser(Language(tree_sitter_bash.language())).parse(content).root_node


class BashSource:
    """A parsed bash file: its commands and its output redirects, by line."""

    def __init__(self, content: bytes) -> None:
        self._content, self._lines = content, content.split(b"\n")
        self._commands: dict[int, list[Command]] = defaultdict(list)  # by the lines bash may give
        self.redirects: list[Redirect] = []
        root = parse_bash(content)
        # Each node, the redirected statement that ends with it, and the command that holds it.
        waiting: list[tuple[Node, Node | None, Node | None]] = [(root, None, None)]
        while waiting:
            node, statement, outer = waiting.pop()
            if node.type in _COMMANDS:
                self._add_command(node, statement or node, outer)
                outer = outer or node
            self.redirects += self._redirects_on(node)
            body = redirected_by(node) if node.type == "redirected_statement" else None
            for child in node.named_children:
                is_last = node.type in ("list", "pipeline") and child.end_byte == node.end_byte
                ends = node if body and child == node.children[0] else None
                waiting.append((child, statement if is_last else ends, outer))

    def line_of(self, line: int, command: bytes) -> int | None:
        """Where the command that bash reported at this line begins, if that is certain."""
        words = _WORD.findall(command)

        def has_words(text: bytes) -> bool:
            return all(word in text for word in words)

        def is_it(text: bytes) -> bool:
            return has_words(text) and _WORD.findall(text, 0, 200)[:1] == words[:1]

        found = (
            self._among(line, lambda text: sorted(_WORD.findall(text)) == sorted(words))
            # bash gives only a command's first line, and has expanded $'...' in it.
            or self._among(line, is_it)
            or self._among(line, lambda text: text.startswith(b"eval "))
        )
        # The heads of `for` and `case` are reported too, as is what the parser could not read.
        text = self._lines[line - 1].strip() if 0 < line <= len(self._lines) else b""
        if not found and text[:1] not in b"#" and has_words(text):
            return line
        return _only(found)

    def line_of_call(self, line: int, function: bytes) -> int | None:
        """The same for a call, of which bash reports only the function that was called."""
        name = re.compile(rb"(\w+=\S*\s+)*(time\s+)?[\"']?%s(?![\w.-])" % re.escape(function))
        return _only(self._among(line, name.match) or self._among(line, _INDIRECT_CALL.match))

    def line_of_any(self, line: int) -> int | None:
        """The same inside a trap, where bash reports no command."""
        return _only(self._among(line, bool))

    def redirects_of_commands(self, line: int) -> list[Redirect]:
        """Those on the simple commands that begin at this line."""
        return [each for each in self.redirects if not each.is_on_group and each.first == line]

    def _among(self, line: int, fits: Callable[[bytes], object]) -> set[int]:
        return {command.line for command in self._commands.get(line, ()) if fits(command.text)}

    def _add_command(self, node: Node, statement: Node, outer: Node | None) -> None:
        first, last = _line(node), statement.end_point[0] + 1
        end = min(statement.end_byte, node.start_byte + _TEXT_BYTES)
        command = Command(first, self._content[node.start_byte : end])
        if outer:
            # bash counts the lines of a substitution as it prints them, from the outer command.
            text = self._content[outer.start_byte : outer.end_byte][:_TEXT_BYTES]
            first = _line(outer)
            last = outer.end_point[0] + 1 + 2 * sum(map(text.count, (b"\n", b";")))
        for line in range(first, min(last, first + 1000) + 1):
            self._commands[line].append(command)

    def _redirects_on(self, node: Node) -> Iterator[Redirect]:
        if node.type not in ("redirected_statement", "function_definition", "command"):
            return
        body = redirected_by(node) if node.type == "redirected_statement" else node
        inner = [
            each for child in node.children for each in child.children_by_field_name("redirect")
        ]
        for each in (*node.children, *inner):
            target = each.child_by_field_name("destination")
            if each.type != "file_redirect" or not target:
                continue
            operator = self._content[each.start_byte : target.start_byte].strip()
            name = self._content[target.start_byte : target.end_byte].translate(None, b"\"'")
            if b">" in operator and not (operator.endswith(b"&") and name.isdigit()):
                # Only the last name counts, since a folder may be a link.
                ending = name.rpartition(b"/")[2]
                ending = b"" if re.search(rb"[$`*?\\)}]", ending) else ending
                on = body or node
                yield Redirect(_line(each), _line(on), _line(each), on.type in _GROUPS, ending)


def redirected_by(statement: Node) -> Node | None:
    """What a statement's redirects are on. The parser hangs them on a whole list or pipeline."""
    body = statement.child_by_field_name("body")
    while body and body.type in ("list", "pipeline", "negated_command", "redirected_statement"):
        body = body.child_by_field_name("body") or body.named_children[-1]
    return body


def _line(node: Node) -> int:
    return node.start_point[0] + 1


def _only(lines: set[int]) -> int | None:
    return min(lines) if len(lines) == 1 else None

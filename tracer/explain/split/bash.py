"""The walk of a shell script. A command's value is whether it succeeded."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial

from tree_sitter import Node

from tracer import limits
from tracer.corpus.wrappers import expanded_words
from tracer.explain.bash_source import parse_bash, redirected_by
from tracer.explain.split.walk import (
    ANYTHING,
    ARGUMENT,
    EITHER,
    NEVER,
    NO,
    OPTION,
    YES,
    Command,
    Function,
    Kind,
    Step,
    Unknown,
    Value,
    Walk,
    is_unknown,
    negated,
    truth_of,
)

_EMPTY: Value = frozenset({""})
_EXPANSION = re.compile(
    r"\$(?P<bare>\w+|[@*])"
    r"|\$\{(?P<name>\w+|[@*])(\[[@*\d]\])?((?P<how>:?[-=])(?P<default>[^{}]*)|(?P<dashes>#+-+))?\}"
)
_NAME = re.compile(r"(?<![\w$.{/-])[\w.:-]*\w\$?")  # with the `$` of `cmd_$1`
_AROUND_FLAG = re.compile(r"^[*^( ]*x?(?=-)|[*$) ]+$")  # as in `*" --test "*` and `x--test`
_ARITHMETIC_TARGET = re.compile(r"(\w+)\s*(?:\+\+|--|[-+*/%&|^]?=(?!=))|(?:\+\+|--)(\w+)")
# The environment may set these, and then the run is a dry run too.
_DRY_RUN_VARIABLE = re.compile(r"(is_)?(dry(_?run)?|(self_?)?test)(_mode)?", re.IGNORECASE)
_ALIAS = re.compile(r"-[nt]|-*((self|smoke)-?)?test|-*dry(-?run)?")
_ENDLESS = re.compile(r"while (true|:) *[;\n]\s*do\b(?!.*\bbreak\b).*", re.DOTALL)
_SUBSHELLS = ("subshell", "command_substitution", "process_substitution")
_SIMPLE = ("command", "test_command", "variable_assignment", "concatenation", "string")
_LOOPS = ("while_statement", "for_statement", "c_style_for_statement")
_KINDS = {"test": Kind.CONDITION} | dict.fromkeys(("shift", "break", "continue"), Kind.SETTING)
_STATUSES = {"true": YES, ":": YES, "false": NO}

_Word = str | Node  # of a condition. A node is a part in parentheses.


def parse_file(content: bytes) -> Node:
    """The parse tree. Raises SyntaxError, since a wrong tree could hide real code in a branch."""
    root = parse_bash(content)
    waiting = [root] if root.has_error else []
    while waiting:
        node = waiting.pop()
        if node.type in _SIMPLE and node.start_point[0] == node.end_point[0]:
            continue  # The error cannot reach past this command.
        if node.is_error or not (inner := [each for each in node.children if each.has_error]):
            # An error's node may begin with whole statements. A loose token is nearer the cause.
            loose = (each for each in node.children if each.has_error or not each.is_named)
            raise SyntaxError("", ("", next(loose, node).start_point[0] + 1, 0, ""))
        waiting += reversed(inner)
    return root


class BashWalk(Walk):
    """Walks a script and the files that it sources."""

    def __init__(
        self,
        path: bytes,
        parse: Callable[[bytes], Node],
        environment: Mapping[bytes, bytes],
        flags: frozenset[str],
        dry: Walk | None,
    ) -> None:
        super().__init__(flags, dry)
        self._path, self._parse, self._file = path, parse, os.path.realpath(path)
        self._functions: dict[str, dict[Node, bytes]] = defaultdict(dict)  # each with its file
        # All of a function's arguments are one variable, so `shift` only adds the empty word.
        self._arguments = "@"
        self._environment = {os.fsdecode(k): os.fsdecode(v) for k, v in environment.items()}
        self._paths: dict[str, str] = {}  # each variable's last text, to find sourced files
        self._entered: set[Node] = set()

    def start(self) -> None:
        self._paths = self._environment | {"0": os.fsdecode(self._path)}
        self.assign("@", ARGUMENT)
        self._load(self._path)

    def function_names(self) -> Iterable[str]:
        return self._functions

    def functions(self) -> Iterator[Function]:
        for name, definitions in self._functions.items():
            for node, file in definitions.items():
                yield Function(file, node.start_point[0] + 1, node.end_point[0] + 1, name)

    def mention(self, name: str) -> None:
        self._call_function(name, ANYTHING)

    def read(self, name: str) -> Value:
        value = super().read(name)
        if name in self.variables or not self.trusts_variables:
            return value
        self.inherited.add(name)
        return self._unset(name) if self.dry and name in self.dry.variables else ANYTHING

    def _load(self, path: bytes) -> Value:
        file = os.path.realpath(path)
        root, outer = self._parse(file), self._paths.get("BASH_SOURCE", "")
        # A trap may name a function that is defined further down.
        for node in root.named_children:
            if node.type == "function_definition":
                self._define(node, file)
        self._paths["BASH_SOURCE"] = os.fsdecode(path)
        result = self._enter(root, file, self._arguments, root.children)
        self._paths["BASH_SOURCE"] = outer
        return result

    def _define(self, node: Node, file: bytes) -> None:
        definitions = self._functions[_text(node.child_by_field_name("name"))]
        # A command that was walked before may call it.
        self._has_grown |= bool(self.reached) and node not in definitions
        definitions[node] = file

    def _enter(self, function: Node, file: bytes, arguments: str, body: Sequence[Node]) -> Value:
        outer = self._file, self._arguments
        self._file, self._arguments = file, arguments
        result = self.call(function, lambda: self._block(body))
        self._file, self._arguments = outer
        return result

    def _call_function(self, name: str, arguments: Value) -> Value:
        result = NEVER
        for node, file in list(self._functions.get(name, {}).items()):
            self.assign(f"@{name}", arguments or _EMPTY)
            body = [*node.children_by_field_name("redirect"), *node.children_by_field_name("body")]
            result |= self._enter(node, file, f"@{name}", body)
        return result

    def _reach(self, node: Node, kind: Kind, last: Node | None = None) -> None:
        (top, left), (bottom, right) = node.start_point, (last or node).end_point
        text = (node.text or b"")[: (last or node).end_byte - node.start_byte].partition(b"\n")[0]
        self.reach(Command(self._file, top + 1, bottom + 1, (left, right), kind, text))

    def _block(self, nodes: Iterable[Node]) -> Value:
        result = YES
        for node in nodes:
            if node.is_named and node.type != "comment" and result:
                result = self._statement(node)
                if node.next_sibling and node.next_sibling.type == "&":
                    result = YES
        return result

    def _statement(self, node: Node) -> Value:
        self._entered.add(node)
        match node.type:
            case "command":
                return self._command(node)
            case "list":
                left, *_, right = node.named_children
                rest = partial(self._statement, right)
                if any(each.type == "&&" for each in node.children):
                    return self.branch(node, self._statement(left), rest, lambda: NO)
                return self.branch(node, self._statement(left), lambda: YES, rest)
            case "negated_command":
                return negated(self._block(node.children))
            case "if_statement":
                return self._if(node, [each for each in node.children if "_clause" in each.type])
            case "case_statement":
                return self._case(node)
            case "compound_statement" | "do_group" if node.children[0].type != "((":
                return self._block(node.children)
            case "test_command" | "compound_statement":
                self._reach(node, Kind.CONDITION)
                self._nested(node)
                return self._condition(_words_of(node.children[1:-1], node.children[0].type))
            case "redirected_statement":
                return self._redirected(node)
            case "function_definition":
                self._define(node, self._file)
            case "variable_assignment":
                self._assignment(node)
            case "declaration_command" | "unset_command":
                self._declaration(node)
            case "pipeline" | "variable_assignments":
                for each in node.named_children:
                    self._block([each])
            case kind if kind in _LOOPS:
                self._loop(node)
                return NEVER if _ENDLESS.fullmatch(_text(node)) else EITHER
            case kind if kind in _SUBSHELLS:
                self.returned_by(lambda: self._block(node.children))
            case _:
                self._nested(node)
        return EITHER

    def _nested(self, node: Node) -> None:
        """Walk the commands and assignments inside a word, a redirect or an expression."""
        if node.type == "arithmetic_expansion" or (node.children and node.children[0].type == "(("):
            for before, after in _ARITHMETIC_TARGET.findall(_text(node)):
                self.assign(before or after, ANYTHING)
        elif node.type == "expansion" and (found := re.match(r"\$\{(\w+):?=", _text(node))):
            self.assign(found[1], self._value(_text(node)))
        for child in node.named_children:
            is_code = node.type == "heredoc_redirect" or child.type in _SUBSHELLS
            (self._statement if is_code else self._nested)(child)

    def _if(self, node: Node, clauses: list[Node]) -> Value:
        own = [each for each in node.children if each not in clauses]
        if node.type == "else_clause":
            return self._block(own)
        then = [each.type for each in own].index("then")
        return self.branch(
            node,
            self._block(own[:then]),
            lambda: self._block(own[then:]),
            lambda: self._if(clauses[0], clauses[1:]) if clauses else YES,
        )

    def _case(self, node: Node) -> Value:
        subject, *items = (each for each in node.named_children if each.type != "comment")
        self._reach(node, Kind.CONDITION, subject)
        self._statement(subject)
        value, result, falls_through = self._value(_text(subject)), NEVER, False
        for item in items:
            patterns = item.children_by_field_name("value")
            texts = [_unquoted(_text(each)) for each in patterns]
            if not self.flags.isdisjoint(texts):
                texts = [text for text in texts if text in self.flags or not _ALIAS.fullmatch(text)]
            fits = self.outcomes(item, _any(self._matches(value, text) for text in texts))
            if True in fits or falls_through:
                with self.inside(Step(node, item)):
                    result |= self._block(each for each in item.children if each not in patterns)
                falls_through = bool(item.child_by_field_name("fallthrough"))
            if False not in fits and not falls_through:
                return result
        return result | YES

    def _loop(self, node: Node) -> None:
        body = node.children_by_field_name("body")
        if node.type == "while_statement":
            test = self._block(node.children_by_field_name("condition"))
            test = negated(test) if node.children[0].type == "until" else test
            self.branch(node, test, lambda: self._block(body), lambda: YES)
            return
        self._reach(node, Kind.CONDITION, node.children[0])
        for each in node.named_children:
            if each not in body:
                self._statement(each)
        if variable := node.child_by_field_name("variable"):
            words = [_text(each) for each in node.children_by_field_name("value")]
            self._set(_text(variable), self._values(words or ["$@"]))
        else:
            for name in re.findall(r"\w+", _text(node).partition("))")[0]):
                self.assign(name, ANYTHING)
        self._block(body)

    def _redirected(self, node: Node) -> Value:
        body, target = node.child_by_field_name("body"), redirected_by(node)
        result = self._statement(body) if body else EITHER
        # The parser hangs a redirect on a whole list, whose last command may have been skipped.
        is_opened = target is None or target in self._entered
        for each in node.children_by_field_name("redirect"):
            if each.child_by_field_name("right"):  # It holds the `|| b` of `a <<END || b`.
                result = EITHER
            elif not is_opened:
                continue
            self._reach(each, Kind.ACTION)
            self._nested(each)
        return result

    def _set(self, name: str, value: Value, is_certain: bool = False) -> None:
        """Assign to a variable. If that may be skipped, it can also have its value from before."""
        is_first = name not in self.variables and not is_certain
        self.assign(name, value | self._unset(name) if is_first else value)

    def _unset(self, name: str) -> Value:
        """A variable's value before the script sets it."""
        is_inherited = name in (self.dry or self).inherited
        return ANYTHING if is_inherited and not _DRY_RUN_VARIABLE.fullmatch(name) else _EMPTY

    def _assignment(self, node: Node) -> None:
        target, operator, *value = node.children
        name, text = _text(target).partition("[")[0], "".join(map(_text, value))
        owner = node.parent if node.parent and node.parent.type == "declaration_command" else node
        is_certain = _text(owner).startswith("local") or (
            owner.parent is not None and owner.parent.type == "program"
        )
        self._reach(node, Kind.SETTING)
        self._nested(node)
        is_whole = operator.type == "=" and target.type != "subscript"
        self._set(name, self._value(text) if is_whole else ANYTHING, is_certain)
        self._paths[name] = self._path_in(text)
        self._mention_names(text)

    def _declaration(self, node: Node) -> None:
        self._reach(node, Kind.SETTING)
        for each in node.named_children:
            if each.type == "variable_assignment":
                self._assignment(each)
            elif node.children[0].type in ("export", "readonly"):
                self._mention_names(_text(each))
            else:
                self.assign(_text(each), _EMPTY)

    def _command(self, node: Node) -> Value:
        named = node.child_by_field_name("name")
        name = _unquoted(_text(named))
        words = [_text(each) for each in node.children_by_field_name("argument")]
        self._reach(node, _KINDS.get(name, Kind.ACTION))
        for each in node.named_children:
            if each.type == "variable_assignment":
                self._assignment(each)
        self._nested(node)
        if name in self._functions:
            self._mention_names(" ".join(words))
            return self._call_function(name, self._values(words))
        self._mention_names(" ".join([name, *words]))
        match name, words:
            case "exit" | "break" | "continue", _:
                return NEVER
            case "exec", [_, *_]:
                return NEVER
            case "return", _:
                status = self._values(words) or ANYTHING
                return self.leave(self.equal(status, frozenset({"0"})))
            case "test", _:
                return self._condition(words)
            case "source" | ".", [path, *arguments]:
                self.assign(self._arguments, self._values(arguments))
                self._source(path)
            case "set" | "shift", _:
                self.assign(self._arguments, self._values(words) | _EMPTY)
            case "getopts", [_, variable, *_]:
                self.assign(variable, OPTION)
                self.assign("OPTARG", OPTION)
            case "read" | "mapfile" | "readarray" | "printf" | "let" | "eval", _:
                for variable in re.findall(r"(?<![\w$])[A-Za-z_]\w*", " ".join(words)):
                    self.assign(variable, ANYTHING)
                if name == "eval":
                    self.call_unknown()
            case _:
                return self._program(name)
        return EITHER

    def _program(self, word: str) -> Value:
        """Walk a command whose name may be a variable, as in `if $dry_run` or `"$action"`."""
        names = self._value(word)
        for name in names:
            self.mention(str(name))
        self.may_start_any |= is_unknown(names)
        # `$EDITOR` and `$BIN/helper` are programs.
        is_setting = not self.inherited.isdisjoint(re.findall(r"^\$\{?([A-Z]\w*)", word))
        may_be_function = is_unknown(names) and not is_setting and "/" not in self._path_in(word)
        if Unknown.ARGUMENT in names or may_be_function:
            self.call_unknown()
        return NEVER.union(*(_STATUSES.get(str(name), EITHER) for name in names))

    def _source(self, word: str) -> None:
        name = os.fsencode(self._path_in(word))
        search = os.fsencode(self._paths.get("PATH", "")).split(b":")
        for path in (os.path.join(each, name) for each in (os.path.dirname(self._path), *search)):
            if os.path.isfile(path):
                with suppress(SyntaxError):
                    self._load(path)
                    return
        self.call_unknown()

    def _path_in(self, word: str) -> str:
        with suppress(ValueError):
            return " ".join(expanded_words(word, self._paths))[: limits.PATH_BYTES]
        return ""

    def _mention_names(self, text: str) -> None:
        """A function that is named anywhere may be called, as by `trap` or `xargs`."""
        for word in _NAME.findall(text):
            if word.endswith("$"):
                for name in [each for each in self._functions if each.startswith(word[:-1])]:
                    self.mention(name)
            self.mention(word.removesuffix("$"))

    def _values(self, words: Iterable[str]) -> Value:
        return NEVER.union(*map(self._value, words))

    def _value(self, word: str) -> Value:
        text = _unquoted(word)
        if not (found := _EXPANSION.fullmatch(text)):
            return ANYTHING if re.search(r"[$`\\~*?(]", text) else frozenset({text})
        name = found["bare"] or found["name"]
        if name == "0":
            return frozenset({self._paths["0"]})
        value = self.read(self._arguments if name in "@*" or name.isdigit() else name)
        if name.isdigit() and name != "1":
            value |= _EMPTY
        if found["dashes"]:
            return OPTION if value - _EMPTY == ARGUMENT else ANYTHING
        if found["how"] and (is_unknown(value) or "" in value):
            kept = value - _EMPTY if found["how"].startswith(":") else value
            return kept | self._value(found["default"])
        return value

    def _matches(self, value: Value, pattern: str) -> Value:
        if pattern == "*":
            return YES
        flag = _AROUND_FLAG.sub("", pattern)
        if flag in self.flags:
            return self.equal(value, frozenset({flag}))
        return EITHER if "[" in pattern else self.equal(value, self._value(pattern))

    def _condition(self, words: Sequence[_Word]) -> Value:
        """The value of the words between `[ ]`, `[[ ]]` or `(( ))`."""
        for operators, is_or in ((("||", "-o"), True), (("&&", "-a"), False)):
            if at := next((at for at, word in enumerate(words) if at and word in operators), 0):
                sides = [self._condition(words[:at]), self._condition(words[at + 1 :])]
                return _any(sides) if is_or else negated(_any(map(negated, sides)))
        match words:
            case ["!", *rest]:
                return negated(self._condition(rest))
            case [Node() as inner]:
                return self._condition(_words_of(inner.children[1:-1], "[["))
            case [str(word)] | ["-n", str(word)]:
                return truth_of(self._value(word))
            case ["-z", str(word)]:
                return negated(self._value(word))
            case [str(left), "=" | "==" | "!=" | "=~" as operator, str(right)]:
                if operator == "=~" and _AROUND_FLAG.sub("", _unquoted(right)) not in self.flags:
                    return EITHER
                fits = self._matches(self._value(left), _unquoted(right))
                return negated(fits) if operator == "!=" else fits
            case [str(left), "-eq" | "-ne" as operator, str(right)]:
                same = self.equal(self._number(left), self._number(right))
                return same if operator == "-eq" else negated(same)
        return EITHER

    def _number(self, word: str) -> Value:
        value = self._value(f"${word}" if word.isidentifier() else word)
        numbers = (str(each) or "0" for each in value)
        return frozenset(int(each) if each.isdecimal() else Unknown.ANYTHING for each in numbers)


def _words_of(nodes: Sequence[Node], bracket: str) -> list[_Word]:
    """A condition's words. The parser's own grouping of them is often wrong."""
    words: list[_Word] = []
    end = -1
    for leaf in _leaves(nodes):
        if leaf.type == "parenthesized_expression" and bracket != "((":
            words.append(leaf)
        elif bracket == "((":
            words.append({"==": "-eq", "!=": "-ne"}.get(_text(leaf), _text(leaf)))
        elif leaf.start_byte == end and isinstance(words[-1], str):
            words[-1] += _text(leaf)
        else:
            words.append(_text(leaf))
        end = leaf.end_byte
    return _compared_with_zero(words) if bracket == "((" else words


def _compared_with_zero(words: list[_Word]) -> list[_Word]:
    """Write each bare number of `((a && !b))` as `a -ne 0`."""
    result: list[_Word] = []
    for before, word, after in zip(["&&", *words], words, [*words[1:], "&&"], strict=False):
        is_bare = before in ("&&", "||", "!") and after in ("&&", "||")
        result += [word, "-ne", "0"] if is_bare else [word]
    return result


def _leaves(nodes: Iterable[Node]) -> Iterator[Node]:
    for node in nodes:
        if node.type in ("binary_expression", "unary_expression"):
            yield from _leaves(node.children)
        else:
            yield node


def _any(values: Iterable[Value]) -> Value:
    each = list(values)
    can_hold = YES if any(True in value for value in each) else NEVER
    return can_hold | (NO if all(False in value for value in each) else NEVER)


def _text(node: Node | None) -> str:
    return os.fsdecode(node.text or b"") if node else ""


def _unquoted(word: str) -> str:
    return re.sub("[\"']", "", word)

"""The walk of a Python script. Names have no scope here, and an attribute is the name `.attr`."""

import ast
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from tracer.explain.split.walk import (
    ANYTHING,
    ARGUMENT,
    EITHER,
    NEVER,
    NO,
    YES,
    Command,
    Function,
    Kind,
    Step,
    Value,
    Walk,
    is_unknown,
    negated,
    truth_of,
)

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_NONE: Value = frozenset({None})
_FALSE_VALUES: Value = frozenset({False, None, ""})
_EXITS = ("sys.exit", "exit", "quit", "os._exit", "os.execv", "os.execvp")
_COMPUTED_CALLS = ("getattr", "globals", "locals", "vars", "eval", "exec")
_TEST_RUNNERS = ("unittest", "pytest")
# What an argparse action stores with its option, and without it.
_ACTIONS = {"store_true": (YES, NO), "store_false": (NO, YES), "count": (YES, _NONE)}


def parse_module(content: bytes) -> ast.Module:
    """The parse tree. Raises SyntaxError."""
    if b"\0" in content:
        raise SyntaxError
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(content)


class PythonWalk(Walk):
    """Walks one file. A statement's value is empty if the next one cannot follow it."""

    def __init__(
        self,
        file: bytes,
        lines: list[bytes],
        module: ast.Module,
        flags: frozenset[str],
        dry: Walk | None,
    ) -> None:
        super().__init__(flags, dry)
        self._file, self._lines, self._module = file, lines, module
        self.may_start_any = True
        self._decorated: list[str] = []
        self._flag_names = {_destination(flag) for flag in flags}
        self._definitions: dict[str, list[_Function | ast.ClassDef]] = defaultdict(list)
        for node in ast.walk(module):
            if isinstance(node, _Function | ast.ClassDef):
                self._definitions[node.name].append(node)

    def start(self) -> None:
        self._block(self._module.body)
        # A decorator may have registered them. They run later than the top level that defines them.
        while self._decorated:
            self.mention(self._decorated.pop(0))

    def functions(self) -> Iterator[Function]:
        for name, definitions in self._definitions.items():
            for node in definitions:
                if isinstance(node, _Function):
                    yield Function(self._file, node.lineno, node.end_lineno or node.lineno, name)

    def function_names(self) -> Iterable[str]:
        return self._definitions

    def mention(self, name: str) -> None:
        for node in self._definitions.get(name, ()):
            if isinstance(node, ast.ClassDef):
                self.call(node, partial(self._use_class, node))
                continue
            for each in _parameters(node.args):
                # click and typer pass an option as the parameter of its name.
                is_option = node.decorator_list and each in self._flag_names
                self.assign(each, self.has_flag() if is_option else ANYTHING)
            self._run(node)

    def _use_class(self, node: ast.ClassDef, apart_from: str = "") -> Value:
        """Python calls a class's special methods, and a base class may call any."""
        for each in node.body:
            if not isinstance(each, _Function) or each.name == apart_from:
                continue
            if node.bases or each.name.startswith("__"):
                self.mention(each.name)
        return ANYTHING

    def _run(self, function: _Function) -> Value:
        return self.call(function, lambda: self._block(function.body) and _NONE)

    def _reach(self, node: ast.stmt | ast.expr, kind: Kind = Kind.ACTION) -> None:
        last, columns = node.end_lineno or node.lineno, (node.col_offset, node.end_col_offset or 0)
        text = self._lines[node.lineno - 1][
            columns[0] : columns[1] if last == node.lineno else None
        ]
        self.reach(Command(self._file, node.lineno, last, columns, kind, text))

    def _block(self, statements: Sequence[ast.stmt]) -> Value:
        return YES if all(map(self._statement, statements)) else NEVER

    def _statement(self, node: ast.stmt) -> Value:
        match node:
            case ast.While(ast.Constant(True), body):
                self._block(body)
                return YES if any(isinstance(n, ast.Break) for n in ast.walk(node)) else NEVER
            case ast.If(test, body, orelse) | ast.While(test, body, orelse):
                self._reach(test, Kind.CONDITION)
                arms = partial(self._block, body), partial(self._block, orelse)
                result = self.branch(node, self._value(test), *arms)
                return result if isinstance(node, ast.If) else YES
            case ast.For(target, source, body, orelse):
                self._reach(source, Kind.CONDITION)
                self._bind(target, ARGUMENT if self._value(source) == ARGUMENT else ANYTHING)
                self._block(body)
                self._block(orelse)
            case ast.Match():
                return self._match(node)
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                self._define(node)
            case ast.With(items, body) | ast.AsyncWith(items, body):
                for item in items:
                    self._reach(item.context_expr)
                    self._value(item)
                self._block(body)
            case ast.Try() | ast.TryStar() | ast.AsyncFor():
                self._value(node)
            case ast.Assign(targets, value):
                self._reach(node, Kind.SETTING)
                for target in targets:
                    self._bind(target, self._value(value))
            case ast.AnnAssign(target, _, ast.expr() as value):
                self._reach(node, Kind.SETTING)
                self._bind(target, self._value(value))
            case ast.Return(value):
                self._reach(node)
                return self.leave(self._value(value) if value else _NONE)
            case ast.Expr(ast.Constant()) | ast.Global() | ast.Nonlocal() | ast.AnnAssign():
                pass  # These are not run.
            case ast.Expr(value):
                self._reach(node)
                return self._value(value)
            case _:
                self._reach(node)
                self._value(node)
                return NEVER if isinstance(node, ast.Raise | ast.Break | ast.Continue) else YES
        return YES

    def _define(self, node: _Function | ast.ClassDef) -> None:
        if isinstance(node, ast.ClassDef):
            self._block(node.body)
        for each in (*node.decorator_list, *getattr(node, "bases", ())):
            self._value(each)
        if node.decorator_list:
            self._decorated.append(node.name)

    def _match(self, node: ast.Match) -> Value:
        self._reach(node.subject, Kind.CONDITION)
        subject = self._value(node.subject)
        for case in node.cases:
            self._value(case.pattern)
            match case.pattern:
                case ast.MatchValue(word) | ast.MatchSequence([ast.MatchValue(word), *_]):
                    fits = self._contains(subject, self._value(word))
                case _:
                    fits = EITHER
            if True in self.outcomes(case, fits):
                with self.inside(Step(node, case)):
                    if not case.guard or True in self.outcomes(case.guard, self._value(case.guard)):
                        self._block(case.body)
        return YES

    def _bind(self, target: ast.expr, value: Value) -> None:
        if isinstance(target, ast.Name | ast.Attribute):
            self.assign(_variable(target), value)
        else:
            self._value(target)

    def _value(self, node: ast.AST) -> Value:
        match node:
            case ast.Constant(value):
                return frozenset({value})
            case ast.Attribute(ast.Name("sys"), "argv"):
                return ARGUMENT
            case ast.Name() | ast.Attribute():
                return self._name(node)
            case ast.Subscript(container, index):
                self._value(index)
                return ARGUMENT if self._value(container) == ARGUMENT else ANYTHING
            case ast.UnaryOp(ast.Not(), operand):
                return negated(self._value(operand))
            case ast.BoolOp(operator, operands):
                return self._either(operands, isinstance(operator, ast.Or))
            case ast.IfExp(test, body, orelse):
                arms = partial(self._value, body), partial(self._value, orelse)
                return self.branch(node, self._value(test), *arms)
            case ast.Compare(left, [operator], [right]):
                return self._compare(left, operator, right)
            case ast.Call():
                return self._call(node)
            case ast.arg(name) | ast.MatchAs(_, str(name)) | ast.alias(_, str(name)):
                self.assign(name, ANYTHING)
        for _, field in ast.iter_fields(node):
            children = field if isinstance(field, list) else [field]
            if children and isinstance(children[0], ast.stmt):
                self._block(children)
                continue
            for child in children:
                if isinstance(child, ast.AST):
                    self._value(child)
        return ANYTHING

    def _name(self, node: ast.Name | ast.Attribute) -> Value:
        if isinstance(node, ast.Attribute):
            self._value(node.value)
        if not isinstance(node.ctx, ast.Load):
            self.assign(_variable(node), ANYTHING)
        self.mention(_variable(node).lstrip("."))
        return self.read(_variable(node))

    def _either(self, operands: Sequence[ast.expr], is_or: bool) -> Value:
        first, rest = self._value(operands[0]), partial(self._either, operands[1:], is_or)
        if len(operands) == 1:
            return first

        def stop() -> Value:
            if is_unknown(first):
                return first if is_or else _FALSE_VALUES
            return frozenset(each for each in first if bool(each) == is_or) or ANYTHING

        return self.branch(operands[0], first, *((stop, rest) if is_or else (rest, stop)))

    def _compare(self, left: ast.expr, operator: ast.cmpop, right: ast.expr) -> Value:
        one, other = self._elements(left), self._elements(right)
        is_listed = any(isinstance(each, ast.List | ast.Tuple | ast.Set) for each in (left, right))
        if isinstance(operator, ast.Lt | ast.LtE | ast.Gt | ast.GtE):
            return EITHER
        if is_listed:
            holds = self.equal(one, other) | NO if one and other else EITHER
        elif isinstance(operator, ast.In | ast.NotIn):
            holds = self._contains(other, one)
        else:
            holds = self.equal(one, other)
        return negated(holds) if isinstance(operator, ast.NotEq | ast.NotIn | ast.IsNot) else holds

    def _contains(self, container: Value, item: Value) -> Value:
        return self.equal(container, item) | NO if is_unknown(container) else EITHER

    def _elements(self, node: ast.expr) -> Value:
        if isinstance(node, ast.List | ast.Tuple | ast.Set):
            return NEVER.union(*map(self._value, node.elts))
        return self._value(node)

    def _call(self, node: ast.Call) -> Value:
        callee = node.func
        name = _variable(callee) if isinstance(callee, ast.Name | ast.Attribute) else ""
        dotted = ast.unparse(callee) if name else ""
        self._reach(node, Kind.CONDITION if dotted in ("len", "any", "bool") else Kind.ACTION)
        match dotted, node.args:
            case "any", [ast.GeneratorExp(test, sources)]:
                for each in sources:
                    self._value(each)
                return truth_of(self._value(test)) | NO
            case "bool", [operand]:
                return truth_of(self._value(operand))
        given = [self._value(each) for each in node.args]
        named = {each.arg or "": self._value(each.value) for each in node.keywords}
        definitions = self._definitions.get(name.lstrip("."), [])
        is_unpacked = "" in named or any(isinstance(each, ast.Starred) for each in node.args)
        match definitions:
            case [ast.FunctionDef(decorator_list=[]) as function] if not is_unpacked:
                if isinstance(callee, ast.Attribute):
                    given.insert(0, self._value(callee.value) and ANYTHING)
                result = self._call_function(function, given, named)
                # An attribute of that name may also be a method of something else.
                return result if isinstance(callee, ast.Name) else ANYTHING
            case [ast.ClassDef(bases=[]) as kind] if not is_unpacked and name == dotted:
                for method in kind.body:
                    if isinstance(method, ast.FunctionDef) and method.name == "__init__":
                        self._call_function(method, [ANYTHING, *given], named)
                return self._use_class(kind, apart_from="__init__")
        self._value(callee)
        if name in (".add_argument", ".add_option"):
            self._declare_option(NEVER.union(*given), named)
        elif dotted in _COMPUTED_CALLS:
            self.call_unknown()
        elif dotted.partition(".")[0] in _TEST_RUNNERS:
            for found in self._definitions:
                if "test" in found.lower():
                    self.mention(found)
        return NEVER if dotted in _EXITS else ANYTHING

    def _call_function(
        self, function: ast.FunctionDef, given: list[Value], named: dict[str, Value]
    ) -> Value:
        spec = function.args
        positional = [each.arg for each in (*spec.posonlyargs, *spec.args)]
        defaults = dict(zip(reversed(positional), reversed(spec.defaults), strict=False))
        for each, default in zip(spec.kwonlyargs, spec.kw_defaults, strict=True):
            defaults |= {each.arg: default} if default else {}
        values = dict(zip(positional, given, strict=False)) | named
        for name in _parameters(spec):
            is_default = name in defaults and name not in values
            self.assign(
                name, self._value(defaults[name]) if is_default else values.get(name, ANYTHING)
            )
        result = self._run(function)
        is_generator = any(isinstance(n, ast.Yield | ast.YieldFrom) for n in ast.walk(function))
        return ANYTHING if is_generator else result

    def _declare_option(self, spellings: Value, settings: dict[str, Value]) -> None:
        """Set the attribute that argparse or optparse would."""
        words = sorted(map(str, spellings), key=lambda word: not word.startswith("--"))
        action = str(min(settings.get("action", _NONE), key=str, default=None))
        on, off = _ACTIONS.get(action, (settings.get("const", ANYTHING), _NONE))
        value = ARGUMENT
        if not self.flags.isdisjoint(words):
            value = settings.get("default", off) | (on if True in self.has_flag() else NEVER)
        for name in settings.get("dest") or map(_destination, words):
            self.assign(f".{name}", value)


def _variable(node: ast.Name | ast.Attribute) -> str:
    return node.id if isinstance(node, ast.Name) else f".{node.attr}"


def _destination(option: str) -> str:
    return option.lstrip("-").replace("-", "_")


def _parameters(spec: ast.arguments) -> list[str]:
    every = (*spec.posonlyargs, *spec.args, *spec.kwonlyargs, spec.vararg, spec.kwarg)
    return [each.arg for each in every if each]

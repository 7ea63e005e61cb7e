"""Rewriting expressions, so that tests and reads of variables go through `runtime.py`."""

from __future__ import annotations

import ast
from typing import Any

from rushlight._batch.source.jumps import load, placed

# A constant that stands for the runtime until the code is compiled. So no name is added.
RUNTIME = "<the runtime of rewritten code>"

ITEM = "loop.item"

# A parameter that marks a closure as a mere part of the user's function.
PART = "rewritten.part"

# Calls under these names may be meant for something that has a stand-in.
_DIVERTED = frozenset(
    {"range", "reversed", "enumerate", "zip", "unbind", "list", "tuple", "sum", "any", "all"}
    | {"bool", "int", "float", "min", "max", "tensor", "as_tensor", "item", "allclose", "equal"}
)
_CONSUMERS = ("sum", "list", "tuple", "any", "all")
_ORDERINGS = {
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
}
_MAY_BE_KEPT = (ast.Name, ast.BoolOp, ast.UnaryOp)
_BOUND_TO_FRAME = (ast.NamedExpr, ast.Yield, ast.YieldFrom, ast.Await)


def runtime(name: str) -> ast.expr:
    return ast.Attribute(ast.Constant(RUNTIME), name, ast.Load())


def call(name: str, model: ast.AST, *arguments: ast.expr) -> ast.expr:
    made: ast.expr = placed(ast.Call(runtime(name), list(arguments), []), model)
    return made


def signature(*names: str) -> ast.arguments:
    """Of a part."""
    given = [ast.arg(name) for name in names]
    return ast.arguments([], given, None, [ast.arg(PART)], [ast.Constant(None)], None, [])


def _later(body: ast.expr, *parameters: str) -> ast.expr:
    return ast.Lambda(signature(*parameters), body)


def _contains(nodes: list[Any], kinds: tuple[type, ...]) -> bool:
    return any(isinstance(part, kinds) for node in nodes for part in ast.walk(node))


def _called_name(node: ast.expr) -> str | None:
    function = getattr(node, "func", None)
    return getattr(function, "id", None) or getattr(function, "attr", None)


class Expressions:
    def __init__(
        self, variables: set[str], first_parameter: str | None, *, is_reads_only: bool = False
    ) -> None:
        self._is_reads_only = is_reads_only
        self._variables = variables
        self._first_parameter = first_parameter

    def test(self, node: ast.expr) -> ast.expr:
        """Rewrite one of which only the truth matters."""
        if isinstance(node, ast.BoolOp) and not _contains([node], _BOUND_TO_FRAME):
            return self._joined(node, [call("as_bool", v, self.test(v)) for v in node.values])
        return self.kept(node)

    def kept(self, node: ast.expr) -> ast.expr:
        """Rewrite one that may give a symbolic bool, since no function is given it directly."""
        if isinstance(node, ast.Compare) and (comparison := self._comparison(node)):
            return comparison
        rewritten: ast.expr = self.value(node)
        return rewritten

    def value(self, node: Any) -> Any:
        match node:
            case ast.Name(name, ast.Load()) if name in self._variables:
                return call("read", node, node)
            case ast.expr() if self._is_reads_only:
                pass
            case ast.Compare(ast.Name() as name, [ast.Is() | ast.IsNot() as op], [right]) if (
                isinstance(right, ast.Constant) and right.value is None
            ):
                is_none = call("is_none", node, name)
                return is_none if isinstance(op, ast.Is) else call("negation", node, is_none)
            case ast.UnaryOp(ast.Not(), operand):
                return call("negation", node, self.test(operand))
            case ast.BoolOp(_, values) if not _contains(values[1:], _BOUND_TO_FRAME):
                return self._joined(node, list(map(self.kept, values)))
            case ast.IfExp(test, body, orelse) if not _contains([body, orelse], _BOUND_TO_FRAME):
                ways = (_later(self.kept(way)) for way in (body, orelse))
                return call("choice", node, self.test(test), *ways)
            case ast.ListComp(element, generators) if self._is_movable(node):
                return self._comprehension(element, generators, "collect")
            case ast.Call():
                return self._call(node)
            case ast.pattern():
                return node
        return self.parts(node)

    def parts(self, node: Any) -> Any:
        """Rewrite the expressions that a node holds, but no statement."""
        for field, part in ast.iter_fields(node):
            if isinstance(part, list):
                part[:] = [self._part(each) for each in part]
            elif field not in ("annotation", "returns"):
                setattr(node, field, self._part(part))
        return node

    def _part(self, part: Any) -> Any:
        is_rewritten = isinstance(part, ast.AST) and not isinstance(part, ast.stmt)
        return self.value(part) if is_rewritten else part

    def _joined(self, node: ast.BoolOp, values: list[ast.expr]) -> ast.expr:
        name = "both" if isinstance(node.op, ast.And) else "either"
        joined = values[-1]
        for value in reversed(values[:-1]):
            joined = call(name, node, value, _later(joined))
        return joined

    def _comparison(self, node: ast.Compare) -> ast.expr | None:
        operands = [node.left, *node.comparators]
        if (
            any(type(op) not in _ORDERINGS for op in node.ops)
            or "type" in map(_called_name, operands)  # which the watcher must see compared
            or _contains(operands[2:], _BOUND_TO_FRAME)
        ):
            return None
        names = ast.Constant(tuple(_ORDERINGS[type(op)] for op in node.ops))  # type: ignore[arg-type]
        left, right, *others = map(self.value, operands)
        return call("compare", node, names, left, right, *map(_later, others))

    def _call(self, node: ast.Call) -> ast.expr:
        name = _called_name(node)
        if isinstance(node.func, ast.Name):
            if name == "super" and not node.args and self._first_parameter:
                node.args = [placed(load(n), node) for n in ("__class__", self._first_parameter)]
                return node
            first = node.args[0] if node.args else None
            is_lazy = isinstance(first, ast.GeneratorExp) and self._is_movable(first)
            if name in _CONSUMERS and is_lazy and isinstance(first, ast.GeneratorExp):
                items = self._comprehension(first.elt, first.generators, "Generated")
                node.args = node.args[1:]
                self.parts(node).args.insert(0, items)
                node.func = call("consumer", node, node.func)
                return node
        may_pass_bool = any(isinstance(each.value, _MAY_BE_KEPT) for each in node.keywords)
        self.parts(node)
        if name in _DIVERTED:
            node.func = call("stand_in", node, node.func)
        elif may_pass_bool:
            node.func = call("with_plain_flags", node, node.func)
        return node

    @staticmethod
    def _is_movable(node: ast.ListComp | ast.GeneratorExp) -> bool:
        """A lambda in it would see a variable for each item, where Python has one for all."""
        is_async = any(generator.is_async for generator in node.generators)
        return not (is_async or _contains([node], (*_BOUND_TO_FRAME, ast.Lambda)))

    def _comprehension(
        self, element: ast.expr, generators: list[ast.comprehension], name: str
    ) -> ast.expr:
        """A call with the iterable, and a function that lists what each of its items gives."""
        first, *others = generators
        if others:
            piece = self._comprehension(element, others, "collect")
        else:
            piece = ast.List([self.kept(element)], ast.Load())
        for test in reversed(first.ifs):
            nothing = ast.List([], ast.Load())
            piece = call("choice", test, self.test(test), _later(piece), _later(nothing))
        once = ast.comprehension(first.target, ast.Tuple([load(ITEM)], ast.Load()), [], 0)
        unpacking = ast.Subscript(ast.ListComp(piece, [once]), ast.Constant(0), ast.Load())
        return call(name, first.iter, self.value(first.iter), _later(unpacking, ITEM))

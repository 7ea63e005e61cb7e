"""Rewriting a function, so that its branches and loops are calls of `runtime.py`.

Each block becomes a closure over the function's own variables, which the runtime may call once, as
Python would, or else record as a region.
"""

from __future__ import annotations

import ast
from typing import Any

from rushlight._batch.source import variables
from rushlight._batch.source.expressions import ITEM, Expressions, call, runtime, signature
from rushlight._batch.source.jumps import Lowering, assign, blocks_of, load, placed

_FRAME_READERS = frozenset({"locals", "vars", "eval", "exec", "dir"})

_UPDATES = {
    ast.Add: "iadd",
    ast.Sub: "isub",
    ast.Mult: "imul",
    ast.MatMult: "imatmul",
    ast.Div: "itruediv",
    ast.FloorDiv: "ifloordiv",
    ast.Mod: "imod",
    ast.Pow: "ipow",
    ast.LShift: "ilshift",
    ast.RShift: "irshift",
    ast.BitAnd: "iand",
    ast.BitOr: "ior",
    ast.BitXor: "ixor",
}


def _parameters(function: ast.FunctionDef | ast.Lambda) -> list[str]:
    given = function.args
    listed = [*given.posonlyargs, *given.args, *given.kwonlyargs, given.vararg, given.kwarg]
    return [each.arg for each in listed if each]


def _reads_frame(node: ast.AST) -> bool:
    match node:
        case ast.Call(ast.Name(name), arguments) if name in _FRAME_READERS:
            return not arguments or name in ("eval", "exec")
    return False


def rewrite(function: ast.FunctionDef, free: tuple[str, ...], owner: str) -> None:
    """In place. `owner` is the class that mangles its names. Raises SyntaxError if it cannot."""
    if any(map(_reads_frame, ast.walk(function))):
        raise SyntaxError("it reads its variables by name")
    if _is_generator(function):
        raise SyntaxError("it is a generator")
    names = set(free) - {"__class__"}
    for node in ast.walk(function):
        if isinstance(node, ast.arg):
            names.add(node.arg)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
    _Function(function, names | {"jump.result"}, owner, is_method="__class__" in free).rewrite()


def _is_generator(function: ast.FunctionDef) -> bool:
    nodes = variables.own_nodes(function.body)
    return any(isinstance(node, ast.Yield | ast.YieldFrom) for node in nodes)


class _Function:
    def __init__(
        self, node: ast.FunctionDef, names: set[str], owner: str, *, is_method: bool
    ) -> None:
        self._node, self._names, self._owner = node, names, owner
        parameters = _parameters(node)
        self._expressions = Expressions(names, parameters[0] if is_method and parameters else None)
        self._globals = self._declared(ast.Global)
        self._nonlocals = self._declared(ast.Nonlocal)
        self._locals = variables.stored(node.body) - self._globals - self._nonlocals
        self._tries = 0  # that handle what is raised in the block being rewritten
        self._simplify(node.body)
        lowering = Lowering()
        node.body = lowering.function(node.body, runtime("UNSET"))
        self._locals |= variables.stored(node.body) - self._globals - self._nonlocals
        self._stops = lowering.stops
        self._liveness = variables.Liveness(node.body, lowering.stops)

    def _declared(self, kind: type[ast.Global | ast.Nonlocal]) -> set[str]:
        nodes = variables.own_nodes(self._node.body)
        return {name for node in nodes if isinstance(node, kind) for name in node.names}

    def _simplify(self, block: list[ast.stmt]) -> None:
        for place, statement in enumerate(block):
            new: ast.stmt = statement
            match statement:
                case ast.Global() | ast.Nonlocal() | ast.AnnAssign(value=None):
                    new = ast.Pass()
                case ast.AnnAssign(target, _, ast.expr() as value):
                    new = ast.Assign([target], value)
                case ast.Assign([ast.Name(name)], ast.IfExp(test, first, second)):
                    ways = ([assign(name, way, way)] for way in (first, second))
                    new = ast.If(test, *ways)  # so that the variable may be None for some
                case ast.Assert(test, message):
                    failure = ast.Assert(ast.Constant(False), message)
                    new = ast.If(load("__debug__"), [ast.If(test, [], [failure])], [])
                case _:
                    for inner in blocks_of(statement):
                        self._simplify(inner)
            block[place] = placed(new, statement)

    def rewrite(self) -> None:
        node = self._node
        never = [assign(name, ast.Constant(None), node) for name in sorted(self._locals)]
        binding = ast.If(ast.Constant(False), never or [ast.Pass()], [])  # which keeps them local
        node.body = [*self._declarations(self._nonlocals), binding, *self._block(node.body)]
        placed(node, node)

    def _declarations(self, outer: set[str]) -> list[ast.stmt]:
        kinds = ((ast.Global, self._globals), (ast.Nonlocal, outer))
        return [kind(sorted(names)) for kind, names in kinds if names]

    def _block(self, block: list[ast.stmt]) -> list[ast.stmt]:
        return [new for statement in block for new in self._statement(statement)]

    def _statement(self, node: ast.stmt) -> list[ast.stmt]:
        expressions = self._expressions
        match node:
            case ast.If():
                return self._if(node)
            case ast.For() | ast.While():
                return self._loop(node)
            case ast.FunctionDef() if not _is_generator(node):
                _Function(
                    expressions.parts(node), self._names, self._owner, is_method=False
                ).rewrite()
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                self._only_expressions(node)
            case ast.AugAssign(ast.Name(name), op, value):
                old, new = expressions.value(placed(load(name), node)), expressions.kept(value)
                how = ast.Constant(_UPDATES[type(op)])
                return [assign(name, call("update", node, how, old, new), node)]
            case ast.Assign(targets, value):
                node.targets = list(map(expressions.value, targets))
                node.value = expressions.kept(value)
            case ast.Return(ast.expr() as value):
                node.value = expressions.kept(value)
            case _:
                self._compound(expressions.parts(node))
        return [node]

    def _compound(self, node: ast.stmt) -> None:
        for block in blocks_of(node):
            is_tried = bool(getattr(node, "handlers", ())) and block is blocks_of(node)[0]
            self._tries += is_tried
            block[:] = self._block(block)
            self._tries -= is_tried

    def _only_expressions(self, definition: ast.stmt) -> None:
        """Its blocks cannot move into closures, but it may read this function's variables."""
        expressions = Expressions(self._names, None, is_reads_only=True)
        for statement in [node for node in ast.walk(definition) if isinstance(node, ast.stmt)]:
            expressions.parts(statement)

    def _part(self, name: str, stored: set[str], body: list[ast.stmt], *parameters: str) -> Any:
        lines = [*self._declarations(stored - self._globals), *body]
        return ast.FunctionDef(name, signature(*parameters), lines or [ast.Pass()], [], None)

    def _site(self, node: ast.stmt, parts: list[Any]) -> ast.expr:
        """The fields of a `Site`."""
        own = variables.stored(parts) & self._locals
        read = self._liveness.in_iteration.get(node, set())
        live = own & (self._liveness.after[node] | read)
        groups = (live, own - live, own & read, own & variables.replaced(parts))
        names = [tuple(sorted(map(self._mangled, group))) for group in groups]
        return ast.Constant((*names, self._stops.get(node), self._tries > 0))  # type: ignore[arg-type]

    def _mangled(self, name: str) -> str:
        is_private = name.startswith("__") and not name.endswith("__") and self._owner.strip("_")
        return f"_{self._owner.lstrip('_')}{name}" if is_private else name

    def _if(self, node: ast.If) -> list[ast.stmt]:
        both = node.body + node.orelse
        site, stored = self._site(node, both), variables.stored(both)
        made = [
            self._part("part.then", stored, self._block(node.body)),
            self._part("part.else", stored, self._block(node.orelse)),
        ]
        test = self._expressions.test(node.test)
        made.append(ast.Expr(call("if_", node, test, load("part.then"), load("part.else"), site)))
        return [placed(each, node) for each in made]

    def _loop(self, node: ast.For | ast.While) -> list[ast.stmt]:
        expressions = self._expressions
        parts = [node.target if isinstance(node, ast.For) else node.test, *node.body]
        site, stored = self._site(node, parts), variables.stored(parts)
        if isinstance(node, ast.For):
            unpacking = ast.Assign([expressions.value(node.target)], load(ITEM))
            made = [self._part("part.body", stored, [unpacking, *self._block(node.body)], ITEM)]
            start = call("for_", node, expressions.value(node.iter), load("part.body"), site)
        else:
            made = [
                self._part("part.test", stored, [ast.Return(expressions.test(node.test))]),
                self._part("part.body", stored, self._block(node.body)),
            ]
            start = call("while_", node, load("part.test"), load("part.body"), site)
        return [placed(each, node) for each in (*made, ast.Expr(start))]

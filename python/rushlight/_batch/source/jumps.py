"""Turning `break`, `continue` and `return` into flags, so that each block runs to its end."""

from __future__ import annotations

import ast
from typing import Any, NamedTuple

# No identifier has a dot, so these clash with none of the user's.
RETURNED, RESULT = "jump.returned", "jump.result"

DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
_JUMPS = (ast.Break, ast.Continue, ast.Return)


class _Loop(NamedTuple):
    skip: str  # the rest of this iteration
    stop: str


def placed(node: Any, model: ast.AST) -> Any:
    """Give the new parts of a node the first line of another."""
    for part in ast.walk(node):
        if "lineno" in part._attributes and not hasattr(part, "lineno"):
            line = model.lineno  # type: ignore[attr-defined]
            vars(part).update(lineno=line, end_lineno=line, col_offset=-1, end_col_offset=-1)
    return node


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def assign(name: str, value: ast.expr, model: ast.AST) -> ast.stmt:
    statement: ast.stmt = placed(ast.Assign([ast.Name(name, ast.Store())], value), model)
    return statement


def blocks_of(statement: ast.AST) -> list[list[ast.stmt]]:
    """The lists of statements that it holds, if it runs them itself."""
    if isinstance(statement, DEFINITIONS):
        return []
    parts = [statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]
    names = ("body", "orelse", "finalbody")
    return [getattr(part, name) for part in parts for name in names if hasattr(part, name)]


def _has(block: list[ast.stmt], kinds: tuple[type, ...] = _JUMPS) -> bool:
    """Whether a jump of these kinds may leave the block."""
    for statement in block:
        if isinstance(statement, ast.For | ast.While):
            inner = tuple(kind for kind in kinds if kind is ast.Return)
            if _has(statement.body, inner) or _has(statement.orelse, kinds):
                return True
        elif isinstance(statement, kinds) or any(_has(b, kinds) for b in blocks_of(statement)):
            return True
    return False


def _always_jumps(block: list[ast.stmt]) -> bool:
    return any(
        isinstance(each, _JUMPS)
        or (isinstance(each, ast.If) and _always_jumps(each.body) and _always_jumps(each.orelse))
        for each in block
    )


class Lowering:
    """Of one function's jumps. `stops` then names the flag that ends each loop that has one."""

    def __init__(self) -> None:
        self.stops: dict[ast.stmt, str] = {}
        self._loops: list[_Loop] = []
        self._count = 0

    def function(self, body: list[ast.stmt], unset: ast.expr) -> list[ast.stmt]:
        """`unset` stands for the result until there is one."""
        if not _has([each for each in body if not isinstance(each, ast.Return)], (ast.Return,)):
            return [new for each in body for new in self._outermost(each)]
        start = [assign(RETURNED, ast.Constant(False), body[0]), assign(RESULT, unset, body[0])]
        last = body[-1]
        lowered = self._block([*body, placed(ast.Return(None), last)])
        return [*start, *lowered, placed(ast.Return(load(RESULT)), last)]

    def _outermost(self, statement: ast.stmt) -> list[ast.stmt]:
        return [statement] if isinstance(statement, ast.Return) else self._statement(statement)

    def _unless_jumped(self, lowered: list[ast.stmt]) -> list[ast.stmt]:
        flag = self._loops[-1].skip if self._loops else RETURNED
        return [placed(ast.If(load(flag), [], lowered), lowered[0])] if lowered else []

    def _block(self, block: list[ast.stmt]) -> list[ast.stmt]:
        lowered: list[ast.stmt] = []
        for place, statement in enumerate(block):
            if not _has([statement]):
                lowered += self._statement(statement)
                continue
            rest = [] if _always_jumps([statement]) else block[place + 1 :]
            if isinstance(statement, ast.If) and _always_jumps(statement.body):
                statement.orelse, rest = statement.orelse + rest, []
            elif isinstance(statement, ast.If) and _always_jumps(statement.orelse):
                statement.body, rest = statement.body + rest, []
            return lowered + self._statement(statement) + self._unless_jumped(self._block(rest))
        return lowered

    def _statement(self, statement: ast.stmt) -> list[ast.stmt]:
        if isinstance(statement, _JUMPS):
            return self._jump(statement)
        if isinstance(statement, ast.For | ast.While):
            return self._loop(statement)
        is_try = isinstance(statement, ast.Try | ast.TryStar)
        if is_try and _has(getattr(statement, "finalbody", [])):
            raise SyntaxError("it jumps out of a finally clause")
        may_skip_else = is_try and _has(blocks_of(statement)[0])
        for block in blocks_of(statement):
            block[:] = self._block(block)
        if may_skip_else and isinstance(statement, ast.Try | ast.TryStar):
            statement.orelse = self._unless_jumped(statement.orelse)
        return [statement]

    def _jump(self, jump: ast.stmt) -> list[ast.stmt]:
        if isinstance(jump, ast.Return):
            lowered = [assign(RESULT, jump.value or ast.Constant(None), jump)]
            flags = [RETURNED, *(flag for loop in self._loops for flag in loop)]
        else:
            lowered, loop = [], self._loops[-1]
            flags = [*loop] if isinstance(jump, ast.Break) else [loop.skip]
        return lowered + [assign(flag, ast.Constant(True), jump) for flag in flags]

    def _loop(self, loop: ast.For | ast.While) -> list[ast.stmt]:
        self._count += 1
        flags = _Loop(f"jump.skip{self._count}", f"jump.stop{self._count}")
        may_stop = _has(loop.body, (ast.Break, ast.Return))
        self._loops.append(flags)
        loop.body = [assign(flags.skip, ast.Constant(False), loop), *self._block(loop.body)]
        self._loops.pop()
        ending, loop.orelse = self._block(loop.orelse), []
        if not may_stop:
            return [loop, *ending]
        self.stops[loop] = flags.stop
        if ending:
            ending = [placed(ast.If(load(flags.stop), [], ending), ending[0])]
        return [assign(flags.stop, ast.Constant(False), loop), loop, *ending]

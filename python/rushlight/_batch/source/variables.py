"""Which variables a block sets, and which of them are read again."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator

from rushlight._batch.source.jumps import DEFINITIONS, blocks_of


def own_nodes(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """All that belong to the same function, without the targets of its comprehensions."""
    waiting = list(nodes)
    while waiting:
        yield (node := waiting.pop())
        hidden = getattr(node, "target", None) if isinstance(node, ast.comprehension) else None
        if not isinstance(node, DEFINITIONS):
            waiting += (child for child in ast.iter_child_nodes(node) if child is not hidden)


def _name_set_by(node: ast.AST) -> str | None:
    match node:
        case ast.Name(name, ast.Store() | ast.Del()):
            return name
        case ast.alias(name, other_name):
            return other_name or name.partition(".")[0]
        case ast.MatchMapping(rest=name):
            return name
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            return node.name
        case ast.ExceptHandler() | ast.MatchAs() | ast.MatchStar():
            return node.name
    return None


def stored(nodes: Iterable[ast.AST]) -> set[str]:
    return {name for node in own_nodes(nodes) if (name := _name_set_by(node))}


def replaced(nodes: Iterable[ast.AST]) -> set[str]:
    """Those that are set by more than augmented assignments, which leave a tensor itself."""
    parts = list(own_nodes(nodes))
    updated = {part.target for part in parts if isinstance(part, ast.AugAssign)}
    return {name for part in parts if part not in updated and (name := _name_set_by(part))}


def used(nodes: Iterable[ast.AST]) -> set[str]:
    names = set()
    for part in (part for node in nodes for part in ast.walk(node)):
        match part:
            case ast.Name(name, ast.Load() | ast.Del()) | ast.AugAssign(ast.Name(name)):
                names.add(name)
            case ast.Nonlocal(declared):
                names.update(declared)
    return names


def _captured(body: list[ast.stmt]) -> set[str]:
    """Those that code may read at a time that its place does not show."""
    names: set[str] = set()
    for node in own_nodes(body):
        if isinstance(node, ast.Lambda | ast.FunctionDef):
            parameters = {part.arg for part in ast.walk(node.args) if isinstance(part, ast.arg)}
            names |= used([node]) - parameters
        elif isinstance(node, (*DEFINITIONS, ast.GeneratorExp)):
            names |= used([node])
    return names


def _certainly_set(targets: Iterable[ast.expr]) -> set[str]:
    return {name for name in stored(targets) if name not in used(targets)}


class Liveness:
    """Of a function that has no jumps. It may take a dead variable for a live one."""

    def __init__(self, body: list[ast.stmt], stops: dict[ast.stmt, str]) -> None:
        self.after: dict[ast.stmt, set[str]] = {}
        self.in_iteration: dict[ast.stmt, set[str]] = {}  # read before the iteration sets them
        self._stops = stops
        self._always = _captured(body)
        self._block(body, self._always)

    def _block(self, block: list[ast.stmt], live: set[str]) -> set[str]:
        for statement in reversed(block):
            self.after[statement] = live = live | self._always
            live = self._before(statement, live)
        return live

    def _before(self, statement: ast.stmt, live: set[str]) -> set[str]:
        match statement:
            case ast.Assign(targets):
                return live - _certainly_set(targets) | used([statement])
            case ast.If(test, body, orelse):
                return self._block(body, live) | self._block(orelse, live) | used([test])
            case ast.With(items, body):
                return self._block(body, live) | used(items)
            case ast.For() | ast.While():
                return self._loop(statement, live)
        live = live | used([statement])
        for block in blocks_of(statement):
            self._block(block, live)
        return live

    def _loop(self, loop: ast.For | ast.While, live: set[str]) -> set[str]:
        if loop not in self.in_iteration:
            read = self._block(loop.body, set())
            if isinstance(loop, ast.For):
                self.in_iteration[loop] = read - _certainly_set([loop.target]) | used([loop.target])
            else:
                self.in_iteration[loop] = read | used([loop.test])
        live = live | self.in_iteration[loop]
        self._block(loop.body, live | {self._stops.get(loop, "")})
        return live | used([loop.iter]) if isinstance(loop, ast.For) else live

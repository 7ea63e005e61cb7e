"""Finding a function's source, and compiling its rewritten form to take the place of its code."""

from __future__ import annotations
import __future__

import ast
import copy
import dis
import functools
import linecache
import sys
from collections.abc import Iterator
from types import CodeType, ModuleType
from typing import Any

from rushlight._batch.source import statements
from rushlight._batch.source.expressions import PART, RUNTIME
from rushlight._batch.source.jumps import assign, placed

_INNER = "rewritten.function"

# These differ with what else was compiled along with a function.
_INCIDENTAL = ("PUSH_NULL", "EXTENDED_ARG", "NOP")


class UnavailableError(Exception):
    """Says why a function cannot be rewritten."""


def is_part(code: CodeType) -> bool:
    return PART in code.co_varnames


def _text_of(code: CodeType, entries: dict[str, Any]) -> str:
    if code.co_filename == "<string>" and "-c" in sys.orig_argv[:-1]:
        return sys.orig_argv[sys.orig_argv.index("-c") + 1]
    linecache.checkcache(code.co_filename)
    return "".join(linecache.getlines(code.co_filename, entries))


@functools.lru_cache(maxsize=8)
def _parsed(text: str) -> ast.AST:
    flags = ast.PyCF_ONLY_AST | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    tree: ast.AST = compile(text, "<source>", "exec", flags, dont_inherit=True)
    return tree


def _candidates(tree: ast.AST, code: CodeType) -> Iterator[tuple[ast.FunctionDef, str]]:
    """Copies of the functions that start on its line, each with the class that it is in."""
    waiting = [(tree, "")]
    while waiting:
        node, owner = waiting.pop()
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            start = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
            if (start, getattr(node, "name", "<lambda>")) == (code.co_firstlineno, code.co_name):
                yield _bare(copy.deepcopy(node)), owner
        owner = node.name if isinstance(node, ast.ClassDef) else owner
        waiting += [
            (child, owner)
            for child in ast.iter_child_nodes(node)
            if (getattr(child, "end_lineno", None) or sys.maxsize) >= code.co_firstlineno
        ]


def _bare(node: ast.FunctionDef | ast.Lambda) -> ast.FunctionDef:
    """Without what its definition evaluates, which the function object already holds."""
    arguments = node.args
    arguments.defaults, arguments.kw_defaults = [], [None] * len(arguments.kwonlyargs)
    for part in ast.walk(arguments):
        if isinstance(part, ast.arg):
            part.annotation = None
    body: list[ast.stmt] = [ast.Return(node.body)] if isinstance(node, ast.Lambda) else node.body
    bare: ast.FunctionDef = placed(ast.FunctionDef(_INNER, arguments, body, [], None), node)
    return bare


def _compiled(function: ast.FunctionDef, owner: str, like: CodeType) -> CodeType:
    """Inside a function that has its free variables, and a class that mangles as its own did."""
    free = [assign(name, ast.Constant(None), function) for name in like.co_freevars]
    nothing = ast.arguments([], [], None, [], [], None, [])
    outer: ast.stmt = ast.FunctionDef("outer", nothing, [*free, function], [], None)
    if owner:
        outer = ast.ClassDef(owner, [], [], [outer], [])
    module = placed(ast.Module([outer], []), function)
    flags = like.co_flags & __future__.annotations.compiler_flag
    code: CodeType = compile(module, like.co_filename, "exec", flags, dont_inherit=True)
    while code.co_name != _INNER:
        code = next(each for each in code.co_consts if isinstance(each, CodeType))
    return code


def _meaning(code: CodeType) -> list[object]:
    steps: list[object] = []
    for step in dis.get_instructions(code):
        argument = None if step.opcode in dis.hasjrel else step.argval
        if isinstance(argument, CodeType):
            argument = _meaning(argument)
        elif isinstance(argument, str) and "<locals>" in argument:
            argument = None
        if step.opname not in _INCIDENTAL:
            steps.append((step.opname.replace("LOAD_METHOD", "LOAD_ATTR"), argument))
    return steps


def _is_instrumented(code: CodeType) -> bool:
    """As by pytest, which rewrites assertions."""
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return any(name.startswith("@") for name in code.co_names) or any(map(_is_instrumented, inner))


def _finished(code: CodeType, name: str, path: str, runtime: ModuleType) -> CodeType:
    """With the runtime in place, and the names that tracebacks and origins should show."""
    constants = []
    for each in code.co_consts:
        if not isinstance(each, CodeType):
            constants.append(runtime if type(each) is str and each == RUNTIME else each)
        elif is_part(each):
            constants.append(_finished(each, name, path, runtime))
        else:
            inner = f"{path}.<locals>.{each.co_name}"
            constants.append(_finished(each, each.co_name, inner, runtime))
    return code.replace(co_consts=tuple(constants), co_name=name, co_qualname=path)


def rewritten(code: CodeType, entries: dict[str, Any], runtime: ModuleType) -> CodeType:
    """Code with the same parameters and free variables. `entries` are the function's globals."""
    try:
        text = _text_of(code, entries)
        found = list(_candidates(_parsed(text), code))
    except (SyntaxError, ValueError):
        found = []
    if not found:
        raise UnavailableError("its source code cannot be found; define it in a file or a notebook")
    try:
        for function, owner in found:
            is_trusted = len(found) == 1 and _is_instrumented(code)
            if is_trusted or _meaning(_compiled(function, owner, code)) == _meaning(code):
                statements.rewrite(function, code.co_freevars, owner)
                new = _compiled(function, owner, code)
                if new.co_freevars != code.co_freevars:
                    raise SyntaxError("code that never runs names its free variables")
                return _finished(new, code.co_name, code.co_qualname, runtime)
    except SyntaxError as error:
        raise UnavailableError(error.msg) from None
    raise UnavailableError("its source code has changed since it was loaded")

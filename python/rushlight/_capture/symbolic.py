"""Symbolic sizes as the recorded function sees them: nodes behind torch.SymInt and its kin.

PyTorch calls a node's methods by name, from Python and from C++. An operation that sizes cannot
express pins its operands, so that the graph is narrower but never wrong.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch

from rushlight._capture import strides as layouts
from rushlight._ir import sizes
from rushlight._ir.sizes import Int, Size, SizeOp
from rushlight._ir.values import Graph, Value

_PINNED: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "mod": operator.mod,
    "neg": operator.neg,
    "pos": operator.pos,
    "abs": abs,
    "eq": operator.eq,
    "ne": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "int_floordiv": operator.floordiv,
    "floordiv": operator.floordiv,
    "int_truediv": operator.truediv,
    "float_truediv": operator.truediv,
    "truediv": operator.truediv,
    "pow": operator.pow,
    "float_pow": operator.pow,
    "pow_by_natural": operator.pow,
    "lshift": operator.lshift,
    "rshift": operator.rshift,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "sym_and": operator.and_,
    "sym_or": operator.or_,
    "sym_not": operator.not_,
    "sym_min": min,
    "sym_max": max,
    "sym_float": float,
    "sym_ite": lambda condition, a, b: a if condition else b,
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
    "round": round,
    "is_integer": float.is_integer,
    **{
        f"sym_{name}": getattr(math, name)
        for name in (
            "sqrt",
            "cos",
            "cosh",
            "sin",
            "sinh",
            "tan",
            "tanh",
            "asin",
            "acos",
            "atan",
            "log2",
        )
    },
}

# The operations that stay symbolic on ints and bools.
_ON_SIZES: dict[str, Callable[..., Int]] = {
    **{name: _PINNED[name] for name in ("add", "sub", "mul", "neg", "pos")},
    "mod": lambda a, b: a % _nonzero(b),
    "int_floordiv": lambda a, b: a // _nonzero(b),
    "floordiv": lambda a, b: a // _nonzero(b),
    "abs": lambda a: sizes.larger(a, -a),
    "sym_min": sizes.smaller,
    "sym_max": sizes.larger,
    "floor": lambda a: a,
    "ceil": lambda a: a,
    "trunc": lambda a: a,
}
_CONDITIONS: dict[str, Callable[..., Int]] = {
    "eq": lambda a, b: sizes.apply(SizeOp.EQ, a, b),
    "ne": lambda a, b: _negated(sizes.apply(SizeOp.EQ, a, b)),
    "lt": lambda a, b: sizes.apply(SizeOp.LT, a, b),
    "le": lambda a, b: sizes.apply(SizeOp.LE, a, b),
    "gt": lambda a, b: sizes.apply(SizeOp.LT, b, a),
    "ge": lambda a, b: sizes.apply(SizeOp.LE, b, a),
    "sym_and": lambda a, b: sizes.apply(SizeOp.AND, a, b),
    "sym_or": lambda a, b: sizes.apply(SizeOp.OR, a, b),
    "sym_not": lambda a: _negated(a),  # noqa: PLW0108 - defined below
}

# The operations that stay symbolic on floats, with their core operators.
ON_REALS = {
    "add": "add",
    "sub": "sub",
    "mul": "mul",
    "neg": "neg",
    "abs": "abs",
    "int_truediv": "div",
    "float_truediv": "div",
    "truediv": "div",
    "floordiv": "floor_div",
    "mod": "mod",
    "float_pow": "pow",
    "sym_sqrt": "sqrt",
    "sym_float": "copy",
}
_DIVISIONS = ("int_truediv", "float_truediv", "truediv", "floordiv", "mod")


def _nonzero(divisor: Int) -> Int:
    if divisor == 0:
        raise ZeroDivisionError("division by zero")
    return divisor


def _negated(condition: Int) -> Int:
    return sizes.apply(SizeOp.NOT, condition) if isinstance(condition, Size) else 1 - condition


class Real:
    """A float computed from symbolic sizes, such as `length ** -0.5`."""

    def __init__(self, name: str, operands: Sequence[Node]) -> None:
        self.operator = ON_REALS[name]
        self.operands = operands
        self.is_ratio_of_sizes = name == "int_truediv"
        self.hint = float(at_hints(name, operands))

    def __float__(self) -> float:
        for node in self.operands:
            node.pin()
        return self.hint

    def value(self, graph: Graph) -> Value:
        return graph.emit(self.operator, [node.as_double(graph) for node in self.operands])

    def combine(self, name: str, nodes: Sequence[Node]) -> Node | None:  # noqa: ARG002
        """The result of an operation that has this among its operands, if not the usual one."""
        return None


def _comparison(name: str) -> Callable[[GuardedReal, object], bool]:
    def compare(real: GuardedReal, other: object) -> bool:
        if not isinstance(other, int | float):
            return NotImplemented  # type: ignore[no-any-return]
        return bool(_operate(name, (Node(real, float), _node(other))).pin())

    return compare


class GuardedReal(Real):
    """One that is known before a run, so that comparing it with a number does not pin it."""

    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("lt", "le", "gt", "ge"))
    __eq__, __ne__ = map(_comparison, ("eq", "ne"))
    __hash__ = Real.__hash__


class Node:
    """An int, a float or a bool, symbolic or not."""

    __slots__ = ("number", "pytype")

    def __init__(self, number: Int | float | Real, pytype: type) -> None:
        self.number = number
        self.pytype = pytype

    def as_double(self, graph: Graph) -> Value:
        number = self.number
        return (
            number.value(graph) if isinstance(number, Real) else graph.scalar(number, torch.float64)
        )

    def peek(self, *_where: object) -> Any:
        """The value in this call, without a guard."""
        number = self.number
        if isinstance(number, Size):
            return self.pytype(sizes.hint(number))
        return number.hint if isinstance(number, Real) else self.pytype(number)

    def pin(self, *_where: object) -> Any:
        """The value in this call, with a guard."""
        if self.pytype is bool and isinstance(self.number, Size):
            return sizes.decide(self.number)
        return self.pytype(self.number)

    int_ = guard_int = guard_float = guard_bool = guard_size_oblivious = pin
    require_hint = peek

    def bool_(self) -> bool:
        truth = self if self.pytype is bool else _operate("ne", (self, _node(0)))
        return bool(truth.pin())

    def expect_true(self, *_where: object) -> bool:
        return sizes.decide(cast("Int", self.number), is_relied_on=True)

    def guard_or_false(self, *_where: object) -> bool:
        return not sizes.may_presume(cast("Int", self.number), False) and self.pin()

    def guard_or_true(self, *_where: object) -> bool:
        return sizes.may_presume(cast("Int", self.number), True) or self.pin()

    def __getattr__(self, name: str) -> Callable[..., Node]:
        if name not in _PINNED:
            raise AttributeError(name)
        return lambda *others: _operate(name, (self, *(_node(o) for o in others if o is not None)))

    def is_int(self) -> bool:
        return self.pytype is int

    def is_float(self) -> bool:
        return self.pytype is float

    def is_bool(self) -> bool:
        return self.pytype is bool

    def is_constant(self) -> bool:
        return not isinstance(self.number, Size | Real)

    def is_symbolic(self) -> bool:
        return not self.is_constant()

    def is_nested_int(self) -> bool:
        return False

    def has_hint(self) -> bool:
        """Indexing tests a size for 1 only if it has one."""
        if self.pytype is not int or not isinstance(self.number, Size):
            return True
        return not sizes.may_presume(sizes.apply(SizeOp.EQ, self.number, 1), False)

    def maybe_as_int(self) -> int | None:
        return self.number if isinstance(self.number, int) and self.pytype is int else None

    def statically_known_true(self, *_where: object) -> bool:
        return self.is_constant() and bool(self.number)

    def clone(self) -> Node:
        return self

    def wrap_int(self, number: float) -> Node:
        return _node(number)

    wrap_float = wrap_bool = wrap_int

    def shown(self) -> Any:
        """The value to put in a text, which is mostly a message that is never used.

        A trace finds that out by answering the test falsely, and then a value is shown that
        differs in length, magnitude and last digit.
        """
        if self.pytype is int and isinstance(self.number, Size):
            now = sizes.hint(self.number)
            return now if self.number == now else now * 10**6 + 10**12 + (now + 1) % 10
        return self.pin()

    def _graph_repr(self) -> str:
        return repr(self.shown())

    def _dense(self, shape: list[Node], strides: list[Node], order: layouts.Order) -> Node:
        equal = layouts.exactly_equal
        return _node(layouts.is_dense(_ints(shape), _ints(strides), order, equal))

    def is_contiguous(self, shape: list[Node], strides: list[Node]) -> Node:
        return self._dense(shape, strides, layouts.row_major(len(shape)))

    def is_channels_last_contiguous_2d(self, shape: list[Node], strides: list[Node]) -> Node:
        return self._dense(shape, strides, layouts.channels_last(len(shape)))

    def is_channels_last_strides_2d(self, shape: list[Node], strides: list[Node]) -> Node:
        return _node(layouts.looks_channels_last(_ints(shape), _ints(strides)))

    is_channels_last_contiguous_3d = is_channels_last_contiguous_2d
    is_channels_last_strides_3d = is_channels_last_strides_2d

    def is_non_overlapping_and_dense(self, shape: list[Node], strides: list[Node]) -> Node:
        return self._dense(shape, strides, layouts.order_of(_ints(shape), _ints(strides)))

    def str(self) -> Any:
        """For C++'s error messages, which need no guard."""
        return repr(self.peek())


def plain_operation(name: str) -> Callable[..., Any]:
    """What a node's method of that name does to plain numbers."""
    return _PINNED[name]


def at_hints(name: str, nodes: Sequence[Node]) -> Any:
    """The result of an operation in this call, without a guard."""
    return _PINNED[name](*(node.peek() for node in nodes))


def _node(number: Node | float) -> Node:
    return number if isinstance(number, Node) else Node(number, type(number))


def _ints(nodes: Sequence[Node]) -> tuple[Any, ...]:
    return tuple(node.number for node in nodes)


def _operate(name: str, nodes: Sequence[Node]) -> Node:
    if not all(node.is_constant() for node in nodes):
        integral = float not in [node.pytype for node in nodes]
        if integral and name in _ON_SIZES:
            return Node(_ON_SIZES[name](*_ints(nodes)), int)
        if integral and name in _CONDITIONS:
            return Node(_CONDITIONS[name](*_ints(nodes)), bool)
        real = nodes[0].number
        if name in ("floor", "ceil") and isinstance(real, Real) and real.is_ratio_of_sizes:
            a, b = _ints(real.operands)
            return Node(a // _nonzero(b) if name == "floor" else -(-a // _nonzero(b)), int)
        for node in nodes:
            if isinstance(node.number, Real) and (result := node.number.combine(name, nodes)):
                return result
        if name in ON_REALS:
            if name in _DIVISIONS and isinstance(nodes[1].number, Size):
                _nonzero(nodes[1].number)
            return Node(Real(name, nodes), float)
    pinned = _node(_PINNED[name](*(node.pin() for node in nodes)))
    # PyTorch's own methods reject a float that says that it is constant.
    return Node(Real("sym_float", (pinned,)), float) if pinned.is_float() else pinned


def floor_divide(a: Any, b: Any) -> Any:
    """Python's `//` on floats, which is not the floor of their rounded quotient."""
    nodes = [x.node if isinstance(x, SYMBOLIC_TYPES) else _node(x) for x in (a, b)]
    return torch.SymFloat(_operate("floordiv", nodes))


def to_torch(size: Int) -> Any:
    return torch.SymInt(Node(size, int)) if isinstance(size, Size) else size


def from_torch(number: torch.SymInt | torch.SymFloat | torch.SymBool) -> Int | float | Real:
    node = number.node
    if not isinstance(node, Node):  # a constant that C++ made
        return bool(number) if isinstance(number, torch.SymBool) else int(number)
    return bool(node.pin()) if node.pytype is bool else node.number


SYMBOLIC_TYPES = (torch.SymInt, torch.SymFloat, torch.SymBool)

"""Python's ints and floats that a call reads, and that have changed since an earlier recording.

An int becomes a size, which a guard binds. A float stays in the guards' registers, where Python
computes what follows from it, until an operator takes it as an input.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from rushlight import _native
from rushlight._capture.guards import Source
from rushlight._capture.symbolic import GuardedReal, Node, Real, plain_operation, to_torch
from rushlight._errors import Error
from rushlight._ir.sizes import Size, hint, to_dim
from rushlight._ir.values import Graph, Value

if TYPE_CHECKING:
    from rushlight._capture.recorder import Recorder

# Larger ints, such as hashes and seeds, would overflow the arithmetic of sizes.
_MAGNITUDE_MAX = 1 << 40

_UNBOUND = -1

# The operations for which the graph gives what Python does, whatever their operands are.
_TOTAL = ("add", "sub", "mul", "neg", "abs", "sym_float")
_DIVISIONS = ("truediv", "float_truediv")


class Numbers:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._meetings: Counter[str] = Counter()  # since objects may share a path
        self._symbols: dict[int, str] = {}  # the paths of the ints, by their symbols' indices
        self.are_symbolic = False

    def may_vary(self, value: object) -> bool:
        """Whether this is a number that would be symbolic, once it had changed."""
        tape = self._recorder.tape
        fits = type(value) is float or (type(value) is int and 0 < abs(value) <= _MAGNITUDE_MAX)
        return fits and not tape.is_closed and tape.lessons.numbers_may_vary

    def meet(self, source: Source) -> Any:
        """Guard an int or a float. Returns what the function should see."""
        tape, checks, number = self._recorder.tape, self._recorder.reach.checks, source.value
        self._meetings[source.path] += 1
        place = source.path, self._meetings[source.path]
        if not (tape.lessons.number_varies(place, number) and self.may_vary(number)):
            checks.test("equal", source, number)
            return number
        self.are_symbolic = True
        if type(number) is float:
            checks.test("type", source, float).once()
            return torch.SymFloat(Node(_Loaded(self._recorder, source), float))
        index, sign = tape.symbol_count(), 1 if number > 0 else -1
        self._symbols[index] = source.path
        checks.test("number", source, sign * _MAGNITUDE_MAX, index).once()
        return to_torch(sign * tape.symbol(abs(number), 1))

    def guard_overflow(self, size: Size) -> None:
        """Before a size is given to Python, whose ints have no limit."""
        for path in list(self._symbols.values())[:1]:
            odd = 2 * size + 1  # so never false, unless it overflows
            hint(odd)
            self._recorder.reach.checks.require(to_dim(odd), path)

    def behind(self, program: _native.Program, condition: int) -> str | None:
        """The path of an int that a condition on sizes reads."""
        for index, path in self._symbols.items():
            values = self._recorder.tape.hints()
            with memoryview(values).cast("q") as symbols:
                symbols[index] = _UNBOUND
            try:
                program.size(condition, values)
            except Error:
                return path
        return None


class _Loaded(GuardedReal):
    """A float that the guards of each call load, or compute from one that they load."""

    def __init__(self, recorder: Recorder, source: Source) -> None:
        self.is_ratio_of_sizes = False
        self.hint = source.value
        self.register = source.register
        self._recorder = recorder
        self._source = source
        self._tensor: torch.Tensor | None = None

    def __float__(self) -> float:
        self._recorder.reach.checks.test("equal", self._source, self.hint).once()
        return self.hint

    def value(self, _graph: Graph) -> Value:
        if self._tensor is None:
            with torch._C._DisableTorchDispatch():
                source = self._compute(_as_tensor)
                source.is_argument = source.is_given = False
                self._tensor = self._recorder.reach.visit(source, replaceable=False)
        return self._recorder.trace(self._tensor).value

    def _compute(self, function: Callable[[float], Any]) -> Source:
        source = self._recorder.reach.checks.call(self._source, function)
        source.load.once()
        return source

    def combine(self, name: str, nodes: Sequence[Node]) -> Node | None:
        if not all(node.number is self or node.is_constant() for node in nodes):
            return _mix(name, nodes)
        operands = [None if node.number is self else node.peek() for node in nodes]
        result = self._compute(functools.partial(_apply, plain_operation(name), operands))
        checks = self._recorder.reach.checks
        if type(result.value) is float:
            checks.test("type", result, float).once()
            return Node(_Loaded(self._recorder, result), float)
        checks.test("equal", result, result.value).once()
        return Node(result.value, type(result.value))


class _Mixed(Real):
    """A float that the graph computes, from several that vary."""

    def combine(self, name: str, nodes: Sequence[Node]) -> Node | None:
        return _mix(name, nodes)


def _mix(name: str, nodes: Sequence[Node]) -> Node | None:
    """Anything that Python might raise on is left to the present values."""
    if name in _TOTAL or (name in _DIVISIONS and nodes[1].bool_()):
        return Node(_Mixed(name, nodes), float)
    for node in nodes:
        node.pin()
    return None


def register_of(real: Real) -> int | None:
    """Where the guards hold a float, if they do."""
    return real.register if isinstance(real, _Loaded) else None


def _apply(operation: Callable[..., Any], operands: Sequence[Any], number: float) -> Any:
    return operation(*[number if operand is None else operand for operand in operands])


def _as_tensor(number: float) -> torch.Tensor:
    return torch.scalar_tensor(number, dtype=torch.float64, device="cpu")

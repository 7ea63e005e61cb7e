"""Python numbers that a graph takes as inputs, so that it serves again when they change."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TypeAlias

import torch

from rushlight._capture.symbolic import GuardedReal, Real
from rushlight._ir.values import Graph, Value

# In the order of Python's own codes for them. The next code asks for the very same number.
_COMPARISONS = (operator.lt, operator.le, operator.eq, operator.ne, operator.gt, operator.ge)
_SAME = len(_COMPARISONS)

# A comparison's code, the number that it is made with, and how it came out.
Test: TypeAlias = tuple[int, float, bool]


def _noted(compare: Callable[[float, float], bool]) -> Callable[[OpenNumber, object], bool]:
    def test(number: OpenNumber, other: object) -> bool:
        if isinstance(other, OpenNumber):
            other = other.pin()
        if not isinstance(other, int | float):
            return NotImplemented  # type: ignore[no-any-return]
        holds = compare(number.hint, other)
        number.tests.append((_COMPARISONS.index(compare), other, holds))
        return holds

    return test


class OpenNumber(Real):
    """An int or a float. The graph holds for any other that passes the tests made of this one."""

    def __init__(self, number: float, new_input: Callable[[torch.dtype], Value]) -> None:
        self.hint = number
        self.tests: list[Test] = []
        self.as_value = new_input

    def value(self, _graph: Graph) -> Value:
        return self.as_value(torch.float64)

    def pin(self) -> float:
        self.tests.append((_SAME, self.hint, True))
        return self.hint

    def __float__(self) -> float:
        return float(self.pin())

    def __bool__(self) -> bool:
        return self != 0

    __lt__, __le__, __gt__, __ge__ = map(_noted, _COMPARISONS[:2] + _COMPARISONS[4:])
    __eq__, __ne__ = map(_noted, _COMPARISONS[2:4])
    __hash__ = None  # type: ignore[assignment]


# The numbers that a row may compare with others.
Comparable: TypeAlias = int | float | OpenNumber | GuardedReal


def operand_of(number: float | OpenNumber, dtype: torch.dtype) -> float | Value:
    """For arithmetic with a value of that dtype."""
    return number.as_value(dtype) if isinstance(number, OpenNumber) else number


def is_integer(scalar: object) -> bool:
    return isinstance(scalar.hint if isinstance(scalar, OpenNumber) else scalar, int)

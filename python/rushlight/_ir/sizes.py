"""Symbolic sizes, which behave as ints do. Comparing one leaves a guard."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from enum import IntEnum
from typing import TypeAlias

from rushlight import _native

# Dims below this are codes of expressions.
LOWEST_NUMBER = -(1 << 62)


class SizeOp(IntEnum):
    """The values of `size_op` in C."""

    ADD = 0
    SUB = 1
    MUL = 2
    DIV = 3
    MOD = 4
    MIN = 5
    MAX = 6
    EQ = 7
    LT = 8
    LE = 9
    AND = 10
    OR = 11
    NOT = 12


class Size:
    """An integer expression over a graph's symbols. One that is a number is a plain int instead."""

    __slots__ = ("dim", "table")

    def __init__(self, table: _native.Graph, dim: int) -> None:
        self.table = table
        self.dim = dim

    def __add__(self, other: Int) -> Int:
        return apply(SizeOp.ADD, self, other)

    def __sub__(self, other: Int) -> Int:
        return apply(SizeOp.SUB, self, other)

    def __rsub__(self, other: Int) -> Int:
        return apply(SizeOp.SUB, other, self)

    def __mul__(self, other: Int) -> Int:
        return apply(SizeOp.MUL, self, other)

    def __floordiv__(self, other: Int) -> Int:
        return apply(SizeOp.DIV, self, other)

    def __rfloordiv__(self, other: Int) -> Int:
        return apply(SizeOp.DIV, other, self)

    def __mod__(self, other: Int) -> Int:
        return apply(SizeOp.MOD, self, other)

    def __rmod__(self, other: Int) -> Int:
        return apply(SizeOp.MOD, other, self)

    def __neg__(self) -> Int:
        return apply(SizeOp.SUB, 0, self)

    __radd__ = __add__
    __rmul__ = __mul__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, int | Size) and decide(apply(SizeOp.EQ, self, other))

    def __lt__(self, other: Int) -> bool:
        return decide(apply(SizeOp.LT, self, other))

    def __le__(self, other: Int) -> bool:
        return decide(apply(SizeOp.LE, self, other))

    def __gt__(self, other: Int) -> bool:
        return decide(apply(SizeOp.LT, other, self))

    def __ge__(self, other: Int) -> bool:
        return decide(apply(SizeOp.LE, other, self))

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        """Pin the size: the graph then holds for its present value alone."""
        number = self.table.hint(self.dim)
        decide(apply(SizeOp.EQ, self, number), is_relied_on=True)
        return number

    def __hash__(self) -> int:
        return hash(int(self))

    def __repr__(self) -> str:
        return str(hint(self))


Int: TypeAlias = int | Size
Shape: TypeAlias = tuple[Int, ...]


def from_dim(table: _native.Graph, dim: int) -> Int:
    return dim if dim >= LOWEST_NUMBER else Size(table, dim)


def to_dim(size: Int) -> int:
    if isinstance(size, Size):
        return size.dim
    if size < LOWEST_NUMBER:
        raise OverflowError(f"{size} is too far below zero for a size")
    return size


def apply(op: SizeOp, a: Int, b: Int = 0) -> Int:
    """Combine two sizes, of which at least one is symbolic. A condition is a size of 0 or 1."""
    table = a.table if isinstance(a, Size) else b.table  # type: ignore[union-attr]
    result = from_dim(table, table.apply(op, to_dim(a), to_dim(b)))
    if _arbiter.note and isinstance(result, Size):
        _arbiter.note(op, a, b, result)
    return result


class _Arbiter(threading.local):
    answer: Callable[[Size, bool], bool] | None = None
    presume: Callable[[Size, bool], bool] | None = None
    note: Callable[[SizeOp, Int, Int, Size], None] | None = None


_arbiter = _Arbiter()


@contextlib.contextmanager
def decided_by(answer: Callable[[Size, bool], bool]) -> Iterator[None]:
    """Have a function answer, and guard as it sees fit, each test of a size in this thread.

    It is also told whether the caller relies on the true answer.
    """
    _arbiter.answer = answer
    try:
        yield
    finally:
        _arbiter.answer = None


@contextlib.contextmanager
def presumed_by(presume: Callable[[Size, bool], bool]) -> Iterator[None]:
    """Have a function give the answers of `may_presume` in this thread."""
    _arbiter.presume = presume
    try:
        yield
    finally:
        _arbiter.presume = None


@contextlib.contextmanager
def noted_by(note: Callable[[SizeOp, Int, Int, Size], None]) -> Iterator[None]:
    """Tell a function of each size that this thread derives from two others."""
    _arbiter.note = note
    try:
        yield
    finally:
        _arbiter.note = None


def may_presume(condition: Int, answer: bool) -> bool:
    """Whether to go on with this answer and no guard, for a caller whose code allows that."""
    presume = _arbiter.presume
    return isinstance(condition, Size) and presume is not None and presume(condition, answer)


def decide(condition: Int, *, is_relied_on: bool = False) -> bool:
    if not isinstance(condition, Size):
        return bool(condition)
    answer = _arbiter.answer
    return answer(condition, is_relied_on) if answer else condition.table.decide(condition.dim)


def hint(size: Int) -> int:
    """The value in the call that is being recorded, without a guard."""
    return size.table.hint(size.dim) if isinstance(size, Size) else size


def is_static(sizes: Iterable[Int]) -> bool:
    return Size not in map(type, sizes)


def known_equal(a: Int, b: Int) -> bool:
    """Whether two sizes are equal in every call, which needs no guard."""
    if isinstance(a, int) and isinstance(b, int):
        return a == b
    condition = apply(SizeOp.EQ, a, b)
    return isinstance(condition, int) and condition == 1


def is_less(a: Int, b: Int) -> Int:
    """1 or 0, as a size, which needs no guard."""
    return int(a < b) if isinstance(a, int) and isinstance(b, int) else apply(SizeOp.LT, a, b)


def known_less(a: Int, b: Int) -> bool:
    return known_equal(is_less(a, b), 1)


def smaller(a: Int, b: Int) -> Int:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else apply(SizeOp.MIN, a, b)


def larger(a: Int, b: Int) -> Int:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else apply(SizeOp.MAX, a, b)


def product(sizes: Iterable[Int]) -> Int:
    total: Int = 1
    for size in sizes:
        total = total * size
    return total


def ceil_div(a: Int, b: Int) -> Int:
    """For a positive divisor."""
    return a if isinstance(b, int) and b == 1 else (a + b - 1) // b

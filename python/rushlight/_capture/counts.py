"""Ints that the graph computes, such as a loop's index, for as long as no shape needs them.

Each is a symbol, since PyTorch takes no other kind of symbolic int. But binding a symbol stops a
run to plan the rest, and keeps work from being hoisted out of a loop. So an index or an operand is
computed from the value behind the symbol, and a binding that nothing else reads is dropped.
"""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import torch

from rushlight._ir.sizes import LOWEST_NUMBER, Int, Size, SizeOp, known_less, to_dim
from rushlight._ir.values import Value

if TYPE_CHECKING:
    from rushlight._capture.tape import Tape

_ARITHMETIC = {
    SizeOp.ADD: "add",
    SizeOp.SUB: "sub",
    SizeOp.MUL: "mul",
    SizeOp.DIV: "floor_div",
    SizeOp.MOD: "mod",
    SizeOp.MIN: "min",
    SizeOp.MAX: "max",
}
_COMPARISONS = {SizeOp.EQ: "eq", SizeOp.LT: "lt", SizeOp.LE: "le"}
_CONNECTIVES = {SizeOp.AND: "and", SizeOp.OR: "or"}

# Larger numbers are limits, which no branch is meant for.
_BOUND_MAX = 256


class _Formula(NamedTuple):
    op: SizeOp
    left: Int
    right: Int


class _Known(NamedTuple):
    source: Value | _Formula
    born: int  # the count of nodes at the time


def symbols_in(text: str) -> set[str]:
    return set(re.findall(r"\w+", text))


class Counts:
    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self.largest_bound = 0  # among the numbers that sizes have been compared with
        self._known: dict[int, _Known] = {}  # by dim
        self._bindings: dict[str, int] = {}  # the id of the node that binds each symbol
        self._margins: list[Int] = []  # none is negative in the iterations now being recorded

    def note_binding(self, size: Size, count: Value, binding: Value) -> None:
        self._bindings[self._tape.native.size_to_text(size.dim)] = binding.id
        self.equate(size, count)

    def equate(self, size: Int, value: Value) -> None:
        """Say which scalar has the value of a size, or of a condition."""
        if isinstance(size, Size):
            self._known[size.dim] = _Known(value, self._tape.native.node_count())

    def note_formula(self, op: SizeOp, left: Int, right: Int, result: Size) -> None:
        if op in _COMPARISONS:
            numbers = (each for each in (left, right) if isinstance(each, int))
            self.largest_bound = max(self.largest_bound, min(sum(numbers), _BOUND_MAX))
        if result.dim in self._known or not (self.has(left) or self.has(right)):
            return
        native = self._tape.native
        if not symbols_in(native.size_to_text(result.dim)).isdisjoint(self._bindings):
            self._known[result.dim] = _Known(_Formula(op, left, right), native.node_count())

    @contextlib.contextmanager
    def iteration(self) -> Iterator[None]:
        """What is assumed in it holds until it ends."""
        outer = len(self._margins)
        try:
            yield
        finally:
            del self._margins[outer:]

    def assume_between(self, least: Int, count: Int, most: Int) -> None:
        self._margins += count - least, most - count

    def is_index(self, count: Int, size: Int) -> bool:
        """Whether the loops' ranges keep it from 0 to below that size, which needs no guard."""
        # Two at a time, since an inner loop's range may end at an outer one's counter.
        pairs = list(itertools.combinations((0, *self._margins), 2))
        return bool(pairs) and all(
            known_less(-1, room) or any(known_less(-1, room - a - b) for a, b in pairs)
            for room in (count, size - 1 - count)
        )

    def has(self, size: Int) -> bool:
        return to_dim(size) in self._known

    def value(self, size: Int) -> Value:
        """An int64 scalar, or perhaps a bool one for a condition."""
        if not self.has(size):
            return self._tape.scalar(size, torch.int64)
        source = self._known[to_dim(size)].source
        if isinstance(source, Value):
            return source
        op, left = source.op, self.value(source.left)
        if op is SizeOp.NOT:
            return ~left.cast(torch.bool)
        dtype = torch.bool if op in _CONNECTIVES else torch.int64
        name = _ARITHMETIC.get(op) or _COMPARISONS.get(op) or _CONNECTIVES[op]
        return left.cast(dtype).map(name, self.value(source.right).cast(dtype))

    def end(self, first: int, needed: Iterable[Int] = ()) -> None:
        """Forget what came after the node with that id, and drop its bindings that are not read."""
        self._known = {dim: known for dim, known in self._known.items() if known.born <= first}
        ended = {name: node for name, node in self._bindings.items() if node >= first}
        if not ended:
            return
        native = self._tape.native
        read = set(map(to_dim, needed))
        for operator, _, attributes, (_, _, shape), results, _ in native.nodes()[first:]:
            if operator != "bind":
                read.update(attributes, shape, *(sizes for _, sizes in results))
        texts = [native.size_to_text(dim) for dim in read if dim < LOWEST_NUMBER]
        names = symbols_in(" ".join([*texts, *(text for text, _ in native.guards())]))
        for name, node in ended.items():
            del self._bindings[name]
            if name not in names:
                native.withdraw((), (node, node + 1, (), ()))

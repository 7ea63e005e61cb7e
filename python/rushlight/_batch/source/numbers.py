"""Python's bools, ints and floats, where the graph computes them."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import torch

from rushlight._batch.source.session import Session
from rushlight._capture import regions
from rushlight._capture.symbolic import SYMBOLIC_TYPES, Node, Real, to_torch
from rushlight._capture.tape import LIKELY_COUNT
from rushlight._ir import sizes
from rushlight._ir.sizes import Int, Size, SizeOp
from rushlight._ir.values import Value
from rushlight._trace.numbers import COMPARISONS, Measured

KINDS: dict[type, type] = {bool: bool, int: int, float: float}
KINDS |= {torch.SymBool: bool, torch.SymInt: int, torch.SymFloat: float}
DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


class Condition(NamedTuple):
    value: Value  # a bool scalar
    size: Int | None = None  # the same, if it is a test of sizes


def node_of(number: Any) -> Node:
    if type(number) not in SYMBOLIC_TYPES:
        return Node(number, type(number))
    kind = KINDS[type(number)]
    return number.node if isinstance(number.node, Node) else Node(kind(number), kind)


def is_symbolic(item: Any) -> bool:
    return type(item) in SYMBOLIC_TYPES and isinstance(item.node, Node) and item.node.is_symbolic()


def is_pinned(now: Session, size: object) -> bool:
    """Whether a guard has tied a symbol to a number, or to another."""
    if not isinstance(size, Size):
        return False
    return sizes.to_dim(size + 0) != size.dim or size.table.size_to_text(size.dim) in now.pinned


def scalar_of(now: Session, number: Any) -> Value:
    node = node_of(number)
    if isinstance(node.number, Real):
        return node.number.value(now.tape)
    return now.tape.scalar(node.number, DTYPES[node.pytype])


def bool_of(now: Session, value: Value) -> torch.SymBool:
    assert now.tape.counts is not None
    size = sizes.is_less(0, now.tape.bind(value.cast(torch.int64), example=1))
    now.tape.counts.equate(size, value)
    return torch.SymBool(Node(size, bool))


def int_of(now: Session, value: Value, *, is_signed: bool, example: int | None = None) -> Any:
    """Without an example it is computed, since a shape may come to depend on it."""
    tape = now.tape
    assert tape.counts is not None
    if example is None:
        example = LIKELY_COUNT if tape.is_hypothetical() else int(tape.evaluate([value])[0])
    if not is_signed:
        return to_torch(tape.bind(value, example=max(example, 0)))
    above = tape.bind(value.map("max", 0), example=max(example, 0))
    size = above - tape.bind((-value).map("max", 0), example=max(-example, 0))
    tape.counts.equate(size, value)
    return to_torch(size)


def between(now: Session, least: Any, count: Any, most: Any) -> Any:
    """Give back a loop's counter, which is within these bounds for the rest of the iteration."""
    assert now.tape.counts is not None
    bounds: list[Any] = [node_of(each).number for each in (least, count, most)]
    now.aside(now.tape.counts.assume_between, *bounds)
    return count


def float_of(now: Session, value: Value) -> torch.SymFloat:
    return torch.SymFloat(Node(Measured(now.recorder, value, 1.0), float))


def as_bool(size: Int) -> Any:
    return torch.SymBool(Node(size, bool)) if isinstance(size, Size) else bool(size)


def as_count(item: Any) -> Any:
    """An int for a symbolic bool, which PyTorch's arithmetic would pin. All else stays."""
    return to_torch(node_of(item).number) if type(item) is torch.SymBool else item  # type: ignore[arg-type]


def compare(now: Session, name: str, left: Any, right: Any) -> Any:
    """With no guard."""
    first, second = node_of(left), node_of(right)
    if first.is_constant() and second.is_constant():
        return getattr(operator, name)(first.number, second.number)
    if float in (first.pytype, second.pytype):
        return bool_of(
            now, COMPARISONS[name](first.as_double(now.tape), second.as_double(now.tape))
        )
    return as_bool(getattr(first, name)(second).number)


def condition_of(now: Session, item: Any) -> Condition | bool:
    """Of a tensor or a symbolic number."""
    if isinstance(item, torch.Tensor):
        return Condition(regions.condition_of(now.recorder, item))
    truth = item if type(item) is torch.SymBool else compare(now, "ne", item, 0)
    size = node_of(truth).number
    if isinstance(size, Size):
        size = size + 0  # which guards may have settled
    return (
        Condition(now.tape.scalar(size, torch.bool), size) if isinstance(size, Size) else bool(size)
    )


def truth_of(now: Session, condition: Condition) -> Any:
    return bool_of(now, condition.value) if condition.size is None else as_bool(condition.size)


def negated(condition: Condition) -> Condition:
    size = None if condition.size is None else sizes.apply(SizeOp.NOT, condition.size)
    return Condition(~condition.value, size)

"""The strides that eager PyTorch would give, which decide what is a view and what is a copy."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import TypeAlias

from rushlight._ir.sizes import Int, Shape, Size, hint, known_equal

# Axes from the outermost in memory to the innermost.
Order: TypeAlias = tuple[int, ...]

# How two sizes are compared: `known_equal`, which may miss an equality that holds in this call
# alone, or `exactly_equal`, which leaves a guard.
Equality: TypeAlias = Callable[[Int, Int], bool]
exactly_equal: Equality = operator.eq


def row_major(rank: int) -> Order:
    return tuple(range(rank))


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def inverse(order: Sequence[int]) -> Order:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def dense_strides(shape: Sequence[Int], order: Order | None = None) -> Shape:
    strides: list[Int] = [1] * len(shape)
    step: Int = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        if isinstance(shape[axis], Size) or shape[axis] > 1:
            step = step * shape[axis]
    return tuple(strides)


def is_dense(shape: Shape, strides: Shape, order: Order, equal: Equality = known_equal) -> bool:
    if any(known_equal(size, 0) for size in shape):
        return True
    return all(
        known_equal(stride, wanted) or equal(size, 1) or equal(stride, wanted)
        for size, stride, wanted in zip(shape, strides, dense_strides(shape, order), strict=True)
    )


def _weight(stride: Int) -> tuple[float, float]:
    """What orders strides, even if a symbolic size is 0 or 1 in this call."""
    if not isinstance(stride, Size):
        return stride, stride
    typical = abs(stride.table.typical(stride.dim))
    return hint(stride) or typical, typical


def _sorted_axes(shape: Shape, goes_outside: Callable[[int, int], bool | None]) -> Order:
    """Sort by an incomplete comparison, as PyTorch does. Axes of size 1 keep their places."""
    places = [axis for axis, size in enumerate(shape) if not known_equal(size, 1)]
    inside_out = places[::-1]
    for start in range(1, len(inside_out)):
        moving = start
        for other in range(start - 1, -1, -1):
            swap = goes_outside(inside_out[other], inside_out[moving])
            if swap:
                inside_out[other], inside_out[moving] = inside_out[moving], inside_out[other]
                moving = other
            elif swap is not None:
                break
    order = list(range(len(shape)))
    for place, axis in zip(places, reversed(inside_out), strict=True):
        order[place] = axis
    return tuple(order)


def result_order(shape: Shape, operands: Sequence[tuple[Shape, Shape]]) -> Order:
    """The order of an elementwise result, from its operands' shapes and strides."""
    weights = []
    for sizes, strides in operands:
        missing = len(shape) - len(sizes)
        weights.append(
            {
                axis: _weight(stride)
                for axis, (size, stride) in enumerate(zip(sizes, strides, strict=True), missing)
                if not known_equal(size, 1) and not known_equal(stride, 0)
            }
        )
    if all(a > b for weight in weights for a, b in pairwise(weight.values())):
        return row_major(len(shape))

    def goes_outside(a: int, b: int) -> bool | None:
        for weight in weights:
            if a in weight and b in weight and weight[a] != weight[b]:
                return weight[a] > weight[b]
        return None

    return _sorted_axes(shape, goes_outside)


def order_of(shape: Shape, strides: Shape) -> Order:
    return result_order(shape, [(shape, strides)])


def looks_channels_last(shape: Shape, strides: Shape) -> bool:
    """Whether convolutions and their kin would give a channels-last result."""
    if len(shape) not in (4, 5) or _weight(strides[0]) < _weight(strides[2]):
        return False
    long = [axis for axis in order_of(shape, strides) if not known_equal(shape[axis], 1)]
    return long != sorted(long) and long[-1] == 1 and long[:-1] == sorted(long[:-1])


def view_strides(shape: Shape, strides: Shape, new: Shape, equal: Equality) -> Shape | None:
    """The strides that give the same elements a new shape, if there are any."""
    if any(known_equal(size, 0) for size in shape):
        return dense_strides(new)

    # Runs of axes that step evenly through memory, innermost first, as [count, stride].
    runs: list[list[Int]] = []
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if equal(size, 1):
            continue
        if runs and equal(stride, runs[-1][0] * runs[-1][1]):
            runs[-1][0] = runs[-1][0] * size
        else:
            runs.append([size, stride])

    result: list[Int] = []
    *inner, (_, outermost) = runs or [[1, 1]]
    filled: Int = 1
    for size in reversed(new):
        result.append(filled * (inner[0][1] if inner else outermost))
        filled = filled * size
        if inner and equal(filled, inner[0][0]):
            del inner[0]
            filled = 1
    return None if inner else tuple(reversed(result))

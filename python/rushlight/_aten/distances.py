"""Distances between all pairs of points."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import torch

from rushlight._aten.gradients import differentiated_as, flat_at_zero, gradient_of
from rushlight._aten.indexing import flat
from rushlight._aten.loops import repeat
from rushlight._aten.table import Rows, require, same_dtype
from rushlight._ir.sizes import hint, known_less, larger, product
from rushlight._ir.values import Value, broadcast_shape

rows = Rows()

# Distances between points of so few coordinates are one elementwise chain.
_COORDINATES_MAX = 8

# For more points than this, eager finds distances from a matrix product.
_DIRECT_MAX = 25

# So many differences of coordinates may be held at once.
_DIFFERENCES_MAX = 1 << 20


def _over_coordinates(
    a: Value, b: Value, term: Callable[..., Value], *pairs: Value, largest: bool = False
) -> Value:
    """The sum or the largest of a term of each coordinate's difference, and of those matrices."""
    width, join = a.shape[-1], "max" if largest else "add"
    shape = (*broadcast_shape([a.shape[:-2], b.shape[:-2]]), a.shape[-2], b.shape[-2])
    if isinstance(width, int) and 0 < width <= _COORDINATES_MAX:
        steps = (a.slice(-1, at, 1) - b.transpose().slice(-2, at, 1) for at in range(width))
        return functools.reduce(lambda x, y: x.map(join, y), (term(d, *pairs) for d in steps))
    if hint(product(shape) * width) <= _DIFFERENCES_MAX or known_less(width, 1):
        terms = term(a.unsqueeze(-2) - b.unsqueeze(-3), *(each.unsqueeze(-1) for each in pairs))
        return terms.reduce("amax" if largest else "sum", [-1]).squeeze(-1).map("max", 0)

    def add_one(
        turn: Value, total: Value, left: Value, right: Value, *others: Value
    ) -> list[Value]:
        return [total.map(join, term(left.take(turn) - right.take(turn), *others))]

    columns = map(_last_axis_first, (a.unsqueeze(-2), b.unsqueeze(-3)))
    return repeat(add_one, width, [a.graph.full(shape, 0, a.dtype)], [*columns, *pairs])[0]


def _last_axis_first(x: Value) -> Value:
    return x.permute([x.rank - 1, *range(x.rank - 1)])


def _power(x: Value, exponent: float) -> Value:
    return flat_at_zero(lambda y: y.map("sqrt") if exponent == 0.5 else y.map("pow", exponent), x)


def _exactly(a: Value, b: Value, p: float) -> Value:
    over = functools.partial(_over_coordinates, a, b)
    if p == 0:
        return over(lambda step: step.map("abs").map("ceil").map("min", 1))
    if p == 1:
        return over(lambda step: step.map("abs"))
    if p == 2:
        return _power(over(lambda step: step * step), 0.5)
    if p < math.inf:
        return _power(over(lambda step: _power(step.map("abs"), p)), 1 / p)

    def if_tied(step: Value, peak: Value) -> Value:
        """Each coordinate that ties gets the whole gradient."""
        return step.map("abs").equals(peak).where(step.map("abs"), 0)

    peaks = over(lambda step: step.map("abs"), largest=True)
    return differentiated_as(peaks, lambda: over(if_tied, peaks.detach()))


@rows("_euclidean_dist")
def by_product(a: Value, b: Value) -> Value:
    b = b.transpose()
    squares = (a * a).reduce("sum", [-1]) + (b * b).reduce("sum", [-2])
    return _power((squares - 2 * a.matmul(b)).map("relu"), 0.5)


@rows("cdist _cdist_forward")
def distances(a: Value, b: Value, p: float = 2.0, mode: int | None = None) -> Value:
    same_dtype(a, b)
    require(a.dtype in (torch.float32, torch.float64) and min(a.rank, b.rank) >= 2)
    require(p >= 0 and mode in (None, 0, 1, 2) and a.shape[-1] == b.shape[-1])
    if p != 2 or mode == 2 or (isinstance(a.shape[-1], int) and a.shape[-1] <= _COORDINATES_MAX):
        return _exactly(a, b, p)
    is_few = mode != 1 and larger(a.shape[-2], b.shape[-2]) <= _DIRECT_MAX
    return _exactly(a, b, p) if is_few else by_product(a, b)


@rows("_cdist_backward")
def distances_backward(dy: Value, a: Value, b: Value, p: float, _result: Value) -> Value:
    a = a.expand((*dy.shape[:-2], *a.shape[-2:]))
    return gradient_of(lambda points: _exactly(points, b, p), a, dy)


@rows("_pdist_forward")
def distances_within(x: Value, p: float = 2.0) -> Value:
    require(x.rank == 2)
    count, square = x.shape[0], distances(x, x, p, 2)
    is_upper = x.graph.positions(square.shape, 0) < x.graph.positions(square.shape, 1)
    return flat(square).take(is_upper.emit("nonzero", at=(count * (count - 1) // 2,)))


@rows("_pdist_backward")
def distances_within_backward(dy: Value, x: Value, p: float, _result: Value) -> Value:
    return gradient_of(lambda points: distances_within(points, p), x, dy)

"""Statistics that rest on order: medians, modes, running extremes and searches."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from rushlight._aten.gradients import differentiated_as
from rushlight._aten.indexing import flat, scatter_add
from rushlight._aten.reductions import shared_among_ties
from rushlight._aten.table import (
    Rows,
    Scalar,
    along_last,
    axis_of,
    counting_dtype,
    promote,
    require,
)
from rushlight._ir.sizes import Int, product
from rushlight._ir.values import Value, concat

rows = Rows()


def _at(lines: Value, positions: Value) -> Value:
    return lines.emit("gather", positions, at=(lines.rank - 1,))


def _pick(
    x: Value, dim: int, keepdim: bool, choose: Callable[[Value], Value]
) -> tuple[Value, Value]:
    """An element of each line and its position, which `choose` finds along the last axis."""
    axis = axis_of(dim, x.rank)
    lines = x.reshape(x.shape or (1,)).transpose(axis, -1)
    require(lines.shape[-1] != 0)
    position = choose(lines)
    shape = (*x.shape[:axis], *[1] * bool(keepdim and x.rank), *x.shape[axis + 1 :])
    value, index = (v.transpose(axis, -1).reshape(shape) for v in (_at(lines, position), position))
    return value, index


def _first(lines: Value, count: Int) -> Value:
    return lines.emit("argsort", at=(count, False))


@rows("kthvalue")
def kth_value(x: Value, k: Int, dim: int = -1, keepdim: bool = False) -> tuple[Value, Value]:
    require(x.dtype != torch.bool and k >= 1)
    return _pick(x, dim, keepdim, lambda lines: _first(lines, k).slice(-1, k - 1, 1))


def _middle(lines: Value) -> Value:
    """The lower of the two middles, or else the first NaN."""
    at, missing = (lines.shape[-1] - 1) // 2, lines.is_nan()
    first_missing = missing.cast(torch.uint8).emit("argmax", at=(lines.rank - 1,))
    return missing.reduce("amax", [-1]).where(first_missing, _first(lines, at + 1).slice(-1, at, 1))


def _middle_of_numbers(lines: Value) -> Value:
    length = lines.shape[-1]
    count = (~lines.is_nan()).cast(torch.int64).reduce("sum", [-1])
    at = (count.equals(0).where(length, count) - 1) / 2
    return _at(_first(lines, (length + 1) // 2), at)


def _add_median(name: str, middle: Callable[[Value], Value]) -> None:
    def along(x: Value, dim: int, keepdim: bool = False) -> tuple[Value, Value]:
        require(x.dtype != torch.bool)
        return _pick(x, dim, keepdim, middle)

    def overall(x: Value) -> Value:
        if x.dtype.is_floating_point and product(x.shape) == 0:
            return shared_among_ties(x, x.like(math.nan))
        return shared_among_ties(x, along(flat(x), 0)[0])

    rows.add(f"{name}.dim", along)
    rows.add(name, overall)


_add_median("median", _middle)
_add_median("nanmedian", _middle_of_numbers)


@rows("mode")
def mode(x: Value, dim: int = -1, keepdim: bool = False) -> tuple[Value, Value]:
    def last_of_longest_run(lines: Value) -> Value:
        length, last = lines.shape[-1], lines.rank - 1
        order = _first(lines, length)
        ordered = _at(lines, order)
        changes = ordered.slice(-1, 1, length - 1).map("ne", ordered.slice(-1, 0, length - 1))
        runs = concat([order.slice(-1, 0, 1) * 0, changes.cast(torch.int64)], -1)
        ones = order.like(1).expand(order.shape)
        lengths = scatter_add(ones * 0, -1, runs.emit("cumsum", at=(last,)), ones)
        ends = lengths.emit("cumsum", at=(last,)) - 1
        return _at(order, _at(ends, lengths.emit("argmax", at=(last,))))

    return _pick(x, dim, keepdim, last_of_longest_run)


def _running(x: Value, axis: int, combine: Callable[[Value, Value], Value]) -> Value:
    """A scan in whole passes, each of which doubles the span that an element has taken in."""
    length, span = x.shape[axis], 1
    while span < length:
        later = combine(x.slice(axis, span, length - span), x.slice(axis, 0, length - span))
        x, span = concat([x.slice(axis, 0, span), later], axis), 2 * span
    return x


def _running_extreme(operator: str) -> Callable[[Value, int], tuple[Value, Value]]:
    def build(x: Value, dim: int) -> tuple[Value, Value]:
        axis, lines = axis_of(dim, x.rank), x.reshape(x.shape or (1,))
        extremes = _running(lines, axis, lambda a, b: a.map(operator, b))
        places = x.graph.positions(lines.shape, axis).cast(counting_dtype(lines.shape[axis]))
        records = (lines.equals(extremes) | lines.is_nan()).where(places, 0)
        index = _running(records, axis, lambda a, b: a.map("max", b)).cast(torch.int64)
        extremes = differentiated_as(extremes, lambda: lines.emit("gather", index, at=(axis,)))
        return extremes.reshape(x.shape), index.reshape(x.shape)

    return build


rows.add("cummax", _running_extreme("max"))
rows.add("cummin", _running_extreme("min"))


def _log_add_exp(a: Value, b: Value) -> Value:
    high, low = (a < b).where(b, a), (a < b).where(a, b)
    is_alone = low.equals(-math.inf) | low.equals(math.inf)
    return high + is_alone.where(-math.inf, low - high).map("exp").map("log1p")


@rows("logcumsumexp")
def log_running_sum(x: Value, dim: int) -> Value:
    require(x.dtype.is_floating_point)
    return along_last(x.widen(), dim, lambda lines: _running(lines, -1, _log_add_exp)).cast(x.dtype)


def bisect(sequences: Value, x: Value, *, right: bool) -> Value:
    """Each element's place in its own sequence, or in the only one. It probes as eager does."""
    length, span = sequences.shape[-1], 1
    low = x.graph.full(x.shape, 0, counting_dtype(2 * length))
    high = low.like(length)
    while span <= length:
        middle = ((low + high) * 0.5).map("floor")
        index = middle.map("min", length - 1).cast(torch.int64)
        probe = sequences.take(index) if sequences.rank == 1 else _at(sequences, index)
        is_beyond = ~(probe > x if right else probe >= x) & (low < high)
        low, high, span = is_beyond.where(middle + 1, low), is_beyond.where(high, middle), 2 * span
    return low.cast(torch.int64)


@rows("searchsorted.Tensor searchsorted.Scalar", takes_reals=True)
def search_sorted(
    sequences: Value,
    sought: Value | Scalar,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Value | None = None,
) -> Value:
    require(side in (None, "right") or (side == "left" and not right))
    sequences, x = promote(sequences, sought)
    require(sequences.rank == 1 or (x.rank > 1 and sequences.shape[:-1] == x.shape[:-1]))
    require(x.dtype != torch.bool)
    if sorter is not None:
        require(sorter.dtype == torch.int64 and sorter.shape == sequences.shape)
        sequences = _at(sequences, sorter)
    places = bisect(sequences, x, right=right or side == "right")
    return places.cast(torch.int32) if out_int32 else places


@rows("bucketize.Tensor bucketize.Scalar", takes_reals=True)
def bucketize(x: Value | Scalar, boundaries: Value, **options: Any) -> Value:
    require(boundaries.rank == 1)
    return search_sorted(boundaries, x, **options)

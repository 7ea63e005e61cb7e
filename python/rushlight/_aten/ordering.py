"""Statistics that rest on order: medians, modes, running extremes, searches and histograms."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from rushlight._aten.counting import tally
from rushlight._aten.factories import assume, linspace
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
    same_dtype,
)
from rushlight._capture.tape import Tape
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


def _range_of(
    tape: Tape, x: Value, given: Sequence[float] | None, empty: Sequence[float], margin: float
) -> tuple[Value, Value]:
    """The given range or else the data's, with a margin if its ends are equal."""
    if given is None and product(x.shape) != 0:
        low, high = (x.reduce(extreme, [0]).reshape(()) for extreme in ("amin", "amax"))
        assume(tape, (low > -math.inf) & (high < math.inf), "the data of a histogram are finite")
    else:
        first, last = given or empty
        require(-math.inf < first <= last < math.inf)
        low, high = x.like(first), x.like(last)
    spread = low.equals(high).cast(x.dtype) * margin
    return low - spread, high + spread


def _count_in(
    x: Value, bins: Value, count: Int, low: Value, high: Value, weights: Value | None
) -> Value:
    """One bin more takes what lies outside the range. The last holds its own upper edge."""
    places = ((x >= low) & (x <= high)).where(bins.map("min", count - 1), count).cast(torch.int64)
    return tally(places, count + 1, weights).slice(0, 0, count).cast(x.dtype)


def _even_bins(x: Value, count: int, low: Value, high: Value) -> Value:
    return ((x - low) * count / (high - low)).cast(counting_dtype(count)).map("trunc")


def _histogram_row(names: str) -> Callable[..., Any]:
    return rows(names, takes_tape=True, gradient_obstacle=lambda *_, **__: "it has no gradient")


@_histogram_row("histc")
def counts_in_bins(
    tape: Tape, x: Value, count: int = 100, low: float = 0, high: float = 0
) -> Value:
    require(x.dtype in (torch.float32, torch.float64) and count > 0)
    x = flat(x)
    ends = _range_of(tape, x, None if low == high else (low, high), (low, high), 1)
    return _count_in(x, _even_bins(x, count, *ends), count, *ends, None)


def _histogram(
    x: Value, edges: Value, bins: Value, weight: Value | None = None, *, density: bool = False
) -> tuple[Value, Value]:
    same_dtype(x, edges, weight)
    require(x.dtype in (torch.float32, torch.float64))
    require(weight is None or weight.shape == x.shape)
    count = edges.shape[0] - 1
    ends = edges.select(0, 0), edges.select(0, count)
    heights = _count_in(flat(x), bins, count, *ends, weight and flat(weight))
    if density:
        widths = edges.slice(0, 1, count) - edges.slice(0, 0, count)
        heights = heights / heights.reduce("sum", [0]) / widths
    return heights, edges


@_histogram_row("histogram.bins_tensor")
def histogram(_tape: Tape, x: Value, edges: Value, **options: Any) -> tuple[Value, Value]:
    require(edges.rank == 1 and edges.shape[0] > 1)
    return _histogram(x, edges, bisect(edges, flat(x), right=True) - 1, **options)


@_histogram_row("histogram.bin_ct")
def even_histogram(tape: Tape, x: Value, count: int = 100, **options: Any) -> tuple[Value, Value]:
    require(count > 0)
    data = flat(x)
    low, high = _range_of(tape, data, options.pop("range", None), (0, 1), 0.5)
    edges = linspace(
        tape, low.cast(torch.float64), high.cast(torch.float64), count + 1, dtype=x.dtype
    )
    # Rounding may put an element one bin from where the edges do.
    guess = _even_bins(data.is_nan().where(low, data), count, low, high).clamp(0, count - 1)
    index = guess.cast(torch.int64)
    guess = (data < edges.take(index)).where(guess - 1, guess)
    bins = (data >= edges.slice(0, 1, count).take(index)).where(guess + 1, guess)
    return _histogram(x, edges, bins, **options)

"""Histograms, of numbers and of points."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from rushlight._aten.counting import tally
from rushlight._aten.factories import assume, linspace
from rushlight._aten.indexing import flat
from rushlight._aten.ordering import bisect
from rushlight._aten.table import Function, Rows, counting_dtype, require, same_dtype
from rushlight._capture.tape import Tape
from rushlight._ir.sizes import Int, product
from rushlight._ir.values import Value

rows = Rows()


def _row(names: str) -> Callable[[Function], Function]:
    return rows(names, takes_tape=True, gradient_obstacle=lambda *_, **__: "it has no gradient")


class _Axis(NamedTuple):
    """One coordinate of the points."""

    size: Int  # in bins
    bins: Value  # of each point, as floats or integers
    is_inside: Value

    @staticmethod
    def between(x: Value, low: Value, high: Value, count: Int, bins: Value) -> _Axis:
        """The last bin holds its own upper edge."""
        return _Axis(count, bins.map("min", count - 1), (x >= low) & (x <= high))


def _heights(axes: Sequence[_Axis], weights: Value | None) -> Value:
    """One bin more takes what lies outside."""
    shape = [axis.size for axis in axes]
    total, (_, places, is_inside) = product(shape), axes[0]
    for axis in axes[1:]:
        places = places.cast(torch.int64) * axis.size + axis.bins.cast(torch.int64)
        is_inside &= axis.is_inside
    places = is_inside.where(places, total).cast(torch.int64)
    return tally(places, total + 1, weights).slice(0, 0, total).reshape(shape)


def _range_of(
    tape: Tape, x: Value, given: Sequence[float] | None, empty: Sequence[float], margin: float
) -> tuple[Value, Value]:
    """The given range or else the data's, with a margin if its ends are equal."""
    require(x.dtype in (torch.float32, torch.float64))
    if given is None and product(x.shape) != 0:
        low, high = (x.reduce(extreme, [0]).reshape(()) for extreme in ("amin", "amax"))
        assume(tape, (low > -math.inf) & (high < math.inf), "the data of a histogram are finite")
    else:
        first, last = empty if given is None else given
        require(-math.inf < first <= last < math.inf)
        low, high = x.like(first), x.like(last)
    spread = low.equals(high).cast(x.dtype) * margin
    return low - spread, high + spread


def _even_bins(x: Value, count: int, low: Value, high: Value) -> Value:
    return ((x - low) * count / (high - low)).cast(counting_dtype(count)).map("trunc")


@_row("histc")
def counts_in_bins(
    tape: Tape, x: Value, count: int = 100, low: float = 0, high: float = 0
) -> Value:
    require(count > 0)
    x = flat(x)
    ends = _range_of(tape, x, None if low == high else (low, high), (low, high), 1)
    axis = _Axis.between(x, *ends, count, _even_bins(x, count, *ends))
    return _heights([axis], None).cast(x.dtype)


def _coordinates(points: Value, count: int) -> list[Value]:
    require(points.rank >= 2 and points.shape[-1] == count > 0)
    return [flat(points.select(points.rank - 1, at)) for at in range(count)]


@_row("_histogramdd_bin_edges")
def even_edges(tape: Tape, points: Value, counts: Sequence[int], **options: Any) -> list[Value]:
    ranges, edges = options.get("range"), []
    require(ranges is None or len(ranges) == 2 * len(counts))
    for at, (x, count) in enumerate(zip(_coordinates(points, len(counts)), counts, strict=True)):
        require(count > 0)
        ends = _range_of(tape, x, ranges and ranges[2 * at : 2 * at + 2], (0, 1), 0.5)
        low, high = (end.cast(torch.float64) for end in ends)
        edges.append(linspace(tape, low, high, count + 1, dtype=x.dtype))
    return edges


def _by_search(x: Value, edges: Value) -> Value:
    return bisect(edges, x, right=True) - 1


def _by_arithmetic(x: Value, edges: Value) -> Value:
    """For even bins. Rounding may put an element one bin from where the edges do."""
    count = int(edges.shape[0]) - 1
    low, high = edges.select(0, 0), edges.select(0, count)
    guess = _even_bins(x, count, low, high)
    guess = guess.is_nan().where(0, guess).clamp(0, count - 1)
    index = guess.cast(torch.int64)
    guess = (x < edges.take(index)).where(guess - 1, guess)
    return (x >= edges.slice(0, 1, count).take(index)).where(guess + 1, guess)


def _of_points(
    points: Value,
    all_edges: Sequence[Value],
    find: Callable[[Value, Value], Value],
    weight: Value | None = None,
    density: bool = False,
) -> Value:
    same_dtype(points, weight, *all_edges)
    require(points.dtype in (torch.float32, torch.float64))
    require(weight is None or weight.shape == points.shape[:-1])
    axes, volumes = [], points.like(1)
    for x, edges in zip(_coordinates(points, len(all_edges)), all_edges, strict=True):
        require(edges.rank == 1 and edges.shape[0] > 1)
        count = edges.shape[0] - 1
        ends = edges.select(0, 0), edges.select(0, count)
        axes.append(_Axis.between(x, *ends, count, find(x, edges)))
        volumes = volumes.unsqueeze(-1) * (edges.slice(0, 1, count) - edges.slice(0, 0, count))
    heights = _heights(axes, weight and flat(weight)).cast(points.dtype)
    return heights / heights.reduce("sum", range(heights.rank)) / volumes if density else heights


@_row("_histogramdd_from_bin_tensors")
def of_points(_tape: Tape, points: Value, edges: Sequence[Value], **options: Any) -> Value:
    return _of_points(points, edges, _by_search, **options)


@_row("_histogramdd_from_bin_cts")
def of_points_evenly(tape: Tape, points: Value, counts: Sequence[int], **options: Any) -> Value:
    edges = even_edges(tape, points, counts, range=options.pop("range", None))
    return _of_points(points, edges, _by_arithmetic, **options)


def _of_numbers(
    x: Value,
    edges: Value,
    find: Callable[[Value, Value], Value],
    weight: Value | None = None,
    density: bool = False,
) -> tuple[Value, Value]:
    """Eager asks only that there are as many weights as numbers."""
    points = flat(x).unsqueeze(1)
    return _of_points(points, [edges], find, weight and flat(weight), density), edges


@_row("histogram.bins_tensor")
def of_numbers(_tape: Tape, x: Value, edges: Value, **options: Any) -> tuple[Value, Value]:
    return _of_numbers(x, edges, _by_search, **options)


@_row("histogram.bin_ct")
def of_numbers_evenly(
    tape: Tape, x: Value, count: int = 100, **options: Any
) -> tuple[Value, Value]:
    (edges,) = even_edges(tape, flat(x).unsqueeze(1), [count], range=options.pop("range", None))
    return _of_numbers(x, edges, _by_arithmetic, **options)

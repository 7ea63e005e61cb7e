"""Embedding bags: the sum, the mean or the maximum of each run of a table's chosen rows."""

from __future__ import annotations

import math
from typing import Any

import torch

from rushlight._aten.gradients import gradient_of
from rushlight._aten.indexing import SCATTER_MODES, as_positions
from rushlight._aten.table import Rows, counting_dtype, require, same_dtype
from rushlight._ir.sizes import Int
from rushlight._ir.values import Value, concat

rows = Rows()

# PyTorch's codes for a bag's reduction.
_SUM, _MEAN, _MAX = range(3)


def _reduce(x: Value, bounds: Value, mode: str) -> Value:
    return x.emit("segment_reduce", bounds, at=(SCATTER_MODES[mode],))


def _rows_of_maxima(members: Value, index: Value, counted: Value, bounds: Value) -> Value:
    """For each bag and column, the first row that holds the largest number, or 0 if none does."""
    count = index.shape[0]
    keys = (counted & ~members.is_nan()).where(members, -math.inf)
    peaks = _reduce(keys, bounds, "amax").take(bounds.emit("segment_ids", at=(count,)))
    turns = index.graph.positions(members.shape, 0).cast(counting_dtype(count))
    first = _reduce((counted & keys.equals(peaks)).where(turns, count), bounds, "amin")
    padded = index.emit("pad", index.like(0), at=(0, 1))
    return padded.take(first.map("min", count).cast(torch.int64))


def _obstacle(
    _weight: object, _index: object, _offsets: object, *options: Any, **_: object
) -> str | None:
    by_frequency, _mode, sparse, *_rest = (*options, False, _SUM, False)
    return "its gradient is sparse, or scaled" if by_frequency or sparse else None


@rows("_embedding_bag _embedding_bag_forward_only", gradient_obstacle=_obstacle)
def embedding_bag(
    weight: Value,
    given: Value,
    offsets: Value,
    _by_frequency: bool = False,
    mode: int = _SUM,
    _sparse: bool = False,
    scales: Value | None = None,
    has_last_offset: bool = False,
    padding: Int = -1,
) -> tuple[Value, ...]:
    """The others are for the gradient: each index's bag, each bag's size, and the maxima's rows."""
    same_dtype(weight, scales)
    require(weight.dtype.is_floating_point and (weight.rank, given.rank, offsets.rank) == (2, 1, 1))
    require(mode in (_SUM, _MEAN, _MAX) and offsets.shape[0] > 0)
    index, count, bounds = as_positions(given), given.shape[0], as_positions(offsets)
    if not has_last_offset:
        bounds = concat([bounds, weight.graph.iota(1, count)], 0)
    counted = index.map("ne", padding).unsqueeze(1)
    sizes = _reduce(counted.cast(torch.int64), bounds, "sum")
    members = weight.take(index).widen()
    if scales is not None:
        require(mode == _SUM and scales.shape == (count,))
        members = members * scales.widen().unsqueeze(1)
    if mode == _MAX:
        chosen = _rows_of_maxima(members, index, counted, bounds)
        result = sizes.equals(0).where(0, weight.emit("gather", chosen, at=(0,)))
    else:
        chosen = sizes.squeeze(1)
        result = _reduce(counted.where(members, 0) if padding >= 0 else members, bounds, "sum")
        result = result / sizes.map("max", 1).cast(result.dtype) if mode == _MEAN else result
    further = bounds.emit("segment_ids", at=(count,)), sizes.squeeze(1), chosen
    dtype = torch.promote_types(given.dtype, offsets.dtype)
    return result.cast(weight.dtype), *(each.cast(dtype) for each in further)


@rows("_embedding_bag_backward")
def embedding_bag_backward(
    dy: Value,
    index: Value,
    offsets: Value,
    _bags: Value,
    sizes: Value,
    chosen: Value,
    count: Int,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    scales: Value | None,
    padding: Int = -1,
) -> Value:
    require(not (by_frequency or sparse), "its gradient is sparse, or scaled")
    has_last_offset = offsets.shape[0] != dy.shape[0]

    def forward(weight: Value) -> Value:
        if mode == _MAX:
            maxima = weight.emit("gather", as_positions(chosen), at=(0,))
            return sizes.slice(0, 0, dy.shape[0]).unsqueeze(1).equals(0).where(0, maxima)
        settings = (False, mode, False, scales, has_last_offset, padding)
        return embedding_bag(weight, index, offsets, *settings)[0]

    return gradient_of(forward, dy.like(0).expand((count, dy.shape[1])), dy)


@rows("_embedding_bag_per_sample_weights_backward")
def scales_backward(
    dy: Value,
    weight: Value,
    index: Value,
    offsets: Value,
    _bags: Value,
    mode: int,
    padding: Int = -1,
) -> Value:
    def forward(scales: Value) -> Value:
        settings = (False, mode, False, scales, offsets.shape[0] != dy.shape[0], padding)
        return embedding_bag(weight, index, offsets, *settings)[0]

    return gradient_of(forward, dy.like(0).expand(index.shape), dy)

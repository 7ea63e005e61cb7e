"""Operators that count or repeat values, so that their results' sizes depend on those."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import torch

from rushlight._aten.factories import all_of, assert_true
from rushlight._aten.indexing import flat, scatter, scatter_add, true_positions
from rushlight._aten.loops import repeat
from rushlight._aten.table import Function, Rows, axis_of, promote, require
from rushlight._capture.tape import Tape
from rushlight._ir.sizes import Int, known_equal, known_less, product, smaller
from rushlight._ir.values import Value, concat

rows = Rows()

# With this many members or more, sorting is faster than comparing each element with each.
_COMPARED_MAX = 64

# The distinct slices, which of them each slice is, and how many each stands for.
Distinct: TypeAlias = tuple[Value, Value, Value]


def _as_lines(x: Value, axis: int) -> Value:
    """A matrix with a row for each slice along the axis."""
    others = [other for other in range(x.rank) if other != axis]
    width = product(x.shape[other] for other in others)
    return x.permute([axis, *others]).reshape((x.shape[axis], width))


def _sorting_order(lines: Value) -> Value:
    """Of the rows, compared from their first column on: a stable sort by each, from the last."""
    graph, (count, width) = lines.graph, lines.shape
    if known_equal(width, 1):
        return flat(lines).emit("argsort", at=(count, False))

    def sort_by_one(turn: Value, order: Value, columns: Value) -> list[Value]:
        return [order.take(columns.take(turn).take(order).emit("argsort", at=(count, False)))]

    return repeat(sort_by_one, width, [graph.iota(count)], [lines.transpose().flip(0)])[0]


def _starts_run(lines: Value) -> Value:
    """Whether each row differs from the one before it."""
    first = smaller(lines.shape[0], 1)
    rest = lines.shape[0] - first
    changes = lines.slice(0, first, rest).map("ne", lines.slice(0, 0, rest))
    return flat(changes.reduce("amax", [1])).emit("pad", changes.like(True), at=(first, 0))


def _distinct(tape: Tape, x: Value, axis: int, *, sort: bool) -> Distinct:
    lines = _as_lines(x, axis)
    count = lines.shape[0]
    order = _sorting_order(lines) if sort else tape.iota(count)
    is_new = _starts_run(lines.take(order) if sort else lines)
    starts = true_positions(tape, is_new)
    ends = concat([starts, tape.iota(1, count)], 0).slice(0, 1, starts.shape[0])
    runs = is_new.cast(torch.int64).emit("cumsum", at=(0,)) - 1
    inverse = scatter(runs, 0, order, runs) if sort else runs
    return x.take(order.take(starts), axis), inverse, ends - starts


def _unique(
    tape: Tape, x: Value, dim: int | None, wanted: tuple[bool, bool], *, sort: bool
) -> Distinct:
    if dim is None:
        values, inverse, counts = _distinct(tape, flat(x), 0, sort=sort)
        inverse = inverse.reshape(x.shape)
    else:
        axis = axis_of(dim, x.rank)
        require(x.rank and _as_lines(x, axis).shape[1] != 0)
        return _distinct(tape, x, axis, sort=sort)
    return values, inverse if wanted[0] else tape.iota(0), counts if wanted[1] else tape.iota(0)


def _if_of_floats(x: torch.Tensor, *_: object, **__: object) -> str | None:
    return "it has no gradient" if x.is_floating_point() else None


def _unique_row(names: str) -> Callable[[Function], Function]:
    return rows(names, takes_tape=True, gradient_obstacle=_if_of_floats)


@_unique_row("_unique2")
def unique(
    tape: Tape, x: Value, _sorted: bool = True, inverse: bool = False, counts: bool = False
) -> Distinct:
    """On the CPU, eager sorts whether it is asked to or not."""
    return _unique(tape, x, None, (inverse, counts), sort=True)


@_unique_row("_unique")
def unique_without_counts(tape: Tape, x: Value, *options: bool) -> tuple[Value, Value]:
    return unique(tape, x, *options)[:2]


@_unique_row("unique_dim")
def unique_slices(tape: Tape, x: Value, dim: int, *_options: bool) -> Distinct:
    return _unique(tape, x, dim, (True, True), sort=True)


@_unique_row("unique_consecutive")
def unique_consecutive(
    tape: Tape, x: Value, inverse: bool = False, counts: bool = False, dim: int | None = None
) -> Distinct:
    if dim == 0 and x.rank == 1:
        dim = None
    return _unique(tape, x, dim, (inverse, counts), sort=False)


@rows("isin.Tensor_Tensor", has_gradient=False)
def isin(x: Value, members: Value, *, assume_unique: bool = False, invert: bool = False) -> Value:  # noqa: ARG001
    require(torch.bool not in (x.dtype, members.dtype))
    x, members = promote(x, members)
    known, count = product(members.shape), product(x.shape)
    if known_less(known, _COMPARED_MAX):
        found = x.unsqueeze(-1).equals(flat(members)).reduce("amax", [-1])
    else:
        # Members sort first among equals, so an element's run starts with one if it is one.
        both = concat([flat(members), flat(x)], 0)
        order = both.emit("argsort", at=(known + count, False))
        runs = _starts_run(both.take(order).unsqueeze(1)).cast(torch.int64).emit("cumsum", at=(0,))
        hits = tally(runs, known + count + 1, (order < known).cast(torch.int64))
        is_member = hits.take(runs) > 0
        found = scatter(is_member, 0, order, is_member).slice(0, known, count)
    return (~found if invert else found).reshape(x.shape)


def _total(x: Value) -> Value:
    return x.reduce("sum", [0]).reshape(())


def tally(positions: Value, size: Int, weights: Value | None = None) -> Value:
    weights = positions.like(1).expand(positions.shape) if weights is None else weights
    return scatter_add(positions.graph.full((size,), 0, weights.dtype), 0, positions, weights)


def _if_weighted(_x: object, weights: object = None, *_: object) -> str | None:
    return None if weights is None else "it has no gradient"


@rows("bincount", takes_tape=True, gradient_obstacle=_if_weighted)
def bincount(tape: Tape, x: Value, weights: Value | None = None, least: Int = 0) -> Value:
    require(x.rank == 1 and not x.dtype.is_floating_point and x.dtype != torch.bool and least >= 0)
    if weights is not None:
        # For no values at all, eager gives integers whatever the weights are.
        require(weights.shape == x.shape and x.shape[0] != 0)
        weights = weights.cast(torch.float32 if weights.dtype == torch.float32 else torch.float64)
    bins = x.cast(torch.int64)
    assert_true(tape, all_of(bins >= 0))
    needed = (bins + 1).reduce("amax", [0]).reshape(())
    return tally(bins, tape.bind(needed.map("max", least)), weights)


@rows("repeat_interleave.Tensor", takes_tape=True)
def repeated_positions(tape: Tape, repeats: Value, *, output_size: Int | None = None) -> Value:
    """Each position, as often as `repeats` says."""
    require(repeats.rank == 1 and repeats.dtype in (torch.int32, torch.int64))
    counts = repeats.cast(torch.int64)
    is_valid = all_of(counts >= 0)
    if output_size is not None:
        is_valid &= _total(counts).equals(output_size)
    assert_true(tape, is_valid)
    total = tape.bind(_total(counts)) if output_size is None else output_size
    ending_here = tally(counts.emit("cumsum", at=(0,)), total + 1).slice(0, 0, total)
    return ending_here.emit("cumsum", at=(0,)).cast(repeats.dtype)


@rows("repeat_interleave.self_Tensor", takes_tape=True)
def repeat_interleave(
    tape: Tape, x: Value, repeats: Value, dim: int | None = None, *, output_size: Int | None = None
) -> Value:
    if dim is None:
        x, dim = flat(x), 0
    axis = axis_of(dim, x.rank)
    require(x.rank and repeats.rank <= 1)
    positions = repeated_positions(tape, repeats.expand((x.shape[axis],)), output_size=output_size)
    return x.take(positions.cast(torch.int64), axis)

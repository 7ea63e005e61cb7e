"""torch.segment_reduce, over runs along an axis that lengths or offsets give."""

from __future__ import annotations

from typing import Any

import torch

from rushlight._aten.factories import assume
from rushlight._aten.gradients import gradient_of
from rushlight._aten.indexing import SCATTER_MODES, as_positions, flat
from rushlight._aten.table import Rows, axis_of, require
from rushlight._capture.tape import Tape
from rushlight._ir.sizes import product
from rushlight._ir.values import Value, concat

rows = Rows()

# For each reduction: the core operator's mode, and how it takes in an initial value.
_REDUCTIONS = {
    "sum": ("sum", "add"),
    "mean": ("sum", "add"),
    "prod": ("prod", "mul"),
    "max": ("amax", "max"),
    "min": ("amin", "min"),
}

# For others, eager's gradient at ties and zeros is not the true one.
_LINEAR = ("sum", "mean")


def _obstacle(_x: object, reduce: str, **_: object) -> str | None:
    return None if reduce in _LINEAR else "no native form of its gradient"


def _offsets_of(tape: Tape, lengths: Value, size: Value, *, is_checked: bool) -> Value:
    last = lengths.rank - 1
    offsets = lengths.emit("pad", lengths.like(0), at=(*[0, 0] * last, 1, 0))
    if is_checked:
        is_whole = lengths.reduce("sum", [last]).equals(size)
        assume(tape, is_whole & (lengths >= 0), "the lengths of segments add up to the axis")
    return offsets.emit("cumsum", at=(last,))


@rows("segment_reduce", takes_tape=True, gradient_obstacle=_obstacle)
def segment_reduce(
    tape: Tape,
    x: Value,
    reduce: str,
    *,
    lengths: Value | None = None,
    indices: Value | None = None,
    offsets: Value | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: float | None = None,
) -> Value:
    """All lines lie end to end, each with a segment more for what is before and after its own."""
    axis, given = axis_of(axis, x.rank), offsets or lengths
    require(x.dtype in (torch.float32, torch.float64) and x.rank and indices is None)
    require(given is not None and given.rank == axis + 1 and given.shape[:-1] == x.shape[:axis])
    assert given is not None
    require(product(given.shape) != 0)
    lines, size, cuts = product(x.shape[:axis]), x.shape[axis], as_positions(given)
    if offsets is None:
        cuts = _offsets_of(tape, cuts, cuts.like(size), is_checked=not unsafe)
    count, inner = cuts.shape[-1] - 1, product(x.shape[axis + 1 :])
    cuts = cuts.reshape((lines, count + 1))
    starts = cuts.emit("pad", cuts.like(0), at=(0, 0, 1, 0)) + tape.positions((lines, 1), 0) * size
    bounds = concat([flat(starts), tape.iota(1, lines * size)], 0)

    mode, join = _REDUCTIONS[reduce]
    joined = x.reshape((lines * size, inner))
    result = joined.emit("segment_reduce", bounds, at=(SCATTER_MODES[mode],))
    result = result.reshape((lines, count + 2, inner)).slice(1, 1, count)
    result = result if initial is None else result.map(join, initial)
    if reduce == "mean":
        sizes = (cuts.slice(1, 1, count) - cuts.slice(1, 0, count)).unsqueeze(-1).cast(x.dtype)
        result = result / (sizes if initial is None else sizes.map("max", 1))
    return result.reshape((*x.shape[:axis], count, *x.shape[axis + 1 :]))


@rows("_segment_reduce_backward", takes_tape=True)
def segment_reduce_backward(
    tape: Tape, dy: Value, _result: Value, x: Value, reduce: str, **options: Any
) -> Value:
    require(reduce in _LINEAR)
    return gradient_of(lambda z: segment_reduce(tape, z, reduce, unsafe=True, **options), x, dy)

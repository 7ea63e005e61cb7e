"""torch.segment_reduce, over runs along an axis that lengths or offsets give."""

from __future__ import annotations

from typing import Any

import torch

from rushlight._aten.factories import all_of, assume, is_nonzero
from rushlight._aten.gradients import differentiable, gradient_of
from rushlight._aten.indexing import SCATTER_MODES, as_positions, flat
from rushlight._aten.table import Rows, axis_of, require
from rushlight._capture.tape import Tape
from rushlight._capture.traced import Traced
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


class _Segments:
    """All lines lie end to end, each with a segment more for what is before and after its own."""

    def __init__(
        self,
        tape: Tape,
        x: Value,
        *,
        lengths: Value | None = None,
        offsets: Value | None = None,
        axis: int = 0,
        unsafe: bool = False,
    ) -> None:
        axis, given = axis_of(axis, x.rank), offsets or lengths
        require(x.dtype in (torch.float32, torch.float64) and x.rank and given is not None)
        assert given is not None
        require(given.rank == axis + 1 and given.shape[:-1] == x.shape[:axis])
        require(product(given.shape) != 0)
        lines, size = product(x.shape[:axis]), x.shape[axis]
        cuts = as_positions(given).reshape((lines, given.shape[-1]))
        if offsets is None:
            if not unsafe:
                is_whole = cuts.reduce("sum", [1]).equals(size) & (cuts >= 0)
                assume(tape, is_whole, "the lengths of segments add up to their axis")
            cuts = cuts.emit("pad", cuts.like(0), at=(0, 0, 1, 0)).emit("cumsum", at=(1,))
        count, inner = cuts.shape[1] - 1, x.shape[axis + 1 :]
        firsts = tape.positions((lines, 1), 0) * size
        self._bounds = concat(
            [flat(concat([firsts, firsts + cuts], 1)), tape.iota(1, lines * size)], 0
        )
        self._rows = (lines * size, product(inner))
        self._results = (lines, count + 2, product(inner))
        self._shape = (*x.shape[:axis], count, *inner)
        self._x = x
        sizes = cuts.slice(1, 1, count) - cuts.slice(1, 0, count)
        self.sizes = sizes.cast(x.dtype).reshape((*x.shape[:axis], count, *[1] * len(inner)))

    def fold(self, x: Value, mode: str = "sum") -> Value:
        folded = x.reshape(self._rows).emit(
            "segment_reduce", self._bounds, at=(SCATTER_MODES[mode],)
        )
        return folded.reshape(self._results).slice(1, 1, self._results[1] - 2).reshape(self._shape)

    def spread(self, results: Value) -> Value:
        """Gives each element its segment's value."""
        return gradient_of(self.fold, self._x, results)

    def reduce(self, x: Value, reduction: str, initial: float | None) -> Value:
        mode, join = _REDUCTIONS[reduction]
        result = self.fold(x, mode) if initial is None else self.fold(x, mode).map(join, initial)
        if reduction != "mean":
            return result
        return result / (self.sizes if initial is None else self.sizes.map("max", 1))

    def ties(self, extremes: Value) -> tuple[Value, Value]:
        """Which elements are their segment's extreme, and how many each segment has."""
        is_tied = self._x.equals(self.spread(extremes)) | self._x.is_nan()
        return is_tied, self.fold(is_tied.cast(self._x.dtype))


@rows("segment_reduce", takes_tensors=True)
def segment_reduce(
    source: Traced, reduction: str, *, initial: float | None = None, **options: Any
) -> Value:
    tape, x = source.tape, source.value
    cuts: Any = {key: it.value if isinstance(it, Traced) else it for key, it in options.items()}
    segments = _Segments(tape, x, **cuts)
    result = segments.reduce(x, reduction, initial)
    if reduction not in ("max", "min") or not (source.needs_grad and differentiable(x)):
        return result
    is_tied, counts = segments.ties(result.detach())
    are_distinct = not tape.is_closed and is_nonzero(tape, all_of(counts <= 1))
    require(are_distinct, "where there are ties, eager's gradient is not linear")
    return result.detach(segments.fold(is_tied.where(x, 0)))


@rows("_segment_reduce_backward", takes_tape=True)
def segment_reduce_backward(
    tape: Tape,
    dy: Value,
    result: Value,
    x: Value,
    reduction: str,
    *,
    initial: float | None = None,
    **cuts: Any,
) -> Value:
    segments = _Segments(tape, x, unsafe=True, **cuts)
    if reduction not in ("max", "min"):
        return gradient_of(lambda operand: segments.reduce(operand, reduction, initial), x, dy)
    is_tied, counts = segments.ties(result)
    shares = (dy > 0).where(dy / counts, dy)  # eager shares out only a positive gradient
    return is_tied.where(segments.spread(shares), 0)

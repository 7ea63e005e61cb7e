"""Reductions, scans and sorting."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from rushlight._aten.gradients import differentiated_as, flat_at_zero, held
from rushlight._aten.table import (
    Rows,
    along_last,
    axes_of,
    axis_of,
    floating,
    like_first,
    promote,
    require,
)
from rushlight._ir.sizes import Int, product
from rushlight._ir.values import Value, broadcast_shape

rows = Rows()

Dims = int | Sequence[int] | None


def _axes(x: Value, dims: Dims) -> list[int]:
    """No axes means all of them."""
    listed = [dims] if isinstance(dims, int) else dims
    return axes_of(listed, x.rank) if listed else list(range(x.rank))


def _finish(reduced: Value, axes: Sequence[int], keepdim: bool) -> Value:
    if keepdim:
        return reduced
    return reduced.reshape([size for axis, size in enumerate(reduced.shape) if axis not in axes])


def _count(x: Value, axes: Sequence[int]) -> Int:
    return product(x.shape[axis] for axis in axes)


def _accumulated(x: Value, dtype: torch.dtype | None) -> Value:
    return x.cast(dtype or (x.dtype if x.dtype.is_floating_point else torch.int64))


def _total(operator: str) -> Callable[..., Value]:
    def build(
        x: Value, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
    ) -> Value:
        axes = _axes(x, dim)
        return _finish(_accumulated(x, dtype).reduce(operator, axes), axes, keepdim)

    return build


rows.add("sum sum.dim_IntList", _total("sum"))
rows.add("prod prod.dim_int", _total("prod"))


def average(x: Value, axes: Sequence[int]) -> Value:
    return x.reduce("sum", axes) / _count(x, axes)


@rows("mean mean.dim")
def mean(
    x: Value, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Value:
    dtype = dtype or x.dtype
    require(dtype.is_floating_point)
    axes = _axes(x, dim)
    return _finish(average(x.cast(dtype).widen(), axes).cast(dtype), axes, keepdim)


def _extreme(operator: str) -> Callable[..., Value]:
    def build(x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
        axes = _axes(x, dim)
        require(_count(x, axes) != 0)
        return _finish(x.reduce(operator, axes), axes, keepdim)

    return build


def _position(operator: str) -> Callable[..., Value]:
    def build(x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
        require(x.dtype != torch.bool)
        if dim is None or x.rank == 0:
            axis_of(dim or 0, x.rank)
            flat = x.reshape((product(x.shape),)).emit(operator, at=(0,))
            return flat.reshape([1] * x.rank if keepdim else ())
        axis = axis_of(dim, x.rank)
        return _finish(x.emit(operator, at=(axis,)), [axis], keepdim)

    return build


def _extreme_and_position(name: str) -> Callable[..., tuple[Value, Value]]:
    def build(x: Value, dim: int, keepdim: bool = False) -> tuple[Value, Value]:
        numbers = x.cast(torch.uint8) if x.dtype == torch.bool else x
        extreme = _extreme(f"a{name}")(x, dim, keepdim)
        position = _position(f"arg{name}")(numbers, dim, keepdim)

        def at_position() -> Value:
            axis = axis_of(dim, x.rank)
            index = position if keepdim else position.unsqueeze(axis)
            return x.emit("gather", index, at=(axis,)).reshape(extreme.shape)

        return differentiated_as(extreme, at_position) if x.rank else x, position

    return build


def shared_among_ties(x: Value, chosen: Value) -> Value:
    """One of x's values, whose gradient goes evenly to all that equal it. NaN equals NaN here."""

    def mean_of_ties() -> Value:
        tied = x.equals(chosen) | (x.is_nan() & chosen.is_nan())
        total = _total("sum")(tied.where(x.widen(), 0))
        return (total / _total("sum")(tied).cast(total.dtype)).cast(x.dtype)

    return differentiated_as(chosen, mean_of_ties)


def _overall_extreme(name: str) -> Callable[[Value], Value]:
    return lambda x: shared_among_ties(x, _extreme(f"a{name}")(x))


for _name in ("max", "min"):
    rows.add(_name, _overall_extreme(_name))
    rows.add(f"a{_name}", _extreme(f"a{_name}"))
    rows.add(f"arg{_name}", _position(f"arg{_name}"))
    rows.add(f"{_name}.dim", _extreme_and_position(_name))


@rows("aminmax")
def aminmax(x: Value, *, dim: int | None = None, keepdim: bool = False) -> tuple[Value, Value]:
    return _extreme("amin")(x, dim, keepdim), _extreme("amax")(x, dim, keepdim)


def _truth(operator: str) -> Callable[..., Value]:
    def build(x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
        axes = [] if dim == [] else _axes(x, dim)
        result = _finish(x.cast(torch.bool).reduce(operator, axes), axes, keepdim)
        return result.cast(torch.uint8) if x.dtype == torch.uint8 else result

    return build


rows.add("any any.dim any.dims", _truth("amax"))
rows.add("all all.dim all.dims", _truth("amin"))


@rows("count_nonzero count_nonzero.dim_IntList")
def count_nonzero(x: Value, dim: Dims = None) -> Value:
    return _total("sum")(x.cast(torch.bool), dim)


def moments(x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    """The mean, and the sum of squared distances from it."""
    centre = average(x, axes)
    distance = x - centre
    return centre, (distance * distance).reduce("sum", axes)


def _root(x: Value) -> Value:
    return flat_at_zero(lambda square: square.map("sqrt"), x)


def _power(x: Value, exponent: float) -> Value:
    return flat_at_zero(lambda base: base.map("pow", exponent), x)


def _spread(*, root: bool, with_mean: bool) -> Callable[..., Any]:
    def build(
        x: Value, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False
    ) -> Any:
        require(x.dtype.is_floating_point)
        axes = _axes(x, dim)
        centre, squares = moments(x.widen(), axes)
        freedom = squares.like(_count(x, axes)) - (1 if correction is None else correction)
        variance = squares / freedom.map("max", 0)
        spread = _root(variance) if root else variance
        results = [_finish(value.cast(x.dtype), axes, keepdim) for value in (spread, centre)]
        return tuple(results) if with_mean else results[0]

    return build


for _name in ("var", "std"):
    rows.add(f"{_name}.correction", _spread(root=_name == "std", with_mean=False))
    rows.add(f"{_name}_mean.correction", _spread(root=_name == "std", with_mean=True))


@rows("linalg_vector_norm norm.ScalarOpt_dim norm.Scalar")
def vector_norm(
    x: Value,
    order: float | None = 2,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Value:
    dtype = dtype or x.dtype
    require(x.dtype.is_floating_point and torch.promote_types(x.dtype, dtype) == dtype)
    axes, order = _axes(x, dim), 2 if order is None else order
    require(0 <= order < math.inf or _count(x, axes) != 0)
    x = x.cast(dtype).widen()
    size = x.map("abs")
    if math.isinf(order):
        norm = size.reduce("amax" if order > 0 else "amin", axes)
    elif order in (0, 1):
        norm = (size if order else size.map("ne", 0).cast(size.dtype)).reduce("sum", axes)
    elif order == 2:
        norm = _root((x * x).reduce("sum", axes))
    else:
        norm = _power(_power(size, order).reduce("sum", axes), 1 / order)
    return _finish(norm.cast(dtype), axes, keepdim)


@rows("cosine_similarity")
def cosine_similarity(x: Value, y: Value, dim: int = 1, eps: float = 1e-8) -> Value:
    """Rounded once, since the two terms of its gradient cancel for vectors that are alike."""
    x, y = promote(x, y)
    require(x.dtype.is_floating_point and eps >= 0)
    shape = broadcast_shape([x.shape, y.shape])

    def unit(vectors: Value) -> Value:
        wide = vectors.widen().expand(shape)
        norm = vector_norm(wide, 2, dim, keepdim=True)
        return wide / differentiated_as(norm.map("max", eps), lambda: norm)

    return _total("sum")(unit(x) * unit(y), dim).cast(x.dtype)


@rows("logsumexp")
def logsumexp(x: Value, dim: Sequence[int], keepdim: bool = False) -> Value:
    require(dim or x.rank == 0)
    dtype, axes = floating(x.dtype), _axes(x, dim)
    x = x.cast(dtype).widen()
    peak = held(x).reduce("amax", axes)
    peak = peak.map("abs").equals(math.inf).where(0, peak)
    total = (x - peak).map("exp").reduce("sum", axes).map("log") + peak
    return _finish(total.cast(dtype), axes, keepdim)


def _scan(operator: str) -> Callable[..., Value]:
    def build(x: Value, dim: int, *, dtype: torch.dtype | None = None) -> Value:
        axis, x = axis_of(dim, x.rank), _accumulated(x, dtype)
        return x.emit(operator, at=(axis,)) if x.rank else x

    return build


rows.add("cumsum", _scan("cumsum"))
rows.add("cumprod", _scan("cumprod"))


def _first_in_order(
    x: Value, dim: int, count: Int | None, *, descending: bool
) -> tuple[Value, Value]:
    def argsort(line: Value) -> Value:
        return line.emit("argsort", at=(line.shape[-1] if count is None else count, descending))

    positions = along_last(x, dim, argsort)
    return (x.emit("gather", positions, at=(axis_of(dim, x.rank),)) if x.rank else x), positions


@rows("sort sort.stable", order=like_first)
def sort(
    x: Value,
    dim: int = -1,
    descending: bool = False,
    *,
    stable: bool | None = None,  # noqa: ARG001
) -> tuple[Value, Value]:
    return _first_in_order(x, dim, None, descending=descending)


@rows("topk")
def topk(
    x: Value, k: Int, dim: int = -1, largest: bool = True, _sorted: bool = True
) -> tuple[Value, Value]:
    require(x.dtype != torch.bool)
    return _first_in_order(x, dim, k, descending=largest)

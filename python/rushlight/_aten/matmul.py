"""Matrix products, and distances between all pairs."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from rushlight._aten.activations import settings_like
from rushlight._aten.gradients import flat_at_zero
from rushlight._aten.pointwise import mul
from rushlight._aten.table import Rows, require, same_dtype
from rushlight._ir.sizes import hint, larger
from rushlight._ir.values import Value

rows = Rows()

# Distances between points of so few coordinates are one elementwise chain.
_COORDINATES_MAX = 8

# For more points than this, eager finds distances from a matrix product.
_DIRECT_MAX = 25


@rows("matmul")
def matmul(a: Value, b: Value) -> Value:
    require(a.rank and b.rank)
    if a.rank == 1:
        return matmul(a.unsqueeze(0), b).squeeze(-2 if b.rank > 1 else -1)
    return a.matmul(b.unsqueeze(1)).squeeze(-1) if b.rank == 1 else a.matmul(b)


def _of_ranks(left: int, right: int) -> Callable[[Value, Value], Value]:
    def build(a: Value, b: Value) -> Value:
        require((a.rank, b.rank) == (left, right) and (left < 3 or a.shape[0] == b.shape[0]))
        return matmul(a, b)

    return build


def _added_to(multiply: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    def build(bias: Value, a: Value, b: Value, *, beta: Any = 1, alpha: Any = 1) -> Value:
        same_dtype(bias, a, b)
        result = multiply(a.widen(), b.widen())
        bias = bias.widen().expand(result.shape)
        alpha, beta = settings_like(result, (alpha, beta))
        if alpha != 1:
            result = result * alpha
        if isinstance(beta, Value):  # a bias that is not used may hold NaN
            result = result + beta.equals(0).where(0, bias * beta)
        elif beta != 0:
            result = result + (bias if beta == 1 else bias * beta)
        return result.cast(a.dtype)

    return build


rows.add("mm", _of_ranks(2, 2))
rows.add("bmm", _of_ranks(3, 3))
rows.add("mv", _of_ranks(2, 1))
rows.add("dot vdot", _of_ranks(1, 1))
rows.add("addmm", _added_to(_of_ranks(2, 2)), takes_reals=True)
rows.add("baddbmm", _added_to(_of_ranks(3, 3)), takes_reals=True)
rows.add("addmv", _added_to(_of_ranks(2, 1)), takes_reals=True)


@rows("linear")
def linear(x: Value, weight: Value, bias: Value | None = None) -> Value:
    same_dtype(x, weight, bias)
    require(weight.rank in (1, 2))
    result = matmul(x.widen(), (weight.transpose() if weight.rank == 2 else weight).widen())
    return (result if bias is None else result + bias.widen().expand(result.shape)).cast(x.dtype)


@rows("kron")
def kronecker(a: Value, b: Value) -> Value:
    rank = max(a.rank, b.rank)
    left, right = ((*[1] * (rank - x.rank), *x.shape) for x in (a, b))
    outer = a.reshape([n for size in left for n in (size, 1)])
    inner = b.reshape([n for size in right for n in (1, size)])
    return mul(outer, inner).reshape([m * n for m, n in zip(left, right, strict=True)])


@rows("cdist")
def distances(a: Value, b: Value, p: float = 2.0, mode: int | None = None) -> Value:
    same_dtype(a, b)
    require(a.dtype in (torch.float32, torch.float64) and min(a.rank, b.rank) >= 2)
    require(p in (1, 2) and mode in (None, 0, 1, 2) and a.shape[-1] == b.shape[-1])
    width, b = a.shape[-1], b.transpose()
    if isinstance(width, int) and 0 < width <= _COORDINATES_MAX:
        steps = [a.slice(-1, at, 1) - b.slice(-2, at, 1) for at in range(width)]
        total = functools.reduce(Value.__add__, (d * d if p == 2 else d.map("abs") for d in steps))
    elif p == 1 or mode == 2 or (mode != 1 and larger(a.shape[-2], b.shape[-1]) <= _DIRECT_MAX):
        require((p == 2 and mode != 2) or hint(width) <= _COORDINATES_MAX, "it is too wide")
        step = a.unsqueeze(-1) - b.unsqueeze(-3)
        total = (step * step if p == 2 else step.map("abs")).reduce("sum", [-2]).squeeze(-2)
    else:
        squares = (a * a).reduce("sum", [-1]) + (b * b).reduce("sum", [-2])
        total = (squares - 2 * a.matmul(b)).map("relu")
    return flat_at_zero(lambda square: square.map("sqrt"), total) if p == 2 else total

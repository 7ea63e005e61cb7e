"""Matrix products."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from rushlight._aten.activations import settings_like
from rushlight._aten.pointwise import mul
from rushlight._aten.table import Rows, axes_of, require, same_dtype
from rushlight._capture.strides import inverse
from rushlight._ir.sizes import hint, product
from rushlight._ir.values import Value

rows = Rows()

# The most elements that a product of two of three operands may have, unless it is as small as they.
_PARTIAL_MAX = 1 << 24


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


def _summed_over_batch(a: Value, b: Value) -> Value:
    require(a.rank == b.rank == 3 and (a.shape[0], a.shape[2]) == b.shape[:2])
    inner = b.shape[0] * b.shape[1]
    return a.transpose(0, 1).reshape((a.shape[1], inner)).matmul(b.reshape((inner, b.shape[2])))


rows.add("addbmm", _added_to(_summed_over_batch), takes_reals=True)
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


def _contract(a: Value, b: Value, axes: Sequence[int]) -> Value:
    """The sum of a * b over these axes, which stay with size 1, as one batch of products."""
    summed = [axis for axis in axes if a.shape[axis] == b.shape[axis]]
    alone = [axis for axis in axes if axis not in summed]
    a, b = a.reduce("sum", alone), b.reduce("sum", alone)
    kept = [axis for axis in range(a.rank) if axis not in summed]
    batch = [axis for axis in kept if a.shape[axis] == b.shape[axis]]
    left = [axis for axis in kept if axis not in batch and b.shape[axis] == 1]
    right = [axis for axis in kept if axis not in batch + left]

    def matrices(x: Value, down: list[int], across: list[int], ones: list[int]) -> Value:
        shape = [product(x.shape[axis] for axis in group) for group in (batch, down, across)]
        return x.permute(batch + down + across + ones).reshape(shape)

    result = matrices(a, left, summed, right).matmul(matrices(b, summed, right, left))
    shape = [*(a.shape[axis] for axis in batch + left), *(b.shape[axis] for axis in right)]
    return result.reshape(shape + [1] * len(summed)).permute(inverse(batch + left + right + summed))


@rows("_trilinear")
def trilinear(first: Value, second: Value, third: Value, *settings: Any) -> Value:
    """The sum of a product of three, each with new axes. The pair that gives least goes first."""
    same_dtype(first, second, third)
    *added, summed = settings[:4]
    rank = first.rank + len(added[0])
    axes = axes_of(summed, rank)
    operands = [
        functools.reduce(Value.unsqueeze, sorted(axes_of(new, rank)), x.widen())
        for x, new in zip((first, second, third), added, strict=True)
    ]

    def without(last: Value) -> tuple[Value, Value]:
        a, b = (x for x in operands if x is not last)
        return _contract(a, b, [axis for axis in axes if last.shape[axis] == 1]), last

    def count(x: Value) -> int:
        return hint(product(x.shape))

    partial, last = min(map(without, operands), key=lambda both: count(both[0]))
    require(count(partial) <= max(_PARTIAL_MAX, *map(count, operands)), "it would need much memory")
    result = _contract(partial, last, axes)
    shape = [size for axis, size in enumerate(result.shape) if axis not in axes]
    return result.reshape(shape).cast(first.dtype)

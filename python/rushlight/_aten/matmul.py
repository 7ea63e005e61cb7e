"""Matrix products."""

from __future__ import annotations

from collections.abc import Callable

from rushlight._aten.table import Rows, require, same_dtype
from rushlight._ir.values import Value

rows = Rows()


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
    def build(bias: Value, a: Value, b: Value, *, beta: float = 1, alpha: float = 1) -> Value:
        same_dtype(bias, a, b)
        result = multiply(a.widen(), b.widen())
        bias = bias.widen().expand(result.shape)
        if alpha != 1:
            result = result * alpha
        if beta != 0:  # a bias that is not used may hold NaN
            result = result + (bias if beta == 1 else bias * beta)
        return result.cast(a.dtype)

    return build


rows.add("mm", _of_ranks(2, 2))
rows.add("bmm", _of_ranks(3, 3))
rows.add("mv", _of_ranks(2, 1))
rows.add("dot vdot", _of_ranks(1, 1))
rows.add("addmm", _added_to(_of_ranks(2, 2)))
rows.add("baddbmm", _added_to(_of_ranks(3, 3)))
rows.add("addmv", _added_to(_of_ranks(2, 1)))


@rows("linear")
def linear(x: Value, weight: Value, bias: Value | None = None) -> Value:
    same_dtype(x, weight, bias)
    require(weight.rank in (1, 2))
    result = matmul(x.widen(), (weight.transpose() if weight.rank == 2 else weight).widen())
    return (result if bias is None else result + bias.widen().expand(result.shape)).cast(x.dtype)

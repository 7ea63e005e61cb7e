"""The make-up of a float: its mantissa, its exponent and its neighbours."""

from __future__ import annotations

import math

import torch

from rushlight._aten.gradients import differentiated_as, overwriting
from rushlight._aten.table import Rows, like_operands, promote, require
from rushlight._ir.values import Value

rows = Rows()


@rows("frexp.Tensor", order=like_operands)
def frexp(given: Value) -> tuple[Value, Value]:
    """A binary search for the exponent, in which every product is exact."""
    require(given.dtype.is_floating_point)
    x = given.widen()
    largest = math.frexp(torch.finfo(x.dtype).max)[1] // 2
    shifts = [largest >> at for at in range(largest.bit_length())]
    is_plain = (x.map("abs") < math.inf) & x.map("ne", 0)
    mantissa, exponent = is_plain.where(x, 0.5), x.like(0)
    for shift in (largest, *shifts):  # subnormal numbers need the first twice
        size = mantissa.map("abs")
        is_large, is_small = size >= 2.0 ** (shift - 1), size < 2.0**-shift
        mantissa = mantissa * is_large.where(2.0**-shift, is_small.where(2.0**shift, x.like(1)))
        exponent = exponent + is_large.where(shift, is_small.where(-shift, x.like(0)))
    return is_plain.where(mantissa, x).cast(given.dtype), exponent.cast(torch.int32)


@rows("nextafter", order=like_operands)
def next_after(given: Value, goal: Value) -> Value:
    """A step of just over half the relative spacing rounds to the neighbour."""
    given, goal = promote(given, goal)
    require(given.dtype.is_floating_point)
    limits, x, y = torch.finfo(given.dtype), given.widen(), goal.widen()
    size, outward = x.map("abs"), x.equals(0).where(y, x)
    way = x.like(1).map("copysign", (y - x) * x.like(1).map("copysign", outward))
    scale = (size < 1).where(2 / limits.eps, x.like(1))  # which keeps the step from underflowing
    far = (size * scale + size * scale * (way * (limits.eps / 2 * (1 + limits.eps)))) / scale
    near = size + way * (limits.smallest_normal * limits.eps)
    moved = (size < 2 * limits.smallest_normal).where(near, far)
    moved = size.equals(math.inf).where(limits.max, moved).map("copysign", outward)
    result = (x.equals(y) | y.is_nan()).where(y, moved)
    rounded = differentiated_as(result, lambda: overwriting(y, x.equals(y).where(0, x)))
    return rounded.cast(given.dtype)

"""The less common mathematical functions: gamma, Bessel, the error function's kin, and others."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from rushlight._aten.gradients import differentiated_as, overwriting, unless
from rushlight._aten.pointwise import on_floats
from rushlight._aten.table import Function, Rows, floating, like_operands, promote, require
from rushlight._ir.values import Value

rows = Rows()

# Beyond this, 1 is lost beside x squared even in double precision.
_LARGE = 2.0**28

# Beyond this, erfc is zero in float32.
_ERFC_END = 10.5

# Of sqrt(-log(1 - x^2)) for a float32 below 1.
_DEPTH_MAX = 4.0

# So many points on half a circle give the Bessel functions' integrals for all finite float32.
_BESSEL_POINTS = 32


def function(names: str) -> Callable[[Function], Function]:
    def decorate(formula: Function) -> Function:
        rows.add(names, on_floats(formula), order=like_operands)
        return formula

    return decorate


def _sign(x: Value) -> Value:
    """1 or -1. Unlike abs, a product with it has a slope at zero."""
    return (x < 0).where(x.like(-1), 1)


@function("acosh")
def acosh(x: Value) -> Value:
    near = (x - 1 + ((x - 1) * (x + 1)).map("sqrt")).map("log1p")
    result = (x < 1).where(math.nan, (x > _LARGE).where(x.map("log") + math.log(2), near))
    return differentiated_as(result, lambda: (x + (x * x - 1).map("sqrt")).map("log"))


@function("asinh")
def asinh(x: Value) -> Value:
    size = x * _sign(x)
    is_large = size > _LARGE
    small = unless(is_large, size)
    near = (small + small * small / (1 + (1 + small * small).map("sqrt"))).map("log1p")
    return is_large.where(unless(~is_large, size).map("log") + math.log(2), near) * _sign(x)


def _hypot(x: Value, y: Value) -> Value:
    width, height = x.map("abs"), y.map("abs")
    longer = width.map("max", height).detach()
    unit = longer.equals(0).where(1, longer)
    length = ((x / unit) * (x / unit) + (y / unit) * (y / unit)).map("sqrt") * unit
    return (width.equals(math.inf) | height.equals(math.inf)).where(math.inf, length)


@rows("hypot", order=like_operands)
def hypot(x: Value, y: Value) -> Value:
    require(x.dtype.is_floating_point or y.dtype.is_floating_point)
    return on_floats(_hypot)(x, y)


@function("copysign.Tensor copysign.Scalar")
def copysign(x: Value, y: Value) -> Value:
    return x.map("copysign", y)


@rows("signbit", order=like_operands)
def signbit(x: Value) -> Value:
    if x.dtype == torch.bool:
        return x & False
    return (x.like(1).map("copysign", x) if x.dtype.is_floating_point else x) < 0


@function("angle")
def angle(x: Value) -> Value:
    return overwriting(x, x.is_nan().where(x, (x < 0).where(x.like(math.pi), 0)))


@rows("fmax", order=like_operands)
def fmax(x: Value, y: Value) -> Value:
    x, y = promote(x, y)
    return ((x >= y) | y.is_nan()).where(x, y)


@rows("fmin", order=like_operands)
def fmin(x: Value, y: Value) -> Value:
    x, y = promote(x, y)
    return ((x <= y) | y.is_nan()).where(x, y)


@function("sinc")
def sinc(x: Value) -> Value:
    zero, turn = x.equals(0), x * math.pi
    return zero.where(1 - turn * turn / 6, unless(zero, turn).map("sin") / unless(zero, turn))


@rows("logit", order=like_operands)
def logit(x: Value, eps: float | None = None) -> Value:
    is_clamped = eps is not None and eps >= 0
    least, outside_slope = (eps, 0) if eps is not None and is_clamped else (0, math.nan)

    def formula(p: Value) -> Value:
        below, above = p < least, p > 1 - least
        inside = below.where(least, above.where(1 - least, p)) if is_clamped else p

        def model() -> Value:
            safe = (below | above).where(0.5, p)
            return (
                safe.map("log")
                - (-safe).map("log1p")
                + p * (below | above).where(p.like(outside_slope), 0)
            )

        return differentiated_as((inside / (1 - inside)).map("log"), model)

    return on_floats(formula)(x)


function("lgamma")(lambda x: x.map("log_gamma", 0))
function("digamma")(lambda x: x.map("log_gamma", 1))


@rows("polygamma", order=like_operands)
def polygamma(first: Any, second: Any) -> Value:
    order, x = (second, first) if isinstance(first, Value) else (first, second)  # if in place
    require(order >= 0)
    return on_floats(lambda wide: wide.map("log_gamma", order + 1))(x)


@rows("mvlgamma", order=like_operands)
def multivariate_log_gamma(x: Value, count: int) -> Value:
    require(count >= 1 and x.dtype != torch.bool)
    dtype = floating(x.dtype)
    terms = ((x.cast(dtype).widen() - at / 2).map("log_gamma", 0) for at in range(count))
    total = functools.reduce(Value.__add__, terms)
    return (total + count * (count - 1) * math.log(math.pi) / 4).cast(dtype)


def _in_single(x: Value) -> None:
    require(x.dtype == torch.float32, "its native form is not exact enough for float64")


@functools.cache
def _chebyshev_series(smooth: Callable[[float], float], terms: int) -> list[float]:
    angles = [math.pi * (at + 0.5) / terms for at in range(terms)]
    heights = [smooth(math.cos(each)) for each in angles]
    return [
        2 / terms * sum(y * math.cos(order * each) for each, y in zip(angles, heights, strict=True))
        for order in range(terms)
    ]


def _interpolated(smooth: Callable[[float], float], terms: int, t: Value) -> Value:
    """A function on [-1, 1], from its values at Chebyshev's points, by Clenshaw's recurrence."""
    first, *middle, last = _chebyshev_series(smooth, terms)
    twice, current, previous = t * 2, t.like(last), t.like(0)
    for coefficient in reversed(middle):
        current, previous = twice * current + coefficient - previous, current
    return t * current + first / 2 - previous


def _erfc_without_decay(t: float) -> float:
    share = (t + 1) / 2 * _ERFC_END / (_ERFC_END + 3)  # which is x / (x + 3)
    x = 3 * share / (1 - share)
    return math.erfc(x) * math.exp(x * x) * (1 + 2 * x)


@function("erfc")
def erfc(x: Value) -> Value:
    _in_single(x)
    size = x.map("abs").map("min", _ERFC_END)
    t = size / (size + 3) * (2 * (_ERFC_END + 3) / _ERFC_END) - 1
    coarse = (size * 64).map("round") / 64  # whose square is exact
    decay = ((coarse - size) * (coarse + size)).map("exp") * (-coarse * coarse).map("exp")
    tail = _interpolated(_erfc_without_decay, 11, t) / (1 + 2 * size) * decay
    return differentiated_as((x < 0).where(2 - tail, tail), lambda: 1 - x.map("erf"))


def _erfinv_over_operand(t: float) -> float:
    from statistics import NormalDist

    depth = (t + 1) / 2 * _DEPTH_MAX
    x = math.sqrt(-math.expm1(-depth * depth))
    return -NormalDist().inv_cdf(math.exp(-depth * depth) / (1 + x) / 2) / math.sqrt(2) / x


@function("erfinv")
def erfinv(x: Value) -> Value:
    _in_single(x)
    depth = (-((1 - x) * (1 + x)).map("min", 1).map("log")).map("sqrt")
    is_pole = x.map("abs").equals(1)
    root = is_pole.where(
        0, x * _interpolated(_erfinv_over_operand, 24, depth * (2 / _DEPTH_MAX) - 1)
    )

    def newton() -> Value:
        """From the root itself, each step leaves the value and doubles the exact derivatives."""
        y, nothing = root.detach(), x.like(0).expand(x.shape)
        for _ in range(3):
            error = nothing.detach(y.map("erf") - x)
            y = y - error * (y * y).map("exp") * (math.sqrt(math.pi) / 2)
        return y + x * is_pole.where(x.like(math.inf), 0)

    return differentiated_as(is_pole.where(x * math.inf, root), newton)


def _bessel_integral(x: Value, weight: Callable[[float], float]) -> Value:
    """The mean of exp(x cos t) weight(t) over half a circle, where midpoints converge very fast."""
    _in_single(x)
    size = x * _sign(x)
    angles = (math.pi * (at + 0.5) / _BESSEL_POINTS for at in range(_BESSEL_POINTS))
    terms = ((size * (math.cos(t) - 1)).map("exp") * (weight(t) / _BESSEL_POINTS) for t in angles)
    return functools.reduce(Value.__add__, terms) * size.map("exp")


function("i0")(lambda x: _bessel_integral(x, lambda _: 1))
rows.add(
    "special_i1",
    on_floats(lambda x: x * _bessel_integral(x, lambda t: math.sin(t) ** 2)),
    order=like_operands,
    gradient_obstacle=lambda x: "it has no 16-bit gradient" if x.itemsize == 2 else None,
)

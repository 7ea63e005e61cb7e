"""Activation functions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from rushlight._aten.gradients import differentiated_as, unless, untracked
from rushlight._aten.table import (
    Function,
    OrderRule,
    Rows,
    Scalar,
    as_value,
    axis_of,
    like_operands,
    require,
    row_major,
    same_dtype,
)
from rushlight._capture.symbolic import Real
from rushlight._capture.tape import Tape
from rushlight._capture.traced import Traced
from rushlight._ir.values import Value

rows = Rows()


def settings_like(x: Value, settings: Sequence[Any]) -> list[Any]:
    """Each float that varies becomes a value of x's dtype, which formulas use as a number."""
    return [as_value(x.graph, s, x.dtype) if isinstance(s, Real) else s for s in settings]


def activation(names: str, order: OrderRule = like_operands) -> Callable[[Function], Function]:
    """A function of floats, in which a 16-bit one is rounded once, at the end."""

    def decorate(formula: Function) -> Function:
        @functools.wraps(formula)
        def build(x: Value, *args: Any, **kwargs: Any) -> Value:
            require(x.dtype.is_floating_point)
            wide = x.widen()
            result: Value = formula(wide, *settings_like(wide, args), **kwargs)
            return result.cast(x.dtype)

        rows.add(names, build, order=order, takes_reals=True)
        return formula

    return decorate


@rows("relu", order=like_operands)
def relu(x: Value) -> Value:
    require(x.dtype != torch.bool)
    return x.map("relu")


def _between(x: Value, least: float, most: float) -> Value:
    """A model of a clamp that passes no gradient at its bounds, and zeros for its second one."""
    return ((x > least) & (x < most)).where((x - least).map("relu"), 0)


@rows("hardtanh", order=like_operands, varying=("min_val", "max_val"))
def hardtanh(x: Value, least: float = -1, most: float = 1) -> Value:
    require(x.dtype != torch.bool and (x.dtype.is_signed or least >= 0))
    if x.dtype.is_floating_point:
        least, most = settings_like(x, (least, most))
    return differentiated_as(x.clamp(least, most), lambda: _between(x, least, most))


@rows("threshold", order=like_operands, takes_reals=True)
def threshold(x: Value, limit: Scalar, value: Scalar) -> Value:
    require(x.dtype != torch.bool)
    least, filling = settings_like(x, (limit, value))
    return x.map("le", least).where(filling, x)


@activation("gelu")
def gelu(x: Value, *, approximate: str = "none") -> Value:
    return x.map({"none": "gelu", "tanh": "gelu_tanh"}[approximate])


@activation("silu")
def silu(x: Value) -> Value:
    return x.map("silu")


@activation("leaky_relu")
def leaky_relu(x: Value, slope: float = 0.01) -> Value:
    result = (x > 0).where(x, x * slope)
    return differentiated_as(result, lambda: (x > 0).where(x.map("relu"), x * slope))


@activation("elu")
def elu(x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    linear = x > 0
    curve = unless(linear, x * input_scale).map("expm1") * (alpha * scale)
    return linear.where(x * scale, curve)


@activation("celu")
def celu(x: Value, alpha: float = 1) -> Value:
    return elu(x, alpha, 1, 1 / alpha)


def _ramp(x: Value) -> Value:
    return differentiated_as((x + 3).clamp(0, 6), lambda: _between(x, -3, 3))


@activation("hardsigmoid")
def hardsigmoid(x: Value) -> Value:
    return _ramp(x) / 6


@activation("hardswish")
def hardswish(x: Value) -> Value:
    return x * _ramp(x) / 6


@activation("softplus")
def softplus(x: Value, beta: float = 1, limit: float = 20) -> Value:
    scaled = x * beta
    linear = scaled > limit
    return linear.where(x, unless(linear, scaled).map("exp").map("log1p") / beta)


@activation("mish")
def mish(x: Value) -> Value:
    return x * differentiated_as(x.map("exp").map("log1p"), lambda: softplus(x)).map("tanh")


@activation("log_sigmoid", row_major)
def log_sigmoid(x: Value) -> Value:
    def without_kinks() -> Value:
        negative = x < 0
        return negative.where(x, 0) - negative.where(x, -x).map("exp").map("log1p")

    result = x.map("min", 0) - (-x.map("abs")).map("exp").map("log1p")
    return differentiated_as(result, without_kinks)


@rows("log_sigmoid_forward", takes_tape=True)
def log_sigmoid_and_buffer(tape: Tape, x: Value) -> tuple[Value, Traced]:
    buffer = (-x.widen().map("abs")).map("exp").cast(x.dtype)
    return rows["log_sigmoid.default"].build(x), untracked(tape, buffer)


@activation("hardshrink")
def hardshrink(x: Value, limit: float = 0.5) -> Value:
    return (x.map("abs") <= limit).where(0, x)


@rows("softshrink", order=like_operands)
def softshrink(x: Value, limit: float = 0.5) -> Value:
    require(x.dtype.is_floating_point and 0 <= limit <= torch.finfo(x.dtype).max)
    return (x.map("abs") <= limit).where(0, x - (x < 0).where(-limit, x.like(limit)))


@activation("glu")
def glu(x: Value, dim: int = -1) -> Value:
    axis = axis_of(dim, x.rank)
    require(x.shape[axis] % 2 == 0)
    half = x.shape[axis] // 2
    return x.slice(axis, 0, half) * x.slice(axis, half, half).map("sigmoid")


@rows("_prelu_kernel", order=like_operands)
def prelu(x: Value, weight: Value) -> Value:
    same_dtype(x, weight)
    require(x.dtype.is_floating_point)
    result = (x > 0).where(x, x * weight)
    return differentiated_as(result, lambda: (x > 0).where(x.map("relu"), x * weight))

"""Arithmetic, comparisons and mathematical functions, element by element."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from rushlight._aten.gradients import differentiated_as, overwriting, unsaved
from rushlight._aten.open_numbers import Comparable, is_integer
from rushlight._aten.table import (
    Function,
    Rows,
    Scalar,
    as_value,
    common_dtype,
    fill_value,
    floating,
    is_guarded_size,
    like_first,
    like_operands,
    promote,
    require,
)
from rushlight._capture.tape import Tape
from rushlight._ir.dtypes import widened
from rushlight._ir.sizes import known_equal, product
from rushlight._ir.values import Graph, Value

rows = Rows()
pointwise = functools.partial(rows, order=like_operands)


def arithmetic(names: str) -> Callable[[Function], Function]:
    """An operator of two operands, which may both be numbers, as in `torch.div(length, 2)`."""

    def decorate(formula: Function) -> Function:
        def build(
            tape: Tape, x: Value | Scalar, y: Value | Scalar, *args: Any, **kwargs: Any
        ) -> Any:
            if not (isinstance(x, Value) or isinstance(y, Value)):
                x = as_value(tape, x, common_dtype(x, y))
            return formula(x, y, *args, **kwargs)

        rows.add(names, build, order=like_operands, takes_tape=True, takes_reals=True)
        return formula

    return decorate


def _core(operator: str) -> Callable[..., Value]:
    return lambda x, *others: x.map(operator, *others)


def on_floats(formula: Callable[..., Value]) -> Callable[..., Value]:
    """Integers become floats, and a 16-bit float is rounded once, at the end."""

    def build(*operands: Value | Scalar) -> Value:
        values = promote(*operands, dtype=floating(common_dtype(*operands)))
        return formula(*(value.widen() for value in values)).cast(values[0].dtype)

    return build


def _core_on_floats(operator: str) -> Callable[..., Value]:
    """It rounds once by itself, and its gradient reads the rounded result, as eager's does."""
    return lambda *operands: _core(operator)(
        *promote(*operands, dtype=floating(common_dtype(*operands)))
    )


def _promoting(formula: Callable[..., Value]) -> Callable[..., Value]:
    return lambda *operands: formula(*promote(*operands))


def _in_double(formula: Callable[[Value], Value]) -> Callable[[Value], Value]:
    """For a formula that would lose bits in float32, such as log2's exactness at powers of two."""
    return lambda x: formula(x.cast(torch.float64)).cast(x.dtype)


def _half_exp(x: Value) -> Value:
    """exp(x) / 2, which is finite for slightly larger x than exp(x) is."""
    root = (x * 0.5).map("exp")
    return root * 0.5 * root


def _sinh(x: Value) -> Value:
    small = (x.map("expm1") - (-x).map("expm1")) * 0.5
    large = _half_exp(x) - _half_exp(-x)
    return differentiated_as((x.map("abs") < 20).where(small, large), lambda: large)


def _tan(x: Value) -> Value:
    x = unsaved(x)
    return x.map("sin") / x.map("cos")


def _cosine_of(sine: Value) -> Value:
    return differentiated_as((1 - sine) * (1 + sine), lambda: 1 - sine * sine).map("sqrt")


def _log2(x: Value) -> Value:
    estimate = x.map("log") / math.log(2)
    whole = estimate.map("round")
    is_exact = x.like(2.0).map("pow", whole).equals(x)
    return differentiated_as(is_exact.where(whole, estimate), lambda: estimate)


_CORE = ("sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "erf", "sigmoid", "atan2")
for _name in _CORE:
    rows.add(_name, _core_on_floats(_name), order=like_operands)

_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "rsqrt": lambda x: 1 / x.map("sqrt"),
    "reciprocal": lambda x: 1 / unsaved(x),
    "exp2": lambda x: x.like(2.0).map("pow", unsaved(x)),
    "log2": _in_double(_log2),
    "log10": _in_double(lambda x: x.map("log") / math.log(10)),
    "tan": _in_double(_tan),
    "atan": lambda x: x.map("atan2", 1.0),
    "asin": lambda x: x.map("atan2", _cosine_of(x)),
    "acos": lambda x: _cosine_of(x).map("atan2", x),
    "sinh": _sinh,
    "cosh": lambda x: _half_exp(x) + _half_exp(-x),
    "atanh": lambda x: (x.map("log1p") - (-x).map("log1p")) * 0.5,
    "deg2rad": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
}
for _name, _formula in _FUNCTIONS.items():
    rows.add(_name, on_floats(_formula), order=like_operands)


def _xlogy(x: Value, y: Value) -> Value:
    log, zero = y.map("log"), x.equals(0)
    result = (zero & ~y.is_nan()).where(0, x * log)
    return differentiated_as(result, lambda: (zero & (y <= 0)).where(0, x) * log)


rows.add(
    "xlogy.Tensor xlogy.Scalar_Self xlogy.Scalar_Other", on_floats(_xlogy), order=like_operands
)

_COMPARISONS: dict[str, Callable[[Value, Value], Value]] = {
    **{name: _core(name) for name in ("eq", "ne", "lt", "le")},
    "gt": lambda x, y: y < x,
    "ge": lambda x, y: y <= x,
}
for _name, _formula in _COMPARISONS.items():
    rows.add(
        f"{_name}.Tensor {_name}.Scalar",
        _promoting(_formula),
        order=like_operands,
        takes_reals=True,
    )

_BINARY = {
    "maximum max.other prims::maximum": "max",
    "minimum min.other prims::minimum": "min",
    "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor": "mod",
    "fmod.Tensor fmod.Scalar": "rem",
    **{
        f"bitwise_{name}.Tensor bitwise_{name}.Scalar bitwise_{name}.Scalar_Tensor "
        f"__{name}__.Tensor __{name}__.Scalar": name
        for name in ("and", "or", "xor")
    },
    **{
        f"bitwise_{side}_shift.Tensor bitwise_{side}_shift.Tensor_Scalar "
        f"bitwise_{side}_shift.Scalar_Tensor __{side[0]}shift__.Tensor __{side[0]}shift__.Scalar": (
            f"shift_{side}"
        )
        for side in ("left", "right")
    },
}
for _name, _operator in _BINARY.items():
    rows.add(_name, _promoting(_core(_operator)), order=like_operands, takes_reals=True)


def _logical(operator: str) -> Callable[..., Value]:
    return lambda *operands: _core(operator)(*promote(*operands, dtype=torch.bool))


for _name in ("and", "or", "xor", "not"):
    rows.add(f"logical_{_name}", _logical(_name), order=like_operands)


def _rounding(operator: str) -> Callable[[Value], Value]:
    def build(x: Value) -> Value:
        require(x.dtype != torch.bool)
        return x.map(operator) if x.dtype.is_floating_point else x

    return build


for _name in ("floor", "ceil", "trunc", "round"):
    rows.add(_name, _rounding(_name), order=like_operands)

_UNARY: dict[str, Callable[[Value], Value]] = {
    "neg": _core("neg"),
    "abs": _core("abs"),
    "bitwise_not": _core("not"),
    "isnan": Value.is_nan,
    "frac": lambda x: x - x.map("trunc"),
}
for _name, _formula in _UNARY.items():
    rows.add(_name, _formula, order=like_operands)


def _is_one(alpha: Scalar) -> bool:
    return isinstance(alpha, int | float) and alpha == 1


def _add_scaled(operator: str, x: Value | Scalar, y: Value | Scalar, alpha: Scalar) -> Value:
    a, b = promote(x, y)
    require(a.dtype.is_floating_point or is_integer(alpha))
    require(a.dtype == torch.bool or not isinstance(alpha, bool))
    if a.dtype == torch.bool:
        return a | (b & bool(alpha))
    if _is_one(alpha):
        return a.map(operator, b)
    scale = as_value(a.graph, alpha, a.dtype).widen()
    return a.widen().map(operator, b.widen() * scale).cast(a.dtype)


@arithmetic("add.Tensor add.Scalar")
def add(x: Value, y: Value | Scalar, alpha: Scalar = 1) -> Value:
    return _add_scaled("add", x, y, alpha)


@arithmetic("sub.Tensor sub.Scalar")
def sub(x: Value | Scalar, y: Value | Scalar, alpha: Scalar = 1) -> Value:
    require(torch.bool not in (common_dtype(x), common_dtype(y)))
    return _add_scaled("sub", x, y, alpha)


@arithmetic("rsub.Tensor rsub.Scalar")
def rsub(x: Value, y: Value | Scalar, alpha: Scalar = 1) -> Value:
    return sub(y, x, alpha)


def _scaling_operands(x: Value, y: Value | Scalar, dtype: torch.dtype) -> list[Value]:
    """A 16-bit float is multiplied or divided by a lone number at float32's precision."""
    is_lone = not isinstance(y, Value) or known_equal(product(y.shape), 1)
    if is_lone and widened(dtype) != dtype and isinstance(x, Value):
        return [x.cast(dtype).widen(), as_value(x.graph, y, widened(dtype))]
    return promote(x, y, dtype=dtype)


def _scale(operator: str, x: Value, y: Value | Scalar, dtype: torch.dtype) -> Value:
    return _core(operator)(*_scaling_operands(x, y, dtype)).cast(dtype)


@arithmetic("mul.Tensor mul.Scalar")
def mul(x: Value, y: Value | Scalar) -> Value:
    dtype = common_dtype(x, y)
    return _scale("and" if dtype == torch.bool else "mul", x, y, dtype)


@arithmetic("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode true_divide.Tensor")
def div(x: Value, y: Value | Scalar, *, rounding_mode: str | None = None) -> Value:
    dtype = common_dtype(x, y)
    if rounding_mode is None:
        return _scale("div", x, y, floating(dtype))
    require(rounding_mode in ("floor", "trunc"))
    a, b = _scaling_operands(x, y, dtype)
    if rounding_mode == "floor":
        return a.map("floor_div", b).cast(dtype)
    if not dtype.is_floating_point:
        return a / b
    return differentiated_as((a / b).map("trunc"), lambda: a.map("floor_div", b)).cast(dtype)


@arithmetic("floor_divide floor_divide.Scalar floor_divide.Tensor")
def floor_divide(x: Value, y: Value | Scalar) -> Value:
    return div(x, y, rounding_mode="floor")


_POWERS: dict[float, Callable[[Value], Value]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: lambda x: x.map("sqrt"),
    -0.5: lambda x: 1 / x.map("sqrt"),
    -1: lambda x: 1 / x,
    -2: lambda x: differentiated_as(1 / (x * x), lambda: x.map("pow", -2)),
}


@rows("pow.Scalar", takes_reals=True)
@pointwise("pow.Tensor_Scalar pow.Tensor_Tensor pow.Tensor", takes_reals=True)
def power(x: Value | Scalar, y: Value | Scalar) -> Value:
    base, exponent = promote(x, y)
    if base.dtype == torch.bool and isinstance(y, bool):
        return base | ~exponent
    if isinstance(y, Comparable):
        require(base.dtype.is_floating_point or y >= 0)
        for special, formula in _POWERS.items():
            if y == special:
                return formula(base.widen()).cast(base.dtype)
    elif is_guarded_size(y, base.graph):
        require(base.dtype.is_floating_point or y >= 0)
    return base.map("pow", exponent)


@pointwise("sign sgn")
def sign(x: Value) -> Value:
    if x.dtype == torch.bool:
        return x
    return overwriting(x, (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype))


def _is_infinity(x: Value, infinity: float) -> Value:
    return x.equals(infinity) if x.dtype.is_floating_point else x.is_nan()


rows.add("isposinf", lambda x: _is_infinity(x, math.inf), order=like_operands)
rows.add("isneginf", lambda x: _is_infinity(x, -math.inf), order=like_operands)
rows.add(
    "isinf", lambda x: _is_infinity(x, math.inf) | _is_infinity(x, -math.inf), order=like_operands
)


@pointwise("nan_to_num")
def nan_to_num(
    x: Value, nan: float | None = None, posinf: float | None = None, neginf: float | None = None
) -> Value:
    if not x.dtype.is_floating_point:
        return x
    largest = torch.finfo(x.dtype).max
    result = x.equals(math.inf).where(largest if posinf is None else posinf, x)
    result = x.equals(-math.inf).where(-largest if neginf is None else neginf, result)
    return x.is_nan().where(0.0 if nan is None else nan, result)


def _as_choice(graph: Graph, operand: Value | Scalar, dtype: torch.dtype) -> Value:
    return operand.cast(dtype) if isinstance(operand, Value) else fill_value(graph, operand, dtype)


def _clamp_model(x: Value, low: Value | None, high: Value | None) -> Value:
    """At a bound the gradient goes to x, and at NaN to nothing."""
    if low is None or high is None:
        bound = low or high
        assert bound is not None
        inside, outside = (x >= bound, x < bound) if high is None else (x <= bound, x > bound)
        return inside.where(x, outside.where(bound, 0))
    to_low, to_high = (x < low) & (low < high), (x > high) | (high < low)
    return ((x >= low) & (x <= high)).where(x, to_low.where(low, to_high.where(high, 0)))


@pointwise("clamp clamp.Tensor clamp_min clamp_min.Tensor", takes_reals=True)
def clamp(
    x: Value, least: Value | Scalar | None = None, most: Value | Scalar | None = None
) -> Value:
    given = [bound for bound in (least, most) if bound is not None]
    dtype = common_dtype(x, *given)
    require(given and dtype != torch.bool)
    x = x.cast(dtype)
    low, high = (None if b is None else _as_choice(x.graph, b, dtype) for b in (least, most))
    raised = x if low is None else x.map("max", low)
    result = raised if high is None else raised.map("min", high)
    return differentiated_as(result, lambda: _clamp_model(x, low, high))


@pointwise("clamp_max clamp_max.Tensor", takes_reals=True)
def clamp_max(x: Value, most: Value | Scalar) -> Value:
    return clamp(x, None, most)


@pointwise(
    "where.self where.ScalarSelf where.ScalarOther where.Scalar prims::where", takes_reals=True
)
def where(condition: Value, x: Value | Scalar, y: Value | Scalar) -> Value:
    dtype, graph = common_dtype(x, y), condition.graph
    return condition.where(_as_choice(graph, x, dtype), _as_choice(graph, y, dtype))


@rows("masked_fill.Scalar masked_fill.Tensor", takes_reals=True)
def masked_fill(x: Value, mask: Value, value: Value | Scalar) -> Value:
    return mask.where(fill_value(x.graph, value, x.dtype), x)


@rows("fill.Scalar fill.Tensor", order=like_first, takes_reals=True)
def fill(x: Value, value: Value | Scalar) -> Value:
    return overwriting(x, fill_value(x.graph, value, x.dtype).expand(x.shape))


@rows("zero", order=like_first)
def zero(x: Value) -> Value:
    return fill(x, 0)


@pointwise("lerp.Scalar lerp.Tensor", takes_reals=True)
def lerp(start: Value, end: Value, weight: Value | Scalar) -> Value:
    require(
        start.dtype == end.dtype == common_dtype(start, weight) and start.dtype.is_floating_point
    )
    require(not isinstance(weight, Value) or weight.rank == 0 or weight.dtype == start.dtype)
    a, b, w = promote(start, end, weight, dtype=widened(start.dtype))
    is_near_start = w.map("abs") < 0.5
    return (is_near_start.where(a, b) + is_near_start.where(w, w - 1) * (b - a)).cast(start.dtype)


@pointwise("addcmul", takes_reals=True)
def addcmul(x: Value, a: Value, b: Value, *, value: Scalar = 1) -> Value:
    dtype = common_dtype(x, a, b)
    x, a, b, scale = promote(x, a, b, value, dtype=widened(dtype))
    return (x + scale * a * b).cast(dtype)


@pointwise("prims::fma")  # what Dynamo makes of the optimisers' in-place updates
def fma(a: Value, b: Value, c: Value) -> Value:
    a, b, c = promote(a, b, c)
    return a * b + c


@pointwise("addcdiv", takes_reals=True)
def addcdiv(x: Value, a: Value, b: Value, *, value: Scalar = 1) -> Value:
    require(common_dtype(a, b).is_floating_point)
    dtype = common_dtype(x, a, b)
    x, a, b, scale = promote(x, a, b, value, dtype=widened(dtype))
    return (x + scale * a / b).cast(dtype)


# The primitives through which PyTorch's Python decompositions reach the rows above.
for _name in (*_CORE, *_FUNCTIONS, *_UNARY, "floor", "ceil", "trunc", "round", "sign"):
    if _name not in ("sigmoid", "deg2rad", "rad2deg", "isnan", "frac"):
        rows[f"prims::{_name}.default"] = rows[f"{_name}.default"]
for _name in (*_COMPARISONS, "add", "sub", "mul", "pow", "fmod", "remainder"):
    rows[f"prims::{_name}.default"] = rows[f"{_name}.Tensor"]
for _name in ("bitwise_and", "bitwise_or", "bitwise_xor"):
    rows[f"prims::{_name}.default"] = rows[f"{_name}.Tensor"]
rows.add("prims::div", _promoting(_core("div")), order=like_operands)

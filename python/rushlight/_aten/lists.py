"""The `_foreach_` operators, which apply one operator to each tensor of their lists."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from rushlight._aten import copies, pointwise, reductions, special
from rushlight._aten.table import Rows, like_operands, require
from rushlight._capture.traced import Traced
from rushlight._ir.values import Value

rows = Rows()

# For rows that write to their tensors by themselves, unseen by autograd.
WRITES: dict[str, Any] = {
    "takes_tensors": True,
    "takes_reals": True,
    "has_gradient": False,
    "gradient_obstacle": lambda *_, **__: "it writes to a list of tensors",
}

# The tensors to write to, each with its new contents.
Writes = Sequence[tuple[Traced, Value]]


def write_each(steps: Sequence[Callable[[], Writes]]) -> None:
    """Make each step's writes in turn, or none at all if some step is declined."""
    plans = [step() for step in steps]
    for target, value in (write for plan in plans for write in plan):
        require(value.shape == target.shape and torch.can_cast(value.dtype, target.dtype))
    for step in steps:  # again, since it may read what an earlier one has written
        for target, value in step():
            stored = value.cast(target.dtype)
            target.overwrite(stored.detach() if stored.dtype.is_floating_point else stored)
            target.count_write()


def _calls(arguments: Sequence[Any]) -> list[tuple[Any, ...]]:
    """Each call's arguments: an item of every list, and all that is no list."""
    count = len(next(given for given in arguments if isinstance(given, list)))
    require(count)
    columns = (given if isinstance(given, list) else [given] * count for given in arguments)
    return list(zip(*columns, strict=True))


def _add(
    name: str,
    overloads: str,
    single: Callable[..., Value],
    *,
    has_in_place: bool = True,
    takes_reals: bool = True,
) -> None:
    def compute(call: Sequence[Any], options: dict[str, Any]) -> Value:
        return single(*(x.value if isinstance(x, Traced) else x for x in call), **options)

    def tensors(call: Sequence[Any]) -> list[Traced]:
        return [x for x in call if isinstance(x, Traced)]

    def result(call: Sequence[Any], options: dict[str, Any]) -> Traced:
        value, operands = compute(call, options), tensors(call)
        order = like_operands(value, operands) if value.rank else None
        return Traced.new(operands[0].tape, value, order)

    def write(call: Sequence[Any], options: dict[str, Any]) -> Writes:
        require(not any(map(call[0].overlaps_in_part, tensors(call))))
        return [(call[0], compute(call, options))]

    def functional(*arguments: Any, **options: Any) -> list[Traced]:
        return [result(call, options) for call in _calls(arguments)]

    def in_place(*arguments: Any, **options: Any) -> None:
        write_each([functools.partial(write, call, options) for call in _calls(arguments)])

    for overload in overloads.split():
        rows.add(
            f"_foreach_{name}.{overload}", functional, takes_tensors=True, takes_reals=takes_reals
        )
        if has_in_place:
            rows.add(f"_foreach_{name}_.{overload}", in_place, **WRITES)


def _with_one_tensor(single: Callable[..., Value]) -> Callable[..., Value]:
    def build(x: Value, other: Value, **options: Any) -> Value:
        require(other.rank == 0)
        return single(x, other, **options)

    return build


def _scaled(single: Callable[..., Value]) -> Callable[..., Value]:
    return lambda x, a, b, value=1: single(x, a, b, value=value)


def _with_scales_in_a_tensor(listed: Callable[..., Any]) -> Callable[..., Any]:
    def build(x: list[Traced], a: list[Traced], b: list[Traced], scales: Traced) -> Any:
        require(scales.shape == (len(x),))
        return listed(x, a, b, [scales.value.detach().select(0, at) for at in range(len(x))])

    return build


def _norm(x: Value, order: float = 2, dtype: torch.dtype | None = None) -> Value:
    return reductions.vector_norm(x, order, dtype=dtype)


_UNARY = """
    abs acos asin atan ceil cos cosh erf exp expm1 floor frac log log10 log1p log2 neg reciprocal
    round rsqrt sigmoid sign sin sinh sqrt tan tanh trunc zero
"""
for _name in _UNARY.split():
    _add(_name, "default", pointwise.rows[f"{_name}.default"].build)

for _name in ("erfc", "lgamma"):
    _add(_name, "default", special.rows[f"{_name}.default"].build)

_BINARY: dict[str, Callable[..., Value]] = {
    "add": pointwise.add,
    "sub": pointwise.sub,
    "mul": pointwise.mul,
    "div": pointwise.div,
    "pow": pointwise.power,
    "lerp": pointwise.lerp,
    "clamp_min": pointwise.clamp,
    "clamp_max": pointwise.clamp_max,
}
for _name, _single in _BINARY.items():
    _add(_name, "Scalar List ScalarList", _single)
for _name in ("add", "mul", "div"):
    _add(_name, "Tensor", _with_one_tensor(_BINARY[_name]))
for _name in ("maximum", "minimum"):
    _add(_name, "Scalar List ScalarList", pointwise.rows[f"{_name}.default"].build)
for _name in ("addcmul", "addcdiv"):
    _add(_name, "Scalar ScalarList", _scaled(getattr(pointwise, _name)))
    for _form in (f"_foreach_{_name}", f"_foreach_{_name}_"):
        _row = rows[f"{_form}.ScalarList"]
        rows[f"{_form}.Tensor"] = replace(_row, build=_with_scales_in_a_tensor(_row.build))

_add("copy", "default", copies.copy)
_add("pow", "ScalarAndTensor", pointwise.power, has_in_place=False)
_add("max", "default", reductions.rows["max.default"].build, has_in_place=False)
_add("norm", "Scalar", _norm, has_in_place=False, takes_reals=False)

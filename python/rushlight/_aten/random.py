"""Random draws. They follow PyTorch's distributions and its seed, but not its exact numbers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from rushlight._aten.factories import add_factories
from rushlight._aten.gradients import overwriting
from rushlight._aten.open_numbers import operand_of
from rushlight._aten.table import Rows, like_first, require
from rushlight._capture.tape import Tape
from rushlight._capture.traced import Traced
from rushlight._ir.dtypes import widened
from rushlight._ir.sizes import Int
from rushlight._ir.values import Value

rows = Rows()


def no_generator(generator: object) -> None:
    require(generator is None, "it is given a generator")


def _uniform(tape: Tape, shape: Sequence[Int], dtype: torch.dtype | None) -> Value:
    dtype = dtype or torch.get_default_dtype()
    draws = tape.random("uniform", shape, widened(dtype))
    if draws.dtype == dtype:
        return draws
    steps = 2 / torch.finfo(dtype).eps  # rounding to a 16-bit float must not reach 1
    return ((draws * steps).map("floor") / steps).cast(dtype)


def draw_normal(tape: Tape, shape: Sequence[Int], dtype: torch.dtype | None) -> Value:
    dtype = dtype or torch.get_default_dtype()
    return tape.random("normal", shape, widened(dtype)).cast(dtype)


def _whole_range(dtype: torch.dtype) -> tuple[int, int]:
    """The dtype holds every integer between these."""
    if dtype.is_floating_point:
        most = int(2 / torch.finfo(dtype).eps)
        return -most, most
    return (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def draw_integers(
    tape: Tape, shape: Sequence[Int], dtype: torch.dtype | None, *bounds: Int
) -> Value:
    low, high = (0, *bounds)[-2:]
    dtype = dtype or torch.int64
    least, most = _whole_range(dtype)
    require(least <= low < high and high - 1 <= most and high - low <= 1 << 31)
    draws = tape.random("uniform", shape, torch.float64) * (high - low)
    return (draws.cast(torch.int64) + low).cast(dtype)


add_factories(rows, _uniform, "rand", "rand_like")
add_factories(rows, draw_normal, "randn", "randn_like")
add_factories(rows, draw_integers, "", "randint_like randint_like.low_dtype")


@rows("randint randint.low", takes_tape=True)
def randint(tape: Tape, *bounds_and_shape: Any, **options: Any) -> Any:
    *bounds, shape = bounds_and_shape
    model = Traced.new(tape, tape.full(shape, 0, torch.int64))
    return rows["randint_like.default"].build(model, *bounds, **options)


@rows("uniform", takes_tape=True, order=like_first, varying=("from", "to"))
def uniform(
    tape: Tape, x: Value, low: float = 0, high: float = 1, *, generator: object = None
) -> Value:
    no_generator(generator)
    require(low <= 0 <= high or low <= high)  # the first test leaves both open
    least, most = operand_of(low, x.dtype), operand_of(high, x.dtype)
    return overwriting(x, _uniform(tape, x.shape, x.dtype) * (most - least) + least)


@rows("normal_functional normal", takes_tape=True, order=like_first, varying=("mean", "std"))
def normal(
    tape: Tape, x: Value, mean: float = 0, std: float = 1, *, generator: object = None
) -> Value:
    no_generator(generator)
    require(std >= 0)
    spread, centre = operand_of(std, x.dtype), operand_of(mean, x.dtype)
    return overwriting(x, draw_normal(tape, x.shape, x.dtype) * spread + centre)


def draw_kept(tape: Tape, shape: Sequence[Int], chance: float) -> Value:
    require(0 <= chance <= 1)
    return tape.random("uniform", shape, torch.float32) < operand_of(chance, torch.float32)


@rows("bernoulli.p bernoulli.float", takes_tape=True, order=like_first, varying=("p",))
def bernoulli(tape: Tape, x: Value, chance: float = 0.5, *, generator: object = None) -> Value:
    no_generator(generator)
    return overwriting(x, draw_kept(tape, x.shape, chance).cast(x.dtype))


def kept_scale(chance: float) -> float:
    """What dropout multiplies by where it does not drop."""
    return 1 / (1 - chance) if chance < 1 else 0


def drop(tape: Tape, x: Value, chance: float, shape: Sequence[Int] | None = None) -> Value:
    """Dropout, with one draw for each element of `shape`."""
    require(x.dtype.is_floating_point)
    kept = draw_kept(tape, x.shape if shape is None else shape, 1 - chance)
    return x * (kept.cast(x.dtype) * kept_scale(chance))


def _dropout(*, whole_channels: bool) -> Callable[..., Traced | Value]:
    def build(x: Traced, chance: float, train: bool) -> Traced | Value:
        require(0 <= chance <= 1)
        if not train or chance == 0:
            return x
        require(x.rank >= 2 or not whole_channels)
        shape = (*x.shape[:2], *[1] * (x.rank - 2)) if whole_channels else None
        return drop(x.tape, x.value, chance, shape)

    return build


rows.add("dropout", _dropout(whole_channels=False), takes_tensors=True, order=like_first)
rows.add("feature_dropout", _dropout(whole_channels=True), takes_tensors=True, order=like_first)


@rows("native_dropout", takes_tape=True, order=like_first)
def dropout_and_mask(
    tape: Tape, x: Value, chance: float, train: bool | None
) -> tuple[Value, Value]:
    require(x.dtype.is_floating_point)
    if train is False:
        return x, tape.full(x.shape, True, torch.bool)
    kept = draw_kept(tape, x.shape, 1 - chance)
    return (x.widen() * kept.cast(widened(x.dtype)) * kept_scale(chance)).cast(x.dtype), kept

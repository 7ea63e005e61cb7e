"""Convolutions of signals, images and volumes."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from rushlight._aten.table import Rows, like_image, pair, per_channel, require, same_dtype
from rushlight._ir.sizes import product
from rushlight._ir.values import Value

rows = Rows()


@rows("convolution _convolution _convolution.deprecated", order=like_image)
def convolution(
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    *_switches_of_other_back_ends: bool,
) -> Value:
    require(x.rank in (3, 4, 5))
    require(x.dtype.is_floating_point, "only convolutions of floats are native")
    require(weight.rank == x.rank and product(weight.shape) != 0 and product(x.shape[1:]) != 0)
    same_dtype(x, weight, bias)
    if x.rank == 5:
        geometry = (pair(numbers, 3) for numbers in (stride, padding, dilation, output_padding))
        result = _of_volume(x.widen(), weight.widen(), transposed, groups, *geometry)
        return _with_bias(result, bias).cast(x.dtype)
    is_signal = x.rank == 3

    def both(numbers: Sequence[int], for_height: int) -> list[int]:
        return (
            [for_height, *map(int, pair(numbers, 1))]
            if is_signal
            else list(map(int, pair(numbers)))
        )

    steps, gaps, before, extra = (
        both(stride, 1),
        both(dilation, 1),
        both(padding, 0),
        both(output_padding, 0),
    )
    require(min(before + extra) >= 0)
    after = before
    if transposed:
        require(all(e < max(step, gap) for e, step, gap in zip(extra, steps, gaps, strict=True)))
        after = [amount - e for amount, e in zip(before, extra, strict=True)]
    image, filters = (
        value.unsqueeze(2) if is_signal else value for value in (x.widen(), weight.widen())
    )
    result = image.emit(
        "conv_transpose" if transposed else "conv",
        filters,
        at=(groups, *steps, *gaps, *before, *after),
    )
    require(product(result.shape[2:]) != 0)
    result = _with_bias(result, bias)
    return (result.squeeze(2) if is_signal else result).cast(x.dtype)


def _with_bias(result: Value, bias: Value | None) -> Value:
    if bias is None:
        return result
    require(bias.shape == (result.shape[1],))
    return result + per_channel(bias.widen(), result.rank)


def _of_volume(
    x: Value, weight: Value, transposed: bool, groups: int, *geometry: Sequence[int]
) -> Value:
    """A sum over the window's depth, of convolutions that have the planes for their batch."""
    step, before, gap, extra = (int(numbers[0]) for numbers in geometry)
    stride, padding, dilation, output_padding = (numbers[1:] for numbers in geometry)
    require(min(step, gap) > 0 and min(before, extra) >= 0)
    taps, volume = range(weight.shape[2]), x.transpose(1, 2)
    reach = gap * (len(taps) - 1) + 1

    def convolve(planes: Value, tap: int) -> Value:
        images = planes.reshape((planes.shape[0] * planes.shape[1], *planes.shape[2:]))
        rest = (stride, padding, dilation, transposed, output_padding, groups)
        result = convolution(images, weight.select(2, tap), None, *rest)
        return result.reshape((*planes.shape[:2], *result.shape[1:]))

    if transposed:
        full = (x.shape[2] - 1) * step + reach + extra
        require(extra < max(step, gap) and full > 2 * before)

        def share(tap: int) -> Value:
            planes = convolve(volume, tap)
            zeros = x.like(0).expand((planes.shape[0], full, *planes.shape[2:]))
            placed = zeros.emit("update", planes, at=(1, tap * gap, step))
            return placed.slice(1, before, full - 2 * before)

    else:
        require(x.shape[2] + 2 * before >= reach)
        depth = (x.shape[2] + 2 * before - reach) // step + 1
        padded = volume.emit("pad", x.like(0), at=(0, 0, before, before, *[0] * 6))

        def share(tap: int) -> Value:
            return convolve(padded.slice(1, tap * gap, depth, step), tap)

    return functools.reduce(Value.__add__, map(share, taps)).transpose(1, 2)

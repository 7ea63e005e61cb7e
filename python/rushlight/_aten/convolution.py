"""Convolutions of one and two dimensions."""

from __future__ import annotations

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
    require(x.rank in (3, 4), "only convolutions of one or two dimensions are native")
    require(x.dtype.is_floating_point, "only convolutions of floats are native")
    require(weight.rank == x.rank and product(weight.shape) != 0 and product(x.shape[1:]) != 0)
    same_dtype(x, weight, bias)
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
    if bias is not None:
        require(bias.shape == (result.shape[1],))
        result = result + per_channel(bias.widen(), 4)
    return (result.squeeze(2) if is_signal else result).cast(x.dtype)

"""Pooling and resizing, of signals and images."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from rushlight._aten.reductions import average
from rushlight._aten.table import Rows, like_image, pair, require
from rushlight._capture.tape import Tape
from rushlight._capture.traced import Traced
from rushlight._ir.sizes import Int, Size, ceil_div, known_equal, product, smaller
from rushlight._ir.values import Value

rows = Rows()
image_row = functools.partial(rows, order=like_image)

# The values of resize_mode in C.
_NEAREST, _NEAREST_EXACT, _LINEAR, _CUBIC = range(4)


def _on_image(x: Value, compute: Callable[[Value], Value]) -> Value:
    """Apply an operator of [N, C, H, W] to an image that may lack the batch axis."""
    require(x.rank in (3, 4) and product(x.shape[-3:]) != 0)
    return compute(x) if x.rank == 4 else compute(x.unsqueeze(0)).squeeze(0)


def _windows(
    x: Value,
    window: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    *,
    ceil_mode: bool,
) -> list[Int]:
    """The output, window, stride and padding pairs."""
    window, stride, padding = pair(window), pair(stride or window), pair(padding)
    output = []
    for size, width, step, pad, gap in zip(
        x.shape[-2:], window, stride, padding, pair(dilation), strict=True
    ):
        require(min(width, step, gap) > 0 and 0 <= pad <= width // 2)
        count = (
            size + 2 * pad - gap * (width - 1) - 1 + (step - 1 if ceil_mode else 0)
        ) // step + 1
        if ceil_mode:  # no window starts in the padding
            count = smaller(count, ceil_div(size + pad, step))
        require(count > 0)
        output.append(count)
    return [*output, *window, *stride, *padding]


def _max_pool(operator: str) -> Callable[..., Value]:
    def build(
        x: Value,
        window: Sequence[int],
        stride: Sequence[int] = (),
        padding: Sequence[int] = (0,),
        dilation: Sequence[int] = (1,),
        ceil_mode: bool = False,
    ) -> Value:
        windows = _windows(x, window, stride, padding, dilation, ceil_mode=ceil_mode)
        return _on_image(x, lambda image: image.emit(operator, at=(*windows, *pair(dilation))))

    return build


rows.add("max_pool2d", _max_pool("max_pool"), order=like_image)


@image_row("max_pool2d_with_indices")
def max_pool_with_indices(x: Value, *settings: object) -> tuple[Value, Value]:
    return _max_pool("max_pool")(x, *settings), _max_pool("argmax_pool")(x, *settings)


@rows("max_pool1d")
def max_pool1d(
    x: Value,
    window: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> Value:
    require(x.dtype.is_floating_point)
    settings = (1, *pair(window, 1)), (1, *(stride or window)), (0, *padding), (1, *dilation)
    return _max_pool("max_pool")(x.unsqueeze(-2), *settings, ceil_mode).squeeze(-2)


@image_row("avg_pool2d")
def avg_pool(
    x: Value,
    window: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_padding: bool = True,
    divisor: int | None = None,
) -> Value:
    require(divisor != 0)
    windows = _windows(x, window, stride, padding, (1,), ceil_mode=ceil_mode)
    return _on_image(
        x, lambda image: image.emit("avg_pool", at=(*windows, count_padding, divisor or 0))
    )


@image_row("adaptive_avg_pool2d _adaptive_avg_pool2d")
def adaptive_avg_pool(x: Value, output: Sequence[Int]) -> Value:
    require(len(output) == 2 and x.dtype.is_floating_point)
    if all(known_equal(size, 1) for size in output):
        return _on_image(x, lambda image: average(image.widen(), (2, 3)).cast(x.dtype))
    return _on_image(x, lambda image: image.emit("adaptive_pool", at=output))


def _resize(
    image: Traced,
    output: Sequence[Int],
    mode: int,
    align_corners: bool,
    scales: Sequence[float | None],
) -> Value:
    x = image.value
    require(x.dtype.is_floating_point, "only floats are resized natively")
    require(
        x.rank == len(output) + 2 and product(x.shape[1:]) != 0 and all(size > 0 for size in output)
    )
    reals = [scale if scale is not None and scale > 0 else 0.0 for scale in scales]
    if mode == _NEAREST and image.looks_channels_last() and x.shape[1] > 3:
        # Eager's kernel for this layout ignores the scale of a side that stays or doubles.
        sides = zip(x.shape[2:], output, reals, strict=True)
        reals = [0.0 if scale and new in (old, 2 * old) else scale for old, new, scale in sides]
    if x.rank == 3:
        row = x.unsqueeze(2).emit(
            "resize", at=(1, *output, mode, align_corners), reals=(0.0, *reals)
        )
        return row.squeeze(2)
    if x.rank == 5:  # each plane, and then the depth
        images, channels, depth = x.shape[:3]
        planes = x.widen().reshape((images, channels * depth, *x.shape[3:]))
        planes = planes.emit("resize", at=(*output[1:], mode, align_corners), reals=reals[1:])
        area = product(output[1:])
        columns = planes.reshape((images, channels, depth, area))
        columns = columns.emit("resize", at=(output[0], area, mode, align_corners), reals=reals[:1])
        return columns.reshape((images, channels, *output)).cast(x.dtype)
    return x.emit("resize", at=(*output, mode, align_corners), reals=reals)


def _add_resize(name: str, mode: int, rank: int) -> None:
    takes_alignment = mode in (_LINEAR, _CUBIC)

    def to_size(x: Traced, output: Sequence[Int], *rest: float | None) -> Value:
        align_corners, *scales = rest if takes_alignment else (False, *rest)
        require(len(output) == rank)
        return _resize(x, output, mode, bool(align_corners), [*scales, *[None] * rank][:rank])

    def to_size_or_scale(x: Traced, output: Sequence[Int] | None, *rest: Any) -> Value:
        align_corners, scales = rest[0] if takes_alignment else False, rest[-1]
        require((output is None) != (scales is None))
        if output is None:
            output = [_scaled(x.tape, *side) for side in zip(x.shape[2:], scales, strict=True)]
        require(len(output) == rank)
        return _resize(x, output, mode, bool(align_corners), scales or [None] * rank)

    rows.add(name, to_size, takes_tensors=True, order=like_image)
    rows.add(f"{name}.vec", to_size_or_scale, takes_tensors=True, order=like_image)


def _scaled(tape: Tape, size: Int, scale: float) -> Int:
    numerator, denominator = scale.as_integer_ratio()
    if isinstance(size, Size) and denominator <= 64:  # the product is exact in floating point too
        return size * numerator // denominator
    if isinstance(size, Size) and tape.is_closed:
        return tape.bind((tape.scalar(size, torch.float64) * scale).cast(torch.int64))
    return int(int(size) * scale)


for _rank in (1, 2, 3):
    _add_resize(f"upsample_nearest{_rank}d", _NEAREST, _rank)
    _add_resize(f"_upsample_nearest_exact{_rank}d", _NEAREST_EXACT, _rank)
_add_resize("upsample_linear1d", _LINEAR, 1)
_add_resize("upsample_bilinear2d", _LINEAR, 2)
_add_resize("upsample_bicubic2d", _CUBIC, 2)
_add_resize("upsample_trilinear3d", _LINEAR, 3)

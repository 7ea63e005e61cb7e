"""Reading images between their pixels: at the points of a grid, or through smoothing filters."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from rushlight._aten.gradients import gradient_of, overwriting, pullback
from rushlight._aten.special import sinc
from rushlight._aten.table import Rows, counting_dtype, like_image, require, same_dtype
from rushlight._ir.sizes import Int, product
from rushlight._ir.values import Value

rows = Rows()

# PyTorch's codes for grid_sample.
_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


def _cubic_near(distance: Value, sharpness: float) -> Value:
    return ((sharpness + 2) * distance - (sharpness + 3)) * distance * distance + 1


def _cubic_far(distance: Value, sharpness: float) -> Value:
    return (((distance - 5) * distance + 8) * distance - 4) * sharpness


def _reflected(place: Value, size: Int, *, align_corners: bool) -> Value:
    edge, span = (0.0, size - 1) if align_corners else (0.5, size)
    if span == 0:
        return overwriting(place, place.like(0).expand(place.shape))
    distance = (place < -edge).where(-(place + edge), place + edge)
    rest = distance - (distance / (2 * span)).map("floor") * (2 * span)
    return (rest <= span).where(rest, 2 * span - rest) - edge


def _brought_inside(place: Value, size: Int, padding: int, *, align_corners: bool) -> Value:
    """No gradient passes on the border itself."""
    if padding == _REFLECTION:
        place = _reflected(place, size, align_corners=align_corners)
    if padding == _ZEROS:
        return place
    return (place > 0).where((place < size - 1).where(place, size - 1), 0)


def _taps(
    coordinate: Value, size: Int, mode: int, padding: int, *, align_corners: bool
) -> list[tuple[Value, Value]]:
    """The positions that one axis reads, as floats, each with its weight."""
    inside = functools.partial(
        _brought_inside, size=size, padding=padding, align_corners=align_corners
    )
    half = coordinate.like(size - 1 if align_corners else size) / 2
    place = (coordinate + 1) * half - (0 if align_corners else 0.5)
    place = place if mode == _CUBIC else inside(place)
    if mode == _NEAREST:
        return [(place.map("round"), overwriting(place, place.like(1).expand(place.shape)))]
    first = place.detach().map("floor")
    past = place - first
    if mode == _LINEAR:
        return [(first, 1 - past), (first + 1, past)]
    near, far = (functools.partial(side, sharpness=-0.75) for side in (_cubic_near, _cubic_far))
    weights = far(1 + past), near(past), near(1 - past), far(2 - past)
    return [(inside(first + shift), weight) for shift, weight in enumerate(weights, -1)]


def grid_sample(x: Value, grid: Value, mode: int, padding: int, align_corners: bool) -> Value:
    """Each tap takes whole pixels from a table, whose last row of zeros stands for all outside."""
    same_dtype(x, grid)
    images, channels, *sides = x.shape
    require(x.dtype.is_floating_point and product(sides) != 0 and padding in range(3))
    require(grid.rank == x.rank and (grid.shape[0], grid.shape[-1]) == (images, len(sides)))
    require(mode in (_LINEAR, _NEAREST) or (mode == _CUBIC and len(sides) == 2))
    pixels, counter = images * product(sides), counting_dtype(images * product(sides))
    table = x.widen().permute([0, *range(2, x.rank), 1]).reshape((pixels, channels))
    table = table.emit("pad", table.like(0), at=(0, 1, 0, 0))
    points = grid.widen().reshape((images, product(grid.shape[1:-1]), len(sides)))
    taps = [
        _taps(
            points.select(2, len(sides) - 1 - at), size, mode, padding, align_corners=align_corners
        )
        for at, size in enumerate(sides)
    ]

    def share(corner: Sequence[tuple[Value, Value]]) -> Value:
        row = x.graph.positions((images, 1), 0).cast(counter)
        is_inside = x.graph.scalar(True, torch.bool)
        for (place, _), size in zip(corner, sides, strict=True):
            row, is_inside = (
                row * size + place.cast(counter),
                is_inside & (place >= 0) & (place < size),
            )
        weight = functools.reduce(Value.__mul__, (weight for _, weight in corner))
        return table.take(is_inside.where(row, pixels).cast(torch.int64)) * weight.unsqueeze(-1)

    total = functools.reduce(Value.__add__, map(share, itertools.product(*taps)))
    return total.transpose().reshape((images, channels, *grid.shape[1:-1])).cast(x.dtype)


def _add_grid_sample(rank: int) -> None:
    @rows(f"grid_sampler_{rank}d")
    def forward(x: Value, grid: Value, *settings: Any) -> Value:
        require(x.rank == rank + 2)
        return grid_sample(x, grid, *settings)

    @rows(f"grid_sampler_{rank}d_backward")
    def backward(dy: Value, x: Value, grid: Value, *settings: Any) -> tuple[Value | None, Value]:
        *geometry, wanted = settings
        dx, dgrid = pullback(lambda a, b: [forward(a, b, *geometry)], [x, grid], [dy])
        return dx if wanted[0] else None, dgrid


_add_grid_sample(2)
_add_grid_sample(3)


def _filtered_rows(
    x: Value, count: int, step: float, radius: int, kernel: Callable[[Value], Value]
) -> Value:
    """Resample the rows of [N, C, H, W], `step` apart, with a kernel that is widened to match."""
    graph, size, stretch = x.graph, x.shape[2], max(step, 1)
    reach = radius * stretch
    centre = (graph.positions((count, 1), 0).cast(x.dtype) + 0.5) * step
    first = (centre - reach + 0.5).map("floor").map("max", 0)
    last = (centre + reach + 0.5).map("floor").map("min", size) - 1
    places = first + graph.iota(min(math.ceil(2 * reach) + 1, int(size))).cast(x.dtype)
    is_read = places <= last
    weights = is_read.where(kernel(((places - centre + 0.5) / stretch).map("abs")), 0)
    total = weights.reduce("sum", [1])
    weights = weights / total.equals(0).where(1, total)
    read = x.take(places.map("min", size - 1).cast(torch.int64), 2)
    terms = is_read.unsqueeze(-1).where(read * weights.unsqueeze(-1), 0)
    return terms.reduce("sum", [3]).squeeze(3)


def _add_antialiased(name: str, radius: int, kernel: Callable[[Value], Value]) -> None:
    @rows(f"_upsample_{name}2d_aa", order=like_image)
    def forward(
        x: Value, output: Sequence[Int], align_corners: bool, *scales: float | None
    ) -> Value:
        require(x.dtype in (torch.float32, torch.float64), "only floats are resized natively")
        require(x.rank == 4 and product(x.shape[1:]) != 0)
        for count, scale in zip(map(int, output), (*scales, None, None), strict=False):
            require(count > 0)
            size = int(x.shape[2])
            step = 1 / scale if scale and scale > 0 else size / count
            if align_corners:
                step = (size - 1) / (count - 1) if count > 1 else 0
            x = (x if count == size else _filtered_rows(x, count, step, radius, kernel)).transpose()
        return x

    @rows(f"_upsample_{name}2d_aa_backward", order=like_image)
    def backward(dy: Value, output: Sequence[Int], shape: Sequence[Int], *settings: Any) -> Value:
        return gradient_of(lambda x: forward(x, output, *settings), dy.like(0).expand(shape), dy)


def _cubic(distance: Value) -> Value:
    far = (distance < 2).where(_cubic_far(distance, -0.5), 0)
    return (distance < 1).where(_cubic_near(distance, -0.5), far)


_add_antialiased("bilinear", 1, lambda distance: (1 - distance).map("max", 0))
_add_antialiased("bicubic", 2, _cubic)
_add_antialiased("lanczos", 3, lambda far: (far < 3).where(sinc(far) * sinc(far / 3), 0))

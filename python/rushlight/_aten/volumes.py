"""Pooling of volumes, as that of planes and then of depth, and pooling over uneven windows."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from rushlight._aten.gradients import backward_of, gradient_of
from rushlight._aten.pooling import adaptive_avg_pool, avg_pool, max_pool_with_indices
from rushlight._aten.table import Rows, like_image, pair, require, same_dtype
from rushlight._ir.sizes import Int, ceil_div, product
from rushlight._ir.values import Value

rows = Rows()
image_row = functools.partial(rows, order=like_image)


def _planes(x: Value) -> Value:
    """[..., C, D, H, W] as an image with a channel for each plane."""
    require(x.rank in (4, 5) and product(x.shape[-4:]) != 0)
    return x.reshape((*x.shape[:-4], x.shape[-4] * x.shape[-3], *x.shape[-2:]))


def _columns(planes: Value, x: Value) -> Value:
    """The pooled planes of x as an image, in which each is a row."""
    return planes.reshape((*x.shape[:-2], product(planes.shape[-2:])))


def _volume(columns: Value, planes: Value) -> Value:
    return columns.reshape((*columns.shape[:-1], *planes.shape[-2:]))


def _apart(*settings: tuple[Sequence[int], int]) -> tuple[list[Any], list[Any]]:
    """Settings for three axes, each with its neutral number, as those of planes and of depth."""
    triples = [(pair(numbers, 3), neutral) for numbers, neutral in settings]
    return [numbers[1:] for numbers, _ in triples], [(n[0], neutral) for n, neutral in triples]


@image_row("avg_pool3d")
def avg_pool3d(
    x: Value,
    window: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_padding: bool = True,
    divisor: int | None = None,
) -> Value:
    require(x.dtype in (torch.float32, torch.float64))
    require(all(size >= width for size, width in zip(x.shape[-3:], pair(window, 3), strict=True)))
    across, down = _apart((window, 1), (stride or window, 1), (padding, 0))
    planes = avg_pool(
        _planes(x), across[0], across[1], across[2], ceil_mode, count_padding, divisor
    )
    rest = (ceil_mode, count_padding, divisor and 1)
    return _volume(avg_pool(_columns(planes, x), down[0], down[1], down[2], *rest), planes)


@image_row("_adaptive_avg_pool3d")
def adaptive_avg_pool3d(x: Value, output: Sequence[Int]) -> Value:
    planes = adaptive_avg_pool(_planes(x.widen()), output[1:])
    columns = _columns(planes, x)
    return _volume(adaptive_avg_pool(columns, (output[0], columns.shape[-1])), planes).cast(x.dtype)


@image_row("max_pool3d_with_indices")
def max_pool3d(
    x: Value,
    window: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> tuple[Value, Value]:
    across, down = _apart((window, 1), (stride or window, 1), (padding, 0), (dilation, 1))
    planes, in_plane = max_pool_with_indices(_planes(x), *across, ceil_mode)
    columns, in_columns = max_pool_with_indices(_columns(planes, x), *down, ceil_mode)
    depth = in_columns / columns.shape[-1]
    in_plane = _columns(in_plane, x).emit("gather", depth, at=(depth.rank - 2,))
    return _volume(columns, planes), _volume(depth * product(x.shape[-2:]) + in_plane, planes)


def _max_over(x: Value, windows: Sequence[Value]) -> tuple[Value, Value]:
    """Each last axis has positions [..., outputs, width], which are laid out to pool evenly."""
    first = x.rank - len(windows)
    lines = [each.reshape((*each.shape[:-2], product(each.shape[-2:]))) for each in windows]
    spread = x
    for axis, line in enumerate(lines, first):
        if line.rank == 1:
            spread = spread.take(line, axis)
        else:
            ones = ([1] * (axis - first), [1] * (x.rank - 1 - axis))
            index = line.reshape((*line.shape[:-1], *ones[0], line.shape[-1], *ones[1]))
            shape = (*spread.shape[:axis], line.shape[-1], *spread.shape[axis + 1 :])
            spread = spread.emit("gather", index.expand(shape), at=(axis,))
    pool: Any = max_pool_with_indices if len(windows) == 2 else max_pool3d
    maxima, found = pool(spread, [int(each.shape[-1]) for each in windows])

    found, index = _pixels(found, len(windows)), found.like(0)
    for axis, line in enumerate(lines, first):
        place = (found / product(spread.shape[axis + 1 :])).map("rem", spread.shape[axis])
        own = line.take(place) if line.rank == 1 else line.emit("gather", place, at=(first,))
        index = index * x.shape[axis] + own
    return maxima, index.reshape(maxima.shape)


def _pixels(x: Value, count: int) -> Value:
    """The last axes as one."""
    return x.reshape((*x.shape[:-count], product(x.shape[-count:])))


def _adaptive_windows(x: Value, size: Int, count: Int) -> Value:
    """A window that is shorter than the longest repeats its last position."""
    width = ceil_div(size, count) + int(count % size != 0 if count > size else size % count != 0)
    turn = x.graph.positions((count, 1), 0)
    first, last = turn * size / count, ((turn + 1) * size - 1) / count
    return (first + x.graph.iota(width)).map("min", last)


def _add_max_pools(rank: int, evenly: Any) -> None:
    @image_row(f"adaptive_max_pool{rank}d")
    def adaptive(x: Value, output: Sequence[Int]) -> Any:
        require(x.dtype.is_floating_point and x.rank - rank in (1, 2))
        sides = list(zip(x.shape[-rank:], output, strict=True))
        require(all(size > 0 and count > 0 for size, count in sides))
        if all(size % count == 0 for size, count in sides):
            return evenly(x, [size // count for size, count in sides])
        return _max_over(x, [_adaptive_windows(x, *side) for side in sides])

    @rows(f"fractional_max_pool{rank}d")
    def fractional(x: Value, window: Sequence[int], output: Sequence[int], draws: Value) -> Any:
        same_dtype(x, draws)
        require(x.dtype in (torch.float32, torch.float64) and x.rank - rank in (1, 2))
        draws = draws.reshape((*x.shape[:-rank], rank)).detach()
        windows = []
        for side, (size, width, count) in enumerate(
            zip(x.shape[-rank:], window, output, strict=True)
        ):
            require(width > 0 and count > 0 and count + width - (rank == 2) <= size)
            draw = draws.slice(-1, 1 - side if rank == 2 else side, 1)
            step, turn = x.like(size - width) / max(count - 1, 1), x.graph.iota(count)
            start = ((turn.cast(x.dtype) + draw) * step).cast(torch.int64)
            start = (turn < count - 1).where(start - (draw * step).cast(torch.int64), size - width)
            windows.append(start.unsqueeze(-1) + x.graph.iota(width))
        return _max_over(x, windows)

    def backward(dy: Value, x: Value, *settings_and_index: Any) -> Value:
        index = _pixels(settings_and_index[-1], rank)

        def forward(image: Value) -> Value:
            return _pixels(image, rank).emit("gather", index, at=(index.rank - 1,))

        return gradient_of(forward, x, _pixels(dy, rank))

    rows.add(f"adaptive_max_pool{rank}d_backward", backward, order=like_image)
    rows.add(f"fractional_max_pool{rank}d_backward", backward)


_add_max_pools(2, max_pool_with_indices)
_add_max_pools(3, max_pool3d)
rows["max_pool3d_with_indices_backward.default"] = rows["adaptive_max_pool3d_backward.default"]
rows.add("avg_pool3d_backward", backward_of(avg_pool3d), order=like_image)


@image_row("_adaptive_avg_pool3d_backward")
def adaptive_avg_pool3d_backward(dy: Value, x: Value) -> Value:
    return gradient_of(lambda volume: adaptive_avg_pool3d(volume, dy.shape[-3:]), x, dy)

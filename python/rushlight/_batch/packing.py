"""The index arithmetic of the packed form, in time and memory that follow the count of rows.

Ragged axes are moved to the front and flattened into rows, with the examples end to end.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from rushlight._capture.patches import active_recorder
from rushlight._capture.symbolic import to_torch

Dims: TypeAlias = tuple[bool, ...]


def ragged_axes(dims: Dims) -> list[int]:
    return [axis for axis, is_ragged in enumerate(dims) if is_ragged]


def static_axes(dims: Dims) -> list[int]:
    return [axis for axis, is_ragged in enumerate(dims) if not is_ragged]


def packed_order(dims: Dims) -> list[int]:
    return ragged_axes(dims) + static_axes(dims)


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def as_size(count: Tensor) -> int:
    """`item`, for a scalar that is not negative. In a trace it is one new symbol."""
    recorder = active_recorder()
    if recorder is None or not recorder.tape.is_closed:
        return int(count)
    size: int = recorder.aside(lambda: to_torch(recorder.tape.bind(recorder.trace(count).value)))
    return size


def offsets_of(lengths: Tensor) -> Tensor:
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])


def lengths_of(offsets: Tensor) -> Tensor:
    return offsets[1:] - offsets[:-1]


def row_offsets(offsets: Sequence[Tensor]) -> Tensor:
    """Where each example's rows start, given the offsets of one or more axes."""
    if len(offsets) == 1:
        return offsets[0]
    return offsets_of(functools.reduce(operator.mul, map(lengths_of, offsets)))


def locate(offsets: Sequence[Tensor], rows: int) -> list[Tensor]:
    """For each row, its example and then its position along each ragged axis."""
    starts = row_offsets(offsets)
    ends = starts[1:]
    examples = starts.new_zeros(rows + 1).index_add(0, ends, torch.ones_like(ends)).cumsum(0)[:rows]
    rest = torch.arange(rows, device=starts.device) - starts[examples]
    positions = []
    for each in reversed(offsets[1:]):
        sizes = lengths_of(each)[examples]
        positions.append(rest % sizes)
        rest = rest // sizes
    return [examples, rest, *reversed(positions)]


def spans(starts: Tensor, counts: Tensor) -> Tensor:
    """The ranges that have these starts and counts, end to end."""
    offsets = offsets_of(counts)
    examples, positions = locate([offsets], as_size(offsets[-1]))
    return starts[examples] + positions


def largest(offsets: Tensor) -> int:
    """It is 0 if there is no example."""
    return as_size(torch.cat([offsets[:1], lengths_of(offsets)]).amax())


def pack(examples: Sequence[Tensor], dims: Dims) -> Tensor:
    ragged = ragged_axes(dims)
    if not ragged:
        return torch.stack(list(examples))
    if len(ragged) == 1:
        return torch.cat(list(examples), ragged[0]).movedim(ragged[0], 0).contiguous()
    order = packed_order(dims)
    return torch.cat([each.permute(order).flatten(0, len(ragged) - 1) for each in examples])


def unpack(rows: Tensor, sizes: Sequence[int], dims: Dims) -> Tensor:
    """One example, as a view of its rows."""
    return rows.view(*sizes, *rows.shape[1:]).permute(inverse(packed_order(dims)))


def pad(values: Tensor, offsets: Sequence[Tensor], dims: Dims) -> Tensor:
    padded = values.new_zeros(offsets[0].shape[0] - 1, *map(largest, offsets), *values.shape[1:])
    padded = padded.index_put_(tuple(locate(offsets, values.shape[0])), values)
    return padded.permute(0, *(1 + axis for axis in inverse(packed_order(dims)))).contiguous()


def unpad(data: Tensor, offsets: Sequence[Tensor], dims: Dims) -> Tensor:
    places = locate(offsets, as_size(row_offsets(offsets)[-1]))
    return data.permute(0, *(1 + axis for axis in packed_order(dims)))[tuple(places)]


def prefixes(lengths: Tensor, size: int, axis: int, rank: int) -> Tensor:
    """The mask of one axis of the examples, of size 1 along their others."""
    is_real = torch.arange(size, device=lengths.device) < lengths[:, None]
    return is_real[(slice(None), *(None,) * axis, slice(None), *(None,) * (rank - axis - 1))]


def repack(values: Tensor, sizes: Sequence[Tensor], old: Dims, new: Dims) -> Tensor:
    """The values under other dims, given each axis's sizes. Those of a static one are all equal."""
    count = sizes[0].shape[0]
    extents = dict(zip(static_axes(old), values.shape[1:], strict=True))
    dropped = [axis for axis in static_axes(new) if old[axis]]
    extents |= {axis: int(sizes[axis][0]) if count else 0 for axis in dropped}
    offsets = [offsets_of(sizes[axis]) for axis in ragged_axes(new)]
    rows = as_size(row_offsets(offsets)[-1]) if offsets else count
    shape = [rows, *(extents[axis] for axis in static_axes(new))]
    if packed_order(old) == packed_order(new):
        return values.reshape(shape)

    # Indices of the shape [rows, *sizes of the axes that become static].
    every = torch.arange(count, device=values.device)
    found = locate(offsets, rows) if offsets else [every]
    examples, *rest = (each.view(-1, *[1] * len(dropped)) for each in found)
    positions = dict(zip(ragged_axes(new), rest, strict=True))
    for place, axis in enumerate(dropped):
        along = torch.arange(extents[axis], device=values.device)
        positions[axis] = along.view(-1, *[1] * (len(dropped) - place - 1))

    source = torch.zeros_like(examples)
    for axis in ragged_axes(old):
        source = source * sizes[axis][examples] + positions[axis]
    starts = row_offsets([offsets_of(sizes[a]) for a in ragged_axes(old)]) if any(old) else every
    added = [axis for axis in static_axes(old) if new[axis]]
    kept = [axis for axis in static_axes(old) if not new[axis]]
    moved = values.permute(0, *(1 + static_axes(old).index(axis) for axis in added + kept))
    taken = moved[(starts[examples] + source, *(positions[axis] for axis in added))]
    return taken.permute(0, *(1 + place for place in inverse(dropped + kept))).contiguous()


def time_major(offsets: Tensor, rows: int, batch_sizes: Tensor, ranks: Tensor | None) -> Tensor:
    """Each row's place in a PackedSequence, in which the examples have these ranks by length."""
    examples, steps = locate([offsets], rows)
    starts = offsets_of(batch_sizes.to(offsets.device))
    return starts[steps] + (examples if ranks is None else ranks[examples])

"""The checks of what a BatchTensor is made from, with errors that name the example and the axis."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from rushlight._batch import packing
from rushlight._batch.packing import Dims
from rushlight._errors import ArgumentError


def first_true(flags: Tensor) -> int:
    return int(flags.nonzero()[0, 0])


def check_plain(value: object, name: str) -> Tensor:
    if not isinstance(value, Tensor):
        raise ArgumentError(f"{name} is a {type(value).__name__}, and no tensor")
    if value.is_nested or value.layout is not torch.strided:
        raise ArgumentError(f"{name} is {'nested' if value.is_nested else 'sparse'}")
    return value


def read_dims(dims: Iterable[bool], rank: int) -> Dims:
    """Ints are refused: (0,) and (1,) would be taken for the numbers of axes."""
    given = dims.tolist() if hasattr(dims, "tolist") else dims
    flags = tuple(given) if isinstance(given, Iterable) else (given,)
    if len(flags) != rank or not all(isinstance(flag, bool) for flag in flags):
        raise ArgumentError(
            f"dims takes True (ragged) or False (static) for each of an example's {rank} axes, "
            f"unlike {dims!r}"
        )
    return flags


def check_alike(examples: Sequence[Tensor]) -> None:
    first = check_plain(examples[0], "example 0")
    for index, example in enumerate(examples):
        check_plain(example, f"example {index}")
        if example.ndim != first.ndim:
            raise ArgumentError(
                f"example {index} has rank {example.ndim}, but example 0 has rank {first.ndim}: "
                f"only one of them has an axis {min(example.ndim, first.ndim)}"
            )
        for name in ("dtype", "device"):
            if getattr(example, name) != getattr(first, name):
                raise ArgumentError(
                    f"example {index} has the {name} {getattr(example, name)}, but example 0 has "
                    f"{getattr(first, name)}"
                )


def check_static(sizes: Tensor, axis: int) -> None:
    differs = sizes != sizes[:1]
    if differs.any():
        index = first_true(differs)
        raise ArgumentError(
            f"example {index} has the size {int(sizes[index])} on axis {axis}, which is static, "
            f"but example 0 has {int(sizes[0])}"
        )


def read_offsets(given: object, values: Tensor) -> list[Tensor]:
    """From one axis's offsets, or a sequence of several axes'."""
    is_several = isinstance(given, tuple | list) and all(
        getattr(each, "ndim", isinstance(each, tuple | list)) for each in given
    )
    found = []
    for each in given if is_several else [given]:  # type: ignore[attr-defined]
        offsets = each if isinstance(each, Tensor) else torch.tensor(each)
        is_integer = not (offsets.is_floating_point() or offsets.dtype is torch.bool)
        if offsets.ndim != 1 or not is_integer or offsets.shape[0] == 0:
            raise ArgumentError(
                "offsets are a vector of integers, one longer than the count of examples, unlike "
                f"{offsets.dtype} of the shape {list(offsets.shape)}"
            )
        found.append(offsets.to(values.device, torch.int64))
    return found


def check_offsets(offsets: Sequence[Tensor], dims: Dims, rows: int) -> None:
    axes = packing.ragged_axes(dims)
    if len(axes) != len(offsets):
        raise ArgumentError(f"dims has {len(axes)} ragged axes, but {len(offsets)} have offsets")
    for axis, each in zip(axes, offsets, strict=True):
        if each.shape[0] != offsets[0].shape[0]:
            raise ArgumentError(
                f"the offsets of axis {axis} are for {each.shape[0] - 1} examples, but those of "
                f"axis {axes[0]} are for {offsets[0].shape[0] - 1}"
            )
        if each[0] != 0:
            raise ArgumentError(f"example 0 starts at {int(each[0])} on axis {axis}, and not at 0")
        if (falls := each[1:] < each[:-1]).any():
            index = first_true(falls)
            raise ArgumentError(
                f"example {index} has a negative size on axis {axis}: its offsets fall from "
                f"{int(each[index])} to {int(each[index + 1])}"
            )
    if not offsets:
        return
    # A product of sizes could wrap round as an integer.
    counts = (packing.lengths_of(each).cpu().double() for each in offsets)
    if (total := functools.reduce(operator.mul, counts).sum()) != rows:
        raise ArgumentError(f"the offsets account for {int(total)} rows, but values has {rows}")


def read_mask(mask: Tensor, data: Tensor) -> Tensor:
    """As booleans of the data's rank."""
    shape = [*mask.shape, *[1] * (data.ndim - mask.ndim)]
    if not (0 < mask.ndim <= data.ndim and shape[0] == data.shape[0]):
        raise ArgumentError(
            f"a mask of the shape {list(mask.shape)} does not fit data of the shape "
            f"{list(data.shape)}: both start with the count of examples"
        )
    for axis, (size, full) in enumerate(zip(shape[1:], data.shape[1:], strict=True)):
        if not (_is_one(size) or size == full):
            raise ArgumentError(
                f"the mask has the size {size} on axis {axis} of the examples, but the data "
                f"has {full}"
            )
    if mask.dtype is not torch.bool and (is_odd := (mask != 0) & (mask != 1)).any():
        raise ArgumentError(
            f"the mask of example {first_true(is_odd)} holds a value other than 0 and 1"
        )
    return mask.to(data.device, torch.bool).reshape(shape)


def _is_one(size: int) -> bool:
    """It puts no condition on a symbolic size."""
    return type(size) is int and size == 1


def _any_by_example(flags: Tensor) -> Tensor:
    return flags.unsqueeze(-1).flatten(1).any(1)


def _reach(mask: Tensor, axis: int) -> Tensor:
    """Whether each example has any data at each position along the axis."""
    return mask.movedim(1 + axis, 1).unsqueeze(-1).flatten(2).any(2)


def dims_of_mask(mask: Tensor) -> Dims:
    """The axes that it spans. Of several, those on which an example falls short, or the first."""
    rank = mask.ndim - 1
    axes = [axis for axis in range(rank) if not _is_one(mask.shape[1 + axis])]
    if len(axes) > 1:
        filled = mask[_any_by_example(mask)]
        axes = [axis for axis in axes if not _reach(filled, axis).all()] or axes[:1]
    elif not axes and rank and not mask.all():
        axes = [0]
    return tuple(axis in axes for axis in range(rank))


def lengths_of_mask(mask: Tensor, data: Tensor, dims: Dims) -> list[Tensor]:
    axes = packing.ragged_axes(dims)
    mask = mask.expand(-1, *(data.shape[1 + a] if dims[a] else -1 for a in range(len(dims))))
    lengths = [_reach(mask, axis).sum(1) for axis in axes]
    expected = mask.new_ones(())
    for axis, each in zip(axes, lengths, strict=True):
        expected = expected & packing.prefixes(each, mask.shape[1 + axis], axis, len(dims))
    if (is_wrong := _any_by_example(mask != expected)).any():
        index = first_true(is_wrong)
        raise ArgumentError(f"the mask of example {index} {_fault(mask[index], dims)}")
    return lengths


def _fault(mask: Tensor, dims: Dims) -> str:
    """What is wrong with the mask of one example."""
    for axis in packing.static_axes(dims):
        if (mask != mask.narrow(axis, 0, 1)).any() or not any(dims):
            return f"is not all True along axis {axis}, which is static"
    for axis in packing.ragged_axes(dims):
        along = mask.movedim(axis, 0)
        if (along[1:] & ~along[:-1]).any():
            return f"is not a prefix along axis {axis}: True follows False"
    if not dims:
        return "is False, but an example without axes cannot be empty"
    *others, last = packing.ragged_axes(dims)
    return f"is no box: its length along axis {last} changes along axis {others[-1]}"

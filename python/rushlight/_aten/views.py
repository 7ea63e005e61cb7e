"""Operators whose results share their operand's storage."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from itertools import pairwise

import torch

from rushlight._aten.table import Rows, axes_of, axis_of, require
from rushlight._capture.signals import Refusal
from rushlight._capture.strides import dense_strides, exactly_equal
from rushlight._capture.traced import Traced
from rushlight._ir import sizes
from rushlight._ir.sizes import Int, Shape, Size, ceil_div, is_static, known_equal, product

rows = Rows()
view = functools.partial(rows, takes_tensors=True, is_view=True)

_UNBOUNDED = 1 << 62

rows.add("alias lift_fresh prims::view_of", Traced.alias, takes_tensors=True, is_view=True)
rows.add("detach", Traced.detached, takes_tensors=True, is_view=True, has_gradient=False)
rows.add("detach_ resolve_conj resolve_neg", lambda x: x, takes_tensors=True, is_view=True)


def _complete(x: Traced, shape: Sequence[Int]) -> Shape:
    """Work out the size that is given as -1."""
    known = [size for size in shape if isinstance(size, Size) or size != -1]
    if len(known) == len(shape):
        return tuple(shape)
    require(len(known) == len(shape) - 1 and all(size > 0 for size in known))
    factors, divisors = list(x.shape), []
    for size in known:  # cancelling leaves the quotient in the form that the strides have
        place = next((at for at, own in enumerate(factors) if known_equal(own, size)), None)
        if place is None:
            divisors.append(size)
        else:
            del factors[place]
    rest = product(factors) // product(divisors)
    return tuple(size if isinstance(size, Size) or size != -1 else rest for size in shape)


def _equal_but_for_ones(a: Int, b: Int) -> bool:
    """Guards what is likely to be true at all sizes, though it cannot be proved."""
    if isinstance(b, int) and b == 1:
        return known_equal(a, b)
    return sizes.hint(a) == sizes.hint(b) and a == b


@view("view _unsafe_view")
def view_as_shape(x: Traced, shape: Sequence[Int]) -> Traced:
    new = _complete(x, shape)
    result = (
        x.view(new, known_equal) or x.view(new, _equal_but_for_ones) or x.view(new, exactly_equal)
    )
    require(result is not None)
    assert result is not None
    return result


@view("reshape")
def reshape(x: Traced, shape: Sequence[Int]) -> Traced:
    new = _complete(x, shape)
    return x.copy_unless(
        lambda equal: x.view(new, equal), lambda: Traced.new(x.tape, x.value.reshape(new))
    )


@view("flatten.using_ints")
def flatten(x: Traced, start: int = 0, end: int = -1) -> Traced:
    first, last = axis_of(start, x.rank), axis_of(end, x.rank)
    require(first <= last)
    if first == last and x.rank:
        return x
    return reshape(x, (*x.shape[:first], product(x.shape[first : last + 1]), *x.shape[last + 1 :]))


@view("unflatten.int")
def unflatten(x: Traced, dim: int, parts: Sequence[Int]) -> Traced:
    axis = axis_of(dim, x.rank)
    require(parts and x.rank)
    return view_as_shape(x, (*x.shape[:axis], *parts, *x.shape[axis + 1 :]))


@view("permute prims::transpose")
def permute(x: Traced, dims: Sequence[int]) -> Traced:
    require(len(dims) == x.rank)
    return x.permute(axes_of(dims, x.rank))


@view("transpose.int transpose")
def transpose(x: Traced, dim0: int, dim1: int) -> Traced:
    a, b = axis_of(dim0, x.rank), axis_of(dim1, x.rank)
    return x.permute([{a: b, b: a}.get(axis, axis) for axis in range(x.rank)])


@view("t")
def t(x: Traced) -> Traced:
    require(x.rank <= 2)
    return transpose(x, 0, -1)


@view("unsqueeze")
def unsqueeze(x: Traced, dim: int) -> Traced:
    axis = axis_of(dim, x.rank + 1)
    stride = x.shape[axis] * x.strides[axis] if axis < x.rank else 1
    return x.restride(
        (*x.shape[:axis], 1, *x.shape[axis:]), (*x.strides[:axis], stride, *x.strides[axis:])
    )


def _without(x: Traced, axes: Sequence[int]) -> Traced:
    kept = [axis for axis in range(x.rank) if axis not in axes]
    return x.restride([x.shape[axis] for axis in kept], [x.strides[axis] for axis in kept])


@view("squeeze squeeze.dim squeeze.dims prims::squeeze")
def squeeze(x: Traced, dims: int | Sequence[int] | None = None) -> Traced:
    listed = range(x.rank) if dims is None else [dims] if isinstance(dims, int) else dims
    return _without(x, [axis for axis in axes_of(listed, x.rank) if x.shape[axis] == 1])


@view("expand")
def expand(x: Traced, shape: Sequence[Int], *, implicit: bool = False) -> Traced:  # noqa: ARG001
    missing = len(shape) - x.rank
    require(missing >= 0)
    return x.expand(
        tuple(
            x.shape[axis - missing]
            if axis >= missing and isinstance(size, int) and size == -1
            else size
            for axis, size in enumerate(shape)
        )
    )


@view("prims::broadcast_in_dim")
def broadcast_in_dim(x: Traced, shape: Sequence[Int], places: Sequence[int]) -> Traced:
    for axis in range(len(shape)):
        if axis not in places:
            x = unsqueeze(x, axis)
    return x.expand(tuple(shape))


def _from_start(index: Int, size: Int) -> Int:
    """An index that counts from the end if it is negative, as one that does not."""
    if isinstance(index, int) and abs(index) >= _UNBOUNDED:
        return size if index > 0 else 0
    return index + size * sizes.is_less(index, 0)


@view("slice.Tensor")
def slice_of(
    x: Traced, dim: int = 0, start: Int | None = None, end: Int | None = None, step: Int = 1
) -> Traced:
    require(x.rank and step > 0)
    axis = axis_of(dim, x.rank)
    size = x.shape[axis]
    counts = x.tape.counts
    if (
        counts
        and start is not None
        and end is not None
        and not is_static((start, size))
        and known_equal(end - start, 1)
        and known_equal(step, 1)
        and counts.is_index(start, size)
    ):
        # As in `x[t : t + 1]`, whose length would otherwise be a size that only a run knows.
        shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        return x.take(axis, start).restride(shape, x.strides)
    first = 0 if start is None else sizes.larger(_from_start(start, size), 0)
    last = size if end is None else sizes.smaller(_from_start(end, size), size)
    length = ceil_div(sizes.larger(last - first, 0), int(step))
    return x.slice(axis, sizes.smaller(first, size), length, int(step))


@view("narrow")
def narrow(x: Traced, dim: int, start: Int, length: Int) -> Traced:
    require(x.rank)
    axis = axis_of(dim, x.rank)
    first = start + x.shape[axis] * sizes.is_less(start, 0)
    require(first >= 0 and length >= 0 and first + length <= x.shape[axis])
    return x.slice(axis, first, length)


@view("select.int")
def select(x: Traced, dim: int, index: Int) -> Traced:
    if counts := x.tape.counts:
        require(x.rank)
        axis = axis_of(dim, x.rank)
        if counts.has(index) or (x.tape.scopes and not is_static((index, x.shape[axis]))):
            return x.take(axis, index)
    return _without(narrow(x, dim, index, 1), [axis_of(dim, x.rank)])


@view("unbind.int")
def unbind(x: Traced, dim: int = 0) -> list[Traced]:
    require(x.rank)
    return [select(x, dim, index) for index in range(x.shape[axis_of(dim, x.rank)])]


@view("split_with_sizes split.sizes")
def split_with_sizes(x: Traced, lengths: Sequence[Int], dim: int = 0) -> list[Traced]:
    parts = []
    start: Int = 0
    for length in lengths:
        parts.append(narrow(x, dim, start, length))
        start = start + length
    require(start == x.shape[axis_of(dim, x.rank)])
    return parts


@view("split.Tensor")
def split(x: Traced, length: Int, dim: int = 0) -> list[Traced]:
    size = x.shape[axis_of(dim, x.rank)]
    require(length > 0)
    count = max(int(ceil_div(size, length)), 1)
    return split_with_sizes(x, [*[length] * (count - 1), size - length * (count - 1)], dim)


@view("chunk")
def chunk(x: Traced, count: int, dim: int = 0) -> list[Traced]:
    """There are fewer chunks if the last would be empty, unless all are."""
    require(count > 0)
    size = x.shape[axis_of(dim, x.rank)]
    length = ceil_div(size, count)
    before_last = length * (count - 1)
    if before_last < sizes.larger(size, 1):
        return split_with_sizes(x, [*[length] * (count - 1), size - before_last], dim)
    return split(x, length, dim)


@view("tensor_split.sections")
def tensor_split(x: Traced, count: Int, dim: int = 0) -> list[Traced]:
    require(count > 0)
    size, count = x.shape[axis_of(dim, x.rank)], int(count)
    ends = [size // count * at + sizes.smaller(size % count, at) for at in range(count + 1)]
    return [slice_of(x, dim, start, end) for start, end in pairwise(ends)]


@view("tensor_split.tensor_indices_or_sections")
def tensor_split_by(x: Traced, given: Traced, dim: int = 0) -> list[Traced]:
    """A count of sections, or the positions between them. Either is guarded."""
    require(given.dtype == torch.int64 and given.rank <= 1)
    numbers = x.tape.expect(given.value).tolist()
    if isinstance(numbers, int):
        return tensor_split(x, numbers, dim)
    return [slice_of(x, dim, start, end) for start, end in pairwise([0, *numbers, None])]


@view("unsafe_split.Tensor")
def unsafe_split(x: Traced, length: Int, dim: int = 0) -> list[Traced]:
    return split(x.unversioned(), length, dim)


@view("unsafe_split_with_sizes")
def unsafe_split_with_sizes(x: Traced, lengths: Sequence[Int], dim: int = 0) -> list[Traced]:
    return split_with_sizes(x.unversioned(), lengths, dim)


@view("diagonal")
def diagonal(x: Traced, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Traced:
    a, b = axes_of((dim1, dim2), x.rank)
    skipped = {a: max(-offset, 0), b: max(offset, 0)}
    length = sizes.larger(sizes.smaller(x.shape[a] - skipped[a], x.shape[b] - skipped[b]), 0)
    kept = [axis for axis in range(x.rank) if axis not in skipped]

    def move(strides: Shape) -> tuple[Shape, Int]:
        shift = (skipped[a] * strides[a] + skipped[b] * strides[b]) * sizes.smaller(length, 1)
        return (*(strides[axis] for axis in kept), strides[a] + strides[b]), shift

    return x.pick((*(x.shape[axis] for axis in kept), length), move)


@view("unfold")
def unfold(x: Traced, dim: int, length: int, step: int) -> Traced:
    axis = axis_of(dim, x.rank)
    if x.rank == 0:
        require(step > 0)
        return narrow(unsqueeze(x, 0), 0, 0, length)
    require(step > 0 and 0 <= length <= x.shape[axis])
    count = (x.shape[axis] - length) // step + 1

    def move(strides: Shape) -> tuple[Shape, Int]:
        return (*strides[:axis], strides[axis] * step, *strides[axis + 1 :], strides[axis]), 0

    return x.pick((*x.shape[:axis], count, *x.shape[axis + 1 :], length), move)


@view("as_strided")
def as_strided(
    x: Traced, shape: Sequence[Int], strides: Sequence[Int], offset: Int | None = None
) -> Traced:
    require(
        len(shape) == len(strides)
        and all(number >= 0 for number in (*shape, *strides, offset or 0))
    )
    if (
        offset is None
        and x.is_dense(tuple(range(x.rank)))
        and known_equal(product(shape), product(x.shape))
    ):
        wanted = zip(shape, strides, dense_strides(shape), strict=True)
        if all(
            known_equal(size, 1) or known_equal(stride, dense) for size, stride, dense in wanted
        ):
            return x.restride(shape, strides)
    if offset is None:
        return x.as_strided(tuple(shape), tuple(strides), x.offset)
    if (start := x.storage.start()) is None:
        raise Refusal("it calls as_strided on an input whose offset is not known")
    return x.as_strided(tuple(shape), tuple(strides), offset - start)

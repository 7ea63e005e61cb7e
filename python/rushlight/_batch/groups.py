"""Running apart the examples that have a size of 0 or 1, and joining the groups' outcomes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

import torch

from rushlight._batch import packing
from rushlight._batch.capturing import LEAST_GENERAL, Batches, static_sizes
from rushlight._batch.entry import NeedsLoop, Outcome, Stop
from rushlight._batch.tensor import BatchTensor

_UNLIKE = Stop("examples with a size of 0 or 1 give another kind of result", may_raise=True)


def small_sizes(batches: Batches) -> list[tuple[bool, ...]]:
    """For each example and ragged axis, whether the size is 0 and whether it is 1."""
    sizes = [packing.lengths_of(each) for batch in batches.values() for each in batch._offsets]
    flags = [(each == small).tolist() for each in sizes for small in range(LEAST_GENERAL)]
    return list(zip(*flags, strict=True))


def divide(batches: Batches, apart: Collection[int]) -> Iterator[tuple[list[int], Batches]]:
    """Each group's examples, and its batches. Those set apart have their small sizes static."""
    groups: defaultdict[tuple[bool, ...], list[int]] = defaultdict(list)
    for index, flags in enumerate(small_sizes(batches)):
        groups[flags if index in apart else ()].append(index)
    for flags, members in groups.items():
        is_small = (any(flags[n : n + LEAST_GENERAL]) for n in range(0, len(flags), LEAST_GENERAL))
        chosen, group = torch.tensor(members), {}
        for key, batch in batches.items():
            dims = tuple(is_ragged and not next(is_small, False) for is_ragged in batch.dims)
            part = batch[chosen]._with_dims(dims)
            inferred = batch._inferred and dims == batch.dims
            group[key] = BatchTensor._of(part._values, part._offsets, dims, inferred=inferred)
        yield members, group


def join(members: Sequence[list[int]], outcomes: Sequence[Outcome]) -> Outcome:
    """The outcome for all the examples, in their first order."""
    first = outcomes[0]
    if len(outcomes) == 1:
        return first
    if len({repr((each.result.to_json(), each.writes)) for each in outcomes}) > 1:
        raise NeedsLoop(*_UNLIKE)
    order = torch.tensor([index for group in members for index in group]).argsort()
    columns = zip(*(each.outputs for each in outcomes), strict=True)
    return first._replace(outputs=[_concatenate(parts)[order] for parts in columns])


def _concatenate(parts: Sequence[BatchTensor]) -> BatchTensor:
    if len({(part.dtype, len(part.dims)) for part in parts}) > 1:
        raise NeedsLoop(*_UNLIKE)
    by_axis = zip(*map(static_sizes, parts), strict=True)
    dims = tuple(None in sizes or len(set(sizes)) > 1 for sizes in by_axis)
    values = torch.cat([part._with_dims(dims)._values for part in parts])
    lengths = (torch.cat([part._sizes(a) for part in parts]) for a in packing.ragged_axes(dims))
    return BatchTensor._of(values, map(packing.offsets_of, lengths), dims)

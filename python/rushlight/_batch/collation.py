"""Collating a DataLoader's samples into BatchTensors."""

from __future__ import annotations

import copy
import numbers
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch.utils.data import default_collate

from rushlight._batch.tensor import BatchTensor
from rushlight._errors import ArgumentError


def collate(samples: Sequence[Any], path: str) -> Any:
    """`path` leads from a whole sample to these parts of it, as "['x'][0]" does."""
    if not samples:
        raise ArgumentError("there are no samples to collate")
    first = samples[0]
    if isinstance(first, Mapping):
        _check_same([set(s) if isinstance(s, Mapping) else None for s in samples], path, "keys")
        items = {key: collate([s[key] for s in samples], f"{path}[{key!r}]") for key in first}
        if not isinstance(first, MutableMapping):
            return items
        made = copy.copy(first)
        made.update(items)
        return made
    if all(_holds(sample, numbers.Number) for sample in samples):
        joined = torch.tensor([number for sample in samples for number in sample])
        return _batch(joined.split_with_sizes(list(map(len, samples))), path)
    if first is None or all(_holds(sample, str) for sample in samples):
        return list(samples)
    if isinstance(first, tuple | list):
        _check_same(list(map(len, samples)), path, "length")
        columns = enumerate(zip(*samples, strict=True))
        parts = [collate(column, f"{path}[{place}]") for place, column in columns]
        return getattr(first, "_make", type(first))(parts)
    if any(getattr(sample, "ndim", 0) for sample in samples):
        return _batch(list(map(torch.as_tensor, samples)), path)
    return default_collate(list(samples))


def _holds(sample: object, kind: type) -> bool:
    return isinstance(sample, list) and all(isinstance(item, kind) for item in sample)


def _check_same(found: Sequence[object], path: str, what: str) -> None:
    for index in range(len(found)):
        if found[index] != found[0]:
            raise ArgumentError(
                f"example {index}{path} has the {what} {found[index]}, but example 0{path} has "
                f"{found[0]}"
            )


def _batch(examples: Sequence[torch.Tensor], path: str) -> BatchTensor:
    """If no axis differs the first is ragged, so that a last batch of one looks like the rest."""
    try:
        batch = BatchTensor(examples)
    except ArgumentError as error:
        raise ArgumentError(f"in sample{path}, {error}" if path else str(error)) from None
    return batch if any(batch.dims) else batch._with_dims((True, *batch.dims[1:]))

"""`BatchTensor`: examples of differing sizes, held end to end with no padding."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self, overload

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils import _pytree as pytree

from rushlight._batch import packing, validation
from rushlight._batch.packing import Dims
from rushlight._errors import ArgumentError, OutOfRangeError

_SHOWN_MAX = 8  # examples whose shapes a repr lists


class BatchTensor:
    """A batch of tensors of one rank and dtype, whose sizes may differ along ragged axes.

    Args:
        examples: The tensors, which are copied. Gradients flow back to them.
        dims: For each axis of an example, whether it is ragged. By default those are on which the
            examples differ, and a later batch may differ on others.

    """

    __module__ = "rushlight"

    _values: Tensor
    _offsets: tuple[Tensor, ...]  # int64[examples + 1] for each ragged axis
    _dims: Dims
    _inferred: bool  # whether a static axis may be so by chance

    def __init__(self, examples: Iterable[Tensor], dims: Iterable[bool] | None = None) -> None:
        if not isinstance(examples, Iterable):
            raise ArgumentError(f"BatchTensor takes tensors in a list, not {examples!r}")
        tensors = list(examples)
        if not tensors:
            raise ArgumentError(
                "an empty list has no dtype or shape; BatchTensor.from_packed(values, [0]) makes a "
                "batch of no examples"
            )
        validation.check_alike(tensors)
        sizes = list(zip(*(each.shape for each in tensors), strict=True))
        differ = tuple(min(along) != max(along) for along in sizes)
        self._dims = differ if dims is None else validation.read_dims(dims, len(sizes))
        self._inferred = dims is None
        for axis in packing.static_axes(self._dims):
            if differ[axis]:
                validation.check_static(torch.tensor(sizes[axis], device="cpu"), axis)
        self._values = packing.pack(tensors, self._dims)
        self._offsets = tuple(
            packing.offsets_of(torch.tensor(sizes[axis], device=self.device))
            for axis in packing.ragged_axes(self._dims)
        )

    @classmethod
    def _of(
        cls, values: Tensor, offsets: Iterable[Tensor], dims: Dims, *, inferred: bool = False
    ) -> Self:
        """From the packed form, which is not checked."""
        made = object.__new__(cls)
        made._values, made._offsets, made._dims = values, tuple(offsets), dims
        made._inferred = inferred
        return made

    def _like(self, values: Tensor, offsets: Iterable[Tensor] | None = None) -> Self:
        offsets = self._offsets if offsets is None else offsets
        return self._of(values, offsets, self._dims, inferred=self._inferred)

    @classmethod
    def from_padded(cls, data: Tensor, mask: Tensor, dims: Iterable[bool] | None = None) -> Self:
        """Take the real part of `data`, which is `[examples, *largest sizes]`.

        `mask` is True or 1 on a prefix of each ragged axis. On a static axis it may have the size
        1, and trailing ones may be left out.
        """
        validation.check_plain(data, "data")
        mask = validation.read_mask(validation.check_plain(mask, "mask"), data)
        rank = data.ndim - 1
        flags = validation.dims_of_mask(mask) if dims is None else validation.read_dims(dims, rank)
        offsets = list(map(packing.offsets_of, validation.lengths_of_mask(mask, data, flags)))
        values = packing.unpad(data, offsets, flags) if offsets else data
        return cls._of(values, offsets, flags, inferred=dims is None)

    @classmethod
    def from_packed(
        cls, values: Tensor, offsets: Tensor | Sequence[Any], dims: Iterable[bool] | None = None
    ) -> Self:
        """Share `values`, of which example `i` is the rows from `offsets[i]` to `offsets[i + 1]`.

        Several ragged axes take a tuple of offsets. By default the ragged axes are the first.
        """
        if validation.check_plain(values, "values").ndim == 0:
            raise ArgumentError("values has no axis of rows")
        found = validation.read_offsets(offsets, values)
        flags = (True,) * len(found) + (False,) * (values.ndim - 1)
        if dims is not None:
            flags = validation.read_dims(dims, len(flags))
        validation.check_offsets(found, flags, values.shape[0])
        return cls._of(values, found, flags)

    @classmethod
    def from_nested(cls, nested: Tensor) -> Self:
        """Take the examples of a nested tensor."""
        if not (isinstance(nested, Tensor) and nested.is_nested):
            raise ArgumentError("from_nested takes a nested tensor")
        if nested.layout is not torch.jagged:
            return cls(nested.unbind())
        jagged: Any = nested
        dims = tuple(isinstance(size, torch.SymInt) for size in nested.shape[1:])
        values, offsets = nested.values().movedim(dims.index(True), 0), jagged.offsets().long()
        if jagged.lengths() is None:
            return cls._of(values[offsets[0] : offsets[-1]], [offsets - offsets[0]], dims)
        lengths = jagged.lengths().long()  # there are holes between the examples
        return cls._of(values[packing.spans(offsets, lengths)], [packing.offsets_of(lengths)], dims)

    def to_nested(self) -> Tensor:
        """Give a jagged nested tensor that shares the values. It has one ragged axis."""
        batch = self._as_sequences("a jagged nested tensor")
        axis = batch._dims.index(True)
        values, (offsets,) = batch._values.movedim(0, axis), batch._offsets
        return torch.nested.nested_tensor_from_jagged(values, offsets, jagged_dim=1 + axis)

    @classmethod
    def from_packed_sequence(cls, sequence: PackedSequence) -> Self:
        """Take the examples of a `PackedSequence`, in their order before it was sorted."""
        if not isinstance(sequence, PackedSequence):
            raise ArgumentError(f"a {type(sequence).__name__} is no PackedSequence")
        data, batch_sizes, _, ranks = sequence
        lengths = _conjugate(batch_sizes).to(data.device)
        offsets = packing.offsets_of(lengths if ranks is None else lengths[ranks])
        values = data[packing.time_major(offsets, data.shape[0], batch_sizes, ranks)]
        return cls._of(values, [offsets], (True,) + (False,) * (data.ndim - 1))

    def to_packed_sequence(self) -> PackedSequence:
        """Give a `PackedSequence` whose time is the ragged axis. No example may be empty."""
        batch = self._as_sequences("a PackedSequence")
        (offsets,), rows = batch._offsets, batch._values.shape[0]
        lengths = packing.lengths_of(offsets)
        if not len(batch):
            raise ArgumentError("a PackedSequence cannot hold a batch of no examples")
        if not lengths.all():
            raise ArgumentError(
                f"example {validation.first_true(lengths == 0)} is empty along axis "
                f"{batch._dims.index(True)}, which a PackedSequence cannot hold"
            )
        descending, order = lengths.sort(descending=True, stable=True)
        batch_sizes, ranks = _conjugate(descending.cpu()), order.argsort()
        places = packing.time_major(offsets, rows, batch_sizes, ranks)
        data = torch.empty_like(batch._values).index_copy_(0, places, batch._values)
        return PackedSequence(data, batch_sizes, order, ranks)

    def _as_sequences(self, target: str) -> Self:
        if len(self._offsets) > 1 or not self._dims:
            raise ArgumentError(f"{target} has one ragged axis, but dims is {self._dims}")
        return self if self._offsets else self._with_dims((True, *self._dims[1:]))

    @staticmethod
    def collate_fn(samples: Sequence[Any]) -> Any:
        """Collate for a `DataLoader`, through dicts and tuples, with no padding.

        Tensors, arrays and lists of numbers become BatchTensors, and single numbers a tensor.
        """
        from rushlight._batch.collation import collate

        return collate(samples, "")

    @property
    def dims(self) -> Dims:
        """For each axis of an example, whether it is ragged."""
        return self._dims

    @property
    def values(self) -> Tensor:
        """`[rows, *static sizes]`: the ragged axes flattened, and the examples end to end."""
        return self._values

    @property
    def offsets(self) -> Any:
        """The running sum of the ragged axis's sizes, from 0; a tuple unless there is just one."""
        return self._offsets[0] if len(self._offsets) == 1 else self._offsets

    @property
    def lengths(self) -> Tensor:
        """The examples' sizes on the ragged axis, or else the first; a column each for several."""
        if len(self._offsets) > 1:
            return torch.stack(list(map(packing.lengths_of, self._offsets)), 1)
        if not self._dims:
            raise ArgumentError("the examples have no axis, and so no lengths")
        return self._sizes(self._dims.index(True) if self._offsets else 0)

    @property
    def data(self) -> Tensor:
        """`[examples, *largest sizes]`, padded with zeros. It is made anew each time."""
        if not self._offsets:
            return self._values
        return packing.pad(self._values, self._offsets, self._dims)

    @property
    def mask(self) -> Tensor:
        """True where `data` is real, and of size 1 on static axes."""
        rank = len(self._dims)
        mask = torch.ones(self._count(), *[1] * rank, dtype=torch.bool, device=self.device)
        for axis, offsets in zip(packing.ragged_axes(self._dims), self._offsets, strict=True):
            lengths = packing.lengths_of(offsets)
            mask = mask & packing.prefixes(lengths, packing.largest(offsets), axis, rank)
        return mask

    def _count(self) -> int:
        """`len`, which stays symbolic in a trace."""
        return self._offsets[0].shape[0] - 1 if self._offsets else self._values.shape[0]

    def _sizes(self, axis: int) -> Tensor:
        """Each example's size along any axis."""
        before = sum(self._dims[:axis])
        if self._dims[axis]:
            return packing.lengths_of(self._offsets[before])
        size = self._values.shape[1 + axis - before]
        return torch.full((self._count(),), size, dtype=torch.int64, device=self.device)

    def _with_dims(self, dims: Dims) -> Self:
        """The same examples, packed for other ragged axes. They must agree on the static ones."""
        if dims == self._dims:
            return self
        if len(dims) != len(self._dims):
            raise ArgumentError(f"the examples have rank {len(self._dims)}, and not {len(dims)}")
        sizes = [self._sizes(axis) for axis in range(len(dims))]
        for axis in packing.static_axes(dims):
            if self._dims[axis]:
                validation.check_static(sizes[axis], axis)
        values = packing.repack(self._values, sizes, self._dims, dims)
        offsets = (packing.offsets_of(sizes[axis]) for axis in packing.ragged_axes(dims))
        return self._of(values, offsets, dims, inferred=self._inferred)

    def unbind(self) -> tuple[Tensor, ...]:
        """Give the examples, as views of `values`."""
        if not self._offsets or not len(self):
            return self._values.unbind()
        sizes = torch.stack(list(map(packing.lengths_of, self._offsets)), 1).tolist()
        pieces = self._values.split_with_sizes(list(map(math.prod, sizes)))
        if packing.ragged_axes(self._dims) == [0]:
            return pieces
        return tuple(packing.unpack(*each, self._dims) for each in zip(pieces, sizes, strict=True))

    def __len__(self) -> int:
        return self._count()

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.unbind())

    @overload
    def __getitem__(self, index: int) -> Tensor: ...
    @overload
    def __getitem__(self, index: slice | list[int] | list[bool] | Tensor) -> Self: ...
    def __getitem__(self, index: Any) -> Tensor | Self:
        """An int gives that example. A slice, or a list or tensor of ints or bools, a batch."""
        if isinstance(index, slice):
            return self._slice(index)
        if isinstance(index, numbers.Integral) and not isinstance(index, bool):
            return self._example(int(index))
        chosen = _read_index(index, self._count(), self.device)
        return self._choose(chosen) if chosen.ndim else self._example(int(chosen))

    def _choose(self, chosen: Tensor) -> Self:
        if not self._offsets:
            return self._like(self._values[chosen])
        starts = packing.row_offsets(self._offsets)
        rows = packing.spans(starts[:-1][chosen], packing.lengths_of(starts)[chosen])
        offsets = (packing.offsets_of(packing.lengths_of(each)[chosen]) for each in self._offsets)
        return self._like(self._values[rows], offsets)

    def _slice(self, span: slice) -> Self:
        """With a step of 1 it is a view."""
        if span.step not in (None, 1):
            return self[list(range(self._count())[span])]
        if not self._offsets:
            return self._like(self._values[span])
        counts = packing.lengths_of(packing.row_offsets(self._offsets))
        start, rows = (packing.as_size(counts[s].sum()) for s in (slice(span.start or 0), span))
        offsets = (packing.offsets_of(packing.lengths_of(each)[span]) for each in self._offsets)
        return self._like(self._values.narrow(0, start, rows), offsets)

    def _example(self, index: int) -> Tensor:
        count = self._count()
        if not -count <= index < count:
            raise OutOfRangeError(f"there is no example {index} in a batch of {count}")
        if not self._offsets:
            return self._values[index]
        start = packing.as_size(packing.row_offsets(self._offsets)[:-1][index])
        sizes = [packing.as_size(each[1:][index] - each[:-1][index]) for each in self._offsets]
        return packing.unpack(self._values.narrow(0, start, math.prod(sizes)), sizes, self._dims)

    @property
    def dtype(self) -> torch.dtype:
        """That of the examples."""
        return self._values.dtype

    @property
    def device(self) -> torch.device:
        """That of the examples, and of the offsets."""
        return self._values.device

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Convert the values as `Tensor.to` does. The offsets follow them to a device."""
        values = self._values.to(*args, **kwargs)
        if values is self._values:
            return self
        non_blocking = kwargs.get("non_blocking", False)
        moved = (each.to(values.device, non_blocking=non_blocking) for each in self._offsets)
        return self._like(values, moved)

    def pin_memory(self) -> Self:
        """Give a copy in pinned memory. A `DataLoader` calls this if `pin_memory=True`."""
        return self._like(self._values.pin_memory(), (each.pin_memory() for each in self._offsets))

    @property
    def requires_grad(self) -> bool:
        """Whether `values` does."""
        return self._values.requires_grad

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Set the flag of `values`, and return this batch."""
        self._values.requires_grad_(requires_grad)
        return self

    @property
    def grad(self) -> Self | None:
        """The gradient of `values`, as a batch of the same shapes. Setting None clears it."""
        grad = self._values.grad
        return None if grad is None else self._like(grad)

    @grad.setter
    def grad(self, grad: BatchTensor | None) -> None:
        self._values.grad = None if grad is None else grad._with_dims(self._dims)._values

    def detach(self) -> Self:
        """Give a batch that shares the values, and has no part in autograd."""
        return self._like(self._values.detach())

    def __repr__(self) -> str:
        static = map(str, self._values.shape[1:])
        shape = ", ".join("*" if is_ragged else next(static) for is_ragged in self._dims)
        parts = [f"{self._count()} x [{shape}]"]
        if self._offsets and type(self._offsets[0]) is Tensor and not self._values.is_meta:
            shown = map(str, self.lengths[:_SHOWN_MAX].tolist())
            parts.append(f"lengths=[{', '.join(shown)}{', ...' * (len(self) > _SHOWN_MAX)}]")
        parts.append(f"dtype={self.dtype}")
        if not self._values.is_cpu:
            parts.append(f"device='{self.device}'")
        if self.requires_grad:
            parts.append("requires_grad=True")
        return f"BatchTensor({', '.join(parts)})"


def _conjugate(descending: Tensor) -> Tensor:
    """How many are above 0, above 1, and so on: from lengths to batch sizes, and back."""
    return descending.bincount().flip(0).cumsum(0).flip(0)[1:]


def _read_index(index: object, count: int, device: torch.device) -> Tensor:
    """The numbers of the examples that a list, an array or a tensor chooses."""
    chosen = None
    if isinstance(index, list | range) or hasattr(index, "__dlpack__"):
        is_empty = isinstance(index, list | range) and not index
        chosen = torch.as_tensor(index, dtype=torch.int64 if is_empty else None, device=device)
    if chosen is None or chosen.ndim > 1 or chosen.is_floating_point():
        raise ArgumentError(
            "a BatchTensor is indexed by example, with an int, a slice, or a list or vector of "
            f"ints or bools, unlike {index!r}"
        )
    if chosen.dtype is torch.bool:
        if chosen.shape != (count,):
            raise OutOfRangeError(
                f"a mask of the shape {list(chosen.shape)} does not fit a batch of {count}"
            )
        return chosen.nonzero()[:, 0]
    chosen = chosen.long()
    if (is_outside := (chosen < -count) | (chosen >= count)).any():
        raise OutOfRangeError(
            f"there is no example {int(chosen[is_outside][0])} in a batch of {count}"
        )
    return chosen


def _flatten(batch: BatchTensor) -> tuple[list[Any], Any]:
    return [batch._values, batch._offsets], [list(batch._dims), batch._inferred]


def _flatten_with_keys(batch: BatchTensor) -> tuple[list[Any], Any]:
    children, context = _flatten(batch)
    keys = map(pytree.GetAttrKey, ("_values", "_offsets"))
    return list(zip(keys, children, strict=True)), context


def _unflatten(children: Iterable[Any], context: Any) -> BatchTensor:
    (values, offsets), (dims, inferred) = children, context
    return BatchTensor._of(values, offsets, tuple(dims), inferred=inferred)


pytree.register_pytree_node(
    BatchTensor,
    _flatten,
    _unflatten,
    serialized_type_name="rushlight.BatchTensor",
    flatten_with_keys_fn=_flatten_with_keys,
)
torch.serialization.add_safe_globals([BatchTensor])

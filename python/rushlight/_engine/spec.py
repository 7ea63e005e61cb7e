"""`TensorSpec`: a tensor's type, without its values."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rushlight._errors import ArgumentError


def _is_size(size: object) -> bool:
    if isinstance(size, int):
        return size >= 0 and not isinstance(size, bool)
    return hasattr(size, "min") and hasattr(size, "max") and not hasattr(size, "dtype")


def _outline(size: Any) -> object:
    return size if isinstance(size, int) else (getattr(size, "__name__", ""), size.min, size.max)


@dataclass(frozen=True, eq=False)
class TensorSpec:
    """The shape and dtype of a tensor. A size is an int, or a `torch.export.Dim` if it may vary.

    In the examples of `trace`, it stands for a tensor whose values the function does not look at.
    """

    __module__ = "rushlight"

    shape: Sequence[Any]  # kept as a tuple
    dtype: Any
    name: str | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        shape = tuple(self.shape) if isinstance(self.shape, Iterable) else None
        if shape is None or not all(map(_is_size, shape)):
            raise ArgumentError(
                f"a TensorSpec's shape holds ints from 0 up and Dims, unlike {self.shape!r}"
            )
        object.__setattr__(self, "shape", shape)

    @classmethod
    def from_tensors(cls, tensors: Any) -> Any:
        """Describe a tensor, or each one in nested lists, tuples and mappings, under its key."""

        def describe(item: Any, name: str | None) -> Any:
            if hasattr(item, "__dlpack__"):
                return cls(tuple(item.shape), item.dtype, name=name)
            if isinstance(item, Mapping):
                return {key: describe(value, str(key)) for key, value in item.items()}
            if isinstance(item, list | tuple):
                make = getattr(item, "_make", type(item))
                return make([describe(value, None) for value in item])
            return item

        return describe(tensors, None)

    def _key(self) -> tuple[object, ...]:
        return tuple(map(_outline, self.shape)), self.dtype, self.name

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorSpec) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

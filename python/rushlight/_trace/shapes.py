"""Reading `dynamic_shapes`, in the format of `torch.export`, and making symbols of its Dims."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from inspect import Parameter, Signature
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from rushlight._errors import ArgumentError
from rushlight._ir.sizes import Int, Size, hint
from rushlight._ir.values import Graph

# The size at which a TensorSpec's Dim is recorded, if its range allows.
_LIKELY_SIZE = 7


def by_parameter(wanted: Any, given: Mapping[str, Any], signature: Signature) -> dict[Any, Any]:
    """Arguments that `**kwargs` gathers may be named directly too, as the examples name them."""
    gatherers = [n for n in given if signature.parameters[n].kind is Parameter.VAR_KEYWORD]
    if gatherers and isinstance(wanted, Mapping) and gatherers[0] not in wanted:
        gathered = given[gatherers[0]]
        inner = {key: part for key, part in wanted.items() if key in gathered}
        outer = {key: part for key, part in wanted.items() if key not in gathered}
        wanted = outer | {gatherers[0]: inner}
    return by_part(wanted, list(given), "")


def by_part(wanted: Any, keys: list[Any], path: str) -> dict[Any, Any]:
    """What is wanted of each part of a container. One that is not named is static."""
    whose = f"'{path}'" if path else "the examples"
    if wanted is None:
        return {}
    if isinstance(wanted, Mapping):
        if unknown := [key for key in wanted if key not in keys and wanted[key] is not None]:
            raise ArgumentError(
                f"dynamic_shapes names {unknown[0]!r}, which is not among those of {whose}: {keys}"
            )
        return dict(wanted)
    if not isinstance(wanted, tuple | list) or len(wanted) != len(keys):
        raise ArgumentError(
            f"dynamic_shapes for {whose} must be a dict or have one entry for each of {keys}, "
            f"unlike {wanted!r}"
        )
    return dict(zip(keys, wanted, strict=True))


def check_unused(wanted: Any, value: object, path: str) -> None:
    if wanted is not None and type(value) is not int:
        raise ArgumentError(
            f"dynamic_shapes gives {wanted!r} for '{path}', which is {value!r} and not a tensor"
        )


def _hint_kind(size: Any) -> str | None:
    """AUTO, DYNAMIC or STATIC for one of the Dims that have no name."""
    return getattr(getattr(size, "type", None), "name", None)


def of_size(wanted: Any, example: int, where: str) -> Any:
    """A Dim, or None if the size is fixed."""
    if wanted is None or _hint_kind(wanted) == "STATIC":
        return None
    fixed = getattr(wanted, "value", wanted)
    if isinstance(fixed, int):
        if fixed != example:
            raise ArgumentError(f"dynamic_shapes gives {fixed} for {where}, which is {example}")
        return None
    if not (_hint_kind(wanted) or isinstance(wanted, torch.export.Dim)):
        raise ArgumentError(
            f"dynamic_shapes gives {wanted!r} for {where}; it takes a torch.export.Dim, or None"
        )
    return wanted


def _by_axis(wanted: Any, rank: int, path: str) -> list[Any]:
    if isinstance(wanted, Mapping):
        for axis in wanted:
            if not isinstance(axis, int) or not -rank <= axis < rank:
                raise ArgumentError(
                    f"dynamic_shapes names axis {axis!r} of '{path}', which has {rank} axes"
                )
        return [wanted.get(axis, wanted.get(axis - rank)) for axis in range(rank)]
    if wanted is not None and not (isinstance(wanted, tuple | list) and len(wanted) == rank):
        raise ArgumentError(
            f"dynamic_shapes for '{path}' must be a dict of axes, or have an entry for each of its "
            f"{rank} axes, unlike {wanted!r}"
        )
    return list(wanted or [None] * rank)


def of_tensor(wanted: Any, shape: Sequence[int], path: str) -> tuple[Any, ...]:
    return tuple(
        of_size(size, shape[axis], f"axis {axis} of '{path}'")
        for axis, size in enumerate(_by_axis(wanted, len(shape), path))
    )


def of_spec(wanted: Any, shape: Sequence[Any], path: str) -> tuple[tuple[Any, ...], list[int]]:
    """A spec's Dims, and a shape to record it at."""
    example = [size if isinstance(size, int) else likely_size(size) for size in shape]
    named = _by_axis(wanted, len(shape), path)
    merged = [own if other is None else other for own, other in zip(shape, named, strict=True)]
    return of_tensor(merged, example, path), example


def of_batch(path: str, *, is_ragged: bool) -> tuple[Any, Any]:
    """Dims for a BatchTensor's rows and offsets. PyTorch's own would import SymPy for the sum."""
    word = "".join(c if c.isalnum() else "_" for c in path)
    rows, examples = (
        SimpleNamespace(__name__=f"{word}_{what}", min=0, max=None, is_implied=True)
        for what in ("rows", "examples")
    )
    offsets = SimpleNamespace(__name__=f"{examples.__name__} + 1", root=examples, fn=(1).__add__)
    return rows if is_ragged else examples, offsets


def _bounds(dim: Any) -> tuple[int, int | None]:
    return dim.min or 0, dim.max if isinstance(dim.max, int) else None


def _linear(dim: Any) -> tuple[Any, int, int]:
    """A Dim as `root * scale + shift`."""
    if not hasattr(dim, "root"):
        return dim, 1, 0
    return dim.root, dim.fn(1) - dim.fn(0), dim.fn(0)


def likely_size(dim: Any) -> int:
    root, scale, shift = _linear(dim)
    least, most = _bounds(root)
    size = max(least, _LIKELY_SIZE)
    return (size if most is None else min(size, most)) * scale + shift


class Symbol(NamedTuple):
    size: Size
    where: str  # the first axis that has it
    bounds: tuple[int, int | None]
    kind: str | None  # AUTO or DYNAMIC, or None if it has a name of its own


class Symbols:
    """Those of one recording, by name."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.by_name: dict[str, Symbol] = {}

    def size(self, dim: Any, example: int, name: str, axis: int | None, *, is_int: bool) -> Int:
        if dim is None:
            return example
        where = f"'{name}'" if is_int else f"axis {axis} of '{name}'"
        root, scale, shift = _linear(dim)
        label = self._new_label(name, axis) if _hint_kind(root) else root.__name__
        least, most = bounds = _bounds(root)
        value, left = divmod(example - shift, scale)
        if left or value < least or (most is not None and value > most):
            span = f"{label} from {least} {'up' if most is None else f'to {most}'}"
            form = "" if dim is root else f"{dim.__name__} with "
            raise ArgumentError(f"{where} is {example} in the example, which is not {form}{span}")
        if label not in self.by_name:
            native = self._graph.native
            size = Size(native, native.symbol(value, least, is_int, most, label))
            kind = "DYNAMIC" if hasattr(root, "is_implied") else _hint_kind(root)
            self.by_name[label] = Symbol(size, where, bounds, kind)
        symbol = self.by_name[label]
        if symbol.bounds != bounds:
            raise ArgumentError(f"two Dims are named {label!r}, and their ranges differ")
        if hint(symbol.size) != value:
            raise ArgumentError(
                f"{symbol.where} and {where} share the Dim {label!r}, but the examples make it "
                f"{hint(symbol.size)} and {value}"
            )
        return symbol.size if dim is root else symbol.size * scale + shift

    def _new_label(self, name: str, axis: int | None) -> str:
        label = "".join(c if c.isalnum() else "_" for c in name)
        label += "" if axis is None else f"_{axis}"
        while label in self.by_name:
            label += "_"
        return label

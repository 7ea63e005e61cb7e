"""Reading `precision` and `keep_fp32`, and finding the weights that the second stands for."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from enum import IntEnum
from fnmatch import fnmatchcase
from typing import NamedTuple, TypeAlias, TypeGuard

import torch
from torch import Tensor
from torch.nn import Module

from rushlight._errors import ArgumentError

PrecisionName: TypeAlias = str | torch.dtype

_NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16", torch.int8: "int8"}


class Use(IntEnum):
    """The values of `tensor_use` that a tensor can have."""

    PARAMETER = 1
    WEIGHT = 2
    KEPT = 3
    ARGUMENT = 4
    DATA = 5


class Precision(NamedTuple):
    name: str
    kept: tuple[object, ...]  # the entries of `keep_fp32`

    @property
    def globs(self) -> list[str]:
        return [entry for entry in self.kept if isinstance(entry, str)]

    @property
    def classes(self) -> tuple[type[Module], ...]:
        return tuple(entry for entry in self.kept if _is_module_class(entry))

    @property
    def instances(self) -> list[Module]:
        return [entry for entry in self.kept if isinstance(entry, Module)]


def choose(precision: object, keep_fp32: object) -> Precision | None:
    is_many = isinstance(keep_fp32, Iterable) and not isinstance(keep_fp32, str | Module | Tensor)
    kept = tuple(keep_fp32) if is_many else (keep_fp32,)  # type: ignore[arg-type]
    for entry in kept:
        if not (isinstance(entry, str | Module) or _is_module_class(entry)):
            raise ArgumentError(
                "keep_fp32 takes modules, their classes, and their names or globs for those, not "
                f"a {type(entry).__name__}"
            )
    if precision is None:
        if kept:
            raise ArgumentError('keep_fp32 needs a precision; "fp32" keeps everything so')
        return None
    name = _NAMES.get(precision) if isinstance(precision, torch.dtype) else precision
    if not (isinstance(name, str) and name in _NAMES.values()):
        raise ArgumentError(
            f'precision={precision!r} is none of None, "fp32", "bf16", "fp16", "int8" and the '
            "matching dtypes"
        )
    return Precision(name, kept)


def _is_module_class(entry: object) -> TypeGuard[type[Module]]:
    return isinstance(entry, type) and issubclass(entry, Module)


def matching(globs: Iterable[str], names: Iterable[str]) -> set[str]:
    """The names that a glob matches, or that lie within one that it does. Each must match some."""
    known, found = [name for name in names if name], set()
    for glob in globs:
        patterns = glob, f"{glob}.*"
        matches = {
            name
            for name in known
            if name == glob
            or name.startswith(f"{glob}.")
            or any(fnmatchcase(name, pattern) for pattern in patterns)
        }
        if not matches:
            raise ArgumentError(
                f"keep_fp32: there is no submodule or weight {glob!r}{_advice(glob, known)}"
            )
        found |= matches
    return found


def _advice(glob: str, known: list[str]) -> str:
    import difflib

    owners = [name.rpartition(".")[0] for name in known if "." in name]
    close = difflib.get_close_matches(glob, sorted({*known, *owners}), n=1)
    return f"; did you mean {close[0]!r}?" if close else ""


def named_weights(module: Module) -> dict[str, Tensor]:
    """A tied weight comes under each of its names."""
    return {
        **dict(module.named_parameters(remove_duplicate=False)),
        **dict(module.named_buffers(remove_duplicate=False)),
    }


def tensors_of(module: Module) -> Iterator[Tensor]:
    """With those in plain attributes, where pruning and weight norm put the weight."""
    yield from named_weights(module).values()
    for part in module.modules():
        yield from (each for each in vars(part).values() if type(each) is Tensor)


def places_of(tensors: Iterable[Tensor]) -> set[int]:
    return set(map(place_of, tensors)) - {0}


def place_of(tensor: Tensor) -> int:
    """Tied weights have one place, as do a parameter and its alias. It is 0 if there is none."""
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and torch._C._has_storage(tensor)
    return torch._C.TensorBase.data_ptr(tensor) if is_plain else 0


def use_of(tensor: Tensor, kept: set[int], *, is_argument: bool = False) -> Use:
    """A tensor of many axes that is no parameter is more likely a cache than a weight."""
    if place_of(tensor) in kept:
        return Use.KEPT
    if isinstance(tensor, torch.nn.Parameter):
        return Use.PARAMETER
    return Use.ARGUMENT if is_argument or tensor.ndim > 2 else Use.WEIGHT

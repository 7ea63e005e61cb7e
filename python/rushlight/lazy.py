"""Lazy tensors: operators only record, and are compiled together when a value is needed."""

import typing as _typing

import torch as _torch

from rushlight import _native
from rushlight._errors import ArgumentError as _ArgumentError
from rushlight._lazy import dispatch as _dispatch
from rushlight._lazy import modules as _modules
from rushlight._lazy import optimisers as _optimisers
from rushlight._lazy import syncing as _syncing
from rushlight._lazy import tensor as _tensor
from rushlight._lazy.syncing import report

__all__ = ["is_lazy", "materialize", "report", "sync", "to_dot", "to_text", "wrap"]

_Module = _typing.TypeVar("_Module", bound=_torch.nn.Module)

_dispatch.connect()
_optimisers.connect()


@_typing.overload
def wrap(value: _torch.Tensor) -> _torch.Tensor: ...
@_typing.overload
def wrap(value: _Module) -> _Module: ...
def wrap(value: _torch.Tensor | _torch.nn.Module) -> _torch.Tensor | _torch.nn.Module:
    """Give a lazy copy of a tensor, or make a module's parameters and buffers lazy in place.

    The copy of a leaf is a new leaf, with the same `requires_grad`. The gradient of any other copy
    flows back to its original. A tensor that is lazy already is returned as it is.
    """
    if isinstance(value, _torch.nn.Module):
        _modules.make_lazy(value)
        return value
    _check_tensor("wrap", value)
    if is_lazy(value):
        return value
    _modules.check_wrappable(value, "the tensor")
    if not value.is_leaf:
        return _tensor.crossed(value, "wrap()")
    copy = _tensor.lazy_copy(value).requires_grad_(value.requires_grad)
    return _torch.nn.Parameter(copy, copy.requires_grad) if _tensor.is_parameter(value) else copy


@_typing.overload
def materialize(value: _torch.Tensor) -> _torch.Tensor: ...
@_typing.overload
def materialize(value: _Module) -> _Module: ...
def materialize(value: _torch.Tensor | _torch.nn.Module) -> _torch.Tensor | _torch.nn.Module:
    """Give a plain copy of a lazy tensor, or make a module's tensors plain again in place.

    Gradients flow back through the copy. A tensor that is plain already is returned as it is.
    """
    if isinstance(value, _torch.nn.Module):
        _modules.make_plain(value)
        return value
    _check_tensor("materialize", value)
    return _tensor.materialized(value, "materialize()")


def is_lazy(value: object) -> bool:
    """Tell whether this is a lazy tensor, or a module that holds one, computed yet or not."""
    if isinstance(value, _torch.nn.Module):
        return any(map(is_lazy, (*value.parameters(), *value.buffers())))
    return type(value) is _tensor.LazyTensor


def sync() -> None:
    """Compute every lazy tensor that is still in use, in one run."""
    _syncing.compute(None, "sync()")


def to_text(*tensors: _torch.Tensor) -> str:
    """Show what is pending for these lazy tensors, in the graph's text form. It runs nothing."""
    return _pending("to_text", tensors).to_text(True)


def to_dot(*tensors: _torch.Tensor) -> str:
    """Show the same as `to_text`, as a picture for Graphviz."""
    return _pending("to_dot", tensors).to_dot(tuple(f"output {n}" for n in range(len(tensors))))


def _check_tensor(taker: str, value: object) -> None:
    if not isinstance(value, _torch.Tensor):
        raise _ArgumentError(f"{taker} takes a tensor or a module, not a {type(value).__name__}")


def _pending(taker: str, tensors: tuple[_torch.Tensor, ...]) -> _native.Graph:
    views = [t._view for t in tensors if type(t) is _tensor.LazyTensor]
    if not views or len(views) != len(tensors):
        given = ", ".join(type(t).__name__ for t in tensors) or "none"
        raise _ArgumentError(f"{taker} takes one lazy tensor or more, and was given {given}")
    return _native.lazy_graph(views)

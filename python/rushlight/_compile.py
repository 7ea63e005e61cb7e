"""`compile`, and its options."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar, overload

import torch

from rushlight._cache import Cache
from rushlight._errors import ArgumentError, check_callable
from rushlight._function import CompiledFunction, Options
from rushlight._module import compile_module, state_of
from rushlight._precision.choice import PrecisionName, choose

Compilable = TypeVar("Compilable", bound=Callable[..., Any])


def cache_of(compiled: object) -> Cache:
    """The cache of a compiled function, method or module, or of a module's compiled `forward`."""
    found = compiled
    if isinstance(found, torch.nn.Module):
        state = state_of(found)
        found = state.compiled if state else found.forward
    found = getattr(found, "__func__", found)
    if not isinstance(found, CompiledFunction):
        raise ArgumentError(
            f"expected a result of rushlight.compile or batch, not a {type(compiled).__name__}"
        )
    return found._cache


@overload
def compile(
    model: Compilable,
    *,
    dynamic: bool | None = ...,
    freeze: bool = ...,
    precision: PrecisionName | None = ...,
    keep_fp32: Iterable[object] = ...,
    exclude: Iterable[object] = ...,
    fullgraph: bool = ...,
) -> Compilable: ...


@overload
def compile(
    model: None = ...,
    *,
    dynamic: bool | None = ...,
    freeze: bool = ...,
    precision: PrecisionName | None = ...,
    keep_fp32: Iterable[object] = ...,
    exclude: Iterable[object] = ...,
    fullgraph: bool = ...,
) -> Callable[[Compilable], Compilable]: ...


def compile(
    model: Callable[..., Any] | None = None,
    *,
    dynamic: bool | None = None,
    freeze: bool = False,
    precision: PrecisionName | None = None,
    keep_fp32: Iterable[object] = (),
    exclude: Iterable[object] = (),
    fullgraph: bool = False,
) -> Any:
    """Compile a module, a method or a function. Without one, return a decorator.

    Nothing happens until the first call, which records the function and compiles it. A compiled
    module shares its parameters and attributes with the original, which stays eager.

    Args:
        model: What to compile.
        dynamic: None makes a size symbolic once it has changed, True makes the arguments' sizes
            symbolic from the start, and False compiles each shape by itself.
        freeze: Take a snapshot of the parameters and buffers at the first call, and fold and
            repack it. Otherwise each call reads the live weights.
        precision: "bf16", "fp16", "int8" or "fp32", or the matching dtype, for the weights of
            products and for embedding tables. All else is then computed in fp32, and inputs and
            outputs keep their dtypes. None keeps the model's dtypes throughout.
        keep_fp32: Modules that the precision leaves alone: names, globs, classes or instances.
        exclude: What to leave to PyTorch: operators such as `torch.ops.aten.sin`, module classes,
            and names of submodules.
        fullgraph: Raise an error instead of leaving an operator or a call to PyTorch.

    """
    if dynamic not in (None, True, False):
        raise ArgumentError(f"dynamic must be None, True or False, not {dynamic!r}")
    is_many = (
        isinstance(exclude, Iterable) and not isinstance(exclude, str) and not callable(exclude)
    )
    excluded = tuple(exclude) if is_many else (exclude,)
    options = Options(dynamic, freeze, excluded, fullgraph, choose(precision, keep_fp32))

    def decorate(target: Callable[..., Any]) -> Callable[..., Any]:
        if isinstance(target, torch.nn.Module):
            return compile_module(target, options)
        check_callable("compile", target)
        return CompiledFunction(target, options)

    return decorate if model is None else decorate(model)

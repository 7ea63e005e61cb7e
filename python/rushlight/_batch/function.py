"""`batch`, and the functions and modules that it gives."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar, overload

import torch

from rushlight._batch import arguments
from rushlight._batch.cache import BatchCache
from rushlight._batch.nesting import call_inside
from rushlight._batch.recording import Subject
from rushlight._capture.patches import active_recorder
from rushlight._errors import check_callable
from rushlight._function import CompiledFunction
from rushlight._module import Link, link_of, make_twin
from rushlight._precision.choice import Precision, PrecisionName, choose
from rushlight._precision.recordings import Policy

ModuleType = TypeVar("ModuleType", bound=torch.nn.Module)


class Options(NamedTuple):
    in_dims: Any
    fullgraph: bool
    precision: Precision | None


class BatchedFunction:
    """Has the function's signature, name and docstring, and binds to an instance as it would."""

    __slots__ = ("__dict__", "__weakref__", "_cache", "_options")
    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        if isinstance(function, BatchedFunction | CompiledFunction):
            function = function.__wrapped__
        owner = getattr(function, "__self__", function)
        module = owner if isinstance(owner, torch.nn.Module) else None
        policy = options.precision and Policy(options.precision, module)
        self._cache = BatchCache(Subject(function, module, policy), fullgraph=options.fullgraph)
        self._options = options
        functools.update_wrapper(self, function, updated=())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        cache, in_dims = self._cache, self._options.in_dims
        if in_dims is not None:
            is_named = not isinstance(in_dims, int) and len(in_dims) == len(args)
            first = int(cache.subject.has_self and not is_named)
            args = (*args[:first], *arguments.mapped(args[first:], in_dims))
        if torch.compiler.is_dynamo_compiling():  # which must not follow a recording
            return torch.compiler.disable(cache.call)(args, kwargs)
        if recorder := active_recorder():
            return call_inside(recorder, self, cache, args, kwargs)
        return cache.call(args, kwargs)

    def __set_name__(self, _owner: type, _name: str) -> None:
        if isinstance(self.__wrapped__, types.FunctionType):
            subject = dataclasses.replace(self._cache.subject, has_self=True)
            self._cache = BatchCache(subject, fullgraph=self._options.fullgraph)

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        if instance is None or not isinstance(self.__wrapped__, types.FunctionType):
            return self
        return types.MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        name = getattr(self, "__qualname__", "")
        found = functools.reduce(
            lambda owner, part: getattr(owner, part, None),
            name.split("."),
            inspect.getmodule(self.__wrapped__),
        )
        return name if found is self else (BatchedFunction, (self.__wrapped__, self._options))  # type: ignore[comparison-overlap]

    def __repr__(self) -> str:
        return f"<batched {self.__wrapped__!r}>"


class BatchLink(Link):
    """Calling a batched module calls the original on each example, hooks and all."""

    __slots__ = ("call",)

    def __init__(self, original: torch.nn.Module, options: Options) -> None:
        self.original = original
        self.call = BatchedFunction(original, options)
        self.forward = BatchedFunction(original.forward, options)
        self.__wrapped__ = self.call, self.forward, original

    def caller(self, _module: torch.nn.Module) -> Callable[..., Any]:
        return self.call

    def recipe(self) -> tuple[Callable[..., torch.nn.Module], object]:
        return _batch_module, self.call._options


def _batch_module(original: torch.nn.Module, options: Options) -> torch.nn.Module:
    while earlier := link_of(original):
        original = earlier.original
    return make_twin(BatchLink(original, options))


def batch_cache_of(batched: object) -> BatchCache | None:
    """That of a batched function, method or module, or of a module's batched `forward`."""
    found = batched
    if isinstance(found, torch.nn.Module):
        link = link_of(found)
        found = link.call if isinstance(link, BatchLink) else found.forward
    found = getattr(found, "__func__", found)
    return found._cache if isinstance(found, BatchedFunction) else None


@overload
def batch(
    model: ModuleType,
    *,
    in_dims: Any = ...,
    precision: PrecisionName | None = ...,
    keep_fp32: Iterable[object] = ...,
    fullgraph: bool = ...,
) -> ModuleType: ...


@overload
def batch(
    model: Callable[..., Any],
    *,
    in_dims: Any = ...,
    precision: PrecisionName | None = ...,
    keep_fp32: Iterable[object] = ...,
    fullgraph: bool = ...,
) -> Callable[..., Any]: ...


@overload
def batch(
    model: None = ...,
    *,
    in_dims: Any = ...,
    precision: PrecisionName | None = ...,
    keep_fp32: Iterable[object] = ...,
    fullgraph: bool = ...,
) -> Callable[[Callable[..., Any]], Callable[..., Any]]: ...


def batch(
    model: Callable[..., Any] | None = None,
    *,
    in_dims: Any = None,
    precision: PrecisionName | None = None,
    keep_fp32: Iterable[object] = (),
    fullgraph: bool = False,
) -> Any:
    """Make a module, a method or a function for one example run on a batch, with no padding.

    BatchTensor arguments are batched, and all others are shared. The result is what a loop over
    the examples gives, with a BatchTensor for each tensor and number. A batched module shares its
    parameters and attributes with the original. Without a model, return a decorator.

    Args:
        model: What to batch. Its `if`, `while` and `for` may depend on the example.
        in_dims: The axes of plain positional tensors that run over the examples, as `torch.vmap`
            takes them.
        precision: "bf16", "fp16", "int8" or "fp32", or the matching dtype, as in `compile`.
        keep_fp32: Modules that the precision leaves alone: names, globs, classes or instances.
        fullgraph: Raise an error instead of leaving an operator or the loop to PyTorch.

    """
    arguments.check_in_dims(in_dims)
    options = Options(in_dims, fullgraph, choose(precision, keep_fp32))

    def decorate(target: Callable[..., Any]) -> Callable[..., Any]:
        if isinstance(target, torch.nn.Module):
            return _batch_module(target, options)
        check_callable("batch", target)
        return BatchedFunction(target, options)

    return decorate if model is None else decorate(model)

"""`compile`, and the functions and modules that it returns."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar, overload

import torch

from rushlight._cache import Cache
from rushlight._capture.exclusion import Exclusion
from rushlight._capture.lessons import Lessons
from rushlight._capture.recording import Subject
from rushlight._capture.snapshot import Snapshot
from rushlight._errors import Error, UnsupportedError

Compilable = TypeVar("Compilable", bound=Callable[..., Any])


class OptionError(Error, TypeError, ValueError):
    """An argument of `compile` is not one that it takes."""


class Options(NamedTuple):
    dynamic: bool | None
    freeze: bool
    exclude: Any
    fullgraph: bool


class CompiledFunction:
    """Has the function's signature, name and docstring, and binds to an instance as it would."""

    __slots__ = ("__dict__", "__weakref__", "_cache", "_options")
    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        owner = getattr(function, "__self__", None)
        module = owner if isinstance(owner, torch.nn.Module) else None
        subject = Subject(
            function,
            module,
            Exclusion(options.exclude, module),
            Lessons(options.dynamic),
            Snapshot() if options.freeze else None,
        )
        self._cache = Cache(subject, fullgraph=options.fullgraph)
        self._options = options
        functools.update_wrapper(self, function, updated=())

    @property
    def __call__(self) -> Callable[..., Any]:  # spares each call a frame
        return self._cache.call

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        if instance is None or not isinstance(self.__wrapped__, types.FunctionType):
            return self
        return types.MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        name = getattr(self, "__qualname__", "")
        found = inspect.getmodule(self.__wrapped__)
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else (CompiledFunction, (self.__wrapped__, self._options))  # type: ignore[comparison-overlap]

    def __repr__(self) -> str:
        return f"<compiled {self.__wrapped__!r}>"


class _Forward:
    """A compiled module's `forward`, which one in the `__dict__` that it shares cannot hide."""

    def __init__(self, original: Callable[..., Any]) -> None:
        self._original = original

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        if module is None:
            return self._original
        try:
            return module._rushlight.forward
        except AttributeError:  # an instance that the class made itself, as Sequential's slices are
            return types.MethodType(self._original, module)

    def __set__(self, module: Any, forward: Callable[..., Any]) -> None:
        module._rushlight.forward = forward


class _State:
    """What a compiled module does not share with its original."""

    __slots__ = ("compiled", "forward", "original")

    def __init__(self, original: torch.nn.Module, compiled: CompiledFunction) -> None:
        self.original = original
        self.compiled = compiled
        self.forward: Callable[..., Any] = compiled

    @property
    def __wrapped__(self) -> CompiledFunction:
        """Leads an enclosing recording to all that `forward` can read."""
        return self.compiled


def _reduce_module(module: Any, _protocol: int) -> tuple[Any, ...]:
    state = module._rushlight
    return _compile_module, (state.original, state.compiled._options)


@functools.cache
def _compiled_class(kind: type) -> type:
    """A subclass under the same name, whose other methods therefore call the compiled `forward`."""
    members = {
        "__slots__": ("_rushlight",),
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "__doc__": kind.__doc__,
        "__reduce_ex__": _reduce_module,
        "__deepcopy__": None,
        "forward": _Forward(kind.forward),  # type: ignore[attr-defined]
    }
    return types.new_class(kind.__name__, (kind,), exec_body=lambda body: body.update(members))


def _compile_module(original: torch.nn.Module, options: Options) -> torch.nn.Module:
    state = _state_of(original)
    original = state.original if state else original
    kind: type = type(original)
    module: torch.nn.Module = object.__new__(_compiled_class(kind))
    # One dict for both: a weight, a flag or a hook that is set on either is set on the other.
    object.__setattr__(module, "__dict__", original.__dict__)
    compiled = CompiledFunction(_uncompiled(original.forward), options)
    object.__setattr__(module, "_rushlight", _State(original, compiled))
    return module


def _state_of(module: object) -> _State | None:
    state = getattr(module, "_rushlight", None) if isinstance(module, torch.nn.Module) else None
    return state if isinstance(state, _State) else None


def _uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return function.__wrapped__ if isinstance(function, CompiledFunction) else function


def cache_of(compiled: object) -> Cache:
    """The cache of a compiled function, method or module, or of a module's compiled `forward`."""
    found = compiled
    if isinstance(found, torch.nn.Module):
        state = _state_of(found)
        found = state.compiled if state else found.forward
    found = getattr(found, "__func__", found)
    if not isinstance(found, CompiledFunction):
        raise OptionError(
            f"expected a result of rushlight.compile, not a {type(compiled).__name__}"
        )
    return found._cache


@overload
def compile(
    model: Compilable,
    *,
    dynamic: bool | None = ...,
    freeze: bool = ...,
    precision: None = ...,
    exclude: Iterable[object] = ...,
    fullgraph: bool = ...,
) -> Compilable: ...


@overload
def compile(
    model: None = ...,
    *,
    dynamic: bool | None = ...,
    freeze: bool = ...,
    precision: None = ...,
    exclude: Iterable[object] = ...,
    fullgraph: bool = ...,
) -> Callable[[Compilable], Compilable]: ...


def compile(
    model: Callable[..., Any] | None = None,
    *,
    dynamic: bool | None = None,
    freeze: bool = False,
    precision: None = None,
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
        precision: None, which keeps the model's dtypes.
        exclude: What to leave to PyTorch: operators such as `torch.ops.aten.sin`, module classes,
            and names of submodules.
        fullgraph: Raise an error instead of leaving an operator or a call to PyTorch.

    """
    if precision is not None:
        raise UnsupportedError(
            f"precision={precision!r} is not supported; None keeps the model's dtypes"
        )
    if dynamic not in (None, True, False):
        raise OptionError(f"dynamic must be None, True or False, not {dynamic!r}")
    is_many = (
        isinstance(exclude, Iterable) and not isinstance(exclude, str) and not callable(exclude)
    )
    options = Options(dynamic, freeze, tuple(exclude) if is_many else (exclude,), fullgraph)

    def decorate(target: Callable[..., Any]) -> Callable[..., Any]:
        if isinstance(target, torch.nn.Module):
            return _compile_module(target, options)
        if not callable(target) or isinstance(target, type):
            raise OptionError(f"compile takes a module, a method or a function, not {target!r}")
        return CompiledFunction(_uncompiled(target), options)

    return decorate if model is None else decorate(model)

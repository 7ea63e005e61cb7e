"""Calling a module's hooks on real objects, as `Module.__call__` does around `forward`."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch.nn import Module
from torch.nn.modules import module as everywhere
from torch.utils.hooks import BackwardHook

from rushlight._capture.kinds import Token

Hook = Callable[..., Any]

# Such a hook belongs to the last operator's own node in autograd, which a native leg does not have.
PARTIAL_HOOK = "a module has a hook from register_backward_hook"


class Place(NamedTuple):
    """All that a recording depends on of the hooks around one `forward`, global ones included."""

    before: bool = False
    before_takes_kwargs: bool = False
    # Whether any hook is in each gap: before, between and after the forward hooks that are traced.
    after: tuple[bool, ...] = (False,)
    after_takes_kwargs: bool = False
    always: bool = False
    backward: bool = False
    partial_backward: bool = False  # from register_backward_hook


class Link(Token):
    """Joins the two ends of a module's backward hooks."""

    __slots__ = ("hook",)

    def __init__(self, hook: BackwardHook) -> None:
        self.hook = hook


def _is_traced(module: Module, traced: Collection[CodeType], key: int, hook: Hook) -> bool:
    return (
        getattr(hook, "__code__", None) in traced
        and key not in module._forward_hooks_with_kwargs
        and key not in module._forward_hooks_always_called
    )


def traced_hooks(traced: Collection[CodeType], module: Module) -> tuple[Hook, ...]:
    hooks = module._forward_hooks.items()
    return tuple(hook for key, hook in hooks if _is_traced(module, traced, key, hook))


def _gaps(traced: Collection[CodeType], module: Module) -> list[list[tuple[int, Hook]]]:
    gaps = [list(everywhere._global_forward_hooks.items())]
    if not traced:
        return [[*gaps[0], *module._forward_hooks.items()]]
    for key, hook in module._forward_hooks.items():
        if _is_traced(module, traced, key, hook):
            gaps.append([])
        else:
            gaps[-1].append((key, hook))
    return gaps


def _takes_kwargs(module: Module, key: int) -> bool:
    return (
        key in module._forward_hooks_with_kwargs
        or key in everywhere._global_forward_hooks_with_kwargs
    )


def _is_always_called(module: Module, key: int) -> bool:
    return (
        key in module._forward_hooks_always_called
        or key in everywhere._global_forward_hooks_always_called
    )


def place_of(traced: Collection[CodeType], module: Module) -> Place:
    gaps = _gaps(traced, module)
    keys = [key for gap in gaps for key, _ in gap]
    full, partial = module._get_backward_hooks()
    return Place(
        before=bool(module._forward_pre_hooks or everywhere._global_forward_pre_hooks),
        before_takes_kwargs=bool(module._forward_pre_hooks_with_kwargs),
        after=tuple(map(bool, gaps)),
        after_takes_kwargs=any(_takes_kwargs(module, key) for key in keys),
        always=any(_is_always_called(module, key) for key in keys),
        backward=bool(full or module._get_backward_pre_hooks()),
        partial_backward=bool(partial),
    )


def call_pre_hooks(
    module: Module, args: tuple[Any, ...], kwargs: dict[str, Any] | None
) -> tuple[tuple[Any, ...], dict[str, Any] | None]:
    hooks = everywhere._global_forward_pre_hooks | module._forward_pre_hooks
    for key, hook in hooks.items():
        if key not in module._forward_pre_hooks_with_kwargs:
            if (new := hook(module, args)) is not None:
                args = new if isinstance(new, tuple) else (new,)
        elif (new := hook(module, args, kwargs)) is not None:
            if not isinstance(new, tuple) or len(new) != 2:
                raise RuntimeError(
                    "forward pre-hook must return None or a tuple of (new_args, new_kwargs), "
                    f"but got {new}."
                )
            args, kwargs = new
    return args, kwargs


def call_before(
    module: Module, args: tuple[Any, ...], kwargs: dict[str, Any] | None
) -> tuple[tuple[Any, ...], dict[str, Any] | None, Link | None]:
    """Run the pre-hooks, and tie the backward hooks to the arguments that come of them."""
    full, _ = module._get_backward_hooks()
    early = module._get_backward_pre_hooks()
    args, kwargs = call_pre_hooks(module, args, kwargs)
    if not (full or early) or not torch.is_grad_enabled():
        return args, kwargs, None
    link = Link(BackwardHook(module, full, early))
    return link.hook.setup_input_hook(args), kwargs, link


class Call(NamedTuple):
    module: Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any] | None  # if a hook takes them

    def show(self, key: int, hook: Hook, result: Any) -> Any:
        module, args, kwargs = self
        takes_kwargs = _takes_kwargs(module, key)
        new = hook(module, args, kwargs, result) if takes_kwargs else hook(module, args, result)
        return result if new is None else new


def call_after(
    traced: Collection[CodeType], gap: int, call: Call, result: Any, link: Link | None
) -> Any:
    """Run the forward hooks of one gap. With a link, tie the backward hooks to the result."""
    called = set()
    try:
        for key, hook in _gaps(traced, call.module)[gap]:
            called.add(key)
            result = call.show(key, hook, result)
        if link is None:
            return result
        if not isinstance(result, torch.Tensor | tuple):
            warnings.warn(
                "For backward hooks to be called, module output should be a Tensor or a tuple of "
                f"Tensors but received {type(result)}",
                stacklevel=2,
            )
        return link.hook.setup_output_hook(result)
    except Exception:
        called.update(key for early in _gaps(traced, call.module)[:gap] for key, _ in early)
        call_after_error(call, result, called)
        raise


def call_around(
    module: Module, forward: Hook, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Call a module with all its hooks, and with another `forward`."""
    try:
        args, keywords, link = call_before(module, args, kwargs)
        kwargs = keywords or {}
        result = forward(*args, **kwargs)
    except Exception:
        call_after_error(Call(module, args, kwargs))
        raise
    return call_after((), 0, Call(module, args, kwargs), result, link)


def call_after_error(call: Call, result: Any = None, called: Collection[int] = ()) -> None:
    """Run the hooks that must run whatever happens, and have not."""
    for key, hook in (everywhere._global_forward_hooks | call.module._forward_hooks).items():
        if key not in called and _is_always_called(call.module, key):
            try:
                result = call.show(key, hook, result)
            except Exception as error:  # noqa: BLE001 - the first error is the one to raise
                warnings.warn(
                    "a forward hook with always_call=True raised an exception that was silenced, "
                    f"as another was raised in forward: {error}",
                    stacklevel=2,
                )

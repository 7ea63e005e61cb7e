"""Calls of modules in a trace, whose forward hooks are part of the function."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch.nn import Module
from torch.nn.modules import module as everywhere

from rushlight._capture import hook_calls
from rushlight._capture.hooks import Hooks
from rushlight._capture.trees import tensors_in

if TYPE_CHECKING:
    from rushlight._trace.tracer import Tracer


class TracedHooks(Hooks):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__(tracer)
        self._tracer = tracer
        self._tables: dict[int, tuple[dict[Any, Any], dict[Any, Any]]] = {}
        self.running: list[Module] = []  # the outermost first
        # The attributes that pre-hooks compute for their own module, as `prune` does its weight.
        self.prepared: set[tuple[int, str]] = set()

    def call(self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        has_hooks = self._tracer.watcher.unwatched(self._reach_hooks, module)
        self.running.append(module)
        try:
            if not has_hooks:
                return module.forward(*args, **kwargs)
            return self._call_with_hooks(module, args, kwargs)
        finally:
            self.running.pop()

    def _reach_hooks(self, module: Module) -> bool:
        """So that what they change is noticed and put back."""
        reach = self._tracer.reach
        hooks = [
            *everywhere._global_forward_pre_hooks.values(),
            *everywhere._global_forward_hooks.values(),
            *module._forward_pre_hooks.values(),
            *module._forward_hooks.values(),
        ]
        for hook in hooks:
            reach.visit(reach.checks.constant("a hook", hook), replaceable=False)
        return bool(hooks) or _has_backward_hooks(module)

    def _call_with_hooks(
        self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        before = dict(vars(module))
        args, keywords = hook_calls.call_pre_hooks(module, args, kwargs)
        self.prepared.update(
            (id(vars(module)), name)
            for name, value in vars(module).items()
            if isinstance(value, torch.Tensor) and value is not before.get(name)
        )
        kwargs = keywords or {}
        result = module.forward(*args, **kwargs)
        result = hook_calls.call_after((), 0, hook_calls.Call(module, args, kwargs), result, None)
        if _has_backward_hooks(module):
            tracer = self._tracer
            source = tracer.reach.sources.get(id(module))
            name = source.path.removeprefix("self.") if source else "self"
            what = f"a backward hook of {type(module).__name__ if name == 'self' else name}"
            tracer.leave_out(what, is_backward=True)
            tracer.intercept(tracer.bar, tensors_in(result), what)
        return result

    def keep_tables(self, owner: Any) -> None:
        """Before a hook is added to a module, or its handle removes it."""
        if isinstance(owner, Module):
            tables = [table for name, table in vars(owner).items() if "hooks" in name]
        else:
            tables = [ref() for ref in (owner.hooks_dict_ref, *owner.extra_dict_ref)]
        for table in tables:
            if isinstance(table, dict):
                self._tables.setdefault(id(table), (table, dict(table)))

    def restore_tables(self) -> None:
        for table, entries in self._tables.values():
            table.clear()
            table.update(entries)


def _has_backward_hooks(module: Module) -> bool:
    return any(module._get_backward_hooks()) or bool(module._get_backward_pre_hooks())

"""Weights that a module holds under dotted names, in children that do nothing else."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from rushlight._capture.guards import Source
from rushlight._engine.routes import Route
from rushlight._errors import Error, UnsupportedError, warn

_TABLES = ("_modules", "_parameters", "_buffers")


def _never_called(register: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(register)
    def method(*args: Any, **kwargs: Any) -> Any:
        warn(
            "this hook will never run, since its module only holds the weights of a traced one; "
            "hook the model before tracing it, or use rushlight.compile"
        )
        return register(*args, **kwargs)

    return method


class Weights(torch.nn.Module):
    """What is left of a submodule once it has been traced through."""

    register_forward_hook = _never_called(torch.nn.Module.register_forward_hook)
    register_forward_pre_hook = _never_called(torch.nn.Module.register_forward_pre_hook)
    register_backward_hook = _never_called(torch.nn.Module.register_backward_hook)
    register_full_backward_hook = _never_called(torch.nn.Module.register_full_backward_hook)
    register_full_backward_pre_hook = _never_called(torch.nn.Module.register_full_backward_pre_hook)

    def forward(self, *_args: Any, **_kwargs: Any) -> NoReturn:
        raise UnsupportedError("a child of a traced module holds weights, and cannot be called")


def hold(root: torch.nn.Module, weights: Mapping[str, Tensor], transient: Collection[str]) -> None:
    """The tables are filled directly, since a name may be that of an attribute, as "graph" is."""
    for name, tensor in weights.items():
        *path, leaf = name.split(".")
        module: Any = root
        for part in path:
            if part not in module._modules:
                module._modules[part] = Weights()
                module._modules[part].training = root.training
            module = module._modules[part]
        table = module._parameters if isinstance(tensor, torch.nn.Parameter) else module._buffers
        table[leaf] = tensor
        if name in transient:
            module._non_persistent_buffers_set.add(leaf)


@functools.lru_cache(maxsize=1 << 14)
def _split(name: str) -> tuple[list[str], str]:
    *path, leaf = name.split(".")
    return path, leaf


class Tables:
    """Finds the weights that a module has now, and does not keep the module alive."""

    __slots__ = ("_root",)

    def __init__(self, module: torch.nn.Module) -> None:
        self._root = {name: vars(module)[name] for name in _TABLES}

    def find(self, names: Sequence[str]) -> list[Tensor]:
        found = []
        for name in names:
            path, leaf = _split(name)
            entries = self._root
            try:
                for part in path:
                    entries = entries["_modules"][part].__dict__
                tensor = entries[_table_of(entries, leaf)][leaf]
            except (KeyError, AttributeError):
                tensor = None
            if tensor is None:
                raise Error(f"the weight '{name}' is no longer a parameter or a buffer")
            found.append(tensor)
        return found

    def follow(self, route: Route, names: Sequence[str]) -> list[Source]:
        """Have a route find them in the same way."""
        checks = route.checks
        known = {(): checks.constant("", self._root)} if names else {}
        found = []
        for name in names:
            path, leaf = _split(name)
            key: Any = ()
            for part in path:
                parent, key = key, (*key, part)
                if key not in known:
                    child = route.item(route.item(known[parent], "_modules"), part)
                    known[key] = checks.load("namespace", child, "", vars(child.value), None)
            table = route.item(known[key], _table_of(known[key].value, leaf))
            found.append(route.item(table, leaf))
        return found


def _table_of(entries: dict[str, Any], leaf: str) -> str:
    return "_parameters" if leaf in entries["_parameters"] else "_buffers"

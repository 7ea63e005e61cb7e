"""What optimisers decide from a parameter's device, decided for lazy parameters at each step.

State follows its parameter, as it does to a GPU when it is loaded. And PyTorch's own optimisers use
their fused or list operators, since recording costs by the call and not by the element.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from rushlight._capture.inputs import obstacle
from rushlight._lazy.tensor import LazyTensor, lazy_copy, materialized

_NAMES = "Adadelta Adagrad Adam Adamax AdamW ASGD NAdam RAdam RMSprop Rprop SGD"
_LISTING = frozenset(getattr(torch.optim, name) for name in _NAMES.split())
_FUSING = (torch.optim.Adam, torch.optim.AdamW)
_WIDE = {torch.float32, torch.float64}  # in narrower dtypes, a fused step rounds less often
_SCALARS = ("step", "mu_product", "mu", "eta")  # state that Python reads

_Group = dict[str, Any]

# The options that have been set for a step that has not ended, or that has raised.
_chosen: weakref.WeakKeyDictionary[Optimizer, list[tuple[_Group, str]]]
_chosen = weakref.WeakKeyDictionary()


def _move_state(parameter: torch.Tensor, state: dict[str, Any]) -> None:
    is_lazy = type(parameter) is LazyTensor
    for name, value in state.items():
        if not is_lazy and type(value) is LazyTensor:
            state[name] = materialized(value, "an optimiser's parameter has turned plain")
        elif is_lazy and type(value) is torch.Tensor and name not in _SCALARS:
            is_for_elements = value.dim() > 0 or parameter.dim() == 0
            if is_for_elements and not (value.requires_grad or obstacle(value)):
                state[name] = lazy_copy(value)


def _is_open(group: _Group) -> bool:
    is_unset = group.get("foreach") is None and group.get("fused") is None
    if not (is_unset and set(map(type, group["params"])) == {LazyTensor}):
        return False
    # The other forms have no gradients, and some take no tensor in place of a number.
    kinds = set(map(type, (*group.values(), *group.get("betas", ()))))
    has_tensor = any(issubclass(kind, torch.Tensor) for kind in kinds)
    return not (has_tensor or group.get("differentiable") or group.get("capturable"))


def _form(optimiser: Optimizer, group: _Group) -> str:
    fuses = type(optimiser) in _FUSING and {p.dtype for p in group["params"]} <= _WIDE
    return "fused" if fuses else "foreach"


def _before_step(optimiser: Optimizer, *_call: object) -> None:
    if torch.compiler.is_compiling():
        return
    _after_step(optimiser)
    for parameter, state in optimiser.state.items():
        if isinstance(state, dict):
            _move_state(parameter, state)
    if type(optimiser) in _LISTING and (groups := list(filter(_is_open, optimiser.param_groups))):
        if optimiser not in _chosen:  # a checkpoint is often taken after an interrupted step
            optimiser.register_state_dict_pre_hook(_after_step)
        chosen = _chosen[optimiser] = [(group, _form(optimiser, group)) for group in groups]
        for group, option in chosen:
            group[option] = True


def _after_step(optimiser: Optimizer, *_call: object) -> None:
    if not torch.compiler.is_compiling():
        chosen = _chosen.get(optimiser)
        while chosen:
            group, option = chosen.pop()
            group[option] = None


def connect() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)

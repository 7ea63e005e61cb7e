"""Has PyTorch's optimisers use their list operators on lazy parameters, as they do on a GPU.

Recording costs by the call, and not by the element. PyTorch chooses from the device alone, so its
choice is made for it around each step, and a state dict never shows that.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from rushlight._lazy.tensor import LazyTensor

_NAMES = "Adadelta Adagrad Adam Adamax AdamW ASGD NAdam RAdam RMSprop Rprop SGD"
_LISTING = frozenset(getattr(torch.optim, name) for name in _NAMES.split())

_Group = dict[str, Any]

# The groups that have been changed for a step that has not ended, or that has raised.
_changed: weakref.WeakKeyDictionary[torch.optim.Optimizer, list[_Group]]
_changed = weakref.WeakKeyDictionary()


def _can_list(group: _Group) -> bool:
    is_open = group.get("foreach") is None and group.get("fused") is None
    if not (is_open and all(type(parameter) is LazyTensor for parameter in group["params"])):
        return False
    # The list forms have no gradients, and some take no tensor in place of a number.
    settings = (*group.values(), *group.get("betas", ()))
    return not (group.get("differentiable") or any(map(torch.is_tensor, settings)))


def _before_step(optimiser: torch.optim.Optimizer, *_call: object) -> None:
    if type(optimiser) not in _LISTING or torch.compiler.is_compiling():
        return
    _after_step(optimiser)
    if groups := list(filter(_can_list, optimiser.param_groups)):
        _changed[optimiser] = groups
        for group in groups:
            group["foreach"] = True


def _after_step(optimiser: torch.optim.Optimizer, *_call: object) -> None:
    if not torch.compiler.is_compiling():
        for group in _changed.pop(optimiser, ()):
            group["foreach"] = None


def connect() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)

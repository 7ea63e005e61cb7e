"""What a node may learn from PyTorch's autograd engine about the backward pass that it is in."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

# False within `autograd.grad` and `backward(inputs=...)`, which run only part of the graph.
_runs_every_node: Callable[[], bool] = torch.autograd._is_checkpoint_valid
_will_execute = torch._C._will_engine_execute_node


def is_in_checkpoint() -> bool:
    """Whether what a node saves now is dropped, and made again by a second call."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


def wanted_inputs(node: Any) -> tuple[bool, ...] | None:
    """Whether this pass uses the gradient of each of the node's inputs. None if it uses all."""
    if _runs_every_node():
        return None
    return tuple([_is_wanted(following) for following, _ in node.next_functions])


def _is_wanted(node: Any) -> bool:
    try:
        return node is not None and _will_execute(node)
    except RuntimeError:  # it does not answer for a leaf whose gradient `autograd.grad` returns
        return True

"""Asking PyTorch whether it accepts an operator's arguments, which its decompositions do not."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from rushlight._capture.signals import Decline
from rushlight._capture.symbolic import SYMBOLIC_TYPES, Node
from rushlight._capture.trees import map_leaves


def vetted(operator: Any, decomposition: Callable[..., Any]) -> Callable[..., Any]:
    """The decomposition, declining what the operator's own kernel rejects, such as a dtype."""

    def decompose(*args: Any, **kwargs: Any) -> Any:
        result = decomposition(*args, **kwargs)
        with torch._C._DisableTorchDispatch(), torch.no_grad():
            given, named = map_leaves(_stand_in, (args, kwargs))
            try:
                operator(*given, **named)
            except (RuntimeError, IndexError, ValueError, TypeError) as error:
                raise Decline(str(error)) from error
        return result

    return decompose


def _stand_in(leaf: Any) -> Any:
    """The same type, without a guard on any size. Zeros are valid as indices."""
    if isinstance(leaf, torch.Tensor):
        return torch.zeros([_stand_in(size) for size in leaf.shape], dtype=leaf.dtype)
    if isinstance(leaf, SYMBOLIC_TYPES) and isinstance(leaf.node, Node):
        return leaf.node.peek()
    return leaf

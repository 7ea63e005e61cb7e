"""Walks over nests of lists, tuples and dicts, several times as fast as PyTorch's pytrees."""

from collections.abc import Callable
from typing import Any

import torch


def leaves(tree: Any) -> list[Any]:
    if isinstance(tree, dict):
        tree = list(tree.values())
    if isinstance(tree, list | tuple):
        return [leaf for item in tree for leaf in leaves(item)]
    return [tree]


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, torch.Tensor)]


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: map_leaves(function, item) for key, item in tree.items()}
    if isinstance(tree, list | tuple):
        make = getattr(tree, "_make", type(tree))
        return make([map_leaves(function, item) for item in tree])
    return function(tree)

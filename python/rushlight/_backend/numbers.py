"""Dynamo's changing ints and floats, as arguments that cost no compile when they change.

To a compiled function a Python number is a constant, so these travel as tensors or as their sizes.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from rushlight._backend.nodes import example

_LARGEST_CARRIED = 1 << 61
_PADDING = 2  # a size of 0 is never symbolic, and one of 1 broadcasts
_CARRIER = torch.zeros((), dtype=torch.bool, device="cpu")

# These give the same for a float as for a tensor that holds it, on either side or on the right.
_EITHER_SIDE = {
    *(operator.add, operator.sub, operator.mul, operator.truediv),
    *(operator.lt, operator.le, operator.gt, operator.ge),
}
_RIGHT_SIDE = {
    *(operator.iadd, operator.isub, operator.imul, operator.itruediv),
    *(torch.add, torch.sub, torch.mul, torch.div),
    *("add", "sub", "mul", "div", "add_", "sub_", "mul_", "div_"),
}


def find_axes(inputs: Sequence[fx.Node]) -> dict[fx.Node, tuple[fx.Node, int]]:
    """For each int among the inputs that is a size of a tensor among them: the tensor and axis."""
    axes: dict[object, tuple[fx.Node, int]] = {}
    for node in inputs:
        tensor = example(node)
        if isinstance(tensor, torch.Tensor) and not tensor.is_nested:
            for axis, size in enumerate(tensor.shape):
                if isinstance(size, torch.SymInt):
                    axes.setdefault(size.node.expr, (node, axis))
    integers = [node for node in inputs if isinstance(example(node), torch.SymInt)]
    return {node: axes[key] for node in integers if (key := example(node).node.expr) in axes}


def carry(number: Any) -> int | tuple[int, torch.Tensor]:
    """Any other int, as its sign and a tensor of that length which takes no memory."""
    if abs(number) > _LARGEST_CARRIED:
        return int(number)
    return -1 if number < 0 else 1, _CARRIER.expand(abs(number) + _PADDING)


def carried(packed: Any) -> Any:
    if not isinstance(packed, tuple):
        return packed
    sign, carrier = packed
    return sign * (carrier.shape[0] - _PADDING)


def find_float_arithmetic(inputs: Sequence[fx.Node], nodes: Sequence[fx.Node]) -> list[fx.Node]:
    """The nodes that unwrap Dynamo's floats, compute with those alone, and wrap the results."""
    known = {node for node in inputs if node.meta["grapharg"].pass_arg_as_tensor}
    found = []
    for node in nodes:
        operands = node.all_input_nodes
        is_number = isinstance(example(node), float | torch.SymFloat)
        is_wrapped = node.target is torch.scalar_tensor and _only_returned(node)
        if operands and known.issuperset(operands) and (is_number or is_wrapped):
            known.add(node)
            found.append(node)
    return found


def _only_returned(node: fx.Node) -> bool:
    return all(user.op == "output" for user in node.users)


def tensor_dtype(number: fx.Node, users: Sequence[fx.Node]) -> torch.dtype | None:
    """The dtype of a tensor that can stand for a float in all these uses, if there is one."""
    dtypes = set()
    for user in users:
        if len(user.args) != 2 or user.kwargs:
            return None
        left, right = user.args
        if user.target in _EITHER_SIDE or (user.target in _RIGHT_SIDE and left is not number):
            other = example(right if left is number else left)
            dtypes.add(other.dtype if isinstance(other, torch.Tensor) else None)
        else:
            return None
    return dtypes.pop() if dtypes in ({torch.float32}, {torch.float64}) else None


class Float:
    """A constant, as most are, until it is seen to change. From then on it is a tensor."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._first: float | None = None
        self._varies = False

    def __call__(self, number: float) -> float | torch.Tensor:
        if self._first is None:
            self._first = number
        self._varies = self._varies or number != self._first
        if not self._varies:
            return number
        return torch.tensor(number, dtype=self._dtype, device="cpu")

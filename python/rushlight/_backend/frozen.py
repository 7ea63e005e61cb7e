"""Frozen weights, which Dynamo passes as arguments, and to one graph from many modules."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from rushlight._backend.nodes import example
from rushlight._capture.snapshot import Snapshot


def find_weights(inputs: Sequence[fx.Node], results: Sequence[Any], table: str) -> list[fx.Node]:
    """The inputs from a module's `_parameters` or `_buffers`, less those written or returned."""
    returned = {id(example(node)) for node in results}
    return [
        node
        for node in inputs
        if getattr(getattr(node.meta["grapharg"].source, "base", None), "member", None) == table
        and id(example(node)) not in returned
        and not _is_written(example(node))
        and not any(map(_keeps_statistics, node.users if table == "_buffers" else ()))
    ]


def _is_written(stand_in: torch.Tensor) -> bool:
    return not stand_in.is_inference() and stand_in._version > 0


def _keeps_statistics(user: fx.Node) -> bool:
    """Whether a node writes running statistics, which moves no version."""
    name = getattr(user.target, "__name__", "")
    training = user.kwargs.get("training", user.args[5] if len(user.args) > 5 else False)
    return ("batch_norm" in name and bool(training)) or "instance_norm" in name


class Weights:
    """One snapshot for all the graphs that are given the same parameters.

    It lasts as long as those do, and so holds only aliases of them.
    """

    def __init__(self, parameters: Sequence[torch.Tensor], expire: Callable[[Any], object]) -> None:
        self.snapshot = Snapshot()
        self.variants: dict[object, Any] = {}  # by graph
        self._aliases: dict[int, torch.nn.Parameter] = {}
        self._buffers: list[torch.Tensor] = []  # kept, so that their ids stay their own
        self._watchers = [weakref.ref(parameter, expire) for parameter in parameters]

    def alias(self, tensor: torch.Tensor, *, is_buffer: bool) -> torch.nn.Parameter:
        """The same memory as a Parameter, which a recording freezes unless it is written to."""
        alias = self._aliases.get(id(tensor))
        if alias is None or _form(alias) != _form(tensor):
            alias = torch.nn.Parameter(tensor.detach(), requires_grad=False)
            self._aliases[id(tensor)] = alias
            if is_buffer:
                self._buffers.append(tensor)
        return alias


def _form(tensor: torch.Tensor) -> tuple[object, ...]:
    """What `Module.to` and its kin can change while the tensor stays the same object."""
    return tensor.dtype, tensor.device, tensor.shape, tensor.stride()


_by_parameters: dict[tuple[int, ...], Weights] = {}


def weights_of(parameters: Sequence[torch.Tensor]) -> Weights:
    key = tuple(map(id, parameters))
    weights = _by_parameters.get(key)
    if weights is None:
        expire = functools.partial(_by_parameters.pop, key)
        weights = _by_parameters[key] = Weights(parameters, expire)
    return weights


def every_variant(graph: object) -> list[Any]:
    return [each.variants[graph] for each in [*_by_parameters.values()] if graph in each.variants]


def forget() -> None:
    _by_parameters.clear()

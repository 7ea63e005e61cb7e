"""The ways to make a call, and what can be seen of one afterwards."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

import rushlight
from conformance.cases import Call, Case
from conformance.trees import leaves, map_leaves, tensors_in

Convert = Callable[[torch.Tensor], torch.Tensor]


def _same(thing: Any) -> Any:
    return thing


@dataclass(frozen=True)
class Way:
    prepare: Callable[[Callable[..., Any]], Callable[..., Any]] = _same
    enter: Convert = _same  # makes an argument from a plain tensor
    leave: Convert = _same  # makes a plain tensor from a result
    needs_tensors: bool = False


EAGER = Way()
WAYS = {
    "compile": Way(prepare=rushlight.compile),
    "lazy": Way(enter=rushlight.lazy.wrap, leave=rushlight.lazy.materialize, needs_tensors=True),
    "dynamic": Way(prepare=functools.partial(rushlight.compile, dynamic=True)),
}


@dataclass
class Outcome:
    """Each list is flat, and holds plain tensors."""

    error: Exception | None = None
    structure: Any = None
    results: list[Any] = field(default_factory=list)
    arguments: list[Any] = field(default_factory=list)  # as the call left them
    gradients: list[Any] = field(default_factory=list)
    aliases: list[tuple[int, int]] = field(default_factory=list)  # a result and an argument
    requires_grad: list[bool] = field(default_factory=list)
    draws: bool = False  # random numbers


PARTS = ("results", "arguments", "gradients")  # of an outcome, which hold values


def observe(
    way: Way, function: Callable[..., Any], case: Case, call: Call, *, in_double: bool = False
) -> Outcome:
    """Make the call on copies of its tensors."""
    outcome = Outcome()
    state = torch.default_generator.manual_seed(0).get_state()
    try:
        args, kwargs = _copy(call, way.enter, in_double=in_double)
        arguments = tensors_in((args, kwargs))
        result = function(*args, **kwargs)
        outcome.draws = not torch.equal(state, torch.default_generator.get_state())
        tensors = tensors_in(result)
        outcome.structure = (
            map_leaves(lambda _: 0, result) if type(result) is not torch.Size else ()
        )
        outcome.aliases = _aliases(tensors, arguments)
        outcome.requires_grad = [tensor.requires_grad for tensor in tensors]
        outcome.results = _plain(way, leaves(result))
        outcome.arguments = _plain(way, arguments)
        if case.order:
            inputs = [tensor for tensor in arguments if tensor.requires_grad]
            gradients = _gradients(way, case.before_gradient(result), inputs, case.order)
            outcome.gradients = _plain(way, gradients)
    except Exception as error:  # noqa: BLE001 - it is compared with eager's
        outcome.error = error.with_traceback(None)
    return outcome


def nudged(call: Call, seed: int) -> Call:
    """The call with each float moved by a few units in its last place."""
    generator = torch.Generator().manual_seed(seed)

    def nudge(data: torch.Tensor) -> torch.Tensor:
        if not data.is_floating_point():
            return data
        steps = torch.randint(-4, 5, data.shape, generator=generator, dtype=torch.float64)
        return (data * (1 + steps * torch.finfo(data.dtype).eps)).to(data.dtype)

    return Call(*_copy(call, nudge, in_double=False))


def _plain(way: Way, items: list[Any]) -> list[Any]:
    return [way.leave(x.detach()) if isinstance(x, torch.Tensor) else x for x in items]


def _copy(call: Call, enter: Convert, *, in_double: bool) -> Any:
    """The copies have the same strides and offsets, and share storages in the same way."""
    storages: dict[tuple[int, torch.dtype], torch.Tensor] = {}
    copies: dict[int, torch.Tensor] = {}

    def widen(dtype: torch.dtype) -> torch.dtype:
        return torch.float64 if in_double and dtype.is_floating_point else dtype

    def copy_tensor(tensor: torch.Tensor) -> torch.Tensor:
        dtype = widen(tensor.dtype)
        if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
            return tensor.to(dtype, copy=True)
        storage = tensor.untyped_storage()
        key = storage._cdata, tensor.dtype
        if key not in storages:
            length = storage.nbytes() // tensor.element_size()
            storages[key] = enter(tensor.as_strided((length,), (1,), 0).to(dtype, copy=True))
        return storages[key].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def copy(leaf: Any) -> Any:
        if isinstance(leaf, torch.dtype):
            return widen(leaf)
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if id(leaf) not in copies:
            copies[id(leaf)] = copy_tensor(leaf.detach()).detach()
            copies[id(leaf)].requires_grad = leaf.requires_grad
        return copies[id(leaf)]

    return map_leaves(copy, tuple(call))


def _aliases(results: list[torch.Tensor], arguments: list[torch.Tensor]) -> list[tuple[int, int]]:
    return [
        (i, j)
        for i, result in enumerate(results)
        for j, argument in enumerate(arguments)
        if result.numel() and _share_storage(result, argument)
    ]


def _share_storage(a: Any, b: Any) -> bool:
    if rushlight.lazy.is_lazy(a) and rushlight.lazy.is_lazy(b):
        return a._view.storage is b._view.storage
    return bool(torch._C._is_alias_of(a, b))  # type: ignore[attr-defined]


def _gradients(way: Way, result: Any, inputs: list[torch.Tensor], order: int) -> list[Any]:
    """The gradients of the last order, each of a random projection of the order before."""
    generator = torch.Generator().manual_seed(0)

    def seed_for(output: torch.Tensor) -> torch.Tensor:
        # Every float dtype holds these exactly.
        seed = torch.randn(output.shape, generator=generator).bfloat16().to(output.dtype)
        return way.enter(seed)

    for remaining in reversed(range(order)):
        outputs = [t.to_dense() for t in tensors_in(result) if t.requires_grad]
        if not (outputs and inputs):
            return [None] * len(inputs)
        seeds = [seed_for(output) for output in outputs]
        result = torch.autograd.grad(
            outputs, inputs, seeds, allow_unused=True, create_graph=remaining > 0
        )
    return list(result)

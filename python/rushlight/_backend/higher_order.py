"""Dynamo's higher-order operators, spelt again as the ordinary PyTorch that they came from."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.utils.checkpoint import checkpoint

from rushlight._backend import numbers
from rushlight._backend.nodes import higher_order_name, operations, places

Body = Callable[..., Any]

# These modules' functions switch transforms on and off, which an abandoned recording cannot undo.
_TRANSFORMS = ("torch._functorch", "torch._C._functorch", "torch.autograd.forward_ad")


class _Definition(NamedTuple):
    forward: Body  # returns the outputs, and what the backward body needs
    backward: Body
    non_differentiable_idx: Sequence[int] = ()
    dirty_idx: Sequence[int] = ()
    saved_for_backward_idx: Sequence[int] = ()


class CustomFunction(torch.autograd.Function):
    """PyTorch's own makes a class for each call and saves into it, so it cannot be replayed."""

    @staticmethod
    def forward(ctx: Any, definition: _Definition, *args: Any) -> Any:
        result, kept = definition.forward(*args)
        outputs = result if isinstance(result, tuple | list) else (result,)
        ctx.mark_dirty(*(outputs[index] for index in definition.dirty_idx))
        ctx.mark_non_differentiable(*(outputs[i] for i in definition.non_differentiable_idx))
        saved = definition.saved_for_backward_idx
        ctx.save_for_backward(*(kept[index] for index in saved))
        ctx.kept = [None if index in saved else value for index, value in enumerate(kept)]
        ctx.definition = definition
        return tuple(result) if isinstance(result, list) else result

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        definition, kept = ctx.definition, list(ctx.kept)
        for index, tensor in zip(definition.saved_for_backward_idx, ctx.saved_tensors, strict=True):
            kept[index] = tensor
        result = definition.backward(*gradients, *kept)
        return None, *(result if isinstance(result, tuple | list) else (result,))


def _apply_function(forward: Body, backward: Body, *args: Any, **indices: Sequence[int]) -> Any:
    indices = {name: tuple(each) for name, each in indices.items()}
    definition = _Definition(forward, backward, **indices)
    return CustomFunction.apply(definition, *args)  # type: ignore[no-untyped-call]


def _pack(args: Sequence[Any]) -> list[Any]:
    """For a body that runs outside the recording, to which a plain int would be a constant."""
    return [numbers.carry(arg) if isinstance(arg, torch.SymInt) else arg for arg in args]


def _unpack(body: Body, *packed: Any) -> Any:
    return body(*map(numbers.carried, packed))


def _checkpoint(body: Body, *args: Any, **settings: Any) -> Any:
    packed = _pack(args)
    preserve = settings.get("preserve_rng_state", True)
    return checkpoint(_unpack, body, *packed, use_reentrant=False, preserve_rng_state=preserve)


def _cond(predicate: Any, if_true: Body, if_false: Body, operands: Sequence[Any]) -> Any:
    return if_true(*operands) if predicate else if_false(*operands)


def _register_hook(tensor: torch.Tensor, body: Body, *captured: Any) -> torch.Tensor:
    packed = _pack(captured)
    tensor.register_hook(lambda grad: _unpack(body, grad, *packed))
    return tensor


REPLACEMENTS: dict[str | None, Body] = {
    "autograd_function_apply": _apply_function,
    "cond": _cond,
    "invoke_subgraph": lambda body, _identifier, *args: body(*args),
    "register_hook": _register_hook,
    "tag_activation_checkpoint": _checkpoint,
    "wrap": lambda body, *args: body(*args),
}


def body_of(module: fx.GraphModule, reference: fx.Node) -> list[fx.Node]:
    """A body's operations, less the `no_grad` that Dynamo puts around those of a custom Function.

    Autograd turns gradients off itself, unless the backward pass is to be differentiated again.
    """
    nodes = operations(module)
    if "autograd_function_apply" not in map(higher_order_name, reference.users):
        return nodes
    switches = [node for node in nodes if node.target is torch._C._set_grad_enabled]
    if switches and (switches[0].args, switches[-1].args) == ((False,), (True,)):
        return [node for node in nodes if node not in (switches[0], switches[-1])]
    return nodes


def obstacle(module: fx.GraphModule) -> str | None:
    """What in a graph or its bodies cannot be recorded."""
    bodies = [body for body in module.modules() if isinstance(body, fx.GraphModule)]
    for node in (node for body in bodies for node in operations(body)):
        if name := higher_order_name(node):
            if name not in REPLACEMENTS:
                return f"it uses the higher-order operator {name}, in {places(node)[-1]}"
        elif str(getattr(node.target, "__module__", "")).startswith(_TRANSFORMS):
            return f"it uses a torch.func transform or dual tensors, in {places(node)[-1]}"
    return None

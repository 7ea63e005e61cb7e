"""Dynamo's higher-order operators, spelt again as the ordinary PyTorch that they came from."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._functorch.autograd_function import autograd_function_apply
from torch._higher_order_ops.cond import cond_op
from torch._higher_order_ops.invoke_subgraph import invoke_subgraph
from torch._higher_order_ops.wrap import tag_activation_checkpoint, wrap
from torch.utils.checkpoint import checkpoint

Body = Callable[..., Any]

FUNCTION_APPLY = autograd_function_apply

# These modules' functions switch transforms on and off, which an abandoned recording cannot undo.
_TRANSFORMS = ("torch._functorch", "torch._C._functorch", "torch.autograd.forward_ad")


class _Definition(NamedTuple):
    forward: Body  # returns the outputs, and what the backward body needs
    backward: Body
    non_differentiable_idx: Sequence[int] = ()
    dirty_idx: Sequence[int] = ()
    saved_for_backward_idx: Sequence[int] = ()


class _Function(torch.autograd.Function):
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
    return _Function.apply(definition, *args)  # type: ignore[no-untyped-call]


def _checkpoint(body: Body, *args: Any, **settings: Any) -> Any:
    preserve = settings.get("preserve_rng_state", True)
    return checkpoint(body, *args, use_reentrant=False, preserve_rng_state=preserve)


def _cond(predicate: Any, if_true: Body, if_false: Body, operands: Sequence[Any]) -> Any:
    return if_true(*operands) if predicate else if_false(*operands)


REPLACEMENTS: dict[object, Body] = {
    FUNCTION_APPLY: _apply_function,
    tag_activation_checkpoint: _checkpoint,
    cond_op: _cond,
    invoke_subgraph: lambda body, _identifier, *args: body(*args),
    wrap: lambda body, *args: body(*args),
}


def obstacle(module: fx.GraphModule) -> tuple[str, fx.Node] | None:
    """What in a graph or its bodies cannot be recorded, and the node that does it."""
    for body in module.modules():
        for node in body.graph.nodes if isinstance(body, fx.GraphModule) else ():
            target = node.target
            if target in REPLACEMENTS or isinstance(target, str):
                continue
            if isinstance(target, torch._ops.HigherOrderOperator):
                if target.name() != "register_hook":  # which only calls the method of that name
                    return f"it uses the higher-order operator {target.name()}", node
            elif str(getattr(target, "__module__", "")).startswith(_TRANSFORMS):
                return "it uses a torch.func transform or forward-mode differentiation", node
    return None

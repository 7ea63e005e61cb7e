"""Helpers for rows whose formula would not give eager's gradients, and for rows of gradients.

The former add nothing to the graph while gradients are off.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from rushlight._capture.strides import Order
from rushlight._capture.tape import Tape
from rushlight._capture.traced import Traced
from rushlight._ir.values import Value


def differentiable(value: Value) -> bool:
    return value.dtype.is_floating_point and torch.is_grad_enabled()


def differentiated_as(value: Value, model: Callable[[], Value]) -> Value:
    """The value, with the derivatives of a model that is never computed."""
    return value.detach(model().expand(value.shape)) if differentiable(value) else value


def held(value: Value) -> Value:
    """A value whose derivative cancels, or does not count."""
    return value.detach() if differentiable(value) else value


def unsaved(x: Value) -> Value:
    """An operand that eager does not save, so the caller may change it before the backward run."""
    return x.detach(x) if differentiable(x) else x


def overwriting(old: Value, new: Value) -> Value:
    """The new contents of a tensor. The old ones get a gradient of zeros, rather than none."""
    return old.graph.scalar(True, torch.bool).where(new, old) if differentiable(old) else new


def unless(condition: Value, x: Value) -> Value:
    """The operand of a branch that the condition rules out, where its slope may not be finite.

    The branch gets a gradient of zero there, and zero times infinity would be NaN.
    """
    return condition.where(1, x) if differentiable(x) else x


def flat_at_zero(function: Callable[[Value], Value], x: Value) -> Value:
    """A root or a power, whose slope at zero counts as zero."""
    if not differentiable(x):
        return function(x)
    zero = x.equals(0)
    return zero.where(function(x.like(0)), function(unless(zero, x)))


def untracked(tape: Tape, value: Value, order: Order | None = None) -> Traced:
    """A further result, which does not require a gradient even if the main one does."""
    result = Traced.new(tape, value, order)
    return result.detached() if differentiable(value) else result


def pullback(
    forward: Callable[..., Sequence[Value]],
    operands: Sequence[Value],
    seeds: Sequence[Value | None],
) -> list[Value]:
    """Each operand's gradient through a forward row, given each result's.

    The forward nodes that this adds are dead, or else the same as those of the forward call.
    """
    apart = [x.detach(x) for x in operands]  # which may repeat, or follow from one another
    with torch.enable_grad():
        results = forward(*apart)
    seeded = [(y, seed) for y, seed in zip(results, seeds, strict=True) if seed is not None]
    found = apart[0].graph.gradients([y for y, _ in seeded], [seed for _, seed in seeded], apart)
    return [dx or x.like(0).expand(x.shape) for x, dx in zip(operands, found, strict=True)]


def gradient_of(forward: Callable[[Value], Value], x: Value, seed: Value) -> Value:
    return pullback(lambda operand: [forward(operand)], [x], [seed])[0]


def backward_of(forward: Callable[..., Value]) -> Callable[..., Value]:
    """The row of an operator that takes a gradient, and then the forward one's own arguments."""
    return lambda dy, x, *args, **kwargs: gradient_of(
        lambda operand: forward(operand, *args, **kwargs), x, dy
    )

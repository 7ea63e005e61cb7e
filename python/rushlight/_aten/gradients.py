"""Helpers for rows whose formula gives eager's values, but would not give eager's gradients.

Without gradients they add nothing to the graph.
"""

from __future__ import annotations

from collections.abc import Callable

import torch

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

"""Losses: cross-entropy, the negative log-likelihood, and distances."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from rushlight._aten.activations import log_sigmoid
from rushlight._aten.gradients import differentiated_as, untracked
from rushlight._aten.indexing import scatter_add
from rushlight._aten.open_numbers import operand_of
from rushlight._aten.table import Rows, like_operands, promote, require, same_dtype
from rushlight._capture.strides import Order
from rushlight._capture.tape import Tape
from rushlight._capture.traced import Traced
from rushlight._ir.sizes import Int, product
from rushlight._ir.values import Value, concat

rows = Rows()

# PyTorch's codes for a reduction.
NONE, MEAN, SUM = range(3)

_LEAST_VARIANCE = 9.999999960041972e-13  # eager's 1e-12, which is a float32


def _classes_last(x: Value) -> Value:
    return x.permute([0, *range(2, x.rank), 1]) if x.rank > 2 else x


def _total(x: Value) -> Value:
    return x.reduce("sum", range(x.rank)).reshape(())


def reduced(losses: Value, reduction: int, count: Value | Int) -> Value:
    require(reduction in (NONE, MEAN, SUM))
    if reduction == NONE:
        return losses
    return _total(losses) / count if reduction == MEAN else _total(losses)


def _class_weights(x: Value, weight: Value | None) -> Value | None:
    same_dtype(x, weight)
    require(x.dtype.is_floating_point and x.rank > 0)
    require(weight is None or weight.shape == (x.shape[min(1, x.rank - 1)],))
    return None if weight is None else weight.widen()


def _if_weights_vary(
    _x: object, target: torch.Tensor, weight: torch.Tensor | None = None, *_: object
) -> str | None:
    varies = weight is not None and weight.requires_grad and not target.is_floating_point()
    return "PyTorch has no gradient for the weights of classes" if varies else None


def _against_labels(
    logs: Value, target: Value, weight: Value | None, ignored: Int, smoothing: float = 0.0
) -> tuple[Value, Value]:
    """Each example's loss, from log-probabilities along the last axis, and the sum of weights."""
    require(target.dtype == torch.int64 and target.shape == logs.shape[:-1])
    counted = target.map("ne", ignored)
    labels = counted.where(target, 0)
    gains = logs.emit("gather", labels.unsqueeze(-1), at=(logs.rank - 1,)).squeeze(-1).widen()
    shares = counted.cast(gains.dtype)
    if weight is not None:
        shares = counted.where(weight.emit("take", labels, at=(0,)), 0)
        gains = gains * shares
    if smoothing:
        level = (logs if weight is None else logs * weight).reduce("sum", [-1]).squeeze(-1)
        gains = gains * (1 - smoothing) + level * smoothing / logs.shape[-1]
    return counted.where(-gains, 0), _total(shares)


@rows("nll_loss_forward nll_loss2d_forward", gradient_obstacle=_if_weights_vary)
def nll_loss_and_weight(
    x: Value, target: Value, weight: Value | None, reduction: int, ignored: Int
) -> tuple[Value, Value]:
    weight = _class_weights(x, weight)
    losses, count = _against_labels(_classes_last(x), target, weight, ignored)
    is_counted = reduction != NONE or x.rank == 1
    total_weight = count.detach().cast(x.dtype) if is_counted else x.like(0)
    return reduced(losses, reduction, count).cast(x.dtype), total_weight


@rows("nll_loss_nd", gradient_obstacle=_if_weights_vary)
def nll_loss(
    x: Value,
    target: Value,
    weight: Value | None = None,
    reduction: int = MEAN,
    ignored: Int = -100,
) -> Value:
    return nll_loss_and_weight(x, target, weight, reduction, ignored)[0]


@rows("cross_entropy_loss", gradient_obstacle=_if_weights_vary)
def cross_entropy(
    x: Value,
    target: Value,
    weight: Value | None = None,
    reduction: int = MEAN,
    ignored: Int = -100,
    smoothing: float = 0.0,
) -> Value:
    require(0 <= smoothing <= 1)
    weight = _class_weights(x, weight)
    logs = _classes_last(x.widen()).emit("log_softmax")
    if target.rank != x.rank:
        losses, count = _against_labels(logs, target, weight, ignored, smoothing)
        return reduced(losses, reduction, count).cast(x.dtype)

    same_dtype(x, target)
    require(target.shape == x.shape and ignored < 0 and x.shape[min(1, x.rank - 1)] != 0)
    chances = _classes_last(target.widen())
    if smoothing:
        chances = chances * (1 - smoothing) + chances.like(smoothing) / logs.shape[-1]
    gains = logs * chances if weight is None else logs * chances * weight
    losses = -gains.reduce("sum", [-1]).squeeze(-1)
    return reduced(losses, reduction, product(losses.shape)).cast(x.dtype)


@rows("binary_cross_entropy")
def binary_cross_entropy(
    x: Value, target: Value, weight: Value | None = None, reduction: int = MEAN
) -> Value:
    same_dtype(x, target, weight)
    require(x.dtype.is_floating_point and x.shape == target.shape)
    p, t = x.widen(), target.widen()
    yes, no = p.map("log"), (-p).map("log1p")

    def model() -> Value:
        """The slope is (p - t) / (p (1 - p)), but eager keeps that divisor away from zero."""
        saturated = p * (1 - p) < _LEAST_VARIANCE
        safe = saturated.where(0.5, p)
        exact = (t - 1) * (-safe).map("log1p") - t * safe.map("log")
        by_p = p * ((p.detach() - t.detach()) / _LEAST_VARIANCE)
        return saturated.where(by_p + t * (no - yes).detach(), exact)

    losses = differentiated_as((t - 1) * no.map("max", -100) - t * yes.map("max", -100), model)
    if weight is not None:
        losses = losses * weight.widen().expand(x.shape)
    return reduced(losses, reduction, product(x.shape)).cast(x.dtype)


def _of_errors(x: Value, target: Value, reduction: int, loss: Callable[[Value], Value]) -> Value:
    x, target = promote(x, target)
    require(x.dtype.is_floating_point)
    losses = loss(x.widen() - target.widen())
    return reduced(losses, reduction, product(losses.shape)).cast(x.dtype)


def _like_errors(result: Value, operands: Sequence[Traced]) -> Order | None:
    return like_operands(result, operands) if result.rank else None


def _huber(error: Value, setting: float) -> Value:
    size, limit = error.map("abs"), operand_of(setting, error.dtype)
    return (size < limit).where(error * error * 0.5, (size - limit / 2) * limit)


@rows("soft_margin_loss", order=_like_errors)
def soft_margin_loss(x: Value, target: Value, reduction: int = MEAN) -> Value:
    require(x.dtype.is_floating_point)
    margins = x.widen() * target.cast(x.dtype).widen().expand(x.shape)
    return reduced((-margins).map("exp").map("log1p"), reduction, product(x.shape)).cast(x.dtype)


@rows("binary_cross_entropy_with_logits")
def binary_cross_entropy_with_logits(
    x: Value,
    target: Value,
    weight: Value | None = None,
    positive_weight: Value | None = None,
    reduction: int = MEAN,
) -> Value:
    same_dtype(x, target, weight, positive_weight)
    require(x.dtype.is_floating_point and x.shape == target.shape)
    logits, t = x.widen(), target.widen()
    logs = log_sigmoid(logits)
    if positive_weight is not None:
        logs = logs * ((positive_weight.widen().expand(x.shape) - 1) * t + 1)
    losses = (1 - t) * logits - logs
    if weight is not None:
        losses = losses * weight.widen().expand(x.shape)
    return reduced(losses, reduction, product(x.shape)).cast(x.dtype)


@rows("mse_loss", order=_like_errors)
def mse_loss(x: Value, target: Value, reduction: int = MEAN) -> Value:
    return _of_errors(x, target, reduction, lambda error: error * error)


@rows("huber_loss", order=_like_errors, varying=("delta",))
def huber_loss(x: Value, target: Value, reduction: int = MEAN, delta: float = 1.0) -> Value:
    require(delta > 0)
    return _of_errors(x, target, reduction, lambda error: _huber(error, delta))


@rows("smooth_l1_loss", order=_like_errors, varying=("beta",))
def smooth_l1_loss(x: Value, target: Value, reduction: int = MEAN, beta: float = 1.0) -> Value:
    require(beta >= 0)
    if not beta:
        return _of_errors(x, target, reduction, lambda error: error.map("abs"))
    return _of_errors(x, target, reduction, lambda e: _huber(e, beta) / operand_of(beta, e.dtype))


def _margin_rows(x: Value, target: Value) -> Value:
    require(x.dtype in (torch.float32, torch.float64) and target.dtype == torch.int64)
    require(x.rank <= 2 and product(x.shape[-1:]) != 0)
    return x.reshape((product(x.shape[:-1]), product(x.shape[-1:])))


def _if_margin_weights_vary(x: object, target: torch.Tensor, *settings: Any) -> str | None:
    return _if_weights_vary(x, target, *settings[2:3])


@rows("multi_margin_loss", gradient_obstacle=_if_margin_weights_vary)
def multi_margin_loss(
    x: Value,
    target: Value,
    p: int = 1,
    margin: float = 1,
    weight: Value | None = None,
    reduction: int = MEAN,
) -> Value:
    scores = _margin_rows(x, target)
    count, classes = scores.shape
    require(p in (1, 2) and target.rank <= 1 and (weight is None or weight.shape == (classes,)))
    labels = target.reshape((count, 1))
    lead = margin - scores.emit("gather", labels, at=(1,)) + scores
    lead = ((lead > 0) & x.graph.iota(classes).map("ne", labels)).where(lead, 0)
    losses = (lead if p == 1 else lead * lead).reduce("sum", [1]) / classes
    losses = losses if weight is None else losses * weight.take(labels)
    return reduced(losses.reshape(target.shape), reduction, count)


@rows("multilabel_margin_loss_forward", takes_tape=True)
def multilabel_margin_loss(
    tape: Tape, x: Value, target: Value, reduction: int
) -> tuple[Value, Traced]:
    """Sorted, each label's hinge takes in the other classes before it, so no pairs are formed."""
    scores = _margin_rows(x, target).cast(torch.float64)
    require(target.shape == x.shape or (x.rank <= 1 and target.rank <= 1))
    (count, classes), labels = scores.shape, target.reshape(scores.shape)
    is_listed = (labels >= 0).cast(torch.float64).emit("cumprod", at=(1,))
    zeros = tape.full((count, classes + 1), 0, torch.float64)
    listings = scatter_add(zeros, 1, labels + 1, is_listed).slice(1, 1, classes)
    is_other = (listings.equals(0) & ~scores.is_nan()).cast(torch.float64)

    keys, nothing = concat([scores - 1, scores], 1), zeros.slice(1, 1, classes)
    order = keys.emit("argsort", at=(2 * classes, True))
    parts = (keys, concat([listings, nothing], 1), concat([nothing, is_other], 1))
    level, hinges, others = (part.emit("gather", order, at=(1,)) for part in parts)
    above, total = (
        each.emit("cumsum", at=(1,)) for each in (others, others.equals(0).where(0, level))
    )
    is_active = (hinges > 0) & (above > 0)
    losses = is_active.where(hinges * (total - above * level), 0).reduce("sum", [1]) / classes
    result = reduced(losses.reshape(x.shape[:-1]), reduction, count).cast(x.dtype)
    return result, untracked(tape, (listings > 0).cast(x.dtype).reshape(target.shape))

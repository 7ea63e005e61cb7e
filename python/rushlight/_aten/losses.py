"""Cross-entropy and the negative log-likelihood."""

from __future__ import annotations

import torch

from rushlight._aten.table import Rows, require, same_dtype
from rushlight._ir.sizes import Int, product
from rushlight._ir.values import Value

rows = Rows()

# PyTorch's codes for a reduction.
_NONE, _MEAN, _SUM = range(3)


def _classes_last(x: Value) -> Value:
    return x.permute([0, *range(2, x.rank), 1]) if x.rank > 2 else x


def _total(x: Value) -> Value:
    return x.reduce("sum", range(x.rank)).reshape(())


def _reduced(losses: Value, reduction: int, count: Value | Int) -> Value:
    require(reduction in (_NONE, _MEAN, _SUM))
    if reduction == _NONE:
        return losses
    return _total(losses) / count if reduction == _MEAN else _total(losses)


def _class_weights(x: Value, weight: Value | None) -> Value | None:
    same_dtype(x, weight)
    require(x.dtype.is_floating_point and x.rank > 0)
    require(weight is None or weight.shape == (x.shape[min(1, x.rank - 1)],))
    return None if weight is None else weight.widen()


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


@rows("nll_loss_forward nll_loss2d_forward")
def nll_loss_and_weight(
    x: Value, target: Value, weight: Value | None, reduction: int, ignored: Int
) -> tuple[Value, Value]:
    weight = _class_weights(x, weight)
    losses, count = _against_labels(_classes_last(x), target, weight, ignored)
    is_counted = reduction != _NONE or x.rank == 1
    total_weight = count.detach().cast(x.dtype) if is_counted else x.like(0)
    return _reduced(losses, reduction, count).cast(x.dtype), total_weight


@rows("nll_loss_nd")
def nll_loss(
    x: Value,
    target: Value,
    weight: Value | None = None,
    reduction: int = _MEAN,
    ignored: Int = -100,
) -> Value:
    return nll_loss_and_weight(x, target, weight, reduction, ignored)[0]


@rows("cross_entropy_loss")
def cross_entropy(
    x: Value,
    target: Value,
    weight: Value | None = None,
    reduction: int = _MEAN,
    ignored: Int = -100,
    smoothing: float = 0.0,
) -> Value:
    require(0 <= smoothing <= 1)
    weight = _class_weights(x, weight)
    logs = _classes_last(x.widen()).emit("log_softmax")
    if target.rank != x.rank:
        losses, count = _against_labels(logs, target, weight, ignored, smoothing)
        return _reduced(losses, reduction, count).cast(x.dtype)

    same_dtype(x, target)
    require(target.shape == x.shape and ignored < 0 and x.shape[min(1, x.rank - 1)] != 0)
    chances = _classes_last(target.widen())
    if smoothing:
        chances = chances * (1 - smoothing) + chances.like(smoothing) / logs.shape[-1]
    gains = logs * chances if weight is None else logs * chances * weight
    losses = -gains.reduce("sum", [-1]).squeeze(-1)
    return _reduced(losses, reduction, product(losses.shape)).cast(x.dtype)

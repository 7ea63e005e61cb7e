"""What PyTorch's autograd calls for the gradients of norms, attention, images and the LSTM."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from rushlight._aten import pooling
from rushlight._aten.attention import fused_attention
from rushlight._aten.backward import zeros_of
from rushlight._aten.convolution import convolution
from rushlight._aten.gradients import backward_of, gradient_of, pullback
from rushlight._aten.norms import inverse_deviation, parameter, weight_norm
from rushlight._aten.recurrent import ONEDNN_LSTM, lstm_layer
from rushlight._aten.reductions import average
from rushlight._aten.table import Rows, axis_of, like_image, per_channel, require, same_dtype
from rushlight._capture.tape import Tape
from rushlight._capture.traced import Traced
from rushlight._ir.sizes import Int, product
from rushlight._ir.values import Value

rows = Rows()

# These use what the forward call saved as it is. Their own gradients in eager count it as varying.
from_saved = functools.partial(
    rows, gradient_obstacle=lambda *_, **__: "its gradient passes through saved results"
)

Gradients = tuple[Value | None, ...]


def _chosen(gradients: Sequence[Value], wanted: Sequence[bool]) -> Gradients:
    return tuple(dx if is_wanted else None for dx, is_wanted in zip(gradients, wanted, strict=True))


def _softmax_backward(*, of_log: bool) -> Callable[..., Value]:
    def along_last(dy: Value, y: Value) -> Value:
        if y.dtype == torch.float32:
            return dy.emit("softmax_grad", y, at=(of_log,))
        if of_log:
            return dy - y.map("exp") * dy.reduce("sum", [-1])
        return y * (dy - (dy * y).reduce("sum", [-1]))

    def build(dy: Value, y: Value, dim: int, dtype: torch.dtype) -> Value:
        require(dy.dtype == y.dtype == dtype and dtype.is_floating_point and dy.shape == y.shape)
        axis = axis_of(dim, y.rank)
        lines = (each.widen().reshape(y.shape or (1,)).transpose(axis, -1) for each in (dy, y))
        return along_last(*lines).transpose(axis, -1).reshape(y.shape).cast(dtype)

    return build


rows.add("_softmax_backward_data", _softmax_backward(of_log=False))
rows.add("_log_softmax_backward_data", _softmax_backward(of_log=True))


def _norm_backward(
    dy: Value, x: Value, weight: Value, saved: Sequence[Value], *, parameters: bool
) -> list[Value]:
    """Of a layer norm of a matrix, from each row's mean and inverse deviation."""
    count = x.shape[0]
    mean, scale = (each.cast(x.dtype).reshape((count, 1)) for each in saved)
    if x.dtype == torch.float32:
        whole = dy.emit("norm_grad", x, weight, mean, scale, at=(True, parameters))
        sums = [whole.select(0, count + at) for at in range(2 * parameters)]
        return [whole.slice(0, 0, count), *sums]
    normal, dnormal = (x - mean) * scale, dy * weight
    dx = (dnormal - average(dnormal, [1]) - normal * average(dnormal * normal, [1])) * scale
    return [dx, *(each.reduce("sum", [0]) for each in (dy * normal, dy) if parameters)]


@from_saved("native_layer_norm_backward")
def layer_norm_backward(
    dy: Value,
    x: Value,
    shape: Sequence[Int],
    mean: Value,
    scale: Value,
    weight: Value | None,
    bias: Value | None,
    wanted: Sequence[bool],
) -> Gradients:
    same_dtype(dy, x)
    matrix = (product(x.shape[: x.rank - len(shape)]), product(shape))
    dx, *sums = _norm_backward(
        dy.widen().reshape(matrix),
        x.widen().reshape(matrix),
        parameter(x, weight, shape, 1),
        (mean, scale),
        parameters=any(wanted[1:]),
    )
    found = [dx.reshape(x.shape).cast(x.dtype)]
    found += [each.reshape(shape).cast((weight or bias or x).dtype) for each in sums]
    return _chosen(found if sums else found * 3, wanted)


@from_saved("native_group_norm_backward", order=like_image)
def group_norm_backward(
    dy: Value,
    x: Value,
    mean: Value,
    scale: Value,
    weight: Value | None,
    images: Int,
    channels: Int,
    pixels: Int,
    groups: int,
    wanted: Sequence[bool],
) -> Gradients:
    same_dtype(dy, x)
    members = channels // groups
    parts, matrix = (images, groups, members, pixels), (images * groups, members * pixels)
    wide_dy, wide = (each.widen().reshape(parts) for each in (dy, x))
    dnormal = wide_dy * parameter(x, weight, (channels,), 1).reshape((groups, members, 1))
    ones = parameter(x, None, matrix[1:], 1)
    (dx,) = _norm_backward(
        dnormal.reshape(matrix), wide.reshape(matrix), ones, (mean, scale), parameters=False
    )
    centre, factor = (each.widen().reshape((images, groups, 1, 1)) for each in (mean, scale))
    sums = (
        each.reduce("sum", [0, 3]).reshape((channels,)).cast((weight or x).dtype)
        for each in (wide_dy * ((wide - centre) * factor), wide_dy)
    )
    return _chosen([dx.reshape(x.shape).cast(x.dtype), *sums], wanted)


@from_saved("native_batch_norm_backward batch_norm_backward", order=like_image)
def batch_norm_backward(
    dy: Value,
    x: Value,
    weight: Value | None,
    running_mean: Value | None,
    running_variance: Value | None,
    saved_mean: Value | None,
    saved_scale: Value | None,
    training: bool,
    eps: float,
    wanted: Sequence[bool],
    _reserve: Value | None = None,
) -> Gradients:
    same_dtype(dy, x)
    channels, count = x.shape[1:2], product(x.shape[:1] + x.shape[2:])
    statistics = (saved_mean, saved_scale) if training else (running_mean, running_variance)
    require(None not in statistics)
    mean, spread = (parameter(x, each, channels, 0) for each in statistics)
    scale = spread if training else inverse_deviation(spread, eps)
    gain = scale * parameter(x, weight, channels, 1)

    moments = dy.widen().emit("channel_moments", x.widen())
    level, covariance, own_mean = (moments.select(0, at) for at in range(3))
    tilt = (covariance + level * (own_mean - mean)) * scale  # the mean of dy times normalised x
    dx = dy.widen() * per_channel(gain, x.rank)
    if training:
        dx = dx - x.widen().emit("channel_affine", mean, tilt * scale * gain, level * gain)
    sums = ((each * count).cast((weight or x).dtype) for each in (tilt, level))
    return _chosen([dx.cast(x.dtype), *sums], wanted)


@rows("_weight_norm_interface_backward", takes_tape=True)
def weight_norm_backward(
    tape: Tape, dy: Value, direction: Value, gain: Value, _norms: Value, dim: int
) -> Gradients:
    return tuple(pullback(lambda v, g: [weight_norm(tape, v, g, dim)[0]], [direction, gain], [dy]))


@from_saved(
    "_scaled_dot_product_flash_attention_for_cpu_backward", order=lambda _dx, _all: (0, 2, 1, 3)
)
def attention_backward(
    dy: Value,
    query: Value,
    key: Value,
    value: Value,
    _result: Value,
    _totals: Value,
    dropout: float,
    causal: bool,
    *,
    attn_mask: Value | None = None,
    scale: float | None = None,
) -> Gradients:
    def forward(q: Value, k: Value, v: Value) -> list[Value]:
        return [fused_attention(q, k, v, causal, attn_mask, scale)]

    require(dropout == 0)
    return tuple(pullback(forward, [query, key, value], [dy]))


@rows("convolution_backward", order=like_image)
def convolution_backward(
    dy: Value, x: Value, weight: Value, _bias_shape: object, *settings: Any
) -> Gradients:
    *geometry, wanted = settings
    found = pullback(lambda a, b: [convolution(a, b, None, *geometry)], [x, weight], [dy])
    dbias = dy.widen().reduce("sum", [0, *range(2, dy.rank)]).reshape(dy.shape[1:2])
    return _chosen([*found, dbias.cast(dy.dtype)], wanted)


rows.add("avg_pool2d_backward", backward_of(pooling.avg_pool), order=like_image)


@rows("max_pool2d_with_indices_backward", order=like_image)
def max_pool_backward(dy: Value, x: Value, *settings: Any) -> Value:
    """Finding the maxima again costs less than keeping their positions, which come last."""
    require(x.dtype.is_floating_point)
    return gradient_of(lambda image: pooling.max_pool_with_indices(image, *settings[:-1])[0], x, dy)


@rows("_adaptive_avg_pool2d_backward", order=like_image)
def adaptive_avg_pool_backward(dy: Value, x: Value) -> Value:
    return gradient_of(lambda image: pooling.adaptive_avg_pool(image, dy.shape[-2:]), x, dy)


def _resize_backward(resize: Callable[..., Value]) -> Callable[..., Value]:
    def build(
        tape: Tape, dy: Value, output: Sequence[Int], shape: Sequence[Int], *settings: Any
    ) -> Value:
        zeros = zeros_of(dy, shape)
        return gradient_of(lambda x: resize(Traced.new(tape, x), output, *settings), zeros, dy)

    return build


for _name, _row in pooling.rows.items():
    if "upsample" in _name and _name.endswith(".default"):
        _backward = _name.replace(".", "_backward.")
        rows.add(_backward, _resize_backward(_row.build), takes_tape=True, order=like_image)


@from_saved("mkldnn_rnn_layer_backward")
def lstm_layer_backward(x: Value, *arguments: Any) -> Gradients:
    weights, state, seeds = arguments[:4], arguments[4:6], arguments[9:12]
    reverse, mode, _width, _layers, biased = arguments[12:17]
    require(mode == ONEDNN_LSTM)
    operands = [x, *state, *weights[: 4 if biased else 2]]
    dx, dhidden, dmemory, *dweights = pullback(
        functools.partial(lstm_layer, reverse=reverse), operands, seeds
    )
    return dx, *(*dweights, None, None)[:4], dhidden, dmemory

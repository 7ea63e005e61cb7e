"""Scaled dot-product attention, and the fused layers that nn.Transformer's fast path calls."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from rushlight._aten.factories import all_of, item
from rushlight._aten.gradients import untracked
from rushlight._aten.matmul import linear
from rushlight._aten.norms import layer_norm
from rushlight._aten.random import draw_kept, kept_scale
from rushlight._aten.reductions import logsumexp
from rushlight._aten.table import Rows, like_first, require, same_dtype
from rushlight._capture.strides import Order
from rushlight._capture.tape import Tape
from rushlight._capture.traced import Traced
from rushlight._ir.sizes import Int, known_equal, product
from rushlight._ir.values import Value, aligned, broadcast_shape

rows = Rows()


def _like_query(result: Value, operands: Sequence[Traced]) -> Order | None:
    """Eager's fused kernel lays its result out as the query is; its fallback is row-major."""
    query, key, value, *_ = operands
    is_fused = (
        query.rank == key.rank == value.rank == 4
        and known_equal(query.shape[-1], result.shape[-1])
        and all(known_equal(t.strides[-1], 1) for t in (query, key, value))
    )
    return query.order if is_fused else None


def _as_four_axes(x: Value, batch: Sequence[Int]) -> Value:
    """[*batch, heads, rows, columns] with one batch axis."""
    x = x.reshape((*[1] * (len(batch) + 3 - x.rank), *x.shape))
    return x.expand((*batch, *x.shape[-3:])).reshape((product(batch), *x.shape[-3:]))


def _scale_of(query: Value, given: float | None) -> float:
    return 1 / math.sqrt(query.shape[-1]) if given is None else given


@rows("scaled_dot_product_attention", takes_tape=True, order=_like_query)
def attention(
    tape: Tape,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    same_dtype(query, key, value)
    require(
        min(query.rank, key.rank, value.rank) >= 2 + enable_gqa
        and not (causal and mask is not None)
    )
    q, k, v = query.widen(), key.widen(), value.widen()
    if mask is not None and mask.dtype != torch.bool:
        require(mask.dtype in (query.dtype, torch.float32))
        mask = mask.cast(q.dtype)
    scale = _scale_of(q, scale)

    matrix_axes = 3 if enable_gqa else 2
    outer = broadcast_shape([x.shape[:-matrix_axes] for x in (q, k, v)])
    q, k, v = (x.expand((*outer, *x.shape[-matrix_axes:])) for x in aligned([q, k, v], matrix_axes))
    shape, batch = (*q.shape[:-1], v.shape[-1]), q.shape[:-3]
    operands = [_as_four_axes(x, batch) for x in (q, k, v)]
    if mask is not None:
        mask = mask.expand((*q.shape[:-1], k.shape[-2]))
        operands.append(_as_four_axes(mask, batch))
    if dropout:
        if mask is None:
            operands.append(tape.scalar(True, torch.bool))
        operands.append(draw_kept(tape, (*operands[0].shape[:-1], k.shape[-2]), 1 - dropout))
    result = tape.emit("attention", operands, (causal,), (scale,))
    if dropout:
        result = result * kept_scale(dropout)
    return result.reshape(shape).cast(query.dtype)


def fused_attention(
    query: Value, key: Value, value: Value, causal: bool, mask: Value | None, scale: float | None
) -> Value:
    """What eager's fused kernel takes: four axes, heads that may be grouped, and a mask to add."""
    same_dtype(query, key, value)
    require(query.rank == key.rank == value.rank == 4 and query.shape[-1] == value.shape[-1])
    operands = [key.widen(), value.widen()]
    if mask is not None:
        require(mask.rank in (2, 4) and mask.dtype in (query.dtype, torch.float32))
        operands.append(mask.cast(operands[0].dtype).expand((*query.shape[:-1], key.shape[-2])))
    reals = (_scale_of(query, scale),)
    return query.widen().emit("attention", *operands, at=(causal,), reals=reals).cast(query.dtype)


def _log_of_total(q: Value, k: Value, causal: bool, mask: Value | None, scale: float) -> Value:
    """The logsumexp of each query's scores, or 0 if they are all hidden."""
    batch, heads, length, width = q.shape
    groups, shape = k.shape[1], (batch, heads, length, k.shape[2])
    grouped = q.reshape((batch, groups, heads // groups * length, width))
    scores = grouped.matmul(k.transpose()).reshape(shape) * scale
    if mask is not None:
        scores = scores + mask.cast(scores.dtype)
    if causal:
        is_seen = q.graph.positions(shape, 3) <= q.graph.positions(shape, 2)
        scores = is_seen.where(scores, -math.inf)
    total = logsumexp(scores, [3])
    return total.equals(-math.inf).where(0, total)


def _if_mask_varies(*_: object, attn_mask: torch.Tensor | None = None, **__: object) -> str | None:
    varies = attn_mask is not None and attn_mask.requires_grad
    return "PyTorch has no gradient for this mask" if varies else None


@rows(
    "_scaled_dot_product_flash_attention_for_cpu",
    takes_tape=True,
    order=like_first,
    gradient_obstacle=_if_mask_varies,
)
def fused_attention_and_totals(
    tape: Tape,
    query: Value,
    key: Value,
    value: Value,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    attn_mask: Value | None = None,
    scale: float | None = None,
) -> tuple[Value, Traced]:
    require(dropout == 0)
    result = fused_attention(query, key, value, causal, attn_mask, scale)
    totals = _log_of_total(query.widen(), key.widen(), causal, attn_mask, _scale_of(query, scale))
    return result, untracked(tape, totals, (0, 2, 1))


def _heads(x: Value, count: int) -> Value:
    batch, length, width = x.shape
    return x.reshape((batch, length, count, width // count)).transpose(1, 2)


def _multi_head(
    inputs: Sequence[Value],
    heads: int,
    weights: Sequence[Value],
    mask: Value | None,
    mask_type: int | None,
    *,
    need_weights: bool,
) -> tuple[Value, Value | None]:
    """The output, and each head's weights. Any entry of the mask that is not zero hides a key."""
    qkv_weight, qkv_bias, out_weight, out_bias = weights
    same_dtype(*inputs, *weights)
    require(all(x.rank == 3 and x.shape == inputs[0].shape for x in inputs))
    batch, length, width = inputs[0].shape
    q, k, v = (
        _heads(
            linear(x, qkv_weight.slice(0, at * width, width), qkv_bias.slice(0, at * width, width)),
            heads,
        )
        for at, x in enumerate(inputs)
    )
    scale = 1 / math.sqrt(width // heads)
    keep = None
    if mask is not None:
        keep = ~mask.cast(torch.bool)
        if mask_type == 1:
            keep = keep.reshape((batch, 1, 1, length))
    shares = None
    if need_weights:
        scores = (q * scale).matmul(k.transpose())
        shares = (scores if keep is None else keep.where(scores, -math.inf)).emit("softmax")
        mixed = shares.matmul(v)
    else:
        masks = [] if keep is None else [keep.expand((batch, heads, length, length))]
        mixed = q.emit("attention", k, v, *masks, at=(False,), reals=(scale,))
        if keep is not None:  # this path has no safe softmax
            mixed = keep.reduce("amax", [-1]).where(mixed, math.nan)
    return linear(
        mixed.transpose(1, 2).reshape((batch, length, width)), out_weight, out_bias
    ), shares


@rows("_native_multi_head_attention")
def multi_head_attention(
    query: Value,
    key: Value,
    value: Value,
    _width: int,
    heads: int,
    qkv_weight: Value,
    qkv_bias: Value,
    out_weight: Value,
    out_bias: Value,
    mask: Value | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Value, Value | None]:
    weights = (qkv_weight, qkv_bias, out_weight, out_bias)
    result, shares = _multi_head(
        (query, key, value), heads, weights, mask, mask_type, need_weights=need_weights
    )
    if shares is not None and average_weights:
        shares = shares.reduce("sum", [1]).squeeze(1) / heads
    return result, shares


@rows("_transformer_encoder_layer_fwd", takes_tensors=True, takes_nested=True)
def encoder_layer(source: Traced, width: int, heads: int, *rest: object) -> Traced:
    settings = [argument.value if isinstance(argument, Traced) else argument for argument in rest]
    x = _encoder_layer(source.value, source.padding, width, heads, *settings)  # type: ignore[arg-type]
    result = Traced.new(source.tape, x)
    result.padding = source.padding
    return result


def _encoder_layer(
    x: Value,
    present: Value | None,
    width: int,
    heads: int,
    qkv_weight: Value,
    qkv_bias: Value,
    out_weight: Value,
    out_bias: Value,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    weight1: Value,
    bias1: Value,
    weight2: Value,
    bias2: Value,
    up_weight: Value,
    up_bias: Value,
    down_weight: Value,
    down_bias: Value,
    mask: Value | None = None,
    mask_type: int | None = None,
) -> Value:
    if present is not None:
        require(mask is None)
        mask, mask_type = ~present, 1

    def attend(y: Value) -> Value:
        weights = (qkv_weight, qkv_bias, out_weight, out_bias)
        return _multi_head((y, y, y), heads, weights, mask, mask_type, need_weights=False)[0]

    def feed(y: Value) -> Value:
        hidden = linear(y, up_weight, up_bias)
        return linear(
            hidden.map("gelu") if use_gelu else hidden.map("relu"), down_weight, down_bias
        )

    for layer, weight, bias in ((attend, weight1, bias1), (feed, weight2, bias2)):
        if norm_first:
            x = x + layer(layer_norm(x, (width,), weight, bias, eps))
        else:
            x = layer_norm(x + layer(x), (width,), weight, bias, eps)
    return x


def _prefix(mask: Value) -> Value:
    require(mask.dtype == torch.bool and mask.rank == 2)
    return mask.cast(torch.int32).emit("cumprod", at=(1,)).cast(torch.bool)


@rows("_nested_tensor_from_mask_left_aligned", takes_tape=True)
def is_left_aligned(tape: Tape, x: Value, mask: Value) -> object:
    require(x.rank == 3 and mask.shape == x.shape[:2])
    return item(tape, all_of(_prefix(mask).equals(mask)))


@rows("_nested_tensor_from_mask", takes_tape=True)
def nest(tape: Tape, x: Value, mask: Value, mask_check: bool = True) -> Traced:
    require(
        x.rank == 3
        and mask.shape == x.shape[:2]
        and (not mask_check or is_left_aligned(tape, x, mask))
    )
    present = _prefix(mask)
    result = Traced.new(tape, present.unsqueeze(-1).where(x, 0))
    result.padding = present
    return result


@rows("to_padded_tensor", takes_tensors=True, takes_nested=True)
def to_padded(x: Traced, filler: float, shape: Sequence[Int]) -> Value:
    require(x.padding is not None and tuple(shape) == x.shape)
    assert x.padding is not None
    return x.padding.unsqueeze(-1).where(x.value, filler)

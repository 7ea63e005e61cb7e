"""What detectors, graph networks and sequence models do to a [count, 4] tensor of any count."""

import torch
import torch.nn.functional as F
from torch import nn
from torchvision import ops

_random = torch.Generator().manual_seed(0)
WEIGHT = torch.randn(3, 4, generator=_random)
TABLE = torch.randn(6, 4, generator=_random)

with torch.random.fork_rng():
    torch.manual_seed(0)
    LAYERS = nn.ModuleDict(
        {
            "attention": nn.MultiheadAttention(4, 2),
            "encoder": nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True),
            "lstm": nn.LSTM(4, 3, 2, bidirectional=True),
            "gru": nn.GRU(4, 3, batch_first=True),
            "gru_cell": nn.GRUCell(4, 3),
            "lstm_cell": nn.LSTMCell(4, 3),
        }
    ).requires_grad_(False)


def labels(x, column=0):
    """Integers from 0 to 5."""
    return (x[:, column].abs() * 7).long() % 6


def boxes(x):
    return torch.cat([x[:, :2], x[:, :2] + x[:, 2:].abs() + 1], 1)


def written(x, write):
    x = x.clone()
    write(x)
    return x


def edge_softmax(x):
    nodes = labels(x)
    peak = torch.zeros(6).scatter_reduce(0, nodes, x[:, 1], "amax", include_self=False)
    weights = (x[:, 1] - peak[nodes]).exp()
    return weights / torch.zeros(6).scatter_add(0, nodes, weights)[nodes]


def attend(x, **options):
    heads = x.view(1, -1, 2, 2).transpose(1, 2) if options else x[None, None]
    return F.scaled_dot_product_attention(heads, heads, heads, **options).transpose(1, 2).flatten(2)


CASES = {
    "columns": lambda x: (
        x[:, 0],
        x[:, 1:3],
        x[..., ::2],
        x[:, None],
        x[None, :, -1],
        x[:, [2, 0]],
    ),
    "rows": lambda x: (x[:3], x[2:], x[1:-1], x[-2:], x[::2], x[1::3], x[4:2]),
    "symbolic_bounds": lambda x: (
        *(TABLE[: x.shape[0]], TABLE[x.shape[0] :], TABLE[-x.shape[0] :]),
        *(x[: x.shape[0] - 2], x[x.shape[0] // 2 :]),
    ),
    "first_row": lambda x: (
        x[0] + x[-1],
        x[len(x) - 1],
        x.t()[None, ..., -len(x)],
        x[len(x) // 2, [1, 2]],
    ),
    "differences": lambda x: (x[1:] - x[:-1], x.diff(dim=0)),
    "broadcast_row": lambda x: (x - x[:1], x[-1:] * x, x[:1].expand_as(x) + 1),
    "gathered": lambda x: (TABLE[labels(x)], TABLE[labels(x), labels(x, 1) % 4]),
    "gather": lambda x: (x.gather(1, labels(x)[:, None] % 4), TABLE.index_select(0, labels(x))),
    "by_arange": lambda x: x[torch.arange(x.shape[0]), labels(x) % 4],
    "embedding": lambda x: (F.embedding(labels(x), TABLE), F.one_hot(labels(x), 6)),
    "topk": lambda x: x[:, 0].topk(min(3, len(x))),
    "sort": lambda x: (*x.sort(0), x[x[:, 0].argsort(descending=True)[:3]], *x.topk(2)),
    "cat": lambda x: (
        torch.cat([x, TABLE, x]),
        torch.cat([x, x], 1),
        torch.cat([x[:, 0], x[:, 1]]),
    ),
    "stack": lambda x: (torch.stack(x.unbind(1), -1), torch.stack([x, x]), torch.vstack([x, x])),
    "split": lambda x: (*x.split(2, 1), *x.chunk(2, -1), *x.split([1, 3], 1)),
    "split_by_count": lambda x: torch.cat([x, TABLE]).split([x.shape[0], 6]),
    "views": lambda x: (x.view(-1, 2), x.reshape(-1), x.view(-1, 2, 2).flatten(1), x.ravel()),
    "copying_views": lambda x: (x.t().reshape(-1) + 1, x[:, :2].reshape(-1, 1).squeeze(1) + 1),
    "contiguous": lambda x: x.t().contiguous().view(-1) * 2,
    "view_of_result": lambda x: ((x.t() * 2).t().view(-1), (x[:, None] + x).view(-1, 4)),
    "view_by_count": lambda x: x.view(x.shape[0], -1),
    "expand": lambda x: (WEIGHT.expand(x.shape[0], 3, 4) * x[:, None], x.expand(2, -1, -1) + 1),
    "repeat": lambda x: (x.repeat(2, 1), x.repeat_interleave(2, 0), WEIGHT.repeat(x.shape[0], 1)),
    "tile": lambda x: (x.tile(2), *torch.broadcast_tensors(x[:, :1], x)),
    "rearranged": lambda x: (x.flip(0), x.roll(2, 0), x.roll(1), F.pad(x, (1, 0, 2, 1)), x.tril()),
    "diagonals": lambda x: (x.diagonal(1), x[:, 0].diag(), torch.eye(x.shape[0])),
    "factories": lambda x: (
        *(torch.zeros_like(x), x.new_ones(x.shape[0], 2), torch.full((x.shape[0],), 3)),
        *(torch.arange(x.shape[0]), torch.linspace(0, 1, x.shape[0])),
    ),
    "meshgrid": lambda x: torch.stack(torch.meshgrid(x[:, 0], TABLE[:, 0], indexing="ij"), -1),
    "sums": lambda x: (x.sum(), x.sum(0), x.prod(0), x.cumsum(0), (x > 0).any(0), (x > 0).all()),
    "means": lambda x: (x.mean(), x.mean(0), x.mean(1), x.var(1), x.logsumexp(0), x.nansum(0)),
    "row_extremes": lambda x: (*x.max(1), x.argmin(1), x.amax(-1, keepdim=True)),
    "extremes": lambda x: (x.max(), *x.min(0), x.argmax()),
    "softmax": lambda x: (x.softmax(0), x.softmax(1), x.log_softmax(0), x.sigmoid()),
    "products": lambda x: (x @ WEIGHT.t(), x.t() @ x, x @ x.t(), x @ WEIGHT[0], x[:, 0] @ x),
    "batched_products": lambda x: (x[:, :, None] @ x[:, None], x.view(-1, 2, 2) @ WEIGHT[:2]),
    "einsum": lambda x: (torch.einsum("nd,nd->n", x, x), torch.einsum("nd,md->nm", x, x)),
    "outer": lambda x: (x[:, 0].outer(x[:, 1]), torch.linalg.cross(x[:, :3], x[:, 1:])),
    "linear": lambda x: F.silu(F.linear(x, WEIGHT, WEIGHT[:, 0])),
    "index_add": lambda x: torch.zeros(6, 4).index_add(0, labels(x), x),
    "scatter": lambda x: (
        torch.zeros(6, 4).scatter_add(0, labels(x)[:, None].expand_as(x), x),
        torch.zeros(6, 4).scatter_reduce(0, labels(x)[:, None].expand(-1, 4), x, "mean"),
        torch.zeros(6, 4).index_put((labels(x),), x, accumulate=True),
    ),
    "edge_softmax": edge_softmax,
    "norms": lambda x: (x.norm(dim=1), x.norm(), torch.linalg.norm(x, dim=-1), F.normalize(x)),
    "distances": lambda x: (F.cosine_similarity(x, x + 1), F.pairwise_distance(x, x * 2)),
    "norm_layers": lambda x: (
        *(F.layer_norm(x, (4,)), F.rms_norm(x, (4,)), F.group_norm(x, 2)),
        F.batch_norm(x, WEIGHT[0], WEIGHT[1].abs()),
    ),
    "clamp": lambda x: (x.clamp(0, 1), x.clamp(max=x.shape[0]), x.maximum(WEIGHT[0])),
    "choices": lambda x: (x.where(x > 0, 0), x.masked_fill(x[:, :1] > 0, 1), x.half().float()),
    "losses": lambda x: (F.cross_entropy(x, labels(x) % 4), F.mse_loss(x, x * 2)),
    "attention": lambda x: (attend(x), attend(x, is_causal=True)),
    "convolution": lambda x: F.conv2d(x.view(-1, 1, 2, 2), TABLE.view(6, 1, 2, 2)).flatten(1),
    "pooling": lambda x: F.max_pool1d(x.t()[None], 2, ceil_mode=True),
    "signal": lambda x: F.conv1d(x.t()[None], TABLE[..., None].expand(-1, -1, 3), padding=1),
    "resized": lambda x: F.interpolate(x.t()[None], scale_factor=1.3, mode="linear"),
    "attention_layer": lambda x: LAYERS.attention(x[:, None], x[:, None], x[:, None]),
    "encoder_layer": lambda x: LAYERS.encoder(x[None]),
    "recurrent_in_time": lambda x: (LAYERS.lstm(x[:, None]), LAYERS.gru(x[None])),
    "recurrent_in_batch": lambda x: LAYERS.gru(x[:, None].expand(-1, 3, -1)),
    "cells": lambda x: (LAYERS.gru_cell(x), LAYERS.lstm_cell(x)),
    "all_pairs": lambda x: (
        torch.cdist(x, x + 1),
        torch.cdist(x, TABLE, p=1),
        torch.kron(x, WEIGHT),
    ),
    "neighbours": lambda x: (torch.cdist(x, x) < 3).fill_diagonal_(False).nonzero(),
    "pairs": lambda x: x[torch.triu_indices(len(x), len(x), 1)],
    "along": lambda x: x.take_along_dim(x.argsort(0)[:, :1], 0),
    "membership": lambda x: (
        torch.isin(labels(x), labels(TABLE)),
        torch.isin(labels(TABLE), labels(x)),
    ),
    "halves": lambda x: (*x.tensor_split(2), *torch.cat([x, x * 2]).chunk(2)),
    "sizes_as_tensors": lambda x: (torch.tensor([len(x), 3]), torch.as_tensor(len(x) / 2)),
    "float_ranges": lambda x: (torch.arange(0, len(x), 2.0), torch.arange(len(x) // 2) / len(x)),
    "index_writes": lambda x: written(
        x, lambda y: y.__setitem__((torch.arange(len(x)), 0), x[:, 1])
    ),
    "broadcast_writes": lambda x: written(x, lambda y: y.__setitem__(slice(None), WEIGHT[:1])),
    "column_writes": lambda x: written(x, lambda y: y.__setitem__((..., 0), x[:, 1] * 2)),
    "row_writes": lambda x: written(x, lambda y: y.__setitem__(slice(1, None), x[:-1])),
    "updates": lambda x: written(x, lambda y: (y[:, ::2].clamp_(0, 1), y[:2].add_(1))),
    "mask_writes": lambda x: written(x, lambda y: y.__setitem__(x[:, 0] > 0, x[x[:, 0] > 0] * 2)),
    "mask_fill": lambda x: written(x, lambda y: y.__setitem__(y < 0, 0)),
    "mask_row": lambda x: written(x, lambda y: y.__setitem__(x[:, 0] > 0, WEIGHT[0])),
    "nonzero": lambda x: ((x > 0).nonzero(), *(x > 0).nonzero(as_tuple=True), x.relu().argwhere()),
    "where": lambda x: x[torch.where(x[:, 0] > 0)],
    "masked": lambda x: (x[x > 0], x.masked_select(x[:, :1] > 0), x.t()[:, x[:, 0] > 0]),
    "masked_scatter": lambda x: x.masked_scatter(x > 0, -x[x > 0]),
    "unique": lambda x: labels(x).unique(return_inverse=True, return_counts=True),
    "unique_rows": lambda x: (x > 0).long().unique(dim=0, return_inverse=True, return_counts=True),
    "unique_consecutive": lambda x: (x > 0).unique_consecutive(True, True),
    "repeat_by_tensor": lambda x: (
        x.repeat_interleave(labels(x), 0),
        torch.repeat_interleave(labels(x)),
    ),
    "bincount": lambda x: (labels(x).bincount(), labels(x).bincount(minlength=4)),
    "classes": lambda x: F.one_hot(labels(x)),
    "counted": lambda x: (x[: (x[:, 0] > 0).sum()], torch.arange((x > 0).sum().item())),
    "box_sizes": lambda x: (ops.box_area(x), ops.box_convert(x, "cxcywh", "xyxy")),
    "box_overlaps": lambda x: (
        ops.box_iou(boxes(x), boxes(x)),
        ops.generalized_box_iou(boxes(x), boxes(TABLE)),
    ),
    "box_filters": lambda x: (ops.clip_boxes_to_image(x, (1, 2)), ops.remove_small_boxes(x, 0.1)),
    "nms": lambda x: x[ops.nms(boxes(x), x[:, 0], 0.2)][:3],
    "batched_nms": lambda x: ops.batched_nms(boxes(x), x[:, 0], labels(x) % 2, 0.2),
}

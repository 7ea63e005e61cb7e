"""Each row of the ATen table gives eager's values, dtypes, shapes and layouts, natively."""

import importlib
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

import rushlight
from checks import assert_same, count
from rushlight._aten import ROWS
from rushlight._capture import vision
from rushlight._ir.dtypes import DTYPES

NAMES = {"torch": torch, "F": F, "nn": nn, "inf": math.inf}

# Expressions over x and y, both [2, 4, 6, 5]; m, a mask like them; i, three indices below 4; and
# `w(*shape)`, a fixed random tensor.
EXPRESSIONS = """
x.abs().sqrt() + x.abs().rsqrt() + x.reciprocal() + x.exp2() + x.expm1() + x.erf()
x.abs().log() + x.abs().log1p() + x.abs().log2() + x.abs().log10()
x.sin() + x.cos() + x.tanh() + x.sigmoid() + x.sinh() + x.cosh() + x.atan() + x.atan2(y)
x.tanh().tan() + x.sin().asin().sin() + x.sin().acos().cos() + (x.sin() / 2).atanh()
(x.floor(), x.ceil(), x.round(), x.trunc(), x.frac(), x.sign(), x.deg2rad(), x.rad2deg())
(x.add(y, alpha=3), x.sub(y, alpha=0.5), 2 - x, 3 / x, x.div(y, rounding_mode="trunc"))
(x % 0.7, x.fmod(y), x // y, x**2, x**3, x**-1, x.abs() ** 1.7, 2**x, x.abs() ** y)
(x.clamp(-1, 1), x.clamp(min=y), x.clamp_max(0), x.maximum(y), x.minimum(y))
((x / m).nan_to_num(), (x / m).isinf(), (m / m).isnan(), (x / m).isposinf(), x.isfinite())
(torch.where(m, x, 0), torch.where(m, 1, y), torch.where(m, 1.0, 2), x.masked_fill(m, -inf))
(x.lerp(y, 0.3), x.lerp(y, y), x.addcmul(x, y, value=2), x.addcdiv(x, y))
(m & (x > y), m | (x <= 0), m ^ (x != y), ~m, m.logical_and(x), x.logical_not(), m + m, m * m)
(i << 2, i >> 1, i & 1, i | 4, i ^ i, ~i, i**2, i / 2, -i % 3)
(F.relu(x), F.relu6(x), F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), F.mish(x))
(F.elu(x), F.selu(x), F.celu(x, 2), F.leaky_relu(x), F.softplus(x, 2), F.logsigmoid(x))
(F.hardswish(x), F.hardsigmoid(x), F.threshold(x, 0.1, 9), F.glu(x, 1), F.prelu(x, w(4)))
(x.view(2, 4, -1), x.flatten(1), x.unflatten(2, (2, -1)), x.permute(3, 1, 0, 2).reshape(5, -1))
(x[1, ::2, -3:], x[..., None, 4], x.narrow(2, -2, 2), x[:, :1].squeeze(1), x[0, 0].t(), x.mT)
(x.unbind(3), x.split(3, 1), x.split([1, 4], 3), x.chunk(2, -1), x[:, :1].expand(-1, 3, -1, -1))
(x.diagonal(1, 2, 3) + 0, x.unfold(2, 3, 2) + 0, x.movedim(1, -1), x.detach())
(x.clone(), x.transpose(1, 2).contiguous(), x.contiguous(memory_format=torch.channels_last))
(x.double(), x.half(), x.long(), x.bool(), x.to(torch.bfloat16, copy=True), x.type_as(i))
(torch.cat([x, y], 2), torch.cat([x, m], -1), torch.stack([x, y], 1), x.repeat(2, 1, 1, 2, 1))
(F.pad(x, (1, 2, -1, 3), value=7), F.pad(x, (2, 1, 3, 0), "reflect"))
(F.pad(x, (2, 1, 0, 4), "replicate"))
(F.pad(x, (1, 1, 2, 2), "circular"), x.flip(1, 3), x.roll((1, -2), (2, 3)), x.roll(7))
(x.repeat_interleave(2, 1), F.pixel_shuffle(x, 2), F.pixel_unshuffle(x[..., :4], 2))
(x.tril(), x.triu(1), x.slice_scatter(y[:, 1:3], 1, 0, 2), x.select_scatter(y[0], 0, 1))
(torch.zeros_like(x), x.new_ones(3), torch.full((2,), 3), torch.full_like(m, 1), torch.eye(3, 4))
(torch.arange(1, 9, 2), torch.arange(0, 1, 0.3), torch.arange(5, 0, -2), torch.linspace(-1, 2, 7))
(torch.arange(4, -1, -1.0, dtype=torch.int64), torch.arange(x.shape[2], dtype=torch.float64))
(x.sum(), x.sum((0, 2), keepdim=True), m.sum(1), x.mean(-1), x.prod(3), m.count_nonzero(0))
(x.amax((1, 2)), x.min(), x.max(2), x.min(1, True), x.argmax(), x.argmin(2), x.aminmax(dim=0))
(m.any(), m.all(3), m.any((0, 1), True), x.logsumexp(1), x.cumsum(2), x.cumprod(3), m.cumsum(1))
(x.var(), x.std(1), x.var((2, 3), correction=0, keepdim=True), torch.var_mean(x, 2))
(x.norm(), x.norm(1, dim=2), torch.linalg.vector_norm(x, inf, 1), x.norm(3, 3), F.normalize(x))
(x.sort(2), x.sort(descending=True, stable=True), x.argsort(1), x.topk(2, 2), x.topk(1, 1, False))
(F.embedding(i, x[0, :, 0]), x.index_select(1, i), x.take(-i), x.gather(1, i.expand(1, 2, 2, 3)))
(x[:, i], x[:, i, i], x[:, i, :, -i], x[:, i[:, None], i], x[m], x[:, m[0]], x.masked_select(m))
(m.nonzero(), torch.where(m), x.masked_scatter(m, y), F.one_hot(i, 5), m[0, 0, 0, 0].nonzero())
(x.round().unique(True, True, True), m.unique(), m[0, 0].unique(True, True, True, 1))
(m.unique_consecutive(True, True), m[0, :, :, 0].unique_consecutive(True, True, 0), F.one_hot(i))
(i.bincount(), i.bincount(x[0, 0, 0, :3], 6), i.int().bincount(i), x[0, :3].repeat_interleave(i, 0))
(torch.repeat_interleave(i.int()), x.repeat_interleave(i[0]), (m / m).unique())
(i.repeat_interleave(i * 0 + 2, output_size=6), w(*x.shape[2:]).kron(w(2, 3)))
(torch.isin(x.round(), i), torch.isin(x.mul(9).round(), y.mul(9).round(), invert=True))
(x.diff(), x.diff(2, 1, y, y[:, :1]), m.diff(dim=2), x.take_along_dim(-i.view(1, 3, 1, 1), 1))
(x[0, 0].clone().fill_diagonal_(2), x[0, 0, :, :2].clone().fill_diagonal_(1, True))
(torch.cdist(x, y[:1]), torch.cdist(x, y, 1), torch.cdist(w(30, 12).cos(), y.reshape(20, 12)))
(x.tensor_split(3, 3), x.chunk(4, 2), x.chunk(4, 3), torch.arange(0.5, x.size(2), 0.75))
(x.scatter(1, x.argsort(1), y), x.scatter(2, i.view(1, 1, 3, 1), 5), x.scatter_add(1, m.long(), y))
[x.scatter_reduce(1, m.long(), y, r) for r in ("mean", "amax", "prod")]
[x.scatter_reduce(1, m.long(), y, r, include_self=False) for r in ("mean", "amin", "prod")]
(x.index_add(1, i, y[:, :3], alpha=2), x.index_fill(2, -i, 3), x.index_copy(1, i[:1], y[:, :1]))
(x.index_put((m,), w(1)[0]), x.index_put((m,), y[m]), x.index_put((i % 2, i), y[0, 0], True))
(F.cross_entropy(x[0, 0, :3], i), F.cross_entropy(x, m[:, 0].long(), w(4).abs(), ignore_index=1))
(x @ y.mT, x @ w(5), w(6) @ x, x[0].bmm(y[0].mT), x[0, 0].mv(w(5)), w(5).dot(x[0, 0, 0]))
(F.linear(x, w(7, 5), w(7)), w(3).addmm(x[0, 0], w(5, 3), beta=2, alpha=3))
(w(6).baddbmm(x[0], y[0].mT))
(torch.einsum("bhij,bhkj->bik", x, y), x.flatten().outer(i), torch.tensordot(x, y, ([2], [2])))
(F.conv2d(x, w(6, 4, 3, 3), w(6), padding=1))
(F.conv2d(x, w(8, 1, 2, 3), None, 2, (0, 2), (2, 1), 4))
(F.conv2d(x[0], w(3, 4, 2, 2), padding="same"), F.conv1d(x[0], w(4, 3, 2), w(4), 2, 1, 2, 2))
(F.conv_transpose2d(x, w(4, 3, 3, 2), w(6), 2, 1, 1, 2))
(F.conv_transpose1d(x[0], w(6, 2, 4), stride=3))
(F.max_pool2d(x, 3, 2, 1), F.max_pool2d(x, 2, ceil_mode=True, return_indices=True))
(F.max_pool1d(x[0], 2))
(F.avg_pool2d(x, 3, 2, 1, True, False), F.avg_pool2d(x[0], 2, divisor_override=3))
(F.avg_pool1d(x[0], 2))
(F.adaptive_avg_pool2d(x, 1), F.adaptive_avg_pool2d(x, (4, 3)), F.adaptive_max_pool2d(x, (2, 1)))
[F.interpolate(x, scale_factor=1.5, mode=mode) for mode in ("nearest", "nearest-exact")]
[F.interpolate(x, scale_factor=1.5, mode=mode) for mode in ("bilinear", "bicubic")]
(F.interpolate(x, (4, 9), mode="bilinear", align_corners=True))
(F.interpolate(x[0], 8, mode="linear"))
F.interpolate(torch.cat([x] * 9, 2), scale_factor=(2.015, 9.0))
(x.softmax(-1), x.softmax(1), x.log_softmax(2), F.softmin(x, 0, dtype=torch.float64))
(F.layer_norm(x, (5,), w(5), w(5)), F.layer_norm(x, (6, 5)), F.rms_norm(x, (5,), w(5)))
(F.group_norm(x, 2, w(4), w(4)), F.instance_norm(x), F.batch_norm(x, w(4), w(4).exp(), w(4), w(4)))
(F.scaled_dot_product_attention(x, y, x))
(F.scaled_dot_product_attention(x[0], y[0], y[0], is_causal=True))
F.scaled_dot_product_attention(x, y[:, :2], x[:, :2], m[:, :1, :, :1].mT, enable_gqa=True)
F.scaled_dot_product_attention(x, y[:1], y[:1, ..., :3], w(6, 6), scale=0.3)
(F.dropout(x, 0.5, False), F.dropout(x, 1.0), F.dropout2d(x, 0.0), torch.equal(x, y))
(F.mse_loss(x, y), F.smooth_l1_loss(x, y), F.softshrink(x), F.unfold(x, 2), x.logit(1e-3))
(F.huber_loss(x, y, "none", delta=0.5), F.binary_cross_entropy(x.sigmoid(), m.float(), w(5)))
((x * m).xlogy(y), torch.xlogy(2, y), torch.cat([i[:0], x], 1), F.mse_loss(x, y, reduction="none"))
F.grid_sample(x, y[:, :3, :, :2] / 2, align_corners=False)
""".strip().splitlines()


def fixed(*shape):
    return torch.arange(math.prod(shape)).mul(12.9898).sin().view(shape)


def arguments(memory_format):
    x, y = (torch.randn(2, 4, 6, 5).contiguous(memory_format=memory_format) for _ in range(2))
    return x, y, torch.rand(2, 4, 6, 5) > 0.4, torch.randint(4, (3,))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("dynamic", "memory_format"),
    [
        (False, torch.contiguous_format),
        (False, torch.channels_last),
        (True, torch.contiguous_format),
    ],
    ids=["static", "channels_last", "symbolic"],
)
@pytest.mark.parametrize("expression", EXPRESSIONS, ids=lambda text: text[:40])
def test_expression_matches_eager(expression, dynamic, memory_format):
    function = eval(f"lambda x, y, m, i: {expression}", NAMES | {"w": fixed})
    fast = rushlight.compile(function, fullgraph=True, dynamic=dynamic)
    for _ in range(2):
        given = arguments(memory_format)
        actual, expected = fast(*given), function(*given)
        assert_same(actual, expected, rtol=1e-4, atol=1e-4)
        for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
            if isinstance(theirs, torch.Tensor) and theirs.is_contiguous():
                assert ours.is_contiguous()
    assert count("runs") == 2


def outcome(function, *args):
    try:
        return function(*args)
    except RuntimeError:
        return None


BINARY = [
    *("add", "sub", "mul", "div", "floor_divide", "remainder", "pow", "maximum"),
    *("eq", "lt", "logical_or", "bitwise_xor"),
]


@pytest.mark.parametrize("name", BINARY)
def test_every_pair_of_dtypes_promotes_or_raises_as_in_eager(name):
    operator = getattr(torch, name)
    for first, second in itertools.product(DTYPES, [*DTYPES, True, 3, 2.5]):
        x = (
            torch.tensor([-7.5, 0, 2, 100])
            .to(torch.int64 if first == torch.uint8 else first)
            .to(first)
        )
        if isinstance(second, torch.dtype):
            others = [torch.tensor([3, 1, 2.5, 2]).to(second), torch.tensor(2).to(second)]
        else:
            others = [] if name in ("maximum", "logical_or") else [second]
        valid = [y for y in others if outcome(operator, x, y) is not None]
        function = lambda x, ys: [operator(x, y) for y in ys]  # noqa: E731
        assert_same(rushlight.compile(function, fullgraph=True)(x, valid), function(x, valid))
        for y in (y for y in others if not any(y is other for other in valid)):
            with pytest.raises(RuntimeError):
                rushlight.compile(operator)(x, y)


LAYERS = {
    "lstm": lambda: nn.LSTM(5, 7, 2, bidirectional=True, proj_size=3),
    "lstm_without_bias": lambda: nn.LSTM(5, 7, bias=False, batch_first=True),
    "gru": lambda: nn.GRU(5, 7, 2, batch_first=True, bidirectional=True),
    "rnn": lambda: nn.RNN(5, 7, nonlinearity="relu"),
    "encoder_layer": lambda: nn.TransformerEncoderLayer(
        5, 1, 8, activation="gelu", norm_first=True
    ),
    "embedding_and_norm": lambda: nn.Sequential(nn.Linear(5, 6), nn.RMSNorm(6), nn.GLU()),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("layer", LAYERS)
def test_layer_matches_eager_at_every_length(layer, dtype):
    model = LAYERS[layer]().to(dtype).eval()
    fast = rushlight.compile(model, fullgraph=True, dynamic=True)
    for shape in [(3, 4, 5), (6, 2, 5), (2, 9, 5)]:
        x = torch.randn(shape, dtype=dtype)
        assert_same(fast(x), model(x))
    assert count("compiles") == 1


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("batch_first", [False, True], ids=["slow_path", "fast_path"])
def test_multi_head_attention_with_masks(batch_first, need_weights):
    layer = nn.MultiheadAttention(8, 2, batch_first=batch_first).eval()
    hidden = torch.ones(3, 3, dtype=torch.bool).triu(1)
    padding = torch.arange(3) >= torch.tensor([[3], [1], [2]])

    def function(x):
        masks = [
            {},
            {"key_padding_mask": padding},
            {"attn_mask": hidden, "key_padding_mask": padding},
        ]
        return [layer(x, x, x, need_weights=need_weights, **mask) for mask in masks]

    fast = rushlight.compile(function, fullgraph=True)
    for x in torch.randn(2, 3, 3, 8):
        assert_same(fast(x), function(x))


def test_every_row_names_an_operator_that_pytorch_has():
    importlib.import_module("torch._inductor.inductor_prims")  # defines those that Dynamo emits
    importlib.import_module("torchvision")
    vision._library()

    def exists(name):
        namespace, _, rest = name.rpartition("::")
        packet, overload = rest.split(".")
        spellings = (packet, f"{packet}_")
        found = (getattr(getattr(torch.ops, namespace or "aten"), s, None) for s in spellings)
        return any(hasattr(operator, overload) for operator in found)

    assert [name for name in ROWS if not exists(name)] == []

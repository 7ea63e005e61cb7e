"""Native gradients: against finite differences, and against eager where those say nothing."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import gradcheck, gradgradcheck
from torch.utils._pytree import tree_leaves

import rushlight
from checks import assert_same, count, falls_back, left_to_pytorch

NAMES = {
    "torch": torch,
    "F": F,
    "inf": math.inf,
    "i": torch.tensor([2, 0, 2]),
    "spots": torch.tensor([[1, 1, 0, 3], [2, 2, 2, 0], [3, 0, 1, 2]]),
    "order": torch.tensor([2, 0, 3, 1]).expand(3, 4),
}


pytestmark = pytest.mark.usefixtures("gradients_on")


def define(expression):
    function = eval(f"lambda x, y: {expression}", dict(NAMES))
    return lambda x, y: tuple(tree_leaves(function(x, y)))


def leaf(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def lines(text):
    return pytest.mark.parametrize("expression", text.strip().splitlines(), ids=lambda e: e[:40])


def check_two_orders(function, *inputs, **options):
    fast = rushlight.compile(function, fullgraph=True, **options)
    assert gradcheck(fast, inputs, fast_mode=True)
    assert gradgradcheck(fast, inputs, fast_mode=True)
    assert count("runs") > 0
    assert not left_to_pytorch()


# Each differentiable core operator is in one of these, over x and y of [3, 4].
@lines("""
(-x, x.abs(), x.relu(), x.clone(), x.floor() + x.ceil() + x.trunc() + x.round() + x // y)
(x.abs().sqrt(), x.exp(), x.expm1(), x.abs().log(), x.abs().log1p(), x.sin(), x.cos())
(x.tanh(), x.erf(), x.sigmoid(), F.silu(x), F.gelu(x), F.gelu(x, approximate="tanh"))
(x + y[0], x - y[:, :1], x * y, x / y.exp(), x.fmod(y), x % y, x.abs() ** y, x**4, x.atan2(y))
(x.minimum(y), x.maximum(y[0]), torch.where(x > y, x, y[0]))
(x.sum(0), x.prod(1), (x * (spots > 0)).prod(), x.amax(1), x.amin(), x.cumsum(1), x.cumprod(0))
(x.reshape(2, 6).t(), x[0].expand(2, 4), x[1:, ::2], x.flip(1), x.unbind(1), x.chunk(2))
(torch.cat([x, y], 1), F.pad(x, (1, 2)), x.slice_scatter(y[:, :2], 1, 0, 4, 2))
(x[i], x.gather(1, spots), F.embedding(i, x), x.sort(1).values, x.scatter(1, order, y))
[x.scatter_reduce(1, spots, y, mode) for mode in ("sum", "prod", "amin", "amax")]
(x @ y.t(), x.view(3, 2, 2) @ y[0].view(2, 2), F.linear(x, y, y[:, 0]))
(x.softmax(1), x.log_softmax(0), F.cross_entropy(x, i))
(F.layer_norm(x, (4,), y[0], y[1]), F.rms_norm(x, (4,), y[2]))
F.group_norm(x.t()[None], 2, y[0], y[1])
F.batch_norm(x, None, None, y[0], y[1], training=True)
F.scaled_dot_product_attention(x.view(1, 2, 3, 2), y.view(1, 2, 3, 2), x.view(1, 2, 3, 2).sin())
F.scaled_dot_product_attention(x[None], y[None], x[None], y[:, :3])
F.conv2d(x.view(1, 1, 3, 4), y.view(3, 1, 2, 2), y[:, 0], (1, 2), 1)
F.conv2d(x.view(1, 2, 3, 2), y.view(2, 1, 3, 2), padding=1, groups=2)
F.conv_transpose2d(x.view(1, 2, 2, 3), y.view(2, 1, 3, 2), stride=2, padding=1, output_padding=1)
(F.max_pool2d(x[None], 2, 1), F.avg_pool2d(x[None], 2, 1, 1), F.adaptive_avg_pool2d(x[None], 2))
[F.interpolate(x[None, None], (4, 7), mode=mode) for mode in ("nearest", "bilinear", "bicubic")]
""")
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "symbolic"])
def test_two_orders_match_finite_differences(expression, dynamic):
    function = define(expression)
    # The sine keeps the second derivative of a linear operator from vanishing.
    bent = lambda x, y: tuple(result.sin() for result in function(x, y))  # noqa: E731
    check_two_orders(bent, leaf(3, 4), leaf(3, 4), dynamic=dynamic)


RECURRENT = {
    "lstm": lambda: nn.LSTM(2, 3, 2, proj_size=2),
    "gru": lambda: nn.GRU(2, 3, batch_first=True, bidirectional=True),
    "rnn": lambda: nn.RNN(2, 3, nonlinearity="relu"),
}


@pytest.mark.parametrize("layer", RECURRENT)
def test_a_loop_matches_finite_differences_and_eager_at_every_length(layer):
    model = RECURRENT[layer]().double()
    function = lambda x: tuple(tree_leaves(model(x)))  # noqa: E731
    check_two_orders(function, leaf(3, 2, 2))

    rushlight.reset_counters()
    fast = rushlight.compile(function, fullgraph=True, dynamic=True)
    for shape in [(4, 3, 2), (6, 5, 2)]:
        x = leaf(*shape)
        wanted = [x, *model.parameters()]
        assert_same(gradients(fast(x), wanted), gradients(function(x), wanted))


def gradients(results, wanted):
    """Of each result by itself, so that none can hide another's."""
    found = []
    for result in results:
        seed = torch.arange(1, result.numel() + 1).view(result.shape).to(result.dtype)
        found.append(
            torch.autograd.grad(result, wanted, seed, retain_graph=True, allow_unused=True)
        )
    return found


def check_against_eager(expression, x, y):
    function = define(expression)
    fast = rushlight.compile(function, fullgraph=True)
    wanted = [x.requires_grad_(), y.requires_grad_()]
    actual, expected = fast(x, y), function(x, y)
    assert_same(actual, expected)
    pairs = zip(gradients(actual, wanted), gradients(expected, wanted), strict=True)
    for index, (ours, theirs) in enumerate(pairs):
        assert_same(ours, theirs, msg=lambda text, index=index: f"result {index}: {text}")
    assert count("runs") > 0
    assert not left_to_pytorch()


def every_pair(*numbers):
    pairs = torch.tensor(list(itertools.product(numbers, repeat=2)), dtype=torch.float64)
    return pairs[:, 0].clone(), pairs[:, 1].clone()


@lines("""
(x.relu(), x.abs(), x.sign(), x.floor(), x.frac(), x.nan_to_num(), x.minimum(y), x.maximum(y))
(x.clamp(-1, 1), x.clamp(min=0), x.clamp_max(1), x.clamp(1, -1), x.clamp(y), x.clamp(max=y))
(x.clamp(y, y.flip(0)), F.threshold(x, 1, 5), F.leaky_relu(x), torch.where(x > y, x, y))
(x.sqrt(), x.rsqrt(), x.log(), x.log1p(), x.exp(), x.tanh(), x.sigmoid(), x / y, x * y)
(x**y, x**0, x**1, x**2, x**0.5, x**-1, x**-2, x**1.5, 0**x, 2**x)
""")
def test_gradients_are_eagers_at_ties_zero_infinity_and_nan(expression):
    check_against_eager(expression, *every_pair(0, 1, -1, 2, math.inf, -math.inf, math.nan))


@lines("""
(F.relu6(x), F.hardtanh(x), F.hardsigmoid(x), F.hardswish(x), F.hardshrink(x), F.softshrink(x))
(F.elu(x), F.selu(x), F.celu(x), F.softplus(x), F.mish(x), F.logsigmoid(x), F.silu(x), F.gelu(x))
(x.asin(), x.acos(), x.atanh(), x.atan2(y), x.log2(), x.sinh(), x.xlogy(y), x.logaddexp(y))
(F.l1_loss(x, y), F.smooth_l1_loss(x, y), F.huber_loss(x, y, delta=2), F.mse_loss(x, y))
(F.binary_cross_entropy_with_logits(x, y), x.div(y, rounding_mode="trunc"))
F.binary_cross_entropy(x.clamp(0, 1), y.detach().sigmoid(), reduction="none")
""")
def test_gradients_are_eagers_at_bounds_and_where_an_unused_branch_overflows(expression):
    check_against_eager(expression, *every_pair(0, 1, -1, 3, -3, 6, 0.5, 800, -800))


@lines("""
(x.max(), x.min(), x.amax(1), x.max(1).values, x.min(0, True).values, x.aminmax(dim=1))
((x / x).max(), (x / x).max(1).values, x.sort(stable=True).values, x.logsumexp(1))
(x.prod(), x.prod(1), x.cumprod(1), x.cumprod(0), x.std(1), x.var(1), torch.std_mean(x, 0))
([x.norm(p, 1) for p in (0.5, 1, 1.5, 2, 3, inf, -inf)], F.normalize(x))
(F.max_pool2d(x[None], 2, 1), F.adaptive_max_pool2d(x[None], 1), F.max_pool1d(x, 2))
[x.scatter_reduce(1, spots, y, mode) for mode in ("prod", "mean", "amin", "amax")]
[x.scatter_reduce(1, spots, y, mode, include_self=False) for mode in ("prod", "mean", "amax")]
(x.scatter(1, spots, y), x.index_fill(1, i, y[0, 0]), x.index_put((i,), y, True))
(F.embedding(i, x, padding_idx=2), F.embedding(i, x, scale_grad_by_freq=True))
(F.affine_grid(x.view(2, 2, 3), (2, 1, 2, 3), False), F.fold(x.t(), (2, 4), 2), x.nansum(1))
(torch.ops.aten.norm(x, 2, [1], False, dtype=x.dtype), x.dist(y), x.renorm(2, 0, 1), x.trace())
((x * 2).zero_(), (x * 2).fill_(y[0, 0]), (x * 2).copy_(y), torch.zeros_like(x) + y)
(torch.cat([x, y[0, :0]]), torch.cat([x[0, :0], y[0, :0]]), torch._weight_norm(x + 1, y[:, :1]))
""")
def test_gradients_are_eagers_among_ties_zeros_and_repeats(expression):
    x = torch.tensor([[0, 0, 0, 0], [2, -1, 2, -1], [3, 0, 3, 3]], dtype=torch.float64)
    y = torch.tensor([[0, 1, 0, 2], [2, 2, 0, -1], [3, 3, 1, 0]], dtype=torch.float64)
    check_against_eager(expression, x, y)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_floats_round_their_gradients_once(dtype):
    x, y = torch.randn(2, 64).to(dtype)
    expression = "(x.tanh(), x.sigmoid(), F.gelu(x), F.silu(x), x * y.float(), x + y[0])"
    check_against_eager(expression, x, y)


@pytest.mark.parametrize(
    "name", ["relu", "exp", "exp2", "sqrt", "rsqrt", "reciprocal", "tan", "tanh", "sigmoid"]
)
def test_an_operand_that_eager_does_not_save_may_change_before_the_backward_run(name):
    function = getattr(torch, name)
    found = []
    for each in (rushlight.compile(function, fullgraph=True), function):
        x = torch.tensor([0.5, 2.0], dtype=torch.float64, requires_grad=True)
        result = each(x)
        x.detach().add_(1)
        found.append(gradients([result], [x]))
    assert_same(*found)


def test_dropout_passes_gradients_through_the_elements_that_it_kept():
    fast = rushlight.compile(lambda x: F.dropout(x, 0.75), fullgraph=True)
    x = torch.ones(200, requires_grad=True)
    for _ in range(2):
        result = fast(x)
        assert set(result.tolist()) == {0, 4}
        assert_same(torch.autograd.grad(result.sum(), x)[0], result.detach())


@lines("""
F.embedding(i, x, sparse=True)
x.gather(1, spots, sparse_grad=True)
torch.special.entr(x.abs())
""")
def test_a_gradient_that_cannot_be_eagers_leaves_the_operator_to_pytorch(expression):
    function = define(expression)
    fast = rushlight.compile(function)
    x, y = leaf(3, 4), leaf(3, 4)
    fast(x.detach(), y.detach())
    assert not left_to_pytorch()
    with falls_back("gradient"):
        results = fast(x, y)
    assert_same(gradients(results, [x]), gradients(function(x, y), [x]))

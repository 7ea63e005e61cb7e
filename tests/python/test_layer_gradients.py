"""Matmul, the norms, attention and the losses in f32, whose gradients have kernels of their own."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

import rushlight
from checks import assert_same, count, left_to_pytorch

BATCH, ROWS, WIDTH = 4, 6, 20


pytestmark = pytest.mark.usefixtures("gradients_on")


def heads(x, count):
    return x.unflatten(-1, (count, -1)).transpose(1, 2)


def attend(x, y, mask=None, **options):
    keys = heads(y, 2)
    return F.scaled_dot_product_attention(heads(x, 2), keys, keys.sin(), mask, **options)


def labels(x):
    """One for each row of x, with 2 among them."""
    return (torch.arange(x.shape[0] * ROWS) * 7 % 5).view(-1, ROWS)


# The first query sees no key.
SEEN = torch.ones(ROWS, ROWS, dtype=torch.bool).tril(-1)
WEIGHTS = torch.linspace(0.5, 2, WIDTH)

# Over x and y of [batch, ROWS, WIDTH], and w of [WIDTH, WIDTH].
expressions = pytest.mark.parametrize(
    "expression",
    """
F.linear(x, w, w[0])
(x @ w, w @ x.mT, x @ y.mT, x @ w[0], w[0] @ x.mT, x[:, None] @ y[:2].mT)
(torch.addmm(w[1], x[0], w, beta=2, alpha=3), torch.baddbmm(w[:6, :6], x, y.mT))
(x.softmax(-1), x.softmax(1), x.log_softmax(-1), x.log_softmax(0))
torch._safe_softmax(x[..., :ROWS].masked_fill(~SEEN, -math.inf), -1)
(F.layer_norm(x, (WIDTH,), w[0], w[1]), F.layer_norm(x, (ROWS, WIDTH), y[0]))
(F.rms_norm(x, (WIDTH,), w[0]), F.rms_norm(x, (ROWS, WIDTH)), F.layer_norm(x, (WIDTH,)))
(F.group_norm(x, 2, w[0, :ROWS], w[1, :ROWS]), F.group_norm(x.mT, 5, w[2]))
(attend(x, y), attend(x, y, is_causal=True), attend(x, y[:, :4], scale=0.5))
(attend(x, y, SEEN), attend(x, y, w[:ROWS, :ROWS].masked_fill(~SEEN, -math.inf)))
F.scaled_dot_product_attention(heads(x, 4), heads(y[..., :10], 2), heads(y, 2), enable_gqa=True)
F.scaled_dot_product_attention(x, y[:1], y[1:2], w[0, :ROWS])
[F.cross_entropy(x.flatten(0, 1), labels(x).flatten(), reduction=r) for r in ("none", "sum")]
[F.cross_entropy(x.mT, labels(x), WEIGHTS, ignore_index=2, label_smoothing=s) for s in (0, 0.1, 1)]
(F.cross_entropy(x[0], labels(x)[0], label_smoothing=0.2), F.cross_entropy(w[0], labels(x)[0, 1]))
[F.cross_entropy(x, y.softmax(1), w[0, :ROWS], label_smoothing=s) for s in (0, 0.1)]
(F.cross_entropy(x, y, reduction="none"), F.cross_entropy(w[0], w[1]))
(F.nll_loss(w[:ROWS].log_softmax(1), labels(x)[0]), F.nll_loss(x.mT, labels(x), WEIGHTS))
F.embedding(labels(x), w, padding_idx=2) * x
""".strip().splitlines(),
    ids=lambda expression: expression[:40],
)


def define(expression):
    function = eval(f"lambda x, y, w: {expression}")
    return lambda *inputs: tree_leaves(function(*inputs))


def leaves(batch=BATCH):
    shapes = [(batch, ROWS, WIDTH), (batch, ROWS, WIDTH), (WIDTH, WIDTH)]
    return [(torch.randn(shape) / 2).requires_grad_() for shape in shapes]


def gradients(results, inputs, **options):
    generator = torch.Generator().manual_seed(0)
    seeds = [torch.randn(r.shape, generator=generator).to(r.dtype) for r in results]
    return torch.autograd.grad(results, inputs, seeds, allow_unused=True, **options)


def two_orders(function, inputs):
    results = function(*inputs)
    first = gradients(results, inputs, create_graph=True)
    bent = sum(gradient.sin().sum() for gradient in first if gradient is not None)
    return results, first, gradients([bent], inputs, materialize_grads=True)


@expressions
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "symbolic"])
def test_two_orders_are_eagers(expression, dynamic):
    function = define(expression)
    fast = rushlight.compile(function, fullgraph=True, dynamic=dynamic)
    for batch in (BATCH, 7) if dynamic else (BATCH,):
        inputs = leaves(batch)
        with sdpa_kernel(SDPBackend.MATH):  # the other has no second derivative
            expected = two_orders(function, inputs)
        assert_same(two_orders(fast, inputs), expected, rtol=2e-4, atol=2e-4)
    assert count("runs") > 0
    assert not left_to_pytorch()


@expressions
def test_under_autocast_gradients_are_as_near_to_the_truth_as_eagers(expression):
    function = define(expression)
    fast = rushlight.compile(function, fullgraph=True)
    inputs = leaves()
    exact = gradients(function(*inputs), inputs)
    with torch.autocast("cpu"):
        ours, theirs = fast(*inputs), function(*inputs)
    assert [r.dtype for r in ours] == [r.dtype for r in theirs]
    found = zip(gradients(ours, inputs), gradients(theirs, inputs), exact, strict=True)
    for actual, eager, truth in found:
        assert (actual is None) == (truth is None)
        if truth is not None:
            assert (actual - truth).norm() <= 1.5 * (eager - truth).norm() + 1e-5 * truth.norm()


@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"attn_mask": SEEN}], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_attention_drops_the_same_weights_on_the_way_back(options, dtype):
    chance = 0.25
    fast = rushlight.compile(
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, dropout_p=chance, **options),
        fullgraph=True,
    )
    q, k = (torch.randn(30, 3, ROWS, 4, dtype=dtype, requires_grad=True) for _ in range(2))
    # With these values, the result is the weights themselves.
    v = torch.eye(ROWS, dtype=dtype).repeat(30, 3, 1, 1).requires_grad_()
    actual = fast(q, k, v)
    weights = F.scaled_dot_product_attention(q, k, v.detach(), **options)
    kept = actual != 0
    assert kept.sum() / (weights != 0).sum() == pytest.approx(1 - chance, abs=0.04)
    assert not torch.equal(fast(q, k, v), actual)

    expected = (weights * kept / (1 - chance)) @ v
    assert_same(actual, expected)
    assert_same(gradients([actual], [q, k, v]), gradients([expected], [q, k, v]))


def test_attention_saves_nothing_as_large_as_its_scores():
    fast = rushlight.compile(F.scaled_dot_product_attention, fullgraph=True)
    q, k, v = (torch.randn(1, 2, 300, 8, requires_grad=True) for _ in range(3))
    fast(q, k, v)
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), lambda t: t):
        fast(q, k, v)
    assert sizes == [q.numel()] * 3


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_a_mean_over_no_labels_is_nan_and_has_eagers_gradient(smoothing):
    def loss(x, target):
        return [F.cross_entropy(x, target, label_smoothing=smoothing)]

    fast = rushlight.compile(loss, fullgraph=True)
    x, target = torch.randn(3, 5, requires_grad=True), torch.full((3,), -100)
    actual, expected = fast(x, target), loss(x, target)
    assert_same((actual, gradients(actual, [x])), (expected, gradients(expected, [x])))


def test_a_class_that_cannot_be_chosen_gets_no_gradient():
    fast = rushlight.compile(F.cross_entropy, fullgraph=True)
    x = torch.tensor([[0, -math.inf, 1e4], [-1e4, -math.inf, 2]], requires_grad=True)
    target = torch.tensor([2, 0])
    actual, expected = [fast(x, target)], [F.cross_entropy(x, target)]
    assert_same((actual, gradients(actual, [x])), (expected, gradients(expected, [x])))


@pytest.mark.parametrize("label", [5, -1])
def test_a_label_out_of_range_raises(label):
    fast = rushlight.compile(F.cross_entropy, fullgraph=True)
    x = torch.randn(2, 5, requires_grad=True)
    fast(x, torch.tensor([0, 1]))
    with pytest.raises(IndexError, match=str(label)):
        fast(x, torch.tensor([0, label]))


@pytest.mark.parametrize("loss", [F.cross_entropy, F.nll_loss])
def test_class_weights_that_need_a_gradient_are_refused_as_in_eager(loss):
    x, weight = torch.randn(2, 5, requires_grad=True), torch.rand(5, requires_grad=True)
    with pytest.raises(RuntimeError, match="not differentiable with respect to argument 'weight'"):
        rushlight.compile(loss)(x, torch.tensor([0, 1]), weight)

"""The less common rows give eager's values and gradients, natively, compiled and lazily."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

import rushlight
from checks import assert_same, check_call, check_native, count, falls_back, left_to_pytorch
from rushlight import lazy

NAMES = {"torch": torch, "F": F, "aten": torch.ops.aten, "inf": math.inf}

WAYS = {
    "compile": lambda function: rushlight.compile(function, fullgraph=True),
    "lazy": lambda function: lambda *args: function(*(lazy.wrap(x.clone()) for x in args)),
}
each_way = pytest.mark.parametrize("way", WAYS)


def lines(text):
    return pytest.mark.parametrize("expression", text.strip().splitlines(), ids=lambda e: e[:40])


def plain(tree):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), tree)


def with_gradients(function, *args):
    results = tree_leaves(function(*args))
    varying = [y for y in results if y.requires_grad]
    seeds = [torch.arange(y.numel(), dtype=y.dtype).cos().view(y.shape) for y in varying]
    wanted = [x for x in args if x.requires_grad]
    found = torch.autograd.grad(varying, wanted, seeds, allow_unused=True) if varying else ()
    return plain([results, found])


# Over x and y, both [2, 4, 6, 5]; and i, which is [2, 0, 2, 3, 1, 1].
@lines("""
(x.abs().add(1).acosh(), x.asinh(), x.hypot(y), x.copysign(y), x.fmax(y), x.fmin(y), x.sinc())
(x.exp().lgamma(), x.exp().digamma(), x.exp().polygamma(2), (x.exp() + 1).mvlgamma(2), x.angle())
(x.erfc(), (x.tanh() * 0.9).erfinv(), x.i0(), x.signbit(), x.frexp(), x.nextafter(y))
(x.median(), x.median(2), x.nanmedian(1, True), x.kthvalue(2), x.quantile(0.3, 1))
(x.cummax(2), x.cummin(1), x.logcumsumexp(3), x.detach().round().mode(2).values)
(torch.searchsorted(x.detach().sort().values, y.detach()), torch.bucketize(x, i.sort()[0] - 1))
(x.detach().histc(5), x.detach().histogram(4, weight=y.detach().abs(), density=True))
[torch.histogramdd(x.detach()[..., :2], b, density=True) for b in ([2, 3], [i[1:4] / 2] * 2)]
(F.conv3d(x[None], y.view(2, 2, 3, 4, 5)[..., :2], y[0, 0, 0, :2], (2, 1, 1), 1, (1, 1, 2)))
F.conv_transpose3d(x[None], y[:, None, :2, :2, :3], None, 2, 1, 1)
(F.avg_pool3d(x, 2, 1, 1), F.max_pool3d(x, 2, return_indices=True), F.adaptive_avg_pool3d(x, 3))
(F.adaptive_max_pool2d(x, (4, 3), True), F.adaptive_max_pool3d(x, 3, True))
F.fractional_max_pool2d(x, 2, 3, None, True, y.detach()[:, :, 0, :2].sigmoid())
[F.grid_sample(x, y[..., :2], mode, "border", False) for mode in ("bilinear", "bicubic")]
F.grid_sample(x[None], y[None, ..., :3], "bilinear", "reflection", True)
[F.interpolate(x, (3, 7), mode=m, antialias=True) for m in ("bilinear", "bicubic")]
[F.interpolate(x[None], (3, 7, 4), mode=m) for m in ("nearest", "trilinear")]
[F.embedding_bag(i, x[0, :, 0], i[1:4], mode=m, padding_idx=3) for m in ("sum", "mean", "max")]
[F.embedding(i, x[0, :, 0].detach() * 1, max_norm=2, norm_type=p) for p in (1, 2)]
F.embedding_bag(i.view(2, 3), x[0, :, 0], mode="sum", per_sample_weights=y[:, 0, 0, :3])
([torch.cdist(x, y, p) for p in (0.5, 1, 3, inf)], F.pdist(x[0, 0]))
(F.multi_margin_loss(x[0, 0], i, 2), F.multilabel_margin_loss(x[0, 0].t(), i.expand(5, 6) - 1))
(F.bilinear(x[0], y[0], x[1, :, :5]), y[0, 0, 0, :1].addbmm(x[0], y[1].mT, beta=2))
(x.put(i[2:5], y[0, 0, 0, :3]), x.index_reduce(2, i, y, "mean"), x.nonzero_static(size=3))
(x.as_strided((3, 4), (7, 2)), x.as_strided([2], [5], 9), x.new_empty_strided([2], [3]).zero_())
(x.detach().as_strided_scatter(y[0, 0], (6, 5), (20, 2), 3), x[0, 0, 0].gather(0, i[:0].byte()))
[torch.segment_reduce(x[0].view(12, 10)[:9], r, lengths=i) for r in ("sum", "mean")]
[torch.segment_reduce(x, r, offsets=i[1:4].expand(2, 3), axis=1) for r in ("max", "min")]
torch.segment_reduce((x[0].view(12, 10)[:9] + 1).relu(), "prod", lengths=i, initial=2)
F.ctc_loss(x.view(8, 6, 5).log_softmax(2), i.expand(6, 6) + 1, i + 5, i)
F.ctc_loss(x.view(8, 6, 5), i.expand(6, 6) // 2, i * 2, i, 4, "none", zero_infinity=True)
F.ctc_loss(x.view(8, 6, 5), i.expand(6, 6) // 2, [4, 0, 4, 2, 8, 1], [2, 0, 2, 3, 6, 1], 4, "none")
(F.ctc_loss(x[0], i.view(6, 1), [4] * 6, [1] * 6, 4), F.ctc_loss(y[0, 0], i[2:], [6], [4], 4))
""")
@each_way
@pytest.mark.usefixtures("native_training")
@pytest.mark.filterwarnings("ignore:index_reduce")
def test_expression_and_its_gradients_match_eager(expression, way):
    function = eval(f"lambda x, y, i: {expression}", dict(NAMES))
    ours = WAYS[way](function)
    for _ in range(2):
        x, y = (torch.randn(2, 4, 6, 5, requires_grad=True) for _ in range(2))
        given = x, y, torch.tensor([2, 0, 2, 3, 1, 1])
        expected = with_gradients(function, *given)
        assert_same(with_gradients(ours, *given), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_the_make_up_of_a_float_is_exact_to_the_ends_of_its_range(dtype):
    limits = torch.finfo(dtype)
    least = limits.smallest_normal
    sizes = [0, least * limits.eps, least / 2, least, least * 2, 0.3, 0.5, 1, 2, limits.max]
    sizes = torch.tensor([*sizes, math.inf, math.nan], dtype=dtype)
    x = torch.cat([sizes, -sizes])
    function = lambda x: (x.frexp(), x[:, None].nextafter(x))  # noqa: E731
    actual, expected = rushlight.compile(function, fullgraph=True)(x), function(x)
    assert_same(actual, expected, rtol=0, atol=0)
    assert_same(actual[1].nan_to_num().signbit(), expected[1].nan_to_num().signbit())


@pytest.mark.usefixtures("native_training")
def test_ctc_takes_labels_that_lie_end_to_end():
    function = lambda x, *rest: F.ctc_loss(x.log_softmax(2), *rest)  # noqa: E731
    fast = rushlight.compile(function, fullgraph=True)
    for lengths in ([1, 4, 2], [3, 0, 4], [2, 2, 3]):
        x, labels = torch.randn(9, 3, 4, requires_grad=True), torch.randint(1, 4, (7,))
        given = x, labels, torch.tensor([9, 7, 8]), torch.tensor(lengths)
        assert_same(with_gradients(fast, *given), with_gradients(function, *given))


@pytest.mark.usefixtures("native_training")
def test_ctc_has_a_true_second_derivative_where_eager_has_none():
    function = lambda x, labels: F.ctc_loss(x.log_softmax(2), labels, [4, 3], [2, 1])  # noqa: E731
    x = torch.randn(4, 2, 3, dtype=torch.float64, requires_grad=True)
    given = x, torch.tensor([[1, 1], [2, 0]])
    assert torch.autograd.gradgradcheck(WAYS["compile"](function), given, fast_mode=True)


@pytest.mark.usefixtures("native_training")
def test_new_lengths_for_ctc_compile_nothing_on_lazy_tensors():
    x, labels = torch.randn(9, 2, 4, requires_grad=True), torch.randint(1, 4, (2, 4))
    for lengths in ([1, 4], [3, 0], [2, 2]):

        def loss(x, lengths=lengths):
            return F.ctc_loss(x, labels, [9, 8 - lengths[0]], lengths, reduction="sum")

        assert_same(with_gradients(WAYS["lazy"](loss), x), with_gradients(loss, x))
        if lengths == [1, 4]:
            compiles = count("compiles")
    assert count("compiles") == compiles


@pytest.mark.usefixtures("gradients_on")
def test_ties_for_a_segments_maximum_get_eagers_gradient():
    function = lambda x: torch.segment_reduce(x, "max", lengths=torch.tensor([2, 1, 3]))  # noqa: E731
    fast, distinct = WAYS["compile"](function), torch.arange(6.0, requires_grad=True)
    tied = torch.tensor([1.0, 1, 2, 3, 0, 3], requires_grad=True)
    assert_same(with_gradients(WAYS["lazy"](function), tied), with_gradients(function, tied))
    assert_same(with_gradients(fast, distinct), with_gradients(function, distinct))
    assert not left_to_pytorch()

    fast = rushlight.compile(function)
    fast(distinct)
    with falls_back("ties"):
        assert_same(with_gradients(fast, tied), with_gradients(function, tied))


def test_as_strided_counts_from_the_start_of_an_inputs_storage():
    function = lambda x: x.as_strided((2, 2), (1, 2), 3) * 2  # noqa: E731
    fast, memory = rushlight.compile(function), torch.arange(20.0)
    for start in (0, 2, 0):
        assert_same(fast(memory[start : start + 8]), function(memory[start : start + 8]))
    assert not left_to_pytorch()
    with falls_back("outside an input"):
        assert_same(fast(memory[5:13]), function(memory[5:13]))


def test_a_write_through_as_strided_reaches_the_input():
    def function(x):
        x.as_strided((3,), (4,)).neg_()

    check_native(function, torch.randn(3, 3), torch.randn(3, 3), torch.randn(3, 3).t())


def test_a_tensor_may_say_where_to_split():
    function = lambda x, at: [part * 2 for part in x.tensor_split(at)]  # noqa: E731
    fast = rushlight.compile(function, fullgraph=True)
    for at in ([1, 4], [2, -1], 3):
        check_call(fast, function, torch.randn(6), torch.tensor(at))


# Over x, which is 20,000 numbers evenly between 0 and 1.
@lines("""
x.clone().exponential_(2)
x.clone().geometric_(0.3)
x.clone().cauchy_(1, 2)
x.clone().log_normal_(0.5, 0.7)
x.clone().random_(-3, 9)
torch.randint_like(x, 7)
x.square().bernoulli()
torch.normal(x, x * 2)
x[torch.randperm(len(x))][:9000]
x[::1000].multinomial(len(x), True)
x[::4000].expand(len(x), 5).multinomial(2)[:, 1]
F.rrelu(x - 1, training=True)
""")
@each_way
def test_draws_have_eagers_distribution_and_follow_the_seed(expression, way):
    function = eval(f"lambda x: {expression}", dict(NAMES))
    x, ours = torch.linspace(0, 1, 20_000), WAYS[way](function)
    torch.manual_seed(1)
    first, second = plain([ours(x), ours(x)])
    torch.manual_seed(1)
    assert_same(plain(ours(x)), first)
    assert not torch.equal(first, second)
    assert not left_to_pytorch()

    theirs = function(x)
    assert (first.dtype, first.shape) == (theirs.dtype, theirs.shape)
    ranks = (torch.searchsorted(draws.sort().values, theirs) for draws in (first, theirs))
    # Kolmogorov and Smirnov's test, which true draws fail once in a million times.
    assert torch.sub(*ranks).abs().max() < 3.8 * math.sqrt(len(theirs))


@pytest.mark.parametrize(
    ("function", "need"),
    [
        (torch.bernoulli, "chances lie between 0 and 1"),
        (lambda x: torch.normal(x, x), "no deviation is negative"),
        (lambda x: x.multinomial(1), "weights are finite, not negative"),
        (lambda x: x.log().histogram(3)[0], "the data of a histogram are finite"),
    ],
)
def test_values_that_eager_rejects_are_rejected(function, need):
    good, bad = torch.tensor([0.5, 0.25]), torch.tensor([0.5, -0.25])
    with pytest.raises(RuntimeError) as expected:
        function(bad)
    fast = rushlight.compile(function)
    fast(good)
    with pytest.raises(RuntimeError, match=str(expected.value)[:12]):
        fast(bad)

    rushlight.reset_counters()
    sound, unsound = function(lazy.wrap(good)), function(lazy.wrap(bad))
    assert count("syncs") == 0
    with pytest.raises(RuntimeError, match=rf"{need}.*test_rarer_operators.py"):
        lazy.sync()
    assert sound.cpu().isfinite().all()
    with pytest.raises(RuntimeError, match=need):
        unsound.cpu()

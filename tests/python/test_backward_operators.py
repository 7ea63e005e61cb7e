"""The operators that PyTorch's autograd and optimisers call have rows that give eager's results."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import rushlight
from checks import assert_same
from rushlight._capture.operators import look_up

aten = torch.ops.aten


class Replay(TorchDispatchMode):
    """Runs each of some operators natively too, on copies of its arguments, and compares."""

    def __init__(self, *marks, **tolerance):
        super().__init__()
        self.marks = marks
        self.tolerance = tolerance
        self.calls = []

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if any(mark in func.name() for mark in self.marks):
            self.calls.append((func, copied((args, kwargs))))
        return func(*args, **kwargs)

    @torch.no_grad()
    def check(self):
        assert self.calls
        for func, arguments in self.calls:
            assert look_up(func).row, func
            ours, theirs = copied(arguments), copied(arguments)
            fast = rushlight.compile(lambda a, k, func=func: func(*a, **k), fullgraph=True)
            actual, expected = fast(*ours), func(*theirs[0], **theirs[1])
            if func is aten.mkldnn_rnn_layer_backward.default and not theirs[0][17]:
                expected = (*expected[:3], None, None, *expected[5:])  # of biases that are not used
            assert_same((actual, ours), (expected, theirs), **self.tolerance)


def copied(tree):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), tree)


NAMES = {"torch": torch, "F": F, "i": torch.tensor([2, 0, 2])}

# Over x and y, both [2, 4, 6, 5]; w, of [4]; and i, three indices below 4.
EXPRESSIONS = """
(x.relu(), x.tanh(), x.sigmoid(), F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), F.mish(x))
(F.softplus(x, 2, 1), F.hardsigmoid(3 * x), F.hardswish(3 * x), F.hardtanh(x), F.glu(x, 1))
(F.hardshrink(x), F.softshrink(x), F.logsigmoid(x), x.sigmoid().logit(0.3), F.prelu(x, w))
(F.leaky_relu(x), F.leaky_relu_(x * 1), F.elu(x, 2), F.elu_(x * 1), F.selu(x), F.celu(x, 2))
(x.softmax(1), x.log_softmax(-1), x[0, 0, 0, 0].softmax(0))
(F.mse_loss(x, y), F.huber_loss(x, y, "none"), F.smooth_l1_loss(x, y, reduction="sum", beta=0.5))
(F.soft_margin_loss(x, y.detach()), F.binary_cross_entropy(x.sigmoid(), y.detach().sigmoid()))
(F.nll_loss(x[0, :3, 0], i, ignore_index=0), F.nll_loss(x, y.argmax(1), w.detach().exp()))
(x[1, 1::2, -3:], x.diagonal(1, 2, 3), x.unfold(2, 3, 2), x.masked_scatter(x > 0, y))
(F.pad(x, (2, 1, 3, 0), "reflect"), F.pad(x, (2, 1, 0, 4), "replicate"))
(F.embedding(i, x[0, :, 0]), F.embedding(i, x[0, :, 0], 0, scale_grad_by_freq=True))
(F.layer_norm(x.mT, (6,)), F.layer_norm(x + 9, (6, 5), y[0, 0], y[0, 1]))
(F.group_norm(x, 2, w, w * 2), F.group_norm(x, 4), F.instance_norm(x, weight=w))
[F.batch_norm(x + 3, w.detach() + 3, w.detach().exp(), w, w * 2, on) for on in (True, False)]
(F.conv2d(x, y[..., :3, :2], w[:2], 2, 1), F.conv1d(x[0], y[0, :, :3, :2], None, 1, 0, 2, 2))
F.conv_transpose2d(x, y.transpose(0, 1)[..., :2, :2], w, 2, 1, 1, 2)
(F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 3, 2, 1), F.adaptive_avg_pool2d(x, (4, 3)))
[F.interpolate(x, (9, 4), mode=m) for m in ("nearest", "nearest-exact", "bilinear", "bicubic")]
(F.interpolate(x[0], scale_factor=1.5, mode="linear"), F.interpolate(x[0], 7))
F.scaled_dot_product_attention(x, y, x * y, is_causal=True)
F.scaled_dot_product_attention(x, y[:, :2], x[:, :2], x[:, :1, :, :1].mT > 0, enable_gqa=True)
torch.native_dropout(x, 0.5, False)
""".strip().splitlines()

FORWARD = ("native_", "_for_cpu", "log_sigmoid_forward")


@pytest.mark.usefixtures("gradients_on")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["f32", "f64"])
@pytest.mark.parametrize("expression", EXPRESSIONS, ids=lambda e: e[:40])
def test_operator_below_autograd_matches_eager(expression, dtype):
    shapes = {"x": (2, 4, 6, 5), "y": (2, 4, 6, 5), "w": (4,)}
    leaves = {k: torch.randn(s, dtype=dtype, requires_grad=True) for k, s in shapes.items()}
    replay = Replay("backward", *FORWARD, rtol=1e-4, atol=1e-5)
    with replay:
        results = [y for y in tree_leaves(eval(expression, NAMES | leaves)) if y.requires_grad]
        torch.autograd.backward(results, [torch.randn_like(y) for y in results])
    replay.check()


OPTIMISERS = {
    "adam": lambda p, **way: torch.optim.Adam(p, 0.1, weight_decay=0.1, amsgrad=True, **way),
    "adamw": lambda p, **way: torch.optim.AdamW(p, 0.1, maximize=True, **way),
    "sgd": lambda p, **way: torch.optim.SGD(p, 0.1, **way),
    "nesterov": lambda p, **way: torch.optim.SGD(p, 0.1, 0.9, 0, 0.1, nesterov=True, **way),
    "dampened": lambda p, **way: torch.optim.SGD(p, 0.1, 0.9, 0.5, **way),
    "adagrad": lambda p, **way: torch.optim.Adagrad(p, 0.1, 0.1, 0.1, **way),
}


@pytest.mark.parametrize("way", ["foreach", "fused"])
@pytest.mark.parametrize("name", OPTIMISERS)
def test_operators_of_an_optimiser_match_eager(name, way):
    parameters = list(nn.Linear(5, 3).parameters())
    optimiser = OPTIMISERS[name](parameters, **{way: True})
    replay = Replay("_foreach_", "_fused_")
    with replay:
        for _ in range(2):
            for parameter in parameters:
                parameter.grad = torch.randn_like(parameter)
            nn.utils.clip_grad_norm_(parameters, 0.5, foreach=True)
            optimiser.step()
    replay.check()


@pytest.mark.parametrize("found_inf", [0.0, 1.0])
def test_fused_step_unscales_gradients_or_skips_as_eager_does(found_inf):
    lists = [[torch.rand(3)] for _ in range(4)]
    settings = {"lr": torch.tensor(0.1), "beta1": 0.9, "beta2": 0.99, "weight_decay": 0.0}
    settings |= {"eps": 1e-8, "amsgrad": False, "maximize": False}
    settings |= {"grad_scale": torch.tensor(4.0), "found_inf": torch.tensor(found_inf)}
    replay = Replay("_fused_")
    with replay:
        torch._fused_adam_(*lists, [], [torch.tensor(2.0)], **settings)
    replay.check()


@pytest.mark.parametrize("first", [1.0, float("inf"), float("nan")])
def test_unscaling_finds_what_is_not_finite(first):
    gradients = [torch.tensor([first, 2]), torch.rand(3, 2).bfloat16()]
    replay = Replay("_amp_")
    with replay:
        torch._amp_foreach_non_finite_check_and_unscale_(gradients, torch.zeros(1), torch.rand(1))
    replay.check()


def test_list_operator_reads_what_it_wrote_to_an_earlier_tensor():
    def function(x, y):
        torch._foreach_add_([x, y, x], [y, x, y])
        return torch._foreach_addcmul([x, y], [y, y], [x, x], torch.tensor([2.0, 3.0]))

    ours = torch.randn(3), torch.randn(3)
    theirs = copy.deepcopy(ours)
    fast = rushlight.compile(function, fullgraph=True)
    assert_same((fast(*ours), ours), (function(*theirs), theirs))

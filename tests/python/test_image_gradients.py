"""Training convolution, pooling, interpolation and batch norm, against eager."""

import copy

import pytest
import torch
from torch import nn

import rushlight
from checks import assert_same, count, left_to_pytorch

IMAGE = (3, 16, 9, 10)
SIGNAL = (3, 16, 11)

LAYERS = [
    ("nn.Conv2d(16, 24, 3, padding=1)", (4, 16, 20, 21)),
    ("nn.Conv2d(16, 20, 3, 2, 1, bias=False)", IMAGE),
    ("nn.Conv2d(16, 20, 1)", IMAGE),
    ("nn.Conv2d(16, 20, 1, 2)", IMAGE),
    ("nn.Conv2d(3, 20, 7, 2, 3)", (2, 3, 17, 18)),
    ("nn.Conv2d(16, 12, (2, 3), (3, 1), (2, 0), (1, 2), groups=4)", IMAGE),
    ("nn.Conv2d(16, 16, 3, 2, 1, groups=16)", IMAGE),
    ("nn.Conv2d(16, 32, 5, padding=2, groups=16)", IMAGE),
    ("nn.Conv2d(16, 8, 3, padding=1, padding_mode='reflect')", IMAGE),
    ("nn.Sequential(nn.ZeroPad2d((0, 1, 2, 0)), nn.Conv2d(16, 8, 3, 2))", IMAGE),
    ("nn.Conv1d(16, 8, 3, 2, dilation=2)", SIGNAL),
    ("nn.ConvTranspose2d(16, 10, 3, 2, 1, output_padding=1, groups=2)", IMAGE),
    ("nn.ConvTranspose2d(16, 16, 4, 2, 1, groups=16)", IMAGE),
    ("nn.ConvTranspose1d(16, 8, 3, dilation=3, output_padding=2)", SIGNAL),
    ("nn.MaxPool2d(3, 2, 1)", IMAGE),
    ("nn.MaxPool2d(2, (1, 3), dilation=2, ceil_mode=True)", IMAGE[1:]),
    ("nn.MaxPool1d(3, 2)", SIGNAL),
    ("nn.AdaptiveMaxPool2d(1)", IMAGE),
    ("nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False)", IMAGE),
    ("nn.AvgPool2d(2, divisor_override=3)", IMAGE),
    ("nn.AvgPool1d(3, 2, 1)", SIGNAL),
    ("nn.AdaptiveAvgPool2d((4, 7))", IMAGE),
    ("nn.AdaptiveAvgPool2d(1)", IMAGE),
    ("nn.Upsample(scale_factor=2)", IMAGE),
    ("nn.Upsample((13, 4), mode='nearest-exact')", IMAGE),
    ("nn.Upsample(scale_factor=1.5, mode='bilinear')", IMAGE),
    ("nn.Upsample((5, 17), mode='bicubic', align_corners=True)", IMAGE),
    ("nn.Upsample(20, mode='linear')", SIGNAL),
    ("nn.BatchNorm2d(16)", IMAGE),
    ("nn.BatchNorm2d(16).eval()", IMAGE),
    ("nn.BatchNorm2d(16, affine=False, track_running_stats=False)", IMAGE),
    ("nn.BatchNorm1d(16)", (20, 16)),
    ("nn.BatchNorm3d(16)", (*IMAGE, 2)),
    ("nn.InstanceNorm2d(16, affine=True, track_running_stats=True)", IMAGE),
    ("nn.InstanceNorm1d(16)", SIGNAL),
]
each_layer = pytest.mark.parametrize(("source", "shape"), LAYERS, ids=[row[0] for row in LAYERS])


pytestmark = pytest.mark.usefixtures("gradients_on")


def build(source):
    layer = eval(source, {"nn": nn})
    for tensor in (*layer.parameters(), *layer.buffers()):
        if tensor.dim() == 1:
            nn.init.uniform_(tensor, 0.5, 1.5)
    return layer


def step(model, x, *, autocast=False):
    """The result, the gradients for a fixed seed, and the buffers."""
    x = x.clone().requires_grad_()
    with torch.autocast("cpu", enabled=autocast):
        y = model(x)
    seed = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y.dtype)
    inputs = [x, *(p for p in model.parameters() if p.requires_grad)]
    return [y, *torch.autograd.grad(y, inputs, seed), *model.buffers()]


def check_steps(layer, *images, share=1e-5, autocast=False, **options):
    """Each tensor is within a share of the largest magnitude in eager's."""
    fast = rushlight.compile(copy.deepcopy(layer), fullgraph=True, **options)
    for x in images:
        results = (step(model, x, autocast=autocast) for model in (fast, layer))
        for actual, expected in zip(*results, strict=True):
            largest = expected.detach().abs().max().item() if expected.numel() else 0
            assert_same(actual, expected, rtol=0, atol=share * largest)
    assert not left_to_pytorch()


@each_layer
def test_a_step_matches_eager_in_either_layout(source, shape):
    x = torch.randn(shape)
    check_steps(build(source), x, x.transpose(1, -1).contiguous().transpose(1, -1))


@each_layer
def test_a_step_matches_eager_in_float64_as_sizes_change(source, shape):
    longer = (*shape[:-1], shape[-1] + 3) if len(shape) > 2 else (shape[0] + 3, shape[1])
    images = [torch.randn(sizes, dtype=torch.float64) for sizes in (shape, longer)]
    check_steps(build(source).double(), *images, share=1e-12, dynamic=True)


@each_layer
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_step_matches_eager_under_autocast(source, shape, dtype):
    check_steps(build(source), torch.randn(shape, dtype=dtype), share=2e-2, autocast=True)


def test_a_tied_maximum_gives_its_gradient_to_the_first():
    check_steps(nn.MaxPool2d(3, 2, 1), torch.randint(2, IMAGE).float(), share=1e-6)


@pytest.mark.parametrize("frozen", ["weight", "bias"])
@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_may_have_a_frozen_parameter(frozen, training):
    layer = build("nn.BatchNorm2d(16)").train(training)
    getattr(layer, frozen).requires_grad = False
    check_steps(layer, torch.randn(IMAGE))


def test_running_statistics_stay_out_of_autograd():
    fast = rushlight.compile(nn.BatchNorm2d(16), fullgraph=True)
    fast(torch.randn(IMAGE, requires_grad=True))
    assert not any(buffer.requires_grad for buffer in fast.buffers())


def test_an_empty_batch_gives_zero_gradients():
    model = build("nn.Sequential(nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16), nn.MaxPool2d(2)).eval()")
    check_steps(model, torch.randn(0, *IMAGE[1:]))


def test_one_backward_graph_serves_strides_that_leave_any_remainder():
    model = build("nn.Sequential(nn.Conv2d(4, 8, 3, 3), nn.BatchNorm2d(8), nn.MaxPool2d(2))")
    model[0].bias = None  # whose gradient would be nothing but rounding
    images = [torch.randn(2 + i, 4, 21 + i, 30 - i) for i in range(4)]
    check_steps(model, *images, dynamic=True)
    assert count("compiles") == 1


def test_a_gradient_penalty_matches_eager():
    model = build(
        "nn.Sequential(nn.Conv2d(16, 8, 3, 2, 1), nn.Tanh(), nn.BatchNorm2d(8), nn.MaxPool2d(2, 1),"
        " nn.Upsample(scale_factor=2, mode='bilinear'), nn.ConvTranspose2d(8, 4, 2))"
    ).double()
    x = torch.randn(IMAGE, dtype=torch.float64, requires_grad=True)

    def penalty_gradients(critic):
        (slope,) = torch.autograd.grad(critic(x).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [x, *critic.parameters()])

    fast = rushlight.compile(copy.deepcopy(model), fullgraph=True)
    assert_same(penalty_gradients(fast), penalty_gradients(model))

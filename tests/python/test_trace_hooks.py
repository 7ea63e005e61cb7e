"""Hooks, side effects and gradients in a trace."""

import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import rushlight
from checks import assert_same, check_call, gradients
from shipping import STAGES

pytestmark = pytest.mark.filterwarnings("error::rushlight.Warning")


class AddTwo(nn.Module):
    def forward(self, x):
        return x + 2


@pytest.mark.parametrize("stage", STAGES.values(), ids=STAGES)
@pytest.mark.parametrize("is_root", [True, False])
def test_the_arithmetic_of_hooks_is_traced(stage, is_root):
    module = AddTwo()
    handles = [
        module.register_forward_pre_hook(lambda _, args: args[0] + 10),
        module.register_forward_hook(lambda *_: None),
        module.register_forward_hook(lambda _, args, result: result + 30),
    ]
    traced = stage(rushlight.trace(module if is_root else nn.Sequential(module), torch.ones(())))
    for handle in handles:
        handle.remove()
    assert traced(torch.zeros(())) == 42
    assert traced(torch.ones(())) == 43


def test_global_hooks_and_those_that_take_keywords_are_traced():
    module, shift = AddTwo(), torch.randn(3)
    module.register_forward_pre_hook(
        lambda _, args, kwargs: (args, {"x": kwargs["x"] * shift}), with_kwargs=True
    )
    x = torch.randn(3)
    with nn.modules.module.register_module_forward_hook(lambda _, args, result: result * 3):
        traced, expected = rushlight.trace(module, {"x": torch.ones(3)}), module(x=x)
    assert_same(traced(x), expected)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "change",
    [
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        nn.utils.parametrizations.weight_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    ],
)
def test_a_weight_that_a_pre_hook_computes_is_no_side_effect(change):
    model = nn.Sequential(change(nn.Linear(3, 3))).eval()
    traced = rushlight.trace(model, torch.ones(2, 3))
    for parameter in model.parameters():
        parameter.add_(0.1)
    check_call(traced, model, torch.randn(2, 3))


def test_a_side_effect_is_named_and_left_out(capsys):
    model, seen = nn.Sequential(AddTwo()), []
    model.calls = 0

    def hook(_module, _args, result):
        seen.append(result)
        model.calls += 1
        print("called")  # noqa: T201

    model[0].register_forward_hook(hook)
    with pytest.warns(rushlight.Warning) as caught:
        traced = rushlight.trace(model, torch.ones(3))
    messages = " ".join(str(warning.message) for warning in caught)
    for part in ("changes seen", "sets self.calls", "print, in"):
        assert part in messages
    assert {warning.filename for warning in caught} == {__file__}
    assert_same(traced(torch.zeros(3)), torch.full((3,), 2.0))
    assert (seen, model.calls, capsys.readouterr().out) == ([], 0, "called\n")


def test_printing_a_tensor_fixes_neither_its_values_nor_its_sizes(capsys):
    def f(x):
        print(x, x.sum().item())  # noqa: T201
        return x + 1

    with pytest.warns(rushlight.Warning, match="print, in"):
        traced = rushlight.trace(f, torch.ones(2), dynamic_shapes=[{0: torch.export.Dim("n")}])
    assert capsys.readouterr().out == "tensor([1., 1.]) 2.0\n"
    assert_same(traced(torch.zeros(5)), torch.ones(5))


def test_a_buffer_that_is_assigned_is_named():
    class Average(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(2))

        def forward(self, x):
            self.mean = (self.mean + x) / 2
            return x - self.mean

    model = Average()
    with pytest.warns(rushlight.Warning, match=r"sets the buffer self\.mean \(copy_"):
        rushlight.trace(model, torch.ones(2))
    assert_same(model.mean, torch.zeros(2))


def test_hooks_that_the_function_adds_or_removes_are_put_back():
    inner = AddTwo()
    once = inner.register_forward_hook(lambda _, args, result: (once.remove(), result * 2)[1])

    def f(x):
        inner.register_forward_pre_hook(lambda _, args: args[0] + 1)
        return inner(inner(x))

    traced = rushlight.trace(f, torch.ones(()))
    assert (len(inner._forward_hooks), len(inner._forward_pre_hooks)) == (1, 0)
    assert traced(torch.zeros(())) == f(torch.zeros(())) == 9


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def _hooked_module(x):
    module = AddTwo()
    module.register_full_backward_hook(lambda *_: None)
    return module(x)


def _hooked_tensor(x):
    y = x + 2
    y.register_hook(lambda gradient: gradient * 2)
    return y


@pytest.mark.parametrize("function", [_hooked_module, _hooked_tensor])
@pytest.mark.parametrize("is_grad_enabled", [False, True])
def test_a_backward_hook_gets_a_warning(function, is_grad_enabled):
    with torch.set_grad_enabled(is_grad_enabled), pytest.warns(rushlight.Warning, match="hook"):
        traced = rushlight.trace(function, torch.ones(3, requires_grad=True))
    assert_same(traced(torch.zeros(3)), torch.full((3,), 2.0))


@pytest.mark.usefixtures("gradients_on")
@pytest.mark.parametrize(
    "function",
    [_hooked_module, _hooked_tensor, Reversal.apply, torch.special.i0e, torch.special.entr],
)
def test_a_gradient_is_eagers_or_an_error(function):
    def f(x):
        return function(x * 2) + x

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", rushlight.Warning)
        traced = rushlight.trace(f, torch.ones(3, requires_grad=True))
    x = torch.rand(3, requires_grad=True)
    assert_same(traced(x), f(x))
    try:
        actual = torch.autograd.grad(traced(x).sum(), x)
    except rushlight.Error as error:
        assert "lacks the gradient of" in str(error)  # noqa: PT017 - either outcome is right
    else:
        assert_same(actual, torch.autograd.grad(f(x).sum(), x))


@pytest.mark.usefixtures("native_training")
def test_a_trace_trains():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 1)

        def forward(self, x):
            hidden = checkpoint(self.first, x, use_reentrant=False).relu_()
            with torch.no_grad():
                scale = hidden.mean()
            return self.second(hidden * scale + (hidden * 2).detach_()).sum()

    model = Net()
    traced = rushlight.trace(model, torch.ones(2, 3))
    for x in torch.randn(2, 2, 3):
        found = []
        for module in (traced, model):
            model.zero_grad()
            module(x).backward()
            found.append(gradients(model))
        assert_same(*found)


@pytest.mark.usefixtures("gradients_on")
def test_a_gradient_through_a_tensor_computed_before_the_trace_is_an_error():
    weight = torch.ones(3, requires_grad=True)
    doubled = weight * 2

    def f(x):
        return torch.autograd.grad((x * weight * doubled).sum(), weight)

    with pytest.raises(rushlight.Error, match="doubled, which was computed before"):
        rushlight.trace(f, torch.ones(3))

"""Gradients and hooks through `torch.compile(backend="rushlight")`."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import rushlight
from checks import assert_same, count

pytestmark = pytest.mark.usefixtures("_fresh_dynamo", "native_training")


def compiled(function, dynamic=None, **options):
    return torch.compile(function, backend="rushlight", dynamic=dynamic, options=options)


def leaf(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def derivatives(function, x, order):
    results = [function(x)]
    for _ in range(order):
        results += torch.autograd.grad(results[-1].sin().sum(), x, create_graph=True)
    return results


def check_derivatives(function, order=1):
    fast = compiled(function)
    for _ in range(2):
        x = leaf(3, 3)
        assert_same(derivatives(fast, x, order), derivatives(function, x, order))


def network():
    layers = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 2)
    return nn.Sequential(*layers).double()


@pytest.mark.parametrize(("dynamic", "compiling_steps"), [(True, 1), (None, 2)])
def test_training_on_changing_batches_follows_eager(dynamic, compiling_steps):
    ours = network()
    theirs, fast = copy.deepcopy(ours), compiled(ours, dynamic)
    optimizer = torch.optim.SGD([*ours.parameters(), *theirs.parameters()], lr=0.1)
    compiles = []
    for batch in range(3, 12):
        x = torch.randn(batch, 4, dtype=torch.float64)
        optimizer.zero_grad()
        for model in (fast, theirs):
            model(x).square().mean().backward()
        optimizer.step()
        assert_same(dict(ours.state_dict()), dict(theirs.state_dict()))
        compiles.append(count("compiles"))
    assert len(set(compiles)) == compiling_steps


def test_a_whole_step_may_be_compiled_with_its_backward_pass_and_optimiser(monkeypatch):
    def step(model, optimizer, x):
        optimizer.zero_grad()
        skewed(model(x)).square().mean().backward()
        optimizer.step()
        return model(x).detach()

    traced_files = set()
    translator = torch._dynamo.symbolic_convert.InstructionTranslator
    run = translator.run
    monkeypatch.setattr(
        translator, "run", lambda self: (traced_files.add(self.f_code.co_filename), run(self))[1]
    )
    model, fast = nn.Linear(4, 2).double(), compiled(step)
    ours, theirs = ((m, torch.optim.AdamW(m.parameters())) for m in (model, copy.deepcopy(model)))
    for x in torch.randn(3, 5, 4, dtype=torch.float64):
        assert_same(fast(*ours, x), step(*theirs, x), rtol=1e-5, atol=1e-6)
    assert __file__ in traced_files
    assert [file for file in traced_files if file.startswith(rushlight.__path__[0])] == []


def test_derivatives_of_the_third_order_cross_a_graph_break():
    def function(x):
        y = (x @ x).tanh()
        torch._dynamo.graph_break()
        return y * x.softmax(1)

    check_derivatives(function, order=3)


def test_no_grad_and_detach_stop_gradients():
    def function(x):
        with torch.no_grad():
            scale = x.exp()
        return x * scale + x.detach() * x

    check_derivatives(function)


def test_a_write_to_an_argument_is_differentiated():
    fast = compiled(lambda y, x: y.mul_(x).sum())
    for _ in range(2):
        x = leaf(3)
        y = x + 1
        (fast(y, x) + y.sum()).backward()
        assert_same(x.grad, 2 * (2 * x.detach() + 1))


def test_frozen_weights_get_no_gradient_but_the_input_does():
    model = network().eval()
    fast, x = compiled(model, freeze=True), leaf(3, 4)
    fast(x).sum().backward()
    assert [parameter.grad for parameter in model.parameters()] == [None] * 6
    assert_same(x.grad, torch.autograd.grad(model(x).sum(), x)[0])


class Skewed(torch.autograd.Function):
    """Its backward is not its forward's derivative, so that using the wrong one shows."""

    @staticmethod
    def forward(ctx, x, factor):
        positive = x > 0
        ctx.save_for_backward(x)
        ctx.mark_non_differentiable(positive)
        ctx.factor, ctx.positive = factor, positive
        return x * factor, positive

    @staticmethod
    def backward(ctx, gradient, _):
        return gradient * ctx.saved_tensors[0].cos() * ctx.positive * ctx.factor, None


def skewed(x):
    y, positive = Skewed.apply(x * 2, 3)
    return y.tanh() + positive


def test_a_custom_function_keeps_its_backward_to_the_second_order():
    check_derivatives(skewed, order=2)


def test_each_call_of_a_custom_function_keeps_its_own_saved_tensors():
    fast, a, b = compiled(skewed), leaf(5), leaf(5)
    ours, theirs = (torch.autograd.grad((f(a) + f(b)).sum(), (a, b)) for f in (fast, skewed))
    assert_same(ours, theirs)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_same_dropout(reentrant):
    def function(x):
        return checkpoint(lambda y: nn.functional.dropout(y.exp()), x, use_reentrant=reentrant)

    fast = compiled(function)
    for _ in range(2):
        x = leaf(100)
        y = fast(x)
        y.sum().backward()
        assert 20 < y.count_nonzero() < 80
        assert_same(x.grad, y.detach())


def size_in_a_checkpoint(x):
    rows = x.shape[0]
    return checkpoint(lambda y: skewed(y.view(rows, 2)), x.flatten(), use_reentrant=False)


def size_in_a_hook(x):
    y, rows = x * 2, x.shape[0]
    y.register_hook(lambda gradient: gradient * rows)
    return y.tanh()


@pytest.mark.parametrize("function", [size_in_a_checkpoint, size_in_a_hook])
def test_a_body_that_uses_a_symbolic_size_costs_no_compile_for_each(function):
    fast, compiles = compiled(function, dynamic=True), []
    for rows in range(3, 16):
        x = leaf(rows, 2)
        assert_same(derivatives(fast, x, 1), derivatives(function, x, 1))
        compiles.append(count("compiles"))
    assert compiles[2] == compiles[-1]


def test_cond_is_differentiated_along_the_branch_taken():
    fast = compiled(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.square, (x,)))
    for sign in (1, -1, 1):
        x = (sign * torch.rand(3)).requires_grad_()
        fast(x).sum().backward()
        assert_same(x.grad, x.cos() if sign > 0 else 2 * x)


def test_a_tensor_hook_inside_the_graph_changes_the_gradient():
    def function(x):
        y, scale = x * 2, x.detach().cos()
        y.register_hook(lambda gradient: gradient * scale)
        return y.tanh()

    check_derivatives(function)


class Double(nn.Module):
    def forward(self, x):
        return 2 * x


def test_hooks_that_are_there_before_the_first_call_run_in_every_call():
    module, seen = Double(), []
    module.register_forward_pre_hook(lambda _, inputs: seen.append("before"))
    module.register_forward_hook(lambda _, inputs, output: output * 2)
    module.register_full_backward_hook(lambda _, *pair: seen.append([g.item() for (g,) in pair]))
    fast = compiled(nn.Sequential(module))
    for _ in range(3):
        loss = 2 * fast(torch.tensor(1.0, requires_grad=True))
        loss.backward()
        assert loss == 8
    assert seen == ["before", [8, 2]] * 3


def test_a_stored_activation_is_each_calls_own_and_carries_gradients():
    def gradients(model, stored, x):
        loss = model(x).sum() + stored["inner"].square().sum()
        return torch.autograd.grad(loss, [x, stored["inner"]])

    model, stored = network(), {}
    model[0].register_forward_hook(lambda _, inputs, output: stored.update(inner=output))
    fast = compiled(model)
    for _ in range(2):
        x = leaf(3, 4)
        assert_same(gradients(fast, stored, x), gradients(model, stored, x))


@pytest.mark.parametrize("guarded", [False, True])
def test_dynamo_sees_a_later_hook_only_if_it_guards_hooks(guarded):
    model, x = nn.Sequential(Double()), torch.ones(1)
    with torch._dynamo.config.patch(skip_nnmodule_hook_guards=not guarded):
        fast = compiled(model)
        assert fast(x) == 2
        with model[0].register_forward_hook(lambda _, inputs, output: output + 1):
            assert fast(x) == (3 if guarded else 2)
        assert fast(x) == 2


def test_a_frozen_module_evaluates_with_the_statistics_that_it_was_trained_to():
    model = nn.Sequential(nn.BatchNorm1d(2, momentum=1.0))
    fast = torch.compile(model, backend="rushlight", options={"freeze": True})
    x = torch.randn(4, 2)
    fast(x + 10)
    assert_same(fast.eval()(x), model(x).detach())


def test_the_wrapper_can_be_pickled():
    fast, x = torch.compile(nn.Linear(2, 2), backend="rushlight"), torch.randn(2)
    assert_same(pickle.loads(pickle.dumps(fast))(x), fast(x))

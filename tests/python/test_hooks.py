"""Hooks on compiled modules: each runs once, on real tensors, in eager's order."""

import contextvars
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn.modules import module as everywhere

import rushlight
from checks import as_in_eager, count, gradients
from small_nets import Apply, Block, Net, sample, step

pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook is firing")


def placed(module, where):
    """A compiled model in which `module` is the root or a child, and the object to hook."""
    fast = rushlight.compile(nn.Sequential(module) if where == "child" else module, fullgraph=True)
    return fast, fast if where == "wrapper" else module


PLACES = pytest.mark.parametrize("where", ["root", "wrapper", "child"])


@PLACES
@torch.enable_grad()
def test_the_three_kinds_of_hook_see_eagers_values_on_every_call(where):
    fast, module = placed(Apply(lambda x: 2 * x), where)
    seen = []
    module.register_forward_pre_hook(lambda _, args: seen.append(args[0].item()))
    module.register_forward_hook(lambda _, __, y: 2 * y)
    module.register_full_backward_hook(lambda _, into, out: seen.append((into, out)))
    for _ in range(3):
        seen.clear()
        loss = 2 * fast(torch.ones((), requires_grad=True))
        loss.backward()
        assert (loss.item(), seen) == (8, [1, ((8,), (2,))])
    assert count("compiles") == 1


@PLACES
def test_a_hook_fires_from_when_it_is_added_until_it_is_removed(where):
    fast, module = placed(Apply(lambda x: x + 1), where)
    seen = []
    fast(torch.tensor(0))
    with module.register_forward_hook(lambda _, __, y: seen.append(y.item())):
        fast(torch.tensor(1)), fast(torch.tensor(2))
    fast(torch.tensor(3))
    assert seen == [2, 3]


@PLACES
@torch.enable_grad()
def test_a_backward_pre_hook_added_late_changes_the_gradient(where):
    fast, module = placed(nn.Linear(3, 3, bias=False), where)
    nn.init.eye_(module.weight)
    x = torch.ones(3, requires_grad=True)
    fast(x)
    module.register_full_backward_pre_hook(lambda _, out: (2 * out[0],))
    for _ in range(2):
        assert torch.autograd.grad(fast(x).sum(), x)[0].tolist() == [2, 2, 2]


@pytest.mark.parametrize("in_function", [False, True])
def test_a_global_pre_hook_is_called_once(in_function):
    module, calls = Apply(lambda x: 2 * x), []
    fast = rushlight.compile(module.__call__ if in_function else module, fullgraph=True)
    fast(torch.tensor(0))
    with everywhere.register_module_forward_pre_hook(lambda m, a: calls.append(m) or a[0] + 1):
        assert [fast(torch.tensor(0)).item() for _ in range(2)] == [2, 2]
    assert [seen is module for seen in calls] == [True, True]
    assert fast(torch.tensor(0)) == 0


def test_a_hook_finds_its_module_in_tables_made_from_the_compiled_one():
    fast, seen = rushlight.compile(nn.Sequential(nn.Tanh())), []
    names = {module: name for name, module in fast.named_modules()}
    for module in fast.modules():
        module.register_forward_hook(lambda module, *_: seen.append(names[module]))
    fast(sample())
    assert seen == ["0", ""]


def test_hooks_chain_through_one_that_returns_nothing():
    fast, module = placed(Apply(lambda x: x + 2), "child")
    module.register_forward_pre_hook(lambda _, args: args[0] + 10)
    module.register_forward_hook(lambda *_: None)
    module.register_forward_hook(lambda _, __, y: y + 30)
    assert [fast(torch.tensor(0)).item() for _ in range(2)] == [42, 42]


def test_a_new_closure_in_the_same_place_costs_no_compile():
    model = Net()
    fast, x = rushlight.compile(model, fullgraph=True), sample()
    for round_ in range(20):
        with model.first.register_forward_hook(lambda _, __, y, k=round_: y + k if k % 2 else None):
            torch.testing.assert_close(fast(x), model(x))
        torch.testing.assert_close(fast(x), model(x))
    assert (count("compiles"), count("runs")) == (2, 40)


def test_hooks_in_ever_new_places_never_leave_a_call_to_pytorch():
    model = nn.Sequential(*[nn.Tanh() for _ in range(12)])
    fast, x = rushlight.compile(model, fullgraph=True), sample()
    model[0].register_forward_hook(lambda _, __, y: y + 1)
    for _ in range(2):
        for layer in model[1:]:
            with layer.register_forward_hook(lambda _, __, y: y * 2):
                torch.testing.assert_close(fast(x), model(x))
    assert count("compiles") == 11


def test_sizes_stay_symbolic_across_hooks():
    model = Net()
    fast = rushlight.compile(model, fullgraph=True)
    model.first.linear.register_forward_hook(lambda _, __, y: y * 2)
    model.second.register_forward_pre_hook(lambda _, args: args[0].flip(0))
    for rows in range(2, 20):
        x = sample(rows)
        torch.testing.assert_close(fast(x), model(x))
    assert count("compiles") == 2


@as_in_eager
def test_a_loss_on_a_stored_output_has_each_calls_values_and_gradients(compiler):
    model, stored = Net(), {}
    model.first.norm.register_forward_hook(lambda _, __, y: stored.update(inner=y))
    fast = compiler(model)
    for _ in range(3):
        (fast(sample()).sum() + stored["inner"].pow(3).sum()).backward()
        yield stored, gradients(model)


@as_in_eager
def test_a_stored_output_shows_a_later_write_in_place(compiler):
    model, stored = Net(), []
    model.first.linear.register_forward_hook(
        lambda _, __, y: (y.retain_grad(), stored.append(y))[0]
    )
    fast = compiler(model)
    for _ in range(3):
        yield step(fast), stored, stored[-1].grad


@as_in_eager
def test_an_edit_in_place_is_seen_by_all_that_hold_the_tensor(compiler):
    model = Net()
    model.second.register_forward_pre_hook(lambda _, args: args[0].mul_(2))
    model.first.linear.register_forward_hook(lambda _, __, y: y.__setitem__((..., 0), 1))
    fast = compiler(model)
    for _ in range(3):
        yield step(fast)


@pytest.mark.parametrize("name", ["first", "second.linear", "head"])
@as_in_eager
def test_tensor_hooks_set_by_a_module_hook_see_whole_gradients(compiler, name):
    model, seen = Net(), []

    def watch(_, args, y):
        args[0].register_hook(lambda g: seen.append(("in", g.clone())))
        y.register_hook(lambda g: seen.append(("out", g.clone())) or g * 3)

    model.get_submodule(name).register_forward_hook(watch)
    fast = compiler(model)
    for _ in range(3):
        yield step(fast), seen


@as_in_eager
def test_the_hooks_of_parameters_fire_in_eagers_order(compiler):
    model, seen = nn.Sequential(*[nn.Linear(4, 4) for _ in range(4)]), []
    fast = compiler(model)
    yield step(fast)
    for name, parameter in model.named_parameters():
        parameter.register_hook(lambda g, name=name: seen.append(name) or g + 1)
        parameter.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
    for _ in range(2):
        yield step(fast), seen


@as_in_eager
def test_hooks_take_keywords_and_may_be_prepended(compiler):
    model, seen = Net(), []

    def rescale(_, args, kwargs):
        kwargs["scale"] *= 4
        return args, kwargs

    model.second.register_forward_pre_hook(rescale, with_kwargs=True)
    model.second.register_forward_hook(lambda _, a, k, y: seen.append(dict(k)), with_kwargs=True)
    model.second.register_forward_hook(lambda _, __, y: seen.append("first") or -y, prepend=True)
    fast = compiler(model)
    for _ in range(3):
        yield step(fast), seen


@as_in_eager
def test_a_hook_may_change_the_containers_that_pass_through_it(compiler):
    inner, kept = Apply(lambda state: {"y": state["parts"][0] * 2, "state": state}), []

    def outer(x):
        state = {"parts": [x + 1]}
        result = inner(state)
        state["parts"].append(x * 3)
        return result["y"] + sum(state["parts"]), result["state"] is state

    def edit(_, args, result):
        args[0]["parts"].append(result["y"].sin())
        result["y"] = result["y"] + 1
        kept.append(args[0])

    inner.register_forward_hook(edit)
    fast = compiler(outer)
    for _ in range(3):
        yield fast(sample()), kept


@as_in_eager
def test_a_hook_runs_in_the_modes_and_the_context_of_its_place(compiler):
    layer, seen, where = nn.Linear(4, 4), [], contextvars.ContextVar("where", default="outside")

    def function(x):
        token = where.set("inside")
        with torch.no_grad():
            plain = layer(x)
        where.reset(token)
        with torch.autocast("cpu"):
            return plain, layer(x).dtype

    def look(_, __, y):
        seen.append((y.requires_grad, torch.is_grad_enabled(), (y @ y.T).dtype, where.get()))

    layer.register_forward_hook(look)
    fast = compiler(function)
    for _ in range(3):
        yield fast(sample()), seen, torch.is_grad_enabled()


@as_in_eager
def test_hooks_may_turn_gradients_off_around_a_module(compiler):
    model = Net()
    model.first.linear.register_forward_pre_hook(lambda *_: torch.set_grad_enabled(False) and None)
    model.first.linear.register_forward_hook(lambda *_: torch.set_grad_enabled(True) and None)
    fast = compiler(model)
    for _ in range(3):
        yield step(fast)


@as_in_eager
def test_a_hook_may_start_the_gradient_of_a_frozen_model(compiler):
    model, stored = Net().requires_grad_(False), []
    model.first.register_forward_hook(lambda _, __, y: stored.append(y.requires_grad_()))
    fast = compiler(model)
    for _ in range(3):
        yield torch.autograd.grad(fast(torch.randn(3, 4)).sum(), stored[-1])


@as_in_eager
def test_a_hook_may_remove_itself_and_add_others(compiler):
    model, seen = Net(), []
    fast = compiler(model)

    def once(*_):
        handles.pop().remove()
        handles.append(model.head.register_forward_hook(lambda _, __, y: seen.append(y)))

    for _ in range(3):
        handles = [model.first.register_forward_hook(once)]
        yield step(fast), step(fast), seen
        handles.pop().remove()


@as_in_eager
def test_hooks_that_forward_itself_registers_work(compiler):
    model, seen = Net(), []

    def function(x):
        inner = []
        with model.first.register_forward_hook(lambda _, __, y: inner.append(y * x)):
            y = model(x)
        y.register_hook(seen.append)
        inner[0].register_hook(lambda g: g * x.detach())
        return y.sum() + inner[0].sum()

    fast = compiler(function)
    for _ in range(3):
        fast(sample()).backward()
        yield seen, gradients(model), len(model.first._forward_hooks)


@as_in_eager
def test_global_hooks_see_every_module_and_its_gradients(compiler):
    model, seen = nn.Sequential(nn.Linear(4, 4), Apply(lambda x: nn.Tanh()(x) * x)), []
    fast = compiler(model)
    with (
        everywhere.register_module_forward_hook(lambda m, _, y: seen.append((str(m), y))),
        everywhere.register_module_full_backward_hook(lambda m, i, o: seen.append((str(m), i, o))),
    ):
        for _ in range(3):
            yield step(fast), seen


@as_in_eager
def test_a_compiled_child_and_a_hook_may_share_a_compiled_parent(compiler):
    model = nn.Sequential(Block(), compiler(Block()))
    model[0].register_forward_hook(lambda _, __, y: y * 2)
    fast = compiler(model)
    for _ in range(3):
        yield step(fast)


@as_in_eager
def test_a_view_that_has_been_used_still_gets_its_hooks(compiler):
    layer, seen = nn.Linear(4, 4), []

    def function(x):
        left, right = layer(x).chunk(2, 1)
        column = left[:, 0]
        total = (left * right).sum() + column.sin().sum()
        right.register_hook(lambda g: seen.append(g) or g * 3)
        left.retain_grad()
        return total, column, left

    fast = compiler(function)
    for _ in range(3):
        total, column, left = fast(sample())
        column.register_hook(torch.neg)
        total.backward()
        yield seen, left.grad, gradients(layer)


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
@pytest.mark.parametrize("name", ["head", ""])
@as_in_eager(fullgraph=False)
def test_a_partial_backward_hook_gets_eagers_gradients(compiler, name):
    model, seen = Net(), []
    model.first.register_forward_hook(lambda *_: seen.append("once"))
    model.get_submodule(name).register_backward_hook(lambda _, into, out: seen.append((into, out)))
    fast = compiler(model)
    for _ in range(3):
        yield step(fast), seen


def test_a_hook_may_call_compiled_modules():
    model, probe, x = Net(), rushlight.compile(Block(), fullgraph=True), sample()
    model.first.register_forward_hook(lambda _, __, y: probe(y))
    fast = rushlight.compile(model, fullgraph=True)
    torch.testing.assert_close([fast(x), fast(x)], [model(x)] * 2)
    assert (count("compiles"), count("runs")) == (2, 5)


@torch.enable_grad()
def test_a_call_keeps_nothing_that_passed_through_a_hook():
    model, seen = Net(), []
    model.first.register_forward_hook(lambda _, __, y: seen.append(weakref.ref(y)))
    fast = rushlight.compile(model, fullgraph=True)
    gc.disable()
    try:
        for _ in range(3):
            fast(sample())
            assert seen[-1]() is None
    finally:
        gc.enable()


def test_explain_names_the_hooks_that_a_graph_pauses_for():
    model = Net()
    model.first.norm.register_forward_hook(lambda *_: None)
    fast = rushlight.compile(model)
    fast(sample())
    assert "all native" in rushlight.explain(fast)
    assert "pauses for the hooks of self.first.norm" in rushlight.explain(fast)

"""Hooks on compiled modules: each runs once, on real tensors, in eager's order."""

import contextvars
import gc
import random
import weakref

import pytest
import torch
from torch import nn
from torch.nn.modules import module as everywhere
from torch.nn.utils import parametrizations, parametrize, prune

import rushlight
from checks import as_in_eager, count, error_of, gradients

pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook is firing")


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.act = nn.Linear(4, 4), nn.LayerNorm(4), nn.ReLU(inplace=True)

    def forward(self, x, scale=1.0):
        return x + self.act(self.linear(self.norm(x))) * scale


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = Block(), Block(), nn.Linear(4, 2)

    def forward(self, x):
        rows = x.shape[0]
        hidden = self.second(self.first(x.tanh()), scale=0.5)
        return self.head(hidden[:, :]).reshape(rows * 2)


def sample(rows=3):
    return torch.randn(rows, 4, requires_grad=True)


def step(fast, rows=3):
    x = sample(rows)
    y = fast(x)
    y.square().sum().backward()
    return y, x.grad, gradients(fast)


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
def test_a_hook_that_raises_ends_the_call_after_the_hooks_that_always_run(compiler):
    model, seen, failing = Net(), [], [False]

    def fail(*_):
        seen.append("fail")
        if failing[0]:
            raise KeyError("stop here")

    model.first.register_forward_hook(lambda *_: seen.append("early"))
    model.second.norm.register_forward_hook(fail)
    model.second.norm.register_forward_hook(lambda *_: seen.append("skipped"))
    model.second.norm.register_forward_hook(lambda *a: seen.append(a[2]), always_call=True)
    model.second.register_forward_hook(lambda *a: seen.append(a[1:]), always_call=True)
    fast = compiler(model)
    for failing[0] in (True, False, True, False):
        yield error_of(fast, sample()) if failing[0] else step(fast), seen


@as_in_eager
def test_a_hook_that_always_runs_does_when_a_kernel_fails(compiler):
    model, seen = nn.Sequential(nn.Identity(), nn.Embedding(3, 2)), []
    model[0].register_forward_hook(lambda *_: seen.append("before"))
    model[1].register_forward_hook(lambda *a: seen.append(a[2]), always_call=True)
    fast = compiler(model)
    for index in (5, 1, 5, 2):
        x = torch.tensor([index])
        yield error_of(fast, x)[1] if index > 2 else fast(x), seen


class Stop(Exception):  # noqa: N818
    pass


@pytest.mark.parametrize("caught", [False, True])
@as_in_eager
def test_a_hook_that_stops_each_call_early_costs_one_compile(compiler, caught):
    model, cleaned = Net(), torch.zeros(())

    def stop(_, __, y):
        error = Stop("enough")
        error.output = y
        raise error

    def function(x):
        try:
            return model(x)
        except Stop as error:
            if caught:
                return error.output * 2
            raise
        finally:
            cleaned.add_(1)

    model.second.norm.register_forward_hook(stop)
    fast = compiler(function)
    for _ in range(4):
        yield fast(sample()) if caught else error_of(fast, sample()), cleaned
    assert count("compiles") == (fast is not function)
    yield compiler(torch.neg)(cleaned)


@as_in_eager
def test_an_interrupt_in_a_hook_unwinds_forward(compiler):
    model, interrupts = Net(), [False, False, True]

    def interrupt(*_):
        if interrupts.pop(0):
            raise KeyboardInterrupt

    def function(x):
        with model.first.register_forward_hook(interrupt):
            return model(x)

    fast = compiler(function)
    yield fast(sample()), fast(sample())
    with pytest.raises(KeyboardInterrupt):
        fast(sample())
    yield len(model.first._forward_hooks)


@as_in_eager
def test_a_hook_may_log_to_an_attribute_whose_name_forward_uses_elsewhere(compiler):
    model = nn.Sequential(nn.Tanh(), Apply(lambda x: x.mean()))
    model[0].register_forward_hook(lambda m, _, y: setattr(m, "mean", round(y.mean().item(), 4)))
    fast = compiler(model)
    for _ in range(12):
        yield fast(sample()), model[0].mean
    assert count("compiles") <= 3


@as_in_eager
def test_forward_sees_an_attribute_that_a_hook_sets_on_a_tensor(compiler):
    model, factors = nn.Sequential(nn.Tanh(), Apply(lambda x: x * x.factor)), iter([2, 2, 3, 2])
    model[1].register_forward_pre_hook(lambda _, args: setattr(args[0], "factor", next(factors)))
    fast = compiler(model)
    for _ in range(4):
        yield fast(sample())


@as_in_eager
def test_a_hook_may_change_a_later_layer_in_a_loop(compiler):
    layers, slopes = nn.ModuleList([nn.LeakyReLU() for _ in range(4)]), iter([0, 0, 1, 0, 2, 0])

    def change(*_):
        slope = next(slopes)
        if slope == 1:
            layers[3].negative_slope = 0.5
        elif slope == 2:
            layers[2] = nn.Tanh()

    layers[0].register_forward_hook(change)
    layers[1].register_forward_hook(lambda *_: None)
    fast = compiler(lambda x: [x := layer(x) for layer in layers])
    for _ in range(6):
        yield fast(sample())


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


@as_in_eager
def test_cached_parametrisations_train(compiler):
    model = parametrizations.spectral_norm(nn.Linear(4, 4))
    fast = compiler(model)
    for _ in range(3):
        with parametrize.cached():
            y = fast(sample()) + fast(sample())
        (y + fast(sample())).sum().backward()
        yield y, gradients(model)


REPARAMETRISATIONS = {
    "weight_norm": nn.utils.weight_norm,
    "spectral_norm": nn.utils.spectral_norm,
    "prune": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    "parametrised weight_norm": parametrizations.weight_norm,
    "parametrised spectral_norm": parametrizations.spectral_norm,
}


@pytest.mark.filterwarnings("ignore:.*weight_norm.*is deprecated")
@pytest.mark.parametrize("name", REPARAMETRISATIONS)
@as_in_eager
def test_reparametrised_weights_train(compiler, name):
    model = Net()
    fast = compiler(model)
    yield step(fast)
    for layer in (model.first.linear, model.head):
        REPARAMETRISATIONS[name](layer)
    optimiser = torch.optim.SGD(model.parameters(), 0.01)
    compiles = []
    for _ in range(4):
        optimiser.zero_grad()
        yield step(fast), dict(model.state_dict())
        optimiser.step()
        with torch.no_grad():
            yield fast.eval()(sample())
        fast.train()
        compiles.append(count("compiles"))
    assert compiles[-1] == compiles[-2]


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


@as_in_eager
def test_lazy_layers_make_their_weights_at_the_first_call(compiler):
    fast = compiler(nn.Sequential(nn.LazyLinear(3), nn.Tanh(), nn.LazyLinear(2)))
    for _ in range(3):
        yield step(fast)


@as_in_eager
def test_a_module_may_return_what_its_own_hooks_collect(compiler):
    class Features(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.found = Net(), {}
            for block in (self.net.first, self.net.second):
                block.register_forward_hook(self.collect)

        def collect(self, _, __, y):
            self.found[len(self.found)] = y

        def forward(self, x):
            self.found = {}
            self.net(x)
            return self.found

    fast = compiler(Features())
    for rows in (3, 3, 4, 5):
        with torch.inference_mode(rows == 4):
            found = fast(sample(rows))
        yield found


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


def _random_hook(rng, model, log):
    name, module = rng.choice(list(model.named_modules()))
    factor, prepend = rng.choice([None, 0.5, -1.5]), rng.random() < 0.5

    def note(kind, *seen):
        log.append((kind, name, [t if t is None else t.detach().clone() for t in seen]))

    def changed(tensor):
        return None if factor is None or tensor is None else tensor * factor

    def each(kind, tensors):
        note(kind, *tensors)
        return None if factor is None else tuple(map(changed, tensors))

    def forward(_, args, y):
        note("forward", *args, y)
        return changed(y)

    def watch(_, __, y):
        if y.requires_grad:
            y.register_hook(lambda g: note("gradient", g) or changed(g))

    def with_keywords(_, args, kwargs):
        note(repr(kwargs), *args)
        return args, {key: value * 2 for key, value in kwargs.items()}

    linear = rng.choice([m for m in model.modules() if isinstance(m, nn.Linear)])
    return rng.choice(
        [
            lambda: module.register_forward_hook(forward, prepend=prepend),
            lambda: module.register_forward_hook(watch, prepend=prepend),
            lambda: module.register_forward_pre_hook(lambda _, a: each("pre", a), prepend=prepend),
            lambda: module.register_forward_pre_hook(with_keywords, with_kwargs=True),
            lambda: module.register_full_backward_hook(
                lambda _, i, o: note("out", *o) or each("in", i)
            ),
            lambda: module.register_full_backward_pre_hook(lambda _, out: each("early", out)),
            lambda: linear.weight.register_hook(lambda g: note("weight", g) or changed(g)),
            lambda: linear.bias.register_post_accumulate_grad_hook(lambda p: note("bias", p.grad)),
            lambda: everywhere.register_module_forward_hook(lambda m, _, y: note(str(m), y)),
        ]
    )()


@pytest.mark.parametrize("seed", range(12))
@as_in_eager
def test_random_hooks_on_random_modules_see_eagers_events(compiler, seed):
    rng, model, log, handles = random.Random(seed), Net().double(), [], []
    model.first.act.inplace = model.second.act.inplace = False
    fast = compiler(model)
    try:
        for _ in range(16):
            if handles and rng.random() < 0.35:
                handles.pop(rng.randrange(len(handles))).remove()
            elif rng.random() < 0.8:
                handles.append(_random_hook(rng, model, log))
            x = sample(rng.choice([2, 3, 5])).double().detach().requires_grad_()
            model.zero_grad()
            with torch.set_grad_enabled(rng.random() < 0.8):
                y = fast(x)
            if y.requires_grad:
                y.square().sum().backward()
            yield y, x.grad, gradients(model), log
            log.clear()
    finally:
        for handle in handles:
            handle.remove()

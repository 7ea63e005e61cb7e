"""Hooks that change what `forward` reads: attributes, weights and layers."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

from checks import as_in_eager, count, gradients
from small_nets import Apply, Net, sample, step


@as_in_eager
def test_a_hook_may_log_to_an_attribute_whose_name_forward_uses_elsewhere(compiler):
    model = nn.Sequential(nn.Tanh(), Apply(lambda x: x.abs().log().mean()))
    model[0].register_forward_hook(lambda m, _, y: setattr(m, "mean", round(y.mean().item(), 4)))
    model[0].log = []
    model[0].register_forward_hook(lambda m, _, y: m.log.append(y))
    fast = compiler(model)
    for _ in range(12):
        yield fast(sample()), model[0].mean, model[0].log
    assert count("compiles") <= 4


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

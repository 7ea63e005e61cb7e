"""Traced modules and engines that are called inside another trace."""

import copy

import pytest
import torch
from safetensors import safe_open
from torch import nn
from torch.export import Dim

import rushlight
from checks import assert_same, check_call, left_to_pytorch

ROWS = {"x": {0: Dim("rows", min=1)}}


def lowered(model, *examples, **options):
    return rushlight.lower(rushlight.trace(model, *examples, **options))


either = pytest.mark.parametrize("make", [rushlight.trace, lowered])


class Twice(nn.Module):
    def __init__(self, first, second):
        super().__init__()
        self.first, self.second = first, second

    def forward(self, x):
        return self.second(self.first(torch.cat([x, x * 2])).tanh())[1:]


@either
def test_two_modules_become_one_graph(make, tmp_path):
    layers = nn.Linear(4, 4), nn.Linear(4, 4)
    sizes = ({0: Dim("inner", min=2, max=8)},)
    model = Twice(*(make(layer, torch.ones(3, 4), dynamic_shapes=sizes) for layer in layers))
    traced = rushlight.trace(model, torch.ones(2, 4), dynamic_shapes={"x": {0: Dim.AUTO}})
    rushlight.lower(traced).save(tmp_path / "both.rush")
    with safe_open(tmp_path / "both.rush", "pt") as file:
        assert set(file.keys()) == set(Twice(*layers).state_dict())
    for fast in (traced, rushlight.load(tmp_path / "both.rush")):
        for rows in (1, 4):
            check_call(fast, Twice(*layers), torch.randn(rows, 4))
        with pytest.raises(rushlight.Error, match=r"<= 4|<= 8"):
            fast(torch.ones(5, 4))


def test_weights_stay_live_or_fixed():
    layer, x = nn.Linear(4, 4), torch.randn(2, 4)
    before = copy.deepcopy(layer)
    model = Twice(rushlight.trace(layer, torch.ones(4, 4)), lowered(layer, torch.ones(4, 4)))
    traced = rushlight.trace(model, x)
    layer.weight.mul_(2)
    check_call(traced, Twice(layer, before), x)
    assert list(traced.state_dict()) == ["first.weight", "first.bias"]


def busy(x, shift):
    kept = x[x > 0]
    (grown,) = torch.while_loop(
        lambda y: y.sum() < 9, lambda y: (y + y[y < 2].sum() + 1,), (x.abs(),)
    )
    if x.isfinite().all():
        kept = torch.special.i0e(kept)
    return {"kept": kept + shift, "grown": grown, "count": kept.shape[0], "same": x}


@either
def test_run_time_sizes_hosts_guards_and_numbers(make):
    with pytest.warns(rushlight.Warning) if make is lowered else torch.no_grad():
        inner = make(busy, (torch.randn(5), 2), dynamic_shapes=({0: Dim("n", min=1)}, Dim.DYNAMIC))

    def outer(x):
        first = inner(torch.special.i1(x), x.shape[0])
        second = inner(first["same"] - 0.1, first["count"])
        return first["kept"], second["kept"].sum() + first["grown"], second["count"]

    traced = rushlight.trace(outer, torch.randn(7), dynamic_shapes=ROWS)
    for x in (torch.randn(7), torch.randn(2), -torch.ones(3)):
        check_call(traced, outer, x)
    with pytest.raises(rushlight.Error, match=r"in busy \(test_inlining"):
        traced(torch.full((3,), torch.nan))


@either
def test_a_call_may_be_in_a_loop_or_a_branch(make):
    inner = make(lambda x: x[x > 0].sum() + x, torch.randn(3), dynamic_shapes=ROWS)

    def step(i, x):
        return i + 1, torch.cond(i % 2 == 0, inner, lambda x: x - 2, (x,))

    def outer(x):
        return torch.while_loop(lambda i, _: i < 3, step, (torch.tensor(0), x))[1]

    traced = rushlight.trace(outer, torch.randn(4), dynamic_shapes=ROWS)
    x = torch.randn(6)
    assert_same(traced(x), inner(inner(x) - 2))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        x.add_(self.calls)
        return x * 2


def test_arguments_and_states_are_written():
    model, plain = Counting(), Counting()
    inner = rushlight.trace(model, torch.ones(2))
    traced = rushlight.trace(lambda x: inner(x[0]) + inner(x[1]), torch.ones(2, 2))
    for _ in range(2):
        check_call(traced, lambda x: plain(x[0]) + plain(x[1]), torch.randn(2, 2))
    assert model.calls == 4


def test_each_call_draws_numbers_of_its_own():
    x = torch.zeros(1000)
    inner = rushlight.trace(lambda x: torch.rand_like(x) + x, x)
    traced = rushlight.trace(lambda x: torch.stack([inner(x), inner(x), torch.rand_like(x)]), x)
    assert (torch.corrcoef(torch.cat([traced(x), traced(x)])) - torch.eye(6)).abs().max() < 0.15
    assert left_to_pytorch() == {}


@pytest.mark.usefixtures("gradients_on")
def test_gradients_pass_where_the_callee_has_them():
    layer, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.randn(2, 4, requires_grad=True)

    def slope(module):
        return lambda x: torch.autograd.grad(module(x).square().sum(), x, create_graph=True)[0]

    traced = rushlight.trace(slope(rushlight.trace(layer, x)), x)
    wanted = [x, *layer.parameters()]
    assert_same(*(torch.autograd.grad(f(x).sum(), wanted) for f in (traced, slope(layer))))

    without = rushlight.trace(layer, x.detach())
    with pytest.raises(rushlight.Error, match="'input' did not require grad"):
        rushlight.trace(slope(without), x)
    with pytest.raises(rushlight.Error, match="'input' did not require grad"):
        rushlight.trace(lambda x: without(x) + x, x)(x).sum().backward()


@pytest.mark.parametrize(
    ("example", "message"),
    [
        (torch.ones(2, 4).double(), r"input should be f32\[n, 4\], but is f64\[2, 4\]"),
        (torch.ones(9, 4), "n of input is 9, outside its range of 2 to 8"),
    ],
)
def test_an_argument_that_does_not_fit_is_named(example, message):
    sizes = ({0: Dim("n", min=2, max=8)},)
    inner = rushlight.trace(nn.Linear(4, 4), torch.ones(3, 4), dynamic_shapes=sizes)
    with pytest.raises(rushlight.Error, match=rf"{message}.*test_inlining\.py"):
        rushlight.trace(lambda x: inner(x) + 1, example)

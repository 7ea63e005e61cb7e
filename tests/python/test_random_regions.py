"""Seeded random nests of branches, loops and gradients, against plain Python."""

import random

import pytest
import torch
from torch.export import Dim

import rushlight
from checks import assert_same
from plain_control import eager

pytestmark = pytest.mark.usefixtures("gradients_on")

WEIGHT = torch.nn.Parameter(torch.linspace(-1, 1, 9, dtype=torch.float64).view(3, 3))

# Each maps two [rows, 3] tensors to a third.
STEPS = (
    lambda a, b: (a * b).sin(),
    lambda a, b: (a @ WEIGHT).tanh() + b,
    lambda a, b: a.flip(0) - b.detach(),
    lambda a, b: a.softmax(0) + b[0],
    lambda a, b: a + b[a[:, 0] > 0.1].sum(0).cos(),
    lambda a, b: torch.ones_like(a) / 3,
    lambda a, b: a.t().clone().mul_(b.t()).t().cos(),
    lambda a, b: a,
)


def program(rng, depth):
    """A function of a list of tensors, any of which its regions may close over."""
    kind = rng.choice(
        ["step", "chain", "cond", "uneven", "loop", "counted", "grad"] if depth else ["step"]
    )
    picks, step, threshold = (
        [rng.randrange(9) for _ in range(2)],
        rng.choice(STEPS),
        rng.random() - 0.3,
    )
    first, second = (program(rng, depth - 1) if depth else None for _ in range(2))

    def run(known):
        a, b = (known[-1 - pick % len(known)] for pick in picks)
        test = a.mean() > threshold
        if kind == "step":
            return step(a, b)
        if kind == "chain":
            return second([*known, first(known)])
        if kind == "cond":
            return torch.cond(test, lambda a: first([*known, a]), lambda _: second(known), (a,))
        if kind == "uneven":
            rows = torch.cond(test, lambda: first(known)[1:], lambda: second(known).repeat(2, 1))
            return b + rows.sum(0).sin()
        if kind == "grad":
            return torch.func.grad(lambda y: (first([*known, y]) * y).sin().sum())(a)
        trips = (b[0, 0].abs() * 7).long() % 3

        def body(i, y, z):
            return i + 1, first([*known, z, y]), (y + z * i).tanh()

        start = torch.tensor(0) if kind == "loop" else 0
        _, y, z = torch.while_loop(lambda i, *_: trips > i, body, (start, a, torch.zeros_like(a)))
        return y + z

    return run


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("is_traced", [True, False])
def test_values_and_gradients_match(seed, is_traced):
    run = program(random.Random(seed), 3)

    def function(x):
        return run([x, x.cos()]) + x

    def observed(function, x):
        y = function(x)
        return y, torch.autograd.grad(y.square().sum(), (x, WEIGHT), materialize_grads=True)

    calls = [torch.randn(n, 3, dtype=torch.float64, requires_grad=True) for n in (3, 3, 1, 5)]
    if is_traced:
        fast = rushlight.trace(function, calls[0], dynamic_shapes=({0: Dim("rows", min=1)},))
    else:
        fast = rushlight.compile(function, dynamic=True)
    for x in calls:
        assert_same(observed(fast, x), eager(observed, function, x))

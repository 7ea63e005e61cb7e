"""Seeded random programs of views, writes, arithmetic and hooks agree with eager."""

import operator
import random

import pytest
import torch
import torch.nn.functional as F

import rushlight
from checks import assert_same, count
from shipping import saved_and_loaded


def _axis(x, pick):
    return pick % x.dim()


def _broadcast(x, y):
    """Something from y that any x can be combined with."""
    return y if y.shape == x.shape else y.float().mean()


# Each step takes two earlier tensors, of one axis or more, and a random number.
STEPS = [
    lambda x, y, n: x + _broadcast(x, y),
    lambda x, y, n: (x * _broadcast(x, y)).tanh(),
    lambda x, y, n: torch.where(x > 0.123, x, _broadcast(x, y)),
    lambda x, y, n: x - x.amax(_axis(x, n), keepdim=True),
    lambda x, y, n: F.gelu(x) * 0.5 + 1,
    lambda x, y, n: x.double().sigmoid().float(),
    lambda x, y, n: x.relu(),
    lambda x, y, n: x.transpose(_axis(x, n), -1),
    lambda x, y, n: x.movedim(0, _axis(x, n)),
    lambda x, y, n: x.reshape(-1, x.shape[-1]),
    lambda x, y, n: x.flatten(_axis(x, n)),
    lambda x, y, n: x.unsqueeze(_axis(x, n)) if x.dim() < 5 else x[0],
    lambda x, y, n: x[..., :: n % 2 + 1],
    lambda x, y, n: x[x.shape[0] // 2 :],
    lambda x, y, n: x.contiguous(),
    lambda x, y, n: x.clone(),
    lambda x, y, n: x.flip(_axis(x, n)),
    lambda x, y, n: x.sum(_axis(x, n), keepdim=True).sin(),
    lambda x, y, n: x.cumsum(_axis(x, n)).cos(),
    lambda x, y, n: x.softmax(_axis(x, n)),
    lambda x, y, n: x.sort(_axis(x, n)).values.contiguous(),
    lambda x, y, n: torch.cat([x, x * 2], _axis(x, n)).contiguous(),
    lambda x, y, n: F.pad(x, (n % 3, 1)).contiguous(),
    lambda x, y, n: x[..., torch.tensor([0, -1, 0])].contiguous(),
    lambda x, y, n: (x @ torch.arange(x.shape[-1] * 3).view(-1, 3).cos() + 1).contiguous().sin(),
    lambda x, y, n: F.layer_norm(x, x.shape[-1:], eps=0.1),
    lambda x, y, n: x.mul_(0.75),
    lambda x, y, n: x.add_(y.mean()),
    lambda x, y, n: x.copy_(_broadcast(x, y) * 0.5),
    lambda x, y, n: x[..., :1].fill_(n % 5),
    lambda x, y, n: x.masked_fill_(x < -0.321, 0.25),
]


def random_program(seed, steps=STEPS):
    rng = random.Random(seed)
    plan = [
        (rng.choice(steps), rng.randrange(at + 2), rng.randrange(at + 2), rng.randrange(60))
        for at in range(rng.randint(3, 16))
    ]

    def program(*tensors):
        tensors = list(tensors)
        for step, first, second, number in plan:
            tensors.append(step(tensors[max(first, second)], tensors[min(first, second)], number))
        return tensors[-3:]

    return program


def aliases(tensors):
    return [torch._C._is_alias_of(a, b) for a in tensors for b in tensors]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("batch", range(8))
def test_random_programs_match_eager_in_values_writes_and_aliases(batch, dynamic):
    for seed in range(25 * batch, 25 * (batch + 1)):
        rng, program = random.Random(seed), random_program(seed)
        fast = rushlight.compile(program, fullgraph=True, dynamic=dynamic)
        rank = rng.randint(1, 4)
        shapes = [[rng.choice([1, 2, 3, 5, 17][: 7 - rank]) for _ in range(rank)] for _ in range(2)]
        for shape in (shapes[0], shapes[0], shapes[1]):
            ours = [torch.randn(shape), torch.randn(shape[::-1]).permute(*range(rank)[::-1])]
            theirs = [x.clone() for x in ours]
            ours += fast(*ours)
            theirs += program(*theirs)
            assert_same(ours, theirs, rtol=1e-4, atol=1e-4, msg=lambda text, s=seed: f"{s}: {text}")
            assert aliases(ours) == aliases(theirs), seed
    assert count("runs") == 75


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("batch", range(2))
@pytest.mark.filterwarnings("ignore:the trace does not cover")
def test_loaded_traces_of_random_programs_match_eager_or_say_that_they_cannot(batch, dynamic):
    answered = 0
    for seed in range(30 * batch, 30 * (batch + 1)):
        rng, program = random.Random(seed), random_program(seed)
        rank = rng.randint(1, 3)
        shapes = [[rng.choice([1, 2, 3, 5]) for _ in range(rank)] for _ in range(3)]
        sizes = [[[torch.export.Dim.AUTO] * rank] * 2] if dynamic else None
        examples = torch.randn(shapes[0]), torch.randn(shapes[0])
        engine = saved_and_loaded(rushlight.trace(program, examples, dynamic_shapes=sizes))
        for shape in shapes:
            ours = [torch.randn(shape), torch.randn(shape)]
            theirs = [x.clone() for x in ours]
            try:
                results = engine(*ours)
            except rushlight.Error:
                assert shape != shapes[0], seed
                assert_same(ours, theirs)
                continue
            ours += results
            theirs += program(*theirs)
            assert_same(ours, theirs, rtol=1e-4, atol=1e-4, msg=lambda text, s=seed: f"{s}: {text}")
            assert aliases(ours)[: 2 * len(ours)] == aliases(theirs)[: 2 * len(ours)], seed
            assert all(map(operator.le, aliases(ours), aliases(theirs))), seed
            answered += 1
    assert answered >= (50 if dynamic else 30)


def _hooked(seen):
    """Steps that stop gradients, that pause for hooks, and that miss a guard after a pause."""
    tap, edit = torch.nn.Identity(), torch.nn.Identity()
    tap.register_forward_hook(lambda _, __, y: seen.append(y))
    edit.register_forward_pre_hook(lambda _, args: args[0].mul_(-1))
    return [
        lambda x, y, n: x.detach() * 2,
        lambda x, y, n: x.clone().detach().requires_grad_() * 2,
        torch.no_grad()(lambda x, y, n: x.add_(1) + 0),
        lambda x, y, n: x.sin() if y.flatten()[0] > 0.0123 else x.cos(),
        lambda x, y, n: edit(x),
        *[lambda x, y, n: tap(x)] * 4,
    ]


def _outcome(function, inputs, seen):
    seen.clear()
    leaves = [x.clone().requires_grad_() for x in inputs]
    arguments = [x * 1 for x in leaves]
    tensors = [*function(*arguments), *arguments, *seen]
    values = [(x.detach().clone(), x.requires_grad) for x in tensors]
    loss = sum((x * (place + 1)).sin().sum() for place, x in enumerate(tensors))
    return values, lambda: torch.autograd.grad(loss, leaves, materialize_grads=True)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("batch", range(4))
@torch.enable_grad()
def test_random_programs_with_hooks_match_eagers_gradients(batch, dynamic):
    compared = 0
    for seed in range(25 * batch, 25 * (batch + 1)):
        rng, seen = random.Random(seed), []
        program = random_program(seed, STEPS + _hooked(seen))
        fast = rushlight.compile(program, fullgraph=True, dynamic=dynamic)
        rank = rng.randint(1, 3)
        shapes = [[rng.choice([1, 2, 3, 5]) for _ in range(rank)] for _ in range(2)]
        close = {"rtol": 1e-3, "atol": 1e-3, "msg": lambda text, s=seed: f"{s}: {text}"}
        for shape in (shapes[0], shapes[0], shapes[0], shapes[1]):
            inputs = [torch.randn(shape), torch.randn(shape)]
            (ours, find_ours), (theirs, find_theirs) = (
                _outcome(function, inputs, seen) for function in (fast, program)
            )
            assert_same(ours, theirs, **close)
            try:
                expected = find_theirs()
            except RuntimeError:  # the program overwrites a tensor that eager has saved
                continue
            assert_same(find_ours(), expected, **close)
            compared += 1
    assert compared > 50

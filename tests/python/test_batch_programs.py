"""Small programs that other tools get wrong, and random ones, through `batch`."""

import math
import random

import pytest
import torch
from torch import nn

import rushlight
from batching import assert_batch, check_batched, check_gradients, example_of, gradients_of, ragged
from checks import count
from control_programs import WIDTH, random_program
from rushlight import BatchTensor

NAN, INF = math.nan, math.inf


def scalars(*values):
    return BatchTensor(map(torch.tensor, values))


def test_each_example_halves_for_as_long_as_it_needs():
    @rushlight.batch(fullgraph=True)
    def halvings(x):
        steps = 0
        while x > 1:
            x, steps = x / 2, steps + 1
        return steps

    assert halvings(scalars(0.5, 2.0, 8.0)).data.tolist() == [0, 1, 3]
    assert halvings(scalars(100.0, 0.0)).data.tolist() == [7, 0]
    assert count("compiles") == 1


@pytest.mark.usefixtures("native_training")
@pytest.mark.parametrize("zero", [torch.zeros(()), 0])
def test_a_branch_that_is_not_taken_gives_no_nan(zero):
    batched = rushlight.batch(lambda x, w: w * x.log() if x > 0 else zero, fullgraph=True)
    for _ in range(2):
        x, w = scalars(1.0, 0.0).requires_grad_(), torch.ones((), requires_grad=True)
        batched(x, w).data.sum().backward()
        assert (x.grad.data.tolist(), w.grad.item()) == ([1, 0], 0)


@pytest.mark.usefixtures("native_training")
def test_each_final_state_is_from_the_example_s_last_step():
    cell = nn.GRUCell(3, 4)

    def last(x):
        state = torch.zeros(4)
        for t in range(len(x)):
            state = cell(x[t], state)
        return state

    batched = rushlight.batch(last, fullgraph=True)
    for lengths in ([5, 2], [1, 0, 3]):
        check_gradients(batched, last, (ragged(lengths, 3),), list(cell.parameters()))


def _shift(x):
    x[1:] = x[:-1].clone()
    return x


def _log_twice(x):
    y = x.log()
    x.log_()
    return y


def _divide_and_add(x):
    y = x / 1.0
    y += 1
    return y


VALUES = {
    "shifted rows": (_shift, torch.tensor([[1.0], [2], [3]]).repeat(1, 64)),
    "a quotient is new": (_divide_and_add, torch.ones(3)),
    "a write after a read": (_log_twice, torch.full((3,), 3.0)),
    "argmax of a transpose": (lambda x: x.T.argmax(), torch.tensor([[0.0, 9, 1], [2, 3, 4]])),
    "argmax of nan": (torch.argmax, torch.tensor([NAN, 4.6])),
    "times zero": (lambda x: x * 0, torch.tensor([INF, NAN])),
    "a nan bias": (lambda x: torch.addmm(x[0] * NAN, x, torch.eye(2), beta=0), torch.ones(3, 2)),
    "wrapping": (lambda x: (x + x).to(torch.int16), torch.tensor([128, 1], dtype=torch.uint8)),
    "floor of floats": (lambda x: x // torch.tensor(0.1), torch.ones(2)),
    "floor of ints": (lambda x: x // 3, torch.tensor([-7, 7])),
    "an empty part": (lambda x: torch.cat([torch.zeros(0), x], -2), torch.ones(2, 2, 2, 2)),
}


@pytest.mark.parametrize(("function", "example"), VALUES.values(), ids=VALUES)
def test_values_aliases_and_writes_are_the_loop_s(function, example):
    batched = rushlight.batch(function, fullgraph=True)
    for copies in ((1, 2), (3, 1, 1)):
        examples = [torch.cat([example] * times) for times in copies]
        x = BatchTensor(examples)
        result = batched(x)
        assert_batch(result, list(map(function, examples)))
        assert_batch(x, examples)
    assert (count("compiles"), count("runs")) == (1, 2)


def test_a_slice_that_is_given_is_guarded():
    check_batched(lambda x, s: x[s], *((ragged([5, 3], 2), slice(n, n + 1)) for n in (3, 2)))


def test_a_batch_that_is_given_twice_does_not_tie_later_ones():
    x, y = ragged([2, 3]), ragged([2, 3])
    check_batched(torch.sub, (x, x), (x, y))


def check_program(seed):
    """Values and gradients on random shapes, and then with a NaN in one example."""
    program, chance = random_program(seed, 1 + seed % 4), random.Random(seed)
    batched = rushlight.batch(program, fullgraph=True)
    torch.manual_seed(seed)
    w = torch.randn(WIDTH, WIDTH, dtype=torch.float64, requires_grad=True)
    batches = [[chance.randrange(7) for _ in range(chance.randint(1, 4))], [0, 1, 2, 3, 5, 8]]
    chance.shuffle(batches[1])
    for lengths in batches:
        x = ragged(lengths, WIDTH, dtype=torch.float64, requires_grad=True)
        check_gradients(batched, program, (x, w))

    spoilt = lengths.index(chance.choice([1, 2, 5]))
    values = x.values.detach().clone()
    values[x.offsets[spoilt]] = NAN
    others = [index for index in range(len(x)) if index != spoilt]
    outcomes = []
    for batch in (x, BatchTensor.from_packed(values.requires_grad_(), x.offsets)):
        result = batched(batch, w)
        kept = [example_of(result, index) for index in others]
        (grad,) = gradients_of([*kept, example_of(result, spoilt)], [batch.values])
        outcomes.append((kept, BatchTensor.from_packed(grad, x.offsets)[others].values))
    torch.testing.assert_close(*outcomes)


@pytest.mark.usefixtures("native_training")
@pytest.mark.parametrize("seed", [*range(7), 2078])
def test_random_programs_give_the_loop_s_values_and_gradients(seed):
    check_program(seed)

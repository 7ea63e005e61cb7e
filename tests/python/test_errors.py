"""Bad input raises, and the next good call works."""

import pytest
import torch
from torch import nn

import rushlight
from checks import assert_same, count, falls_back

LINEAR, EMBEDDING = nn.Linear(4, 3), nn.Embedding(5, 2)
INDICES = torch.tensor([0, 4])

# A function, a good argument, a bad one, the exception and its message.
CASES = {
    "shape": (LINEAR, torch.ones(2, 4), torch.ones(2, 5), RuntimeError, r"matmul.*\[2, 5\]"),
    "dtype": (LINEAR, torch.ones(2, 4), torch.ones(2, 4).double(), RuntimeError, "dtype"),
    "broadcast": (lambda x: x + INDICES, INDICES, torch.ones(3), RuntimeError, "test_errors.py"),
    "view": (lambda x: x.t().view(-1), torch.ones(1, 3), torch.ones(2, 3), RuntimeError, "view"),
    "axis": (lambda x: x.sum(1), torch.ones(2, 2), torch.ones(2), IndexError, "out of range"),
    "embedding": (EMBEDDING, INDICES, INDICES + 1, IndexError, "5"),
    "negative_embedding": (EMBEDDING, INDICES, INDICES - 1, IndexError, "-1"),
    "index": (lambda i: torch.ones(5)[i], INDICES - 5, INDICES - 6, IndexError, "-6"),
    "gather": (lambda i: torch.ones(5).gather(0, i), INDICES, INDICES * 9, RuntimeError, "36"),
    "scatter": (lambda i: torch.ones(5).scatter(0, i, 2), INDICES, -INDICES, RuntimeError, "-4"),
    "division": (lambda x: 7 // x, INDICES + 1, INDICES, RuntimeError, "zero"),
    "remainder": (lambda x: 7 % x, INDICES + 1, INDICES, RuntimeError, "zero"),
    "memory": (
        lambda x: (x[:, None, None] * x[:, None] * x).cumsum(0).sum(),
        torch.ones(2),
        torch.ones(1 << 17),
        RuntimeError,
        "memory",
    ),
    "output_memory": (
        lambda x: x[:, None, None] * x[:, None] * x,
        torch.ones(2),
        torch.ones(1 << 17),
        RuntimeError,
        "memory",
    ),
    "assertion": (
        lambda x: x + (1 if x.sum() > 0 else {}["key"]),
        INDICES,
        -INDICES,
        KeyError,
        "key",
    ),
}


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("good_first", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_bad_input_raises_and_the_next_call_is_native(case, good_first, fullgraph):
    function, good, bad, error, message = CASES[case]
    fast = rushlight.compile(function, fullgraph=fullgraph)
    if good_first:
        fast(good)
    for _ in range(2):
        with pytest.raises(error, match=message):
            fast(bad)
        runs = count("runs")
        assert_same(fast(good), function(good))
        assert (count("runs"), count("eager_calls")) == (runs + 1, 0)


def test_an_error_is_rushlights_and_names_the_operator_and_the_line():
    def look_up(i):
        return EMBEDDING(i)

    line = look_up.__code__.co_firstlineno + 1
    with pytest.raises(rushlight.Error, match=rf"take.*look_up \(test_errors.py:{line}\)"):
        rushlight.compile(look_up)(INDICES + 1)


def test_writes_before_an_error_are_made_once():
    def function(i, total):
        total += 1
        return EMBEDDING(i)

    fast, total = rushlight.compile(function), torch.zeros(())
    fast(INDICES, total)
    with pytest.raises(IndexError):
        fast(INDICES + 1, total)
    assert total == 2


def test_an_error_that_the_function_handles_is_handled():
    def function(i):
        try:
            return EMBEDDING(i)
        except IndexError:
            return None

    fast = rushlight.compile(function)
    assert_same(fast(INDICES), EMBEDDING(INDICES))
    with falls_back("catches"):
        assert fast(INDICES + 1) is None


def test_an_error_in_an_operator_left_to_pytorch_is_handled_after_earlier_writes():
    def function(x, total):
        total += 1
        try:
            return torch.linalg.cholesky(x)
        except RuntimeError:
            return None

    fast, total = rushlight.compile(function), torch.zeros(())
    with pytest.warns(rushlight.Warning, match="linalg"):
        assert_same(fast(torch.eye(2), total), torch.eye(2))
    with falls_back("catches"):
        assert fast(-torch.eye(2), total) is None
    assert total == 2


def test_an_exception_that_holds_a_tensor_holds_a_real_one():
    def function(x):
        raise ValueError(x * 2)

    with pytest.raises(ValueError, match="tensor") as caught:
        rushlight.compile(function)(INDICES)
    assert_same(caught.value.args, (INDICES * 2,))

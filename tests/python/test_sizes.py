"""Sizes that change from call to call."""

import math

import pytest
import torch
import torch.nn.functional as F

import rushlight
from checks import check_native, count
from rushlight._cache import MAX_GRAPHS
from rushlight._compile import cache_of

LENGTHS = (5, 8, 3, 13, 1, 2, 0, 21)


def inputs(lengths=LENGTHS):
    return [torch.randn(length, 4) for length in lengths]


@pytest.mark.parametrize(("dynamic", "compiles"), [(None, 2), (True, 1), (False, 4)])
def test_dynamic_decides_when_sizes_become_symbolic(dynamic, compiles):
    check_native(lambda x: x.softmax(0), *inputs((5, 8, 1, 3, 5)), dynamic=dynamic)
    assert count("compiles") == compiles


STAYS_SYMBOLIC = {
    "arithmetic": lambda x: x.sum(0) / x.shape[0] + (x.size(0) * 3 - 1) // 2 % 5,
    "float_arithmetic": lambda x: x * x.shape[0] ** -0.5 + 1 / x.shape[0],
    "factories": lambda x: torch.arange(x.shape[0])[:, None] + torch.ones(x.shape[0] + 1),
    "slices": lambda x: torch.cat([x[1:], x[:-1], x[::2], x[-3:], x[: x.shape[0] // 2]]),
    "reshapes": lambda x: x.t().reshape(-1, 2).t().contiguous().flatten() + 1,
    "square": lambda x: (x @ x.t()).tril().mean(1),
    "padding": lambda x: F.pad(x, (0, 0, 0, -x.shape[0] % 4)).view(-1, 16),
    "returned": lambda x: (x.shape, x.numel(), [x.shape[0] - 1]),
    "rounded_ratio": lambda x: torch.ones(math.ceil(x.shape[0] / 2), math.floor(x.shape[0] / 3)),
    "sizes_as_operands": lambda x: torch.div(x.shape[0], 2, rounding_mode="trunc"),
    "is_an_int": lambda x: x + isinstance(x.shape[0], int),
    "masked": lambda x: x[x > 0].sum() + x.nonzero().sum(0),
}


@pytest.mark.parametrize("use", STAYS_SYMBOLIC)
def test_one_graph_serves_every_length(use):
    check_native(STAYS_SYMBOLIC[use], *inputs((5, 8, 3, 13, 1, 2)), dynamic=True)
    assert count("compiles") == 1


NEEDS_GUARDS = {
    "branch": lambda x: x * 2 if x.shape[0] > 4 else x - 1,
    "truth": lambda x: x.sum() if x.shape[0] - 1 else x,
    "squeeze": lambda x: x.squeeze(),
    "broadcast": lambda x: x[:1] + x[:2].sum(0) * x,
    "len": lambda x: x + len(x),
    "rows": lambda x: [row * 2 for row in x],
    "math": lambda x: x * math.sqrt(x.shape[0]) + int(x.shape[0] / 2),
    "key": lambda x: x + {3: 1, 5: 2}.get(x.shape[0], 0),
    "text": lambda x: f"{x.shape[0]:3d} {x.shape}",
    "bits": lambda x: x + (x.shape[0] & 3) + (1 << x.shape[0]) + x.shape[0].bit_length(),
    "chunks": lambda x: x.chunk(3),
    "contiguity": lambda x: x.t().is_contiguous(),
    "exactly_an_int": lambda x: x + (type(x.shape[0]) is int),
    "needs_an_int": lambda x: x + int.from_bytes(x.shape[0].to_bytes(2, "big"), "little"),
}


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("use", NEEDS_GUARDS)
def test_python_that_depends_on_a_size_is_right_at_every_size(use, dynamic):
    check_native(NEEDS_GUARDS[use], *inputs(), *inputs(), dynamic=dynamic)


def test_sizes_that_are_equal_at_first_may_differ_later():
    calls = [(torch.randn(a, 1), torch.randn(b)) for a, b in [(3, 3), (4, 5), (1, 2), (6, 1)]]
    check_native(torch.add, *calls, dynamic=True)
    assert count("compiles") == 1


def test_a_size_of_one_broadcasts_whichever_call_comes_first():
    pairs = [(1, 1), (3, 3), (1, 4), (4, 1), (2, 2), (1, 1)]
    for ordered in (pairs, pairs[::-1], pairs[2:]):
        check_native(
            torch.mul, *[(torch.randn(a), torch.randn(b)) for a, b in ordered], dynamic=True
        )


def test_sizes_that_python_pins_never_end_in_eager_and_the_cache_is_bounded():
    fast = check_native(lambda x: x * len(x), *inputs(range(1, 3 * MAX_GRAPHS)))
    assert len(cache_of(fast).entries) == MAX_GRAPHS


def test_a_graph_keeps_a_bounded_number_of_plans():
    fast = check_native(torch.cos, *inputs(range(1, 600)), dynamic=True)
    (entry,) = cache_of(fast).entries
    assert entry.recording.legs[0].program.plan_count() < 300


def test_explain_shows_the_symbols():
    assert "float32[s0, 4]" in rushlight.explain(check_native(torch.cos, *inputs((2, 3))))

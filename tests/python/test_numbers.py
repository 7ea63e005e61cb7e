"""Ints and floats that change between calls become symbolic."""

import math
import numbers
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import rushlight
from checks import as_in_eager, assert_same, check_native, count, error_of, falls_back

X = torch.linspace(-1, 1, 12).reshape(3, 4)
SCALE = 1.0


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x * n + n // 2,
        lambda x, n: (x.repeat(8, 1)[:n], n + 1),
        lambda x, n: torch.arange(n, 2 * n) + x.sum(),
        lambda x, n: x.flatten().repeat(2).select(0, n) / n,
        lambda x, n: x * n**-0.5,
        lambda x, n: x + n if isinstance(n, numbers.Integral) else x,
        lambda x, n: torch.full((2,), n),
    ],
)
def test_an_int_that_changes_costs_one_more_graph(function):
    check_native(function, *((X, n) for n in range(2, 20)))
    assert count("compiles") == 2


@pytest.mark.parametrize(
    "function",
    [
        lambda x, t: (x / t).softmax(-1),
        lambda x, t: (x * (1 - t) ** 2, t * 0.5, t),
        lambda x, t: x * t if t > 0 else x,
        lambda x, t: x.masked_fill(x > t, t),
        lambda x, t: x.double() * (t / (t + 1)) / x.shape[0],
    ],
)
def test_a_float_that_changes_costs_one_more_graph(function):
    check_native(function, *((X, 0.07 * n) for n in range(1, 20)))
    assert count("compiles") == 2


def test_zero_signs_and_large_ints_keep_their_values():
    values = (3, 4, 0, -1, -7, 5, 1 << 45, 2.5, True, -2, 1)
    check_native(lambda x, n: (x.double() * n, n * n * n, -n), *((X, n) for n in values))


def test_an_int_that_would_overflow_a_size_is_exact():
    fast = rushlight.compile(lambda x, n: (x + 1, n * n * n))
    for n in (2, 3, 4, 1 << 30, 5):
        assert_same(fast(X, n), (X + 1, n**3))


def test_python_raises_on_a_symbolic_float_where_it_would():
    fast = rushlight.compile(lambda x, a, b: x * (a / b) + 1 / (a - 1))
    for a, b in ((2.0, 3.0), (3.0, 4.0), (4.0, 5.0)):
        assert_same(fast(X, a, b), X * (a / b) + 1 / (a - 1))
    for a, b in ((1.0, 2.0), (2.0, 0.0)):
        with pytest.raises(ZeroDivisionError):
            fast(X, a, b)


@pytest.mark.parametrize(
    ("function", "values"),
    [
        (lambda n: X * (1 / (n - 9)), (4, 5, 6, 9)),
        (lambda n: X.long() ** (9 - n), (4, 5, 6, 10)),
        (lambda n: X.byte().masked_fill(X > 0, n), (4, 5, 6, 256)),
        (lambda n: X.half().clamp(max=n), (4, 5, 6, 70000)),
        (lambda t: torch.full_like(X.long(), t), (0.1, 1.2, 2.3, math.nan)),
        (lambda t: X.clamp(max=t), (0.1, 0.2, 0.3, 1e39)),
    ],
)
def test_a_symbolic_number_is_rejected_where_a_plain_one_is(function, values):
    fast = rushlight.compile(function)
    for number in values[:-1]:
        assert_same(fast(number), function(number))
    assert (count("compiles"), count("runs")) == (2, 3)
    assert error_of(fast, values[-1]) == error_of(function, values[-1])


def test_a_symbolic_exponent_of_a_half_is_a_square_root():
    x = torch.tensor([-math.inf, 4])
    check_native(torch.pow, *((x, exponent) for exponent in (0.1, 0.2, 0.5, 0.3)))


@pytest.mark.parametrize(
    ("function", "step"),
    [
        (lambda x, n: sum(x * i for i in range(n)), 1),
        (lambda x, n: x + len(str(n)) + int(n // 2), 2),
        (lambda x, t: x * math.exp(t), 0.1),
    ],
)
def test_a_number_that_python_pins_stops_recompiling(function, step):
    fast = rushlight.compile(function)
    with falls_back(r"args\[1\] has changed"):
        for n in range(1, 16):
            assert_same(fast(X, n * step), function(X, n * step))
    assert count("compiles") <= 9


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x * 2 if type(n) is int else x,
        lambda x, n: x * 2 if type(n / 2) is float else x,
        lambda x, n: x * n.bit_length(),
        lambda x, n: (x + 1, np.float32(0.1) * n, np.array(n).dtype.name),
        lambda x, n: x.sum(n % 2),
        lambda x, n: F.pad(x, (n, 0)).topk(n).values,
        lambda x, n: x * {1: 2, 2: 3}.get(n, 4),
    ],
)
def test_code_that_needs_a_real_int_gets_one(function):
    check_native(function, *((X, n) for n in (1, 2, 3, 2)))


def test_dynamic_false_compiles_each_value():
    check_native(lambda x, n: x * n, *((X, n) for n in (1, 2, 3)), dynamic=False)
    assert count("compiles") == 3


def test_numbers_in_attributes_containers_closures_and_globals(monkeypatch):
    state, table, shift = types.SimpleNamespace(step=1, rate=1.0), {"k": [1]}, 1

    def step(x):
        state.step += 2
        state.rate *= 0.9
        table["k"][0] += 1
        return x * state.step * state.rate + table["k"][0] + shift * SCALE

    fast, rate = rushlight.compile(step, fullgraph=True), 1.0
    for shift in range(1, 15):
        monkeypatch.setitem(globals(), "SCALE", shift / 4)
        rate *= 0.9
        assert_same(fast(X), X * (2 * shift + 1) * rate + (shift + 1) + shift * SCALE)
        assert_same((state.step, state.rate, table), (2 * shift + 1, rate, {"k": [shift + 1]}))
    assert count("compiles") == 2


@as_in_eager
def test_a_store_of_the_number_that_was_there_is_repeated(compiler):
    state = types.SimpleNamespace(n=0)

    def read():
        return state.n

    def step(x):
        state.n = 5
        return x * read()

    fast = compiler(step)
    for state.n in (3, 5, 7, 5):
        yield fast(X), state.n


@as_in_eager
def test_numbers_that_are_read_from_a_copy_are_guarded(compiler):
    fast = compiler(lambda x, f, table: f(x) + table["n"] + x.tag)
    for n in (1, 2, 3, 4):
        x = X.clone()
        x.tag = 10 * n
        yield fast(x, lambda x, *, k=n: x * k, types.MappingProxyType({"n": n}))


@as_in_eager
def test_hooks_see_and_change_symbolic_numbers(compiler):
    class Stepping(nn.Linear):
        step, rate = 1, 1.0

        def forward(self, x):
            self.step += 1
            self.rate *= 0.5
            return super().forward(x) * self.step + self.rate

    model, seen = nn.Sequential(Stepping(4, 4), Stepping(4, 4)), []

    def hook(module, _, output):
        seen.append((module.step, module.rate))
        model[1].step += len(seen)
        return output * 2 if len(seen) == 9 else None

    model[0].register_forward_hook(hook)
    fast = compiler(model)
    for _ in range(14):
        y = fast(X)
        yield y, torch.autograd.grad(y.sum(), model[0].weight), seen[-1], model[1].step


def test_a_plain_attribute_that_is_set_on_an_argument_is_set_in_each_call():
    def mark(x):
        x.role = "input"
        return x + 1

    fast = rushlight.compile(mark, fullgraph=True)
    for _ in range(3):
        x = X.clone()
        assert_same(fast(x), X + 1)
        assert vars(x) == {"role": "input"}
    assert count("compiles") == 1

"""Python's own control flow, recorded as regions, against eager on other values and lengths."""

import itertools
import math

import pytest
import torch
from torch import nn

import rushlight
from rushlight._batch.source import convert

WIDTH = 3
LENGTHS = (0, 1, 2, 5, 9)
W = torch.randn(WIDTH, WIDTH, generator=torch.Generator().manual_seed(0)) / 2


def rows(length, seed=0):
    generator = torch.Generator().manual_seed(100 * seed + length)
    return torch.randn(length, WIDTH, generator=generator).requires_grad_()


def traced(function, length=4, seed=0):
    shapes = [{0: torch.export.Dim("n")}]
    return rushlight.trace(convert(function), (rows(length, seed),), dynamic_shapes=shapes)


def assert_same(graph, function, x):
    results = [each(x) for each in (graph, function)]
    found, expected = (list(r) if isinstance(r, tuple) else [r] for r in results)
    for ours, theirs in zip(found, expected, strict=True):
        if not isinstance(theirs, torch.Tensor):
            ours = torch.as_tensor(ours)
            theirs = torch.full_like(ours, theirs)
        torch.testing.assert_close(ours, theirs)
        if theirs.requires_grad:
            seed = torch.linspace(1, 2, theirs.numel()).view(theirs.shape)
            options = {"retain_graph": True, "materialize_grads": True}
            gradients = [torch.autograd.grad(y, x, seed, **options) for y in (ours, theirs)]
            torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)


def check(function, *, least=0, examples=(4,)):
    for example in examples:
        graph = traced(function, example)
        for length, seed in itertools.product(LENGTHS, range(2)):
            if length >= least:
                assert_same(graph, function, rows(length, seed))
    return graph


PROGRAMS = []


def program(function=None, /, **options):
    if function is None:
        return lambda function: program(function, **options)
    PROGRAMS.append(pytest.param(function, options, id=function.__name__))
    return function


@program
def elif_chain(x):
    s = x.sum()
    if s > 1:
        y = x * 2
    elif s > -1:
        y, s = x + 1, -s
    else:
        y = x.sin()
    return y * s


@program
def conditional_expression(x):
    return (x.exp() if x.sum() > 0 else x.cos()) + (1.5 if x[:, 0].sum() > 0 else 2)


@program(examples=(0, 1, 4))
def recurrence(x):
    h = torch.zeros(WIDTH)
    for t in range(len(x)):
        h = torch.tanh(x[t] @ W + h * t)
    return h


@program(least=1, examples=(1, 4))
def appended_and_stacked(x):
    h, states = torch.zeros(WIDTH), []
    for row in x:
        h = torch.tanh(row + h @ W)
        states.append(h)
    return torch.stack(states) * x, torch.cat(states), torch.stack(states, dim=1), states[-1]


@program
def ranges(x):
    h = torch.ones(WIDTH)
    for t in range(1, len(x), 2):
        h = h * 0.5 + x[t] * x[t - 1]
    for t in reversed(range(x.size(0))):
        h = h * 0.5 + x[t, 0]
    for t in range(len(x) - 1, -1, -2):
        h = h * 0.5 + x[-t]
    for _ in range((x > 0).sum()):
        h = h.sin()
    return h


@program
def iterators(x):
    h = torch.ones(WIDTH)
    for i, (a, b) in enumerate(zip(x, x[1:], strict=False), 1):
        h = h * 0.5 + a * b / i
    for column in x.t().unbind(1):
        h = h.sin() + column
    for row in reversed(x):
        h = h * 0.5 + row
    return h


@program
def comprehensions(x):
    kept = [x.sum(0)] + [row * 2 for row in x if row[0] > 0]
    pairs = sum(a @ b for a in x for b in x if a[0] < b[0])
    return torch.stack(kept), len(kept), pairs, sum([row.sin() for row in x])


@program
def any_and_all(x):
    if any(row[0] > 1 for row in x):
        return x * 2
    return x * 3 if all(row.sum() < 1 for row in x) else x


@program(examples=(0, 4))
def short_circuits(x):
    y = x.sum(0)
    if len(x) > 0 and x.max() > 1:
        y = y + x.max()
    if len(x) < 3 or not x[2, 0] > 0:
        y = y * 2
    if -1 < y[0] < 1 <= len(x):
        y = y - x[0]
    return y * (x.sum().relu() or y[1]) * (x.sum().relu() and y[2])


@program
def jumps(x):
    h = torch.zeros(WIDTH)
    for row in x:
        if row[0] < -0.5:
            continue
        h = h + row
        if h.sum() > 1:
            break
        h = h * 0.9
    else:
        h = -h
    return h


@program(examples=(0, 4))
def early_returns(x):
    if len(x) == 0:
        return torch.ones(WIDTH), -2
    for i, row in enumerate(x):
        for j in range(i):
            if row @ x[j] > 1:
                return row + x[j], j
    return x.amax(0), -1


@program
def halving(x):
    y, count = x.abs().sum(), 0
    while y > 1:
        y = y / 2
        count += 1
    return y, count


@program
def python_numbers(x):
    total, count, rate, done, t = 0, 0, 1.0, False, 0
    while t < len(x) and not done:
        total = total + x[t] * rate
        rate *= 0.5
        if x[t, 0] > 0:
            count -= 1
        if count < -1:
            done = True
        t += 1
    return total, count * torch.ones(()), rate * torch.ones(()), torch.ones(()) * (2 if done else 3)


@program
def newton(x):
    a = x.square().sum() + 1
    y = a
    for _ in range(100):
        step = (y * y - a) / (2 * y)
        y = y - step
        if step.abs() < 1e-3:
            break
    return y


@program
def endless_loops(x):
    y = x.abs().sum() + 1
    while True:
        y = y * 0.7
        if y < 1:
            break
    for i in itertools.count(1):
        y = y + i
        if y > x.abs().sum():
            return y


@program
def fixed_loop_that_indexes_a_list(x):
    y, scales = x.sum(), [0.5 + i / 10 for i in range(12)]
    for i in range(12):
        y = y * scales[i] + 0.3
        if y > 1:
            break
    return y


@program(least=1, examples=(1, 4))
def none_until_set(x):
    best, h = None, None
    for row in x:
        h = row if h is None else torch.tanh(h @ W + row)
        if best is None or row.sum() > best.sum():
            best = row
        last = row * 2
    return h, best, last


@program
def none_for_some(x):
    found = None
    for row in x:
        if row[0] > 0.5:
            found = row
            break
    if found is None:
        return torch.zeros(WIDTH)
    return found * 2


@program
def set_in_one_branch(x):
    is_large = x.sum() > 0
    if is_large:
        scale = x.sum(0)
        scratch = x.sum()
    else:
        scratch = x
    del scratch
    return x * scale if is_large else x


@program(examples=(0, 4))
def writes_in_place(x):
    out, h = torch.zeros(len(x), WIDTH), torch.zeros(WIDTH)
    for t in range(len(x)):
        h = torch.tanh(h + x[t])
        out[t] = h
        if h[0] > 0:
            out[t, 1] += 1
    return out


@program
def accumulates_in_place(x):
    total = torch.zeros(WIDTH)
    for row in x:
        if row[0] > 0:
            total = total * 0.5
        total += row
    total += 1
    return total


@program
def grows_by_cat(x):
    line = torch.ones(1, 1)
    for row in x:
        line = torch.cat([line, (line.mean() + row[:1]).unsqueeze(0)], dim=1)
    return line


@program
def reads_its_own_list(x):
    states = [torch.ones(WIDTH)]
    for row in x:
        states.append(torch.tanh(states[-1] + row + torch.stack(states).mean(0)) / len(states))
    return torch.stack(states[::-1])


@program
def decodes(x):
    h, tokens = x.sum(0), []
    while len(tokens) < 6:
        token = (h @ W).argmax().item()
        tokens.append(token)
        if token == 0:
            break
        h = torch.tanh(h + W[token])
    return torch.tensor(tokens), h


@program
def layers_in_a_list(x):
    states = [torch.zeros(WIDTH), torch.ones(WIDTH)]
    for row in x:
        for layer in range(2):
            row = states[layer] = torch.tanh(row + states[layer] @ W)
    return tuple(states)


@program
def prefixes(x):
    total, best = torch.zeros(()), -math.inf
    for t in range(len(x)):
        if t > 0:
            total = total + x[:t].max()
        best = max(best, x[t].sum())
    return total, best


@program
def accumulator_that_broadcasts(x):
    total = torch.zeros(1)
    for row in x:
        total = total + row
    return total.sum()


def _clipped(row, limit=1.0):
    if row.norm() > limit:
        return row / row.norm()
    return row


def _keep(kept, row):
    if row[1] > 0:
        kept.append(row)


@program
def helpers_and_closures(x):
    count, kept = 0, [torch.ones(WIDTH)]

    def note(row):
        nonlocal count
        if row[0] > 0:
            count += 1

    flip = lambda row: -row if row[2] > 0 else row  # noqa: E731
    for row in x:
        note(row)
        _keep(kept, flip(_clipped(row)))
    return torch.stack(kept) * count


@pytest.mark.parametrize(("function", "options"), PROGRAMS)
def test_matches_eager_on_other_values_and_lengths(function, options):
    check(function, **options)

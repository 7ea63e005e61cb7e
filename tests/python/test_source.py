"""Python's own control flow, recorded as regions, against eager on other values and lengths."""

import contextlib
import functools
import itertools
import math
import traceback
import types

import pytest
import torch
from torch import nn

import rushlight
from control_programs import random_program
from rushlight._batch.source import convert
from rushlight._errors import UnsupportedError

pytestmark = pytest.mark.usefixtures("gradients_on")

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
    for one, other in zip(found, expected, strict=True):
        ours = torch.as_tensor(one)
        theirs = other if isinstance(other, torch.Tensor) else torch.full_like(ours, other)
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
    for i, (a, b) in enumerate(zip(x, x[1:], strict=False), 1):  # noqa: RUF007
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
    return None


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
            states[layer] = torch.tanh(row + states[layer] @ W + states[0])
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


@program(least=1)
def halves_its_length(x):
    while len(x) > 1:
        if len(x) % 2:
            x = torch.cat([x, x[-1:]])
        x = torch.tanh(x[0::2] + x[1::2])
    return x[0]


@program
def bisects(x):
    keys, low, high = x[:, 0].sort().values, 0, len(x)
    while low < high:
        middle = (low + high) // 2
        if keys[middle] < 0:
            low = middle + 1
        else:
            high = middle
    return low


@program
def converges(x):
    y = x.sum(0)
    while not torch.allclose(z := y.cos(), y, atol=0.05):
        y = z
    return y * (float(len(x)) if (x > 1).any().item() else 1)


@program
def appends_beside_a_test_of_the_length(x):
    kept = [torch.ones(WIDTH)]
    for row in x:
        if len(x) > 1:
            kept += [row * x.amax(0)]
    return torch.stack(kept)


@program
def appends_on_both_paths(x):
    kept, weight = [x.sum(0)], 1
    for row in x:
        if row[0] > 0:
            kept.extend([row, -row])
            weight = len(kept)
        else:
            kept.append(row * 2)
            weight = 0.5
    return torch.cat(kept) * weight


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


def check_random_program(seed, size=3):
    function, generator = random_program(seed, size), torch.Generator().manual_seed(seed)

    def draw(length):
        return torch.randn(length, WIDTH, dtype=torch.float64, generator=generator).requires_grad_()

    w, shapes = draw(WIDTH), [{0: torch.export.Dim("n")}, None]
    graph = rushlight.trace(convert(function), (draw(seed % 4), w), dynamic_shapes=shapes)
    for length in LENGTHS:
        assert_same(lambda x: graph(x, w), lambda x: function(x, w), draw(length))


@pytest.mark.parametrize("seed", range(6))
def test_random_programs_match_eager(seed):
    check_random_program(seed)


def test_a_counted_loop_is_limited_by_its_count_and_binds_nothing():
    text = str(traced(recurrence).graph)
    assert "; 1, n, n)" in text
    assert "take(" in text
    assert "bind(" not in text
    assert "require" not in text


def test_a_list_that_is_only_appended_to_is_stacked_and_not_carried():
    assert "; 1, n, n)" in str(traced(appended_and_stacked).graph)


def test_plain_tests_and_short_loops_leave_no_region():
    def function(x, depth=3):
        for layer in range(depth):
            if layer == 1:
                continue
            x = x.sin()
        return x if x.sum() > 0 else -x

    text = str(check(function).graph)
    assert (text.count("if("), text.count("while("), text.count("sin(")) == (1, 0, 2)


def test_a_long_fixed_loop_that_breaks_is_a_loop():
    assert "while(" in str(traced(newton).graph)


def _twice(method):
    @functools.wraps(method)
    def wrapper(self, x):
        return method(self, method(self, x))

    return wrapper


class _Gate(nn.Module):
    def forward(self, x, *, scale=2.0):
        return x * scale if x.sum() > 0 else x.sin()


class _Model(_Gate):
    def __init__(self):
        super().__init__()
        self.cell, self.gates = nn.GRUCell(WIDTH, WIDTH), nn.Sequential(_Gate(), nn.Tanh())
        self.__shift = torch.ones(WIDTH)

    @property
    def start(self):
        return self.__shift if self.cell.bias_hh.sum() > 0 else -self.__shift

    @_twice
    def __squash(self, h):
        __size = h.norm()
        while __size > 1:
            h, __size = h / 2, __size / 2
        return h * 1.5

    def forward(self, x):
        h = self.start
        for row in x:
            gated = super().forward(row) if row[0] > 0 else row
            h = self.__squash(self.gates(self.cell(gated, h)))
        return h


def test_methods_and_submodules_are_followed_and_left_as_they_were():
    codes = [_Model.forward.__code__, _Gate.forward.__code__]
    check(_Model().forward)
    assert [_Model.forward.__code__, _Gate.forward.__code__] == codes


def test_outside_a_recording_the_function_runs_as_it_is():
    x = rows(4)
    torch.testing.assert_close(convert(jumps)(x), jumps(x))


def test_a_raise_in_a_branch_is_a_guard_that_names_its_line():
    def function(x):
        for row in x:
            assert row[0] < 50, f"{row} is too large"
        if x.sum() > -50:
            y = x * 2
        else:
            raise ValueError("too small")
        return y

    graph, first = check(function), function.__code__.co_firstlineno
    for value, line in ((100.0, first + 2), (-100.0, first + 6)):
        with pytest.raises(rushlight.Error, match=f"test_source.py:{line}"):
            graph(torch.full((2, WIDTH), value))


def test_a_variable_that_an_example_has_not_set_fails_its_run():
    def function(x):
        if x.sum() > 0:
            y = x * 2
        return y

    with pytest.raises(rushlight.Error, match="guard"):
        traced(function)(-torch.ones(2, WIDTH))


def test_a_traceback_has_the_users_name_and_line():
    def function(x):
        if x.sum() > 0:
            x = x * 2
        for _ in range(2):
            raise KeyError("always")

    with pytest.raises(KeyError) as caught:
        traced(function)
    last = traceback.extract_tb(caught.tb)[-1]
    assert (last.name, last.line) == ("function", 'raise KeyError("always")')


def changes_a_dict(x):
    seen = {"count": 0}
    if x.sum() > 0:
        seen["count"] += 1
    return x * seen["count"]


def changes_an_attribute(x):
    state = types.SimpleNamespace(h=x.sum(0))
    for row in x:
        state.h = state.h + row
    return state.h


_CALLS = []


def changes_a_global(x):
    if x.sum() > 0:
        _CALLS.append(1)
    return x


def advances_an_iterator(x):
    scales = iter([1, 2, 3])
    if x.sum() > 0:
        next(scales)
    return x * next(scales)


def gives_two_ranks(x):
    if x.sum() > 0:
        x = x.sum()
    return x


def gives_two_dtypes(x):
    return x if x.sum() > 0 else x.double()


def branches_inside_try(x):
    try:
        if x.sum() > 0:
            raise ValueError
    except ValueError:
        return -x
    return x


def uses_a_generator(x):
    def positive():
        for row in x:
            if row[0] > 0:
                yield row

    return torch.stack([x.sum(0), *positive()])


def writes_to_what_may_be_the_input(x):
    y = x.detach()
    z = y if x.sum() > 0 else y * 2
    z += 1
    return y + z


def writes_to_what_it_has_appended(x):
    h, states = torch.zeros(WIDTH), [torch.zeros(WIDTH)]
    for row in x:
        h += row
        states.append(h)
    return torch.stack(states)


def indexes_a_list_by_the_counter(x):
    total, scales = 0, list(range(100))
    for t in range(len(x)):
        total = total + x[t] * scales[t]
    return total


def returns_a_varying_list(x):
    return [row for row in x if row[0] > 0]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (changes_a_dict, r"changes a dict.*changes_a_dict \(test_source.py:\d+\)"),
        (changes_an_attribute, "changes .*attribute"),
        (changes_a_global, "outlasts the call"),
        (advances_an_iterator, "changes a list_iterator"),
        (gives_two_ranks, r"'x' is a torch.float32 tensor of shape \[\] on one path"),
        (gives_two_dtypes, "float32 .* on one path and .*float64"),
        (branches_inside_try, "inside a try statement"),
        (uses_a_generator, "it is a generator"),
        (writes_to_what_may_be_the_input, "writes in place"),
        (writes_to_what_it_has_appended, "writes in place"),
        (indexes_a_list_by_the_counter, "counter as a plain int"),
        (returns_a_varying_list, "returns a list whose length"),
    ],
)
def test_what_no_region_can_hold_is_refused(function, message):
    with pytest.raises(UnsupportedError, match=message):
        traced(function)
    assert not _CALLS


def test_a_function_without_source_is_refused_only_if_it_branches():
    entries = {"__name__": "made"}
    exec("def plain(x): return x * 2\ndef branching(x): return x if x.sum() > 0 else -x", entries)
    check(entries["plain"])
    with pytest.raises(UnsupportedError, match="source code cannot be found"):
        traced(entries["branching"])


def test_a_function_whose_file_has_changed_is_refused(tmp_path):
    path, entries = tmp_path / "edited.py", {"__name__": "edited"}
    text = "def function(x):\n    return x + 1 if x.sum() > 0 else x\n"
    exec(compile(text, str(path), "exec"), entries)
    path.write_text(text.replace("x + 1", "x - 1"))
    with pytest.raises(UnsupportedError, match="has changed since it was loaded"):
        traced(entries["function"])


def test_a_function_from_the_command_line_is_found(monkeypatch):
    text, entries = "f = lambda x: x + 1 if x.sum() > 0 else x", {"__name__": "__main__"}
    monkeypatch.setattr("sys.orig_argv", ["python", "-c", text])
    exec(text, entries)
    check(entries["f"])


def test_plain_control_flow_keeps_its_meaning_in_a_rewritten_function():
    def function(x):
        log: list[object] = []
        y = x * 2 if x.sum() > 0 else x
        for i in range(5):
            try:
                if i == 1:
                    continue
                with contextlib.suppress(ZeroDivisionError):
                    log.append(6 // (i - 2))
                if i == 3:
                    break
            except KeyError:
                log.append("never")
            else:
                log.append("else")
            finally:
                log.append(i)
        else:
            log.append("ended")
        while (n := len(log)) < 12:
            match n % 2:
                case 0:
                    log.append(n - n or n * 0 or "even")
                case rest:
                    log.append(rest and [k * n for k in range(3) if k])
        logs.append(log.copy())
        return y

    logs = []
    function(rows(2))
    expected = logs.pop()

    def outer(x):
        y = function(x)
        return y * (logs.pop() == expected)

    check(outer)

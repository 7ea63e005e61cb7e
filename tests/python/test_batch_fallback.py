"""What `batch` leaves to the loop over the examples or to PyTorch, and what it says of that."""

import copy
import math
import random

import pytest
import torch
from torch import nn

import rushlight
from batching import assert_batch, check, check_batched, gradients_of, loop, ragged
from checks import count, falls_back
from rushlight import BatchTensor


def at_line(function, offset):
    """A pattern for the line that lies so far below the function's first."""
    line = function.__code__.co_firstlineno + offset
    return rf"{function.__name__} \(test_batch_fallback.py:{line}\)"


def check_loops(function, reason, *args, calls=3):
    """It warns once, counts each call, and is an error with fullgraph=True."""
    with pytest.raises(rushlight.Error, match=f"fullgraph=True.*{reason}"):
        rushlight.batch(function, fullgraph=True)(*args)
    batched = rushlight.batch(function)
    with falls_back(reason):
        results = [batched(*args) for _ in range(calls)]
    assert count("eager_calls") == calls
    return batched, results


def test_a_side_effect_happens_for_each_example():
    seen = []

    def f(x):
        y = x * 2
        seen.append(len(x))
        return y.sum(0), len(x), None

    x = ragged([2, 0, 3], 2)
    batched, results = check_loops(f, f"changes seen, in {at_line(f, 2)}", x, calls=12)
    assert seen == [2, 0, 3] * 12
    assert_batch(results[-1], loop(f, x))
    assert "12 calls" in rushlight.explain(batched)


def test_a_print_happens_for_each_example(capsys):
    def f(x):
        print("row")  # noqa: T201
        return x

    check_loops(f, f"prints, in {at_line(f, 1)}", ragged([2, 3]), calls=1)
    assert capsys.readouterr().out == "row\n" * 2


def test_each_example_draws_from_python_s_generator():
    def f(x):
        return x.sum() * 0 + random.random()

    _, (result,) = check_loops(f, f"random module, in {at_line(f, 1)}", ragged([2, 3]), calls=1)
    assert result[0] != result[1]


def test_a_write_to_a_shared_tensor_is_made_in_order():
    def f(x, total):
        total += x.sum()
        return total.clone()

    x, total = ragged([2, 3, 1]), torch.zeros(())
    _, (result,) = check_loops(f, f"all examples share, in {at_line(f, 1)}", x, total, calls=1)
    torch.testing.assert_close(result.data, torch.stack(loop(torch.sum, x)).cumsum(0))


def test_a_size_that_python_fixes_needs_the_loop_only_if_it_differs():
    def f(x):
        return x * math.isqrt(len(x))

    check_batched(f, ragged([4, 4]), ragged([12, 12]))
    x = ragged([3, 10, 4])
    _, results = check_loops(f, at_line(f, 1), x)
    assert_batch(results[-1], loop(f, x))


def test_a_value_that_some_example_lacks_needs_the_loop():
    def f(x):
        return x * {0: 2, 1: 5}[int(x[0])]

    mixed = BatchTensor([torch.ones(2), torch.zeros(3)])
    same = BatchTensor([torch.zeros(4), torch.zeros(1)])
    batched, results = check_loops(f, at_line(f, 1), mixed)
    assert_batch(results[-1], loop(f, mixed))
    check(batched, f, same)


def test_an_observing_hook_sees_each_example_until_it_is_removed():
    model, x, seen = nn.Sequential(nn.Linear(2, 2), nn.Tanh()), ragged([2, 3], 2), []
    batched = rushlight.batch(model)
    with falls_back("changes seen"), model[0].register_forward_hook(lambda *a: seen.append(a[2])):
        for _ in range(12):
            batched(x)
    assert [len(each) for each in seen] == [2, 3] * 12
    check(batched, model, x)


@pytest.mark.usefixtures("gradients_on")
def test_a_backward_hook_that_is_added_later_fires():
    model, x = nn.Sequential(nn.Linear(2, 2)), ragged([2, 3], 2, requires_grad=True)
    batched = rushlight.batch(model)
    (plain,) = torch.autograd.grad(check(batched, model, x).values.sum(), x.values)
    model[0].register_full_backward_pre_hook(lambda _, grads: (grads[0] * 2,))
    with falls_back("backward hook"):
        result = batched(x)
    torch.testing.assert_close(torch.autograd.grad(result.values.sum(), x.values)[0], plain * 2)
    with torch.no_grad():
        check(batched, model, x)


@pytest.mark.usefixtures("gradients_on")
def test_a_gradient_that_the_graph_lacks_needs_the_loop():
    def f(x):
        return torch.linalg.det(x.T @ x + torch.eye(2))

    x = ragged([2, 3], 2, requires_grad=True)
    _, results = check_loops(f, f"lacks the gradient.*{at_line(f, 1)}", x)
    found, wanted = (gradients_of(r, [x.values]) for r in (results[0].unbind(), loop(f, x)))
    torch.testing.assert_close(found, wanted)


def test_an_operator_that_is_left_to_pytorch_warns_and_counts():
    def f(x):
        return torch.special.i0e(x.sum(0)) + 1

    x, batched = ragged([2, 3, 1], 2), rushlight.batch(f)
    with falls_back("i0e is left to PyTorch"):
        batched(x)
    rushlight.reset_counters()
    assert_batch(batched(x), loop(f, x))
    assert rushlight.counters() == {"runs": 1, "aten::special_i0e": 3}
    assert "host loops over the examples in C, in f" in rushlight.explain(batched)
    with pytest.raises(rushlight.Error, match="fullgraph=True"):
        rushlight.batch(f, fullgraph=True)(x)


@pytest.mark.parametrize("tracks", [True, False])
def test_batch_norm_in_training_mode_has_statistics_per_example(tracks):
    ours, x = nn.BatchNorm1d(2, track_running_stats=tracks), ragged([4, 6, 3], 2)
    theirs = copy.deepcopy(ours)
    with falls_back("statistics are per example"):
        result = rushlight.batch(ours)(x)
    assert_batch(result, loop(theirs, x))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("fullgraph", [False, True])
def test_an_error_names_its_example(fullgraph):
    table = nn.Embedding(5, 2)
    batched = rushlight.batch(table, fullgraph=fullgraph)
    with pytest.raises(IndexError, match="example 1"):
        batched(BatchTensor([torch.tensor([1, 2]), torch.tensor([1, 7, 3])]))
    check(batched, table, BatchTensor([torch.tensor([1, 2]), torch.tensor([4])]))
    largest = rushlight.batch(lambda x: x.amax(0), fullgraph=fullgraph)
    with pytest.raises(IndexError, match="example 2"):
        largest(ragged([2, 1, 0], 2))
    assert count("eager_calls") == 0


def test_the_function_s_own_error_comes_before_that_of_fullgraph():
    def f(x):
        if x.sum() > 100:
            raise ValueError("too large")
        return x

    batched = check_batched(f, ragged([3, 4]))
    with pytest.raises(ValueError, match=r"too large.*example 1"):
        batched(BatchTensor([torch.ones(2), torch.ones(200)]))


def test_results_that_differ_in_kind_are_an_error():
    with pytest.raises(rushlight.Error, match="example 1"):
        rushlight.batch(torch.squeeze, fullgraph=True)(ragged([3, 1]))


@pytest.mark.parametrize("has_gradients", [False, True])
def test_the_loop_writes_to_the_batch(has_gradients):
    x = ragged([2, 3], 2)
    before = x.values.clone()
    with falls_back("numpy"), torch.set_grad_enabled(has_gradients):
        rushlight.batch(lambda each: each.add_(1).numpy().size)(x)
    torch.testing.assert_close(x.values, before + 1)


def test_explain_gives_the_graphs_and_their_kernels():
    model = nn.Linear(2, 3)
    assert "before the first call" in rushlight.explain(rushlight.batch(model))
    text = rushlight.explain(check_batched(model, ragged([2, 3], 2), ragged([4], 2)), profile=True)
    for part in ("1 graph captured", "all native, 2 runs", "input: float32[*, 2]", "matmul"):
        assert part in text

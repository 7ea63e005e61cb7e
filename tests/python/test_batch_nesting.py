"""A batched function inside `trace`, `compile` and another batched function."""

import pytest
import torch
from torch import nn

import rushlight
from batching import assert_batch, check, check_batched, check_gradients, loop, ragged
from checks import count, falls_back


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.Linear(3, 3)

    def forward(self, x):
        state = torch.zeros(3)
        for row in x:
            state = self.cell(state + row).tanh()
        return state, x * state


@pytest.mark.usefixtures("native_training")
def test_a_trace_of_a_batched_module_takes_any_batch():
    model = Recurrent()
    traced = rushlight.trace(rushlight.batch(model), ragged([2, 3], 3, requires_grad=True))
    assert list(traced.state_dict()) == list(model.state_dict())
    for lengths in ([4, 0, 1], [5]):
        x = ragged(lengths, 3, requires_grad=True)
        check_gradients(traced, model, (x,), list(model.parameters()))


def test_a_batched_closure_in_a_trace_reads_the_trace_s_tensors():
    def f(x, w):
        scaled = w * 2
        return rushlight.batch(lambda each, v: (each @ scaled).sum(0) + v)(x, w[0]).data.sum(0)

    sizes = {"w": {1: torch.export.Dim("width")}}
    traced = rushlight.trace(f, (ragged([2, 3], 3), torch.randn(3, 4)), dynamic_shapes=sizes)
    x, w = ragged([1, 0, 6], 3), torch.randn(3, 5)
    torch.testing.assert_close(traced(x, w), (x.values @ w * 2).sum(0) + 3 * w[0])


def test_a_trace_refuses_what_needs_the_loop():
    with pytest.raises(rushlight.Error, match=r"needs the loop.*prints"):
        rushlight.trace(rushlight.batch(lambda x: print(1)), ragged([2, 3]))  # noqa: T201


@pytest.mark.usefixtures("native_training")
def test_compile_pauses_for_a_batched_module():
    model = Recurrent()
    batched = rushlight.batch(model, fullgraph=True)
    fast = rushlight.compile(lambda x: batched(x)[0].values.sin(), fullgraph=True)
    for lengths in ([2, 3], [4, 1], [1, 0, 5], [7, 7, 2, 2]):
        x = ragged(lengths, 3)
        ours, theirs = fast(x), torch.stack([state for state, _ in loop(model, x)]).sin()
        torch.testing.assert_close(ours, theirs)
        found, wanted = (torch.autograd.grad(y.sum(), model.cell.weight) for y in (ours, theirs))
        torch.testing.assert_close(found, wanted)


def test_a_batched_module_may_be_compiled_and_a_compiled_one_batched():
    model = Recurrent()
    for both in (
        rushlight.compile(rushlight.batch(model)),
        rushlight.batch(rushlight.compile(model)),
    ):
        for lengths in ([2, 3], [4, 0, 1]):
            check(both, model, ragged(lengths, 3))


def test_a_batched_closure_in_compile_sees_each_call_s_tensors():
    fast = rushlight.compile(lambda x, w: rushlight.batch(lambda each: each * w)(x))
    with falls_back("makes a batched function"):
        for _ in range(2):
            x, w = ragged([2, 3]), torch.randn(())
            assert_batch(fast(x, w), [each * w for each in x])


@pytest.mark.usefixtures("_fresh_dynamo")
def test_torch_compile_breaks_its_graph_at_a_batched_call():
    batched = rushlight.batch(model := Recurrent(), fullgraph=True)
    fast = torch.compile(lambda x: batched(x), backend="rushlight")  # noqa: PLW0108
    for lengths in ([2, 3], [4, 0, 1]):
        check(fast, model, ragged(lengths, 3))


def test_a_batched_helper_inside_another_is_part_of_it():
    model = Recurrent()
    inner = rushlight.batch(model)

    def f(x):
        return inner(x * 2)[0]

    batched = check_batched(f, x := ragged([2, 0, 3], 3))
    model.cell.bias = None
    check(batched, f, x)


def test_a_batch_inside_each_example_is_right():
    rows = rushlight.batch(lambda row: row / row.norm(), in_dims=0)
    x = ragged([2, 1, 3], 3)
    with falls_back("calls a batched function on a batch"):
        result = rushlight.batch(lambda each: rows(each).data.sum(0))(x)
    assert_batch(result, [nn.functional.normalize(each).sum(0) for each in x])
    assert count("runs") == 3

"""`batch`: arguments, results, modules, captures and gradients, against the loop."""

import collections
import copy
import dataclasses
import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import rushlight
from batching import assert_batch, check, check_batched, check_gradients, loop, ragged
from checks import count
from rushlight import BatchTensor


class Pool(nn.Module):
    def __init__(self):
        super().__init__()
        self.score, self.out = nn.Linear(4, 1), nn.Linear(4, 3)

    def forward(self, points, temperature=1.0):
        weights = (self.score(points) / temperature).softmax(0)
        return self.out((weights * points).sum(0)).tanh()


@dataclasses.dataclass
class Cloud:
    points: object
    scale: object


Pair = collections.namedtuple("Pair", "first second")


def test_one_capture_serves_every_count_and_length():
    w = torch.randn(4, 3)
    lengths = ([3, 5, 2], [7], [0, 1, 9, 0], [4, 4], [1], [0])
    batched = check_batched(lambda x: (x @ w).tanh().cumsum(0), *(ragged(n, 4) for n in lengths))
    empty = batched(BatchTensor.from_packed(torch.zeros(0, 4), [0]))
    assert (len(empty), empty.values.shape) == (0, (0, 3))
    assert count("compiles") == 1


@pytest.mark.parametrize("first", [[3, 3], [5], [1, 1], [0, 0], [0, 1], [4, 4, 4]])
def test_a_first_batch_that_shows_little_costs_no_second_capture(first):
    model = Pool()
    calls = [BatchTensor([torch.randn(n, 4) for n in each]) for each in (first, [2, 6, 1], [8, 8])]
    check_batched(model, *calls)
    assert count("compiles") == 1


def test_threads_that_call_at_once_share_a_capture():
    batched, batches = rushlight.batch(model := Pool()), [ragged([n, 3], 4) for n in range(4)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(batched, batches))
    assert count("compiles") == 1
    for result, x in zip(results, batches, strict=True):
        assert_batch(result, loop(model, x))


def test_the_first_batch_may_have_no_example():
    batched = rushlight.batch(model := Pool(), fullgraph=True)
    assert batched(BatchTensor.from_packed(torch.zeros(0, 4), [0])).data.shape == (0, 3)
    check(batched, model, ragged([2, 3], 4))
    assert count("compiles") == 1


def test_images_of_one_size_and_then_of_several_share_a_capture():
    layers = nn.Sequential(nn.Conv2d(3, 2, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
    sizes = ([(6, 6)], [(6, 8), (9, 4)], [(4, 7), (4, 5)])
    check_batched(layers, *(BatchTensor([torch.randn(3, *s) for s in each]) for each in sizes))
    assert count("compiles") == 1


def test_examples_that_are_alike_give_static_axes_unless_values_decide():
    x = BatchTensor([torch.tensor([1.0, -1]), torch.tensor([2.0, 3])])
    doubled, positive = check_batched(lambda each: (each.repeat(2), each[each > 0]), x)(x)
    assert (doubled.dims, positive.dims) == ((False,), (True,))


def test_a_batch_that_is_no_argument_is_shared_and_guarded():
    other = None

    def f(x):
        return x * other.values.sum()

    batched = rushlight.batch(f, fullgraph=True)
    for lengths in ([1, 2], [2, 1], [5]):
        other = ragged(lengths)
        check(batched, f, ragged([2, 3]))


def test_an_axis_that_was_static_may_be_ragged_later():
    shapes = ([(2, 3), (4, 3)], [(2, 3), (2, 5)], [(1, 2), (3, 4)])
    calls = [BatchTensor(map(torch.randn, each)) for each in shapes]
    check_batched(lambda x: x.sum(0).exp(), *calls)


def test_ragged_axes_of_two_arguments_are_not_tied_by_chance():
    calls = [(ragged(a, 2), ragged(b, 2)) for a, b in (([3, 4], [3, 4]), ([2, 5], [6, 0]))]
    check_batched(lambda x, y: (x @ y.T).sum(1), *calls)
    assert count("compiles") == 1


def test_axes_that_the_function_ties_may_still_broadcast():
    calls = [(ragged(a, 2), ragged(b, 2)) for a, b in (([3, 4], [3, 4]), ([2, 5, 3], [2, 1, 3]))]
    batched = check_batched(torch.add, *calls)
    with pytest.raises(RuntimeError, match=r"must match.*example 1"):
        batched(ragged([2, 3], 2), ragged([2, 4], 2))


def test_batches_are_found_anywhere_in_the_arguments():
    def f(cloud, parts, *, named):
        return cloud.points.sum(0) * cloud.scale + parts["a"][1].mean(0) + named.first[0]

    batched = rushlight.batch(f, fullgraph=True)
    for scale in (torch.tensor(2.0), torch.tensor(3.0)):
        x, y, z = ragged([2, 3], 2), ragged([4, 5], 2), ragged([3, 2], 2)
        cloud, parts = Cloud(x, scale), {"a": [None, y]}
        expected = [
            f(Cloud(a, scale), {"a": [0, b]}, named=Pair(c, 0))
            for a, b, c in zip(x, y, z, strict=True)
        ]
        assert_batch(batched(cloud, parts, named=Pair(z, 0)), expected)
        assert cloud.points is x
        assert parts["a"][1] is y
    assert count("compiles") == 1


def test_results_keep_their_structure_and_numbers_become_batches():
    def f(x):
        numbers = len(x), len(x) / 2, 3, True
        return {"pair": Pair(x * 2, numbers), "same": x, "ones": torch.ones(2), "text": ("a", None)}

    result = check(rushlight.batch(f, fullgraph=True), f, ragged([2, 0, 5], 3))
    dtypes = [each.dtype for each in result["pair"].second]
    assert dtypes == [torch.int64, torch.float64, torch.int64, torch.bool]


def test_counts_that_differ_are_an_error():
    batched = check_batched(lambda x, y: x.sum() + y.sum(), (ragged([1, 2]), ragged([3, 4])))
    with pytest.raises(rushlight.Error, match=r"has 3 examples, but .* has 2"):
        batched(ragged([1, 2]), ragged([3, 4, 5]))


def test_a_call_with_no_batch_is_one_example():
    model, x = Pool(), torch.randn(5, 4)
    torch.testing.assert_close(rushlight.batch(model)(x), model(x))


@pytest.mark.parametrize("in_dims", [0, (0, 0), (1, None), (None, -1), (0, {"w": 1})])
def test_in_dims_maps_plain_tensors_as_vmap_does(in_dims):
    def f(x, named):
        return (x @ named["w"]).sin()

    batched = rushlight.batch(f, in_dims=in_dims, fullgraph=True)
    for size in (3, 4, 5, 6):
        args = torch.randn(size, size, size), {"w": torch.randn(size, size, size)}
        torch.testing.assert_close(batched(*args).data, torch.vmap(f, in_dims)(*args))
    assert count("compiles") == 2


def test_in_dims_that_do_not_fit_are_errors():
    x = torch.ones(2, 3)
    for in_dims, message in (((0, 0), "2 entries"), (2, "axis 2"), (([0],), "another structure")):
        with pytest.raises(rushlight.Error, match=message):
            rushlight.batch(torch.sin, in_dims=in_dims)(x)


def test_it_decorates_functions_and_methods():
    class Scaled(nn.Module):
        def __init__(self, scale):
            super().__init__()
            self.scale = nn.Parameter(torch.tensor(scale))

        @rushlight.batch
        def forward(self, x):
            """Scale it."""
            return x.sum(0) * self.scale

        @rushlight.batch(in_dims=(0, None), fullgraph=True)
        def shifted(self, x, shift):
            return x * self.scale + shift

    x, plain = ragged([2, 3], 2), torch.randn(3, 2)
    for scale in (2.0, 3.0):
        assert_batch(Scaled(scale)(x), [each.sum(0) * scale for each in x])
        assert_batch(Scaled(scale).shifted(plain, 1), list(plain * scale + 1))
    assert Scaled.forward.__doc__ == "Scale it."
    assert list(inspect.signature(Scaled(1.0).shifted).parameters) == ["x", "shift"]
    assert (count("compiles"), count("runs")) == (2, 4)


def test_a_batched_module_shares_the_original_s_state():
    model = Pool()
    batched = check_batched(model, x := ragged([2, 3], 4))
    assert isinstance(batched, Pool)
    assert list(batched.state_dict()) == list(model.state_dict())
    assert all(a is b for a, b in zip(batched.parameters(), model.parameters(), strict=True))
    assert inspect.signature(batched.forward) == inspect.signature(model.forward)
    batched.load_state_dict(Pool().state_dict())
    model.out.bias = nn.Parameter(torch.ones(3))
    check(batched, model, x)
    assert count("compiles") == 1
    for twin in (copy.deepcopy(batched), pickle.loads(pickle.dumps(batched))):
        assert twin.out.bias is not model.out.bias
        check(twin, model, x)


def test_attributes_closures_constants_and_modes_are_guarded():
    model, shift = nn.Sequential(Pool(), nn.Dropout(1.0), nn.LeakyReLU(0.1)).eval(), 1

    def f(x, power):
        return (model(x) + shift) ** power

    x = ragged([2, 3], 4)
    batched = check_batched(f, (x, 2), (x, 3))
    shift = 5
    check(batched, f, x, 3)
    model[2].negative_slope = 0.5
    check(batched, f, x, 3)
    model.train()
    check(batched, f, x, 3)
    with torch.enable_grad():
        assert batched(x, 3).requires_grad
    assert not batched(x, 3).requires_grad
    assert count("compiles") == 6


def test_a_value_of_a_shared_tensor_that_python_reads_is_guarded():
    calls = [(ragged([2, 3]), torch.tensor(axis)) for axis in (0, 1, 0)]
    check_batched(lambda x, axis: x.unsqueeze(int(axis)), *calls)
    assert count("compiles") == 2


def test_forward_hooks_see_one_example_and_are_guarded():
    model, x = Pool(), ragged([2, 3], 4)
    batched = check_batched(model, x)
    for _ in range(20):
        with model.score.register_forward_hook(lambda _m, _args, out: out * len(out)):
            check(batched, model, x)
        check(batched, model, x)
    assert count("compiles") == 2
    with batched.register_forward_pre_hook(lambda _m, args: args[0] - args[0].mean(0)):
        check(batched, model, x)
    with nn.modules.module.register_module_forward_hook(lambda _m, _args, out: out + 1):
        check(batched, model, x)
    check(batched, model, x)


@pytest.mark.parametrize("dims", [None, (True, True)])
def test_writes_reach_the_batch(dims):
    def f(x):
        x[:, 0] += x.sum()
        return x.mul_(2).sum()

    batched = rushlight.batch(f, fullgraph=True)
    for lengths in ([2, 3], [4, 4], [0, 1, 5]):
        examples = [torch.randn(n, 3) for n in lengths]
        x = BatchTensor(examples, dims)
        assert_batch(batched(x), list(map(f, examples)))
        assert_batch(x, examples)


def test_random_draws_differ_between_examples_and_calls():
    batched, x = rushlight.batch(torch.rand_like, fullgraph=True), ragged([4, 4, 2])
    torch.manual_seed(1)
    first, second = batched(x), batched(x)
    assert len({*first.values.tolist(), *second.values.tolist()}) == 20
    torch.manual_seed(1)
    assert torch.equal(batched(x).values, first.values)


def test_empty_and_one_row_examples_run_apart():
    def f(x):
        return x[1:] - x[:-1], x.T.squeeze(1).reshape(-1)

    check_batched(f, ragged([1, 1], 2), ragged([3, 1, 0, 4, 1], 2), ragged([0, 2], 2))


@pytest.mark.usefixtures("native_training")
def test_small_examples_run_apart_for_a_condition_inside_a_branch():
    def f(x):
        if x.square().sum() > 0:
            return x.squeeze(0).sin().sum()
        return x.sum()

    x = ragged([3, 1, 0, 4, 1], 2, requires_grad=True)
    check_gradients(rushlight.batch(f, fullgraph=True), f, (x,), order=2)


@pytest.mark.usefixtures("native_training")
def test_gradients_reach_batches_shared_arguments_and_parameters():
    model = Pool().double()
    batched = rushlight.batch(model, fullgraph=True)
    for lengths in ([2, 3, 1], [0, 6]):
        x = ragged(lengths, 4, dtype=torch.float64, requires_grad=True)
        temperature = torch.tensor(0.7, dtype=torch.float64, requires_grad=True)
        check_gradients(batched, model, (x, temperature), list(model.parameters()), order=3)


@pytest.mark.usefixtures("native_training")
def test_a_gradient_passes_through_a_write():
    x, w = ragged([2, 3], 2, requires_grad=True), torch.randn(2, requires_grad=True)
    copied = BatchTensor(x.unbind())
    rushlight.batch(lambda each: each.mul_(w), fullgraph=True)(copied)
    found = torch.autograd.grad(copied.values.sum(), (x.values, w))
    torch.testing.assert_close(found, (w.expand(5, 2), x.values.sum(0)))


@pytest.mark.usefixtures("native_training")
def test_the_mean_of_each_example_is_over_its_own_rows():
    rows = torch.tensor([[1.0, 2, 3], [4, 5, 6]])
    x = BatchTensor([rows, rows[:1]]).requires_grad_()
    means = rushlight.batch(lambda each: each.mean(0), fullgraph=True)(x)
    assert means.data.tolist() == [[2.5, 3.5, 4.5], [1, 2, 3]]
    means.data.sum().backward()
    assert_batch(x.grad, [torch.full((2, 3), 0.5), torch.ones(1, 3)])


def test_hugging_face_outputs_keep_their_class():
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8}
    model = BertModel(BertConfig(vocab_size=20, num_hidden_layers=1, **sizes)).eval()
    batched = rushlight.batch(model, fullgraph=True)
    for lengths in ([4, 4], [3, 1, 7]):
        ids = BatchTensor([torch.randint(20, (1, n)) for n in lengths])
        result = check(batched, model, input_ids=ids)
        assert result.pooler_output is result["pooler_output"]
        assert type(result) is type(loop(model, ids)[0])
    assert count("compiles") == 1


@pytest.mark.parametrize(
    "steps",
    [
        lambda x: range(len(x)),
        lambda x: range(1, len(x), 2),
        lambda x: range(len(x) - 1, -1, -1),
        lambda x: reversed(range(len(x))),
    ],
)
def test_a_slice_of_one_row_at_the_counter_gives_states_that_can_be_collected(steps):
    w = torch.randn(4, 4, requires_grad=True)

    def states(x):
        h, written = x.new_zeros(1, 4), torch.zeros_like(x)
        collected = [h]
        for t in steps(x):
            h = (x[t : t + 1].mm(w) + h).tanh()
            written[t : t + 1] = h
            collected.append(h)
        return torch.cat(collected), written

    batched = rushlight.batch(states, fullgraph=True)
    for lengths in ([3, 3], [5, 1, 0, 2]):
        check_gradients(batched, states, (ragged(lengths, 4, requires_grad=True),), [w])


def test_a_slice_at_the_counter_is_empty_past_either_end():
    def sums(x, y):
        total = x.new_zeros(4)
        for t, _ in enumerate(x):
            for part in (x[t - 1 : t], x[t : t + 1], x[t + 1 : t + 2], y[t : t + 1]):
                total = 0.5 * total + part.sum(0) + len(part)
        return total + x[:1].sum(0)

    check_batched(sums, (ragged([5, 1, 0, 2], 4), ragged([3, 0, 2, 4], 4)))


def test_a_slice_has_one_row_in_a_first_iteration_and_in_an_inner_loop():
    gru = nn.GRU(4, 4)

    def states(x):
        h, collected = None, [x.sum(0, keepdim=True)]
        for t in range(len(x)):
            y, h = gru(x[t : t + 1], h)
            collected.append(y)
        for t in range(len(x)):
            collected += [x[j : j + 1] * x[t : t + 1] for j in range(t)]
        return torch.cat(collected)

    check_batched(states, ragged([5, 1, 0, 2], 4))

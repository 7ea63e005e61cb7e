"""A BatchTensor holds what a list of its examples does, through every conversion."""

import copy
import io
import itertools
import pickle
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence, unpack_sequence
from torch.utils import _pytree as pytree
from torch.utils.data import DataLoader
from torch.utils.data._utils.pin_memory import pin_memory

import rushlight
from ragged import assert_holds, examples_of, rows
from rushlight import BatchTensor

T, F = True, False
SHAPES = {
    (T,): [(3,), (0,), (1,)],
    (T, F): [(2, 4), (0, 4), (5, 4), (1, 4)],
    (F, T): [(3, 2), (3, 4), (3, 0)],
    (F, T, T): [(3, 2, 5), (3, 4, 1), (3, 0, 0), (3, 1, 1)],
    (T, F, T, F): [(2, 3, 1, 2), (1, 3, 4, 2), (3, 3, 2, 2)],
    (F, F): [(2, 3), (2, 3), (2, 3)],
    (): [(), (), ()],
}
every_layout = pytest.mark.parametrize("dims", SHAPES, ids=str)
one_ragged_axis = pytest.mark.parametrize("dims", [(T,), (T, F), (F, T)], ids=str)


def padded(examples, dims):
    largest = [max(sizes) for sizes in zip(*(x.shape for x in examples), strict=True)]
    data = torch.zeros(len(examples), *largest)
    spans = [size if ragged else 1 for size, ragged in zip(largest, dims, strict=True)]
    mask = torch.zeros(len(examples), *spans, dtype=torch.bool)
    for index, x in enumerate(examples):
        place = (index, *map(slice, x.shape))
        data[place], mask[place] = x, True
    return data, mask


@every_layout
def test_it_gives_back_its_examples_and_their_padded_form(dims):
    examples = examples_of(*SHAPES[dims])
    batch = BatchTensor(examples)
    assert (batch.dims, len(batch), batch.dtype) == (dims, len(examples), torch.float32)
    assert batch.values.numel() == sum(x.numel() for x in examples)
    assert_holds(batch, examples)
    torch.testing.assert_close(list(batch), examples)
    torch.testing.assert_close((batch.data, batch.mask), padded(examples, dims))


def test_the_packed_form_has_the_ragged_axes_first():
    a, b = examples_of((3, 2, 5), (3, 4, 1))
    batch = BatchTensor([a, b])
    assert torch.equal(batch.values, torch.cat([a.flatten(1).t(), b.flatten(1).t()]))
    assert [each.tolist() for each in batch.offsets] == [[0, 2, 6], [0, 5, 6]]
    assert batch.lengths.tolist() == [[2, 5], [4, 1]]
    assert rows(2, 0, 3).offsets.tolist() == [0, 2, 2, 5]
    assert rows(2, 0, 3).lengths.tolist() == [2, 0, 3]


def test_an_empty_example_keeps_its_other_sizes():
    examples = examples_of((0, 5), (2, 0), (1, 2))
    assert_holds(BatchTensor(examples)[[1, 0, 2]], [examples[1], examples[0], examples[2]])


def test_equal_lengths_convert_as_any_others_do():
    examples = examples_of((3, 4), (3, 4))
    batch = BatchTensor(examples)
    assert batch.lengths.tolist() == [3, 3]
    assert_holds(BatchTensor.from_nested(batch.to_nested()), examples)
    torch.testing.assert_close(unpack_sequence(batch.to_packed_sequence()), examples)
    assert BatchTensor(examples, dims=(T, F)).mask.shape == (2, 3, 1)


@pytest.mark.parametrize("shapes", [[(2, 3, 4)] * 3, [(2, 3, 4), (2, 0, 4), (2, 5, 4)]])
def test_repacking_for_other_dims_equals_packing_for_them(shapes):
    examples = examples_of(*shapes)
    layouts = [d for d in itertools.product((T, F), repeat=3) if d[1] or len(set(shapes)) == 1]
    for old, new in itertools.product(layouts, repeat=2):
        ours, theirs = BatchTensor(examples, old)._with_dims(new), BatchTensor(examples, new)
        torch.testing.assert_close((ours.values, ours.offsets), (theirs.values, theirs.offsets))


CONVERSIONS = {
    "padded": lambda b: BatchTensor.from_padded(b.data, b.mask, b.dims),
    "padded, inferring": lambda b: BatchTensor.from_padded(b.data, b.mask),
    "packed": lambda b: BatchTensor.from_packed(b.values, b.offsets, b.dims),
    "examples": lambda b: BatchTensor([b[i] for i in range(len(b))]),
    "reversed twice": lambda b: b[::-1][::-1],
    "cast": lambda b: b.to(torch.float64).to(dtype=torch.float32),
}


def check_round_trip(convert, shapes):
    examples, seeds = examples_of(*shapes, requires_grad=True), examples_of(*shapes)
    batch = BatchTensor(examples)
    back = convert(batch)
    assert back.dims == batch.dims
    assert_holds(back, examples)
    torch.testing.assert_close(list(torch.autograd.grad(back.unbind(), examples, seeds)), seeds)


@every_layout
@pytest.mark.parametrize("name", CONVERSIONS)
@pytest.mark.usefixtures("gradients_on")
def test_a_round_trip_keeps_values_and_gradients(dims, name):
    check_round_trip(CONVERSIONS[name], SHAPES[dims])


@one_ragged_axis
@pytest.mark.usefixtures("gradients_on")
def test_nested_tensors_keep_values_and_gradients(dims):
    check_round_trip(lambda batch: BatchTensor.from_nested(batch.to_nested()), SHAPES[dims])
    examples = examples_of(*SHAPES[dims])
    torch.testing.assert_close(list(BatchTensor(examples).to_nested().unbind()), examples)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_nested_tensors_may_be_strided_or_have_holes():
    examples = examples_of((2, 3), (4, 3))
    for layout in (torch.jagged, torch.strided):
        nested = torch.nested.nested_tensor(examples, layout=layout)
        assert_holds(BatchTensor.from_nested(nested), examples)
    x, starts, lengths = torch.randn(2, 5, 3), torch.tensor([1, 2]), torch.tensor([2, 3])
    holed = torch.nested.narrow(x, 1, starts, lengths, layout=torch.jagged)
    assert_holds(BatchTensor.from_nested(holed), [x[0, 1:3], x[1, 2:]])


@pytest.mark.usefixtures("gradients_on")
def test_packed_sequences_keep_order_values_and_gradients():
    shapes = [(2, 4), (5, 4), (1, 4), (5, 4)]
    check_round_trip(lambda b: BatchTensor.from_packed_sequence(b.to_packed_sequence()), shapes)
    examples, gru = examples_of(*shapes), torch.nn.GRU(4, 3)
    theirs = pack_sequence(examples, enforce_sorted=False)
    assert_holds(BatchTensor.from_packed_sequence(theirs), examples)
    assert_holds(BatchTensor.from_packed_sequence(pack_sequence(examples[1:3])), examples[1:3])
    states, _ = gru(BatchTensor(examples).to_packed_sequence())
    assert_holds(BatchTensor.from_packed_sequence(states), [gru(x)[0] for x in examples])


def test_masks_may_be_short_expanded_or_of_integers_and_padding_may_hold_nan():
    examples = examples_of((2, 4), (0, 4), (3, 4))
    data, mask = padded(examples, (T, F))
    data = data.where(mask, torch.nan)
    for each in (mask[..., 0], mask[..., 0].long(), mask.expand_as(data)):
        batch = BatchTensor.from_padded(data, each)
        assert batch.dims == (T, F)
        assert_holds(batch, examples)


@every_layout
def test_indexing_is_that_of_an_array_of_the_examples(dims):
    examples = examples_of(*SHAPES[dims])
    batch, numbers = BatchTensor(examples), np.arange(len(examples))
    for index in (0, -1, np.int64(1), torch.tensor(-2)):
        assert torch.equal(batch[index], examples[index])
    slices = [slice(*s) for s in [(1, None), (-2, 9), (9, None), (2, 1), (None, None, -2), (-9, 2)]]
    lists = [[], [2, 0, -1], (numbers != 1).tolist(), numbers[::-1].copy(), numbers > 0]
    for index in (*slices, *lists, torch.tensor([1, 1, 0]), torch.from_numpy(numbers < 2)):
        chosen = numbers[index.numpy() if torch.is_tensor(index) else index]
        assert_holds(batch[index], [examples[i] for i in chosen])
        assert batch[index].dims == dims
        assert len(batch[index].data) == len(batch[index].mask) == len(chosen)


def test_an_index_outside_the_batch_is_an_index_error():
    for index in (3, -4, [0, 3], torch.tensor([T, F])):
        with pytest.raises(IndexError, match="batch of 3"):
            rows(1, 2, 3)[index]
    for index in ((0, 1), None, 1.0, "x", torch.zeros(1)):
        with pytest.raises(TypeError, match="indexed by example"):
            rows(1, 2, 3)[index]


@pytest.mark.usefixtures("gradients_on")
def test_a_batch_that_is_a_leaf_has_a_batch_as_its_gradient():
    batch = rows(2, 0, 3)
    assert (batch.requires_grad, batch.grad) == (False, None)
    batch.requires_grad_().data.square().sum().backward()
    assert_holds(batch.grad, [2 * x for x in batch.detach()])
    assert not batch.detach().requires_grad
    batch.grad = None
    assert batch.values.grad is None


def test_the_offsets_follow_the_values_to_a_device_and_keep_their_dtype():
    moved = rows(2, 3).to("meta", torch.float16)
    assert (moved.device.type, moved.dtype) == ("meta", torch.float16)
    assert (moved.offsets.device.type, moved.offsets.dtype) == ("meta", torch.int64)


def test_its_repr_is_short():
    expected = (
        "BatchTensor(100 x [*, 4], lengths=[0, 1, 2, 3, 4, 5, 6, 7, ...], dtype=torch.float32)"
    )
    assert repr(rows(*range(100))) == expected


def test_one_long_example_among_many_costs_only_its_own_rows():
    count = 1_000_000  # padding would take terabytes
    lengths = torch.ones(count, dtype=torch.int64).index_fill(0, torch.tensor(7), count)
    offsets = torch.cat([lengths[:1] * 0, lengths.cumsum(0)])
    batch = BatchTensor.from_packed(torch.zeros(2 * count - 1, dtype=torch.int8), offsets)
    assert batch[torch.arange(count).flip(0)][count - 8].shape == (count,)


def saved_and_loaded(batch):
    torch.save(batch, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    "twin",
    [
        lambda batch: pickle.loads(pickle.dumps(batch)),
        copy.deepcopy,
        saved_and_loaded,
        lambda batch: pytree.tree_map(torch.clone, {"x": batch})["x"],
    ],
)
def test_copies_hold_the_same_examples(twin):
    examples = examples_of(*SHAPES[F, T, T])
    assert_holds(twin(BatchTensor(examples)), examples)


Pair = namedtuple("Pair", "points label")


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_a_data_loaders_workers_collate_nested_samples():
    points = examples_of((2, 3), (4, 3), (1, 3))
    samples = [
        {"pair": Pair(x, i), "ids": [7] * i, "more": (x.numpy(), 0.5, x.sum()), "name": f"n{i}"}
        for i, x in enumerate(points)
    ]
    first, last = DataLoader(samples, 2, collate_fn=BatchTensor.collate_fn, num_workers=1)
    assert_holds(first["pair"].points, points[:2])
    assert_holds(first["more"][0], points[:2])
    assert first["pair"].label.tolist() == [0, 1]
    assert (first["ids"].data.tolist(), first["ids"].dtype) == ([[0], [7]], torch.int64)
    assert (first["more"][1].tolist(), first["name"]) == ([0.5, 0.5], ["n0", "n1"])
    assert torch.equal(first["more"][2], torch.stack([x.sum() for x in points[:2]]))
    assert last["pair"].points.dims == first["pair"].points.dims == (T, F)


def test_a_data_loader_pins_the_values_and_the_offsets(monkeypatch):
    pinned = []  # pinning takes an accelerator
    monkeypatch.setattr(
        torch.Tensor, "pin_memory", lambda x: pinned.append(x.clone()) or pinned[-1]
    )
    batch = rows(2, 3)
    moved = pin_memory({"x": batch})["x"]
    assert [id(moved.values), id(moved.offsets)] == list(map(id, pinned))
    assert_holds(moved, batch)


def from_mask(mask, dims=None):
    return BatchTensor.from_padded(torch.zeros(torch.tensor(mask).shape), torch.tensor(mask), dims)


ERRORS = {
    "example 2 has rank 1.*axis 1": lambda: BatchTensor(examples_of((1, 2), (3, 2), (3,))),
    "example 1 has the dtype torch.int64": lambda: BatchTensor([torch.ones(1), torch.arange(2)]),
    "example 1 is a list": lambda: BatchTensor([torch.ones(1), [1.0]]),
    "example 2 has the size 5 on axis 1": lambda: BatchTensor(
        examples_of((1, 2), (3, 2), (3, 5)), (T, F)
    ),
    "each of an example's 1 axes": lambda: BatchTensor(examples_of((1,)), (0,)),
    "empty list": lambda: BatchTensor([]),
    "example 1 is not a prefix along axis 0": lambda: from_mask([[T, F, F], [T, F, T]]),
    "example 0 is not a prefix along axis 1": lambda: from_mask([[[F, T], [F, T]]]),
    "example 0 is no box.*axis 1.*axis 0": lambda: from_mask([[[T, T], [T, F]]], (T, T)),
    "example 1 is not all True along axis 0": lambda: from_mask([[T, T], [T, F]], (F,)),
    "example 1 holds a value other than 0 and 1": lambda: from_mask([[1, 0], [2, 0]]),
    "size 2 on axis 0": lambda: BatchTensor.from_padded(torch.ones(1, 3), torch.ones(1, 2)),
    "example 1 has a negative size on axis 0": lambda: BatchTensor.from_packed(
        torch.ones(3), [0, 4, 3]
    ),
    "example 0 starts at 1": lambda: BatchTensor.from_packed(torch.ones(3), [1, 3]),
    "for 2 rows, but values has 3": lambda: BatchTensor.from_packed(torch.ones(3), [0, 2]),
    "rows, but values has 0": lambda: BatchTensor.from_packed(torch.ones(0), [[0, 1 << 32]] * 2),
    "vector of integers": lambda: BatchTensor.from_packed(torch.ones(3), [0.0, 3.0]),
    "example 1 is empty along axis 0": lambda: rows(1, 0).to_packed_sequence(),
    "one ragged axis": lambda: BatchTensor(examples_of((1, 2), (2, 1))).to_nested(),
    r"sample\['x'\], example 1 has rank 2": lambda: BatchTensor.collate_fn(
        [{"x": torch.ones(1)}, {"x": torch.ones(1, 1)}]
    ),
    "example 1 has the keys": lambda: BatchTensor.collate_fn([{"x": 1}, {"y": 1}]),
}


@pytest.mark.parametrize("message", ERRORS)
def test_an_error_names_the_example_and_the_axis(message):
    with pytest.raises(rushlight.Error, match=message) as caught:
        ERRORS[message]()
    assert isinstance(caught.value, ValueError)

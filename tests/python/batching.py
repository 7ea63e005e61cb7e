"""What the tests of `batch` share: the loop over the examples, as the oracle."""

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map

import rushlight
from checks import count, left_to_pytorch
from rushlight import BatchTensor


def is_batch(value):
    return isinstance(value, BatchTensor)


def ragged(lengths, *static, dtype=torch.float32, requires_grad=False):
    """Random examples whose first axis is ragged."""
    examples = [torch.randn(length, *static, dtype=dtype) for length in lengths]
    batch = BatchTensor(examples, (True, *[False] * len(static)))
    return batch.requires_grad_(requires_grad)


def example_of(tree, index):
    return tree_map(lambda leaf: leaf[index] if is_batch(leaf) else leaf, tree, is_leaf=is_batch)


def loop(function, *args, **kwargs):
    """The function's result for each example."""
    first = next(filter(is_batch, tree_leaves((args, kwargs), is_leaf=is_batch)))
    calls = (example_of((args, kwargs), index) for index in range(len(first)))
    return [function(*own, **named) for own, named in calls]


def assert_batch(actual, expected, **tolerance):
    """A batched result holds these results of the examples."""
    leaves, structure = tree_flatten(actual, is_leaf=is_batch)
    for index, own in enumerate(expected):
        theirs, their_structure = tree_flatten(own)
        assert structure == their_structure
        for ours, wanted in zip(leaves, theirs, strict=True):
            if not isinstance(wanted, torch.Tensor | int | float):
                assert ours == wanted
                continue
            assert is_batch(ours)
            assert len(ours) == len(expected)
            is_tensor = isinstance(wanted, torch.Tensor)
            tensor = wanted if is_tensor else torch.tensor(wanted, dtype=ours.dtype)
            torch.testing.assert_close(ours[index], tensor, equal_nan=True, **tolerance)


def check(batched, function, *args, **kwargs):
    """One call gives the loop's results, and is all native."""
    runs, left = count("runs"), left_to_pytorch()
    actual = batched(*args, **kwargs)
    assert count("runs") > runs
    assert left_to_pytorch() == left
    assert_batch(actual, loop(function, *args, **kwargs))
    return actual


def check_batched(function, *calls, **options):
    """Batch with fullgraph=True, and check each call: a batch, or a tuple of arguments."""
    batched = rushlight.batch(function, fullgraph=True, **options)
    for call in calls:
        check(batched, function, *(call if isinstance(call, tuple) else (call,)))
    return batched


def total(results):
    """A scalar that each floating-point element of the examples' results has its own part in."""
    tensors = [leaf for leaf in tree_leaves(results) if isinstance(leaf, torch.Tensor)]
    return sum(
        (each.flatten() * torch.arange(place, place + each.numel()).cos()).sum()
        for place, each in enumerate(tensors)
        if each.is_floating_point()
    )


def gradients_of(results, sources, order=1):
    """Those of `total`, and then of the total of their squares, up to that order."""
    found = []
    for _ in range(order):
        end = total(results)
        if not (isinstance(end, torch.Tensor) and end.requires_grad):
            found += [torch.zeros_like(source) for source in sources]
            continue
        grads = torch.autograd.grad(end, sources, create_graph=True, materialize_grads=True)
        found += grads
        results = [grad.square() for grad in grads]
    return found


def check_gradients(batched, function, args, shared=(), *, order=1, **tolerance):
    """Values, and gradients for the arguments that require one and for `shared`."""
    leaves = [each for each in tree_leaves(args) if getattr(each, "requires_grad", False)]
    left = left_to_pytorch()
    actual, expected = batched(*args), loop(function, *args)
    assert_batch(actual, expected, **tolerance)
    ours = [example_of(actual, index) for index in range(len(expected))]
    found, wanted = (gradients_of(each, [*leaves, *shared], order) for each in (ours, expected))
    torch.testing.assert_close(found, wanted, equal_nan=True, **tolerance)
    assert left_to_pytorch() == left

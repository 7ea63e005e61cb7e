"""What the tests share: comparing with eager, and reading the counters."""

import contextlib
import copy

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_structure

import rushlight


def count(name):
    return rushlight.counters().get(name, 0)


def left_to_pytorch():
    """The counters of operators and calls that did not run natively."""
    return {k: v for k, v in rushlight.counters().items() if "::" in k or k == "eager_calls"}


def assert_same(actual, expected, **tolerance):
    assert tree_structure(actual) == tree_structure(expected)
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert type(ours) is type(theirs)
        if isinstance(theirs, torch.Tensor):
            torch.testing.assert_close(ours, theirs, equal_nan=True, **tolerance)
        else:
            assert ours == theirs


def check_call(fast, function, *args, **kwargs):
    """Compare the results, and what each call did to its own copy of the arguments."""
    ours, theirs = copy.deepcopy((args, kwargs)), copy.deepcopy((args, kwargs))
    actual = fast(*ours[0], **ours[1])
    assert_same(actual, function(*theirs[0], **theirs[1]))
    assert_same(ours, theirs)
    return actual


def check_native(function, *calls, **options):
    """Compile with fullgraph=True, and check each call: a tensor, or a tuple of arguments."""
    fast = rushlight.compile(function, fullgraph=True, **options)
    for call in calls:
        runs = count("runs")
        check_call(fast, function, *(call if isinstance(call, tuple) else (call,)))
        assert count("runs") == runs + 1
    return fast


@contextlib.contextmanager
def falls_back(reason):
    """The block warns exactly once, for this reason."""
    with pytest.warns(rushlight.Warning, match=reason) as caught:
        yield
    assert len([w for w in caught if w.category is rushlight.Warning]) == 1

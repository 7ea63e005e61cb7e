"""What the tests share: comparing with eager, and reading the counters."""

import contextlib
import copy
import functools
import inspect
import warnings

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_structure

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


def as_in_eager(scenario=None, *, fullgraph=True, **options):
    """Make a test of a generator that is given `compile`: it must yield what it does without one.

    Gradients are on. With `fullgraph`, nothing may be left to PyTorch.
    """
    if scenario is None:
        return functools.partial(as_in_eager, fullgraph=fullgraph, **options)

    def seen(compiler, arguments):
        torch.manual_seed(0)
        with torch.enable_grad():
            return [tree_map(_snapshot, item) for item in scenario(compiler, **arguments)]

    def test(**arguments):
        expected = seen(lambda target: target, arguments)
        compiler = functools.partial(rushlight.compile, fullgraph=fullgraph, **options)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", rushlight.Warning)
            actual = seen(compiler, arguments)
        assert expected
        assert_same(actual, expected)
        assert count("runs") or not fullgraph

    parameters = list(inspect.signature(scenario).parameters.values())
    test.__signature__ = inspect.Signature(parameters[1:])
    return test


def _snapshot(leaf):
    return (leaf.detach().clone(), leaf.requires_grad) if isinstance(leaf, torch.Tensor) else leaf


def gradients(module):
    return {name: parameter.grad for name, parameter in module.named_parameters()}


def error_of(function, *args, **kwargs):
    """The built-in class of what a call raises, and the start of its message."""
    with pytest.raises(Exception, match=r".") as caught:
        function(*args, **kwargs)
    kind = next(k for k in reversed(caught.type.__mro__) if Exception in k.__bases__)
    return kind.__name__, str(caught.value).rpartition("PyTorch says: ")[2][:40]

"""`rushlight.testing`: each assertion passes on what is right, and names what is wrong."""

from math import inf, nan

import numpy as np
import pytest
import torch
from torch.testing._comparison import default_tolerances

import rushlight
from rushlight import lazy
from rushlight.testing import assert_close, assert_equal, check_backward, devices, expect_counters

tensor = torch.tensor


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (tensor([nan, inf, -inf, 0.0]), tensor([nan, inf, -inf, -0.0])),
        (tensor([0.1, 2]), [0.1, 2]),
        (3, tensor(3, dtype=torch.uint8)),
        (tensor([1j, nan]), tensor([1j, nan])),
        (tensor([2, 1]), np.array([1, 2])[::-1]),
        (torch.eye(2).to_sparse(), torch.eye(2)),
        (torch.ones(0, 3), torch.ones(0, 3)),
        ({"a": (None, "text"), "b": nan}, {"b": nan, "a": [None, "text"]}),
        (rushlight.BatchTensor([torch.ones(1), torch.ones(2)]), [[1], [1, 1]]),
    ],
)
def test_equal_things_pass(actual, expected):
    assert_equal(actual, expected)
    assert_close(actual, expected)


@pytest.mark.parametrize(
    ("actual", "expected", "message"),
    [
        (torch.ones(1, 2), torch.ones(2), r"shape is \[1, 2\], not \[2\]"),
        (torch.ones(2), 1, "shape is"),
        (torch.ones(2), torch.ones(2).double(), "dtype is torch.float32, not torch.float64"),
        (tensor([9, nan, 1]), tensor([0, 1, 1.0]), r"1 by a NaN on one side; the worst, at \(1,\)"),
        (tensor([inf, inf]), tensor([inf, -inf]), "is inf, not -inf"),
        (tensor([1e38]), tensor([inf]), "not inf"),
        (tensor([2**60]), tensor([2**60 + 1]), f"is {2**60}, not {2**60 + 1}"),
        (tensor([1]), [1.5], "is 1, not 1.5"),
        (tensor(True), tensor(False), "is True, not False"),
        (tensor([[1, 2], [9, 4]]), [[1, 3], [3, 4]], r"2 of 4 .* \(1, 0\), is 9, not 3: off by 6"),
        ({"a": [1, tensor(2)]}, {"a": [1, tensor(3)]}, r"^\['a'\]\[1\]: 1 of 1"),
        ({"a": 1}, {"b": 1}, "keys are"),
        ([1], [1, 2], "length is 1, not 2"),
        (None, torch.ones(1), "type is NoneType, not Tensor"),
        ("a", "b", "'a' is not 'b'"),
    ],
)
@pytest.mark.parametrize("assertion", [assert_equal, assert_close])
def test_a_difference_is_named(assertion, actual, expected, message):
    with pytest.raises(AssertionError, match=message):
        assertion(actual, expected)


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16, torch.float32, torch.float64])
def test_default_tolerances_are_those_of_pytorch(dtype):
    rtol, _ = default_tolerances(dtype)
    x = tensor(1024, dtype=dtype)
    assert_close(x * (1 + 0.7 * rtol), x)
    with pytest.raises(AssertionError):
        assert_equal(x * (1 + 0.7 * rtol), x)
    with pytest.raises(AssertionError):
        assert_close(x * (1 + 2 * rtol), x)


def test_the_worst_element_is_furthest_beyond_its_own_tolerance():
    actual, expected = tensor([1050, 2, 1.3]), tensor([1000, 1, 1.0])
    assert_close(actual, expected, rtol=0.1, atol=1)
    with pytest.raises(AssertionError, match=r"2 of 3 .* at \(1,\)"):
        assert_close(actual, expected, rtol=0.1)
    with pytest.raises(rushlight.Error, match="at least 0"):
        assert_close(actual, expected, atol=nan)


def test_dtypes_may_differ_on_request():
    x = torch.randn(9)
    assert_close(x.bfloat16(), x, check_dtype=False)
    assert_equal(tensor([1, 2]), tensor([1.0, 2.0]), check_dtype=False)
    with pytest.raises(AssertionError, match="differ"):
        assert_equal(x.bfloat16(), x, check_dtype=False)


@pytest.mark.parametrize("device", devices())
def test_lazy_tensors_are_read(device):
    x = torch.randn(4, device=device)
    assert_equal(lazy.wrap(x) * 2, x * 2)
    with pytest.raises(AssertionError, match="4 of 4"):
        assert_close(x, lazy.wrap(x) + 1)


def test_check_backward_copes_with_none_integer_and_unused_inputs():
    def function(x, bias, index, _unused, power):
        assert bias is None
        return {"y": x.mul_(2)[index] ** power, "where": x.argmax()}

    x = torch.randn(3)
    before, state = x.clone(), torch.get_rng_state()
    with expect_counters("runs", ignore=("compiles", "syncs")):
        check_backward(function, (x, None, tensor([2, 0]), torch.ones(2), 4), order=3)
    check_backward(torch.sum, x)  # whose second order has nothing to differentiate
    check_backward(torch.neg, tensor([1]))
    assert torch.equal(x, before)
    assert not x.requires_grad
    assert torch.equal(torch.get_rng_state(), state)


def test_check_backward_leaves_out_inputs_that_need_no_gradient():
    logits, weight = torch.randn(2, 3, requires_grad=True), torch.rand(3)
    check_backward(torch.nn.functional.cross_entropy, (logits, tensor([2, 0]), weight))
    assert logits.grad is None


@pytest.mark.parametrize(("order", "place"), [(0, "result"), (1, "order 1"), (2, "order 2")])
def test_check_backward_finds_a_fault_at_any_order(order, place):
    def function(x):
        error = (x - x.detach()) ** order  # whose lower derivatives are all 0
        return x.sin() + error * float(lazy.is_lazy(x))

    x = torch.randn(3)
    if order:
        check_backward(function, x, order - 1)
    check_backward(function, x, order, atol=100)
    with pytest.raises(AssertionError, match=place):
        check_backward(function, x, order)


@pytest.mark.parametrize(
    ("changed", "ignore", "fault"),
    [
        (["runs", "compiles"], None, None),
        ("runs", "compiles", None),
        ({"runs": 2, "compiles": 1, "syncs": 0}, (), None),
        (None, {"runs", "compiles", "syncs"}, None),
        ("runs", None, "^compiles changed by 1, not by 0$"),
        ((), "compiles", "^runs changed by 2, not by 0$"),
        ({"runs": 1}, ("compiles", "runs"), "^runs changed by 2, not by 1$"),
        (("runs", "compiles", "aten::sin"), None, "^aten::sin did not change$"),
    ],
)
def test_expect_counters(changed, ignore, fault):
    def block():
        with expect_counters(changed, ignore=ignore):
            fast = rushlight.compile(torch.sin)
            fast(fast(torch.ones(1)))

    rushlight.compile(torch.cos)(torch.ones(1))  # what came before does not count
    if fault is None:
        block()
    else:
        with pytest.raises(AssertionError, match=fault):
            block()


def test_expect_counters_lets_an_exception_through():
    with pytest.raises(KeyError), expect_counters("runs"):
        raise KeyError

"""An operator with no native form runs in PyTorch, between native segments."""

import pytest
import torch
from torch.special import i0e

import rushlight
from checks import assert_same, check_call, count, falls_back, left_to_pytorch


@torch.library.custom_op("rushlight_tests::double_", mutates_args=("x",))
def double_(x: torch.Tensor) -> None:
    x.mul_(2)


@torch.library.custom_op("rushlight_tests::positives", mutates_args=())
def positives(x: torch.Tensor) -> torch.Tensor:
    return x[x > 0].clone()


def runs_of(x):
    return torch.ops.aten.unique_dim_consecutive(x.sort().values, 0)[0]


def check_calls(function, *inputs):
    fast = rushlight.compile(function)
    with pytest.warns(rushlight.Warning, match="is left to PyTorch"):
        check_call(fast, function, inputs[0])
    for x in inputs[1:]:
        check_call(fast, function, x)
    assert (count("runs"), count("eager_calls")) == (len(inputs), 0)


def test_an_operator_is_counted_in_each_call_and_warned_of_once():
    function = lambda x: i0e(x.exp()).cos() + i0e(x)  # noqa: E731
    fast = rushlight.compile(function)
    with falls_back(r"aten::special_i0e.*test_fallback.py"):
        for length in (3, 3, 4, 5):
            check_call(fast, function, torch.rand(length))
    assert left_to_pytorch() == {"aten::special_i0e": 8}
    assert (count("compiles"), count("runs")) == (2, 4)


def test_fullgraph_raises_in_every_call_and_changes_nothing():
    def function(x):
        return i0e(x.add_(1))

    fast = rushlight.compile(function, fullgraph=True)
    x = torch.ones(3)
    for _ in range(2):
        with pytest.raises(
            rushlight.Error, match=r"fullgraph=True, but aten::special_i0e.*test_fallback"
        ):
            fast(x)
    assert x.tolist() == [1, 1, 1]


def test_fullgraph_raises_for_a_whole_call():
    with pytest.raises(rushlight.Error, match=r"fullgraph=True, but .*Tensor\.numpy"):
        rushlight.compile(lambda x: x.numpy(), fullgraph=True)(torch.ones(3))


def test_several_results_keep_their_structure_and_layout():
    def function(x):
        q, r = torch.linalg.qr(x + 1)
        return q @ r, torch.linalg.lu_factor_ex(x.t()), q.is_contiguous()

    check_calls(function, torch.randn(4, 4), torch.randn(4, 4), torch.randn(5, 3))


def test_an_operator_that_writes_reaches_views_and_arguments():
    def function(x):
        y = x + 1
        row = y[0]
        double_(y.t())
        double_(x[1])
        return row.igamma_(x[0]) + y

    check_calls(function, torch.rand(2, 3), torch.rand(2, 3))


def test_an_out_argument_is_written():
    def function(x):
        y = torch.zeros(2, 3)
        torch.add(x, 1, out=y[1])
        torch.special.bessel_j0(y[1], out=y[0])
        return y

    check_calls(function, torch.rand(3), torch.rand(3))


@pytest.mark.parametrize("select", [runs_of, positives])
def test_a_result_may_change_its_size_from_call_to_call(select):
    inputs = [torch.randint(-9, 9, (12,)).float() for _ in range(20)]
    check_calls(lambda x: select(x * 2).cumsum(0) + 1, *inputs, torch.zeros(12))
    assert count("compiles") <= 3


def test_a_result_that_is_no_tensor_is_guarded():
    check_calls(
        lambda x: x + torch.allclose(x.long(), x.long().abs()),
        torch.ones(2),
        -torch.ones(2),
        torch.ones(2),
    )


def test_complex_values_pass_between_operators():
    phase = torch.polar(torch.ones(5), torch.rand(5))

    def function(x):
        spectrum = torch.fft.rfft(x * 2) * phase
        return spectrum, torch.view_as_real(spectrum.conj() + 1).sum(-1), spectrum[1:].abs() + 1

    check_calls(function, torch.randn(3, 8), torch.randn(3, 8), torch.randn(4, 8))


def test_a_generator_is_used_once_in_each_call():
    generator = torch.Generator()
    function = lambda x: x + torch.rand(3, generator=generator)  # noqa: E731
    generator.manual_seed(1)
    expected = [function(torch.ones(3)) for _ in range(3)]
    generator.manual_seed(1)
    fast = rushlight.compile(function)
    with falls_back("generator"):
        assert_same([fast(torch.ones(3)) for _ in range(3)], expected)


class Tagged(torch.Tensor):
    pass


UNUSUAL = {
    "subclass": lambda x: x.as_subclass(Tagged),
    "sparse": lambda x: x.to_sparse(),
    "meta": lambda x: x.to("meta"),
}


@pytest.mark.parametrize("kind", UNUSUAL)
def test_an_unusual_tensor_leaves_only_its_own_calls_to_pytorch(kind):
    fast = rushlight.compile(lambda x: x * 2)
    x = UNUSUAL[kind](torch.ones(3))
    with falls_back(r"args\[0\] is a"):
        result = fast(x)
    assert (type(result), result.layout, result.device) == (type(x), x.layout, x.device)
    assert fast(torch.ones(3)).tolist() == [2, 2, 2]
    assert (count("runs"), count("eager_calls")) == (1, 1)

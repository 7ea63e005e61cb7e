"""Values, aliases and writes on small inputs that compilers tend to get wrong."""

import math

import pytest
import torch
from torch import nn

import rushlight
from checks import assert_same, check_call, check_native, count

NAN, INF = math.nan, math.inf


def twice(function, *args):
    """The second result of a native function, which must equal the first."""
    fast = rushlight.compile(function, fullgraph=True)
    first, second = fast(*args), fast(*args)
    assert_same(first, second)
    assert (count("compiles"), count("runs")) == (1, 2)
    return second


def test_shifting_rows_in_place_reads_the_old_rows():
    @rushlight.compile(fullgraph=True)
    def shift(x):
        x[1:] = x[:-1].clone()

    for a, b, c in [(1.0, 2.0, 3.0), (4.0, 5.0, 6.0)]:
        x = torch.tensor([[a], [b], [c]]).repeat(1, 5000)
        shift(x)
        assert torch.equal(x, torch.tensor([[a], [a], [b]]).expand(3, 5000))


@pytest.mark.parametrize(
    "identity", [lambda x: x / 1.0, lambda x: x * 1, lambda x: x + 0, torch.clone, lambda x: x**1]
)
def test_arithmetic_that_changes_nothing_still_gives_a_new_tensor(identity):
    fast = rushlight.compile(identity, fullgraph=True)
    for value in (1.0, 2.0):
        x = torch.full((3,), value)
        y = fast(x)
        y += 1
        assert x.tolist() == [value] * 3


def test_a_result_is_computed_before_its_input_is_overwritten():
    @rushlight.compile(fullgraph=True)
    def logs(x):
        y = x.log()
        x.log_()
        return y

    for value in (3.0, 5.0):
        x = torch.tensor([value])
        assert logs(x).item() == x.item() == pytest.approx(math.log(value))


def test_flat_argmax_counts_in_the_transposed_order():
    assert twice(lambda x: x.t().argmax(), torch.tensor([[0.0, 9, 1], [2, 3, 4]])) == 2


def test_argmax_takes_nan_as_largest():
    assert twice(torch.argmax, torch.tensor([NAN, 4.6])) == 0


def test_infinity_and_nan_times_zero_are_nan():
    assert twice(lambda x: x * 0, torch.tensor([INF, NAN])).isnan().all()


def test_addmm_with_beta_zero_ignores_a_nan_bias():
    a, b = torch.randn(2, 3), torch.randn(3, 4)
    assert_same(twice(lambda c: torch.addmm(c, a, b, beta=0), torch.full((2, 4), NAN)), a @ b)


def test_uint8_wraps_before_it_is_widened():
    x = torch.tensor([128], dtype=torch.uint8)
    assert twice(lambda x: (x + x).to(torch.int16), x).tolist() == [0]


def test_floor_division_of_floats_is_pythons():
    assert twice(torch.floor_divide, torch.tensor(1.0), torch.tensor(0.1)) == 9


def test_floor_division_of_integers_rounds_down():
    assert twice(lambda x: x // 3, torch.tensor([-7, 7])).tolist() == [-3, 2]


def test_cat_skips_an_empty_vector():
    x = torch.randn(2, 3, 4, 5)
    assert torch.equal(twice(lambda a, b: torch.cat([a, b], -2), torch.empty(0), x), x)


def test_a_slice_argument_is_guarded():
    x = torch.arange(20).view(5, 4)
    check_native(lambda t, s: t[s], (x, slice(3, 4)), (x, slice(2, 3)))


def test_one_tensor_passed_twice_does_not_tie_the_arguments():
    fast = rushlight.compile(lambda a, b: a - b, fullgraph=True)
    x = torch.randn(3)
    assert not fast(x, x).any()
    assert fast(torch.ones(3), torch.zeros(3)).tolist() == [1, 1, 1]


def test_arguments_that_become_one_tensor_are_noticed():
    def bump(a, b):
        a += 1
        return b * (2 if a is b else 3)

    x = torch.randn(3)
    check_native(bump, (torch.randn(3), torch.randn(3)), (x, x))


def test_a_returned_argument_is_the_argument():
    fast = rushlight.compile(lambda x: (x, x.contiguous(), x.float(), x.add_(1)), fullgraph=True)
    for _ in range(2):
        x = torch.zeros(3)
        assert all(result is x for result in fast(x))
        assert x.tolist() == [1, 1, 1]


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_returned_view_shares_its_arguments_memory(dynamic):
    fast = rushlight.compile(lambda x: x.t()[1:, ::2], fullgraph=True, dynamic=dynamic)
    for _ in range(2):
        whole = torch.zeros(6, 3)
        fast(whole[1:]).fill_(1)
        assert whole.nonzero().tolist() == [[row, column] for row in (1, 3, 5) for column in (1, 2)]


def test_outputs_alias_each_other_as_in_eager():
    def outputs(x):
        y = x + 1
        return y, y[0], y, y.clone()

    fast = rushlight.compile(outputs, fullgraph=True)
    for _ in range(2):
        whole, row, again, copied = fast(torch.zeros(2, 2))
        row += 5
        assert again is whole
        assert whole.tolist() == [[6, 6], [1, 1]]
        assert copied.tolist() == [[1, 1], [1, 1]]


def test_a_returned_view_of_a_temporary_keeps_its_strides():
    fast = check_native(lambda x: (x + 1).expand(2, 3, 4)[..., ::2], *torch.randn(2, 3, 4))
    assert fast(torch.randn(3, 4)).stride() == (0, 4, 2)


def test_a_constant_result_is_new_in_each_call():
    fast = rushlight.compile(lambda: torch.tensor([1.0, 2.0]), fullgraph=True)
    fast().zero_()
    assert fast().tolist() == [1, 2]


VIEWS = {
    "row": lambda y: y[1],
    "strided": lambda y: y[::2, 1:],
    "transposed": lambda y: y.t()[2:],
    "reshaped": lambda y: y.view(-1)[3:11].view(2, 4),
    "diagonal": lambda y: y.diagonal(1),
    "windows": lambda y: y.unfold(1, 2, 2),
    "chunk": lambda y: y.chunk(2, 1)[1],
    "detached": lambda y: y.detach()[None, :, 0],
    "as_strided": lambda y: y.as_strided((2, 2), (5, 2), 1),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("view", VIEWS)
def test_a_write_through_a_view_reaches_every_other_view(view, dynamic):
    def write(x):
        y = x * 2
        earlier = y.t()
        part = VIEWS[view](y)
        part.mul_(3).add_(1)
        y -= 1
        return earlier + 0, part + 0

    check_native(write, torch.randn(4, 4), torch.randn(4, 4), dynamic=dynamic)


def test_in_place_changes_of_shape_follow_eager():
    def change(x):
        y = x + 1
        view = y[0]
        y.unsqueeze_(0).transpose_(1, 2).squeeze_(0).t_().unsqueeze_(2)
        view.zero_()
        return y * y.shape[1]

    check_native(change, torch.randn(2, 3), torch.randn(2, 3), torch.randn(4, 5))


def test_reshape_is_a_view_at_size_one_and_a_copy_otherwise():
    def write(x):
        flat = x.t().reshape(-1)
        flat += 1
        return x + 0

    check_native(write, *(torch.randn(rows, 3) for rows in (2, 4, 1, 5, 1)), dynamic=True)


def test_arguments_that_overlap_see_each_others_writes():
    def bump(a, b):
        a += 1
        return b + 0

    fast = rushlight.compile(bump, fullgraph=True)
    check_call(fast, bump, torch.zeros(3), torch.zeros(3))
    for _ in range(2):
        whole = torch.zeros(4)
        assert fast(whole[:3], whole[1:]).tolist() == [1, 1, 0]


def test_an_out_argument_is_written_natively():
    def function(x, out):
        return torch.div(x, torch.mul(x, x, out=x).sum(), out=out[1])

    check_native(function, *[(torch.rand(3), torch.rand(2, 3)) for _ in range(2)])


def test_a_partly_overlapping_write_raises_as_in_eager():
    def shift(x):
        y = x + 1
        y[1:] += y[:-1]
        return y

    with pytest.warns(rushlight.Warning), pytest.raises(RuntimeError, match="single memory"):
        rushlight.compile(shift)(torch.ones(4))


def test_a_write_to_an_argument_moves_its_version():
    fast = rushlight.compile(torch.Tensor.relu_, fullgraph=True)
    x = torch.randn(3)
    fast(x)
    assert x._version == 1


def test_running_statistics_are_updated_once_in_each_call():
    ours, theirs = nn.BatchNorm2d(3), nn.BatchNorm2d(3)
    fast = rushlight.compile(ours, fullgraph=True)
    for _ in range(3):
        x = torch.randn(4, 3, 5, 5)
        assert_same(fast(x), theirs(x))
        assert_same(dict(ours.state_dict()), dict(theirs.state_dict()))
    assert count("compiles") == 1

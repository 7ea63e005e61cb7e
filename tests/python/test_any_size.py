"""One trace is right at every size, 0 and 1 included, whatever size it was recorded at."""

import pytest
import torch
from torch.export import Dim
from torch.utils._pytree import tree_leaves

import rushlight
from checks import assert_same, left_to_pytorch
from size_cases import CASES, LAYERS

pytestmark = pytest.mark.filterwarnings("ignore:.*(does not cover|degrees of freedom)")

COUNTS = (0, 1, 2, 5, 9)
ROWS = ({0: Dim("count")},)


def holds_in_eager(case, x):
    try:
        case(x)
    except (RuntimeError, IndexError, ValueError):
        return False
    return True


@pytest.mark.parametrize("name", CASES)
def test_a_trace_at_any_count_is_right_at_all_others(name):
    case = CASES[name]
    inputs = {count: torch.randn(count, 4) for count in COUNTS}
    valid = [count for count in COUNTS if holds_in_eager(case, inputs[count])]
    assert valid[-4:] == [1, 2, 5, 9]
    for recorded in {0, 1, 5}.intersection(valid):
        traced = rushlight.trace(case, inputs[recorded], dynamic_shapes=ROWS)
        rushlight.reset_counters()
        for count, x in inputs.items():
            if count in valid:
                assert_same(traced(x), case(x))
            else:
                with pytest.raises(rushlight.Error):
                    traced(x)
        assert not left_to_pytorch()


def gradient(function, x):
    ends = [y for y in tree_leaves(function(x)) if y.requires_grad]
    seeds = [torch.arange(y.numel()).view(y.shape).cos() for y in ends]
    return torch.autograd.grad(ends, x, seeds) if ends else None


@pytest.mark.parametrize("name", CASES)
@torch.enable_grad()
def test_gradients_hold_at_every_count_of_a_selection(name):
    """The count is found during the run, and is 1 in the example."""

    def selected(x):
        return CASES[name](x[x[:, 3] > 0])

    def with_positives(count):
        x = torch.randn(9, 4)
        x[:, 3] = x[:, 3].abs().where(torch.randperm(9) < count, -1)
        return x.requires_grad_()

    traced = rushlight.trace(selected, with_positives(1))
    for x in map(with_positives, (0, 1, 5)):
        if holds_in_eager(selected, x):
            assert_same(gradient(traced, x), gradient(selected, x), rtol=1e-4, atol=1e-4)


def test_a_size_of_one_that_really_broadcasts_is_still_traced():
    def function(a, b):
        return torch.einsum("nd,nd->n", a, b), *torch.broadcast_tensors(a, b)

    shapes = ({0: Dim.AUTO}, {0: Dim("count")})
    traced = rushlight.trace(
        function, (torch.randn(1, 4), torch.randn(3, 4)), dynamic_shapes=shapes
    )
    rushlight.reset_counters()
    a, b = torch.randn(1, 4), torch.randn(6, 4)
    assert_same(traced(a, b), function(a, b))
    assert not left_to_pytorch()


def expanded_if_need_be(x):
    positions = torch.arange(4)[None]
    if len(x) != len(positions):
        positions = positions.expand(len(x), -1)
    torch._assert(x.dim() == 2, f"{x.shape} has {len(x):d} rows, and should be a matrix")
    return x * positions.cumsum(1)


@pytest.mark.parametrize("recorded", [1, 3])
def test_a_branch_for_one_size_that_the_other_covers_leaves_no_guard(recorded):
    traced = rushlight.trace(expanded_if_need_be, torch.randn(recorded, 4), dynamic_shapes=ROWS)
    for x in (torch.randn(count, 4) for count in COUNTS):
        assert_same(traced(x), expanded_if_need_be(x))


@pytest.mark.parametrize(
    "function", [lambda x: x * (x if len(x) > 1 else x.detach()), lambda x: x * int(f"{len(x)}")]
)
@torch.enable_grad()
def test_a_size_that_does_make_a_difference_stays_guarded(function):
    traced = rushlight.trace(
        function, torch.randn(3, 4, requires_grad=True), dynamic_shapes=({0: Dim.AUTO},)
    )
    with pytest.raises(rushlight.Error, match="break the condition"):
        traced(torch.randn(1, 4))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_traced_encoder_keeps_the_fast_path_that_zeroes_padded_rows():
    encoder = torch.nn.TransformerEncoder(LAYERS.encoder, 1).eval()
    padding = torch.tensor([[False, False, True], [False, False, False]])
    given = {"src": torch.randn(2, 3, 4), "src_key_padding_mask": padding}
    assert not encoder(**given)[padding].any()
    assert_same(rushlight.trace(encoder, given)(**given), encoder(**given))

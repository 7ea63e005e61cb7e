"""`dynamic_shapes`: its format, the sizes that a trace then covers, and those that it does not."""

import math

import pytest
import torch
from torch import nn
from torch.export import Dim

import rushlight
from checks import assert_same, check_call, count
from rushlight import TensorSpec
from shipping import STAGES

stages = pytest.mark.parametrize("stage", STAGES.values(), ids=STAGES)

ROWS = Dim("rows", min=1, max=8)


def over_rows(function, rows=4):
    return rushlight.trace(function, torch.randn(rows, 3), dynamic_shapes=({0: ROWS},))


@stages
@pytest.mark.parametrize("example", [1, 4])
def test_one_graph_serves_the_range_and_no_more(stage, example):
    model = nn.Sequential(nn.Linear(3, 5), nn.ReLU(), nn.Linear(5, 2))
    traced = stage(over_rows(model, example))
    for rows in (1, 4, 8):
        check_call(traced, model, torch.randn(rows, 3))
    assert count("runs") == 3
    with pytest.raises(rushlight.Error, match=r"input.*9.*rows.*1.*8"):
        traced(torch.randn(9, 3))
    size = traced.input_specs[0].shape[0]
    assert (size.__name__, size.min, size.max) == ("rows", 1, 8)


def _collection(x, extra):
    collection = torch.export.ShapesCollection()
    collection[x] = collection[extra["y"]] = {0: ROWS}
    return collection


@pytest.mark.parametrize(
    "shapes",
    [
        lambda *_: {"x": {0: ROWS}, "extra": {"y": {0: ROWS}, "flag": None}},
        lambda *_: {"extra": {"y": (ROWS, None)}, "x": {-2: ROWS, 1: Dim.STATIC}},
        lambda *_: ([ROWS, 3], {"y": {0: ROWS}}),
        lambda *_: [(Dim.AUTO, Dim.AUTO), {"y": {0: Dim.DYNAMIC(max=8)}}],
        _collection,
    ],
)
def test_each_spelling_of_the_format_is_read(shapes):
    def f(x, extra):
        return x @ torch.ones(3, 3) + extra["y"]

    examples = torch.ones(4, 3), {"y": torch.ones(4, 3), "flag": True}
    traced = rushlight.trace(f, examples, dynamic_shapes=shapes(*examples))
    check_call(traced, f, torch.randn(6, 3), {"flag": True, "y": torch.randn(6, 3)})
    with pytest.raises(rushlight.Error, match=r"extra\.y"):
        traced(torch.randn(6, 3), {"flag": True, "y": torch.randn(5, 3)})


@pytest.mark.parametrize("shapes", [{"u": {0: ROWS}}, {"kw": {"u": {0: ROWS}}}])
def test_an_argument_in_kwargs_is_named_either_way(shapes):
    traced = rushlight.trace(lambda **kw: kw["u"] * 2, {"u": torch.ones(2)}, dynamic_shapes=shapes)
    assert_same(traced(u=torch.ones(5)), torch.full((5,), 2.0))


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"z": {0: ROWS}}, r"names 'z'.*\['x', 'y', 'flag'\]"),
        (({0: ROWS},), "one entry for each"),
        ({"x": {2: ROWS}}, "axis 2 of 'x', which has 2 axes"),
        ({"x": (ROWS,)}, "each of its 2 axes"),
        ({"x": {0: "rows"}}, "takes a torch.export.Dim"),
        ({"x": {0: 5}}, "gives 5 for axis 0 of 'x', which is 4"),
        ({"flag": {0: ROWS}}, "not a tensor"),
        ({"y": {0: ROWS}}, "axis 0 of 'y' is 9 .* rows from 1 to 8"),
        ({"y": {0: 2 * ROWS}}, r"is 9 .* not 2\*rows"),
        ({"x": {0: ROWS, 1: ROWS}}, "share the Dim 'rows'.* 4 and 3"),
        ({"x": {0: ROWS, 1: Dim("rows")}}, "their ranges differ"),
    ],
)
def test_a_wrong_entry_is_an_error_that_names_it(shapes, message):
    with pytest.raises(rushlight.Error, match=message):
        rushlight.trace(
            lambda x, y, flag: x, (torch.ones(4, 3), torch.ones(9), "on"), dynamic_shapes=shapes
        )


@stages
def test_derived_dims_and_specs_with_dims(stage):
    def f(x, y):
        return x[1:].view(-1, 2).sum(1) * y[1:]

    specs = TensorSpec((2 * ROWS + 1,), torch.float32), TensorSpec((ROWS + 1,), torch.float32)
    traced = stage(rushlight.trace(f, specs))
    for rows in (1, 8):
        check_call(traced, f, torch.randn(2 * rows + 1), torch.randn(rows + 1))
    with pytest.raises(rushlight.Error, match="'x'"):
        traced(torch.randn(4), torch.randn(2))


@stages
def test_an_int_may_vary_and_sizes_may_be_results(stage):
    def f(x, n):
        return x[:n] * n, len(x) + n, x.shape, 1 / len(x)

    traced = stage(rushlight.trace(f, (torch.ones(4), 2), dynamic_shapes=({0: ROWS}, Dim.DYNAMIC)))
    for rows, n in ((8, 5), (2, 3), (1, 0)):
        check_call(traced, f, torch.randn(rows), n)


def test_common_python_on_sizes_pins_nothing():
    def f(x):
        top = x.topk(min(3, len(x)), dim=0).values
        return top / math.sqrt(x.size(0)) + max(x.shape)

    traced = over_rows(f)
    for rows in range(1, 9):
        check_call(traced, f, torch.randn(rows, 3))


def test_a_dim_that_the_function_pins_is_an_error_that_names_the_line():
    def f(x):
        return sum(x[i] for i in range(x.size(0)))

    with pytest.raises(rushlight.Error, match=r"axis 0 of 'x' .*'rows'.*test_dynamic_shapes.py"):
        over_rows(f)
    traced = rushlight.trace(f, torch.ones(4, 3), dynamic_shapes=[{0: Dim.AUTO}])
    check_call(traced, f, torch.randn(4, 3))


@stages
@pytest.mark.parametrize(("example", "covered", "other"), [(4, 2, 1), (2, 8, 1)])
def test_a_branch_on_a_size_is_never_taken_wrongly(stage, example, covered, other):
    def f(x):
        return x * 2 if x.shape[0] > 1 else x - 1

    with pytest.warns(rushlight.Warning, match=r"rows=1.*test_dynamic_shapes.py"):
        traced = stage(over_rows(f, example))
    check_call(traced, f, torch.randn(covered, 3))
    with pytest.raises(rushlight.Error, match=r"test_dynamic_shapes.py"):
        traced(torch.randn(other, 3))


@pytest.mark.filterwarnings("error::rushlight.Warning")
@pytest.mark.parametrize("example", [1, 4])
def test_tests_of_sizes_that_change_nothing_leave_no_guard(example):
    def f(x, is_causal=False):
        rows = x.size(0)
        return x.tril() if (rows > 1 and is_causal) or (rows % 2 and is_causal) else x * 2

    traced = over_rows(f, example)
    for rows in range(1, 9):
        check_call(traced, f, torch.randn(rows, 3))


@pytest.mark.filterwarnings("ignore::rushlight.Warning")
def test_a_test_that_chooses_between_tensors_of_one_name_is_kept():
    def scaling(scale):
        return lambda x: x * scale

    small, large = scaling(torch.randn(3)), scaling(torch.randn(3))
    with pytest.warns(rushlight.Warning, match="does not cover rows=5"):
        traced = over_rows(lambda x: large(x) if len(x) > 4 else small(x))
    check_call(traced, small, torch.randn(2, 3))
    with pytest.raises(rushlight.Error, match="rows <= 4"):
        traced(torch.randn(5, 3))


@pytest.mark.filterwarnings("ignore:the trace does not cover")
def test_two_tests_that_matter_only_together_are_not_both_dropped():
    def f(x):
        is_large, is_odd = x.size(0) > 5, x.size(0) % 2 == 1
        return -x if is_large and is_odd else x * 2

    traced = over_rows(f)
    check_call(traced, f, torch.randn(2, 3))
    with pytest.raises(rushlight.Error):
        traced(torch.randn(7, 3))


def test_a_size_in_a_text_is_fixed_only_if_the_text_matters():
    def checked(x):
        torch._assert(x.dim() == 2, f"expected a matrix, not {x.shape}")
        return x * 2

    check_call(over_rows(checked), checked, torch.randn(7, 3))
    with pytest.raises(rushlight.Error, match="cannot be the Dim 'rows'"):
        over_rows(lambda x: x * len(str(list(x.shape))))

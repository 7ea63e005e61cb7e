"""Inference through `torch.compile(backend="rushlight")`: values, sizes, numbers and options."""

import copy
import gc
import math
import random
import re
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import models
import rushlight
from checks import assert_same, check_call, count, falls_back, left_to_pytorch

pytestmark = pytest.mark.usefixtures("_fresh_dynamo")

NAN, INF = math.nan, math.inf


def compiled(function, dynamic=None, **options):
    """Graph breaks are allowed, but nothing in a graph may be left to PyTorch."""
    options = {"fullgraph": True} | options
    return torch.compile(function, backend="rushlight", dynamic=dynamic, options=options)


def check_calls(function, *calls, **settings):
    fast = compiled(function, **settings)
    for call in calls:
        runs = count("runs")
        check_call(fast, function, *(call if isinstance(call, tuple) else (call,)))
        assert count("runs") > runs
    return fast


def mlp():
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.GELU(), nn.Linear(8, 3)).eval()


def shift_rows(x):
    x[1:] = x[:-1].clone()
    return x


def log_twice(x):
    y = x.log()
    x.log_()
    return y


def rows(*values):
    return torch.tensor(values)[:, None].repeat(1, 5000)


def tensors(*values, **settings):
    return tuple(torch.tensor(each, **settings) for each in values)


TRAPS = {
    "shifted rows": (shift_rows, [rows(1.0, 2.0, 3.0)], rows(1.0, 1.0, 2.0)),
    "overwritten input": (log_twice, tensors([3.0]), torch.tensor([math.log(3)])),
    "flat argmax": (lambda x: x.t().argmax(), tensors([[0.0, 9, 1], [2, 3, 4]]), torch.tensor(2)),
    "argmax of nan": (lambda x: x.argmax(), tensors([NAN, 4.6]), torch.tensor(0)),
    "times zero": (lambda x: x * 0, tensors([INF, NAN]), torch.tensor([NAN, NAN])),
    "beta zero": (
        lambda c, a, b: torch.addmm(c, a, b, beta=0),
        tensors([[NAN]], [[1.0, 2.0]], [[3.0], [4.0]]),
        torch.tensor([[11.0]]),
    ),
    "uint8 wraps": (
        lambda x: (x + x).to(torch.int16),
        tensors([128], dtype=torch.uint8),
        torch.tensor([0], dtype=torch.int16),
    ),
    "float floor": (lambda a, b: a // b, tensors(1.0, 0.1), torch.tensor(9.0)),
    "integer floor": (lambda x: x // 3, tensors([-7, 7]), torch.tensor([-3, 2])),
    "empty in cat": (
        lambda a, b: torch.cat([a, b], -2),
        [torch.empty(0), torch.ones(2, 3, 4, 5)],
        torch.ones(2, 3, 4, 5),
    ),
}


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("name", TRAPS)
def test_inputs_that_compilers_get_wrong(name, dynamic):
    function, args, expected = TRAPS[name]
    fast = check_calls(function, tuple(x + 1 for x in args), dynamic=dynamic)
    assert_same(check_call(fast, function, *args), expected)
    assert (count("compiles"), count("runs")) == (1, 2)


def test_division_by_one_still_gives_a_new_tensor():
    fast = compiled(lambda x: x / 1.0)
    for value in (1.0, 2.0):
        x = torch.full((3,), value)
        fast(x).add_(1)
        assert x.tolist() == [value] * 3


def test_an_index_past_the_table_raises_and_the_next_call_is_native():
    table = nn.Embedding(4, 3)
    fast = compiled(table)
    for _ in range(2):
        with pytest.raises(IndexError):
            fast(torch.tensor([1, 4]))
        check_call(fast, table, torch.tensor([3, 0]))
    assert count("runs") == 2


def test_a_slice_argument_is_not_baked_in():
    x = torch.arange(20).view(5, 4)
    check_calls(lambda t, s: t[s], *((x, slice(start, start + 1)) for start in (3, 2, 0, 4)))


def test_one_tensor_passed_twice_does_not_tie_the_arguments():
    x = torch.randn(3)
    check_calls(lambda a, b: a - b, (x, x), (torch.ones(3), torch.zeros(3)))


def test_results_alias_the_arguments_as_in_eager():
    fast = compiled(lambda x: (x.add_(1), x.t()[1:]))
    for _ in range(2):
        x = torch.zeros(2, 2)
        same, view = fast(x)
        view.fill_(5)
        assert same is x
        assert x.tolist() == [[1, 5], [1, 5]]


def test_python_between_graphs_runs_in_every_call(capsys):
    def noisy(x):
        y = x.sin()
        print("halfway")  # noqa: T201
        return y * 2 if y.sum() > 0 else y - 1

    fast = compiled(noisy)
    for value in (1.0, -1.0, 2.0):
        y = torch.full((3,), value).sin()
        assert_same(fast(torch.full((3,), value)), y * 2 if value > 0 else y - 1)
    assert capsys.readouterr().out == "halfway\n" * 3
    assert count("runs") == 9


def test_live_weights_and_running_statistics_follow_eager():
    ours = mlp().train()
    theirs, fast = copy.deepcopy(ours), compiled(ours)
    for _ in range(3):
        x = torch.randn(5, 6)
        assert_same(fast(x), theirs(x))
        assert_same(dict(ours.state_dict()), dict(theirs.state_dict()))
        for model in (ours, theirs):
            model[3].weight.data.mul_(2)
    assert count("compiles") == 1


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize(("dynamic", "compiles"), [(True, 1), (None, 2), (False, 5)])
def test_sizes_are_symbolic_just_when_they_are_to_dynamo(dynamic, compiles, freeze):
    calls = [torch.randn(batch, 6) for batch in (2, 3, 9, 4, 17)]
    check_calls(mlp(), *calls, dynamic=dynamic, freeze=freeze)
    assert count("compiles") == compiles


def test_arithmetic_on_sizes_stays_symbolic():
    def function(x):
        length = x.shape[1]
        y = (x + torch.arange(length)).reshape(x.shape[0] * length) / length
        return y[: length // 2], length + 1

    check_calls(function, *(torch.randn(n, n + 3) for n in range(4, 16)), dynamic=True)
    assert count("compiles") == 1


def test_strides_may_vary():
    calls = [torch.randn(5, 4 * step)[:, ::step] for step in range(2, 14)]
    fast = compiled(lambda x: x * 2)
    for x in calls:
        assert_same(fast(x), x * 2)
    assert count("compiles") == 2


def test_a_size_that_depends_on_values_is_native_and_checked():
    def function(x):
        chosen = x[x > 0]
        torch._check(chosen.shape[0] < 12)
        return chosen * 2

    fast = torch.compile(function, backend="rushlight", fullgraph=True, options={"fullgraph": True})
    for positives in range(2, 12):
        check_call(fast, function, torch.arange(20.0) + positives - 19)
    assert count("compiles") == 1
    with pytest.raises(RuntimeError, match="assertion failed"):
        fast(torch.ones(20))


def test_an_int_that_is_no_tensors_size_costs_no_compile_for_each_value():
    x = torch.arange(60.0)
    check_calls(lambda x, n: x[n : n + 3] * n, *((x, n) for n in range(2, 50)), dynamic=True)
    assert count("compiles") == 1


def test_ints_of_any_sign_and_size_are_exact():
    values = [5, 6, 0, 1, -1, -7, 1 << 40, -(1 << 60), (1 << 62) + 1, 9]
    check_calls(lambda x, n: (x + n, n - 1), *((torch.arange(3), n) for n in values))


def test_a_size_from_before_a_graph_break_stays_symbolic():
    def function(x):
        length, total = x.shape[0], x.sum()
        torch._dynamo.graph_break()
        return total * torch.ones(length)

    check_calls(function, *(torch.randn(n) for n in range(2, 20)), dynamic=True)
    assert count("compiles") == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(), (4,)])
def test_a_changing_float_costs_no_compile_for_each_value(dtype, shape):
    def function(x, temperature):
        x *= temperature
        return (1 - temperature) * x / (2 * temperature), x > temperature, temperature * 2

    check_calls(function, *((torch.randn(shape, dtype=dtype), 0.1 * n) for n in range(1, 30)))
    assert count("compiles") == 3


def test_a_float_that_an_operator_needs_as_a_number_is_guarded():
    def function(x, counts, eps):
        return F.layer_norm(x, x.shape, eps=eps), counts * eps

    x, counts = torch.randn(9), torch.arange(3)
    check_calls(function, *((x, counts, eps) for eps in (0.1, 0.2, 0.3, 0.2)), dynamic=True)
    assert count("compiles") == 3


def test_pythons_random_numbers_are_new_in_each_call():
    fast = compiled(lambda x: x + random.uniform(0, 1))
    fast(torch.zeros(2))
    for seed in range(3):
        random.seed(seed)
        assert_same(fast(torch.zeros(2)), torch.full((2,), random.Random(seed).random()))
    assert (count("compiles"), count("runs")) == (1, 4)


def test_frozen_weights_are_one_snapshot_for_every_graph_until_a_reset():
    model = mlp()
    before, fast = copy.deepcopy(model), compiled(model, freeze=True)
    for batch in (2, 2, 3, 4):
        check_call(fast, before, torch.randn(batch, 6))
        model[0].weight.mul_(2)
        model[1].running_mean.add_(1)
    torch.compiler.reset()
    check_call(compiled(model, freeze=True), model, torch.randn(2, 6))


@pytest.mark.parametrize(("freeze", "compiles"), [(False, 1), (True, 12)])
def test_modules_that_share_a_graph_keep_their_own_weights(freeze, compiles):
    layers = [nn.Linear(4, 4) for _ in range(12)]
    fast = compiled(lambda layer, x: layer(x).relu(), freeze=freeze)
    for layer in layers * 2:
        x = torch.randn(3, 4)
        assert_same(fast(layer, x), layer(x).relu())
    assert count("compiles") == compiles


class Stateful(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.register_buffer("written", torch.zeros(3))
        self.register_buffer("replaced", torch.zeros(3))

    def forward(self, x):
        self.written += x
        self.replaced = self.replaced - 2 * x
        return super().forward(self.written * self.replaced)


def test_buffers_that_forward_changes_stay_live_beside_frozen_weights():
    ours = Stateful()
    theirs, fast = copy.deepcopy(ours), compiled(ours, freeze=True)
    for x in torch.randn(12, 3):
        assert_same(fast(x), theirs(x))
        assert_same(dict(ours.named_buffers()), dict(theirs.named_buffers()))
        ours.weight.zero_()
    assert count("compiles") == 2


def test_a_snapshot_goes_with_its_module():
    layer = nn.Linear(4, 4)
    fast = compiled(lambda layer, x: layer(x).relu(), freeze=True)
    fast(layer, torch.randn(3, 4))
    memory = weakref.ref(layer.weight.untyped_storage())
    del layer
    for _ in range(2):
        gc.collect()
    assert memory() is None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"max_autotune": True}}, "no option 'max_autotune'; it takes freeze"),
        ({"options": {"precision": "fp4"}}, "precision='fp4'"),
        ({"options": {"exclude": [nn.Linear]}}, "can exclude only operators"),
        ({"mode": "fastest"}, "no mode 'fastest'"),
    ],
)
def test_a_bad_setting_is_an_error_that_names_it(settings, message):
    with pytest.raises(RuntimeError, match=message):
        torch.compile(lambda x: x + 1, backend="rushlight", **settings)(torch.ones(2))


@pytest.mark.parametrize("settings", [{"mode": "max-autotune"}, {"options": {"precision": None}}])
def test_settings_that_ask_for_nothing_new_are_accepted(settings):
    model = mlp()
    check_call(torch.compile(model, backend="rushlight", **settings), model, torch.randn(2, 6))
    assert count("runs") == 1


def wavy(x):
    return x.sin() + 1


WAVY_LINE = rf"wavy \(test_backend.py:{wavy.__code__.co_firstlineno + 1}\)"


def test_an_operator_left_to_pytorch_is_named_with_the_users_line():
    fast = compiled(wavy, exclude=[torch.ops.aten.sin], fullgraph=False)
    with falls_back(f"aten::sin.*{WAVY_LINE}"):
        for x in torch.randn(2, 3):
            check_call(fast, wavy, x)
    assert left_to_pytorch() == {"aten::sin": 2}
    with pytest.raises(rushlight.Error, match=WAVY_LINE):
        compiled(wavy, exclude=[torch.ops.aten.sin])(torch.ones(3))


@pytest.mark.parametrize("freeze", [False, True])
def test_explain_lists_each_graph_under_its_line(freeze):
    fast = compiled(wavy, exclude=[torch.ops.aten.sin], fullgraph=False, freeze=freeze)
    assert "no graph" in rushlight.explain(fast)
    with falls_back("aten::sin"):
        fast(torch.ones(3))
    assert re.match(rf"{WAVY_LINE} on .*1 graph compiled", rushlight.explain(fast))
    assert "aten::sin runs in PyTorch" in rushlight.explain(fast)


def test_explain_takes_a_module_that_was_wrapped_or_compiled_in_place():
    wrapped, in_place = compiled(mlp()), Stateful()
    in_place.compile(backend="rushlight")
    wrapped(torch.ones(2, 6)), in_place(torch.ones(3))
    for model in (wrapped, in_place):
        assert rushlight.explain(model, profile=True).count("Kernels of graph 1") == 2


def test_cond_takes_each_branch_natively():
    def function(x):
        return torch.cond(x.sum() > 0, torch.sin, lambda x: x * 2, (x,))

    fast = compiled(function)
    for x in (torch.ones(3), -torch.ones(3)) * 2:
        assert_same(fast(x), x.sin() if x.sum() > 0 else x * 2)
    assert (count("compiles"), count("runs")) == (2, 4)


def test_a_nested_compile_region_is_inlined():
    block = torch.compiler.nested_compile_region(lambda x: x.sin() * 2)
    check_calls(lambda x: block(block(x)), *torch.randn(2, 3))


def slopes(x):
    return torch.vmap(torch.func.grad(torch.square))(x)


def count_up(x):
    start = torch.tensor(0), x
    return torch.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, x * 2), start)[1]


@pytest.mark.parametrize(
    ("function", "reason", "factor"),
    [
        (count_up, "higher-order operator while_loop", 8),
        (slopes, "torch.func transform", 2),
    ],
)
def test_a_graph_that_cannot_be_recorded_runs_in_pytorch(function, reason, factor):
    fast = compiled(function, fullgraph=False)
    with falls_back(reason):
        for x in torch.randn(2, 3):
            assert_same(fast(x), x * factor)
    assert left_to_pytorch() == {"eager_calls": 2}


def test_autocast_applies_inside_its_block_alone():
    def function(x):
        with torch.autocast("cpu"):
            y = x @ x
        return y, x @ x

    check_calls(function, *torch.randint(4, (2, 3, 3)).float())


def test_an_error_inside_a_block_leaves_the_modes_as_they_were():
    def function(x, index):
        with torch.autocast("cpu"), torch.enable_grad():
            return (x @ x)[index]

    with pytest.raises(IndexError):
        compiled(function)(torch.ones(3, 3), torch.tensor([3]))
    assert not torch.is_autocast_enabled("cpu")
    assert not torch.is_grad_enabled()


def test_a_transformer_compiles_once_for_all_batches_and_lengths():
    case = models.build("minilm")
    fast = compiled(case.model, dynamic=True)
    for batch, length in [(2, 9), (3, 14), (5, 33), (4, 4)]:
        arguments = case.draw(batch, length, padded=True)
        expected = case.model(**arguments).last_hidden_state
        assert_same(fast(**arguments).last_hidden_state, expected, rtol=0, atol=1e-4)
    assert (count("compiles"), count("runs")) == (1, 4)

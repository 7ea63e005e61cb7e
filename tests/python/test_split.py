"""`split`: where the cuts fall, what the parts compute, and what is said of them."""

import copy
import inspect
import io
import pickle
import shutil
import subprocess
import xml.etree.ElementTree as ET

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.special import i0e

import rushlight
from checks import assert_same, check_call, count, left_to_pytorch

aten = torch.ops.aten
ACC, CPU = "acc", "cpu"

pytestmark = pytest.mark.filterwarnings("error::rushlight.Warning")


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(10, 10)
        self.relu = nn.ReLU()

    def forward(self, x):
        return self.relu(torch.linalg.norm(self.relu(self.linear(x)), ord=2, dim=1))


def cut(function, *examples, dynamic_shapes=None, **options):
    traced = rushlight.trace(function, examples, dynamic_shapes=dynamic_shapes)
    return rushlight.split(traced, **options)


def sides(parts):
    names = [name for name, _ in parts.named_children()]
    assert [name.rpartition("_")[2] for name in names] == list(map(str, range(len(names))))
    return [name.split("_")[3] for name in names]


def check(function, *examples, expected, **options):
    parts = cut(function, *examples, **options)
    assert sides(parts) == expected
    for _ in range(2):
        check_call(parts, function, *(torch.randn_like(x) for x in examples))
    return parts


def lower_with_hosts(module):
    with pytest.warns(rushlight.Warning, match="left to PyTorch"):
        return rushlight.lower(module)


def through_torch_save(thing):
    file = io.BytesIO()
    torch.save(thing, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.fixture
def model():
    return Norm().eval()


@pytest.fixture
def parts(model):
    return cut(model, torch.randn(4, 10), exclude=[aten.linalg_vector_norm])


@pytest.fixture(scope="module")
def logged():
    """An operator with an effect, and the list of the sums that it has seen."""
    seen = []

    @torch.library.custom_op("split_test::log", mutates_args=())
    def log(x: torch.Tensor) -> torch.Tensor:
        seen.append(x.sum().item())
        return x + 1

    log.register_fake(torch.empty_like)
    log.register_autograd(lambda _, gradient: gradient)
    return log, seen


def test_an_excluded_norm_lies_between_two_native_parts(model, parts):
    assert list(dict(parts.named_children())) == ["_run_on_acc_0", "_run_on_cpu_1", "_run_on_acc_2"]
    assert inspect.signature(parts.forward) == inspect.signature(model.forward)
    check_call(parts, model, x=torch.randn(4, 10))
    assert (count("runs"), left_to_pytorch()) == (2, {"aten::linalg_vector_norm": 1})
    assert "matmul" in parts._run_on_acc_0.graph.to_text()
    assert "aten::linalg_vector_norm" in parts._run_on_cpu_1.graph.to_text()
    assert "matmul" in parts.graph.to_text()
    assert "sqrt" not in parts.graph.to_text()
    check_call(through_torch_save(lower_with_hosts(parts)), model, torch.randn(4, 10))


def test_what_is_all_native_is_one_part(model):
    check(model, torch.randn(4, 10), expected=[ACC])
    assert left_to_pytorch() == {}


def test_a_function_that_returns_its_argument_has_no_parts():
    x = torch.randn(3)
    parts = cut(lambda x: x, x)
    assert sides(parts) == []
    assert parts(x) is x
    assert rushlight.lower(parts)(x) is x
    with pytest.raises(rushlight.Error, match="'x'"):
        parts(torch.randn(4))


def test_a_copy_of_an_argument_is_no_alias_of_it():
    for options, expected in (({}, [ACC]), ({"exclude": ["aten::clone"]}, [CPU])):
        x = torch.randn(3)
        parts = check(lambda x: (x.clone(), x.clone()), x, expected=expected, **options)
        assert len({tensor.data_ptr() for tensor in (x, *parts(x))}) == 3


def test_independent_work_gathers_around_what_pytorch_runs():
    def branches(x):
        return [i0e(x.exp()).abs(), x.cos().sin().neg(), x.sin().sin().relu()]

    check(branches, torch.randn(5), exclude=[aten.sin], expected=[ACC, CPU, ACC])


def test_effects_keep_their_order_even_at_the_cost_of_a_part(logged):
    log, seen = logged
    check(
        lambda x: (x.neg().sin(), x.sin().neg()),
        torch.ones(2),
        exclude=[aten.sin],
        expected=[CPU, ACC, CPU],
    )
    check(lambda x: (log(x.neg()), log(x).neg()), torch.ones(2), expected=[ACC, CPU, ACC])
    parts = cut(lambda x: (log(log(x).neg()), log(x * 5).neg()), torch.ones(2))
    seen.clear()
    parts(torch.ones(2))
    assert seen == [2, -4, 10]


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("exclude", [(), [aten.fill_], [aten.clone], [aten.fill_, aten.clone]])
def test_the_last_fill_wins_wherever_the_split_falls(exclude, size):
    def fills(x):
        y = x.clone()
        y.fill_(2)
        y.igamma_(x)
        return y.fill_(3)

    parts = cut(fills, torch.zeros(4), exclude=exclude, min_block_size=size)
    check_call(parts, lambda _: torch.full((4,), 3.0), torch.randn(4))


def test_a_block_that_is_too_small_is_left_to_pytorch():
    def chain(x):
        return x.exp().t().reshape(-1).neg().sin().abs().sqrt().tanh()

    parts = check(
        chain, torch.randn(2, 3), exclude=[aten.sin], min_block_size=3, expected=[CPU, ACC]
    )
    assert left_to_pytorch() == {"aten::exp": 2, "aten::neg": 2, "aten::sin": 2}
    assert all(name in parts._run_on_acc_1.graph.to_text() for name in ("abs", "sqrt", "tanh"))
    assert "in a block of fewer than 3 operators" in parts.support_preview()
    check(chain, torch.randn(2, 3), exclude=[aten.sin], min_block_size=2, expected=[ACC, CPU, ACC])
    check(chain, torch.randn(2, 3), min_block_size=7, expected=[CPU])


def test_a_composite_counts_as_one_operator(model):
    check(model, torch.randn(4, 10), min_block_size=4, expected=[ACC])
    check(model, torch.randn(4, 10), min_block_size=5, expected=[CPU])
    assert left_to_pytorch() == {"aten::linear": 2, "aten::relu": 4, "aten::linalg_norm": 2}


@pytest.mark.parametrize(
    ("entry", "left"),
    [
        (aten.relu, {"aten::relu": 2}),
        (aten.relu.default, {"aten::relu": 2}),
        ("aten::relu", {"aten::relu": 2}),
        (nn.ReLU, {"aten::relu": 2}),
        ("linear", {"aten::linear": 1}),
        (aten.addmm, {"aten::linear": 1}),
        (aten.linalg_norm, {"aten::linalg_norm": 1}),
        (aten.add.Scalar, {}),
        (nn.Conv2d, {}),
    ],
)
def test_each_kind_of_entry_excludes_its_calls(model, entry, left):
    check_call(cut(model, torch.randn(4, 10), exclude=[entry]), model, torch.randn(4, 10))
    assert left_to_pytorch() == left


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))
        self.attention = nn.MultiheadAttention(4, 2)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).transpose(0, 1)
        return self.attention(x, x, x)[0].tanh()


def test_a_module_goes_to_pytorch_in_one_part_with_all_that_it_holds():
    model, x = Stack().eval(), torch.randn(3, 2, 4)
    check(model, x, exclude=["layers"], expected=[CPU, ACC])
    check(model, x, exclude=[model.attention], expected=[ACC, CPU, ACC])
    check(model, x, exclude=[nn.Module], expected=[CPU])
    with pytest.warns(rushlight.Warning, match="attention.out_proj ran no operator"):
        cut(model, x, exclude=["attention.out_proj"])


@pytest.mark.parametrize(
    "entry", ["nothing", "aten::nothing", "aten::add.No", 3, nn.Tanh(), F.relu]
)
def test_an_entry_that_names_nothing_is_an_error(model, entry):
    with pytest.raises(rushlight.Error, match="exclude"):
        cut(model, torch.randn(4, 10), exclude=[entry])


def test_only_a_trace_can_be_split(model, parts):
    for other in (parts, parts._run_on_acc_0, rushlight.lower(parts._run_on_acc_0)):
        with pytest.raises(rushlight.Error, match="split the trace that it came from"):
            rushlight.split(other)
    with pytest.raises(rushlight.Error, match=r"rushlight\.trace\(model"):
        rushlight.split(model)
    with pytest.raises(rushlight.Error, match="min_block_size"):
        cut(model, torch.randn(4, 10), min_block_size=0)


def test_a_call_that_pytorch_cannot_take_over_is_an_error():
    with pytest.raises(rushlight.Error, match=r"aten::t_, in .*test_split.py.* cannot be left"):
        cut(lambda x: x.exp().t_(), torch.randn(2, 3), exclude=[aten.t_])


def test_an_operator_inside_a_fused_layer_takes_the_layer_with_it():
    layer, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), torch.randn(2, 3, 8)
    check(layer, x, exclude=[aten.sin], expected=[ACC])
    check(layer, x, exclude=[aten.layer_norm], expected=[CPU])


def test_a_count_that_a_later_call_shares_outlives_an_exclusion():
    def masked(x):
        mask = x[:, 0] > 0
        x[mask] = torch.ones(2)
        return x[mask].exp()

    with pytest.warns(rushlight.Warning, match="some of aten::index_put_.* also computed natively"):
        check(masked, torch.randn(9, 2), exclude=[aten.index_put_], expected=[ACC, CPU, ACC])


def test_hooks_on_the_trace_itself_are_warned_of(model):
    traced = rushlight.trace(model, torch.randn(4, 10))
    traced.register_forward_hook(lambda *_: None)
    with pytest.warns(rushlight.Warning, match="left out of the split"):
        rushlight.split(traced)


def test_the_function_is_not_run_again(model):
    x = torch.randn(4, 10)
    traced, expected = rushlight.trace(model, x), model(x)
    model.relu = nn.Tanh()
    assert_same(rushlight.split(traced, exclude=["relu"])(x), expected)
    assert left_to_pytorch() == {"aten::relu": 2}


def test_weights_stay_live_on_both_sides(model):
    for exclude in ([], [nn.Linear]):
        parts = cut(model, torch.randn(4, 10), exclude=exclude)
        assert set(parts.parameters()) == set(model.parameters())
        model.linear.weight.data.mul_(-2)
        check_call(parts, model, torch.randn(4, 10))


def test_hooks_on_parts_fire_in_order_and_may_change_values(model, parts):
    x, seen = torch.randn(4, 10), []
    for module in (parts, *parts.children()):
        module.register_forward_hook(lambda _, args, output: seen.append((args[0], output)))
    handle = parts._run_on_cpu_1.register_forward_pre_hook(lambda _, args: args[0] * 2)
    hidden, y = model.linear(x).relu(), model(x)
    assert_same(parts(x), 2 * y)
    assert_same(seen, [(x, hidden), (2 * hidden, 2 * y), (2 * y, 2 * y), (x, 2 * y)])
    handle.remove()
    assert_same(parts(x), y)


@pytest.mark.usefixtures("gradients_on")
def test_gradients_pass_through_every_part_and_its_backward_hooks(model):
    x, seen = torch.randn(4, 10, requires_grad=True), []
    parts = cut(model, x, exclude=[aten.linalg_vector_norm])
    for name, module in (("split", parts), *parts.named_children()):
        module.register_full_backward_hook(lambda *_, name=name: seen.append(name))
    parts._run_on_cpu_1.register_full_backward_pre_hook(lambda _, dy: (3 * dy[0],))
    wanted = [x, *model.parameters()]
    expected = torch.autograd.grad(3 * model(x).sum(), wanted)
    assert_same(torch.autograd.grad(parts(x).sum(), wanted), expected)
    assert seen == ["_run_on_acc_2", "_run_on_cpu_1", "_run_on_acc_0", "split"]
    engine = lower_with_hosts(cut(model, x, exclude=[aten.linalg_vector_norm]))
    with pytest.raises(rushlight.Error, match="aten::linalg_vector_norm, which is left to PyTorch"):
        engine(x).sum().backward()


def _frozen_scale(x):
    with torch.no_grad():
        scale = i0e(x) + x.sin()
    return x * scale


@pytest.mark.usefixtures("gradients_on")
@pytest.mark.parametrize(
    "function",
    [
        lambda x: i0e(i0e(x * 2).t()).exp(),
        lambda x: (x + 1).lgamma_().mul(x),
        lambda x: torch.fft.irfft(torch.fft.rfft(x * 2) * x[:, :3].exp()) * x,
        lambda x: torch.linalg.inv(x @ x.t() + torch.eye(3)).square(),
        lambda x: torch.sinc(x).neg(),
        _frozen_scale,
    ],
)
def test_operators_without_a_native_gradient_get_pytorchs(function):
    x = torch.rand(3, 4).add(1).requires_grad_()
    parts = cut(function, x, exclude=[aten.sinc, aten.sin, aten.lgamma_])
    ours, theirs = parts(x), function(x)
    assert_same(ours, theirs)
    assert_same(*(torch.autograd.grad(y.square().sum(), x) for y in (ours, theirs)))


@pytest.mark.usefixtures("gradients_on")
@pytest.mark.parametrize("exclude", [(), [aten.mul]])
def test_a_gradient_that_the_trace_lacks_is_an_error(exclude):
    class Reversal(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x * 1)
        backward = staticmethod(lambda _, dy: -dy)

    x = torch.randn(3, requires_grad=True)
    with pytest.raises(rushlight.Error, match="custom Function Reversal"):
        cut(lambda x: Reversal.apply(x) * x, x, exclude=exclude)(x).sum().backward()
    with pytest.raises(rushlight.Error, match="'x' needs a gradient"):
        cut(lambda x: x * x, x.detach(), exclude=exclude)(x).sum().backward()


@pytest.mark.parametrize("exclude", [(), [aten.add_], [aten.sin], [aten.batch_norm], [nn.Module]])
def test_writes_to_arguments_and_states_happen_once(exclude):
    class Writer(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(3)

        def forward(self, x):
            x[1:].add_(1)
            return self.norm(self.norm(x).sin())

    ours, theirs = Writer(), Writer()
    parts = cut(ours, torch.randn(5, 3), exclude=exclude)
    for _ in range(2):
        check_call(parts, theirs, torch.randn(5, 3))
        assert_same(ours.state_dict(), theirs.state_dict())


def test_a_failed_guard_stops_later_effects_and_all_writes(logged):
    log, seen = logged

    def guarded(x):
        x.mul_(2)
        return log(x) if x.sin().sum() > 0 else x

    for size in (1, 9):
        parts = cut(guarded, torch.ones(2), exclude=[aten.sin], min_block_size=size)
        assert (ACC in sides(parts)) == (size == 1)
        check_call(parts, guarded, torch.full((2,), 0.5))
        seen.clear()
        x = -torch.ones(2)
        with pytest.raises(rushlight.Error, match=r"guarded \(test_split.py"):
            parts(x)
        assert (seen, x.tolist()) == ([], [-1, -1])


def test_random_draws_are_the_traces_or_else_eagers():
    def noisy(x):
        return F.dropout(F.dropout(x).sin()) + torch.randn(x.shape)

    x = torch.ones(50)
    traced = rushlight.trace(noisy, x)
    for exclude, twin in (([aten.sin], traced), ([aten.dropout, aten.randn], noisy)):
        parts, results = rushlight.split(traced, exclude=exclude), []
        for function in (parts, twin):
            torch.manual_seed(1)
            results.append([function(x), function(x)])
        assert_same(*results)
        assert not torch.equal(*results[0])


@pytest.mark.parametrize("exclude", [[aten.sin], [aten.sin, aten.nonzero], [aten.arange, aten.sum]])
def test_a_part_is_given_the_sizes_that_its_tensors_do_not_show(exclude):
    def hidden(x, n):
        found = (x > 0).nonzero()
        total = (x.sum() + found.sum()).sin()
        return torch.arange(x.shape[0] + found.shape[0] + n) * total

    sizes = [{0: Dim("rows", max=8)}, Dim.DYNAMIC]
    parts = cut(hidden, torch.randn(4), 2, dynamic_shapes=sizes, exclude=exclude)
    engine = lower_with_hosts(parts)
    for x, n in ((torch.randn(8), 0), (-torch.ones(3), 5), (torch.ones(1), 1)):
        check_call(parts, hidden, x, n)
        check_call(engine, hidden, x, n)
    with pytest.raises(rushlight.Error, match=r"'x'.*range of 0 to 8"):
        parts(torch.randn(9), 1)


def test_each_part_can_be_lowered_and_put_back(model):
    sizes = [{0: Dim("batch", min=1)}]
    parts = cut(model, torch.randn(4, 10), dynamic_shapes=sizes, exclude=[aten.linalg_vector_norm])
    before = copy.deepcopy(model)
    for name, part in parts.named_children():
        engine = lower_with_hosts(part) if CPU in name else rushlight.lower(part, fullgraph=True)
        setattr(parts, name, through_torch_save(engine))
        check_call(parts, model, torch.randn(7, 10))
    model.linear.weight.zero_()
    check_call(parts, before, torch.randn(2, 10))


class Doubled(nn.Module):
    def forward(self, x):
        return 2 * torch.linalg.inv(x[:, :1, None]).flatten().reciprocal()


@pytest.mark.parametrize("rows", [None, Dim("rows", min=1, max=9), 2 * Dim("pairs", max=4)])
def test_lowering_a_split_respects_parts_that_were_replaced_or_hooked(model, rows):
    parts = cut(model, torch.randn(4, 10), dynamic_shapes=[{0: rows}], exclude=[aten.linalg_norm])
    inputs = [torch.randn(4, 10), *([torch.randn(8, 10)] if rows else [])]

    def check_lowered():
        engine = through_torch_save(lower_with_hosts(parts))
        assert engine.input_specs == parts.input_specs
        for x in inputs:
            check_call(engine, parts, x=x)
        with pytest.raises(rushlight.Error, match="'x'"):
            engine(torch.randn(10, 10))

    parts._run_on_cpu_1.register_forward_hook(lambda _, __, y: y - 1)
    check_lowered()
    parts._run_on_acc_0 = rushlight.lower(parts._run_on_acc_0)
    model.linear.weight.zero_()
    check_lowered()
    parts._run_on_cpu_1 = Doubled()
    model.linear.bias.zero_()
    parts._run_on_acc_0.register_forward_hook(lambda _, __, y: y + 1)
    check_lowered()


def test_lowering_a_hooked_split_keeps_its_guards_sizes_writes_and_draws(logged):
    log, seen = logged

    def busy(x, n):
        if x.sum() < 0:
            found = log(x[x < 0])
            return x.add_(n), found.sin()[1:].neg(), torch.rand(9) > 2, n + 1
        return None

    parts = cut(busy, -torch.ones(3), 2, dynamic_shapes=[None, Dim.DYNAMIC], exclude=[aten.sin])
    parts._run_on_acc_2.register_forward_hook(lambda *_: None)
    seen.clear()
    engine = lower_with_hosts(parts)
    assert seen == []
    for each in (
        engine,
        rushlight.trace(parts, (-torch.ones(3), 2), dynamic_shapes=[None, Dim.DYNAMIC]),
    ):
        check_call(each, busy, torch.tensor([-3.0, 1, -2]), 5)
        with pytest.raises(rushlight.Error, match="guard"):
            each(torch.ones(3), 1)


def test_a_hook_that_looks_at_values_needs_real_examples(parts):
    parts._run_on_cpu_1.register_forward_hook(lambda _, __, y: y if y.max() > 0 else -y)
    with pytest.raises(rushlight.Error, match=r"rushlight.trace\(split, example_inputs\)"):
        rushlight.lower(parts)
    check_call(
        lower_with_hosts(rushlight.trace(parts, torch.randn(4, 10))), parts, torch.randn(4, 10)
    )


def test_a_region_stays_whole_in_a_native_part():
    def branching(x):
        y = torch.cond(x.sin().sum() > 0, lambda t: i0e(-t), lambda t: t.neg(), (x.tanh(),))
        return torch.while_loop(lambda t: t.abs().sum() < 9, lambda t: (t * 2,), (y,))[0]

    parts = cut(branching, torch.ones(3), exclude=[aten.sin], min_block_size=20)
    assert sides(parts) == [CPU, ACC]
    assert "aten::special_i0e" in parts.support_preview().partition("Unsupported")[2]
    assert "aten::mul   float32      1" in parts.support_preview()
    for x in (torch.full((3,), 0.5), -torch.ones(3)):
        y = i0e(-x.tanh()) if x.sin().sum() > 0 else -x.tanh()
        while y.abs().sum() < 9:
            y = y * 2
        assert_same(parts(x), y)
    with pytest.raises(rushlight.Error, match=r"aten::neg, in .* in a branch or a loop"):
        cut(branching, torch.ones(3), exclude=[aten.neg])


def test_what_a_called_trace_hides_is_warned_of(model):
    inner = cut(model, torch.randn(4, 10), exclude=[aten.relu])
    with pytest.warns(
        rushlight.Warning, match="no operator can be excluded inside a traced module"
    ):
        parts = cut(lambda x: inner(x).sin(), torch.randn(4, 10), exclude=[aten.sin])
    check_call(parts, lambda x: model(x).sin(), torch.randn(4, 10))
    assert "aten::relu  float32      2" in parts.support_preview()


@pytest.mark.usefixtures("gradients_on")
def test_a_gradient_inside_the_function_stays_native_and_right():
    weight = torch.randn(3, requires_grad=True)

    def forces(x, step=F.silu):
        energy = step(x * weight).logsumexp(0)
        return torch.autograd.grad(energy, x, create_graph=True)[0]

    x = torch.randn(3, requires_grad=True)
    assert sides(cut(forces, x, min_block_size=9)) == [ACC]
    with pytest.warns(rushlight.Warning, match=r"a gradient, in forces .* stays native"):
        parts = cut(forces, x, exclude=[aten.silu, aten.logsumexp])
    ours, theirs = parts(x), forces(x)
    assert_same(ours, theirs)
    assert_same(*(torch.autograd.grad(y.square().sum(), weight) for y in (ours, theirs)))
    with pytest.raises(rushlight.Error, match="a gradient reads its random draws"):
        cut(lambda x: forces(x, F.dropout), x, exclude=[aten.dropout])


def test_a_split_runs_under_compile_autocast_and_on_arrays(model, parts):
    x = torch.randn(4, 10)
    assert_same(rushlight.compile(lambda x: parts(x * 2) + 1)(x), model(x * 2) + 1)
    assert_same(torch.from_numpy(parts(x.numpy())), model(x))
    with torch.inference_mode():
        check_call(cut(model, x, exclude=[nn.Linear]), model, x)
    with torch.autocast("cpu"):
        check_call(cut(model, x, exclude=[nn.Linear]), model, x)


def test_a_replacement_that_gives_the_wrong_things_is_named(parts):
    parts._run_on_cpu_1 = nn.LSTMCell(10, 1)
    with pytest.raises(rushlight.Error, match="_run_on_cpu_1 must give a tensor"):
        parts(torch.randn(4, 10))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_split_or_of_its_trace_stands_alone(model, parts, duplicate):
    before, x = copy.deepcopy(model), torch.randn(4, 10)
    twin = duplicate(parts)
    again = rushlight.split(duplicate(rushlight.trace(model, x)), exclude=["linear", nn.ReLU])
    model.linear.weight.zero_()
    parts._run_on_cpu_1 = nn.Identity()
    for each in (twin, again, lower_with_hosts(twin)):
        check_call(each, before, x)
    assert sides(again) == [CPU, ACC, CPU]
    assert "excluded" in twin.support_preview()._repr_html_()


def test_the_preview_counts_operators_by_dtype_and_reason():
    def mixed(x):
        return i0e(x.exp().exp().double().exp()).sin()

    preview = cut(mixed, torch.randn(3), exclude=[aten.sin]).support_preview()
    assert preview.splitlines() == [
        "Supported: 4 calls, run natively",
        "  operator   dtypes   calls",
        "  aten::exp  float32      2",
        "  aten::exp  float64      1",
        "  aten::to   float32      1",
        "",
        "Unsupported: 2 calls, left to PyTorch",
        "  operator           dtypes   calls  reason",
        "  aten::sin          float64      1  excluded",
        "  aten::special_i0e  float64      1  no native form",
    ]
    assert len(ET.fromstring(f"<p>{preview._repr_html_()}</p>").findall(".//tr")) == 7


@pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
def test_graphviz_draws_the_parts_and_shows_names_as_text():
    name = '<b>"&amp;\\N'
    parts = cut(
        lambda batch: batch[name].exp().sin().neg(), {name: torch.ones(2)}, exclude=[aten.sin]
    )
    for picture, clusters in ((parts.to_dot(), 3), (parts.graph.to_dot(), 0)):
        svg = ET.fromstring(picture._repr_mimebundle_()["image/svg+xml"])
        assert {f"batch.{name}", "aten::sin", "output"} <= set(svg.itertext())
        assert len(svg.findall(".//*[@class='cluster']")) == clusters
    command = ["dot", "-Tplain"]
    plain = subprocess.run(
        command, input=parts.to_dot(), capture_output=True, text=True, check=True
    )
    nodes = [line for line in plain.stdout.splitlines() if line.startswith("node")]
    assert len({line.split()[-1] for line in nodes}) == 4  # the parts' colours, and white


def test_without_graphviz_a_notebook_gets_advice_and_the_source(parts, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    picture = parts.to_dot()
    shown = picture._repr_mimebundle_()
    assert isinstance(picture, str)
    assert picture.startswith("digraph")
    assert "Install Graphviz" in shown["text/html"]
    assert "_run_on_cpu_1" in shown["text/html"]

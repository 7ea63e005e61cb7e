"""What `compile` takes and gives: modules, methods, decorators, its options, and `explain`."""

import copy
import gc
import inspect
import io
import pickle
import sys
import threading
import weakref

import pytest
import torch
from torch import nn

import rushlight
from checks import assert_same, check_call, check_native, count, falls_back, left_to_pytorch
from rushlight import _native

X = torch.linspace(-1, 1, 8).view(2, 4)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8), nn.GELU())
        self.head = nn.Linear(8, 3)
        self.label = "net"

    def forward(self, x, *, scale=1.0):
        """Score the rows."""
        return self.head(self.body(x)).sin() * scale

    def predict(self, x):
        return self(x).argmax(1)


@rushlight.compile
def decorated(x):
    """Add one."""
    return x + 1


def test_a_compiled_module_looks_like_the_original():
    model = Net()
    fast = rushlight.compile(model)
    assert isinstance(fast, Net)
    assert repr(fast) == repr(model)
    assert list(fast.state_dict()) == list(model.state_dict())
    assert all(a is b for a, b in zip(fast.parameters(), model.parameters(), strict=True))
    assert inspect.signature(fast.forward) == inspect.signature(model.forward)
    assert fast.forward.__doc__ == "Score the rows."
    fast.eval().label = "changed"
    assert (model.training, model.label) == (False, "changed")


def test_other_methods_use_the_compiled_forward_and_the_original_stays_eager():
    model = Net()
    fast = rushlight.compile(model, fullgraph=True)
    expected = model.predict(X)
    assert rushlight.counters() == {}
    assert_same([fast.predict(X), fast.predict(X)], [expected] * 2)
    assert rushlight.counters() == {"compiles": 1, "runs": 2}


def test_a_forward_may_be_replaced_by_its_compiled_self():
    model = Net()
    expected = model(X, scale=2.0)
    model.forward = rushlight.compile(model.forward, fullgraph=True)
    assert_same([model(X, scale=2.0), model(X, scale=2.0)], [expected] * 2)
    assert "all native, 2 runs" in rushlight.explain(model)


def test_a_decorated_method_serves_every_instance_with_one_graph():
    class Decorated(Net):
        @rushlight.compile(fullgraph=True)
        def forward(self, x):
            return super().forward(x)

    for model in (Decorated(), Decorated()):
        assert_same(model(X), Net.forward(model, X))
    assert rushlight.counters() == {"compiles": 1, "runs": 2}


def test_a_decorated_function_keeps_its_name_and_pickles_by_it():
    assert (decorated.__name__, decorated.__doc__) == ("decorated", "Add one.")
    assert pickle.loads(pickle.dumps(decorated)) is decorated


def test_a_compiled_module_inside_another_joins_its_graph():
    inner = Net()
    outer = nn.Sequential(rushlight.compile(inner), nn.ReLU())
    fast = rushlight.compile(outer, fullgraph=True)
    for _ in range(2):
        inner.head.weight.mul_(2)
        assert_same(fast(X), inner(X).relu())
    assert rushlight.counters() == {"compiles": 1, "runs": 2}


def test_a_slice_of_a_compiled_sequential_runs():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2))
    assert_same(rushlight.compile(model)[:2](X), model[:2](X))


def _saved_and_loaded(module):
    file = io.BytesIO()
    torch.save(module, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, _saved_and_loaded])
def test_a_duplicate_is_compiled_and_has_its_own_weights(duplicate):
    fast = rushlight.compile(Net(), fullgraph=True)
    expected = fast(X)
    twin = duplicate(fast)
    fast.head.weight.zero_()
    assert_same(twin(X), expected)
    assert count("runs") == 2


def test_threads_share_one_compiled_module():
    model = Net()
    fast = rushlight.compile(model, fullgraph=True)
    errors = []

    @torch.no_grad()
    def work(start):
        for rows in range(start, start + 40):
            x = torch.randn(rows % 7 + 1, 4)
            errors.append((fast(x) - model(x)).abs().max().item())

    threads = [threading.Thread(target=work, args=(start,)) for start in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(errors) == count("runs") == 160
    assert max(errors) < 1e-5


def test_a_call_keeps_neither_its_arguments_nor_its_results():
    fast = rushlight.compile(Net(), fullgraph=True)
    for _ in range(2):
        x = X + 1
        references = weakref.ref(x), weakref.ref(fast(x))
        del x
        assert [reference() for reference in references] == [None, None]


def test_deleting_a_compiled_module_frees_it():
    gc.collect()
    before = _native.bytes_in_use()
    model = nn.Linear(512, 512)
    fast = rushlight.compile(model, freeze=True)
    fast(torch.randn(2, 512))
    reference = weakref.ref(model.weight)
    del model, fast
    gc.collect()
    assert reference() is None
    assert _native.bytes_in_use() - before < 512 * 512


def test_recording_leaves_pytorch_and_python_as_they_were():
    before = dict(vars(torch.Tensor)), dict(vars(torch.SymInt)), getattr, gc.isenabled()
    with pytest.raises(KeyError):
        rushlight.compile(lambda x: {}[x.sum().item()])(X)
    assert (dict(vars(torch.Tensor)), dict(vars(torch.SymInt)), getattr, gc.isenabled()) == before


def test_a_module_that_is_first_imported_during_a_recording_is_not_recorded(tmp_path, monkeypatch):
    source = "import torch\nkept = getattr, torch.Tensor.tolist\ntable = torch.ones(4)\n"
    (tmp_path / "imported_late.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)

    def function(x):
        import imported_late

        return x + imported_late.table

    check_native(function, X, X + 1)
    late = sys.modules.pop("imported_late")
    assert late.kept == (getattr, torch.Tensor.tolist)
    assert type(late.table) is torch.Tensor


def test_frozen_weights_are_those_of_the_first_call_for_every_later_graph():
    model = Net()
    original = copy.deepcopy(model)
    fast = rushlight.compile(model, freeze=True, fullgraph=True)
    fast(X)
    for weight in model.parameters():
        weight.add_(1)
    for x in (X, X[:1], X[None], X[0]):
        assert_same(fast(x), original(x))
    assert count("compiles") == 4


def test_frozen_weights_are_held_once_by_all_graphs():
    model = nn.Sequential(nn.Linear(1024, 1024), nn.Linear(1024, 1024))
    gc.collect()
    before = _native.bytes_in_use()
    fast = check_native(
        model, *(torch.randn(r, 1024) for r in range(1, 9)), freeze=True, dynamic=False
    )
    gc.collect()
    assert _native.bytes_in_use() - before < 1.5 * sum(p.nbytes for p in fast.parameters())


def test_a_buffer_that_a_later_call_writes_is_live_in_earlier_graphs_too():
    ours, theirs = nn.BatchNorm1d(4), nn.BatchNorm1d(4)
    fast = rushlight.compile(ours, freeze=True, fullgraph=True)
    for training in (False, True, False, True, False):
        assert_same(fast.train(training)(X), theirs.train(training)(X))


def test_a_compiled_module_follows_a_change_of_class():
    lazy = nn.LazyLinear(3)
    fast = rushlight.compile(lazy, fullgraph=True)
    assert_same(fast(X), lazy(X))
    nn.utils.parametrize.register_parametrization(fast, "weight", nn.Tanh())
    assert_same(fast(X), lazy(X))
    assert (fast.__class__.__name__, count("runs")) == ("ParametrizedLinear", 2)


def test_frozen_weights_need_no_gradient():
    fast = rushlight.compile(Net(), freeze=True, fullgraph=True)
    with torch.enable_grad():
        assert not fast(X).requires_grad


@pytest.mark.parametrize("freeze", [False, True])
def test_a_call_that_needs_gradients_gets_them(freeze):
    model = Net()
    fast = rushlight.compile(model, freeze=freeze, fullgraph=True)
    fast(X)
    x = X.clone().requires_grad_()
    with torch.enable_grad():
        for _ in range(2):
            assert_same(
                torch.autograd.grad(fast(x).sum(), x), torch.autograd.grad(model(x).sum(), x)
            )
    fast(X)
    assert (count("compiles"), count("runs")) == (2, 6)


def test_a_weight_that_comes_to_need_a_gradient_is_noticed():
    model = Net().requires_grad_(False)
    fast = rushlight.compile(model)
    with torch.enable_grad():
        assert not fast(X).requires_grad
        model.head.requires_grad_(True)
        assert fast(X).requires_grad


def test_no_grad_inside_the_function_runs_natively():
    model = Net()
    with torch.enable_grad():
        check_native(torch.no_grad()(model.forward), X, X + 1)


HOOKS = {
    "forward": lambda m: m.head.register_forward_hook(lambda _, __, y: y * 2),
    "pre": lambda m: m.body[1].register_forward_pre_hook(lambda _, args: args[0] + 1),
    "global": lambda _: nn.modules.module.register_module_forward_hook(lambda _, __, y: y * 2),
}


@pytest.mark.parametrize("hook", HOOKS)
def test_a_hook_runs_until_it_is_removed(hook):
    model = Net()
    fast = rushlight.compile(model, fullgraph=True)
    plain = fast(X)
    with HOOKS[hook](model):
        assert not torch.allclose(check_call(fast, model, X), plain)
        check_call(fast, model, X)
    assert_same(fast(X), plain)
    assert (count("compiles"), count("runs")) == (2, 4)


def test_steady_calls_still_notice_hooks_weights_errors_and_a_new_forward():
    model = nn.Embedding(3, 2)
    fast = rushlight.compile(model, fullgraph=True)
    index = torch.tensor([2])
    for _ in range(40):
        model.weight.add_(1)
        check_call(fast, model, index)
    with fast.register_forward_hook(lambda _, __, y: -y):
        assert_same(fast(index), -model.weight[2:])
    assert count("runs") == 41
    with pytest.raises(IndexError):
        fast(index + 1)
    fast.forward = torch.neg
    assert fast(index).tolist() == [-2]


def test_an_observer_of_operators_sees_them():
    from torch.utils.flop_counter import FlopCounterMode

    fast = rushlight.compile(Net())
    fast(X)
    with falls_back("TorchDispatchMode"), FlopCounterMode(display=False) as counter:
        fast(X)
    assert counter.get_total_flops() == 2 * 2 * (4 * 8 + 8 * 3)


def test_a_transform_over_a_compiled_function_is_right():
    fast = rushlight.compile(lambda x: x.sin().sum())
    fast(X[0])
    with falls_back("torch.func"):
        assert_same(torch.vmap(torch.func.grad(fast))(X), X.cos())


@pytest.mark.parametrize(
    ("exclude", "left"),
    [
        ([torch.ops.aten.sin], {"aten::sin": 2}),
        ([torch.ops.aten.gelu.default, "aten::sin"], {"aten::gelu": 2, "aten::sin": 2}),
        ([torch.ops.aten.addmm], {"aten::addmm": 4}),
        ([torch.ops.aten.linear], {"aten::linear": 4}),
        ([nn.GELU], {"aten::gelu": 2}),
        (["body"], {"aten::linear": 2, "aten::gelu": 2}),
        ("head", {"aten::linear": 2}),
    ],
)
def test_what_is_excluded_runs_in_pytorch(exclude, left):
    model = Net()
    fast = rushlight.compile(model, exclude=exclude)
    with pytest.warns(rushlight.Warning, match="excluded"):
        check_call(fast, model, X)
    check_call(fast, model, X + 1)
    assert left_to_pytorch() == left
    assert count("runs") == 2


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (3, {}, "a module, a method or a function"),
        (Net, {}, "a module, a method or a function"),
        (Net(), {"exclude": ["tail"]}, "no operator or submodule 'tail'"),
        (Net(), {"exclude": ["aten::nothing"]}, "no operator or submodule"),
        (Net(), {"exclude": [torch.sin]}, "torch.ops.aten.sin"),
        (Net(), {"dynamic": "yes"}, "dynamic must be"),
        (Net(), {"precision": "int3"}, "precision='int3'"),
    ],
)
def test_a_wrong_option_is_named(model, options, message):
    with pytest.raises(rushlight.Error, match=message):
        rushlight.compile(model, **options)


def test_explain_names_fallbacks_recompiles_and_source_lines():
    def function(x, scale):
        return torch.special.i0e(x * scale)

    fast = rushlight.compile(function)
    assert "before the first call" in rushlight.explain(fast)
    with falls_back("aten::special_i0e"):
        fast(X, 1), fast(X, 2), fast(X[:1], 2)
    text = rushlight.explain(fast)
    line = function.__code__.co_firstlineno + 1
    assert (
        f"aten::special_i0e runs in PyTorch: no native form, in function (test_interface.py:{line})"
        in text
    )
    assert "recompiled because args[1] has changed" in text
    assert "recompiled because args[0] has another shape" in text
    assert count("guard_misses") == 2


def test_the_profile_lists_kernels_and_runs_nothing():
    fast = rushlight.compile(Net())
    fast(X), fast(X)
    table = rushlight.explain(fast, profile=True).partition("Kernels of graph 1")[2]
    assert table.count("matmul") == 2
    assert count("runs") == 2

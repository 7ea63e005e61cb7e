"""Calling traced modules and engines: arguments, effects, errors, gradients and surroundings."""

import copy
import inspect
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import rushlight
from checks import assert_same, count, gradients, left_to_pytorch
from engines import BATCH, FORMS, Tally, check_one_run, mlp, quietly

pytestmark = pytest.mark.filterwarnings("error::rushlight.Warning")


@pytest.fixture(params=FORMS)
def make(request):
    return lambda *args, **kwargs: FORMS[request.param](rushlight.trace(*args, **kwargs))


def python_frames(call):
    """The names of the functions that start during a call."""
    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    try:
        call()
    finally:
        sys.setprofile(None)
    return names[1:]


def test_a_range_of_batches_is_one_graph_and_beyond_it_an_error(make):
    model = mlp()
    fast = make(model, torch.randn(2, 4), dynamic_shapes={"input": {0: BATCH}})
    fast(torch.randn(2, 4))
    compiles = count("compiles")
    for rows in (1, 4, 8):
        check_one_run(fast, model, torch.randn(rows, 4))
    with pytest.raises(rushlight.Error, match=r"'input'.* 9.* 1 to 8"):
        fast(torch.randn(9, 4))
    check_one_run(fast, model, torch.randn(4, 3).t())
    assert count("compiles") == compiles


def test_each_mix_of_positions_and_keywords_reaches_the_right_inputs(make):
    def function(key2, key3=None, key4=None, key1=None, *, scale=2.0):
        return {"sum": key1 - key2 * scale, "rest": (key3["a"] / key3["b"][0], key2)}

    def values():
        return torch.randn(3), torch.randn(3), {"a": torch.randn(3), "b": [torch.randn(3)]}

    v1, v2, v3 = values()
    fast = make(function, {"key1": v1, "key2": v2, "key3": v3})
    assert inspect.signature(fast.forward) == inspect.signature(function)
    for _ in range(3):
        v1, v2, v3 = values()
        check_one_run(fast, function, v2, key1=v1, key3=v3)
        check_one_run(fast, function, v2, key3=dict(reversed(v3.items())), key1=v1)
        for _ in range(2):
            check_one_run(fast, function, v2, v3, None, v1, scale=2.0)
        assert fast(v2, v3, None, v1, scale=2.0)["rest"][1] is v2
        with pytest.raises(rushlight.Error, match="'scale'"):
            fast(v2, v3, None, v1, scale=3.0)
        with pytest.raises(rushlight.Error, match="'key4'"):
            fast(v2, v3, v1, v1, scale=2.0)
        with pytest.raises(rushlight.Error, match="'key3'"):
            fast(v2, v3 | {"c": v1}, None, v1, scale=2.0)


def test_one_tensor_given_twice_teaches_nothing_about_later_calls(make):
    x = torch.ones(2)
    fast = make(lambda a, b: a - b, (x, x))
    assert_same(fast(x, x), torch.zeros(2))
    for _ in range(2):
        assert_same(fast(x, torch.zeros(2)), x)
    assert_same(fast(x, x), torch.zeros(2))


def test_steady_calls_run_no_python(make):
    fast, x = make(mlp(), torch.randn(1, 4)), torch.randn(1, 4)
    for call in (lambda: fast(x), lambda: fast(input=x), lambda: fast.forward(x)):
        call()
        runs = count("runs")
        assert python_frames(call) == []
        assert count("runs") == runs + 1


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (torch.zeros(2, 5), r"'x' should be f32\[2, 4\]"),
        (torch.zeros(2, 4, dtype=torch.float64), r"'x' should be f32"),
        (torch.zeros(2, 4, dtype=torch.complex64), r"'x' is a tensor of the dtype"),
        (torch.zeros(2, 4, device="meta"), r"'x' is a tensor on the device meta"),
        (torch.zeros(2, 4).to_sparse(), r"'x' is a sparse"),
        (None, r"'x' is None"),
    ],
)
def test_an_unfit_argument_is_named(wrong, message):
    traced = rushlight.trace(lambda x: x.sin(), torch.randn(2, 4))
    traced(torch.randn(2, 4))
    with pytest.raises(rushlight.Error, match=message):
        traced(wrong)


def test_a_negated_view_and_a_subclass_are_read_for_their_values():
    class Tagged(torch.Tensor):
        pass

    traced, x = rushlight.trace(lambda x: x + 1, torch.randn(3)), torch.randn(3)
    for _ in range(2):
        assert_same(traced(x), x + 1)
        assert_same(traced(torch._neg_view(x)), 1 - x)
        assert_same(traced(x.as_subclass(Tagged)), x + 1)


def test_a_failed_guard_names_its_line_and_makes_no_write(make):
    def function(x, log):
        log += 1
        return x * 2 if x.sum() > 0 else x

    fast, log = make(function, (torch.ones(2), torch.zeros(1))), torch.zeros(1)
    line = inspect.getsourcelines(function)[1] + 2
    assert_same(fast(torch.ones(2), log), torch.full((2,), 2.0))
    with pytest.raises(rushlight.Error, match=rf"test_engine_calls.py:{line}\)"):
        fast(-torch.ones(2), log)
    assert log.item() == 1


def test_an_index_past_the_table_raises_and_the_next_call_works(make):
    table = nn.Embedding(5, 3)
    fast = make(table, torch.tensor([1]))
    check_one_run(fast, table, torch.tensor([4]))
    with pytest.raises(IndexError):
        fast(torch.tensor([5]))
    check_one_run(fast, table, torch.tensor([0]))


def test_each_call_writes_to_its_argument_once(make):
    example = torch.zeros(2, 2)
    fast, x = make(lambda x: x.add_(1), example), torch.zeros(2, 4)
    for calls in (1, 2, 3):
        part = x[:, ::2]
        assert fast(part) is part
        assert x.tolist() == [[calls, 0, calls, 0]] * 2
    assert not example.any()


def test_a_write_that_cannot_be_made_leaves_every_argument_alone():
    def function(a, b):
        a += 1
        b += a

    traced, x = rushlight.trace(function, (torch.zeros(2), torch.zeros(2))), torch.zeros(3)
    with torch.inference_mode():
        inferred = torch.zeros(2)
    for other, message in [
        (x[1:], r"writes to 'a', whose memory overlaps that of 'b'"),
        (torch.zeros(1).expand(2), r"'b', which is expanded"),
        (inferred, r"'b', which was made in inference mode"),
    ]:
        with pytest.raises(rushlight.Error, match=message):
            traced(x[:2], other)
    assert not x.any()


def test_running_statistics_follow_eager(make):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    eager = copy.deepcopy(model)
    fast = make(model, torch.randn(6, 4))
    for _ in range(3):
        check_one_run(fast, eager, torch.randn(6, 4))
    assert_same(dict(fast.named_buffers()), dict(eager.named_buffers()))


def test_draws_differ_between_calls_and_repeat_under_a_seed(make):
    fast = make(lambda x: x + torch.rand(1000), torch.zeros(1))

    def draws():
        torch.manual_seed(3)
        return fast(torch.zeros(1)), fast(torch.zeros(1))

    first, second = draws()
    assert not torch.equal(first, second)
    assert abs(first.mean() - 0.5) < 0.05
    assert_same(draws(), (first, second), rtol=0, atol=0)


def test_threads_share_one_module_and_no_write_is_lost(make):
    model = mlp()
    fast = make(model, torch.randn(2, 4), dynamic_shapes=({0: BATCH},))
    tally = make(Tally(), torch.ones(3))

    def work(number):
        x = torch.full((number % 8 + 1, 4), number / 50)
        with torch.no_grad():
            assert_same(fast(x) if number % 3 else fast(input=x), model(x))
            tally(torch.ones(3))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(200)))
    assert tally.total.tolist() == [200] * 3


def test_inference_mode_may_begin_and_end_between_making_and_calling(make):
    model, x = Tally(), torch.ones(3)
    with torch.inference_mode():
        fast = make(model, x)
        assert_same(fast(x), model.scale * 1)
    assert_same(fast(x), model.scale * 2)


def test_module_hooks_fire_from_the_next_call_and_then_stop(make):
    fast, x = make(lambda x: x + 2, torch.zeros(1)), torch.zeros(1)
    everywhere = nn.modules.module.register_module_forward_hook
    for register, hook, expected in [
        (fast.register_forward_pre_hook, lambda _, args: args[0] + 10, 12),
        (fast.register_forward_hook, lambda _, args, output: output + 30, 32),
        (everywhere, lambda _, args, output: output * 5, 10),
    ]:
        assert [fast(x).item(), fast(x).item()] == [2, 2]
        call = fast.__call__
        with register(hook):
            assert [fast(x).item(), call(x).item()] == [expected] * 2
    inner = fast.forward
    fast.forward = lambda x: -inner(x)
    assert fast(x).item() == -2


def test_compiled_code_calls_it_natively_and_once(make):
    model, eager = Tally(), Tally()
    eager.load_state_dict(model.state_dict())
    inner = make(model, torch.ones(3))
    outer = rushlight.compile(lambda x: inner(x.sin()).cos(), fullgraph=True)
    for _ in range(3):
        x = torch.randn(3)
        assert_same(outer(x), eager(x.sin()).cos())
    assert_same(rushlight.compile(inner)(x), eager(x))
    assert left_to_pytorch() == {}
    assert count("guard_misses") == 0


@pytest.mark.usefixtures("_fresh_dynamo")
def test_dynamo_steps_around_it():
    model = mlp()
    engine = rushlight.lower(rushlight.trace(model, torch.randn(2, 4)))
    graphs = []

    def backend(module, _examples):
        graphs.append([node.target for node in module.graph.nodes if node.op.startswith("call")])
        return module

    outer = torch.compile(lambda x: engine(x.sin()).cos(), backend=backend)
    for _ in range(2):
        check_one_run(outer, lambda x: model(x.sin()).cos(), torch.randn(2, 4))
    assert graphs == [["sin"], ["cos"]]


def test_modes_do_not_disturb_a_run():
    model, x = mlp(), torch.randn(2, 4)
    traced, expected = rushlight.trace(model, x), model(x)
    traced(x)
    for mode in (torch.device("meta"), FlopCounterMode(display=False)):
        with mode:
            found = traced(x)
        assert_same(found, expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_transforms_that_would_miss_the_run_are_refused():
    x = torch.randn(3)
    traced = rushlight.trace(lambda x: x.sin(), x)
    traced(x)
    with pytest.raises(rushlight.Error, match=r"torch\.func"):
        torch.vmap(traced)(x[None])
    with pytest.raises(rushlight.Error, match=r"jit\.trace"):
        torch.jit.trace(lambda x: traced(x) + 1, x)
    with forward_ad.dual_level(), pytest.raises(rushlight.Error, match="forward-mode"):
        traced(forward_ad.make_dual(x, x))


def test_an_operator_left_to_pytorch_is_counted_once_a_call(make):
    def function(x):
        return torch.linalg.det(x.sin()) + 1

    fast = quietly(make, function, torch.randn(3, 3))
    for _ in range(2):
        x = torch.randn(3, 3)
        rushlight.reset_counters()
        assert_same(fast(x), function(x))
        assert list(left_to_pytorch().values()) == [1]
        assert count("runs") == 1


@pytest.mark.usefixtures("gradients_on")
def test_a_graph_that_cannot_be_differentiated_still_runs():
    def function(x, m):
        return torch.cond(m.sum() > 0, lambda x, m: x * m.det(), lambda x, m: x * 2, (x, m))

    x = torch.ones(2, requires_grad=True)
    traced = quietly(rushlight.trace, function, (x, torch.eye(2)))
    for scale in (2, 3):
        y = traced(x, torch.eye(2) * scale)
        assert y.tolist() == [scale**2] * 2
        with pytest.raises(rushlight.Error, match=r"no gradient.*inside an if"):
            y.sum().backward()


@pytest.mark.usefixtures("native_training")
class TestGradients:
    def test_an_optimiser_trains_a_trace_as_it_does_the_model(self):
        model = nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Linear(8, 1))
        eager = copy.deepcopy(model)
        traced = rushlight.trace(model, torch.randn(6, 4))
        optimisers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (traced, eager)]
        for _ in range(3):
            x = torch.randn(6, 4)
            for each, optimiser in zip((traced, eager), optimisers, strict=True):
                optimiser.zero_grad()
                each(x).square().mean().backward()
                optimiser.step()
            assert_same(gradients(traced), gradients(eager))
        assert_same(dict(model.state_dict()), dict(eager.state_dict()))

    def test_an_argument_gets_gradients_of_two_orders(self, make):
        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        fast = make(model, torch.randn(2, 4, requires_grad=True))
        for _ in range(2):
            x = torch.randn(2, 4)
            fast(x)  # whose shortcut must not serve the next call
            x.requires_grad_()

            def derivatives(module, x=x):
                (first,) = torch.autograd.grad(module(x).sum(), x, create_graph=True)
                return first, torch.autograd.grad(first.square().sum(), x)

            assert_same(derivatives(fast), derivatives(model))

    def test_only_results_that_follow_from_such_an_input_require_grad(self, make):
        a, b = (torch.randn(2, requires_grad=True) for _ in range(2))
        fast = make(lambda a, b: (a * 2, b * 2, a.detach() * 2, a.argmax()), (a, b))
        assert [t.requires_grad for t in fast(a, b.detach())] == [True, False, False, False]
        assert [t.requires_grad for t in fast(a.detach(), b)] == [False, True, False, False]

    def test_gradients_pass_through_a_write_but_not_to_a_leaf(self, make):
        x = torch.tensor([3.0], requires_grad=True)
        fast = make(lambda x: x.mul_(x.sin()) + 1, x * 1)
        written = x * 1
        fast(written)
        written.backward()
        assert_same(x.grad, (x.sin() + x * x.cos()).detach())
        with pytest.raises(rushlight.Error, match="'x', which is a leaf"):
            fast(x)

    def test_what_is_overwritten_gets_no_gradient(self, make):
        x = torch.ones(2, requires_grad=True)
        fast, written = make(lambda a, b: a.copy_(b), (x * 1, x * 2)), x * 1
        fast(written, torch.zeros(2)).sum().backward()
        assert x.grad.tolist() == [0, 0]

    def test_a_gradient_that_was_not_traced_is_an_error_of_backward(self, make):
        fast = make(lambda x, y: (x * y, y.add_(x)), (torch.ones(2), torch.ones(2)))
        x, y = torch.full((2,), 3.0, requires_grad=True), torch.ones(2)
        product, _ = fast(x, y)
        assert (product.tolist(), y.tolist()) == ([3, 3], [4, 4])
        for result in (product, y):
            with pytest.raises(rushlight.Error, match="'x' needs a gradient, but did not"):
                result.sum().backward()

    def test_gradients_pass_through_it_inside_compiled_code(self, make):
        model, x = mlp(), torch.randn(2, 4, requires_grad=True)
        inner = make(model, x)
        outer = rushlight.compile(lambda x: inner(x.sin()).cos().sum(), fullgraph=True)
        for _ in range(2):
            expected = torch.autograd.grad(model(x.sin()).cos().sum(), x)
            assert_same(torch.autograd.grad(outer(x), x), expected)

    def test_the_snapshot_of_an_engine_gets_no_gradient(self):
        x = torch.randn(2, 4)
        assert not rushlight.lower(rushlight.trace(mlp(), x))(x).requires_grad

    def test_a_backward_hook_sees_eagers_gradients(self, make):
        x, seen = torch.ones(1, requires_grad=True), []
        fast = make(lambda x: 4 * x, x)
        fast.register_full_backward_hook(lambda _, *both: seen.extend(g[0].item() for g in both))
        (2 * fast(x)).backward()
        assert seen == [8, 2]

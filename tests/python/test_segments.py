"""Segments join autograd as eager's operators do. Each function here runs on values and tensors."""

import gc
import random
import weakref
from itertools import accumulate

import pytest
import torch
from torch.autograd import grad, gradcheck, gradgradcheck
from torch.autograd.functional import hessian, jacobian
from torch.utils.checkpoint import checkpoint

import rushlight
from checks import count
from rushlight._autograd import Operand, Result, Segment
from rushlight._ir.values import Graph, Value

MODIFIED = "modified by an inplace operation"


pytestmark = pytest.mark.usefixtures("gradients_on")


def apply(name, x):
    return x.map(name) if isinstance(x, Value) else getattr(torch, name)(x)


def tanh(x):
    return apply("tanh", x)


def sin(x):
    return apply("sin", x)


def relu(x):
    return x.map("max", 0) if isinstance(x, Value) else x.relu()


def total(x, axis):
    return x.reduce("sum", [axis]) if isinstance(x, Value) else x.sum(axis, keepdim=True)


def leaf(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


class Compiled:
    """A function of values as a segment, for tensors like the examples."""

    def __init__(self, function, *examples, orders=None, overwritten=(), batched=(), flags=None):
        graph = Graph()
        batch = graph.symbol(examples[batched[0]].shape[0], 1) if batched else None
        values = [
            graph.input(x.dtype, (batch, *x.shape[1:]) if place in batched else x.shape)
            for place, x in enumerate(examples)
        ]
        operands = [
            Operand(value, x.requires_grad, place in overwritten)
            for place, (value, x) in enumerate(zip(values, examples, strict=True))
        ]
        outputs = function(*values)
        flags = flags or [y.requires_grad for y in function(*examples)]
        orders = orders or [tuple(range(y.rank)) for y in outputs]
        self.segment = Segment(graph, operands, list(map(Result, outputs, orders, flags)))

    def __call__(self, *tensors):
        symbols = bytearray()
        outputs = self.segment.program.run(list(tensors), symbols, 2, None, None)
        return tuple(self.segment.attach(tensors, outputs, symbols))

    def kernels(self):
        return [row[0] for row in self.segment.backward_profile()]


def saved_by(function, *tensors):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        function(*tensors)
    return saved


def assert_same_gradients(ours, theirs):
    assert [g is None for g in ours] == [g is None for g in theirs]
    for a, b in zip(ours, theirs, strict=True):
        if a is not None:
            torch.testing.assert_close(a, b)


def layers(x, w, b):
    hidden = tanh(x * w + b)
    return (total(sin(hidden * hidden) * w, 1),)


def test_gradients_of_the_first_three_orders_match_finite_differences():
    tensors = leaf(3, 4), leaf(4), leaf(4)
    fast = Compiled(layers, *tensors)
    assert gradcheck(fast, tensors)
    assert gradgradcheck(fast, tensors)
    assert gradgradcheck(lambda *x: grad(fast(*x)[0].sum(), x, create_graph=True), tensors)


def test_a_backward_pass_is_one_run_and_no_compile():
    tensors = leaf(3, 4), leaf(4), leaf(4)
    fast = Compiled(layers, *tensors)
    for _ in range(2):
        fast(*tensors)[0].sum().backward()
    assert (count("runs"), count("compiles")) == (2, 0)


def test_a_result_that_another_reads_is_an_edge():
    def function(x):
        hidden = tanh(x)
        return hidden, sin(hidden) * hidden + x

    x = leaf(5)
    seen = []
    for run in Compiled(function, x), function:
        hidden, y = run(x)
        hidden.retain_grad()
        hidden.register_hook(lambda g: g * 3)
        through = grad(y.sum(), hidden, retain_graph=True)
        seen.append([*through, *grad(y.sum() + hidden.sum(), x), hidden.grad])
    assert_same_gradients(*seen)


def test_independent_results_each_have_their_own_backward():
    def function(x):
        shared = (x + 1).transpose(0, 1)
        return sin(shared), tanh(shared), tanh(x * x)

    x = leaf(2, 3)
    seen = []
    for run in Compiled(function, x), function:
        x.grad = None
        for y in run(x):
            y.sum().backward()
        seen.append([x.grad])
    assert_same_gradients(*seen)


def test_a_second_backward_raises_unless_the_graph_is_retained():
    x = leaf(3)
    (y,) = Compiled(lambda x: (sin(tanh(x)),), x)(x)
    y.sum().backward(retain_graph=True)
    y.sum().backward()
    with pytest.raises(RuntimeError, match="a second time"):
        y.sum().backward()


def test_an_operand_that_no_seeded_result_needs_gets_none_and_no_hook_call():
    def function(x, a, b, unused):
        trunk = tanh(x)
        return trunk * a, trunk * b

    tensors = leaf(3), leaf(3), leaf(3), leaf(3)
    calls = []
    for place, x in enumerate(tensors):
        x.register_hook(lambda _, place=place: calls.append(place))
    Compiled(function, *tensors)(*tensors)[0].sum().backward()
    assert sorted(calls) == [0, 1]
    assert [x.grad is None for x in tensors] == [False, False, True, True]


def test_gradients_that_autograd_grad_does_not_ask_for_are_not_computed():
    tensors = leaf(3, 4), leaf(4), leaf(4)
    fast = Compiled(layers, *tensors)
    theirs = grad(layers(*tensors)[0].sum(), tensors[0])
    assert_same_gradients(grad(fast(*tensors)[0].sum(), tensors[0]), theirs)
    assert not any("sum" in kernel for kernel in fast.kernels())
    fast(*tensors)[0].sum().backward()
    assert any("sum" in kernel for kernel in fast.kernels())


def test_results_are_plain_tensors_of_their_own():
    def function(x):
        y = (x * 2).transpose(0, 1)
        return y, y, x

    x = leaf(2, 3)
    first, second, third = Compiled(function, x, orders=[(1, 0), (0, 1), (0, 1)])(x)
    assert (first.stride(), second.stride()) == ((1, 3), (2, 1))
    assert not any(y._is_view() for y in (first, second, third))
    first.mul_(2), second.mul_(3), third.mul_(5)
    (first.sum() + second.sum() + third.sum()).backward()
    assert x.grad.eq(15).all()


def test_a_result_may_need_a_gradient_that_no_operand_does():
    x = torch.randn(3)

    def function(x):
        start = x + 1
        return start, start * start

    start, square = Compiled(function, x, flags=[True, True])(x)
    torch.testing.assert_close(grad(square.sum(), start, retain_graph=True)[0], 2 * (x + 1))
    square.sum().backward()


@pytest.mark.parametrize("changed", range(5))
def test_a_change_in_place_raises_exactly_where_eager_does(changed):
    def function(x, w, b):
        return sin(x + b) * w.transpose(0, 1), tanh(x)

    def raises(compile_it):
        tensors = leaf(300, 200), leaf(200, 300), leaf(200)
        results = (Compiled(function, *tensors) if compile_it else function)(*tensors)
        with torch.no_grad():
            [*tensors, *results][changed].add_(1)
        try:
            return grad(results[0].sum() + results[1].sum(), tensors) is None
        except RuntimeError as error:
            return MODIFIED in str(error)

    assert raises(compile_it=True) == raises(compile_it=False) == (changed in (1, 4))


def test_an_overwritten_operand_is_saved_as_a_copy():
    def function(x, w):
        return (x * x * w,)

    tensors = leaf(3), leaf(3)
    fast = Compiled(function, *tensors, overwritten=[0])

    def overwriting(x, w):
        x = x.clone()
        results = fast(x, w)
        x.detach().zero_()
        return results

    assert gradcheck(overwriting, tensors)
    assert gradgradcheck(overwriting, tensors)


def test_a_cheap_chain_is_computed_again_from_one_saved_tensor():
    def function(x, scale, shift):
        centred = x - total(x, 0)
        return (total(relu(centred * scale + shift) * (centred + 1), 1),)

    tensors = leaf(500, 64), leaf(64), leaf(64)
    fast = Compiled(function, *tensors)
    assert [x.numel() for x in saved_by(fast, *tensors)].count(500 * 64) == 1
    assert_same_gradients(*(grad(f(*tensors)[0].sum(), tensors) for f in (fast, function)))


def test_a_mask_is_saved_in_place_of_the_values_that_it_tests():
    x = leaf(500, 64)
    fast = Compiled(lambda x: (total(relu(x + 1), 1),), x)
    assert {x.dtype for x in saved_by(fast, x)} == {torch.bool}


def test_dropping_the_results_frees_what_was_saved_at_once():
    def function(x, w):
        first = tanh(sin(x * x))
        second = tanh(w * first.detach())
        return first, second, first * second.detach()

    tensors = leaf(3), leaf(3)
    fast = Compiled(function, *tensors)
    gc.disable()
    try:
        results = fast(*tensors)
        nodes = [weakref.ref(y.grad_fn) for y in results]
        del results
        assert [node() for node in nodes] == [None] * 3
    finally:
        gc.enable()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_the_same_gradients(reentrant):
    tensors = leaf(3, 4), leaf(4), leaf(4)
    fast = Compiled(layers, *tensors)
    checkpoint(fast, *tensors, use_reentrant=reentrant)[0].sum().backward()
    assert_same_gradients([x.grad for x in tensors], grad(layers(*tensors)[0].sum(), tensors))


def test_gradients_have_their_operands_strides_and_take_no_copy():
    def function(x, y):
        return (tanh(tanh(x * y)) * y,)

    tensors = [leaf(2, 5, 4, 3).detach().permute(0, 3, 1, 2).requires_grad_() for _ in range(2)]
    fast = Compiled(function, *tensors, orders=[(0, 2, 3, 1)])
    seed = torch.randn_like(tensors[0])
    ours = grad(fast(*tensors), tensors, seed)
    assert [g.stride() for g in ours] == [x.stride() for x in tensors]
    assert not any(kernel.startswith("copy") for kernel in fast.kernels())
    assert_same_gradients(ours, grad(function(*tensors), tensors, seed))


def test_seeds_may_have_any_strides():
    x = leaf(4, 6)
    fast = Compiled(lambda x: (sin(x),), x)
    wide = torch.randn(6, 8, dtype=x.dtype)
    for seed in wide[:, ::2].t(), wide[0, :6].expand(4, 6), wide[:4, :6].contiguous():
        torch.testing.assert_close(grad(fast(x), x, seed)[0], seed * x.cos())


def test_seeds_may_be_negated_views_sparse_or_symbolic_zeros():
    x = leaf(4, 6)
    fast = Compiled(lambda x: (sin(x),), x)
    values = torch.randn_like(x)
    zeros = torch._efficientzerotensor(x.shape, dtype=x.dtype)
    for seed, plain in (values._neg_view(), -values), (values.to_sparse(), values), (zeros, 0):
        torch.testing.assert_close(grad(fast(x), x, seed)[0], plain * x.cos())


def test_jacobians_and_hessians_can_be_vectorized():
    tensors = leaf(3, 4), leaf(4), leaf(4)
    fast = Compiled(layers, *tensors)
    torch.testing.assert_close(
        jacobian(fast, tensors, vectorize=True), jacobian(layers, tensors, vectorize=True)
    )
    ours, theirs = (
        hessian(lambda *x, f=f: f(*x)[0].sum(), tensors, vectorize=True) for f in (fast, layers)
    )
    torch.testing.assert_close(ours, theirs)


def test_a_backward_pass_under_vmap_is_refused():
    x = leaf(3)
    (y,) = Compiled(lambda x: (sin(x),), x)(x)
    with pytest.raises(rushlight.Error, match="is_grads_batched"):
        torch.vmap(lambda seed: grad(y, x, seed))(torch.eye(3, dtype=x.dtype))


def test_saved_tensors_are_freed_before_the_last_gradient_is_made():
    def function(x, w):
        for _ in range(3):
            x = tanh(x.matmul(w))
        return (total(x, 1),)

    tensors = leaf(1 << 15, 32, dtype=torch.float32), leaf(32, 32, dtype=torch.float32)
    fast = Compiled(function, *tensors)
    with torch.profiler.profile(profile_memory=True) as profile:
        fast(*tensors)[0].sum().backward()
    events = profile.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    large = [size // tensors[0].nbytes for _, size in changes if abs(size) == tensors[0].nbytes]
    assert max(accumulate(large)) == 3


def test_one_segment_serves_every_batch_size_with_passes_interleaved():
    weights = leaf(4), leaf(4)
    fast = Compiled(layers, leaf(3, 4), *weights, batched=[0])
    calls = [(leaf(rows, 4), *weights) for rows in (3, 1, 7)]
    for tensors, (y,) in [(tensors, fast(*tensors)) for tensors in calls]:
        assert_same_gradients(grad(y.sum(), tensors), grad(layers(*tensors)[0].sum(), tensors))
    assert gradgradcheck(fast, calls[2])


STEPS = [
    lambda a, b: a * b,
    lambda a, b: a + b,
    lambda a, b: a - total(b, 0) / b.shape[0],
    lambda a, b: a * b.detach(),
    lambda a, b: a / (b * b + 1),
    lambda a, b: a.transpose(0, 1),
    lambda a, b: relu(a - 0.125) * b,
    lambda a, b: tanh(a),
    lambda a, b: sin(a),
]


def random_function(rng):
    steps = [(rng.choice(STEPS), rng.randint(1, 3), rng.randrange(3 + i)) for i in range(12)]
    returned = rng.sample(range(3, 15), rng.randint(1, 4))

    def function(*operands):
        values = list(operands)
        for step, back, other in steps:
            values.append(step(values[-back], values[other]))
        return tuple(values[place] for place in returned)

    return function


@pytest.mark.parametrize("seed", range(60))
def test_random_graphs_give_eagers_gradients_of_two_orders(seed):
    rng = random.Random(seed)
    function = random_function(rng)
    size = rng.choice([3, 100])
    tensors = [
        leaf(size, size).requires_grad_(place == 0 or rng.random() < 0.7) for place in range(3)
    ]
    seeded = rng.getrandbits(4) | 1
    seen = []
    for run in Compiled(function, *tensors), function:
        results = [y for y in run(*tensors) if y.requires_grad]
        inputs = [x for x in tensors if x.requires_grad] + results
        loss = tensors[0].sum() + sum(
            y.sin().sum() for i, y in enumerate(results) if seeded >> i & 1
        )
        first = grad(loss, inputs, create_graph=True, allow_unused=True)
        penalty = tensors[0].sum() + sum(g.square().sum() for g in first if g is not None)
        seen.append([*first, *grad(penalty, inputs, materialize_grads=True)])
    assert_same_gradients(*seen)

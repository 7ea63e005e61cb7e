"""Gradients that a traced or compiled function takes itself, which become part of its graph."""

import copy
import warnings

import pytest
import torch
from torch import func, nn
from torch.autograd import functional, grad
from torch.autograd.function import once_differentiable
from torch.export import Dim

import rushlight
from checks import assert_same, check_call, count, left_to_pytorch

ROWS = ({0: Dim("rows", min=1)},)

W = torch.linspace(-1, 2, 9, dtype=torch.float64).view(3, 3)


def sample(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def energy(x):
    return (x @ W).sin().square().sum()


def bend(x):
    return (x @ W).tanh() * x.sum()


def flag_on_argument(x):
    with torch.enable_grad():
        earlier = x * 2
        x.requires_grad_()
        return grad(energy(x) + earlier.sum(), x)[0]


def flag_on_alias(x):
    with torch.enable_grad():
        y = x.detach().requires_grad_()
        total = energy(y) + x.sum()
        return total.detach(), grad(total, y)[0]


@torch.enable_grad()
def third_order(x):
    y = x = x.clone().requires_grad_()
    for _ in range(3):
        (y,) = grad(energy(y), x, create_graph=True)
    return y.detach()


@torch.enable_grad()
def intermediate_and_unused(x):
    x, idle = x.detach().requires_grad_(), torch.ones(2, requires_grad=True)
    hidden = x.exp()
    return grad(energy(hidden[:, [0, 2, 2]]), (hidden, x, idle), allow_unused=True)


@torch.enable_grad()
def descent(x):
    x = x.clone().requires_grad_()
    for _ in range(3):
        (slope,) = grad(energy(x), x)
        with torch.no_grad():
            x -= 0.1 * slope
    return x.detach() * 1


@torch.enable_grad()
def integrator(x):
    x = x.clone()
    for _ in range(2):
        y = x.detach().requires_grad_()
        x += 0.1 * grad(energy(y), y)[0]
    return x * 1


def with_aux(x):
    def loss(scale, tree):
        return energy(tree["a"] * scale) + tree["b"][0].sum(), {"mean": tree["a"].mean()}

    tree = {"a": x, "b": [x[0], x[:, 0]]}
    return func.grad_and_value(loss, argnums=(1, 0), has_aux=True)(x[0, 0], tree)


def same_tensor_twice(x):
    return func.grad(lambda a, b, *, scale: (a * b * x).sum() * scale)(x, x, scale=3)


def nested_levels(x):
    return func.grad(lambda y: (y * func.grad(lambda z: energy(z * y))(x)).sum())(x)


def inner_no_grad(x):
    def loss(y):
        with torch.no_grad():
            factor = y.square()
        return (y * factor).sum()

    return func.grad(loss)(x)


def pullback(x):
    (y, z), back, aux = func.vjp(lambda a, b: ((bend(a), a * b), a.max()), x, x + 1, has_aux=True)
    return back((y, z)), back((z, y)), aux


FORCES = func.grad(energy)
HESSIAN = func.hessian(energy)

IN_GRAPH = [
    flag_on_alias,
    third_order,
    intermediate_and_unused,
    integrator,
    with_aux,
    same_tensor_twice,
    nested_levels,
    inner_no_grad,
    pullback,
    FORCES,
    HESSIAN,
    func.jacrev(bend),
    func.jacfwd(bend),
    lambda x: func.jvp(bend, (x,), (x.cos(),)),
    func.vmap(FORCES, out_dims=1),
]

TRACED_ONLY = [
    flag_on_argument,
    descent,
    lambda x: functional.vjp(bend, x, x.cos()),
    lambda x: functional.hvp(energy, x, x.cos()),
    lambda x: functional.jacobian(bend, x[0]),
    lambda x: functional.hessian(energy, x[0], vectorize=True),
    lambda x: func.jacrev(lambda a, b: (bend(a) * b, b.sum()), (0, 1))(x[0], x[-1]),
]


@pytest.mark.parametrize("function", IN_GRAPH + TRACED_ONLY)
def test_a_trace_takes_gradients_as_eager_does(function):
    traced = rushlight.trace(function, sample(4, 3), dynamic_shapes=ROWS)
    for rows in (4, 1, 6):
        x = sample(rows, 3)
        assert_same(traced(x), function(x.clone()))
    assert left_to_pytorch() == {}


@pytest.mark.parametrize("function", IN_GRAPH)
def test_compile_takes_them_in_one_run(function):
    fast = rushlight.compile(function, fullgraph=True)
    for runs in (1, 2):
        x = sample(2, 3)
        assert_same(fast(x), function(x))
        assert count("runs") == runs


@pytest.mark.usefixtures("gradients_on")
def test_compile_gives_a_real_leaf_to_whoever_can_see_it():
    def leaf_and_energy(x):
        y = x.detach().requires_grad_()
        return y, energy(y)

    x = sample(2, 3)
    y, total = rushlight.compile(leaf_and_energy, fullgraph=True)(x)
    total.backward()
    assert_same(y.grad, FORCES(x))
    assert rushlight.compile(lambda x: leaf_and_energy(x)[1], fullgraph=True)(x).requires_grad


def test_a_transform_works_in_inference_mode():
    x = sample(2, 3)
    expected = FORCES(x)
    with torch.inference_mode():
        assert_same(rushlight.trace(lambda x: FORCES(x) * 1, x)(x), expected)


class Potential(nn.Module):
    """A graph network that gives an energy and the forces."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(4, 8)
        self.filters = nn.ModuleList(nn.Sequential(nn.Linear(5, 8), nn.SiLU()) for _ in range(2))
        self.head = nn.Linear(8, 1)
        self.register_buffer("centres", torch.linspace(0, 3, 5))

    def forward(self, positions, kinds, edges):
        with torch.enable_grad():
            positions = positions.detach().requires_grad_()
            source, target = edges
            lengths = (positions[source] - positions[target]).norm(dim=1, keepdim=True)
            basis = (lengths - self.centres).square().neg().exp()
            state = self.embed(kinds)
            for layer in self.filters:
                state = state.index_add(0, target, state[source] * layer(basis)).tanh()
            total = self.head(state).sum()
            (slope,) = grad(total, positions, create_graph=self.training)
        return total, -slope


def molecule(atoms, edges):
    source = torch.randint(atoms, (edges,))
    target = (source + torch.randint(1, atoms, (edges,))) % atoms
    return sample(atoms, 3), torch.randint(4, (atoms,)), torch.stack([source, target])


ATOMS = Dim("atoms", min=1)
MOLECULES = {0: ATOMS}, {0: ATOMS}, {1: Dim("edges")}


def test_an_engine_gives_forces_for_any_count_of_edges(tmp_path):
    model = Potential().double().eval()
    traced = rushlight.trace(model, molecule(5, 12), dynamic_shapes=MOLECULES)
    rushlight.lower(traced, fullgraph=True).save(tmp_path / "potential.rush")
    for fast in (traced, rushlight.load(tmp_path / "potential.rush")):
        for atoms, edges in ((5, 12), (2, 1), (3, 0), (40, 300)):
            inputs = molecule(atoms, edges)
            assert_same(fast(*inputs), model(*inputs))


@pytest.mark.usefixtures("gradients_on")
@pytest.mark.parametrize("is_traced", [True, False])
def test_a_loss_on_forces_trains_the_weights(is_traced):
    model = Potential().double()
    if is_traced:
        fast = rushlight.trace(model, molecule(5, 12), dynamic_shapes=MOLECULES)
    else:
        fast = rushlight.compile(model, fullgraph=True)
    for inputs in (molecule(4, 9), molecule(3, 0)):
        losses = [
            total + forces.square().sum() for total, forces in (fast(*inputs), model(*inputs))
        ]
        assert_same(*(grad(loss, list(model.parameters())) for loss in losses))


@pytest.mark.parametrize("is_trained", [True, False])
def test_gradients_by_weights(is_trained):
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)).double()
    model.requires_grad_(is_trained)

    def loss(weights, x):
        return func.functional_call(model, weights, (x,)).square().mean()

    @torch.enable_grad()
    def function(x):
        weights = dict(model.named_parameters())
        each = func.vmap(func.grad(loss), (None, 0))(weights, x)
        bias = model[0].bias.requires_grad_()
        (direct,) = grad(model(x).sum(), bias)
        bias.requires_grad_(is_trained)
        return func.grad(loss)(weights, x), each, direct

    traced = rushlight.trace(function, sample(4, 3), dynamic_shapes=ROWS)
    model[2].weight.mul_(2)
    x = sample(5, 3)
    assert_same(traced(x), function(x))


@pytest.mark.usefixtures("gradients_on")
def test_a_weight_has_one_gradient_across_an_untracked_write():
    def function(weight):
        before = weight.sum()
        with torch.no_grad():
            weight.mul_(2)
        return grad(before + energy(weight), weight)

    x = sample(2, 3).requires_grad_()
    check_call(rushlight.trace(function, x), function, x)


class Cube(torch.autograd.Function):
    """Its backward is not that of its forward, and reads both an input and an output."""

    @staticmethod
    def forward(ctx, x, scale):
        y = x**3
        ctx.save_for_backward(x, y)
        ctx.scale = scale
        return y, x.long(), x * 2

    @staticmethod
    def backward(ctx, dy, _, dz):
        x, y = ctx.saved_tensors
        return (dy * (x + y.sin()) + dz) * ctx.scale, None


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.view_as(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(_, dy):
        return -dy.clamp(-1, 1)


class Once(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.ones_like(x)

    @staticmethod
    @once_differentiable
    def backward(ctx, dy):
        return dy * ctx.saved_tensors[0]


def slope_of(function, order=1):
    @torch.enable_grad()
    def slope(x):
        x = x.detach().requires_grad_()
        y = function(x)
        for _ in range(order):
            (y,) = grad(energy(y) + x.sum(), x, create_graph=True)
        return y.detach()

    return slope


def cubes(x):
    y = Cube.apply(Reversed.apply(x.tanh()), 0.5)[0]
    return Cube.apply(y + x.cos(), 2)[0] + Reversed.apply(y)


@pytest.mark.parametrize(("function", "order"), [(cubes, 1), (cubes, 2), (Once.apply, 1)])
def test_a_custom_function_gives_its_own_backward(function, order):
    slope = slope_of(function, order)
    traced = rushlight.trace(slope, sample(4, 3), dynamic_shapes=ROWS)
    x = sample(2, 3)
    assert_same(traced(x), slope(x))


def hooked(x):
    x.register_hook(lambda slope: slope * 2)
    return x


def with_backward_hook(x):
    module = nn.Tanh()
    module.register_full_backward_hook(lambda _, given, __: (given[0] * 2,))
    return module(x)


def in_branch(inner):
    return lambda x: torch.cond(x.sum() > 0, inner, torch.sin, (x,))


def across_iterations(x):
    x = x.detach().requires_grad_()
    return torch.while_loop(lambda y: y.sum() < 9, lambda y: (grad(energy(y * x), x)[0],), (x * 2,))


def without_gradient(x):
    with torch.no_grad():
        return x * 2


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (slope_of(torch.special.i0e), "aten::special_i0e"),
        (slope_of(in_branch(torch.special.i0e)), "aten::special_i0e"),
        (slope_of(torch.special.entr), "aten::special_entr"),
        (slope_of(in_branch(Reversed.apply)), "Function Reversed"),
        (slope_of(Once.apply, 2), "once-differentiable backward"),
        (across_iterations, "earlier iterations"),
        (slope_of(hooked), "register_hook"),
        (slope_of(with_backward_hook), "backward hook of"),
        (lambda x: FORCES(x) + func.grad(lambda y: y.det())(x[:, :2]).sum(), "aten::_linalg_det"),
        (func.jacfwd(without_gradient), "forward-mode"),
        (lambda x: func.grad(torch.sin)(x) * 2, "scalar tensor"),
        (lambda x: energy(x.requires_grad_()).backward(), r"torch\.autograd\.grad"),
        (lambda x: grad(energy(x), x, torch.ones(())), "does not require grad"),
        (lambda x: grad(energy(x.clone().requires_grad_()), x.requires_grad_()), "allow_unused"),
    ],
)
@pytest.mark.usefixtures("gradients_on")
def test_a_gradient_that_the_graph_lacks_is_an_error(function, message):
    with (
        pytest.raises(rushlight.Error, match=message) as caught,
        warnings.catch_warnings(action="ignore"),
    ):
        rushlight.trace(function, sample(2, 3))
    assert "test_trace_gradients.py:" in str(caught.value)


def test_a_host_operator_off_the_path_is_no_obstacle():
    weight = nn.Parameter(sample(3))

    @torch.enable_grad()
    def function(x):
        x = x.detach().requires_grad_()
        scale = torch.special.i0e(weight)
        return grad(energy(x * scale), (x, scale))

    x = sample(2, 3)
    assert_same(rushlight.trace(function, copy.deepcopy(x))(x), function(x))

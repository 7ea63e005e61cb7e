"""Autograd, hooks, optimisers and whole models on lazy tensors."""

import copy
import pickle

import pytest
import torch
import transformers
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import rushlight
from checks import count, left_to_pytorch
from rushlight import lazy
from rushlight.lazy import is_lazy, sync, wrap
from rushlight.testing import check_backward

pytestmark = pytest.mark.usefixtures("native_training")


def same(actual, expected, **tolerance):
    torch.testing.assert_close(actual.cpu(), expected, **tolerance)


def same_state(ours, theirs, **tolerance):
    for name, tensor in ours.state_dict().items():
        assert is_lazy(tensor)
        same(tensor, theirs.state_dict()[name], **tolerance)


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))


def test_the_forward_pass_runs_once_if_the_loss_is_read_first():
    x = wrap(torch.tensor([1.0, 2.0], requires_grad=True))
    loss = (x * x).exp().sum()
    loss.item()
    loss.backward()
    assert "exp(" not in lazy.to_text(x.grad)
    sync()
    same(x.grad, torch.tensor([2.0, 4.0]) * torch.tensor([1.0, 4.0]).exp())
    assert count("runs") == 2


def test_gradients_of_any_order():
    x = wrap(torch.tensor([0.5, 1.5], requires_grad=True))
    derivatives = [x**4]
    for _ in range(4):
        derivatives += torch.autograd.grad(derivatives[-1].sum(), x, create_graph=True)
    assert count("syncs") == 0
    assert [d.tolist() for d in derivatives[2:]] == [[3, 27], [12, 36], [24, 24]]


def test_gradients_cross_between_plain_and_lazy():
    plain, ours = torch.ones(2, requires_grad=True), wrap(torch.ones(2, requires_grad=True))
    ((wrap(plain * 2) * ours * plain).cpu() * 3).sum().backward()
    assert (plain.grad.tolist(), ours.grad.tolist()) == ([12, 12], [6, 6])
    assert is_lazy(ours.grad)


def test_a_write_to_a_saved_tensor_is_noticed():
    y = wrap(torch.ones(2, requires_grad=True)).exp()
    y[:1].add_(1)
    sync()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("make", [torch.optim.SGD, torch.optim.Adam])
def test_a_step_between_forward_and_backward_is_noticed(make):
    x = wrap(torch.ones(2, requires_grad=True))
    loss, x.grad = (x * x).sum(), wrap(torch.ones(2))
    make([x]).step()
    sync()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.filterwarnings("ignore:Error detected in")
def test_forward_mode_and_the_anomaly_check_leave_nothing_to_pytorch():
    x, tangent = torch.randn(2, 3)
    same(torch.func.jvp(torch.sin, (wrap(x),), (wrap(tangent),))[1], x.cos() * tangent)
    with torch.autograd.set_detect_anomaly(True), pytest.raises(RuntimeError, match="nan values"):
        wrap(-torch.ones(1)).requires_grad_().sqrt().backward()
    assert left_to_pytorch() == {}


def test_transforms_pass_through_a_plain_copy():
    x, y = torch.randn(2, 3)
    ours = wrap(y)
    same(torch.func.grad(lambda a: (a * ours.cpu()).sum())(x), y)
    same(torch.func.vmap(lambda a: a * ours.cpu())(x), x.outer(y))
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(wrap(x), ours).sin().cpu()
        tangent = forward_ad.unpack_dual(dual).tangent
    assert not is_lazy(tangent)
    same(tangent, x.cos() * y)


def test_a_module_that_turns_in_inference_mode_still_trains():
    model = nn.BatchNorm1d(2)
    for turn in (wrap, lazy.materialize):
        with torch.inference_mode():
            turn(model)
        model(torch.randn(3, 2)).sum().backward()
    same(model.bias.grad, torch.full((2,), 6.0))


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(_context, x):
        return x.view_as(x)

    @staticmethod
    def backward(_context, gradient):
        return -gradient


def test_hooks_functions_checkpoints_and_writes_give_eagers_gradients():
    def run(convert):
        torch.manual_seed(0)
        model, seen = mlp(), []
        model[0].weight.register_hook(lambda gradient: gradient * 3)
        model[2].bias.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
        convert(model)
        model[0].register_forward_hook(lambda _m, _x, y: Reverse.apply(y))
        model[2].register_full_backward_hook(lambda _m, inner, _outer: seen.append(inner[0]))
        y = checkpoint(model, convert(torch.randn(3, 8)), use_reentrant=False).clone()
        y[1:, ::2] *= y[0, :2].clone()
        y.square().sum().backward()
        return [*seen, *(p.grad for p in model.parameters())]

    actual, expected = run(wrap), run(lambda x: x)
    assert len(actual) == 6
    assert count("syncs") == 0
    for ours, theirs in zip(actual, expected, strict=True):
        same(ours, theirs)


def train(model, optimiser, data, labels, steps, after_step):
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for step in range(steps):
        batch = slice(step % 5 * 6, step % 5 * 6 + 6)
        optimiser.zero_grad()
        loss = functional.cross_entropy(model(data[batch]), labels[batch])
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        schedule.step()
        after_step(loss)


@pytest.mark.parametrize(
    ("make", "steps"),
    [
        (lambda ps: torch.optim.Adam(ps, 1e-2), 100),
        (lambda ps: torch.optim.AdamW(ps, 1e-2, amsgrad=True), 8),
        (lambda ps: torch.optim.AdamW(ps, 1e-2, foreach=False), 8),
        (lambda ps: torch.optim.Adam(ps, torch.tensor(1e-2)), 8),
        (lambda ps: torch.optim.SGD(ps, 0.1, 0.9, weight_decay=0.01, nesterov=True), 8),
        (lambda ps: torch.optim.RMSprop(ps, 1e-2, centered=True), 8),
    ],
)
@pytest.mark.parametrize("end_of_step", ["sync", "item"])
def test_an_optimiser_with_a_schedule_follows_eager_and_stops_compiling(make, steps, end_of_step):
    theirs, data, labels = mlp(), torch.randn(30, 8), torch.randint(4, (30,))
    ours, compiles = copy.deepcopy(theirs), []
    optimiser = make(ours.parameters())

    def after_step(loss):
        sync() if end_of_step == "sync" else loss.item()
        compiles.append(count("compiles"))

    train(wrap(ours), optimiser, wrap(data), wrap(labels), steps, after_step)
    assert compiles[2] == compiles[-1]
    assert count("syncs") == steps
    train(theirs, make(theirs.parameters()), data, labels, steps, lambda _loss: None)
    same_state(ours, theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("make", [torch.optim.SGD, torch.optim.Adam])
def test_an_optimiser_records_one_operator_and_keeps_its_options(make):
    parameters = [wrap(torch.ones(2, requires_grad=True)) for _ in range(8)]
    optimiser = make([{"params": parameters}, {"params": [torch.ones(1)]}], 0.25)
    options = optimiser.state_dict()["param_groups"]
    with pytest.raises(ZeroDivisionError):
        optimiser.step(lambda: 1 / 0)
    assert optimiser.state_dict()["param_groups"] == options
    for _ in range(2):
        for parameter in parameters:
            parameter.grad = wrap(torch.ones(2))
        optimiser.step()
        sync()
    assert "1 operator, for sync()" in lazy.report()
    assert optimiser.state_dict()["param_groups"] == options
    same(parameters[-1], torch.full((2,), 0.5))


def test_training_goes_on_from_a_checkpoint_in_either_direction():
    def step(model, optimiser):
        optimiser.zero_grad()
        model(x).square().sum().backward()
        optimiser.step()

    x, theirs = torch.randn(3, 8), mlp()
    reference = torch.optim.Adam(theirs.parameters())
    saved = copy.deepcopy((theirs.state_dict(), reference.state_dict()))
    for convert in (wrap, lazy.materialize, wrap):
        ours = convert(mlp())
        optimiser = torch.optim.Adam(ours.parameters())
        ours.load_state_dict(saved[0])
        optimiser.load_state_dict(saved[1])
        for _ in range(2):
            step(ours, optimiser)
            step(theirs, reference)
        saved = pickle.loads(pickle.dumps((ours.state_dict(), optimiser.state_dict())))
    same_state(ours, theirs)


def test_an_optimisers_state_follows_its_parameters():
    x, theirs = torch.randn(3, 8), mlp()
    ours = copy.deepcopy(theirs)
    optimisers = {model: torch.optim.NAdam(model.parameters()) for model in (ours, theirs)}
    for convert in (lazy.materialize, wrap, lazy.materialize, wrap):
        convert(ours)
        for model, optimiser in optimisers.items():
            model(x).sum().backward()
            optimiser.step()
        assert is_lazy(optimisers[ours].state[ours[0].bias]["exp_avg"]) == is_lazy(ours)
    same_state(ours, theirs)


@pytest.mark.parametrize(
    "function",
    [
        functional.elu,
        functional.celu,
        lambda x, n: functional.hardtanh(x, -n, n),
        lambda x, n: functional.huber_loss(x, x.flip(0), delta=n),
        lambda x, n: functional.smooth_l1_loss(x, x.flip(0), beta=n),
        lambda x, n: x * (torch.empty_like(x).exponential_(n) > 0),
    ],
)
def test_a_changing_setting_compiles_once_in_both_directions(function):
    compiles = []
    for number in (0.3, 0.4, 1.7):
        check_backward(lambda x, n=number: function(x, n), torch.randn(9), order=1)
        compiles.append(count("compiles"))
    assert compiles[0] == compiles[-1]


def test_a_moving_slice_of_a_parameter_compiles_once_in_both_directions():
    table = wrap(torch.zeros(7, 3, requires_grad=True))
    compiles = []
    for start in range(5):
        (table[start : start + 2].sum() + table[start, 1]).backward()
        sync()
        compiles.append(count("compiles"))
    assert compiles[1] == compiles[-1]
    assert table.grad[:, 1].tolist() == [2, 3, 3, 3, 3, 1, 0]


def test_a_module_turns_lazy_and_back_with_the_same_parameters():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2))
    model[2].weight = model[0].weight
    model[0].bias.requires_grad_(False).note = "kept"
    parameters, theirs = list(model.parameters()), copy.deepcopy(model)
    x = torch.randn(5, 2)
    for convert, expected in [
        (wrap, True),
        (lazy.materialize, False),
        (wrap, True),
        (nn.Module.cpu, False),
    ]:
        assert convert(model) is model
        assert list(map(id, model.parameters())) == list(map(id, parameters))
        assert {is_lazy(t) for t in model.state_dict().values()} == {expected}
        assert all(isinstance(p, nn.Parameter) for p in parameters)
        assert (model[0].bias.requires_grad, model[0].bias.note) == (False, "kept")
        for each in (model, theirs):
            each(x).square().sum().backward()
        same(model[0].weight.grad, theirs[0].weight.grad)
        same(model[1].running_var, theirs[1].running_var)


def test_a_lazy_module_is_copied_cast_and_loaded(tmp_path):
    theirs, ours = mlp(), copy.deepcopy(wrap(mlp())).double()
    ours.load_state_dict(theirs.double().state_dict())
    same_state(ours, theirs)
    torch.save(ours, tmp_path / "model.pt")
    loaded = torch.load(tmp_path / "model.pt", weights_only=False)
    assert type(loaded[0].weight) is nn.Parameter
    same_state(ours, loaded)
    x = torch.randn(2, 8, dtype=torch.float64)
    same(ours(x), theirs(x))


def encoder():
    config = transformers.BertConfig(
        vocab_size=50,
        hidden_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=32,
        hidden_dropout_prob=0,
        attention_probs_dropout_prob=0,
    )
    return transformers.BertModel(config), torch.randint(50, (2, 7))


def decoder():
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2)
    return transformers.GPT2LMHeadModel(config).eval(), torch.randint(50, (2, 7))


def convolutional():
    layers = [nn.Conv2d(3, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU(inplace=True)]
    model = nn.Sequential(*layers, nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1))
    return model.to(memory_format=torch.channels_last), torch.randn(2, 3, 8, 8)


def recurrent():
    return nn.LSTM(3, 4, 2, bidirectional=True), torch.randn(5, 2, 3)


@pytest.mark.parametrize("make", [encoder, decoder, convolutional, recurrent])
def test_a_model_trains_as_in_eager(make):
    theirs, x = make()
    ours, compiles = wrap(copy.deepcopy(theirs)), []
    for model, convert in ((theirs, torch.clone), (ours, wrap)):
        optimiser = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
        for _ in range(4):
            optimiser.zero_grad()
            model(convert(x))[0].sin().mean().backward()
            optimiser.step()
            sync()
            compiles.append(rushlight.counters().get("compiles"))
    assert compiles[-1] == compiles[-3]
    same_state(ours, theirs, rtol=1e-4, atol=1e-5)

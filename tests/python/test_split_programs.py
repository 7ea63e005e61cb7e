"""Splits of random programs and of real models agree with eager, wherever the cuts fall."""

import itertools
import random

import pytest
import torch
import torchvision
import transformers
from torch import nn
from torch.export import Dim

import rushlight
from checks import assert_same, check_call, count, left_to_pytorch
from models import VOCABULARY, images, tokens
from test_random_programs import STEPS, random_program

pytestmark = pytest.mark.filterwarnings("ignore:.*(left to PyTorch|does not cover)")

SEEDS = 25
MORE_STEPS = [
    lambda x, y, n: torch.special.i0e(x),
    lambda x, y, n: x.detach() * 2,
    torch.no_grad()(lambda x, y, n: x.add_(1) + 0),
    lambda x, y, n: x + x[x > 0.0123].sum(),
    lambda x, y, n: x.unfold(-1, 1, 1).sum(-1),
]


def operators_in(traced):
    rows = map(str.split, rushlight.split(traced).support_preview().splitlines())
    return sorted({row[0] for row in rows if row and "::" in row[0]})


def random_split(traced, rng):
    """The split, and the operators that it must not run natively."""
    exclude = [name for name in operators_in(traced) if rng.random() < 0.3]
    size = rng.choice([1, 1, 2, 3, 5])
    parts = rushlight.split(traced, exclude=exclude, min_block_size=size)
    supported = parts.support_preview().partition("Unsupported")[0].split()
    assert set(exclude).isdisjoint(supported)
    on_cpu = ["cpu" in name for name, _ in parts.named_children()]
    assert all(a != b for a, b in itertools.pairwise(on_cpu))
    return parts


def outcome(function, inputs, *, differentiate):
    """The results, the arguments afterwards, and a way to get the gradients."""
    leaves = [x.clone().requires_grad_(differentiate) for x in inputs]
    arguments = [x * 1 for x in leaves]
    tensors = [*function(*arguments), *arguments]
    loss = sum((x * (place + 1)).sin().sum() for place, x in enumerate(tensors))
    return tensors, lambda: torch.autograd.grad(loss, leaves, materialize_grads=True)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("differentiate", [False, True])
@pytest.mark.usefixtures("gradients_on")
def test_random_splits_of_random_programs_match_eager(dynamic, differentiate):
    compared = 0
    for seed in range(SEEDS):
        rng, program = random.Random(seed), random_program(seed, STEPS + MORE_STEPS)
        close = {"rtol": 1e-3, "atol": 1e-3, "msg": lambda text, s=seed: f"{s}: {text}"}
        rank = rng.randint(1, 3)
        shapes = [[rng.choice([2, 3, 5]) for _ in range(rank)] for _ in range(1 + dynamic)]
        examples = [torch.randn(shapes[0], requires_grad=differentiate) * 1 for _ in range(2)]
        sizes = [[[Dim.AUTO] * rank] * 2] if dynamic else None
        traced = rushlight.trace(program, tuple(examples), dynamic_shapes=sizes)
        parts = random_split(traced, rng)
        for shape in shapes:
            inputs = [torch.randn(shape), torch.randn(shape)]
            try:
                outcome(traced, inputs, differentiate=False)
            except rushlight.Error:
                with pytest.raises(rushlight.Error):
                    outcome(parts, inputs, differentiate=False)
                continue
            theirs, find_theirs = outcome(program, inputs, differentiate=differentiate)
            ours, find_ours = outcome(parts, inputs, differentiate=differentiate)
            assert_same(ours, theirs, **close)
            if not differentiate:
                lowered, _ = outcome(rushlight.lower(parts), inputs, differentiate=False)
                assert_same(lowered, theirs, **close)
                compared += 1
                continue
            try:
                expected = find_theirs()
            except RuntimeError:  # the program overwrites a tensor that eager has saved
                continue
            assert_same(find_ours(), expected, **close)
            compared += 1
    assert compared > SEEDS / 2


@pytest.fixture(scope="module")
@torch.no_grad()
def bert():
    """A small model, and its trace."""
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=VOCABULARY, hidden_size=32, num_hidden_layers=2, num_attention_heads=4,
        intermediate_size=64,
    )  # fmt: skip
    model, example = transformers.BertModel(config).eval(), tokens()
    axes = {0: Dim("batch", min=1, max=8), 1: Dim("length", min=1, max=64)}
    return model, rushlight.trace(model, example, dynamic_shapes=dict.fromkeys(example, axes))


@pytest.mark.parametrize(
    ("exclude", "part_count", "left"),
    [
        ([torch.ops.aten.gelu], 5, {"aten::gelu": 2}),
        ([nn.LayerNorm], 11, {"aten::layer_norm": 5}),
        (
            ["encoder.layer.1.attention.self"],
            3,
            {"aten::linear": 3, "aten::scaled_dot_product_attention": 1},
        ),
    ],
)
def test_a_transformer_splits_for_any_batch_and_length(bert, exclude, part_count, left):
    model, traced = bert
    parts = rushlight.split(traced, exclude=exclude)
    check_call(parts, model, **tokens(2, 7, padded=True))
    assert (len(list(parts.children())), left_to_pytorch()) == (part_count, left)
    engine = rushlight.lower(parts)
    for name, part in parts.named_children():
        setattr(parts, name, rushlight.lower(part))
    for each in (parts, engine):
        check_call(each, model, **tokens(1, 1))
        check_call(each, model, **tokens(5, 33, padded=True))


@pytest.mark.usefixtures("gradients_on")
def test_a_resnet_trains_across_its_parts():
    ours, theirs = (torchvision.models.resnet18() for _ in range(2))
    for model in (ours, theirs):
        model.layer3 = model.layer4 = nn.Identity()
        model.fc = nn.Linear(128, 3)
        model.double()
    theirs.load_state_dict(ours.state_dict())
    x = images(2, 16, 16)["x"].double()
    parts = rushlight.split(rushlight.trace(ours, x), exclude=[nn.MaxPool2d, "layer2.0"])
    for each in (parts, theirs):
        each(x).square().sum().backward()
    assert (len(list(parts.children())), count("runs") >= 3) == (5, True)
    assert_same(ours.state_dict(), theirs.state_dict())
    assert_same(*([p.grad for p in model.parameters()] for model in (ours, theirs)))

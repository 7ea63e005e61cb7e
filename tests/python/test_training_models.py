"""Whole models, compiled with fullgraph=True, train as they do in eager PyTorch."""

import copy

import pytest
import torch
import torch.nn.functional as F
import torchvision
import transformers
from torch import nn
from torch.utils._pytree import tree_leaves

import models
import rushlight
from bench.trial import checked_gradient_error

STEPS = 20


pytestmark = pytest.mark.usefixtures("native_training")


def train(model, optimizer, batches, loss_of):
    losses = []
    for step in range(STEPS):
        optimizer.zero_grad()
        loss = loss_of(model, *batches[step % len(batches)])
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def check_training(model, make_optimizer, batches, loss_of, tolerance):
    """Returns the trained model, and its eager twin."""
    twin = copy.deepcopy(model.train())
    fast = rushlight.compile(model, fullgraph=True)
    ours, theirs = (
        train(each, make_optimizer(each.parameters()), batches, loss_of) for each in (fast, twin)
    )
    assert ours == pytest.approx(theirs, rel=tolerance)
    assert theirs[-len(batches)] < 0.7 * theirs[0]  # or the weights would hardly matter
    return model, twin


def test_twenty_steps_of_minilm_follow_eagers_losses():
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        models.MINILM, num_labels=4, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0
    )
    batches = [(models.tokens(4, length, padded=True), torch.randperm(4)) for length in (9, 12)]
    check_training(
        model,
        lambda parameters: torch.optim.AdamW(parameters, lr=1e-4, fused=True),
        batches,
        lambda model, tokens, labels: model(**tokens, labels=labels).loss,
        tolerance=1e-4,
    )


# Rounding flips a ReLU here and there: eager's float32 losses stray 5e-4 from its float64 ones.
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-3), (torch.float64, 1e-9)])
def test_twenty_steps_of_resnet18_follow_eagers_losses(dtype, tolerance):
    batches = [(torch.randn(4, 3, 64, 64).to(dtype), torch.randperm(4)) for _ in range(2)]
    ours, theirs = check_training(
        torchvision.models.resnet18(num_classes=4).to(dtype),
        lambda parameters: torch.optim.SGD(parameters, lr=3e-5),
        batches,
        lambda model, images, labels: F.cross_entropy(model(images), labels),
        tolerance,
    )
    statistics = [list(model.buffers()) for model in (ours, theirs)]
    torch.testing.assert_close(*statistics, rtol=2 * tolerance, atol=2 * tolerance)


def without_dropout(model):
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    return model.train()


def gradients(model, arguments):
    """Of a seeded random weighting of the first output, which leaves no symmetry to hide in."""
    output = model(**arguments)
    output = output.logits if hasattr(output, "logits") else tree_leaves(output)[0]
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    return torch.autograd.grad((output * weights).sum(), list(model.parameters()))


@pytest.mark.parametrize(
    ("name", "sizes", "tolerance"),
    [
        ("distilgpt2", {"padded": True}, 1e-4),
        ("llama", {"padded": True}, 1e-4),
        ("vit", {}, 1e-4),
        ("lstm", {}, 1e-4),
        ("unet", {}, 1e-4),
        ("mobilenet_v2", {}, 2e-2),  # one flipped ReLU moves eager's own by 6e-3
    ],
)
def test_each_parameters_gradient_matches_eagers(name, sizes, tolerance):
    case = models.build(name)
    model, arguments = without_dropout(case.model), case.draw(**sizes)
    ours = gradients(rushlight.compile(model, fullgraph=True), arguments)
    checked_gradient_error(ours, gradients(model, arguments), tolerance)

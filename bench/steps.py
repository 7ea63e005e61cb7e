"""The training workloads: models that return a loss, and what a step of each is held to."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench import workloads
from bench.workloads import Workload

BATCH = 8


@dataclass(frozen=True, kw_only=True)
class Step(Workload):
    """A forward and a backward pass. The model holds its labels, so that it takes one tensor."""

    rivals: tuple[str, ...] = ("eager", "inductor")
    speedup: float = 1.3  # promised over the fastest of them
    bounds_memory: bool = True  # whether it is also promised to take no more than eager's
    tolerance: float = 1e-4  # of the length of each of eager's gradients

    def build(self) -> tuple[nn.Module, Tensor]:
        model, x = super().build()
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.momentum = 0.1  # the default, which make_lifelike has changed
        return model.train(), x


def take_step(model: nn.Module, loss: Callable[[], Tensor]) -> Tensor:
    """Returns the loss, and leaves its gradients in the parameters."""
    model.zero_grad()
    with torch.enable_grad():
        value = loss()
        value.backward()
    return value.detach()


def gradients_of(model: nn.Module) -> list[Tensor | None]:
    return [parameter.grad for parameter in model.parameters()]


class Classifier(nn.Module):
    """A model's cross-entropy on fixed labels."""

    labels: Tensor

    def __init__(self, model: nn.Module, classes: int, batch: int = BATCH) -> None:
        super().__init__()
        self.model = model
        self.register_buffer("labels", torch.randint(classes, (batch,)))

    def forward(self, x: Tensor) -> Tensor:
        output = self.model(x)
        return F.cross_entropy(output if isinstance(output, Tensor) else output.logits, self.labels)


class Burgers(nn.Module):
    """How far a network u(t, x) is from u_t + u u_x = nu u_xx and its boundary conditions."""

    VISCOSITY = 0.01 / math.pi

    edge: Tensor
    edge_values: Tensor

    def __init__(self, width: int = 64, depth: int = 4, edge_points: int = 100) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for inputs in [2] + [width] * (depth - 1):
            layers += nn.Linear(inputs, width), nn.Tanh()
        self.net = nn.Sequential(*layers, nn.Linear(width, 1))
        # u is -sin(pi x) both at t = 0 and on the walls at x = -1 and 1.
        along, zeros = torch.rand(edge_points // 2), torch.zeros(edge_points // 2)
        t, x = torch.cat([zeros, along]), torch.cat([2 * along - 1, torch.randn_like(along).sign()])
        self.register_buffer("edge", torch.stack([t, x], dim=1))
        self.register_buffer("edge_values", -torch.sin(math.pi * x))

    def forward(self, points: Tensor) -> Any:
        points = points.detach().requires_grad_()
        u = self.net(points)[:, 0]
        u_t, u_x = torch.autograd.grad(u.sum(), points, create_graph=True)[0].unbind(1)
        u_xx = torch.autograd.grad(u_x.sum(), points, create_graph=True)[0][:, 1]
        residual = u_t + u * u_x - self.VISCOSITY * u_xx
        return residual.square().mean() + F.mse_loss(self.net(self.edge)[:, 0], self.edge_values)


def minilm() -> nn.Module:
    from transformers import BertConfig, BertForSequenceClassification

    sizes: dict[str, Any] = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
    config = BertConfig(**sizes, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    return Classifier(BertForSequenceClassification(config), config.num_labels)


def resnet18() -> nn.Module:
    return Classifier(workloads.torchvision_model("resnet18"), 1000)


STEPS = {
    step.name: step
    for step in [
        Step(
            "minilm_step",
            f"MiniLM-L6 {BATCH}x64",
            minilm,
            (BATCH, 64),
            workloads.WORKLOADS["minilm"].module,
            takes_tokens=True,
        ),
        # Rounding flips a few ReLUs and maxima, so eager's own gradients are only this good.
        Step(
            "resnet18_step",
            f"ResNet-18, batch {BATCH}",
            resnet18,
            (BATCH, *workloads.IMAGE[1:]),
            "torchvision.models",
            tolerance=2e-2,
        ),
        # Inductor has no double backward.
        Step(
            "physics_step",
            "Burgers 4x64, 2000 points",
            Burgers,
            (2000, 2),
            "torch.nn",
            rivals=("eager",),
            speedup=2.0,
            bounds_memory=False,
        ),
    ]
}

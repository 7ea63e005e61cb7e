"""The workloads: models of the published sizes with seeded random weights, and their inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

IMAGE = (1, 3, 224, 224)
VOCABULARY = 30_000


@dataclass(frozen=True)
class Workload:
    name: str
    title: str
    model: Callable[[], nn.Module]
    shape: tuple[int, ...]
    module: str  # what unpickling the model imports, so that workers can start with it loaded
    takes_tokens: bool = False
    rows: int | None = None  # of a transformer's matmuls; None for other models

    def build(self) -> tuple[nn.Module, Tensor]:
        """The model and its input, the same on every call."""
        torch.manual_seed(0)
        model = self.model().eval()
        if self.takes_tokens:
            return model, torch.randint(VOCABULARY, self.shape)
        return model, torch.randn(self.shape)


class HiddenStates(nn.Module):
    """A Hugging Face model as a function from one tensor to one tensor, which every peer takes."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Any:
        return self.model(x).last_hidden_state


def fit_batch_norms(model: nn.Module, example: Tensor) -> nn.Module:
    """Give a fresh model's batch norms the statistics of `example`, and a scale and shift.

    With the initial ones, a deep net's activations shrink towards denormals, which are slow,
    and its output shows little of what its layers computed.
    """
    model.eval()
    with torch.no_grad():
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
                layer.weight.uniform_(0.5, 1.0)
                layer.bias.normal_(0.5, 0.25)
                layer.momentum = None
                layer.train()
        model(example)
    return model.eval()


def mlp() -> nn.Module:
    return nn.Sequential(
        nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
    )


def bert(**sizes: int) -> nn.Module:
    from transformers import BertConfig, BertModel

    return HiddenStates(BertModel(BertConfig(**sizes), add_pooling_layer=False))


def minilm() -> nn.Module:
    return bert(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)


def gpt2() -> nn.Module:
    from transformers import GPT2Config, GPT2Model

    return HiddenStates(GPT2Model(GPT2Config(use_cache=False)))


def vit() -> nn.Module:
    from transformers import ViTConfig, ViTModel

    return HiddenStates(ViTModel(ViTConfig(), add_pooling_layer=False))


def torchvision_model(name: str) -> nn.Module:
    from torchvision.models import get_model

    return fit_batch_norms(get_model(name), torch.randn(2, *IMAGE[1:]))


def _modeling(family: str) -> str:
    return f"transformers.models.{family}.modeling_{family}"


def _text(
    name: str, title: str, model: Callable[[], nn.Module], family: str, shape: tuple[int, int]
) -> Workload:
    batch, length = shape
    title = f"{title} {batch}x{length}"
    return Workload(name, title, model, shape, _modeling(family), True, batch * length)


def _convolutional(name: str, title: str) -> Workload:
    return Workload(name, title, partial(torchvision_model, name), IMAGE, "torchvision.models")


WORKLOADS = {
    workload.name: workload
    for workload in [
        Workload("mlp", "MLP 64-128-128-10, batch 1", mlp, (1, 64), "torch.nn"),
        _text("minilm", "MiniLM-L6", minilm, "bert", (1, 32)),
        _text("minilm_batch", "MiniLM-L6", minilm, "bert", (16, 128)),
        _text("bert", "BERT-base", bert, "bert", (1, 128)),
        _text("gpt2", "GPT-2 (no head)", gpt2, "gpt2", (1, 128)),
        Workload("vit", "ViT-B/16", vit, IMAGE, _modeling("vit"), rows=197),
        _convolutional("resnet18", "ResNet-18"),
        _convolutional("resnet50", "ResNet-50"),
        _convolutional("mobilenet_v2", "MobileNetV2"),
    ]
}

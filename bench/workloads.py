"""The workloads: models of the published sizes with seeded random weights, and their inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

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
        model = self.model()
        x = torch.randint(VOCABULARY, self.shape) if self.takes_tokens else torch.randn(self.shape)
        return make_lifelike(model, x), x


class HiddenStates(nn.Module):
    """A Hugging Face model as a function from one tensor to one tensor, which every peer takes."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Any:
        return self.model(x).last_hidden_state


@torch.no_grad()
def make_lifelike(model: nn.Module, example: Tensor) -> nn.Module:
    """Make a fresh model more like a trained one, in place, and put it in eval mode.

    Biases and scales leave 0 and 1, which a compiler may drop, and whose loss would not show.
    Batch norms take the statistics of `example`: with the initial ones, a deep net's activations
    shrink towards denormals, and its output shows little of what its layers computed.
    """
    model.eval()
    for parameter in model.parameters():
        if parameter.squeeze().ndim == 1:
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    norms = [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]
    for norm in norms:
        norm.weight.uniform_(0.5, 1.0)
        norm.bias.add_(0.5)
        norm.momentum = None
        norm.train()
    if norms:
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

    return cast("nn.Module", get_model(name))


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

"""The workloads of auto-batching: a module for one example, and examples of differing lengths."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from bench.workloads import VOCABULARY, Workload, make_lifelike, minilm

WIDTH = 256
EXAMPLES, LONGEST = 64, 128
UNEVEN = [10] * 500 + [10_000] + [10] * 500
EVEN = [20] * 1000


class Loop(nn.Module):
    """The specification: one call for each example."""

    def __init__(self, single: nn.Module) -> None:
        super().__init__()
        self.single = single

    def forward(self, examples: list[Tensor]) -> Tensor:
        return torch.stack([self.single(x) for x in examples])


@dataclass(frozen=True, kw_only=True)
class Ragged(Workload):
    """Its shape is that of one row of an example."""

    lengths: Callable[[], list[int]]
    slowness: int  # it takes one round for this many that are asked for

    def build(self) -> tuple[nn.Module, Any]:
        torch.manual_seed(0)
        examples = [
            torch.randint(VOCABULARY, (n,)) if self.takes_tokens else torch.randn(n, *self.shape)
            for n in self.lengths()
        ]
        return Loop(make_lifelike(self.model(), examples[0])), examples


class LSTM(nn.Module):
    """Written by hand. It gives the last state, and its gates are in the order of `nn.LSTM`'s."""

    def __init__(self) -> None:
        super().__init__()
        self.w_x, self.w_h = (nn.Parameter(torch.randn(WIDTH, 4 * WIDTH) / 16) for _ in range(2))
        self.bias = nn.Parameter(torch.zeros(4 * WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        h = c = x.new_zeros(1, WIDTH)
        for t in range(len(x)):
            h, c = lstm_step(x[t : t + 1].mm(self.w_x) + h.mm(self.w_h) + self.bias, c)
        return h[0]


def lstm_step(gates: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    i, f, g, o = gates.chunk(4, dim=1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


class Embedder(nn.Module):
    """The mean of MiniLM's states for one sentence."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = minilm()

    def forward(self, tokens: Tensor) -> Any:
        return self.encoder(tokens[None])[0].mean(dim=0)


class Pooling(nn.Module):
    """Attention pooling of one set of rows."""

    def __init__(self) -> None:
        super().__init__()
        self.project, self.score = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 1)

    def forward(self, x: Tensor) -> Any:
        features = self.project(x - x.mean(dim=0)).tanh()
        return self.score(features)[:, 0].softmax(dim=0) @ features


def log_normal() -> list[int]:
    """The quantiles of a distribution whose mean is 26, shuffled, so that no seed is lucky."""
    normal = torch.special.ndtri((torch.randperm(EXAMPLES) + 0.5) / EXAMPLES)
    lengths: list[int] = torch.exp(2.96 + 0.8 * normal).round().clamp(1, LONGEST).long().tolist()
    return lengths


def both_divisions() -> list[int]:
    return UNEVEN + EVEN


RAGGED = {
    workload.name: workload
    for workload in [
        Ragged("lstm_ragged", "LSTM", LSTM, (WIDTH,), "torch.nn", lengths=log_normal, slowness=2),
        Ragged(
            "minilm_ragged",
            "MiniLM-L6",
            Embedder,
            (),
            "transformers.models.bert.modeling_bert",
            takes_tokens=True,
            rows=26 * EXAMPLES,
            lengths=log_normal,
            slowness=4,
        ),
        Ragged(
            "pooling_ragged",
            "Attention pooling",
            Pooling,
            (WIDTH,),
            "torch.nn",
            lengths=both_divisions,
            slowness=2,
        ),
    ]
}

"""Attention pooling tells rings from crosses and discs, in sets of 20 to 200 points."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader

import rushlight

SHAPES = ["ring", "cross", "disc"]


def draw(shape: int) -> Tensor:
    count = int(torch.randint(20, 201, ()))
    radius = torch.ones(count) if SHAPES[shape] == "ring" else torch.rand(count).sqrt()
    turn = torch.randint(4, (count,)) / 4 if SHAPES[shape] == "cross" else torch.rand(count)
    points = torch.view_as_real(torch.polar(radius, 2 * math.pi * turn))
    return points + 0.03 * torch.randn(count, 2) + torch.randn(2)


class Classifier(nn.Module):
    def __init__(self, width: int = 32, heads: int = 4) -> None:
        super().__init__()
        self.encode = nn.Sequential(nn.Linear(2, width), nn.ReLU(), nn.Linear(width, width))
        self.score = nn.Linear(width, heads)
        self.head = nn.Linear(heads * width, len(SHAPES))

    def forward(self, points: Tensor) -> Any:
        """From one set, `[count, 2]`, to a score for each shape."""
        features = self.encode(points - points.mean(dim=0)).relu()
        attention = self.score(features).softmax(dim=0)
        return self.head((attention.T @ features).flatten())


def batches(count: int) -> DataLoader[Any]:
    sets: Any = [(draw(index % len(SHAPES)), index % len(SHAPES)) for index in range(count)]
    return DataLoader(sets, 32, shuffle=True, collate_fn=rushlight.BatchTensor.collate_fn)


def main(epochs: int = 10) -> float:
    """Returns the share of unseen sets that it gets right."""
    torch.manual_seed(0)
    model = rushlight.batch(Classifier(), fullgraph=True)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    training = batches(500)
    for epoch in range(1, epochs + 1):
        for points, shapes in training:
            loss = F.cross_entropy(model(points).data, shapes)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        print(f"epoch {epoch:2}  loss {loss.item():.3f}")

    right = torch.cat([model(points).data.argmax(1) == shapes for points, shapes in batches(200)])
    accuracy = right.float().mean().item()
    print(f"It gets {accuracy:.0%} of 200 unseen sets right.")
    return accuracy


if __name__ == "__main__":
    main()

"""Train a small network on lazy tensors, with an optimiser, a schedule and gradient clipping.

The loop is ordinary PyTorch. Each step is recorded, and runs as one native program.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import rushlight
from rushlight import lazy

CLASSES, POINTS, BATCH, STEPS = 5, 4096, 256, 600


def spirals() -> tuple[Tensor, Tensor]:
    labels, radius = torch.randint(CLASSES, (POINTS,)), torch.rand(POINTS) + 0.1
    angle = 2 * torch.pi * labels / CLASSES + 5 * radius + 0.15 * torch.randn(POINTS)
    return radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1), labels


def main() -> None:
    torch.manual_seed(0)
    points, labels = map(lazy.wrap, spirals())
    layers = nn.Linear(2, 256), nn.GELU(), nn.Linear(256, 256), nn.GELU(), nn.Linear(256, CLASSES)
    model = lazy.wrap(nn.Sequential(*layers))
    optimiser = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.02, total_steps=STEPS)

    for step in range(STEPS):
        start = step * BATCH % POINTS
        optimiser.zero_grad()
        loss = F.cross_entropy(model(points[start : start + BATCH]), labels[start : start + BATCH])
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        schedule.step()
        lazy.sync()
        if step % 100 == 0:
            print(f"step {step:3}: loss {loss:.3f}")

    accuracy = (model(points).argmax(1) == labels).float().mean()
    print(f"accuracy {accuracy:.1%}\n\n{lazy.report()}\n\n{rushlight.counters()}")


if __name__ == "__main__":
    main()

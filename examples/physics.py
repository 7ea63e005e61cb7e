"""A physics-informed network learns the heat equation, from a loss that holds second derivatives.

A rod starts at u = sin(pi x), its ends stay at 0, and u_t = k u_xx. No solution is ever shown.
"""

import math
import time

import torch
from torch import Tensor, nn

import rushlight

DIFFUSIVITY = 0.1
POINTS = 1000


def derivative(y: Tensor, x: Tensor) -> Tensor:
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


class Rod(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)
        )

    def temperature(self, t: Tensor, x: Tensor) -> Tensor:
        """Whatever the network gives, this is right at the start and at both ends."""
        correction: Tensor = self.net(torch.stack([t, x], dim=1))[:, 0]
        return torch.sin(math.pi * x) + t * x * (1 - x) * correction

    def forward(self, t: Tensor, x: Tensor) -> Tensor:
        """The equation's mean squared residual at these points."""
        u = self.temperature(t, x)
        u_t, u_xx = derivative(u, t), derivative(derivative(u, x), x)
        return (u_t - DIFFUSIVITY * u_xx).square().mean()


def main(steps: int = 1000) -> float:
    """Returns the largest difference from the exact solution."""
    torch.manual_seed(0)
    rod = rushlight.compile(Rod(), fullgraph=True)
    optimizer = torch.optim.Adam(rod.parameters(), lr=1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    start = time.perf_counter()
    for step in range(1, steps + 1):
        t, x = (torch.rand(POINTS, requires_grad=True) for _ in range(2))
        loss = rod(t, x)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % 100 == 0:
            print(f"step {step:4}  loss {loss.item():.1e}  {time.perf_counter() - start:4.1f} s")

    t, x = torch.rand(2, POINTS)
    exact = torch.exp(-DIFFUSIVITY * math.pi**2 * t) * torch.sin(math.pi * x)
    error = (rod.temperature(t, x) - exact).abs().max().item()
    print(f"The network is within {error:.0e} of the exact solution.")
    return error


if __name__ == "__main__":
    main()

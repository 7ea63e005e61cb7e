"""Newton's method solves Kepler's equation for many orbits, each in as many steps as it needs."""

import math

import torch
from torch import Tensor

import rushlight


@rushlight.batch(in_dims=0, fullgraph=True)
def solve(mean_anomaly: Tensor, eccentricity: Tensor) -> tuple[Tensor, int]:
    """The angle for which `angle - eccentricity * sin(angle) == mean_anomaly`, and the steps."""
    angle = mean_anomaly if eccentricity < 0.8 else torch.full_like(mean_anomaly, math.pi)
    steps = 0
    while steps < 50:
        residual = angle - eccentricity * angle.sin() - mean_anomaly
        change = residual / (1 - eccentricity * angle.cos())
        angle = angle - change
        steps += 1
        if change.abs() < 1e-12:
            break
    return angle, steps


def main(orbits: int = 100_000) -> tuple[float, float]:
    """Returns the largest residual, and the largest relative error of a derivative."""
    torch.manual_seed(0)
    mean_anomaly = (2 * math.pi * torch.rand(orbits, dtype=torch.float64)).requires_grad_()
    eccentricity = 0.99 * torch.rand(orbits, dtype=torch.float64)

    angles, steps = (each.data for each in solve(mean_anomaly, eccentricity))
    for count, total in enumerate(steps.bincount().tolist()):
        if total:
            print(f"{total:6} orbits took {count:2} steps")

    angles.sum().backward()  # through each orbit's own steps
    residual = (angles - eccentricity * angles.sin() - mean_anomaly).abs().max().item()
    error = (mean_anomaly.grad * (1 - eccentricity * angles.cos()) - 1).abs().max().item()
    print(f"The equation holds to {residual:.0e}, and the derivatives are right to {error:.0e}.")
    return residual, error


if __name__ == "__main__":
    main()

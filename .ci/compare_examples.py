"""Checks what the C and Fortran examples printed or saved against eager PyTorch."""

import sys
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from safetensors.torch import load_file

sys.path.insert(0, str(Path(__file__).parents[1]))

import rushlight
from examples.c.save_classifier import Classifier
from examples.fortran.save_potential import CUTOFF, make_potential


def compare_classes(folder: Path) -> None:
    lines = [line.split(maxsplit=1) for line in (folder / "classes.txt").read_text().splitlines()]
    eager = Classifier().eval()(torch.tensor(np.array(Image.open(folder / "cat.ppm"))))
    names = [timm.data.ImageNetInfo().index_to_description(int(i)) for i in eager["classes"]]
    assert [name for _, name in lines] == names, names
    assert "cat" in names[0], names
    np.testing.assert_allclose([float(chance) for chance, _ in lines], eager["chances"], atol=2e-5)


def compare_steps(folder: Path) -> None:
    """Takes the steps that dynamics.f90 takes."""
    printed = np.loadtxt(folder / "steps.txt", skiprows=1)
    potential, dt = make_potential(), 0.05
    grid = torch.arange(4, dtype=torch.float64)
    positions = 1.1 * torch.cartesian_prod(grid, grid, grid).flip(1)
    velocities = torch.outer(torch.arange(1, 65) ** 2, torch.arange(1, 4)).double().sin()

    def evaluate() -> tuple[int, torch.Tensor, torch.Tensor]:
        near = (positions[:, None] - positions).norm(dim=2) < CUTOFF
        edges = near.fill_diagonal_(False).nonzero()
        result = potential(positions, edges)
        return len(edges), result["energy"], result["forces"]

    expected = []
    *_, forces = evaluate()
    for step in range(1, 11):
        velocities += dt / 2 * forces
        positions += dt * velocities
        edges, energy, forces = evaluate()
        velocities += dt / 2 * forces
        total = energy + velocities.square().sum() / 2
        expected.append([step, edges, energy, total, forces.abs().max()])
    np.testing.assert_allclose(printed, expected, rtol=0, atol=1e-11)
    assert np.diff(printed[:, 1]).all(), "the count of edges should change at each step"


def compare_trained(folder: Path) -> None:
    """Runs the network that train.c saved, as an engine and from its weights."""
    weights = load_file(folder / "spirals.rush")
    points = eager = torch.randn(7, 2, generator=torch.Generator().manual_seed(0))
    for layer in (1, 2, 3):
        eager = (eager.relu() if layer > 1 else eager) @ weights[f"w{layer}"] + weights[f"b{layer}"]
    scores = rushlight.load(folder / "spirals.rush")(points)
    torch.testing.assert_close(scores, eager, rtol=1e-5, atol=1e-4)


if __name__ == "__main__":
    with torch.no_grad():
        compare_classes(Path(sys.argv[1]))
        compare_steps(Path(sys.argv[1]))
        compare_trained(Path(sys.argv[1]))

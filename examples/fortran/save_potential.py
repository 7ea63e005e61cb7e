"""Saves a small graph network as an engine that gives dynamics.f90 its energy and forces."""

import argparse
import math
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.export import Dim

import rushlight

CUTOFF = 2.0
WIDTH = 16


def dense() -> nn.Module:
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.SiLU(), nn.Linear(WIDTH, WIDTH))


class Potential(nn.Module):
    """Two rounds of messages between atoms. The weights are random; a real one would be trained."""

    def __init__(self) -> None:
        super().__init__()
        self.centres = nn.Buffer(torch.linspace(0, CUTOFF, WIDTH))
        self.embedding = nn.Parameter(torch.randn(WIDTH))
        self.filters = nn.ModuleList([dense(), dense()])
        self.updates = nn.ModuleList([dense(), dense()])
        self.readout = nn.Linear(WIDTH, 1)

    def energy(self, positions: Tensor, edges: Tensor) -> Tensor:
        senders, receivers = edges[:, 0], edges[:, 1]
        distances = (positions[senders] - positions[receivers]).square().sum(1, keepdim=True).sqrt()
        basis = torch.exp(-4 * (distances - self.centres) ** 2)
        fade = (torch.cos(distances * (math.pi / CUTOFF)) + 1) / 2  # so edges come and go smoothly
        atoms = self.embedding.expand(positions.shape[0], WIDTH)
        for filter_, update in zip(self.filters, self.updates, strict=True):
            messages = atoms[senders] * filter_(basis) * fade
            atoms = atoms + update(torch.zeros_like(atoms).index_add(0, receivers, messages))
        total: Tensor = self.readout(atoms).sum()
        return total

    def forward(self, positions: Tensor, edges: Tensor) -> dict[str, Tensor]:
        with torch.enable_grad():
            positions = positions.detach().requires_grad_()
            energy = self.energy(positions, edges)
            (gradient,) = torch.autograd.grad(energy, positions)
        return {"energy": energy.detach(), "forces": -gradient}


def make_potential() -> nn.Module:
    torch.manual_seed(0)
    return Potential().double().requires_grad_(False)


def main(path: Path) -> None:
    example = {
        "positions": torch.rand(4, 3, dtype=torch.float64),
        "edges": torch.tensor([[0, 1], [1, 0], [1, 2], [2, 1], [2, 3], [3, 2]]),
    }
    sizes = {"positions": {0: Dim("atoms", min=1)}, "edges": {0: Dim("pairs", min=0)}}
    traced = rushlight.trace(make_potential(), example, dynamic_shapes=sizes)
    rushlight.lower(traced, fullgraph=True).save(path, metadata={"cutoff": str(CUTOFF)})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", type=Path)
    main(parser.parse_args().engine)

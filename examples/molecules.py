"""A graph network learns the forces in molecules of 3 to 12 atoms, as its energy's gradient.

The code sees one molecule, so there is no batch index and no shifting of the atoms' numbers.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import rushlight

CUTOFF, WIDTH = 2.5, 32


def bonds(positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The two atoms and the length of each pair that is nearer than the cutoff."""
    squares = (positions[:, None] - positions).square().sum(dim=2)
    first, second = ((squares > 0) & (squares < CUTOFF**2)).nonzero().unbind(dim=1)
    return first, second, (positions[first] - positions[second]).norm(dim=1)


def morse_energy(positions: Tensor) -> Tensor:
    """The truth that the network is to find."""
    *_, lengths = bonds(positions)
    return ((1 - torch.exp(1.2 - lengths)).square() - 1).sum() / 2


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.centres = nn.Buffer(torch.linspace(0, CUTOFF, WIDTH))
        self.filters = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))
        self.updates = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))
        self.readout = nn.Linear(WIDTH, 1, bias=False)

    def forward(self, positions: Tensor) -> Tensor:
        """One molecule's energy."""
        first, second, lengths = bonds(positions)
        basis = torch.exp(-8 * (lengths[:, None] - self.centres).square())
        atoms = positions.new_ones(len(positions), WIDTH)
        for to_filter, update in zip(self.filters, self.updates, strict=True):
            messages = to_filter(basis) * atoms[second]
            atoms = atoms + F.silu(
                update(torch.zeros_like(atoms).index_add(0, first, messages) / 4)
            )
        energy: Tensor = self.readout(atoms).sum()
        return energy


@rushlight.batch(fullgraph=True)
def forces(energy: Callable[[Tensor], Tensor], positions: Tensor) -> Tensor:
    positions = positions.detach().requires_grad_()
    return -torch.autograd.grad(energy(positions), positions, create_graph=True)[0]


def molecules(count: int) -> rushlight.BatchTensor:
    """Atoms near some of the sites of a lattice."""
    sites = 1.2 * torch.cartesian_prod(torch.arange(3.0), torch.arange(2.0), torch.arange(2.0))
    chosen = [sites[torch.randperm(12)[:size]] for size in torch.randint(3, 13, (count,))]
    return rushlight.BatchTensor([each + 0.1 * torch.randn_like(each) for each in chosen])


def main(steps: int = 300) -> float:
    """Returns the error of the forces in unseen molecules, over the size of those forces."""
    torch.manual_seed(0)
    network = Network()
    optimizer = torch.optim.Adam(network.parameters(), lr=5e-3)

    def relative_error(batch: rushlight.BatchTensor) -> Tensor:
        truth: Tensor = forces(morse_energy, batch).values.detach()
        found: Tensor = forces(network, batch).values
        return (found - truth).square().mean() / truth.square().mean()

    for step in range(1, steps + 1):
        loss = relative_error(molecules(32))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 50 == 0:
            print(f"step {step:3}  loss {loss.item():.4f}")

    error = relative_error(molecules(200)).sqrt().item()
    print(f"The forces in 200 unseen molecules are right to {error:.0%}.")
    return error


if __name__ == "__main__":
    main()

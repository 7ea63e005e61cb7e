"""Random programs of views, writes and syncs give the same tensors lazily as eagerly."""

import random

import pytest
import torch

from checks import left_to_pytorch
from rushlight import lazy


def random_view(x, draw):
    axis = draw.randrange(x.dim())
    size = x.shape[axis]
    start = draw.randrange(size)
    return draw.choice(
        [
            lambda: x.permute(draw.sample(range(x.dim()), x.dim())),
            lambda: x.transpose(axis, 0)[start :: draw.randint(1, 3)],
            lambda: x.narrow(axis, start, draw.randint(1, size - start)),
            lambda: x.select(axis, start).unsqueeze(-1),
            lambda: x.reshape(-1, size),
            lambda: x.diagonal() if x.dim() > 1 else x[None],
            lambda: x.unfold(axis, start + 1, start + 1) if x.dim() < 5 else x,
        ]
    )()


def run(seed, convert):
    draw = random.Random(seed)
    tensors = [convert(torch.arange(60.0).reshape(3, 4, 5))]
    for step in range(25):
        x, kind = draw.choice(tensors), draw.randrange(8)
        if kind < 3:
            tensors.append(random_view(x, draw))
        elif kind == 3:
            tensors.append(x * 2 - x.flatten().unfold(0, x.numel(), 1).sum())
        elif kind == 4:
            x.add_(step)
        elif kind == 5:
            x.copy_(x.flip(0) % 7)
        elif kind == 6:
            x.flatten().expand(2, -1).sum().item()
        else:
            tensors.pop(draw.randrange(len(tensors))) if tensors[1:] else lazy.sync()
    return tensors


@pytest.mark.parametrize("seed", range(60))
def test_a_random_program_matches_eager(seed):
    for actual, expected in zip(run(seed, lazy.wrap), run(seed, torch.clone), strict=True):
        torch.testing.assert_close(actual.cpu(), expected)
        moving = [axis for axis, size in enumerate(expected.shape) if size > 1]
        assert [actual.stride(axis) for axis in moving] == [
            expected.stride(axis) for axis in moving
        ]
    assert left_to_pytorch() == {}

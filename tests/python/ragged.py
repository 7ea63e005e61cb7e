"""Ragged examples, and the comparison of a batch with a list of them."""

import torch

from rushlight import BatchTensor


def examples_of(*shapes, **options):
    return [torch.randn(shape, **options) for shape in shapes]


def rows(*lengths, width=4):
    return BatchTensor(examples_of(*((n, width) for n in lengths)), dims=(True, False))


def assert_holds(batch, examples, **tolerances):
    assert isinstance(batch, BatchTensor)
    torch.testing.assert_close(list(batch.unbind()), list(examples), **tolerances)

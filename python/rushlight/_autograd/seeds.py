"""Gradients that autograd hands a node in some other form than plain strided memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch._C import _has_storage
from torch._C._functorch import is_legacy_batchedtensor

from rushlight._errors import UnsupportedError

Gradients = Sequence[Tensor | None]


def is_plain(seed: Tensor) -> bool:
    return _has_storage(seed) and not (seed.is_neg() or seed._is_zerotensor())


def run_on_plain(backward: Callable[[Gradients], Gradients], seeds: Gradients) -> Gradients:
    """Call `backward` on the same values in plain tensors, once for each example of a batch."""
    if any(seed is not None and is_legacy_batchedtensor(seed) for seed in seeds):
        return _run_each(backward, seeds)
    return backward([seed if seed is None else _made_plain(seed) for seed in seeds])


def _made_plain(seed: Tensor) -> Tensor:
    if is_plain(seed):
        return seed
    plain = seed.clone() if seed.layout == torch.strided else seed.to_dense()
    if not is_plain(plain):
        raise UnsupportedError(
            "a compiled backward pass cannot run under torch.vmap or another transform; "
            "torch.autograd.grad(is_grads_batched=True) takes a batch of gradients"
        )
    return plain


def _run_each(backward: Callable[[Gradients], Gradients], seeds: Gradients) -> Gradients:
    """For `is_grads_batched`, and so for `jacobian` and `hessian` with `vectorize`."""
    level = torch._C._vmapmode_increment_nesting() - 1
    torch._C._vmapmode_decrement_nesting()
    batches = [
        seed if seed is None else torch._remove_batch_dim(seed, level, 1, 0) for seed in seeds
    ]
    size = max(len(batch) for batch in batches if batch is not None)
    examples = [
        backward([seed if seed is None else _made_plain(seed[i % len(seed)]) for seed in batches])
        for i in range(size)
    ]
    columns = (
        [each for each in column if each is not None] for column in zip(*examples, strict=True)
    )
    return [
        torch._add_batch_dim(torch.stack(column), 0, level) if column else None
        for column in columns
    ]

"""The one table from ATen's operators to core operators."""

from collections.abc import Callable
from typing import Any

import torch

from rushlight._aten import (
    activations,
    attention,
    convolution,
    copies,
    factories,
    indexing,
    losses,
    matmul,
    norms,
    pointwise,
    pooling,
    random,
    recurrent,
    reductions,
    views,
)
from rushlight._aten.table import Row, merge

ROWS: dict[str, Row] = merge(
    activations.rows,
    attention.rows,
    convolution.rows,
    copies.rows,
    factories.rows,
    indexing.rows,
    losses.rows,
    matmul.rows,
    norms.rows,
    pointwise.rows,
    pooling.rows,
    random.rows,
    recurrent.rows,
    reductions.rows,
    views.rows,
)


def decomposition(operator: Any) -> Callable[..., Any] | None:
    """PyTorch's own Python decomposition of an operator that has no row.

    Some import SymPy or Dynamo when first used, which takes a second. Common operators have rows.
    """
    if operator.namespace != "aten" or torch.Tag.nondeterministic_seeded in operator.tags:
        return None
    return torch._decomp.decomposition_table.get(operator)

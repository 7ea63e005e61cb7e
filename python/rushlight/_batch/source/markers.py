"""What a variable or a list may hold in rewritten code, besides the user's own values."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from rushlight._ir.values import Value

# The contents of a variable that has none.
UNBOUND: Any = object()

# The result of a function that has not returned yet, which nothing reads.
UNSET: Any = object()


@dataclass(eq=False)
class Lost:
    """What no region could pass on. That matters only if it is read."""

    reason: str


@dataclass(eq=False)
class Perhaps:
    """A value that only some examples have. The others have `otherwise`, such as None."""

    is_there: Value
    item: Any
    otherwise: Any


@dataclass(eq=False)
class Block:
    """Any number of a list's items, stacked."""

    rows: torch.Tensor
    kind: type | None  # if they are Python's numbers
    is_read: bool = False

    def read(self) -> torch.Tensor:
        self.is_read = True
        return self.rows

"""Which objects in arguments and results are taken apart, and naming what is found in them."""

from __future__ import annotations

import types
from collections import deque
from typing import Any

import torch

from rushlight._capture import kinds
from rushlight._capture.symbolic import SYMBOLIC_TYPES

_WHOLE = (torch.nn.Module, type, types.ModuleType, set, deque, *SYMBOLIC_TYPES)


def is_record(value: Any) -> bool:
    """Whether an object is no more than its attributes, as a dataclass is."""
    kind = type(value)
    return (
        kinds.is_transparent(kind)
        and not kinds.is_opaque(kind)
        and not isinstance(value, _WHOLE)
        and not kinds.is_plain(value)
    )


def unique(name: str, taken: set[str]) -> str:
    """Take the name, with a number after it if need be."""
    found, count = name, 1
    while found in taken:
        count += 1
        found = f"{name}_{count}"
    taken.add(found)
    return found

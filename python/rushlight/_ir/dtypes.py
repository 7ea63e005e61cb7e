"""The dtypes that the graph has."""

import torch

# In the order of rush_dtype.
DTYPES = (
    torch.bool,
    torch.uint8,
    torch.int8,
    torch.int16,
    torch.int32,
    torch.int64,
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
)

CODES = {dtype: code for code, dtype in enumerate(DTYPES)}


def widened(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which PyTorch does arithmetic on this one."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype

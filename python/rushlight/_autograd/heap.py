"""Keeps the pages that one call frees, so that the next need not fault them in."""

import torch

# glibc takes no note of a block of 32 MiB or more.
_LARGEST_NOTED_BLOCK = 31 << 20


def keep_pages(size: int) -> None:
    """Ask the heap to hold on to `size` bytes once they are free, as far as it will.

    glibc returns free memory to the system once there is twice the largest block that it has seen
    freed. So free one, untouched. Unlike `mallopt`, this leaves a user's own settings in force.
    """
    torch.empty(min(size, _LARGEST_NOTED_BLOCK), dtype=torch.uint8, device="cpu")

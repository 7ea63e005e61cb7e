"""NumPy arrays as arguments and results. NumPy is imported only once there are any."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from rushlight._errors import ArgumentError, UnsupportedError

# In the order of rush_dtype.
DTYPE_NAMES = (
    *("bool", "uint8", "int8", "int16", "int32", "int64"),
    *("float16", "bfloat16", "float32", "float64"),
)

NO_BFLOAT16 = "the function gives a bfloat16 tensor, and NumPy has no such dtype"


def is_array(value: object) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.ndarray)


def empty(shape: tuple[int, ...], _strides: tuple[int, ...], *, dtype: str) -> Any:
    """Programs that give no gradients ask only for row-major tensors."""
    import numpy as np

    if dtype == "bfloat16":
        raise UnsupportedError(NO_BFLOAT16)
    return np.empty(shape, dtype)


def repeats_elements(shape: Sequence[int], strides: Sequence[int]) -> bool:
    if 0 not in strides or 0 in shape:
        return False
    return any(size > 1 and not step for size, step in zip(shape, strides, strict=True))


def readable(array: Any, name: str, *, is_written: bool) -> Any:
    """The array, or a copy if native code cannot read it where it lies."""
    if not is_array(array):
        raise ArgumentError(f"argument '{name}' is a {type(array).__name__}, and no NumPy array")
    if hasattr(array, "mask"):
        raise ArgumentError(f"argument '{name}' is a masked array, whose mask would be ignored")
    dtype = array.dtype
    if dtype.char not in "?Bbhilqefd":
        raise ArgumentError(f"argument '{name}' has the dtype {dtype}, which is not supported")
    is_plain = dtype.isnative and array.flags.aligned
    if is_written and (
        repeats_elements(array.shape, array.strides) or not (is_plain and array.flags.writeable)
    ):
        raise ArgumentError(
            f"the function writes to '{name}', which must be writeable, aligned, not broadcast, "
            "and in this machine's byte order"
        )
    return array if is_plain else array.astype(dtype.newbyteorder("="))

"""A compiler and runtime for PyTorch models that is ready in milliseconds."""

import torch  # noqa: F401 - first, so that the extension shares PyTorch's OpenMP runtime

from rushlight._compile import compile
from rushlight._counters import counters, reset_counters
from rushlight._engine.spec import TensorSpec
from rushlight._errors import Error, Warning
from rushlight._explain import explain
from rushlight._native import VERSION as __version__  # noqa: N811
from rushlight._trace.trace import trace

__all__ = [
    "Error",
    "TensorSpec",
    "Warning",
    "__version__",
    "compile",
    "counters",
    "explain",
    "reset_counters",
    "trace",
]

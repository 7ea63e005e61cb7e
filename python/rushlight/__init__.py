"""A compiler and runtime for PyTorch models that is ready in milliseconds."""

import typing as _typing

try:
    import torch  # noqa: F401 - first, so that the extension shares PyTorch's OpenMP runtime
except ImportError as _missing:
    from rushlight._engine.files import load
    from rushlight._without_torch import start as _start

    globals()["__getattr__"] = _start(globals(), _missing)
else:
    from rushlight._batch.tensor import BatchTensor
    from rushlight._compile import compile
    from rushlight._deferred import defer as _defer

    _defer(globals())

from rushlight._counters import counters, reset_counters
from rushlight._engine.spec import TensorSpec
from rushlight._errors import Error, Warning
from rushlight._native import VERSION as __version__  # noqa: N811

if _typing.TYPE_CHECKING:
    from rushlight import lazy, testing
    from rushlight._batch.blueprints import to_batch
    from rushlight._batch.function import batch
    from rushlight._engine.lowering import lower
    from rushlight._explain import explain
    from rushlight._precision.report import precision_report
    from rushlight._split.module import split
    from rushlight._trace.trace import trace

__all__ = [
    "BatchTensor",
    "Error",
    "TensorSpec",
    "Warning",
    "__version__",
    "batch",
    "compile",
    "counters",
    "explain",
    "lazy",
    "load",
    "lower",
    "precision_report",
    "reset_counters",
    "split",
    "testing",
    "to_batch",
    "trace",
]

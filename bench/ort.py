"""ONNX Runtime at its best settings. It is apart from `peers` so as not to import PyTorch."""

from pathlib import Path
from typing import Any


def create_session(path: Path, threads: int) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.log_severity_level = 4  # errors arrive as exceptions
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])

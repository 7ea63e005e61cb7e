"""Rushlight's benchmark: nine workloads beside eager, Inductor, ONNX Runtime and OpenVINO."""

import os

# Both would otherwise report to their makers as soon as they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")

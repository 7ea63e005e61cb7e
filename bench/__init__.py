"""Rushlight's benchmark: inference and training beside eager, Inductor and other runtimes."""

import os

# Both would otherwise report to their makers as soon as they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")

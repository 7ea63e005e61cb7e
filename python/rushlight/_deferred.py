"""The public names that are imported at their first use, so that `compile` does not wait."""

import importlib
from typing import Any

_HOMES = {
    "batch": "_batch.function",
    "explain": "_explain",
    "load": "_engine.files",
    "lower": "_engine.lowering",
    "precision_report": "_precision.report",
    "split": "_split.module",
    "to_batch": "_batch.blueprints",
    "trace": "_trace.trace",
}
_MODULES = ("lazy", "testing")


def defer(package: dict[str, Any]) -> None:
    def find(name: str) -> Any:
        if name in _MODULES:
            return importlib.import_module(f"rushlight.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'rushlight' has no attribute {name!r}")
        package[name] = getattr(importlib.import_module(f"rushlight.{_HOMES[name]}"), name)
        return package[name]

    package["__getattr__"] = find
    package["__dir__"] = lambda: sorted({*package, *_HOMES, *_MODULES})

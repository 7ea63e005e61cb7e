"""What all that runs a blueprint says of itself."""

from __future__ import annotations

import math
import sys
from typing import Any

from rushlight import _native
from rushlight._engine.arrays import DTYPE_NAMES
from rushlight._engine.blueprint import Role
from rushlight._engine.caller import Caller
from rushlight._engine.graph import Graph
from rushlight._engine.spec import TensorSpec

_Typed = tuple[str, int, tuple[int, ...]]  # a name, a dtype and a shape


class Dim:
    """A size that varies, where there is no PyTorch to describe it."""

    def __init__(self, name: str, least: int, most: float) -> None:
        self.__name__, self.min, self.max = name, least, most

    def __repr__(self) -> str:
        return f"Dim({self.__name__!r}, min={self.min}, max={self.max})"


def _dim(text: str, least: int, most: int | None) -> Any:
    torch = sys.modules.get("torch")
    if torch is None:
        return Dim(text, least, math.inf if most is None else most)
    dim = torch.export.Dim("size", min=least, max=most)
    dim.__name__ = text  # it may be an expression, which the constructor would not take
    return dim


def _dtype(code: int) -> Any:
    name = DTYPE_NAMES[code]
    if torch := sys.modules.get("torch"):
        return getattr(torch, name)
    import numpy as np

    return name if name == "bfloat16" else np.dtype(name)


class Described:
    _runner: Caller

    @property
    def graph(self) -> Graph:
        """What this computes, before it is optimised."""
        return Graph(self._runner.executable.blueprint, self._runner.named_weights)

    @property
    def input_specs(self) -> tuple[TensorSpec, ...]:
        """The tensors among the arguments. A nested one is named by its path."""
        return self._specs(self._arguments())

    @property
    def output_specs(self) -> tuple[TensorSpec, ...]:
        """The tensors in the result. A size that varies is a Dim named by its formula."""
        return self._specs(self._results())

    def _arguments(self) -> list[_Typed]:
        blueprint = self._runner.executable.blueprint
        inputs = zip(blueprint.inputs, blueprint.graph.inputs(), strict=True)
        return [(each.name, *node[1:]) for each, node in inputs if each.role is Role.ARGUMENT]

    def _results(self) -> list[_Typed]:
        blueprint = self._runner.executable.blueprint
        outputs = zip(blueprint.outputs, blueprint.graph.outputs(), strict=True)
        return [(each.name, *node[1:]) for each, node in outputs if each.writes is None]

    def _size(self, dim: int) -> tuple[str, int, int | None]:
        return _native.describe_size(self._runner.executable.blueprint.graph, dim)

    def _specs(self, tensors: list[_Typed]) -> tuple[TensorSpec, ...]:
        def size(dim: int) -> Any:
            text, least, most = self._size(dim)
            return least if least == most else _dim(text, least, most)

        return tuple(
            TensorSpec(tuple(map(size, shape)), _dtype(dtype), name=name)
            for name, dtype, shape in tensors
        )

    def _outline(self) -> str:
        """Such as "(x: float32[batch, 4]) -> (output: float32[batch])"."""

        def spell(name: str, dtype: int, shape: tuple[int, ...]) -> str:
            return f"{name}: {DTYPE_NAMES[dtype]}[{', '.join(self._size(d)[0] for d in shape)}]"

        sides = (self._arguments(), self._results())
        return " -> ".join(f"({', '.join(spell(*each) for each in side)})" for side in sides)

"""The `graph` of a traced module or an engine."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from rushlight._engine.blueprint import Blueprint


class Graph:
    """What the module computes, before it is optimised."""

    def __init__(self, blueprint: Blueprint, weights: Callable[[], Mapping[str, Any]]) -> None:
        self._blueprint = blueprint
        self._weights = weights  # the present values, by name

    def to_text(self) -> str:
        """Return the text form, without the elements of large constants."""
        return self._blueprint.graph.to_text(True)

    def to_dot(self) -> str:
        """Return a picture in Graphviz's language. A notebook shows it inline."""
        from rushlight._engine.dot import Dot

        blueprint = self._blueprint
        return Dot(blueprint.graph.to_dot(tuple(output.name for output in blueprint.outputs)))

    def __repr__(self) -> str:
        return self.to_text()

"""The `graph` of a traced module or an engine."""

from __future__ import annotations

from rushlight._engine.blueprint import Blueprint


class Graph:
    """What the module computes, before it is optimised."""

    def __init__(self, blueprint: Blueprint) -> None:
        self._blueprint = blueprint

    def to_text(self) -> str:
        """Return the text form, without the elements of large constants."""
        return self._blueprint.graph.to_text(True)

    def __repr__(self) -> str:
        return self.to_text()

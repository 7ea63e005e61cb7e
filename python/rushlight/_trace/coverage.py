"""Telling the user, while tracing, of sizes that were asked for and are not served."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator

from rushlight import _native
from rushlight._errors import ArgumentError, Error
from rushlight._ir.sizes import hint
from rushlight._trace.shapes import Symbol, Symbols


def _cause(text: str, origin: str | None) -> str:
    return f"{text}, in {origin}" if origin else text


def check_not_pinned(graph: _native.Graph, symbols: Symbols) -> None:
    for name, symbol in symbols.by_name.items():
        if symbol.kind != "AUTO" and isinstance(symbol.size + 0, int):
            naming = [g for g in graph.guards() if re.search(rf"\b{re.escape(name)}\b", g[0])]
            raise ArgumentError(
                f"{symbol.where} cannot be the Dim {name!r}: the function holds for its size of "
                f"{symbol.size} alone, since it needs "
                + ("; ".join(_cause(*guard) for guard in naming[-2:]) or "that")
            )


def _likely_gaps(symbol: Symbol) -> list[int]:
    """Near the example and the ends. Nobody asks for 0 by leaving `min` out."""
    (least, most), example = symbol.bounds, hint(symbol.size)
    ends = (least, least + 1) if most is None else (least, least + 1, most - 1, most)
    sizes = {*ends, example - 1, example + 1}
    return sorted(n for n in sizes if n >= max(least, 1) and (most is None or n <= most))


def gaps(graph: _native.Graph, symbols: Symbols) -> Iterator[str]:
    """A warning for each named Dim of which a guard is seen to rule out some size."""
    origins = dict(graph.guards())
    if not origins:
        return
    sizes = graph.compile((), (), False)

    def broken(place: int, size: int) -> str | None:
        values = graph.hints()
        numbers = memoryview(values).cast("q")
        for other in range(len(symbols.by_name), len(numbers)):
            numbers[other] = -1
        numbers[place] = size
        numbers.release()
        for condition in sizes.size_guards():
            with contextlib.suppress(Error):  # it needs a size that only a run finds
                if not sizes.size(condition, values):
                    return sizes.size_to_text(condition)
        return None

    for place, (name, symbol) in enumerate(symbols.by_name.items()):
        for size in _likely_gaps(symbol) if symbol.kind is None else ():
            if text := broken(place, size):
                cause = _cause(text, origins.get(text))
                yield f"the trace does not cover {name}={size}, since it needs {cause}"
                break

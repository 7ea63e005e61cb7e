"""Stand-ins for the built-in functions that make sequences, where the length may vary."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from rushlight._batch.source import session
from rushlight._batch.source.lists import Counted, Rows, Varying
from rushlight._batch.source.markers import Block
from rushlight._batch.source.numbers import between, is_symbolic


def varying(items: Any) -> Varying | None:
    if isinstance(items, Varying):
        return items
    if isinstance(items, torch.Tensor) and items.dim() and is_symbolic(items.size(0)):
        return Counted(items.size(0), items.__getitem__, is_iterator=False)
    return None


def counted(items: Any) -> Varying:
    """For a loop that is to go through it now."""
    if type(items) is range:
        return Counted(
            len(items), lambda index: items.start + index * items.step, is_iterator=False
        )
    found = varying(items)
    if found is None and isinstance(items, torch.Tensor):
        return Counted(len(items), items.__getitem__, is_iterator=False)
    if found is None:
        session.refuse(f"a {type(items).__name__} is zipped with a sequence whose length varies")
    if isinstance(found, Rows):
        return found.frozen()
    if isinstance(found, Counted) and found.is_iterator:
        if found.is_spent:
            session.refuse("it goes through an iterator twice")
        found.is_spent = True
    return found


def _range(*bounds: Any) -> Any:
    bounds = tuple(each.item() if _is_count(each) else each for each in bounds)
    if not any(map(is_symbolic, bounds)) or not {*map(type, bounds)} <= {int, torch.SymInt}:
        return range(*bounds)
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if step == 0:
        raise ValueError("range() arg 3 must not be zero")
    span, stride = (stop - start, step) if step > 0 else (start - stop, -step)
    count = torch.sym_max((span + stride - 1) // stride, 0)
    least, most = (start, stop - 1) if step > 0 else (stop + 1, start)

    def at(index: Any) -> Any:
        return between(session.required(), least, start + index * step, most)

    return Counted(count, at, is_iterator=False)


def _is_count(bound: Any) -> bool:
    return isinstance(bound, torch.Tensor) and not bound.dtype.is_floating_point


def _reversed(items: Any, /) -> Any:
    if varying(items) is None:
        return reversed(items)
    if isinstance(items, torch.Tensor):
        return items.flip(0)
    forwards = counted(items)
    count = forwards.length()
    return Counted(count, lambda index: forwards.at(count - 1 - index), is_iterator=True)


def _enumerate(iterable: Any, start: int = 0) -> Any:
    if varying(iterable) is None:
        return enumerate(iterable, start)
    items = counted(iterable)
    return Counted(items.length(), lambda index: (start + index, items.at(index)), is_iterator=True)


def _zip(*iterables: Any, strict: bool = False) -> Any:
    if all(varying(each) is None for each in iterables):
        return zip(*iterables, strict=strict)
    parts = list(map(counted, iterables))
    count = parts[0].length()
    for part in parts[1:]:
        if strict and part.length() != count:
            raise ValueError("zip() arguments have different lengths")
        count = torch.sym_min(count, part.length())
    return Counted(count, lambda index: tuple(part.at(index) for part in parts), is_iterator=True)


def unbind(input: torch.Tensor, dim: int = 0) -> Any:
    if not (input.dim() and is_symbolic(input.size(dim))):
        return torch.unbind(input, dim)
    return Rows([Block(input.movedim(dim, 0), None)], is_views=True)


STAND_INS: dict[Any, Callable[..., Any]] = {
    range: _range,
    reversed: _reversed,
    enumerate: _enumerate,
    zip: _zip,
}
